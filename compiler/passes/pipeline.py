"""The passes, in order."""

from collections import Counter
from collections.abc import Callable

from cgraph.compiler.ir.graph import Graph
from cgraph.compiler.passes.batch_norm import fold_batch_norms, hoist_batch_norms
from cgraph.compiler.passes.cleanup import remove_dead_code, remove_repeated_code
from cgraph.compiler.passes.layers import fold_linears, order_features, stack_layers
from cgraph.compiler.passes.simplify import fold_constants, fold_crops, merge_moves
from cgraph.compiler.passes.verify import verify
from cgraph.compiler.passes.widening import widen_halves

# Folding looks at how many users a value has, so dead code goes first.
PIPELINE = (
    fold_constants,
    hoist_batch_norms,
    merge_moves,
    remove_repeated_code,
    remove_dead_code,
    fold_crops,
    remove_dead_code,
    fold_batch_norms,
    remove_dead_code,
    fold_crops,
    remove_dead_code,
    fold_linears,
    remove_dead_code,
    order_features,
    remove_dead_code,
    stack_layers,
    remove_repeated_code,
    remove_dead_code,
    widen_halves,
)


def passes() -> dict[str, Callable[[Graph], Graph]]:
    """By name. One that runs again is `name:2`, and so on."""
    named, runs = dict[str, Callable[[Graph], Graph]](), Counter[str]()
    for run in PIPELINE:
        runs[run.__name__] += 1
        named[run.__name__ + f":{runs[run.__name__]}" * (runs[run.__name__] > 1)] = run
    return named


def optimize(graph: Graph, last: str | None = None) -> Graph:
    """Runs all the passes, or those up to the `last`."""
    for name, run in passes().items():
        graph, before = run(graph), graph
        if graph is not before:
            verify(graph, before, name)
        if name == last:
            break
    return graph
