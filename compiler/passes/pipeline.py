"""The passes, in order."""

from collections import Counter
from collections.abc import Callable

from cgraph.compiler.ir.graph import Graph
from cgraph.compiler.passes.batch_norm import fold_batch_norms, hoist_batch_norms
from cgraph.compiler.passes.cells import simplify_cells
from cgraph.compiler.passes.cleanup import remove_dead_code, remove_repeated_code
from cgraph.compiler.passes.joining import join_branches
from cgraph.compiler.passes.layers import fold_linears, order_features, stack_layers
from cgraph.compiler.passes.moves import fold_cats, fold_pads, hoist_activations
from cgraph.compiler.passes.simplify import fold_constants, fold_crops, merge_moves
from cgraph.compiler.passes.sinking import sink_outputs
from cgraph.compiler.passes.verify import verify
from cgraph.compiler.passes.widening import widen_halves

# Folding looks at how many users a value has, so dead code goes first.
PIPELINE = (
    simplify_cells,
    sink_outputs,
    fold_constants,
    fold_cats,
    hoist_batch_norms,
    merge_moves,
    remove_repeated_code,
    remove_dead_code,
    fold_pads,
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
    join_branches,
    merge_moves,
    remove_dead_code,
    hoist_activations,
    merge_moves,
    remove_dead_code,
    widen_halves,
)


def passes() -> dict[str, Callable[[Graph], Graph]]:
    """The passes by name, in order. The second run of one is `name:2`, and so on."""
    named: dict[str, Callable[[Graph], Graph]] = {}
    runs: Counter[str] = Counter()
    for run in PIPELINE:
        name = run.__name__
        runs[name] += 1
        named[name if runs[name] == 1 else f"{name}:{runs[name]}"] = run
    return named


def optimize(graph: Graph, last: str | None = None) -> Graph:
    """Runs all the passes, or those up to and including `last`, and verifies the IR after each change."""
    for name, run in passes().items():
        before = graph
        graph = run(before)
        if graph is not before:
            verify(graph, before, name)
        if name == last:
            break
    return graph
