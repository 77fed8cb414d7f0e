"""Normalisation layers."""

from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.graph import Arrays, Builder, Value
from cgraph.compiler.ir.initializers import ONES, ZEROS, Initializer
from cgraph.compiler.ir.sizes import Shape, Size, all_fixed, fixed
from cgraph.compiler.ir.traits import TakesEpilogue
from cgraph.compiler.ir.types import Array, DType, TensorType
from cgraph.compiler.kernels.rows import Fold, Piece, Row, Statistics, row_kernel
from cgraph.compiler.kernels.views import View
from cgraph.compiler.kernels.writer import Index, Writer, c_literal
from cgraph.compiler.lowering.context import Lowerable, LoweringContext, alone
from cgraph.compiler.ops.call import Call, LayerWeights
from cgraph.compiler.ops.registry import operation
from cgraph.compiler.ops.training import expect_probability
from cgraph.grammar.diagnostics import Code
from cgraph.grammar.frozen import frozen

_EPS, _MOMENTUM = 1e-5, 0.1


@frozen(kw_only=True)
class Norm(Lowerable):
    """The base of the normalisations: `(input - mean) / sqrt(variance + eps)`, times `weight` and plus `bias`."""

    input: Value
    weight: Value | None = None
    bias: Value | None = None
    eps: float = _EPS

    effect = Effect.NORMALIZES

    def arguments(self) -> dict[str, object]:
        # Without `affine=false` a missing weight would be created, and with it nothing is.
        return super().arguments() | {"affine": False}

    def all_arguments(self) -> dict[str, object]:
        return {name: value for name, value in super().all_arguments().items() if name != "affine"}

    def infer(self, builder: Builder) -> TensorType:
        return self.input.type

    def affine(self, normal: Array, arrays: Arrays, trailing: int) -> Array:
        """Scales and shifts a NumPy result by the weight and bias, whose axes have `trailing` others after them."""
        if self.weight:
            normal = normal * np.expand_dims(arrays[self.weight], tuple(range(-trailing, 0)))
        return normal + np.expand_dims(arrays[self.bias], tuple(range(-trailing, 0))) if self.bias else normal


@frozen(kw_only=True)
class BatchNorm(Norm):
    """Normalises along `dim` by stored statistics.

    It has no lowering: a pass folds it into the layer before, or turns it into a scale and a shift.

    statistics: what it normalises by in training: those of the "batch", of each "instance", or still the "stored" ones.
    momentum: how far one call in training moves the stored statistics towards its own.
    """

    running_mean: Value
    running_var: Value
    dim: int = 1
    momentum: float = _MOMENTUM
    statistics: str = "batch"

    @property
    def name(self) -> str:
        return "batch_norm"

    def leaves_alone(self, axis: int) -> bool:
        return axis != self.dim

    def compute(self, arrays: Arrays) -> Array:
        trailing = self.input.rank - self.dim - 1
        mean, variance = (arrays[v].reshape(-1, *[1] * trailing) for v in (self.running_mean, self.running_var))
        return self.affine((arrays[self.input] - mean) / np.sqrt(variance + self.eps), arrays, trailing)


@frozen(kw_only=True)
class TrainingBatchNorm(BatchNorm):
    """A batch norm that is about to be given statistics of its own. They count only the elements that are `real`."""

    real: Value | None = None


@frozen(kw_only=True)
class RowNorm(Norm, TakesEpilogue):
    """A normalisation that takes its statistics from the input, and so runs as a row kernel."""

    @property
    def first(self) -> int:
        """The first axis of a row. The statistics are taken over the `grouped` input's axes from this one on."""
        raise NotImplementedError

    @property
    def trailing(self) -> int:
        """How many axes follow those of the weight."""
        return 0

    def grouped(self, shape: Shape) -> Shape:
        """The input's shape, with any axis split so that a row is made of whole axes."""
        return shape

    def ungrouped(self, writer: Writer, index: Index) -> Index:
        """The index into the input for an index into the `grouped` shape."""
        return index

    def ungrouped_axis(self, axis: int) -> int:
        """The input's axis that an axis of the `grouped` shape is part of."""
        return axis

    def compute(self, arrays: Arrays) -> Array:
        input = arrays[self.input]
        rows = input.reshape(all_fixed(self.grouped(input.shape)))
        axes = tuple(range(self.first, rows.ndim))
        centred = rows - rows.mean(axes, np.float64, keepdims=True).astype(input.dtype)
        variance = np.square(centred).mean(axes, np.float64, keepdims=True).astype(input.dtype)
        return self.affine((centred / np.sqrt(variance + self.eps)).reshape(input.shape), arrays, self.trailing)

    def lower(self, context: LoweringContext) -> None:
        input, dtype = context.views[self.input], self.input.dtype
        output, rows = context.allocate_like(input), input.reshape(self.grouped(input.shape))
        assert rows is not None, "strides can always split an axis"

        def parameter(value: Value) -> View:
            return context.views[value].with_rank(input.rank, first=input.rank - self.trailing - value.rank)

        def finish(row: Row, mean: str, squares: str) -> None:
            writer, eps = row.writer, c_literal(self.eps, dtype)
            scale = writer.variable(dtype, f"1 / sqrt({squares} / {writer.size(row.length)} + {eps})")
            lane_axis = None if row.lane_axis is None else self.ungrouped_axis(row.lane_axis)
            with row.elements() as element, writer.along(lane_axis):
                index, text = self.ungrouped(writer, element.index), f"({element.value} - {mean}) * {scale}"
                for operator, value in (("*", self.weight), ("+", self.bias)):
                    if value:
                        text += f" {operator} {writer.load(parameter(value), index)}"
                writer.store(output, index, context.epilogue.write(writer, index, writer.variable(dtype, text)))

        context.add_kernel(alone(row_kernel(self.name, rows, range(self.first, rows.rank), _moments(dtype), finish)))


def _moments(dtype: DType) -> Statistics:
    """A row's mean, and the sum of its squared distances from that. A large mean costs the second no digits."""
    total = Fold("add", dtype)

    def measure(row: Row) -> list[str]:
        mean = row.writer.variable(dtype, f"{row.fold(total)} / {row.count}")
        return [mean, row.fold(total, lambda element: f"({element.value} - {mean}) * ({element.value} - {mean})")]

    def merge(row: Row) -> list[str]:
        weighted = row.fold_pieces(total, lambda piece: f"{piece.statistics[0]} * {piece.count}")
        mean = row.writer.variable(dtype, f"{weighted} / {row.writer.size(row.length)}")

        def about_mean(piece: Piece) -> str:
            own, squares = piece.statistics
            return f"{squares} + ({own} - {mean}) * ({own} - {mean}) * {piece.count}"

        return [mean, row.fold_pieces(total, about_mean)]

    return Statistics([dtype, dtype], measure, merge)


@frozen(kw_only=True)
class LayerNorm(RowNorm):
    """Normalises over the last axes, which have `normalized_shape`."""

    normalized_shape: Shape

    @property
    def name(self) -> str:
        return "layer_norm"

    @property
    def first(self) -> int:
        return self.input.rank - len(self.normalized_shape)

    def leaves_alone(self, axis: int) -> bool:
        return axis < self.first


@frozen(kw_only=True)
class GroupNorm(RowNorm):
    """Normalises each sample's groups of channels, over the channels of a group and every spatial axis."""

    num_groups: int

    @property
    def name(self) -> str:
        return "group_norm"

    @property
    def first(self) -> int:
        return 2

    @property
    def trailing(self) -> int:
        return self.input.rank - 2

    def grouped(self, shape: Shape) -> Shape:
        return (shape[0], self.num_groups, shape[1] // self.num_groups, *shape[2:])

    def ungrouped(self, writer: Writer, index: Index) -> Index:
        width = fixed(self.input.shape[1]) // self.num_groups
        return [index[0], writer.index(f"{index[1]} * {width} + {index[2]}"), *index[3:]]

    def ungrouped_axis(self, axis: int) -> int:
        return axis if axis < 2 else axis - 1

    def leaves_alone(self, axis: int) -> bool:
        return axis == 0


@operation("Normalisation")
def batch_norm(
    call: Call,
    input: Value,
    num_features: float | None = None,
    eps: float = _EPS,
    *,
    affine: bool = True,
    dim: int = 1,
    momentum: float = _MOMENTUM,
    statistics: Literal["batch", "instance", "stored"] = "batch",
    weight: Value | None = None,
    bias: bool | Value | None = True,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    name: str | None = None,
    init: Initializer | None = None,
) -> Value:
    """Normalises axis `dim` by stored statistics. Weights: `weight`, `bias`, `running_mean`, `running_var`."""
    axis = call.axis(dim, input.rank)
    expect_probability(call, momentum=momentum)
    channels, eps = _channels_and_eps(call, input, axis, num_features, eps)
    shape, layer = (channels,), call.layer(name, init, input.dtype)
    weight, bias = _affine(layer, input, shape, eps, affine, weight, bias)
    mean = layer.tensor("running_mean", shape, running_mean, ZEROS)
    # A variance is a square, and needs more range than the values that it describes.
    variance = replace(layer, dtype=input.dtype.compute_type).tensor("running_var", shape, running_var, ONES)
    norm = BatchNorm(input=input, weight=weight, bias=bias, eps=eps, running_mean=mean, running_var=variance, dim=axis)
    return call.emit(replace(norm, momentum=float(momentum), statistics=statistics))


@operation("Normalisation", aliases={"affine": "elementwise_affine"})
def layer_norm(
    call: Call,
    input: Value,
    normalized_shape: Size | tuple[Size, ...] | None = None,
    eps: float = _EPS,
    elementwise_affine: bool = True,
    bias: bool | Value | None = True,
    *,
    weight: Value | None = None,
    name: str | None = None,
    init: Initializer | None = None,
) -> Value:
    """Normalises over the last axes, which have `normalized_shape`, or over the last one. Weights: `weight`, `bias`."""
    shape = normalized_axes(call, input, normalized_shape, weight)
    weight, bias = _affine(call.layer(name, init, input.dtype), input, shape, eps, elementwise_affine, weight, bias)
    return call.emit(LayerNorm(input=input, weight=weight, bias=bias, eps=eps, normalized_shape=shape))


@operation("Normalisation")
def group_norm(
    call: Call,
    input: Value,
    num_groups: int,
    num_channels: float | None = None,
    eps: float = _EPS,
    affine: bool = True,
    *,
    weight: Value | None = None,
    bias: bool | Value | None = True,
    name: str | None = None,
    init: Initializer | None = None,
) -> Value:
    """Splits each sample's channels into `num_groups` groups, and normalises each. Weights: `weight`, `bias`."""
    call.expect_rank(input, 2, None, "[batch, channels, ...]")
    channels, eps = _channels_and_eps(call, input, 1, num_channels, eps)
    call.expect_at_least(1, num_groups=num_groups)
    call.expect(
        channels % num_groups == 0, f"cannot divide {channels} channels into {num_groups} groups", code=Code.SHAPE
    )
    weight, bias = _affine(call.layer(name, init, input.dtype), input, (channels,), eps, affine, weight, bias)
    return call.emit(GroupNorm(input=input, weight=weight, bias=bias, eps=eps, num_groups=num_groups))


@operation("Normalisation")
def instance_norm(
    call: Call,
    input: Value,
    num_features: float | None = None,
    eps: float = _EPS,
    *,
    affine: bool = False,
    track_running_stats: bool = False,
    momentum: float = _MOMENTUM,
    weight: Value | None = None,
    bias: bool | Value | None = True,
    name: str | None = None,
    init: Initializer | None = None,
) -> Value:
    """Normalises each channel of each sample. With `track_running_stats` it is `batch_norm`, as in evaluation."""
    call.expect_rank(input, 3, None, "[batch, channels, ...]")
    if track_running_stats:
        tracking = partial(batch_norm, momentum=momentum, statistics="instance")
        return tracking(call, input, num_features, eps, affine=affine, weight=weight, bias=bias, name=name, init=init)
    channels, eps = _channels_and_eps(call, input, 1, num_features, eps)
    return group_norm(call, input, max(channels, 1), None, eps, affine, weight=weight, bias=bias, name=name, init=init)


def normalized_axes(call: Call, input: Value, given: Size | Shape | None, weight: Value | None) -> Shape:
    """Checks and returns the sizes of the last axes: those `given`, or as many as the `weight` has, or one."""
    if given is None:
        count = weight.rank if weight else 1
        given = input.shape[-count:]
    shape = given if isinstance(given, tuple) else (given,)
    call.expect(0 < len(shape) <= input.rank, f"cannot normalise {input.type} over {list(shape)}", code=Code.RANK)
    call.require_shape(input, (*input.shape[: -len(shape)], *shape), f"the input of `{call.name}`")
    return shape


def _channels_and_eps(call: Call, input: Value, axis: int, given: float | None, eps: float) -> tuple[int, float]:
    """The number of channels on `axis`, and `eps`.

    The number is inferred, so what is `given` in its place is either that number, as in PyTorch, or already `eps`.
    """
    channels = call.fixed_size(input, axis, "channels")
    if isinstance(given, float):
        call.expect(eps == _EPS, "is given `eps` twice", code=Code.ARGUMENTS, argument="eps")
        return channels, given
    call.expect(given in (None, channels), f"is given {given} channels, but finds {input.type}", code=Code.SHAPE)
    return channels, eps


def _affine(
    layer: LayerWeights,
    input: Value,
    shape: Shape,
    eps: float,
    affine: bool,
    weight: Value | None,
    bias: bool | Value | None,
) -> tuple[Value | None, Value | None]:
    """A normalisation's scale and shift, each of which may be absent.

    Given tensors are always used. `affine` says whether the layer has weights of its own for the others.
    """
    layer.call.expect_float(input)
    layer.call.expect_at_least(0, eps=eps)
    scale = layer.weight(shape, weight, ONES) if affine or weight else None
    return scale, layer.bias(shape, bias, ZEROS) if affine or isinstance(bias, Value) else None
