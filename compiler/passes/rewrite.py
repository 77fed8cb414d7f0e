"""Passes build a new graph from the old one, a node at a time."""

from collections.abc import Callable

from cgraph.compiler.ir.graph import Builder, Graph, Node, Op, Value
from cgraph.compiler.ir.trees import replace_leaves

Rule = Callable[[Builder, Op, Node], Value | tuple[Value, ...] | None]
"""Takes an operation on the new graph's values, and its old node. Gives what replaces it, or `None` to keep it."""


class _Tentative(Graph):
    """Only lists what is added. Most passes change nothing, and then the edges would be made in vain."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.nodes: list[Node] = []

    def add(self, node: Node) -> None:
        self.nodes.append(node)


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Gives the same graph if nothing changes. Otherwise the two share the nodes that no change reaches."""
    tentative, replacements = _Tentative(graph.name), dict[Value, Value]()

    def current(value: Value) -> Value:
        return replacements.get(value, value)

    for node in graph:
        op, reached = node.op, bool(replacements) and any(operand in replacements for operand in node.op.operands)
        if reached:
            op = replace_leaves(op, Value, current)
        results = rule(Builder(tentative, node.span), op, node)
        if results is None and not reached:
            tentative.add(node)
            continue
        results = keep(tentative, op, node) if results is None else results
        replacements |= zip(node.results, results if isinstance(results, tuple) else (results,), strict=True)
    return graph.made_of(tentative.nodes, replacements) if replacements else graph


def keep(graph: Graph, op: Op, old: Node) -> tuple[Value, ...]:
    node = Node(op, old.types, old.span)
    graph.add(node)
    return node.results
