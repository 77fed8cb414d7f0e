"""Reads a `Computed` tensor through moves, which become arithmetic on its index."""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from cgraph.compiler.ir.graph import Order
from cgraph.compiler.ir.sizes import Shape, Size, product
from cgraph.compiler.ir.types import Number
from cgraph.compiler.kernels.loops import Element
from cgraph.compiler.kernels.views import View, allocate
from cgraph.compiler.kernels.writer import Computed, Index, Writer, c_literal, grain

Striding = Callable[[View], View | None]
"""A move that changes only a view's shape, strides and offset. It gives `None` if they cannot express it."""


def moved(view: View, move: Striding) -> View | None:
    """The result of a move, whether `view` lies in memory or is computed."""
    layout, buffer = move(view), view.buffer
    if layout is None or not isinstance(buffer, Computed):
        return layout
    # A move is linear in the strides. So one stride of 1 among zeros shows how it finds the position on that axis.
    axes = range(view.rank)
    probes = [move(replace(view, strides=tuple(int(a == axis) for a in axes), offset=0)) for axis in axes]
    if None in probes:
        return None
    offsets = [probe.offset for probe in probes if probe]
    steps = [{k: s for k, s in enumerate(probe.strides) if s != 0 and probe.shape[k] != 1} for probe in probes if probe]
    followers = [[axis for axis in axes if k in steps[axis]] for k in range(layout.rank)]

    def position(writer: Writer, index: Index, axis: int) -> str:
        terms = [index[k] if step == 1 else f"{index[k]} * {writer.size(step)}" for k, step in steps[axis].items()]
        if offsets[axis] == 0 and list(steps[axis].values()) in ([], [1]):
            return terms[0] if terms else "0"
        return writer.index(" + ".join([*terms, writer.size(offsets[axis])]))

    def element(writer: Writer, index: Index) -> str:
        source = [position(writer, index, axis) for axis in axes]
        with writer.along(None if writer.lane_axis is None else next(iter(followers[writer.lane_axis]), None)):
            return writer.load(view, source)

    def grain_of(k: int) -> int:
        axis, *others = followers[k]
        if others or steps[axis][k] != 1:
            return 1
        return grain(offsets[axis], *(step for each, step in steps[axis].items() if each != k))

    grains = {k: grain_of(k) for k in range(layout.rank) if followers[k]}
    return replace(layout, buffer=replace(buffer, element=element, grains=grains, depth=buffer.depth + 1))


def with_rank(view: View, rank: int) -> View:
    """`View.with_rank`, for a view that may be computed."""
    result = view if view.rank == rank else moved(view, lambda each: each.with_rank(rank))
    assert result
    return result


def permuted(view: View, axes: Order) -> View:
    """`View.permute`, for a view that may be computed."""
    result = moved(view, lambda each: each.permute(axes))
    assert result
    return result


def in_shape(view: View, shape: Shape) -> View:
    """The elements of `view` in a new shape, computed. It merges axes by division, and then splits them by strides."""
    runs = _merging_runs(view.shape, shape)
    sizes = tuple(product(view.shape[axis] for axis in run) for run in runs)

    def element(writer: Writer, index: Index) -> str:
        positions = dict.fromkeys(range(view.rank), "0")
        for flat, run in zip(index, runs):
            positions |= writer.unravel(flat, view.shape, run)
        with writer.along(None if writer.lane_axis is None else runs[writer.lane_axis][-1]):
            return writer.load(view, list(positions.values()))

    grains = {k: grain(view.shape[run[-1]]) for k, run in enumerate(runs) if len(run) > 1}
    order = tuple(sorted(range(len(runs)), key=lambda k: view.order.index(runs[k][-1])))
    buffer = Computed(view.dtype, 0, element=element, grains=grains)
    result = moved(replace(allocate(view.dtype, sizes, order), buffer=buffer), lambda each: each.reshape(shape))
    assert result, "strides can always split an axis"
    return result


def _merging_runs(old: Shape, new: Shape) -> list[list[int]]:
    """The axes of the `old` shape, but for those of size 1, in the runs that a reshape to the `new` one mixes."""
    borders = set(itertools.accumulate(reversed(new), operator.mul)) - {0, product(new)}
    runs: list[list[int]] = []
    covered: Size = 1
    for axis in (axis for axis in reversed(range(len(old))) if old[axis] != 1):
        if not runs or covered in borders:
            runs.insert(0, [])
        runs[0].insert(0, axis)
        covered *= old[axis]
    return runs


def joined(
    pieces: Sequence[View],
    dim: int,
    start: Size = 0,
    mode: str = "constant",
    fill: Number = 0,
    shift: View | None = None,
    counts: Sequence[View | None] = (),
) -> Element:
    """What reads the pieces as if they lay end to end along `dim`, from `start` on, with padding around them.

    A `shift` is added to the start, and `counts` say how much of each piece to take. They broadcast.
    """

    def element(writer: Writer, index: Index) -> str:
        place = f"{index[dim]} + {writer.size(start)}"
        if shift:
            place += f" + {writer.integer(shift, index)}"
        sizes = [
            writer.integer(count, index) if count else writer.size(piece.shape[dim])
            for piece, count in itertools.zip_longest(pieces, counts)
        ]
        if mode != "constant":
            place = f"pad_{mode}({place}, {' + '.join(sizes)})"
        value = writer.variable(pieces[0].dtype, c_literal(fill, pieces[0].dtype))
        for piece, size in zip(pieces, sizes):
            own = writer.index(place)
            with writer.block(f"if ({own} >= 0 && {own} < {size})"):
                writer.assign(value, writer.load(piece, [*index[:dim], own, *index[dim + 1 :]]))
            place = f"{own} - {size}"
        return value

    return element
