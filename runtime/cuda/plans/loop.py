"""Plans the paths of a recurrent layer that are made of ordinary kernels: a loop, and a parallel scan."""

from collections.abc import Sequence
from dataclasses import replace

from cgraph.compiler.ir.sizes import Dims, evaluate, fixed
from cgraph.compiler.ir.trees import with_dims
from cgraph.compiler.kernels.program import Kernel, Loop, LoopSlice, ParallelScan
from cgraph.runtime.cuda.plans.plan import Launch, Plan, PlanContext
from cgraph.runtime.cuda.plans.step_planner import Request, StepPlanner

_MAX_CAPTURED_LAUNCHES = 1 << 17
# On an H100: the microseconds of a small kernel and of a thread's step, and the multiply-adds and bytes in each.
_LAUNCH, _SERIAL_STEP, _RATE, _BANDWIDTH = 2.5, 0.15, 300e6, 2.5e6


class LoopPlan(Plan):
    """The launches of a loop's body, repeated for each time step with the addresses of its slices moved on."""

    def __init__(self, steps: int, slices: Sequence[LoopSlice], plans: Sequence[Plan]) -> None:
        self._steps, self._slices, self._plans = steps, slices, plans
        self.engine = f"{steps} times ({'; '.join(plan.engine for plan in plans)})"
        self.workspace = max((plan.workspace for plan in plans), default=0)
        self.launches = steps * sum(plan.launches for plan in plans)
        self.capturable = self.launches <= _MAX_CAPTURED_LAUNCHES and all(plan.capturable for plan in plans)
        self.exclusive = any(plan.exclusive for plan in plans)
        slabs = {each.buffer: each.slabs.buffer for each in slices}
        self.buffers = [slabs.get(buffer, buffer) for plan in plans for buffer in plan.buffers]
        self.buffers += [view.buffer for each in slices for view in (each.slabs, each.initial) if view]

    @property
    def checks(self) -> Sequence[Plan]:
        return [check for plan in self._plans for check in plan.checks]

    def launch(self, at: Launch) -> None:
        places = {buffer: at.base(buffer) for buffer in self.buffers}
        first, later = replace(at, base=places.__getitem__), replace(at, base=places.__getitem__, is_repeat=True)
        for step in range(self._steps):
            for each in self._slices:
                slabs = each.initial if each.initial and not step else each.slabs
                slab = (each.first + step) % fixed(slabs.shape[0])
                places[each.buffer] = first.address(slabs) + slab * fixed(slabs.strides[0]) * slabs.dtype.bytes
            for plan in self._plans:
                plan.launch(later if step else first)


class LoopPlanner(StepPlanner[Loop]):
    """Plans the loop of a recurrent layer that runs as ordinary kernels."""

    def plan(self, step: Loop, request: Request) -> list[Plan]:
        steps, slices = evaluate(step.steps, request.dims), with_dims(step.slices, request.dims)
        return [LoopPlan(steps, slices, request.plan_steps(step.body))]

    def time_step_microseconds(self, step: Loop, dims: Dims, context: PlanContext) -> float:
        kernels = [each for each in step.body if isinstance(each, Kernel)]
        work = (
            max(evaluate(each.multiply_adds, dims) / _RATE, evaluate(each.bytes, dims) / _BANDWIDTH) for each in kernels
        )
        return _LAUNCH * len(step.body) + sum(work)

    def starting_microseconds(self, step: Loop, dims: Dims, context: PlanContext) -> float:
        """The states are copied in and out."""
        states = (each.initial or each.slabs for each in step.slices if each.initial or each.slabs.shape[0] == 2)
        return 2 * _LAUNCH + sum(evaluate(view.bytes, dims) for view in states) / _BANDWIDTH


class ParallelScanPlanner(StepPlanner[ParallelScan]):
    """Plans a parallel scan, which has no settings."""

    def plan(self, step: ParallelScan, request: Request) -> list[Plan]:
        return request.plan_steps(step.kernels)

    def time_step_microseconds(self, step: ParallelScan, dims: Dims, context: PlanContext) -> float:
        work = max(evaluate(step.serial, dims) * _SERIAL_STEP, evaluate(step.bytes, dims) / _BANDWIDTH)
        return (_LAUNCH * len(step.kernels) + work) / evaluate(step.steps, dims)
