"""Resizing by nearest-neighbour, linear or cubic interpolation."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

import numpy as np

from cgraph.compiler.ir import work
from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.graph import Arrays, Builder, Order, Value
from cgraph.compiler.ir.sizes import Shape, Size, all_fixed, fixed
from cgraph.compiler.ir.traits import TakesEpilogue
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.compiler.kernels.writer import Index, Writer
from cgraph.compiler.lowering.context import Lowerable, LoweringContext
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.registry import operation
from cgraph.grammar.diagnostics import Code
from cgraph.grammar.frozen import frozen

Mode = Literal["nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic"]
_RANKS = {"linear": 3, "bilinear": 4, "bicubic": 4, "trilinear": 5}
_MAX_FACTOR = 1 << 30
_TRIED_SIZES = 1 << 16  # how many sizes `is_exact` tests a factor on


@frozen
class Interpolate(Lowerable, TakesEpilogue):
    """Resizes the spatial axes of `[batch, channels, ...]`. It has a `size` or a `scale_factor` for each."""

    input: Value
    size: Shape | None = None
    scale_factor: tuple[float, ...] | None = None
    mode: str = "nearest"
    align_corners: bool = False

    effect = Effect.BLENDS

    @property
    def taps(self) -> range:
        """The offsets of the elements that are read along an axis, from the one at or before a position."""
        if self.mode == "bicubic":
            return range(-1, 3)
        return range(2) if self.mode in _RANKS else range(1)

    @property
    def _nearest_offset(self) -> float:
        """What a nearest mode adds to an output position before scaling it."""
        return 0.5 if self.mode == "nearest-exact" else 0.0

    def factor(self, axis: int) -> float | None:
        """The scale factor that maps output positions to the input, or `None` if the ratio of the sizes does."""
        return self.scale_factor[axis - 2] if self.scale_factor and not self.align_corners else None

    def repeats(self, axis: int) -> int | None:
        """How many times each element is repeated along an axis, if that is all that happens there."""
        factor = self.scale_factor[axis - 2] if self.scale_factor else None
        return int(factor) if factor and factor % 1 == 0 and (len(self.taps) == 1 or factor == 1) else None

    def resized(self, axis: int, size: Size) -> Size:
        """The output's size along an axis on which the input has `size`."""
        if not self.scale_factor:
            return (self.size or ())[axis - 2]
        factor = self.scale_factor[axis - 2]
        if isinstance(self.input.shape[axis], int):
            return math.floor(fixed(size) * factor)
        return size * as_fraction(factor).numerator // as_fraction(factor).denominator

    def infer(self, builder: Builder) -> TensorType:
        shape = list(self.input.shape)
        for axis in range(2, len(shape)):
            shape[axis] = self.resized(axis, shape[axis])
            for size in (self.input.shape[axis], shape[axis]):
                builder.require_at_least(size, 1, f"`interpolate` gives nothing on axis {axis} of {self.input.type}")
        return TensorType(self.input.dtype, tuple(shape))

    def leaves_alone(self, axis: int) -> bool:
        return axis < 2 or self.repeats(axis) == 1

    def numpy_work(self, results: Sequence[Shape]) -> int:
        largest = map(max, all_fixed(self.input.shape), all_fixed(results[0]))  # it resizes an axis at a time
        return work.ARITHMETIC * math.prod(largest) * len(self.taps)

    def compute(self, arrays: Arrays) -> Array:
        result = arrays[self.input]
        for axis in range(2, result.ndim):
            size = result.shape[axis]
            places = self._places(axis, size, fixed(self.resized(axis, size)))
            if len(self.taps) == 1 or self.repeats(axis):
                result = result.take(places.astype(int), axis, mode="clip")
                continue
            sources = [np.floor(places).astype(int) + tap for tap in self.taps]
            weights = (self._weight(np.abs(places - each)).astype(result.dtype) for each in sources)
            shaped = (weight.reshape(-1, *[1] * (result.ndim - axis - 1)) for weight in weights)
            result = np.sum([result.take(each, axis, mode="clip") * weight for each, weight in zip(sources, shaped)], 0)
        return result

    def _places(self, axis: int, size: int, count: int) -> Array:
        """The position in the input of each of `count` outputs along an axis of `size`."""
        positions, factor = np.arange(count), self.factor(axis)
        if repeats := self.repeats(axis):
            return positions // repeats
        if self.align_corners:
            return positions * ((size - 1) / max(count - 1, 1))
        step = 1 / factor if factor and count != size else size / count
        if len(self.taps) > 1:
            return (positions + 0.5) * step - 0.5
        # PyTorch finds the nearest element in f32, and its rounding decides the ties.
        return np.multiply(positions + self._nearest_offset, step, dtype=np.float32)

    def _place(self, writer: Writer, axis: int, position: str, size: str, count: str) -> str:
        """`_places` as a CUDA expression, for one output position."""
        factor, own = self.factor(axis), f"double({size}) / {count}"
        if repeats := self.repeats(axis):
            return f"{position} / {repeats}"
        if self.align_corners:
            return f"{position} * (({size} - 1.0) / maximum<Index>({count} - 1, 1))"
        step = writer.real(f"{count} != {size} ? {1 / factor!r} : {own}" if factor else own)
        if len(self.taps) > 1:
            return f"({position} + 0.5) * {step} - 0.5"
        return f"float({position} + {self._nearest_offset}) * float({step})"

    def _weight(self, distance: Array) -> Array:
        """The linear or cubic weight of an element at this distance from the position."""
        if self.mode != "bicubic":
            return np.asarray(1 - distance)
        near, far = (1.25 * distance - 2.25) * distance**2 + 1, -0.75 * (distance - 1) * (distance - 2) ** 2
        return np.where(distance <= 1, near, far)

    def lower(self, context: LoweringContext) -> None:
        view, dtype = context.views[self.input], self.input.dtype
        counts = (1 if self.repeats(axis) else len(self.taps) for axis in range(2, view.rank))
        taps = (1, 1, *counts)

        def element(writer: Writer, index: Index) -> str:
            sizes, source, weights = [writer.size(size) for size in view.shape], list(index), []
            places = {
                axis: self._place(writer, axis, index[axis], sizes[axis], writer.size(context.result.shape[axis]))
                for axis in range(2, view.rank)
            }
            total = writer.variable(dtype, "0")
            with writer.loops(taps) as tap:
                for axis, place in places.items():
                    if taps[axis] > 1:
                        exact = writer.real(place)
                        place = writer.index(f"Index(floor({exact})) + {tap[axis]} + {self.taps.start}")
                        distance = f"{dtype.compute_type.c_type}(fabs({exact} - {place}))"
                        weights.append(f"{'cubic_weight' if self.mode == 'bicubic' else '1 - '}({distance})")
                    source[axis] = writer.index(f"pad_replicate(Index({place}), {sizes[axis]})")
                term = " * ".join([*(f"({weight})" for weight in weights), writer.load(view, source)])
                writer.assign(total, f"{total} + {term}" if weights else term)
            return total

        context.add_kernel(context.generated(context.allocate_like(view), context.epilogue.after(element), [0, 1]))

    def operand_order(self, wanted: Order | None) -> Order | None:
        return wanted


@operation("Shape")
def interpolate(
    call: Call,
    input: Value,
    size: Size | tuple[Size, ...] | None = None,
    scale_factor: float | tuple[float, ...] | None = None,
    mode: Mode = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Value:
    """Resizes the spatial axes of `[batch, channels, ...]`, to a `size` or by a `scale_factor`."""
    rank = _RANKS.get(mode)
    call.expect_rank(input, rank or 3, rank, f'[batch, channels, ...] in the mode "{mode}"')
    call.expect_float(input)
    has_one = (size is None) != (scale_factor is None)
    call.expect(has_one, "needs `size` or `scale_factor`", code=Code.ARGUMENTS, argument="size")
    call.expect(rank is not None or not align_corners, f'cannot align the corners in the mode "{mode}"')
    axes = input.rank - 2
    sizes = size if isinstance(size, tuple | None) else (size,) * axes
    factors = scale_factor if isinstance(scale_factor, tuple | None) else (scale_factor,) * axes
    call.expect(len(sizes or factors or ()) == axes, f"needs one value for each of the last {axes} axes")
    for factor, extent in zip(factors or (), input.shape[2:]):
        call.expect(0 < factor <= _MAX_FACTOR, f"cannot scale by {factor}")
        complaint = f"cannot scale the symbolic size `{extent}` by {factor} exactly as PyTorch rounds it"
        call.expect(isinstance(extent, int) or is_exact(factor), complaint, "give `size`", Code.SYMBOLIC)
    op = Interpolate(input, sizes, factors, mode, bool(align_corners))
    if recompute_scale_factor:
        op = Interpolate(input, op.infer(call).shape[2:], None, mode, op.align_corners)
    return call.emit(op)


def is_exact(factor: float) -> bool:
    """Whether a size times `factor`, rounded down, is what integer arithmetic gives. 100 * 0.29 is not."""
    sizes, fraction = np.arange(_TRIED_SIZES), as_fraction(factor)
    return np.array_equal(np.floor(sizes * float(factor)), sizes * fraction.numerator // fraction.denominator)


def as_fraction(factor: float) -> Fraction:
    """A scale factor as a ratio of small integers, which can scale a symbolic size."""
    return Fraction(factor).limit_denominator(_TRIED_SIZES // 4)
