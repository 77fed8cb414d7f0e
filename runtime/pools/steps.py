"""Drives a pool of a model that takes one step a call, and passes its state in and out."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from cgraph.compiler.derived.specializing import specialize
from cgraph.compiler.ir.sizes import Dims, all_fixed
from cgraph.compiler.ir.types import Array
from cgraph.compiler.kernels.state_table import StateLayout
from cgraph.compiler.pools.pool_graph import pool_steps
from cgraph.grammar.diagnostics import Code, Mistake
from cgraph.runtime.backends import Backends, Table
from cgraph.runtime.errors import InputError
from cgraph.runtime.pools.driver import Chunks, Round, Start, expect_no_choice
from cgraph.runtime.pools.signature import Signature
from cgraph.runtime.state_table import Runner


class StepDriver:
    """A `Driver` whose every push is one call of the program."""

    def __init__(self, signature: Signature, backends: Backends, table: Table, dims: Dims) -> None:
        row = specialize(signature.row, dims, {})
        expect_no_choice(row)
        for name, output in signature.state.items():
            if (given := row.inputs[name].type) != (next := row.outputs[output].type):
                raise InputError(f"the state `{name}` is {given} for one row, but its output `{output}` is {next}")
        stages = backends.compiled(row)
        for reading in stages.checks.readings:
            raise Mistake(Code.STREAM, "a step of a pool cannot have lengths", span=reading.span)
        self._names = [*signature.state]
        self._layout = StateLayout([row.inputs[name].type for name in self._names])
        graph = pool_steps(stages.optimized, signature.input_axes, signature.output_axes, signature.state)
        self._runner = backends.pooling(graph, self._layout)
        types = (row.outputs[name].type for name in signature.results)
        self._round = Round([(self._runner, None)], dict(enumerate(types)), is_usual=True)
        table.reserve(self._layout)

    def start(self, opening: Mapping[str, Array]) -> Start:
        if not opening:
            return Start(self._layout)
        zeros = (np.zeros(all_fixed(type.shape), type.dtype.numpy) for type in self._layout.types)
        return Start(self._layout, [*map(opening.get, self._names, zeros)])

    def push(self, streams: Array, chunks: Chunks) -> Round:
        return self._round

    def advance(self, streams: Array, chunks: Chunks) -> Sequence[Array]:
        streams["index"] = 1
        return [np.ones(len(streams), np.int64) for _ in self._round.types]

    def close(self, streams: Array) -> tuple[Round, Sequence[Array]]:
        return Round([], {}), [np.zeros(len(streams), np.int64) for _ in self._round.types]

    def runners(self, frames: int) -> Iterator[Runner]:
        yield self._runner
