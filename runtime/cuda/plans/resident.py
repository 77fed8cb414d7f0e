"""Plans resident kernels. A setting is a schedule."""

import functools
import json
from collections.abc import Iterator, Sequence

import cupy

from cgraph.compiler.ir.sizes import Dims, evaluate, fixed
from cgraph.compiler.kernels.program import Alternative
from cgraph.compiler.kernels.resident.choice import Repertoire
from cgraph.compiler.kernels.resident.costs import Prices, promising_schedules, ranked_schedules, starting_microseconds
from cgraph.compiler.kernels.resident.launches import Launches
from cgraph.compiler.kernels.resident.schedules import Schedule, schedule_of
from cgraph.compiler.kernels.resident.shape import CellShape
from cgraph.compiler.kernels.resident.source import ENTRY, HEADERS, kernel_source
from cgraph.compiler.kernels.resident.step import Resident
from cgraph.compiler.kernels.resident.teams import SyncScope
from cgraph.compiler.kernels.target import Device
from cgraph.runtime.caches.cache import Cache, Stale
from cgraph.runtime.caches.tuning import Setting
from cgraph.runtime.cuda.device import driver
from cgraph.runtime.cuda.device.refusals import Refused
from cgraph.runtime.cuda.plans.generated import load_source
from cgraph.runtime.cuda.plans.plan import Launch, Plan, PlanContext
from cgraph.runtime.cuda.plans.step_planner import Request, Search, StepPlanner

_MAX_SIZE = (1 << 31) - 64
_FEW_THREADS = 256  # for each multiprocessor
_MANY_STEPS = 64  # fewer take about as long as a graph does to fork and join


class ResidentPlan(Plan):
    """One leg of a resident kernel, which is usually all of it."""

    def __init__(self, launches: Launches, context: PlanContext) -> None:
        self._launches, step, schedule = launches, launches.step, launches.schedule
        self._function = load_source(kernel_source(step.source, schedule), ENTRY, HEADERS, context)
        self.setting = schedule.setting
        driver.allow(self._function, schedule.shared_bytes, schedule.scope == SyncScope.CLUSTER)
        self.engine, self.workspace = str(launches), launches.mailbox_bytes
        self.buffers = [view.buffer for views in (*step.tensors, launches.relayed) for view in views]
        self.exclusive = schedule.scope == SyncScope.CARD
        multiprocessors = driver.describe_device(context.gpu, context.cache).multiprocessors
        is_small = launches.teams * schedule.blocks * schedule.threads <= _FEW_THREADS * multiprocessors
        self.leaves_room = is_small and fixed(step.steps) >= _MANY_STEPS and not self.exclusive

    def launch(self, at: Launch) -> None:
        schedule = self._launches.schedule
        for blocks, words in self._launches.each(at.address, at.workspace):
            if self.workspace:
                cupy.cuda.runtime.memsetAsync(at.workspace, 0xFF, self.workspace, at.stream)
            cluster = schedule.blocks if schedule.scope == SyncScope.CLUSTER else 1
            extent = driver.Extent(blocks, schedule.threads, schedule.shared_bytes, cluster, self.exclusive)
            driver.launch(self._function, words, at.stream, extent)


@functools.lru_cache(256)
def repertoire(cell: CellShape, device: Device, cache: Cache) -> Repertoire:
    """A cell's repertoire. It is kept on disk, so that a warm start need not list every schedule."""

    def build() -> tuple[Repertoire, bytes]:
        found = Repertoire.of(cell, device)
        return found, json.dumps([schedule.setting for schedule in found.schedules]).encode()

    def load(stored: bytes) -> Repertoire:
        schedules = [schedule_of(cell, device, setting) for setting in json.loads(stored)]
        if not all(schedule.fits(device) for schedule in schedules):
            raise Stale
        return Repertoire(schedules, device)

    return cache.get("plans", f"the schedules of {cell} on {device} at {Prices()}", build, load)


def _legs(step: Resident, context: PlanContext, setting: Setting | None) -> list[Launches]:
    """The launches of each leg. The first has the schedule `setting`, or else the best that the limits allow."""
    device, batch = driver.describe_device(context.gpu, context.cache), fixed(step.batch)
    usual = repertoire(step.shape, device, context.cache)
    first = schedule_of(step.shape, device, setting) if setting else usual.fastest(batch)[0]
    if not first.fits(device):
        raise Refused("its schedule does not fit this card")

    def objection(legs: Sequence[Launches]) -> str | None:
        limit, needed = context.limits.workspace, max(leg.mailbox_bytes for leg in legs)
        if not context.has_whole_card and any(leg.schedule.scope == SyncScope.CARD for leg in legs):
            return "it needs the whole card"
        if limit is not None and needed > limit:
            return f"it needs {needed:,} bytes of workspace, over the `workspace_limit`"
        return None

    def choices() -> Iterator[dict[int, Schedule]]:
        if step.relay:
            yield {batch: first} | usual.later_legs(fixed(step.steps), batch)
        yield {batch: first}
        if not setting:
            yield from ({batch: schedule} for schedule in ranked_schedules(step.shape, batch, device))

    for choice in choices():
        legs = Launches.of(step, choice, device)
        if not (reason := objection(legs)):
            return legs
    raise Refused(str(reason))


class ResidentPlanner(StepPlanner[Resident]):
    """Plans resident kernels, and estimates them by the cost model of their schedules."""

    def plan(self, step: Resident, request: Request) -> list[Plan]:
        sized = step.at(request.dims)
        if max(fixed(sized.steps), fixed(sized.batch)) > _MAX_SIZE:
            raise Refused(f"it runs at most {_MAX_SIZE:,} steps and rows")
        if reason := next(filter(None, map(request.constants.objection, sized.narrowed)), None):
            raise Refused(reason)
        legs = _legs(sized, request.context, request.setting)
        sorting = request.plan_steps(step.relay.sorting) if step.relay and len(legs) > 1 else []
        return [*sorting, *(ResidentPlan(leg, request.context) for leg in legs)]

    def time_step_microseconds(self, step: Resident, dims: Dims, context: PlanContext) -> float:
        device = driver.describe_device(context.gpu, context.cache)
        return repertoire(step.shape, device, context.cache).fastest(evaluate(step.batch, dims))[1]

    def starting_microseconds(self, step: Resident, dims: Dims, context: PlanContext) -> float:
        device, batch = driver.describe_device(context.gpu, context.cache), evaluate(step.batch, dims)
        return starting_microseconds(repertoire(step.shape, device, context.cache).fastest(batch)[0], batch, device)

    def searches(
        self, step: Resident, alternative: Alternative, untuned: Alternative, dims: Dims, context: PlanContext
    ) -> list[Search]:
        batch, device = evaluate(step.batch, dims), driver.describe_device(context.gpu, context.cache)
        return [Search([schedule.setting]) for schedule in promising_schedules(step.shape, batch, device)]
