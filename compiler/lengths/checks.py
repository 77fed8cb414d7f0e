"""What each call has to find out about its lengths before it runs."""

from dataclasses import dataclass, field

from cgraph.compiler.ir.graph import Builder, Condition, Graph, Value
from cgraph.compiler.ir.sizes import Size
from cgraph.compiler.ir.types import DType
from cgraph.compiler.ops.indexing import Arange, TakeAlongDim, as_tensor
from cgraph.compiler.ops.pointwise import apply
from cgraph.grammar.frozen import frozen
from cgraph.grammar.text import Span


@frozen(eq=False)
class Reading:
    """A tensor of lengths that each call reads and checks before it runs.

    symbol: the ragged symbol to which it gives a value in each row.
    most: the size that no length may exceed.
    total: the size that the lengths must add up to.
    longest_name, total_name: the dimensions that the longest length and the sum define, for `unpack` and `pack`.
    """

    lengths: Value
    span: Span
    symbol: str | None = None
    most: Size | None = None
    total: Size | None = None
    longest_name: str | None = None
    total_name: str | None = None

    @property
    def defines(self) -> bool:
        """Whether it gives some symbol a value, and is not only a check."""
        return bool(self.symbol or self.longest_name or self.total_name)


@frozen
class Demand:
    """A condition that each row must meet, unless its `excuse` is negative: such a row is too short, and so empty."""

    condition: Condition
    excuse: Size


@dataclass
class Checks:
    """All that a call must verify about its lengths."""

    readings: list[Reading] = field(default_factory=list)
    demands: list[Demand] = field(default_factory=list)


def as_graph(graph: Graph, checks: Checks) -> Graph:
    """A graph of the same inputs that makes the `checks` on the device, for when the host cannot read the lengths.

    A row that fails one gives an index out of range, which kernels know how to report.
    """
    readings = checks.readings
    part = graph.part_for([reading.lengths for reading in readings])
    rows = {reading.symbol: reading.lengths for reading in readings if reading.symbol}
    part.outputs.clear()

    def expect(builder: Builder, is_met: Value) -> None:
        wrong = apply(builder, "where", is_met, 0, 1)
        part.outputs[str(len(part.outputs))] = builder.emit(TakeAlongDim(builder.emit(Arange(1)), wrong, 0))

    for reading in readings:
        builder = Builder(part, reading.span)
        expect(builder, apply(builder, "ge", reading.lengths, 0))
        if reading.most is not None:
            expect(builder, apply(builder, "le", reading.lengths, as_tensor(builder, reading.most, DType.I64, rows)))
    for demand in checks.demands:
        builder = Builder(part, demand.condition.span)
        slack, excuse = (as_tensor(builder, size, DType.I64, rows) for size in (demand.condition.slack, demand.excuse))
        is_met = apply(builder, "eq" if demand.condition.exact else "ge", slack, 0)
        if isinstance(excuse, Value):
            is_met = apply(builder, "logical_or", is_met, apply(builder, "lt", excuse, 0))
        expect(builder, is_met)
    return part
