"""The gradient of a convolution with respect to its weight."""

import functools
import math
from dataclasses import replace
from typing import Literal

import numpy as np

from cgraph.compiler.ir.graph import Arrays, Builder, Compute, Graph, Input, Node, Order, ShapeOf, Value
from cgraph.compiler.ir.sizes import Shape, Size, ceil_div, fixed, product
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.compiler.kernels.cudnn_graph import CudnnExpr, to_graph
from cgraph.compiler.kernels.program import Alternative
from cgraph.compiler.kernels.target import MmaType, cudnn_has
from cgraph.compiler.kernels.views import ALIGNMENT, View, channels_last
from cgraph.compiler.lowering.alternatives import AlternativeBuilder, cudnn_first
from cgraph.compiler.lowering.context import Lowerable, LoweringContext
from cgraph.compiler.lowering.contractions import MANY_CHANNELS
from cgraph.compiler.lowering.lower import lower_part
from cgraph.compiler.ops.call import Call, Ints
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.convolution import Convolution, Paddings, resolved_padding
from cgraph.compiler.ops.dense import Linear, Matmul
from cgraph.compiler.ops.filters import as_image, cudnn_attributes, expect_channels
from cgraph.compiler.ops.frames import Unfold
from cgraph.compiler.ops.padding import pad_axis
from cgraph.compiler.ops.registry import operation, with_ranks
from cgraph.compiler.ops.shape import Cat, Slice, permuted, reshaped
from cgraph.grammar.diagnostics import Code
from cgraph.grammar.frozen import frozen
from cgraph.grammar.text import START

_MOST_TAPS, _MOST_PARTS = 16, 32  # that are unfolded at a time, and how often
_FEW_TAPS = 32  # with more, the copy costs more than cuDNN loses on few channels


@frozen
class FilterGradient(Lowerable):
    """The gradient of a `Convolution`'s weight, from its input and the cotangent of its result, `grad_output`."""

    input: Value
    weight_size: tuple[int, ...]
    grad_output: Value
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int] | Literal["same"], ...]
    dilation: tuple[int, ...]
    groups: int = 1
    allow_tf32: bool = True

    @property
    def name(self) -> str:
        return f"conv{len(self.stride)}d_weight"

    @functools.cached_property
    def convolution(self) -> Convolution:
        """The convolution whose gradient it is. Its weight is a placeholder."""
        type = TensorType(self.input.dtype, self.weight_size)
        return Convolution(
            input=self.input,
            weight=Value(Node(Input("weight", type), (type,), START)),
            bias=None,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            allow_tf32=self.allow_tf32,
        )

    def infer(self, builder: Builder) -> TensorType:
        result = self.convolution.infer(builder)
        message = f"`{self.name}` needs a `grad_output` of {result}, found {self.grad_output.type}"
        for given, wanted in zip(self.grad_output.shape, result.shape):
            builder.require_equal(given, wanted, message)
        return self.convolution.weight.type

    def multiply_adds(self, result: Shape) -> Size:
        return product((*self.grad_output.shape, *self.weight_size[1:]))

    def operand_order(self, wanted: Order | None) -> Order | None:
        return channels_last(self.input.rank)

    def prepare(self, shape_of: ShapeOf) -> Compute:
        unfold, filters = self.convolution.unfolder(shape_of(self.input)), self.weight_size[0] // self.groups

        def compute(arrays: Arrays) -> Array:
            signal = arrays[self.grad_output].swapaxes(0, 1)
            total = np.zeros((self.groups, filters, math.prod(self.weight_size[1:])), signal.dtype)
            for part, columns in unfold(arrays[self.input]):
                total += signal[:, *part].reshape(self.groups, filters, -1) @ columns.swapaxes(1, 2)
            return total.reshape(self.weight_size)

        return compute

    def as_products(self, builder: Builder) -> Value:
        """Emits it as products with the unfolded input. Those take a copy, so a large filter goes in parts."""
        rank, (rows, *rest) = self.input.rank, self.weight_size[2:]
        step, taps = max(_MOST_TAPS // math.prod(rest), ceil_div(rows, _MOST_PARTS)), self._taps(builder)
        positions, filters = product(taps.shape[: rank - 1]), self.weight_size[0] // self.groups
        signal = permuted(builder, self.grad_output, channels_last(rank))
        signal = permuted(builder, reshaped(builder, signal, (positions, self.groups, filters)), (1, 2, 0))

        def part(first: int) -> Value:
            own = taps if step >= rows else builder.emit(Slice(taps, rank, first, first + step))
            columns = reshaped(builder, own, (positions, self.groups, product(own.shape[rank:])))
            return _grouped_product(builder, signal, permuted(builder, columns, (1, 0, 2)))

        parts = [*map(part, range(0, rows, step))]
        whole = builder.emit(Cat((*parts,), 2)) if len(parts) > 1 else parts[0]
        stored = reshaped(builder, whole, tuple(self.weight_size[axis] for axis in channels_last(rank)))
        return permuted(builder, stored, (0, rank - 1, *range(1, rank - 1)))

    def _taps(self, builder: Builder) -> Value:
        """What each output reads, as `[batch, *positions, groups, *kernel, channels of a group]`."""
        rank, windows = self.input.rank, self.convolution.windows(self.input.shape)
        taps = permuted(builder, self.input, channels_last(rank))
        taps = reshaped(builder, taps, (*taps.shape[:-1], self.groups, self.weight_size[1]))
        for axis, window in enumerate(windows, start=1):
            taps = pad_axis(builder, taps, axis, window.before, window.after)
        for axis, window in enumerate(windows, start=1):
            taps = builder.emit(Unfold(taps, axis, window.reach, window.stride))
            taps = builder.emit(Slice(taps, taps.rank - 1, step=window.dilation)) if window.dilation > 1 else taps
        return permuted(builder, taps, (*range(rank), *range(rank + 1, taps.rank), rank))

    def lower(self, context: LoweringContext) -> None:
        """Offers cuDNN's `conv_wgrad`, and `as_products` as nested kernels, which is faster for small filters."""
        mma, builder = self.convolution.mma(context.target), Builder(Graph(self.name), context.nodes[0].span)
        input, grad_output = (builder.emit(Input(str(k), value.type)) for k, value in enumerate(self.operands))
        result = replace(self, input=input, grad_output=grad_output).as_products(builder)
        operands = [context.views[value] for value in self.operands]
        target = replace(context.target, tf32_linears=mma == MmaType.TF32)
        kernels, views = lower_part(builder.graph, operands, [result], target)
        output = context.define(views[result])
        alternatives = [Alternative("products with the unfolded input", (*kernels,))]
        if not any(window.is_vast for window in self.convolution.windows(self.input.shape)):
            is_small = self.weight_size[1] < MANY_CHANNELS and math.prod(self.weight_size[2:]) <= _FEW_TAPS
            alternatives.insert(int(is_small and self.groups == 1), self._by_cudnn(context, output))
        context.add_kernel(*(cudnn_first(alternatives) if context.target.prefers_cudnn else alternatives))

    def _by_cudnn(self, context: LoweringContext, output: View) -> Alternative:
        """Unequal padding is done first, since some of cuDNN's engines accept it and then give a wrong result."""
        input, grad_output = (context.views[value] for value in self.operands)
        alternative, windows = AlternativeBuilder(), self.convolution.windows(input.shape)
        if any(window.before != window.after for window in windows):
            input = self.convolution.padded(input, alternative)
            windows = [replace(each, before=0, after=0) for each in windows]
        order = channels_last(as_image(output).rank)
        images = tuple(alternative.dense(as_image(view), order) for view in (input, grad_output))
        head = CudnnExpr("conv_wgrad", images, cudnn_attributes(windows))
        tensor_cores = cudnn_has(self.convolution.mma(context.target))
        alternative.add(to_graph(head, alternative.destination(as_image(output), order), tensor_cores))
        return alternative.finish("cuDNN conv_wgrad")


def _grouped_product(builder: Builder, left: Value, right: Value) -> Value:
    """The products of two stacks of matrices. A single one is a `Linear`, which has more ways to run."""
    if left.shape[0] != 1:
        return builder.emit(Matmul(left, right))
    left, right = (reshaped(builder, each, each.shape[1:]) for each in (left, right))
    width = fixed(right.shape[1])
    aligned = pad_axis(builder, right, 1, 0, -width % (ALIGNMENT // right.dtype.bytes))  # or cuDNN may refuse it
    result = builder.emit(Linear(left, permuted(builder, aligned, (1, 0)), None))
    # A copy, not a slice: every alternative has to fill all of the kernel's buffer, or they cannot be compared.
    result = pad_axis(builder, result, 1, 0, width - aligned.shape[1])
    return reshaped(builder, result, (1, *result.shape))


@operation("Convolution", *(f"{name}_weight" for name in with_ranks("conv")))
def conv_weight(
    call: Call,
    input: Value,
    weight_size: tuple[int, ...],
    grad_output: Value,
    stride: Ints = 1,
    padding: Paddings = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    allow_tf32: bool = True,
) -> Value:
    """The gradient of a convolution's weight, from its input and its result's gradient, as in `torch.nn.grad`."""
    rank = call.spatial_rank + 2
    complaint = f"needs {rank} values for `weight_size`, found {len(weight_size)}"
    call.expect(len(weight_size) == rank, complaint, code=Code.RANK, argument="weight_size")
    call.expect_at_least(1, weight_size=min(weight_size), groups=groups)
    channels = expect_channels(call, input)
    call.expect_rank(grad_output, rank, rank, "a `grad_output` that is shaped like the convolution's result")
    call.expect_float(grad_output)
    complaint = f"cannot apply filters of {list(weight_size)} in {groups} groups to {input.type}"
    call.expect(weight_size[1] * groups == channels and weight_size[0] % groups == 0, complaint, code=Code.SHAPE)
    stride, dilation = call.per_axis("stride", stride), call.per_axis("dilation", dilation)
    amounts = resolved_padding(call, padding, weight_size[2:], stride, dilation)
    grad_output = converted(call, grad_output, input.dtype)
    return call.emit(FilterGradient(input, weight_size, grad_output, stride, amounts, dilation, groups, allow_tf32))
