"""Drives a pool of streams along a dimension."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cgraph.compiler.ir.graph import Graph
from cgraph.compiler.ir.rows import PoolGraph
from cgraph.compiler.ir.sizes import Dims, Size
from cgraph.compiler.ir.trees import with_dims, with_item
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.compiler.kernels.state_table import StateLayout
from cgraph.compiler.pools.pool_graph import pool_pushes
from cgraph.compiler.pools.positions import MAX_POSITIONS, Envelope, Positions
from cgraph.grammar.diagnostics import Code, Mistake, counted, reported
from cgraph.runtime.backends import Backends, Table
from cgraph.runtime.errors import InputError
from cgraph.runtime.inputs.lengths import LengthReader
from cgraph.runtime.pools.driver import Chunks, Round, Start, covering, expect_no_choice
from cgraph.runtime.pools.signature import Signature
from cgraph.runtime.state_table import Runner
from cgraph.runtime.stream import Streamer

_REMEMBERED_KINDS, _REMEMBERED_LENGTHS = 16, 1 << 14
_TOO_SHORT = -1


def row_streamer(row: Graph, dim: str, backends: Backends) -> Streamer:
    """What a `Stream` of one row would run on. Raises a located error if a pool cannot run that."""
    expect_no_choice(row)
    stages = backends.compiled(row)
    lengths = LengthReader(stages.padded, stages.checks, backends.weights, backends.source)
    return Streamer(stages.optimized, dim, lengths, backends, tuple)


class _Marks(NamedTuple):
    """How many frames of a tensor a row has in a push: `after[end] - before[index]`."""

    before: Array
    after: Array


class _Kind(NamedTuple):
    """The pushes of one size.

    following: a stream's next index, by the end of its push.
    outputs, uneven: the marks of each output, and of each input of which full rows bring unequal parts.
    general: runs any stream.
    steady: runs those that are past their start, if their first pushes would make it larger.
    by_index: if the rows are full, a stream's next index and then its count of each output, by its index.
    usual: the round of any push that has a row at one of the `longest` indices.
    """

    following: Array
    outputs: Sequence[_Marks]
    uneven: Sequence[_Marks]
    general: Runner
    steady: Runner | None
    by_index: Sequence[Array] = ()
    usual: Round = Round([], {})
    longest: Container[int] = ()


class StreamDriver:
    """A `Driver` whose rows each stand at their own position in the push graph of a `Stream`."""

    def __init__(self, signature: Signature, streamer: Streamer, table: Table, dims: Dims) -> None:
        self._signature, self._backends, self._streamer = signature, streamer.backends, streamer
        self._sizer, self._push_graph = sizer, push_graph = streamer.sizer(dims), streamer.push_graph
        self._dims, self._dim = dims, push_graph.dim
        if sizer.frame_counts.warm + sizer.frame_counts.period > MAX_POSITIONS:
            message = f"a pool needs a stream's pushes to repeat within {MAX_POSITIONS:,} frames, and these do not"
            help = "use `stream`, or a program that holds fewer frames"
            raise Mistake(Code.STREAM, message, help, next(iter(streamer.chunks.values())).node.span)
        self._positions = Positions(sizer.frame_counts)
        self._flushes = self._positions.flushes()
        self._sizes = {**dims, **self._positions.sizes(self._flushes), self._dim: sizer.stand_in_length}
        types = (value.type for name, value in push_graph.graph.inputs.items() if name not in push_graph.chunks)
        self._layout = StateLayout([replace(type, shape=(1, *with_dims(type.shape, self._sizes))) for type in types])
        self._outputs = [*zip(push_graph.graph.outputs.values(), push_graph.output_axes, push_graph.unstreamed)]
        self._kind = functools.lru_cache(_REMEMBERED_KINDS)(self._new_kind)
        self._ending = functools.lru_cache(_REMEMBERED_KINDS)(self._new_ending)
        self._length = functools.lru_cache(_REMEMBERED_LENGTHS)(self._length_for)
        self._types = functools.lru_cache(_REMEMBERED_LENGTHS)(self._types_for)
        for envelope in (self._positions.pushes(1, True), self._flushes):  # refuses now what cannot be batched
            self._graph(envelope, sizer.stand_in_length)
        table.reserve(self._layout)

    def start(self, opening: Mapping[str, Array]) -> Start:
        streamer = self._streamer
        if streamer.lengths.has_work:
            streamer.lengths.read([opening.get(name) for name in streamer.graph.inputs], self._dims)
        if not self._push_graph.prelude.outputs:
            return Start(self._layout)
        return Start(self._layout, streamer.initial([opening[name] for name in streamer.others], self._sizes))

    def push(self, streams: Array, chunks: Chunks) -> Round:
        kind, index = self._kind(chunks.frames, chunks.lengths is not None), streams["index"]
        if len(index) and index.item(0) in kind.longest:
            return kind.usual
        if kind.uneven:
            self._check_parts(_counts(kind.uneven, index, chunks), chunks)
        groups: list[tuple[Runner, Array | None]] = [(kind.general, None)]
        if kind.steady:
            is_steady = index >= self._positions.first_steady
            groups = [(kind.general, np.flatnonzero(~is_steady)), (kind.steady, np.flatnonzero(is_steady))]
        return Round(groups, self._types(None, *map(_most, _counts(kind.outputs, index, chunks))))

    def advance(self, streams: Array, chunks: Chunks) -> Sequence[Array]:
        kind, index = self._kind(chunks.frames, chunks.lengths is not None), streams["index"].copy()
        if kind.by_index:
            streams["index"], *counts = [table.take(index) for table in kind.by_index]
            return counts
        streams["index"] = kind.following.take(_ends(index, chunks))
        return _counts(kind.outputs, index, chunks)

    def close(self, streams: Array) -> tuple[Round, Sequence[Array]]:
        """Streams that have had no push, or are too short for the program, are in no group and get no frames."""
        by_length, index = dict[int, list[int]](), streams["index"]
        for row, (start, frames) in enumerate(zip(index.tolist(), streams["frames"].tolist())):
            if start and (length := self._length(frames)) != _TOO_SHORT:
                by_length.setdefault(length, []).append(row)
        groups, types, counts = [], [], np.zeros((len(self._outputs), len(streams)), np.int64)
        for length, rows in by_length.items():
            (runner, by_index), members = self._ending(length), np.array(rows)
            counts[:, members] = own = by_index.take(index[members], 1)
            groups.append((runner, members))
            types.append(self._types(length, *map(_most, own)))
        types = types or [self._types(self._sizer.stand_in_length, *[0] * len(counts))]
        return Round(groups, covering(types) if len(types) > 1 else types[0]), [*counts]

    def runners(self, frames: int) -> Iterator[Runner]:
        for is_ragged in (False, True):
            kind = self._kind(frames, is_ragged)
            yield from filter(None, (kind.steady, kind.general))
        yield self._ending(self._sizer.stand_in_length)[0]

    def _check_parts(self, counts: Sequence[Array], chunks: Chunks) -> None:
        """Checks that each uneven input is as long as its longest row. With lengths it may be longer."""
        shapes = dict(zip(self._signature.chunks, chunks.shapes))
        for (name, axis), count in zip(self._signature.uneven.items(), counts):
            found, most = shapes[name][axis], _most(count)
            if found < most or (found > most and chunks.lengths is None and len(count)):
                frames = counted(most, "frame")
                raise InputError(f"this chunk of `{name}` must have {frames} for its longest row, found {found}")

    def _new_kind(self, frames: int, is_ragged: bool) -> _Kind:
        general, steady = (self._positions.pushes(frames, is_ragged, is_steady) for is_steady in (False, True))
        length, chunks = self._sizer.stand_in_length, self._push_graph.chunks
        quicker = self._runner(steady, length) if steady.frames != general.frames else None
        outputs = self._marks(general, length, [value.shape[axis] for value, axis, _ in self._outputs])
        uneven = self._marks(general, length, [chunks[name].rate.count for name in self._signature.uneven])
        kind = _Kind(general.following, outputs, uneven, self._runner(general, length), quicker)
        if is_ragged:
            return kind
        index, full = np.arange(self._positions.count), Chunks((), frames, None)
        counts = _counts(outputs, index, full)
        usual = Round([(kind.general, None)], self._types(None, *map(_most, counts)), is_usual=True)
        is_longest = np.all([count == count.max() for count in counts], 0) & (not quicker and not uneven)
        by_index = [general.following[_ends(index, full)], *counts]
        return kind._replace(by_index=by_index, usual=usual, longest={*index[is_longest].tolist()})

    def _new_ending(self, length: int) -> tuple[Runner, Array]:
        """What runs the flush of streams of a length, and each output's count of frames by their index."""
        marks = self._marks(self._flushes, length, [value.shape[axis] for value, axis, _ in self._outputs])
        return self._runner(self._flushes, length), np.array([each.after - each.before for each in marks])

    def _runner(self, envelope: Envelope, length: int) -> Runner:
        return self._backends.pooling(self._graph(envelope, length), self._layout)

    def _graph(self, envelope: Envelope, length: int) -> PoolGraph:
        signature, dims = self._signature, {**self._dims, self._dim: length}
        axes = tuple(signature.output_axes[name] for name in signature.results)
        with reported(self._backends.source):
            return pool_pushes(self._push_graph, envelope, dims, signature.input_axes, axes)

    def _marks(self, envelope: Envelope, length: int, sizes: Sequence[Size]) -> list[_Marks]:
        counts = [envelope.count(with_dims(size, {**self._dims, self._dim: length})) for size in sizes]
        assert None not in counts, "a tensor's frames are a sum of counts"
        before, after = envelope.marks([*filter(None, counts)])
        return [*map(_Marks, before.T.copy(), after.T.copy())]

    def _length_for(self, frames: int) -> int:
        """The whole length for which the flush after so many frames is built, or `_TOO_SHORT`."""
        dims = {**self._dims, self._dim: frames}
        if any(each.fails(dims) for each in self._streamer.graph.conditions.values()):
            return _TOO_SHORT
        return self._sizer.length_for(frames)

    def _types_for(self, length: int | None, *counts: int) -> dict[int, TensorType]:
        """The types of a `Round` with so many frames of each output: a close of streams of a `length`, or a push."""
        dims, types = {**self._dims, self._dim: self._sizer.stand_in_length if length is None else length}, {}
        for number, ((value, axis, is_whole), count) in enumerate(zip(self._outputs, counts)):
            if length is not None or not is_whole:
                types[number] = TensorType(value.dtype, with_dims(with_item(value.shape, axis, count)[is_whole:], dims))
        return types


def _ends(index: Array, chunks: Chunks) -> Array:
    ends: Array = np.maximum(index - 1, 0) + chunks.brought
    return ends


def _counts(marks: Sequence[_Marks], index: Array, chunks: Chunks) -> list[Array]:
    ends = _ends(index, chunks)
    return [each.after.take(ends) - each.before.take(index) for each in marks]


def _most(counts: Array) -> int:
    return int(counts.item(counts.argmax())) if len(counts) else 0  # many times quicker than `max`
