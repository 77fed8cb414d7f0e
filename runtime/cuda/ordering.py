"""Orders work that is queued on different streams."""

import functools
import threading
from typing import Self

import cupy

_runtime = cupy.cuda.runtime


class Turnstile:
    """Work that goes through it runs one piece after another, whichever streams the pieces are on."""

    def __init__(self) -> None:
        self._event, self._lock = cupy.cuda.Event(disable_timing=True), threading.Lock()
        self._stream = 0

    def turn(self, stream: int) -> Self:
        """For a `with`, around the queueing of one piece."""
        self._lock.acquire()
        try:
            if stream or self._stream:  # only the default stream is sure to be the same one as before
                _runtime.streamWaitEvent(stream, self._event.ptr)
        except BaseException:
            self._lock.release()
            raise
        self._stream = stream
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        try:
            _runtime.eventRecord(self._event.ptr, self._stream)
        finally:
            self._lock.release()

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
