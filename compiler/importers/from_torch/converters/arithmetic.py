"""ATen's pointwise operators and reductions."""

import math
from collections.abc import Sequence
from typing import Any

from cgraph.compiler.importers import maths
from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.from_torch.node import AtenNode, converts
from cgraph.compiler.importers.moves import axis_of, cast, collapsed, transpose, unsqueeze
from cgraph.compiler.importers.refusals import expect
from cgraph.compiler.ir.sizes import maximum, nonnegative, product
from cgraph.compiler.ir.types import DType

_ACTIVATIONS = "relu sigmoid tanh selu silu mish hardsigmoid hardswish leaky_relu gelu softplus glu"
_UNARY = "exp expm1 log log1p sqrt abs neg erf erfc floor ceil sin cos tan asin acos atan sinh cosh asinh acosh atanh"
_OTHERS = "mul pow floor_divide remainder minimum maximum atan2 hypot where clamp lt le gt ge eq ne"
_RENAMED = {name: name for name in f"{_ACTIVATIONS} {_UNARY} {_OTHERS}".split()}
_RENAMED |= {"log_sigmoid": "logsigmoid", "clip": "clamp", "clamp_min": "maximum", "clamp_max": "minimum"}
_LOGIC = {"and": "logical_and", "or": "logical_or", "xor": "ne", "not": "logical_not"}
_FEW_ROWS = 25
Dims = Sequence[int] | int | None


@converts(*_RENAMED)
def same(node: AtenNode, *arguments: Any, **keywords: Any) -> Tensor:
    """An operator that the language has with the same arguments, if not the same name."""
    return node.builder.call(_RENAMED[node.kind], *arguments, **keywords)


@converts("add", "sub", "rsub")
def add(node: AtenNode, a: Any, b: Any, alpha: float = 1) -> Tensor:
    a, b = (b, a) if node.kind == "rsub" else (a, b)
    if alpha != 1:
        a, b = (cast(each, node.dtype.compute_type) if isinstance(each, Tensor) else each for each in (a, b))
        b = b * alpha
    return node.builder.call(node.kind.removeprefix("r"), a, b)


@converts("div", "fmod")
def divide(node: AtenNode, a: Tensor, b: Any, rounding_mode: str | None = None) -> Tensor:
    if node.kind == "div" and rounding_mode != "trunc":
        return a.pipe("floor_divide" if rounding_mode else "div", b)
    b = b if isinstance(b, Tensor) else node.builder.full((), b, node.dtype)
    return (maths.truncated_remainder if node.kind == "fmod" else maths.truncated_quotient)(a, b)


@converts(*(f"{kind}_{name}" for kind in ("logical", "bitwise") for name in _LOGIC))
def logic(node: AtenNode, *operands: Tensor | int) -> Tensor:
    if node.dtype != DType.BOOL:
        name, operands = ("bitwise_xor", (*operands, -1)) if node.kind == "bitwise_not" else (node.kind, operands)
        return node.builder.call(name, *operands)
    truths = (cast(each, DType.BOOL) if isinstance(each, Tensor) else bool(each) for each in operands)
    return node.builder.call(_LOGIC[node.kind.partition("_")[2]], *truths)


@converts("__lshift__", "__rshift__", "bitwise_left_shift", "bitwise_right_shift")
def shift(node: AtenNode, a: Any, b: Any) -> Tensor:
    x, count = _tensor(node, a), _tensor(node, b)
    if "right" not in node.kind and node.kind != "__rshift__":
        return x * node.builder.call("pow", 2, count)
    most = 8 * node.dtype.bytes - 2  # no larger power of two fits
    shifted = x.pipe("floor_divide", node.builder.call("pow", 2, count.pipe("minimum", most)))
    return shifted.pipe("floor_divide", count.pipe("gt", most).pipe("where", 2, 1))


@converts("round")
@maths.in_full_width
def round_(node: AtenNode, x: Tensor, decimals: int = 0) -> Tensor:
    scale = math.pow(10, abs(decimals))
    if decimals < 0:
        return (x / scale).pipe("round") * scale
    return (x * scale).pipe("round") / scale if decimals else x.pipe("round")


@converts("trunc")
def trunc(node: AtenNode, x: Tensor) -> Tensor:
    return maths.truncated(x)


@converts("exp2")
def exp2(node: AtenNode, x: Tensor) -> Tensor:
    return node.builder.call("pow", 2.0, x)


@converts("signbit")
def sign_bit(node: AtenNode, x: Tensor) -> Tensor:
    """The reciprocal tells -0 from 0. A NaN counts as positive."""
    return x.pipe("lt", 0).pipe("logical_or", node.builder.call("div", 1, x).pipe("lt", 0))


@converts("copysign")
def copy_sign(node: AtenNode, x: Tensor, other: Any) -> Tensor:
    size = cast(x, node.dtype).pipe("abs")
    return sign_bit(node, _tensor(node, other)).pipe("where", -size, size)


@converts("fmax", "fmin")
def extreme_number(node: AtenNode, a: Tensor, b: Tensor) -> Tensor:
    """The larger or the smaller, or else the one that is not NaN."""
    return a.pipe("ge" if node.kind == "fmax" else "le", b).pipe("logical_or", is_nan(node, b)).pipe("where", a, b)


@converts("isinf")
def is_inf(node: AtenNode, x: Tensor) -> Tensor:
    return x.pipe("eq", math.inf).pipe("logical_or", x.pipe("eq", -math.inf))


@converts("reciprocal", "rsqrt")
def reciprocal(node: AtenNode, x: Tensor) -> Tensor:
    return node.builder.call("div", 1, x.pipe("sqrt") if node.kind == "rsqrt" else x)


@converts("log10")
@maths.in_full_width
def log10(node: AtenNode, x: Tensor) -> Tensor:
    return x.pipe("log") / math.log(10)


@converts("log2")
def log2(node: AtenNode, x: Tensor) -> Tensor:
    """Works in f64, since models count bits with it, and in f32 the quotient for 8192 would be just under 13."""
    return cast(x, DType.F64).pipe("log") / math.log(2)


@converts("sign")
def sign(node: AtenNode, x: Tensor) -> Tensor:
    return x.pipe("eq", x).pipe("where", maths.sign(x), 0)


@converts("isnan")
def is_nan(node: AtenNode, x: Tensor) -> Tensor:
    return x.pipe("ne", x)


@converts("hardtanh", "relu6")
def hardtanh(node: AtenNode, x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    return x.pipe("clamp", *((0, 6) if node.kind == "relu6" else (low, high)))


@converts("elu")
def elu(node: AtenNode, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    x = x if scale == input_scale == 1 else cast(x, x.dtype.compute_type)
    if input_scale != 1:
        return maths.scaled(x.pipe("gt", 0).pipe("where", x, (x * input_scale).pipe("expm1") * alpha), scale)
    return maths.scaled(x.pipe("elu", alpha=alpha), scale)


@converts("masked_fill")
def masked_fill(node: AtenNode, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return mask.pipe("where", maths.element_for(x, value), x)


@converts("threshold")
def threshold(node: AtenNode, x: Tensor, least: float, value: float) -> Tensor:
    return masked_fill(node, x, x.pipe("le", maths.element_for(x, least)), value)


@converts("softmax", "log_softmax", "_softmax", "_log_softmax")
def softmax(node: AtenNode, x: Tensor, dim: int, dtype: object = None) -> Tensor:
    return cast(x, node.dtype).pipe(node.kind.removeprefix("_"), dim=dim)


@converts("sum", "mean", "amax", "amin", "logsumexp")
def reduction(node: AtenNode, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Tensor:
    return maths.reduced(cast(x, node.dtype), node.kind, _axes(x, dim), keepdim)


@converts("cumsum", "cumprod", "logcumsumexp")
def cumulative(node: AtenNode, x: Tensor, dim: int, dtype: object = None) -> Tensor:
    return cast(x, node.dtype).pipe(node.kind, dim) if x.rank else x


@converts("prod")
def product_of(
    node: AtenNode, x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: object = None
) -> Tensor:
    return cast(x, node.dtype).pipe("prod", dim=dim, keepdim=keepdim) if x.rank else x


@converts("any", "all")
def truth(node: AtenNode, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    witnesses = x.pipe("ne" if node.kind == "any" else "eq", False)
    count = maths.reduced(witnesses, "sum", [] if dim == [] else _axes(x, dim), keepdim)
    return count.pipe("ne" if node.kind == "any" else "eq", 0)


@converts("max", "min")
def extreme(node: AtenNode, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor | list[Tensor]:
    if isinstance(dim, Tensor):
        return x.pipe(f"{node.kind}imum", dim)
    values = maths.reduced(x, f"a{node.kind}", _axes(x, dim), keepdim)
    return values if dim is None else [values, arg_extreme(node, x, dim, keepdim)]


@converts("argmax", "argmin")
def arg_extreme(node: AtenNode, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return (maths.reversed_order(x) if node.kind.endswith("min") else x).pipe("argmax", dim=dim, keepdim=keepdim)


@converts("linalg_vector_norm")
def norm(
    node: AtenNode, x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: object = None
) -> Tensor:
    return cast(x, node.dtype).pipe("norm", p=ord, dim=collapsed(_axes(x, dim)), keepdim=keepdim)


@converts("cdist", "_cdist_forward")
@maths.in_full_width
def distances(node: AtenNode, a: Tensor, b: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    """The distance between each pair of rows. Like PyTorch, it finds Euclidean ones by a product if there are many."""
    many = any(nonnegative(each.shape[-2] - _FEW_ROWS - 1) for each in (a, b))
    if p != 2 or not (compute_mode == 1 or (many and not compute_mode)):
        return (unsqueeze(a, -2) - unsqueeze(b, -3)).pipe("norm", p=p, dim=-1)
    left, right = ((each * each).pipe("sum", dim=-1, keepdim=True) for each in (a, b))
    squares = left - a.pipe("matmul", transpose(b, -1, -2)) * 2 + transpose(right, -1, -2)
    return squares.pipe("relu").pipe("sqrt")


@converts("var", "std", "var_mean", "std_mean")
@maths.in_full_width
def spread(
    node: AtenNode, x: Tensor, *given: Any, correction: float | None = None, keepdim: bool = False
) -> list[Tensor]:
    """A variance or a standard deviation, and the mean. The older forms take `unbiased`, which is the correction."""
    named = dict(zip(["unbiased"] if node.overload == "default" else ["dim", "unbiased", "keepdim"], given))
    axes, keepdim = _axes(x, named.get("dim")), named.get("keepdim", keepdim)
    correction = int(named.get("unbiased", True)) if correction is None else correction
    expect(correction % 1 == 0, "its correction is not whole")
    count = node.builder.sizes(maximum(product(x.shape[axis] for axis in axes) - int(correction), 0))
    length = (x - maths.reduced(x, "mean", axes, True)).pipe("norm", dim=collapsed(axes), keepdim=keepdim)
    deviation = length / cast(count, DType.F64).pipe("sqrt")
    return [deviation if "std" in node.kind else deviation * deviation, maths.reduced(x, "mean", axes, keepdim)]


def _tensor(node: AtenNode, value: Tensor | float) -> Tensor:
    """An operand as a tensor of the result's element type."""
    return cast(value, node.dtype) if isinstance(value, Tensor) else node.builder.full((), value, node.dtype)


def _axes(x: Tensor, dim: Dims) -> list[int]:
    """The axes that `dim` names, in order. `None` or an empty list means all of them."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return sorted(axis_of(each, x.rank) for each in dims) if x.rank else []
