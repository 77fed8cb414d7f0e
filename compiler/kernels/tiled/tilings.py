"""The ways to cut a convolution into blocks, and how long each takes. `tiled.cuh` explains the terms.

The prices are nanoseconds, fitted by least squares to timings of many convolutions and tilings on an H100.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from cgraph.compiler.ir.sizes import ceil_div
from cgraph.compiler.kernels.target import Device, MmaType
from cgraph.compiler.kernels.tiled.stencil import CHUNK, Stencil
from cgraph.compiler.kernels.views import ALIGNMENT
from cgraph.grammar.frozen import frozen

Grid = tuple[int, ...]
"""A number of positions on each axis, the batch first."""
_WARPS = [(4, 1), (8, 1), (2, 2), (4, 2), (1, 4), (2, 4), (1, 8)]  # (along, across)
_WARP_TILES = [(1, 1), (2, 1), (4, 1), (8, 1), (16, 1), (4, 2), (8, 2)]  # (octets, slabs)
_BANK_VECTORS = 8  # so many vectors span all the banks of shared memory
_TRIED = 6  # the most tilings that tuning tries


@frozen
class Tiling:
    """One way to cut a convolution into blocks and warps.

    along, across: a block's warps along the positions, and across the filters and phases.
    octets: the positions of a warp, in eights.
    slabs: the slabs of filters that a warp takes at once.
    splits: the blocks that share out one tile's filters and phases.
    tile: a block's positions on each axis.
    """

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
        """The numbers that name it in tuning results. `of` reads them back."""
        return self.along, self.across, self.octets, self.slabs, self.splits, *self.tile

    @property
    def warps(self) -> int:
        return self.along * self.across

    @property
    def strips(self) -> int:
        """A warp's filters in sixteens, as one mma takes them."""
        return self.slabs * self.stencil.slab // 16

    @property
    def ahead(self) -> int:
        """How many chunks of filters are prefetched: enough to wait out a load from L2."""
        most, chunks = min(max(24 // (self.octets * self.strips), 1), 8 // self.strips), max(self.stencil.chunks)
        if self.stencil.sums_in_parts:  # every tiling has to cut the sum at the same places
            return 1 << (most.bit_length() - 1)
        return ceil_div(chunks, ceil_div(chunks, most))

    @property
    def shared_bytes(self) -> int:
        return _shared_bytes(self.stencil, self.tile)

    @property
    def registers(self) -> int:
        """Estimates the registers of a thread."""
        sets_of_sums = 2 if self.stencil.pool_size > 1 else 1
        if self.stencil.sums_in_parts:
            sets_of_sums += 1
        sums = 4 * self.octets * self.strips * sets_of_sums
        fetched = 2 * self.ahead if max(self.stencil.chunks) > self.ahead else self.ahead
        parts = 16 * self.strips + 24 if self.stencil.mma == MmaType.TF32X3 else 0
        return min(sums + fetched * (8 * self.strips + 1) + parts + self.octets + 40, 255)

    def blocks_per_multiprocessor(self, device: Device) -> int:
        by_registers = 2048 // (self.warps * ceil_div(self.registers, 8) * 8)
        return min(by_registers, (device.shared_bytes + 1024) // (self.shared_bytes + 1024))

    def blocks(self, grid: Grid) -> int:
        return math.prod(map(ceil_div, grid, self.tile)) * self.splits * self.stencil.groups

    def __str__(self) -> str:
        warps = f"{self.along}x{self.across} warps of {8 * self.octets}x{16 * self.strips}"
        return f"tiles of {'x'.join(map(str, self.tile))} ({warps}, {self.splits} to a tile)"


def patch(stencil: Stencil, tile: Grid) -> Grid:
    """How many inputs a tile reads along each axis, padding included."""
    return tuple((size - 1) * axis.stride + axis.reach for size, axis in zip(tile, stencil.axes))


def pitch(stencil: Stencil) -> int:
    """The vectors from one input position to the next in shared memory.

    Two positions are read at once, so it is padded to put them in different banks.
    """
    vectors, step = stencil.vectors, stencil.axes[-1].stride
    if vectors % CHUNK:
        return vectors
    return next((each for each in range(vectors, vectors + CHUNK + 1) if each * step % _BANK_VECTORS == CHUNK), vectors)


def fits(stencil: Stencil, device: Device) -> bool:
    """Whether the card has the instructions, and room in shared memory for the patch of one position."""
    return device.architecture >= 80 and _shared_bytes(stencil, (1,) * len(stencil.axes)) <= device.shared_bytes


def _shared_bytes(stencil: Stencil, tile: Grid) -> int:
    return (math.prod(patch(stencil, tile)) * pitch(stencil) + _BANK_VECTORS) * ALIGNMENT


class Prices(NamedTuple):
    """The cost model's nanoseconds for each unit of work. `few_warps`, `last_block` and `overlap` are factors."""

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
    """Estimates the time of one launch.

    Loading, multiplying and storing take turns within a block, and overlap between the blocks of a multiprocessor.
    """
    t, s, p = tiling, tiling.stencil, prices
    blocks = ceil_div(t.blocks(grid), device.multiprocessors)
    together = min(blocks, t.blocks_per_multiprocessor(device))
    all_jobs = len(s.chunks) * s.slabs // t.slabs
    jobs = ceil_div(all_jobs, t.splits * t.across) * s.pool_size
    chunks = max(jobs * sum(s.chunks) / len(s.chunks), max(s.chunks))
    vectors = math.prod(patch(s, t.tile)) * s.vectors

    loading = vectors * (p.l2_read + (p.copy if s.whole_vectors else p.gather * s.per_vector / 8) / 32)
    products = 2 * t.octets * t.strips * p.multiply
    if s.mma == MmaType.TF32X3:
        products = 3 * products + (t.octets + 2 * t.strips) * p.split
    multiplying = chunks * max(
        t.warps * products * (1 + p.few_warps * 4 / (t.warps * together)),
        t.warps * (t.octets + 2 * t.strips) * p.shared_read,
        t.across * 64 * t.strips * p.l2_read,
    )
    stores = 2 * t.octets * t.slabs * ceil_div(min(s.slab // 8, s.filters), s.lanes)
    storing = jobs * t.warps * stores * (p.store + s.lanes * s.epilogue_instructions * p.instruction)
    moved = math.prod(t.tile) * (
        s.vectors * math.prod(a.stride for a in s.axes) + len(s.chunks) * s.filters / s.per_vector
    )
    traffic = moved / t.splits * p.memory if blocks > together else 0
    parts = (loading, multiplying, storing, traffic)
    busy = max(parts) + (sum(parts) - max(parts)) * math.pow(p.overlap, min(together * t.warps / 8, 2))
    gathers = 0 if s.whole_vectors else ceil_div(vectors, 64 * t.warps)
    alone = p.block + gathers * p.wait + loading + max(multiplying, chunks / t.ahead * p.wait) + storing
    return (
        p.launch
        + max(blocks * busy + p.last_block * alone, ceil_div(blocks, together) * alone + (together - 1) * busy / 2)
    ) / 1000


@functools.lru_cache(1024)
def ranked_tilings(stencil: Stencil, grid: Grid, device: Device) -> list[Tiling]:
    """The tilings that fit, fastest first by the model."""
    return sorted(_tilings(stencil, grid, device), key=lambda tiling: microseconds(tiling, grid, device))


def promising_tilings(stencil: Stencil, grid: Grid, device: Device) -> list[Tiling]:
    """What tuning tries."""
    return ranked_tilings(stencil, grid, device)[:_TRIED] if fits(stencil, device) else []


def _tilings(stencil: Stencil, grid: Grid, device: Device) -> Iterator[Tiling]:
    best_tile = functools.cache(functools.partial(_best_tile, stencil, grid, device))
    for (along, across), (octets, slabs) in itertools.product(_WARPS, _WARP_TILES):
        jobs, capacity = len(stencil.chunks) * stencil.slabs // slabs, 8 * octets * along
        if stencil.slabs % slabs or across >= 2 * jobs or (stencil.pool_size > 1 and octets * slabs > 8):
            continue
        tile, most = best_tile(capacity), ceil_div(jobs, across)
        if 2 * math.prod(tile) > capacity or octets == 1:
            # Splitting loads a patch several times over, which pays only while the card has room.
            room = 2 * device.multiprocessors // (math.prod(map(ceil_div, grid, tile)) * stencil.groups)
            for splits in {ceil_div(most, ceil_div(most, each)) for each in (1, max(room // 2, 1), max(room, 1))}:
                yield Tiling(stencil, along, across, octets, slabs, splits, tile)


def _best_tile(stencil: Stencil, grid: Grid, device: Device, capacity: int) -> Grid:
    """The best tile of at most `capacity` positions. Tiles should be few, and have little patch around them."""
    multiplying = capacity * stencil.pool_size * sum(stencil.chunks) * stencil.slabs / 2

    def cost(tile: Grid) -> float:
        return math.prod(map(ceil_div, grid, tile)) * (multiplying + math.prod(patch(stencil, tile)) * stencil.vectors)

    fitting = (tile for tile in _tiles(grid, capacity) if _shared_bytes(stencil, tile) <= device.shared_bytes)
    return min(fitting, key=cost, default=None) or _best_tile(stencil, grid, device, capacity // 2)


def _tiles(grid: Grid, capacity: int) -> Iterator[Grid]:
    """Candidate tiles of at most `capacity` positions. The first axis takes what room the others leave."""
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
