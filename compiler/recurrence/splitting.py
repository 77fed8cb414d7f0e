"""Rewrites a cell so that no slice or `cat` is left in its loop, and only products move values between units.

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
from cgraph.compiler.kernels.resident.shape import NotResident
from cgraph.compiler.ops.dense import Linear
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.shape import Cat, Slice
from cgraph.compiler.recurrence.hoisting import hoistable

_MAX_PARTS = 16
_Link = tuple[Value, int, Value]
"""`(outer, start, inner)`: the units of `inner` line up with those of `outer` from `start` on."""


def split(cell: Cell) -> Cell:
    """The same cell with its values cut into parts. Raises `NotResident` if that cannot be done."""
    return _Splitter(cell).run()


class _Splitter:
    """Rebuilds a cell's graph in parts.

    `_whole` has the new value for each old one that is computed uncut, and `_parts` that for each part, by its first
    unit. The `_recurrent` nodes are those that cannot be hoisted.
    """

    def __init__(self, cell: Cell) -> None:
        self._cell, self._graph = cell, Graph(cell.graph.name)
        self._stepwise = cell.stepwise()
        self._recurrent = self._stepwise - hoistable(cell).keys()
        self._cuts = _cuts(list(self._links()))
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
        output = tuple(part for value in cell.output for part in self._all_parts(value))
        return Cell(self._graph, sequences, shared, weights, states, output)

    def _links(self) -> Iterator[_Link]:
        """The pairs of values whose units line up, so that a cut in one is a cut in the other."""
        yield from ((state.before, 0, state.after) for state in self._cell.states)
        for node in filter(self._stepwise.__contains__, self._cell.nodes()):
            match node.op:
                case Slice(input) as op:
                    yield input, fixed(op.extent()[0]), Value(node)
                case Cat(tensors):
                    yield from zip(itertools.repeat(Value(node)), _starts(tensors), tensors)
                case Elementwise() as op:
                    yield from (
                        (Value(node), 0, each) for each in op.operands if width_of(each) == width_of(Value(node))
                    )

    def _visit(self, node: Node, builder: Builder) -> None:
        value = Value(node)
        if node not in self._recurrent:
            self._whole[value] = builder.emit(replace_leaves(node.op, Value, self._whole.__getitem__))
        if node in self._stepwise or value in self._cuts or value in self._cell.output:
            for start, stop in self._extents(value):
                self._parts[value, start] = self._part(node, builder, start, stop)

    def _part(self, node: Node, builder: Builder, start: int, stop: int) -> Value:
        """The new value for the units of a node from `start` to `stop`."""
        value = Value(node)
        match node.op if node in self._stepwise else None:
            case Input(label) if node in self._recurrent:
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
        if node in self._recurrent:
            raise NotResident(f"`{node.op.name}` on line {node.span.line} needs a whole row at every step")
        return _cut(builder, self._whole[value], -1, start, stop)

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


def _cuts(links: list[_Link]) -> dict[Value, set[int]]:
    """The units at which each value is cut. Cuts spread along the links until there are no new ones."""
    cuts: dict[Value, set[int]] = defaultdict(set)
    while True:
        count = sum(map(len, cuts.values()))
        for outer, start, inner in links:
            cuts[outer] |= {start, start + width_of(inner), *(start + cut for cut in cuts[inner])}
            cuts[inner] |= {cut - start for cut in cuts[outer] if start <= cut <= start + width_of(inner)}
            if len(cuts[outer]) > _MAX_PARTS + 1:
                raise NotResident(f"slices cut the value of line {outer.node.span.line} into over {_MAX_PARTS} parts")
        if count == sum(map(len, cuts.values())):
            return dict(cuts)


def _starts(tensors: tuple[Value, ...]) -> Iterator[int]:
    return itertools.accumulate(map(width_of, tensors), initial=0)


def _cut(builder: Builder, value: Value, axis: int, start: int, stop: int) -> Value:
    """A slice of a value, or the value itself if that would be all of it."""
    whole = not value.rank or value.shape[axis] == stop - start
    return value if whole else builder.emit(Slice(value, axis % value.rank, start, stop))
