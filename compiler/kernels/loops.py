"""Plain generated kernels with a thread for each output element, as grid-stride loops."""

import itertools
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property

from cgraph.compiler.ir.sizes import Shape, Size, ceil_div, minimum, nonnegative, product
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.kernels.program import CudaKernel
from cgraph.compiler.kernels.views import ALIGNMENT, View
from cgraph.compiler.kernels.writer import Computed, Index, Writer, grain
from cgraph.grammar.frozen import frozen

Element = Callable[[Writer, Index], str]
"""Writes the code for the value at an index, and returns the variable that holds it."""
_FIRST_THREAD, _THREADS = "Index(blockIdx.x) * blockDim.x + threadIdx.x", "gridDim.x * blockDim.x"
MAX_JOBS = 24  # a launch has 4 KB of arguments
_ELEMENTS, _FEW_TERMS = 4, 32  # that a thread of a short job takes at least, and what makes a job short
_WARP, _LEAST_THREADS = 32, 4  # that turns must leave along an axis that is contiguous in memory, and along another
_STRIP_BYTES, _STRIP_PACKS = 64, 16  # the most that a strip is wide


@frozen
class Job:
    """A loop over every index of a view, in memory order. One kernel can run several.

    body: writes the code for one index.
    lane_axes: the axes along which the body can take several elements at once, or `None` for any.
    across: the innermost axis of what it reads, if that is not the view's. It then goes along that axis in narrow
        strips, so that a block of threads uses all of each stretch of memory that it reads or writes.
    is_short: whether the body takes less than finding its index does. A thread then takes several `turns`.
    """

    view: View
    body: Callable[[Writer, Index], None]
    lane_axes: Container[int] | None = None
    across: int | None = None
    is_short: bool = False

    @cached_property
    def axis(self) -> int | None:
        """The view's innermost axis in memory."""
        return self.view.order[-1] if self.view.rank else None

    @cached_property
    def lanes(self) -> int:
        """How many neighbouring elements a thread takes at once, so that its accesses are vectorised."""
        if self.axis is None or (self.lane_axes is not None and self.axis not in self.lane_axes):
            return 1
        return min(grain(self.view.shape[self.axis]), ALIGNMENT // self.view.dtype.bytes)

    @cached_property
    def packs(self) -> Shape:
        """The view's shape, counted in packs of `lanes` elements."""
        shape = self.view.shape
        return shape if self.axis is None else with_item(shape, self.axis, shape[self.axis] // self.lanes)

    @property
    def turns(self) -> int:
        """How many far-apart places a thread takes along one axis. They share arithmetic, and their loads overlap."""
        return max(_ELEMENTS // self.lanes, 1) if self.is_short else 1

    @cached_property
    def grid(self) -> Shape:
        """The shape that its threads cover in a turn, with the innermost axis in strips and a last for their width."""
        packs = self._in_a_turn
        if self.axis is None or self.across is None:
            return (*packs, 1)
        size, most = packs[self.axis], min(_STRIP_BYTES // (self.lanes * self.view.dtype.bytes), _STRIP_PACKS)
        if isinstance(size, int) and size <= 2 * most:
            return (*with_item(packs, self.axis, 1), size)
        return (*with_item(packs, self.axis, ceil_div(size, most)), minimum(size, most))

    def write(self, writer: Writer, flat: str) -> None:
        """Writes the code for the place in the `grid` whose number is the C expression `flat`."""
        axis, grid, rank, turning = self.axis, self.grid, self.view.rank, self._turning_axis
        order = sorted(self.view.order, key=lambda each: each == self.across)
        positions = writer.unravel(flat, grid, [*order, rank])

        def move(axis: int, position: str, shape: Shape) -> None:
            """Past the end it loads the last place and stores nothing, since a branch would keep loads apart."""
            wanted, size = writer.index(position), writer.size(shape[axis])
            positions[axis] = writer.index(f"minimum<Index>({wanted}, {size} - 1)")
            stack.enter_context(writer.storing_if(f"{wanted} < {size}"))

        with ExitStack() as stack:
            if axis is not None and grid[rank] != 1:
                move(axis, f"{positions[axis]} * {writer.size(grid[rank])} + {positions[rank]}", self._in_a_turn)
            if turning is not None:
                writer.line('_Pragma("unroll")')
                turn = stack.enter_context(writer.loop(self.turns))
                move(turning, f"{positions[turning]} + {turn} * {writer.size(self._in_a_turn[turning])}", self.packs)
            if axis is not None and self.lanes > 1:
                positions[axis] = writer.index(f"{positions[axis]} * LANES")
            self.body(writer, [positions[each] for each in range(rank)])

    @cached_property
    def _in_a_turn(self) -> Shape:
        packs, axis = self.packs, self._turning_axis
        return packs if axis is None else with_item(packs, axis, ceil_div(packs[axis], self.turns))

    @cached_property
    def _turning_axis(self) -> int | None:
        """The axis of its `turns`: one that is known to be long, or else the innermost that may be."""
        inward, packs = self.view.order[::-1] if self.turns > 1 else (), self.packs
        least = {axis: _WARP if axis in (self.axis, self.across) else _LEAST_THREADS for axis in inward}
        long = (axis for axis in inward if nonnegative(packs[axis] - self.turns * least[axis]))
        return next(itertools.chain(long, (axis for axis in inward if not isinstance(packs[axis], int))), None)


def lane_axes_of(view: View) -> list[int]:
    """The axes along which it pays to load several of a view's elements at once."""
    grains = view.buffer.grains if isinstance(view.buffer, Computed) else {}
    return [axis for axis in range(view.rank) if grains.get(axis) != 1]


def filling(output: View, element: Element, lane_axes: Container[int] | None = None) -> Job:
    """The job that stores the value of `element` at each index of `output`."""
    return Job(output, lambda writer, index: writer.store(output, index, element(writer, index)), lane_axes)


def copying(source: View, destination: View, loaded: Sequence[View] = ()) -> Job:
    """The job that copies a view. If that is computed, `loaded` are its operands that have the same axes."""
    job = filling(destination, lambda writer, index: writer.load(source, index), lane_axes_of(source))
    moving = [axis for axis, size in enumerate(destination.shape) if size != 1]
    whole = (view for view in (source, *loaded) if all(view.shape[a] != 1 and view.strides[a] != 0 for a in moving))
    innermost = (axis for view in whole for axis in view.order[-1:] if axis in moving and axis != job.axis)
    is_short = not isinstance(source.buffer, Computed) or source.buffer.terms <= _FEW_TERMS
    return replace(job, across=next(innermost, None), is_short=is_short)


def jobs_kernel(name: str, first: Job, *others: Job, bounds: str = "256") -> CudaKernel:
    """One kernel that runs all the jobs, with these launch `bounds`. No job may read what another writes."""
    writer, jobs = Writer(first.lanes, first.axis), (first, *others)
    work = sum(product(job.grid) for job in jobs)
    done: Size = 0
    with writer.loop(work, _FIRST_THREAD, _THREADS) as flat:
        if not others:
            first.write(writer, flat)
        else:
            for job in jobs:
                own, count = writer.index(f"{flat} - {writer.size(done)}"), product(job.grid)
                with writer.block(f"if ({writer.inside([own], (count,))})"):
                    writer.set_lanes(job.lanes, job.axis)
                    job.write(writer, own)
                done += count
    return writer.finish(name, work, bounds=bounds)


def jobs_kernels(name: str, jobs: Sequence[Job]) -> tuple[CudaKernel, ...]:
    """Kernels that run independent jobs in as few launches as can be."""
    return tuple(jobs_kernel(name, *jobs[k : k + MAX_JOBS]) for k in range(0, len(jobs), MAX_JOBS))


def map_kernel(name: str, output: View, element: Element, lane_axes: Container[int] | None = None) -> CudaKernel:
    """A kernel that stores the value of `element` at each index of `output`."""
    return jobs_kernel(name, filling(output, element, lane_axes))


def copy_kernel(source: View, destination: View) -> CudaKernel:
    return jobs_kernel("copy", copying(source, destination))


def copy_kernels(pairs: Sequence[tuple[View, View]]) -> tuple[CudaKernel, ...]:
    """Kernels that copy each pair's source to its destination, in as few launches as can be."""
    return jobs_kernels("copy", [copying(*pair) for pair in pairs])
