"""The host's record of a pool's streams."""

import itertools
from typing import Any

import numpy as np

from cgraph.compiler.ir.types import Array
from cgraph.runtime.errors import InputError
from cgraph.runtime.inputs.binding import integers

_SLOT_BITS = 24
MAX_CAPACITY = 1 << _SLOT_BITS

STREAM = np.dtype([("id", np.int64), ("place", np.int64), ("index", np.int64), ("frames", np.int64)])
"""A stream's record: where its state lies in the table, its index among the `Positions`, and the frames it has had."""

ZEROS, SCRATCH = 0, 1
"""The places of the state that most streams start with, and of one that is never read. Then each slot has two."""

_serials = itertools.count(1)  # shared, so that no pool takes another's id for its own
_BYTES = np.dtype((np.void, STREAM.itemsize))  # NumPy copies records quickly only if they have no fields


class Slots:
    """A `STREAM` record for each slot. An id is a serial number, with its slot in the low bits.

    Every change is one assignment, which Ctrl-C cannot split. A free slot has a negative id, which points elsewhere.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.places = capacity, 2 * capacity + 2
        size = max(1 << (capacity - 1).bit_length(), 2)
        self._mask, self._records = size - 1, np.zeros(size, STREAM)
        self._records["id"] = ~np.arange(size)
        self._bytes, self._seen = self._records.view(_BYTES), np.zeros(size, np.int32)
        self._free: list[int] = []

    @property
    def ids(self) -> Array:
        ids = self._records["id"]
        return np.sort(ids[ids >= 0])

    def new_id(self) -> int:
        """An id for a free slot, which stays free until `add`."""
        if not self._free:  # also finds those that an interrupted call has dropped
            self._free = np.flatnonzero(self._records["id"][: self.capacity] < 0)[::-1].tolist()
        if not self._free:
            raise InputError(f"the pool is full, with {self.capacity:,} streams; close one, or raise its `capacity`")
        return next(_serials) << _SLOT_BITS | self._free.pop()

    def add(self, id: int, place: int) -> None:
        self._records[id & self._mask] = id, place, 0, 0

    def find(self, given: Any) -> Array:
        """Copies of the records of these ids, which have to be open and to differ."""
        ids = integers("ids", given)
        slots, order = ids & self._mask, np.arange(len(ids), dtype=np.int32)
        records = self._bytes.take(slots).view(STREAM)
        if (unknown := records["id"] != ids).any():
            raise InputError(f"the pool has no open stream with the id {ids[unknown][0]}")
        self._seen[slots] = order
        if (repeated := self._seen.take(slots) != order).any():
            raise InputError(f"the id {ids[repeated][0]} is given more than once")
        return records

    def other_place(self, ids: Any, places: Any) -> Any:
        """The place of a stream's own that is not its present one. A push writes there, so it can fail harmlessly."""
        return 2 * (ids & self._mask) + 3 - (places & 1)

    def update(self, records: Array) -> None:
        self._bytes.put(records["id"] & self._mask, records.view(_BYTES))

    def remove(self, records: Array) -> None:
        slots = records["id"] & self._mask
        self._records["id"][slots] = ~slots
        self._free += slots.tolist()
