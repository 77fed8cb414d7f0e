"""The table of a pool's states on the CPU, and what it has in common with the one on a GPU."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cgraph.compiler.ir.graph import Value
from cgraph.compiler.ir.rows import ROWS, PoolGraph, Rows
from cgraph.compiler.ir.sizes import all_fixed
from cgraph.compiler.ir.trees import with_dims, with_item
from cgraph.compiler.ir.types import Array, DType, TensorType
from cgraph.runtime.inputs.arrays import like_inputs
from cgraph.runtime.inputs.binding import on_host

ResultType = tuple[tuple[int, ...], DType]


class Runner(NamedTuple):
    """A pool's graph, and the back end that runs it."""

    pool_graph: PoolGraph
    backend: Any

    @property
    def has_work(self) -> bool:
        """Whether it gives anything. The close of a causal network does not."""
        return bool(self.pool_graph.graph.outputs)


class Part(NamedTuple):
    """One launch, which has room for `size` rows. Sizes come in a few steps, so that each is planned only once."""

    runner: Runner
    rows: Rows
    size: int


class NumpyTable:
    """A place for each of so many states of a stream. `states` has the types for one row."""

    least_rows = 1
    """The size of the smallest launch."""

    def __init__(self, states: Sequence[TensorType], places: int) -> None:
        self._states = [np.zeros((places, math.prod(all_fixed(each.shape))), each.dtype.numpy) for each in states]

    def write(self, place: int, state: Sequence[Array]) -> None:
        for table, array in zip(self._states, state):
            table[place] = array.reshape(-1)

    def run(
        self, parts: Sequence[Part], inputs: Mapping[str, Value], chunks: Sequence[Any], types: Mapping[int, ResultType]
    ) -> list[Any]:
        """Runs the parts on the `chunks`, which are those `inputs`. Gives the results that have `types`, by number.

        They are in the library of the chunks, and are zero wherever no part writes.
        """
        arrays = [on_host(name, chunk, value.dtype) for (name, value), chunk in zip(inputs.items(), chunks)]
        results = {number: np.zeros(shape, dtype.numpy) for number, (shape, dtype) in types.items()}
        for part in parts:
            self._launch(part, arrays, results)
        return [like_inputs(result, chunks) for result in results.values()]

    def _launch(self, part: Part, chunks: Sequence[Array], results: Mapping[int, Array]) -> None:
        (pool_graph, backend), real, dims = part.runner, part.rows, {str(ROWS): part.size}
        count, shapes = len(real.order), [with_dims(value.shape, dims) for value in pool_graph.graph.inputs.values()]
        rows = Rows(*(field[np.minimum(np.arange(part.size), count - 1)] for field in real))
        inputs = [chunk.take(rows.order, axis) for chunk, axis in zip(chunks, pool_graph.chunks)]
        if pool_graph.has_positions:
            inputs.append(np.stack([rows.start, rows.end], 1)[..., None])
        for table, shape, axis in zip(self._states, shapes[len(inputs) :], pool_graph.states):
            leading = all_fixed((part.size, *shape[:axis], *shape[axis + 1 :]))
            fits = math.prod(leading[1:]) == table.shape[1]  # if not, a short stream has not used this state yet
            state = table[rows.source].reshape(leading) if fits else np.zeros(leading, table.dtype)
            inputs.append(np.moveaxis(state, 0, axis))
        outputs = backend.run(inputs, dims)
        for (number, axis), output in zip(pool_graph.results.items(), outputs):
            shared: tuple[Any, ...] = tuple(slice(min(sizes)) for sizes in zip(output.shape, results[number].shape))
            results[number][with_item(shared, axis, real.order)] = output[with_item(shared, axis, slice(count))]
        for table, axis, output in zip(self._states, pool_graph.states, outputs[len(pool_graph.results) :]):
            table[real.target] = np.moveaxis(output, axis, 0)[:count].reshape(count, table.shape[1])
