"""Plans and launches generated kernels."""

from collections.abc import Sequence
from typing import Any

from cgraph.compiler.ir.sizes import Dims, all_fixed, ceil_div, fixed
from cgraph.compiler.kernels.headers import prelude
from cgraph.compiler.kernels.program import CudaKernel
from cgraph.compiler.kernels.teams import BLOCK, Rows
from cgraph.runtime.cuda.device import driver
from cgraph.runtime.cuda.device.nvrtc import load_function
from cgraph.runtime.cuda.plans.plan import Launch, Plan, PlanContext
from cgraph.runtime.cuda.plans.step_planner import Request, StepPlanner

_MAX_BLOCKS = 1 << 20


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
    def of(kernel: CudaKernel, dims: Dims, context: PlanContext) -> Plan:
        function = load_kernel(kernel, kernel.source, kernel.headers, dims, context)
        if kernel.rows:
            return RowPlan(kernel, function, kernel.rows)
        return KernelPlan(kernel, function, _extent(fixed(kernel.work)))

    def launch(self, at: Launch) -> None:
        if self._extent.blocks:
            driver.launch(self._function, [*map(at.base, self.buffers), *self._sizes], at.stream, self._extent)


class RowPlan(Plan):
    """The launches of a row kernel: one, or two if its rows are cut into pieces."""

    def __init__(self, kernel: CudaKernel, function: Any, rows: Rows) -> None:
        self._sizes, self._function, self._launches = all_fixed(kernel.sizes), function, rows.launches()
        self.engine, self.buffers = f"generated {kernel.name}", list(kernel.buffers)
        self.workspace = rows.workspace(self._launches[0])
        if self.workspace:
            self.engine += f", in {self._launches[0].pieces} pieces a row"

    def launch(self, at: Launch) -> None:
        arguments = [*map(at.base, self.buffers), *self._sizes, at.workspace]
        for teams in self._launches:
            if teams.busy:
                driver.launch(self._function, [*arguments, *teams], at.stream, _extent(teams.busy << teams.size_bits))


def _extent(threads: int) -> driver.Extent:
    """The launch configuration of a plain kernel, which loops over any work beyond its blocks."""
    return driver.Extent(min(ceil_div(threads, BLOCK), _MAX_BLOCKS), BLOCK)


class GeneratedPlanner(StepPlanner[CudaKernel]):
    """Plans plain generated kernels. They have no settings."""

    def plan(self, step: CudaKernel, request: Request) -> list[Plan]:
        return [KernelPlan.of(step.at(request.dims), request.dims, request.context)]
