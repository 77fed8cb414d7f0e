"""Runs a cell over a sequence in NumPy. Only an explicit `cast` rounds to half precision."""

from collections.abc import Mapping, Sequence

import numpy as np

from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.graph import Input, Value
from cgraph.compiler.ir.interpreter import Routine
from cgraph.compiler.ir.sizes import all_fixed
from cgraph.compiler.ir.types import Array
from cgraph.compiler.recurrence.hoisting import hoist


class CellRoutine:
    """A cell whose sizes are all fixed, ready to run for so many `steps` in each direction."""

    def __init__(self, cell: Cell, steps: int, backwards: Sequence[bool]) -> None:
        hoisted = hoist(cell, steps, len(backwards))
        self._cell, self._steps, self._backwards, self._supplies = cell, steps, backwards, hoisted.supplies
        self._inputs, supplied = (
            [*hoisted.before.inputs.values()],
            {v for own in hoisted.supplies for v in own.values()},
        )
        before = [node for node in hoisted.before.needed_for(supplied) if not isinstance(node.op, Input)]
        self._before = Routine(before, supplied, {}, rounds=False)
        self._step = Routine(hoisted.loop, {*cell.results}, {}, rounds=False)

    def __call__(
        self, operands: Sequence[Array], initial: Sequence[Array], lengths: Array | None
    ) -> tuple[list[Array], list[Array]]:
        """The sequence of each output, and the final states. `operands` are the inputs of `Hoisted.before`."""
        before = self._before(dict(zip(self._inputs, operands, strict=True)))
        runs = [
            self._run({value: before[source] for value, source in supplies.items()}, backward, states, lengths)
            for supplies, backward, *states in zip(self._supplies, self._backwards, *initial)
        ]
        outputs, finals = (zip(*side) for side in zip(*runs))
        return [np.concatenate(each, 2) if len(each) > 1 else each[0] for each in outputs], [*map(np.stack, finals)]

    def _run(
        self, supplied: Mapping[Value, Array], backward: bool, states: Sequence[Array], lengths: Array | None
    ) -> tuple[list[Array], Sequence[Array]]:
        """One direction's outputs and final states."""
        cell, known = self._cell, dict(supplied)
        step_inputs = {value: array for value, array in supplied.items() if array.ndim > value.rank}
        outputs = [np.empty((self._steps, *all_fixed(v.shape)), v.dtype.compute_type.numpy) for v in cell.outputs]
        for t in range(self._steps)[:: -1 if backward else 1]:
            known |= {value: sequence[t] for value, sequence in step_inputs.items()}
            known |= zip((state.before for state in cell.states), states)
            found = self._step(known)
            for output, value in zip(outputs, cell.outputs):
                output[t] = _if_real(t, lengths, found[value], 0)
            states = [_if_real(t, lengths, found[state.after], old) for state, old in zip(cell.states, states)]
        return outputs, states


def _if_real(step: int, lengths: Array | None, then: Array, otherwise: Array | int) -> Array:
    """Takes `then` for the rows that are longer than `step`, and `otherwise` for those that are in their padding."""
    return then if lengths is None else np.where((step < lengths).reshape(-1, *[1] * (then.ndim - 1)), then, otherwise)
