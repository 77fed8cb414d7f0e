"""Running sums, products and maxima along an axis."""

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.graph import Arrays, Builder, Order, Range, Value
from cgraph.compiler.ir.ranges import unless_wrapped
from cgraph.compiler.ir.sizes import Dims, evaluate, product
from cgraph.compiler.ir.traits import TakesEpilogue
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import Array, DType, Number, TensorType
from cgraph.compiler.kernels.rows import Fold, Row, Statistics, row_kernel
from cgraph.compiler.kernels.writer import Index
from cgraph.compiler.lowering.context import Lowerable, LoweringContext, alone
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.indexing import Arange
from cgraph.compiler.ops.padding import pad_axis
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.reduction import lowest
from cgraph.compiler.ops.registry import operation
from cgraph.compiler.ops.shape import along_axis, reshaped, select
from cgraph.grammar.frozen import frozen


@frozen
class Cumulative(Lowerable, TakesEpilogue):
    """Combines each element with all those before it along `dim`. Floats run in f64, so long rows do not drift.

    ufunc, combine: the function of two elements, in NumPy and in CUDA.
    is_slow: whether that takes so long that a thread should have one element at a time.
    """

    input: Value
    dim: int

    ufunc: ClassVar[np.ufunc]
    combine: ClassVar[str]
    is_slow: ClassVar[bool] = False

    @property
    def start(self) -> Number:
        """The running value before the first element."""
        raise NotImplementedError

    @property
    def running_type(self) -> DType:
        return DType.F64 if self.input.dtype.is_float else self.input.dtype

    def infer(self, builder: Builder) -> TensorType:
        return self.input.type

    def leaves_alone(self, axis: int) -> bool:
        return axis != self.dim

    def compute(self, arrays: Arrays) -> Array:
        return self.ufunc.accumulate(arrays[self.input], self.dim, self.running_type.numpy)

    def lower(self, context: LoweringContext) -> None:
        view, fold = context.views[self.input], Fold(self.combine, self.running_type, self.start)
        output = context.allocate(view.order)

        def finish(row: Row, before: str) -> None:
            def store(index: Index, running: str) -> None:
                result = row.writer.variable(view.dtype, running)
                row.writer.store(output, index, context.epilogue.write(row.writer, index, result))

            row.scan(fold, before, store)

        statistics, lane_axes = Statistics.of(fold, running=True), () if self.is_slow else None
        context.add_kernel(alone(row_kernel(self.name, view, [self.dim], statistics, finish, lane_axes=lane_axes)))

    def operand_order(self, wanted: Order | None) -> Order | None:
        return wanted


@frozen
class Cumsum(Cumulative):
    """The running sum."""

    ufunc, combine, start = np.add, "add", 0

    def value_range(self, ranges: Mapping[Value, Range], dims: Dims) -> Range | None:
        (low, high), count = ranges[self.input], evaluate(self.input.shape[self.dim], dims)
        return unless_wrapped((min(low, float(low) * count), max(high, float(high) * count)), self.input.dtype)


@frozen
class Cumprod(Cumulative):
    """The running product."""

    ufunc, combine, start = np.multiply, "multiply", 1
    effect = Effect.MAGNIFIES


@frozen
class Logcumsumexp(Cumulative):
    """The logarithm of the running sum of exponentials."""

    ufunc, combine, start = np.logaddexp, "logaddexp", -math.inf
    effect, is_slow = Effect.BLENDS, True


@frozen
class Cummax(Cumulative):
    """The running maximum, which stays NaN from the first NaN on."""

    ufunc, combine = np.maximum, "maximum"
    effect = Effect.PICKS

    @property
    def start(self) -> Number:
        return lowest(self.input.dtype)

    def value_range(self, ranges: Mapping[Value, Range], dims: Dims) -> Range | None:
        return ranges[self.input]


@operation("Pooling", "cumsum", "cumprod")
def cumulative(call: Call, input: Value, dim: int) -> Value:
    """The running sum or product along `dim`. Integers give i64."""
    input = input if input.dtype.is_float else converted(call, input, DType.I64)
    return call.emit((Cumsum if call.name == "cumsum" else Cumprod)(input, call.axis(dim, input.rank)))


@operation("Pooling")
def logcumsumexp(call: Call, input: Value, dim: int) -> Value:
    """`log(cumsum(exp(input), dim))`, with no overflow."""
    call.expect_float(input)
    return call.emit(Logcumsumexp(input, call.axis(dim, input.rank)))


@operation("Pooling", first_result_suffices=True)
def cummax(call: Call, input: Value, dim: int) -> list[Value]:
    """The running maximum along `dim`, and the index at which it was last reached."""
    axis = call.axis(dim, input.rank)
    values = call.emit(Cummax(input, axis))
    reached = apply(call, "logical_or", apply(call, "eq", input, values), apply(call, "ne", input, input))
    places = along_axis(call, call.emit(Arange(input.shape[axis])), axis, input.rank)
    return [values, call.emit(Cummax(apply(call, "where", reached, places, 0), axis))]


@operation("Pooling")
def prod(call: Call, input: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    """The product along `dim`, or of all the elements. Integers give i64."""
    factors = input if input.dtype.is_float else converted(call, input, DType.I64)
    if dim is None:
        factors = reshaped(call, factors, (product(input.shape),))
    axis = call.axis(dim or 0, factors.rank)
    result = select(call, call.emit(Cumprod(pad_axis(call, factors, axis, 1, 0, 1), axis)), axis, -1)
    kept = (1,) * input.rank if dim is None else with_item(input.shape, axis, 1)
    return reshaped(call, result, kept) if keepdim else result
