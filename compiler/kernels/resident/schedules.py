"""The ways to spread a cell over a card, and which of them fit. `layout.cuh` explains the terms."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar

from cgraph.compiler.ir.sizes import ceil_div
from cgraph.compiler.kernels.resident.shape import CellShape
from cgraph.compiler.kernels.target import Device, MmaType

_PIECE, _MAX_WARPS, _MAX_JOBS = 16, 16, 6
_BATCHINGS = [(4, 1, 1), (4, 1, 2), *((8, 1, n) for n in (1, 2, 3, 4, 5)), *((8, 2, n) for n in (1, 2, 3, 4))]
_BATCHINGS += [(8, 4, 1), (8, 4, 2), (8, 4, 4)]


class SyncScope(IntEnum):
    BLOCK = 0
    CLUSTER = 1
    CARD = 2


@dataclass(frozen=True)
class Schedule:
    cell: CellShape
    shared_limit: int
    scope: SyncScope
    groups: int
    split: int
    octets: int
    rows: int
    tiles: int
    rounds: int

    slots: ClassVar[int] = 32
    wgmma: ClassVar[bool] = False

    @property
    def setting(self) -> tuple[int, ...]:
        return (
            int(self.scope),
            self.groups,
            self.split,
            self.octets,
            self.rows,
            self.tiles,
            self.rounds,
            int(self.wgmma),
        )

    @property
    def blocks(self) -> int:
        return ceil_div(self.cell.units, 8 * self.groups * self.octets)

    @property
    def warps(self) -> int:
        return self.groups * self.split

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def capacity(self) -> int:
        """The most batch rows that a team can take."""
        return self.rows * self.tiles * self.rounds

    @property
    def jobs(self) -> int:
        return ceil_div(self.tiles * self.octets, self.split)

    @functools.cached_property
    def chunks(self) -> list[int]:
        widths = [product.width for product in self.cell.products]
        if self.scope == SyncScope.CARD:
            widths[self.cell.widest] = self.cell.units
        return list(map(self._chunks, widths))

    @functools.cached_property
    def strip_pairs(self) -> list[int]:
        return [ceil_div(product.gates * self.octets, 2) for product in self.cell.products]

    @functools.cached_property
    def fragments(self) -> int:
        return sum(2 * chunks * pairs for chunks, pairs in zip(self.chunks, self.strip_pairs))

    @functools.cached_property
    def working_registers(self) -> int:
        """An estimate of a thread's needs apart from weights. Too low a one spills, which is slow but right."""
        cell, own_rows, pairs = self.cell, self.rows // 4, max(ceil_div(self.cell.most_gates * self.octets, 2), 1)
        copies = ceil_div(cell.step_inputs * self.rows * cell.stored_bytes, 64)
        each_job = own_rows * (self.rounds * cell.kept + cell.step_inputs) + cell.constants + 3 * copies + 6
        sums = 4 * pairs * ceil_div(2 if self.warps > 4 else 4, pairs * self.tiles) * min(self.tiles, 2)
        inbox = 4 * self.tiles * self._chunks(cell.units) * ceil_div(len(cell.products), max(cell.stages, 1))
        operands = (inbox + 12 if self.scope == SyncScope.CARD else 16) + 24 * (cell.mma == MmaType.TF32X3)
        return 18 + 4 * copies + 2 * len(cell.products) + self.jobs * each_job + sums + operands + 8 * (self.split > 1)

    @property
    def register_limit(self) -> int:
        """A quarter of a multiprocessor has 512 for each lane."""
        return min(512 // ceil_div(self.warps, 4) // 8 * 8, 255)

    @property
    def fragment_registers(self) -> int:
        """The compiler splits a held fragment once, before the loop, and keeps both parts."""
        return 8 if self.cell.mma == MmaType.TF32X3 else 4

    @functools.cached_property
    def held(self) -> int:
        return min(self.fragments, max(self.register_limit - self.working_registers, 0) // self.fragment_registers)

    @functools.cached_property
    def depth(self) -> int:
        return 8 if self._shared_bytes(8) <= self.shared_limit else 4

    @functools.cached_property
    def shared_bytes(self) -> int:
        return self._shared_bytes(self.depth)

    @property
    def team_pieces(self) -> int:
        """Of one row of an operand."""
        return self.blocks * self.groups * self.octets * self.cell.operand_bytes // 2

    @property
    def step_bytes(self) -> int:
        """The room for all of a step's operands."""
        pieces = 8 * max(self.team_pieces, 4 * self.split * self._chunks(self.cell.units))
        return self.rounds * len(self.cell.products) * self.tiles * pieces * _PIECE

    @property
    def sum_pieces(self) -> int:
        return ceil_div(self.cell.most_gates * self.rows // 4, 4)

    @functools.cached_property
    def blocks_per_multiprocessor(self) -> int:
        registers = ceil_div(self.warps, 4) * (self.working_registers + self.fragment_registers * self.held)
        return max(min(512 // registers, self.shared_limit // (self.shared_bytes + 1024), 4), 1)

    def teams_at_once(self, device: Device) -> int:
        if self.scope == SyncScope.CLUSTER:
            return device.clusters[self.blocks - 1] if self.blocks <= len(device.clusters) else 0
        return max(device.multiprocessors // self.blocks, self.scope == SyncScope.BLOCK)

    def spread(self, batch: int, device: Device) -> tuple[int, int]:
        """The rows for each team and the number of teams: as few waves as can be, and then as few rows."""
        at_once, directions = self.teams_at_once(device), self.cell.directions
        waves = ceil_div(ceil_div(batch, self.capacity) * directions, at_once)
        rows = ceil_div(batch, waves * at_once // directions)
        return rows, ceil_div(batch, rows) * directions

    def fits(self, device: Device) -> bool:
        has_room = self.working_registers <= self.register_limit and self.shared_bytes <= self.shared_limit
        return has_room and self.teams_at_once(device) > 0

    def _chunks(self, width: int) -> int:
        return ceil_div(width * self.cell.operand_bytes, 4 * _PIECE * self.split)

    def _shared_bytes(self, depth: int) -> int:
        cell, staging = self.cell, 16 * _PIECE * self.warps * len(self.cell.products)
        counters = _PIECE * self.rounds * len(cell.products)
        exchange = (2 * self.step_bytes + 2 * _PIECE, 2 * self.step_bytes + staging + counters, staging)[self.scope]
        rings = self.groups * min(self.split, self.tiles * self.octets)
        step_inputs = (
            rings * depth * self.rounds * self.jobs * max(cell.step_inputs, 1) * self.rows * 8 * cell.stored_bytes
        )
        partial = 2 * self.tiles * self.octets * self.sum_pieces * (self.split > 1)
        return exchange + step_inputs + (self.fragments - self.held + partial) * self.threads * _PIECE + 2 * _PIECE


@dataclass(frozen=True)
class WgmmaSchedule(Schedule):
    """`wgmma.cuh` explains it. It has one round: more were never faster."""

    wgmma = True

    @functools.cached_property
    def working_registers(self) -> int:
        cell, sums = (
            self.cell,
            4 * self.tiles * (ceil_div(self.cell.most_gates * self.octets, 2) + len(self.cell.products) - 1),
        )
        return 54 + 2 * cell.step_inputs + sums + 2 * self.jobs * cell.kept + self.octets * cell.constants

    @functools.cached_property
    def depth(self) -> int:
        return 4 if self._shared_bytes(4) <= self.shared_limit else 3

    def _shared_bytes(self, depth: int) -> int:
        cell, alignment = self.cell, 128
        exchange = 2 * self.step_bytes + _PIECE * cell.stages
        step_inputs = (
            depth * max(cell.step_inputs, 1) * 8 * self.groups * self.octets * cell.stored_bytes * (self.capacity + 2)
        )
        return exchange + step_inputs + max(self.fragments - self.held, 1) * self.threads * _PIECE + alignment


@functools.lru_cache(256)
def schedules(cell: CellShape, device: Device) -> list[Schedule]:
    return list(_fitting(cell, device))


def misfit(cell: CellShape, device: Device) -> str | None:
    """Why no schedule fits, if none does."""
    if device.architecture < 80:
        return f"it needs sm_80 or later, and the card is sm_{device.architecture}"
    if any(_fitting(cell, device)):
        return None
    size = f"{cell.weight_bytes / 2**20:,.1f} MiB"
    return f"the matrices of a step, each padded to {cell.units} rows, take {size} and do not fit on the chip"


def _fitting(cell: CellShape, device: Device) -> Iterator[Schedule]:
    for (rows, tiles, rounds), team in itertools.product(_BATCHINGS, list(_teams(cell, device))):
        schedule = Schedule(cell, device.shared_bytes, *team, rows, tiles, rounds)
        if rounds * schedule.jobs <= _MAX_JOBS and schedule.fits(device):
            yield schedule
    if device.architecture == 90 and cell.products and cell.mma != MmaType.TF32X3:
        for groups, octets, tiles in itertools.product((4, 8, 12, 16), (1, 2), (2, 3, 4, 5, 6, 8)):
            scope = SyncScope.BLOCK if 8 * groups * octets >= cell.units else SyncScope.CLUSTER
            schedule = WgmmaSchedule(cell, device.shared_bytes, scope, groups, 1, octets, 8, tiles, 1)
            if 8 * (groups - 4) * octets < cell.units and schedule.fits(device):
                yield schedule


def _teams(cell: CellShape, device: Device) -> Iterator[tuple[SyncScope, int, int, int]]:
    """Each scope, with its groups, split and octets."""
    if not cell.products:  # then units never meet, and any number of blocks can share them
        yield from {(SyncScope.BLOCK, min(groups, ceil_div(cell.units, 8)), 1, 1): None for groups in (4, 8, 16)}
        return
    depth = ceil_div(cell.units * cell.operand_bytes, 4 * _PIECE)
    for octets, split in itertools.product((1, 2, 4), (1, 2, 4)):
        sizes = range(1, max(len(device.clusters), 1) + 1)
        for groups in dict.fromkeys(ceil_div(cell.units, 8 * octets * blocks) for blocks in sizes):
            if groups * split <= _MAX_WARPS and split <= depth and 8 * (octets - 1) < cell.units:
                yield SyncScope.BLOCK if 8 * groups * octets >= cell.units else SyncScope.CLUSTER, groups, split, octets
    for octets, split in itertools.product((1, 2, 3, 4, 6, 8), (4, 8)):
        if split <= depth and 8 * octets < cell.units:
            yield SyncScope.CARD, 1, split, octets
