"""Conversion between element types, which other operations insert where types meet."""

from collections.abc import Mapping

from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.graph import Arrays, Builder, Order, Range, Value
from cgraph.compiler.ir.ranges import unless_wrapped
from cgraph.compiler.ir.sizes import Dims
from cgraph.compiler.ir.types import Array, DType, TensorType
from cgraph.compiler.kernels.cudnn_graph import Operand
from cgraph.compiler.kernels.epilogue import Fusable
from cgraph.compiler.lowering.context import Lowerable, LoweringContext
from cgraph.compiler.lowering.followers import fuse_gate
from cgraph.compiler.lowering.inlining import computed, store_or_inline
from cgraph.grammar.frozen import frozen


@frozen
class Map(Fusable, Lowerable):
    """The base of casts and pointwise operations, which usually run in another operation's epilogue.

    One that no epilogue takes in leads a group of its own. Its readers then compute it, or else an elementwise kernel
    stores it.
    """

    @property
    def inlines_in_epilogue(self) -> bool:
        return True

    def operand_order(self, wanted: Order | None) -> Order | None:
        return wanted

    def lower(self, context: LoweringContext) -> None:
        if fuse_gate(context):
            return
        epilogue = context.epilogue
        operands = epilogue.views.values()
        result = computed(context, lambda writer, index: epilogue.write(writer, index, None), context.like(*operands))
        store_or_inline(context, result, context.allocate_like(*operands))


@frozen
class Cast(Map):
    """A conversion to another element type.

    A `lazy` one gives a half that need not be rounded yet, just as the result of arithmetic on halves need not.
    """

    input: Value
    dtype: DType
    lazy: bool = False

    is_cheap = True

    def infer(self, builder: Builder) -> TensorType:
        return TensorType(self.dtype, self.input.shape)

    @property
    def effect(self) -> Effect:
        return Effect.BLENDS if self.dtype.is_float else Effect.MAGNIFIES

    def value_range(self, ranges: Mapping[Value, Range], dims: Dims) -> Range | None:
        return (
            unless_wrapped(ranges[self.input], self.dtype) if self.input in ranges and self.dtype.is_integer else None
        )

    def compute(self, arrays: Arrays) -> Array:
        return arrays[self.input].astype((self.dtype.compute_type if self.lazy else self.dtype).numpy)

    def cuda(self, operands: Mapping[Value, str]) -> str:
        computed = f"{self.dtype.compute_type.c_type}({operands[self.input]})"
        return computed if self.lazy or not self.dtype.is_half else f"{self.dtype.c_type}({computed})"

    def cudnn(self, operands: Mapping[Value, Operand]) -> Operand:
        return operands[self.input]


def converted(builder: Builder, value: Value, dtype: DType, lazy: bool = False) -> Value:
    """`value` as `dtype`. It emits a `Cast` only if the type differs."""
    lazy = lazy and dtype.is_half and value.dtype != DType.BOOL  # elsewhere it would make no difference
    return value if value.dtype == dtype else builder.emit(Cast(value, dtype, lazy))


def in_compute_type(builder: Builder, value: Value) -> Value:
    """`value` in the type that its arithmetic is done in, which is f32 for a half."""
    return converted(builder, value, value.dtype.compute_type)


def common_type(*dtypes: DType) -> DType:
    """The type that these promote to: the widest of them, or f32 where f16 meets bf16."""
    widest = max(dtypes, key=list(DType).index)
    return DType.F32 if widest == DType.BF16 and DType.F16 in dtypes else widest
