"""Makes one cell of several layers in a row, so that they can step at once, as a wavefront."""

from collections.abc import Sequence
from dataclasses import replace

from cgraph.compiler.ir.cell import Cell, State
from cgraph.compiler.ir.graph import Builder, Graph, Input, Value
from cgraph.compiler.ir.rewrite import keep
from cgraph.compiler.ir.trees import replace_leaves


def stacked_name(name: str, layer: int) -> str:
    """What a layer's state is called in the stack."""
    return f"{name} {layer}"


def stacked(cells: Sequence[Cell]) -> Cell:
    """The cell in which each layer reads the one output that the layer before gave a step earlier.

    That is kept in a state, which is a new one unless the layer carries it anyway.
    """
    graph, layers, held = Graph(cells[0].graph.name), list[Cell](), list[Value]()
    for number, cell in enumerate(cells):
        moved = dict(zip(cell.sequences, held))
        for node in (node for node in cell.pruned().graph if Value(node) not in moved):
            op = replace_leaves(node.op, Value, moved.__getitem__)
            op = replace(op, label=str(len(graph.inputs))) if isinstance(op, Input) else op
            moved |= zip(node.results, keep(graph, op, node))
        layer = cell.moved_to(graph, moved)
        states, output = [*layer.states], layer.outputs[0]
        if number + 1 < len(cells):
            held = [state.before for state in states if state.after == output and state.before.type == output.type]
            if not held:
                held = [Builder(graph, output.node.span).emit(Input(str(len(graph.inputs)), output.type))]
                states.append(State("an output", held[0], output))
        named = (replace(state, name=stacked_name(state.name, number), delay=number) for state in states)
        layers.append(replace(layer, states=tuple(named)))
    return Cell(
        graph,
        layers[0].sequences,
        tuple(value for layer in layers for value in layer.shared),
        tuple(value for layer in layers for value in layer.weights),
        tuple(state for layer in layers for state in layer.states),
        layers[-1].outputs,
        lag=len(layers) - 1,
    )
