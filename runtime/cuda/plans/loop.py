"""Launches the same plans at every step of a sequence."""

from collections.abc import Sequence
from dataclasses import replace

from cgraph.compiler.ir.sizes import evaluate, fixed
from cgraph.compiler.ir.trees import with_dims
from cgraph.compiler.kernels.program import Loop, LoopSlice
from cgraph.runtime.cuda.plans.plan import Launch, Plan
from cgraph.runtime.cuda.plans.step_planner import Request, StepPlanner

_MAX_CAPTURED_LAUNCHES = 1 << 17


class LoopPlan(Plan):
    """The launches of a loop's body, repeated for each time step with the addresses of its slices moved on."""

    def __init__(self, steps: int, slices: Sequence[LoopSlice], plans: Sequence[Plan]) -> None:
        self._steps, self._slices, self._plans = steps, slices, plans
        self.engine = f"{steps} times ({'; '.join(plan.engine for plan in plans)})"
        self.workspace = max(plan.workspace for plan in plans)
        self.capturable = steps * len(plans) <= _MAX_CAPTURED_LAUNCHES
        slabs = {each.buffer: each.slabs.buffer for each in slices}
        self.buffers = [slabs.get(buffer, buffer) for plan in plans for buffer in plan.buffers]
        self.buffers += slabs.values()

    def launch(self, at: Launch) -> None:
        places = {buffer: at.base(buffer) for buffer in self.buffers}
        inside = replace(at, base=places.__getitem__)
        for step in range(self._steps):
            for each in self._slices:
                slabs = each.slabs
                slab = (each.first + step) % fixed(slabs.shape[0])
                places[each.buffer] = places[slabs.buffer] + slab * fixed(slabs.strides[0]) * slabs.dtype.bytes
            for plan in self._plans:
                plan.launch(inside)


class LoopPlanner(StepPlanner[Loop]):
    """Plans the loop of a recurrent layer that runs as ordinary kernels."""

    def plan(self, step: Loop, request: Request) -> list[Plan]:
        steps, slices = evaluate(step.steps, request.dims), with_dims(step.slices, request.dims)
        return [LoopPlan(steps, slices, request.plan_steps(step.body))]
