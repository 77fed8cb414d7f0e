"""Plain generated kernels with a thread for each output element, as grid-stride loops."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from cgraph.compiler.ir.sizes import Shape, Size, product
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.kernels.program import CudaKernel
from cgraph.compiler.kernels.views import ALIGNMENT, View
from cgraph.compiler.kernels.writer import Computed, Index, Writer

Element = Callable[[Writer, Index], str]
"""Writes the code for the value at an index, and returns the variable that holds it."""
_FIRST_THREAD, _THREADS = "Index(blockIdx.x) * blockDim.x + threadIdx.x", "gridDim.x * blockDim.x"
_MAX_JOBS = 24  # a launch has 4 KB of arguments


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
