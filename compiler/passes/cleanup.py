"""Removes work that is unused, or done twice."""

from cgraph.compiler.ir.branches import Branching
from cgraph.compiler.ir.graph import Builder, Graph, Node, Op, Value
from cgraph.compiler.ir.rewrite import keep, rewrite
from cgraph.compiler.ir.trees import symbols_in
from cgraph.compiler.ops.sequences import Pack, Unpack


def remove_dead_code(graph: Graph) -> Graph:
    """Drops the nodes that no output depends on. The inputs always stay."""
    live = graph.needed_for([*graph.inputs.values(), *graph.outputs.values()])
    if graph.measured:
        # A dump has to define a measured dimension, even if nothing uses the tensor that it comes with.
        for node in reversed([*graph]):
            if isinstance(node.op, Pack | Unpack | Branching) and node not in live:
                used = symbols_in(tuple(each.op for each in live))
                if node.op.size_name in used:
                    live = graph.needed_for(map(Value, [*live, node]))
    return graph if len(live) == len([*graph]) else graph.made_of(live, {})


def remove_repeated_code(graph: Graph) -> Graph:
    """Eliminates common subexpressions: equal operations on the same operands share one node."""
    seen: dict[tuple[Op, str], tuple[Value, ...]] = {}

    def share(builder: Builder, op: Op, node: Node) -> tuple[Value, ...] | None:
        key = op.identity
        if key in seen:
            return seen[key]
        seen[key] = node.results if op is node.op else keep(builder.graph, op, node)
        return None if op is node.op else seen[key]

    return rewrite(graph, share)
