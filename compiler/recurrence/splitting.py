"""Rewrites a flat cell so that only products and statistics move values between the units of its loop.

Every value is cut wherever a slice or `cat` cuts it or anything that lines up with it. A `linear` becomes a product for
each pair of an input's part and a gate, which also frees the half of `linear(cat([x, h]))` that reads no state.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from cgraph.compiler.ir.cell import Cell, width_of
from cgraph.compiler.ir.graph import Builder, Graph, Input, Node, Value
from cgraph.compiler.ir.sizes import fixed
from cgraph.compiler.ir.traits import Elementwise
from cgraph.compiler.ir.trees import replace_leaves
from cgraph.compiler.ir.types import TensorType
from cgraph.compiler.kernels.resident.shape import Fold, NotResident
from cgraph.compiler.ops.dense import Linear
from cgraph.compiler.ops.indexing import TakeAlongDim
from cgraph.compiler.ops.normalization import LayerNorm
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.reduction import Reduction
from cgraph.compiler.ops.shape import Cat, Slice
from cgraph.compiler.recurrence.flattening import is_flat
from cgraph.compiler.recurrence.hoisting import cuts_features, hoistable
from cgraph.compiler.recurrence.unit_ops import BlockLinear, Statistic, not_resident

_MAX_PARTS = 16
_FOLDS = {"sum": Fold.SUM, "mean": Fold.SUM, "amax": Fold.MAX, "argmax": Fold.ARGMAX}
_Link = tuple[Value, int, Value]
"""`(outer, start, inner)`: the units of `inner` line up with those of `outer` from `start` on."""


def split(cell: Cell, widest: int | None = None) -> Cell:
    """The same cell with its values cut into parts. Raises `NotResident` if that cannot be done.

    The result of a product is also cut wherever it would be wider than the `widest`.
    """
    return _Splitter(cell, widest).run()


class _Splitter:
    """Rebuilds a cell's graph in parts.

    `_whole` has the new value for each old one that is computed uncut, and `_parts` that for each part, by its first
    unit. The `_recurrent` nodes are those that cannot be hoisted.
    """

    def __init__(self, cell: Cell, widest: int | None) -> None:
        self._cell, self._graph = cell, Graph(cell.graph.name)
        self._stepwise = cell.stepwise()
        self._recurrent = self._stepwise - hoistable(cell).keys()
        self._by_units = [node for node in cell.nodes() if node in self._recurrent or self._can_be_cut(node)]
        self._cuts = _cuts(links := list(self._links()), {})
        if widest:
            products = (
                Value(node) for node in self._by_units if node in self._recurrent and isinstance(node.op, Linear)
            )
            steps = {
                value: {k for extent in self._extents(value) for k in range(*extent, widest)} for value in products
            }
            self._cuts = _cuts(links, steps)
        self._statistics: dict[Node, tuple[Value, ...]] = {}
        self._whole: dict[Value, Value] = {}
        self._parts: dict[tuple[Value, int], Value] = {}

    def run(self) -> Cell:
        cell, live = self._cell, set(self._cell.nodes())
        for node in cell.graph:
            if node in live or isinstance(node.op, Input):
                self._visit(node, Builder(self._graph, node.span))
        sequences, shared, weights = (
            tuple(self._whole[value] for value in group) for group in (cell.sequences, cell.shared, cell.weights)
        )
        states = tuple(
            replace(state, before=self._parts[state.before, start], after=self._parts[state.after, start], start=start)
            for state in cell.states
            for start, _ in self._extents(state.before)
        )
        outputs = tuple(part for value in cell.outputs for part in self._all_parts(value))
        return Cell(self._graph, sequences, shared, weights, states, outputs, cell.lag)

    def _can_be_cut(self, node: Node) -> bool:
        """Whether a node that reads no state could be computed a part at a time, as the gates of the input are."""
        op, varying = node.op, [value for value in node.op.operands if value.node in self._stepwise]
        if not varying or not all(is_flat(value, self._cell.batch) for value in (*varying, *node.results)):
            return False
        return isinstance(op, Elementwise) or cuts_features(op) or (isinstance(op, Linear) and varying == [op.input])

    def _links(self) -> Iterator[_Link]:
        """The pairs of values whose units line up, so that a cut in one is a cut in the other."""
        yield from ((state.before, 0, state.after) for state in self._cell.states)
        for node in self._by_units:
            match node.op:
                case Slice(input) as op:
                    yield input, fixed(op.extent()[0]), Value(node)
                case Cat(tensors):
                    yield from zip(itertools.repeat(Value(node)), _starts(tensors), tensors)
                case LayerNorm(input=input):
                    yield Value(node), 0, input
                case Elementwise() as op:
                    yield from (
                        (Value(node), 0, each) for each in op.operands if width_of(each) == width_of(Value(node))
                    )

    def _visit(self, node: Node, builder: Builder) -> None:
        if node not in self._recurrent:
            self._whole |= zip(node.results, builder.emit_all(replace_leaves(node.op, Value, self._whole.__getitem__)))
        for value in node.results:
            has_units = node in self._stepwise and is_flat(value, self._cell.batch)
            if has_units or value in self._cuts or value in self._cell.outputs:
                for start, stop in self._extents(value):
                    self._parts[value, start] = self._part(value, builder, start, stop)

    def _part(self, value: Value, builder: Builder, start: int, stop: int) -> Value:
        """The new value for the units of an old one from `start` to `stop`."""
        node = value.node
        match node.op if node in self._recurrent or self._can_be_cut(node) else None:
            case Input(label):
                return builder.emit(Input(f"{label}:{start}", TensorType(value.dtype, (value.shape[0], stop - start))))
            case Slice(input) as op:
                return self._parts[input, fixed(op.extent()[0]) + start]
            case Cat(tensors):
                offsets = zip(tensors, _starts(tensors))
                return next(self._parts[v, start - at] for v, at in offsets if at <= start < at + width_of(v))
            case Elementwise() as op:
                pick = functools.partial(self._operand_part, width_of(value), start)
                return builder.emit(replace_leaves(op, Value, pick))
            case Linear() as op:
                return self._gate(builder, op, start, stop)
            case BlockLinear() as op:
                if len(inputs := self._all_parts(op.input)) > 1 or start % (op.block * op.blocks):
                    raise not_resident(node, "is cut across its blocks")
                return builder.emit(
                    BlockLinear(inputs[0], _cut(builder, self._whole[op.weight], 0, start, stop), op.block)
                )
            case TakeAlongDim() as op:
                table = _cut(builder, self._whole[op.input], 1, start, stop)
                return builder.emit(replace(op, input=table, indices=self._parts[op.indices, 0]))
            case Reduction() as op:
                (folded,) = self._statistic(builder, node, _FOLDS[op.kind])
                return apply(builder, "mul", folded, 1 / width_of(op.input)) if op.kind == "mean" else folded
            case LayerNorm() as op:
                fold = Fold.MOMENTS if value.dtype == value.dtype.compute_type else Fold.POWERS
                mean, scale = self._statistic(builder, node, fold, op.eps)
                normal = apply(builder, "mul", apply(builder, "sub", self._parts[op.input, start], mean), scale)
                for name, tensor in (("mul", op.weight), ("add", op.bias)):
                    if tensor:
                        normal = apply(builder, name, normal, _cut(builder, self._whole[tensor], -1, start, stop))
                return normal
        return _cut(builder, self._whole[value], -1, start, stop)

    def _statistic(self, builder: Builder, node: Node, fold: Fold, eps: float = 0) -> tuple[Value, ...]:
        """The results of a fold over a node's input."""
        if node not in self._statistics:
            self._statistics[node] = builder.emit_all(Statistic(fold, (*self._all_parts(node.op.operands[0]),), eps))
        return self._statistics[node]

    def _operand_part(self, width: int, start: int, operand: Value) -> Value:
        start = start if width_of(operand) == width else 0
        return self._parts.get((operand, start)) or self._whole[operand]

    def _gate(self, builder: Builder, op: Linear, start: int, stop: int) -> Value:
        """Emits some units of a `linear`, as a sum of one product for each part of its input.

        The terms are added in the order in which they are ready.
        """
        rows = _cut(builder, self._whole[op.weight], 0, start, stop)
        if op.input.node in self._recurrent:
            inputs = list(zip(self._all_parts(op.input), self._extents(op.input)))
        else:
            inputs = [(self._whole[op.input], (0, width_of(op.input)))]
        terms = [builder.emit(Linear(part, _cut(builder, rows, 1, *extent), None)) for part, extent in inputs]
        if op.bias:
            terms.insert(1, _cut(builder, self._whole[op.bias], 0, start, stop))
        return functools.reduce(functools.partial(apply, builder, "add"), terms)

    def _extents(self, value: Value) -> list[tuple[int, int]]:
        """The start and stop of each part of a value."""
        return list(itertools.pairwise(sorted({0, width_of(value), *self._cuts.get(value, ())})))

    def _all_parts(self, value: Value) -> list[Value]:
        return [self._parts[value, start] for start, _ in self._extents(value)]


def _cuts(links: list[_Link], given: dict[Value, set[int]]) -> dict[Value, set[int]]:
    """The units at which each value is cut. Cuts spread along the links, the `given` ones too."""
    cuts: dict[Value, set[int]] = defaultdict(set, given)
    while True:
        count = sum(map(len, cuts.values()))
        for outer, start, inner in links:
            cuts[outer] |= {start, start + width_of(inner), *(start + cut for cut in cuts[inner])}
            cuts[inner] |= {cut - start for cut in cuts[outer] if start <= cut <= start + width_of(inner)}
            if len(cuts[outer]) > _MAX_PARTS + 1:
                raise NotResident(f"slices cut the value of line {outer.node.span.line} into over {_MAX_PARTS} parts")
        if any(len(each) > _MAX_PARTS + 1 for each in given.values()):
            raise NotResident(f"a product has over {_MAX_PARTS} parts")
        if count == sum(map(len, cuts.values())):
            return dict(cuts)


def _starts(tensors: tuple[Value, ...]) -> Iterator[int]:
    return itertools.accumulate(map(width_of, tensors), initial=0)


def _cut(builder: Builder, value: Value, axis: int, start: int, stop: int) -> Value:
    """A slice of a value, or the value itself if that would be all of it."""
    whole = not value.rank or value.shape[axis] == stop - start
    return value if whole else builder.emit(Slice(value, axis % value.rank, start, stop))
