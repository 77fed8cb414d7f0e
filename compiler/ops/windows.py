"""Sliding windows, shared by convolution and pooling."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

from numpy.lib.stride_tricks import as_strided

from cgraph.compiler.ir.sizes import Shape, Size, ceil_div, fixed, maximum, minimum
from cgraph.compiler.ir.types import Array
from cgraph.compiler.kernels.writer import Index, Writer
from cgraph.grammar.frozen import frozen

_MOST_TAPS = 1 << 16
_FARTHEST = 1 << 22


@frozen
class Window:
    """How a sliding window moves along one axis.

    kernel: how many taps it has. A tap is one element that the window reads.
    stride: the distance between its positions.
    dilation: the distance between its taps.
    before, after: the padding at each end of the axis.
    """

    kernel: int
    stride: int
    dilation: int
    before: Size
    after: Size

    @property
    def reach(self) -> int:
        """How many elements it spans, from its first tap to its last."""
        return self.dilation * (self.kernel - 1) + 1

    @property
    def is_point(self) -> bool:
        """Whether each result reads just the element at its own place."""
        return self == Window(1, 1, 1, 0, 0)

    @property
    def margins(self) -> tuple[int, int, int]:
        """What NumPy adds to an axis before it slides the window along, at fixed sizes."""
        return abs(fixed(self.before)), abs(fixed(self.after)), self.reach - 1

    @property
    def extent(self) -> int:
        """The largest of its stride, reach and padding. A symbolic padding is less than its reach."""
        return max(self.stride, self.reach, *(abs(each) for each in (self.before, self.after) if isinstance(each, int)))

    @property
    def is_vast(self) -> bool:
        """Whether it is too large for anything but a plain generated kernel.

        cuDNN and the tiled kernels keep a window's numbers in 32 bits, and the latter list its taps.
        """
        return self.kernel > _MOST_TAPS or self.extent > _FARTHEST

    def positions(self, size: Size, ceil_mode: bool = False) -> Size:
        """How many positions it takes along an axis of `size`, which is the output's size."""
        if not ceil_mode:
            return (self.before + size + self.after - self.reach) // self.stride + 1
        # The last window may hang over the end, but must start before the trailing padding.
        return minimum(self.positions(size + self.stride - 1), ceil_div(size + self.before, self.stride))

    def padded_to_end(self, size: Size, ceil_mode: bool) -> Self:
        """The same window, with just the trailing padding that its last position reads."""
        return replace(self, after=self._overhang(self.positions(size, ceil_mode), size + self.before))

    def same_padding(self, size: Size) -> Size:
        """How much padding in all gives a position for each stride of the input."""
        return self._overhang(ceil_div(size, self.stride), size)

    def padded_by(self, total: Size, more_after: bool = True) -> Self:
        """The same window, with `total` padding split between the ends. `more_after` says which gets the odd one."""
        less, more = total // 2, total - total // 2
        return replace(self, before=less, after=more) if more_after else replace(self, before=more, after=less)

    def _overhang(self, positions: Size, size: Size) -> Size:
        """How far the last of so many positions reaches beyond an axis of `size`."""
        return maximum((positions - 1) * self.stride + self.reach - size, 0)


def amounts(windows: Sequence[Window], rank: int) -> list[tuple[Size, Size]]:
    """The padding of every axis, when the windows move along the last ones."""
    return [*[(0, 0)] * (rank - len(windows)), *((window.before, window.after) for window in windows)]


def slider(shape: Sequence[int], windows: Sequence[Window]) -> Callable[[Array], Array]:
    """A function that views a padded array of this shape, [..., *sizes], as [..., *positions, *taps]."""
    leading = len(shape) - len(windows)
    moving = [*enumerate(windows, leading)]
    # Each axis of the view steps along one of the array's, by so many elements.
    axes = [(axis, 1, shape[axis]) for axis in range(leading)]
    axes += [(axis, each.stride, (shape[axis] - each.reach) // each.stride + 1) for axis, each in moving]
    axes += [(axis, each.dilation, each.kernel) for axis, each in moving]
    sizes, steps = [size for _, _, size in axes], [(axis, step if size > 1 else 0) for axis, step, size in axes]
    return lambda padded: as_strided(padded, sizes, [padded.strides[axis] * step for axis, step in steps])


def tap_sources(writer: Writer, windows: Sequence[Window], at: Index, taps: Index) -> Index:
    """Writes the CUDA for the index that a tap of the window `at` an output position reads."""
    writer.allow_for(*(window.extent for window in windows))
    return [
        writer.index(f"{i} * {window.stride} + {tap} * {window.dilation} - {writer.size(window.before)}")
        for window, i, tap in zip(windows, at, taps)
    ]


@contextmanager
def each_tap(writer: Writer, windows: Sequence[Window], at: Index, sizes: Shape) -> Iterator[tuple[Index, Index]]:
    """Writes the CUDA loops over the taps of the window `at` an output position, skipping those in the padding.

    Yields the index of the tap, and the index that it reads in an input of `sizes`.
    """
    with writer.loops(tuple(window.kernel for window in windows)) as taps:
        sources = tap_sources(writer, windows, at, taps)
        with writer.block(f"if ({writer.inside(sources, sizes)})"):
            yield taps, sources
