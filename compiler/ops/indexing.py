"""Index tensors, and the operations that gather elements by them."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Literal

import numpy as np

from cgraph.compiler.ir import work
from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.graph import Arrays, Builder, Order, Range, Value
from cgraph.compiler.ir.initializers import Initializer
from cgraph.compiler.ir.ranges import IndexBounds
from cgraph.compiler.ir.sizes import Atom, Dims, Shape, Size, fixed, symbol, terms
from cgraph.compiler.ir.traits import TakesEpilogue
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import Array, DType, TensorType
from cgraph.compiler.kernels.loops import Element
from cgraph.compiler.kernels.program import Guard
from cgraph.compiler.kernels.views import allocate
from cgraph.compiler.kernels.writer import Index, Writer, c_literal
from cgraph.compiler.lowering.context import Lowerable, LoweringContext
from cgraph.compiler.lowering.masks import Positional
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.pointwise import apply, broadcast
from cgraph.compiler.ops.registry import operation
from cgraph.compiler.ops.shape import Slice, reshaped
from cgraph.compiler.ops.training import Detach
from cgraph.grammar.diagnostics import Code, Mistake, blaming
from cgraph.grammar.frozen import frozen

_FUNCTIONS = {"//": "floor_divide"}


@frozen
class Arange(Positional):
    """The integers from 0 up to `end`, which it excludes."""

    end: Size
    dtype: DType = DType.I64

    def infer(self, builder: Builder) -> TensorType:
        builder.require_at_least(self.end, 0, f"`arange` needs its end `{self.end}` not to be negative")
        return TensorType(self.dtype, (self.end,))

    def compute(self, arrays: Arrays) -> Array:
        return np.arange(fixed(self.end), dtype=self.dtype.numpy)

    def mask_element(self, operands: Mapping[Value, Element]) -> Element:
        return lambda writer, index: writer.variable(self.dtype, index[0])


@operation("Shape")
def arange(call: Call, end: Size, *, dtype: DType | Literal["i32", "i64"] = DType.I64) -> Value:
    """The integers from 0 to `end - 1`, as `i64` or `i32`."""
    call.expect(DType(dtype).is_integer, f"gives `i32` or `i64`, not `{dtype}`", "convert it with `cast`", Code.DTYPE)
    return call.emit(Arange(end, DType(dtype)))


def as_tensor(builder: Builder, size: Size, dtype: DType, given: Mapping[str, Value]) -> Value | int:
    """Emits the operations that compute a symbolic size at run time. A fixed size is returned as an integer.

    The result has the shape `[1]`, or that of the tensors `given` for some of its symbols.
    """

    def of_atom(atom: Atom) -> Value | int:
        if atom.operands:
            parts = (as_tensor(builder, operand, dtype, given) for operand in atom.operands)
            return functools.reduce(partial(apply, builder, _FUNCTIONS.get(atom.kind, atom.kind)), parts)
        if atom.text in given:
            return converted(builder, given[atom.text], dtype)
        value = symbol(atom.text)
        return builder.emit(Slice(builder.emit(Arange(value + 1, dtype)), 0, value))

    def of_term(monomial: Sequence[Atom], k: int) -> Value | int:
        factors = [*map(of_atom, monomial)]
        if k != 1 or not monomial:
            factors.append(k)
        return functools.reduce(partial(apply, builder, "mul"), factors)

    return functools.reduce(partial(apply, builder, "add"), itertools.starmap(of_term, terms(size))) if size != 0 else 0


@frozen
class TakeAlongDim(Lowerable, TakesEpilogue):
    """A gather: the elements of `input` at `indices` along `dim`. The other axes broadcast.

    negative: whether an index may count from the end.
    check: whether an index out of range is an error. If not, it gives `missing`.
    """

    input: Value
    indices: Value
    dim: int
    negative: bool = True
    check: bool = True

    effect = Effect.PICKS

    @property
    def name(self) -> str:
        return "take_along_dim"

    @property
    def size(self) -> Size:
        return self.input.shape[self.dim]

    @property
    def missing(self) -> float:
        """What an index that is out of range gives."""
        return math.nan if self.input.dtype.is_float else 0

    def infer(self, builder: Builder) -> TensorType:
        message = f"`take_along_dim` cannot broadcast {self.input.type} and {self.indices.type}"
        shape = broadcast(builder, [with_item(self.input.shape, self.dim, 1), self.indices.shape], message)
        return TensorType(self.input.dtype, shape)

    def mapped_axis(self, position: int, axis: int) -> int | None:
        return None if (position, axis) == (0, self.dim) else axis

    def value_range(self, ranges: Mapping[Value, Range], dims: Dims) -> Range | None:
        low, high = ranges[self.input]
        return min(low, self.missing), max(high, self.missing)

    def numpy_work(self, results: Sequence[Shape]) -> int:
        return work.elements(*results)

    def compute(self, arrays: Arrays) -> Array:
        input, indices = arrays[self.input], arrays[self.indices]
        size = input.shape[self.dim]
        bounds = IndexBounds(size, self.negative)
        inside = (indices >= bounds.allowed.start) & (indices < size)
        if size and inside.all():
            return np.take_along_axis(input, indices, self.dim)
        if self.check and not inside.all():
            raise Mistake(Code.VALUE, bounds.complaint(indices[~inside][0]))
        if not size:
            input = np.zeros(with_item(input.shape, self.dim, 1), input.dtype)
        taken = np.take_along_axis(input, np.where(inside, indices, 0), self.dim)
        return np.where(inside, taken, input.dtype.type(self.missing))

    def lower(self, context: LoweringContext) -> None:
        input, indices = context.views[self.input], context.views[self.indices]
        guard = None
        if self.check:
            report, line = allocate(DType.I64, (2,)), context.nodes[0].span.line
            guard = Guard(report, context.graph, self.indices, self.size, self.negative, line)

        def element(writer: Writer, index: Index) -> str:
            given, size = f"*({writer.address(indices, index)})", writer.size(self.size)
            value = writer.variable(input.dtype, c_literal(self.missing, input.dtype))
            with writer.block(f"if ({given} >= {f'-{size}' if self.negative else 0} && {given} < {size})"):
                place = writer.index(f"{given} + ({given} < 0 ? {size} : 0)")
                writer.assign(value, writer.load(input, [*index[: self.dim], place, *index[self.dim + 1 :]]))
            if guard:
                writer.line(f"else report_index({writer.destination(guard.report, ['0'])}, {given});")
            return value

        alike = [axis for axis, size in enumerate(indices.shape) if size == 1 and axis != self.dim]
        context.add_kernel(
            context.generated(context.allocate_like(input), context.epilogue.after(element), alike), guard=guard
        )

    def operand_order(self, wanted: Order | None) -> Order | None:
        return wanted


@operation("Indexing")
def take_along_dim(
    call: Call, input: Value, indices: Value, dim: int, *, negative: bool = True, check: bool = True
) -> Value:
    """Gathers at `indices` along `dim`. An index out of range is an error, or with `check=false` gives NaN or 0."""
    found = f"found {indices.type}"
    with blaming("indices"):
        call.expect(indices.dtype.is_integer, f"needs integer `indices`, {found}", code=Code.DTYPE)
        call.expect(indices.rank == input.rank, f"needs `indices` of rank {input.rank}, {found}", code=Code.RANK)
    return call.emit(TakeAlongDim(input, indices, call.axis(dim, input.rank), negative, check))


@operation("Indexing")
def index_select(
    call: Call, input: Value, dim: int, index: Value, *, negative: bool = True, check: bool = True
) -> Value:
    """Picks the slices of `dim` at `index`, whose axes replace it. With `negative`, -1 is the last slice."""
    call.expect(index.dtype.is_integer, f"needs integer indices, found {index.type}", code=Code.DTYPE, argument="index")
    axis, picks = call.axis(dim, input.rank), index.shape or (1,)
    after = input.shape[axis + 1 :]
    spread = reshaped(call, input, (*input.shape[: axis + 1], *[1] * len(picks[1:]), *after))
    places = reshaped(call, index, (*[1] * axis, *picks, *[1] * len(after)))
    return call.emit(TakeAlongDim(spread, places, axis, negative, check))


@operation("Dense")
def embedding(
    call: Call,
    input: Value,
    num_embeddings: int | None = None,
    embedding_dim: int | None = None,
    padding_idx: int | None = None,
    *,
    weight: Value | None = None,
    name: str | None = None,
    init: Initializer | None = None,
) -> Value:
    """Looks up each integer's row of `weight`, which has to exist. The row `padding_idx` gets no gradient."""
    call.expect(input.dtype.is_integer, f"needs integers, found {input.type}", code=Code.DTYPE)
    given = weight.shape if weight and weight.rank == 2 else (None, None)
    rows, width = (own if size is None else size for size, own in zip((num_embeddings, embedding_dim), given))
    complaint = "needs `num_embeddings` and `embedding_dim`"
    call.expect(rows is not None, complaint, code=Code.ARGUMENTS, argument="num_embeddings")
    call.expect(width is not None, complaint, code=Code.ARGUMENTS, argument="embedding_dim")
    assert rows is not None and width is not None
    for size in (rows, width):
        call.require_at_least(size, 1, f"`embedding` needs a table with elements, found {[rows, width]}")
    layer = call.layer(name, init, weight.dtype if weight else call.default_float)
    table = layer.weight((rows, width), weight, Initializer("normal", (0.0, 1.0)))
    if padding_idx is not None:
        places = reshaped(call, call.emit(Arange(rows)), (rows, 1))
        place = as_tensor(call, padding_idx if padding_idx >= 0 else rows + padding_idx, DType.I64, {})
        table = call.emit(Detach(table, apply(call, "eq", places, place)))
    return reshaped(call, index_select(call, table, 0, input, negative=False), (*input.shape, width))
