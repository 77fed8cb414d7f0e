"""The middle of the compiler: from a checked graph to the optimised one that a back end runs."""

from collections.abc import Callable

from cgraph.compiler.half_range import misfolded
from cgraph.compiler.ir.graph import Arrays, Graph
from cgraph.compiler.ir.types import DType
from cgraph.compiler.lengths.checks import Checks
from cgraph.compiler.lengths.entry import derive_lengths
from cgraph.compiler.ops.normalization import BatchNorm
from cgraph.compiler.passes.batch_norm import keep_apart
from cgraph.compiler.passes.inference import for_inference
from cgraph.compiler.passes.pipeline import optimize, passes
from cgraph.grammar.frozen import frozen


@frozen
class Stages:
    """A program's IR at each stage.

    parsed: as the checker recorded it.
    padded: without what only training needs, and with lengths derived, so that it has only ordinary
        operations on padded tensors.
    optimized: after every pass.
    checks: what each call's lengths have to satisfy.
    """

    parsed: Graph
    padded: Graph
    optimized: Graph
    checks: Checks

    @staticmethod
    def names() -> tuple[str, ...]:
        """The names of the stages that `at` takes, in order."""
        return ("parsed", derive_lengths.__name__, *passes(), "optimized")

    def at(self, name: str) -> Graph:
        """The IR at one stage. The IR after a single pass is not kept, so the passes run again up to it."""
        kept = {"parsed": self.parsed, derive_lengths.__name__: self.padded, "optimized": self.optimized}
        return kept[name] if name in kept else optimize(self.padded, last=name)


def compile_graph(parsed: Graph, fold: Callable[[Graph], Arrays]) -> Stages:
    """Derives lengths, and runs the passes.

    `fold` evaluates a graph that depends on weights alone. It is used only to check that f16 can hold the weights made
    by folding a batch norm. If it cannot, the passes run again with that norm kept apart.
    """
    padded, checks = derive_lengths(for_inference(parsed))
    optimized = optimize(padded)
    has_half_norms = any(isinstance(node.op, BatchNorm) and node.op.input.dtype == DType.F16 for node in padded)
    if has_half_norms and (places := misfolded(optimized, fold)):
        padded = keep_apart(padded, places)
        optimized = optimize(padded)
    return Stages(parsed, padded, optimized, checks)
