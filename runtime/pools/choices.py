"""Drives a pool of a program with `cond`, whose streams each choose by what they are opened with."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from cgraph.compiler.derived.specializing import specialize
from cgraph.compiler.ir.branches import Branching
from cgraph.compiler.ir.graph import Graph, Value
from cgraph.compiler.ir.sizes import Dims
from cgraph.compiler.ir.trees import symbols_in
from cgraph.compiler.ir.types import Array
from cgraph.grammar.diagnostics import reported
from cgraph.runtime.backends import Backends
from cgraph.runtime.inputs.lengths import LengthReader
from cgraph.runtime.pools.driver import Chunks, Driver, Round, Start, covering
from cgraph.runtime.pools.signature import Signature
from cgraph.runtime.state_table import Runner


def chooses_at_open(signature: Signature) -> bool:
    """Whether the program has choices, and they all depend on nothing that streams."""
    preds = [node.op.pred for node in signature.row if isinstance(node.op, Branching)]
    sources = signature.row.needed_for(pred for pred in preds if isinstance(pred, Value))
    is_known = signature.dim not in symbols_in((*preds, *((node.op, node.types) for node in sources)))
    return bool(signature.dim and preds and is_known)


class ChoiceDriver:
    """A `Driver` that has another for each way through the choices that a stream has taken so far.

    A record's `choice` counts them from 1. `driver_for` makes that of a row's program with no choice left.
    """

    def __init__(
        self, signature: Signature, backends: Backends, driver_for: Callable[[Graph], Driver], dims: Dims
    ) -> None:
        self._signature, self._source, self._driver_for, self._dims = signature, backends.source, driver_for, dims
        stages = backends.compiled(signature.row)
        self._reader = LengthReader(stages.padded, stages.checks, backends.weights, backends.source)
        self._drivers: dict[tuple[int, ...], tuple[int, Driver]] = {}

    def start(self, opening: Mapping[str, Array]) -> Start:
        row = self._signature.row
        dims = self._reader.read([opening.get(name) for name in row.inputs], self._dims)
        if (flags := tuple(dims[name] for name in row.measured)) not in self._drivers:
            with reported(self._source):
                self._drivers[flags] = len(self._drivers) + 1, self._driver_for(specialize(row, dims, {}))
        choice, driver = self._drivers[flags]
        return driver.start(opening)._replace(choice=choice)

    def push(self, streams: Array, chunks: Chunks) -> Round:
        return _joined([(own, driver.push(streams[own], _part(chunks, own))) for driver, own in self._split(streams)])

    def advance(self, streams: Array, chunks: Chunks) -> Sequence[Array]:
        counts = self._no_frames(streams)
        for driver, own in self._split(streams):
            counts[:, own] = driver.advance(moved := streams[own], _part(chunks, own))
            streams[own] = moved
        return [*counts]

    def close(self, streams: Array) -> tuple[Round, Sequence[Array]]:
        counts, rounds = self._no_frames(streams), []
        for driver, own in self._split(streams):
            round, counts[:, own] = driver.close(streams[own])
            rounds.append((own, round))
        return _joined(rounds), [*counts]

    def runners(self, frames: int) -> Iterator[Runner]:
        for _, driver in self._drivers.values():
            yield from driver.runners(frames)

    def _split(self, streams: Array) -> list[tuple[Driver, Array]]:
        """Each driver that has some of the streams, with their rows. If none has, the first gives the types."""
        each = [(driver, np.flatnonzero(streams["choice"] == choice)) for choice, driver in self._drivers.values()]
        return [(driver, own) for driver, own in each if len(own)] or each[:1]

    def _no_frames(self, streams: Array) -> Array:
        return np.zeros((len(self._signature.results), len(streams)), np.int64)


def _part(chunks: Chunks, rows: Array) -> Chunks:
    return chunks if chunks.lengths is None else chunks._replace(lengths=chunks.lengths[rows])


def _joined(rounds: Sequence[tuple[Array, Round]]) -> Round:
    """One round of several, which each have some of its rows."""
    groups = [(runner, own if rows is None else own[rows]) for own, round in rounds for runner, rows in round.groups]
    return Round(groups, covering(round.types for _, round in rounds))
