"""Conversion between element types, which other operations insert where types meet."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from cgraph.compiler.ir.graph import Arrays, Builder, Value
from cgraph.compiler.ir.types import Array, DType, TensorType
from cgraph.compiler.lowering.site import Prologue, Site
from cgraph.compiler.lowering.tail import Elementwise
from cgraph.compiler.lowering.terms import Operand
from cgraph.compiler.lowering.writer import C_TYPES, Computed, Index, Writer


@dataclass(frozen=True)
class Map(Elementwise):
    """Leads a kernel when no other operation's tail takes it in."""

    def lower(self, site: Site) -> None:
        tail, user = site.tail, site.only_user

        def element(writer: Writer, index: Index) -> str:
            return tail.write(writer, index, None)

        if user and user.op.takes_prologue and user.op.operands[0] == site.result:
            site.wanted_order = None  # its user then follows the layout of what it really reads
            layout = site.allocate_like(*tail.views.values())
            site.define(replace(layout, buffer=Computed(layout.dtype, 0, element=element)))
            site.prologues[user] = Prologue(site.nodes, list(tail.views.values()))
        else:
            site.offer(site.generated(site.allocate_like(*tail.views.values()), element))


@dataclass(frozen=True)
class Cast(Map):
    """One that is `lazy` gives a half that need not be rounded yet, as the result of arithmetic on halves need not."""

    input: Value
    dtype: DType
    lazy: bool = False

    def infer(self, builder: Builder) -> TensorType:
        return TensorType(self.dtype, self.input.shape)

    def compute(self, arrays: Arrays) -> Array:
        return arrays[self.input].astype((self.dtype.wide if self.lazy else self.dtype).numpy)

    def cuda(self, operands: Mapping[Value, str]) -> str:
        wide = f"{C_TYPES[self.dtype.wide]}({operands[self.input]})"
        return wide if self.lazy or not self.dtype.is_half else f"{C_TYPES[self.dtype]}({wide})"

    def cudnn(self, operands: Mapping[Value, Operand]) -> Operand:
        return operands[self.input]


def converted(builder: Builder, value: Value, dtype: DType, lazy: bool = False) -> Value:
    lazy = lazy and dtype.is_half and value.dtype != DType.BOOL  # elsewhere it would make no difference
    return value if value.dtype == dtype else builder.emit(Cast(value, dtype, lazy))


def common_type(*dtypes: DType) -> DType:
    widest = max(dtypes, key=list(DType).index)
    return DType.F32 if widest == DType.BF16 and DType.F16 in dtypes else widest
