"""Plans resident kernels. A setting is a schedule."""

import cupy

from cgraph.compiler.ir.sizes import Dims, evaluate, fixed
from cgraph.compiler.kernels.program import Alternative
from cgraph.compiler.kernels.resident.costs import promising_schedules, ranked_schedules, step_microseconds
from cgraph.compiler.kernels.resident.launches import Launches
from cgraph.compiler.kernels.resident.schedules import SyncScope
from cgraph.compiler.kernels.resident.source import ENTRY, HEADERS, kernel_source
from cgraph.compiler.kernels.resident.step import Resident
from cgraph.runtime.caches.tuning import Setting
from cgraph.runtime.cuda.device import driver
from cgraph.runtime.cuda.device.memory import ConstantStore
from cgraph.runtime.cuda.device.refusals import Refused
from cgraph.runtime.cuda.plans.generated import load_source
from cgraph.runtime.cuda.plans.plan import Launch, Plan, PlanContext
from cgraph.runtime.cuda.plans.step_planner import Request, Search, StepPlanner

_MAX_STEPS = (1 << 31) - 64


class ResidentPlan(Plan):
    """A resident kernel under one schedule. A batch that is too large for one launch takes several."""

    def __init__(self, step: Resident, context: PlanContext, constants: ConstantStore, setting: Setting | None) -> None:
        if fixed(step.steps) > _MAX_STEPS:
            raise Refused(f"it runs at most {_MAX_STEPS:,} steps")
        if reason := next(filter(None, map(constants.objection, step.narrowed)), None):
            raise Refused(reason)
        self._launches = _first_admissible(step, context, setting)
        schedule = self._launches.schedule
        self._function = load_source(kernel_source(step.source, schedule), ENTRY, HEADERS, context)
        self.setting = schedule.setting
        driver.allow(self._function, schedule.shared_bytes, schedule.scope == SyncScope.CLUSTER)
        self.engine, self.workspace = str(self._launches), self._launches.mailbox_bytes
        self.buffers = [view.buffer for views in step.tensors for view in views]
        self.exclusive = schedule.scope == SyncScope.CARD

    def launch(self, at: Launch) -> None:
        schedule = self._launches.schedule
        for blocks, words in self._launches.each(at.address, at.workspace):
            if self.workspace:
                cupy.cuda.runtime.memsetAsync(at.workspace, 0xFF, self.workspace, at.stream)
            cluster = schedule.blocks if schedule.scope == SyncScope.CLUSTER else 1
            extent = driver.Extent(blocks, schedule.threads, 1, schedule.shared_bytes, cluster, self.exclusive)
            driver.launch(self._function, words, at.stream, extent)


def _first_admissible(step: Resident, context: PlanContext, setting: Setting | None) -> Launches:
    """The launches of the schedule `setting`, or else of the best one that the card and the limits allow."""
    reason = "its schedule does not fit this card" if context.has_whole_card else "it needs the whole card"
    limit = context.limits.workspace
    device = driver.describe_device(context.gpu, context.cache)
    for schedule in ranked_schedules(step.shape, fixed(step.batch), device):
        if setting in (None, schedule.setting) and (context.has_whole_card or schedule.scope != SyncScope.CARD):
            launches = Launches.of(step, schedule, device)
            if limit is None or launches.mailbox_bytes <= limit:
                return launches
            reason = f"it needs {launches.mailbox_bytes:,} bytes of workspace, over the `workspace_limit`"
    raise Refused(reason)


class ResidentPlanner(StepPlanner[Resident]):
    """Plans resident kernels, and estimates them by the cost model of their schedules."""

    def plan(self, step: Resident, request: Request) -> list[Plan]:
        return [ResidentPlan(step.at(request.dims), request.context, request.constants, request.setting)]

    def time_step_microseconds(self, step: Resident, dims: Dims, context: PlanContext) -> float:
        batch, device = evaluate(step.batch, dims), driver.describe_device(context.gpu, context.cache)
        return step_microseconds(ranked_schedules(step.shape, batch, device)[0], batch, device)

    def searches(
        self, step: Resident, alternative: Alternative, untuned: Alternative, dims: Dims, context: PlanContext
    ) -> list[Search]:
        batch, device = evaluate(step.batch, dims), driver.describe_device(context.gpu, context.cache)
        return [Search([schedule.setting]) for schedule in promising_schedules(step.shape, batch, device)]
