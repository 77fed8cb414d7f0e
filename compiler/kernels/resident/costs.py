"""The cost model of resident kernels: how long a time step takes under each schedule.

It counts the work that a multiprocessor or a warp has to do in turn. The prices are nanoseconds, fitted by least
squares to timings of many cells, sizes, batches and schedules on an H100. Tuning mends a ranking that is a little off.
"""

import functools
from collections import Counter

from cgraph.compiler.ir.sizes import ceil_div
from cgraph.compiler.kernels.resident.schedules import Schedule, SyncScope, schedules
from cgraph.compiler.kernels.resident.shape import CellShape
from cgraph.compiler.kernels.target import Device, MmaType

_TRIED = 8  # the most schedules that tuning tries
_TRIED_ALIKE = 2  # the most of those with the same kind of team
_NEAR = 1.6  # how many times slower than the best they may be expected to run


class _Price:
    """Nanoseconds for each unit of work. An `_exchange` is a stage's latency, and a `_vector` 16 bytes sent."""

    multiply = 2.3  # one mma
    splitting = 12  # a fragment or operand into 3xTF32's parts
    operand_read = 0.89
    weight_read = 1.8  # a fragment that is in shared memory
    partial_sum = 3
    reduction = 80  # the fixed cost of split-K, in a stage
    function = 4.6  # such as tanh
    operation = 1.1  # such as an addition
    send = 21
    round = 69
    block_exchange = 2.6
    cluster_exchange = 120
    card_exchange = 530
    cluster_vector = 0.28
    card_vector = 0.14
    card_read = 0.14
    overlap = 0.2  # no price: the share of other rounds' time that hides a round's exchange
    wgmma_round = 320
    wgmma_multiply = 3.1
    wgmma_least = 6.5  # one wgmma, however few its rows
    wgmma_weight_read = 8.4
    wgmma_function = 2.4
    wgmma_operation = 2.3
    wgmma_vector = 0.27


@functools.lru_cache(1024)
def ranked_schedules(cell: CellShape, batch: int, device: Device) -> list[Schedule]:
    """Every schedule that fits, fastest first by the model."""
    return sorted(schedules(cell, device), key=lambda schedule: step_microseconds(schedule, batch, device))


def promising_schedules(cell: CellShape, batch: int, device: Device) -> list[Schedule]:
    """What tuning tries: the best by the model, but not many that differ only in how they take the batch."""
    ranked, alike, chosen = ranked_schedules(cell, batch, device), Counter[object](), list[Schedule]()
    for schedule in ranked:
        near = step_microseconds(schedule, batch, device) <= _NEAR * step_microseconds(ranked[0], batch, device)
        if not near or len(chosen) == _TRIED:
            break
        team = (schedule.wgmma, schedule.scope, schedule.groups, schedule.split, schedule.octets)
        alike[team] += 1
        if alike[team] <= _TRIED_ALIKE:
            chosen.append(schedule)
    return chosen


def step_microseconds(schedule: Schedule, batch: int, device: Device) -> float:
    """Estimates one time step of the whole batch in every direction, without the hoisted work."""
    s, cell, (rows, teams) = schedule, schedule.cell, schedule.spread(batch, device)
    waves = ceil_div(teams, s.teams_at_once(device))
    together = 1 if s.scope == SyncScope.CARD else min(waves, s.blocks_per_multiprocessor)
    stages = cell.stages
    if s.wgmma:
        return ceil_div(waves, together) * _wgmma_nanoseconds(s, together) / 1000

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
    split_k = (
        stages * (_Price.reduction + _Price.partial_sum * reading * s.octets * s.sum_vectors) if s.split > 1 else 0
    )
    one_round = (
        _Price.round * max(stages, 1)
        + multiplying * (_Price.multiply * passes * s.fragments + _Price.splitting * splits)
        + reading * sum(s.chunks) * (_Price.card_read if s.scope == SyncScope.CARD else _Price.operand_read)
        + reading * (s.fragments - s.held) * _Price.weight_read
        + split_k
        + with_jobs * (s.rows // 4 * arithmetic + _Price.send * sends)
    )
    latency = stages * (_Price.block_exchange, _Price.cluster_exchange, _Price.card_exchange)[s.scope]
    vectors = rows * together * s.team_vectors * len(cell.products)
    traffic = vectors * (0, _Price.cluster_vector, _Price.card_vector)[s.scope]
    hidden = min(latency + traffic, (s.rounds - 1) * one_round * _Price.overlap)
    return ceil_div(waves, together) * (s.rounds * one_round + latency + traffic - hidden) / 1000


def _wgmma_nanoseconds(s: Schedule, together: int) -> float:
    """Estimates one time step of a wgmma schedule, with `together` blocks on a multiprocessor.

    Operands pass through every warpgroup's products, the last one's cells, and the exchange, in turn.
    """
    cell, warpgroups, stages = s.cell, s.warps // 4 * together, s.cell.stages
    products = s.fragments * max(_Price.wgmma_multiply * s.tiles, _Price.wgmma_least)
    products += (s.fragments - s.held) * _Price.wgmma_weight_read
    arithmetic = _Price.wgmma_function * cell.functions + _Price.wgmma_operation * (
        cell.plain_operations + 2 * cell.step_inputs
    )
    cells, overhead = 2 * s.jobs * arithmetic, stages * _Price.wgmma_round
    vectors = (s.blocks - 1) * s.warps * s.jobs * 4 * cell.operand_bytes * len(cell.products)
    exchange = together * vectors * _Price.wgmma_vector
    return products + cells + overhead + (warpgroups - 1) * max(products, cells) + exchange
