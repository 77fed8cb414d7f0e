"""Reductions and softmax, which read whole rows."""

import math
from collections.abc import Mapping

import numpy as np

from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.graph import Arrays, Builder, Range, Value
from cgraph.compiler.ir.sizes import Dims, evaluate, product
from cgraph.compiler.ir.traits import TakesEpilogue
from cgraph.compiler.ir.types import Array, DType, Number, TensorType
from cgraph.compiler.kernels.rows import Fold, Piece, Row, Statistics, reduction_kernel, row_kernel
from cgraph.compiler.kernels.writer import Index, Writer, c_literal
from cgraph.compiler.lowering.context import Lowerable, LoweringContext, alone
from cgraph.compiler.ops.call import Call, Ints
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.registry import operation
from cgraph.compiler.ops.shape import reshaped
from cgraph.grammar.frozen import frozen


@frozen
class Reduction(Lowerable, TakesEpilogue):
    """Reduces the axes `dim`. Its `kind` is "sum", "mean", "amax", or "argmax", which takes one axis."""

    kind: str
    input: Value
    dim: tuple[int, ...]
    keepdim: bool

    @property
    def takes_prologue(self) -> bool:
        return self.kind != "argmax"

    @property
    def name(self) -> str:
        return self.kind

    @property
    def seeks_largest(self) -> bool:
        return self.kind in ("amax", "argmax")

    @property
    def kept(self) -> list[int]:
        """The input's axes that the result has."""
        return [axis for axis in range(self.input.rank) if self.keepdim or axis not in self.dim]

    def arguments(self) -> dict[str, object]:
        return {"input": self.input, "dim": self.dim[0] if self.kind == "argmax" else self.dim, "keepdim": self.keepdim}

    def infer(self, builder: Builder) -> TensorType:
        if self.seeks_largest:
            for axis in self.dim:
                message = f"`{self.kind}` needs an element on axis {axis} of {self.input.type}"
                builder.require_at_least(self.input.shape[axis], 1, message)
        dtype = DType.I64 if self.kind == "argmax" else self.input.dtype
        return TensorType(dtype, tuple(1 if a in self.dim else self.input.shape[a] for a in self.kept))

    @property
    def effect(self) -> Effect:
        return {"amax": Effect.PICKS, "mean": Effect.BLENDS}.get(self.kind, Effect.GROWS)

    def mapped_axis(self, position: int, axis: int) -> int | None:
        return None if axis in self.dim else self.kept.index(axis)

    def value_range(self, ranges: Mapping[Value, Range], dims: Dims) -> Range | None:
        return (0, evaluate(self.input.shape[self.dim[0]], dims) - 1) if self.kind == "argmax" else None

    def compute(self, arrays: Arrays) -> Array:
        input = arrays[self.input]
        if self.kind == "amax":
            return np.asarray(input.max(self.dim, keepdims=self.keepdim))
        if self.kind == "argmax":
            return np.asarray(input.argmax(self.dim[0], keepdims=self.keepdim))
        # NumPy sums along an outer axis one element at a time, which drifts in f32.
        total = input.sum(self.dim, np.float64 if self.input.dtype.is_float else None, keepdims=self.keepdim)
        return np.asarray(total / math.prod(input.shape[axis] for axis in self.dim) if self.kind == "mean" else total)

    def lower(self, context: LoweringContext) -> None:
        view, dtype = context.views[self.input], self.input.dtype
        output = context.allocate(tuple(self.kept.index(axis) for axis in view.order if axis in self.kept))

        def finish(writer: Writer, index: Index, result: str) -> str:
            if self.kind == "mean":
                writer.assign(result, f"{result} / {writer.size(product(view.shape[axis] for axis in self.dim))}")
            return context.epilogue.write(writer, index, result)

        if self.kind == "argmax":
            statistics = _first_largest(dtype, self.dim[0])
        else:
            statistics = Statistics.of(_largest(dtype) if self.kind == "amax" else Fold("add", dtype))
        context.add_kernel(alone(reduction_kernel(self.kind, view, self.dim, statistics, output, finish)))


@operation("Pooling", "sum", "mean", "amax")
def reduction(call: Call, input: Value, dim: Ints | None = None, keepdim: bool = False) -> Value:
    """The sum, mean or largest element over the given axes, or over all. Integers sum as i64."""
    if call.name == "mean":
        call.expect_float(input)
    if call.name == "sum" and not input.dtype.is_float:
        input = converted(call, input, DType.I64)
    return call.emit(Reduction(call.name, input, reduced_axes(call, input, dim), keepdim))


def reduced_axes(call: Call, input: Value, dim: Ints | None) -> tuple[int, ...]:
    """The axes that `dim` names, in order. None, or an empty list, names them all."""
    return tuple(range(input.rank) if dim is None or dim == () else sorted(call.axes(dim, input.rank)))


@operation("Pooling")
def argmax(call: Call, input: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    """The index of the largest element, along `dim` or among all. Ties give the first, and NaN counts as largest."""
    if dim is not None and input.rank:
        return call.emit(Reduction("argmax", input, (call.axis(dim, input.rank),), keepdim))
    place = call.emit(Reduction("argmax", reshaped(call, input, (product(input.shape),)), (0,), False))
    return reshaped(call, place, (1,) * input.rank if keepdim else ())


@frozen
class Softmax(Lowerable, TakesEpilogue):
    """Softmax along `dim`, or with `log` its logarithm. It subtracts each row's maximum, so nothing overflows."""

    input: Value
    dim: int
    log: bool

    @property
    def name(self) -> str:
        return "log_softmax" if self.log else "softmax"

    def arguments(self) -> dict[str, object]:
        return {"input": self.input, "dim": self.dim}

    def infer(self, builder: Builder) -> TensorType:
        return self.input.type

    @property
    def effect(self) -> Effect:
        return Effect.BLENDS if self.log else Effect.BOUNDS

    def leaves_alone(self, axis: int) -> bool:
        return axis != self.dim

    def compute(self, arrays: Arrays) -> Array:
        shifted: Array = arrays[self.input] - arrays[self.input].max(self.dim, keepdims=True)
        powers = np.exp(shifted)
        total = powers.sum(self.dim, np.float64, keepdims=True).astype(shifted.dtype)
        return np.asarray(shifted - np.log(total) if self.log else powers / total)

    def lower(self, context: LoweringContext) -> None:
        view, dtype = context.views[self.input], self.input.dtype
        output = context.allocate_like(view)

        def finish(row: Row, largest: str, total: str) -> None:
            writer = row.writer
            scale = writer.variable(dtype, f"log({total})" if self.log else f"1 / {total}")
            with row.elements() as element:
                shifted = f"({element.value} - {largest})"
                result = writer.variable(dtype, f"{shifted} - {scale}" if self.log else f"exp{shifted} * {scale}")
                writer.store(output, element.index, context.epilogue.write(writer, element.index, result))

        context.add_kernel(alone(row_kernel(self.name, view, [self.dim], _sum_of_powers(dtype), finish)))


@operation("Dense", "softmax", "log_softmax")
def softmax(call: Call, input: Value, dim: int) -> Value:
    """`exp(input)` divided by its sum along `dim`. `log_softmax` gives the logarithm of that."""
    call.expect_float(input)
    return call.emit(Softmax(input, call.axis(dim, input.rank), call.name == "log_softmax"))


def lowest(dtype: DType) -> Number:
    """The least value of a type, which is where a maximum starts."""
    if dtype.is_float:
        return -math.inf
    return False if dtype == DType.BOOL else int(np.iinfo(dtype.numpy).min)


def _largest(dtype: DType) -> Fold:
    return Fold("maximum", dtype, lowest(dtype))


def _first_largest(dtype: DType, axis: int) -> Statistics:
    """A row's largest element, and the first index along `axis` that holds it, or a NaN."""
    first = Fold("minimum", DType.I64, np.iinfo(np.int64).max)

    def where(value: str, largest: str, place: str) -> str:
        return f"{value} == {largest} || {value} != {value} ? {place} : {c_literal(first.start, DType.I64)}"

    def measure(row: Row) -> list[str]:
        largest = row.fold(_largest(dtype))
        return [largest, row.fold(first, lambda element: where(element.value, largest, row.place(element, axis)))]

    def merge(row: Row) -> list[str]:
        largest = row.fold_pieces(_largest(dtype), lambda piece: piece.statistics[0])
        return [largest, row.fold_pieces(first, lambda piece: where(piece.statistics[0], largest, piece.statistics[1]))]

    return Statistics([dtype, DType.I64], measure, merge)


def _sum_of_powers(dtype: DType) -> Statistics:
    """A row's largest element, and the sum of `exp(element - largest)`."""

    def measure(row: Row) -> list[str]:
        largest = row.fold(_largest(dtype))
        return [largest, row.fold(Fold("add", dtype), lambda element: f"exp({element.value} - {largest})")]

    def merge(row: Row) -> list[str]:
        largest = row.fold_pieces(_largest(dtype), lambda piece: piece.statistics[0])

        def rescaled(piece: Piece) -> str:
            own, total = piece.statistics
            return f"{own} == -INF ? 0 : {total} * exp({own} - {largest})"  # a piece that is all masked has NaN

        return [largest, row.fold_pieces(Fold("add", dtype), rescaled)]

    return Statistics([dtype, dtype], measure, merge)
