"""Operations on batches whose rows have lengths of their own: marking, packing and unpacking.

A marked axis is one that `with_lengths` or `unpack` gave lengths. Its size is ragged: a symbol that stands for each
row's own length, and has a padded size. `compiler/lengths` replaces `WithLengths` and `LengthsOf` by ordinary
operations, so those two have no NumPy meaning and no lowering.
"""

import itertools
import re

import numpy as np

from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.graph import Arrays, Builder, Input, Order, Value
from cgraph.compiler.ir.sizes import Size, fixed, is_ragged, padded, ragged_symbols, symbol
from cgraph.compiler.ir.trees import leaves, symbols_in, with_dims, with_item
from cgraph.compiler.ir.types import Array, DType, TensorType
from cgraph.compiler.kernels.loops import Job, filling, jobs_kernel, map_kernel
from cgraph.compiler.kernels.program import CudaKernel
from cgraph.compiler.kernels.views import View, allocate, row_major
from cgraph.compiler.kernels.writer import Index, Writer
from cgraph.compiler.lowering.context import Lowerable, LoweringContext, alone
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.registry import CellUse, operation
from cgraph.grammar.diagnostics import Code, Mistake, blaming, quoted
from cgraph.grammar.frozen import frozen


@frozen
class WithLengths(Lowerable):
    """Marks the axis `dim` with a length for each row along `batch_dim`. `size` is the ragged size that it gets."""

    input: Value
    lengths: Value
    dim: int
    batch_dim: int
    size: Size

    @property
    def name(self) -> str:
        return "with_lengths"

    def arguments(self) -> dict[str, object]:
        return {"input": self.input, "lengths": self.lengths, "dim": self.dim, "batch_dim": self.batch_dim}

    def infer(self, builder: Builder) -> TensorType:
        builder.require_shape(self.lengths, (self.input.shape[self.batch_dim],), "`lengths` of `with_lengths`")
        return TensorType(self.input.dtype, with_item(self.input.shape, self.dim, self.size))


@operation("Sequences", in_cell=CellUse.NEVER)
def with_lengths(call: Call, input: Value, lengths: Value, dim: int, batch_dim: int | None = None) -> Value:
    """Marks `dim` as padded beyond each row's length. From here on, each row gives what it would if run alone."""
    expect_lengths(call.name, lengths)
    axis = call.axis(dim, input.rank)
    if batch_dim is None:
        alike = [k for k, size in enumerate(input.shape) if size == lengths.shape[0] and k != axis]
        complaint = f"cannot tell which axis of {input.type} is the batch of {lengths.type}"
        call.expect(len(alike) == 1, complaint, "give `batch_dim`", Code.LENGTHS)
        batch_dim = alike[0]
    batch = call.axis(batch_dim, input.rank)
    complaint = f"needs different axes for `dim` and `batch_dim`, found {axis} twice"
    call.expect(batch != axis, complaint, code=Code.LENGTHS, argument="dim")
    return call.emit(WithLengths(input, lengths, axis, batch, _row_size(call, lengths, padded(input.shape[axis]))))


@frozen
class LengthsOf(Lowerable):
    """Each row's length along the marked axis `dim`. `type` is that of the lengths that marked it."""

    input: Value
    dim: int
    type: TensorType

    @property
    def name(self) -> str:
        return "lengths_of"

    def arguments(self) -> dict[str, object]:
        return {"input": self.input, "dim": self.dim}

    def infer(self, builder: Builder) -> TensorType:
        return self.type


@operation("Sequences", in_cell=CellUse.NEVER)
def lengths_of(call: Call, input: Value, dim: int | None = None) -> Value:
    """Each row's length along the marked axis, in the type of the lengths given. `dim` chooses among several."""
    marked = [axis for axis, size in enumerate(input.shape) if is_ragged(size)]
    call.expect(bool(marked), f"needs a tensor with lengths, found {input.type}", "use `with_lengths`", Code.LENGTHS)
    axes = marked if dim is None else [call.axis(dim, input.rank)]
    complaint = f"needs `dim` to be one of the marked axes {marked} of {input.type}"
    call.expect(len(axes) == 1 and axes[0] in marked, complaint, code=Code.LENGTHS, argument="dim")
    names = ragged_symbols(input.shape[axes[0]])
    return call.emit(LengthsOf(input, axes[0], next(op.lengths.type for op in _marks(call) if str(op.size) in names)))


@frozen
class Unpack(Lowerable):
    """Scatters packed `[sum(lengths), ...]` data into a zero-padded `[time, batch, ...]`.

    `size` is that of the time axis: the dimension `size_name`, or else a ragged size that is padded to it.
    """

    data: Value
    lengths: Value
    size: Size
    size_name: str

    effect = Effect.PICKS

    def arguments(self) -> dict[str, object]:
        """Includes `mark`, judged by the size's name, since a dump spells a ragged size as an ordinary symbol."""
        unmarked = {"mark": False} if isinstance(self.size, int) or self.size == symbol(self.size_name) else {}
        return {"data": self.data, "lengths": self.lengths, "size_name": self.size_name} | unmarked

    def infer(self, builder: Builder) -> TensorType:
        return TensorType(self.data.dtype, (self.size, self.lengths.shape[0], *self.data.shape[1:]))

    def compute(self, arrays: Arrays) -> Array:
        data, lengths = arrays[self.data], arrays[self.lengths]
        result = np.zeros((fixed(self.size), len(lengths), *data.shape[1:]), data.dtype)
        result[_packed_order(lengths, len(result))] = data
        return result

    def lower(self, context: LoweringContext) -> None:
        data, output = context.views[self.data], context.allocate(row_major(context.result.rank))
        places = _PackedPositions(context.views[self.lengths], self.size, data.shape[0])

        def element(writer: Writer, index: Index) -> str:
            (row, exists), value = places.find(writer, index), writer.variable(data.dtype, "0")
            with writer.block(f"if ({exists})"), writer.along(data.rank - 1):
                writer.assign(value, writer.load(data, [row, *index[2:]]))
            return value

        lane_axes = [output.rank - 1] if data.rank > 1 else []
        context.add_kernel(alone(places.kernel(), map_kernel("unpack", output, element, lane_axes)))


@operation("Sequences", in_cell=CellUse.NEVER)
def unpack(call: Call, data: Value, lengths: Value, *, size_name: str | None = None, mark: bool = True) -> Value:
    """Pads packed data to a marked `[T, N, ...]`. `T`, or `size_name`, is the longest length, and at least 1."""
    expect_lengths(call.name, lengths)
    call.expect_rank(data, 1, None, "[sum(lengths), ...]")
    earlier = (op.size_name for op in _marks(call) if isinstance(op, Unpack) and op.lengths == lengths)
    known = next((name for name in earlier if size_name in (None, name)), None)
    name = known or measured(call, size_name, "T")
    return call.emit(Unpack(data, lengths, _row_size(call, lengths, symbol(name)) if mark else symbol(name), name))


@frozen
class Pack(Lowerable):
    """Gathers the real elements of a padded batch into `[sum(lengths), ...]`, as in PyTorch's `PackedSequence`.

    `size` is that of the packed axis: the dimension `size_name`. Without `lengths`, it uses those of the marked axis.
    """

    input: Value
    lengths: Value | None
    size: Size
    size_name: str

    effect = Effect.PICKS

    def arguments(self) -> dict[str, object]:
        return {name: value for name, value in super().arguments().items() if name != "size" and value}

    def infer(self, builder: Builder) -> TensorType:
        if self.lengths:
            batch = self.input.shape[0 if is_ragged(self.input.shape[1]) else 1]
            builder.require_shape(self.lengths, (batch,), "`lengths` of `pack`")
        return TensorType(self.input.dtype, (self.size, *self.input.shape[2:]))

    def compute(self, arrays: Arrays) -> Array:
        assert self.lengths
        return np.asarray(arrays[self.input][_packed_order(arrays[self.lengths], len(arrays[self.input]))])

    def lower(self, context: LoweringContext) -> None:
        assert self.lengths
        input, output = context.views[self.input], context.allocate(row_major(context.result.rank))
        places = _PackedPositions(context.views[self.lengths], input.shape[0], self.size)

        def scatter(writer: Writer, index: Index) -> None:
            row, exists = places.find(writer, index)
            with writer.block(f"if ({exists})"):
                value = writer.load(input, index)
                with writer.along(output.rank - 1):
                    writer.store(output, [row, *index[2:]], value)

        lane_axes = [input.rank - 1] if output.rank > 1 else []
        context.add_kernel(alone(places.kernel(), jobs_kernel("pack", Job(input, scatter, lane_axes))))

    def operand_order(self, wanted: Order | None) -> Order | None:
        return row_major(self.input.rank)


@operation("Sequences", in_cell=CellUse.NEVER)
def pack(call: Call, input: Value, lengths: Value | None = None, *, size_name: str | None = None) -> Value:
    """Packs a marked `[T, N, ...]` or `[N, T, ...]`, or `[T, N, ...]` with `lengths`, into `[sum(lengths), ...]`."""
    call.expect_rank(input, 2, None, "[time, batch, ...]")
    if lengths:
        expect_lengths(call.name, lengths)
    else:
        complaint = f"needs `lengths`, or a tensor that has them on its first or second axis, found {input.type}"
        call.expect(any(map(is_ragged, input.shape[:2])), complaint, code=Code.LENGTHS, argument="lengths")
    name = measured(call, size_name, "S")
    return call.emit(Pack(input, lengths, symbol(name), name))


def expect_lengths(callee: str, lengths: Value) -> None:
    """Checks that `lengths` is a vector of integers."""
    if not lengths.dtype.is_integer or lengths.rank != 1:
        message = f"`{callee}` needs `lengths` to be an `i32` or `i64` for each row, found {lengths.type}"
        raise Mistake(Code.DTYPE if lengths.rank == 1 else Code.RANK, message, argument="lengths")


def with_row_sizes(call: Call, arguments: dict[str, object]) -> dict[str, object]:
    """A call's arguments, with the dimension of each marked axis replaced by that axis's ragged size.

    In a row that is run alone, that dimension is the row's length, so it has to mean the same here. It is a mistake to
    use one for which there is no single such size.
    """
    given = tuple(arguments.values())
    sizes = tuple(size for value in leaves(given, Value) for size in value.shape)
    ragged = {name: bound for size in sizes for name, bound in ragged_symbols(size).items()}
    if not ragged:
        return arguments
    bounds = tuple(ragged.values())
    hidden = set(symbols_in(bounds)).difference(symbols_in(sizes))
    own = {str(b): symbol(name, b) for name, b in ragged.items() if str(b) in hidden and bounds.count(b) == 1}
    used = hidden.difference(own).intersection(symbols_in(given))
    complaint = f"cannot apply {quoted(sorted(used))}, which counts the padding, to a tensor with lengths"
    call.expect(not used, complaint, "`size(x, dim)` is each row's own size", Code.LENGTHS)
    return dict(zip(arguments, with_dims(given, own)))


def _marks(builder: Builder) -> list[WithLengths | Unpack]:
    """The operations in the graph so far that can mark an axis."""
    return [node.op for node in builder.graph if isinstance(node.op, WithLengths | Unpack)]


def _row_size(builder: Builder, lengths: Value, bound: Size) -> Size:
    """The ragged size of an axis that has these lengths and is padded to `bound`.

    The same lengths of the same padded size give the same symbol, so that their rows are known to agree.
    """
    marks = [op for op in _marks(builder) if is_ragged(op.size)]
    for op in marks:
        if op.lengths == lengths and padded(op.size) == bound:
            return op.size
    name = lengths.node.op.label if isinstance(lengths.node.op, Input) else "lengths"
    while symbol(f"{name}[n]") in (op.size for op in marks):
        name += "'"
    return symbol(f"{name}[n]", bound)


def measured(call: Call, name: str | None, letter: str) -> str:
    """Declares a dimension that each call measures from the values of a tensor, and returns its name.

    That is `name`, or else `letter`, with a number after it if it is taken.
    """
    taken = {*call.graph.symbols(), *call.graph.inputs}
    name = name or next(each for k in itertools.count() if (each := f"{letter}{k or ''}") not in taken)
    needs, found = "needs `size_name` to", f'found "{name}"'
    with blaming("size_name"):
        call.expect(name.isidentifier() and name[0].isupper(), f"{needs} start with a capital, {found}")
        call.expect(bool(re.fullmatch(r"\w+", name)), f"{needs} be letters, digits and `_`, {found}")
        complaint = f"cannot call a dimension `{name}`, since that name is taken"
        call.expect(name not in taken, complaint, code=Code.DUPLICATE)
    call.graph.measured.append(name)
    return name


def _packed_order(lengths: Array, steps: int) -> tuple[Array, Array]:
    """The step and row of each packed element. As in PyTorch, a step's rows go from the longest to the shortest."""
    rows = np.argsort(-lengths, kind="stable")
    step, place = np.nonzero(np.arange(steps)[:, None] < lengths[rows])
    return step, rows[place]


class _PackedPositions:
    """Maps a step of a row to its position among the `total` that are packed, on the GPU.

    The position is the start of that step's elements, plus the row's rank by length.
    """

    def __init__(self, lengths: View, steps: Size, total: Size) -> None:
        self._lengths, self._total = lengths, total
        self._starts, self._ranks = allocate(DType.I64, (steps,)), allocate(DType.I64, lengths.shape)

    def kernel(self) -> CudaKernel:
        """The kernel that computes the starts and the ranks. It has to run before any that uses `find`."""

        def start(writer: Writer, index: Index) -> str:
            total = writer.variable(DType.I64, "0")
            with writer.loop(self._lengths.shape[0]) as row:
                writer.assign(total, f"{total} + minimum<Index>({writer.integer(self._lengths, [row])}, {index[0]})")
            return total

        def rank(writer: Writer, index: Index) -> str:
            total, own = writer.variable(DType.I64, "0"), writer.integer(self._lengths, index)
            with writer.loop(self._lengths.shape[0]) as row:
                other = writer.integer(self._lengths, [row])
                writer.assign(total, f"{total} + ({other} > {own} || ({other} == {own} && {row} < {index[0]}))")
            return total

        return jobs_kernel("places", filling(self._starts, start, []), filling(self._ranks, rank, []))

    def find(self, writer: Writer, index: Index) -> tuple[str, str]:
        """CUDA expressions for the packed position of `[step, row, ...]`, and for whether it exists."""
        place = writer.index(f"{writer.integer(self._starts, index[:1])} + {writer.integer(self._ranks, index[1:2])}")
        length = writer.integer(self._lengths, index[1:2])
        return place, f"{index[0]} < {length} && {writer.inside([place], (self._total,))}"
