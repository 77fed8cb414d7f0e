"""Kernels that sort rows. Equal keys keep their order, and NaN is the largest. `include/sort.cuh` has their parts."""

import functools
from collections.abc import Callable

from cgraph.compiler.ir.sizes import Size, ceil_div, known_or, maximum, minimum, product
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.loops import Job, jobs_kernel
from cgraph.compiler.kernels.program import CudaKernel
from cgraph.compiler.kernels.rows import Row, Statistics, row_kernel
from cgraph.compiler.kernels.views import View, allocate
from cgraph.compiler.kernels.writer import Index, Writer

_PIECE, _MAX_PIECES = 256, 64
MOST_SELECTED = 16
"""So many keys are found sooner one by one than by sorting."""


def rows_apart(dtype: DType, view: View, axis: int, copies: int = 1) -> View:
    """A new view of the same shape, in which each row along `axis` is contiguous. Its buffer holds so many `copies`."""
    order = (0, *(each + 1 for each in view.order if each != axis), axis + 1)
    whole = allocate(dtype, (copies, *view.shape), order)
    return View(whole.buffer, view.shape, whole.strides[1:])


def sort_kernels(
    view: View, axis: int, descending: bool, store: Callable[[Writer, Index, str, str], None]
) -> tuple[CudaKernel, ...]:
    """Sorts along `axis`, and calls `store` with each index, the key that belongs there, and where that came from.

    One kernel sorts pieces of the rows, and a second merges them all at once.
    """
    length, order = view.shape[axis], str(descending).lower()
    count = maximum(minimum(ceil_div(length, _PIECE), _MAX_PIECES), 1)
    run = ceil_div(length, count)
    keys, places = (rows_apart(dtype, view, axis, 2) for dtype in (view.dtype.compute_type, DType.I64))
    # Only its shape and order matter. It has the pieces on `axis`, and their elements on a new last axis.
    pieces = allocate(keys.dtype, (*with_item(view.shape, axis, count), run), (*keys.order, view.rank))

    def sort(row: Row) -> None:
        writer, piece = row.writer, (*row.index[:-1],)
        first = writer.index(f"{piece[axis]} * {writer.size(run)}")
        size = writer.index(f"minimum<Index>(share.stop, {writer.size(length)} - {first})")
        with writer.loop(f"{first} + {size}", f"{first} + team.member", "team.size") as i:
            index = with_item(piece, axis, i)
            writer.store(keys, index, writer.load(view, index))
            writer.store(places, index, writer.variable(DType.I64, i))
        starts = ", ".join(writer.destination(each, with_item(piece, axis, first)) for each in (keys, places))
        sizes = f"{size}, {writer.size(run)}, {writer.size(product(view.shape))}"
        writer.line(f"sort_team<{order}>(team, {starts}, {sizes});")

    def merge(writer: Writer, index: Index) -> None:
        row, sizes = writer.address(keys, with_item((*index,), axis, "0")), (length, run)
        to = writer.index(f"merged_place<{order}>({row}, 0, {', '.join(map(writer.size, sizes))}, {index[axis]})")
        store(writer, with_item((*index,), axis, to), writer.load(keys, index), writer.load(places, index))

    first = row_kernel("sort", pieces, [view.rank], None, sort, lane_axes=())
    return first, jobs_kernel("merge", Job(keys, merge, ()))


def selection_kernel(view: View, axis: int, descending: bool, count: Size, output: View) -> CudaKernel:
    """Stores the places of each row's first `count` keys in sorted order, at most `MOST_SELECTED`.

    It reads the row once for each. The statistics of a piece are its own first keys, each followed by its place.
    """
    ranked = f"Ranked<{str(descending).lower()}, {view.dtype.compute_type.c_type}>"
    types = [view.dtype, DType.I64] * known_or(count, MOST_SELECTED)

    def offer(writer: Writer, key: str, place: str) -> None:
        writer.line(f"FOR_LANES best = best.first_after(last, {{{key}, Index({place})}});")

    def of_elements(row: Row) -> None:
        with row.elements() as element:
            offer(row.writer, element.value, element.index[axis])

    def of_pieces(row: Row) -> None:
        with row.pieces() as piece:
            for key, place in zip(piece.statistics[::2], piece.statistics[1::2]):
                offer(row.writer, key, place)

    def select(offer_all: Callable[[Row], None], row: Row) -> list[str]:
        writer = row.writer
        found = [writer.variable(dtype, "-1") for dtype in types]
        writer.line(f"{ranked} last{{0, -1}};")
        with writer.loop(count) as k:
            writer.line(f"{ranked} best{{0, -1}};")
            offer_all(row)
            writer.line("best = best.first_in(team);")
            writer.line("if (best.place >= 0) last = best;")  # a piece may have too few keys
            for number, variable in enumerate(found):
                writer.assign(variable, f"{k} == {number // 2} ? best.{('key', 'place')[number % 2]} : {variable}")
        return found

    def store(row: Row, *found: str) -> None:
        with row.once():
            for k, place in enumerate(found[1::2]):
                with row.writer.block(f"if ({k} < {row.writer.size(count)})"):
                    row.writer.store(output, with_item((*row.index,), axis, str(k)), place)

    statistics = Statistics(types, functools.partial(select, of_elements), functools.partial(select, of_pieces))
    return row_kernel("select", view, [axis], statistics, store, revisits=False, lane_axes=())
