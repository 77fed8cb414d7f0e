"""Lets a module read the values of a tensor that follows from its constants and from sizes, though a trace has none.

The nodes that have been traced so far say how the tensor is made. PyTorch runs those on constants, and the converters
fold those on sizes.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch._subclasses import FakeTensor
from torch.fx.experimental import proxy_tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from cgraph.compiler.importers.builder import ProgramBuilder, Tensor
from cgraph.compiler.importers.folding import Ratio
from cgraph.compiler.importers.from_torch.node import (
    CONVERTERS,
    PLACEMENT,
    READS,
    AtenNode,
    dtype_of,
    name_of,
    wraps_around,
)
from cgraph.compiler.importers.from_torch.sizes import Cause, Sizes
from cgraph.compiler.importers.from_torch.tracing.assumptions import Assumption, Assumptions
from cgraph.compiler.importers.from_torch.tracing.disguise import Listed
from cgraph.compiler.importers.from_torch.tracing.memory import is_tensor, memories, node_of, written_by
from cgraph.compiler.importers.moves import cast
from cgraph.compiler.importers.refusals import MALFORMED, expect
from cgraph.compiler.ir.sizes import Atom, Size, Symbolic, maximum, symbol, terms
from cgraph.compiler.ir.types import DType
from cgraph.grammar.diagnostics import Mistake

_TESTS = ("is_nonzero", "equal", "allclose")
_EXPORTS = torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_ATOMS = {"//": operator.floordiv, "minimum": torch.sym_min, "maximum": torch.sym_max}
_SYMBOLIC = torch.SymInt | torch.SymFloat
_F32_INTEGERS = 1 << 24  # an f32 errs by at most this share of itself
_UNKNOWN = (Mistake, *MALFORMED)


class Values(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Answers `item`, `bool`, `tolist` and their like, wherever the answer does not depend on an input's values."""

    def __init__(self, root: Any, assumptions: Assumptions) -> None:
        super().__init__()
        self._root, self._assumptions = root, assumptions
        self._real = _own_tensors(root)
        self._stored: dict[Any, Any] | None = None  # the real tensor for each placeholder of the module's own

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        """Answers reads below the functions too, as where PyTorch takes a tensor for an integer argument."""
        record = proxy_tensor.proxy_call

        def answer(mode: Any, target: Any, pre_dispatch: bool, args: Any, kwargs: Any) -> Any:
            kind = name_of(target)
            if kind in (*READS, *_TESTS):
                with contextlib.suppress(*_UNKNOWN), mode:
                    return self._read(target, args, kwargs)
            if kind in _TESTS:
                return self._assumptions.assertions.outcome()
            return record(mode, target, pre_dispatch, args, kwargs)

        listing = mock.patch.object(FakeTensor, "tolist", torch.Tensor.tolist)  # its own is hidden from function modes
        with mock.patch.object(proxy_tensor, "proxy_call", answer), listing, self:
            yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if proxy_tensor.get_proxy_mode():
            if self._stored is None:  # the module's tensors have just been swapped for the trace's
                fakes = _own_tensors(self._root)
                self._stored = {node_of(fakes[name]): real for name, real in self._real.items() if name in fakes}
            if function in _EXPORTS:
                with contextlib.suppress(*_UNKNOWN):
                    return _really(function, (self._constant(args[0]), *args[1:]), kwargs or {})
                if function is torch.Tensor.tolist:
                    return self._listed(args[0])
                if function is torch.Tensor.numpy and args[0].ndim == 1 and not args[0].is_floating_point():
                    return Listed(args[0].clone())  # it may be lengths
            if function is torch.as_tensor and any(
                isinstance(each, _SYMBOLIC) for each in pytree.tree_leaves(args[:1])
            ):
                return torch._refs.tensor(args[0], **dict(zip(("dtype", "device"), args[1:])), **(kwargs or {}))
            if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
                args = args[0], _with_plain_bounds(args[1]), *args[2:]
        return function(*args, **(kwargs or {}))

    def _listed(self, tensor: Any) -> Any:
        """`tolist` of a tensor that is no constant. Its size stays dynamic unless the module goes through the list."""
        if not tensor.ndim:
            return tensor.item()
        is_fixed = isinstance(tensor.shape[0], int)
        return [self._listed(part) for part in tensor.unbind()] if is_fixed else Listed(tensor.clone())

    def _constant(self, tensor: Any) -> Any:
        """The real tensor for one of the trace's. Raises a `Mistake` if there is none."""
        value = _Evaluation(self._stored or {}).of(node) if (node := node_of(tensor)) else tensor
        expect(isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor), "it is no constant")
        return value

    def _read(self, target: Any, args: Any, kwargs: Any) -> Any:
        """The result of an operator that gives a number. Raises a `Mistake` if that is not known."""
        with contextlib.suppress(Mistake):
            return _really(target, *pytree.tree_map_only(torch.Tensor, self._constant, (args, kwargs)))
        expect(len(args) == 1, "it is no read of one element")
        evaluation = _Evaluation(self._stored or {})
        number = evaluation.number(node_of(args[0]))
        self._assumptions.made += [Assumption(test, "", Cause.ROUNDING) for test in evaluation.exact_where()]
        return self._assumptions.branch(number) if name_of(target) in _TESTS else number


class _Evaluation:
    """Works out nodes of the trace so far: each as a real tensor, or else as a `Tensor` that holds sizes."""

    def __init__(self, stored: Mapping[Any, Any]) -> None:
        self._stored = stored
        self._values: dict[Any, Any] = {}
        self._builder = ProgramBuilder()
        self._sizes = Sizes(self._builder)
        self._dims: dict[str, Any] = {}  # the `SymInt` for each symbol
        self._margins: list[Size] = []  # by how much an f32 that is made whole is too far from the next to reach it

    def of(self, node: Any) -> Any:
        """The value that a node's tensor has now. Raises a `Mistake` if an input's values can reach it."""
        needed = self._needed(node)
        for each in (each for each in node.graph.nodes if each in needed and each not in self._values):
            self._values[each] = self._value(each, needed)
        return self._values[node]

    def number(self, node: Any) -> Any:
        """The one element of a node's tensor, as a symbolic number."""
        if (kind := name_of(node.target)) in _COMPARISONS:
            expect(len(self._needed(node)) == len(self._needed(node, writes=False)), "it has been written to")
            sides = (self.number(each) if is_tensor(each) else _size_or_plain(each) for each in node.args)
            return getattr(operator, kind)(*sides)
        if not isinstance(value := self.of(node), Tensor):
            return _really(torch.Tensor.item, (value,), {})
        expect(value.shape.count(1) == value.rank and value.fill is not None, "it does not fold")
        if isinstance(item := value.fill, Ratio):
            return self._traced(item.numerator) / item.denominator
        return self._traced(item)

    def exact_where(self) -> list[Any]:
        """The SymPy conditions under which PyTorch's f32 rounds to the whole numbers that exact arithmetic gave."""
        tests = (self._traced(margin) >= 0 for margin in self._margins)
        return [test.node.expr for test in tests if isinstance(test, torch.SymBool)]

    def _note_rounding(self, kind: str, x: Tensor) -> None:
        """Notes how far an f32 may be off that `kind` makes whole. A small fraction by a power of 2 is exact."""
        for item in x.known.flat if x.known is not None and x.dtype == DType.F32 else ():
            if isinstance(item, Ratio):
                top, bottom = item.numerator, item.denominator
                gap = (top - 1) % bottom if kind == "ceil" else bottom - 1 - top % bottom
                margin = gap - top // _F32_INTEGERS
                self._margins.append(margin if bottom & (bottom - 1) else maximum(margin, _F32_INTEGERS - top))

    def _needed(self, node: Any, writes: bool = True) -> set[Any]:
        """The node, the tensors that it is made from, and all the writes to any of them."""
        writers = {each: written for each in node.graph.nodes if writes and (written := written_by(each))}
        needed, waiting = set(), [node]
        while waiting:
            if (each := waiting.pop()) not in needed:
                expect(each.op != "placeholder" or each in self._stored, "it depends on an input")
                expect(name_of(each.target) != "step_number", "it depends on a loop")
                needed.add(each)
                waiting += filter(is_tensor, each.all_input_nodes)
                waiting += (writer for writer, written in writers.items() if not written.isdisjoint(memories(each)))
        return needed

    def _value(self, node: Any, needed: set[Any]) -> Any:
        if node.op != "call_function":
            stored = self._stored.get(node) if node.op == "placeholder" else _attribute(node)
            expect(not isinstance(stored, FakeTensor), "it has no values")
            return _really(torch.Tensor.clone, (stored,), {})
        expect(torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()), "it is random")
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), self._operand)
        if not any(isinstance(each, Tensor | Symbolic) for each in pytree.tree_leaves((args, kwargs))):
            return _really(node.target, args, kwargs)
        # What folds has no memory, so a write must be to a tensor that nothing else sees.
        shared = (each for each in needed if not memories(each).isdisjoint(written_by(node)) and each < node)
        expect(all(len(each.users) == 1 for each in shared), "it is written through a view")
        return self._folded(node, *pytree.tree_map_only(torch.Tensor, self._as_tensor, (args, kwargs)))

    def _folded(self, node: Any, args: Any, kwargs: Any) -> Any:
        if node.target is operator.getitem:
            return args[0][args[1]]
        kind, fake = (name_of(node.target) or "").removesuffix("_"), node.meta["val"]
        fakes = pytree.tree_leaves(fake)
        expect(kind in CONVERTERS and not wraps_around(fakes[0].dtype), "it does not fold")
        aten_node = AtenNode(self._builder, kind, node.target._overloadname, kind, fakes, self._sizes)
        if args and isinstance(args[0], Tensor) and (kind in ("ceil", "floor", "trunc") or aten_node.dtype.is_integer):
            self._note_rounding(kind, args[0])
        result = CONVERTERS[kind](aten_node, *args, **{key: kwargs[key] for key in kwargs if key not in PLACEMENT})
        if not isinstance(result, Tensor):
            return result
        if not result.rank and isinstance(result.fill, Symbolic):  # as `full` gives it, a size does not fold
            result = self._builder.sizes(result.fill)
        return cast(result, aten_node.dtype)

    def _operand(self, node: Any) -> Any:
        """A node's value as an argument. A size becomes one of ours, in symbols that stand for the inputs' axes."""
        if is_tensor(node):
            return self._values[node]
        if not self._dims:
            inputs = (each.meta.get("val") for each in node.graph.find_nodes(op="placeholder"))
            for size in (size for each in inputs for size in getattr(each, "shape", ())):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    self._dims[str(size)], self._sizes.symbols[size.node.expr] = size, symbol(str(size))
        return self._sizes.number(node.meta["val"])

    def _as_tensor(self, real: Any) -> Tensor:
        return self._builder.constant(np.array(_really(torch.Tensor.tolist, (real,), {})), dtype_of(real.dtype))

    def _traced(self, size: Any) -> Any:
        """One of our sizes as the trace's."""

        def factor(atom: Atom) -> Any:
            operands = map(self._traced, atom.operands)
            return functools.reduce(_ATOMS[atom.kind], operands) if atom.operands else self._dims[atom.text]

        if not isinstance(size, Symbolic):
            return size
        return sum(functools.reduce(operator.mul, map(factor, monomial), k) for monomial, k in terms(size))


def _with_plain_bounds(index: Any) -> Any:
    """An index in which each slice has numbers for bounds, and no tensors, which PyTorch would fix the values of."""
    if isinstance(index, slice):
        bounds = index.start, index.stop, index.step
        return slice(*(each.item() if isinstance(each, torch.Tensor) else each for each in bounds))
    return tuple(map(_with_plain_bounds, index)) if type(index) is tuple else index


def _own_tensors(root: Any) -> dict[str, Any]:
    return dict(root.named_parameters(remove_duplicate=False)) | dict(root.named_buffers(remove_duplicate=False))


def _attribute(node: Any) -> Any:
    return getattr(proxy_tensor.get_proxy_mode().tracer.root, node.target)


def _size_or_plain(argument: Any) -> Any:
    return argument.meta["val"] if isinstance(argument, torch.fx.Node) else argument


def _really(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls a function on real tensors, out of the trace's sight."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return function(*args, **kwargs)
