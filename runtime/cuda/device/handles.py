"""The handles that plans are built and launched with. One serves one thread at a time, and idle ones are kept."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cupy

from cgraph.runtime.cuda.device import cudnn
from cgraph.runtime.cuda.device.capture import relaxed
from cgraph.runtime.cuda.device.ordering import queue_behind


class Handle:
    """A CUDA stream to launch on, and a cuDNN handle that is set to it. That is slow to make, so it waits for a use."""

    def __init__(self) -> None:
        self.stream = 0
        self._cudnn: Any = None
        self._sides = defaultdict[int, list[Any]](list)  # by stream, since they stay in its capture until that ends

    def set_stream(self, stream: int) -> None:
        self.stream = stream
        if self._cudnn is not None:
            cudnn.set_stream(self._cudnn, stream)

    def side_by_side(self, launches: Sequence[Callable[[], None]]) -> None:
        """Call each function with the handle set to a stream of its own. Those fork from its stream, and join it."""
        main, own = self.stream, self._sides[self.stream]
        while len(own) < len(launches) - 1:
            own.append(relaxed(functools.partial(cupy.cuda.Stream, non_blocking=True)))
        sides = [side.ptr for side in own[: len(launches) - 1]]
        try:
            for side in sides:
                queue_behind(side, main)
            for stream, launch in zip((main, *sides), launches):
                self.set_stream(stream)
                launch()
        finally:
            self.set_stream(main)
            for side in sides:
                queue_behind(main, side)

    @property
    def cudnn(self) -> Any:
        if self._cudnn is None:
            self._cudnn = relaxed(_cudnn_handle, self.stream)  # its first use may be in a capture
        return self._cudnn


def _cudnn_handle(stream: int) -> Any:
    handle = cudnn.create_handle()
    cudnn.set_stream(handle, stream)
    return handle


_idle: defaultdict[int, list[tuple[Handle, Any]]] = defaultdict(list)


def take_handle(gpu: int) -> tuple[Handle, Any]:
    """A handle, and the stream that it is set to. `gpu` must be the current device."""
    try:
        handle, stream = _idle[gpu].pop()
    except IndexError:
        handle, stream = Handle(), cupy.cuda.Stream(non_blocking=True)
    handle.set_stream(stream.ptr)
    return handle, stream


def return_handle(gpu: int, handle: Handle, stream: Any) -> None:
    """Put a handle back among the idle ones. Nothing that was launched or captured with it may run any more."""
    _idle[gpu].append((handle, stream))


@contextmanager
def lease_handle(gpu: int) -> Iterator[Handle]:
    handle, stream = take_handle(gpu)
    try:
        yield handle
    finally:
        return_handle(gpu, handle, stream)
