"""Arithmetic that ONNX and PyTorch both have, and that the language spells with several operations."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from cgraph.compiler.importers.builder import ProgramBuilder, Tensor
from cgraph.compiler.importers.moves import cast, collapsed
from cgraph.compiler.importers.refusals import expect, refusal
from cgraph.compiler.ir.sizes import Size, Symbolic, nonnegative, product
from cgraph.compiler.ir.trees import leaves, replace_leaves, with_item
from cgraph.compiler.ir.types import DType, Number, as_element
from cgraph.compiler.ir.work import ARITHMETIC

_MAX_SIZES = 1 << 12
# A factor counts as a fraction with a denominator up to `_FINEST`, if they agree at every size below `_LEAST_EXACT`.
_FINEST, _LEAST_EXACT, _MOST_TRIED = 1 << 10, 1 << 14, 1 << 22


def in_full_width(function: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator for a function of several operations: it works on halves in f32, and rounds only its result.

    That is what one kernel would do. The first tensor among the positional arguments gives the result's type.
    """

    @functools.wraps(function)
    def widened(*arguments: Any, **keywords: Any) -> Any:
        dtype = next(leaves(arguments, Tensor)).dtype
        if not dtype.is_half:
            return function(*arguments, **keywords)
        result = function(
            *replace_leaves(arguments, Tensor, lambda each: cast(each, each.dtype.compute_type)), **keywords
        )
        return [cast(each, dtype) for each in result] if isinstance(result, list) else cast(result, dtype)

    return widened


def size_of(x: Tensor, role: str) -> Size:
    """The one integer in a constant tensor."""
    (size,) = sizes_in(x, role)
    return size


def sizes_in(given: Tensor | Sequence[int], role: str) -> tuple[Size, ...]:
    """The integers in a tensor, which must not depend on the inputs' values. A refusal calls them by their `role`."""
    if not isinstance(given, Tensor):
        return tuple(given)
    if given.known is None:
        raise refusal(f"{role} must follow from constants and from plain arithmetic on shapes")
    expect(given.dtype.is_integer, f"{role} must be integers, found {given}")
    expect(given.known.size <= _MAX_SIZES, f"{role} may have {_MAX_SIZES} elements at most, found {given}")
    return tuple(given.known.reshape(-1).tolist())


def scaled(x: Tensor, factor: Number) -> Tensor:
    return x if factor == 1 else x * factor


def element_for(x: Tensor, value: Tensor | Number | Size) -> Tensor | Number | Size:
    """The value in the type of `x`, unless that is a float: a float among integers would round them all to floats."""
    if x.dtype.is_float or not isinstance(value, Tensor | Number):
        return value
    return cast(value, x.dtype) if isinstance(value, Tensor) else as_element(value, x.dtype)


def sign(x: Tensor) -> Tensor:
    return x.pipe("gt", 0).pipe("where", 1, x.pipe("lt", 0).pipe("where", -1, x))


def truncated(x: Tensor) -> Tensor:
    return x.pipe("lt", 0).pipe("where", x.pipe("ceil"), x.pipe("floor"))


def _scaled_size(builder: ProgramBuilder, size: Size, factor: float) -> Size | None:
    """`int(size * factor)` as f32 gives it, if a size can say that: one of a fraction, up to where the two part."""
    if not (0 < factor < _LEAST_EXACT and nonnegative(size)):
        return None
    builder.budget.spend(work=ARITHMETIC * _MOST_TRIED)
    fraction, sizes = Fraction(factor).limit_denominator(_FINEST), np.arange(_MOST_TRIED)
    exact = (
        np.floor(sizes.astype(np.float32) * np.float32(factor)) == sizes * fraction.numerator // fraction.denominator
    )
    if (limit := _MOST_TRIED if exact.all() else int(exact.argmin())) < _LEAST_EXACT:
        return None
    builder.require(size, most=limit - 1, reason=f"beyond that, rounding would decide the size times {factor:g}")
    return size * fraction.numerator // fraction.denominator


def as_integers(x: Tensor, dtype: DType) -> Tensor:
    """Casts to an integer type. A dynamic size that was scaled by a float, such as 1.1, stays a size if it can."""
    result, made = cast(x, dtype), x.statement
    made = made.arguments[0].statement if made and made.operation == "floor" else made
    if result.known is None and made and made.operation == "mul" and x.dtype == DType.F32 and product(x.shape) == 1:
        fills = [each.fill if isinstance(each, Tensor) else each for each in made.arguments]
        for size, factor in (fills, fills[::-1]):
            if not (isinstance(size, Symbolic) and isinstance(factor, float)):
                continue
            if (scaled := _scaled_size(x.builder, size, factor)) is not None:
                return cast(x.builder.sizes(scaled).pipe("reshape", x.shape), dtype)
    return result


def truncated_quotient(a: Tensor, b: Tensor) -> Tensor:
    """`a / b` rounded towards zero, as in C. It never negates `a`, since the least integer has no opposite."""
    if a.dtype.is_float or b.dtype.is_float:
        return truncated(a / b)
    # A divisor of known sign needs no comparison, so these forms also fold on symbolic sizes.
    if b.pipe("ge", 0).fill is True:
        if a.pipe("ge", 0).fill is True:
            return a.pipe("floor_divide", b)
        return a.pipe("relu").pipe("floor_divide", b) + (a.pipe("minimum", 0) + (b - 1)).pipe("floor_divide", b)
    if (-b).pipe("gt", 0).fill is True:
        return -truncated_quotient(a, -b)
    below = a.pipe("floor_divide", b)
    return below + below.pipe("lt", 0).pipe("logical_and", a.pipe("remainder", b).pipe("ne", 0))


def truncated_remainder(a: Tensor, b: Tensor) -> Tensor:
    """The remainder that has the sign of `a`, as C's `fmod` gives."""
    if not (a.dtype.is_float or b.dtype.is_float):
        return a - truncated_quotient(a, b) * b
    rest = a.pipe("abs").pipe("remainder", b.pipe("abs"))
    return a.pipe("lt", 0).pipe("where", -rest, rest)


def reversed_order(x: Tensor) -> Tensor:
    """Makes the smallest element the largest. It undoes itself, and no integer overflows."""
    if x.dtype.is_float:
        return -x
    return x.pipe("logical_not") if x.dtype == DType.BOOL else x.builder.call("sub", -1, x)


def reduced(x: Tensor, kind: str, axes: Sequence[int], keepdim: bool) -> Tensor:
    """Reduces over `axes`, or not at all if there are none. `kind` is "sum", "mean", "amax", "amin" or "logsumexp"."""
    if not axes:
        return x
    if kind == "amin":
        return reversed_order(reduced(reversed_order(x), "amax", axes, keepdim))
    if kind in ("amax", "logsumexp") and any(x.shape[axis] == 0 for axis in axes):
        expect(x.dtype.is_float or x.dtype == DType.BOOL, "an empty set of integers has no largest")
        shape = x.shape
        for axis in axes:
            shape = with_item(shape, axis, 1)
        x = x.builder.full(shape, -math.inf if x.dtype.is_float else False, x.dtype)
    return x.pipe(kind, dim=collapsed(axes), keepdim=keepdim)


def progression(start: Tensor, stop: Tensor, step: Tensor, dtype: DType) -> Tensor:
    """The numbers from `start` to before `stop`, as `arange` gives them. The three are scalars of one type."""
    expect(step.fill != 0, "the step is zero")
    role = "the length of a range"
    if start.dtype.is_float:
        count = cast(((stop - start) / step).pipe("ceil"), DType.I64)
    else:  # as sizes, whose difference cannot overflow
        first, last, stride = (size_of(each, role) for each in (start, stop, step))
        count = start.builder.sizes(-((first - last) // stride))
    positions = start.builder.call("arange", size_of(count.pipe("relu"), role))
    positions = cast(positions, start.dtype)
    positions = positions if step.fill == 1 else positions * step
    return cast(positions if start.fill == 0 else positions + start, dtype)
