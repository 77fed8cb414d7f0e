"""Finds a program's values by their names, and makes the graph that gives them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from cgraph.compiler.ir.graph import Graph, Value
from cgraph.compiler.ir.trees import replace_leaves
from cgraph.grammar.diagnostics import suggest
from cgraph.runtime.errors import InputError


def named_values(graph: Graph) -> dict[str, Value]:
    """In running order. A name stands for its last value. If it has had several, they are also `name:0` and so on."""
    found = {name: values[-1] for name, values in graph.named.items()}
    earlier = ((f"{name}:{k}", value) for name, each in graph.named.items() if each[1:] for k, value in enumerate(each))
    found |= {name: value for name, value in earlier if name not in found}
    places = {node: place for place, node in enumerate(graph)}

    def place(value: Value) -> float:
        """What is inside a cell comes just after what the layer reads."""
        return places[value.node] if value.node in places else max(map(place, value.node.op.operands)) + 0.5

    return dict(sorted(found.items(), key=lambda item: place(item[1])))


def values_called(graph: Graph, names: object) -> dict[str, Value]:
    known, wanted = named_values(graph), [*names] if isinstance(names, Iterable) else []
    if not wanted or not all(isinstance(name, str) for name in wanted):
        raise InputError("`fetch` takes a name, or a list of names, and then the inputs")
    for name in wanted:
        if name not in known:
            help = suggest(name, known) or "`model.values` and `cgraph check --values` list them"
            raise InputError(f"`{graph.name}` has no value `{name}`; {help}")
    return {name: known[name] for name in wanted}


def giving(graph: Graph, outputs: Mapping[str, Value]) -> Graph:
    """The same program with other outputs. A value inside a cell has a node that is not yet in the graph."""
    copy, moved = graph.transformed(lambda node: node)
    for value in outputs.values():
        if value not in moved:
            copy.add(node := replace(value.node, op=replace_leaves(value.node.op, Value, moved.__getitem__)))
            moved[value] = Value(node)
    copy.outputs = {name: moved[value] for name, value in outputs.items()}
    return copy
