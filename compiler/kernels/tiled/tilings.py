"""The ways to cut a convolution into blocks, and how long each takes. `tiled.cuh` explains the terms.

The prices are nanoseconds, fitted by least squares to timings of many convolutions and tilings on an H100.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cgraph.compiler.ir.sizes import ceil_div
from cgraph.compiler.kernels.target import Device, MmaType
from cgraph.compiler.kernels.tiled.stencil import CHUNK, Stencil
from cgraph.compiler.kernels.views import ALIGNMENT

Grid = tuple[int, ...]
_WARPS = [(4, 1), (8, 1), (2, 2), (4, 2), (1, 4), (2, 4), (1, 8)]
_WARP_TILES = [(1, 1), (2, 1), (4, 1), (8, 1), (16, 1), (4, 2), (8, 2)]
_BANK_PIECES, _TRIED = 8, 6


@dataclass(frozen=True)
class Tiling:
    stencil: Stencil
    along: int
    across: int
    octets: int
    slabs: int
    splits: int
    tile: Grid

    @staticmethod
    def of(stencil: Stencil, setting: tuple[int, ...]) -> "Tiling":
        along, across, octets, slabs, splits, *tile = setting
        return Tiling(stencil, along, across, octets, slabs, splits, tuple(tile))

    @property
    def setting(self) -> tuple[int, ...]:
        return self.along, self.across, self.octets, self.slabs, self.splits, *self.tile

    @property
    def warps(self) -> int:
        return self.along * self.across

    @property
    def strips(self) -> int:
        return self.slabs * self.stencil.slab // 16

    @property
    def ahead(self) -> int:
        """Enough chunks to wait out a load from L2."""
        most, chunks = min(max(24 // (self.octets * self.strips), 1), 8 // self.strips), max(self.stencil.chunks)
        if self.stencil.sums_in_parts:  # every tiling has to cut the sum at the same places
            return 1 << most.bit_length() - 1
        return ceil_div(chunks, ceil_div(chunks, most))

    @property
    def shared_bytes(self) -> int:
        return _shared_bytes(self.stencil, self.tile)

    @property
    def registers(self) -> int:
        sums = 4 * self.octets * self.strips * (1 + (self.stencil.window > 1) + self.stencil.sums_in_parts)
        fetched = self.ahead * (1 + (max(self.stencil.chunks) > self.ahead))
        parts = 16 * self.strips + 24 if self.stencil.mma == MmaType.TF32X3 else 0
        return min(sums + fetched * (8 * self.strips + 1) + parts + self.octets + 40, 255)

    def blocks_per_multiprocessor(self, device: Device) -> int:
        by_registers = 2048 // (self.warps * ceil_div(self.registers, 8) * 8)
        return min(by_registers, (device.shared_bytes + 1024) // (self.shared_bytes + 1024))

    def blocks(self, grid: Grid) -> int:
        return math.prod(map(ceil_div, grid, self.tile)) * self.splits

    def __str__(self) -> str:
        warps = f"{self.along}x{self.across} warps of {8 * self.octets}x{16 * self.strips}"
        return f"tiles of {'x'.join(map(str, self.tile))} ({warps}, {self.splits} to a tile)"


def patch(stencil: Stencil, tile: Grid) -> Grid:
    return tuple((size - 1) * axis.stride + axis.reach for size, axis in zip(tile, stencil.axes))


def pitch(stencil: Stencil) -> int:
    """Pieces from one position to the next. Two positions are read at once, and should lie in different banks."""
    pieces, step = stencil.pieces, stencil.axes[-1].stride
    if pieces % CHUNK:
        return pieces
    return next((each for each in range(pieces, pieces + CHUNK + 1) if each * step % _BANK_PIECES == CHUNK), pieces)


def fits(stencil: Stencil, device: Device) -> bool:
    return device.architecture >= 80 and _shared_bytes(stencil, (1,) * len(stencil.axes)) <= device.shared_bytes


def _shared_bytes(stencil: Stencil, tile: Grid) -> int:
    return (math.prod(patch(stencil, tile)) * pitch(stencil) + _BANK_PIECES) * ALIGNMENT


class Prices(NamedTuple):
    launch: float = 2500
    block: float = 520
    multiply: float = 0.49
    split: float = 2.0
    shared_read: float = 2.9
    l2_read: float = 0.16
    memory: float = 0.51
    copy: float = 11
    gather: float = 37
    instruction: float = 0.26
    store: float = 1.5
    wait: float = 290
    few_warps: float = 2.2
    last_block: float = 0.21
    overlap: float = 0.68


_PRICES = Prices()


def microseconds(tiling: Tiling, grid: Grid, device: Device, prices: Prices = _PRICES) -> float:
    """Loading, multiplying and storing take turns within a block, and overlap between those of a multiprocessor."""
    t, s, p = tiling, tiling.stencil, prices
    blocks = ceil_div(t.blocks(grid), device.multiprocessors)
    together = min(blocks, t.blocks_per_multiprocessor(device))
    all_jobs = len(s.chunks) * s.slabs // t.slabs
    jobs = ceil_div(all_jobs, t.splits * t.across) * s.window
    chunks = max(jobs * sum(s.chunks) / len(s.chunks), max(s.chunks))
    pieces = math.prod(patch(s, t.tile)) * s.pieces

    loading = pieces * (p.l2_read + (p.copy if s.whole_pieces else p.gather * s.per_piece / 8) / 32)
    products = 2 * t.octets * t.strips * p.multiply
    if s.mma == MmaType.TF32X3:
        products = 3 * products + (t.octets + 2 * t.strips) * p.split
    multiplying = chunks * max(
        t.warps * products * (1 + p.few_warps * 4 / (t.warps * together)),
        t.warps * (t.octets + 2 * t.strips) * p.shared_read,
        t.across * 64 * t.strips * p.l2_read,
    )
    stores = 2 * t.octets * t.slabs * ceil_div(min(s.slab // 8, s.filters), s.lanes)
    storing = jobs * t.warps * stores * (p.store + s.lanes * s.epilogue * p.instruction)
    moved = math.prod(t.tile) * (
        s.pieces * math.prod(a.stride for a in s.axes) + len(s.chunks) * s.filters / s.per_piece
    )
    parts = (loading, multiplying, storing, moved / t.splits * p.memory * (blocks > together))
    busy = max(parts) + (sum(parts) - max(parts)) * math.pow(p.overlap, min(together * t.warps / 8, 2))
    gathers = 0 if s.whole_pieces else ceil_div(pieces, 64 * t.warps)
    alone = p.block + gathers * p.wait + loading + max(multiplying, chunks / t.ahead * p.wait) + storing
    return (
        p.launch
        + max(blocks * busy + p.last_block * alone, ceil_div(blocks, together) * alone + (together - 1) * busy / 2)
    ) / 1000


@functools.lru_cache(1024)
def ranked_tilings(stencil: Stencil, grid: Grid, device: Device) -> list[Tiling]:
    return sorted(_tilings(stencil, grid, device), key=lambda tiling: microseconds(tiling, grid, device))


def promising_tilings(stencil: Stencil, grid: Grid, device: Device) -> list[Tiling]:
    """What tuning tries."""
    return ranked_tilings(stencil, grid, device)[:_TRIED] if fits(stencil, device) else []


def _tilings(stencil: Stencil, grid: Grid, device: Device) -> Iterator[Tiling]:
    best_tile = functools.cache(functools.partial(_best_tile, stencil, grid, device))
    for (along, across), (octets, slabs) in itertools.product(_WARPS, _WARP_TILES):
        jobs, capacity = len(stencil.chunks) * stencil.slabs // slabs, 8 * octets * along
        if stencil.slabs % slabs or across >= 2 * jobs or (stencil.window > 1 and octets * slabs > 8):
            continue
        tile, most = best_tile(capacity), ceil_div(jobs, across)
        if 2 * math.prod(tile) > capacity or octets == 1:
            # Splitting loads a patch several times over, which pays only while the card has room.
            room = 2 * device.multiprocessors // math.prod(map(ceil_div, grid, tile))
            for splits in {ceil_div(most, ceil_div(most, each)) for each in (1, max(room // 2, 1), max(room, 1))}:
                yield Tiling(stencil, along, across, octets, slabs, splits, tile)


def _best_tile(stencil: Stencil, grid: Grid, device: Device, capacity: int) -> Grid:
    """Of at most `capacity` positions. Tiles should be few, and have little patch around them."""
    multiplying = capacity * stencil.window * sum(stencil.chunks) * stencil.slabs / 2

    def cost(tile: Grid) -> float:
        return math.prod(map(ceil_div, grid, tile)) * (multiplying + math.prod(patch(stencil, tile)) * stencil.pieces)

    fitting = (tile for tile in _tiles(grid, capacity) if _shared_bytes(stencil, tile) <= device.shared_bytes)
    return min(fitting, key=cost, default=None) or _best_tile(stencil, grid, device, capacity // 2)


def _tiles(grid: Grid, capacity: int) -> Iterator[Grid]:
    """The first axis takes what room the others leave."""
    *outer, size = grid
    if not outer:
        yield (min(size, capacity),)
        return
    bounds = (1, 2, 3, 4, 6, 8, *(capacity // parts for parts in (16, 12, 10, 8, 7, 6, 5, 4, 3, 2, 1)))
    for inner in sorted(
        {ceil_div(size, ceil_div(size, bound)) for bound in bounds if 0 < bound <= capacity}, reverse=True
    ):
        if len(outer) > 1 or inner == size or 2 * inner > capacity:  # a sample is cut only if it must be
            yield from ((*tile, inner) for tile in _tiles(tuple(outer), capacity // inner))
