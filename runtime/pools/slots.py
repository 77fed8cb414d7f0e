"""The host's record of a pool's streams."""

import itertools

import numpy as np

from cgraph.compiler.ir.rows import FRESH
from cgraph.compiler.ir.types import Array
from cgraph.runtime.errors import InputError

_SLOT_BITS = 24
MAX_CAPACITY = 1 << _SLOT_BITS

STREAM = np.dtype([("id", "i8"), ("frames", "i8"), ("index", "i8"), ("place", "i4"), ("choice", "i4")])
"""A stream's record: the frames it has had, its index among the `Positions`, where its state lies in the table, and
which way it goes at the program's choices."""

SCRATCH = FRESH
"""A place that is no stream's. After its pair, each slot has one."""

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
        self._records["id"], self._records["place"] = ~np.arange(size), SCRATCH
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

    def first_place(self, id: int) -> int:
        return 2 * (id & self._mask) + 2

    def add(self, id: int, place: int, choice: int) -> None:
        self._records[id & self._mask] = id, 0, 0, place, choice

    def find(self, ids: Array) -> Array:
        """Copies of the records to which these ids point. They are harmless to run, even if `check` refuses them."""
        return self._bytes.take(ids & self._mask).view(STREAM)

    def check(self, ids: Array, records: Array) -> Array:
        """Raises an error unless the ids are open and differ. Gives their slots."""
        slots, order = ids & self._mask, np.arange(len(ids), dtype=np.int32)
        if np.count_nonzero(unknown := records["id"] != ids):
            raise InputError(f"the pool has no open stream with the id {ids[unknown][0]}") from None
        self._seen[slots] = order
        if np.count_nonzero(repeated := self._seen.take(slots) != order):
            raise InputError(f"the id {ids[repeated][0]} is given more than once") from None
        return slots

    def update(self, slots: Array, records: Array) -> None:
        self._bytes.put(slots, records.view(_BYTES))

    def remove(self, slots: Array) -> None:
        self._records["id"][slots] = ~slots
        self._free += slots.tolist()
