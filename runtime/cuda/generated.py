"""Compiles generated kernels with NVRTC, and launches them."""

import ctypes
from typing import Any

import cupy

from cgraph.compiler.ir.sizes import Dims, all_fixed, evaluate, fixed
from cgraph.compiler.lowering.program import CudaKernel
from cgraph.compiler.lowering.writer import prelude
from cgraph.runtime.caches.cache import Cache, Stale
from cgraph.runtime.cuda.plan import Launch, Plan, Workshop
from cgraph.runtime.errors import DeviceError

_OPTIONS = ("--std=c++17",)
_BLOCK, _WARP, _MAX_BLOCKS = 256, 32, 1 << 20
_NARROW_INDEX_LIMIT = 1 << 30  # leaves room for a loop's last step


def compile_cubin(source: str, architecture: int) -> bytes:
    """It needs no GPU. `architecture` is 90 for sm_90."""
    nvrtc = cupy.cuda.nvrtc
    program = nvrtc.createProgram(source, "cgraph.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*_OPTIONS, f"--gpu-architecture=sm_{architecture}"])
        return bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        raise DeviceError(f"NVRTC cannot compile a kernel: {error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def load_function(source: str, name: str, gpu: int, cache: Cache) -> Any:
    def load(cubin: bytes) -> Any:
        module = cupy.cuda.Module()
        module.load(cubin)
        return module.get_function(name)

    def build() -> tuple[Any, bytes]:
        cubin = compile_cubin(source, int(cupy.cuda.Device(gpu).compute_capability))
        return load(cubin), cubin

    def reload(cubin: bytes) -> Any:
        try:
            return load(cubin)
        except cupy.cuda.driver.CUDADriverError:
            raise Stale from None

    return cache.get("kernels", f"{_OPTIONS}\n{source}", build, reload)


class KernelPlan(Plan):
    def __init__(self, kernel: CudaKernel, dims: Dims, workshop: Workshop) -> None:
        self.engine, self.buffers = f"generated {kernel.name}", list(kernel.buffers)
        self._sizes, self._shape = all_fixed(kernel.sizes), _launch_shape(kernel)
        extents = [fixed(kernel.work), *self._sizes, *(evaluate(buffer.elements, dims) for buffer in kernel.buffers)]
        wide_index = max(map(abs, extents)) > _NARROW_INDEX_LIMIT
        self._function = load_function(prelude(wide_index) + kernel.source, kernel.name, workshop.gpu, workshop.cache)

    def launch(self, at: Launch) -> None:
        blocks, width, height = self._shape
        if not blocks:
            return
        # A 32-bit parameter is read from the low half of its slot.
        values = (ctypes.c_int64 * (len(self.buffers) + len(self._sizes)))(*map(at.base, self.buffers), *self._sizes)
        slots = (ctypes.c_void_p * len(values))(*(ctypes.addressof(values) + 8 * k for k in range(len(values))))
        arguments = ctypes.addressof(slots)
        cupy.cuda.driver.launchKernel(self._function.ptr, blocks, 1, 1, width, height, 1, 0, at.stream, arguments, 0)


def _launch_shape(kernel: CudaKernel) -> tuple[int, int, int]:
    """The number of blocks, and a block's width and height. A kernel loops over any work beyond them."""
    work = fixed(kernel.work)
    if kernel.rows is None:
        return min(-(-work // _BLOCK), _MAX_BLOCKS), _BLOCK, 1
    length = fixed(kernel.rows.length)
    if length < 8 or (not kernel.rows.contiguous and length <= 1024 and work >= 1 << 14):
        team = 1  # neighbouring threads then read neighbouring rows
    else:
        team = _WARP if length <= 1024 else _BLOCK
    return min(-(-work // (_BLOCK // team)), _MAX_BLOCKS), team, _BLOCK // team
