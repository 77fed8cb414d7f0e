"""Compiles generated kernels with NVRTC, and launches them."""

import ctypes
import functools
from typing import Any

import cupy

from cgraph.compiler.ir.sizes import Dims, all_fixed, evaluate, fixed
from cgraph.compiler.lowering.program import CudaKernel
from cgraph.compiler.lowering.writer import prelude
from cgraph.runtime.cuda.heuristics import launch_shape
from cgraph.runtime.cuda.plan import Launch
from cgraph.runtime.errors import DeviceError

_NARROW_INDEX_LIMIT = 1 << 30  # leaves room for a loop's last step


def compile_cubin(source: str, architecture: int) -> bytes:
    """It needs no GPU. `architecture` is 90 for sm_90."""
    nvrtc = cupy.cuda.nvrtc
    program = nvrtc.createProgram(source, "cgraph.cu", [], [])
    try:
        nvrtc.compileProgram(program, ["--std=c++17", f"--gpu-architecture=sm_{architecture}"])
        return bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        raise DeviceError(f"NVRTC cannot compile a kernel: {error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


@functools.lru_cache(maxsize=1024)
def _load(source: str, name: str, wide_index: bool, gpu: int) -> Any:
    module = cupy.cuda.Module()
    module.load(compile_cubin(prelude(wide_index) + source, int(cupy.cuda.Device(gpu).compute_capability)))
    return module.get_function(name)


class KernelPlan:
    workspace = 0
    capturable = True

    def __init__(self, kernel: CudaKernel, dims: Dims, gpu: int) -> None:
        self.engine, self.buffers = f"generated {kernel.name}", list(kernel.buffers)
        self._sizes, self._shape = all_fixed(kernel.sizes), launch_shape(kernel)
        extents = [fixed(kernel.work), *self._sizes, *(evaluate(buffer.elements, dims) for buffer in kernel.buffers)]
        self._function = _load(kernel.source, kernel.name, max(map(abs, extents)) > _NARROW_INDEX_LIMIT, gpu)

    def launch(self, at: Launch) -> None:
        blocks, width, height = self._shape
        if not blocks:
            return
        # A 32-bit parameter is read from the low half of its slot.
        values = (ctypes.c_int64 * (len(self.buffers) + len(self._sizes)))(*map(at.base, self.buffers), *self._sizes)
        slots = (ctypes.c_void_p * len(values))(*(ctypes.addressof(values) + 8 * k for k in range(len(values))))
        arguments = ctypes.addressof(slots)
        cupy.cuda.driver.launchKernel(self._function.ptr, blocks, 1, 1, width, height, 1, 0, at.stream, arguments, 0)
