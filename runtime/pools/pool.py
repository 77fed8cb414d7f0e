"""`Pool`, through which many streams share each launch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from cgraph.compiler.forks import forkable_lock
from cgraph.compiler.ir.graph import Graph
from cgraph.compiler.ir.rows import FRESH, ROWS, other_place
from cgraph.compiler.ir.sizes import Dims, all_fixed
from cgraph.compiler.ir.trees import with_dims, with_item
from cgraph.compiler.ir.types import Array
from cgraph.grammar.diagnostics import counted, quoted, reported
from cgraph.runtime.backends import Backends, Table
from cgraph.runtime.errors import InputError
from cgraph.runtime.inputs.binding import (
    Shapes,
    arguments_in_order,
    check_conditions,
    check_dims,
    dims_of,
    integers,
    named_dims,
    on_host,
    shapes_of,
    whole_number,
)
from cgraph.runtime.outputs import packing
from cgraph.runtime.pools.choices import ChoiceDriver, chooses_at_open
from cgraph.runtime.pools.driver import Chunks, Driver
from cgraph.runtime.pools.launches import Launcher
from cgraph.runtime.pools.signature import Signature
from cgraph.runtime.pools.slots import MAX_CAPACITY, SCRATCH, Slots
from cgraph.runtime.pools.steps import StepDriver
from cgraph.runtime.pools.streams import StreamDriver, row_streamer

_REMEMBERED_SHAPES = 1 << 12


class _Setup(NamedTuple):
    """What follows from the pool's other dimensions, once they are known."""

    dims: Dims
    driver: Driver
    table: Table
    launcher: Launcher


class Pool:
    """Streams of one model that each open, push and close at their own pace. `Model.pool` makes one.

    Each equals its own whole run. Any thread may call it, and a call that fails changes nothing.
    """

    def __init__(
        self, graph: Graph, backends: Backends, dim: object, capacity: object, batch: object, state: object
    ) -> None:
        self._slots = Slots(whole_number("`capacity`", capacity, 1, MAX_CAPACITY))
        self._backends, self._lock = backends, forkable_lock()
        with reported(backends.source):
            self._signature = signature = Signature.of(graph, dim, batch, state)
            self._driver_for = _driver_maker(signature, backends)
        self._outputs = packing(signature.results)
        self._bind = functools.lru_cache(_REMEMBERED_SHAPES)(functools.partial(_bind, signature))
        self._setup: _Setup | None = None
        self._waiting: dict[int, Mapping[str, Array]] = {}  # what streams were opened with before there was a setup
        self._last_chunks: Sequence[Any] = []  # a close gives its results in their library
        if not signature.others:
            self._setup = self._set_up({})

    def __repr__(self) -> str:
        return f"<cgraph pool of {self._signature.row.name}, with {len(self.ids):,} of {self.capacity:,} streams open>"

    def __reduce__(self) -> NoReturn:
        raise InputError("a pool cannot be copied or pickled; make another with `model.pool`")

    @property
    def capacity(self) -> int:
        """The most streams that can be open at once."""
        return self._slots.capacity

    @property
    def ids(self) -> Array:
        """The ids of the open streams, oldest first."""
        with self._lock:
            return self._slots.ids

    def open(self, /, **inputs: Any) -> int:
        """Start a stream, and give its id. It takes the inputs that are not pushed, for one row, and copies them."""
        opening = self._opening(inputs) if inputs or self._signature.opening else {}
        with self._lock:
            if opening:
                self._check_opening(opening, self._setup.dims if self._setup else {})
            id = self._slots.new_id()
            if self._setup:
                self._slots.add(id, *self._start(self._setup, id, opening))
            else:
                self._waiting[id] = opening
                self._slots.add(id, SCRATCH, 0)
            return id

    def push(self, ids: Any, /, *inputs: Any, lengths: Any = None, **named: Any) -> tuple[Any, Any]:
        """Take the next chunk of these streams, a row for each. Gives the results, and each row's count of frames.

        `lengths` says how many of the chunk's frames each row brings, if not all.
        """
        ids = integers("ids", ids)
        with self._lock:
            streams, setup = self._slots.find(ids), self._setup
            try:
                is_plain = lengths is None and not named and not self._waiting
                if setup and is_plain and (launched := setup.launcher.push_as_before(streams, inputs)):
                    chunks, results = launched
                else:
                    inputs = (*arguments_in_order("push", self._signature.chunks, inputs, named),)
                    setup, chunks = self._checked_push(ids, streams, shapes_of(inputs), lengths)
                    results = setup.launcher.push(streams, chunks, inputs)
            finally:  # from here on the host works while the card does
                slots = self._slots.check(ids, streams)
            counts = self._outputs(*setup.driver.advance(streams, chunks))
            streams["place"] = other_place(streams["place"])
            streams["frames"] += chunks.brought
            self._setup, self._last_chunks = setup, inputs
            self._slots.update(slots, streams)
            for id in ids.tolist() if self._waiting else ():
                self._waiting.pop(id, None)
            return self._packed(results), counts

    def close(self, ids: Any, /, *, discard: bool = False) -> tuple[Any, Any]:
        """End these streams, and give the rest of their results as `push` does. One that is too short gets none.

        With `discard` none gets any, and nothing runs that could fail.
        """
        ids = integers("ids", ids)
        with self._lock:
            streams, setup = self._slots.find(ids), self._setup
            slots = self._slots.check(ids, streams)
            if setup:
                if discard:
                    streams["index"] = 0
                results, counts = setup.launcher.close(streams, self._no_rows())
            else:
                results, counts = {}, [np.zeros_like(ids) for _ in self._signature.results]
            self._slots.remove(slots)
            for id in ids.tolist() if self._waiting else ():
                self._waiting.pop(id, None)
            return self._packed(results), self._outputs(*counts)

    def warm_up(self, frames: int = 1, /, **dims: int) -> None:
        """Build and capture all that pushes of so many frames need, for any rows, and what closes need.

        `dims` are any other dimensions that no push has fixed yet. No stream is touched.
        """
        frames = whole_number("`frames`", frames, 0)
        with self._lock:
            setup = self._set_up(self._every_dim(dims))
            signature = self._signature
            sizes = {**setup.dims, signature.batch: 1, signature.dim or "": frames}
            types = with_dims(tuple(value.type for value in signature.chunks.values()), sizes)
            chunks = [np.zeros(all_fixed(type.shape), type.dtype.numpy) for type in types]
            for runner in (runner for runner in setup.driver.runners(frames) if runner.has_work):
                setup.launcher.warm_up(runner, chunks)
            self._setup = setup

    def tune(self, frames: int = 1, /, *, rows: int, **dims: int) -> str:
        """Like `Model.tune`, for pushes of so many frames and about so many `rows`. Call it before `warm_up`."""
        frames, rows = whole_number("`frames`", frames, 1), whole_number("`rows`", rows, 1, self.capacity)
        self._backends.expect_gpu()
        with self._lock:
            self._setup = setup = self._set_up(self._every_dim(dims))
            if not (runner := next(setup.driver.runners(frames), None)):
                raise InputError("this pool has nothing to tune until a stream has made its choices; open one first")
            report: str = runner.backend.tune({str(ROWS): setup.launcher.room(rows)})
            return report

    def _checked_push(self, ids: Array, streams: Array, shapes: Shapes, lengths: Any) -> tuple[_Setup, Chunks]:
        """Checks the sizes of a push, and starts any of its streams that have waited for the setup."""
        if self._waiting or len(ids) > self.capacity:
            self._slots.check(ids, streams)
        rows, frames, dims = self._bind(shapes, *self._known_dims(ids).items())
        chunks = Chunks(shapes, frames, None if lengths is None else self._checked_lengths(lengths, rows, frames))
        if len(ids) != rows:
            raise InputError(f"`push` is given {counted(len(ids), 'id')}, but {counted(rows, 'row')}")
        setup = self._set_up(dims)
        if self._waiting:
            self._start_waiting(setup, streams)
        return setup, chunks

    def _set_up(self, dims: Dims) -> _Setup:
        """The setup for these other dimensions. The caller keeps a new one only if it succeeds."""
        if setup := self._setup:
            for name in (name for name in dims if dims[name] != setup.dims[name]) if dims != setup.dims else ():
                raise InputError(f"`{name}` is {setup.dims[name]} for every stream of this pool, found {dims[name]}")
            return setup
        if missing := [name for name in self._signature.others if name not in dims]:
            raise InputError(f"this pool needs a value for {quoted(missing)}; give it to `warm_up`, by name")
        check_conditions(self._signature.row, self._backends.source, dims)
        table = self._backends.state_table(self._slots.places)
        with reported(self._backends.source):
            driver = self._driver_for(table, dims)
        return _Setup(dims, driver, table, Launcher(self._signature, driver, table, self.capacity))

    def _known_dims(self, ids: Array) -> Dims:
        """The other dimensions, or before the setup those that the first of these streams was opened with."""
        if self._setup:
            return self._setup.dims
        opening = self._waiting.get(ids[0], {}) if len(ids) else {}
        return named_dims({name: self._signature.opening[name] for name in opening}, shapes_of([*opening.values()]))

    def _every_dim(self, dims: Dims) -> Dims:
        if unknown := [name for name in dims if name not in self._signature.others]:
            raise InputError(f"this pool has no dimension {quoted(unknown)} to fix")
        fixed = self._setup.dims if self._setup else {}
        return {**fixed, **check_dims(self._signature.row, self._backends.source, dims)}

    def _opening(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Copies of what a stream is opened with. Any state may be left out, and so may the axis of the rows."""
        signature, arrays = self._signature, {}
        wanted = {name: each for name, each in signature.opening.items() if signature.dim or name in inputs}
        for (name, value), given in zip(wanted.items(), arguments_in_order("open", wanted, (), inputs)):
            array, axis = np.array(on_host(name, given, value.dtype)), signature.input_axes.get(name)
            arrays[name] = np.expand_dims(array, axis) if axis is not None and array.ndim == value.rank - 1 else array
        return arrays

    def _check_opening(self, opening: Mapping[str, Array], dims: Dims, whose: str = "") -> None:
        """Checks the sizes that `dims` fix."""
        for name, array in opening.items():
            type, found = with_dims(self._signature.opening[name].type, dims), list(array.shape)
            if len(type.shape) != len(found) or any(isinstance(a, int) and a != b for a, b in zip(type.shape, found)):
                raise InputError(f"the input `{name}`{whose} must be {type} for one row, found the shape {found}")

    def _start_waiting(self, setup: _Setup, streams: Array) -> None:
        """Writes the first states of those `streams` that were opened before the setup."""
        new = np.flatnonzero(streams["index"] == 0)
        for k, id in zip(new, streams["id"][new].tolist()):
            if (opening := self._waiting.get(id)) is not None:
                self._check_opening(opening, setup.dims, f" of the stream {id}")
                streams["place"][k], streams["choice"][k] = self._start(setup, id, opening)

    def _start(self, setup: _Setup, id: int, opening: Mapping[str, Array]) -> tuple[int, int]:
        """Writes a stream's first state. Gives its place and its choice."""
        (layout, state, choice), place = setup.driver.start(opening), self._slots.first_place(id)
        if state is None:
            return place | FRESH, choice
        setup.table.write(layout, place, state)
        return place, choice

    def _checked_lengths(self, given: Any, rows: int, frames: int) -> Array | None:
        """The lengths of a push, or `None` if every row is full."""
        if not self._signature.dim:
            raise InputError("`lengths` needs a pool along a dimension; a step takes all of its input")
        lengths = integers("lengths", given)
        if len(lengths) != rows:
            raise InputError(f"`push` is given {counted(len(lengths), 'length')}, but {counted(rows, 'row')}")
        if (wrong := (lengths < 0) | (lengths > frames)).any():
            raise InputError(f"`lengths` must be from 0 to the chunk's {frames} frames, found {lengths[wrong][0]}")
        return lengths.copy() if (lengths != frames).any() else None

    def _no_rows(self) -> list[Any]:
        """Empty chunks in the library of the last."""
        axes = map(self._signature.input_axes.__getitem__, self._signature.chunks)
        return [chunk[(*[slice(None)] * axis, slice(0))] for chunk, axis in zip(self._last_chunks, axes)]

    def _packed(self, results: Mapping[int, Any]) -> Any:
        return self._outputs(*map(results.get, range(len(self._signature.results))))


def _driver_maker(signature: Signature, backends: Backends) -> Callable[[Table, Dims], Driver]:
    """What makes the driver, once the other dimensions are known. It refuses now what it can."""
    if not (dim := signature.dim):
        return functools.partial(StepDriver, signature, backends)
    if not chooses_at_open(signature):
        return functools.partial(StreamDriver, signature, row_streamer(signature.row, dim, backends))

    def choosing(table: Table, dims: Dims) -> Driver:
        def driver_for(row: Graph) -> Driver:
            return StreamDriver(signature, row_streamer(row, dim, backends), table, dims)

        return ChoiceDriver(signature, backends, driver_for, dims)

    return choosing


def _bind(signature: Signature, shapes: Shapes, *known: tuple[str, int]) -> tuple[int, int, Dims]:
    """Checks the shapes of a push. Gives its rows, its frames, and the other dimensions."""
    dims, found = {**dict(known), **named_dims(signature.chunks, shapes)}, dict(zip(signature.chunks, shapes))
    for name, axis in signature.uneven.items():  # its frames depend on where the rows stand
        if len(found[name]) == signature.chunks[name].rank:
            size: Any = with_dims(signature.chunks[name].shape[axis], dims)
            found[name] = with_item(found[name], axis, size)
    dims = dims_of(signature.chunks, (*found.values(),), dims)
    return dims.pop(signature.batch), dims.pop(signature.dim) if signature.dim else 1, dims
