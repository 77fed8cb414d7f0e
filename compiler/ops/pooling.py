"""Pooling. cuDNN's frontend has none, so its kernels are always generated."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from cgraph.compiler.ir import work
from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.graph import Arrays, Builder, Order, Value
from cgraph.compiler.ir.sizes import Shape, Size, fixed, product
from cgraph.compiler.ir.traits import TakesEpilogue
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import Array, DType, TensorType
from cgraph.compiler.kernels.rows import Fold, Statistics, reduction_kernel
from cgraph.compiler.kernels.tiled.kernel import Pooling
from cgraph.compiler.kernels.views import View
from cgraph.compiler.kernels.writer import Computed, Index, Writer, c_literal
from cgraph.compiler.lowering.context import Lowerable, LoweringContext, alone
from cgraph.compiler.lowering.followers import fuse_pooling
from cgraph.compiler.ops.call import Call, Ints
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.filling import expand
from cgraph.compiler.ops.indexing import Arange, as_tensor, index_select
from cgraph.compiler.ops.padding import Padding
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.reduction import Reduction, lowest
from cgraph.compiler.ops.registry import operation, with_ranks
from cgraph.compiler.ops.shape import along_axis, reshaped
from cgraph.compiler.ops.windows import Window, amounts, each_tap, slider, tap_sources
from cgraph.grammar.frozen import frozen

_MAX_OVERLAP = 4  # how many windows an element may lie in, on average, if a prologue computes it
_LARGE_WINDOW = 64  # from so many taps on, a team of threads shares a window


@frozen
class Pool(Lowerable, TakesEpilogue):
    """The base of max and average pooling, which slide a window along the last `len(kernel_size)` axes.

    With `ceil_mode`, the last window may hang over the end.
    """

    input: Value
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    ceil_mode: bool = False

    @property
    def takes_prologue(self) -> bool:
        """Whether the windows overlap little, since a prologue computes an element for each window that it lies in."""
        return math.prod(self.kernel_size) <= _MAX_OVERLAP * math.prod(self.stride)

    @property
    def windows(self) -> list[Window]:
        return [Window(k, stride, 1, pad, pad) for k, stride, pad in zip(self.kernel_size, self.stride, self.padding)]

    @property
    def leading(self) -> int:
        """How many axes are not pooled."""
        return self.input.rank - len(self.kernel_size)

    def infer(self, builder: Builder) -> TensorType:
        shape = list(self.input.shape)
        for axis, window in enumerate(self.windows, start=self.leading):
            overhang = window.stride - 1 if self.ceil_mode else 0
            least = max(window.reach - 2 * fixed(window.before) - overhang, 1)
            message = f"`{self.name}` needs at least {least} on axis {axis}, found {self.input.type}"
            builder.require_at_least(shape[axis], least, message)
            shape[axis] = window.positions(shape[axis], self.ceil_mode)
        return TensorType(self.input.dtype, tuple(shape))

    def fold(self, combine: np.ufunc, input: Array, fill: float) -> Array:
        """Reduces each window by `combine`, in NumPy. The padding is `fill`."""
        windows = [w.padded_to_end(size, self.ceil_mode) for w, size in zip(self.windows, input.shape[self.leading :])]
        padded = Padding(amounts(windows, input.ndim), value=fill).compute(input)
        views = slider(padded.shape, windows)(padded)
        return functools.reduce(combine, (views[(..., *taps)] for taps in np.ndindex(self.kernel_size)))

    def without_padding(self, axis: int) -> Self:
        return replace(self, padding=with_item(self.padding, axis - self.leading, 0))

    def finished(self, writer: Writer, index: Index, total: str) -> str:
        """Writes the CUDA for the output at `index`, from its window's `total`. Returns the variable that holds it."""
        return total

    def whole_window(self) -> tuple[str, int]:
        """How the elements of a window without padding combine, and what the result is divided by."""
        raise NotImplementedError

    def leaves_alone(self, axis: int) -> bool:
        return axis < self.leading or self.windows[axis - self.leading].is_point

    def numpy_work(self, results: Sequence[Shape]) -> int:
        padded = work.padded_elements(self.input.shape, [window.margins for window in self.windows])
        each_tap = work.TAP + work.elements(*results)
        return super().numpy_work(results) + padded + math.prod(self.kernel_size) * each_tap

    def lower(self, context: LoweringContext) -> None:
        """Adds a generated kernel. Windows that tile the input exactly may also fuse into the convolution before."""
        view = context.views[self.input]
        output, combine = context.allocate_like(view), self.whole_window()[0]
        fold = Fold(combine, view.dtype, 0 if combine == "add" else -math.inf)

        def result(writer: Writer, index: Index, total: str) -> str:
            return context.epilogue.write(writer, index, self.finished(writer, index, total))

        def element(writer: Writer, index: Index) -> str:
            total = fold.variable(writer)
            with each_tap(writer, self.windows, index[self.leading :], view.shape[self.leading :]) as (_, at):
                writer.assign(total, f"{combine}({total}, {writer.load(view, [*index[: self.leading], *at])})")
            return result(writer, index, total)

        if self.takes_prologue and math.prod(self.kernel_size) >= _LARGE_WINDOW:
            taps = self._taps(view, output.shape, fold)
            axes = range(output.rank, taps.rank)
            context.add_kernel(alone(reduction_kernel(self.name, taps, axes, Statistics.of(fold), output, result)))
        else:
            context.add_kernel(context.generated(output, element, range(self.leading)))
        if self.leading == 2 and not self.ceil_mode and self.windows == [Window(k, k, 1, 0, 0) for k in self.stride]:
            fuse_pooling(context, self.input, Pooling(self.kernel_size, *self.whole_window(), context.epilogue))

    def operand_order(self, wanted: Order | None) -> Order | None:
        return wanted

    def _taps(self, view: View, shape: Shape, fold: Fold) -> View:
        """The input as `[*shape, *kernel_size]`, where `shape` is the result's. Its padding is the start of `fold`."""
        sizes, strides = view.shape[self.leading :], view.strides[self.leading :]

        def element(writer: Writer, index: Index) -> str:
            at = tap_sources(writer, self.windows, index[self.leading : view.rank], index[view.rank :])
            if not self.ceil_mode and not any(self.padding):
                return writer.load(view, [*index[: self.leading], *at])
            nearest = [writer.index(f"pad_replicate({i}, {writer.size(size)})") for i, size in zip(at, sizes)]
            loaded = writer.load(view, [*index[: self.leading], *nearest])
            padding = c_literal(fold.start, view.dtype)
            return writer.variable(view.dtype, f"{writer.inside(at, sizes)} ? {loaded} : {padding}")

        positions = (stride * window.stride for stride, window in zip(strides, self.windows))
        taps = (stride * window.dilation for stride, window in zip(strides, self.windows))
        grains = dict.fromkeys(range(self.leading, view.rank + len(sizes)), 1)
        buffer = Computed(view.dtype, 0, element=element, grains=grains)
        return View(buffer, (*shape, *self.kernel_size), (*view.strides[: self.leading], *positions, *taps))


@frozen(kw_only=True)
class MaxPool(Pool):
    """The largest element of each window."""

    dilation: tuple[int, ...]

    effect = Effect.PICKS

    @property
    def name(self) -> str:
        return f"max_pool{len(self.kernel_size)}d"

    @property
    def windows(self) -> list[Window]:
        return [replace(window, dilation=dilation) for window, dilation in zip(super().windows, self.dilation)]

    def compute(self, arrays: Arrays) -> Array:
        return self.fold(np.maximum, arrays[self.input], -math.inf)

    def whole_window(self) -> tuple[str, int]:
        return "maximum", 1


@operation("Pooling", *with_ranks("max_pool"))
def max_pool(
    call: Call,
    input: Value,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    *,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value | list[Value]:
    """The largest element of each window, and if asked its index in its channel. `stride` defaults to the kernel."""
    kernel, stride, padding = geometry(call, input, kernel_size, stride, padding)
    op = MaxPool(input, kernel, stride, padding, ceil_mode, dilation=call.per_axis("dilation", dilation))
    values = call.emit(op)
    return [values, _indices(call, op, values.shape)] if return_indices else values


def _indices(call: Call, op: MaxPool, shape: Shape) -> Value:
    """Where each maximum lies in the flattened spatial axes. As in PyTorch, that is the first, or the last NaN."""
    f, rank, sizes = functools.partial(apply, call), len(op.windows), op.input.shape[op.leading :]
    places: Value | int = 0
    inside: Value | bool = True
    for axis, (window, size) in enumerate(zip(op.windows, sizes)):  # along the axes [*taps, *positions]
        taps = along_axis(call, call.emit(Arange(window.kernel)), axis, 2 * rank)
        starts = along_axis(call, call.emit(Arange(shape[op.leading + axis])), axis, rank)
        place = f("add", f("mul", taps, window.dilation), f("sub", f("mul", starts, window.stride), op.padding[axis]))
        end = as_tensor(call, size, DType.I64, {})
        inside = f("logical_and", inside, f("logical_and", f("ge", place, 0), f("lt", place, end)))
        places = f("add", f("mul", places, end), place) if axis else place
    spread = (*op.kernel_size, *shape[op.leading :])
    places = reshaped(
        call, expand(call, f("where", inside, places, -1), spread), (math.prod(op.kernel_size), *spread[rank:])
    )
    planes = reshaped(call, op.input, (*shape[: op.leading], product(sizes)))
    real = f("ge", places, 0)
    seen = f("where", real, index_select(call, planes, -1, places, check=False), -math.inf)
    is_peak = f("logical_and", real, f("eq", seen, call.emit(Reduction("amax", seen, (op.leading,), True))))
    scores = f("where", f("ne", seen, seen), places, f("where", is_peak, f("neg", places), lowest(DType.I64)))
    return f("abs", call.emit(Reduction("amax", scores, (op.leading,), False)))


@frozen
class AveragePool(Pool):
    """The mean of each window.

    count_include_pad: whether padding counts towards the divisor.
    divisor_override: the divisor of every window, if it is given.
    """

    count_include_pad: bool = True
    divisor_override: int | None = None

    effect = Effect.BLENDS

    @property
    def name(self) -> str:
        return f"avg_pool{len(self.kernel_size)}d"

    def counted(self, shape: Shape) -> list[tuple[Window, Size, Size]]:
        """For each pooled axis, its window and the range of positions that count towards the divisor."""
        margins = self.padding if self.count_include_pad else (0,) * len(self.padding)
        return [(w, -margin, size + margin) for w, size, margin in zip(self.windows, shape[self.leading :], margins)]

    def margin(self, axis: int) -> int | None:
        """How much of an axis's padding counts towards the divisor, or `None` if all windows have the same divisor."""
        padding = self.padding[axis - self.leading]
        if self.divisor_override or not (self.ceil_mode or (padding and not self.count_include_pad)):
            return None
        return padding if self.count_include_pad else 0

    def recounted(self, builder: Builder, means: Value, axis: int, starts: Value, *limits: Value | int) -> Value:
        """Rescales `means` of whole windows, so that they count only the positions between two `limits`.

        The windows begin at `starts` along `axis`. It is for lengths and streams, where the ends of a sequence are not
        those of the tensor.
        """
        (low, high), kernel = limits, self.kernel_size[axis - self.leading]
        stops = apply(builder, "minimum", apply(builder, "add", starts, kernel), high)
        counts = apply(builder, "sub", stops, apply(builder, "maximum", starts, low))
        ratios = apply(builder, "div", kernel, converted(builder, counts, means.dtype.compute_type))
        return converted(builder, apply(builder, "mul", means, ratios), means.dtype, lazy=True)

    def compute(self, arrays: Arrays) -> Array:
        totals = self.fold(np.add, arrays[self.input], 0)
        counts = []
        for (window, low, high), size in zip(self.counted(arrays[self.input].shape), totals.shape[self.leading :]):
            starts = np.arange(size) * window.stride - fixed(window.before)
            counts.append(np.minimum(starts + window.kernel, fixed(high)) - np.maximum(starts, fixed(low)))
        return np.divide(totals, np.asarray(self.divisor_override or math.prod(np.ix_(*counts)), totals.dtype))

    def finished(self, writer: Writer, index: Index, total: str) -> str:
        counts = []
        for (window, low, high), i in zip(self.counted(self.input.shape), index[self.leading :]):
            start = writer.index(f"{i} * {window.stride} - {window.before}")
            counts.append(
                f"(minimum<Index>({start} + {window.kernel}, {writer.size(high)}) - maximum<Index>({start}, {low}))"
            )
        return writer.variable(self.input.dtype, f"{total} / ({self.divisor_override or ' * '.join(counts)})")

    def whole_window(self) -> tuple[str, int]:
        return "add", self.divisor_override or math.prod(self.kernel_size)


@operation("Pooling", *with_ranks("avg_pool"))
def avg_pool(
    call: Call,
    input: Value,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    """The mean of each window. The stride defaults to the kernel's size."""
    call.expect(divisor_override != 0, "cannot divide by a `divisor_override` of 0", argument="divisor_override")
    kernel, stride, padding = geometry(call, input, kernel_size, stride, padding)
    return call.emit(AveragePool(input, kernel, stride, padding, ceil_mode, count_include_pad, divisor_override))


def geometry(call: Call, input: Value, kernel_size: Ints, stride: Ints | None, padding: Ints) -> list[tuple[int, ...]]:
    """Checks a pooling's input. Returns its kernel size, stride and padding, each with a value for every axis."""
    call.expect_rank(input, call.spatial_rank + 1, call.spatial_rank + 2, "[batch, channels, ...] or [channels, ...]")
    call.expect_float(input)
    kernel, padding = call.per_axis("kernel_size", kernel_size), call.per_axis("padding", padding, least=0)
    call.expect(all(2 * pad <= size for pad, size in zip(padding, kernel)), "can pad by at most half its kernel")
    return [kernel, kernel if stride is None else call.per_axis("stride", stride), padding]
