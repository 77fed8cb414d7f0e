"""ATen's arithmetic on complex tensors."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.complexes import Complex, Real, bilinear
from cgraph.compiler.importers.from_torch.complexes import COMPLEX_CONVERTERS, converts_complex, for_parts
from cgraph.compiler.importers.from_torch.node import CONVERTERS, AtenNode
from cgraph.compiler.importers.from_torch.opaque import STAND_INS
from cgraph.compiler.importers.moves import cast, unsqueeze
from cgraph.compiler.ir.types import DType

_ARITHMETIC = "add", "sub", "mul", "div", "true_divide", "add_", "sub_", "mul_", "div_", "__truediv__", "__rsub__"


def _with_sizes_as_tensors(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for arithmetic. PyTorch would freeze a dynamic size in making a complex number of it."""
    if any(isinstance(each, torch.Tensor) and each.is_complex() for each in args):
        symbolic = torch.SymInt | torch.SymFloat
        args = (*(torch.full((), each, dtype=torch.float64) if isinstance(each, symbolic) else each for each in args),)
    return function(*args, **kwargs)


def _mean(function: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `mean`, which would freeze the number of complex elements."""
    if not input.is_complex() or kwargs.keys() & {"dtype", "out"}:
        return function(input, *args, **kwargs)
    return torch.complex(function(input.real, *args, **kwargs), function(input.imag, *args, **kwargs))


_FUNCTIONS = [getattr(owner, name) for owner in (torch, torch.Tensor) for name in _ARITHMETIC if hasattr(owner, name)]
STAND_INS.update({function: functools.partial(_with_sizes_as_tensors, function) for function in _FUNCTIONS})
STAND_INS.update({function: functools.partial(_mean, function) for function in (torch.mean, torch.Tensor.mean)})


def _complex(node: AtenNode, value: Any) -> Complex:
    """A tensor or a number as a complex tensor of the precision that the node works in."""
    dtype = node.dtype if node.dtype.is_float else DType.F64
    if isinstance(value, Complex):
        return value.cast(dtype)
    if isinstance(value, int | float | complex):
        return Complex.number(node.builder, value, dtype)
    return Complex.of(cast(value if isinstance(value, Tensor) else node.builder.sizes(value), dtype))


def _factor(node: AtenNode, value: Complex | complex | Real) -> Complex | Real:
    """An operand of a product, which stays real if it is."""
    if isinstance(value, Complex | complex):
        return _complex(node, value)
    return cast(value, node.dtype) if isinstance(value, Tensor) else value


@COMPLEX_CONVERTERS.converts("to", "_to_copy", "type_as")
def to(node: AtenNode, x: Tensor | Complex, *how: object, **options: object) -> Tensor | Complex:
    if node.results[0].is_complex():
        return _complex(node, x)
    if isinstance(x, Tensor):
        return x
    return x.abs() if node.dtype == DType.BOOL else x.parts[0]


@COMPLEX_CONVERTERS.converts("ones", "ones_like", "new_ones")
def ones(node: AtenNode, *sizes: object, dtype: object = None) -> Tensor:
    return _complex(node, 1).pairs.pipe("expand", node.shape)


@COMPLEX_CONVERTERS.converts("add", "sub", "rsub")
def add(node: AtenNode, a: Any, b: Any, alpha: Any = 1) -> Complex:
    a, b = (b, a) if node.kind == "rsub" else (a, b)
    combine: Callable[[Complex, Complex], Complex] = operator.add if node.kind == "add" else operator.sub
    return combine(_complex(node, a), _complex(node, b) * _factor(node, alpha))


@COMPLEX_CONVERTERS.converts("mul")
def multiply(node: AtenNode, a: Any, b: Any) -> Complex:
    a, b = (a, b) if isinstance(a, Complex | complex) else (b, a)
    return _complex(node, a) * _factor(node, b)


@COMPLEX_CONVERTERS.converts("div", "reciprocal")
def divide(node: AtenNode, a: Any, b: Any = None, rounding_mode: None = None) -> Complex:
    a, b = (1, a) if node.kind == "reciprocal" else (a, b)
    return _complex(node, a) / _factor(node, b)


@COMPLEX_CONVERTERS.converts("pow", "sqrt", "rsqrt")
def power(node: AtenNode, base: Any, exponent: Any = None) -> Complex:
    return _complex(node, base).pow({"sqrt": 0.5, "rsqrt": -0.5}.get(node.kind) or _factor(node, exponent))


@COMPLEX_CONVERTERS.converts("abs", "angle", "sgn", "exp", "log")
def function(node: AtenNode, x: Complex) -> Any:
    return getattr(x, node.kind)()


@converts_complex("_conj", "_conj_physical", "conj_physical")
def conjugate(node: AtenNode, x: Tensor | Complex) -> Tensor | Complex:
    return x.conj() if isinstance(x, Complex) else x


@converts_complex("_neg_view")
def negated(node: AtenNode, x: Tensor | Complex) -> Tensor | Complex:
    """How PyTorch takes the imaginary part of a conjugate."""
    return -x


@COMPLEX_CONVERTERS.converts("eq", "ne")
def compare(node: AtenNode, a: Any, b: Any) -> Tensor:
    b = Complex.number(node.builder, b, a.pairs.dtype) if isinstance(b, int | float | complex) else b
    real, imag = (p.pipe(node.kind, q) for p, q in zip(_complex(node, a).parts, _complex(node, b).parts))
    return real.pipe("logical_and" if node.kind == "eq" else "logical_or", imag)


@COMPLEX_CONVERTERS.converts("isnan")
def is_nan(node: AtenNode, x: Complex) -> Tensor:
    return compare(replace(node, kind="ne"), x, x)


@COMPLEX_CONVERTERS.converts("var", "std")
def spread(node: AtenNode, x: Complex, *arguments: Any, **keywords: Any) -> Tensor:
    real, imag = (CONVERTERS[node.kind](node, part, *arguments, **keywords)[0] for part in x.parts)
    return Tensor.__add__(real, imag) if node.kind == "var" else Complex.of(real, imag).abs()


@COMPLEX_CONVERTERS.converts("linalg_vector_norm")
def norm(node: AtenNode, x: Complex, *arguments: Any, **keywords: Any) -> Any:
    return CONVERTERS[node.kind](node, x.abs(), *arguments, **keywords)


@COMPLEX_CONVERTERS.converts("matmul", "mm", "bmm", "mv", "dot")
def matmul(node: AtenNode, a: Complex, b: Complex) -> Complex:
    return bilinear(functools.partial(node.builder.call, "matmul"), a, b)


@COMPLEX_CONVERTERS.converts("linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d")
def layer(node: AtenNode, x: Complex, weight: Complex, bias: Complex | None = None, *rest: Any) -> Complex:
    """A layer with complex weights, as four real ones."""
    result = bilinear(lambda a, b: CONVERTERS[node.kind](for_parts(node), a, b, None, *rest), x, weight)
    spatial = range(1, weight.pairs.rank - 2)
    return result + Complex(unsqueeze(bias.pairs, *spatial)) if bias else result


@COMPLEX_CONVERTERS.converts("einsum")
def einsum(node: AtenNode, equation: str, operands: Sequence[Any], path: object = None) -> Complex:
    """Multiplies out the operands' parts. Each choice of parts gives a power of i."""
    totals: list[Tensor | None] = [None, None]
    for choice in itertools.product(range(2), repeat=len(operands)):
        parts = [_complex(node, each).parts[k] for each, k in zip(operands, choice)]
        term, turns = CONVERTERS[node.kind](for_parts(node), equation, parts), sum(choice)
        term = term if turns % 4 < 2 else -term
        totals[turns % 2] = total + term if (total := totals[turns % 2]) else term
    assert totals[0]
    return Complex.of(totals[0], totals[1])
