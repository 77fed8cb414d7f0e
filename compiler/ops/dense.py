"""Matrix products."""

from dataclasses import dataclass

import numpy as np

from cgraph.compiler.ir.graph import Arrays, Builder, Op, Value
from cgraph.compiler.ir.initializers import Initializer, default_for
from cgraph.compiler.ir.sizes import Shape, Size, product
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.compiler.lowering.matmul import matmul_kernel
from cgraph.compiler.lowering.products import Form, offer_product
from cgraph.compiler.lowering.program import Rival
from cgraph.compiler.lowering.recipe import Recipe
from cgraph.compiler.lowering.site import Site
from cgraph.compiler.lowering.target import cudnn_has
from cgraph.compiler.lowering.terms import Term
from cgraph.compiler.lowering.tiled.kernel import Axis, Gathering
from cgraph.compiler.lowering.views import ALIGNMENT, View, channels_last, row_major
from cgraph.compiler.lowering.writer import Index, Writer
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.cast import common_type, converted
from cgraph.compiler.ops.habits import as_sequence
from cgraph.compiler.ops.pointwise import broadcast
from cgraph.compiler.ops.registry import operation
from cgraph.compiler.ops.shape import permuted, reshaped
from cgraph.grammar.diagnostics import Code

_POINTWISE_FILTER = (("pre_padding", (0, 0)), ("post_padding", (0, 0)), ("stride", (1, 1)), ("dilation", (1, 1)))


@dataclass(frozen=True)
class Linear(Op):
    input: Value
    weight: Value
    bias: Value | None

    takes_tail = True

    def infer(self, builder: Builder) -> TensorType:
        return TensorType(self.input.dtype, (*self.input.shape[:-1], self.weight.shape[0]))

    def multiply_adds(self, result: Shape) -> Size:
        return product(result) * self.input.shape[-1]

    def compute(self, arrays: Arrays) -> Array:
        input, weight = arrays[self.input], arrays[self.weight]
        output: Array = input.reshape(np.prod(input.shape[:-1], dtype=int), input.shape[-1]) @ weight.T
        if self.bias:
            output += arrays[self.bias]
        return output.reshape(*input.shape[:-1], len(weight))

    def lower(self, site: Site) -> None:
        input, weight = site.views[self.input], site.views[self.weight]
        last = input.rank - 1
        # Rows are taken in the order in which they lie in memory, so a transposed input needs no copy.
        order = (*(axis for axis in input.order if axis != last), last)
        output, mma = site.allocate(order), site.target.linear_type(input.dtype)

        def as_matrix(recipe: Recipe, view: View) -> View:
            return _merge_leading(recipe, view.permute(order), last).unsqueeze(0)

        def as_image(recipe: Recipe, view: View) -> View:
            return as_matrix(recipe, view).permute((1, 2, 0)).unsqueeze(3)

        def matmul_head(recipe: Recipe) -> Term:
            columns = recipe.dense(weight.permute((1, 0)).unsqueeze(0), (0, 2, 1))
            return Term("matmul", (recipe.dense(as_matrix(recipe, input)), columns))

        def convolution_head(recipe: Recipe) -> Term:
            operands = (as_image(recipe, input), weight.with_rank(4, first=0))
            return Term(
                "conv_fprop", tuple(recipe.dense(view, channels_last(4)) for view in operands), _POINTWISE_FILTER
            )

        def direct(writer: Writer, index: Index) -> str:
            # Neighbouring threads take neighbouring outputs, so a constant is laid out for them at load.
            columns = Recipe().dense(weight, (1, 0)) if weight.is_fixed_constant else weight
            total = writer.variable(input.dtype, "0")
            with writer.loop(input.shape[-1]) as k:
                with writer.along(None):
                    value = writer.load(input, [*index[:-1], k])
                with writer.along(0):
                    writer.assign(total, f"{total} + {value} * {writer.load(columns, [index[-1], k])}")
            return total

        tail = site.tail.with_bias(site.views[self.bias].with_rank(output.rank) if self.bias else None)
        # cuDNN's matmul has no engine off the tensor cores, and compiles the tails that come ready for convolutions.
        forms = [Form("cuDNN matmul", matmul_head, as_matrix, row_major(3))] * cudnn_has(mma)
        convolution = Form("cuDNN 1x1 convolution", convolution_head, as_image, channels_last(4))
        forms.insert(0 if tail.names in (["bias"], ["bias", "relu"]) else len(forms), convolution)
        # cuBLAS is hard to beat where it has aligned rows, no tail and the tensor cores.
        aligned = all(size * weight.dtype.bytes % ALIGNMENT == 0 for size in weight.shape)
        gathering = None
        if last and not (cudnn_has(mma) and aligned and set(tail.names) <= {"bias", "relu"}):
            filters, as_channels = weight.with_rank(input.rank, first=0), (order[0], last, *order[1:-1])
            rival = Rival.COMPILED if cudnn_has(mma) else Rival.WITHOUT_TENSOR_CORES
            gathering = Gathering([input], filters, [Axis()] * (last - 1), tail, as_channels, rival, mma)
        offer_product(
            site, output, tail, forms, site.generated(output, tail.after(direct), [last]), mma, last, gathering
        )


@operation("Dense", aliases={"out": "out_features"})
def linear(
    call: Call,
    input: Value,
    out_features: int | None = None,
    bias: bool | Value | None = True,
    *,
    weight: Value | None = None,
    name: str | None = None,
    init: Initializer | None = None,
) -> Value:
    """Multiplies the last axis by a matrix. Weights: `weight`, `bias`."""
    call.expect_rank(input, 1, None, "[..., features]")
    call.expect_float(input)
    if out_features is None:
        call.expect(weight is not None and weight.rank == 2, "needs `out_features`", code=Code.ARGUMENTS)
    else:
        call.expect_at_least(1, out_features=out_features)
    out = weight.shape[0] if weight and out_features is None else out_features or 0
    stage = as_sequence(input, batch_first=True)
    features = (
        input.shape[-1] if weight else call.fixed_size(input, input.rank - 1, "features", "[..., features]", stage)
    )
    layer, default = call.layer(name, init, input.dtype), default_for(features if isinstance(features, int) else 1)
    return call.emit(Linear(input, layer.weight((out, features), weight, default), layer.bias((out,), bias, default)))


@dataclass(frozen=True)
class Matmul(Op):
    """Both operands have rank 2 or more."""

    input: Value
    other: Value

    takes_tail = True

    def infer(self, builder: Builder) -> TensorType:
        message = f"`matmul` cannot broadcast the leading axes of {self.input.type} and {self.other.type}"
        batch = broadcast(builder, [self.input.shape[:-2], self.other.shape[:-2]], message)
        return TensorType(self.input.dtype, (*batch, self.input.shape[-2], self.other.shape[-1]))

    def multiply_adds(self, result: Shape) -> Size:
        return product(result) * self.input.shape[-1]

    def compute(self, arrays: Arrays) -> Array:
        return arrays[self.input] @ arrays[self.other]

    def lower(self, site: Site) -> None:
        output = site.allocate(row_major(site.result.rank))
        batch = output.shape[:-2]
        left, right = (site.views[v].broadcast((*batch, *v.shape[-2:])) for v in (self.input, self.other))

        def as_batch(recipe: Recipe, view: View) -> View:
            return _merge_leading(recipe, view, len(batch))

        def head(recipe: Recipe) -> Term:
            operands = (as_batch(recipe, view) for view in (left, right))
            return Term("matmul", tuple(view.as_dense((0, 2, 1)) or recipe.dense(view) for view in operands))

        recipe, columns, mma = Recipe(), site.views[self.other], site.target.linear_type(left.dtype)
        if columns.strides[-1] != 1 and left.shape[-2] != 1:  # neighbouring threads take neighbouring columns
            columns = recipe.dense(columns)
        recipe.add(matmul_kernel(left, columns.broadcast(right.shape), site.tail, output))
        # cuDNN's matmul has no engine off the tensor cores.
        forms = [Form("cuDNN matmul", head, as_batch, row_major(3))] if cudnn_has(mma) else []
        offer_product(site, output, site.tail, forms, recipe.finish("generated"), mma, output.rank - 1)


@operation("Dense")
def matmul(call: Call, input: Value, other: Value) -> Value:
    """The matrix product, with NumPy's rules for vectors and batches."""
    for operand in (input, other):
        call.expect_rank(operand, 1, None, "vectors or matrices")
        call.expect_float(operand)
    message = f"`matmul` cannot multiply {input.type} by {other.type}"
    call.require_equal(input.shape[-1], other.shape[max(other.rank - 2, 0)], message)
    dtype = common_type(input.dtype, other.dtype)
    input, other = converted(call, input, dtype), converted(call, other, dtype)
    if other.rank == 1:
        return reshaped(
            call, call.emit(Linear(input, reshaped(call, other, (1, *other.shape)), None)), input.shape[:-1]
        )
    if other.rank == 2:
        return call.emit(Linear(input, permuted(call, other, (1, 0)), None))
    if input.rank == 1:
        row = call.emit(Matmul(reshaped(call, input, (1, *input.shape)), other))
        return reshaped(call, row, (*row.shape[:-2], row.shape[-1]))
    return call.emit(Matmul(input, other))


def _merge_leading(recipe: Recipe, view: View, leading: int) -> View:
    return recipe.reshape(view, (product(view.shape[:leading]), *view.shape[leading:]))
