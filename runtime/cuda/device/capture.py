"""Lets a call become part of a CUDA graph that its caller is capturing."""

import ctypes
from collections.abc import Callable, Hashable
from typing import TypeVar

from cuda.bindings import driver

from cgraph.runtime.cuda.device.driver import check
from cgraph.runtime.errors import DeviceError
from cgraph.runtime.inputs.arrays import current_streams

Result = TypeVar("Result")
_NOT_CAPTURING = driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p
_SEMAPHORE_BYTES = 64
_kept: dict[int, tuple[Hashable, object]] = {}
"""What graphs use, by the address of a semaphore that the driver posts when the graph is gone."""
_unused: set[Hashable] = set()


def is_capturing(stream: int) -> bool:
    """Whether a CUDA stream is being captured. The default stream never is."""
    return bool(stream and driver.cuStreamIsCapturing(stream)[1] != _NOT_CAPTURING)


def capturing_stream(gpu: int) -> int | None:
    """The current stream of an array library, if it is being captured."""
    for stream in current_streams(gpu):
        if stream and is_capturing(stream):
            return stream
    return None


def refuse_in_capture(gpu: int, what: str) -> None:
    """Raise an error if the caller is capturing, for work that allocates or waits and so would spoil that."""
    if capturing_stream(gpu):
        raise DeviceError(f"{what} while a CUDA graph is being captured")


def relaxed(work: Callable[..., Result], *arguments: object) -> Result:
    """Do `work` with this thread allowed to allocate during a capture."""
    status, usual = driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    check(status)
    try:
        return work(*arguments)
    finally:
        driver.cuThreadExchangeStreamCaptureMode(usual)


def keep_for_graph(stream: int, ours: Hashable, arrays: object) -> None:
    """Keep these alive for as long as the graph that `stream` is captured into, or any copy of it.

    The driver tells of a graph's end on a thread of its own, which should not wait for Python. So it calls `sem_post`.
    """
    status, _, _, graph, *_ = driver.cuStreamGetCaptureInfo(stream)
    check(status)
    semaphore = _libc.malloc(_SEMAPHORE_BYTES)
    _libc.sem_init(ctypes.c_void_p(semaphore), 0, 0)
    _drop_arrays()
    _kept[semaphore] = ours, arrays
    post = driver.CUhostFn(ctypes.cast(_libc.sem_post, ctypes.c_void_p).value)
    flags = driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC.value
    status, token = driver.cuUserObjectCreate(semaphore, post, 1, flags)
    check(status)
    move = driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE.value
    check(*driver.cuGraphRetainUserObject(graph, token, 1, move))


def release_unused() -> None:
    """Let go of what was kept for graphs that are gone. It frees memory, so not during a capture."""
    _drop_arrays()
    _unused.clear()


def _drop_arrays() -> None:
    """Let go of the arrays of graphs that are gone. They only go back to a pool, which a capture allows."""
    for semaphore in list(_kept):
        if _libc.sem_trywait(ctypes.c_void_p(semaphore)) == 0:
            _unused.add(_kept.pop(semaphore)[0])  # the semaphore stays, since another thread may be about to try it
