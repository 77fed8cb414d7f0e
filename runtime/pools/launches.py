"""Turns the rounds of a pool into launches, of which there are only a few sizes."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cgraph.compiler.ir.rows import Rows
from cgraph.compiler.ir.sizes import ceil_div
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import Array
from cgraph.runtime.backends import Table
from cgraph.runtime.errors import InputError
from cgraph.runtime.inputs.binding import Shapes, shapes_of
from cgraph.runtime.pools.driver import Chunks, Driver, Round
from cgraph.runtime.pools.signature import Signature
from cgraph.runtime.pools.slots import SCRATCH
from cgraph.runtime.state_table import Part, ResultType, Runner

_DOUBLING_UP_TO, _MOST_CLOSING = 512, 256
_REMEMBERED_SHAPES = 1 << 12

Results = Mapping[int, Any]
"""The arrays that a round gives, by the numbers of its results."""


class _Usual(NamedTuple):
    """What a push of some shapes came to: one launch, of `size` for its `rows`, with results of these `types`."""

    round: Round
    chunks: Chunks
    rows: int
    size: int
    types: Mapping[int, ResultType]


class Launcher:
    """Runs a driver's rounds on a table. `streams` are `STREAM` records, which it leaves as they are."""

    def __init__(self, signature: Signature, driver: Driver, table: Table, capacity: int) -> None:
        self._inputs, self._driver, self._table, self._capacity = signature.chunks, driver, table, capacity
        self._dtypes = [value.dtype for value in signature.chunks.values()]
        self._axes = [signature.output_axes[name] for name in signature.results]
        self._usual: dict[Shapes, _Usual] = {}

    def push(self, streams: Array, chunks: Chunks, arrays: Sequence[Any]) -> Results:
        round = self._driver.push(streams, chunks)
        parts, types = self._parts(round, streams, chunks.brought), self._types(round, len(streams))
        if round.is_usual and parts:
            if len(self._usual) >= _REMEMBERED_SHAPES:
                self._usual.clear()
            self._usual[chunks.shapes] = _Usual(round, chunks, len(streams), self.room(len(streams)), types)
        return self._table.run(parts, self._inputs, arrays, types)

    def push_as_before(self, streams: Array, inputs: Sequence[Any]) -> tuple[Chunks, Results] | None:
        """A shortcut for unchecked `inputs` that the card reads as they are, in shapes that have come before."""
        addresses = self._table.addresses(inputs, self._dtypes)
        if not (addresses and (usual := self._usual.get(shapes_of(inputs)))):
            return None
        round, chunks, rows, size, types = usual
        if len(streams) != rows or self._driver.push(streams, chunks) is not round:
            return None
        part = round.groups[0][0], Rows(streams["place"], streams["index"], chunks.frames), size
        results = self._table.run_directly(part, inputs, addresses, types)
        return None if results is None else (chunks, results)

    def close(self, streams: Array, like: Sequence[Any]) -> tuple[Results, Sequence[Array]]:
        """Gives the results, in the library of the empty chunks `like`, and their counts."""
        round, counts = self._driver.close(streams)
        parts, types = self._parts(round, streams, 0), self._types(round, len(streams))
        return self._table.run(parts, self._inputs, like, types) if types else {}, counts

    def warm_up(self, runner: Runner, arrays: Sequence[Array]) -> None:
        """Runs every size of launch on one row of `arrays`, until it has a CUDA graph."""
        outputs = zip(runner.pool_graph.results, runner.pool_graph.graph.outputs.values())
        corners = {number: ((1,) * value.rank, value.dtype) for number, value in outputs}
        rows = Rows(np.array([SCRATCH]), np.array([0]), 0)
        # The first turn grows the arena, which drops any graphs. A graph is captured at a size's second launch.
        for size in [*self._rooms(self._most_rows(runner))][::-1] * 3:
            with contextlib.suppress(InputError):  # zeros may be bad indices, which are found after the launch
                self._table.run([(runner, rows, size)], self._inputs, arrays, corners)

    def room(self, rows: int) -> int:
        """The size of the launch for so many rows: a power of two, or past 512 one of four steps to the next."""
        power = 1 << (max(rows, self._table.least_rows) - 1).bit_length()
        step = power if power <= _DOUBLING_UP_TO else power // 8
        return min(ceil_div(rows, step) * step, self._capacity)

    def _rooms(self, most: int) -> Iterator[int]:
        """Every size of launch for up to `most` rows."""
        size = 0
        while size < most:
            yield (size := self.room(size + 1))

    def _most_rows(self, runner: Runner) -> int:
        """Few streams close at once, so their launches need no room for all."""
        return min(self._capacity, _MOST_CLOSING) if runner.pool_graph.is_ending else self._capacity

    def _parts(self, round: Round, streams: Array, lengths: Array | int) -> list[Part]:
        every, parts = Rows(streams["place"], streams["index"], lengths), list[Part]()
        for runner, members in round.groups:
            if runner.has_work and members is not None:
                for first in range(0, len(members), most := self._most_rows(runner)):
                    some = members[first : first + most]
                    parts.append((runner, every.part(some), self.room(len(some))))
            elif runner.has_work and len(streams):
                parts.append((runner, every, self.room(len(streams))))
        return parts

    def _types(self, round: Round, rows: int) -> dict[int, ResultType]:
        shapes: dict[int, Any] = {k: with_item(type.shape, self._axes[k], rows) for k, type in round.types.items()}
        return {k: (shape, round.types[k].dtype) for k, shape in shapes.items()}
