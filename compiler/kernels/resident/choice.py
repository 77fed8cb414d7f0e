"""Chooses schedules without tuning: quickly at a new batch, and from few, since each has to be compiled.

The choice never depends on earlier calls, because schedules differ in their rounding.
"""

import math
from collections.abc import Sequence

from cgraph.compiler.ir.sizes import ceil_div
from cgraph.compiler.kernels.resident.costs import step_microseconds
from cgraph.compiler.kernels.resident.schedules import Schedule, schedules
from cgraph.compiler.kernels.resident.shape import CellShape
from cgraph.compiler.kernels.target import Device

_BATCHES = [1, 4, 8, 16, *(thirds << k for k in range(3, 10) for thirds in (3, 4, 5)), 1 << 12, 1 << 16]
_GOOD_ENOUGH = 1.04  # how many times slower than the best a schedule may be expected to run
_BATCH_BITS = 5  # a batch is rounded up to so many significant bits, so that its neighbours share one choice
_LEGS = 4
# A further leg has to save so many microseconds at each of its steps, and in all. That is several times what its launch
# takes, since the rows may as well be of one length.
_LEG_STEP_SAVING, _LEG_SAVING = 0.25, 30


class Repertoire:
    """A few of a cell's schedules, one of which is nearly the best at any batch."""

    def __init__(self, schedules: Sequence[Schedule], device: Device) -> None:
        self.schedules, self._device = schedules, device
        self._chosen: dict[int, tuple[Schedule, float]] = {}

    @staticmethod
    def of(cell: CellShape, device: Device) -> "Repertoire":
        """Weighs the schedules at many batches, and then takes those that serve the most. That is slow."""
        fitting, unserved = schedules(cell, device), list[dict[int, float]]()
        times = [0.0] * len(fitting)
        for batch in _BATCHES:
            best = math.inf
            for k in sorted(range(len(fitting)), key=times.__getitem__):
                if times[k] > _GOOD_ENOUGH * best:  # the rest were too slow even for a smaller batch
                    break
                times[k] = step_microseconds(fitting[k], batch, device)
                best = min(best, times[k])
            unserved.append({k: best / time for k, time in enumerate(times) if time <= _GOOD_ENOUGH * best})
        chosen = []
        while unserved:
            number = max(sorted(set[int]().union(*unserved)), key=lambda k: sum(good.get(k, 0) for good in unserved))
            chosen.append(fitting[number])
            unserved = [good for good in unserved if number not in good]
        return Repertoire(chosen, device)

    def fastest(self, batch: int) -> tuple[Schedule, float]:
        """The schedule that should be fastest at a batch, and about how many microseconds it takes for a step."""
        grain = 1 << max(batch.bit_length() - _BATCH_BITS, 0)
        rounded = ceil_div(batch, grain) * grain
        if rounded not in self._chosen:
            timed = ((schedule, step_microseconds(schedule, rounded, self._device)) for schedule in self.schedules)
            self._chosen[rounded] = min(timed, key=lambda pair: pair[1])
        return self._chosen[rounded]

    def later_legs(self, steps: int, batch: int) -> dict[int, Schedule]:
        """The legs of a relay after the first, as the schedule for each one's number of rows.

        Lengths are known only on the card, so they are taken to be spread evenly.
        """
        legs, before = {}, self.fastest(batch)[1]
        for share in range(_LEGS - 1, 0, -1):
            rows = ceil_div(batch * share, _LEGS)
            schedule, time = self.fastest(rows)
            if before - time >= max(_LEG_STEP_SAVING, _LEG_SAVING / (steps * share / _LEGS)):
                legs[rows], before = schedule, time
        return legs
