"""The generated kernels for a batch of matrix products, off the tensor cores."""

import itertools

from cgraph.compiler.ir.sizes import Size, ceil_div
from cgraph.compiler.kernels.epilogue import Epilogue
from cgraph.compiler.kernels.loops import Job, jobs_kernel
from cgraph.compiler.kernels.program import CudaKernel
from cgraph.compiler.kernels.rows import Fold, Statistics, reduction_kernel
from cgraph.compiler.kernels.views import View, allocate
from cgraph.compiler.kernels.writer import Computed, Index, Writer

_ROWS, _COLUMNS = 8, 4


def matmul_kernel(left: View, right: View, epilogue: Epilogue, output: View) -> CudaKernel:
    """A batched matrix product with its epilogue."""
    return (_by_rows if 1 in output.shape[-2:] else _by_tiles)(left, right, epilogue, output)


def _by_rows(left: View, right: View, epilogue: Epilogue, output: View) -> CudaKernel:
    """The product of a matrix and a vector, as a sum along rows. A thread for each sum would leave the card idle."""
    rank = output.rank
    factors = left.unsqueeze(rank - 1), right.permute((*range(rank - 2), rank - 1, rank - 2)).unsqueeze(rank - 2)

    def term(writer: Writer, index: Index) -> str:
        return writer.variable(left.dtype, " * ".join(writer.load(factor, index) for factor in factors))

    matrix = factors[1] if output.shape[-2] == 1 else factors[0]
    terms = View(Computed(left.dtype, 0, element=term), (*output.shape, left.shape[-1]), matrix.strides)
    return reduction_kernel("matmul", terms, [rank], Statistics.of(Fold("add", left.dtype)), output, epilogue.write)


def _by_tiles(left: View, right: View, epilogue: Epilogue, output: View) -> CudaKernel:
    """A product that is tiled in registers.

    A thread keeps a tile of sums in registers, so that each element that it loads serves several of them. A tile's
    columns lie far apart, and the next thread has their neighbours. Beyond the edge, it repeats the last.
    """
    *batch, height, width = output.shape
    rows, columns = _at_most(_ROWS, height), _at_most(_COLUMNS, width)
    tiles = allocate(output.dtype, (*batch, ceil_div(height, rows), ceil_div(width, columns)))

    def tile(writer: Writer, index: Index) -> None:
        *matrix, down, across = index

        def row(number: object) -> str:
            return f"({down} * {rows} + {number})"

        def column(number: object) -> str:
            return f"({across} + {number} * {writer.size(tiles.shape[-1])})"

        own_rows = [writer.index(f"minimum<Index>({row(r)}, {writer.size(height - 1)})") for r in range(rows)]
        own_columns = [writer.index(f"minimum<Index>({column(c)}, {writer.size(width - 1)})") for c in range(columns)]
        writer.line(f"{left.dtype.compute_type.c_type} sums[{rows}][{columns}] = {{}};")
        writer.line('_Pragma("unroll 4")')
        with writer.loop(left.shape[-1]) as k:
            lefts = [writer.load(left, [*matrix, each, k]) for each in own_rows]
            rights = [writer.load(right, [*matrix, k, each]) for each in own_columns]
            for (r, a), (c, b) in itertools.product(enumerate(lefts), enumerate(rights)):
                writer.assign(f"sums[{r}][{c}]", f"sums[{r}][{c}] + {a} * {b}")
        writer.line('_Pragma("unroll")')
        with writer.loop(rows * columns) as n:
            place = [writer.index(row(f"{n} / {columns}")), writer.index(column(f"{n} % {columns}"))]
            with writer.block(f"if ({writer.inside(place, (height, width))})"):
                total = writer.variable(left.dtype, f"sums[{n} / {columns}][{n} % {columns}]")
                writer.store(output, [*matrix, *place], epilogue.write(writer, [*matrix, *place], total))

    return jobs_kernel("matmul", Job(tiles, tile, lane_axes=[]))


def _at_most(count: int, size: Size) -> int:
    """`count`, cut down to `size` if that is fixed, but at least 1."""
    return max(min(count, size), 1) if isinstance(size, int) else count
