"""Runs a model a chunk at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from cgraph.compiler.ir.graph import Graph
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
    dims_of,
    located,
    named_dims,
    on_host,
    where,
)
from cgraph.runtime.inputs.lengths import LengthReader

_REMEMBERED_SIZES, _REMEMBERED_PUSHES = 16, 1024
_MAX_LENGTHS_TRIED = 1 << 16


class Streamer:
    """What all streams of one model along one dimension share."""

    def __init__(self, graph: Graph, dim: str, lengths: LengthReader, backends: Backends, outputs: Callable[..., Any]):
        self.graph, self.lengths, self.source, self.outputs = graph, lengths, backends.source, outputs
        with reported(self.source):
            for reading, nodes in lengths.sources.items():
                if dim in symbols_in(tuple(node.types for node in nodes)):
                    message = f"cannot stream along `{dim}`: these lengths are not known until the stream ends"
                    raise Mistake(Code.STREAM, message, span=reading.span)
            self.step = step = derive_push_graph(graph, dim)
        self.chunks = {name: graph.inputs[name] for name in step.chunks}
        self.others = {name: value for name, value in graph.inputs.items() if name not in step.chunks}
        self.backend = backends.running(step.graph, states=len(step.states))
        self._prelude = backends.running(step.prelude) if step.prelude.outputs else None
        self._courses: Lru[_Course] = Lru(_REMEMBERED_SIZES)

    def course(self, dims: Dims) -> _Course:
        return self._courses.get(frozenset(dims.items()), lambda: _Course(self.graph, self.source, self.step, dims))

    def first_state(self, others: Sequence[Array], dims: Dims) -> Any:
        """As the back end carries it."""
        computed = dict(zip(self.step.prelude.outputs, self._prelude.run(others, dims))) if self._prelude else {}
        states = list(self.step.graph.inputs.items())[len(self.chunks) :]
        zeros = {name: np.zeros(all_fixed(with_dims(value.shape, dims)), value.dtype.numpy) for name, value in states}
        return self.backend.stream_state([computed.get(name, each).reshape(each.shape) for name, each in zeros.items()])


class _Course:
    """The pushes of streams whose other dimensions are `dims`."""

    def __init__(self, graph: Graph, source: Source, step: PushGraph, dims: Dims) -> None:
        self.dims, self._graph, self._step = dims, graph, step
        self.frame_counts = FrameCounts(step.stages, step.holds, step.name, dims)
        sizes = leaves(tuple((node.op, node.types) for node in step.graph), Symbolic)
        self._by_length = tuple({size for size in sizes if step.name in symbols(size)})
        # What waits for the end is computed all along, so it needs some whole length that the program would take.
        self._meanwhile = _long_length(graph, source, step.name, dims) if self._by_length else 0
        self.push = functools.lru_cache(_REMEMBERED_PUSHES)(self._push)

    def ending(self, frames: int) -> Dims:
        """Lengths that give the same sizes share a plan."""
        name, usual = self._step.name, self._meanwhile
        alike = with_dims(self._by_length, {name: usual}) == with_dims(self._by_length, {name: frames})
        return {**self.dims, name: usual if alike else frames} | self.frame_counts.counts(frames, 0, ending=True)

    def _push(self, position: int | None, shapes: Shapes) -> tuple[Dims, int, int | None]:
        """The step's dimensions, the frames in the chunks, and the next position."""
        step, found = self._step, dict(zip(self._step.chunks, shapes))
        name, axis = next((name, flow.axis) for name, flow in step.chunks.items() if str(flow.total) == step.name)
        frames = found[name][axis] if axis < len(found[name]) else 0
        dims = {**self.dims, step.name: self._meanwhile, **self.frame_counts.counts(position, frames, ending=False)}
        for name, flow in step.chunks.items():
            if (expected := with_dims(flow.piece.shape, dims)) != found[name]:
                type = self._graph.inputs[name].type
                values = where(symbols_in(type.shape), self.dims)
                raise InputError(
                    f"this chunk of `{name}`, which is {type}{values}, must have the shape {list(expected)}, "
                    f"found {list(found[name])}"
                )
        return dims, frames, self.frame_counts.repeated((position or 0) + frames)


def _long_length(graph: Graph, source: Source, name: str, dims: Dims) -> int:
    conditions = graph.conditions.values()
    period = math.lcm(*(Growth(substitute(each.slack, dims), name).period for each in conditions))
    first = ceil_div(SETTLED, period) * period
    for length in range(first, first + min(period, _MAX_LENGTHS_TRIED)):
        if not (unmet := next((each for each in conditions if each.fails({**dims, name: length})), None)):
            return length
    assert unmet
    raise located(source, unmet.span, f"cannot stream along `{name}`, which may not be large: {unmet.message}")


class _Progress(NamedTuple):
    """All that a push changes. It is replaced whole, as the push's last act, so Ctrl-C leaves it as it was."""

    course: _Course | None = None
    stream_state: Any = None
    last_chunks: Sequence[Any] = ()
    position: int | None = None
    frames: int = 0
    has_ended: bool = False


class Stream:
    """Made by `Model.stream`. For any cutting into chunks, the pieces that it gives, joined, equal the whole run."""

    def __init__(self, streamer: Streamer, inputs: Mapping[str, Any]) -> None:
        self._streamer, self._name = streamer, streamer.step.name
        given = zip(streamer.others.items(), arguments_in_order("stream", streamer.others, (), inputs))
        self._others = [np.array(on_host(name, array, value.dtype)) for (name, value), array in given]
        self._progress = _Progress()

    def __repr__(self) -> str:
        progress = "ended" if self._progress.has_ended else f"after {self._progress.frames} frames"
        return f"<cgraph stream of {self._streamer.graph.name} along {self._name}, {progress}>"

    def __reduce__(self) -> NoReturn:
        raise InputError("a stream cannot be copied or pickled; start another with `model.stream`")

    @property
    def latency(self) -> int:
        """How many more input frames an output frame may wait for, after the one at which it starts."""
        step, others = self._streamer.step, self._streamer.others
        if course := self._progress.course:
            return course.frame_counts.latency(step.rates)
        dims = named_dims(others, tuple(each.shape for each in self._others))
        if unknown := sorted({*symbols_in((*step.stages, *step.holds))} - {*dims, self._name}):
            raise InputError(f"the latency depends on {quoted(unknown)}, which the first push fixes")
        return FrameCounts(step.stages, step.holds, self._name, dims).latency(step.rates)

    def push(self, /, *inputs: Any, **named: Any) -> Any:
        """Take the next chunk of each input that has the dimension, and give the output frames that are ready."""
        streamer, before = self._streamer, self._progress_if_open()
        chunks = arguments_in_order("push", streamer.chunks, inputs, named)
        shapes = tuple([tuple(chunk.shape) for chunk in chunks])
        course = before.course or streamer.course(self._first_dims(shapes))
        dims, frames, position = course.push(before.position, shapes)
        stream_state = before.stream_state.copy() if before.course else streamer.first_state(self._others, dims)
        pairs = zip(streamer.backend.run(chunks, dims, stream_state), streamer.step.unstreamed)
        result = streamer.outputs(*[None if whole else each for each, whole in pairs])
        self._progress = _Progress(course, stream_state, chunks, position, before.frames + frames)
        return result

    def flush(self) -> Any:
        """End the stream, and give the rest. If it is too short for the program, that fails and it stays open."""
        streamer, (course, stream_state, last, _, frames, _) = self._streamer, self._progress_if_open()
        if not course:
            raise InputError("`flush` needs a `push` before it, though that may be of no frames")
        self._check({**course.dims, self._name: frames})
        axes = (flow.axis for flow in streamer.step.chunks.values())
        empty = [chunk[(*[slice(None)] * axis, slice(0))] for chunk, axis in zip(last, axes)]
        pairs = zip(streamer.backend.run(empty, course.ending(frames), stream_state.copy()), streamer.step.unstreamed)
        result = streamer.outputs(*[each.reshape(tuple(each.shape)[1:]) if whole else each for each, whole in pairs])
        self._progress = _Progress(course, has_ended=True)
        return result

    def _first_dims(self, shapes: Shapes) -> Dims:
        dims = dims_of(self._streamer.others | self._streamer.chunks, (*(each.shape for each in self._others), *shapes))
        del dims[self._name]
        return self._check(dims)

    def _check(self, dims: Dims) -> Dims:
        streamer, others = self._streamer, dict(zip(self._streamer.others, self._others))
        check_conditions(streamer.graph, streamer.source, dims)
        return streamer.lengths.read([others.get(name) for name in streamer.graph.inputs], dims)

    def _progress_if_open(self) -> _Progress:
        if self._progress.has_ended:
            raise InputError("the stream has been flushed; start another with `model.stream`")
        return self._progress
