"""The ways to spread a cell over a card, and which of them fit. `team.cuh` and `layout.cuh` explain the terms."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import ClassVar

from cgraph.compiler.ir.sizes import ceil_div
from cgraph.compiler.kernels.resident.pipelines import PipelineSchedule, pipelines
from cgraph.compiler.kernels.resident.shape import CellShape, Product
from cgraph.compiler.kernels.resident.teams import VECTOR, SyncScope, spread_evenly, table_bytes
from cgraph.compiler.kernels.target import Device, MmaType
from cgraph.grammar.frozen import frozen

_MAX_WARPS = 16  # in a block
_MAX_JOBS = 6  # of a warp, in all the rounds of a step
# The ways in which a team can take its share of the batch, as (rows, tiles, rounds).
_BATCHINGS = [(4, 1, 1), (4, 1, 2), *((8, 1, n) for n in (1, 2, 3, 4, 5)), *((8, 2, n) for n in (1, 2, 3, 4))]
_BATCHINGS += [(8, 4, 1), (8, 4, 2), (8, 4, 4)]
# Of one direction. With more, only a pipeline multiplies the input within the step faster than before the loop.
_MAX_INPUT_WEIGHTS = 1 << 16
_MAX_OWN_UNITS = 4  # of a lane, in a `LaneSchedule`
_MAX_DECLARED = 1500  # floats of a lane. From 8 KB on, NVRTC takes up to a minute, and keeps them in local memory.


@frozen
class MmaSchedule:
    """One way to spread a cell over the card, multiplying by `mma.sync`. Its sizes must match the headers'.

    shared_limit: the most shared memory that a block may have, in bytes.
    scope: how far a team reaches. A team holds one direction's weights, and serves some rows of the batch.
    groups: the groups of warps in a block.
    split: the warps of a group, which divide each product's depth among them (split-K).
    octets: the hidden units of a group, in eights.
    rows: the batch rows in a tile.
    tiles: the tiles in a round.
    rounds: the rounds in a time step.
    slots: how many steps of operands the mailbox holds, for a team across the card.
    """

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
        """The numbers that name it in tuning results."""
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
        """The blocks in a team."""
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
        """The jobs of a warp in a round. A job is an octet of units for a tile of rows."""
        return ceil_div(self.tiles * self.octets, self.split)

    @functools.cached_property
    def chunks(self) -> list[int]:
        """For each product, how many chunks of its depth one warp multiplies. A chunk is four vectors."""
        widths = [product.depth for product in self.cell.products]
        if self.scope == SyncScope.CARD:
            widths[self.cell.widest] = self.cell.units
        return list(map(self._chunks, widths))

    @functools.cached_property
    def strip_pairs(self) -> list[int]:
        """For each product, a warp's weight rows in sixteens, as one mma takes them."""
        products, stride = self.cell.products, self.octet_stride
        octets = (self.octets if stride == 1 else ceil_div(product.rows, 8 * stride) for product in products)
        return [ceil_div(product.gates * own, 2) for product, own in zip(products, octets)]

    @functools.cached_property
    def octet_stride(self) -> int:
        """The distance between a group's octets. If they are spread out, a narrow gate has rows in only the first."""
        stride = self.blocks * self.groups
        saves = any(0 < product.rows <= 8 * stride * (self.octets - 1) for product in self.cell.products)
        return stride if saves and not (self.wgmma or self.cell.has_blocks) else 1

    @functools.cached_property
    def fragments(self) -> int:
        """How many mma fragments of weights each thread has."""
        return sum(2 * chunks * pairs for chunks, pairs in zip(self.chunks, self.strip_pairs))

    @functools.cached_property
    def working_registers(self) -> int:
        """Estimates a thread's registers apart from weights. Too low an estimate spills, which is slow but right."""
        cell, own_rows, pairs = self.cell, self.rows // 4, max(ceil_div(self.cell.most_gates * self.octets, 2), 1)
        copies = ceil_div(cell.step_inputs * self.rows * cell.stored_bytes, 64)
        each_job = own_rows * (self.rounds * cell.kept + cell.step_inputs) + cell.constants + 3 * copies + 6
        each_job += 3 * cell.lookups + 4 * own_rows * min(cell.statistics, 2)
        sums = 4 * pairs * ceil_div(2 if self.warps > 4 else 4, pairs * self.tiles) * min(self.tiles, 2)
        inbox = 4 * self.tiles * self._chunks(cell.units) * ceil_div(len(cell.products), max(cell.stages, 1))
        operands = inbox + 12 if self.scope == SyncScope.CARD else 16
        if cell.mma == MmaType.TF32X3:
            operands += 24
        split_k = 8 if self.split > 1 else 0
        if cell.has_lengths:  # a length for each row, and a pointer for each round
            each_job += self.rounds * own_rows + 3 * copies * (self.rounds - 1)
        outputs = 2 * (cell.outputs - 1) * (1 if self.split == 1 else self.jobs)
        return 18 + outputs + 4 * copies + 2 * len(cell.products) + self.jobs * each_job + sums + operands + split_k

    @property
    def register_limit(self) -> int:
        """The most registers that a thread may have. A quarter of a multiprocessor has 512 for each lane."""
        return min(512 // ceil_div(self.warps, 4) // 8 * 8, 255)

    @property
    def fragment_registers(self) -> int:
        """The registers of a held fragment. In 3xTF32 the compiler splits it before the loop, and keeps both parts."""
        return 8 if self.cell.mma == MmaType.TF32X3 else 4

    @functools.cached_property
    def held(self) -> int:
        """How many fragments stay in registers. The rest are in shared memory."""
        return min(self.fragments, max(self.register_limit - self.working_registers, 0) // self.fragment_registers)

    @functools.cached_property
    def ring_steps(self) -> int:
        """How many time steps of step inputs are buffered in shared memory."""
        return 8 if self._shared_bytes(8) <= self.shared_limit else 4

    @functools.cached_property
    def shared_bytes(self) -> int:
        return self._shared_bytes(self.ring_steps)

    @property
    def mailbox_bytes(self) -> int:
        """The global memory through which a team across the card exchanges operands."""
        return self.slots * self.step_bytes if self.scope == SyncScope.CARD else 0

    @property
    def team_vectors(self) -> int:
        """The 16-byte vectors that a team sends for one row of an operand."""
        return self.blocks * self.groups * self.octets * self.cell.operand_bytes // 2

    @property
    def step_bytes(self) -> int:
        """The room for all of a time step's operands."""
        vectors = 8 * max(self.team_vectors, 4 * self.split * self._chunks(self.cell.units))
        return self.rounds * len(self.cell.products) * self.tiles * vectors * VECTOR

    @property
    def sum_vectors(self) -> int:
        """The vectors that a lane's sums for one job take, in the stage with the most gates."""
        return ceil_div(self.cell.most_gates * self.rows // 4, 4)

    @functools.cached_property
    def blocks_per_multiprocessor(self) -> int:
        registers = ceil_div(self.warps, 4) * (self.working_registers + self.fragment_registers * self.held)
        return max(min(512 // registers, self.shared_limit // (self.shared_bytes + 1024), 4), 1)

    def teams_at_once(self, device: Device) -> int:
        """How many teams the card holds at once, with one block on each multiprocessor."""
        if self.scope == SyncScope.CLUSTER:
            return device.clusters[self.blocks - 1] if self.blocks <= len(device.clusters) else 0
        teams = device.multiprocessors // self.blocks
        return max(teams, 1) if self.scope == SyncScope.BLOCK else teams

    def spread(self, batch: int, device: Device) -> tuple[int, int]:
        """The rows for each team and the number of teams."""
        return spread_evenly(self.cell, batch, self.capacity, self.teams_at_once(device))

    def fits(self, device: Device) -> bool:
        has_room = self.working_registers <= self.register_limit and self.shared_bytes <= self.shared_limit
        return has_room and self.teams_at_once(device) > 0 and all(map(self._stays_in_block, self.cell.products))

    def _stays_in_block(self, product: Product) -> bool:
        """Whether a warp multiplies only what its own block of a block-diagonal matrix reads."""
        is_aligned = product.depth * self.cell.operand_bytes % (4 * VECTOR * self.split) == 0
        return not product.block or (is_aligned and product.block % (8 * self.octets) == 0)

    def __str__(self) -> str:
        tiling = f"{self.groups}x{self.split} warps, {self.rounds}x{self.tiles}x{self.rows} rows"
        return f"{tiling}, wgmma" if self.wgmma else tiling

    def _chunks(self, width: int) -> int:
        return ceil_div(width * self.cell.operand_bytes, 4 * VECTOR * self.split)

    def _shared_bytes(self, ring_steps: int) -> int:
        """A block's shared memory: the exchange, the step inputs, weights that are not held, and partial sums."""
        cell, staging = self.cell, 16 * VECTOR * self.warps * len(self.cell.products)
        mbarriers = VECTOR * self.rounds * len(cell.products)
        exchange = (2 * self.step_bytes + 2 * VECTOR, 2 * self.step_bytes + staging + mbarriers, staging)[self.scope]
        rings = self.groups * min(self.split, self.tiles * self.octets)
        step_inputs = (
            rings * ring_steps * self.rounds * self.jobs * max(cell.step_inputs, 1) * self.rows * 8 * cell.stored_bytes
        )
        partial = 2 * self.tiles * self.octets * self.sum_vectors if self.split > 1 else 0
        products = (self.fragments - self.held + partial) * self.threads * VECTOR
        return exchange + step_inputs + products + 2 * VECTOR + table_bytes(self.cell, self.capacity)


@frozen
class WgmmaSchedule(MmaSchedule):
    """A schedule whose warpgroups multiply by `wgmma`, as in `wgmma.cuh`. It has one round: more were never faster."""

    wgmma = True

    @functools.cached_property
    def working_registers(self) -> int:
        cell = self.cell
        sums = 4 * self.tiles * (ceil_div(cell.most_gates * self.octets, 2) + len(cell.products) - 1)
        each_row = cell.kept + cell.has_lengths
        return (
            52 + 2 * (cell.step_inputs + cell.outputs) + sums + 2 * self.jobs * each_row + self.octets * cell.constants
        )

    @functools.cached_property
    def ring_steps(self) -> int:
        return 4 if self._shared_bytes(4) <= self.shared_limit else 3

    def _shared_bytes(self, ring_steps: int) -> int:
        cell, alignment = self.cell, 128
        exchange = 2 * self.step_bytes + VECTOR * cell.stages
        row_bytes = 8 * self.groups * self.octets * cell.stored_bytes
        step_inputs = ring_steps * max(cell.step_inputs, 1) * row_bytes * (self.capacity + 2)
        products = max(self.fragments - self.held, 1) * self.threads * VECTOR
        return exchange + step_inputs + products + alignment + table_bytes(self.cell, self.capacity)


@frozen
class LaneSchedule:
    """A schedule that gives each row to `row_lanes` lanes of a warp, with no tensor cores, as in `lanes.cuh`."""

    cell: CellShape
    row_lanes: int

    scope: ClassVar[SyncScope] = SyncScope.BLOCK
    blocks: ClassVar[int] = 1
    warps: ClassVar[int] = 4
    threads: ClassVar[int] = 128
    ahead: ClassVar[int] = 4  # how many steps' inputs are fetched at once
    mailbox_bytes: ClassVar[int] = 0

    @property
    def setting(self) -> tuple[int, ...]:
        return (self.row_lanes,)

    @property
    def capacity(self) -> int:
        return self.threads // self.row_lanes

    @property
    def shared_bytes(self) -> int:
        return table_bytes(self.cell, self.capacity)

    @functools.cached_property
    def own_units(self) -> int:
        """How many units a lane does the arithmetic for."""
        return ceil_div(self.cell.computed_units, self.row_lanes)

    @functools.cached_property
    def weights(self) -> int:
        """How many weights a lane holds, and so how many multiply-adds it does in a step."""
        return sum(p.gates * p.depth * ceil_div(p.units, self.row_lanes) for p in self.cell.products)

    @functools.cached_property
    def loads(self) -> int:
        """The most elements of step inputs that a lane reads in a step."""
        return self.cell.step_inputs * ceil_div(self.cell.units, self.row_lanes)

    @functools.cached_property
    def registers(self) -> int:
        """Estimates a thread's registers."""
        cell = self.cell
        each_unit = cell.constants + 3 * cell.lookups + cell.kept + cell.most_gates
        pointers = 2 * (cell.step_inputs + cell.outputs)
        return 22 + self.weights + self.own_units * each_unit + 2 * self.ahead * self.loads + pointers

    @property
    def declared(self) -> int:
        """About how many floats a lane has in the source, before the compiler drops those that are unused."""
        cell, gates = self.cell, sum(product.gates for product in self.cell.products)
        values = cell.step_inputs + cell.constants + cell.kept + gates + cell.plain_operations + cell.functions
        return ceil_div(cell.units, self.row_lanes) * values + gates * self.own_units * cell.units

    def teams_at_once(self, device: Device) -> int:
        return device.multiprocessors * min(512 // self.registers, 16)

    def spread(self, batch: int, device: Device) -> tuple[int, int]:
        """The rows for each team and the number of teams. A warp takes as long for few rows as for all of its own."""
        return min(self.capacity, batch), ceil_div(batch, self.capacity) * self.cell.directions

    def fits(self, device: Device) -> bool:
        is_needed = self.row_lanes < 2 * self.cell.computed_units
        is_small = self.own_units <= _MAX_OWN_UNITS and self.declared <= _MAX_DECLARED
        return is_needed and is_small and not self.cell.has_blocks and self.registers <= 255

    def __str__(self) -> str:
        return "a thread to a row" if self.row_lanes == 1 else f"{self.row_lanes} lanes to a row"


Schedule = MmaSchedule | LaneSchedule | PipelineSchedule


def schedule_of(cell: CellShape, device: Device, setting: Sequence[int]) -> Schedule:
    """The schedule that has this `setting`. It may not fit the card."""
    if len(setting) == 1:
        return LaneSchedule(cell, *setting)
    if len(setting) == 3:
        return PipelineSchedule(cell, device.shared_bytes, *setting)
    scope, *numbers, wgmma = setting
    return (WgmmaSchedule if wgmma else MmaSchedule)(cell, device.shared_bytes, SyncScope(scope), *numbers)


@functools.lru_cache(256)
def schedules(cell: CellShape, device: Device) -> list[Schedule]:
    """Every schedule that fits the card, in no useful order."""
    return list(_fitting(cell, device))


def misfit(cell: CellShape, device: Device) -> str | None:
    """Why no schedule fits, if none does."""
    if device.architecture < 80:
        return f"it needs sm_80 or later, and the card is sm_{device.architecture}"
    if any(_fitting(cell, device)):
        return None
    size = f"{cell.weight_bytes / 2**20:,.1f} MiB"
    return f"the matrices of a step take {size} and do not fit on the chip"


def _fitting(cell: CellShape, device: Device) -> Iterator[Schedule]:
    yield from pipelines(cell, device)
    if cell.input_weights > _MAX_INPUT_WEIGHTS:
        return
    in_lanes = (LaneSchedule(cell, row_lanes) for row_lanes in (1, 2, 4, 8, 16, 32))
    yield from (schedule for schedule in in_lanes if schedule.fits(device))
    if not cell.in_vectors:
        return
    for (rows, tiles, rounds), team in itertools.product(_BATCHINGS, list(_teams(cell, device))):
        schedule = MmaSchedule(cell, device.shared_bytes, *team, rows, tiles, rounds)
        if rounds * schedule.jobs <= _MAX_JOBS and schedule.fits(device):
            yield schedule
    if device.architecture == 90 and cell.products and cell.only_multiplies and cell.mma != MmaType.TF32X3:
        for groups, octets, tiles in itertools.product((4, 8, 12, 16), (1, 2), (2, 3, 4, 5, 6, 8)):
            scope = SyncScope.BLOCK if 8 * groups * octets >= cell.units else SyncScope.CLUSTER
            schedule = WgmmaSchedule(cell, device.shared_bytes, scope, groups, 1, octets, 8, tiles, 1)
            if 8 * (groups - 4) * octets < cell.units and schedule.fits(device):
                yield schedule


def _teams(cell: CellShape, device: Device) -> Iterator[tuple[SyncScope, int, int, int]]:
    """The shapes of team that are worth trying, as `(scope, groups, split, octets)`."""
    if not cell.products:  # then units never meet, and any number of blocks can share them
        yield from {(SyncScope.BLOCK, min(groups, ceil_div(cell.units, 8)), 1, 1): None for groups in (4, 8, 16)}
        return
    has_gates = any(product.gates for product in cell.products)
    depth = ceil_div(cell.units * cell.operand_bytes, 4 * VECTOR) if has_gates else 1
    for octets, split in itertools.product((1, 2, 4), (1, 2, 4)):
        sizes = range(1, max(len(device.clusters), 1) + 1)
        for groups in dict.fromkeys(ceil_div(cell.units, 8 * octets * blocks) for blocks in sizes):
            if groups * split <= _MAX_WARPS and split <= depth and 8 * (octets - 1) < cell.units:
                yield SyncScope.BLOCK if 8 * groups * octets >= cell.units else SyncScope.CLUSTER, groups, split, octets
    for octets, split in itertools.product((1, 2, 3, 4, 6, 8), (4, 8)):
        # Across the card, each block has to wait for all the others at every step.
        if split <= depth and 8 * octets < cell.units and not cell.has_blocks:
            yield SyncScope.CARD, 1, split, octets
