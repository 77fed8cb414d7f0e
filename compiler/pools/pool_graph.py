"""Batches the graph of one row, for the rows of a pool's push."""

from collections.abc import Mapping

import numpy as np

from cgraph.compiler.derived.batching import Axes, batch_along
from cgraph.compiler.ir.graph import Graph, Node, Value, Weight
from cgraph.compiler.ir.initializers import default_for_weight
from cgraph.compiler.ir.rows import ROWS, PoolGraph
from cgraph.compiler.ir.sizes import Dims
from cgraph.compiler.ir.types import Array, DType, TensorType
from cgraph.compiler.passes.cleanup import remove_dead_code, remove_repeated_code
from cgraph.compiler.passes.simplify import merge_moves
from cgraph.compiler.pools.padding import pad_push_graph
from cgraph.compiler.pools.positions import Envelope
from cgraph.compiler.streams.push_graph import PushGraph
from cgraph.grammar.text import START


def pool_pushes(
    push_graph: PushGraph, envelope: Envelope, dims: Dims, inputs: Mapping[str, int], outputs: tuple[int, ...]
) -> PoolGraph:
    """The graph for an envelope's pushes, given that of one row, and the axis of the rows in each input and output."""
    row, counts, padded = pad_push_graph(push_graph, envelope, dims)
    chunks = {name: inputs[name] for name in row.inputs if name in push_graph.chunks}
    states = [name for name in row.inputs if name in push_graph.states]
    results = {int(name): outputs[int(name)] for name in row.outputs if name not in states}
    named = {str(number): axis for number, axis in results.items()}
    graph = _batched(row, {**dict.fromkeys(row.inputs), **chunks}, {**dict.fromkeys(row.outputs), **named})
    marks = {_constant(table): table.astype(np.int32) for table in envelope.marks(counts) if counts}
    return PoolGraph(graph, (*chunks.values(),), (0,) * len(states), results, envelope.is_ending, marks, padded)


def pool_steps(
    row: Graph, inputs: Mapping[str, int], outputs: Mapping[str, int], state: Mapping[str, str]
) -> PoolGraph:
    """The graph for one step, given that of one row. `state` names the output that gives each state's next value."""
    chunks = [name for name in row.inputs if name not in state]
    results = [name for name in row.outputs if name not in state.values()]
    ordered = Graph(row.name)
    for node in (*(row.inputs[name].node for name in (*chunks, *state)), *row):
        if node not in ordered:
            ordered.add(node)
    ordered.outputs = {str(k): row.outputs[name] for k, name in enumerate([*results, *state.values()])}
    given, states = [outputs[name] for name in results], tuple(inputs[name] for name in state)
    graph = _batched(ordered, inputs, dict(zip(ordered.outputs, [*given, *states])))
    return PoolGraph(graph, tuple(inputs[name] for name in chunks), states, dict(enumerate(given)))


def _constant(table: Array) -> Value:
    type = TensorType(DType.I32, table.shape)
    return Value(Node(Weight("marks", type, default_for_weight(type)), (type,), START))


def _batched(row: Graph, inputs: Axes, outputs: Axes) -> Graph:
    batched = batch_along(remove_dead_code(row), ROWS, inputs, outputs)
    return remove_dead_code(remove_repeated_code(merge_moves(remove_dead_code(batched))))
