"""The gradients of pointwise operations."""

import math
from collections.abc import Callable
from typing import Any

from cgraph.compiler.gradients.pullback import Shares, Work, no_gradient, rule
from cgraph.compiler.gradients.terms import Term
from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.graph import Input, Value, Weight
from cgraph.compiler.ir.types import Array
from cgraph.compiler.ops.activations import SELU_ALPHA, SELU_SCALE
from cgraph.compiler.ops.cast import Cast
from cgraph.compiler.ops.pointwise import Pointwise
from cgraph.compiler.ops.training import Detach, InferenceOnly

_GELU_SCALE, _GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715


def _softplus_backward(g: Term, y: Term, given: Term, x: Term, beta: float, threshold: float) -> tuple[Term, Term]:
    of_input = (x * beta > threshold).where(0, g * y * (x * -beta).sigmoid() * beta)
    return g.softplus_backward(x, beta, threshold), of_input


def _gelu(g: Term, y: Term, x: Term, approximate: str) -> Term:
    if approximate == "none":
        return g * ((x * -math.sqrt(0.5)).erfc() * 0.5 + x * (x * x * -0.5).exp() / math.sqrt(2 * math.pi))
    gate = ((x + x * x * x * _GELU_CUBIC) * _GELU_SCALE).sigmoid()
    return g * gate * (1 + x * (1 - gate) * (1 + x * x * (3 * _GELU_CUBIC)) * _GELU_SCALE)


def _mish(g: Term, y: Term, x: Term) -> Term:
    gate = x.softplus(1, math.inf).tanh()
    return g * (gate + x * x.sigmoid() * (1 - gate * gate))


def _pow(g: Term, y: Term, x: Term, exponent: Term) -> tuple[Term, Term]:
    of_base = g * x * 2 if exponent.held == 2 else exponent.eq(0).where(0, g * exponent * x ** (exponent - 1))
    return of_base, (x.eq(0) & (exponent >= 0)).where(0, g * y * x.log())


def _larger(g: Term, x: Term, other: Term) -> Term:
    """The share of `x` in a maximum. Equal operands have half each."""
    return (x < other).where(0, x.eq(other).where(g * 0.5, g))


def _clamp(g: Term, y: Term, x: Term, low: Term | None, high: Term | None) -> tuple[Term | None, ...]:
    if low is None:
        return (g,) if high is None else ((x <= high).where(g, 0), None, (x > high).where(g, 0))
    if high is None:
        return (x >= low).where(g, 0), (x < low).where(g, 0)
    is_within, is_raised, is_lowered = (x >= low) & (x <= high), (x < low) & (low < high), (x > high) | (high < low)
    return is_within.where(g, 0), is_raised.where(g, 0), is_lowered.where(g, 0)


def _over(dividend: Term, divisor: Term) -> Term:
    """A quotient that is 0 at the origin, where a complex number's size and angle have no derivative."""
    return divisor.eq(0).where(0, dividend / divisor)


DERIVATIVES: dict[str, Callable[..., Any]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * (a / b / b)),
    "remainder": lambda g, y, a, b: (g, -g * (a // b)),
    "pow": _pow,
    "neg": lambda g, y, x: -g,
    "abs": lambda g, y, x: (x > 0).where(g, (x < 0).where(-g, 0)),
    "exp": lambda g, y, x: g * y,
    "expm1": lambda g, y, x: g * x.exp(),
    "log": lambda g, y, x: g / x,
    "log1p": lambda g, y, x: g / (x + 1),
    "sqrt": lambda g, y, x: g / (y * 2),
    "minimum": lambda g, y, a, b: (_larger(g, b, a), _larger(g, a, b)),
    "maximum": lambda g, y, a, b: (_larger(g, a, b), _larger(g, b, a)),
    "clamp": _clamp,
    "where": lambda g, y, condition, a, b: (None, condition.where(g, 0), condition.where(0, g)),
    "relu": lambda g, y, x: g.relu_backward(y),
    "relu_backward": lambda g, y, given, output: g.relu_backward(output),
    "softplus": lambda g, y, x, beta, threshold: g.softplus_backward(x, beta, threshold),
    "softplus_backward": _softplus_backward,
    "sigmoid": lambda g, y, x: g * y * (1 - y),
    "logsigmoid": lambda g, y, x: g * (-x).sigmoid(),
    "tanh": lambda g, y, x: g * (1 - y * y),
    "elu": lambda g, y, x, alpha: (x > 0).where(g, g * x.exp() * alpha),
    "selu": lambda g, y, x: (x > 0).where(g, g * x.exp() * SELU_ALPHA) * SELU_SCALE,
    "gelu": _gelu,
    "erf": lambda g, y, x: g * (-x * x).exp() * (2 / math.sqrt(math.pi)),
    "erfc": lambda g, y, x: g * (-x * x).exp() * (-2 / math.sqrt(math.pi)),
    "silu": lambda g, y, x: g * x.sigmoid() * (1 + x * (-x).sigmoid()),
    "mish": _mish,
    "leaky_relu": lambda g, y, x, slope: (x > 0).where(g, g * slope),
    "hardsigmoid": lambda g, y, x: (x.abs() < 3).where(g / 6, 0),
    "hardswish": lambda g, y, x: (x <= -3).where(0, (x < 3).where(g * (x / 3 + 0.5), g)),
    "softsign": lambda g, y, x: g / (x.abs() + 1) ** 2,
    "sin": lambda g, y, x: g * x.cos(),
    "cos": lambda g, y, x: -g * x.sin(),
    "tan": lambda g, y, x: g * (1 + y * y),
    "asin": lambda g, y, x: g / (1 - x * x).sqrt(),
    "acos": lambda g, y, x: -g / (1 - x * x).sqrt(),
    "atan": lambda g, y, x: g / (1 + x * x),
    "sinh": lambda g, y, x: g * x.cosh(),
    "cosh": lambda g, y, x: g * x.sinh(),
    "asinh": lambda g, y, x: g / x.hypot(1),
    "acosh": lambda g, y, x: g / (x * x - 1).sqrt(),
    "atanh": lambda g, y, x: g / (1 - x * x),
    "atan2": lambda g, y, a, b: (g * _over(b, a * a + b * b), -g * _over(a, a * a + b * b)),
    "hypot": lambda g, y, a, b: (g * _over(a, y), g * _over(b, y)),
    **dict.fromkeys(("floor", "ceil", "round", "floor_divide"), lambda g, y, *operands: ()),
}
"""For each formula that gives floats: the share of each argument, from the cotangent, the result and the arguments."""


@rule(Pointwise)
def _pointwise(work: Work, op: Pointwise, g: Term) -> Shares:
    if op.name not in DERIVATIVES:
        raise no_gradient(work.node)
    given, parameters = dict(op.given), op.formula.signature.parameters
    arguments: list[Any] = [given[name] for name in parameters]
    is_operand = (each.annotation in (Array, Array | None) for each in parameters.values())
    terms = [g.of(each) if wrap and each is not None else each for each, wrap in zip(arguments, is_operand)]
    shares = DERIVATIVES[op.name](g, work.result, *terms)
    only_picks = op.effect is Effect.PICKS or op.name in ("add", "sub")
    for operand, share in zip(arguments, shares if isinstance(shares, tuple) else (shares,)):
        if isinstance(operand, Value) and share is not None:
            yield operand, (share if only_picks else work.gated(g, share)).broadcast(g.shape).summed_to(operand.shape)


@rule(Cast)
def _cast(work: Work, op: Cast, g: Term) -> Shares:
    """A result that is rounded to a half has its cotangent rounded too, as in PyTorch. A gradient keeps its digits."""
    rounds = op.dtype.is_half and not op.lazy and not isinstance(op.input.node.op, Input | Weight)
    yield op.input, g.widened().cast(op.dtype) if rounds else g


@rule(InferenceOnly)
def _identity(work: Work, op: InferenceOnly, g: Term) -> Shares:
    yield op.input, g


@rule(Detach)
def _detach(work: Work, op: Detach, g: Term) -> Shares:
    if op.mask:
        yield op.input, work[op.mask].where(0, g)
