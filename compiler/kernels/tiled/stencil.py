"""Which inputs each output of a convolution reads, and how the tensor cores divide its filters."""

import functools
import itertools
import math

from cgraph.compiler.ir.sizes import ceil_div
from cgraph.compiler.ir.types import DType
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
    def depth(self) -> int:
        """The elements of one packed filter, over all phases and with their padding."""
        return sum(self.chunks) * CHUNK * self.per_vector

    @property
    def packed_elements(self) -> int:
        """The size of one group's packed filters."""
        return self.slabs * self.slab * self.depth
