"""Plans resident kernels. A setting is a schedule."""

import cupy

from cgraph.compiler.ir.sizes import fixed
from cgraph.compiler.lowering.headers import prelude
from cgraph.compiler.lowering.program import Resident
from cgraph.compiler.lowering.resident.costs import ranked_schedules
from cgraph.compiler.lowering.resident.launches import Launches
from cgraph.compiler.lowering.resident.schedules import Scope
from cgraph.compiler.lowering.resident.source import ENTRY, HEADERS, kernel_source
from cgraph.runtime.caches.winners import Setting
from cgraph.runtime.cuda import driver
from cgraph.runtime.cuda.memory import ConstantStore
from cgraph.runtime.cuda.nvrtc import load_function
from cgraph.runtime.cuda.plan import Launch, Plan, Refused, Workshop

_MAX_STEPS = (1 << 31) - 64


class ResidentPlan(Plan):
    def __init__(self, step: Resident, workshop: Workshop, constants: ConstantStore, setting: Setting | None) -> None:
        if fixed(step.steps) > _MAX_STEPS:
            raise Refused(f"it runs at most {_MAX_STEPS:,} steps")
        if reason := next(filter(None, map(constants.objection, step.narrowed)), None):
            raise Refused(reason)
        self._launches = _first_admissible(step, workshop, setting)
        schedule = self._launches.schedule
        source = prelude(more=HEADERS) + kernel_source(step.source, schedule)
        self._function = load_function(source, ENTRY, workshop.gpu, workshop.cache)
        driver.allow(self._function, schedule.shared_bytes, schedule.scope == Scope.CLUSTER)
        self.engine, self.workspace = str(self._launches), self._launches.mailbox_bytes
        self.buffers = [view.buffer for views in step.tensors for view in views]
        self.exclusive = schedule.scope == Scope.CARD

    def launch(self, at: Launch) -> None:
        schedule = self._launches.schedule
        for blocks, words in self._launches.each(at.address, at.workspace):
            if self.workspace:
                cupy.cuda.runtime.memsetAsync(at.workspace, 0xFF, self.workspace, at.stream)
            cluster = schedule.blocks if schedule.scope == Scope.CLUSTER else 1
            extent = driver.Extent(blocks, schedule.threads, 1, schedule.shared_bytes, cluster, self.exclusive)
            driver.launch(self._function, words, at.stream, extent)


def _first_admissible(step: Resident, workshop: Workshop, setting: Setting | None) -> Launches:
    reason = "its schedule does not fit this card" if workshop.has_whole_card else "it needs the whole card"
    limit = workshop.limits.workspace
    device = driver.describe_device(workshop.gpu, workshop.cache)
    for schedule in ranked_schedules(step.shape, fixed(step.batch), device):
        if setting in (None, schedule.setting) and (workshop.has_whole_card or schedule.scope != Scope.CARD):
            launches = Launches.of(step, schedule, device)
            if limit is None or launches.mailbox_bytes <= limit:
                return launches
            reason = f"it needs {launches.mailbox_bytes:,} bytes of workspace, over the `workspace_limit`"
    raise Refused(reason)
