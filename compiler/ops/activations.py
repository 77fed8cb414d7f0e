"""Activation functions."""

import functools
import math
from functools import partial
from typing import Literal

import numpy as np

from cgraph.compiler.forks import delays_forks
from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.graph import Value
from cgraph.compiler.ir.initializers import Initializer, constant
from cgraph.compiler.ir.sizes import Size
from cgraph.compiler.ir.types import Array
from cgraph.compiler.kernels.cudnn_graph import CudnnExpr, Operand, Unfusable, apply, select
from cgraph.compiler.ops import pointwise as formulas
from cgraph.compiler.ops.arithmetic import fused_clamp
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.pointwise import Bounds, Domain, pointwise
from cgraph.compiler.ops.registry import CellUse, operation
from cgraph.compiler.ops.shape import Slice, along_axis

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_ERFC_ZERO = 26  # erfc underflows soon after this


@pointwise(
    "{input} < 0 ? 0 : {input}",
    partial(apply, "relu"),
    Domain.NUMBERS,
    effect=Effect.PICKS,
    cheap=True,
    bounds=Bounds.SELECTED,
)
def relu(input: Array) -> Array:
    """`maximum(input, 0)`."""
    return np.maximum(input, 0)


@pointwise(
    "{output} <= 0 ? 0 : {grad_output}",
    partial(apply, "relu_backward"),
    Domain.NUMBERS,
    effect=Effect.PICKS,
    cheap=True,
)
def relu_backward(grad_output: Array, output: Array) -> Array:
    """The gradient of `relu`'s input, from that of its `output`."""
    return np.where(output <= 0, 0, grad_output)


def _fused_softplus(input: CudnnExpr, beta: float = 1, threshold: float = 20) -> CudnnExpr:
    """`softplus` as a cuDNN expression."""
    scaled = input if beta == 1 else input * beta
    # cuDNN's softplus is log(1 + exp(x)) in f32, which is 0 by x = -17. Below -8, exp(x) is the better value.
    smooth = select(scaled < -8, apply("exp", scaled), apply("softplus", scaled))
    smooth = smooth if beta == 1 else smooth / beta
    return smooth if threshold >= 20 else select(scaled > threshold, input, smooth)


@pointwise("softplus({input}, {beta}, {threshold})", _fused_softplus, effect=Effect.BLENDS)
def softplus(input: Array, beta: float = 1, threshold: float = 20) -> Array:
    """`log(1 + exp(beta * input)) / beta`, or `input` where `beta * input` is over `threshold`."""
    scaled = input * beta
    return np.where(scaled > threshold, input, (np.maximum(scaled, 0) + np.log1p(np.exp(-np.abs(scaled)))) / beta)


def _fused_softplus_backward(grad_output: Operand, input: Operand, beta: float, threshold: float) -> CudnnExpr:
    if beta != 1 or threshold < 20:
        raise Unfusable("cuDNN's `softplus_backward` has no `beta` or `threshold`")
    return apply("softplus_backward", grad_output, input)


@pointwise(
    "{input} * {beta} > {threshold} ? {grad_output} : {grad_output} * sigmoid({input} * {beta})",
    _fused_softplus_backward,
    effect=Effect.BLENDS,
)
def softplus_backward(grad_output: Array, input: Array, beta: float = 1, threshold: float = 20) -> Array:
    """The gradient of `softplus`'s `input`, from that of its output."""
    return np.where(input * beta > threshold, grad_output, grad_output * sigmoid(input * beta))


@pointwise("sigmoid({input})", partial(apply, "sigmoid"), effect=Effect.BOUNDS)
def sigmoid(input: Array) -> Array:
    """`1 / (1 + exp(-input))`."""
    return np.reciprocal(np.exp(-input) + 1)


@pointwise(
    "logsigmoid({input})", lambda input: apply("neg", _fused_softplus(apply("neg", input))), effect=Effect.BLENDS
)
def logsigmoid(input: Array) -> Array:
    """`log(sigmoid(input))`."""
    return np.minimum(input, 0) - np.log1p(np.exp(-np.abs(input)))


@pointwise("tanh({input})", partial(apply, "tanh"), effect=Effect.BOUNDS)
def tanh(input: Array) -> Array:
    """The hyperbolic tangent."""
    return np.tanh(input)


def _fused_elu(input: CudnnExpr, alpha: float) -> CudnnExpr:
    """`elu` as a cuDNN expression."""
    unit = apply("elu", input)
    return unit if alpha == 1 else select(input > 0, input, unit * alpha)


@pointwise("elu({input}, {alpha})", _fused_elu, effect=Effect.BLENDS)
def elu(input: Array, alpha: float = 1) -> Array:
    """`input` where it is positive, and `alpha * (exp(input) - 1)` elsewhere."""
    return np.where(input > 0, input, alpha * np.expm1(input))


@pointwise("selu({input})", lambda input: _fused_elu(input, SELU_ALPHA) * SELU_SCALE, effect=Effect.BLENDS)
def selu(input: Array) -> Array:
    """`elu` with an `alpha` of about 1.673, times about 1.051."""
    return SELU_SCALE * elu(input, SELU_ALPHA)


@pointwise(
    "gelu_{approximate}({input})",
    lambda input, approximate: apply("gelu" if approximate == "none" else "gelu_approx_tanh", input),
    effect=Effect.BLENDS,
)
def gelu(input: Array, approximate: Literal["none", "tanh"] = "none") -> Array:
    """`input` times the standard normal distribution function of `input`. "tanh" approximates that function."""
    if approximate == "tanh":
        return input * sigmoid(math.sqrt(8 / math.pi) * (input + 0.044715 * input * input * input))
    tail = _erfc(np.abs(input.astype(np.float64)) * math.sqrt(0.5)) / 2
    return np.multiply(input, np.where(input < 0, tail, 1 - tail))


@pointwise("erf({input})", partial(apply, "erf"), effect=Effect.BOUNDS)
def erf(input: Array) -> Array:
    """The error function."""
    x = input.astype(np.float64)
    series = 2 / math.sqrt(math.pi) * x * (1 - x * x / 3 + x**4 / 10)  # near zero, `1 - erfc` has few digits left
    return np.where(np.abs(x) < 0.01, series, np.sign(x) * (1 - _erfc(np.abs(x))))


@pointwise("erfc({input})", effect=Effect.MAGNIFIES)
def erfc(input: Array) -> Array:
    """`1 - erf(input)`, accurate where it is tiny."""
    x = input.astype(np.float64)
    return np.where(x < 0, 2 - _erfc(np.abs(x)), _erfc(np.abs(x)))


def _erfc(distance: Array) -> Array:
    """The complementary error function, of values that are not negative."""
    return np.exp(-np.square(distance)) * _scaled_erfc()(2 / (2 + np.minimum(distance, _ERFC_ZERO)))


@functools.cache
@delays_forks  # NumPy imports its polynomials on first use
def _scaled_erfc() -> "np.polynomial.Chebyshev":
    """A Chebyshev series for `exp(x * x) * erfc(x)`, in the variable `2 / (2 + x)`.

    NumPy has no erfc, but this function is smooth in that variable, so a short series fits it to 1e-13.
    """
    exact = np.vectorize(lambda x: math.exp(x * x) * math.erfc(x))
    return np.polynomial.Chebyshev.interpolate(lambda t: exact(2 / t - 2), 24, domain=[2 / (2 + _ERFC_ZERO), 1])


@pointwise("{input} * sigmoid({input})", partial(apply, "swish"), effect=Effect.BLENDS)
def silu(input: Array) -> Array:
    """`input * sigmoid(input)`."""
    return input * sigmoid(input)


@pointwise("mish({input})", lambda input: input * apply("tanh", _fused_softplus(input)), effect=Effect.BLENDS)
def mish(input: Array) -> Array:
    """`input * tanh(softplus(input))`."""
    return np.multiply(input, np.tanh(softplus(input, threshold=math.inf)))


@pointwise(
    "{input} > 0 ? {input} : {input} * {negative_slope}",
    lambda x, slope: select(x > 0, x, x * slope),
    effect=Effect.BLENDS,
)
def leaky_relu(input: Array, negative_slope: float = 0.01) -> Array:
    """`input` where it is positive, and `negative_slope * input` elsewhere."""
    return np.where(input > 0, input, input * negative_slope)


@pointwise("hardsigmoid({input})", lambda input: fused_clamp((input + 3.0) / 6.0, 0.0, 1.0), effect=Effect.BOUNDS)
def hardsigmoid(input: Array) -> Array:
    """`clamp(input + 3, 0, 6) / 6`."""
    return np.divide(np.clip(input + 3, 0, 6), 6)


@pointwise(
    "{input} * hardsigmoid({input})",
    lambda input: input * fused_clamp((input + 3.0) / 6.0, 0.0, 1.0),
    effect=Effect.BLENDS,
)
def hardswish(input: Array) -> Array:
    """`input * hardsigmoid(input)`."""
    return input * hardsigmoid(input)


@pointwise("{input} / (1 + fabs({input}))", lambda input: input / (apply("abs", input) + 1.0), effect=Effect.BOUNDS)
def softsign(input: Array) -> Array:
    """`input / (1 + abs(input))`."""
    return np.divide(input, 1 + np.abs(input))


@operation("Pointwise")
def prelu(
    call: Call,
    input: Value,
    num_parameters: int | None = None,
    init: float | Initializer | None = None,
    *,
    weight: Value | None = None,
    name: str | None = None,
) -> Value:
    """`leaky_relu` with learned slopes: one (the default), or one for each channel on axis 1. They start at 0.25."""
    call.expect_float(input)
    slopes: Size | None = num_parameters
    if slopes is None:
        slopes = weight.shape[0] if weight and weight.rank else 1
    layer = call.layer(name, init if isinstance(init, Initializer | None) else constant(init), input.dtype)
    if slopes != 1:
        call.expect_rank(input, 2, None, "[batch, channels, ...]")
        call.require_equal(slopes, input.shape[1], f"`prelu` has {slopes} slopes for the channels of {input.type}")
    weight = layer.weight((slopes,), weight, constant(0.25))
    scaled = formulas.apply(call, "mul", input, along_axis(call, weight, 1, input.rank))
    return formulas.apply(call, "where", formulas.apply(call, "gt", input, 0), input, scaled)


@operation("Pointwise", in_cell=CellUse.NEEDS_AXIS)
def glu(call: Call, input: Value, dim: int = -1) -> Value:
    """Gated linear unit: the first half of axis `dim` times the sigmoid of the second half."""
    call.expect_float(input)
    axis = call.axis(dim, input.rank)
    size = input.shape[axis]
    call.require_equal(size % 2, 0, f"`glu` needs an even size on axis {axis}, found {input.type}")
    first, second = call.emit(Slice(input, axis, stop=size // 2)), call.emit(Slice(input, axis, start=size // 2))
    return formulas.apply(call, "mul", first, formulas.apply(call, "sigmoid", second))
