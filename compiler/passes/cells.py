"""Rewrites within a program's own cells, which leave less for the loop to do."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace

from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.graph import Builder, Graph, Input, Node, Op, Value
from cgraph.compiler.ir.rewrite import rewrite
from cgraph.compiler.ir.sizes import Size, typical
from cgraph.compiler.ir.traits import Elementwise
from cgraph.compiler.ir.trees import replace_leaves
from cgraph.compiler.ops.convolution import Convolution
from cgraph.compiler.ops.dense import Linear
from cgraph.compiler.ops.indexing import TakeAlongDim
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.shape import Cat, Reshape, Slice, reshaped
from cgraph.compiler.passes.batch_norm import keep_apart
from cgraph.compiler.passes.cleanup import remove_repeated_code
from cgraph.compiler.passes.simplify import merge_moves
from cgraph.compiler.recurrence.scan import Scan

_MAX_TABLE = 1 << 24  # elements


def simplify_cells(graph: Graph) -> Graph:
    """In each cell, separates a layer's work on the input, folds layers into tables, and takes out work on weights."""

    def simplify(builder: Builder, op: Op, node: Node) -> tuple[Value, ...] | None:
        if not isinstance(op, Scan):
            return None
        cell = op.cell
        for run in (simplify_cells, _without_batch_norms, merge_moves, remove_repeated_code):
            cell = _after(run, cell)
        scan = _with_weights_outside(builder, replace(op, cell=_fold_lookups(_separate_inputs(cell))))
        return None if scan.cell is op.cell else builder.emit_all(scan)

    return rewrite(graph, simplify)


def _after(run: Callable[[Graph], Graph], cell: Cell) -> Cell:
    """A cell after a pass on its graph."""
    before = cell.graph.part_for(cell.results)
    if (graph := run(before)) is before:
        return cell
    results = [*graph.outputs.values()]
    states = tuple(replace(state, after=after) for state, after in zip(cell.states, results))
    return replace(cell, graph=graph, states=states, outputs=(*results[len(states) :],)).pruned()


def _without_batch_norms(graph: Graph) -> Graph:
    return keep_apart(graph, {node.span for node in graph})


def _separate_inputs(cell: Cell) -> Cell:
    """Turns a layer on a `cat` into a sum, with a layer of their own for the pieces that read no state."""
    stepwise, stateful = cell.stepwise(), cell.stateful()

    def separate(builder: Builder, op: Op, node: Node) -> Value | None:
        if not (isinstance(op, Linear | Convolution) and isinstance(joined := op.input.node.op, Cat)):
            return None
        axis, old = op.input.rank - 1 if isinstance(op, Linear) else 1, node.op.operands
        is_dense = op.weight.shape[1] == op.input.shape[axis]
        if joined.dim != axis or not is_dense or any(value.node in stepwise for value in old[1:]):
            return None
        kinds = [(piece.node in stepwise) + (piece.node in stateful) for piece in old[0].node.op.operands]
        if len(set(kinds)) < 2 or len(kinds) != len(joined.tensors) or not joined.borders:
            return None
        layers: list[tuple[int, Linear | Convolution]] = []
        start: Size = 0
        for kind, run in itertools.groupby(zip(kinds, joined.tensors), lambda pair: pair[0]):
            pieces = tuple(piece for _, piece in run)
            input = pieces[0] if len(pieces) == 1 else builder.emit(Cat(pieces, axis))
            stop = start + input.shape[axis]
            weight = builder.emit(Slice(op.weight, 1, start, stop))
            layers.append((kind, replace(op, input=input, weight=weight, bias=None)))
            start = stop
        first, *others = (layer for _, layer in sorted(layers, key=lambda pair: pair[0]))
        terms = map(builder.emit, (replace(first, bias=op.bias), *others))
        return functools.reduce(functools.partial(apply, builder, "add"), terms)

    return cell.rewritten(separate)


def _fold_lookups(cell: Cell) -> Cell:
    """Turns a linear layer on an embedding of a state into a lookup in a table of its results."""
    stepwise, stateful = cell.stepwise(), cell.stateful()

    def fold(builder: Builder, op: Op, node: Node) -> Value | None:
        has_fixed_weights = stepwise.isdisjoint(value.node for value in node.op.operands[1:])
        if not (isinstance(op, Linear) and node in stateful and has_fixed_weights):
            return None
        between, value = list[Op](), node.op.operands[0]
        while isinstance(each := value.node.op, Elementwise | Reshape) and len(each.operands) == 1:
            between, value = [each, *between], each.operands[0]
        lookup = value.node.op
        if not (isinstance(lookup, TakeAlongDim) and _takes_rows(lookup)) or lookup.input.node in stepwise:
            return None
        rows = typical(math.prod(lookup.input.shape[:-1]))
        if value.shape[-1] != op.input.shape[-1] or rows * typical(op.weight.shape[0]) > _MAX_TABLE:
            return None
        current = op.input
        for _ in between:
            current = current.node.op.operands[0]
        if not isinstance(new := current.node.op, TakeAlongDim):
            return None
        table = new.input
        for each in (each for each in between if isinstance(each, Elementwise)):
            table = builder.emit(replace_leaves(each, Value, lambda _: table))  # noqa: B023
        table = builder.emit(replace(op, input=table))
        return reshaped(builder, builder.emit(replace(new, input=table)), node.types[0].shape)

    return cell.rewritten(fold)


def _takes_rows(lookup: TakeAlongDim) -> bool:
    """Whether a lookup keeps the last axis whole, and never gives what is not in its table."""
    return lookup.check and lookup.dim != lookup.input.rank - 1 and lookup.indices.shape[-1] == 1


def _with_weights_outside(builder: Builder, scan: Scan) -> Scan:
    """Computes before a layer what its cell makes of weights for its layers and tables, so that it is done at load."""
    cell = scan.cell
    constants = cell.graph.constants(cell.weights)

    def reads_weights(node: Node) -> bool:
        return node not in constants and (node.op.is_layer or isinstance(node.op, TakeAlongDim))

    read = (v for node in filter(reads_weights, cell.nodes()) for v in node.op.operands if v.node in constants)
    if not (made := [value for value in dict.fromkeys(read) if not isinstance(value.node.op, Input)]):
        return scan
    inner = cell.pruned()
    inputs = {value: inner.add_input(value.type, value.node.span) for value in made}
    inner = replace(inner, weights=(*cell.weights, *inputs.values())).pruned()

    def given(builder: Builder, op: Op, node: Node) -> tuple[Value, ...] | None:
        if not reads_weights(node) or inputs.keys().isdisjoint(op.operands):
            return None
        return builder.emit_all(replace_leaves(op, Value, lambda value: inputs.get(value, value)))

    inner, weights = inner.rewritten(given).with_used_weights(), list[Value]()
    for direction in range(scan.directions):
        outer = scan.own_weights(direction)
        for node in (node for node in cell.graph.needed_for(made) if not isinstance(node.op, Input)):
            op = replace_leaves(node.op, Value, outer.__getitem__)
            outer |= zip(node.results, Builder(builder.graph, node.span).emit_all(op))
        outer |= {input: outer[value] for value, input in inputs.items()}
        weights += map(outer.__getitem__, inner.weights)
    return replace(scan, cell=inner, weight=(*weights,))
