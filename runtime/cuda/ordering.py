"""Orders work that is queued on different streams."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import cupy

_runtime = cupy.cuda.runtime


class Turnstile:
    """Work that goes through it runs one piece after another, whichever streams the pieces are on."""

    def __init__(self) -> None:
        self._event, self._lock = cupy.cuda.Event(disable_timing=True), threading.Lock()

    @contextmanager
    def turn(self, stream: int) -> Iterator[None]:
        with self._lock:
            _runtime.streamWaitEvent(stream, self._event.ptr)
            try:
                yield
            finally:
                _runtime.eventRecord(self._event.ptr, stream)

    def drain(self) -> None:
        self._event.synchronize()


_one_for_each_gpu = functools.cache(lambda gpu: Turnstile())
_making = threading.Lock()


def whole_card(gpu: int) -> Turnstile:
    """For kernels whose blocks wait for one another. Two at once could each hold half the card for ever."""
    with _making:
        return _one_for_each_gpu(gpu)


def queue_behind(stream: int, earlier: int) -> None:
    event = cupy.cuda.Event(disable_timing=True)
    _runtime.eventRecord(event.ptr, earlier)
    _runtime.streamWaitEvent(stream, event.ptr)
