"""Removes work that is unused, or done twice."""

from cgraph.compiler.ir.graph import Builder, Graph, Node, Op, Value
from cgraph.compiler.passes.rewrite import keep, rebuilt, rewrite


def remove_dead_code(graph: Graph) -> Graph:
    live = graph.needed_for([*graph.inputs.values(), *graph.outputs.values()])
    return graph if len(live) == len(graph.network) else rebuilt(graph, live, {})


def remove_repeated_code(graph: Graph) -> Graph:
    seen: dict[tuple[Op, str], tuple[Value, ...]] = {}

    def share(builder: Builder, op: Op, node: Node) -> tuple[Value, ...] | None:
        key = op.identity
        if key in seen:
            return seen[key]
        seen[key] = node.results if op is node.op else keep(builder.graph, op, node)
        return None if op is node.op else seen[key]

    return rewrite(graph, share)
