"""Passes build a new graph from the old one, a node at a time."""

from collections.abc import Callable, Iterable

from cgraph.compiler.ir.graph import Builder, Graph, Node, Op, Value
from cgraph.compiler.ir.trees import replace_leaves

Rule = Callable[[Builder, Op, Node], Value | tuple[Value, ...] | None]
"""Takes an operation on the new graph's values, and its old node. Gives what replaces it, or `None` to keep it."""


def rewrite(graph: Graph, rule: Rule, nodes: Iterable[Node] | None = None) -> Graph:
    """Gives the same graph if nothing changes."""
    rebuilt, changed = Graph(graph.name), nodes is not None
    replacements: dict[Value, Value] = {}
    for node in graph if nodes is None else nodes:
        op = replace_leaves(node.op, Value, replacements.__getitem__) if node.op.operands else node.op
        results = rule(Builder(rebuilt, node.span), op, node)
        changed |= results is not None
        if results is None:
            results = keep(rebuilt, op, node)
        replacements |= zip(node.results, results if isinstance(results, tuple) else (results,), strict=True)
    rebuilt.outputs = {name: replacements[value] for name, value in graph.outputs.items()}
    # What a program demands of its inputs does not depend on how it is optimised.
    rebuilt.conditions, rebuilt.measured = graph.conditions, graph.measured
    return rebuilt if changed else graph


def keep(graph: Graph, op: Op, old: Node) -> tuple[Value, ...]:
    node = Node(op, old.types, old.span)
    graph.add(node)
    return node.results
