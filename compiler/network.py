"""The IR as a plain networkx graph of names and attributes, for users to analyse."""

from collections.abc import Iterable

import networkx as nx

from cgraph.compiler.ir.graph import Called, Graph, Input, Node, Op, Value, Weight
from cgraph.compiler.ir.printing import value_names
from cgraph.compiler.ir.trees import replace_leaves
from cgraph.compiler.library import OPERATIONS
from cgraph.compiler.recurrence.scan import Scan


def to_networkx(parsed: Graph, graph: Graph) -> "nx.MultiDiGraph[str]":
    """Exports `graph`, which was made from `parsed`. A node's key is the name of its first result in a dump."""
    names, layers = value_names(graph), layers_of(parsed, graph)
    outputs = {name: (names[Value(value.node)], value.index) for name, value in graph.outputs.items()}
    network: nx.MultiDiGraph[str] = nx.MultiDiGraph(name=graph.name, outputs=outputs)
    for node in graph:
        op = node.op
        network.add_node(
            names[Value(node)],
            op=op.name,
            arguments={key: replace_leaves(each, Value, names.__getitem__) for key, each in _arguments(op).items()},
            results=tuple(names[value] for value in node.results),
            type=node.types[0],
            types=node.types,
            layer=node.span.layer,
            layers=_layer_names(node, layers[node].values()),
            line=node.span.line,
            **({"name": op.label} if isinstance(op, Input | Weight) else {}),
        )
        for position, each in enumerate(op.operands):
            network.add_edge(names[Value(each.node)], names[Value(node)], operand=position, result=each.index)
    return network


def _layer_names(node: Node, owners: Iterable[Called]) -> tuple[str, ...]:
    """The node's own layer, and then the others whose weights it reads. A declared `weight` belongs to no layer."""
    names = (node.span.layer, *(call.nodes[-1].span.layer for call in owners))
    return tuple(dict.fromkeys(filter(None, names)))


def _arguments(op: Op) -> dict[str, object]:
    """The arguments of an operation's call, by keyword, with the defaults.

    One class may serve several functions, and not all of them take every field.
    """
    if isinstance(op, Input | Weight):
        return {}
    if isinstance(op, Scan):
        return op.all_arguments()
    keywords = {*OPERATIONS[op.name].signature.parameters, *op.arguments()}
    return {keyword: value for keyword, value in op.all_arguments().items() if keyword in keywords}


def layers_of(parsed: Graph, graph: Graph) -> dict[Node, dict[str, Called]]:
    """Maps each node of `graph` to the layers whose weights it reads: their names, and their calls in `parsed`.

    There are several where a pass has folded one layer into another, or stacked them.
    """
    owners = {
        node.op.label: {call.layer: call}
        for call in parsed.calls
        for node in call.nodes
        if isinstance(node.op, Weight) and call.layer
    }
    constants, layers = graph.constants(), dict[Node, dict[str, Called]]()
    for node in graph:
        layers[node] = dict(owners[node.op.label]) if isinstance(node.op, Weight) else {}
        for operand in node.op.operands:
            if operand.node in constants:
                layers[node] |= layers[operand.node]
    return layers
