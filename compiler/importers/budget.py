"""Bounds what an import may cost, since a few bytes of a file can ask for any number of operations or elements."""

import math
from collections.abc import Iterable

_OPERATIONS, _BYTES_PER_OPERATION = 1 << 14, 4
_CHARACTERS_PER_OPERATION = 8
_WORK, _WORK_PER_BYTE = 1 << 32, 64

HELD = 16
"""The price, in the units of `ir/work.py`, of an element that stays in memory until the import ends."""


class Overspent(Exception):
    """An import has gone over its budget. Unlike a refusal, that ends it at once."""


class ImportBudget:
    """Counts an import's operations and its work on constants, against limits that grow with the model's size.

    `size` is the bytes that the model came in. A PyTorch module, which is code that has run already, has no limit.
    """

    def __init__(self, size: float = math.inf) -> None:
        self._size = size
        self._operations = self._work = 0

    def grow(self, size: int) -> None:
        """Raises the limits, for a further file of `size` bytes."""
        self._size += size

    def spend(self, operations: int = 0, work: int = 0) -> None:
        """Charges a cost, and raises `Overspent` if it is too much. Call it before the cost is incurred."""
        self._operations += operations
        self._work += work
        if self._operations > (most := _OPERATIONS + self._size / _BYTES_PER_OPERATION):
            raise Overspent(f"it grows to more than {most:,.0f} operations, the limit for a model of its size")
        if self._work > (most := _WORK + self._size * _WORK_PER_BYTE):
            raise Overspent(f"its constants take over {most:,.0f} elements of work, the limit for a model of its size")

    def spend_on_sizes(self, sizes: Iterable[object]) -> None:
        """Charges symbolic sizes by their length, which each operation can double, and all later ones pay for."""
        self.spend(sum(1 + len(str(size)) // _CHARACTERS_PER_OPERATION for size in sizes))
