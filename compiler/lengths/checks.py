"""What each call has to find out about its lengths before it runs."""

from dataclasses import dataclass, field

from cgraph.compiler.ir.graph import Condition, Value
from cgraph.compiler.ir.sizes import Size
from cgraph.grammar.text import Span


@dataclass(frozen=True, eq=False)
class Reading:
    """Lengths, which give the ragged `symbol` its value in each row.

    They may not pass `most`, or their sum be other than `total`. The longest and the sum may become dimensions.
    """

    lengths: Value
    span: Span
    symbol: str | None = None
    most: Size | None = None
    total: Size | None = None
    longest_name: str | None = None
    total_name: str | None = None


@dataclass(frozen=True)
class Demand:
    """A condition on each row, except one whose `excuse` is negative: that row is empty already."""

    condition: Condition
    excuse: Size


@dataclass
class Checks:
    readings: list[Reading] = field(default_factory=list)
    demands: list[Demand] = field(default_factory=list)
