"""Drives a pool of a model that takes one step a call, and passes its state in and out."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from cgraph.compiler.derived.specializing import specialize
from cgraph.compiler.ir.sizes import Dims, all_fixed
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.compiler.pools.pool_graph import pool_steps
from cgraph.grammar.diagnostics import Code, Mistake
from cgraph.runtime.backends import Backends
from cgraph.runtime.errors import InputError
from cgraph.runtime.pools.driver import Group, Round, expect_no_choice
from cgraph.runtime.pools.signature import Signature
from cgraph.runtime.state_table import Runner


class StepDriver:
    """A `Driver` whose every push is one call of the program."""

    def __init__(self, signature: Signature, backends: Backends, dims: Dims) -> None:
        row = specialize(signature.row, dims, {})
        expect_no_choice(row)
        for name, output in signature.state.items():
            if (given := row.inputs[name].type) != (next := row.outputs[output].type):
                raise InputError(f"the state `{name}` is {given} for one row, but its output `{output}` is {next}")
        stages = backends.compiled(row)
        for reading in stages.checks.readings:
            raise Mistake(Code.STREAM, "a step of a pool cannot have lengths", span=reading.span)
        self._names = [*signature.state]
        self.states: Sequence[TensorType] = [row.inputs[name].type for name in self._names]
        self._types = [row.outputs[name].type for name in signature.results]
        graph = pool_steps(stages.optimized, signature.input_axes, signature.output_axes, signature.state)
        self._runner = backends.pooling(graph, self.states)

    def first_state(self, opening: Mapping[str, Array]) -> Sequence[Array] | None:
        if not opening:
            return None
        zeros = (np.zeros(all_fixed(type.shape), type.dtype.numpy) for type in self.states)
        return [*map(opening.get, self._names, zeros)]

    def push(self, index: Array, frames: int, lengths: Array | None) -> Round:
        counts = [np.ones(len(index), np.int64) for _ in self._types]
        return Round([Group(self._runner, slice(None))], index, index | 1, self._types, counts)

    def close(self, index: Array, frames: Array) -> Round:
        return Round([], index, index, [None] * len(self._types), [np.zeros_like(index) for _ in self._types])

    def runners(self, frames: int) -> Iterator[Runner]:
        yield self._runner
