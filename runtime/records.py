"""What a back end tells the reports: how each kernel runs, how long it took, and what it wrote."""

from collections.abc import Sequence
from dataclasses import dataclass

from cgraph.compiler.ir.graph import Arrays, Node
from cgraph.compiler.kernels.program import Alternative
from cgraph.runtime.caches.tuning import Candidate


@dataclass(frozen=True)
class Choice:
    """How a kernel runs at one shape, and why each better alternative was passed over.

    `checked_since` is the reason why it was checked against the kernel's plain form, if it was.
    """

    alternative: Alternative
    engines: tuple[str, ...]
    workspace: int
    refusals: tuple[tuple[str, str], ...]
    candidate: Candidate
    chosen_by: str = "heuristics"
    reason: str | None = None
    checked_since: str | None = None


@dataclass(frozen=True)
class KernelTime:
    """`flops` counts the products alone, and `bytes` one trip for each operand and result.

    `floor` is the seconds that these would take at the card's peak, and `limit` says which takes longer. On the CPU
    both are `None`. `launches` has each engine with its seconds.
    """

    operations: tuple[str, ...]
    lines: tuple[int, ...]
    launches: tuple[tuple[str, float], ...]
    flops: int
    bytes: int
    workspace: int = 0
    floor: float | None = None
    limit: str | None = None

    @property
    def seconds(self) -> float:
        return sum(seconds for _, seconds in self.launches)


@dataclass(frozen=True)
class Traced:
    """What a group of kernels left in memory during a run. `tf32` says that its f32 products may be that coarse."""

    numbers: range
    nodes: Sequence[Node]
    results: Arrays
    tf32: bool = False
