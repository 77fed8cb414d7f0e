"""Notes what a trace assumes about sizes, wherever the assumption may have changed what is computed.

PyTorch's own guards also hold those that only chose a kernel or a layout, and would refuse sizes that are fine.
"""

import contextlib
import inspect
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakTensorKeyDictionary

_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parent  # a frame anywhere else is the user's
_SHAPE_RULES = {"fake_tensor.py", "_meta_registrations.py", "meta_utils.py"}
_FORWARDERS = ("__torch_function__", "handle_torch_function")
_RANK_READERS = {getattr(torch.Tensor, name) for name in ("dim", "size", "__len__")}
_RANK_READERS |= {torch.Tensor.ndim.__get__, torch.Tensor.shape.__get__}


class Assumptions(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Collects the conditions on sizes that a trace depends on.

    It is also a function mode, in order to see the module read the rank of a tensor that it has squeezed.

    tests: the conditions, in SymPy.
    decomposing: whether PyTorch is decomposing operators, whose branches then count too.
    """

    def __init__(self) -> None:
        super().__init__()
        self.tests: list[Any] = []
        self.decomposing = False
        self._unsqueezed = WeakTensorKeyDictionary()  # for a tensor, the dynamic sizes that a squeeze left in it

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Notes each size that is read as a plain number, and each branch of the module or of a decomposition."""
        with self._reading("guard_int"), self._reading("guard_float"), self._reading("guard_bool"), self:
            yield

    def _reading(self, method: str) -> Any:
        """A patch of the `SymNode` method that makes a plain value of a symbolic one, which notes what that assumes."""
        original = getattr(SymNode, method)

        def read(node: Any, *place: Any) -> Any:
            expression, value = node.expr, original(node, *place)
            if not isinstance(value, bool):
                self.tests.append(sympy.Eq(expression, value))
            elif expression.free_symbols:
                test = expression if value else sympy.Not(expression)
                if _called_by_the_module("bool_", "__bool__") or (self.decomposing and _steers_a_decomposition(test)):
                    self.tests.append(test)
            return value

        return mock.patch.object(SymNode, method, read)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        tensors = [each for each in pytree.tree_leaves(args) if isinstance(each, torch.Tensor)]
        kept = [size for tensor in tensors for size in self._unsqueezed.get(tensor, ())]
        if kept and function in _RANK_READERS and _called_by_the_module(*_FORWARDERS):
            self.tests += [sympy.Ge(size.node.expr, 2) for size in kept]
        if name in ("squeeze", "squeeze_"):
            dims = pytree.tree_leaves((args[1:], kwargs or {})) or range(args[0].ndim)
            kept += [size for dim in dims if args[0].ndim and isinstance(size := args[0].shape[dim], torch.SymInt)]
        if kept and isinstance(result, torch.Tensor) and name not in ("view", "reshape"):
            self._unsqueezed[result] = kept
        return result


def _steers_a_decomposition(test: Any) -> bool:
    """Whether the test that is being made may change what a decomposition computes.

    One in a shape rule does not. Nor does one that asks whether a size is 1, as every question about strides does.
    """
    test = test.canonical if test.is_Relational else test
    if (isinstance(test, sympy.Ne) and "Mod" not in str(test)) or (isinstance(test, sympy.Ge) and test.rhs == 2):
        return False
    files = (Path(frame.f_code.co_filename).name for frame, _ in traceback.walk_stack(None))
    return _SHAPE_RULES.isdisjoint(files)


def _called_by_the_module(*between: str) -> bool:
    """Whether the caller's caller is the user's code, once the functions `between` are passed over."""
    frame: Any = inspect.currentframe()
    frame = frame.f_back.f_back
    while frame.f_code.co_name in between and _in_library(frame):
        frame = frame.f_back
    return not _in_library(frame)


def _in_library(frame: Any) -> bool:
    return any(map(Path(frame.f_code.co_filename).is_relative_to, _LIBRARIES))
