"""Writes what is particular to one tiled kernel: where each input lies, and what becomes of each sum."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cgraph.compiler.ir.graph import Input, Node, Value
from cgraph.compiler.ir.sizes import Size, ceil_divide, fixed, product
from cgraph.compiler.ir.types import DType, TensorType
from cgraph.compiler.lowering.program import Alternative, Kernel, Rival, Tiled
from cgraph.compiler.lowering.recipe import Recipe
from cgraph.compiler.lowering.site import Site
from cgraph.compiler.lowering.tail import Tail
from cgraph.compiler.lowering.tiled.stencil import PackedFilters, Stencil, Taps
from cgraph.compiler.lowering.views import ALIGNMENT, Derived, View, allocate, channels_last
from cgraph.compiler.lowering.writer import C_TYPES, Index, Writer

_MAX_PHASES, _MAX_CHUNKS, _MAX_PARTS, _MAX_WINDOW = 64, 1 << 12, 16, 64
_SHALLOW = 32  # bytes of filter that are unfolded whole


@dataclass(frozen=True)
class Axis:
    """The input is padded by `before`, and as far after as need be, in the given `mode` of `pad`."""

    taps: Taps = field(default_factory=Taps)
    before: Size = 0
    mode: str = "constant"


@dataclass(frozen=True)
class Gathering:
    """A convolution of `parts`, joined along their channels, by a `weight` of `[filters, channels, *taps]`.

    `order` puts the axes of the parts, the output and the tail as `[batch, channels, ...]`.
    """

    parts: Sequence[View]
    weight: View
    axes: Sequence[Axis]
    tail: Tail
    order: tuple[int, ...]
    rival: Rival


@dataclass(frozen=True)
class Pooling:
    """Folds each `window` of a convolution's results by `combine`, and divides by `divisor`, before its own `tail`."""

    window: tuple[int, ...]
    combine: str
    divisor: int
    tail: Tail


def offer_pooled(site: Site, input: Value, pooling: Pooling) -> None:
    """Offers the last two kernels as one, if they are a tiled convolution that gives `input`, and then its pooling."""
    work, apart = site.gatherings.get(input), tuple(site.kernels[-2:])
    if not work or apart[0].outputs != (site.views[input],) or not site.graph.has_one_use(input):
        return
    if len(work.axes) != len(pooling.window) or any(axis.taps.phases[1:] for axis in work.axes):
        return
    if input.dtype == DType.F64 or math.prod(pooling.window) > _MAX_WINDOW:
        return
    axes = [replace(axis, taps=replace(axis.taps, pool=size)) for axis, size in zip(work.axes, pooling.window)]
    if both := tiled(site, replace(work, axes=axes), site.views[site.result], pooling):
        first, second = apart
        site.kernels[-2:] = [
            Kernel(
                first.operations + second.operations,
                tuple(sorted({*first.lines, *second.lines})),
                tuple(dict.fromkeys(view for view in first.inputs + second.inputs if view not in first.outputs)),
                second.outputs,
                (both, Alternative("one by one", apart)),
                multiply_adds=first.multiply_adds,
            )
        ]


def tiled(site: Site, work: Gathering, output: View, pooling: Pooling | None = None) -> Alternative | None:
    weight, recipe = work.weight, Recipe()
    if not (site.target.tensor_cores(weight.dtype) and weight.is_fixed_constant) or 0 in weight.shape:
        return None
    axes = [Axis(), *work.axes]
    parts = [part.permute(work.order) for part in work.parts if part.shape[work.order[1]] != 0]
    if not all(isinstance(part.shape[1], int) for part in parts):
        return None
    if math.prod(len(axis.taps.phases) for axis in axes) > _MAX_PHASES or len(parts) > _MAX_PARTS:
        return None
    unfolded, per_piece = _unfolded_axes(weight, axes), ALIGNMENT // weight.dtype.bytes
    whole = all(part.shape[1] % per_piece == 0 for part in parts) and any(map(_in_whole_pieces, parts))
    if whole:
        parts = [part if _in_whole_pieces(part) else recipe.dense(part, channels_last(part.rank)) for part in parts]
    stencil = Stencil(
        axes=tuple(Taps(pool=axis.taps.pool) if k in unfolded else axis.taps for k, axis in enumerate(axes)),
        dtype=weight.dtype,
        channels=fixed(product([weight.shape[1], *(weight.shape[k + 1] for k in unfolded)])),
        filters=fixed(weight.shape[0]),
        whole_pieces=whole,
        channels_last=not unfolded and parts[0].order[-1] == 1,
        tail=work.tail.instructions,
    )
    if sum(stencil.chunks) > _MAX_CHUNKS:
        return None
    sizes = tuple(output.shape[axis] for axis in (work.order[0], *work.order[2:]))
    grid = tuple(ceil_divide(size, len(axis.taps.phases)) for size, axis in zip(sizes, axes))

    writer, position = Writer(stencil.lanes, work.order[1]), f"const Index (&at)[{len(axes)}]"
    operations = work.tail.operations + (pooling.tail.operations if pooling else ())
    if not any(value.dtype == DType.F64 for value, _ in operations):
        writer.line("USE_QUICK_MATH;")
    writer.line("using Sums = Pack<float, LANES>;")
    with writer.block(f"const auto locate = [&]({position}, Word depth) -> Source<{C_TYPES[weight.dtype]}>", ";"):
        _locate(writer, parts, axes, unfolded, stencil)
    with writer.block(f"const auto finish = [&]({position}, Index filter, Sums sums, Sums& kept, int part)", ";"):
        _finish(writer, work, pooling, output)
    filters = writer.address(_packed(site, weight, unfolded, stencil), ["0"])
    writer.line(f"const Index sizes[] = {{{', '.join(writer.size(n * a.taps.pool) for n, a in zip(sizes, axes))}}};")
    writer.line(f"Tiled<Tiling>::launch(sizes, {filters}, locate, finish);")
    kernel = writer.finish("tiled", product(grid), bounds="Tiling::THREADS, Tiling::TOGETHER")
    recipe.add(Tiled(kernel, stencil, grid, work.rival))
    return recipe.finish("tiled kernel")


def _in_whole_pieces(view: View) -> bool:
    others = (stride for axis, stride in enumerate(view.strides) if axis != 1 and view.shape[axis] != 1)
    return view.strides[1] == 1 and all(size * view.dtype.bytes % ALIGNMENT == 0 for size in (view.offset, *others))


def _unfolded_axes(weight: View, axes: Sequence[Axis]) -> list[int]:
    """Too few channels would leave most of a piece empty. So the taps of the last axes are stored as more channels."""
    unfolded, depth = list[int](), fixed(weight.shape[1]) * weight.dtype.bytes
    for k in reversed(range(1, len(axes))):
        taps = fixed(weight.shape[k + 1])
        if axes[k].taps.phases[1:] or (2 * depth > ALIGNMENT and (not unfolded or depth * taps > _SHALLOW)):
            break
        unfolded, depth = [k, *unfolded], depth * taps
    return unfolded


def _spacing(taps: Taps) -> int:
    return taps.phases[0][1][1] if taps.phases[0][1:] else 0


def _locate(writer: Writer, parts: Sequence[View], axes: Sequence[Axis], unfolded: list[int], stencil: Stencil) -> None:
    counts = tuple(len(axes[k].taps.phases[0]) for k in unfolded)
    channels = sum(fixed(part.shape[1]) for part in parts)
    *taps, channel = writer.unravel("depth", (*counts, channels), range(len(counts) + 1)).values()
    conditions, places = [f"depth < {stencil.channels}"] * bool(stencil.channels % stencil.per_piece), []
    for k, (axis, size) in enumerate(zip(axes, (parts[0].shape[0], *parts[0].shape[2:]))):
        place = f"at[{k}]"
        if k in unfolded:
            place = f"{place} * {axis.taps.step} + {taps[unfolded.index(k)]} * {_spacing(axis.taps)}"
        place = f"{place} - {writer.size(axis.before)}"
        places.append(
            writer.index(place if axis.mode == "constant" else f"pad_{axis.mode}({place}, {writer.size(size)})")
        )
        conditions.append(writer.inside(places[-1:], (size,)))  # a tile's spare positions lie beyond any padding
    address, start = "", 0
    for part in parts:
        own = writer.address(part, [places[0], f"Index({channel} - {start})", *places[1:]])
        start += fixed(part.shape[1])
        address += f"{channel} < {start} ? {own} : " if start < channels else own
    writer.line(f"return {{{address}, {' && '.join(conditions)}}};")


def _finish(writer: Writer, work: Gathering, pooling: Pooling | None, output: View) -> None:
    def index(window: Sequence[int]) -> Index:
        places = ["at[0]", "filter", *(writer.index(f"at[{k + 1}] / {size}") for k, size in enumerate(window))]
        return [places[work.order.index(axis)] for axis in range(output.rank)]

    own = index([1] * len(work.axes))
    result = work.tail.write(writer, own, "sums[l]")
    if not pooling:
        writer.store(output, own, result)
        return
    writer.assign("kept[l]", f"part == 0 ? {result} : {pooling.combine}(kept[l], {result})")
    with writer.block(f"if (part == {math.prod(pooling.window) - 1})"):
        pooled, result = index(pooling.window), writer.variable(DType.F32, f"kept[l] / {pooling.divisor}")
        writer.store(output, pooled, pooling.tail.write(writer, pooled, result))


def _packed(site: Site, weight: View, unfolded: list[int], stencil: Stencil) -> View:
    """The batch and the unfolded axes are left with one tap."""
    source = weight.unsqueeze(2).permute((0, *range(2, weight.rank + 1), 1))
    for k in unfolded:
        source = source.unsqueeze(k + 1)
    span, shape = site.nodes[0].span, (stencil.packed_elements,)
    given = Value(Node(Input("weight", TensorType(weight.dtype, source.shape)), (), span))
    packed = Value(Node(PackedFilters(given, stencil), (TensorType(weight.dtype, shape),), span))
    return allocate(weight.dtype, shape, constant=Derived(packed, {given: source}))
