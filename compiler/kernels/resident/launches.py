"""The launches of a resident kernel at one shape, as plain numbers."""

from collections.abc import Callable, Iterator, Mapping

from cgraph.compiler.ir.sizes import all_fixed, fixed
from cgraph.compiler.kernels.resident.schedules import Schedule
from cgraph.compiler.kernels.resident.step import Resident
from cgraph.compiler.kernels.resident.teams import SyncScope
from cgraph.compiler.kernels.target import Device
from cgraph.compiler.kernels.views import View
from cgraph.grammar.frozen import frozen


@frozen
class Launches:
    """The launches that run one leg of a resident kernel, in `teams` teams of up to `rows` rows each.

    The leg has `leg_rows` rows of the batch, and hands on `next_leg_rows` of them. It takes one launch, unless teams
    that span the card cannot all be resident at once. Before each, every bit of the mailbox must be set.
    """

    step: Resident
    schedule: Schedule
    leg_rows: int
    next_leg_rows: int
    rows: int
    teams: int
    teams_per_launch: int

    @staticmethod
    def of(step: Resident, legs: Mapping[int, Schedule], device: Device) -> list["Launches"]:
        """Those of each leg. `legs` has the schedule for each one's number of rows, from the whole batch down."""
        found = []
        for (leg_rows, schedule), next_leg_rows in zip(legs.items(), [*legs, 0][1:]):
            rows, teams = schedule.spread(leg_rows, device)
            at_once = min(teams, schedule.teams_at_once(device)) if schedule.scope == SyncScope.CARD else teams
            found.append(Launches(step, schedule, leg_rows, next_leg_rows, rows, teams, at_once))
        return found

    @property
    def mailbox_bytes(self) -> int:
        """The workspace through which teams that span the card exchange operands."""
        return self.teams_per_launch * self.schedule.mailbox_bytes

    @property
    def relayed(self) -> list[View]:
        """The order of the rows and the states between legs, if there are several legs."""
        relay, is_only_leg = self.step.relay, self.leg_rows == self.step.batch and not self.next_leg_rows
        return [relay.order, relay.handed_on] if relay and not is_only_leg else []

    def each(self, address: Callable[[View], int], mailbox: int) -> Iterator[tuple[int, list[int]]]:
        """Gives each launch's number of blocks, and the `Arguments` of `team.cuh` as 64-bit words."""
        step = self.step
        sizes = [fixed(step.steps), fixed(step.batch), self.leg_rows, self.next_leg_rows, self.rows]
        relayed = [*map(address, self.relayed)] or [0, 0]
        tensors = [
            word for views in step.tensors for view in views for word in (address(view), *all_fixed(view.strides))
        ]
        for first in range(0, self.teams, self.teams_per_launch):
            blocks = min(self.teams_per_launch, self.teams - first) * self.schedule.blocks
            yield blocks, [*sizes, first, mailbox, *relayed, *tensors]

    def __str__(self) -> str:
        schedule = self.schedule
        team = ("one block", f"a cluster of {schedule.blocks}", f"{schedule.blocks} blocks across the card")
        rows = "batch" if self.leg_rows == self.step.batch else f"longest {self.leg_rows}"
        return f"resident in {team[schedule.scope]} for every {self.rows} of the {rows} ({schedule})"
