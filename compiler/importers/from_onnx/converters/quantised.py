"""The operators of quantised models, computed in floats by the ordinary layers.

A quantised tensor is a `Widened` integer. Weights are turned back into floats at import. Activations are rounded and
clipped as the file says, since a quantiser may have folded a ReLU into their range.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from cgraph.compiler.importers.builder import Statement, Tensor
from cgraph.compiler.importers.from_onnx.node import CONVERTERS, Integers, OnnxNode, Widened, converts
from cgraph.compiler.importers.from_onnx.tensors import dtype_of, integer_range, type_name
from cgraph.compiler.importers.maths import reduced
from cgraph.compiler.importers.moves import along, axis_of, cast, cat, cut, movedim, reshape, split, tile, transpose
from cgraph.compiler.importers.refusals import expect
from cgraph.compiler.ir.sizes import fixed, product
from cgraph.compiler.ir.types import DType
from cgraph.compiler.ops.registry import Function

_UINT8, _INT32 = onnx.TensorProto.UINT8, onnx.TensorProto.INT32
_MICROSOFT = "com.microsoft."
# Bytes are divided by this before a product. That is exact in any float, and keeps the sums within the range of f16.
_SHRINK = 256


def quantised(*kinds: str) -> Callable[[Function], Function]:
    """A decorator that registers a converter which may be given widened integers."""

    def register(function: Function) -> Function:
        function.is_quantised = True  # type: ignore[attr-defined]
        return converts(*kinds)(function)

    return register


@dataclass(frozen=True)
class _Grid:
    """The values that a quantised tensor can stand for: `(integer - zero) * scale`.

    axis: the one along which they vary, if they are vectors.
    block: how many neighbours on that axis share them, if they have the tensor's rank.
    """

    scale: Tensor | None
    zero: Tensor | None
    axis: int = 1
    block: int = 0

    def real(self, integers: Tensor) -> Tensor:
        """The floats that the integers stand for."""
        expect(integers.dtype.is_integer, f"it needs quantised integers, found {integers}")
        x = cast(integers, DType.F32)
        if (zero := self._fitted(self.zero, x)) and zero.fill != 0:
            x = x - zero
        x = x * scale if (scale := self._fitted(self.scale, x)) else x
        return replace(x, label=integers.label.removesuffix("_quantized")) if x.statement is None else x

    def in_steps(self, x: Tensor) -> Tensor:
        """Floats as multiples of the scale. They are in f32 whatever the option `precision` says."""
        x = x.builder.pinned(x)
        return x / scale if (scale := self._fitted(self.scale, x)) else x

    def rounded(self, x: Tensor, data_type: int) -> Widened:
        """The nearest integers of a type, with ties to even."""
        steps, zero = self.in_steps(x).pipe("round"), self._fitted(self.zero, x)
        steps = steps + zero if zero and zero.fill != 0 else steps
        low, high = integer_range(data_type)
        return Widened(_as_integer(steps.pipe("clamp", low, high)), data_type)

    def _fitted(self, given: Tensor | None, x: Tensor) -> Tensor | None:
        """A scale or a zero point as a float that broadcasts against `x`."""
        if given is None:
            return None
        given = cast(given, DType.F32)
        if self.block:
            axis = axis_of(self.axis, x.rank)
            counts = [self.block if k == axis else 1 for k in range(x.rank)]
            return cut(tile(given, counts, neighbours=True), axis, None, x.shape[axis])
        if product(given.shape) == 1:
            return reshape(given, ())
        return along(given, axis_of(self.axis, x.rank), x.rank) if given.rank == 1 else given


def _as_integer(whole: Tensor) -> Tensor:
    """Casts whole numbers to integers, and notes that a cast back would only give them again."""
    integers = cast(whole, DType.I32)
    if integers.known is None:
        whole.builder.equate(Statement("cast", (integers, DType.F32), {}), whole)
    return integers


def _filled(inputs: Sequence[Any], count: int) -> list[Any]:
    """A node's inputs, with `None` for the optional ones that it leaves off the end."""
    return [*inputs, *[None] * (count - len(inputs))]


def _in_floats(node: OnnxNode, kind: str, *inputs: Any, **attributes: Any) -> Tensor:
    """Converts the operator that a quantised one stands for, and gives its first result."""
    inner = replace(node, kind=kind, sole_reader=[False] * len(inputs), widened=[None] * len(inputs))
    results: Tensor | list[Tensor] = CONVERTERS[kind](inner, *inputs, **attributes)
    return results[0] if isinstance(results, list) else results


def _requantised(node: OnnxNode, x: Tensor, scale: Tensor, zero: Tensor | None, position: int) -> Widened:
    """A result, in the type of its zero point, which is the input at `position`, or else of the first input."""
    data_type = node.widened[position if zero else 0]
    expect(data_type, "its result is not of a quantised type")
    return _Grid(scale, zero).rounded(x, data_type or _UINT8)


@quantised("QuantizeLinear", f"{_MICROSOFT}QuantizeLinear")
def quantize(
    node: OnnxNode,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Widened:
    """`saturate` concerns only 8-bit floats. The quotient is rounded to the type that `precision` or the scale has."""
    data_type = (node.widened[2] or _INT32) if zero else output_dtype or _UINT8
    expect(integer_range(data_type)[1] < 1 << 16, f"it cannot quantise to {type_name(data_type)}")
    grid, dtype = _Grid(scale, zero, axis, block_size), dtype_of(precision) if precision else scale.dtype
    if dtype.is_half:
        x, grid = cast(grid.in_steps(x), dtype), replace(grid, scale=None)
    return grid.rounded(x, data_type)


@quantised("DequantizeLinear", f"{_MICROSOFT}DequantizeLinear")
def dequantize(
    node: OnnxNode,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    return cast(_Grid(scale, zero, axis, block_size).real(x), dtype)


@quantised("DynamicQuantizeLinear")
def quantize_dynamically(node: OnnxNode, x: Tensor) -> list[Any]:
    """Quantises to bytes that span the tensor's own range, with 0 in it. Gives them, the scale and the zero point."""
    x = node.builder.pinned(x)
    axes = range(x.rank)
    high, depth = (reduced(each, "amax", axes, False).pipe("relu") for each in (x, -x))
    scale = (high + depth).pipe("eq", 0).pipe("where", 1.0, (high + depth) / 255)
    zero = (depth / scale).pipe("round").pipe("clamp", 0, 255)
    return [_Grid(scale, zero).rounded(x, _UINT8), scale, Widened(_as_integer(zero), _UINT8)]


def _shrunk(node: OnnxNode, integers: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """An operand of a product of integers, as floats below 1."""
    return _Grid(node.builder.constant(np.array(1 / _SHRINK), DType.F32), zero, axis).real(integers)


def _unshrunk(sums: Tensor) -> Tensor:
    return _as_integer((sums.builder.pinned(sums) * _SHRINK**2).pipe("round"))


def _product(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    return _in_floats(node, "MatMul", node.builder.unpinned(a), node.builder.unpinned(b))


@quantised("MatMulInteger")
def matmul_integer(
    node: OnnxNode, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return _unshrunk(_product(node, _shrunk(node, a, a_zero, -2), _shrunk(node, b, b_zero, -1)))


@quantised("ConvInteger")
def conv_integer(
    node: OnnxNode, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **options: Any
) -> Tensor:
    return _unshrunk(_in_floats(node, "Conv", _shrunk(node, x, x_zero, 1), _shrunk(node, w, w_zero, 0), **options))


@quantised(f"{_MICROSOFT}MatMulIntegerToFloat")
def matmul_to_float(
    node: OnnxNode,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    result = _product(node, _Grid(a_scale, a_zero, -1).real(a), _Grid(b_scale, b_zero, -1).real(b))
    return cast(result + bias if bias else result, a_scale.dtype)


@quantised(f"{_MICROSOFT}DynamicQuantizeMatMul")
def dynamic_matmul(
    node: OnnxNode, a: Tensor, b: Tensor, scale: Tensor, zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    integers, a_scale, a_zero = quantize_dynamically(node, a)
    return matmul_to_float(node, integers.tensor, b, a_scale, scale, a_zero.tensor, zero, bias)


@quantised(f"{_MICROSOFT}DynamicQuantizeLSTM")
def dynamic_lstm(node: OnnxNode, x: Tensor, w: Tensor, r: Tensor, *others: Tensor | None, **options: Any) -> Any:
    """An LSTM with quantised, transposed matrices.

    ONNX Runtime rounds the hidden state at each step, over the whole batch, which no recurrent kernel can. Only the
    initial one is rounded here, so a model that takes one frame at a call loses nothing.
    """
    bias, lengths, h, c, peepholes, w_scale, w_zero, r_scale, r_zero = others

    def matrix(integers: Tensor, *grid: Tensor | None) -> Tensor:
        scale, zero = (each and reshape(each, (each.shape[0], 1, product(each.shape[1:]))) for each in grid)
        return transpose(_Grid(scale, zero).real(integers), 1, 2)

    def rounded(tensor: Tensor) -> Tensor:
        integers, scale, zero = quantize_dynamically(node, tensor)
        return _Grid(scale, zero.tensor).real(integers.tensor)

    if h and h.fill != 0:
        directions = split(h, 0, [1] * fixed(w.shape[0]))
        h = node.builder.unpinned(cat([*map(rounded, directions)], 0))
    matrices = matrix(w, w_scale, w_zero), matrix(r, r_scale, r_zero)
    return CONVERTERS["LSTM"](
        replace(node, kind="LSTM"), rounded(x), *matrices, bias, lengths, h, c, peepholes, **options
    )


@quantised("QLinearConv", f"{_MICROSOFT}QLinearConv")
def linear_conv(node: OnnxNode, *inputs: Any, channels_last: int = 0, **options: Any) -> Widened:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = _filled(inputs, 9)
    x = _Grid(x_scale, x_zero).real(movedim(x, -1, 1) if channels_last else x)
    bias = bias and _Grid(reshape(x_scale, ()) * w_scale, None, 0).real(bias)
    result = _in_floats(node, "Conv", x, _Grid(w_scale, w_zero, 0).real(w), bias, **options)
    return _requantised(node, movedim(result, 1, -1) if channels_last else result, scale, zero, 7)


@quantised("QLinearMatMul")
def linear_matmul(node: OnnxNode, *inputs: Tensor) -> Widened:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    result = _product(node, _Grid(a_scale, a_zero, -2).real(a), _Grid(b_scale, b_zero, -1).real(b))
    return _requantised(node, result, scale, zero, 7)


@quantised(f"{_MICROSOFT}QGemm")
def linear_gemm(node: OnnxNode, *inputs: Any, alpha: float = 1, transA: int = 0, transB: int = 0) -> Tensor | Widened:
    """Its result is a float unless it is given a scale."""
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = _filled(inputs, 9)
    bias = bias and _Grid(reshape(a_scale, ()) * b_scale * alpha, None, -1).real(bias)
    a, b = _Grid(a_scale, a_zero).real(a), _Grid(b_scale, b_zero, 0 if transB else 1).real(b)
    result = _in_floats(node, "Gemm", a, b, bias, alpha=alpha, transA=transA, transB=transB)
    return _requantised(node, result, scale, zero, 8) if scale else result


@quantised(*(f"{_MICROSOFT}QLinear{kind}" for kind in ("Add", "Mul")))
def linear_binary(node: OnnxNode, *inputs: Any) -> Widened:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = _filled(inputs, 8)
    operands = _Grid(a_scale, a_zero).real(a), _Grid(b_scale, b_zero).real(b)
    return _requantised(node, _in_floats(node, node.kind.removeprefix("QLinear"), *operands), scale, zero, 7)


@quantised(*(f"{_MICROSOFT}QLinear{kind}" for kind in ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool")))
def linear_unary(node: OnnxNode, *inputs: Any, channels_last: int = 0, **options: Any) -> Widened:
    x, x_scale, x_zero, scale, zero = _filled(inputs, 5)
    x = _Grid(x_scale, x_zero).real(movedim(x, -1, 1) if channels_last else x)
    result = _in_floats(node, node.kind.removeprefix("QLinear"), x, **options)
    return _requantised(node, movedim(result, 1, -1) if channels_last else result, scale, zero, 4)


@quantised(f"{_MICROSOFT}QLinearSoftmax")
def linear_softmax(node: OnnxNode, *inputs: Any, opset: int, axis: int = -1) -> Widened:
    return linear_unary(replace(node, opset=opset), *inputs, axis=axis)


@quantised(f"{_MICROSOFT}QLinearReduceMean")
def linear_mean(node: OnnxNode, *inputs: Any, axes: Integers, keepdims: int) -> Widened:
    return linear_unary(node, *inputs, axes=axes, keepdims=keepdims)


@quantised(f"{_MICROSOFT}QLinearConcat")
def linear_concat(node: OnnxNode, scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Widened:
    parts = (_Grid(*inputs[k + 1 : k + 3]).real(inputs[k]) for k in range(0, len(inputs), 3))  # type: ignore[arg-type]
    return _requantised(node, _in_floats(node, "Concat", *parts, axis=axis), scale, zero, 1)


@quantised(f"{_MICROSOFT}QLinearWhere")
def linear_where(node: OnnxNode, condition: Tensor, *inputs: Tensor) -> Widened:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    result = condition.pipe("where", _Grid(a_scale, a_zero).real(a), _Grid(b_scale, b_zero).real(b))
    return _requantised(node, result, scale, zero, 8)
