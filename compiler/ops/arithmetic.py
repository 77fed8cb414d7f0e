"""Arithmetic, comparisons and logic. The language's operators call these."""

from functools import partial
from typing import Literal

import numpy as np

from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.graph import Value
from cgraph.compiler.ir.types import Array, DType, TypeName
from cgraph.compiler.kernels.cudnn_graph import CudnnExpr, Operand, Unfusable, apply, select
from cgraph.compiler.kernels.views import View
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.pointwise import Bounds, Domain, pointwise
from cgraph.compiler.ops.registry import operation


@operation("Pointwise")
def cast(call: Call, input: Value, dtype: DType | TypeName | Literal["float"], *, lazy: bool = False) -> Value:
    """Converts to `dtype`, truncating to integers. "float" is `precision`, or f32. It or `lazy` may round later."""
    if dtype == "float":
        return converted(call, input, call.default_float, lazy=True)
    return converted(call, input, DType(dtype), lazy)


@pointwise(
    "{input} + {other}", partial(apply, "add"), Domain.ANY, effect=Effect.BLENDS, cheap=True, bounds=Bounds.MONOTONIC
)
def add(input: Array, other: Array) -> Array:
    """`input + other`."""
    return np.add(input, other)


@pointwise(
    "{input} - {other}",
    partial(apply, "sub"),
    Domain.NUMBERS,
    effect=Effect.BLENDS,
    cheap=True,
    bounds=Bounds.MONOTONIC,
)
def sub(input: Array, other: Array) -> Array:
    """`input - other`."""
    return np.subtract(input, other)


@pointwise(
    "{input} * {other}",
    partial(apply, "mul"),
    Domain.ANY,
    effect=Effect.MULTIPLIES,
    cheap=True,
    bounds=Bounds.MONOTONIC,
)
def mul(input: Array, other: Array) -> Array:
    """`input * other`."""
    return np.multiply(input, other)


@pointwise("divide({input}, {other})", partial(apply, "div"), effect=Effect.MAGNIFIES)
def div(input: Array, other: Array) -> Array:
    """`input / other`."""
    return np.divide(input, other)


@pointwise("floor_divide({input}, {other})", domain=Domain.NUMBERS, effect=Effect.MAGNIFIES, bounds=Bounds.QUOTIENT)
def floor_divide(input: Array, other: Array) -> Array:
    """`input // other`. An integer divided by zero gives zero."""
    return np.floor_divide(input, other)


@pointwise("modulo({input}, {other})", domain=Domain.NUMBERS, effect=Effect.MAGNIFIES, bounds=Bounds.REMAINDER)
def remainder(input: Array, other: Array) -> Array:
    """`input % other`, with the sign of `other`. An integer modulo zero gives zero."""
    return np.remainder(input, other)


def _fused_pow(input: Operand, exponent: Operand) -> CudnnExpr:
    if exponent != 2:
        raise Unfusable("cuDNN's `pow` is used only for squares")
    return apply("mul", input, input)


@pointwise("power({input}, {exponent})", _fused_pow, Domain.NUMBERS, effect=Effect.MAGNIFIES)
def pow_(input: Array, exponent: Array) -> Array:
    """`input ** exponent`. An integer to a negative power is truncated."""
    if input.dtype.kind == "f":
        return np.power(input, exponent)
    powers = np.power(input, np.where(exponent < 0, exponent % 2, exponent))
    return np.where((exponent < 0) & (np.abs(input) != 1), 0, powers)


@pointwise("-{input}", partial(apply, "neg"), Domain.NUMBERS, effect=Effect.PICKS, cheap=True, bounds=Bounds.MONOTONIC)
def neg(input: Array) -> Array:
    """`-input`."""
    return np.negative(input)


@pointwise(
    "{input} <= 0 ? 0 - {input} : {input}", partial(apply, "abs"), Domain.NUMBERS, effect=Effect.PICKS, cheap=True
)
def abs_(input: Array) -> Array:
    """The absolute value."""
    return np.abs(input)


@pointwise("exp({input})", partial(apply, "exp"), effect=Effect.MAGNIFIES)
def exp(input: Array) -> Array:
    """The exponential."""
    return np.exp(input)


@pointwise("log({input})", partial(apply, "log"), effect=Effect.MAGNIFIES, logarithm=True)
def log(input: Array) -> Array:
    """The natural logarithm."""
    return np.log(input)


@pointwise("sqrt({input})", partial(apply, "sqrt"), effect=Effect.MAGNIFIES)
def sqrt(input: Array) -> Array:
    """The square root."""
    return np.sqrt(input)


@pointwise("log1p({input})", effect=Effect.MAGNIFIES, logarithm=True)
def log1p(input: Array) -> Array:
    """`log(1 + input)`, accurate near zero."""
    return np.log1p(input)


@pointwise("expm1({input})", effect=Effect.MAGNIFIES)
def expm1(input: Array) -> Array:
    """`exp(input) - 1`, accurate near zero."""
    return np.expm1(input)


@pointwise("whole_below({input})", domain=Domain.NUMBERS, effect=Effect.MAGNIFIES)
def floor(input: Array) -> Array:
    """Rounds down."""
    return np.floor(input) if input.dtype.kind == "f" else input


@pointwise("-whole_below(-{input})", domain=Domain.NUMBERS, effect=Effect.MAGNIFIES)
def ceil(input: Array) -> Array:
    """Rounds up."""
    return np.ceil(input) if input.dtype.kind == "f" else input


@pointwise("whole_nearest({input})", domain=Domain.NUMBERS, effect=Effect.MAGNIFIES)
def round_(input: Array) -> Array:
    """Rounds to the nearest integer, and ties to the even one."""
    return np.rint(input) if input.dtype.kind == "f" else input


def _keeping_nan(result: CudnnExpr, *operands: Operand | None) -> CudnnExpr:
    """The cuDNN expression `result`, but NaN wherever one of `operands` is.

    cuDNN does not promise that `max` and `min` pass NaN on, so a NaN operand is put back.
    """
    for operand in operands:
        if isinstance(operand, CudnnExpr):
            result = select(apply("cmp_eq", operand, operand), result, operand)
        elif isinstance(operand, View) or (operand is not None and np.isnan(operand)):
            raise Unfusable("cuDNN's `max` and `min` may drop a NaN in their other operand")
    return result


def _fused_extreme(kind: str, input: Operand, other: Operand) -> CudnnExpr:
    return _keeping_nan(apply(kind, input, other), input, other)


@pointwise(
    "minimum({input}, {other})", partial(_fused_extreme, "min"), Domain.ANY, effect=Effect.PICKS, bounds=Bounds.SELECTED
)
def minimum(input: Array, other: Array) -> Array:
    """The smaller of the two. Also takes symbolic sizes."""
    return np.minimum(input, other)


@pointwise(
    "maximum({input}, {other})", partial(_fused_extreme, "max"), Domain.ANY, effect=Effect.PICKS, bounds=Bounds.SELECTED
)
def maximum(input: Array, other: Array) -> Array:
    """The larger of the two. Also takes symbolic sizes."""
    return np.maximum(input, other)


def _clamp_template(input: str, min: str | None, max: str | None) -> str:
    raised = "maximum({input}, {min})" if min else "{input}"
    return f"minimum({raised}, {{max}})" if max else raised


def fused_clamp(input: Operand, min: Operand | None, max: Operand | None) -> Operand:
    """`clamp` as a cuDNN expression."""
    # Not cuDNN's `relu` with clips: after a large matrix product, that gives wrong results.
    raised = input if min is None else apply("max", input, min)
    result = raised if max is None else apply("min", raised, max)
    return _keeping_nan(result, input, min, max) if isinstance(result, CudnnExpr) else result


@pointwise(_clamp_template, fused_clamp, Domain.NUMBERS, effect=Effect.PICKS, bounds=Bounds.SELECTED)
def clamp(input: Array, min: Array | None = None, max: Array | None = None) -> Array:
    """Limits each element to at least `min`, and then to at most `max`."""
    raised = input if min is None else np.maximum(input, min)
    return raised if max is None else np.minimum(raised, max)


@pointwise(
    "{condition} ? {input} : {other}", select, Domain.ANY, effect=Effect.PICKS, cheap=True, bounds=Bounds.SELECTED
)
def where(condition: Array, input: Array, other: Array) -> Array:
    """`input` where `condition` holds, and `other` elsewhere."""
    return np.where(condition, input, other)


def _define_predicate(name: str, spelling: str, function: np.ufunc, cudnn: str, domain: Domain = Domain.ANY) -> None:
    """Defines a comparison or a logical operator. `spelling` is the same in the language and in CUDA C++."""

    def formula(input: Array, other: Array) -> Array:
        return np.asarray(function(input, other))

    formula.__name__, formula.__doc__ = name, f"`input {spelling} other`."
    cuda = f"{{input}} {spelling} {{other}}"
    cheap = domain is Domain.ANY
    register = pointwise(cuda, partial(apply, cudnn), domain, predicate=True, effect=Effect.BOUNDS, cheap=cheap)
    register(formula)


_define_predicate("lt", "<", np.less, "cmp_lt")
_define_predicate("le", "<=", np.less_equal, "cmp_le")
_define_predicate("gt", ">", np.greater, "cmp_gt")
_define_predicate("ge", ">=", np.greater_equal, "cmp_ge")
_define_predicate("eq", "==", np.equal, "cmp_eq")
_define_predicate("ne", "!=", np.not_equal, "cmp_neq")
_define_predicate("logical_and", "and", np.logical_and, "logical_and", Domain.BOOLEANS)
_define_predicate("logical_or", "or", np.logical_or, "logical_or", Domain.BOOLEANS)


@pointwise("!{input}", domain=Domain.BOOLEANS, predicate=True, effect=Effect.MAGNIFIES)
def logical_not(input: Array) -> Array:
    """`not input`."""
    return np.logical_not(input)


def _define_bitwise(name: str, spelling: str, function: np.ufunc) -> None:
    def formula(input: Array, other: Array) -> Array:
        return np.asarray(function(input, other))

    formula.__name__, formula.__doc__ = f"bitwise_{name}", f"The `{name}` of each bit of two integers."
    pointwise(f"{{input}} {spelling} {{other}}", domain=Domain.INTEGERS, effect=Effect.MAGNIFIES, cheap=True)(formula)


_define_bitwise("and", "&", np.bitwise_and)
_define_bitwise("or", "|", np.bitwise_or)
_define_bitwise("xor", "^", np.bitwise_xor)
