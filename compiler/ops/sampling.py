"""`grid_sample` and `affine_grid`, expanded into arithmetic on positions and a gather."""

import functools
from typing import Literal

from cgraph.compiler.ir.graph import Value
from cgraph.compiler.ir.sizes import Size, product
from cgraph.compiler.ir.types import DType
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.cast import common_type, converted, in_compute_type
from cgraph.compiler.ops.filling import full
from cgraph.compiler.ops.indexing import Arange, TakeAlongDim
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.reduction import Reduction
from cgraph.compiler.ops.registry import operation
from cgraph.compiler.ops.shape import along_axis, reshaped, select
from cgraph.grammar.frozen import frozen

_TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}


@frozen
class _Axis:
    """One axis of the tensor that is sampled. Its `size` is a float: a number, or a scalar tensor."""

    call: Call
    size: Value | float
    align_corners: bool

    @staticmethod
    def of(call: Call, size: Size, dtype: DType, align_corners: bool) -> "_Axis":
        return _Axis(call, float(size) if isinstance(size, int) else full(call, (), size, dtype=dtype), align_corners)

    def plus(self, amount: float) -> Value | float:
        return apply(self.call, "add", self.size, amount) if isinstance(self.size, Value) else self.size + amount

    def position(self, coordinate: Value) -> Value:
        """The position, in elements, of a coordinate that runs from -1 to 1."""
        f = functools.partial(apply, self.call)
        doubled = f("mul", f("add", coordinate, 1), self.plus(-1) if self.align_corners else self.size)
        return f("div", doubled if self.align_corners else f("sub", doubled, 1), 2)

    def padded(self, position: Value, mode: str) -> Value:
        """The position that stands for one beyond the ends. With zeros for padding, that is itself."""
        f = functools.partial(apply, self.call)
        if mode == "reflection":
            edge, span = (0.0, self.plus(-1)) if self.align_corners else (0.5, self.size)
            # An axis of one element has no span, but any period serves it.
            period = f("maximum", f("mul", span, 2), 1) if isinstance(span, Value) else max(2 * span, 1)
            within = f("remainder", f("abs", f("add", position, edge)), period)
            position = f("sub", f("minimum", within, f("sub", period, within)), edge)
        return position if mode == "zeros" else f("clamp", position, 0, self.plus(-1))

    def coordinates(self, positions: Value) -> Value:
        """The inverse of `position`. A single element lies at 0."""
        f = functools.partial(apply, self.call)
        span = self.plus(-1) if self.align_corners else self.size
        least = f("maximum", span, 1) if isinstance(span, Value) else max(span, 1)
        return f("div", f("sub", f("mul", positions, 2), self.plus(-1)), least)


@operation("Indexing")
def grid_sample(
    call: Call,
    input: Value,
    grid: Value,
    mode: Literal["bilinear", "nearest", "bicubic"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool | None = None,
) -> Value:
    """Samples `[batch, channels, ...]` at the points of `grid`, whose last axis has x, y and z, each from -1 to 1."""
    call.expect_rank(input, 3, 5, "[batch, channels, ...]")
    for each in (input, grid):
        call.expect_float(each)
    f, (batch, channels, *sizes), rank = functools.partial(apply, call), input.shape, input.rank - 2
    points = grid.shape[1:-1] if grid.rank == input.rank else (1,) * rank
    call.require_shape(grid, (batch, *points, rank), "`grid` of `grid_sample`")
    # What follows has the axes [batch, channels, *taps, *points].
    grid = converted(call, grid, common_type(input.dtype, grid.dtype).compute_type)
    grid = reshaped(call, grid, (batch, *[1] * (1 + rank), *points, rank))
    places: Value | int = 0
    inside: Value | bool = True
    weights: Value | int = 1
    for k, size in enumerate(sizes):
        call.require_at_least(size, 1, f"`grid_sample` needs an element on axis {k + 2} of {input.type}")
        axis = _Axis.of(call, size, grid.dtype, bool(align_corners))
        position = axis.position(select(call, grid, -1, rank - 1 - k))
        if mode == "nearest":
            taps = f("round", axis.padded(position, padding_mode))
        else:
            position = position if mode == "bicubic" else axis.padded(position, padding_mode)
            offsets = converted(call, along_axis(call, call.emit(Arange(_TAPS[mode])), k, 2 * rank), grid.dtype)
            taps = f("add", f("floor", position), f("sub", offsets, _TAPS[mode] // 2 - 1))
            weights = f("mul", weights, _weight(call, f("abs", f("sub", position, taps)), mode))
            taps = axis.padded(taps, padding_mode) if mode == "bicubic" else taps
        real = f("logical_and", f("ge", taps, 0), f("lt", taps, axis.size))
        inside = f("logical_and", inside, real)
        place = converted(call, f("where", real, taps, 0), DType.I64)
        stride = size if isinstance(size, int) else full(call, (), size)
        places = f("add", f("mul", places, stride), place) if k else place
    assert isinstance(places, Value)
    planes = reshaped(call, input, (batch, channels, product(sizes), *[1] * (2 * rank - 1)))
    seen = call.emit(TakeAlongDim(planes, places, 2, check=False))
    terms = f("where", inside, f("mul", in_compute_type(call, seen), weights), 0)
    return converted(call, call.emit(Reduction("sum", terms, (*range(2, 2 + rank),), False)), input.dtype, lazy=True)


def _weight(call: Call, distance: Value, mode: str) -> Value:
    """The linear or cubic weight of an element at this distance from the position."""
    f = functools.partial(apply, call)
    if mode == "bilinear":
        return f("sub", 1, distance)
    near = f("add", f("mul", f("sub", f("mul", distance, 1.25), 2.25), f("mul", distance, distance)), 1)
    far = f("mul", f("mul", f("sub", distance, 1), -0.75), f("pow", f("sub", distance, 2), 2))
    return f("where", f("le", distance, 1), near, far)


@operation("Indexing")
def affine_grid(call: Call, theta: Value, size: tuple[Size, ...], align_corners: bool | None = None) -> Value:
    """The `grid` that makes `grid_sample` apply the affine maps `theta`, for a result of the given `size`."""
    call.expect_float(theta)
    call.expect(len(size) in (4, 5), f"needs a `size` of 4 or 5 axes, found {list(size)}", argument="size")
    rank = len(size) - 2
    call.require_shape(theta, (size[0], rank, rank + 1), "`theta` of `affine_grid`")
    maps = reshaped(call, in_compute_type(call, theta), (size[0], *[1] * rank, rank, rank + 1))
    grid = select(call, maps, -1, rank)
    for k, count in enumerate(size[2:]):
        positions = converted(call, along_axis(call, call.emit(Arange(count)), k, rank + 1), maps.dtype)
        coordinates = _Axis.of(call, count, maps.dtype, bool(align_corners)).coordinates(positions)
        grid = apply(call, "add", grid, apply(call, "mul", coordinates, select(call, maps, -1, rank - 1 - k)))
    return converted(call, grid, theta.dtype, lazy=True)
