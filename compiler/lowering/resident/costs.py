"""How long a step takes under each schedule."""

import functools

from cgraph.compiler.lowering.program import CellShape
from cgraph.compiler.lowering.resident.schedules import Schedule, Scope, schedules
from cgraph.compiler.lowering.target import Device


@functools.lru_cache(1024)
def ranked_schedules(cell: CellShape, batch: int, device: Device) -> list[Schedule]:
    return sorted(schedules(cell, device), key=lambda schedule: step_microseconds(schedule, batch, device))


def promising_schedules(cell: CellShape, batch: int, device: Device) -> list[Schedule]:
    return ranked_schedules(cell, batch, device)[:8]


def step_microseconds(s: Schedule, batch: int, device: Device) -> float:
    cell = s.cell
    rows, teams = s.spread(batch, device)
    waves = -(-teams // s.teams_at_once(device))
    share = -(-s.warps // 4)
    owners = -(-s.groups * min(s.split, s.tiles * s.octets) // 4)
    mma = share * s.fragments * s.tiles * 7
    reads = s.warps * s.tiles * 4 * (sum(s.chunks) * (s.scope != Scope.CARD) + s.fragments - s.held)
    reduce = (s.split > 1) * (60 + s.warps * s.tiles * s.octets * s.sum_pieces * 8)
    point = owners * s.jobs * (40 + s.rows // 4 * (cell.functions * 14 + cell.plain_operations * 2))
    round_ = max(mma, reads) + reduce + point
    traffic = rows * s.team_pieces * len(cell.products) * (0, 0.5, 0.6)[s.scope]
    latency = 100 + (50, 450, 1100)[s.scope]
    stages = len({p.stage for p in cell.products})
    return waves * max(round_ + stages * latency + traffic / s.rounds, s.rounds * (round_ + 100) + traffic / 2) / 1755
