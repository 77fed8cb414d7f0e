"""ONNX's pointwise operators and reductions."""

import functools
import math
from dataclasses import replace

import numpy as np

from cgraph.compiler.importers import maths
from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.from_onnx.node import Integers, OnnxNode, axes_in, converts
from cgraph.compiler.importers.from_onnx.tensors import dtype_of, is_widened, type_name
from cgraph.compiler.importers.moves import along, axis_of, cast, collapsed, cut, fitted, pad, reshape, unsqueeze
from cgraph.compiler.importers.refusals import expect
from cgraph.compiler.ir.sizes import fixed, product
from cgraph.compiler.ir.types import DType

_UNARY = {name: name.lower() for name in ("Abs", "Neg", "Exp", "Expm1", "Log", "Log1p", "Sqrt", "Erf", "Sin", "Cos")}
_UNARY |= {name: name.lower() for name in ("Floor", "Ceil", "Round", "Relu", "Sigmoid", "Tanh", "Softsign", "Mish")}
_UNARY |= {name: name.lower() for name in ("Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh")}
_UNARY |= {"HardSwish": "hardswish", "Not": "logical_not"}
_BINARY = {"Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "And": "logical_and", "Or": "logical_or"}
_BINARY |= {"Xor": "ne", "Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge"}
_BINARY |= {f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")}
_REDUCTIONS = {"Sum": "sum", "Mean": "mean", "Max": "amax", "Min": "amin", "LogSumExp": "logsumexp"}
_SUMS = ("L1", "L2", "SumSquare", "LogSum")
POINTWISE = {*_UNARY, *_BINARY, "Pow", "Clip", "Cast", "Identity", "Softplus", "LeakyRelu", "Elu", "Max", "Min"}
_SELU = 1.6732632, 1.050701
_LARGEST_F32 = 3.4028234663852886e38


@converts(*_UNARY)
def unary(node: OnnxNode, x: Tensor) -> Tensor:
    return x.pipe(_UNARY[node.kind])


@converts(*_BINARY, "Pow")
def binary(node: OnnxNode, a: Tensor, b: Tensor, broadcast: int = 0, axis: int | None = None) -> Tensor:
    """An operator on two tensors. It recognises `silu`, and an `Add` that is the bias of a `linear` just before."""
    if broadcast and axis is not None:  # opset 6
        b = along(b, axis_of(axis, a.rank), a.rank)
    if node.kind == "Pow":
        working = _type_for_power(a.dtype, b)
        return cast(cast(a, working).pipe("pow", cast(b, working)), a.dtype)
    if node.kind == "Div" and not a.dtype.is_float:
        return maths.truncated_quotient(a, b)
    if node.kind == "Mul" and b.statement and (b.statement.operation, b.statement.arguments) == ("sigmoid", (a,)):
        return a.pipe("silu")
    for result, bias, sole_reader in zip((a, b), (b, a), node.sole_reader):
        statement = result.statement if node.kind == "Add" and sole_reader else None
        if (
            statement
            and statement.operation == "linear"
            and not statement.weights["bias"]
            and bias.shape == result.shape[-1:]
        ):
            with_bias = replace(statement, keywords={}, weights={**statement.weights, "bias": bias})
            return node.builder.results(with_bias)[0]
    return a.pipe(_BINARY[node.kind], b)


def _type_for_power(base: DType, exponent: Tensor) -> DType:
    """The type of the base if that holds the exponent exactly, and otherwise the widest of their kind."""
    numbers = exponent.numbers
    with np.errstate(over="ignore", invalid="ignore"):
        fits = numbers is not None and bool((numbers.astype(base.numpy).astype(float) == numbers).all())
    if fits or base == exponent.dtype:
        return base
    return DType.F64 if base.is_float or exponent.dtype.is_float else DType.I64


@converts("Mod")
def modulo(node: OnnxNode, a: Tensor, b: Tensor, fmod: int = 0) -> Tensor:
    return maths.truncated_remainder(a, b) if fmod else a.pipe("remainder", b)


@converts("Sum", "Mean")
@maths.in_full_width
def total(node: OnnxNode, *tensors: Tensor) -> Tensor:
    result = functools.reduce(Tensor.__add__, tensors)
    return result / len(tensors) if node.kind == "Mean" else result


@converts("Max", "Min")
def extreme(node: OnnxNode, *tensors: Tensor) -> Tensor:
    return functools.reduce(lambda a, b: a.pipe(f"{node.kind.lower()}imum", b), tensors)


@converts("Where")
def where(node: OnnxNode, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return condition.pipe("where", a, b)


@converts("Cast")
def cast_to(node: OnnxNode, x: Tensor, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The two options concern only 8-bit floats."""
    expect(not is_widened(to), f"the element type {type_name(to)} is supported only for inputs and constants")
    return (maths.as_integers if dtype_of(to).is_integer else cast)(x, dtype_of(to))


@converts("CastLike")
def cast_like(node: OnnxNode, x: Tensor, other: Tensor, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(x, other.dtype)


@converts("Reciprocal")
def reciprocal(node: OnnxNode, x: Tensor) -> Tensor:
    return node.builder.call("div", 1, x)


@converts("BitwiseNot")
def bitwise_not(node: OnnxNode, x: Tensor) -> Tensor:
    return x.pipe("bitwise_xor", -1)


@converts("Sign")
def sign(node: OnnxNode, x: Tensor) -> Tensor:
    return maths.sign(x)


@converts("IsNaN")
def is_nan(node: OnnxNode, x: Tensor) -> Tensor:
    return x.pipe("ne", x)


@converts("IsInf")
def is_inf(node: OnnxNode, x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return x.pipe("abs").pipe("eq", math.inf)
    if detect_positive:
        return x.pipe("eq", math.inf)
    return x.pipe("eq", -math.inf if detect_negative else math.nan)  # nothing equals NaN


@converts("Clip")
def clip(node: OnnxNode, x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    if node.opset < 11:  # its attributes have defaults, which bound an infinity
        min = -_LARGEST_F32 if min is None else min
        max = _LARGEST_F32 if max is None else max
    bounds = [reshape(each, ()) if isinstance(each, Tensor) else each for each in (min, max)]
    if max is not None:
        return x.pipe("clamp", *bounds)
    return x if min is None else x.pipe("clamp", bounds[0])


@converts("LeakyRelu")
def leaky_relu(node: OnnxNode, x: Tensor, alpha: float = 0.01) -> Tensor:
    return x.pipe("leaky_relu", negative_slope=alpha)


@converts("Elu")
def elu(node: OnnxNode, x: Tensor, alpha: float = 1) -> Tensor:
    return x.pipe("elu", alpha=alpha)


@converts("Celu")
@maths.in_full_width
def celu(node: OnnxNode, x: Tensor, alpha: float = 1) -> Tensor:
    return x.pipe("gt", 0).pipe("where", x, (x / alpha).pipe("expm1") * alpha)


@converts("Selu")
@maths.in_full_width
def selu(node: OnnxNode, x: Tensor, alpha: float = _SELU[0], gamma: float = _SELU[1]) -> Tensor:
    return x.pipe("selu") if (alpha, gamma) == _SELU else x.pipe("elu", alpha=alpha) * gamma


@converts("Gelu")
def gelu(node: OnnxNode, x: Tensor, approximate: str = "none") -> Tensor:
    return x.pipe("gelu", approximate=approximate)


@converts("Swish")
def swish(node: OnnxNode, x: Tensor, alpha: float = 1) -> Tensor:
    return x.pipe("silu") if alpha == 1 else x * (x * alpha).pipe("sigmoid")


@converts("Softplus")
def softplus(node: OnnxNode, x: Tensor) -> Tensor:
    """Softplus, which in ONNX has no threshold. Only f64 can tell PyTorch's threshold of 20 from none."""
    return x.pipe("softplus", threshold=math.inf if x.dtype == DType.F64 else 20)


@converts("HardSigmoid")
@maths.in_full_width
def hard_sigmoid(node: OnnxNode, x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    usual = math.isclose(alpha, 1 / 6, rel_tol=1e-7) and beta == 0.5
    return x.pipe("hardsigmoid") if usual else (x * alpha + beta).pipe("clamp", 0, 1)


@converts("ThresholdedRelu")
def thresholded_relu(node: OnnxNode, x: Tensor, alpha: float = 1) -> Tensor:
    return x.pipe("gt", alpha).pipe("where", x, 0)


@converts("Shrink")
def shrink(node: OnnxNode, x: Tensor, bias: float = 0, lambd: float = 0.5) -> Tensor:
    above = x.pipe("gt", lambd).pipe("where", x - bias, 0)
    return cast(x.pipe("lt", -lambd).pipe("where", x + bias, above), x.dtype)


@converts("PRelu")
def prelu(node: OnnxNode, x: Tensor, slope: Tensor) -> Tensor:
    if node.opset < 7 and slope.rank == 1 and x.rank > 1:
        slope = along(slope, 1, x.rank)
    count = product(slope.shape)
    aligned = (*[1] * (x.rank - slope.rank), *slope.shape)
    if not (x.dtype.is_float and isinstance(count, int) and (count == 1 or aligned[1:2] == (count,))):
        return x.pipe("gt", 0).pipe("where", x, x * slope)
    x = x if count == 1 else fitted(x, 1, count)
    return node.builder.layer("prelu", node.title, {"weight": reshape(slope, [count])}, x, count)[0]


@converts("Dropout")
def dropout(
    node: OnnxNode,
    x: Tensor,
    ratio: object = None,
    training_mode: Tensor | None = None,
    is_test: int = 0,
    seed: int = 0,
) -> Tensor:
    training = not is_test if node.opset < 7 else training_mode is not None and training_mode.fill is not False
    expect(not training or (ratio.fill if isinstance(ratio, Tensor) else ratio) == 0, "it is in training mode")
    return x


@converts(*(f"Reduce{kind}" for kind in (*_REDUCTIONS, *_SUMS, "Prod")))
def reduction(
    node: OnnxNode, x: Tensor, axes: Integers | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    """Any `Reduce` operator. With no axes it reduces all of them, or none under `noop_with_empty_axes`."""
    kind = node.kind.removeprefix("Reduce")
    over = sorted(set(axes_in(axes, x.rank))) or ([] if noop_with_empty_axes else [*range(x.rank)])
    if kind == "Prod":
        result = cast(functools.reduce(_multiplied, reversed(over), cast(x, x.dtype.compute_type)), x.dtype)
        return unsqueeze(result, *over) if keepdims else result
    if kind == "L2" and over:
        real = x if x.dtype.is_float else cast(x, DType.F64)  # the squares of integers may overflow
        return cast(real.pipe("norm", dim=collapsed(over), keepdim=bool(keepdims)), x.dtype)
    terms = cast(x, x.dtype.compute_type) if kind in ("SumSquare", "LogSum") else x
    if kind in ("L1", "L2"):
        terms = terms.pipe("abs")
    elif kind == "SumSquare":
        terms = terms * terms
    result = maths.reduced(terms, _REDUCTIONS.get(kind, "sum"), over, bool(keepdims))
    return cast(result.pipe("log") if kind == "LogSum" else result, x.dtype)


def _multiplied(x: Tensor, axis: int) -> Tensor:
    """The product along an axis. Sizes are multiplied one at a time, so that the result is a size too."""
    if x.known is not None and x.numbers is None:
        return functools.reduce(Tensor.__mul__, (x.pipe("select", axis, k) for k in range(fixed(x.shape[axis]))))
    return x.pipe("prod", axis)


@converts("CumSum", "CumProd")
def cumulative(node: OnnxNode, x: Tensor, axis: Tensor, exclusive: int = 0, reverse: int = 0) -> Tensor:
    dim = axis_of(maths.size_of(axis, "`axis`"), x.rank)
    terms = x.pipe("flip", dim) if reverse else x
    if exclusive:
        pairs = [(1, 0), *[(0, 0)] * (x.rank - dim - 1)]
        terms = cut(pad(terms, pairs, value=int(node.kind == "CumProd")), dim, None, -1)
    result = cast(terms.pipe(node.kind.lower(), dim), x.dtype)
    return result.pipe("flip", dim) if reverse else result


@converts("ArgMax", "ArgMin")
def arg_extreme(node: OnnxNode, x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    x = maths.reversed_order(x) if node.kind == "ArgMin" else x
    place = (x.pipe("flip", axis) if select_last_index else x).pipe("argmax", axis, keepdim=bool(keepdims))
    return node.builder.sizes(x.shape[axis] - 1) - place if select_last_index else place
