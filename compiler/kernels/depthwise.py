"""The kernel for depthwise convolutions, and others whose groups are too narrow for the tensor cores.

It is a direct convolution on the CUDA cores. A thread takes a pack of neighbouring filters, at a run of positions along
one axis, and all their phases. Its sums are unrolled in full, so that it loads each weight and each input once.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from cgraph.compiler.ir.sizes import Shape, Size, all_fixed, ceil_div, fixed, known_or, minimum
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.kernels.loops import Job, copy_kernel, jobs_kernel
from cgraph.compiler.kernels.program import CudaKernel
from cgraph.compiler.kernels.tiled.kernel import ConvProblem
from cgraph.compiler.kernels.views import ALIGNMENT, View, allocate, channels_last, row_major
from cgraph.compiler.kernels.writer import Index, Writer, grain, pack_of
from cgraph.grammar.frozen import frozen

Offsets = tuple[int, ...]
_MAX_PARTS, _FEW_FILTERS = 16, 2
_MAX_INSTRUCTIONS = 3000  # of a thread; more would be slow to compile, and outgrow the instruction cache
_MAX_REGISTERS = 72  # for the sums and inputs of a run
_LINE = 128  # bytes that L1 serves in a clock, in which a multiprocessor issues four instructions
_BUSY = 1 << 16  # fewer threads leave an H100 idle, so that only one thread's time counts
_LARGE = 1 << 12  # what an unknown size is taken to be


@frozen
class _Share:
    """What one thread computes: `lanes` filters, at `run` positions along the spatial axis `axis`."""

    problem: ConvProblem
    output: View
    lanes: int
    run: int
    axis: int

    @property
    def filters(self) -> int:
        """The filters of a group."""
        return fixed(self.problem.weight.shape[0]) // self.problem.groups

    @property
    def channels(self) -> int:
        """The channels of a group."""
        return fixed(self.problem.weight.shape[1])

    @property
    def span(self) -> int:
        """How many neighbouring channels its filters read."""
        return ceil_div(self.lanes, self.filters) * self.channels

    @functools.cached_property
    def width(self) -> int:
        """How many of those channels it loads at once."""
        sizes: list[Size] = [self.span]
        for part in self.problem.parts:
            if part.strides[1] != 1 or part.shape[1] == 1:
                return 1
            sizes += [
                part.shape[1],
                part.offset,
                *(s for s, n in zip(with_item(part.strides, 1, 0), part.shape) if n != 1),
            ]
        return min(grain(*sizes), _per_vector(self.problem))

    @property
    def gap(self) -> int:
        """The distance between the positions of a run: the least at which they share inputs, despite dilation."""
        taps = self.problem.axes[self.axis].taps
        return max(taps.spacing // math.gcd(taps.spacing, taps.step), 1)

    @property
    def threads(self) -> Shape:
        """The threads along each axis of the output."""
        batch, filters, *outputs = self.output.shape
        sizes = tuple(ceil_div(size, len(axis.taps.phases)) for size, axis in zip(outputs, self.problem.axes))
        runs = ceil_div(sizes[self.axis], self.run * self.gap) * self.gap
        along = minimum(runs, sizes[self.axis]) if self.gap > 1 else runs
        return batch, filters // self.lanes, *with_item(sizes, self.axis, along)

    def phases(self) -> Iterator[tuple[list[Offsets], list[tuple[Offsets, list[Offsets]]]]]:
        """For each phase: the outputs of the run, and each tap with the inputs that it reads for them.

        They are offsets from the thread's first output and first input.
        """
        axes = [axis.taps for axis in self.problem.axes]

        def along_run(first: Offsets, step: int) -> list[Offsets]:
            return [with_item(first, self.axis, first[self.axis] + k * self.gap * step) for k in range(self.run)]

        for phase in itertools.product(*(range(len(axis.phases)) for axis in axes)):
            taps = (zip(*pairs) for pairs in itertools.product(*(axis.phases[k] for axis, k in zip(axes, phase))))
            reads = [(tap, along_run(offsets, axes[self.axis].step)) for tap, offsets in taps]
            yield along_run(phase, len(axes[self.axis].phases)), reads

    @functools.cached_property
    def inputs(self) -> int:
        """How many positions of the input it reads."""
        return len({place for _, taps in self.phases() for _, places in taps for place in places})

    @property
    def weights(self) -> int:
        """How many packs of weights it reads."""
        return math.prod(map(fixed, self.problem.weight.shape[1:]))

    @property
    def outputs(self) -> int:
        """How many packs it stores."""
        return self.run * math.prod(len(axis.taps.phases) for axis in self.problem.axes)

    @property
    def instructions(self) -> int:
        """About how many instructions it takes."""
        loading = self.inputs * (self.span + self.span // self.width * 4 * len(self.problem.parts))
        multiplying = self.weights * (1 + self.lanes + self.lanes * self.run)
        return 80 + loading + multiplying + self.outputs * (8 + self.lanes * self.problem.epilogue.instructions)

    @property
    def cost(self) -> float:
        """The time of the whole kernel, in arbitrary units."""
        size, row = self.output.dtype.bytes, self.channels * self.problem.groups
        # A run along the innermost axis parts the loads of neighbouring threads, unless each position fills a line.
        is_inner = all(each == 1 for each in self.output.shape[3 + self.axis :])
        scatter = min(max(_LINE / (row * size * self.gap), 1), self.run) if is_inner else 1
        loaded = (self.inputs * self.span + self.outputs * self.lanes) * scatter + self.weights * self.lanes
        threads = math.prod(
            known_or(each, _LARGE // (self.run if k == self.axis + 2 else 1)) for k, each in enumerate(self.threads)
        )
        return (self.instructions + 4 * 32 * loaded * size / _LINE) * max(threads, _BUSY)


def depthwise_kernels(problem: ConvProblem, output: View) -> tuple[CudaKernel, ...] | None:
    """The kernel of a grouped convolution, after any copy of its weight, or `None` for wide groups or long filters."""
    weight, parts = problem.weight, [part for part in problem.parts if part.shape[1] != 0]
    if not problem.axes or not weight.has_fixed_shape or not is_narrow(problem):
        return None
    if len(parts) > _MAX_PARTS or math.prod(map(fixed, weight.shape[1:])) > _MAX_INSTRUCTIONS:
        return None
    share = _best_share(replace(problem, parts=parts), output)
    if not share:
        return None
    # Neighbouring threads read what lies together in the input. In a stream, the last part is the chunk.
    order = channels_last(output.rank) if parts[-1].strides[1] == 1 else row_major(output.rank)
    threads = allocate(output.dtype, share.threads, order)
    layout = (*range(2, output.rank), 1, 0)  # a thread loads a pack of neighbouring filters
    constant = weight.permute(layout) if weight.is_fixed_constant else None
    filters = allocate(weight.dtype, weight.shape, layout, constant)
    kernel = jobs_kernel("depthwise", Job(threads, functools.partial(_write_share, share, filters), lane_axes=[]))
    return (kernel,) if constant else (copy_kernel(weight, filters), kernel)


def is_narrow(problem: ConvProblem) -> bool:
    """Whether the tensor cores would be mostly idle: few channels in each of many groups, or to few filters."""
    filters, channels = all_fixed(problem.weight.shape[:2])
    is_plain = problem.order == row_major(len(problem.order)) and all(axis.shuffle == 1 for axis in problem.axes)
    return is_plain and 0 < channels < _per_vector(problem) and (problem.groups > 1 or 0 < filters <= _FEW_FILTERS)


def _per_vector(problem: ConvProblem) -> int:
    return ALIGNMENT // problem.weight.dtype.bytes


def _best_share(problem: ConvProblem, output: View) -> _Share | None:
    """The share that should be fastest, of those that fit a thread."""

    def fits(share: _Share) -> bool:
        in_step = share.filters % share.lanes == 0 or share.lanes % share.filters == 0
        divides = output.shape[1] % share.lanes == 0 and share.lanes <= _per_vector(problem)
        has_room = share.run * (share.lanes + share.span) <= _MAX_REGISTERS
        return in_step and divides and has_room and share.instructions <= _MAX_INSTRUCTIONS

    runs = [(1, 0), *itertools.product((2, 3, 4, 8, 16), range(len(problem.axes)))]
    shares = (_Share(problem, output, lanes, *run) for lanes in (8, 4, 2, 1) for run in runs)
    return min(filter(fits, shares), key=lambda share: share.cost, default=None)


def _write_share(share: _Share, weight: View, writer: Writer, thread: Index) -> None:
    """Writes the work of one thread."""
    problem, output, dtype = share.problem, share.output, share.problem.weight.dtype
    compute, axes = dtype.compute_type.c_type, [axis.taps for axis in problem.axes]
    writer.set_lanes(share.lanes, 1)
    batch, pack, *first = thread
    filter = writer.index(f"{pack} * LANES")
    channel = writer.index(f"{filter} / {share.filters} * {share.channels}")
    along, gap = first[share.axis], share.gap
    first[share.axis] = writer.index(f"{along} / {gap} * {writer.size(gap * share.run)} + {along} % {gap}")

    spatial = [f"d{k}" for k in range(len(axes))]
    parameters = ", ".join(f"Index {name}" for name in spatial)
    with writer.block(f"const auto read = [&]({parameters}, Index c)", ";"):
        places = (f"{start} * {axis.step} + {name}" for start, axis, name in zip(first, axes, spatial))
        address, exists = problem.locate(writer, [batch, f"({channel} + c)", *places])
        writer.line(f"return load_if<{compute}, {share.width}>({exists}, {address});")
    with writer.block(f"const auto finish = [&]({parameters}, Pack<{compute}, LANES> sums)", ";"):
        at = [writer.index(f"{start} * {len(axis.phases)} + {name}") for start, axis, name in zip(first, axes, spatial)]
        index = [batch, filter, *at]
        with writer.block(f"if ({writer.inside(at, output.shape[2:])})"):
            writer.store(output, index, problem.epilogue.write(writer, index, "sums[l]"))

    def listed(offsets: Offsets) -> str:
        return ", ".join(map(writer.size, offsets))

    inputs: dict[Offsets, str] = {}

    def input(place: Offsets, c: int) -> str:
        """The C expression for channel `c` of lane `l`'s group. It is loaded where it is first used."""
        if place not in inputs:
            inputs[place] = f"x{len(inputs)}"
            reads = ", ".join(f"read({listed(place)}, {k})" for k in range(0, share.span, share.width))
            writer.line(f"const Pack<{compute}, {share.width}> {inputs[place]}[] = {{{reads}}};")
        own = f"(l / {share.filters} * {share.channels} + {c})"
        return f"{inputs[place]}[{own} / {share.width}][{own} % {share.width}]"

    for outputs, taps in share.phases():
        sums = [writer.variable(dtype, "0") for _ in outputs]
        for (tap, reads), c in itertools.product(taps, range(share.channels)):
            with writer.along(0):
                factor = writer.load(weight, [filter, str(c), *map(str, tap)])
            for total, place in zip(sums, reads):
                writer.assign(total, f"{total} + {factor} * {input(place, c)}")
        for total, place in zip(sums, outputs):
            writer.line(f"finish({listed(place)}, {pack_of(total)});")
