"""The two shapes of generated kernel: a thread for each output element, and a team of threads for each row."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager

from cgraph.compiler.ir.sizes import product
from cgraph.compiler.ir.types import DType
from cgraph.compiler.lowering.program import CudaKernel, Rows
from cgraph.compiler.lowering.views import ALIGNMENT, View, with_item
from cgraph.compiler.lowering.writer import Index, Writer

Element = Callable[[Writer, Index], str]
"""Writes the code for the value at an index, and returns the variable that holds it."""


def map_kernel(name: str, output: View, element: Element, lane_axes: Container[int] | None = None) -> CudaKernel:
    """Fill `output`, in memory order. `lane_axes` are those along which `element` can compute several at once."""
    order, shape, lanes = output.order, output.shape, 1
    axis = order[-1] if order else None
    if axis is not None and (lane_axes is None or axis in lane_axes):
        lanes = next(n for n in (8, 4, 2, 1) if n * output.dtype.bytes <= ALIGNMENT and shape[axis] % n == 0)
        shape = with_item(shape, axis, shape[axis] // lanes)
    writer = Writer(lanes, axis)
    with writer.loop(product(shape), "Index(blockIdx.x) * blockDim.x + threadIdx.x", "gridDim.x * blockDim.x") as flat:
        positions = writer.unravel(flat, shape, order)
        if axis is not None and lanes > 1:
            positions[axis] = writer.index(f"{positions[axis]} * LANES")
        index = [positions[a] for a in range(output.rank)]
        writer.store(output, index, element(writer, index))
    return writer.finish(name, product(shape))


def copy_kernel(source: View, destination: View) -> CudaKernel:
    return map_kernel("copy", destination, lambda writer, index: writer.load(source, index))


class Row:
    """The elements of a view that differ only on some axes. `index` is the first of them."""

    def __init__(self, writer: Writer, view: View, axes: Sequence[int], fixed: dict[int, str]) -> None:
        self.writer, self._view, self._axes, self._fixed = writer, view, axes, fixed
        self.length = product(view.shape[axis] for axis in axes)
        self.index = [fixed.get(axis, "0") for axis in range(view.rank)]

    @contextmanager
    def elements(self) -> Iterator[tuple[Index, str]]:
        """Visit the calling thread's share of the row."""
        with self.writer.loop(self.length, "threadIdx.x", "blockDim.x") as flat:
            positions = self._fixed | self.writer.unravel(flat, self._view.shape, self._axes)
            index = [positions[axis] for axis in range(self._view.rank)]
            yield index, self.writer.load(self._view, index)

    def reduce(self, combine: str, dtype: DType, start: str, term: Callable[[str], str] = str) -> str:
        """Fold a term of each element with `add` or `maximum`. Every thread of the team gets the result."""
        total = self.writer.variable(dtype, start)
        with self.elements() as (_, element):
            self.writer.assign(total, f"{combine}({total}, {self.writer.variable(dtype, term(element))})")
        self.writer.assign(total, f"team_{combine}({total})")
        return total


def row_kernel(name: str, view: View, axes: Container[int], body: Callable[[Row], None]) -> CudaKernel:
    along = [axis for axis in view.order if axis in axes]
    across = [axis for axis in view.order if axis not in axes]
    count = product(view.shape[axis] for axis in across)
    writer = Writer()
    with writer.loop(count, "Index(blockIdx.x) * blockDim.y + threadIdx.y", "gridDim.x * blockDim.y") as flat:
        row = Row(writer, view, along, writer.unravel(flat, view.shape, across))
        body(row)
    return writer.finish(name, count, Rows(row.length, contiguous=bool(along) and view.order[-1] in along))
