"""The two shapes of plain generated kernel: a thread for each output element, and a team of threads for each row.

Both are grid-stride loops.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from cgraph.compiler.ir.sizes import Shape, Size, ceil_div, maximum, minimum, nonnegative, product
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.program import CudaKernel, RowTeams
from cgraph.compiler.kernels.views import ALIGNMENT, View
from cgraph.compiler.kernels.writer import Computed, Index, Writer

Element = Callable[[Writer, Index], str]
"""Writes the code for the value at an index, and returns the variable that holds it."""
_FIRST_THREAD, _THREADS = "Index(blockIdx.x) * blockDim.x + threadIdx.x", "gridDim.x * blockDim.x"
_MAX_JOBS = 24  # a launch has 4 KB of arguments
_SHORT_ROW = 1 << 18  # beyond it, a thread adds so many elements that a sum in f32 would drift


@dataclass(frozen=True)
class Job:
    """A loop over every index of a view, in memory order. One kernel can run several.

    body: writes the code for one index.
    lane_axes: the axes along which the body can take several elements at once, or `None` for any.
    """

    view: View
    body: Callable[[Writer, Index], None]
    lane_axes: Container[int] | None = None

    @property
    def axis(self) -> int | None:
        """The view's innermost axis in memory."""
        return self.view.order[-1] if self.view.rank else None

    @property
    def lanes(self) -> int:
        """How many neighbouring elements a thread takes at once, so that its accesses are vectorised."""
        if self.axis is None or (self.lane_axes is not None and self.axis not in self.lane_axes):
            return 1
        size, most = self.view.shape[self.axis], ALIGNMENT // self.view.dtype.bytes
        return next(n for n in (8, 4, 2, 1) if n <= most and size % n == 0)

    @property
    def packs(self) -> Shape:
        """The view's shape, counted in packs of `lanes` elements."""
        shape = self.view.shape
        return shape if self.axis is None else with_item(shape, self.axis, shape[self.axis] // self.lanes)

    def write(self, writer: Writer, flat: str) -> None:
        """Writes the code for the pack whose number is the C expression `flat`."""
        positions = writer.unravel(flat, self.packs, self.view.order)
        if self.axis is not None and self.lanes > 1:
            positions[self.axis] = writer.index(f"{positions[self.axis]} * LANES")
        self.body(writer, [positions[axis] for axis in range(self.view.rank)])


def filling(output: View, element: Element, lane_axes: Container[int] | None = None) -> Job:
    """The job that stores the value of `element` at each index of `output`."""
    return Job(output, lambda writer, index: writer.store(output, index, element(writer, index)), lane_axes)


def copying(source: View, destination: View) -> Job:
    lane_axes = source.buffer.lane_axes if isinstance(source.buffer, Computed) else None
    return filling(destination, lambda writer, index: writer.load(source, index), lane_axes)


def jobs_kernel(name: str, first: Job, *others: Job) -> CudaKernel:
    """One kernel that runs all the jobs. No job may read what another writes."""
    writer, jobs = Writer(first.lanes, first.axis), (first, *others)
    work = sum(product(job.packs) for job in jobs)
    done: Size = 0
    with writer.loop(work, _FIRST_THREAD, _THREADS) as flat:
        if not others:
            first.write(writer, flat)
        else:
            for job in jobs:
                own, count = writer.index(f"{flat} - {writer.size(done)}"), product(job.packs)
                with writer.block(f"if ({writer.inside([own], (count,))})"):
                    writer.set_lanes(job.lanes, job.axis)
                    job.write(writer, own)
                done += count
    return writer.finish(name, work)


def jobs_kernels(name: str, jobs: Sequence[Job]) -> tuple[CudaKernel, ...]:
    """Kernels that run independent jobs in as few launches as can be."""
    return tuple(jobs_kernel(name, *jobs[k : k + _MAX_JOBS]) for k in range(0, len(jobs), _MAX_JOBS))


def map_kernel(name: str, output: View, element: Element, lane_axes: Container[int] | None = None) -> CudaKernel:
    """A kernel that stores the value of `element` at each index of `output`."""
    return jobs_kernel(name, filling(output, element, lane_axes))


def copy_kernel(source: View, destination: View) -> CudaKernel:
    return jobs_kernel("copy", copying(source, destination))


def copy_kernels(pairs: Sequence[tuple[View, View]]) -> tuple[CudaKernel, ...]:
    """Kernels that copy each pair's source to its destination, in as few launches as can be."""
    return jobs_kernels("copy", [copying(*pair) for pair in pairs])


class Row:
    """Writes the code by which a team of threads goes over one row of a view, as a reduction does.

    A row is the elements that differ only on some axes. `index` is the first of them.
    """

    def __init__(self, writer: Writer, view: View, axes: Sequence[int], fixed: dict[int, str]) -> None:
        self.writer, self._view, self._axes, self._fixed = writer, view, axes, fixed
        self.length = product(view.shape[axis] for axis in axes)
        self.index = [fixed.get(axis, "0") for axis in range(view.rank)]

    @contextmanager
    def elements(self) -> Iterator[tuple[Index, str]]:
        """Opens a loop over the calling thread's share of the row. Gives an element's index and variable."""
        with self.writer.loop(self.length, "threadIdx.x", "blockDim.x") as flat:
            positions = self._fixed | self.writer.unravel(flat, self._view.shape, self._axes)
            index = [positions[axis] for axis in range(self._view.rank)]
            yield index, self.writer.load(self._view, index)

    def reduce(self, combine: str, dtype: DType, start: str, term: Callable[[str], str] = str) -> str:
        """Fold a term of each element with `add` or `maximum`. Every thread of the team gets the result."""
        drifts = combine == "add" and dtype.is_float and not nonnegative(_SHORT_ROW - self.length)
        kept = DType.F64 if drifts else dtype
        total = self.writer.variable(kept, start)
        with self.elements() as (_, element):
            self.writer.assign(total, f"{combine}({total}, {self.writer.variable(kept, term(element))})")
        self.writer.assign(total, f"team_{combine}({total})")
        return self.writer.variable(dtype, total) if drifts else total


def _team_loop(writer: Writer, count: Size) -> AbstractContextManager[str]:
    """Opens a loop that shares `count` items among the teams of a launch, and gives an item's number."""
    return writer.loop(count, "Index(blockIdx.x) * blockDim.y + threadIdx.y", "gridDim.x * blockDim.y")


class Pieces:
    """The rows of a view along `axis`, each cut into at `most` so many pieces, of `size` elements if that suffices.

    count, length: how many pieces a row has, and their length. The last may be shorter.
    """

    def __init__(self, view: View, axis: int, size: int, most: int) -> None:
        self._view, self._axis = view, axis
        self.count = maximum(minimum(ceil_div(view.shape[axis], size), most), 1)
        self.length = ceil_div(view.shape[axis], self.count)

    def kernel(self, name: str, count: Size, body: Callable[[Writer, tuple[str, ...], str, str], None]) -> CudaKernel:
        """A kernel with a team for each of the first `count` pieces of every row.

        `body` gets an index that has the piece's number on the axis, and where the piece starts and stops.
        """
        writer, view, axis = Writer(), self._view, self._axis
        shape, length = with_item(view.shape, axis, count), writer.size(self.length)
        with _team_loop(writer, product(shape)) as flat:
            positions = writer.unravel(flat, shape, view.order)
            first = writer.index(f"{positions[axis]} * {length}")
            stop = writer.index(f"minimum<Index>({first} + {length}, {writer.size(view.shape[axis])})")
            body(writer, tuple(positions[each] for each in range(view.rank)), first, stop)
        return writer.finish(name, product(shape), RowTeams(self.length, contiguous=view.order[-1] == axis))


def row_kernel(name: str, view: View, axes: Container[int], body: Callable[[Row], None]) -> CudaKernel:
    """A kernel with a team of threads for each row along `axes`. `body` writes what a team does."""
    along = [axis for axis in view.order if axis in axes]
    across = [axis for axis in view.order if axis not in axes]
    count = product(view.shape[axis] for axis in across)
    writer = Writer()
    with _team_loop(writer, count) as flat:
        row = Row(writer, view, along, writer.unravel(flat, view.shape, across))
        body(row)
    return writer.finish(name, count, RowTeams(row.length, contiguous=bool(along) and view.order[-1] in along))
