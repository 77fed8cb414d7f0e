"""Assignments to part of a tensor. Both importers use these.

Indices that stand for a slice become slices and `cat`, which copy less than a scatter, and leave an axis to stream.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cgraph.compiler.importers import moves
from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.frames import added_frames
from cgraph.compiler.importers.progressions import Progression, long_axes, progression_in, unrepeated
from cgraph.compiler.importers.refusals import expect
from cgraph.compiler.ir.sizes import Size, maximum, nonnegative, symbols
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import DType

_COMBINES = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}


@dataclass(frozen=True)
class _Run:
    """The slice of an `axis` that an index tensor stands for. That tensor varies `along` an axis of its own, if any."""

    axis: int
    first: Size
    step: int
    count: Size
    along: int | None

    def of(self, x: Tensor) -> Tensor:
        if (self.first, self.step, self.count) == (0, 1, x.shape[self.axis]):
            return x
        last = self.first + (self.count - 1) * self.step
        reason = f"an index of {last} must lie within axis {self.axis} of {x}"
        x.builder.require(maximum(x.shape[self.axis] - 1 - last, -self.count), 0, reason=reason)
        part = moves.cut(x, self.axis, self.first, self.first + self.count * self.step, self.step)
        return part.pipe("reshape", with_item(x.shape, self.axis, self.count))


def overwrite(x: Tensor, axis: int, start: Size, step: int, part: Tensor) -> Tensor:
    """`x` with `part` in place of the slice that begins at `start`, which may count from the end."""
    if not symbols(start).isdisjoint(x.builder.steps):
        return _overwritten_in_step(x, axis, start, step, moves.cast(part, x.dtype))
    before, part = moves.cut(x, axis, None, start), moves.cast(part, x.dtype)
    first, count = before.shape[axis], part.shape[axis]
    if step == 1 or count == 1:
        after = moves.cut(x, axis, first + count, None)
        joined = part if (first, count) == (0, x.shape[axis]) else moves.cat([before, part, after], axis)
        return joined.pipe("reshape", x.shape)
    positions = x.builder.call("arange", x.shape[axis])
    offsets = positions - first
    places = offsets.pipe("floor_divide", step)
    inside = offsets.pipe("ge", 0).pipe("logical_and", places.pipe("lt", count))
    hit = inside.pipe("logical_and", offsets.pipe("remainder", step).pipe("eq", 0))
    both = moves.cat([x, part], axis)
    return both.pipe("index_select", axis, hit.pipe("where", places + x.shape[axis], positions))


def _overwritten_in_step(x: Tensor, axis: int, start: Size, step: int, part: Tensor) -> Tensor:
    """`overwrite` at a place that moves with a loop's step. It is a scatter, since a step's shapes cannot change."""
    builder, count = x.builder, part.shape[axis]
    start += x.shape[axis] if nonnegative(-start - 1) else 0
    if (found := written_frame(x)) and (found[1], found[2], found[3].shape, step) == (axis, start, part.shape, 1):
        x = found[0]  # as after `x[t] += y`, which writes twice
    builder.require(start, 0, x.shape[axis] - 1 - (count - 1) * step)
    places = builder.full(part.shape, start, DType.I64)
    if count != 1:
        offsets = builder.call("arange", count)
        places += moves.along(offsets if step == 1 else offsets * step, axis, x.rank)
    return x.pipe("scatter", axis, places, part)


def written_frame(x: Tensor) -> tuple[Tensor, int, Size, Tensor] | None:
    """If a step has made `x` by a scatter to neighbouring places: the tensor before, the axis, the start, the part."""
    if not (x.statement and x.statement.operation == "scatter" and len(x.statement.arguments) == 4):
        return None
    before, axis, places, part = x.statement.arguments
    count = places.shape[axis]
    if count != 1:
        if not (places.statement and places.statement.operation == "add"):
            return None
        places, offsets = places.statement.arguments
        if not (isinstance(places, Tensor) and isinstance(offsets, Tensor)):
            return None
        if progression_in(offsets) != Progression(0, 1) or offsets.shape != (count, *[1] * (x.rank - 1 - axis)):
            return None
    is_whole = (
        isinstance(part, Tensor) and part.shape == with_item(x.shape, axis, count) == x.statement.arguments[2].shape
    )
    return (before, axis, start, part) if is_whole and isinstance(start := places.fill, Size) else None


def put(
    x: Tensor,
    indices: Mapping[int, Tensor],
    values: Tensor,
    place: int = 0,
    reduce: str | None = None,
    negative: bool = True,
) -> Tensor:
    """`x` with `values` put at the `indices` of some of its axes, or combined by `reduce` with what is there.

    The indices broadcast together. In `values`, their axes come after `place` of the axes that are not indexed.
    """
    expect(all(each.dtype.is_integer for each in indices.values()), "its indices must be integers")
    rank, others = max(each.rank for each in indices.values()), [k for k in range(x.rank) if k not in indices]
    aligned = {axis: moves.with_rank(each, rank) for axis, each in indices.items()}
    shape = [next((each.shape[k] for each in aligned.values() if each.shape[k] != 1), 1) for k in range(rank)]
    rest = [x.shape[axis] for axis in others]
    values = moves.with_rank(moves.cast(values, x.dtype), rank + len(rest))
    values = values.pipe("expand", (*rest[:place], *shape, *rest[place:]))
    aligned = {axis: unrepeated(each) for axis, each in aligned.items()}
    if reduce == "sum" and (added := _overlap_added(x, aligned, values, place)):
        return added
    runs = [run for axis in aligned if (run := _run(x, axis, aligned, negative))]
    spare = [k for k in range(rank) if shape[k] != 1 and all(run.along != k for run in runs)]
    if spare and len(runs) == len(aligned):  # the same elements are written more than once
        runs, spare = [], [k for k in range(rank) if shape[k] != 1]

    parts = [x]
    for run in runs:
        parts.append(run.of(parts[-1]))
    # The axes that are not scattered, each with its axis in `values`, if it has one.
    kept = {axis: k if k < place else k + rank for k, axis in enumerate(others)}
    sources = dict(
        sorted((kept | {run.axis: None if run.along is None else place + run.along for run in runs}).items())
    )
    order = [*(place + k for k in spare), *(k for k in sources.values() if k is not None)]
    values = moves.permute(values, [*order, *(k for k in range(values.rank) if k not in order)])
    values = moves.reshape(values, [*(shape[k] for k in spare), *(parts[-1].shape[axis] for axis in sources)])
    if scattered := [axis for axis in aligned if axis not in sources]:
        places = (moves.reshape(aligned[axis], [aligned[axis].shape[k] for k in spare]) for axis in scattered)
        checked = (moves.checked(x, axis, each) for axis, each in zip(scattered, places))
        whole = tuple(each.pipe("expand", tuple(shape[k] for k in spare)) for each in checked)
        axes = [*scattered, *sources]
        result = moves.permute(parts[-1], axes).pipe("index_put", whole, values, reduce=reduce, negative=negative)
        result = moves.permute(result, [axes.index(axis) for axis in range(x.rank)])
    else:
        result = parts[-1].pipe(_COMBINES[reduce], values) if reduce else values
    for run, outer in zip(runs[::-1], parts[-2::-1]):
        result = overwrite(outer, run.axis, run.first, run.step, result)
    return result


def _overlap_added(x: Tensor, indices: Mapping[int, Tensor], values: Tensor, place: int) -> Tensor | None:
    """`x` with `values` added, if just one axis is indexed, and by the positions of frames."""
    (axis, index), *others = indices.items()
    if others or not long_axes(index) or index.shape != values.shape[place : place + index.rank]:
        return None
    terms = moves.flatten(values, place, place + index.rank - 1)
    order = [k for k in range(x.rank) if k != place]
    return added_frames(
        x, axis, moves.reshape(index, [-1]), moves.permute(terms, [*order[:axis], place, *order[axis:]])
    )


def _run(x: Tensor, axis: int, indices: Mapping[int, Tensor], negative: bool) -> _Run | None:
    """The slice that the indices of an axis stand for, if they do, and no other indices vary along with them."""
    if not (found := progression_in(index := indices[axis])):
        return None
    along = next(iter(long_axes(index)), None)
    count, step = (1, 1) if along is None else (index.shape[along], found.step)
    is_shared = any(along in long_axes(each) for other, each in indices.items() if other != axis)
    if is_shared or not isinstance(step, int) or step < 1:
        return None
    if nonnegative(found.first):
        return _Run(axis, found.first, step, count, along)
    if negative and isinstance(count, int) and count and nonnegative(-1 - found.first - (count - 1) * step):
        x.builder.require(x.shape[axis], -found.first)
        return _Run(axis, x.shape[axis] + found.first, step, count, along)
    return None


def put_under(x: Tensor, mask: Tensor, first: int, values: Tensor, reduce: str | None = None) -> Tensor:
    """`x` with `values` where a mask of its axes from `first` on is true. They have one row, or one for each place."""
    after = x.rank - first - mask.rank
    values = moves.cast(values, x.dtype)
    if values.rank > after and values.shape[-1 - after] != 1:
        # A row before the first serves the places that come before any is chosen.
        values = moves.pad(moves.with_rank(values, first + 1 + after), [(1, 0), *[(0, 0)] * after])
        values = moves.take(values, first, moves.reshape(moves.reshape(mask, [-1]).pipe("cumsum", 0), mask.shape))
    elif values.rank > after:
        values = moves.with_rank(values, first + 1 + after)
        values = moves.reshape(values, (*values.shape[:first], *[1] * mask.rank, *values.shape[first + 1 :]))
    return moves.along(mask, first, x.rank).pipe("where", x.pipe(_COMBINES[reduce], values) if reduce else values, x)


def scatter(x: Tensor, axis: int, index: Tensor, src: Tensor, reduce: str | None, negative: bool) -> Tensor:
    """PyTorch's `scatter`, which combines by `reduce` with what is there, if that is given."""
    covers = index.rank == x.rank and with_item(index.shape, axis, 1) == with_item(x.shape, axis, 1)
    if covers and src.shape in (index.shape, ()) and long_axes(line := unrepeated(index)) in ([], [axis]):
        places = moves.reshape(line, [line.shape[axis]]).pipe("expand", (index.shape[axis],))
        return put(x, {axis: places}, src, axis, reduce, negative)
    how: Sequence[str] = ["scatter_reduce", reduce] if reduce else ["scatter"]
    return x.pipe(how[0], axis, moves.checked(x, axis, index), moves.cast(src, x.dtype), *how[1:], negative=negative)
