"""The structure of an ONNX graph: what its nodes read, the order in which they can run, and where they came from."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import networkx as nx

from cgraph.compiler.importers.from_onnx.masks import nodes_with_masks
from cgraph.compiler.importers.refusals import expect

# A frame of a stack trace: as Python prints it, with the innermost last, and as TorchScript does, with it first.
_PYTHON_FRAME = re.compile(r'^ *File "([^"\n]{1,500})", line (\d+)', re.MULTILINE)
_SCRIPT_FRAME = re.compile(r"^([^\n(]{1,500}\.py)\((\d+)\): ", re.MULTILINE)
_LIBRARY = re.compile(r"[/\\](torch|onnxscript|keras|tensorflow)[/\\]|^<")
_MAX_NOTE = 1 << 16


def inner_graphs(node: Any) -> list[Any]:
    """The graphs in a node's attributes, such as the branches of an `If`."""
    return [graph for each in node.attribute for graph in (*[each.g] * each.HasField("g"), *each.graphs)]


def all_nodes(nodes: Iterable[Any]) -> Iterator[Any]:
    """The nodes, with those of their inner graphs at every depth."""
    for node in nodes:
        yield node
        for graph in inner_graphs(node):
            yield from all_nodes(graph.node)


def reads(node: Any) -> Iterator[str]:
    """The names that a node reads, with those that its inner graphs read from outside."""
    yield from filter(None, node.input)
    for graph in inner_graphs(node):
        own = _names_given(graph)
        yield from (name for inner in graph.node for name in reads(inner) if name not in own)
        yield from (each.name for each in graph.output if each.name not in own)


def needed(graph: Any, outputs: Sequence[str]) -> list[Any]:
    """The nodes that these outputs depend on, in the file's order as far as they can run in it."""
    nodes = nodes_with_masks(graph)
    makers = {name: k for k, node in enumerate(nodes) for name in node.output if name}
    for name, count in _names_given(graph).items():
        expect(count == 1, f"it gives two tensors the name `{name}`")
    order: nx.DiGraph[int] = nx.DiGraph()
    end = len(nodes)  # stands for the outputs
    order.add_node(end)
    order.add_edges_from((makers[name], k) for k, node in enumerate(nodes) for name in reads(node) if name in makers)
    order.add_edges_from((makers[name], end) for name in outputs if name in makers)
    order = order.subgraph(nx.ancestors(order, end))
    expect(nx.is_directed_acyclic_graph(order), "its nodes form a cycle")
    return [nodes[k] for k in nx.lexicographical_topological_sort(order)]


def kind_of(node: Any) -> str:
    """A node's operator, with its domain unless that is the standard one."""
    return str(node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}")


def name_of(node: Any) -> str:
    return str(node.name or next(filter(None, node.output), ""))


def origin_of(node: Any) -> str:
    """The module and the line that a node was made from, as far as its exporter says. It may be empty."""
    notes = {each.key: each.value[:_MAX_NOTE] for each in node.metadata_props}
    scopes = re.findall(r"'([^']*)'", notes.get("pkg.torch.onnx.name_scopes", ""))
    module = scopes[-2] if len(scopes) > 1 else ""  # the last is the node itself
    description = node.doc_string if isinstance(node.doc_string, str) else ""
    trace = notes.get("pkg.torch.onnx.stack_trace") or description[:_MAX_NOTE]
    frames = _PYTHON_FRAME.findall(trace)[::-1] or _SCRIPT_FRAME.findall(trace)
    line = next((f"{file}:{number}" for file, number in frames if not _LIBRARY.search(file)), "")
    return ", ".join(filter(None, [module and f"in {module}", line]))


def _names_given(graph: Any) -> Counter[str]:
    """How many times a graph defines each name. An input that also has an initializer counts once."""
    outputs = (name for node in graph.node for name in node.output if name)
    return Counter([*{each.name: None for each in (*graph.input, *graph.initializer)}, *outputs])
