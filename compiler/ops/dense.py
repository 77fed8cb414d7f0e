"""Matrix products."""

import math

from cgraph.compiler.ir.graph import Arrays, Builder, Order, Value
from cgraph.compiler.ir.initializers import Initializer, default_for
from cgraph.compiler.ir.sizes import Shape, Size, fixed, nonnegative, product
from cgraph.compiler.ir.traits import TakesEpilogue
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.compiler.kernels.cudnn_graph import CudnnExpr
from cgraph.compiler.kernels.epilogue import Epilogue
from cgraph.compiler.kernels.matmul import matmul_kernel
from cgraph.compiler.kernels.target import MmaType, cudnn_has
from cgraph.compiler.kernels.tiled.kernel import Axis, ConvProblem
from cgraph.compiler.kernels.tiled.step import CudnnFit
from cgraph.compiler.kernels.views import ALIGNMENT, View, channels_last, row_major
from cgraph.compiler.kernels.writer import Index, Writer
from cgraph.compiler.lowering.alternatives import AlternativeBuilder, reshaped_weight
from cgraph.compiler.lowering.context import Lowerable, LoweringContext
from cgraph.compiler.lowering.contractions import MANY_CHANNELS, Form, lower_contraction
from cgraph.compiler.lowering.tiled import tiled_leads
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.cast import common_type, converted
from cgraph.compiler.ops.pointwise import broadcast
from cgraph.compiler.ops.registry import operation
from cgraph.compiler.ops.shape import Cat, permuted, reshaped
from cgraph.compiler.ops.suggestions import as_sequence
from cgraph.grammar.diagnostics import Code
from cgraph.grammar.frozen import frozen

_TINY_PRODUCT = 512  # multiply-adds of one matrix; cuDNN would give it a block, where a thread or a few do
_NARROW = 1 << 11  # weights
_DEEP = 1 << 12  # features
_BY_ROWS, _BY_COLUMNS = (0, 1, 2), (0, 2, 1)  # the layouts of a stack of matrices
_GROUPS_IN_ROWS = (1, 0, 2)  # a layout of [groups, rows, features]
_POINTWISE_FILTER = (("pre_padding", (0, 0)), ("post_padding", (0, 0)), ("stride", (1, 1)), ("dilation", (1, 1)))


@frozen
class Linear(Lowerable, TakesEpilogue):
    """`input @ weight.T + bias` over the last axis. The weight is `[out_features, in_features]`, as in PyTorch."""

    input: Value
    weight: Value
    bias: Value | None

    def infer(self, builder: Builder) -> TensorType:
        return TensorType(self.input.dtype, (*self.input.shape[:-1], self.weight.shape[0]))

    def multiply_adds(self, result: Shape) -> Size:
        return product(result) * self.input.shape[-1]

    def leaves_alone(self, axis: int) -> bool:
        return axis < self.input.rank - 1

    def mapped_axis(self, position: int, axis: int) -> int | None:
        return self.input.rank - 1 if position and axis == 0 else super().mapped_axis(position, axis)

    def compute(self, arrays: Arrays) -> Array:
        input, weight = arrays[self.input], arrays[self.weight]
        output: Array = input.reshape(math.prod(input.shape[:-1]), input.shape[-1]) @ weight.T
        if self.bias:
            output += arrays[self.bias]
        return output.reshape(*input.shape[:-1], len(weight))

    def reads_in_parts(self, operand: Value, axis: int) -> bool:
        is_features = isinstance(operand.node.op, Cat) and operand == self.input and 0 < axis == operand.rank - 1
        return is_features and self.is_narrow

    @property
    def is_narrow(self) -> bool:
        """Whether it has too few features for cuDNN's tiles."""
        return nonnegative(_NARROW - product(self.weight.shape))

    def lower(self, context: LoweringContext) -> None:
        """Offers the product as a cuDNN matmul, as a 1x1 convolution, and as a plain generated kernel."""
        input, weight = context.views[self.input], context.views[self.weight]
        last = input.rank - 1
        # Rows are taken in the order in which they lie in memory, so a transposed input needs no copy.
        order = (*(axis for axis in input.order if axis != last), last)
        output, mma = context.allocate(order), context.target.linear_type(input.dtype)

        def as_matrix(alternative: AlternativeBuilder, view: View) -> View:
            return _merge_leading(alternative, view.permute(order), last).unsqueeze(0)

        def as_image(alternative: AlternativeBuilder, view: View) -> View:
            return as_matrix(alternative, view).permute((1, 2, 0)).unsqueeze(3)

        def matmul_head(alternative: AlternativeBuilder) -> CudnnExpr:
            columns = _dense_matrix(alternative, weight.permute((1, 0)).unsqueeze(0), _BY_COLUMNS)
            return CudnnExpr("matmul", (_dense_matrix(alternative, as_matrix(alternative, input), _BY_ROWS), columns))

        def convolution_head(alternative: AlternativeBuilder) -> CudnnExpr:
            operands = (as_image(alternative, input), weight.with_rank(4, first=0))
            return CudnnExpr(
                "conv_fprop", tuple(alternative.dense(view, channels_last(4)) for view in operands), _POINTWISE_FILTER
            )

        def direct(writer: Writer, index: Index) -> str:
            # Neighbouring threads take neighbouring outputs, so a constant is laid out for them at load.
            columns = AlternativeBuilder().dense(weight, (1, 0)) if weight.is_fixed_constant else weight
            total = writer.variable(input.dtype, "0")
            with writer.loop(input.shape[-1]) as k:
                with writer.along(None):
                    value = writer.load(input, [*index[:-1], k])
                with writer.along(0):
                    writer.assign(total, f"{total} + {value} * {writer.load(columns, [index[-1], k])}")
            return total

        epilogue = context.epilogue.with_bias(context.views[self.bias].with_rank(output.rank) if self.bias else None)
        # cuDNN's matmul has no engine off the tensor cores. It also compiles at run time the epilogues that are
        # precompiled for convolutions, so with those the 1x1 convolution goes first.
        forms = [Form("cuDNN matmul", matmul_head, as_matrix, row_major(3))] if cudnn_has(mma) else []
        convolution = Form("cuDNN 1x1 convolution", convolution_head, as_image, channels_last(4))
        forms.insert(0 if epilogue.names in (["bias"], ["bias", "relu"]) else len(forms), convolution)
        aligned = all(size * weight.dtype.bytes % ALIGNMENT == 0 for size in weight.shape)
        problem = None
        if last:
            filters, as_channels = weight.with_rank(input.rank, first=0), (order[0], last, *order[1:-1])
            cudnn_fit = CudnnFit.BLAS if aligned and set(epilogue.names) <= {"bias", "relu"} else CudnnFit.COMPILED
            cudnn_fit = CudnnFit.AWKWARD if self.is_narrow else cudnn_fit
            cudnn_fit = cudnn_fit if cudnn_has(mma) else CudnnFit.WITHOUT_TENSOR_CORES
            parts = context.prologue.operands if context.prologue else [input]
            problem = ConvProblem(parts, filters, [Axis()] * (last - 1), epilogue, as_channels, cudnn_fit, mma)
        generated = context.generated(output, epilogue.after(direct), [last])
        precompiled, no_fusion_reason = set(epilogue.before_mask().names) <= {"bias", "relu", "cast"}, None
        if not precompiled and nonnegative(input.shape[-1] - _DEEP):
            no_fusion_reason = "with rows this long, cuDNN's compiled fusions lose more than a separate epilogue costs"
        lower_contraction(context, output, epilogue, forms, generated, mma, last, problem, no_fusion_reason)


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
    """A fully connected layer: multiplies the last axis by a matrix. Weights: `weight`, `bias`."""
    call.expect_rank(input, 1, None, "[..., features]")
    call.expect_float(input)
    if out_features is None:
        is_matrix = weight is not None and weight.rank == 2
        call.expect(is_matrix, "needs `out_features`", code=Code.ARGUMENTS, argument="out_features")
    else:
        call.expect_at_least(1, out_features=out_features)
    out = weight.shape[0] if weight and out_features is None else out_features or 0
    stage = as_sequence(input, batch_first=True)
    if weight:
        features = input.shape[-1]
    else:
        features = call.fixed_size(input, input.rank - 1, "features", "[..., features]", stage)
    layer, default = call.layer(name, init, input.dtype), default_for(features if isinstance(features, int) else 1)
    return call.emit(Linear(input, layer.weight((out, features), weight, default), layer.bias((out,), bias, default)))


@frozen
class Matmul(Lowerable, TakesEpilogue):
    """A batch of matrix products, whose leading axes broadcast. Both operands have rank 2 or more.

    `matmul` emits a `Linear` instead if its second operand is a single matrix or vector.
    """

    input: Value
    other: Value

    def infer(self, builder: Builder) -> TensorType:
        message = f"`matmul` cannot broadcast the leading axes of {self.input.type} and {self.other.type}"
        batch = broadcast(builder, [self.input.shape[:-2], self.other.shape[:-2]], message)
        return TensorType(self.input.dtype, (*batch, self.input.shape[-2], self.other.shape[-1]))

    def multiply_adds(self, result: Shape) -> Size:
        return product(result) * self.input.shape[-1]

    def mapped_axis(self, position: int, axis: int) -> int | None:
        rank, contracted = self.operands[position].rank, 1 + position  # the last axis, or the one before it
        return None if axis == rank - contracted else axis + max(self.input.rank, self.other.rank) - rank

    def compute(self, arrays: Arrays) -> Array:
        return arrays[self.input] @ arrays[self.other]

    def lower(self, context: LoweringContext) -> None:
        """Offers cuDNN's matmul, a tiled kernel if `other` is a stack of weights, and a plain generated kernel."""
        batch = context.result.shape[:-2]
        left, right = (context.views[v].broadcast((*batch, *v.shape[-2:])) for v in (self.input, self.other))
        mma = context.target.linear_type(left.dtype)
        problem = _grouped_linear(left, context.views[self.other].with_rank(left.rank), context.epilogue, mma)
        # A grouped linear layer's groups are usually joined into rows of features next, which should take no copy.
        is_free = problem and tiled_leads(context, problem) and left.rank == 3
        in_rows = is_free and context.wanted_order in (None, _GROUPS_IN_ROWS)
        output = context.allocate(_GROUPS_IN_ROWS if in_rows else row_major(left.rank))

        def as_batch(alternative: AlternativeBuilder, view: View) -> View:
            return _merge_leading(alternative, view, len(batch))

        def head(alternative: AlternativeBuilder) -> CudnnExpr:
            operands = (as_batch(alternative, view) for view in (left, right))
            return CudnnExpr(
                "matmul", tuple(view.as_dense(_BY_COLUMNS) or alternative.dense(view) for view in operands)
            )

        alternative, columns = AlternativeBuilder(), context.views[self.other]
        if columns.strides[-1] != 1 and 1 not in output.shape[-2:]:  # neighbouring threads take neighbouring columns
            columns = alternative.dense(columns)
        alternative.add(matmul_kernel(left, columns.broadcast(right.shape), context.epilogue, output))
        # cuDNN's matmul has no engine off the tensor cores.
        forms = [Form("cuDNN matmul", head, as_batch, row_major(3))] if cudnn_has(mma) else []
        if nonnegative(_TINY_PRODUCT - left.shape[-2] * product(right.shape[-2:])) and not context.target.prefers_cudnn:
            forms = []
        generated = alternative.finish("generated")
        lower_contraction(context, output, context.epilogue, forms, generated, mma, output.rank - 1, problem)


def _grouped_linear(left: View, right: View, epilogue: Epilogue, mma: MmaType | None) -> ConvProblem | None:
    """The product as a grouped 1x1 convolution, if `right` is weights that differ along just one leading axis."""
    stacked = [axis for axis, size in enumerate(right.shape[:-2]) if size != 1]
    is_weight = right.is_fixed_constant or (right.has_fixed_shape and not left.has_fixed_shape)
    if len(stacked) != 1 or not is_weight or not mma:
        return None
    (groups, channels, filters), last = (fixed(right.shape[axis]) for axis in (*stacked, -2, -1)), left.rank - 1
    if cudnn_has(mma) and min(channels, filters) >= MANY_CHANNELS:
        return None
    first, *rows = (axis for axis in left.order if axis not in (*stacked, last))
    transposed = right.permute((*range(last - 1), last, last - 1))
    weight = reshaped_weight(transposed, (groups * filters, channels, *[1] * (last - 1)))
    fit = CudnnFit.AWKWARD if cudnn_has(mma) else CudnnFit.WITHOUT_TENSOR_CORES
    order = (first, last, *stacked, *rows)
    return ConvProblem([left], weight, [Axis()] * (last - 1), epilogue, order, fit, mma, groups=groups, group_axis=2)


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
        column = call.emit(Linear(input, reshaped(call, other, (1, *other.shape)), None))
        return reshaped(call, column, input.shape[:-1])
    if other.rank == 2:
        return call.emit(Linear(input, permuted(call, other, (1, 0)), None))
    if input.rank == 1:
        row = call.emit(Matmul(reshaped(call, input, (1, *input.shape)), other))
        return reshaped(call, row, (*row.shape[:-2], row.shape[-1]))
    return call.emit(Matmul(input, other))


def _dense_matrix(alternative: AlternativeBuilder, view: View, usual: Order) -> View:
    """A stack of one matrix for cuDNN. It is not transposed into the `usual` layout if its own has aligned lines."""
    own = _BY_COLUMNS if view.order[-1] == 1 else _BY_ROWS
    is_aligned = view.shape[own[-1]] * view.dtype.bytes % ALIGNMENT == 0
    return alternative.dense(view, own if is_aligned and not view.is_fixed_constant else usual)


def _merge_leading(alternative: AlternativeBuilder, view: View, leading: int) -> View:
    """`view` with its first `leading` axes merged into one, by a copy if its strides do not allow that."""
    return alternative.reshape(view, (product(view.shape[:leading]), *view.shape[leading:]))
