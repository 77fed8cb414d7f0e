"""Which inputs each output of a convolution reads, and the order in which the tensor cores take its filters."""

import functools
import itertools
import math

import numpy as np

from cgraph.compiler.ir.graph import Arrays, Op, Value
from cgraph.compiler.ir.sizes import ceil_div
from cgraph.compiler.ir.types import Array, DType
from cgraph.compiler.kernels.target import MmaType
from cgraph.compiler.kernels.views import ALIGNMENT
from cgraph.grammar.frozen import frozen

_LONG_SUM = 64  # chunks; in 3xTF32, a longer sum is taken in parts
CHUNK = 4
"""The 16-byte vectors in a chunk, which is the depth that a warp multiplies at once."""


@frozen
class Taps:
    """Which inputs a convolution reads along one axis.

    Position `i` gives one output for each phase, and reads the input at `i * step + offset`. Only a strided transposed
    convolution has several phases.

    phases: for each, its pairs of a filter's tap and that tap's offset, which is never negative. A lone phase has every
        tap, at even distances from 0 up.
    pool: how many neighbouring outputs a position stands for, whose results are pooled into one.
    """

    step: int = 1
    phases: tuple[tuple[tuple[int, int], ...], ...] = (((0, 0),),)
    pool: int = 1

    @property
    def has_several_phases(self) -> bool:
        return len(self.phases) > 1

    @property
    def spacing(self) -> int:
        """The distance in the input between the taps of a phase, or 0 if none has two."""
        return next((phase[1][1] - phase[0][1] for phase in self.phases if len(phase) > 1), 0)

    @property
    def stride(self) -> int:
        """The distance in the input from one position to the next."""
        return self.step * self.pool

    @functools.cached_property
    def reach(self) -> int:
        """How many inputs one position spans."""
        furthest = max((offset for phase in self.phases for _, offset in phase), default=0)
        return 1 + furthest + (self.pool - 1) * self.step


@frozen
class Stencil:
    """What a tiling has to know of a convolution.

    axes: the taps along each axis, the batch first.
    channels: those of a group, times the taps of any axes that are unfolded into them.
    filters: those of a group, times the outputs that are `shuffled` into them.
    whole_vectors: whether channels can be copied 16 bytes at a time.
    channels_last: whether an input's channels are its innermost axis in memory.
    epilogue_instructions: about how many instructions an output takes.
    masked_axes: those along which a mask of the epilogue varies, so that it may blank whole tiles.
    """

    axes: tuple[Taps, ...]
    mma: MmaType
    channels: int
    filters: int
    whole_vectors: bool
    channels_last: bool
    epilogue_instructions: int
    groups: int = 1
    shuffled: int = 1
    masked_axes: tuple[int, ...] = ()

    @property
    def dtype(self) -> DType:
        return self.mma.dtype

    @property
    def per_vector(self) -> int:
        """The elements in a vector of 16 bytes."""
        return ALIGNMENT // self.dtype.bytes

    @property
    def vectors(self) -> int:
        """The vectors that the channels of one input position take."""
        return ceil_div(self.channels, self.per_vector)

    @property
    def slab(self) -> int:
        """The filters in a slab, which is the fewest that a warp takes."""
        return 16 if self.filters <= 16 else 32

    @property
    def slabs(self) -> int:
        return ceil_div(self.filters, self.slab)

    @property
    def pool_size(self) -> int:
        """How many outputs are pooled into one."""
        return math.prod(axis.pool for axis in self.axes)

    @property
    def lanes(self) -> int:
        """How many neighbouring channels are stored at once."""
        return math.gcd(self.filters // self.shuffled, self.slab // 8)

    @functools.cached_property
    def phases(self) -> list[list[tuple[tuple[int, int], ...]]]:
        """Each tap of each phase, over all axes."""
        return [list(itertools.product(*phase)) for phase in itertools.product(*(axis.phases for axis in self.axes))]

    @functools.cached_property
    def chunks(self) -> list[int]:
        """The depth of each phase, in chunks."""
        counts = itertools.product(*(map(len, axis.phases) for axis in self.axes))
        return [ceil_div(math.prod(taps) * self.vectors, CHUNK) for taps in counts]

    @property
    def sums_in_parts(self) -> bool:
        """Whether the depth is summed in parts, since one running sum would drift by more than f32 may."""
        return self.mma == MmaType.TF32X3 and max(self.chunks) > _LONG_SUM

    @property
    def packed_elements(self) -> int:
        """The size of one group's packed filters."""
        return self.slabs * self.slab * sum(self.chunks) * CHUNK * self.per_vector


@frozen
class PackedFilters(Op):
    """Packs filters at load into mma fragments, in the order in which the kernel's lanes read them.

    `weight` is `[filters, *taps of each axis, ...channels]`.
    """

    weight: Value
    stencil: Stencil

    def compute(self, arrays: Arrays) -> Array:
        s = self.stencil
        weight = arrays[self.weight].reshape(*arrays[self.weight].shape[: 1 + len(s.axes)], s.channels)
        weight = np.moveaxis(weight.reshape(s.groups, s.filters, *weight.shape[1:]), (0, 1), (-3, -2))
        rows = np.zeros((s.groups, s.slabs * s.slab, sum(s.chunks) * CHUNK * s.per_vector), np.float32)
        for phase, first_chunk in zip(s.phases, itertools.accumulate(s.chunks, initial=0)):
            for number, taps in enumerate(phase):
                start = (first_chunk * CHUNK + number * s.vectors) * s.per_vector
                rows[:, : s.filters, start : start + s.channels] = weight[tuple(tap for tap, _ in taps)]
        if s.mma == MmaType.TF32:  # the tensor cores would cut it to TF32 rather than round it
            rows = np.where(np.isnan(rows), np.float32("nan"), ((rows.view(np.uint32) + 0x1000) >> 13 << 13).view("f4"))
        # Slab, lane // 4, strip, row; chunk, lane % 4, half, word, element.
        parts = rows.reshape(s.groups * s.slabs, 8, s.slab // 16, 2, sum(s.chunks), CHUNK, 2, 2, s.per_vector // 4)
        return parts.transpose(0, 4, 6, 2, 1, 5, 7, 3, 8).reshape(s.groups, -1)
