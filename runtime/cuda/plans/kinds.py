"""The planner of each kind of step."""

from collections.abc import Callable, Sequence
from typing import Any

from cgraph.compiler.ir.sizes import Dims
from cgraph.compiler.kernels.cudnn_graph import CudnnGraph
from cgraph.compiler.kernels.cudnn_rnn import CudnnRnn
from cgraph.compiler.kernels.program import CudaKernel, Kernel, Loop, ParallelScan
from cgraph.compiler.kernels.resident.step import Resident
from cgraph.compiler.kernels.step import Step
from cgraph.compiler.kernels.tiled.step import Tiled
from cgraph.runtime.caches.tuning import Setting
from cgraph.runtime.cuda.device.memory import ConstantStore
from cgraph.runtime.cuda.plans.generated import GeneratedPlanner
from cgraph.runtime.cuda.plans.graphs import GraphPlanner
from cgraph.runtime.cuda.plans.loop import LoopPlanner, ParallelScanPlanner
from cgraph.runtime.cuda.plans.plan import Plan, PlanContext
from cgraph.runtime.cuda.plans.resident import ResidentPlanner
from cgraph.runtime.cuda.plans.rnn import RnnPlanner
from cgraph.runtime.cuda.plans.step_planner import Request, StepPlanner
from cgraph.runtime.cuda.plans.tiled import TiledPlanner


class NestedPlanner(StepPlanner[Kernel]):
    """Plans a kernel that is a step of another's alternative."""

    def plan(self, step: Kernel, request: Request) -> list[Plan]:
        return request.plan_kernel(step)


PLANNERS: dict[str, StepPlanner[Any]] = {
    CudnnGraph.kind: GraphPlanner(),
    CudnnRnn.kind: RnnPlanner(),
    CudaKernel.kind: GeneratedPlanner(),
    Tiled.kind: TiledPlanner(),
    Resident.kind: ResidentPlanner(),
    Loop.kind: LoopPlanner(),
    ParallelScan.kind: ParallelScanPlanner(),
    Kernel.kind: NestedPlanner(),
}


def plan_steps(
    steps: Sequence[Step],
    setting: Setting | None,
    dims: Dims,
    context: PlanContext,
    constants: ConstantStore,
    plan_kernel: Callable[[Kernel], list[Plan]],
) -> list[Plan]:
    """The launches of some steps, in order. Raises `Refused` if one of them cannot run at this shape."""

    def plan_inner(inner: Sequence[Step]) -> list[Plan]:
        return plan_steps(inner, None, dims, context, constants, plan_kernel)

    request = Request(dims, context, constants, setting, plan_inner, plan_kernel)
    # The steps that may be refused go first, so that no kernel is compiled in vain.
    order = sorted(range(len(steps)), key=lambda k: steps[k].is_plain)
    planned = {k: PLANNERS[steps[k].kind].plan(steps[k], request) for k in order}
    return [plan for k in sorted(planned) for plan in planned[k]]
