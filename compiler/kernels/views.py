"""Buffers of GPU memory, and strided views of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from cgraph.compiler.ir.graph import Order, Value
from cgraph.compiler.ir.sizes import Shape, Size, product, typical
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import Array, DType
from cgraph.grammar.frozen import frozen

ALIGNMENT = 16
"""Bytes. cuDNN assumes it of every pointer without checking, and it is the widest load."""


@frozen(eq=False)
class Derived:
    """A constant that lowering adds, such as packed filters. It is computed at load.

    value: its value in a graph that lowering has made.
    sources: the constant view for each input of that graph.
    """

    value: Value
    sources: Mapping[Value, View]


@frozen(eq=False)
class Buffer:
    """A block of GPU memory, which the runtime gives an address.

    constant: what it holds from load on, if anything. That is a value of the IR, a derived value, another constant laid
        out anew, or a number.
    """

    dtype: DType
    elements: Size
    constant: Value | Derived | View | float | None = None


@frozen
class View:
    """A tensor in a buffer. Strides and the offset count elements, and a stride may be zero or negative."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Size = 0

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def bytes(self) -> Size:
        return product(self.shape) * self.dtype.bytes

    @property
    def distinct_elements(self) -> Size:
        """How many elements it has, if those that are broadcast count once."""
        return product(size for size, stride in zip(self.shape, self.strides) if stride != 0)

    @property
    def is_constant(self) -> bool:
        return self.buffer.constant is not None

    @property
    def has_fixed_shape(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    @property
    def is_fixed_constant(self) -> bool:
        """Whether its elements are known at load."""
        return self.is_constant and all(isinstance(size, int) for size in (*self.shape, *self.strides, self.offset))

    @property
    def order(self) -> Order:
        """The axes from outermost to innermost in memory. Those that never move through memory come first."""

        def place(axis: int) -> tuple[bool, int]:
            if self.shape[axis] == 1 or self.strides[axis] == 0:
                return False, 0
            return True, -abs(typical(self.strides[axis]))

        return tuple(sorted(range(self.rank), key=place))

    def as_dense(self, order: Order) -> View | None:
        """This view with the textbook strides of `order`, if it is aligned and gapless in that order."""
        strides = dense_strides(self.shape, order)
        gapless = all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, strides))
        aligned = self.offset * self.dtype.bytes % ALIGNMENT == 0
        return replace(self, strides=strides) if gapless and aligned else None

    def permute(self, axes: Iterable[int]) -> View:
        axes = tuple(axes)
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def slice(self, axis: int, start: Size, length: Size, step: int = 1) -> View:
        stride = self.strides[axis]
        shape, strides = with_item(self.shape, axis, length), with_item(self.strides, axis, stride * step)
        return View(self.buffer, shape, strides, self.offset + start * stride)

    def flip(self, axis: int) -> View:
        return self.slice(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def unsqueeze(self, axis: int) -> View:
        shape, strides = ((*sizes[:axis], new, *sizes[axis:]) for sizes, new in ((self.shape, 1), (self.strides, 0)))
        return replace(self, shape=shape, strides=strides)

    def with_rank(self, rank: int, first: int | None = None) -> View:
        """This view with axes of size 1 added. Its own axes start at `first`, or come last as in broadcasting."""
        view = self
        for _ in range(rank - self.rank if first is None else first):
            view = view.unsqueeze(0)
        while view.rank < rank:
            view = view.unsqueeze(view.rank)
        return view

    def broadcast(self, shape: Shape) -> View:
        view = self.with_rank(len(shape))
        strides = tuple(0 if size == 1 else stride for size, stride in zip(view.shape, view.strides))
        return replace(view, shape=shape, strides=strides)

    def reshape(self, shape: Shape) -> View | None:
        """The same elements in a new shape, if strides can express that."""
        if len(shape) == self.rank and sum(a != b for a, b in zip(shape, self.shape)) <= 1:
            return replace(self, shape=shape)  # one size is only spelt differently
        runs: list[tuple[Size, Size]] = []  # the size and stride of each evenly spaced stretch of axes
        for size, stride in zip(self.shape, self.strides):
            if size != 1:
                outer = runs.pop()[0] if runs and runs[-1][1] == size * stride else 1
                runs.append((outer * size, stride))
        strides: list[Size] = []
        covered: Size = 1
        for size in reversed(shape):
            if len(runs) > 1 and covered == runs[-1][0]:
                runs, covered = runs[:-1], 1
            strides.insert(0, covered * runs[-1][1] if runs else 1)
            covered *= size
        return replace(self, shape=shape, strides=tuple(strides)) if len(runs) <= 1 else None


def allocate(
    dtype: DType, shape: Shape, order: Order | None = None, constant: Value | Derived | View | float | None = None
) -> View:
    """A dense view of a new buffer. `order` lists the axes from the outermost in, and is row-major by default."""
    strides = dense_strides(shape, row_major(len(shape)) if order is None else order)
    return View(Buffer(dtype, product(shape), constant), shape, strides)


def packed(arrays: Iterable[Array], offsets: Iterable[int], size: int) -> Array:
    """So many bytes, with each array at its offset and zeros elsewhere."""
    block = np.zeros(size, np.uint8)
    for array, offset in zip(arrays, offsets):
        block[offset : offset + array.nbytes] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return block


def dense_strides(shape: Shape, order: Order) -> Shape:
    return tuple(product(shape[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(shape)))


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)
