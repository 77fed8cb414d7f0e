"""Finds a program's values by their names, and makes the graph that gives them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from cgraph.compiler.ir.branches import has_branches, require_shape_rules
from cgraph.compiler.ir.graph import Graph, Value
from cgraph.compiler.ir.trees import replace_leaves
from cgraph.grammar.diagnostics import suggest
from cgraph.runtime.errors import InputError


def named_values(graph: Graph) -> dict[str, Value]:
    """The program's named values, in running order.

    A name stands for its last value. If it has had several, they are also `name:0`, `name:1` and so on.
    """
    found = {name: values[-1] for name, values in graph.named.items()}
    reused = {name: values for name, values in graph.named.items() if len(values) > 1}
    earlier = ((f"{name}:{k}", value) for name, values in reused.items() for k, value in enumerate(values))
    found |= {name: value for name, value in earlier if name not in found}
    places = {node: place for place, node in enumerate(graph)}

    def place(value: Value) -> float:
        """A value's position in the order. One inside a cell comes just after what the layer reads."""
        return places[value.node] if value.node in places else max(map(place, value.node.op.operands)) + 0.5

    return dict(sorted(found.items(), key=lambda item: place(item[1])))


def values_called(graph: Graph, names: object) -> dict[str, Value]:
    """The values of these names, which come straight from the caller of `fetch`."""
    known = named_values(graph)
    wanted = [*names] if isinstance(names, Iterable) else []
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
    if has_branches(copy):
        require_shape_rules(copy)
    return copy
