"""Plans and launches generated kernels."""

from collections.abc import Sequence
from typing import Any

from cgraph.compiler.ir.sizes import Dims, all_fixed, ceil_div, fixed
from cgraph.compiler.kernels.headers import prelude
from cgraph.compiler.kernels.program import CudaKernel
from cgraph.runtime.cuda.device import driver
from cgraph.runtime.cuda.device.nvrtc import load_function
from cgraph.runtime.cuda.plans.plan import Launch, Plan, PlanContext
from cgraph.runtime.cuda.plans.step_planner import Request, StepPlanner

_BLOCK, _WARP, _MAX_BLOCKS = 256, 32, 1 << 20


def load_kernel(kernel: CudaKernel, source: str, headers: Sequence[str], dims: Dims, context: PlanContext) -> Any:
    """Compile and load a kernel's `source` after its `headers`, with indices that are wide enough for `dims`."""
    return load_source(source, kernel.name, headers, context, kernel.needs_wide_index(dims))


def load_source(source: str, name: str, headers: Sequence[str], context: PlanContext, wide_index: bool = False) -> Any:
    """Compile and load the kernel `name` of a `source`, after its `headers`."""
    if (key := (source, name, wide_index)) not in context.functions:  # the cache's key is slow to make
        whole = prelude(wide_index, headers) + source
        context.functions[key] = load_function(whole, name, context.gpu, context.cache, context.waits)
    return context.functions[key]


class KernelPlan(Plan):
    """One launch of a generated kernel, whose arguments are its buffers and then its sizes."""

    def __init__(self, kernel: CudaKernel, function: Any, extent: driver.Extent) -> None:
        self.engine, self.buffers = f"generated {kernel.name}", list(kernel.buffers)
        self._sizes, self._function, self._extent = all_fixed(kernel.sizes), function, extent

    @staticmethod
    def of(kernel: CudaKernel, dims: Dims, context: PlanContext) -> "KernelPlan":
        return KernelPlan(kernel, load_kernel(kernel, kernel.source, kernel.headers, dims, context), _extent(kernel))

    def launch(self, at: Launch) -> None:
        if self._extent.blocks:
            driver.launch(self._function, [*map(at.base, self.buffers), *self._sizes], at.stream, self._extent)


def _extent(kernel: CudaKernel) -> driver.Extent:
    """The launch configuration of a plain kernel, which loops over any work beyond its blocks."""
    work = fixed(kernel.work)
    if kernel.rows is None:
        return driver.Extent(min(ceil_div(work, _BLOCK), _MAX_BLOCKS), _BLOCK)
    length = fixed(kernel.rows.length)
    if length < 8 or (not kernel.rows.contiguous and length <= 1024 and work >= 1 << 14):
        team = 1  # neighbouring threads then read neighbouring rows
    else:
        team = _WARP if length <= 1024 else _BLOCK
    return driver.Extent(min(ceil_div(work, _BLOCK // team), _MAX_BLOCKS), team, _BLOCK // team)


class GeneratedPlanner(StepPlanner[CudaKernel]):
    """Plans plain generated kernels. They have no settings."""

    def plan(self, step: CudaKernel, request: Request) -> list[Plan]:
        return [KernelPlan.of(step.at(request.dims), request.dims, request.context)]
