"""Operations that move elements without changing them. All but `cat` usually cost nothing: they become strides."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from cgraph.compiler.ir import sizes
from cgraph.compiler.ir.fusion import is_light
from cgraph.compiler.ir.graph import Arrays, Builder, Condition, Node, Order, Value, expect_few_axes
from cgraph.compiler.ir.sizes import Shape, Size, all_fixed, ceil_div, is_ragged, nonnegative, product
from cgraph.compiler.ir.traits import Move
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.compiler.kernels.computed import in_shape, joined, moved
from cgraph.compiler.kernels.loops import Element, Job, copying, jobs_kernels
from cgraph.compiler.kernels.views import View, allocate, row_major
from cgraph.compiler.kernels.writer import Computed, Index, Writer, grain
from cgraph.compiler.lowering.context import Lowerable, LoweringContext, Prologue, Seam, alone, reads_in_parts
from cgraph.compiler.lowering.inlining import Strided, computed, store_or_inline
from cgraph.compiler.lowering.masks import Positional
from cgraph.compiler.ops.call import Call, Ints
from cgraph.compiler.ops.cast import common_type, converted
from cgraph.compiler.ops.registry import CellUse, operation
from cgraph.grammar import limits
from cgraph.grammar.diagnostics import Code
from cgraph.grammar.frozen import frozen

_FAR = 1 << 62  # beyond any axis, and yet sums with it fit in 64 bits
FEW_PIECES = 8
"""The most pieces of a concatenation that a kernel chooses among, for each element that it reads."""
_SECTOR = 32  # bytes; memory is written in such units


@operation("Shape")
def size(call: Call, input: Value, dim: int) -> Size:
    """The size of an axis, as a fixed or symbolic integer."""
    return input.shape[call.axis(dim, input.rank)]


class Constraint(Condition):
    """A condition that the program states itself. A row that fails one is an error, even if it is merely too short."""


@operation("Shape")
def sym_constrain_range(call: Call, size: Size, *, min: Size | None = None, max: Size | None = None) -> Size:
    """Returns `size`, and makes each call of the model check that it lies from `min` to `max`."""
    if min is not None:
        call.require_at_least(size, min, f"`{size}` must be at least {min}")
    if max is not None:
        call.require_at_least(max, size, f"`{size}` must be at most {max}")
    for slack in (size - (size if min is None else min), (size if max is None else max) - size):
        if condition := call.graph.conditions.get((slack, False)):
            call.graph.conditions[slack, False] = Constraint(slack, False, condition.message, condition.span)
    return size


@frozen
class Reshape(Positional, Strided):
    """The same elements in row-major order, in a new shape. It copies only if strides cannot express that."""

    input: Value
    shape: Shape

    @property
    def merges(self) -> bool:
        """Whether it leaves fewer axes that are longer than 1."""
        return sum(size != 1 for size in self.shape) < sum(size != 1 for size in self.input.shape)

    def infer(self, builder: Builder) -> TensorType:
        message = f"cannot reshape {self.input.type} to {list(self.shape)}"
        for each in self.shape:
            builder.require_at_least(each, 0, message)
        builder.require_equal(product(self.input.shape), product(self.shape), message)
        return TensorType(self.input.dtype, self.shape)

    def compute(self, arrays: Arrays) -> Array:
        return arrays[self.input].reshape(all_fixed(self.shape))

    def strided(self, view: View, shape: Shape) -> View | None:
        return view.reshape(self.shape)

    def inlines(self, operand: Value, user: Node | None) -> bool:
        return True

    def lower(self, context: LoweringContext) -> None:
        view = context.views[self.input]
        if in_place := moved(view, lambda each: each.reshape(self.shape)):
            context.define(in_place)
            return
        # The copy goes by the input's shape, so it needs a layout that strides can give that shape.
        output = allocate(view.dtype, self.shape, context.wanted_order)
        if not (places := output.reshape(view.shape)):
            output = allocate(view.dtype, self.shape)
            places = replace(allocate(view.dtype, view.shape), buffer=output.buffer)
        regrouped = in_shape(view, self.shape)
        assert isinstance(regrouped.buffer, Computed)
        result = computed(context, regrouped.buffer.element, regrouped, regrouped.buffer.grains)
        store_or_inline(context, result, output, lambda: [copying(view, places)])

    def mask_element(self, operands: Mapping[Value, Element]) -> Element | None:
        """Reads through to its input, if it only adds and drops axes of size 1."""
        if [size for size in self.shape if size != 1] != [size for size in self.input.shape if size != 1]:
            return None

        def element(writer: Writer, index: Index) -> str:
            moving = (position for position, size in zip(index, self.shape) if size != 1)
            return operands[self.input](writer, ["0" if size == 1 else next(moving) for size in self.input.shape])

        return element

    def operand_order(self, wanted: Order | None) -> Order | None:
        if wanted and (places := allocate(self.input.dtype, self.shape, wanted).reshape(self.input.shape)):
            return places.order
        return row_major(self.input.rank) if self.merges else None


def reshaped(builder: Builder, input: Value, shape: Shape) -> Value:
    """`input` in this shape. It emits a `Reshape` only if the shape differs."""
    return input if shape == input.shape else builder.emit(Reshape(input, shape))


def is_single(size: Size) -> bool:
    """Whether a symbolic size is 1 unless it is 0, as that of one element sliced from a symbolic axis is."""
    return not isinstance(size, int) and nonnegative(1 - size)


def along_axis(builder: Builder, vector: Value, axis: int, rank: int) -> Value:
    """A vector shaped to broadcast along one axis of a tensor of `rank`."""
    return reshaped(builder, vector, () if vector.shape == (1,) else (*vector.shape, *[1] * (rank - axis - 1)))


@operation("Shape", only_moves=True)
def reshape(call: Call, input: Value, shape: tuple[Size, ...]) -> Value:
    """The same elements in a new shape. One size may be -1, to be inferred."""
    expect_few_axes(shape)
    if -1 in shape:
        known = product(each for each in shape if each != -1)
        call.expect(shape.count(-1) == 1 and known != 0, f"cannot infer the -1 in {list(shape)}")
        if sizes.exact_quotient(product(input.shape), known) is None:
            call.require_at_least(known, 1, f"cannot infer the -1 in {list(shape)}")
        shape = with_item(shape, shape.index(-1), product(input.shape) // known)
    return reshaped(call, input, shape)


@operation("Shape", only_moves=True)
def squeeze(call: Call, input: Value, dim: Ints | None = None) -> Value:
    """Drops the given axes where their size is 1, or else every axis fixed at 1. A given symbolic size must be 1."""
    if dim is None:
        dropped = [axis for axis, each in enumerate(input.shape) if each == 1 or is_single(each)]
    else:
        dropped = [a for a in call.axes(dim, input.rank) if input.shape[a] == 1 or not isinstance(input.shape[a], int)]
    for axis in dropped:
        call.require_equal(input.shape[axis], 1, f"`squeeze` needs size 1 on axis {axis} of {input.type}")
    return reshaped(call, input, tuple(each for axis, each in enumerate(input.shape) if axis not in dropped))


@operation("Shape", only_moves=True)
def unsqueeze(call: Call, input: Value, dim: int) -> Value:
    """Inserts an axis of size 1."""
    axis = call.axis(dim, input.rank + 1)
    return reshaped(call, input, (*input.shape[:axis], 1, *input.shape[axis:]))


@frozen
class Permute(Strided):
    """Reorders axes: axis `k` of the result is axis `dims[k]` of the input."""

    input: Value
    dims: tuple[int, ...]

    def infer(self, builder: Builder) -> TensorType:
        return TensorType(self.input.dtype, tuple(self.input.shape[axis] for axis in self.dims))

    def mapped_axis(self, position: int, axis: int) -> int | None:
        return self.dims.index(axis)

    def compute(self, arrays: Arrays) -> Array:
        return arrays[self.input].transpose(self.dims)

    def strided(self, view: View, shape: Shape) -> View:
        return view.permute(self.dims)

    def operand_order(self, wanted: Order | None) -> Order | None:
        return wanted and tuple(self.dims[axis] for axis in wanted)


def permuted(builder: Builder, input: Value, dims: tuple[int, ...]) -> Value:
    """`input` with its axes reordered. It emits a `Permute` only if any axis moves."""
    return input if list(dims) == sorted(dims) else builder.emit(Permute(input, dims))


@operation("Shape", only_moves=True)
def permute(call: Call, input: Value, dims: tuple[int, ...]) -> Value:
    """Reorders the axes: axis `k` of the result is axis `dims[k]` of the input."""
    call.expect(len(dims) == input.rank, f"needs every axis of {input.type}, found {list(dims)}", code=Code.RANK)
    return permuted(call, input, call.axes(dims, input.rank))


@frozen
class Flip(Strided):
    """Reverses the axes `dims`."""

    input: Value
    dims: tuple[int, ...]

    def infer(self, builder: Builder) -> TensorType:
        return self.input.type

    def leaves_alone(self, axis: int) -> bool:
        return axis not in self.dims

    def compute(self, arrays: Arrays) -> Array:
        return np.flip(arrays[self.input], self.dims)

    def strided(self, view: View, shape: Shape) -> View:
        return functools.reduce(View.flip, self.dims, view)


@operation("Shape", only_moves=True)
def flip(call: Call, input: Value, dims: Ints) -> Value:
    """Reverses the given axes."""
    return call.emit(Flip(input, call.axes(dims, input.rank)))


@frozen
class Slice(Positional, Strided):
    """Python's `start:stop:step` along `dim`, with a positive step."""

    input: Value
    dim: int
    start: Size | None = None
    stop: Size | None = None
    step: int = 1

    def extent(self) -> tuple[Size, Size]:
        """The first position and the number of elements."""
        size = self.input.shape[self.dim]

        def position(bound: Size) -> Size:
            # As in Python, a bound counts from the end unless it turns out to be -0.
            return sizes.maximum(size + bound, 0) * sizes.minimum(-bound, 1) if nonnegative(-bound) else bound

        start = 0 if self.start is None else position(self.start)
        stop = size if self.stop is None else sizes.minimum(position(self.stop), size)
        return start, ceil_div(sizes.maximum(stop - start, 0), self.step)

    def infer(self, builder: Builder) -> TensorType:
        for bound in (self.start, self.stop):
            if bound is not None and not nonnegative(-bound):
                builder.require_at_least(bound, 0, f"`slice` needs its symbolic bound `{bound}` not to be negative")
        return TensorType(self.input.dtype, with_item(self.input.shape, self.dim, self.extent()[1]))

    def leaves_alone(self, axis: int) -> bool:
        return axis != self.dim

    def compute(self, arrays: Arrays) -> Array:
        return arrays[self.input][(*[slice(None)] * self.dim, slice(self.start, self.stop, self.step))]

    def strided(self, view: View, shape: Shape) -> View:
        return view.slice(self.dim, *self.extent(), self.step)

    def mask_element(self, operands: Mapping[Value, Element]) -> Element | None:
        """Reads through to an `arange`, whose slice is how a size becomes a tensor. Other slices stay views."""
        if self.input.node.op.name != "arange":
            return None
        start = self.extent()[0]
        return lambda writer, at: operands[self.input](writer, [f"{writer.size(start)} + {at[0]} * {self.step}"])


@operation("Shape", "slice", in_cell=CellUse.NEEDS_AXIS, only_moves=True)
def slice_(
    call: Call, input: Value, dim: int = 0, start: Size | None = None, stop: Size | None = None, step: int = 1
) -> Value:
    """Python's `start:stop:step` on one axis, with a positive step. A symbolic bound may not change sign."""
    call.expect(step > 0, f"needs a positive `step`, found {step}", "reverse an axis with `flip`", argument="step")
    start, stop = (max(each, -_FAR) if isinstance(each, int) else each for each in (start, stop))
    part = call.emit(Slice(input, call.axis(dim, input.rank), start, stop, step))
    # The last step of `T` is `T - maximum(T - 1, 0)` long, which is 1 if an earlier layer needed a step.
    length = sizes.resolve(part.shape[dim], call.knows_nonnegative)
    return reshaped(call, part, with_item(part.shape, dim % part.rank, length))


@operation("Shape", only_moves=True)
def select(call: Call, input: Value, dim: int, index: Size) -> Value:
    """Takes one index along `dim`, and drops that axis."""
    axis, from_end = call.axis(dim, input.rank), nonnegative(-index - 1)
    message = f"`select` finds no index {index} on axis {axis} of {input.type}"
    call.require_at_least(input.shape[axis], -index if from_end else index + 1, message)
    if from_end and not isinstance(index, int):  # at -1, its slice would stop at 0
        index += input.shape[axis]
    part = slice_(call, input, axis, index, None if index == -1 else index + 1)
    return reshaped(call, part, (*input.shape[:axis], *input.shape[axis + 1 :]))


@operation("Shape", in_cell=CellUse.NEEDS_AXIS, only_moves=True)
def chunk(call: Call, input: Value, chunks: int, dim: int = 0) -> list[Value]:
    """Cuts an axis into pieces of `ceil(size / chunks)`. A symbolic size must give all `chunks` pieces."""
    call.expect_at_least(1, chunks=chunks)
    axis = call.axis(dim, input.rank)
    size = input.shape[axis]
    piece = ceil_div(size, chunks)
    if isinstance(size, int) and isinstance(piece, int):
        return _even_pieces(call, input, axis, piece, ceil_div(size, piece) if size else chunks)
    message = f"`chunk` cannot cut {chunks} pieces from axis {axis} of {input.type}"
    call.require_at_least(size - piece * (chunks - 1), sizes.minimum(size, 1), message)
    return _even_pieces(call, input, axis, piece, chunks)


@operation("Shape", in_cell=CellUse.NEEDS_AXIS, only_moves=True)
def split(call: Call, input: Value, split_size_or_sections: int | tuple[Size, ...], dim: int = 0) -> list[Value]:
    """Cuts an axis into pieces of one size, or of the listed sizes."""
    axis, sections = call.axis(dim, input.rank), split_size_or_sections
    if isinstance(sections, int):
        call.expect_at_least(1, split_size_or_sections=sections)
        size = call.fixed_size(input, axis, "elements, or a list of sizes")
        return _even_pieces(call, input, axis, sections, max(ceil_div(size, sections), 1))
    call.expect(bool(sections), "needs at least one size")
    message = f"`split` cannot cut axis {axis} of {input.type} into {list(sections)}"
    call.require_equal(sum(sections), input.shape[axis], message)
    for section in sections:
        call.require_at_least(section, 0, message)
    bounds = itertools.pairwise([0, *itertools.accumulate(sections)])
    return [call.emit(Slice(input, axis, start, stop)) for start, stop in bounds]


def _even_pieces(call: Call, input: Value, axis: int, piece: Size, count: int) -> list[Value]:
    """Cuts an axis into `count` slices of the size `piece`. The last may be shorter."""
    call.expect(count <= limits.PIECES, f"gives at most {limits.PIECES} pieces, not {count}", code=Code.LIMIT)
    return [call.emit(Slice(input, axis, piece * k, piece * (k + 1))) for k in range(count)]


@frozen
class Cat(Lowerable, Move):
    """Concatenates tensors of one element type along `dim`."""

    tensors: tuple[Value, ...]
    dim: int

    @functools.cached_property
    def borders(self) -> tuple[int, ...]:
        """Where each tensor starts along `dim`, and where the last ends. It is empty if any of those is symbolic."""
        lengths = [length for tensor in self.tensors if isinstance(length := tensor.shape[self.dim], int)]
        return (0, *itertools.accumulate(lengths)) if len(lengths) == len(self.tensors) else ()

    def infer(self, builder: Builder) -> TensorType:
        first = self.tensors[0]
        for tensor in self.tensors[1:]:
            shape = with_item(first.shape, self.dim, tensor.shape[self.dim] if tensor.rank == first.rank else 1)
            builder.require_shape(tensor, shape, f"a tensor that `cat` joins to {first.type} on axis {self.dim}")
        total = sum(tensor.shape[self.dim] for tensor in self.tensors)
        shape = tuple(next(filter(is_ragged, each), each[0]) for each in zip(*(t.shape for t in self.tensors)))
        return TensorType(first.dtype, with_item(shape, self.dim, total))

    def mapped_axis(self, position: int, axis: int) -> int | None:
        return None if axis == self.dim else axis

    def compute(self, arrays: Arrays) -> Array:
        return np.concatenate([arrays[tensor] for tensor in self.tensors], self.dim)

    def inlines(self, operand: Value, user: Node | None) -> bool:
        return not self._is_read_in_parts(user)

    def lower(self, context: LoweringContext) -> None:
        """Copies the tensors into place, or leaves that to its readers, which may read them where they lie."""
        pieces, user = [context.views[tensor] for tensor in self.tensors], context.only_user
        lengths = [piece.shape[self.dim] for piece in pieces]
        result = computed(context, joined(pieces, self.dim), context.like(*pieces), {self.dim: grain(*lengths)})
        output = context.allocate_like(*pieces)
        places = [output.slice(self.dim, *extent) for extent in zip([0, *itertools.accumulate(lengths)], lengths)]

        def jobs() -> list[Job]:
            """A job for each piece, unless they would then write into the same sectors."""
            widths = (length * output.strides[self.dim] * output.dtype.bytes for length in lengths)
            if len(pieces) <= FEW_PIECES and all(nonnegative(_SECTOR - 1 - width) for width in widths):
                return [replace(copying(result, output, pieces), lane_axes=None)]
            return list(map(copying, pieces, places))

        if user and self._is_read_in_parts(user):
            context.prologues[user] = Prologue(context.nodes, pieces, jobs_kernels("copy", jobs()), Seam(self.dim))
        elif len(pieces) <= FEW_PIECES:
            store_or_inline(context, result, output, jobs)
        else:
            context.add_kernel(alone(*jobs_kernels("copy", jobs())))

    def operand_order(self, wanted: Order | None) -> Order | None:
        return wanted

    def _is_read_in_parts(self, user: Node | None) -> bool:
        return user is not None and reads_in_parts(user, self, self.dim) and (self.dim == 1 or is_light(user))


@operation("Shape", in_cell=CellUse.NEEDS_AXIS)
def cat(call: Call, tensors: tuple[Value, ...], dim: int = 0) -> Value:
    """Joins tensors along an axis."""
    call.expect(bool(tensors), "needs at least one tensor")
    dtype = common_type(*(tensor.dtype for tensor in tensors))
    return call.emit(
        Cat(tuple(converted(call, each, dtype, lazy=True) for each in tensors), call.axis(dim, tensors[0].rank))
    )


@operation("Shape")
def stack(call: Call, tensors: tuple[Value, ...], dim: int = 0) -> Value:
    """Joins tensors of one shape along a new axis."""
    for tensor in tensors[1:]:
        call.require_shape(tensor, tensors[0].shape, f"a tensor that `stack` joins to {tensors[0].type}")
    return cat(call, tuple(unsqueeze(call, tensor, dim) for tensor in tensors), dim)
