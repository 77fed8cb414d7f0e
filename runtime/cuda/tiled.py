"""Plans tiled kernels. A setting is a tiling."""

import json

from cgraph.compiler.ir.sizes import Dims, all_fixed
from cgraph.compiler.ir.trees import with_dims
from cgraph.compiler.lowering.program import Tiled
from cgraph.compiler.lowering.target import Device
from cgraph.compiler.lowering.tiled.source import HEADERS, kernel_source
from cgraph.compiler.lowering.tiled.tilings import Grid, Tiling, fits, microseconds, ranked_tilings
from cgraph.runtime.caches.winners import Setting, nearby
from cgraph.runtime.cuda import driver
from cgraph.runtime.cuda.generated import KernelPlan, load_kernel
from cgraph.runtime.cuda.plan import MAX_ELEMENTS, Refused, Workshop

_GOOD_ENOUGH, _NEAR = 1.25, 2


class TiledPlan(KernelPlan):
    def __init__(self, step: Tiled, dims: Dims, workshop: Workshop, setting: Setting | None) -> None:
        device, grid = driver.describe_device(workshop.gpu, workshop.cache), grid_of(step, dims)
        if not fits(step.stencil, device):
            raise Refused("it needs sm_80 or later, and room in shared memory for a filter's whole window")
        tiling = Tiling.of(step.stencil, setting or untuned_setting(step, grid, device, workshop))
        if tiling.blocks(grid) > MAX_ELEMENTS:
            raise Refused("it would have 2^31 blocks or more")
        kernel = with_dims(step.kernel, dims)
        function = load_kernel(kernel, kernel_source(kernel, tiling, device), HEADERS, dims, workshop)
        driver.allow(function, tiling.shared_bytes, clusters=False)
        extent = driver.Extent(tiling.blocks(grid), 32 * tiling.warps, 1, tiling.shared_bytes)
        super().__init__(kernel, function, extent)
        self.engine = str(tiling)


def grid_of(step: Tiled, dims: Dims) -> Grid:
    return all_fixed(with_dims(step.grid, dims))


def untuned_setting(step: Tiled, grid: Grid, device: Device, workshop: Workshop) -> Setting:
    """A new shape should not wait for the compiler, or even a ranking, to gain a little.

    What was chosen before makes no difference to a result: every tiling gives the same bits.
    """
    key = f"the tilings of {step.stencil} {step.kernel.source}"
    earlier = workshop.cache.in_memory("plans", key, dict[Grid, Setting])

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

    return workshop.cache.get("plans", f"{key} at {grid}", choose, load)
