"""cuDNN handles. One serves one thread at a time and is slow to make, so idle ones are kept, each with a stream."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cudnn
import cupy

_idle: defaultdict[int, list[tuple[Any, Any]]] = defaultdict(list)


def take_handle(gpu: int) -> tuple[Any, Any]:
    """A handle, and the stream that it is set to. `gpu` must be the current device."""
    try:
        handle, stream = _idle[gpu].pop()
    except IndexError:
        handle, stream = cudnn.create_handle(), cupy.cuda.Stream(non_blocking=True)
    cudnn.set_stream(handle, stream.ptr)
    return handle, stream


def return_handle(gpu: int, handle: Any, stream: Any) -> None:
    """Put a handle back among the idle ones. Nothing that was launched or captured with it may run any more."""
    _idle[gpu].append((handle, stream))


@contextmanager
def lease_handle(gpu: int) -> Iterator[Any]:
    handle, stream = take_handle(gpu)
    try:
        yield handle
    finally:
        return_handle(gpu, handle, stream)
