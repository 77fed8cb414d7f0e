"""Compiles and loads CUDA source."""

from typing import Any

import cupy

from cgraph.runtime.caches.cache import Cache, Stale
from cgraph.runtime.cuda.device.background import Deferred
from cgraph.runtime.cuda.device.refusals import NotReady
from cgraph.runtime.errors import DeviceError

_OPTIONS = ("--std=c++17",)
_MOST_UNCLAIMED = 256
_compiling: dict[tuple[str, int], Deferred[bytes]] = {}


def compile_cubin(source: str, architecture: int) -> bytes:
    """Compile source for an `architecture`, such as 90 for sm_90. It needs no GPU."""
    nvrtc = cupy.cuda.nvrtc
    target = "sm_90a" if architecture == 90 else f"sm_{architecture}"  # only sm_90a has wgmma
    program = nvrtc.createProgram(source, "cgraph.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*_OPTIONS, f"--gpu-architecture={target}"])
        return bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        raise DeviceError(f"NVRTC cannot compile a kernel: {error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def load_function(source: str, name: str, gpu: int, cache: Cache, waits: bool = True) -> Any:
    """The kernel `name` of some source, compiled or taken from the cache, and loaded on the card.

    Unless it `waits`, it leaves any compiling to the background, and raises `NotReady` until that is done.
    """

    def load(cubin: bytes) -> Any:
        module = cupy.cuda.Module()
        module.load(cubin)
        return module

    def build() -> tuple[Any, bytes]:
        cubin = _compiled(source, int(cupy.cuda.Device(gpu).compute_capability), waits)
        return load(cubin), cubin

    def reload(cubin: bytes) -> Any:
        try:
            return load(cubin)
        except cupy.cuda.driver.CUDADriverError:
            raise Stale from None

    return cache.get("kernels", f"{_OPTIONS}\n{source}", build, reload).get_function(name)


def _compiled(source: str, architecture: int, waits: bool) -> bytes:
    """As `compile_cubin`, but it takes over what the background has begun. Only NVRTC runs there, never the driver."""
    cubin = _compiling.setdefault((source, architecture), Deferred(lambda: compile_cubin(source, architecture)))
    if not (waits or cubin.is_ready):
        cubin.start()
        for oldest in list(_compiling)[:-_MOST_UNCLAIMED]:  # no later call may come for them
            _compiling.pop(oldest, None)
        raise NotReady
    try:
        return cubin.result()
    finally:
        _compiling.pop((source, architecture), None)
