"""How each operation is done on all the rows of a new batch at once.

The rows stay where they are, folded into an axis, wherever the operation maps that axis. So a layer and its epilogue
stay side by side, and fuse as they do for one row.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from cgraph.compiler.batching.batches import BatchBuilder, Batched, Tensor
from cgraph.compiler.ir.graph import Builder, Node, Op, Value
from cgraph.compiler.ir.rewrite import keep
from cgraph.compiler.ir.sizes import Size, fixed, product, symbol
from cgraph.compiler.ir.traits import Elementwise, TakesEpilogue
from cgraph.compiler.ir.trees import replace_leaves, with_item
from cgraph.compiler.ir.types import DType, as_element
from cgraph.compiler.ops.branching import Cond
from cgraph.compiler.ops.cast import converted, in_compute_type
from cgraph.compiler.ops.convolution import Convolution
from cgraph.compiler.ops.cumulative import Cumulative
from cgraph.compiler.ops.dense import Linear, Matmul
from cgraph.compiler.ops.filling import Expand, Full
from cgraph.compiler.ops.filter_gradient import FilterGradient
from cgraph.compiler.ops.filters import Filtering
from cgraph.compiler.ops.frames import OverlapAdd, Unfold
from cgraph.compiler.ops.indexing import Arange, TakeAlongDim
from cgraph.compiler.ops.interpolation import Interpolate
from cgraph.compiler.ops.normalization import BatchNorm, GroupNorm, LayerNorm, RowNorm
from cgraph.compiler.ops.padding import Pad
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.pooling import Pool
from cgraph.compiler.ops.reduction import Reduction, Softmax
from cgraph.compiler.ops.scattering import PutAlongDim
from cgraph.compiler.ops.sequences import LengthsOf, Pack, Unpack, WithLengths
from cgraph.compiler.ops.shape import Cat, Flip, Permute, Reshape, Slice, along_axis, permuted, reshaped
from cgraph.compiler.ops.sorting import Argsort
from cgraph.compiler.ops.spectra import Fourier
from cgraph.compiler.ops.splice import Splice
from cgraph.compiler.ops.transposed import TransposedConvolution
from cgraph.grammar.diagnostics import Code, Mistake

Kind = TypeVar("Kind", bound=Op)
Results = Sequence[Tensor]


@dataclass(frozen=True)
class Work:
    """One node to batch, of which some operand differs from row to row.

    tensors: what each value so far has become.
    expand: batches the operations that a function emits on the program's values, and gives its results.
    """

    node: Node
    builder: BatchBuilder
    tensors: dict[Value, Tensor]
    expand: Callable[[Callable[[Builder], Value | Sequence[Value]]], Results]

    @property
    def operands(self) -> list[Tensor]:
        return [self.tensors[value] for value in self.node.op.operands]

    def varies(self, *values: Value | None) -> bool:
        """Whether any of these operands differs from row to row."""
        return any(isinstance(self.tensors[value], Batched) for value in values if value)

    def along(self, value: Value, axis: int | None) -> Value:
        return self.builder.along(self.tensors[value], axis)

    def shared(self, value: Value) -> Value:
        """An operand that is the same for every row."""
        tensor = self.tensors[value]
        assert isinstance(tensor, Value)
        return tensor

    def emit(self, op: Op, operands: Sequence[Value], *axes: int | None) -> Results:
        """Emits `op` on other operands. Its results have their rows along `axes`, of which the last is repeated."""
        given = iter(operands)
        results = self.builder.emit_all(replace_leaves(op, Value, lambda _: next(given)))
        types = tuple(replace(value.type, dtype=type.dtype) for value, type in zip(results, self.node.types))
        if types != tuple(value.type for value in results):  # a stream's states are wider than the shape rule says
            results = keep(self.builder.graph, results[0].node.op, replace(results[0].node, types=types))
        places = [*axes, *[axes[-1]] * len(results)]
        return [*map(self.builder.batched, results, (type.shape for type in self.node.types), places)]

    def refuse(self, reason: str, help: str) -> Mistake:
        return Mistake(Code.BATCH, f"cannot batch `{self.node.op.name}`: {reason}", help, self.node.span)


RULES: dict[type[Op], Callable[[Work, Any], Results]] = {}
"""The rule or the refusal for each kind of operation that has operands. One for a base class serves its subclasses."""


def rule_for(kind: type[Op]) -> Callable[[Work, Any], Results] | None:
    return next((RULES[each] for each in kind.__mro__ if each in RULES), None)


def rule(*kinds: type[Op]) -> Callable[[Callable[[Work, Kind], Results]], Callable[[Work, Kind], Results]]:
    """A decorator that enters a function in `RULES`."""

    def register(function: Callable[[Work, Kind], Results]) -> Callable[[Work, Kind], Results]:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


# Operations on tensors of any rank


def _any_rank(work: Work, op: Op, lifted: Op, weights: int = 0) -> Results:
    """Emits `op` if it maps an axis that the rows lie along, and else `lifted`, which is it with one more leading axis.

    Its last `weights` operands are the same for every row, and are left as they are.
    """
    data = op.operands[: len(op.operands) - weights]
    rest = [*map(work.shared, op.operands[len(data) :])]
    axes = [each.axis for each in work.operands if isinstance(each, Batched)]
    for axis in (axis for axis in axes if axis is not None):
        target, *others = {op.mapped_axis(position, axis) for position in range(len(data))}
        # Folding the rows into a longer axis may take a copy.
        if target is not None and not others and (data[0].shape[axis] == 1 or len(set(axes)) == 1):
            return work.emit(op, [*(work.along(value, axis) for value in data), *rest], target)
    return work.emit(lifted, [*(work.along(value, None) for value in data), *rest], None)


def _following(axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


@rule(Slice, Cat, Softmax, Cumulative, Argsort, Fourier)
def _along_dim(work: Work, op: Slice | Cat | Softmax | Cumulative | Argsort | Fourier) -> Results:
    return _any_rank(work, op, replace(op, dim=op.dim + 1))


@rule(Unfold, OverlapAdd)
def _frames(work: Work, op: Unfold | OverlapAdd) -> Results:
    return _any_rank(work, op, replace(op, dimension=op.dimension + 1))


@rule(Pad)
def _along_last_axes(work: Work, op: Op) -> Results:
    return _any_rank(work, op, op)


@rule(Flip)
def _flip(work: Work, op: Flip) -> Results:
    return _any_rank(work, op, replace(op, dims=_following(op.dims)))


@rule(Permute)
def _permute(work: Work, op: Permute) -> Results:
    return _any_rank(work, op, replace(op, dims=(0, *_following(op.dims))))


@rule(Reduction)
def _reduction(work: Work, op: Reduction) -> Results:
    return _any_rank(work, op, replace(op, dim=_following(op.dim))) if op.dim else work.operands


@rule(Reshape)
def _reshape(work: Work, op: Reshape) -> Results:
    """Keeps the rows where they lie in row-major order, if the new shape has an axis there that takes no copy."""
    (input,), builder = work.operands, work.builder
    assert isinstance(input, Batched)
    outer = product(input.shape[: input.axis or 0])
    own = (1,) if input.axis is None else (1, input.shape[input.axis])
    for axis, size in enumerate(op.shape):
        if product(op.shape[:axis]) == outer and size in own:
            return [builder.batched(input.value, op.shape, axis)]
    return [builder.batched(builder.along(input, None), op.shape, 0 if op.shape[:1] == (1,) else None)]


@rule(Expand)
def _expand(work: Work, op: Expand) -> Results:
    (input,), builder = work.operands, work.builder
    assert isinstance(input, Batched)
    input = builder.with_rank(input, len(op.size))
    size = (*(-1 if each == 1 else each for each in op.size),)
    if input.axis is not None and size[input.axis] == -1:
        return work.emit(replace(op, size=size), [input.value], input.axis)
    return work.emit(replace(op, size=(-1, *size)), [builder.along(input, None)], None)


@rule(Splice)
def _splice(work: Work, op: Splice) -> Results:
    """Keeps the rows where the new frames have them. Any counts are repeated to fit."""
    axes = [each.axis for each in work.operands[: len(op.pieces)] if isinstance(each, Batched)]
    axis, shape = axes[-1] if axes and axes[-1] != op.dim else None, op.pieces[0].shape

    def fitted(count: Value) -> Tensor:
        if axis is None or shape[axis] == 1:
            return work.tensors[count]
        return work.expand(lambda builder: builder.emit(Expand(count, with_item(count.shape, axis, shape[axis]))))[0]

    tensors = [*work.operands[: len(op.pieces)], *map(fitted, op.operands[len(op.pieces) :])]
    lifted = op if axis is not None else replace(op, dim=op.dim + 1)
    return work.emit(lifted, [work.builder.along(each, axis) for each in tensors], axis)


# Operations that broadcast


def _broadcasting(work: Work, op: Op, lifted: Op) -> Results:
    """Like `_any_rank`, for operands that broadcast. One that is the same for every row is never repeated.

    The rows follow the operand whose kernel the operation could join, as its epilogue.
    """
    builder, shape = work.builder, work.node.types[0].shape
    tensors = [builder.with_rank(each, len(shape)) if isinstance(each, Batched) else each for each in work.operands]

    def fits(position: int, axis: int) -> bool:
        own = axis - len(shape) + op.operands[position].rank
        size = op.operands[position].shape[own] if own >= 0 else 1
        if isinstance(tensors[position], Batched):
            return size == shape[axis] and (own < 0 or op.mapped_axis(position, own) == axis)
        return size == 1 or op.mapped_axis(position, own) != axis

    def leads(tensor: Batched) -> tuple[bool, bool]:
        return tensor.shape == shape, isinstance(tensor.value.node.op, TakesEpilogue | Elementwise)

    axis = max((each for each in tensors if isinstance(each, Batched)), key=leads).axis
    if axis is None or not all(fits(position, axis) for position in range(len(tensors))):
        op, axis = lifted, None
    operands = [builder.along(each, axis) if isinstance(each, Batched) else each for each in tensors]
    if axis is None and isinstance(op, TakeAlongDim | PutAlongDim):  # their operands have equal ranks
        operands = [each if each.rank > len(shape) else reshaped(builder, each, (1, *each.shape)) for each in operands]
    return work.emit(op, operands, axis)


@rule(Elementwise, Matmul)
def _on_last_axes(work: Work, op: Op) -> Results:
    return _broadcasting(work, op, op)


@rule(TakeAlongDim, PutAlongDim)
def _by_index(work: Work, op: TakeAlongDim | PutAlongDim) -> Results:
    return _broadcasting(work, op, replace(op, dim=op.dim + 1))


# Layers. One whose weights differ from row to row is first written in terms of products and pointwise operations.


def _on_first_axis(work: Work, op: Op) -> Results:
    """Folds the rows into the batch of an operation on `[batch, channels, ...]`."""
    return work.emit(op, [work.along(op.operands[0], 0), *map(work.shared, op.operands[1:])], 0)


@rule(Pool, Interpolate)
def _resampling(work: Work, op: Op) -> Results:
    return _on_first_axis(work, op)


@rule(Linear)
def _linear(work: Work, op: Linear) -> Results:
    def spelt_out(builder: Builder) -> Value:
        if work.varies(op.weight):
            rows = op.input if op.input.rank > 1 else reshaped(builder, op.input, (1, *op.input.shape))
            result = builder.emit(Matmul(rows, permuted(builder, op.weight, (1, 0))))
        else:
            result = builder.emit(replace(op, bias=None))
        result = reshaped(builder, result, work.node.types[0].shape)
        return apply(builder, "add", result, op.bias) if op.bias else result

    return work.expand(spelt_out) if work.varies(op.weight, op.bias) else _any_rank(work, op, op, len(op.operands) - 1)


@rule(Convolution, TransposedConvolution)
def _convolution(work: Work, op: Filtering) -> Results:
    def spelt_out(builder: Builder) -> Value:
        result = _as_product(builder, op) if work.varies(op.weight) else builder.emit(replace(op, bias=None))
        return apply(builder, "add", result, along_axis(builder, op.bias, 1, result.rank)) if op.bias else result

    return work.expand(spelt_out) if work.varies(op.weight, op.bias) else _on_first_axis(work, op)


def _as_product(builder: Builder, op: Filtering) -> Value:
    """A convolution without its bias, as a matrix product by its weight and a convolution by filters of a single 1.

    Those filters unfold the input before the product (im2col), or if it is transposed, fold the result after it.
    """
    (batch, channels, *_), groups, taps = op.input.shape, op.groups, product(op.kernel)

    def moving(input: Value, channels: Size) -> Value:
        filters = reshaped(builder, builder.emit(Arange(channels * taps)), (channels * taps, 1))
        ones = apply(builder, "eq", apply(builder, "remainder", filters, fixed(taps)), builder.emit(Arange(taps)))
        weight = reshaped(builder, converted(builder, ones, input.dtype), (channels * taps, 1, *op.kernel))
        exact = replace(op, algorithm="auto", allow_tf32=isinstance(op, TransposedConvolution))
        return builder.emit(replace(exact, input=input, weight=weight, bias=None, groups=fixed(channels)))

    def multiplied(matrices: Value, input: Value) -> Value:
        columns = reshaped(builder, input, (batch, groups, input.shape[1] // groups, product(input.shape[2:])))
        result = builder.emit(Matmul(matrices, columns))
        return reshaped(builder, result, (batch, groups * matrices.shape[1], *input.shape[2:]))

    matrices = reshaped(builder, op.weight, (groups, op.weight.shape[0] // groups, product(op.weight.shape[1:])))
    if isinstance(op, TransposedConvolution):
        return moving(multiplied(permuted(builder, matrices, (0, 2, 1)), op.input), op.weight.shape[1] * groups)
    return multiplied(matrices, moving(op.input, channels))


@rule(FilterGradient)
def _filter_gradient(work: Work, op: FilterGradient) -> Results:
    return work.expand(op.as_products)


@rule(LayerNorm, GroupNorm)
def _row_norm(work: Work, op: RowNorm) -> Results:
    def spelt_out(builder: Builder) -> Value:
        result = builder.emit(replace(op, weight=None, bias=None))
        for name, tensor in (("mul", op.weight), ("add", op.bias)):
            if tensor:
                result = apply(builder, name, result, reshaped(builder, tensor, (*tensor.shape, *[1] * op.trailing)))
        return result

    if work.varies(op.weight, op.bias):
        return work.expand(spelt_out)
    return _on_first_axis(work, op) if isinstance(op, GroupNorm) else _any_rank(work, op, op, len(op.operands) - 1)


@rule(BatchNorm)
def _batch_norm(work: Work, op: BatchNorm) -> Results:
    def spelt_out(builder: Builder) -> Value:
        def spread(vector: Value) -> Value:
            return along_axis(builder, in_compute_type(builder, vector), op.dim, op.input.rank)

        result = apply(builder, "sub", in_compute_type(builder, op.input), spread(op.running_mean))
        deviation = apply(builder, "sqrt", apply(builder, "add", spread(op.running_var), op.eps))
        result = apply(builder, "div", result, deviation)
        for name, tensor in (("mul", op.weight), ("add", op.bias)):
            result = apply(builder, name, result, spread(tensor)) if tensor else result
        return converted(builder, result, op.input.dtype)

    if work.varies(*op.operands[1:]):
        return work.expand(spelt_out)
    return _any_rank(work, op, replace(op, dim=op.dim + 1), len(op.operands) - 1)


# Choices


@rule(Cond)
def _cond(work: Work, op: Cond) -> Results:
    """If each row chooses for itself, runs each branch on all rows if any row takes it, and then picks by `where`."""
    builder, pred = work.builder, op.pred
    if not (isinstance(pred, Value) and work.varies(pred)):
        axis, *others = {each.axis for each in work.operands if isinstance(each, Batched)}
        axis = None if others else axis
        shared = [work.shared(pred)] if isinstance(pred, Value) else []
        return work.emit(op, [*shared, work.along(op.a, axis), work.along(op.b, axis)], axis)
    if op.a.shape != op.b.shape:
        help = "fix the inputs that it chooses by with `specialize` first"
        raise work.refuse(f"its rows could differ in size, as {op.a.type} and {op.b.type} do", help)
    holds, shape = work.along(pred, None), builder.shape(op.a.shape, None)
    nothing = builder.emit(Expand(builder.emit(Full((), as_element(0, op.a.dtype), op.a.dtype)), shape))

    def branch(takes: Value, value: Value, flag: str) -> Value:
        count = builder.emit(Reduction("sum", converted(builder, takes, DType.I64), (0,), False))
        return builder.emit(Cond(apply(builder, "gt", count, 0), work.along(value, None), nothing, symbol(flag), flag))

    a = branch(holds, op.a, str(op.flag))
    b = branch(apply(builder, "logical_not", holds), op.b, builder.opposite(str(op.flag)))
    chosen = apply(builder, "where", reshaped(builder, holds, (builder.rows, *[1] * op.a.rank)), a, b)
    return [builder.batched(chosen, op.a.shape, None)]


# Lengths


@rule(WithLengths)
def _with_lengths(work: Work, op: WithLengths) -> Results:
    input = work.along(op.input, op.batch_dim)
    lengths = reshaped(work.builder, work.along(op.lengths, 0), (input.shape[op.batch_dim],))  # one name for the batch
    return work.emit(op, [input, lengths], op.batch_dim)


@rule(LengthsOf)
def _lengths_of(work: Work, op: LengthsOf) -> Results:
    (input,) = work.operands
    assert isinstance(input, Batched)
    axis = None if input.axis == op.dim else input.axis
    type = replace(op.type, shape=work.builder.shape(op.type.shape, 0))
    return work.emit(replace(op, dim=op.dim + (axis is None), type=type), [work.builder.along(input, axis)], 0)


@rule(Pack, Unpack)
def _packed(work: Work, op: Op) -> Results:
    help = "give the model all the sequences in one call, or have it take and give padded data"
    raise work.refuse("the size of its result depends on the lengths, and so would differ from row to row", help)
