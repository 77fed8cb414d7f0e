"""The schedules of the kernel for a large batch. `pipeline.cuh` explains the terms, and its sizes must match these."""

import functools
import itertools
from collections.abc import Iterator
from typing import ClassVar

from cgraph.compiler.ir.sizes import ceil_div
from cgraph.compiler.kernels.resident.shape import CellShape
from cgraph.compiler.kernels.resident.teams import VECTOR, SyncScope, spread_evenly, table_bytes
from cgraph.compiler.kernels.target import Device, MmaType
from cgraph.grammar.frozen import frozen

_PIECE_BYTES = 20 << 10  # about the most of the state that is copied and awaited as one
_SMALL_PARTS = 1024  # bytes, for the mbarriers and for the arrays that a cell leaves unused


@frozen
class PipelineSchedule:
    """A schedule with warps that only move data, and warpgroups that multiply by `wgmma`.

    shared_limit: the most shared memory that a block may have, in bytes.
    quads: the hidden units of a warp, in fours.
    tiles: the batch rows of a round, in eights.
    rounds: the rounds in a time step.
    """

    cell: CellShape
    shared_limit: int
    quads: int
    tiles: int
    rounds: int

    scope: ClassVar[SyncScope] = SyncScope.CARD
    groups: ClassVar[int] = 2  # the warpgroups that multiply; a third leaves too few registers for weights

    @property
    def setting(self) -> tuple[int, ...]:
        """The numbers that name it in tuning results."""
        return self.quads, self.tiles, self.rounds

    @property
    def block_units(self) -> int:
        return 16 * self.groups * self.quads

    @property
    def blocks(self) -> int:
        """The blocks in a team."""
        return ceil_div(self.cell.unfed_units, self.block_units)

    @property
    def warps(self) -> int:
        return 4 * (self.groups + 1)

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def rows(self) -> int:
        """The batch rows of a round."""
        return 8 * self.tiles

    @property
    def capacity(self) -> int:
        """The most batch rows that a team can take."""
        return self.rows * self.rounds

    @functools.cached_property
    def state_depth(self) -> int:
        return self._depth(fed=False)

    @functools.cached_property
    def fed_depth(self) -> int:
        return self._depth(fed=True)

    @property
    def fragments(self) -> int:
        """How many fragments of weights each thread has. One wgmma takes one."""
        return self.quads * (self.state_depth + self.fed_depth)

    @property
    def few_registers(self) -> int:
        """The registers of a thread that moves data."""
        return 56 if self.cell.step_inputs > 1 or self.cell.has_lengths else 40

    @property
    def registers(self) -> int:
        """The registers of a thread that multiplies. A quarter of a multiprocessor has 512 for each lane."""
        return (512 - self.few_registers) // self.groups // 8 * 8

    @functools.cached_property
    def held(self) -> int:
        """How many fragments stay in registers, beside an estimate of all else. The rest are in shared memory."""
        cell, cells = self.cell, self.tiles * self.quads
        states = self.rounds * cells * (cell.kept if cell.has_lengths else max(cell.kept - 1, 1))
        sums = 4 if cell.is_joined else 4 * len(cell.products)
        working = 32 + cells * (sums + cell.step_inputs // 2) + states + self.quads * cell.constants
        return min(self.fragments, (self.registers - working) // 4)

    @property
    def state_bytes(self) -> int:
        """The size of a round's state."""
        return 2 * self.state_depth * self.rows * VECTOR

    @property
    def pieces(self) -> int:
        return ceil_div(self.state_depth, self.piece_depth)

    @property
    def piece_depth(self) -> int:
        return ceil_div(self.state_depth, ceil_div(self.state_bytes, _PIECE_BYTES))

    @property
    def input_bytes(self) -> int:
        """The room for a round's step inputs and output."""
        others = self.cell.step_inputs - bool(self.fed_depth)
        own = others * (self.block_units * self.cell.stored_bytes + VECTOR)
        output = self.block_units * self.cell.output_bytes + VECTOR
        return self.rows * (ceil_div(self.fed_depth, 4) * 8 * VECTOR + own + output)

    @property
    def input_slots(self) -> int:
        """A fed operand is needed from the start of a round, and other step inputs only at its end."""
        return 3 if self.fed_depth else 2

    @functools.cached_property
    def piece_slots(self) -> int:
        room = (self.shared_limit - self._shared_bytes(0)) // (2 * self.piece_depth * self.rows * VECTOR)
        return min(room, 2 * self.pieces)

    @property
    def shared_bytes(self) -> int:
        return self._shared_bytes(self.piece_slots)

    @property
    def mailbox_bytes(self) -> int:
        """The global memory through which a team exchanges its state."""
        return self.rounds * (8 * VECTOR + 2 * self.state_bytes)

    def teams_at_once(self, device: Device) -> int:
        return device.multiprocessors // self.blocks

    def spread(self, batch: int, device: Device) -> tuple[int, int]:
        """The rows for each team and the number of teams. A team takes as long for few rows as for all of its own."""
        return spread_evenly(self.cell, batch, self.capacity, self.teams_at_once(device))

    def fits(self, device: Device) -> bool:
        return self.held > 0 and self.piece_slots > self.pieces and self.teams_at_once(device) > 0

    def __str__(self) -> str:
        return f"a pipeline of {self.block_units} units, {self.rounds}x{self.rows} rows"

    def _depth(self, fed: bool) -> int:
        width = sum(product.width for product in self.cell.products if product.is_fed == fed)
        return ceil_div(width * self.cell.operand_bytes, 2 * VECTOR)

    def _shared_bytes(self, piece_slots: int) -> int:
        vectors = 2 * piece_slots * self.piece_depth * self.rows + 128 * self.groups * (self.fragments - self.held)
        rest = self.input_slots * self.input_bytes + table_bytes(self.cell, self.capacity) + _SMALL_PARTS
        return vectors * VECTOR + rest


def pipelines(cell: CellShape, device: Device) -> Iterator[PipelineSchedule]:
    """Those that fit the card."""
    if device.architecture != 90 or not _suits(cell):
        return
    for setting in itertools.product((1, 2), (2, 3, 4, 5, 6, 8), (1, 2, 3, 4)):
        schedule = PipelineSchedule(cell, device.shared_bytes, *setting)
        if schedule.block_units < cell.unfed_units + 16 and schedule.fits(device):
            yield schedule


def _suits(cell: CellShape) -> bool:
    """Whether a step is one product of the states, and at most one more of a step input, as that lies in memory."""
    fed = [product for product in cell.products if product.is_fed]
    is_rounded = cell.mma in (MmaType.F16, MmaType.BF16) and cell.stored_bytes == cell.operand_bytes
    return (
        cell.in_vectors
        and cell.is_one_step
        and cell.mma != MmaType.TF32X3
        and len(fed) == len(cell.products) - 1 <= 1
        and all(product.gates <= 4 for product in cell.products)
        and all(is_rounded and product.width * cell.stored_bytes % VECTOR == 0 for product in fed)
    )
