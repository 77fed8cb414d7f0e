"""Plans and launches generated kernels."""

from collections.abc import Sequence
from typing import Any

from cgraph.compiler.ir.sizes import Dims, all_fixed, fixed, up
from cgraph.compiler.lowering.headers import prelude
from cgraph.compiler.lowering.program import CudaKernel
from cgraph.runtime.cuda import driver
from cgraph.runtime.cuda.nvrtc import load_function
from cgraph.runtime.cuda.plan import Launch, Plan, Workshop

_BLOCK, _WARP, _MAX_BLOCKS = 256, 32, 1 << 20


def load_kernel(kernel: CudaKernel, source: str, headers: Sequence[str], dims: Dims, workshop: Workshop) -> Any:
    whole = prelude(kernel.needs_wide_index(dims), headers) + source
    return load_function(whole, kernel.name, workshop.gpu, workshop.cache)


class KernelPlan(Plan):
    def __init__(self, kernel: CudaKernel, function: Any, extent: driver.Extent) -> None:
        self.engine, self.buffers = f"generated {kernel.name}", list(kernel.buffers)
        self._sizes, self._function, self._extent = all_fixed(kernel.sizes), function, extent

    @staticmethod
    def of(kernel: CudaKernel, dims: Dims, workshop: Workshop) -> "KernelPlan":
        return KernelPlan(kernel, load_kernel(kernel, kernel.source, (), dims, workshop), _extent(kernel))

    def launch(self, at: Launch) -> None:
        if self._extent.blocks:
            driver.launch(self._function, [*map(at.base, self.buffers), *self._sizes], at.stream, self._extent)


def _extent(kernel: CudaKernel) -> driver.Extent:
    """A kernel loops over any work beyond its blocks."""
    work = fixed(kernel.work)
    if kernel.rows is None:
        return driver.Extent(min(up(work, _BLOCK), _MAX_BLOCKS), _BLOCK)
    length = fixed(kernel.rows.length)
    if length < 8 or (not kernel.rows.contiguous and length <= 1024 and work >= 1 << 14):
        team = 1  # neighbouring threads then read neighbouring rows
    else:
        team = _WARP if length <= 1024 else _BLOCK
    return driver.Extent(min(up(work, _BLOCK // team), _MAX_BLOCKS), team, _BLOCK // team)
