"""The recurrent layer that a program's own `cell` makes."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.graph import Arrays, Builder, Compute, Graph, Node, Order, ShapeOf, Value
from cgraph.compiler.ir.sizes import Shape, Size, all_fixed, symbol, typical
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.compiler.kernels.views import View, allocate
from cgraph.compiler.lowering.context import LoweringContext
from cgraph.compiler.recurrence.along_time import AlongTime, in_stacks
from cgraph.compiler.recurrence.lowering.operands import LayerOperands
from cgraph.compiler.recurrence.lowering.paths import lower_layer, lower_stack
from cgraph.compiler.recurrence.lowering.per_step import output_order
from cgraph.compiler.recurrence.rows import RowAxes, checks_indices, masking_indices, row_axes
from cgraph.compiler.recurrence.running import CellRoutine
from cgraph.compiler.recurrence.stacking import stacked
from cgraph.grammar.frozen import frozen

_OPTIONS = ("lengths", "weight", "batch_first", "bidirectional", "reverse")


@frozen
class Scan(AlongTime):
    """One layer that runs a `cell` along time. Its results are the sequence of each output, and the final states.

    sequences: the operands that it reads a step at a time.
    shared: those that every step reads whole.
    weight: the cell's weights, for each direction in turn.
    initial: each state's initial value, `[directions, batch, ...]`, or `None` for zeros.
    """

    cell: Cell
    sequences: tuple[Value, ...]
    shared: tuple[Value, ...]
    weight: tuple[Value, ...]
    initial: tuple[Value | None, ...]
    lengths: Value | None = None
    batch_first: bool = False
    bidirectional: bool = False
    reverse: bool = False

    @property
    def name(self) -> str:
        return self.cell.graph.name

    def arguments(self) -> dict[str, object]:
        """Its arguments, under the names that a dump gives to the cell's parameters, dimensions and states."""
        tensors = {f"p{k}": value for k, value in enumerate((*self.sequences, *self.shared))}
        dimensions = {f"d{k}": symbol(name) for k, name in enumerate(self.cell.dimensions)}
        states = {f"s{k}": value for k, value in enumerate(self.initial) if value}
        return tensors | dimensions | states | {name: value for name in _OPTIONS if (value := getattr(self, name))}

    def all_arguments(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in _OPTIONS} | self.arguments()

    @property
    def stepped(self) -> tuple[Value, ...]:
        return self.sequences

    @property
    def sequence_results(self) -> int:
        return len(self.cell.outputs)

    @property
    def needs_lengths(self) -> bool:
        return any(map(checks_indices, self.cell.nodes()))

    @functools.cached_property
    def row_axes(self) -> RowAxes | None:
        return row_axes(self.cell)

    @property
    def batch_axes(self) -> Sequence[int | None]:
        if (axes := self.row_axes) is None:
            return [None] * len(self.operands)
        own = [
            *[self.time_major[1]] * len(self.sequences),
            *map(axes.get, self.cell.shared),
            *[None] * len(self.weight),
        ]
        return [*own, *(1 for state in self.initial if state), 0]

    def own_weights(self, direction: int) -> dict[Value, Value]:
        """One direction's operand for each of the cell's weights."""
        return dict(zip(self.cell.weights, self.weight[direction * len(self.cell.weights) :]))

    def with_initial(self, initial: Sequence[Value]) -> Self:
        return replace(self, initial=tuple(initial))

    def with_lengths(self, builder: Builder, lengths: Value) -> Self:
        """If the cell checks indices, it also gets a sequence that says which steps are real."""
        if not self.needs_lengths:
            return replace(self, lengths=lengths)
        sequences = (*self.sequences, self.real_steps(builder, lengths))
        return replace(self, cell=masking_indices(self.cell), sequences=sequences, lengths=lengths)

    def infer(self, builder: Builder) -> tuple[TensorType, ...]:
        leading, directions = self.sequences[0].shape[:2], self.directions
        batch = self.batch_of(builder, self.sequences[0])
        shapes = ((*leading, *value.shape[1:]) for value in self.cell.outputs)
        joined = (with_item(shape, 2, 2 * shape[2]) if self.bidirectional else shape for shape in shapes)
        outputs = (TensorType(value.dtype, shape) for value, shape in zip(self.cell.outputs, joined))
        states = (state.before for state in self.cell.states)
        return *outputs, *(TensorType(value.dtype, (directions, batch, *value.shape[1:])) for value in states)

    def multiply_adds(self, result: Shape) -> Size:
        return result[self.time_major[0]] * self.directions * self.cell.multiply_adds

    def prepare(self, shape_of: ShapeOf) -> Compute:
        time, types = self.time_major[0], [state.before.type for state in self.cell.states]
        routine = CellRoutine(self.cell, shape_of(self.sequences[0])[time], self.backwards)

        def zeros(type: TensorType) -> Array:
            return np.zeros((self.directions, *all_fixed(type.shape)), type.dtype.compute_type.numpy)

        def compute(arrays: Arrays) -> tuple[Array, ...]:
            operands = [arrays[value].swapaxes(0, time) for value in self.sequences]
            operands += [arrays[value] for value in (*self.shared, *self.weight)]
            initial = [arrays[given] if given else zeros(type) for given, type in zip(self.initial, types)]
            outputs, finals = routine(operands, initial, arrays[self.lengths] if self.lengths else None)
            return *(output.swapaxes(0, time) for output in outputs), *finals

        return compute

    def lower(self, context: LoweringContext) -> None:
        """Adds its kernel. The last of a stack of layers adds one for all of them, which may overlap."""
        stack = _stack_of(context.graph, context.nodes[0])
        if stack[-1] is not context.nodes[0]:
            return
        apart = [] if len(stack) > 1 else context.kernels
        cells, layers = [_scan(node).cell for node in stack], list[LayerOperands]()
        for node, cell in zip(stack, cells):
            layers.append(_scan(node)._operands(own := replace(context, nodes=[node], kernels=apart)))
            lower_layer(own, cell, layers[-1])
        if len(stack) > 1:
            lower_stack(replace(context, nodes=stack), stacked(cells), LayerOperands.stacked(cells, layers), apart)

    def output_orders(self) -> Iterator[Order]:
        """The layout in which it stores each sequence: time first, and then as a step does."""
        for inner in self.cell.outputs:
            order = (0, *(axis + 1 for axis in output_order(self.cell, inner)))
            yield (*map(self.swapping(inner.rank + 1).index, order),)

    def _operands(self, context: LoweringContext) -> LayerOperands:
        """Gives its results their places, and then all the views that it reads and writes."""
        results, names = context.nodes[0].results, [state.name for state in self.cell.states]
        outputs, states = results[: self.sequence_results], results[self.sequence_results :]

        def time_major(value: Value) -> View:
            return context.views[value].permute(self.swapping(value.rank))

        context.views |= {v: allocate(v.dtype, v.shape, order) for v, order in zip(outputs, self.output_orders())}
        context.views |= {value: allocate(value.dtype, value.shape) for value in states if context.is_used(value)}
        return LayerOperands(
            operands=[*map(time_major, self.sequences), *(context.views[v] for v in (*self.shared, *self.weight))],
            backwards=self.backwards,
            initial={name: context.views[value] for name, value in zip(names, self.initial) if value},
            outputs=[*map(time_major, outputs)],
            final={name: context.views[value] for name, value in zip(names, states) if context.is_used(value)},
            lengths=context.views[self.lengths] if self.lengths else None,
        )


def _scan(node: Node) -> Scan:
    assert isinstance(node.op, Scan)
    return node.op


def _stack_of(graph: Graph, node: Node) -> list[Node]:
    """The layers in a row, among them this one, that may run as a wavefront."""
    chain = [node]
    while _stacks_on(graph, chain[0], below := chain[0].op.operands[0].node):
        chain.insert(0, below)
    while above := next((user for user in graph.users(Value(chain[-1])) if _stacks_on(graph, user, chain[-1])), None):
        chain.append(above)
    if len(chain) == 1:
        return chain
    weights = max(typical(cell.multiply_adds) // max(typical(cell.batch), 1) for cell in (_scan(n).cell for n in chain))
    own = next(layers for layers in in_stacks(len(chain), weights // 2) if chain.index(node) in layers)
    return chain[own.start : own.stop]


def _stacks_on(graph: Graph, upper: Node, lower: Node) -> bool:
    """Whether a layer takes the output of the one before it, and goes its way, and no other node reads that one."""
    if not (isinstance(top := upper.op, Scan) and isinstance(bottom := lower.op, Scan)) or top.bidirectional:
        return False
    is_fed = top.sequences == (Value(lower),) and bottom.sequence_results == 1 and graph.uses(Value(lower)) == [upper]
    ways = {(op.batch_first, op.bidirectional, op.reverse, op.lengths, op.cell.batch) for op in (top, bottom)}
    if not is_fed or graph.is_output(Value(lower)) or len(ways) > 1:
        return False
    return not graph.users(*lower.results[1:])
