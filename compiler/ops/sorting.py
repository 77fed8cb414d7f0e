"""Sorting. It is always stable, and NaN counts as the largest number."""

from collections.abc import Mapping, Sequence

import numpy as np

from cgraph.compiler.ir.graph import Arrays, Builder, Range, Value
from cgraph.compiler.ir.sizes import Dims, Shape, Size, evaluate, fixed, nonnegative
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import Array, DType, TensorType
from cgraph.compiler.kernels.sorting import MOST_SELECTED, selection_kernel, sort_kernels
from cgraph.compiler.kernels.writer import Index, Writer
from cgraph.compiler.lowering.context import Lowerable, LoweringContext, alone
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.indexing import TakeAlongDim
from cgraph.compiler.ops.registry import operation
from cgraph.grammar.frozen import frozen


@frozen
class Argsort(Lowerable):
    """The indices that sort along `dim`: all of them, or the first `k`."""

    input: Value
    dim: int
    descending: bool = False
    k: Size | None = None

    @property
    def count(self) -> Size:
        return self.input.shape[self.dim] if self.k is None else self.k

    def infer(self, builder: Builder) -> TensorType:
        message = f"cannot take the first {self.count} on axis {self.dim} of {self.input.type}"
        builder.require_at_least(self.count, 0, message)
        builder.require_at_least(self.input.shape[self.dim], self.count, message)
        return TensorType(DType.I64, with_item(self.input.shape, self.dim, self.count))

    def leaves_alone(self, axis: int) -> bool:
        return axis != self.dim

    def value_range(self, ranges: Mapping[Value, Range], dims: Dims) -> Range | None:
        return 0, max(evaluate(self.input.shape[self.dim], dims) - 1, 0)

    def numpy_work(self, results: Sequence[Shape]) -> int:
        return super().numpy_work(results) * fixed(self.input.shape[self.dim]).bit_length()

    def compute(self, arrays: Arrays) -> Array:
        keys = arrays[self.input]
        if self.descending:  # reversing twice keeps equal keys in order
            order = keys.shape[self.dim] - 1 - np.flip(np.flip(keys, self.dim).argsort(self.dim, "stable"), self.dim)
        else:
            order = keys.argsort(self.dim, "stable")
        return np.asarray(order[(*[slice(None)] * self.dim, slice(self.k))])

    def lower(self, context: LoweringContext) -> None:
        view = context.views[self.input]
        output = context.allocate_like(view)

        def store(writer: Writer, index: Index, key: str, place: str) -> None:
            with writer.block(f"if ({index[self.dim]} < {writer.size(self.count)})"):
                writer.store(output, index, place)

        if nonnegative(MOST_SELECTED - self.count):
            context.add_kernel(alone(selection_kernel(view, self.dim, self.descending, self.count, output)))
        else:
            context.add_kernel(alone(*sort_kernels(view, self.dim, self.descending, store)))


@operation("Indexing")
def argsort(
    call: Call, input: Value, dim: int = -1, descending: bool = False, *, stable: bool = True, k: Size | None = None
) -> Value:
    """The indices that sort along `dim`, or the first `k` of them. Ties always keep their order, and NaN is largest."""
    return call.emit(Argsort(input, call.axis(dim, input.rank), descending, k))


@operation("Indexing", first_result_suffices=True)
def sort(call: Call, input: Value, dim: int = -1, descending: bool = False, *, stable: bool = True) -> list[Value]:
    """The elements in order along `dim`, and their indices, as `argsort` gives them."""
    return _with_values(call, Argsort(input, call.axis(dim, input.rank), descending))


@operation("Indexing", first_result_suffices=True)
def topk(call: Call, input: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Value]:
    """The `k` largest or smallest elements along `dim`, always in order, and their indices. Ties give the first."""
    return _with_values(call, Argsort(input, call.axis(dim, input.rank), largest, k))


def _with_values(call: Call, op: Argsort) -> list[Value]:
    indices = call.emit(op)
    return [call.emit(TakeAlongDim(op.input, indices, op.dim, check=False)), indices]
