"""Convolution in one, two and three dimensions."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from cgraph.compiler.ir import work
from cgraph.compiler.ir.graph import Arrays, Builder, Compute, ShapeOf, Value
from cgraph.compiler.ir.initializers import Initializer
from cgraph.compiler.ir.sizes import Shape, Size, all_fixed, ceil_div, fixed, product
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.compiler.kernels.loops import map_kernel
from cgraph.compiler.kernels.tiled.kernel import Axis
from cgraph.compiler.kernels.tiled.stencil import Taps
from cgraph.compiler.kernels.views import View, allocate, channels_last
from cgraph.compiler.kernels.writer import Index, Writer
from cgraph.compiler.lowering.alternatives import AlternativeBuilder
from cgraph.compiler.lowering.context import LoweringContext
from cgraph.compiler.ops.call import Call, Ints
from cgraph.compiler.ops.filters import Algorithm, Filtering, Mode, expect_one_per_axis, filter_and_bias, padding_pair
from cgraph.compiler.ops.padding import Padding
from cgraph.compiler.ops.registry import operation, with_ranks
from cgraph.compiler.ops.windows import Window, amounts, each_tap, slider
from cgraph.grammar.frozen import frozen

NamedPadding = Literal["valid", "same", "causal"]
Paddings = int | NamedPadding | tuple[int | NamedPadding | tuple[int, ...], ...]
_COLUMN_ELEMENTS = 1 << 21  # how much of the unfolded input NumPy holds at a time


@frozen(kw_only=True)
class Convolution(Filtering):
    """A convolution of `[batch, channels, ...]` by a weight of `[filters, channels / groups, *kernel]`.

    `padding` has the amounts before and after each spatial axis. A strided "same" keeps its name, since its amounts
    depend on the input's size.
    """

    padding: tuple[tuple[int, int] | Literal["same"], ...]
    padding_mode: str = "zeros"

    @property
    def name(self) -> str:
        return f"conv{len(self.kernel)}d"

    def windows(self, input: Shape) -> list[Window]:
        """The window along each spatial axis, with "same" padding worked out for an input of this shape."""
        windows = []
        for axis, (size, padding) in enumerate(zip(input[2:], self.padding)):
            window = Window(self.kernel[axis], self.stride[axis], self.dilation[axis], 0, 0)
            if padding == "same":
                windows.append(window.padded_by(window.same_padding(size)))
            else:
                windows.append(replace(window, before=padding[0], after=padding[1]))
        return windows

    def reads_no_padding(self, axis: int) -> bool:
        return self.padding[axis - 2] == (0, 0)

    def without_padding(self, axis: int) -> "Convolution":
        return replace(self, padding=with_item(self.padding, axis - 2, (0, 0)))

    def explicit_padding(self, input: Shape) -> Padding:
        """The padding that it applies to an input of this shape, in a form that can run before it."""
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        return Padding(amounts(self.windows(input), len(input)), mode)

    def infer(self, builder: Builder) -> TensorType:
        self.explicit_padding(self.input.shape).check(builder, self.input.type)
        shape = [self.input.shape[0], self.weight.shape[0]]
        for axis, (window, padding) in enumerate(zip(self.windows(self.input.shape), self.padding), start=2):
            size = self.input.shape[axis]
            least = 1 if padding == "same" else max(window.reach - sum(padding), 1)
            message = f"`{self.name}` needs at least {least} on axis {axis}, found {self.input.type}"
            builder.require_at_least(size, least, message)
            shape.append(ceil_div(size, window.stride) if padding == "same" else window.positions(size))
        return TensorType(self.input.dtype, tuple(shape))

    def multiply_adds(self, result: Shape) -> Size:
        return product((*result, *self.weight.shape[1:]))

    def leaves_alone(self, axis: int) -> bool:
        return axis == 0 or (not self.mixes_everywhere(axis) and self.windows(self.input.shape)[axis - 2].is_point)

    def numpy_work(self, results: Sequence[Shape]) -> int:
        margins = [window.margins for window in self.windows(self.input.shape)]
        return super().numpy_work(results) + work.padded_elements(self.input.shape, margins)

    def unfolder(self, shape: tuple[int, ...]) -> Callable[[Array], Iterator[tuple[tuple[slice, slice], Array]]]:
        """A function that unfolds a NumPy input of this shape a part at a time (im2col).

        It yields each part's samples and rows of the result, and what they read as `[groups, depth, outputs]`.
        """
        padding, windows, axes = self.explicit_padding(shape), self.windows(shape), len(self.kernel)
        pad, slide = padding.prepare(shape), slider(all_fixed(padding.shape(shape)), windows)
        # [channels, *taps, batch, *positions]: the channels and taps of a group are the rows of its product.
        order = (1, *range(axes + 2, 2 * axes + 2), 0, *range(2, axes + 2))
        depth = fixed(product(self.weight.shape[1:]))
        sizes = all_fixed(window.positions(size) for window, size in zip(windows, shape[2:]))
        rows = max(_COLUMN_ELEMENTS // (self.groups * depth * math.prod(sizes[1:])), 1)
        samples = max(rows // sizes[0], 1)
        starts = range(0, shape[0], samples), range(0, sizes[0], rows)
        every_tap = (slice(None),) * (axes + 1)

        def unfold(input: Array) -> Iterator[tuple[tuple[slice, slice], Array]]:
            columns = slide(pad(input)).transpose(order)
            for sample, row in itertools.product(*starts):
                part = (slice(sample, sample + samples), slice(row, row + rows))
                yield part, columns[every_tap + part].reshape(self.groups, depth, -1)

        return unfold

    def prepare(self, shape_of: ShapeOf) -> Compute:
        shape, out = shape_of(self.input), shape_of(self.weight)[0]
        unfold = self.unfolder(shape)
        sizes = all_fixed(window.positions(size) for window, size in zip(self.windows(shape), shape[2:]))

        def compute(arrays: Arrays) -> Array:
            filters = arrays[self.weight].reshape(self.groups, out // self.groups, -1)
            output = np.empty((out, shape[0], *sizes), filters.dtype)
            for part, columns in unfold(arrays[self.input]):
                target = output[:, *part]
                target[...] = (filters @ columns).reshape(target.shape)
            return self.biased(output.swapaxes(0, 1), arrays)

        return compute

    def padded(self, input: View, alternative: AlternativeBuilder) -> View:
        """Adds the kernel that copies its input with the padding, and gives that copy."""
        padding = self.explicit_padding(input.shape)
        padded = allocate(input.dtype, padding.shape(input.shape), channels_last(input.rank))
        alternative.add(map_kernel("pad", padded, padding.element(input), padding.untouched_axes))
        return padded

    def lower(self, context: LoweringContext) -> None:
        """Offers cuDNN's `conv_fprop`, alone or after a padding kernel, a tiled kernel, and a direct convolution."""
        input, weight = context.views[self.input], context.views[self.weight]
        padding, windows = self.explicit_padding(input.shape), self.windows(input.shape)
        unpadded = [replace(window, before=0, after=0) for window in windows]

        def direct(writer: Writer, index: Index) -> str:
            """One output element as a plain sum over taps and channels: the fallback that always works."""
            channels, filters = fixed(weight.shape[1]), fixed(weight.shape[0]) // self.groups
            first = "0" if self.groups == 1 else writer.index(f"{index[1]} / {filters} * {channels}")
            total = writer.variable(input.dtype, "0")
            sizes = padding.shape(input.shape)[2:]
            with each_tap(writer, unpadded, index[2:], sizes) as (taps, at), writer.loop(channels) as channel:
                with writer.along(None):
                    value = padding.element(input)(writer, [index[0], writer.index(f"{first} + {channel}"), *at])
                with writer.along(0):
                    writer.assign(total, f"{total} + {value} * {writer.load(weight, [index[1], channel, *taps])}")
            return total

        if any(window.is_vast for window in windows):
            return self.add_kernel(context, [], direct, weight, None)
        forms = []
        if self.padding_mode == "zeros" or windows == unpadded:
            forms += self.form(context, "conv_fprop", lambda alternative: input, windows)
        if windows != unpadded:
            pad_first = functools.partial(self.padded, input)
            forms += self.form(context, "conv_fprop", pad_first, unpadded, " after generated padding")
        taps = (Taps(w.stride, (tuple((tap, tap * w.dilation) for tap in range(w.kernel)),)) for w in windows)
        axes = [Axis(each, window.before, padding.mode) for each, window in zip(taps, windows)]
        self.add_kernel(context, forms, direct, weight, axes)


@operation("Convolution", *with_ranks("conv"), aliases={"out_channels": "out"})
def conv(
    call: Call,
    input: Value,
    out: int | None = None,
    kernel_size: Ints | None = None,
    stride: Ints = 1,
    padding: Paddings = 0,
    dilation: Ints = 1,
    groups: int = 1,
    bias: bool | Value | None = True,
    padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
    mode: Mode = "cross_correlation",
    algorithm: Algorithm = "auto",
    *,
    allow_tf32: bool = True,
    weight: Value | None = None,
    name: str | None = None,
    init: Initializer | None = None,
) -> Value:
    """Convolves `[batch, channels, ...]` with `out` filters. Weights: `weight`, `bias`."""
    weight, bias = filter_and_bias(call, input, out, kernel_size, groups, weight, bias, mode, name, init)
    stride, dilation = call.per_axis("stride", stride), call.per_axis("dilation", dilation)
    return call.emit(
        Convolution(
            input=input,
            weight=weight,
            bias=bias,
            stride=stride,
            dilation=dilation,
            groups=groups,
            algorithm=algorithm,
            allow_tf32=allow_tf32,
            padding=resolved_padding(call, padding, all_fixed(weight.shape[2:]), stride, dilation),
            padding_mode=padding_mode,
        )
    )


def resolved_padding(
    call: Call, padding: Paddings, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> tuple[tuple[int, int] | Literal["same"], ...]:
    """The argument `padding` as a `Convolution` holds it."""
    help = 'write `padding=["causal", "same"]`, say'
    call.expect(padding != "causal" or call.spatial_rank == 1, 'needs "causal" to be given for one axis', help)
    paddings = padding if isinstance(padding, tuple) else (padding,) * call.spatial_rank
    expect_one_per_axis(call, paddings)

    def resolve(axis: int) -> tuple[int, int] | Literal["same"]:
        each, overhang = paddings[axis], dilation[axis] * (kernel[axis] - 1)
        if not isinstance(each, str):
            return padding_pair(call, each)
        named = {"valid": (0, 0), "causal": (overhang, 0), "same": (overhang // 2, overhang - overhang // 2)}
        return "same" if each == "same" and stride[axis] > 1 else named[each]

    return tuple(map(resolve, range(call.spatial_rank)))
