"""Transposed convolution: cuDNN's gradient of a convolution with respect to its input."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from cgraph.compiler.ir import work
from cgraph.compiler.ir.graph import Arrays, Builder, Compute, ShapeOf, Value
from cgraph.compiler.ir.initializers import Initializer
from cgraph.compiler.ir.sizes import Shape, Size, all_fixed, fixed, product
from cgraph.compiler.ir.types import Array, TensorType, expect_allocatable
from cgraph.compiler.kernels.tiled.kernel import Axis
from cgraph.compiler.kernels.tiled.stencil import Taps
from cgraph.compiler.kernels.views import View
from cgraph.compiler.kernels.writer import Index, Writer
from cgraph.compiler.lowering.alternatives import reshaped_weight
from cgraph.compiler.lowering.context import LoweringContext
from cgraph.compiler.ops.call import Call, Ints
from cgraph.compiler.ops.filters import Algorithm, Filtering, Mode, expect_one_per_axis, filter_and_bias, padding_pair
from cgraph.compiler.ops.padding import Padding
from cgraph.compiler.ops.registry import operation, with_ranks
from cgraph.compiler.ops.windows import Window, amounts
from cgraph.grammar.frozen import frozen

_PRODUCT_ELEMENTS = 1 << 18  # how many products of taps NumPy holds at a time, unless one tap has more
_MAX_PHASES = 64  # the most that a tiled or depthwise kernel is offered for
_FEWEST_FILTERS = 16  # the tensor cores take so many at once


@frozen(kw_only=True)
class TransposedConvolution(Filtering):
    """A transposed convolution, by a weight of `[channels, filters / groups, *kernel]`.

    padding: how much is cut from the start and the end of each spatial axis of the full result.
    output_padding: how much is then added at the end of each.
    """

    padding: tuple[tuple[int, int], ...]
    output_padding: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"conv_transpose{len(self.kernel)}d"

    @property
    def windows(self) -> list[Window]:
        """The window along each spatial axis, whose `before` and `after` are cut from the full result.

        Output padding can make `after` negative.
        """
        parts = zip(self.kernel, self.stride, self.dilation, self.padding, self.output_padding)
        return [Window(k, s, d, before, after - extra) for k, s, d, (before, after), extra in parts]

    def reads_no_padding(self, axis: int) -> bool:
        window = self.windows[axis - 2]
        return min(fixed(window.before), fixed(window.after)) >= window.reach - window.stride

    def shape(self, windows: list[Window], input: Shape) -> Shape:
        """The result's shape for an input of this shape, under these windows."""
        sizes = ((n - 1) * w.stride + w.reach - w.before - w.after for n, w in zip(input[2:], windows))
        return (input[0], self.weight.shape[1] * self.groups, *sizes)

    def infer(self, builder: Builder) -> TensorType:
        shape = self.shape(self.windows, self.input.shape)
        for axis in range(2, len(shape)):
            message = f"`{self.name}` gives nothing on axis {axis} of {self.input.type}"
            builder.require_at_least(self.input.shape[axis], 1, message)
            builder.require_at_least(shape[axis], 1, message)
        return TensorType(self.input.dtype, shape)

    def multiply_adds(self, result: Shape) -> Size:
        return product((*self.input.shape, *self.weight.shape[1:]))

    def leaves_alone(self, axis: int) -> bool:
        return axis == 0 or (not self.mixes_everywhere(axis) and self.windows[axis - 2].is_point)

    def numpy_work(self, results: Sequence[Shape]) -> int:
        uncropped = work.padded_elements(results[0], [window.margins for window in self.windows])
        return super().numpy_work(results) + uncropped + math.prod(self.kernel) * work.TAP

    def prepare(self, shape_of: ShapeOf) -> Compute:
        """Adds each tap's product with the input to its strided places in the full result, and then crops that."""
        shape, windows, taps = shape_of(self.input), self.windows, math.prod(self.kernel)
        batch, out, *sizes = all_fixed(self.shape([replace(w, before=0, after=0) for w in windows], shape))
        expect_allocatable((out, batch, *sizes))
        cut = Padding([(-before, -after) for before, after in amounts(windows, len(shape))])
        crop, channels = cut.prepare((batch, out, *sizes)), shape[1] // self.groups
        along_each_axis = [
            [slice(start, start + (n - 1) * w.stride + 1, w.stride) for start in range(0, w.reach, w.dilation)]
            for w, n in zip(windows, shape[2:])
        ]
        at_once = max(_PRODUCT_ELEMENTS // (out * batch * math.prod(shape[2:])), 1)

        def compute(arrays: Arrays) -> Array:
            columns = arrays[self.input].swapaxes(0, 1).reshape(self.groups, channels, -1)
            weight = arrays[self.weight].reshape(self.groups, channels, -1, taps)
            full = np.zeros((out, batch, *sizes), columns.dtype)
            places = itertools.product(*along_each_axis)
            for first in range(0, taps, at_once):
                filters = np.ascontiguousarray(weight[..., first : first + at_once]).reshape(self.groups, channels, -1)
                products = (filters.swapaxes(1, 2) @ columns).reshape(out, -1, batch, *shape[2:])
                for each, place in zip(products.swapaxes(0, 1), places):
                    target = full[slice(None), slice(None), *place]
                    target += each
            return self.biased(crop(full.swapaxes(0, 1)), arrays)

        return compute

    def lower(self, context: LoweringContext) -> None:
        """Offers cuDNN's `conv_dgrad`, with its padding or cropped afterwards, a tiled kernel, and a direct one."""
        input, weight, windows = context.views[self.input], context.views[self.weight], self.windows

        def direct(writer: Writer, index: Index) -> str:
            """One output element as a plain sum over taps and channels: the fallback that always works."""
            channels, filters = fixed(weight.shape[0]) // self.groups, fixed(weight.shape[1])
            first = "0" if self.groups == 1 else writer.index(f"{index[1]} / {filters} * {channels}")
            filter = index[1] if self.groups == 1 else writer.index(f"{index[1]} % {filters}")
            total = writer.variable(input.dtype, "0")
            writer.allow_for(*(window.extent for window in windows))
            with writer.loops(self.kernel) as taps:
                at = [
                    writer.index(f"{i} + {w.before} - {tap} * {w.dilation}")
                    for i, w, tap in zip(index[2:], windows, taps)
                ]
                lands = " && ".join(f"{i} % {w.stride} == 0" for i, w in zip(at, windows))
                at = [writer.index(f"{i} / {w.stride}") for i, w in zip(at, windows)]
                with writer.block(f"if ({lands} && {writer.inside(at, input.shape[2:])})"), writer.loop(channels) as k:
                    channel = writer.index(f"{first} + {k}")
                    with writer.along(None):
                        value = writer.load(input, [index[0], channel, *at])
                    writer.assign(total, f"{total} + {value} * {writer.load(weight, [channel, filter, *taps])}")
            return total

        def cropped(full: View) -> View:
            for axis, window in enumerate(windows, start=2):
                full = full.slice(axis, window.before, context.result.shape[axis])
            return full

        if any(window.is_vast for window in windows):
            return self.add_kernel(context, [], direct, weight, None)
        forms = []
        # The convolution whose gradient this is ignores a last, partial stride of its input, but no more.
        if all(-fixed(window.after) < window.stride for window in windows):
            within = [replace(window, after=max(fixed(window.after), 0)) for window in windows]
            forms += self.form(context, "conv_dgrad", lambda alternative: input, within)
            uncut = [replace(window, before=0, after=min(fixed(window.after), 0)) for window in windows]
            if uncut != windows:
                plain = [replace(window, after=0) for window in uncut]
                crop = self.shape(uncut, input.shape), cropped
                forms += self.form(context, "conv_dgrad", lambda alternative: input, plain, " without padding", crop)
        no_fusion_reason = "after a strided transpose, cuDNN takes seconds to fuse it and then runs no faster"
        shuffles = self._shuffles(weight)
        is_phased = math.prod(self.stride) <= _MAX_PHASES * math.prod(shuffles)
        axes = list(map(_phased, windows, shuffles)) if is_phased else None
        filters = _as_filters(weight, self.groups, shuffles) if is_phased else weight
        self.add_kernel(context, forms, direct, filters, axes, no_fusion_reason if max(self.stride) > 1 else None)

    def _shuffles(self, weight: View) -> list[int]:
        """For each axis, how many neighbouring outputs to compute as filters of one position.

        That makes up for too few filters or too many phases. They must read the same inputs, or a NaN would spread.
        """
        pays = fixed(weight.shape[1]) < _FEWEST_FILTERS or math.prod(self.stride) > _MAX_PHASES
        allowed = pays and self.groups == 1
        return [math.gcd(w.kernel, w.stride) if allowed and w.dilation == 1 else 1 for w in self.windows]


def _as_filters(weight: View, groups: int, shuffles: Sequence[int]) -> View:
    """The weight as that of an ordinary convolution, flipped, and with the shuffled outputs among its filters."""
    channels, filters, *kernel = all_fixed(weight.shape)
    taps = [size // shuffle for size, shuffle in zip(kernel, shuffles)]
    split = reshaped_weight(weight, (groups, channels // groups, filters, *itertools.chain(*zip(taps, shuffles))))
    outer, inner = range(3, split.rank, 2), range(4, split.rank, 2)
    arranged = functools.reduce(View.flip, outer, split).permute((0, *inner, 2, 1, *outer))
    return reshaped_weight(arranged, (groups * math.prod(shuffles) * filters, channels // groups, *taps))


def _phased(window: Window, shuffle: int) -> Axis:
    """One axis as our own kernels take it: split into a phase for each `shuffle` positions within the stride.

    Outputs that are a stride apart are an ordinary convolution, by some of the flipped filter's taps.
    """
    before, crop = divmod(fixed(window.before), shuffle)
    window = replace(window, kernel=window.kernel // shuffle, stride=window.stride // shuffle)
    phases = []
    for first in range(window.stride):
        places = (first + before - window.reach + 1 + tap * window.dilation for tap in range(window.kernel))
        phases.append([(tap, place // window.stride) for tap, place in enumerate(places) if place % window.stride == 0])
    least = min(offset for phase in phases for _, offset in phase)
    taps = Taps(1, tuple(tuple((tap, offset - least) for tap, offset in phase) for phase in phases))
    return Axis(taps, -least, shuffle=shuffle, crop=crop)


@operation("Convolution", *with_ranks("conv_transpose"), aliases={"out_channels": "out"})
def conv_transpose(
    call: Call,
    input: Value,
    out: int | None = None,
    kernel_size: Ints | None = None,
    stride: Ints = 1,
    padding: int | tuple[Ints, ...] = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    bias: bool | Value | None = True,
    dilation: Ints = 1,
    padding_mode: Literal["zeros"] = "zeros",
    mode: Mode = "cross_correlation",
    algorithm: Algorithm = "auto",
    *,
    allow_tf32: bool = True,
    weight: Value | None = None,
    name: str | None = None,
    init: Initializer | None = None,
) -> Value:
    """Transposed convolution of `[batch, channels, ...]` to `out` channels. Weights: `weight`, `bias`."""
    weight, bias = filter_and_bias(call, input, out, kernel_size, groups, weight, bias, mode, name, init, True)
    stride, dilation = call.per_axis("stride", stride), call.per_axis("dilation", dilation)
    output_padding = call.per_axis("output_padding", output_padding, least=0)
    fits = all(extra < max(steps) for extra, *steps in zip(output_padding, stride, dilation))
    complaint = f"needs `output_padding` below its stride or dilation, found {list(output_padding)}"
    call.expect(fits, complaint, argument="output_padding")
    paddings = padding if isinstance(padding, tuple) else (padding,) * call.spatial_rank
    expect_one_per_axis(call, paddings)
    return call.emit(
        TransposedConvolution(
            input=input,
            weight=weight,
            bias=bias,
            stride=stride,
            dilation=dilation,
            groups=groups,
            algorithm=algorithm,
            allow_tf32=allow_tf32,
            padding=tuple(padding_pair(call, each) for each in paddings),
            output_padding=output_padding,
        )
    )
