"""Tensors that repeat their elements. They take no memory: a repeated axis has a stride of zero."""

from collections.abc import Sequence

import numpy as np

from cgraph.compiler.ir import work
from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.graph import Arrays, Builder, Value, expect_few_axes
from cgraph.compiler.ir.sizes import Shape, Size, Symbolic, all_fixed, is_ragged
from cgraph.compiler.ir.types import Array, DType, Number, TensorType, TypeName
from cgraph.compiler.kernels.views import View
from cgraph.compiler.lowering.context import Lowerable
from cgraph.compiler.lowering.inlining import Strided
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.indexing import as_tensor
from cgraph.compiler.ops.padding import fill_for
from cgraph.compiler.ops.registry import operation
from cgraph.compiler.ops.shape import is_single, reshaped
from cgraph.grammar.diagnostics import Code
from cgraph.grammar.frozen import frozen


@frozen
class Expand(Strided):
    """Broadcasts its input to `size`. An axis that stays as it is has the size -1, so it may be of any length."""

    input: Value
    size: Shape

    def shape(self, input: Shape) -> Shape:
        aligned = (1,) * (len(self.size) - len(input)) + input
        return tuple(own if size == -1 else size for own, size in zip(aligned, self.size))

    def infer(self, builder: Builder) -> TensorType:
        shape = self.shape(self.input.shape)
        for size in shape:
            builder.require_at_least(size, 0, f"cannot expand {self.input.type} to {list(shape)}")
        return TensorType(self.input.dtype, shape)

    def mapped_axis(self, position: int, axis: int) -> int | None:
        return axis + len(self.size) - self.input.rank

    def compute(self, arrays: Arrays) -> Array:
        return np.broadcast_to(arrays[self.input], all_fixed(self.shape(arrays[self.input].shape)))

    def strided(self, view: View, shape: Shape) -> View:
        return view.broadcast(shape)


@operation("Shape", only_moves=True)
def expand(call: Call, input: Value, size: tuple[Size, ...]) -> Value:
    """Broadcasts to `size`: repeats axes that are fixed at 1, and adds leading ones. -1 keeps an axis as it is."""
    expect_few_axes(size)
    added = len(size) - input.rank
    complaint = f"cannot stretch {input.type} to {list(size)}"
    call.expect(added >= 0 and -1 not in size[:added], complaint, code=Code.RANK)
    shape, sizes = list(input.shape), list(size)
    for axis, (own, wanted) in enumerate(zip(input.shape, size[added:])):
        if wanted not in (own, -1) and is_single(own):
            shape[axis] = 1
        elif own != 1 or wanted == 1:
            call.require_equal(own, own if wanted == -1 else wanted, f"`{call.name}` {complaint}")
            sizes[added + axis] = -1
    input = reshaped(call, input, tuple(shape))
    return input if all(each == -1 for each in sizes) else call.emit(Expand(input, tuple(sizes)))


@frozen
class Full(Lowerable):
    """A constant tensor of one value. Its size is fixed, so it is made at load and needs no lowering."""

    size: tuple[int, ...]
    fill_value: Number
    dtype: DType = DType.F32

    effect = Effect.PICKS

    @property
    def numbers(self) -> Sequence[Number]:
        return [self.fill_value]

    def infer(self, builder: Builder) -> TensorType:
        return TensorType(self.dtype, self.size)

    def numpy_work(self, results: Sequence[Shape]) -> int:
        return work.elements(*results)

    def compute(self, arrays: Arrays) -> Array:
        return np.full(self.size, self.fill_value, self.dtype.compute_type.numpy)


@operation("Shape")
def full(
    call: Call,
    size: tuple[Size, ...],
    fill_value: float | bool | Symbolic,
    *,
    dtype: DType | TypeName | None = None,
) -> Value:
    """A tensor of one value, whose kind sets the default type. `full([], T)` turns a symbolic size into a tensor."""
    dtype = DType(dtype or dtype_for(fill_value, call.default_float))
    if isinstance(fill_value, Symbolic):
        help = "`lengths_of` gives each row's length"
        call.expect(not is_ragged(fill_value), "cannot hold a size that differs from row to row", help, Code.LENGTHS)
        counted = as_tensor(call, fill_value, DType.I64, {})
        assert isinstance(counted, Value)
        scalar = converted(call, reshaped(call, counted, ()), dtype)
    else:
        scalar = call.emit(Full((), fill_for(call, TensorType(dtype, size), fill_value), dtype))
    return expand(call, scalar, size)


def dtype_for(value: Number | Symbolic, default_float: DType = DType.F32) -> DType:
    """The element type that a number or a symbolic size has by default."""
    if isinstance(value, bool):
        return DType.BOOL
    return default_float if isinstance(value, float) else DType.I64
