"""What a call needs to itself: an arena, a cuDNN handle, and the graphs that were captured with them."""

import functools
import gc
import threading
import warnings
import weakref
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import cupy

from cgraph.compiler.kernels.views import ALIGNMENT
from cgraph.runtime.cuda.device.driver import count_nodes
from cgraph.runtime.cuda.device.handles import return_handle, take_handle
from cgraph.runtime.cuda.device.memory import Memory, copy_async
from cgraph.runtime.cuda.device.ordering import Turnstile, whole_card
from cgraph.runtime.cuda.device.refusals import Refused
from cgraph.runtime.cuda.executable import Executable
from cgraph.runtime.errors import OutOfMemory

FAILURES = (Refused, RuntimeError, cupy.cuda.memory.OutOfMemoryError)
_MAX_GRAPHS = 64
_CAPTURE_ATTEMPTS = 3
_MAX_IN_PLACE_GRAPHS, _REMEMBERED_CALLS = 6, 16
_BYTES_FOR_A_NODE, _FREE_NODES = 1 << 10, 256  # a graph of many nodes is captured again only to spare long copies
_capturing = threading.Lock()
_InPlace = tuple[Any, list[int]]
"""A graph that works on the caller's arrays, and the places of those that are still copied."""
_Borrowed = tuple[int, tuple[int, ...]]
"""The address of an arena of the caller's, and those of its arrays that are used in place."""


class _Placed:
    """An executable as it lies in one arena, with its CUDA graphs. It keeps the kernels loaded while they may run.

    outside: the caller's addresses that it always works on, as `Executable.launch` takes them.
    addresses: those of its other inputs and outputs, by place.
    graph: its CUDA graph, once that is captured.
    direct_runs: how often it was launched without a graph.
    in_place: further graphs, by those of the caller's own addresses that they work on, with 0 for the rest.
    spare_captures: how many more of those may be captured.
    recent: the caller's addresses in the last few calls.
    """

    def __init__(self, executable: Executable, arena: int, outside: Sequence[int] = ()) -> None:
        self.arena, self.outside = arena, outside
        self._sizes, self._inputs = executable.sizes, len(executable.inputs)
        self.addresses = executable.addresses(arena, _copied(outside or [0] * len(self._sizes)))
        self.graph: Any = None
        self.direct_runs = 0
        self.spare_captures = 0
        self.in_place: dict[tuple[int, ...], _InPlace] = {}
        self.recent: deque[int] = deque(maxlen=_REMEMBERED_CALLS * len(self._sizes))

    def copy_in(self, addresses: Sequence[int], copied: Iterable[int], stream: int) -> None:
        for k in copied:
            if k < self._inputs:
                copy_async(self.addresses[k], addresses[k], self._sizes[k], stream)

    def copy_out(self, addresses: Sequence[int], copied: Iterable[int], stream: int) -> None:
        for k in copied:
            if k >= self._inputs:
                copy_async(addresses[k], self.addresses[k], self._sizes[k], stream)


class Context:
    """What runs executables: an arena, a cuDNN handle, and the CUDA graphs that were captured with them.

    Its calls run one after another, each on the stream that it is given. A shape's first call launches its kernels one
    by one, and its second captures them as a graph.
    """

    def __init__(self, gpu: int) -> None:
        self._handle, self.stream = take_handle(gpu)
        self.calls, self._whole_card = Turnstile(), whole_card(gpu)
        self._placed: OrderedDict[Hashable, _Placed] = OrderedDict()
        self.arena = Memory(0)
        weakref.finalize(self, _retire, gpu, self._handle, self.stream, self.calls, self._placed).atexit = False

    def run(self, executable: Executable, addresses: Sequence[int], stream: int, on_card: tuple[int, ...] = ()) -> None:
        """Queue one call on `stream`.

        `addresses` are the inputs' and then the outputs'. `on_card` repeats them, with 0 for any that is on the host.
        """
        placed = self._ready(executable)
        found = placed.in_place.get(on_card) or self._in_place(executable, placed, on_card)
        graph, copied = found or (placed.graph, range(len(addresses)))
        self.calls.run(stream, self._queue, executable, placed, graph, addresses, copied, stream)

    def run_on(self, executable: Executable, block: int, size: int, stream: int) -> None:
        """Queue a call that has no output, and whose one input is `size` bytes of pageable memory on the host.

        The driver takes such memory before it returns.
        """
        placed = self._ready(executable)

        def queue() -> None:
            copy_async(placed.addresses[0], block, size, stream)
            self._queue(executable, placed, placed.graph, (), (), stream)

        self.calls.run(stream, queue)

    def run_in(
        self, executable: Executable, addresses: Sequence[int], stream: int, arena: int, in_place: tuple[int, ...]
    ) -> None:
        """Queue a call in an `arena` of the caller's. It has a graph once all its addresses have come before."""
        placed = self._ready(executable, (arena, in_place))
        self.calls.run(stream, self._queue, executable, placed, placed.graph, addresses, _copied(in_place), stream)

    def record(
        self, executable: Executable, addresses: Sequence[int], stream: int, arena: int, in_place: tuple[int, ...]
    ) -> None:
        """Like `run_in`, but it adds the call to the graph that `stream` is captured into."""
        placed, copied = _Placed(executable, arena, in_place), _copied(in_place)
        self._handle.set_stream(stream)
        placed.copy_in(addresses, copied, stream)
        launch = functools.partial(executable.launch, arena, self._handle, in_place, unattended=True, parallel=True)
        if executable.exclusive:
            self._whole_card.capture(stream, launch)
        else:
            launch()
        placed.copy_out(addresses, copied, stream)

    def wait(self) -> None:
        self.calls.drain()

    def reserve(self, size: int) -> None:
        """Grow the arena to at least `size` bytes. If it has to move, every graph is dropped."""
        if size <= self.arena.size:
            return
        self.wait()
        self._placed.clear()  # the graphs hold addresses in the old arena
        generous, self.arena = self.arena.size * 5 // 4, Memory(0)
        try:
            self.arena = Memory(max(size, generous))  # lengths that creep up would otherwise move it at every call
        except OutOfMemory:
            self.arena = Memory(size)

    def capture(self, *executables: Executable, arena: int = 0, in_place: Sequence[int] = ()) -> Any:
        """A CUDA graph of the executables in a row, in this `arena` or its own. `in_place` is as for their `launch`."""
        self._handle.set_stream(self.stream.ptr)
        # Collecting another model would free its memory, which a thread may not do while it captures.
        with _capturing:
            collecting = gc.isenabled()
            try:
                gc.disable()
                return self._captured(executables, arena or self.arena.address, in_place)
            finally:
                if collecting:
                    gc.enable()

    def _captured(self, executables: Sequence[Executable], arena: int, in_place: Sequence[int]) -> Any:
        try:
            self.stream.begin_capture(cupy.cuda.runtime.streamCaptureModeThreadLocal)
            for executable in executables:
                executable.launch(arena, self._handle, in_place, parallel=True)
        finally:
            graph = self.stream.end_capture()
        return graph

    def _ready(self, executable: Executable, borrowed: _Borrowed | None = None) -> _Placed:
        """An executable's place in the arena, or in `borrowed` memory, with its graph if that is due."""
        key = (executable, borrowed) if borrowed else executable
        placed = self._placed.get(key) or self._placed.setdefault(key, self._place(executable, borrowed))
        self._placed.move_to_end(key)
        if placed.graph is None and executable.capturable and 0 < placed.direct_runs <= _CAPTURE_ATTEMPTS:
            self._try_capture(executable, placed)
        return placed

    def _place(self, executable: Executable, borrowed: _Borrowed | None) -> _Placed:
        self.reserve(0 if borrowed else executable.arena_bytes)
        if len(self._placed) >= _MAX_GRAPHS:
            oldest = next(iter(self._placed.values()))
            if oldest.graph or not oldest.outside:  # addresses that came once are many, and hold nothing
                self.wait()
            self._placed.popitem(last=False)
        return _Placed(executable, *borrowed or (self.arena.address, ()))

    def _try_capture(self, executable: Executable, placed: _Placed) -> None:
        """Capture the executable's graph. Any thread that synchronises the device spoils that, so it retries."""
        try:
            placed.graph = self.capture(executable, arena=placed.arena, in_place=placed.outside)
        except FAILURES as error:
            if placed.direct_runs == _CAPTURE_ATTEMPTS:
                message = f"cannot capture a CUDA graph, so this shape's kernels are launched one by one: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=6)
        else:
            cheap = count_nodes(placed.graph) <= _FREE_NODES + sum(executable.sizes) // _BYTES_FOR_A_NODE
            placed.spare_captures = _MAX_IN_PLACE_GRAPHS if cheap and executable.can_run_in_place else 0

    def _in_place(self, executable: Executable, placed: _Placed, addresses: tuple[int, ...]) -> _InPlace | None:
        """Pick the graph that works on most of the caller's `addresses` in place, if there is one.

        Allocators hand out the same few addresses again and again, so a graph is captured for those that recur.
        """
        if placed.spare_captures:
            recurring = tuple([each if each in placed.recent and not each % ALIGNMENT else 0 for each in addresses])
            placed.recent.extend(addresses)
            if any(recurring) and recurring not in placed.in_place:
                placed.spare_captures -= 1
                with suppress(*FAILURES):  # the graph with copies does the same work
                    placed.in_place[recurring] = self.capture(executable, in_place=recurring), _copied(recurring)
            if found := placed.in_place.get(recurring):
                return found
        best = None
        for known, found in placed.in_place.items():
            for wanted, given in zip(known, addresses):
                if wanted and wanted != given:
                    break
            else:
                if not best or len(found[1]) < len(best[1]):
                    best = found
        return best

    def _queue(
        self,
        executable: Executable,
        placed: _Placed,
        graph: Any,
        addresses: Sequence[int],
        copied: Sequence[int],
        stream: int,
    ) -> None:
        """Queue the copies into the arena, the kernels, and the copies out."""
        if copied:
            placed.copy_in(addresses, copied, stream)
        if executable.exclusive:
            self._whole_card.run(stream, self._launch, executable, placed, graph, stream)
        else:
            self._launch(executable, placed, graph, stream)
        placed.copy_out(addresses, copied, stream)

    def _launch(self, executable: Executable, placed: _Placed, graph: Any, stream: int) -> None:
        if graph is not None:
            cupy.cuda.runtime.graphLaunch(graph.graphExec, stream)
            return
        self._handle.set_stream(stream)
        executable.launch(placed.arena, self._handle, placed.outside)
        placed.direct_runs += 1


def _copied(in_place: Sequence[int]) -> list[int]:
    """The places of the inputs and outputs that go through the arena."""
    return [k for k, each in enumerate(in_place) if not each]


def _retire(gpu: int, handle: Any, stream: Any, calls: Turnstile, placed: dict[Hashable, _Placed]) -> None:
    """Wait for the last call of a context that is gone, and give its handle back."""
    calls.drain()
    placed.clear()
    return_handle(gpu, handle, stream)
