"""Checks that a pass has left valid IR."""

from collections.abc import Iterator

from cgraph.compiler.ir.graph import Builder, Graph, Node
from cgraph.grammar.diagnostics import Mistake


def verify(graph: Graph, before: Graph, pass_name: str) -> None:
    """Raises an `AssertionError` if `graph`, which a pass made from `before`, is not valid."""
    if fault := next(_faults(graph, before), None):
        raise AssertionError(f"cgraph's pass `{pass_name}` broke the IR: {fault}")


def _faults(graph: Graph, before: Graph) -> Iterator[str]:
    """Yields each way in which the graph is broken: a use before its definition, a wrong type, or a new signature."""
    defined: set[Node] = set()
    scratch = Graph(graph.name)
    for node in graph:
        place = f"`{node.op.name}` of line {node.span.line}"
        if not all(operand.node in defined for operand in node.op.operands):
            yield f"{place} uses a value that is not defined before it"
        if node not in before and (fault := _type_fault(node, scratch)):  # a node never changes
            yield f"{place} {fault}"
        defined.add(node)
    for now, then in ((graph.inputs, before.inputs), (graph.outputs, before.outputs)):
        if [(name, value.type) for name, value in now.items()] != [(name, value.type) for name, value in then.items()]:
            yield "the graph's inputs or outputs changed"
        if not all(value.node in defined for value in now.values()):
            yield "an input or output is not in the graph"


def _type_fault(node: Node, scratch: Graph) -> str | None:
    """What is wrong with a node's recorded types, if its shape rule fails or gives others."""
    try:
        types = node.op.infer(Builder(scratch, node.span))
    except Mistake as mistake:
        return f"is invalid: {mistake}"
    agree = (types if isinstance(types, tuple) else (types,)) == node.types
    return None if agree else f"is recorded as {node.types}, but gives {types}"
