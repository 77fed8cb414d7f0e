"""Framing and overlap-add: from a signal to its overlapping frames, and back."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cgraph.compiler.ir import work
from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.graph import Arrays, Builder, Value
from cgraph.compiler.ir.sizes import Shape, Size, all_fixed, ceil_div, fixed, is_ragged, nonnegative
from cgraph.compiler.ir.traits import TakesEpilogue
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.compiler.kernels.views import View
from cgraph.compiler.kernels.writer import Index, Writer
from cgraph.compiler.lowering.context import Lowerable, LoweringContext
from cgraph.compiler.lowering.inlining import Strided
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.registry import operation
from cgraph.grammar.diagnostics import Code, Mistake
from cgraph.grammar.frozen import frozen

_FEW_TERMS = 4  # a sum of so many activations is still an activation


def expect_same_in_every_row(builder: Builder, name: str, **sizes: Size) -> None:
    """Requires arguments of the operation `name` to be at least 1, and not to follow a row's length."""
    for role, size in sizes.items():
        if is_ragged(size):
            raise Mistake(Code.LENGTHS, f"`{name}` cannot take a `{role}` that differs from row to row")
        builder.require_at_least(size, 1, f"`{name}` needs `{role}` to be at least 1, found {size}")


@frozen
class Unfold(Strided):
    """The frames of `size` elements that start `step` apart along `dimension`, each along a new last axis.

    It takes no memory: the frames overlap where they lie.
    """

    input: Value
    dimension: int
    size: Size
    step: Size

    def frames(self, length: Size) -> Size:
        """How many frames fit in an axis of that length."""
        return (length - self.size) // self.step + 1

    def infer(self, builder: Builder) -> TensorType:
        expect_same_in_every_row(builder, self.name, size=self.size, step=self.step)
        length = self.input.shape[self.dimension]
        message = f"a frame of {self.size} does not fit in axis {self.dimension} of {self.input.type}"
        builder.require_at_least(length, self.size, message)
        shape = with_item(self.input.shape, self.dimension, self.frames(length))
        return TensorType(self.input.dtype, (*shape, self.size))

    def leaves_alone(self, axis: int) -> bool:
        return axis != self.dimension

    def compute(self, arrays: Arrays) -> Array:
        frames = sliding_window_view(arrays[self.input], fixed(self.size), self.dimension)
        return frames[(*[slice(None)] * self.dimension, slice(None, None, self.step))]

    def strided(self, view: View, shape: Shape) -> View:
        stride = view.strides[self.dimension]
        strides = (*with_item(view.strides, self.dimension, stride * self.step), stride)
        return replace(view, shape=shape, strides=strides)


@operation("Spectra", only_moves=True)
def unfold(call: Call, input: Value, dimension: int, size: Size, step: Size) -> Value:
    """The frames of `size` that start `step` apart along `dimension`, each on a new last axis, as `Tensor.unfold`."""
    return call.emit(Unfold(input, call.axis(dimension, input.rank), size, step))


@frozen
class OverlapAdd(Lowerable, TakesEpilogue):
    """The sum of frames that are laid `step` apart along `dimension`: the transpose of `Unfold`.

    It gives `length` elements of that sum from `start` on, with zeros where no frame lies.
    """

    input: Value
    dimension: int
    step: Size
    length: Size
    start: int = 0

    @property
    def name(self) -> str:
        return "overlap_add"

    @property
    def takes_prologue(self) -> bool:
        return True

    @property
    def size(self) -> Size:
        """That of a frame."""
        return self.input.shape[-1]

    @property
    def effect(self) -> Effect:
        return Effect.BLENDS if nonnegative(_FEW_TERMS * self.step - self.size) else Effect.GROWS

    def infer(self, builder: Builder) -> TensorType:
        expect_same_in_every_row(builder, self.name, step=self.step)
        builder.require_at_least(self.length, 0, f"`{self.name}` needs its length `{self.length}` not to be negative")
        return TensorType(self.input.dtype, with_item(self.input.shape[:-1], self.dimension, self.length))

    def leaves_alone(self, axis: int) -> bool:
        return axis not in (self.dimension, self.input.rank - 1)

    def numpy_work(self, results: Sequence[Shape]) -> int:
        return super().numpy_work(results) + work.TAP * min(all_fixed((self.input.shape[self.dimension], self.size)))

    def compute(self, arrays: Arrays) -> Array:
        """Adds a frame at a time, or the same element of every frame at a time, whichever takes fewer turns."""
        frames = np.moveaxis(arrays[self.input], self.dimension, -2)
        step, length = all_fixed((self.step, self.length))
        strides = [step, 1]
        if frames.shape[-2] > frames.shape[-1]:
            frames, strides = frames.swapaxes(-1, -2), strides[::-1]
        total = np.zeros((*frames.shape[:-2], length), frames.dtype)
        for k in range(frames.shape[-2]):
            first = k * strides[0] - self.start
            skipped = max(ceil_div(-first, strides[1]), 0)
            places = total[..., first + skipped * strides[1] :: strides[1]]
            count = max(min(places.shape[-1], frames.shape[-1] - skipped), 0)
            places[..., :count] += frames[..., k, skipped : skipped + count]
        return np.moveaxis(total, -1, self.dimension)

    def lower(self, context: LoweringContext) -> None:
        view, axis = context.views[self.input], self.dimension

        def element(writer: Writer, index: Index) -> str:
            step, size, count = map(writer.size, (self.step, self.size, view.shape[axis]))
            place, total = writer.index(f"{index[axis]} + {writer.size(self.start)}"), writer.variable(view.dtype, "0")
            first = writer.index(f"{place} < {size} ? 0 : ({place} - {size}) / {step} + 1")
            with writer.block(f"for (Index frame = {first}; frame < {count} && frame <= {place} / {step}; ++frame)"):
                within = writer.index(f"{place} - frame * {step}")
                with writer.along(view.rank - 1 if writer.lane_axis == axis else writer.lane_axis):
                    term = writer.load(view, [*index[:axis], "frame", *index[axis + 1 :], within])
                writer.assign(total, f"{total} + {term}")
            return total

        # The summed axis lies in memory where the frames' own elements did.
        order = tuple(axis if each == view.rank - 1 else each for each in view.order if each != axis)
        output = context.allocate(context.wanted_order or order)
        # Neighbours along it can be summed together only if no frame starts or ends among them.
        aligned = all(size % 8 == 0 for size in (self.step, self.size, self.start))
        lane_axes = [each for each in range(output.rank) if each != axis or aligned]
        context.add_kernel(context.generated(output, context.epilogue.after(element), lane_axes))


@operation("Spectra")
def overlap_add(
    call: Call, input: Value, dimension: int, step: Size, length: Size | None = None, start: int = 0
) -> Value:
    """Undoes `unfold`, adding frames where they overlap. It gives `length` elements from `start` on, or all."""
    call.expect_float(input)
    call.expect_rank(input, 2, None, "frames along `dimension`, with their elements on the last axis")
    call.expect_at_least(0, start=start)
    axis = call.axis(dimension, input.rank - 1)
    if length is None:
        call.require_at_least(input.shape[axis], 1, f"`overlap_add` needs a frame on axis {axis} of {input.type}")
        length = (input.shape[axis] - 1) * step + input.shape[-1] - start
    return call.emit(OverlapAdd(input, axis, step, length, start))
