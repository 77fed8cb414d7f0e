"""Kernels for a prefix scan, such as a cumulative sum.

A long row is cut into pieces, each for a team of threads. One kernel finds the pieces' totals, and a second scans each
piece from the totals before it. The order of the additions depends on the shape alone, so results repeat exactly.
"""

from collections.abc import Callable

from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.loops import Pieces
from cgraph.compiler.kernels.program import CudaKernel
from cgraph.compiler.kernels.views import View, allocate
from cgraph.compiler.kernels.writer import Index, Writer

_PIECE, _MAX_PIECES = 512, 1024


def prefix_kernels(
    name: str, view: View, axis: int, combine: str, kept: DType, start: str, store: Callable[[Writer, Index, str], None]
) -> tuple[CudaKernel, ...]:
    """Scans `view` along `axis`, and calls `store` with each index and the variable that holds its result.

    `combine` names a commutative C function whose identity is `start`. The running value has the type `kept`.
    """
    pieces = Pieces(view, axis, _PIECE, _MAX_PIECES)
    totals = allocate(kept, with_item(view.shape, axis, pieces.count - 1), view.order)
    function = f"[]({kept.compute_type.c_type} a, {kept.compute_type.c_type} b) {{ return {combine}(a, b); }}"

    def fold(writer: Writer, source: View, piece: tuple[str, ...], first: str, stop: str) -> str:
        total = writer.variable(kept, start)
        with writer.loop(stop, f"{first} + threadIdx.x", "blockDim.x") as i:
            element = writer.variable(kept, writer.load(source, with_item(piece, axis, i)))
            writer.assign(total, f"{combine}({total}, {element})")
        return writer.variable(kept, f"across_team({total}, {function})")

    def total(writer: Writer, piece: tuple[str, ...], first: str, stop: str) -> None:
        result = fold(writer, view, piece, first, stop)
        with writer.block("if (threadIdx.x == 0)"):
            writer.store(totals, piece, result)

    def scan(writer: Writer, piece: tuple[str, ...], first: str, stop: str) -> None:
        carry = writer.variable(kept, start) if pieces.count == 1 else fold(writer, totals, piece, "0", piece[axis])
        with writer.loop(stop, first, "blockDim.x") as base:
            index = with_item(piece, axis, writer.index(f"{base} + threadIdx.x"))
            value, inside = writer.variable(kept, start), f"if ({index[axis]} < {stop})"
            with writer.block(inside):
                writer.assign(value, writer.load(view, index))
            writer.assign(value, f"scan_team({value}, {carry}, {function})")
            with writer.block(inside):
                store(writer, index, writer.variable(view.dtype, value))

    last = pieces.kernel(name, pieces.count, scan)
    return (last,) if pieces.count == 1 else (pieces.kernel(f"{name}_totals", pieces.count - 1, total), last)
