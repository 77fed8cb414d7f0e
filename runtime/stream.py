"""Runs a model a chunk at a time, by driving the push graph that `compiler.streams` derives."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from cgraph.compiler.ir.branches import Branching
from cgraph.compiler.ir.graph import Graph, Value
from cgraph.compiler.ir.growth import Growth
from cgraph.compiler.ir.sizes import Dims, Symbolic, all_fixed, ceil_div, substitute, symbols
from cgraph.compiler.ir.trees import leaves, symbols_in, with_dims
from cgraph.compiler.ir.types import Array
from cgraph.compiler.streams.derive import derive_push_graph
from cgraph.compiler.streams.frame_counts import FrameCounts
from cgraph.compiler.streams.push_graph import SETTLED, PushGraph
from cgraph.grammar.diagnostics import Code, Mistake, quoted, reported
from cgraph.grammar.text import Source
from cgraph.runtime.backends import Backends
from cgraph.runtime.caches.memory import Lru
from cgraph.runtime.errors import InputError
from cgraph.runtime.inputs.binding import (
    Shapes,
    arguments_in_order,
    check_conditions,
    check_dims,
    dimensions,
    dims_of,
    located,
    named_dims,
    on_host,
    shapes_of,
    where,
    whole_number,
)
from cgraph.runtime.inputs.lengths import LengthReader

_REMEMBERED_SIZES, _REMEMBERED_PUSHES = 16, 1024
_MAX_LENGTHS_TRIED = 1 << 16


def deciding_inputs(graph: Graph, dim: str, given: Mapping[str, Any]) -> dict[str, Array]:
    """Those of a stream's own inputs that a `cond` chooses by. They make its choice once and for all."""
    choices = (node.op.pred for node in graph if isinstance(node.op, Branching))
    sources = set(graph.needed_for(pred for pred in choices if isinstance(pred, Value)))
    own = {name: value for name, value in graph.inputs.items() if name in given and dim not in symbols_in(value.type)}
    return {
        name: np.array(on_host(name, given[name], each.dtype)) for name, each in own.items() if each.node in sources
    }


class Streamer:
    """What all streams of one model along one dimension share: the push graph, and the back end that runs it.

    chunks: the program's inputs that have the dimension, which are given at each push.
    others: its other inputs, which are given when the stream is made.
    unstreamed: the places of the outputs that only the flush gives.
    outputs: packs a push's results, as for a call of the model.
    """

    def __init__(self, graph: Graph, dim: str, lengths: LengthReader, backends: Backends, outputs: Callable[..., Any]):
        self.graph, self.lengths, self.outputs = graph, lengths, outputs
        self.source, self.backends = backends.source, backends
        with reported(self.source):
            for node in (node for node in graph if isinstance(node.op, Branching)):
                message = f"cannot stream along `{dim}`: this choice is made for a whole call"
                raise Mistake(
                    Code.STREAM,
                    message,
                    "give `stream` the inputs that decide it, or fix what does with `specialize`",
                    node.span,
                )
            for reading, nodes in lengths.sources.items():
                if dim in symbols_in(tuple(node.types for node in nodes)):
                    message = f"cannot stream along `{dim}`: these lengths are not known until the stream ends"
                    raise Mistake(Code.STREAM, message, span=reading.span)
            self.push_graph = push_graph = derive_push_graph(graph, dim)
        self.chunks = {name: graph.inputs[name] for name in push_graph.chunks}
        self.others = {name: value for name, value in graph.inputs.items() if name not in push_graph.chunks}
        self.unstreamed = [place for place, whole in enumerate(push_graph.unstreamed) if whole]
        self._prelude = backends.running(push_graph.prelude) if push_graph.prelude.outputs else None
        self._sizers: Lru[_PushSizer] = Lru(_REMEMBERED_SIZES)

    @functools.cached_property
    def backend(self) -> Any:
        """What runs the pushes of a `Stream`. A pool has its own."""
        return self.backends.running(self.push_graph.graph, states=len(self.push_graph.states))

    def sizer(self, dims: Dims) -> _PushSizer:
        key = frozenset(dims.items())
        return self._sizers.get(key, lambda: _PushSizer(self.graph, self.source, self.push_graph, dims))

    def initial(self, others: Sequence[Array], dims: Dims) -> list[Array]:
        """The state that a stream starts with: the prelude's results, or else zeros."""
        computed = {}
        if self._prelude:
            computed = dict(zip(self.push_graph.prelude.outputs, self._prelude.run(others, dims)))
        states = list(self.push_graph.graph.inputs.items())[len(self.chunks) :]
        zeros = {name: np.zeros(all_fixed(with_dims(value.shape, dims)), value.dtype.numpy) for name, value in states}
        return [computed.get(name, each).reshape(each.shape) for name, each in zeros.items()]


class _PushSizer:
    """Works out the sizes of each push, for streams whose other dimensions are `dims`. `push` caches them."""

    def __init__(self, graph: Graph, source: Source, push_graph: PushGraph, dims: Dims) -> None:
        self.dims, self._graph, self._push_graph = dims, graph, push_graph
        self.frame_counts = FrameCounts(push_graph.stages, push_graph.delay_buffers, push_graph.dim, dims)
        sizes = leaves(tuple((node.op, node.types) for node in push_graph.graph), Symbolic)
        self._by_length = tuple({size for size in sizes if push_graph.dim in symbols(size)})
        # What waits for the end is computed all along, so it needs some whole length that the program would take.
        self.stand_in_length = _long_length(graph, source, push_graph.dim, dims) if self._by_length else 0
        self._lengths: Lru[int] = Lru(_REMEMBERED_PUSHES)
        self.push = functools.lru_cache(_REMEMBERED_PUSHES)(self._push)

    def ending(self, frames: int) -> Dims:
        """The push graph's dimensions for the flush after this many frames."""
        counts = self.frame_counts.counts(frames, 0, ending=True)
        return {**self.dims, self._push_graph.dim: self.length_for(frames), **counts}

    def length_for(self, frames: int) -> int:
        """The whole length for a flush. Lengths that give the same sizes get the same one, and so share a plan."""
        dim, stand_in = self._push_graph.dim, self.stand_in_length
        sizes = with_dims(self._by_length, {dim: frames})
        if sizes == with_dims(self._by_length, {dim: stand_in}):
            return stand_in
        return self._lengths.get(sizes, lambda: frames)

    def pushing(self, position: int | None, frames: int) -> Dims:
        """The push graph's dimensions for a push."""
        counts = self.frame_counts.counts(position, frames, ending=False)
        return {**self.dims, self._push_graph.dim: self.stand_in_length, **counts}

    def _push(self, position: int | None, shapes: Shapes) -> tuple[Dims, int, int | None]:
        """Checks the chunks' shapes. Gives the push graph's dimensions, the number of frames, and the next position."""
        chunks, dim = self._push_graph.chunks, self._push_graph.dim
        found = dict(zip(chunks, shapes))
        name, axis = next((name, chunk.axis) for name, chunk in chunks.items() if str(chunk.total) == dim)
        frames = found[name][axis] if axis < len(found[name]) else 0
        dims = self.pushing(position, frames)
        for name, chunk in chunks.items():
            if (expected := with_dims(chunk.piece.shape, dims)) != found[name]:
                type = self._graph.inputs[name].type
                values = where(symbols_in(type.shape), self.dims)
                raise InputError(
                    f"this chunk of `{name}`, which is {type}{values}, must have the shape {list(expected)}, "
                    f"found {list(found[name])}"
                )
        return dims, frames, self.frame_counts.repeated((position or 0) + frames)


def _long_length(graph: Graph, source: Source, name: str, dims: Dims) -> int:
    """A length of stream at which every size has settled, and which meets the program's conditions."""
    conditions = graph.conditions.values()
    period = math.lcm(*(Growth(substitute(each.slack, dims), name).period for each in conditions))
    first = ceil_div(SETTLED, period) * period
    for length in range(first, first + min(period, _MAX_LENGTHS_TRIED)):
        if not (unmet := next((each for each in conditions if each.fails({**dims, name: length})), None)):
            return length
    assert unmet
    raise located(source, unmet.span, f"cannot stream along `{name}`, which may not be large: {unmet.message}")


class _Progress(NamedTuple):
    """All that a push changes. It is replaced whole, as the push's last act, so Ctrl-C leaves it as it was.

    sizer: `None` until the first push has fixed the other dimensions.
    stream_state: the back end's state for the next push.
    last_chunks: those of the latest push. The flush runs on empty slices of them, of the same library and device.
    position: `frames`, reduced to the earliest position from which pushes have the same counts.
    frames: how many have been pushed.
    """

    sizer: _PushSizer | None = None
    stream_state: Any = None
    last_chunks: Sequence[Any] = ()
    position: int | None = None
    frames: int = 0
    has_ended: bool = False


class Stream:
    """A run of a model that takes its inputs a chunk at a time. `Model.stream` makes one.

    For any cutting into chunks, the pieces that it gives, joined, equal the whole run.
    """

    def __init__(self, streamer: Streamer, inputs: Mapping[str, Any]) -> None:
        self._streamer, self._backend, self._dim = streamer, streamer.backend, streamer.push_graph.dim
        given = zip(streamer.others.items(), arguments_in_order("stream", streamer.others, (), inputs))
        self._others = [np.array(on_host(name, array, value.dtype)) for (name, value), array in given]
        self._progress = _Progress()

    def __repr__(self) -> str:
        progress = "ended" if self._progress.has_ended else f"after {self._progress.frames} frames"
        return f"<cgraph stream of {self._streamer.graph.name} along {self._dim}, {progress}>"

    def __reduce__(self) -> NoReturn:
        raise InputError("a stream cannot be copied or pickled; start another with `model.stream`")

    @property
    def latency(self) -> int:
        """How many more input frames an output frame may wait for, after the one at which it starts."""
        push_graph, others = self._streamer.push_graph, self._streamer.others
        if sizer := self._progress.sizer:
            return sizer.frame_counts.latency(push_graph.output_rates)
        dims = named_dims(others, tuple(each.shape for each in self._others))
        if unknown := sorted({*symbols_in((*push_graph.stages, *push_graph.delay_buffers))} - {*dims, self._dim}):
            raise InputError(f"the latency depends on {quoted(unknown)}, which the first push fixes")
        frame_counts = FrameCounts(push_graph.stages, push_graph.delay_buffers, self._dim, dims)
        return frame_counts.latency(push_graph.output_rates)

    def push(self, /, *inputs: Any, **named: Any) -> Any:
        """Take the next chunk of each input that has the dimension, and give the output frames that are ready."""
        streamer, before = self._streamer, self._progress_if_open()
        chunks: Sequence[Any] = inputs
        sizer, results = before.sizer, None
        if sizer:
            stream_state, size = before.stream_state.copy(), functools.partial(sizer.push, before.position)
            results = (
                None if named else self._backend.run_directly(inputs, lambda shapes: size(shapes)[0], stream_state)
            )
        if results is None:
            chunks = arguments_in_order("push", streamer.chunks, inputs, named)
        shapes = shapes_of(chunks)
        sizer = sizer or streamer.sizer(self._first_dims(shapes))
        dims, frames, position = sizer.push(before.position, shapes)
        if not before.sizer:
            stream_state = self._backend.stream_state(streamer.initial(self._others, dims))
        if results is None:
            results = self._backend.run(chunks, dims, stream_state)
        for place in streamer.unstreamed:
            results[place] = None
        result = streamer.outputs(*results)
        self._progress = _Progress(sizer, stream_state, chunks, position, before.frames + frames)
        return result

    def flush(self) -> Any:
        """End the stream, and give the rest. If it is too short for the program, that fails and it stays open."""
        streamer = self._streamer
        sizer, stream_state, last, _, frames, _ = self._progress_if_open()
        if not sizer:
            raise InputError("`flush` needs a `push` before it, though that may be of no frames")
        self._check({**sizer.dims, self._dim: frames})
        axes = (chunk.axis for chunk in streamer.push_graph.chunks.values())
        empty = [chunk[(*[slice(None)] * axis, slice(0))] for chunk, axis in zip(last, axes)]
        results = self._backend.run(empty, sizer.ending(frames), stream_state.copy())
        pairs = zip(results, streamer.push_graph.unstreamed)
        result = streamer.outputs(*[each.reshape(tuple(each.shape)[1:]) if whole else each for each, whole in pairs])
        self._progress = _Progress(sizer, has_ended=True)
        return result

    def tune(self, frames: int, /, **dims: int) -> str:
        """Like `Model.tune`, for steady pushes of so many frames. `dims` are any that no push has fixed yet."""
        streamer, frames = self._streamer, whole_number("`frames`", frames, 1)
        streamer.backends.expect_gpu()
        if not (sizer := self._progress.sizer):
            known = named_dims(streamer.others, shapes_of(self._others))
            known |= check_dims(streamer.graph, streamer.source, dims)
            if missing := [name for name in dimensions(streamer.graph) if name not in (*known, self._dim)]:
                raise InputError(f"tuning needs a value for {quoted(missing)}, or a push before it")
            sizer = streamer.sizer(self._check({name: size for name, size in known.items() if name != self._dim}))
        counts = sizer.frame_counts
        first = counts.repeated(ceil_div(counts.warm, frames) * frames) or 0
        phases = (first + k * frames for k in range(counts.period // math.gcd(counts.period, frames)))
        distinct = {(*sizer.pushing(position, frames).items(),) for position in phases}
        return "".join(self._backend.tune(dict(each)) for each in sorted(distinct))

    def _first_dims(self, shapes: Shapes) -> Dims:
        """The dimensions other than the streamed one, as the first push fixes them."""
        dims = dims_of(self._streamer.others | self._streamer.chunks, (*(each.shape for each in self._others), *shapes))
        del dims[self._dim]
        return self._check(dims)

    def _check(self, dims: Dims) -> Dims:
        """Checks the program's conditions and lengths, and gives `dims` with those that the lengths measure."""
        streamer = self._streamer
        others = dict(zip(streamer.others, self._others))
        check_conditions(streamer.graph, streamer.source, dims)
        return streamer.lengths.read([others.get(name) for name in streamer.graph.inputs], dims)

    def _progress_if_open(self) -> _Progress:
        if self._progress.has_ended:
            raise InputError("the stream has been flushed; start another with `model.stream`")
        return self._progress
