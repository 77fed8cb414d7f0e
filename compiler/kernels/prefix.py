"""Kernels for a prefix scan, such as a cumulative sum.

A long row is cut into pieces, each for a team of threads. One kernel finds the pieces' totals, and a second scans each
piece from the totals before it. The order of the additions depends on the shape alone, so results repeat exactly.
"""

from collections.abc import Callable

from cgraph.compiler.ir.sizes import ceil_div, maximum, minimum, product
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.loops import team_loop
from cgraph.compiler.kernels.program import CudaKernel, RowTeams
from cgraph.compiler.kernels.views import View, allocate
from cgraph.compiler.kernels.writer import Index, Writer

_PIECE, _MAX_PIECES = 512, 1024


def prefix_kernels(
    name: str, view: View, axis: int, combine: str, kept: DType, start: str, store: Callable[[Writer, Index, str], None]
) -> tuple[CudaKernel, ...]:
    """Scans `view` along `axis`, and calls `store` with each index and the variable that holds its result.

    `combine` names a commutative C function whose identity is `start`. The running value has the type `kept`.
    """
    length = view.shape[axis]
    pieces = maximum(minimum(ceil_div(length, _PIECE), _MAX_PIECES), 1)
    piece = ceil_div(length, pieces)
    totals = allocate(kept, with_item(view.shape, axis, pieces - 1), view.order)
    function = f"[](auto a, auto b) {{ return {combine}(a, b); }}"

    def kernel(is_last: bool) -> CudaKernel:
        writer, shape = Writer(), with_item(view.shape, axis, pieces) if is_last else totals.shape

        def fold(source: View, first: str, stop: str) -> str:
            total = writer.variable(kept, start)
            with writer.loop(stop, f"{first} + threadIdx.x", "blockDim.x") as i:
                element = writer.variable(kept, writer.load(source, with_item(place, axis, i)))
                writer.assign(total, f"{combine}({total}, {element})")
            return writer.variable(kept, f"across_team({total}, {function})")

        with team_loop(writer, product(shape)) as flat:
            positions = writer.unravel(flat, shape, view.order)
            place = tuple(positions[each] for each in range(view.rank))
            first = writer.index(f"{place[axis]} * {writer.size(piece)}")
            stop = writer.index(f"minimum<Index>({first} + {writer.size(piece)}, {writer.size(length)})")
            if is_last:
                carry = writer.variable(kept, start) if pieces == 1 else fold(totals, "0", place[axis])
                with writer.loop(stop, first, "blockDim.x") as base:
                    index = with_item(place, axis, writer.index(f"{base} + threadIdx.x"))
                    value, inside = writer.variable(kept, start), f"if ({index[axis]} < {stop})"
                    with writer.block(inside):
                        writer.assign(value, writer.load(view, index))
                    writer.assign(value, f"scan_team({value}, {carry}, {function})")
                    with writer.block(inside):
                        store(writer, index, writer.variable(view.dtype, value))
            else:
                total = fold(view, first, stop)
                with writer.block("if (threadIdx.x == 0)"):
                    writer.store(totals, place, total)
        teams = RowTeams(piece, contiguous=view.order[-1] == axis)
        return writer.finish(name if is_last else f"{name}_totals", product(shape), teams)

    return (kernel(True),) if pieces == 1 else (kernel(False), kernel(True))
