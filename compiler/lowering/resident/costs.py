"""How long a step takes under each schedule.

The terms are the work that a multiprocessor or a warp has to do in turn. Their prices are nanoseconds, fitted by least
squares to timings of many cells, sizes, batches and schedules on an H100. Tuning mends a ranking that is a little off.
"""

import functools
from collections import Counter
from typing import NamedTuple

from cgraph.compiler.ir.sizes import up
from cgraph.compiler.lowering.program import CellShape
from cgraph.compiler.lowering.resident.schedules import Schedule, Scope, schedules
from cgraph.compiler.lowering.target import Device

_TRIED, _TRIED_ALIKE, _NEAR = 8, 2, 1.6


class Prices(NamedTuple):
    multiply: float = 2.3
    operand_read: float = 0.89
    weight_read: float = 1.8
    partial_sum: float = 3
    reduction: float = 80
    function: float = 4.6
    operation: float = 1.1
    send: float = 21
    round: float = 69
    block_exchange: float = 2.6
    cluster_exchange: float = 120
    card_exchange: float = 530
    cluster_piece: float = 0.28
    card_piece: float = 0.14
    card_read: float = 0.14
    overlap: float = 0.2
    wide_round: float = 320
    wide_multiply: float = 3.1
    wide_least: float = 6.5
    wide_weight_read: float = 8.4
    wide_function: float = 2.4
    wide_operation: float = 2.3
    wide_piece: float = 0.27


_PRICES = Prices()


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
        alike[team := (schedule.wide, schedule.scope, schedule.groups, schedule.split, schedule.octets)] += 1
        chosen += [schedule] * (alike[team] <= _TRIED_ALIKE)
    return chosen


def step_microseconds(schedule: Schedule, batch: int, device: Device, prices: Prices = _PRICES) -> float:
    """For every direction, without the lifted work."""
    s, cell, (rows, teams) = schedule, schedule.cell, schedule.spread(batch, device)
    waves = up(teams, s.teams_at_once(device))
    together = 1 if s.scope == Scope.CARD else min(waves, s.blocks_per_multiprocessor)
    stages = cell.stages
    if s.wide:
        return up(waves, together) * _wide_nanoseconds(s, together, prices) / 1000

    # A multiprocessor has four quarters, each of which runs one warp at a time.
    multiplying = up(s.warps * together, 4) * s.tiles
    with_jobs = up(s.groups * min(s.split, s.tiles * s.octets) * together, 4) * s.jobs
    reading = s.warps * together * s.tiles
    sends = len(cell.products) * (up(s.blocks * s.rows * cell.operand_bytes, 64) if s.scope == Scope.CLUSTER else 1)
    arithmetic = prices.function * cell.functions + prices.operation * (cell.plain_operations + 2 * cell.streams)
    one_round = (
        prices.round * max(stages, 1)
        + prices.multiply * multiplying * s.fragments
        + reading * sum(s.chunks) * (prices.card_read if s.scope == Scope.CARD else prices.operand_read)
        + reading * (s.fragments - s.held) * prices.weight_read
        + (s.split > 1) * stages * (prices.reduction + prices.partial_sum * reading * s.octets * s.sum_pieces)
        + with_jobs * (s.rows // 4 * arithmetic + prices.send * sends)
    )
    latency = stages * (prices.block_exchange, prices.cluster_exchange, prices.card_exchange)[s.scope]
    pieces = rows * together * s.team_pieces * len(cell.products)
    traffic = pieces * (0, prices.cluster_piece, prices.card_piece)[s.scope]
    hidden = min(latency + traffic, (s.rounds - 1) * one_round * prices.overlap)
    return up(waves, together) * (s.rounds * one_round + latency + traffic - hidden) / 1000


def _wide_nanoseconds(s: Schedule, together: int, prices: Prices) -> float:
    """Operands pass through every quartet's products, the last one's cells, and the exchange, in turn."""
    cell, quartets, stages = s.cell, s.warps // 4 * together, s.cell.stages
    products = s.fragments * max(prices.wide_multiply * s.tiles, prices.wide_least)
    products += (s.fragments - s.held) * prices.wide_weight_read
    arithmetic = prices.wide_function * cell.functions + prices.wide_operation * (
        cell.plain_operations + 2 * cell.streams
    )
    cells, chores = 2 * s.jobs * arithmetic, stages * prices.wide_round
    pieces = (s.blocks - 1) * s.warps * s.jobs * 4 * cell.operand_bytes * len(cell.products)
    exchange = together * pieces * prices.wide_piece
    return products + cells + chores + (quartets - 1) * max(products, cells) + exchange
