"""Writes as `unfold` and `overlap_add` what stands for them: im2col and col2im, and indexing by frames' positions.

Unlike indexing, those two stream and take lengths.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.moves import cast, cut, flatten, pad, permute, reshape, squeeze, transpose, unsqueeze
from cgraph.compiler.importers.progressions import long_axes, progression_in
from cgraph.compiler.ir.sizes import Size, maximum, nonnegative, product
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import DType

_DEPTH = 3  # how many sums of indices to look through


@dataclass(frozen=True)
class Patches:
    """How patches lie along one axis: as a `Window`, but each of its numbers may come from a dynamic size."""

    kernel: Size
    stride: Size
    dilation: int
    before: Size
    after: Size

    @property
    def reach(self) -> Size:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def is_point(self) -> bool:
        return self.kernel == self.stride == 1

    def positions(self, size: Size) -> Size:
        """How many lie along an axis of that size."""
        return (self.before + size + self.after - self.reach) // self.stride + 1


def image_to_columns(x: Tensor, axes: Sequence[Patches]) -> Tensor:
    """The patches of `[batch, channels, ...]`, as `[batch, channels * taps, positions]`."""
    x = pad(x, [(each.before, each.after) for each in axes])
    for axis, each in enumerate(axes, 2):
        if each.is_point:
            x = unsqueeze(x, x.rank)
        else:
            x = cut(x.pipe("unfold", axis, each.reach, each.stride), x.rank, None, None, each.dilation)
    taps = 2 + len(axes)
    x = permute(x, [0, 1, *range(taps, x.rank), *range(2, taps)])
    return reshape(x, (x.shape[0], product(x.shape[1:taps]), product(x.shape[taps:])))


def columns_to_image(x: Tensor, sizes: Sequence[Size], axes: Sequence[Patches]) -> Tensor:
    """The sum of the patches in `[batch, channels * taps, positions]`, as `[batch, channels, *sizes]`."""
    kernel = [each.kernel for each in axes]
    counts = [*map(Patches.positions, axes, sizes)]
    x = reshape(x, (x.shape[0], x.shape[1] // product(kernel), *kernel, *counts))
    positions = 2 + len(axes)
    x = permute(x, [0, 1, *range(positions, x.rank), *range(2, positions)])
    for axis, (size, each) in reversed([*enumerate(zip(sizes, axes, strict=True), 2)]):
        x = _dilated(x, each.dilation)
        if each.is_point and each.before == each.after == 0 and each.dilation == 1:
            x = squeeze(x, [x.rank - 1])
        elif isinstance(each.before, int):
            x = x.pipe("overlap_add", axis, each.stride, size, start=each.before)
        else:
            x = cut(x.pipe("overlap_add", axis, each.stride, each.before + size), axis, each.before, None)
    return x


def _dilated(frames: Tensor, dilation: int) -> Tensor:
    """The frames with zeros between their elements, so that those are `dilation` apart."""
    return flatten(pad(unsqueeze(frames, frames.rank), [(0, dilation - 1)]), frames.rank - 1, frames.rank)


@dataclass(frozen=True)
class _Grid:
    """The indices `first + i * steps[0] + j * steps[1]`, in row-major order, for `i` and `j` below the `counts`."""

    first: Size
    counts: tuple[Size, ...]
    steps: tuple[Size, ...]

    @property
    def frames_first(self) -> bool:
        """Whether `i` counts the frames and `j` their elements. Their number is what may be dynamic."""
        return isinstance(self.counts[1], int)

    @property
    def framing(self) -> tuple[Size, int, int, int] | None:
        """The number of frames, their step, their size and their dilation, if they are frames."""
        (count, size), (step, dilation) = (
            each if self.frames_first else each[::-1] for each in (self.counts, self.steps)
        )
        if not (isinstance(step, int) and isinstance(size, int) and isinstance(dilation, int)):
            return None
        return (count, step, size, dilation) if min(step, size, dilation) > 0 and nonnegative(self.first) else None


def _grid_in(indices: Tensor) -> _Grid | None:
    """The indices as a grid, if they are known to be one. A progression is a grid of one column."""
    if len(long_axes(indices)) == 1 and (line := progression_in(indices)):
        return _Grid(line.first, (product(indices.shape), 1), (line.step, 1))
    while indices.numbers is None and (made := indices.statement) and _keeps_order(made.operation, indices):
        indices = made.arguments[0]
    axes = [axis - indices.rank for axis in long_axes(indices)]
    if len(axes) != 2 or not indices.dtype.is_integer or not (found := _affine(indices, _DEPTH)):
        return None
    return _Grid(found[0], tuple(indices.shape[axis] for axis in axes), tuple(found[1].get(axis, 0) for axis in axes))


def _affine(x: Tensor | Size, depth: int) -> tuple[Size, dict[int, Size]] | None:
    """The first of some integers, and their even step along each long axis, counted from the end, if they have one."""
    if not isinstance(x, Tensor):
        return x, {}
    axes = [axis - x.rank for axis in long_axes(x)]
    if line := progression_in(x):
        return line.first, dict.fromkeys(axes, line.step)
    if (numbers := x.numbers) is not None and numbers.size:
        x.builder.budget.spend(work=x.rank * numbers.size)
        steps = {axis: np.diff(numbers, axis=axis) for axis in axes}
        even = all((each == each.flat[0]).all() for each in steps.values())
        return (int(numbers.flat[0]), {axis: int(each.flat[0]) for axis, each in steps.items()}) if even else None
    if not (depth and (made := x.statement)):
        return None
    if made.operation == "unfold" and x.rank == 2 and (line := progression_in(made.arguments[0])):
        return line.first, {-2: line.step * made.arguments[3], -1: line.step}
    a, b = (_affine(each, depth - 1) for each in made.arguments) if made.operation == "add" else (None, None)
    return (a[0] + b[0], {axis: a[1].get(axis, 0) + b[1].get(axis, 0) for axis in axes}) if a and b else None


def _keeps_order(operation: str, result: Tensor) -> bool:
    """Whether an operation gives the integers of its operand, in the same order."""
    return operation in ("reshape", "squeeze", "unsqueeze") or (operation, result.dtype) == ("cast", DType.I64)


def taken_frames(x: Tensor, axis: int, indices: Tensor) -> Tensor | None:
    """What indexing an axis gives, as a slice or an `unfold`, if the indices are the positions of frames."""
    if not ((grid := _grid_in(indices)) and (framing := grid.framing)):
        return None
    count, step, size, dilation = framing
    _require_within(x, axis, grid)
    rest = cut(x, axis, grid.first, None)
    if size == 1:
        frames = unsqueeze(cut(rest, axis, None, None, step), x.rank)
    else:
        frames = cut(rest.pipe("unfold", axis, dilation * (size - 1) + 1, step), x.rank, None, None, dilation)
    frames = reshape(cut(frames, axis, None, count), with_item(frames.shape, axis, count))
    pair = (axis, x.rank) if grid.frames_first else (x.rank, axis)
    frames = permute(frames, [*range(axis), *pair, *range(axis + 1, x.rank)])
    return reshape(frames, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def added_frames(x: Tensor, axis: int, indices: Tensor, values: Tensor) -> Tensor | None:
    """What `index_add` gives, as an `overlap_add`, if the vector of indices has the positions of frames."""
    fits = x.dtype.is_float and values.shape == with_item(x.shape, axis, indices.shape[0])
    if not (fits and (grid := _grid_in(indices)) and (framing := grid.framing) and framing[2] > 1):
        return None
    _, step, _, dilation = framing
    _require_within(x, axis, grid)
    frames = reshape(cast(values, x.dtype), (*x.shape[:axis], *grid.counts, *x.shape[axis + 1 :]))
    frames = frames if grid.frames_first else transpose(frames, axis, axis + 1)
    frames = permute(frames, [*range(axis + 1), *range(axis + 2, frames.rank), axis + 1])
    total = _dilated(frames, dilation).pipe("overlap_add", axis, step, x.shape[axis] - grid.first)
    total = pad(total, [(grid.first, 0), *[(0, 0)] * (x.rank - axis - 1)])
    return total if x.fill == 0 else x + total


def _require_within(x: Tensor, axis: int, grid: _Grid) -> None:
    last = grid.first + sum((count - 1) * step for count, step in zip(grid.counts, grid.steps))
    reason = f"an index of {last} must lie within axis {axis} of {x}"
    x.builder.require(maximum(x.shape[axis] - 1 - last, -product(grid.counts)), 0, reason=reason)
