"""Writes what is particular to one tiled kernel: where each input lies, and its epilogue."""

import math
from collections.abc import Sequence
from dataclasses import field

from cgraph.compiler.ir.graph import Value
from cgraph.compiler.ir.sizes import Shape, Size, ceil_div, fixed, product
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.epilogue import Epilogue
from cgraph.compiler.kernels.headers import quick_math
from cgraph.compiler.kernels.program import CudaKernel
from cgraph.compiler.kernels.target import MmaType
from cgraph.compiler.kernels.tiled.stencil import Stencil, Taps
from cgraph.compiler.kernels.tiled.step import CudnnFit
from cgraph.compiler.kernels.views import View
from cgraph.compiler.kernels.writer import Computed, Index, Writer
from cgraph.grammar.frozen import frozen


@frozen
class Axis:
    """One spatial axis of a convolution: its taps and its padding.

    The input is padded by `before`, and as far after as need be, in the given `mode` of `pad`.

    shuffle: how many neighbouring outputs are computed as filters of one position, and then spread along the axis, as
        by a pixel shuffle.
    crop: how many of those are dropped from the start of the axis.
    """

    taps: Taps = field(default_factory=Taps)
    before: Size = 0
    mode: str = "constant"
    shuffle: int = 1
    crop: int = 0

    @property
    def upsamples(self) -> bool:
        """Whether a position gives several outputs along it."""
        return self.taps.has_several_phases or self.shuffle > 1


@frozen
class Gate:
    """Pointwise operations that follow a convolution's epilogue, and combine the two `halves` of its channels.

    They may read only one. If anything else reads the convolution's result, that is stored in `kept`.
    """

    halves: tuple[Value | None, Value | None]
    epilogue: Epilogue
    kept: View | None


@frozen
class ConvProblem:
    """A convolution or linear layer, as a tiled or a depthwise kernel sees it.

    parts: the input, in one or more views that lie end to end along the axis `seam`.
    weight: `[filters, channels of a group, *taps]`. The filters are in the order of group, shuffled output, channel.
    axes: the spatial axes.
    order: puts the axes of the parts, the output and the epilogue as `[batch, channels, ...]`.
    cudnn_fit: how well cuDNN would run it.
    mma: how the tensor cores multiply, or `None` if they may not.
    group_axis: where the `groups` lie: end to end along the channels, or one at each place of a spatial axis.
    """

    parts: Sequence[View]
    weight: View
    axes: Sequence[Axis]
    epilogue: Epilogue
    order: tuple[int, ...]
    cudnn_fit: CudnnFit
    mma: MmaType | None
    seam: int = 1
    groups: int = 1
    group_axis: int = 1
    gate: Gate | None = None

    def positions(self, output: View) -> Shape:
        """How many outputs each filter gives along each axis, the batch first."""
        batch, _, *sizes = with_item(output.permute(self.order).shape, self.group_axis, 1)
        return batch, *(ceil_div(size + axis.crop, axis.shuffle) for size, axis in zip(sizes, self.axes))

    def mask(self, pooling: "Pooling | None") -> View | None:
        """The condition, in `order`, of a last `where` that blanks whole positions, such as a batch's padding."""
        mask = (pooling or self.gate or self).epilogue.final_mask
        if not mask or isinstance(mask.buffer, Computed) or any(axis.shuffle > 1 for axis in self.axes):
            return None
        if self.gate and any(view == mask and v in self.gate.halves for v, view in self.gate.epilogue.views.items()):
            return None  # it comes from the sums, and is never stored
        mask = mask.permute(self.order)
        return mask if mask.shape[1] == mask.shape[self.group_axis] == 1 else None

    def in_group(self, index: Index, channels: int) -> Index:
        """Moves an index of `[batch, channels, ...]` from the first group to that of the C variable `group`."""
        if self.groups == 1:
            return index
        place = f"(group * {channels} + {index[1]})" if self.group_axis == 1 else "group"
        return with_item(tuple(index), self.group_axis, place)

    def locate(self, writer: Writer, index: Index) -> tuple[str, str]:
        """Writes the search for an element of the padded input. Gives its address, and the condition that it has one.

        The parts must already be in `order`.
        """
        joined = sum(part.shape[self.seam] for part in self.parts)
        shape, places = with_item(self.parts[0].shape, self.seam, joined), list(index)
        for k, axis in enumerate(self.axes, start=2):
            place = f"{index[k]} - {writer.size(axis.before)}"
            places[k] = writer.index(
                place if axis.mode == "constant" else f"pad_{axis.mode}({place}, {writer.size(shape[k])})"
            )
        # Whatever the mode, since a kernel's spare positions lie beyond any padding.
        exists = writer.inside([places[0], *places[2:]], (shape[0], *shape[2:]))
        address, along = "", places[self.seam]
        for k, part in enumerate(self.parts):
            start, stop = (sum(each.shape[self.seam] for each in self.parts[:n]) for n in (k, k + 1))
            places[self.seam] = f"Index({along} - {writer.size(start)})"
            own = writer.address(part, places)
            address += f"{along} < {writer.size(stop)} ? {own} : " if k + 1 < len(self.parts) else own
        return address, exists


@frozen
class Pooling:
    """A pooling that is fused after a convolution's epilogue.

    It folds each `window` by the C function `combine`, divides by `divisor`, and applies its own `epilogue`.
    """

    window: tuple[int, ...]
    combine: str
    divisor: int
    epilogue: Epilogue


def write_kernel(
    problem: ConvProblem, pooling: Pooling | None, stencil: Stencil, unfolded: list[int], filters: View, output: View
) -> CudaKernel:
    """Writes the `__global__` function that calls `tiled.cuh`. It lacks the `Tiling`, which `source.py` adds.

    The parts of `problem` are already in its `order`. The `unfolded` axes have their taps among the channels.
    """
    axes, sizes = [Axis(), *problem.axes], problem.positions(output)
    writer, position = Writer(stencil.lanes, problem.order[1]), f"const Index (&at)[{len(axes)}]"
    operations = [each for part in (problem, problem.gate, pooling) if part for each in part.epilogue.operations]
    if not any(value.dtype == DType.F64 for value, _ in operations):
        writer.line(quick_math(stencil.dtype, stencil.mma))
    writer.line("using Sums = Pack<float, LANES>;")
    writer.line("const Index group = blockIdx.x % Tiling::GROUPS;")
    with writer.block(f"const auto locate = [&]({position}, Word depth) -> Source<{stencil.dtype.c_type}>", ";"):
        _write_locate(writer, problem, axes, unfolded, stencil)
    parameters = f"{position}, Index filter, Sums sums, Sums& pooled, int pool_index"
    with writer.block(f"const auto epilogue = [&]({parameters})", ";"):
        if problem.gate:
            _write_gate(writer, problem, problem.gate, output)
        else:
            _write_epilogue(writer, problem, pooling, output)
    with writer.block(f"const auto is_kept = [&]({position})", ";"):
        _write_is_kept(writer, problem, pooling)
    writer.line(f"const Index sizes[] = {{{', '.join(writer.size(n * a.taps.pool) for n, a in zip(sizes, axes))}}};")
    writer.line(f"Tiled<Tiling>::launch(sizes, {writer.address(filters, ['group', '0'])}, locate, epilogue, is_kept);")
    return writer.finish("tiled", product(sizes), bounds="Tiling::THREADS, Tiling::TOGETHER")


def _write_locate(
    writer: Writer, problem: ConvProblem, axes: Sequence[Axis], unfolded: list[int], stencil: Stencil
) -> None:
    """Writes the body of `locate`: the address of the input at `at` and `depth`, and whether there is one."""
    counts = tuple(len(axes[k].taps.phases[0]) for k in unfolded)
    channels = fixed(problem.weight.shape[1])
    *taps, channel = writer.unravel("depth", (*counts, channels), range(len(counts) + 1)).values()
    places = [f"at[{k}]" for k in range(len(axes))]
    for k, tap in zip(unfolded, taps):
        places[k] += f" * {axes[k].taps.step} + {tap} * {axes[k].taps.spacing}"
    address, exists = problem.locate(writer, problem.in_group([places[0], channel, *places[1:]], channels))
    if stencil.channels % stencil.per_vector:
        exists = f"depth < {stencil.channels} && {exists}"
    writer.line(f"return {{{address}, {exists}}};")


def _write_is_kept(writer: Writer, problem: ConvProblem, pooling: Pooling | None) -> None:
    """Writes the body of `is_kept`: whether the epilogue keeps the sums of the output at `at`, or masks them."""
    mask = problem.mask(pooling)
    places = [f"at[{k + 1}] / {axis.taps.pool}" for k, axis in enumerate(problem.axes)]
    writer.line(f"return *({writer.address(mask, ['at[0]', '0', *places])});" if mask else "return true;")


def _write_gate(writer: Writer, problem: ConvProblem, gate: Gate, output: View) -> None:
    """Writes the body of `epilogue` for a gate. The first half of `sums` is from the first half of the filters."""
    writer.set_lanes(writer.lanes // 2, writer.lane_axis)

    def index(offset: Size) -> Index:
        places = ["at[0]", f"(filter / 2 + {offset})", *(f"at[{k + 1}]" for k in range(len(problem.axes)))]
        return [places[problem.order.index(axis)] for axis in range(output.rank)]

    halves = {}
    for k, half in enumerate(gate.halves):
        own = index(k * output.shape[problem.order[1]])
        result = problem.epilogue.write(writer, own, writer.variable(DType.F32, f"sums[{k} * LANES + l]"))
        if gate.kept:
            writer.store(gate.kept, own, result)
        if half:
            halves[half] = result
    writer.store(output, index(0), gate.epilogue.write(writer, index(0), None, halves))


def _write_epilogue(writer: Writer, problem: ConvProblem, pooling: Pooling | None, output: View) -> None:
    """Writes the body of `epilogue`, which finishes the `sums` of one output, pools them if need be, and stores."""
    shuffles = tuple(axis.shuffle for axis in problem.axes)
    filters = fixed(problem.weight.shape[0]) // problem.groups // math.prod(shuffles)
    *within, channel = writer.unravel("filter", (*shuffles, filters), range(len(shuffles) + 1)).values()
    places = [f"at[{k + 1}]" for k in range(len(shuffles))]
    for k, axis in enumerate(problem.axes):
        if axis.shuffle > 1:
            places[k] = writer.index(f"{places[k]} * {axis.shuffle} + {within[k]} - {axis.crop}")
            writer.line(f"if (!({writer.inside([places[k]], (output.shape[problem.order[k + 2]],))})) return;")

    def index(window: Sequence[int]) -> Index:
        spatial = (writer.index(f"{place} / {size}") for place, size in zip(places, window))
        ordered = problem.in_group(["at[0]", channel, *spatial], filters)
        return [ordered[problem.order.index(axis)] for axis in range(output.rank)]

    own = index([1] * len(problem.axes))
    result = problem.epilogue.write(writer, own, "sums[l]")
    if not pooling:
        writer.store(output, own, result)
        return
    writer.assign("pooled[l]", f"pool_index == 0 ? {result} : {pooling.combine}(pooled[l], {result})")
    with writer.block(f"if (pool_index == {math.prod(pooling.window) - 1})"):
        pooled_index = index(pooling.window)
        result = writer.variable(DType.F32, f"pooled[l] / {pooling.divisor}")
        writer.store(output, pooled_index, pooling.epilogue.write(writer, pooled_index, result))
