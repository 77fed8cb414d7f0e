"""Notes what a trace assumes about sizes, wherever the assumption may have changed what is computed.

PyTorch's own guards also hold those that only chose a kernel or a layout, and would refuse sizes that are fine.
"""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakTensorKeyDictionary

from cgraph.compiler.importers.from_torch.places import call_of, current_place, in_library
from cgraph.compiler.importers.from_torch.sizes import Cause
from cgraph.compiler.importers.from_torch.tracing import disguise
from cgraph.compiler.importers.from_torch.tracing.assertions import Assertions
from cgraph.compiler.importers.from_torch.tracing.statements import compared_shapes

_SHAPE_RULES = {"fake_tensor.py", "_meta_registrations.py", "meta_utils.py"}
_FORWARDERS = ("__torch_function__", "handle_torch_function")
_TESTERS = ("bool_", "__bool__", "_tensor_min_max", "<lambda>")  # the last two are `max` and `min` under `torch.export`
_RANK_READERS = {getattr(torch.Tensor, name) for name in ("dim", "size", "__len__")}
_RANK_READERS |= {torch.Tensor.ndim.__get__, torch.Tensor.shape.__get__}


@dataclass(frozen=True)
class Assumption:
    """A condition on sizes, in SymPy, and the place in the module's code that made it one."""

    test: Any
    place: str
    cause: Cause = Cause.BRANCH


class Assumptions(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Collects the conditions on sizes that a trace depends on.

    It is also a function mode, in order to see the module read the rank of a tensor that it has squeezed.

    assertions: what answers the tests that depend on values.
    made: the conditions, in order.
    pins: for each symbol that has come to have one value, the place that gave it that.
    decomposing: whether PyTorch is decomposing operators, whose branches then count too.
    of_steps: answers for a `SymNode` that follows from the number of a loop's step, and gives `None` for any other.
    """

    def __init__(self, assertions: Assertions) -> None:
        super().__init__()
        self.assertions = assertions
        self.made: list[Assumption] = []
        self.pins: dict[Any, str] = {}
        self.decomposing = False
        self.of_steps: Callable[[Any], Any] = lambda node: None
        self._measured: set[Any] = set()  # the symbols for the lengths of unpacked batches
        self._tested: list[Any] = []  # what PyTorch has found of the sizes in its latest function
        self._unsqueezed = WeakTensorKeyDictionary()  # for a tensor, the dynamic sizes that a squeeze left in it

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Notes each size that is read as a plain number, and each branch of the module or of a decomposition."""
        with self._reading("guard_int"), self._reading("guard_float"), self._reading("guard_bool"), self:
            yield

    def branch(self, number: Any) -> bool:
        """The truth of a number that may be symbolic, as a branch of the module."""
        test = number if isinstance(number, torch.SymBool | bool) else number != 0
        return test if isinstance(test, bool) else self._noted(test.node.expr, bool(test))

    def _reading(self, method: str) -> Any:
        """A patch of the `SymNode` method that makes a plain value of a symbolic one, which notes what that assumes."""
        original = getattr(SymNode, method)

        def read(node: Any, *place: Any) -> Any:
            if not (expression := node.expr).free_symbols:
                return original(node, *place)
            if (value := self.of_steps(node)) is not None:
                return value
            is_branch = method == "guard_bool" and (frame := _calling_module(*_TESTERS)) is not None
            if is_branch and free_unbacked_symbols(expression) and not _is_decided(node):
                return self._chosen(expression)
            if is_branch and frame and (difference := _difference_of_shapes(frame, expression)) is not None:
                return not self._noted(difference, True)
            value = original(node, *place)
            for symbol in expression.free_symbols - self.pins.keys():
                if node.shape_env.replace(symbol).is_number:
                    self.pins[symbol] = self._place()
            if method != "guard_bool":
                self.made.append(Assumption(sympy.Eq(expression, value), self._place(), Cause.READING))
            elif is_branch or (self.decomposing and _steers_a_decomposition(_outcome(expression, value))):
                self._noted(expression, value)
            else:
                self._tested.append(_outcome(expression, value))
            return value

        return mock.patch.object(SymNode, method, read)

    def _chosen(self, test: Any) -> bool:
        """An outcome for a test that depends on values. A call can check one on the lengths of unpacked batches."""
        is_measured = self._measured.issuperset(free_unbacked_symbols(test))
        value = self.assertions.outcome(is_measured)
        if is_measured:
            self.made.append(Assumption(_outcome(test, value), self._place(), Cause.CHOICE))
        return value

    def _noted(self, test: Any, value: bool) -> bool:
        self.assertions.expect_no_guess()
        self.made.append(Assumption(_outcome(test, value), self._place()))
        return value

    def _place(self) -> str:
        return call_of(torch.fx.traceback.get_current_meta())[1] if self.decomposing else current_place()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._tested.clear()
        try:
            result = function(*args, **(kwargs or {}))
        except Exception:  # the module may catch it, and then has branched on whatever the function tested
            self.made += [Assumption(test, current_place()) for test in self._tested]
            raise
        name = getattr(function, "__name__", "")
        if function is torch.nn.utils.rnn.pad_packed_sequence:
            self._measured.update(free_unbacked_symbols(result[0].shape))
        tensors = [each for each in pytree.tree_leaves(args) if isinstance(each, torch.Tensor)]
        kept = [size for tensor in tensors for size in self._unsqueezed.get(tensor, ())]
        if kept and function in _RANK_READERS and _calling_module(*_FORWARDERS):
            self.made += [Assumption(sympy.Ge(size.node.expr, 2), current_place()) for size in kept]
        if name in ("squeeze", "squeeze_"):
            dims = pytree.tree_leaves((args[1:], kwargs or {})) or range(args[0].ndim)
            kept += [size for dim in dims if args[0].ndim and isinstance(size := args[0].shape[dim], torch.SymInt)]
        if kept and isinstance(result, torch.Tensor) and name not in ("view", "reshape"):
            self._unsqueezed[result] = kept
        return result


def _outcome(test: Any, value: bool) -> Any:
    return test if value else sympy.Not(test)


def _is_decided(node: Any) -> bool:
    """Whether a test has one outcome, whatever the values that it depends on."""
    return node.shape_env._maybe_evaluate_static(node.expr) is not None


def _steers_a_decomposition(test: Any) -> bool:
    """Whether the test that is being made may change what a decomposition computes.

    One in a shape rule does not. Nor does one that asks whether a size is 1, as every question about strides does.
    """
    test = test.canonical if test.is_Relational else test
    if (isinstance(test, sympy.Ne) and "Mod" not in str(test)) or (isinstance(test, sympy.Ge) and test.rhs == 2):
        return False
    files = (Path(frame.f_code.co_filename).name for frame, _ in traceback.walk_stack(None))
    return _SHAPE_RULES.isdisjoint(files)


def _difference_of_shapes(frame: FrameType, test: Any) -> Any:
    """If a test is part of comparing two shapes that differ in the example, the condition that they differ anywhere.

    A path for each axis that may be the first to differ would be too many for a U-Net.
    """
    pairs = compared_shapes(frame)
    if not all(isinstance(size, int | torch.SymInt) for pair in pairs for size in pair):
        return None
    parts = [equal.node for a, b in pairs if isinstance(equal := a == b, torch.SymBool)]
    if test not in (each.expr for each in parts) or any(each.hint is None for each in parts):
        return None
    return None if all(each.hint for each in parts) else sympy.Or(*(sympy.Not(each.expr) for each in parts))


def _calling_module(*between: str) -> FrameType | None:
    """The caller's caller, once the functions `between` are passed over, if it is the user's code."""
    frame: Any = inspect.currentframe()
    frame = frame.f_back.f_back
    while (frame.f_code.co_name in between and in_library(frame)) or frame.f_globals is vars(disguise):
        frame = frame.f_back
    return None if in_library(frame) else frame
