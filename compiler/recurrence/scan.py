"""The recurrent layer that a program's own `cell` makes."""

import numpy as np

from cgraph.compiler.ir.cell import Cell, width_of
from cgraph.compiler.ir.graph import Arrays, Builder, Compute, ShapeOf, Value
from cgraph.compiler.ir.sizes import Shape, Size
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.compiler.kernels.views import allocate
from cgraph.compiler.lowering.context import LoweringContext
from cgraph.compiler.recurrence.along_time import AlongTime
from cgraph.compiler.recurrence.hoisting import hoist
from cgraph.compiler.recurrence.lowering.operands import LayerOperands
from cgraph.compiler.recurrence.lowering.paths import lower_layer
from cgraph.compiler.recurrence.running import run_layer
from cgraph.grammar.frozen import frozen

_OPTIONS = ("lengths", "weight", "batch_first", "bidirectional", "reverse")


@frozen
class Scan(AlongTime):
    """One layer that runs a `cell` along time. Its results are the output sequence and the final states.

    sequences: the operands that it reads a step at a time.
    shared: those that every step reads whole.
    weight: the cell's weights, for each direction in turn.
    initial: each state's initial value, `[directions, batch, width]`, or `None` for zeros.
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
        """Its arguments, under the names that a dump gives to the cell's parameters and states."""
        tensors = {f"p{k}": value for k, value in enumerate((*self.sequences, *self.shared))}
        states = {f"s{k}": value for k, value in enumerate(self.initial) if value}
        return tensors | states | {name: value for name in _OPTIONS if (value := getattr(self, name))}

    @property
    def stepped(self) -> tuple[Value, ...]:
        return self.sequences

    def all_arguments(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in _OPTIONS} | self.arguments()

    def batch_axis(self, operand: Value) -> int | None:
        if operand in self.initial and operand not in self.sequences:
            return 1
        return 0 if operand in self.shared and operand.rank == 2 else super().batch_axis(operand)

    def infer(self, builder: Builder) -> tuple[TensorType, ...]:
        input, (output,), directions = self.sequences[0], self.cell.output, self.directions
        batch = self.batch_of(builder, input)
        states = (TensorType(input.dtype, (directions, batch, state.before.shape[1])) for state in self.cell.states)
        return TensorType(output.dtype, (*input.shape[:2], directions * output.shape[1])), *states

    def multiply_adds(self, result: Shape) -> Size:
        return result[self.time_major[0]] * self.directions * self.cell.multiply_adds

    def prepare(self, shape_of: ShapeOf) -> Compute:
        steps, batch, _ = (shape_of(self.sequences[0])[axis] for axis in self.time_major)
        hoisted, shape = hoist(self.cell, steps, self.directions), (self.directions, batch)

        def compute(arrays: Arrays) -> tuple[Array, ...]:
            sequences = [arrays[value].transpose(self.time_major) for value in self.sequences]
            states = {
                state.name: arrays[given] if given else np.zeros((*shape, width_of(state.before)), sequences[0].dtype)
                for state, given in zip(self.cell.states, self.initial)
            }
            operands = [*sequences, *(arrays[value] for value in (*self.shared, *self.weight))]
            lengths = arrays[self.lengths] if self.lengths else None
            output, finals = run_layer(self.cell, hoisted, operands, self.backwards, states, lengths)
            return output.transpose(self.time_major), *finals.values()

        return compute

    def lower(self, context: LoweringContext) -> None:
        (output, *states), names = context.nodes[0].results, [state.name for state in self.cell.states]
        context.views |= {value: allocate(value.dtype, value.shape) for value in states if context.is_used(value)}
        context.views[output] = allocate(output.dtype, output.shape, self.time_major)
        sequences = (context.views[value].permute(self.time_major) for value in self.sequences)
        layer_operands = LayerOperands(
            operands=[*sequences, *(context.views[value] for value in (*self.shared, *self.weight))],
            backwards=self.backwards,
            initial={name: context.views[value] for name, value in zip(names, self.initial) if value},
            output=context.views[output].permute(self.time_major),
            final={name: context.views[value] for name, value in zip(names, states) if context.is_used(value)},
            lengths=context.views[self.lengths] if self.lengths else None,
        )
        lower_layer(context, self.cell, layer_operands)
