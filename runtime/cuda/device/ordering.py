"""Orders work that is queued on different streams."""

import threading
from collections.abc import Callable
from typing import TypeVar

import cupy
from cuda.bindings import driver

from cgraph.runtime.cuda.device.driver import check

Result = TypeVar("Result")
_runtime = cupy.cuda.runtime


class Turnstile:
    """Serialises work on the GPU with an event: each piece runs after the last, whichever streams they are on.

    It is no context manager, since Ctrl-C can come between the Python of an `__enter__` and its block.
    """

    def __init__(self) -> None:
        self._event, self._lock = cupy.cuda.Event(disable_timing=True), threading.Lock()
        self._stream, self._in_graphs = 0, False

    def run(self, stream: int, queue: Callable[..., Result], *arguments: object) -> Result:
        """Call `queue`, which puts one piece of work on `stream`, so that the piece runs after all earlier ones."""
        with self._lock:
            if stream or self._stream or self._in_graphs:  # only the default stream is sure to be the same as before
                _runtime.streamWaitEvent(stream, self._event.ptr)
            self._stream = stream
            try:
                return queue(*arguments)
            finally:
                _runtime.eventRecord(self._event.ptr, stream)

    def capture(self, stream: int, queue: Callable[[], None]) -> None:
        """Like `run`, on a stream that is being captured. The graph takes its turn whenever it is replayed."""
        self._in_graphs = True
        wait, record = driver.CUevent_wait_flags, driver.CUevent_record_flags
        check(*driver.cuStreamWaitEvent(stream, self._event.ptr, wait.CU_EVENT_WAIT_EXTERNAL.value))
        queue()
        check(*driver.cuEventRecordWithFlags(self._event.ptr, stream, record.CU_EVENT_RECORD_EXTERNAL.value))

    def drain(self) -> None:
        """Wait until the last piece has run."""
        self._event.synchronize()


_whole_cards: dict[int, Turnstile] = {}


def whole_card(gpu: int) -> Turnstile:
    """The turnstile for kernels whose blocks wait for one another. Two at once could deadlock."""
    return _whole_cards.get(gpu) or _whole_cards.setdefault(gpu, Turnstile())


def queue_behind(stream: int, earlier: int) -> None:
    """Make `stream` wait for all that is now queued on the stream `earlier`."""
    event = cupy.cuda.Event(disable_timing=True)
    _runtime.eventRecord(event.ptr, earlier)
    _runtime.streamWaitEvent(stream, event.ptr)
