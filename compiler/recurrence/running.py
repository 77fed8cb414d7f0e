"""Runs a cell over a sequence in NumPy. Only an explicit `cast` rounds to half precision."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from cgraph.compiler.ir.cell import Cell, State, width_of
from cgraph.compiler.ir.graph import Node, Value
from cgraph.compiler.ir.interpreter import unrounded
from cgraph.compiler.ir.types import Array
from cgraph.compiler.recurrence.hoisting import Hoisted


def run_layer(
    cell: Cell,
    hoisted: Hoisted,
    operands: Sequence[Array],
    backwards: Sequence[bool],
    states: Mapping[str, Array],
    lengths: Array | None,
) -> tuple[Array, dict[str, Array]]:
    """Runs one layer in every direction, and gives its output and final states.

    `operands` are the inputs of `Hoisted.before`, time-major.
    """
    steps, batch, _ = operands[0].shape
    before = dict(zip(hoisted.before.inputs.values(), operands, strict=True))
    _evaluate((node for node in hoisted.before if Value(node) not in before), before)
    width = sum(map(width_of, cell.output))
    output = np.empty((steps, batch, len(backwards), width), cell.output[0].dtype.compute_type.numpy)
    finals = {name: np.array(state) for name, state in states.items()}
    for direction, (supplies, backward) in enumerate(zip(hoisted.supplies, backwards)):
        arrays = {value: before[source] for value, source in supplies.items()}
        step_inputs = {value: array for value, array in arrays.items() if array.ndim > value.rank}
        carried = {state.before: _part(states, state)[direction] for state in cell.states}
        for t in range(steps)[:: -1 if backward else 1]:
            arrays |= carried | {value: sequence[t] for value, sequence in step_inputs.items()}
            _evaluate(hoisted.loop, arrays)
            parts = [_if_real(t, lengths, arrays[part], 0) for part in cell.output]
            np.concatenate(parts, 1, out=output[t, :, direction], casting="unsafe")
            carried = {s.before: _if_real(t, lengths, arrays[s.after], carried[s.before]) for s in cell.states}
        for state in cell.states:
            _part(finals, state)[direction] = carried[state.before]
    return output.reshape(steps, batch, len(backwards) * width), finals


def _if_real(step: int, lengths: Array | None, then: Array, otherwise: Array | int) -> Array:
    """Takes `then` for the rows that are longer than `step`, and `otherwise` for those that are in their padding."""
    return then if lengths is None else np.where((step < lengths)[:, None], then, otherwise)


def _part(states: Mapping[str, Array], state: State) -> Array:
    return states[state.name][..., state.start : state.start + width_of(state.before)]


def _evaluate(nodes: Iterable[Node], arrays: dict[Value, Array]) -> None:
    for node in nodes:
        arrays[Value(node)] = unrounded(node, arrays)
