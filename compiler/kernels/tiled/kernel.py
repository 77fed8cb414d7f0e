"""Writes what is particular to one tiled kernel: where each input lies, and its epilogue."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from cgraph.compiler.ir.sizes import Shape, Size, product
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.epilogue import Epilogue
from cgraph.compiler.kernels.headers import quick_math
from cgraph.compiler.kernels.program import CudaKernel
from cgraph.compiler.kernels.target import MmaType
from cgraph.compiler.kernels.tiled.stencil import Stencil, Taps
from cgraph.compiler.kernels.tiled.step import CudnnFit
from cgraph.compiler.kernels.views import View
from cgraph.compiler.kernels.writer import Index, Writer


@dataclass(frozen=True)
class Axis:
    """One spatial axis of a convolution: its taps and its padding.

    The input is padded by `before`, and as far after as need be, in the given `mode` of `pad`.
    """

    taps: Taps = field(default_factory=Taps)
    before: Size = 0
    mode: str = "constant"


@dataclass(frozen=True)
class ConvProblem:
    """A convolution or linear layer, as a tiled kernel sees it.

    parts: the input, in one or more views that lie end to end along the axis `seam`.
    weight: `[filters, channels, *taps]`.
    axes: the spatial axes.
    order: puts the axes of the parts, the output and the epilogue as `[batch, channels, ...]`.
    cudnn_fit: how well cuDNN would run it.
    mma: how the tensor cores multiply, or `None` if they may not.
    """

    parts: Sequence[View]
    weight: View
    axes: Sequence[Axis]
    epilogue: Epilogue
    order: tuple[int, ...]
    cudnn_fit: CudnnFit
    mma: MmaType | None
    seam: int = 1

    def positions(self, output: View) -> Shape:
        """The output's shape without its channels, the batch first."""
        return tuple(output.shape[axis] for axis in (self.order[0], *self.order[2:]))


@dataclass(frozen=True)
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
    operations = problem.epilogue.operations + (pooling.epilogue.operations if pooling else ())
    if not any(value.dtype == DType.F64 for value, _ in operations):
        writer.line(quick_math(stencil.dtype, stencil.mma))
    writer.line("using Sums = Pack<float, LANES>;")
    with writer.block(f"const auto locate = [&]({position}, Word depth) -> Source<{stencil.dtype.c_type}>", ";"):
        _write_locate(writer, problem, axes, unfolded, stencil)
    parameters = f"{position}, Index filter, Sums sums, Sums& pooled, int pool_index"
    with writer.block(f"const auto epilogue = [&]({parameters})", ";"):
        _write_epilogue(writer, problem, pooling, output)
    writer.line(f"const Index sizes[] = {{{', '.join(writer.size(n * a.taps.pool) for n, a in zip(sizes, axes))}}};")
    writer.line(f"Tiled<Tiling>::launch(sizes, {writer.address(filters, ['0'])}, locate, epilogue);")
    return writer.finish("tiled", product(sizes), bounds="Tiling::THREADS, Tiling::TOGETHER")


def _spacing(taps: Taps) -> int:
    """The distance between the taps of a lone phase, which is the dilation."""
    return taps.phases[0][1][1] if len(taps.phases[0]) > 1 else 0


def _write_locate(
    writer: Writer, problem: ConvProblem, axes: Sequence[Axis], unfolded: list[int], stencil: Stencil
) -> None:
    """Writes the body of `locate`: the address of the input at `at` and `depth`, and whether there is one."""
    counts = tuple(len(axes[k].taps.phases[0]) for k in unfolded)
    joined = sum(part.shape[problem.seam] for part in problem.parts)
    batch, channels, *sizes = with_item(problem.parts[0].shape, problem.seam, joined)
    *taps, channel = writer.unravel("depth", (*counts, channels), range(len(counts) + 1)).values()
    conditions = [f"depth < {stencil.channels}"] if stencil.channels % stencil.per_vector else []
    places = []
    for k, (axis, size) in enumerate(zip(axes, (batch, *sizes))):
        place = f"at[{k}]"
        if k in unfolded:
            place = f"{place} * {axis.taps.step} + {taps[unfolded.index(k)]} * {_spacing(axis.taps)}"
        place = f"{place} - {writer.size(axis.before)}"
        places.append(
            writer.index(place if axis.mode == "constant" else f"pad_{axis.mode}({place}, {writer.size(size)})")
        )
        conditions.append(writer.inside(places[-1:], (size,)))  # a tile's spare positions lie beyond any padding
    index, address = [places[0], channel, *places[1:]], ""
    along = index[problem.seam]
    for k, part in enumerate(problem.parts):
        start, stop = (sum(each.shape[problem.seam] for each in problem.parts[:n]) for n in (k, k + 1))
        index[problem.seam] = f"Index({along} - {writer.size(start)})"
        own = writer.address(part, index)
        address += f"{along} < {writer.size(stop)} ? {own} : " if k + 1 < len(problem.parts) else own
    writer.line(f"return {{{address}, {' && '.join(conditions)}}};")


def _write_epilogue(writer: Writer, problem: ConvProblem, pooling: Pooling | None, output: View) -> None:
    """Writes the body of `epilogue`, which finishes the `sums` of one output, pools them if need be, and stores."""

    def index(window: Sequence[int]) -> Index:
        places = ["at[0]", "filter", *(writer.index(f"at[{k + 1}] / {size}") for k, size in enumerate(window))]
        return [places[problem.order.index(axis)] for axis in range(output.rank)]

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
