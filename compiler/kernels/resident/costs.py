"""How long a step takes under each schedule.

The terms are the work that a multiprocessor or a warp has to do in turn. Their prices are nanoseconds, fitted by least
squares to timings of many cells, sizes, batches and schedules on an H100. Tuning mends a ranking that is a little off.
"""

import functools
from collections import Counter

from cgraph.compiler.ir.sizes import ceil_div
from cgraph.compiler.kernels.resident.schedules import Schedule, SyncScope, schedules
from cgraph.compiler.kernels.resident.shape import CellShape
from cgraph.compiler.kernels.target import Device, MmaType

_TRIED, _TRIED_ALIKE, _NEAR = 8, 2, 1.6


class _Price:
    multiply = 2.3
    splitting = 12
    operand_read = 0.89
    weight_read = 1.8
    partial_sum = 3
    reduction = 80
    function = 4.6
    operation = 1.1
    send = 21
    round = 69
    block_exchange = 2.6
    cluster_exchange = 120
    card_exchange = 530
    cluster_piece = 0.28
    card_piece = 0.14
    card_read = 0.14
    overlap = 0.2
    wide_round = 320
    wide_multiply = 3.1
    wide_least = 6.5
    wide_weight_read = 8.4
    wide_function = 2.4
    wide_operation = 2.3
    wide_piece = 0.27


@functools.lru_cache(1024)
def ranked_schedules(cell: CellShape, batch: int, device: Device) -> list[Schedule]:
    return sorted(schedules(cell, device), key=lambda schedule: step_microseconds(schedule, batch, device))


def promising_schedules(cell: CellShape, batch: int, device: Device) -> list[Schedule]:
    """What tuning tries: the best by the model, but not many that differ only in how they take the batch."""
    ranked, alike, chosen = ranked_schedules(cell, batch, device), Counter[object](), list[Schedule]()
    for schedule in ranked:
        near = step_microseconds(schedule, batch, device) <= _NEAR * step_microseconds(ranked[0], batch, device)
        if not near or len(chosen) == _TRIED:
            break
        alike[team := (schedule.wgmma, schedule.scope, schedule.groups, schedule.split, schedule.octets)] += 1
        chosen += [schedule] * (alike[team] <= _TRIED_ALIKE)
    return chosen


def step_microseconds(schedule: Schedule, batch: int, device: Device) -> float:
    """For every direction, without the hoisted work."""
    s, cell, (rows, teams) = schedule, schedule.cell, schedule.spread(batch, device)
    waves = ceil_div(teams, s.teams_at_once(device))
    together = 1 if s.scope == SyncScope.CARD else min(waves, s.blocks_per_multiprocessor)
    stages = cell.stages
    if s.wgmma:
        return ceil_div(waves, together) * _wide_nanoseconds(s, together) / 1000

    # A multiprocessor has four quarters, each of which runs one warp at a time.
    multiplying = ceil_div(s.warps * together, 4) * s.tiles
    with_jobs = ceil_div(s.groups * min(s.split, s.tiles * s.octets) * together, 4) * s.jobs
    reading = s.warps * together * s.tiles
    sends = len(cell.products) * (
        ceil_div(s.blocks * s.rows * cell.operand_bytes, 64) if s.scope == SyncScope.CLUSTER else 1
    )
    arithmetic = _Price.function * cell.functions + _Price.operation * (cell.plain_operations + 2 * cell.step_inputs)
    # Three products that wait for one another, and their sum, take about as long as five.
    passes, splits = (5, sum(s.chunks) + s.fragments - s.held) if cell.mma == MmaType.TF32X3 else (1, 0)
    one_round = (
        _Price.round * max(stages, 1)
        + multiplying * (_Price.multiply * passes * s.fragments + _Price.splitting * splits)
        + reading * sum(s.chunks) * (_Price.card_read if s.scope == SyncScope.CARD else _Price.operand_read)
        + reading * (s.fragments - s.held) * _Price.weight_read
        + (s.split > 1) * stages * (_Price.reduction + _Price.partial_sum * reading * s.octets * s.sum_pieces)
        + with_jobs * (s.rows // 4 * arithmetic + _Price.send * sends)
    )
    latency = stages * (_Price.block_exchange, _Price.cluster_exchange, _Price.card_exchange)[s.scope]
    pieces = rows * together * s.team_pieces * len(cell.products)
    traffic = pieces * (0, _Price.cluster_piece, _Price.card_piece)[s.scope]
    hidden = min(latency + traffic, (s.rounds - 1) * one_round * _Price.overlap)
    return ceil_div(waves, together) * (s.rounds * one_round + latency + traffic - hidden) / 1000


def _wide_nanoseconds(s: Schedule, together: int) -> float:
    """Operands pass through every warpgroup's products, the last one's cells, and the exchange, in turn."""
    cell, warpgroups, stages = s.cell, s.warps // 4 * together, s.cell.stages
    products = s.fragments * max(_Price.wide_multiply * s.tiles, _Price.wide_least)
    products += (s.fragments - s.held) * _Price.wide_weight_read
    arithmetic = _Price.wide_function * cell.functions + _Price.wide_operation * (
        cell.plain_operations + 2 * cell.step_inputs
    )
    cells, chores = 2 * s.jobs * arithmetic, stages * _Price.wide_round
    pieces = (s.blocks - 1) * s.warps * s.jobs * 4 * cell.operand_bytes * len(cell.products)
    exchange = together * pieces * _Price.wide_piece
    return products + cells + chores + (warpgroups - 1) * max(products, cells) + exchange
