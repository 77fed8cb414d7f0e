"""Kernels that sort rows. Equal keys keep their order, and NaN is the largest. `include/sort.cuh` has their parts."""

from collections.abc import Callable

from cgraph.compiler.ir.sizes import Size, ceil_div, maximum, minimum, product
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.loops import Job, jobs_kernel
from cgraph.compiler.kernels.program import CudaKernel
from cgraph.compiler.kernels.rows import Row, row_kernel
from cgraph.compiler.kernels.views import View, allocate
from cgraph.compiler.kernels.writer import Index, Writer

_PIECE, _MAX_PIECES = 256, 64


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
    """Stores the places of each row's first `count` keys in sorted order. It reads the row once for each."""
    ranked = f"Ranked<{str(descending).lower()}, {view.dtype.compute_type.c_type}>"

    def body(row: Row) -> None:
        writer = row.writer
        writer.line(f"{ranked} last{{0, -1}};")
        with writer.loop(count) as k:
            writer.line(f"{ranked} best{{0, -1}};")
            with row.elements() as element:
                writer.line(f"{ranked} each; FOR_LANES each = {{{element.value}, {element.index[axis]}}};")
                writer.line("if (last.place < 0 || last.before(each)) best = best.first(each);")
            writer.line("last = best.first_in(team);")
            with row.once():
                writer.store(output, with_item((*row.index,), axis, k), writer.variable(DType.I64, "last.place"))

    return row_kernel("select", view, [axis], None, body, lane_axes=())
