"""The IR as people see it: `.cgraph` text that compiles back, and a plain networkx graph."""

import itertools
import math
from collections.abc import Mapping

import networkx as nx

from cgraph.compiler.ir.graph import Graph, Input, Node, Op, Value, Weight
from cgraph.compiler.ir.sizes import Dims
from cgraph.compiler.ir.trees import with_dims

INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "floor_divide": "//",
    "remainder": "%",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
}
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r", "\t": r"\t", "{": "{{", "}": "}}"})


def value_names(graph: Graph) -> dict[Value, str]:
    names = {value: name for name, value in graph.inputs.items()}
    taken = {*graph.inputs, *graph.outputs, *graph.symbols()}
    fresh = {
        letter: filter(lambda name: name not in taken, map(f"{letter}{{}}".format, itertools.count()))
        for letter in "vw"
    }
    for node in graph:
        for value in node.results:
            if value not in names:
                names[value] = next(fresh["w" if isinstance(node.op, Weight) else "v"])
    return names


def to_text(graph: Graph, dims: Dims) -> str:
    names = value_names(graph)

    def typed(name: str, value: Value) -> str:
        return f"{name}: {with_dims(value.type, dims)}"

    def statement(node: Node) -> str:
        targets = ", ".join(typed(names[value], value) for value in node.results)
        if isinstance(node.op, Weight):
            return f"weight {targets}, name={literal(node.op.label)}, init={node.op.init}"
        return f"{targets} = {call_text(with_dims(node.op, dims), names)}"

    lines = [f"{statement(node)}  # line {node.span.line}" for node in graph if not isinstance(node.op, Input)]
    # Naming an output may rebind an input that a later output still has to read.
    for name, value in graph.inputs.items():
        if name in graph.outputs and graph.is_output(value):
            names[value] = "_" * max(map(len, [*graph.inputs, *graph.outputs, *graph.symbols()])) + name
            lines.append(f"{typed(names[value], value)} = {name}")
    lines += [f"{name} = {names[value]}" for name, value in graph.outputs.items()]
    return "\n  ".join([f"graph {signature(graph, dims)} {{", *lines]) + "\n}\n"


def signature(graph: Graph, dims: Dims | None = None) -> str:
    inputs, outputs = (
        ", ".join(f"{name}: {with_dims(value.type, dims or {})}" for name, value in side.items())
        for side in (graph.inputs, graph.outputs)
    )
    return f"{graph.name}({inputs}) -> ({outputs})"


def call_text(op: Op, names: Mapping[Value, str]) -> str:
    texts = {keyword: literal(argument, names) for keyword, argument in op.arguments().items()}
    if op.name in INFIX:
        return f" {INFIX[op.name]} ".join(texts.values())
    (_, first), *others = texts.items()
    return f"{op.name}({', '.join([first, *(f'{keyword}={text}' for keyword, text in others)])})"


def literal(value: object, names: Mapping[Value, str] | None = None) -> str:
    """A value as it is written in the language. A tensor with no name shows as its type."""
    match value:
        case Value():
            return names[value] if names else str(value.type)
        case tuple():
            return f"[{', '.join(literal(item, names) for item in value)}]"
        case str():
            return f'"{value.translate(_ESCAPES)}"'
        case bool() | None:
            return str(value).lower()
        case int() if value == -(1 << 63):  # its magnitude is too large to be written
            return f"({value + 1} - 1)"
        case float() if math.isnan(value):
            return "(inf - inf)"
    return repr(value)


def to_networkx(graph: Graph) -> "nx.MultiDiGraph[str]":
    """A copy keyed by the names in the text. A node with several results has the name and type of its first."""
    names = value_names(graph)
    outputs = {name: (names[Value(value.node)], value.index) for name, value in graph.outputs.items()}
    network: nx.MultiDiGraph[str] = nx.MultiDiGraph(name=graph.name, outputs=outputs)
    for node in graph:
        label = {"name": node.op.label} if isinstance(node.op, Input | Weight) else {}
        network.add_node(names[Value(node)], op=node.op.name, type=node.types[0], line=node.span.line, **label)
    for source, user, edge in graph.network.edges(data=True):
        network.add_edge(names[Value(source)], names[Value(user)], **edge)
    return network
