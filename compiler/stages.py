"""The middle of the compiler: from a checked graph to the optimised one that a back end runs."""

from collections.abc import Callable
from dataclasses import dataclass

from cgraph.compiler.half_range import misfolded
from cgraph.compiler.ir.graph import Arrays, Graph
from cgraph.compiler.ir.types import DType
from cgraph.compiler.lengths.checks import Checks
from cgraph.compiler.lengths.derive import derive_lengths
from cgraph.compiler.ops.normalization import BatchNorm
from cgraph.compiler.passes.batch_norm import keep_apart
from cgraph.compiler.passes.pipeline import optimize, passes


@dataclass(frozen=True)
class Stages:
    """A program's IR at each stage.

    parsed: as the checker recorded it.
    padded: with lengths derived, so that it has only ordinary operations on padded tensors.
    optimized: after every pass.
    checks: what each call's lengths have to satisfy.
    """

    parsed: Graph
    padded: Graph
    optimized: Graph
    checks: Checks

    @staticmethod
    def names() -> tuple[str, ...]:
        """What `at` takes, in order."""
        return ("parsed", derive_lengths.__name__, *passes(), "optimized")

    def at(self, name: str) -> Graph:
        """The IR at one stage. That after a single pass is not kept, so it is made again."""
        kept = {"parsed": self.parsed, derive_lengths.__name__: self.padded, "optimized": self.optimized}
        return kept[name] if name in kept else optimize(self.padded, last=name)


def compile_graph(parsed: Graph, fold: Callable[[Graph], Arrays]) -> Stages:
    """Derive lengths, and run the passes.

    `fold` runs a graph of weights alone. It is asked only whether f16 can hold what folding a batch norm has made.
    """
    padded, checks = derive_lengths(parsed)
    optimized = optimize(padded)
    has_half_norms = any(isinstance(node.op, BatchNorm) and node.op.input.dtype == DType.F16 for node in padded)
    if has_half_norms and (places := misfolded(optimized, fold)):
        padded = keep_apart(padded, places)
        optimized = optimize(padded)
    return Stages(parsed, padded, optimized, checks)
