"""Removes work that is unused, or done twice."""

from cgraph.compiler.ir.graph import Builder, Graph, Node, Op, Value
from cgraph.compiler.passes.rewrite import keep, rewrite


def remove_dead_code(graph: Graph) -> Graph:
    live = graph.needed_for([*graph.inputs.values(), *graph.outputs.values()])
    return graph if len(live) == len(graph.network) else rewrite(graph, lambda builder, op, node: None, live)


def remove_repeated_code(graph: Graph) -> Graph:
    seen: dict[tuple[Op, str], tuple[Value, ...]] = {}

    def share(builder: Builder, op: Op, node: Node) -> tuple[Value, ...]:
        key = op.identity
        if key not in seen:
            seen[key] = keep(builder.graph, op, node)
        return seen[key]

    return rewrite(graph, share)
