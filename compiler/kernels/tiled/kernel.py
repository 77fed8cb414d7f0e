"""Writes what is particular to one tiled kernel: where each input lies, and what becomes of each sum."""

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
    """The input is padded by `before`, and as far after as need be, in the given `mode` of `pad`."""

    taps: Taps = field(default_factory=Taps)
    before: Size = 0
    mode: str = "constant"


@dataclass(frozen=True)
class ConvProblem:
    """A convolution of `parts`, joined along the axis `seam`, by a `weight` of `[filters, channels, *taps]`.

    `order` puts the axes of the parts, the output and the epilogue as `[batch, channels, ...]`.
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
        return tuple(output.shape[axis] for axis in (self.order[0], *self.order[2:]))


@dataclass(frozen=True)
class Pooling:
    """Folds each `window` of a convolution's results by `combine`, and divides by `divisor`, before its own
    `epilogue`."""

    window: tuple[int, ...]
    combine: str
    divisor: int
    epilogue: Epilogue


def write_kernel(
    work: ConvProblem, pooling: Pooling | None, stencil: Stencil, unfolded: list[int], filters: View, output: View
) -> CudaKernel:
    """The parts of `work` are already in its `order`. The `unfolded` axes have their taps among the channels."""
    axes, sizes = [Axis(), *work.axes], work.positions(output)
    writer, position = Writer(stencil.lanes, work.order[1]), f"const Index (&at)[{len(axes)}]"
    operations = work.epilogue.operations + (pooling.epilogue.operations if pooling else ())
    if not any(value.dtype == DType.F64 for value, _ in operations):
        writer.line(quick_math(stencil.dtype, stencil.mma))
    writer.line("using Sums = Pack<float, LANES>;")
    with writer.block(f"const auto locate = [&]({position}, Word depth) -> Source<{stencil.dtype.c_type}>", ";"):
        _locate(writer, work, axes, unfolded, stencil)
    with writer.block(f"const auto finish = [&]({position}, Index filter, Sums sums, Sums& kept, int part)", ";"):
        _finish(writer, work, pooling, output)
    writer.line(f"const Index sizes[] = {{{', '.join(writer.size(n * a.taps.pool) for n, a in zip(sizes, axes))}}};")
    writer.line(f"Tiled<Tiling>::launch(sizes, {writer.address(filters, ['0'])}, locate, finish);")
    return writer.finish("tiled", product(sizes), bounds="Tiling::THREADS, Tiling::TOGETHER")


def _spacing(taps: Taps) -> int:
    return taps.phases[0][1][1] if taps.phases[0][1:] else 0


def _locate(writer: Writer, work: ConvProblem, axes: Sequence[Axis], unfolded: list[int], stencil: Stencil) -> None:
    counts = tuple(len(axes[k].taps.phases[0]) for k in unfolded)
    batch, channels, *sizes = with_item(work.parts[0].shape, work.seam, sum(p.shape[work.seam] for p in work.parts))
    *taps, channel = writer.unravel("depth", (*counts, channels), range(len(counts) + 1)).values()
    conditions, places = [f"depth < {stencil.channels}"] * bool(stencil.channels % stencil.per_piece), []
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
    along = index[work.seam]
    for k, part in enumerate(work.parts):
        start, stop = (sum(each.shape[work.seam] for each in work.parts[:n]) for n in (k, k + 1))
        index[work.seam] = f"Index({along} - {writer.size(start)})"
        own = writer.address(part, index)
        address += f"{along} < {writer.size(stop)} ? {own} : " if k + 1 < len(work.parts) else own
    writer.line(f"return {{{address}, {' && '.join(conditions)}}};")


def _finish(writer: Writer, work: ConvProblem, pooling: Pooling | None, output: View) -> None:
    def index(window: Sequence[int]) -> Index:
        places = ["at[0]", "filter", *(writer.index(f"at[{k + 1}] / {size}") for k, size in enumerate(window))]
        return [places[work.order.index(axis)] for axis in range(output.rank)]

    own = index([1] * len(work.axes))
    result = work.epilogue.write(writer, own, "sums[l]")
    if not pooling:
        writer.store(output, own, result)
        return
    writer.assign("kept[l]", f"part == 0 ? {result} : {pooling.combine}(kept[l], {result})")
    with writer.block(f"if (part == {math.prod(pooling.window) - 1})"):
        pooled, result = index(pooling.window), writer.variable(DType.F32, f"kept[l] / {pooling.divisor}")
        writer.store(output, pooled, pooling.epilogue.write(writer, pooled, result))
