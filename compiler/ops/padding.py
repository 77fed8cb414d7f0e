"""Padding, for `pad` and for the convolutions that need it done first."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from cgraph.compiler.ir import work
from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.fusion import is_light
from cgraph.compiler.ir.graph import Builder, Compute, Order, ShapeOf, Value
from cgraph.compiler.ir.sizes import Shape, Size, all_fixed, fixed
from cgraph.compiler.ir.traits import TakesEpilogue
from cgraph.compiler.ir.types import Array, DType, Number, TensorType, expect_allocatable
from cgraph.compiler.kernels.loops import Element, copy_kernel
from cgraph.compiler.kernels.views import View
from cgraph.compiler.kernels.writer import Computed, Index, Writer, c_literal, grain
from cgraph.compiler.lowering.context import Lowerable, LoweringContext, Prologue, Seam, reads_in_parts
from cgraph.compiler.lowering.inlining import computed, store_or_inline
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.registry import operation
from cgraph.grammar.diagnostics import Code
from cgraph.grammar.frozen import frozen


@frozen
class Padding:
    """How to pad a tensor, in NumPy and in CUDA.

    amounts: how much goes before and after each axis. A negative amount crops.
    mode: "constant", "reflect", "replicate" or "circular".
    value: what constant padding is filled with.
    """

    amounts: Sequence[tuple[Size, Size]]
    mode: str = "constant"
    value: Number = 0

    @property
    def untouched_axes(self) -> list[int]:
        return [axis for axis, pair in enumerate(self.amounts) if pair == (0, 0)]

    def grains(self, shape: Shape) -> dict[int, int]:
        """For each padded axis, how many lanes are either all padding or all not, and in their order."""
        pairs = ((axis, pair) for axis, pair in enumerate(self.amounts) if pair != (0, 0))
        return {axis: grain(pair[0], shape[axis]) if self.mode == "constant" else 1 for axis, pair in pairs}

    def shape(self, shape: Shape) -> Shape:
        return tuple(before + size + after for size, (before, after) in zip(shape, self.amounts, strict=True))

    def check(self, builder: Builder, type: TensorType) -> None:
        """Requires that the amounts suit a tensor of this type: a reflection must be shorter than its axis, say."""
        for axis, (size, pair) in enumerate(zip(type.shape, self.amounts)):
            message = f"{self.mode} padding by {list(pair)} does not fit axis {axis} of {type}"
            builder.require_at_least(size + sum(pair), 0, message)
            for amount in (amount for amount in pair if amount != 0):
                builder.require_at_least(size, -amount, message)
                if self.mode != "constant":
                    least = {"reflect": amount + 1, "replicate": 1, "circular": amount}[self.mode]
                    builder.require_at_least(size, least, message)
                if self.mode == "circular":
                    builder.require_at_least(amount, 0, "circular padding cannot be negative")

    def compute(self, array: Array) -> Array:
        return self.prepare(array.shape)(array)

    def prepare(self, shape: tuple[int, ...]) -> Callable[[Array], Array]:
        """A function that pads arrays of this shape, and then crops them. `np.pad` is slow to start."""
        pairs = [(fixed(before), fixed(after)) for before, after in self.amounts]
        widths = [(max(before, 0), max(after, 0)) for before, after in pairs]
        whole = [before + size + after for size, (before, after) in zip(shape, widths)]
        inside = tuple(slice(before, before + size) for size, (before, _) in zip(shape, widths))
        kept = tuple(slice(max(-before, 0), size + min(after, 0)) for size, (before, after) in zip(whole, pairs))
        if not any(map(any, widths)):
            return lambda array: array[kept]
        expect_allocatable(whole)
        ends = [] if self.mode == "constant" else self._ends(shape, widths)

        def padded(array: Array) -> Array:
            result = np.empty(whole, array.dtype)
            result.fill(self.value)
            result[inside] = array
            for places, sources in ends:
                result[places] = result[sources]
            return result[kept]

        return padded

    def _ends(self, shape: tuple[int, ...], widths: Sequence[tuple[int, int]]) -> list[tuple[Any, Any]]:
        """For each padded axis, the index of its padding within the result, and of the elements that this repeats."""
        ends = []
        for axis, (size, (before, after)) in enumerate(zip(shape, widths)):
            if before or after:
                places = np.concatenate([np.arange(-before, 0), np.arange(size, size + after)])
                if self.mode == "reflect":
                    sources = np.abs((places + size - 1) % max(2 * size - 2, 1) - (size - 1))
                else:
                    sources = places % size if self.mode == "circular" else places.clip(0, size - 1)
                outer = (slice(None),) * axis
                ends.append(((*outer, before + places), (*outer, before + sources)))
        return ends

    def element(self, view: View) -> Element:
        """What writes the CUDA that reads one element of the padded `view`."""

        def write(writer: Writer, index: Index) -> str:
            source = list(index)
            padded = [axis for axis in range(view.rank) if axis not in self.untouched_axes]
            for axis in padded:
                position = f"{index[axis]} - {writer.size(self.amounts[axis][0])}"
                if self.mode != "constant":
                    position = f"pad_{self.mode}({position}, {writer.size(view.shape[axis])})"
                source[axis] = writer.index(position)
            if self.mode != "constant":
                return writer.load(view, source)
            result = writer.variable(view.dtype, c_literal(self.value, view.dtype))
            inside = writer.inside([source[axis] for axis in padded], tuple(view.shape[axis] for axis in padded))
            with writer.block(f"if ({inside})"):
                writer.assign(result, writer.load(view, source))
            return result

        return write


@frozen
class Pad(Lowerable, TakesEpilogue):
    """Pads a tensor. As in PyTorch, `pad` lists the amounts before and after each axis, starting with the last."""

    input: Value
    pad: tuple[Size, ...]
    mode: str = "constant"
    value: Number = 0

    effect = Effect.PICKS

    @property
    def takes_prologue(self) -> bool:
        return True

    @property
    def inlines_in_epilogue(self) -> bool:
        return True

    @property
    def padding(self) -> Padding:
        pairs = list(zip(self.pad[::2], self.pad[1::2]))
        return Padding([(0, 0)] * (self.input.rank - len(pairs)) + pairs[::-1], self.mode, self.value)

    @property
    def numbers(self) -> Sequence[Number]:
        return [self.value]

    def without_padding(self, *axes: int) -> "Pad":
        pairs = [(0, 0) if axis in axes else pair for axis, pair in enumerate(self.padding.amounts)]
        return replace(self, pad=tuple(amount for pair in reversed(pairs) for amount in pair))

    def infer(self, builder: Builder) -> TensorType:
        self.padding.check(builder, self.input.type)
        return TensorType(self.input.dtype, self.padding.shape(self.input.shape))

    def leaves_alone(self, axis: int) -> bool:
        return axis in self.padding.untouched_axes

    def numpy_work(self, results: Sequence[Shape]) -> int:
        margins = [all_fixed(pair) for pair in self.padding.amounts]
        return work.ARITHMETIC * work.padded_elements(self.input.shape, margins)

    def prepare(self, shape_of: ShapeOf) -> Compute:
        padded = self.padding.prepare(shape_of(self.input))
        return lambda arrays: padded(arrays[self.input])

    def lower(self, context: LoweringContext) -> None:
        """Leaves the padding to its readers if it can. A convolution takes it along one axis, as a seam."""
        view, padding, user = context.views[self.input], self.padding, context.only_user
        grains = padding.grains(view.shape)
        result = computed(context, context.epilogue.after(padding.element(view)), context.like(view), grains)
        output, axis = context.allocate_like(view), min(grains, default=0)
        is_plain = len(context.nodes) == len(grains) == 1 and not self.value and not isinstance(view.buffer, Computed)
        if is_plain and axis > 1 and user and reads_in_parts(user, self, axis) and is_light(user):
            seam = Seam(axis, -padding.amounts[axis][0], self.mode)
            context.prologues[user] = Prologue(context.nodes, [view], (copy_kernel(result, output),), seam)
        else:
            store_or_inline(context, result, output)

    def operand_order(self, wanted: Order | None) -> Order | None:
        return wanted


def pad_axis(builder: Builder, input: Value, axis: int, before: Size, after: Size, value: Number = 0) -> Value:
    """Pads one axis with a constant. It emits nothing if both amounts are 0."""
    amounts = (*(0, 0) * (input.rank - 1 - axis), before, after)
    return builder.emit(Pad(input, amounts, value=value)) if any(amounts) else input


@operation("Shape")
def pad(
    call: Call,
    input: Value,
    pad: tuple[Size, ...],
    mode: Literal["constant", "reflect", "replicate", "circular"] = "constant",
    value: float | bool | None = None,
) -> Value:
    """Pads or crops. `pad` lists the amounts before and after each axis, last axis first; negative ones crop."""
    fits = len(pad) % 2 == 0 and len(pad) <= 2 * input.rank
    call.expect(fits, f"needs two amounts for each padded axis of {input.type}, found {list(pad)}")
    call.expect(mode == "constant" or not value, f'takes no `value` in the mode "{mode}"', argument="value")
    return call.emit(Pad(input, pad, mode, fill_for(call, input.type, value or 0)))


def fill_for(call: Call, type: TensorType, value: Number) -> Number:
    """`value` as the kind of number that a tensor of `type` holds. It must be in an integer type's range."""
    if type.dtype.is_float:
        return float(value)
    limit = 1 << 8 * type.dtype.bytes - 1
    call.expect(-limit <= value < limit, f"cannot fill {type} with {value}", code=Code.DTYPE)
    return bool(value) if type.dtype == DType.BOOL else int(value)
