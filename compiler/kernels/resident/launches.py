"""The launches of a resident kernel at one shape, as plain numbers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cgraph.compiler.ir.sizes import all_fixed, fixed
from cgraph.compiler.kernels.resident.schedules import Schedule, SyncScope
from cgraph.compiler.kernels.resident.step import Resident
from cgraph.compiler.kernels.target import Device
from cgraph.compiler.kernels.views import View


@dataclass(frozen=True)
class Launches:
    """The launches that run a resident kernel for one batch, in `teams` teams of up to `rows` rows each.

    There is one launch, unless teams that span the card cannot all be resident at once. Before each, every bit of the
    mailbox must be set.
    """

    step: Resident
    schedule: Schedule
    rows: int
    teams: int
    teams_per_launch: int

    @staticmethod
    def of(step: Resident, schedule: Schedule, device: Device) -> "Launches":
        rows, teams = schedule.spread(fixed(step.batch), device)
        at_once = min(teams, schedule.teams_at_once(device)) if schedule.scope == SyncScope.CARD else teams
        return Launches(step, schedule, rows, teams, at_once)

    @property
    def mailbox_bytes(self) -> int:
        """The workspace through which teams that span the card exchange operands."""
        schedule = self.schedule
        return self.teams_per_launch * schedule.slots * schedule.step_bytes if schedule.scope == SyncScope.CARD else 0

    def each(self, address: Callable[[View], int], mailbox: int) -> Iterator[tuple[int, list[int]]]:
        """Gives each launch's number of blocks, and the `Arguments` of `layout.cuh` as 64-bit words."""
        step = self.step
        tensors = [
            word for views in step.tensors for view in views for word in (address(view), *all_fixed(view.strides))
        ]
        for first in range(0, self.teams, self.teams_per_launch):
            blocks = min(self.teams_per_launch, self.teams - first) * self.schedule.blocks
            yield blocks, [fixed(step.steps), fixed(step.batch), self.rows, first, mailbox, *tensors]

    def __str__(self) -> str:
        schedule = self.schedule
        team = ("one block", f"a cluster of {schedule.blocks}", f"{schedule.blocks} blocks across the card")
        tiling = f"{schedule.groups}x{schedule.split} warps, {schedule.rounds}x{schedule.tiles}x{schedule.rows} rows"
        if schedule.wgmma:
            tiling += ", wgmma"
        return f"resident in {team[schedule.scope]} for every {self.rows} of the batch ({tiling})"
