"""Plans tiled kernels. A setting is a tiling."""

import json
from typing import Any

from cgraph.compiler.ir.sizes import Dims, evaluate
from cgraph.compiler.kernels.cudnn_graph import CudnnGraph
from cgraph.compiler.kernels.program import Alternative, CudaKernel, Kernel
from cgraph.compiler.kernels.target import Device
from cgraph.compiler.kernels.tiled.source import HEADERS, kernel_source
from cgraph.compiler.kernels.tiled.step import CudnnFit, Tiled
from cgraph.compiler.kernels.tiled.tilings import Grid, Tiling, fits, microseconds, promising_tilings, ranked_tilings
from cgraph.runtime.caches.tuning import Setting, nearby
from cgraph.runtime.cuda.device import driver
from cgraph.runtime.cuda.device.refusals import Refused
from cgraph.runtime.cuda.plans.generated import KernelPlan, load_kernel
from cgraph.runtime.cuda.plans.plan import MAX_ELEMENTS, Plan, PlanContext
from cgraph.runtime.cuda.plans.step_planner import Preference, Request, Search, StepPlanner

_GOOD_ENOUGH, _NEAR = 1.25, 2
_TUNED_AS_OUTSIDER = 3  # how many tilings are tried where cuDNN should be faster
# On an H100: microseconds to start, and then multiply-adds and bytes in each.
# The tiled kernel's are the best that it does.
_CUDNN_SPEEDS = {
    CudnnFit.BLAS: (3.5, 350e6, 2.8e6),
    CudnnFit.READY: (5.5, 300e6, 2.5e6),
    CudnnFit.COMPILED: (8, 165e6, 1.5e6),
    CudnnFit.AWKWARD: (12, 100e6, 0.9e6),
    CudnnFit.THIN: (8, 20e6, 0.9e6),
    CudnnFit.WITHOUT_TENSOR_CORES: (12, 12e6, 0.6e6),
}
_TILED_LAUNCH, _TILED_RATE = 3, 220e6
_SHORT_GRAPH, _FURTHER_RATE = 3, 1.2e6  # past a product, a bias and an activation, each operation slows a cuDNN graph
_PLAIN_LAUNCH, _PLAIN_BANDWIDTH = 2, 3e6
_PACKING_RATE = 0.2e6  # elements


class TiledPlan(KernelPlan):
    """One launch of a tiled kernel under one tiling."""

    def __init__(self, step: Tiled, dims: Dims, context: PlanContext, setting: Setting | None) -> None:
        kernel, grid = step.kernel.at(dims), grid_of(step, dims)
        key = kernel.source, step.stencil, setting, kernel.needs_wide_index(dims)
        # Writing its source takes longer than all the rest.
        tiling, function, extent = context.functions.get(key) or _loaded(step, kernel, dims, context, setting)
        if setting:
            context.functions[key] = tiling, function, extent
        if (blocks := tiling.blocks(grid)) > MAX_ELEMENTS:
            raise Refused("it would have 2^31 blocks or more")
        super().__init__(kernel, function, extent._replace(blocks=blocks))
        self.engine, self.setting = str(tiling), tiling.setting


def _loaded(
    step: Tiled, kernel: CudaKernel, dims: Dims, context: PlanContext, setting: Setting | None
) -> tuple[Tiling, Any, driver.Extent]:
    """The tiling of a setting or else the untuned one, its function, and the extent of one block."""
    device = driver.describe_device(context.gpu, context.cache)
    if not fits(step.stencil, device):
        raise Refused("it needs sm_80 or later, and room in shared memory for a filter's whole window")
    tiling = Tiling.of(step.stencil, setting or untuned_setting(step, grid_of(step, dims), device, context))
    function = load_kernel(kernel, kernel_source(kernel, tiling, device), HEADERS, dims, context)
    driver.allow(function, tiling.shared_bytes, clusters=False)
    return tiling, function, driver.Extent(1, 32 * tiling.warps, tiling.shared_bytes)


def grid_of(step: Tiled, dims: Dims) -> Grid:
    """How many output positions the step has along the batch and each spatial axis."""
    return tuple([evaluate(size, dims) for size in step.grid])


def untuned_setting(step: Tiled, grid: Grid, device: Device, context: PlanContext) -> Setting:
    """The tiling to use without tuning: one that is compiled already if it is nearly as good, and otherwise the best.

    What was chosen before makes no difference to a result, since every tiling gives the same bits.
    """
    key = f"the tilings of {step.stencil} {step.kernel.source}"
    earlier = context.cache.in_memory("plans", key, dict[Grid, Setting])

    def time(setting: Setting) -> float:
        return microseconds(Tiling.of(step.stencil, setting), grid, device)

    def choose() -> tuple[Setting, bytes]:
        ready = min(dict.fromkeys(list(earlier.values())), key=time, default=None)
        if not (ready and nearby(list(earlier), grid, _NEAR)):
            best = ranked_tilings(step.stencil, grid, device)[0].setting
            ready = earlier[grid] = ready if ready and time(ready) <= _GOOD_ENOUGH * time(best) else best
        return ready, json.dumps(ready).encode()

    def load(stored: bytes) -> Setting:
        setting = tuple(json.loads(stored))
        if not nearby(list(earlier), grid, _NEAR):
            earlier[grid] = setting
        return setting

    return context.cache.get("plans", f"{key} at {grid}", choose, load)


class TiledPlanner(StepPlanner[Tiled]):
    """Plans tiled kernels, and weighs them against cuDNN."""

    def plan(self, step: Tiled, request: Request) -> list[Plan]:
        return [TiledPlan(step, request.dims, request.context, request.setting)]

    def reorder(self, kernel: Kernel, preference: Preference, dims: Dims, context: PlanContext) -> Preference:
        """Put the tiled kernel first if it should be faster than cuDNN, and otherwise just before the plain one."""
        alternative = kernel.by_id[Tiled.kind]
        step, ids = alternative.lead, [id for id in preference.ids if id != Tiled.kind]
        assert isinstance(step, Tiled)
        device, grid = driver.describe_device(context.gpu, context.cache), grid_of(step, dims)
        reason = preference.reason
        if kernel.preferred_algorithm == "auto" and not alternative.last_resort and fits(step.stencil, device):
            cudnn, at_best = _estimates(kernel, step, dims)
            if cudnn > at_best:
                own = microseconds(Tiling.of(step.stencil, untuned_setting(step, grid, device, context)), grid, device)
                own += _packing(step)
                reason = f"it should take {own:.1f} µs as a tiled kernel, and {cudnn:.1f} µs by cuDNN"
                if own < cudnn:
                    return Preference([Tiled.kind, *ids], reason)
        ids.insert(max(len(ids) - 1, 1), Tiled.kind)
        return Preference(ids, reason)

    def searches(
        self, step: Tiled, alternative: Alternative, untuned: Alternative, dims: Dims, context: PlanContext
    ) -> list[Search]:
        device = driver.describe_device(context.gpu, context.cache)
        tilings = promising_tilings(step.stencil, grid_of(step, dims), device)
        return [
            Search([tiling.setting]) for tiling in tilings[: None if alternative is untuned else _TUNED_AS_OUTSIDER]
        ]


def _estimates(kernel: Kernel, step: Tiled, dims: Dims) -> tuple[float, float]:
    """The microseconds that cuDNN should take, and the fewest that any tiling could."""
    work = evaluate(kernel.multiply_adds, dims) * step.stencil.dtype.bytes / 2  # TF32 takes twice as long
    launch, rate, bandwidth = _CUDNN_SPEEDS[step.cudnn_fit]
    # cuDNN leaves a pooling or a gate to a kernel of its own.
    apart = [each for alternative in kernel.alternatives for each in alternative.steps if isinstance(each, Kernel)]
    product, *followers = apart or [kernel]
    cudnn = launch + max(work / rate, evaluate(product.bytes, dims) / bandwidth)
    if isinstance(graph := product.alternatives[0].lead, CudnnGraph) and step.cudnn_fit == CudnnFit.COMPILED:
        further = max(len(graph.operations) - _SHORT_GRAPH, 0)
        cudnn += further * evaluate(graph.output.buffer.elements, dims) / _FURTHER_RATE
    cudnn += sum(_PLAIN_LAUNCH + evaluate(each.bytes, dims) / _PLAIN_BANDWIDTH for each in followers)
    return cudnn, _TILED_LAUNCH + work / _TILED_RATE + _packing(step)


def _packing(step: Tiled) -> float:
    """The microseconds in which a call packs the filters, if it has to."""
    elements = step.stencil.groups * step.stencil.packed_elements
    return _PLAIN_LAUNCH + elements / _PACKING_RATE if step.packs else 0
