"""The table of a pool's states on the CPU, and what it has in common with the one on a GPU."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cgraph.compiler.ir.graph import Value
from cgraph.compiler.ir.rows import FRESH, ROWS, PoolGraph, Rows, other_place
from cgraph.compiler.ir.sizes import all_fixed
from cgraph.compiler.ir.trees import with_dims, with_item
from cgraph.compiler.ir.types import Array, DType
from cgraph.compiler.kernels.state_table import ControlBlock, StateLayout
from cgraph.runtime.inputs.arrays import like_inputs
from cgraph.runtime.inputs.binding import on_host

ResultType = tuple[tuple[int, ...], DType]


class Runner:
    """A pool's graph, the layout of its states, and the back end that runs it.

    has_work: whether it gives anything. The close of a causal network does not.
    launches: the dimensions and the control block for each size of launch so far.
    """

    def __init__(self, pool_graph: PoolGraph, layout: StateLayout, backend: Any) -> None:
        self.pool_graph, self.layout, self.backend = pool_graph, layout, backend
        self.has_work = bool(pool_graph.graph.outputs)
        self.launches: dict[int, tuple[dict[str, int], ControlBlock]] = {}

    def launch(self, size: int) -> tuple[dict[str, int], ControlBlock]:
        if size not in self.launches:
            self.launches[size] = {str(ROWS): size}, ControlBlock(self.pool_graph, size)
        return self.launches[size]


Part = tuple[Runner, Rows, int]
"""One launch, and how many rows it has room for. That comes in a few steps, so that each is planned only once."""


class NumpyTable:
    """So many places for a stream's state, in each layout that its streams have."""

    least_rows = 1
    """The size of the smallest launch."""

    def __init__(self, places: int) -> None:
        self._places, self._tables = places, dict[StateLayout, Array]()

    def reserve(self, layout: StateLayout) -> None:
        """Makes room for states of a layout."""
        self._tables[layout] = np.zeros((self._places, layout.bytes), np.uint8)

    def write(self, layout: StateLayout, place: int, state: Sequence[Array]) -> None:
        self._tables[layout][place] = layout.packed(state)

    def run(
        self, parts: Sequence[Part], inputs: Mapping[str, Value], chunks: Sequence[Any], types: Mapping[int, ResultType]
    ) -> dict[int, Any]:
        """Runs the parts on the `chunks`, which are those `inputs`. Gives the results that have `types`, by number.

        They are in the library of the chunks, and are zero wherever no part writes.
        """
        arrays = [on_host(name, chunk, value.dtype) for (name, value), chunk in zip(inputs.items(), chunks)]
        results = {number: np.zeros(shape, dtype.numpy) for number, (shape, dtype) in types.items()}
        for part in parts:
            self._launch(*part, arrays, results)
        return {number: like_inputs(result, chunks) for number, result in results.items()}

    def addresses(self, chunks: Sequence[Any], dtypes: Sequence[DType]) -> list[int] | None:
        """Where unchecked arrays lie, if `run_directly` can take them. Only a GPU's table has that shortcut."""
        return None

    def run_directly(
        self, part: Part, chunks: Sequence[Any], addresses: Sequence[int], types: Mapping[int, ResultType]
    ) -> dict[int, Any] | None:
        """Like `run`, for one part with all the rows. It gives `None` for a call that it leaves to `run`."""
        return None

    def _launch(
        self, runner: Runner, real: Rows, size: int, chunks: Sequence[Array], results: Mapping[int, Array]
    ) -> None:
        pool_graph, layout, count, dims = runner.pool_graph, runner.layout, len(real.place), {str(ROWS): size}
        shapes = [all_fixed(with_dims(value.shape, dims)) for value in pool_graph.graph.inputs.values()]
        rows = real.part(members := np.minimum(np.arange(size), count - 1))
        order = members if real.order is None else real.order[members]
        pairs = zip(layout.types, layout.offsets, layout.sizes)
        tables = [self._tables[layout][:, at : at + length].view(type.dtype.numpy) for type, at, length in pairs]

        inputs = [_fitted(x.take(order, axis), shape) for x, axis, shape in zip(chunks, pool_graph.chunks, shapes)]
        inputs += map(_gathered, tables, [rows.place] * len(tables), shapes[len(inputs) :], pool_graph.states)
        counts = _counts(pool_graph, rows)
        outputs = runner.backend.run([*inputs, *counts[..., None]], dims)

        for (number, axis), output in zip(pool_graph.results.items(), outputs):
            if padded := pool_graph.padded.get(number):
                frames = np.moveaxis(output, (axis, padded[0]), (0, 1))
                frames[np.arange(frames.shape[1]) >= counts[padded[1], :, None]] = 0
            shared: tuple[Any, ...] = _corner(output.shape, results[number].shape)
            results[number][with_item(shared, axis, order[:count])] = output[with_item(shared, axis, slice(count))]
        for table, axis, output in zip(tables, pool_graph.states, outputs[len(pool_graph.results) :]):
            table[other_place(real.place)] = np.moveaxis(output, axis, 0)[:count].reshape(count, table.shape[1])


def _counts(pool_graph: PoolGraph, rows: Rows) -> Array:
    """A vector for each of the graph's counts."""
    if not pool_graph.marks:
        return np.zeros((0, len(rows.place)), np.int32)
    before, after = pool_graph.marks.values()
    end = rows.start if pool_graph.is_ending else np.maximum(rows.start - 1, 0) + rows.lengths
    counts: Array = after[end] - before[rows.start]
    return counts.T


def _gathered(table: Array, places: Array, shape: tuple[int, ...], axis: int) -> Array:
    """The states at some places, as an input of this shape whose rows lie along `axis`."""
    leading = (len(places), *shape[:axis], *shape[axis + 1 :])
    if math.prod(leading[1:]) != table.shape[1]:  # a short stream has not used this state yet
        return np.zeros(shape, table.dtype)
    states: Array = table[places & ~FRESH]
    states[places >= FRESH] = 0
    return np.moveaxis(np.reshape(states, leading), 0, axis)


def _fitted(array: Array, shape: tuple[int, ...]) -> Array:
    """An array, cut or padded with zeros to a shape."""
    if array.shape == shape:
        return array
    fitted, shared = np.zeros(shape, array.dtype), _corner(array.shape, shape)
    fitted[shared] = array[shared]
    return fitted


def _corner(*shapes: tuple[int, ...]) -> tuple[slice, ...]:
    """The index of what arrays of these shapes have in common."""
    return tuple(slice(min(sizes)) for sizes in zip(*shapes))
