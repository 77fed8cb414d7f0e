"""What a back end tells the reports: how each kernel runs, how long it took, and what it wrote."""

from collections.abc import Sequence

from cgraph.compiler.ir.graph import Arrays, Node
from cgraph.compiler.kernels.program import Alternative
from cgraph.grammar.frozen import frozen
from cgraph.runtime.caches.tuning import Candidate, Setting


@frozen
class Choice:
    """How a kernel runs at one shape, and why.

    alternative: the one of the kernel's alternatives that runs.
    engines: the name of what runs each of its plans, such as a cuDNN engine.
    workspace: the most bytes of scratch memory that any of those plans needs.
    refusals: the title of each preferred alternative that had no plan, with the reason.
    candidate: the alternative's id and setting, as tuning results store them.
    setting: the one that it runs with, if that can serve other shapes without more building.
    chosen_by: "heuristics", "tuning" or "tuning at a nearby shape".
    reason: why the heuristics ranked the alternatives as they did, if they say.
    checked_since: why it was checked against the kernel's plain form, if it was.
    """

    alternative: Alternative
    engines: tuple[str, ...]
    workspace: int
    refusals: tuple[tuple[str, str], ...]
    candidate: Candidate
    setting: Setting | None = None
    chosen_by: str = "heuristics"
    reason: str | None = None
    checked_since: str | None = None


@frozen
class KernelTime:
    """One kernel's row of a profile.

    operations, lines: the names of the operations that it does, and their source lines.
    launches: each engine that it launches, with its seconds.
    flops: those of its products alone.
    bytes: its memory traffic, counting one trip for each operand and result.
    workspace: its scratch memory, in bytes.
    floor: the seconds that it would take at the card's peak, or `None` on the CPU.
    limit: what sets that floor, "memory" or "arithmetic", or `None` on the CPU.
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


@frozen
class Traced:
    """What a group of kernels left in memory during a run.

    numbers: the kernels' places in the program.
    nodes: the nodes that they compute.
    results: a host copy of each value that they stored.
    tf32: whether their f32 products may have been rounded to TF32.
    """

    numbers: range
    nodes: Sequence[Node]
    results: Arrays
    tf32: bool = False
