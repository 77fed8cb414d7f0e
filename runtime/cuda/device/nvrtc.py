"""Compiles and loads CUDA source."""

from typing import Any

import cupy

from cgraph.runtime.caches.cache import Cache, Stale
from cgraph.runtime.errors import DeviceError

_OPTIONS = ("--std=c++17",)


def compile_cubin(source: str, architecture: int) -> bytes:
    """It needs no GPU. `architecture` is 90 for sm_90, which is compiled for with its own instructions."""
    nvrtc = cupy.cuda.nvrtc
    program = nvrtc.createProgram(source, "cgraph.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*_OPTIONS, f"--gpu-architecture=sm_{architecture}{'a' * (architecture == 90)}"])
        return bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        raise DeviceError(f"NVRTC cannot compile a kernel: {error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def load_function(source: str, name: str, gpu: int, cache: Cache) -> Any:
    def load(cubin: bytes) -> Any:
        module = cupy.cuda.Module()
        module.load(cubin)
        return module

    def build() -> tuple[Any, bytes]:
        cubin = compile_cubin(source, int(cupy.cuda.Device(gpu).compute_capability))
        return load(cubin), cubin

    def reload(cubin: bytes) -> Any:
        try:
            return load(cubin)
        except cupy.cuda.driver.CUDADriverError:
            raise Stale from None

    return cache.get("kernels", f"{_OPTIONS}\n{source}", build, reload).get_function(name)
