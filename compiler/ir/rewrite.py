"""The driver that passes share: it builds a new graph from the old one, a node at a time."""

from collections.abc import Callable, Mapping

from cgraph.compiler.ir.graph import Builder, Graph, Node, Op, Value
from cgraph.compiler.ir.trees import replace_leaves

Rule = Callable[[Builder, Op, Node], Value | tuple[Value, ...] | None]
"""A rewrite of one node, which returns the values that replace its results, or `None` to keep it.

It is given a builder at the node's place in the source, the operation on the new graph's values, and the old node.
"""


class _Tentative(Graph):
    """A graph that only lists its nodes. Most passes change nothing, and then the edges would be made in vain."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.nodes: list[Node] = []

    def add(self, node: Node) -> None:
        self.nodes.append(node)


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Applies a rule to each node in order, and returns the rewritten graph.

    That is the same object if nothing changes. Otherwise the two share the nodes that no change reaches.
    """
    return rewritten(graph, rule)[0]


def rewritten(graph: Graph, rule: Rule) -> tuple[Graph, dict[Value, Value]]:
    """Like `rewrite`, but it also gives the new value for each that it has replaced."""
    tentative = _Tentative(graph.name)
    replacements: dict[Value, Value] = {}

    def current(value: Value) -> Value:
        return replacements.get(value, value)

    for node in graph:
        op = node.op
        reached = bool(replacements) and any(operand in replacements for operand in op.operands)
        if reached:
            op = replace_leaves(op, Value, current)
        results = rule(Builder(tentative, node.span), op, node)
        if results is None and not reached:
            tentative.add(node)
            continue
        if results is None:
            results = keep(tentative, op, node)
        replacements |= zip(node.results, results if isinstance(results, tuple) else (results,), strict=True)
    return graph.made_of(tentative.nodes, replacements) if replacements else graph, replacements


def keep(graph: Graph, op: Op, old: Node) -> tuple[Value, ...]:
    """Adds `op` with the types and the span of the `old` node, without running its shape rule again."""
    node = Node(op, old.types, old.span)
    graph.add(node)
    return node.results


class Copier:
    """Copies values of other graphs into `graph` on demand, each after what it depends on.

    known: the copy of each value so far. What lies before one that is given here is not copied.
    """

    def __init__(self, graph: Graph, known: Mapping[Value, Value]) -> None:
        self.graph, self.known = graph, dict(known)

    def __getitem__(self, value: Value) -> Value:
        waiting = [value]
        while waiting:
            node = waiting[-1].node
            if waiting[-1] in self.known:
                waiting.pop()
            elif missing := [operand for operand in node.op.operands if operand not in self.known]:
                waiting += reversed(missing)
            else:
                copies = keep(self.graph, replace_leaves(node.op, Value, self.known.__getitem__), node)
                for old, new in zip(node.results, copies):
                    self.known.setdefault(old, new)
        return self.known[value]
