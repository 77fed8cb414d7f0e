"""The cost model of resident kernels: how long a time step takes under each schedule.

It counts the work that a multiprocessor or a warp has to do in turn. The prices are nanoseconds, fitted by least
squares to timings of many cells, sizes, batches and schedules on an H100, which `benchmarks/fit_costs.py` does.
Tuning mends a ranking that is a little off.
"""

import functools
import math
from collections import Counter
from typing import NamedTuple

from cgraph.compiler.ir.sizes import ceil_div
from cgraph.compiler.kernels.resident.pipelines import PipelineSchedule
from cgraph.compiler.kernels.resident.schedules import LaneSchedule, MmaSchedule, Schedule, schedules
from cgraph.compiler.kernels.resident.shape import CellShape
from cgraph.compiler.kernels.resident.teams import VECTOR, SyncScope
from cgraph.compiler.kernels.target import Device, MmaType

_TRIED = 8  # the most schedules that tuning tries
_TRIED_ALIKE = 2  # the most of those with the same kind of team
_STATISTIC = 60  # nanoseconds that a job's row spends on one, in shuffles and reads
_WEIGHT_RATE = 15e3  # bytes that a block loads in a microsecond, as the fragments that they are
_LAUNCH = 3  # microseconds
_NEAR = 1.6  # how many times slower than the best they may be expected to run


class Prices(NamedTuple):
    """Nanoseconds for each unit of work. An `_exchange` is a stage's latency, and a `_vector` 16 bytes sent."""

    multiply: float = 2.3  # one mma
    splitting: float = 12  # a fragment or operand into 3xTF32's parts
    operand_read: float = 0.89
    weight_read: float = 1.8  # a fragment that is in shared memory
    partial_sum: float = 3
    reduction: float = 80  # the fixed cost of split-K, in a stage
    function: float = 4.6  # such as tanh
    operation: float = 1.1  # such as an addition
    statistic_wait: float = 190  # for its shuffles, which a warp's jobs take in turn
    send: float = 21
    round: float = 69
    block_exchange: float = 2.6
    cluster_exchange: float = 120
    card_exchange: float = 560
    cluster_vector: float = 0.28
    card_vector: float = 0.17
    card_read: float = 0.12
    overlap: float = 0.2  # no price: the share of other rounds' time that hides a round's exchange
    card_overlap: float = 0.46
    wgmma_round: float = 320
    wgmma_multiply: float = 3.1
    wgmma_least: float = 6.5  # one wgmma, however few its rows
    wgmma_weight_read: float = 8.4
    wgmma_function: float = 2.4
    wgmma_operation: float = 2.3
    wgmma_vector: float = 0.27
    pipeline_exchange: float = 1200
    pipeline_round: float = 200
    pipeline_multiply: float = 1.6
    pipeline_least: float = 7.3
    pipeline_weight_read: float = 7.5
    pipeline_tile: float = 1.9  # what each tile adds to that
    pipeline_operation: float = 2.9
    pipeline_vector: float = 0.094
    pipeline_function: float = 2.9  # no price: how many operations a function counts for
    pipeline_overlap: float = 0.25  # no price: the share of the cells' time that holds up the other warpgroup
    lane_stage: float = 45  # the wait for a stage's shuffles and functions
    lane_alone: float = 0.9  # an instruction of a warp that has its quarter to itself
    lane_instruction: float = 0.65  # one among those of many warps
    lane_function: float = 4  # no price: how many instructions a function counts for
    lane_shuffle: float = 2  # the same, of a shuffle
    lane_access: float = 0.5  # the same, of each row in a load or store


_PRICES = Prices()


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
        # The later numbers of a setting say how it takes the batch.
        team = type(schedule), schedule.setting[: 1 if isinstance(schedule, PipelineSchedule) else 4]
        alike[team] += 1
        if alike[team] <= _TRIED_ALIKE:
            chosen.append(schedule)
    return chosen


def step_microseconds(schedule: Schedule, batch: int, device: Device, prices: Prices = _PRICES) -> float:
    """Estimates one time step of the whole batch in every direction, without the hoisted work."""
    if isinstance(schedule, LaneSchedule):
        return _lane_nanoseconds(schedule, batch, device, prices) / 1000
    if isinstance(schedule, PipelineSchedule):
        return _pipeline_nanoseconds(schedule, batch, device, prices) / 1000
    s, p, cell, (rows, teams) = schedule, prices, schedule.cell, schedule.spread(batch, device)
    waves = ceil_div(teams, s.teams_at_once(device))
    together = 1 if s.scope == SyncScope.CARD else min(waves, s.blocks_per_multiprocessor)
    stages = cell.stages
    if s.wgmma:
        return ceil_div(waves, together) * _wgmma_nanoseconds(s, together, p) / 1000

    # A multiprocessor has four quarters, each of which runs one warp at a time.
    multiplying = ceil_div(s.warps * together, 4) * s.tiles
    with_jobs = ceil_div(s.groups * min(s.split, s.tiles * s.octets) * together, 4) * s.jobs
    reading = s.warps * together * s.tiles
    sends = len(cell.products) * (
        ceil_div(s.blocks * s.rows * cell.operand_bytes, 64) if s.scope == SyncScope.CLUSTER else 1
    )
    arithmetic = p.function * cell.functions + p.operation * (cell.plain_operations + 2 * cell.step_inputs)
    arithmetic += _STATISTIC * cell.statistics
    # Three products that wait for one another, and their sum, take about as long as five.
    passes, splits = (5, sum(s.chunks) + s.fragments - s.held) if cell.mma == MmaType.TF32X3 else (1, 0)
    split_k = stages * (p.reduction + p.partial_sum * reading * s.octets * s.sum_vectors) if s.split > 1 else 0
    one_round = (
        p.round * max(stages, 1)
        + multiplying * (p.multiply * passes * s.fragments + p.splitting * splits)
        + reading * sum(s.chunks) * (p.card_read if s.scope == SyncScope.CARD else p.operand_read)
        + reading * (s.fragments - s.held) * p.weight_read
        + split_k
        + with_jobs * (s.rows // 4 * arithmetic + p.send * sends)
        + s.jobs * cell.statistics * p.statistic_wait
    )
    latency = stages * (p.block_exchange, p.cluster_exchange, p.card_exchange)[s.scope]
    vectors = rows * together * s.team_vectors * len(cell.products)
    traffic = vectors * (0, p.cluster_vector, p.card_vector)[s.scope]
    # Across the card, operands are asked for only one round ahead.
    overlap = min(s.rounds - 1, 1) * p.card_overlap if s.scope == SyncScope.CARD else (s.rounds - 1) * p.overlap
    hidden = min(latency + traffic, one_round * overlap)
    return ceil_div(waves, together) * (s.rounds * one_round + latency + traffic - hidden) / 1000


def starting_microseconds(schedule: Schedule, batch: int, device: Device) -> float:
    """Estimates the time before the first step, in which each wave of teams loads its weights."""
    waves = ceil_div(schedule.spread(batch, device)[1], schedule.teams_at_once(device))
    return waves * (_LAUNCH + schedule.cell.weight_bytes / schedule.blocks / _WEIGHT_RATE)


def _lane_nanoseconds(s: LaneSchedule, batch: int, device: Device, p: Prices) -> float:
    """Estimates one time step of a lane schedule: a warp's own chain of instructions, or a quarter's share of all."""
    cell, (rows, teams) = s.cell, s.spread(batch, device)
    shuffles = sum(product.depth for product in cell.products) if s.row_lanes > 1 else 0
    shuffles += 4 * cell.statistics * (s.row_lanes.bit_length() - 1)
    instructions = (
        s.weights
        + s.own_units * (cell.plain_operations + p.lane_function * cell.functions)
        + shuffles * p.lane_shuffle
        + (s.loads + s.own_units) * (2 + p.lane_access * min(rows, 32 // s.row_lanes))
    )
    alone = max(cell.stages, 1) * p.lane_stage + instructions * p.lane_alone
    together = ceil_div(teams, device.multiprocessors) * instructions * p.lane_instruction
    return math.hypot(ceil_div(teams, s.teams_at_once(device)) * alone, together)


def _pipeline_nanoseconds(s: PipelineSchedule, batch: int, device: Device, p: Prices) -> float:
    """Estimates one time step of a pipeline: all its rounds in turn, or the way of one from a state to the next."""
    cell, waves = s.cell, ceil_div(s.spread(batch, device)[1], s.teams_at_once(device))
    held = max(p.pipeline_multiply * s.tiles, p.pipeline_least)
    products = s.held * held + (s.fragments - s.held) * max(held, p.pipeline_weight_read + p.pipeline_tile * s.tiles)
    arithmetic = cell.plain_operations + p.pipeline_function * cell.functions + 2 * cell.step_inputs
    cells = s.tiles * s.quads * arithmetic * p.pipeline_operation
    moving = (s.state_bytes + s.input_bytes) / VECTOR * p.pipeline_vector
    one_round = max(s.groups * products + p.pipeline_overlap * cells, products + cells + p.pipeline_round) + moving
    state_share = s.state_depth / (s.state_depth + s.fed_depth)
    one_way = p.pipeline_exchange + s.groups * products * state_share + cells + moving
    return waves * math.pow((s.rounds * one_round) ** 8 + one_way**8, 1 / 8)


def _wgmma_nanoseconds(s: MmaSchedule, together: int, p: Prices) -> float:
    """Estimates one time step of a wgmma schedule, with `together` blocks on a multiprocessor.

    Operands pass through every warpgroup's products, the last one's cells, and the exchange, in turn.
    """
    cell, warpgroups, stages = s.cell, s.warps // 4 * together, s.cell.stages
    products = s.fragments * max(p.wgmma_multiply * s.tiles, p.wgmma_least)
    products += (s.fragments - s.held) * p.wgmma_weight_read
    arithmetic = p.wgmma_function * cell.functions + p.wgmma_operation * (cell.plain_operations + 2 * cell.step_inputs)
    cells, overhead = 2 * s.jobs * arithmetic, stages * p.wgmma_round
    vectors = (s.blocks - 1) * s.warps * s.jobs * 4 * cell.operand_bytes * len(cell.products)
    exchange = together * vectors * p.wgmma_vector
    return products + cells + overhead + (warpgroups - 1) * max(products, cells) + exchange
