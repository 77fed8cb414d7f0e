"""Drives a pool of streams along a dimension."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cgraph.compiler.ir.rows import PoolGraph
from cgraph.compiler.ir.sizes import Dims, all_fixed, evaluate, substitute, symbol
from cgraph.compiler.ir.trees import with_dims, with_item
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.compiler.pools.pool_graph import pool_pushes
from cgraph.compiler.pools.positions import MAX_POSITIONS, Envelope, Positions
from cgraph.grammar.diagnostics import Code, Mistake, reported
from cgraph.runtime.backends import Backends
from cgraph.runtime.inputs.lengths import LengthReader
from cgraph.runtime.pools.driver import Group, Round, expect_no_choice
from cgraph.runtime.pools.signature import Signature
from cgraph.runtime.state_table import Runner
from cgraph.runtime.stream import Streamer

_REMEMBERED_KINDS, _REMEMBERED_LENGTHS = 16, 1 << 14
_TOO_SHORT = -1


def row_streamer(signature: Signature, backends: Backends) -> Streamer:
    """What a `Stream` of one row would run on. Raises a located error if a pool cannot run that."""
    row, dim = signature.row, signature.dim
    assert dim
    expect_no_choice(row)
    stages = backends.compiled(row)
    lengths = LengthReader(stages.padded, stages.checks, backends.weights, backends.source)
    streamer = Streamer(stages.optimized, dim, lengths, backends, tuple)
    for name, chunk in streamer.push_graph.chunks.items():
        if chunk.total != substitute(chunk.total, {dim: 1}) * symbol(dim):
            message = f"the rows of a push could bring unequal parts of `{name}`, whose size is no multiple of `{dim}`"
            raise Mistake(Code.STREAM, message, span=row.inputs[name].node.span)
    return streamer


class _Count(NamedTuple):
    """How many frames of an output a row gets: `after[end] - before[index]`."""

    before: Array
    after: Array


class _Kind(NamedTuple):
    """The pushes of one size.

    general: runs any stream.
    steady: runs those that are past their start, if their first pushes would make it larger.
    """

    following: Array
    counts: Sequence[_Count]
    general: Runner
    steady: Runner | None


class StreamDriver:
    """A `Driver` whose rows each stand at their own position in the push graph of a `Stream`."""

    def __init__(self, signature: Signature, backends: Backends, streamer: Streamer, dims: Dims) -> None:
        self._signature, self._backends, self._streamer = signature, backends, streamer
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
        self.states: Sequence[TensorType] = [
            replace(type, shape=(1, *with_dims(type.shape, self._sizes))) for type in types
        ]
        self._outputs = [*zip(push_graph.graph.outputs.values(), push_graph.output_axes, push_graph.unstreamed)]
        self._kind = functools.lru_cache(_REMEMBERED_KINDS)(self._new_kind)
        self._ending = functools.lru_cache(_REMEMBERED_KINDS)(self._new_ending)
        self._length = functools.lru_cache(_REMEMBERED_LENGTHS)(self._length_for)
        self._types = functools.lru_cache(_REMEMBERED_LENGTHS)(self._types_for)
        for envelope in (self._positions.pushes(1, True), self._flushes):  # refuses now what cannot be batched
            self._graph(envelope, sizer.stand_in_length)

    def first_state(self, opening: Mapping[str, Array]) -> Sequence[Array] | None:
        streamer = self._streamer
        streamer.lengths.read([opening.get(name) for name in streamer.graph.inputs], self._dims)
        if not self._push_graph.prelude.outputs:
            return None
        return streamer.initial([opening[name] for name in streamer.others], self._sizes)

    def push(self, index: Array, frames: int, lengths: Array | None) -> Round:
        kind = self._kind(frames, lengths is not None)
        end = np.maximum(index - 1, 0) + (frames if lengths is None else lengths)
        groups = [Group(kind.general, slice(None))]
        if kind.steady:
            is_steady = index >= self._positions.first_steady
            groups = [Group(kind.general, np.flatnonzero(~is_steady)), Group(kind.steady, np.flatnonzero(is_steady))]
        counts = [each.after.take(end) - each.before.take(index) for each in kind.counts]
        types = self._types(self._sizer.stand_in_length, *[int(each.max(initial=0)) for each in counts])
        given = [None if whole else type for type, whole in zip(types, self._push_graph.unstreamed)]
        return Round(groups, end, kind.following.take(end), given, counts)

    def close(self, index: Array, frames: Array) -> Round:
        """Streams that have had no push, or are too short for the program, are in no group and get no frames."""
        lengths = np.where(index, np.array([*map(self._length, frames.tolist())], np.int64), _TOO_SHORT)
        groups, counts, types = [], [np.zeros_like(index) for _ in self._outputs], []
        for length in sorted({*lengths.tolist()} - {_TOO_SHORT}):
            (runner, own), members = self._ending(length), np.flatnonzero(lengths == length)
            groups.append(Group(runner, members))
            for count, each in zip(counts, own):
                count[members] = each.after[index[members]] - each.before[index[members]]
            types.append(self._types(length, *[int(count.max()) for count in counts]))
        types = types or [self._types(self._sizer.stand_in_length, *[0] * len(counts))]
        return Round(groups, index, index, [*map(_covering, zip(*types))], counts)

    def runners(self, frames: int) -> Iterator[Runner]:
        for is_ragged in (False, True):
            kind = self._kind(frames, is_ragged)
            yield from filter(None, (kind.steady, kind.general))
        yield self._ending(self._sizer.stand_in_length)[0]

    def _new_kind(self, frames: int, is_ragged: bool) -> _Kind:
        general, steady = (self._positions.pushes(frames, is_ragged, is_steady) for is_steady in (False, True))
        length = self._sizer.stand_in_length
        quicker = self._runner(steady, length) if steady.frames != general.frames else None
        return _Kind(general.following, self._counts(general, length), self._runner(general, length), quicker)

    def _new_ending(self, length: int) -> tuple[Runner, list[_Count]]:
        return self._runner(self._flushes, length), self._counts(self._flushes, length)

    def _runner(self, envelope: Envelope, length: int) -> Runner:
        return self._backends.pooling(self._graph(envelope, length), self.states)

    def _graph(self, envelope: Envelope, length: int) -> PoolGraph:
        signature, dims = self._signature, {**self._dims, self._dim: length}
        axes = tuple(signature.output_axes[name] for name in signature.results)
        with reported(self._backends.source):
            return pool_pushes(self._push_graph, envelope, dims, signature.input_axes, axes)

    def _counts(self, envelope: Envelope, length: int) -> list[_Count]:
        counts = []
        for value, axis, _ in self._outputs:
            split = envelope.split(with_dims(value.shape[axis], {**self._dims, self._dim: length}))
            assert split, "an output's frames are a sum of counts"
            same, weights = split[0], np.zeros(envelope.before.shape[1], np.int64) if split[1] is None else split[1]
            counts.append(_Count(envelope.before @ weights, envelope.after @ weights + evaluate(same, {})))
        return counts

    def _length_for(self, frames: int) -> int:
        """The whole length for which the flush after so many frames is built, or `_TOO_SHORT`."""
        dims = {**self._dims, self._dim: frames}
        if any(each.fails(dims) for each in self._streamer.graph.conditions.values()):
            return _TOO_SHORT
        return self._sizer.length_for(frames)

    def _types_for(self, length: int, *counts: int) -> list[TensorType]:
        """The type of each output for one row, which has so many frames."""
        dims, types = {**self._dims, self._dim: length}, []
        for (value, axis, is_whole), count in zip(self._outputs, counts):
            shape = with_dims(with_item(value.shape, axis, count)[is_whole:], dims)
            types.append(TensorType(value.dtype, shape))
        return types


def _covering(types: Sequence[TensorType]) -> TensorType:
    """The least type that has room for each of these."""
    return TensorType(types[0].dtype, tuple(map(max, zip(*(all_fixed(each.shape) for each in types)))))
