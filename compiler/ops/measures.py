"""Operations that sum squares or exponentials. They compute halves in f32, since a half would overflow on the way."""

import math

from cgraph.compiler.ir.graph import Value
from cgraph.compiler.ir.initializers import ONES, Initializer
from cgraph.compiler.ir.sizes import Size
from cgraph.compiler.ops.call import Call, Ints
from cgraph.compiler.ops.cast import converted, in_compute_type
from cgraph.compiler.ops.normalization import normalized_axes
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.reduction import Reduction, reduced_axes
from cgraph.compiler.ops.registry import operation
from cgraph.compiler.ops.shape import reshaped


@operation("Pooling")
def norm(call: Call, input: Value, p: float = 2, dim: Ints | None = None, keepdim: bool = False) -> Value:
    """The `p`-norm over the given axes, or over all. `p` is positive, or `inf`."""
    call.expect(p > 0, f"needs a positive `p`, found {p}", argument="p")
    magnitudes, axes = apply(call, "abs", _widened(call, input)), reduced_axes(call, input, dim)
    if p == math.inf:
        return converted(call, call.emit(Reduction("amax", magnitudes, axes, keepdim)), input.dtype, lazy=True)
    total = call.emit(Reduction("sum", apply(call, "pow", magnitudes, p), axes, keepdim))
    root = apply(call, "sqrt", total) if p == 2 else apply(call, "pow", total, 1 / p)
    return converted(call, root, input.dtype, lazy=True)


@operation("Pooling")
def logsumexp(call: Call, input: Value, dim: Ints, keepdim: bool = False) -> Value:
    """`log(sum(exp(input)))` over the given axes, with no overflow."""
    widened, axes = _widened(call, input), reduced_axes(call, input, dim)
    peak = call.emit(Reduction("amax", widened, axes, True))
    peak = apply(call, "where", apply(call, "eq", apply(call, "abs", peak), math.inf), 0, peak)
    total = call.emit(Reduction("sum", apply(call, "exp", apply(call, "sub", widened, peak)), axes, keepdim))
    result = apply(call, "add", apply(call, "log", total), reshaped(call, peak, total.shape))
    return converted(call, result, input.dtype, lazy=True)


@operation("Normalisation")
def rms_norm(
    call: Call,
    input: Value,
    normalized_shape: Size | tuple[Size, ...] | None = None,
    eps: float | None = None,
    elementwise_affine: bool = True,
    *,
    weight: Value | None = None,
    name: str | None = None,
    init: Initializer | None = None,
) -> Value:
    """Divides by the root mean square of the last axes. Default `eps`: f32's or f64's epsilon. Weights: `weight`."""
    widened, shape = _widened(call, input), normalized_axes(call, input, normalized_shape, weight)
    if eps is None:
        eps = 2.0**-52 if widened.dtype.bytes == 8 else 2.0**-23
    call.expect_at_least(0, eps=eps)
    axes = tuple(range(input.rank - len(shape), input.rank))
    power = call.emit(Reduction("mean", apply(call, "mul", widened, widened), axes, True))
    result = apply(call, "div", widened, apply(call, "sqrt", apply(call, "add", power, eps)))
    layer = call.layer(name, init, input.dtype)
    if elementwise_affine or weight:
        result = apply(call, "mul", result, layer.weight(shape, weight, ONES))
    return converted(call, result, input.dtype)


def _widened(call: Call, input: Value) -> Value:
    call.expect_float(input)
    return in_compute_type(call, input)
