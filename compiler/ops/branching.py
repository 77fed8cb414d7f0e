"""`cond`, the choice between two tensors of which only one is computed. `ir/branches.py` says how."""

from dataclasses import replace

from cgraph.compiler.ir.branches import Branching
from cgraph.compiler.ir.graph import Arrays, Builder, Node, Order, Value
from cgraph.compiler.ir.sizes import Size, Symbolic, is_ragged, maximum, minimum, symbol
from cgraph.compiler.ir.traits import Move
from cgraph.compiler.ir.trees import leaves, symbols_in
from cgraph.compiler.ir.types import Array, DType, TensorType
from cgraph.compiler.kernels.loops import copy_kernels
from cgraph.compiler.lowering.context import Lowerable, LoweringContext, alone
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.cast import common_type, converted
from cgraph.compiler.ops.registry import CellUse, operation
from cgraph.compiler.ops.sequences import measured
from cgraph.grammar.diagnostics import Code
from cgraph.grammar.frozen import frozen


@frozen
class Cond(Branching, Lowerable, Move):
    """One of two tensors of the same element type and rank. Their sizes may differ."""

    def arguments(self) -> dict[str, object]:
        return {name: value for name, value in super().arguments().items() if name != "flag"}

    def infer(self, builder: Builder) -> TensorType:
        shape = tuple(b + self.flag * (a - b) for a, b in zip(self.a.shape, self.b.shape, strict=True))
        return TensorType(self.a.dtype, shape)

    def compute(self, arrays: Arrays) -> Array:
        assert self.taken
        return arrays[self.taken]

    def inlines(self, operand: Value, user: Node | None) -> bool:
        return operand != self.pred

    def lower(self, context: LoweringContext) -> None:
        """Adds a copy for each side, of which a call runs one."""
        output = context.allocate_like(context.views[self.a], context.views[self.b])
        for value, reach in ((self.a, self.flag), (self.b, 1 - self.flag)):
            view = context.views[value]
            context.add_kernel(alone(*copy_kernels([(view, replace(output, shape=view.shape))])), reads=[view])
            context.kernels[-1] = replace(context.kernels[-1], reach=reach)

    def operand_order(self, wanted: Order | None) -> Order | None:
        return wanted


@operation("Shape", in_cell=CellUse.NEVER)
def cond(call: Call, pred: Value | Size | bool, a: Value, b: Value, *, size_name: str | None = None) -> Value:
    """`a` if `pred` is true or a positive size, else `b`. What only the other needs is neither run nor checked."""
    call.expect(a.rank == b.rank, f"needs tensors of one rank, found {a.type} and {b.type}", code=Code.RANK)
    has_lengths = any(map(is_ragged, leaves((pred, a.shape, b.shape), Symbolic)))
    help = "fix what decides it with `specialize`, or use `where`"
    call.expect(not has_lengths, "cannot choose by, or between, tensors that have lengths", help, Code.LENGTHS)
    dtype = common_type(a.dtype, b.dtype)
    a, b = (converted(call, each, dtype, lazy=True) for each in (a, b))
    if isinstance(pred, Value):
        name = _flag_name(call, pred, size_name)
        return call.emit(Cond(pred, a, b, symbol(name), name))
    flag = minimum(maximum(pred, 0), 1)
    if isinstance(flag, int):
        return a if flag else b
    return call.emit(Cond(pred, a, b, flag))


def _flag_name(call: Call, pred: Value, wanted: str | None) -> str:
    """The dimension that is 1 where `pred` holds. Choices by the same tensor share one."""
    complaint = f"needs a size or a `bool[]` to choose by, found {pred.type}"
    call.expect(pred.type == TensorType(DType.BOOL, ()), complaint, "`where` chooses each element", Code.DTYPE, "pred")
    earlier = [node.op for node in call.graph.users(pred) if isinstance(node.op, Cond) and node.op.pred == pred]
    if known := next((op.size_name for op in earlier if wanted in (None, op.size_name)), None):
        return known
    if call.graph.measured:
        sources = call.graph.needed_for([pred])
        flags = {node.op.size_name for node in call.graph if isinstance(node.op, Cond)}
        packed = set(call.graph.measured) - flags
        is_early = packed.isdisjoint(symbols_in(tuple((node.op, node.types) for node in sources)))
        call.expect(is_early, "cannot choose by what is computed from packed data", "use `where`", Code.LENGTHS, "pred")
    return measured(call, wanted, "K")
