"""Scatters: the operations that write elements by index. All are written with `put_along_dim`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.graph import Arrays, Builder, Order, Range, Value
from cgraph.compiler.ir.ranges import IndexBounds
from cgraph.compiler.ir.sizes import Dims, Shape, product
from cgraph.compiler.ir.traits import TakesEpilogue
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import Array, DType, Number, TensorType
from cgraph.compiler.kernels.loops import map_kernel
from cgraph.compiler.kernels.program import CudaKernel, Guard
from cgraph.compiler.kernels.sorting import rows_apart, sort_kernels
from cgraph.compiler.kernels.views import View, allocate
from cgraph.compiler.kernels.writer import Computed, Index, Writer
from cgraph.compiler.lowering.context import Lowerable, LoweringContext, alone
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.filling import expand, full
from cgraph.compiler.ops.indexing import Arange, as_tensor, index_select
from cgraph.compiler.ops.pointwise import apply, broadcast
from cgraph.compiler.ops.reduction import lowest
from cgraph.compiler.ops.registry import operation
from cgraph.compiler.ops.shape import Cat, Slice, reshaped
from cgraph.grammar.diagnostics import Code, Mistake
from cgraph.grammar.frozen import frozen

Reduce = Literal["sum", "prod", "amax", "amin"]
_COMBINES: dict[str, tuple[np.ufunc, str]] = {
    "sum": (np.add, "add"),
    "prod": (np.multiply, "multiply"),
    "amax": (np.maximum, "maximum"),
    "amin": (np.minimum, "minimum"),
}


@frozen
class PutAlongDim(Lowerable, TakesEpilogue):
    """A scatter: `input` with `values` put at `indices` along `dim`, in order. The other axes broadcast.

    reduce: how a value combines with what is there. With none it replaces that, so the last for an index stays.
    negative: whether an index may count from the end. One that is out of range is an error.
    """

    input: Value
    indices: Value
    values: Value
    dim: int
    reduce: str | None = None
    negative: bool = True

    @property
    def name(self) -> str:
        return "put_along_dim"

    @property
    def accumulates(self) -> bool:
        return self.reduce in ("sum", "prod")

    @property
    def running_type(self) -> DType:
        """The type in which values combine. In f32, many at one index would drift."""
        return DType.F64 if self.accumulates and self.input.dtype.is_float else self.input.dtype.compute_type

    @property
    def effect(self) -> Effect:
        return Effect.GROWS if self.accumulates else Effect.PICKS

    def infer(self, builder: Builder) -> TensorType:
        message = f"cannot put {self.values.type} at {self.indices.type} along axis {self.dim} of {self.input.type}"
        if self.values.shape[self.dim] != 1:
            builder.require_equal(self.values.shape[self.dim], self.indices.shape[self.dim], message)
        others = (with_item(each.shape, self.dim, 1) for each in (self.indices, self.values))
        return TensorType(self.input.dtype, broadcast(builder, [self.input.shape, *others], message))

    def mapped_axis(self, position: int, axis: int) -> int | None:
        return None if axis == self.dim else axis

    def value_range(self, ranges: Mapping[Value, Range], dims: Dims) -> Range | None:
        lows, highs = zip(ranges[self.input], ranges[self.values])
        return None if self.accumulates else (min(lows), max(highs))

    def numpy_work(self, results: Sequence[Shape]) -> int:
        return super().numpy_work([*results, with_item(results[0], self.dim, self.indices.shape[self.dim])])

    def compute(self, arrays: Arrays) -> Array:
        input, indices, values = (np.moveaxis(arrays[each], self.dim, -1) for each in self.operands)
        size, rows = input.shape[-1], np.broadcast_shapes(*(each.shape[:-1] for each in (input, indices, values)))
        bounds = IndexBounds(size, self.negative)
        if (outside := (indices < bounds.allowed.start) | (indices >= size)).any():
            raise Mistake(Code.VALUE, bounds.complaint(indices[outside][0]))
        result = np.broadcast_to(input, (*rows, size)).astype(self.running_type.numpy, order="C")
        places = np.arange(0, result.size, size).reshape(*rows, 1) + indices % size
        flat, terms = result.reshape(-1), np.broadcast_to(values.astype(result.dtype), places.shape).ravel()
        if self.reduce:
            _COMBINES[self.reduce][0].at(flat, places.ravel(), terms)
        else:
            flat[places.ravel()] = terms
        return np.moveaxis(result, -1, self.dim)

    def lower(self, context: LoweringContext) -> None:
        """Sorts the indices, so that each element of the result can look up its own values.

        That takes no atomics, and so gives the same bits at every run.
        """
        input, indices, values = (context.views[each] for each in self.operands)
        dim, size, count = self.dim, input.shape[self.dim], indices.shape[self.dim]
        report, line = allocate(DType.I64, (2,)), context.nodes[0].span.line
        keys, sources, sorting = self._sorted(indices)

        def element(writer: Writer, index: Index) -> str:
            def at(position: str) -> Index:
                return with_item((*index,), dim, position)

            row, end = f"({writer.address(keys, at('0'))})", writer.size(count)
            with writer.block(f"if ({index[dim]} == 0 && {end} > 0)"):
                for key in (f"{row}[0]", f"{row}[{end} - 1]"):
                    destination = writer.destination(report, ["0"])
                    writer.line(f"if ({key} < 0 || {key} >= {writer.size(size)}) report_index({destination}, {key});")
            first, stop = (
                writer.index(f"count_before<false, int64>({row}, {end}, {index[dim]}, {ties})")
                for ties in ("false", "true")
            )
            total = writer.variable(self.running_type, writer.load(input, index))
            with writer.loop(stop, first if self.reduce else f"maximum({first}, {stop} - 1)") as k:
                term = writer.variable(self.running_type, writer.load(values, at(writer.integer(sources, at(k)))))
                writer.assign(total, f"{_COMBINES[self.reduce][1]}({total}, {term})" if self.reduce else term)
            return writer.variable(input.dtype, total)

        alike = [axis for axis, each in enumerate(indices.shape) if each == 1 and axis != dim]
        last = map_kernel(self.name, context.allocate_like(input), context.epilogue.after(element), alike)
        guard = Guard(report, context.graph, self.indices, size, self.negative, line)
        context.add_kernel(alone(*sorting, last), guard=guard)

    def _sorted(self, indices: View) -> tuple[View, View, tuple[CudaKernel, ...]]:
        """The indices in order and counted from the front, where each came from, and the kernels that find both."""
        keys, sources = (rows_apart(DType.I64, indices, self.dim) for _ in range(2))

        def from_front(writer: Writer, index: Index) -> str:
            given, size = writer.load(indices, index), writer.size(self.input.shape[self.dim])
            wrapped = f"{given} < 0 && {given} >= -{size} ? {given} + {size} : {given}"
            return writer.variable(DType.I64, wrapped if self.negative else given)

        def store(writer: Writer, index: Index, key: str, source: str) -> None:
            writer.store(keys, index, key)
            writer.store(sources, index, source)

        counted = replace(indices, buffer=Computed(DType.I64, 0, element=from_front))
        return keys, sources, sort_kernels(counted, self.dim, False, store)

    def operand_order(self, wanted: Order | None) -> Order | None:
        return wanted


@operation("Indexing")
def put_along_dim(
    call: Call,
    input: Value,
    indices: Value,
    values: Value | float | bool,
    dim: int,
    *,
    reduce: Reduce | None = None,
    negative: bool = True,
) -> Value:
    """Puts `values` at `indices` along `dim`, in order, or combines them with what is there. Other axes broadcast."""
    _expect_indices(call, indices, input.rank)
    values = _as_tensor(call, values, input)
    call.expect(values.rank <= input.rank, f"cannot put {values.type} in {input.type}", code=Code.RANK)
    values = reshaped(call, values, (*[1] * (input.rank - values.rank), *values.shape))
    return call.emit(PutAlongDim(input, indices, values, call.axis(dim, input.rank), reduce, negative))


@operation("Indexing", "scatter", "scatter_add")
def scatter(
    call: Call, input: Value, dim: int, index: Value, src: Value | float | bool, *, negative: bool = True
) -> Value:
    """Puts or adds `src` at `index` along `dim`. `index` may cover just a corner of the other axes, and of `src`."""
    reduce: Reduce | None = "sum" if call.name == "scatter_add" else None
    return _scattered(call, input, call.axis(dim, input.rank), index, src, reduce, negative)


@operation("Indexing")
def scatter_reduce(
    call: Call,
    input: Value,
    dim: int,
    index: Value,
    src: Value | float | bool,
    reduce: Reduce | Literal["mean"],
    *,
    include_self: bool = True,
    negative: bool = True,
) -> Value:
    """As `scatter`, but it combines all the values for an index, and with `include_self` what was there."""
    axis, kind = call.axis(dim, input.rank), "sum" if reduce == "mean" else reduce
    if not include_self:
        least = lowest(input.dtype)
        most = True if input.dtype == DType.BOOL else -1 - least
        start = {"sum": 0, "prod": 1, "amax": least, "amin": most}[kind]
        input = _scattered(call, input, axis, index, start, None, negative)
    result = _scattered(call, input, axis, index, src, kind, negative)
    if reduce != "mean":
        return result
    counts = _scattered(call, full(call, input.shape, int(include_self)), axis, index, 1, "sum", negative)
    return apply(call, "div" if input.dtype.is_float else "floor_divide", result, apply(call, "maximum", counts, 1))


@operation("Indexing", "index_copy", "index_add")
def index_copy(
    call: Call, input: Value, dim: int, index: Value, source: Value | float | bool, *, negative: bool = True
) -> Value:
    """Replaces the slices of `dim` at the vector `index` by those of `source`, or adds those to them."""
    axis = call.axis(dim, input.rank)
    index = reshaped(call, index, index.shape or (1,))
    _expect_indices(call, index, 1)
    if isinstance(source, Value):
        call.require_shape(source, with_item(input.shape, axis, index.shape[0]), f"`source` of `{call.name}`")
    places = reshaped(call, index, with_item((1,) * input.rank, axis, index.shape[0]))
    reduce: Reduce | None = "sum" if call.name == "index_add" else None
    return put_along_dim(call, input, places, source, axis, reduce=reduce, negative=negative)


@operation("Indexing")
def index_put(
    call: Call,
    input: Value,
    indices: tuple[Value, ...],
    values: Value | float | bool,
    accumulate: bool = False,
    *,
    reduce: Reduce | None = None,
    negative: bool = True,
) -> Value:
    """`input` after `input[i, j, ...] = values`, or with `accumulate` after adding them. The `indices` broadcast."""
    depth, rest = len(indices), input.shape[len(indices) :]
    call.expect(0 < depth <= input.rank, f"needs 1 to {input.rank} `indices`, found {depth}", code=Code.RANK)
    call.expect(not (accumulate and reduce), "takes `accumulate` or `reduce`, not both", code=Code.ARGUMENTS)
    for index in indices:
        _expect_indices(call, index, index.rank)
    flat = indices[0]
    if depth > 1:
        for axis, (index, size) in enumerate(zip(indices, input.shape)):
            # Looking it up checks it against its own axis, and counts it from the front.
            place = reshaped(
                call, index_select(call, call.emit(Arange(size)), 0, index, negative=negative), index.shape
            )
            stride = as_tensor(call, size, DType.I64, {})
            stride = reshaped(call, stride, ()) if isinstance(stride, Value) else stride
            flat = apply(call, "add", apply(call, "mul", flat, stride), place) if axis else place
    count = product(flat.shape)
    terms = reshaped(call, expand(call, _as_tensor(call, values, input), (*flat.shape, *rest)), (count, *rest))
    merged = reshaped(call, input, (product(input.shape[:depth]), *rest))
    places = reshaped(call, flat, (count, *[1] * len(rest)))
    result = call.emit(PutAlongDim(merged, places, terms, 0, "sum" if accumulate else reduce, negative))
    return reshaped(call, result, input.shape)


def _scattered(
    call: Call, input: Value, axis: int, index: Value, src: Value | Number, reduce: Reduce | None, negative: bool
) -> Value:
    """PyTorch's `scatter`: it changes the corner of `input` that `index` covers, and keeps the rest."""
    _expect_indices(call, index, input.rank)
    for other, size in enumerate(index.shape):
        if isinstance(src, Value) and src.rank:
            call.expect(src.rank == input.rank, f"needs `src` of rank {input.rank}, found {src.type}", code=Code.RANK)
            src = _corner(call, src, other, index)
        if other != axis and size != input.shape[other]:
            changed = _scattered(call, _corner(call, input, other, index), axis, index, src, reduce, negative)
            return reshaped(call, call.emit(Cat((changed, call.emit(Slice(input, other, size))), other)), input.shape)
    return put_along_dim(call, input, index, src, axis, reduce=reduce, negative=negative)


def _corner(call: Call, tensor: Value, axis: int, index: Value) -> Value:
    """The start of an axis, as far as `index` reaches along it."""
    size = index.shape[axis]
    if size == tensor.shape[axis]:
        return tensor
    call.require_at_least(tensor.shape[axis], size, f"the index {index.type} exceeds {tensor.type} on axis {axis}")
    return reshaped(call, call.emit(Slice(tensor, axis, None, size)), with_item(tensor.shape, axis, size))


def _expect_indices(call: Call, indices: Value, rank: int) -> None:
    call.expect(indices.dtype.is_integer, f"needs integer indices, found {indices.type}", code=Code.DTYPE)
    call.expect(indices.rank == rank, f"needs indices of rank {rank}, found {indices.type}", code=Code.RANK)


def _as_tensor(call: Call, values: Value | Number, input: Value) -> Value:
    """A tensor or a number as a tensor in the element type of `input`."""
    if not isinstance(values, Value):
        return full(call, (), values, dtype=input.dtype)
    fits = input.dtype.is_float or not values.dtype.is_float
    call.expect(fits, f"cannot put {values.type} in {input.type}", "convert one of them with `cast`", Code.DTYPE)
    return converted(call, values, input.dtype, lazy=True)
