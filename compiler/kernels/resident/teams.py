"""What every kind of schedule knows of its teams. `team.cuh` explains the terms."""

from enum import IntEnum

from cgraph.compiler.ir.sizes import ceil_div
from cgraph.compiler.kernels.resident.shape import CellShape

VECTOR = 16
"""The bytes of a vector."""
_ROW = 32  # the bytes of an entry in a team's table of rows


class SyncScope(IntEnum):
    """What a team is: one block, a thread block cluster, or blocks anywhere on the card."""

    BLOCK = 0
    CLUSTER = 1
    CARD = 2


def table_bytes(cell: CellShape, capacity: int) -> int:
    """The shared memory that the table of a team's rows takes."""
    return _ROW * capacity if cell.has_lengths else 0


def spread_evenly(cell: CellShape, batch: int, capacity: int, at_once: int) -> tuple[int, int]:
    """The rows for each team and the number of teams: as few waves of `at_once` as can be, and then as few rows."""
    waves = ceil_div(ceil_div(batch, capacity) * cell.directions, at_once)
    rows = ceil_div(batch, waves * at_once // cell.directions)
    return rows, ceil_div(batch, rows) * cell.directions
