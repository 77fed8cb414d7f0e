"""How a row kernel's threads share its rows at a shape. `include/rows.cuh` is the device's side of it.

The kernel takes all of these numbers as an argument, so a new shape compiles nothing. They depend on the shape alone,
and with them the order of a sum, so results repeat exactly.
"""

import math
from enum import IntEnum
from typing import NamedTuple

from cgraph.compiler.ir.sizes import Size, ceil_div, fixed, nonnegative
from cgraph.grammar.frozen import frozen

BLOCK = 256
"""The threads of a block."""

_WARP = 32
_CARD = 1 << 17  # about how many threads keep a large card busy
_LEAST_SHARE, _MOST_SHARE = 4, 16  # the packs that a thread takes: few to fill the card, or many to pay for its team
_LONG = 4  # a second launch pays once it spares each thread this many shares
_LINE = 128  # the bytes that neighbouring threads should read together


class Phase(IntEnum):
    """What a launch does. Rows that are cut into pieces take two launches, and others take one."""

    WHOLE = 0
    MEASURE = 1  # leaves each piece's statistics in the workspace
    MERGE = 2  # combines those, and finishes


class Teams(NamedTuple):
    """One launch of a row kernel, as the words of `Teams` in `rows.cuh` that follow the workspace's address.

    busy: how many teams have work.
    size_bits, spacing_bits: the base-2 logarithms of a team's threads, and of the distance between them in a block.
    pieces, piece_length: how each row is cut.
    """

    phase: Phase
    busy: int
    size_bits: int
    spacing_bits: int
    pieces: int
    piece_length: int


@frozen
class Rows:
    """The rows of a row kernel. A pack is what a thread loads at once, and may hold an element each of several rows.

    count, length: how many there are, and how long, both in packs.
    run: how many packs of a row lie together in memory, before those of the next row.
    beside: how many rows take turns in that way. It is 1 if each row is in one stretch.
    pack_bytes: the size of a pack.
    partial_bytes: the room for the statistics of one piece. It is 0 if the kernel has none.
    revisits: whether the kernel goes over a row again once it has the statistics, as a norm does.
    """

    count: Size
    length: Size
    run: Size
    beside: Size
    pack_bytes: int
    partial_bytes: int
    revisits: bool

    @property
    def may_be_cut(self) -> bool:
        """Whether a row has statistics to merge, and may be long enough for that to pay."""
        threads = BLOCK if self.beside == 1 else BLOCK // _WARP
        return self.partial_bytes > 0 and not nonnegative(_LONG * _LEAST_SHARE * threads - self.length)

    def launches(self, block: int = BLOCK) -> list[Teams]:
        """The launches that do all the rows, whose sizes must be known by now."""
        count, length = fixed(self.count), fixed(self.length)
        share = min(max(count * length // _CARD, _LEAST_SHARE), _MOST_SHARE)
        size, spacing = self._team(ceil_div(length, share), block)
        # Each piece's team may read the statistics of all the pieces, which must not outweigh its own piece.
        pieces = min(ceil_div(length, share << size), math.isqrt(length))
        if not self.may_be_cut or pieces <= _LONG:
            return [Teams(Phase.WHOLE, count, size, spacing, 1, length)]
        piece_length = ceil_div(length, pieces << size) << size
        pieces = ceil_div(length, piece_length)
        first = Teams(Phase.MEASURE, count * pieces, size, spacing, pieces, piece_length)
        if self.revisits:
            return [first, first._replace(phase=Phase.MERGE)]
        return [first, Teams(Phase.MERGE, count, *self._team(pieces, block), pieces, piece_length)]

    def workspace(self, first: Teams) -> int:
        """The bytes that the launches need between them, given the first."""
        return first.busy * self.partial_bytes if first.phase == Phase.MEASURE else 0

    def _team(self, wanted: int, block: int) -> tuple[int, int]:
        """The `size_bits` and `spacing_bits` of a team that comes near the `wanted` number of threads.

        Where rows take turns in memory, so do the threads of their teams.
        """
        run_bytes = max(fixed(self.run), 1) * self.pack_bytes
        most, turns = _bits(block), _bits(min(fixed(self.beside), _LINE // run_bytes, _WARP, block))
        size = min(_bits(wanted), most - turns)
        return size, most - size if turns else 0


def _bits(count: int) -> int:
    """The base-2 logarithm, rounded up. It is 0 for 0."""
    return max(count - 1, 0).bit_length()
