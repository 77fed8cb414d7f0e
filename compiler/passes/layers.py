"""Rewrites between neighbouring layers. Each leaves arithmetic on weights that runs at load, if anything."""

import functools
from collections.abc import Callable
from dataclasses import replace

from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.graph import Builder, Graph, Node, Op, Value
from cgraph.compiler.ir.rewrite import rewrite
from cgraph.compiler.ir.sizes import fixed
from cgraph.compiler.ir.traits import Elementwise
from cgraph.compiler.ir.types import DType, TensorType
from cgraph.compiler.ops.cast import converted, in_compute_type
from cgraph.compiler.ops.dense import Linear
from cgraph.compiler.ops.filters import Filtering
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.pooling import Pool
from cgraph.compiler.ops.shape import Permute, Reshape, permuted, reshaped
from cgraph.compiler.recurrence.recurrent import Recurrent
from cgraph.compiler.recurrence.scan import Scan
from cgraph.grammar import limits

_Adapt = Callable[[Value, Value | None], tuple[Value, Value | None]]
"""Changes a matrix that multiplies a layer's input, and the bias beside it."""


def order_features(graph: Graph) -> Graph:
    """Reorders a linear or recurrent layer's input features to match the layout of the convolution before it.

    Where the convolution's channels are merged with other axes into features, this puts the channels last. That is how
    they lie in memory, so the layer's weights are shuffled instead of its input.
    """
    constants = graph.constants()

    def reorder(builder: Builder, op: Op, node: Node) -> tuple[Value, ...] | None:
        if not (_input_matrices(op) and (merge := _merged_features(given := op.operands[0]))):
            return None
        if not (_is_only_read_by(graph, node) and _has_constant_weights(node, constants)):
            return None
        source, axes = merge
        kept = given.rank - 1
        merged = axes[kept:]
        sizes = tuple(source.shape[axis] for axis in merged)
        if tuple(source.shape[axis] for axis in axes[:kept]) != given.shape[:kept]:
            return None
        if 1 not in merged[:-1] or not _is_channels_last(source):
            return None
        if sum(size != 1 for size in sizes) < 2 or not all(isinstance(size, int) for size in sizes):
            return None
        order = sorted(range(len(merged)), key=lambda k: merged[k] == 1)
        there = Builder(builder.graph, given.node.span)
        input = reshaped(there, permuted(there, source, (*axes[:kept], *(merged[k] for k in order))), given.shape)

        def shuffled(matrix: Value, bias: Value | None) -> tuple[Value, Value | None]:
            split = reshaped(builder, matrix, (matrix.shape[0], *sizes))
            return reshaped(builder, permuted(builder, split, (0, *(k + 1 for k in order))), matrix.shape), bias

        return builder.emit_all(_with_input(op, input, shuffled))

    return rewrite(graph, reorder)


def fold_linears(graph: Graph) -> Graph:
    """Folds a linear layer into the linear or recurrent one that follows, unless the two do less work apart.

    Not in f16, whose range may hold two matrices but not their product. Nor into a built-in f32 layer, which would
    round the linear layer's input to TF32.
    """
    constants = graph.constants()

    def fold(builder: Builder, op: Op, node: Node) -> tuple[Value, ...] | None:
        if not ((matrices := _input_matrices(op)) and isinstance(first := (given := op.operands[0]).node.op, Linear)):
            return None
        if node in constants or given.dtype == DType.F16 or (isinstance(op, Recurrent) and given.dtype == DType.F32):
            return None
        has_constants = all(_has_constant_weights(each, constants) for each in (node, node.op.operands[0].node))
        if not (_is_only_read_by(graph, node) and has_constants):
            return None
        rows, (middle, features) = sum(fixed(matrix.shape[0]) for matrix in matrices), map(fixed, first.weight.shape)
        has_no_bias = isinstance(op, Recurrent) and not op.bias
        if not 0 < features * rows < middle * (features + rows) or (first.bias and has_no_bias):
            return None

        def through(matrix: Value, bias: Value | None) -> tuple[Value, Value | None]:
            widened = functools.partial(in_compute_type, builder)
            if first.bias:
                shift = builder.emit(Linear(widened(first.bias), widened(matrix), None))
                bias = converted(builder, apply(builder, "add", shift, widened(bias)) if bias else shift, matrix.dtype)
            both = builder.emit(Linear(widened(matrix), permuted(builder, widened(first.weight), (1, 0)), None))
            return converted(builder, both, matrix.dtype), bias

        return builder.emit_all(_with_input(op, first.input, through))

    return rewrite(graph, fold)


def stack_layers(graph: Graph) -> Graph:
    """Merges matching recurrent layers in a row into one call, so that lowering can overlap their steps."""
    layers: dict[Node, int] = {}  # how many layers each stack has, up to and including this node
    joined: set[Node] = set()  # the nodes that merge into the layer after them
    for node in graph:
        if isinstance(op := node.op, Recurrent):
            below = op.input.node
            layers[node] = op.num_layers
            if _can_stack(graph, node) and layers[below] + op.num_layers <= limits.LAYERS:
                layers[node] += layers[below]
                joined.add(below)

    def stack(builder: Builder, op: Op, node: Node) -> tuple[Value, ...] | None:
        if not isinstance(op, Recurrent) or node in joined or layers[node] == op.num_layers:
            return None
        parts, old = [op], node
        while (old := old.op.operands[0].node) in joined:
            first = parts[-1].input.node
            assert isinstance(first.op, Recurrent)
            parts.append(first.op)
        weight = tuple(matrix for part in reversed(parts) for matrix in part.weight)
        bias = tuple(vector for part in reversed(parts) for vector in part.bias)
        there = Builder(builder.graph, first.span)
        return there.emit_all(replace(parts[-1], num_layers=layers[node], weight=weight, bias=bias))

    return rewrite(graph, stack)


def _can_stack(graph: Graph, node: Node) -> bool:
    """Whether a recurrent layer has the settings of the one before it, and no state of either is given or used."""
    op = node.op
    if not (isinstance(op, Recurrent) and isinstance(first := op.input.node.op, Recurrent)) or op.bidirectional:
        return False
    states = (*node.results[1:], *op.input.node.results[1:])
    if op.input.index or not graph.has_one_use(op.input) or any(graph.users(v) or graph.is_output(v) for v in states):
        return False
    like = replace(first, input=op.input, num_layers=op.num_layers, weight=op.weight, bias=op.bias)
    return like == op and not any(op.initial) and bool(first.bias) == bool(op.bias)


def _has_constant_weights(node: Node, constants: set[Node]) -> bool:
    op = node.op
    tensors = (
        (*op.weight, *op.bias) if isinstance(op, Recurrent) else op.weight if isinstance(op, Scan) else op.operands[1:]
    )
    return all(tensor.node in constants for tensor in tensors)


def _is_only_read_by(graph: Graph, node: Node) -> bool:
    """Whether a node's first operand has no other use."""
    return graph.uses(input := node.op.operands[0]) == [node] and not graph.is_output(input)


def _input_matrices(op: Op) -> list[Value]:
    """The matrices by which a layer multiplies its first operand, if it does nothing else with that."""
    if isinstance(op, Scan):
        own = [op.own_weights(direction) for direction in range(op.directions)]
        return [weights[layer.weight] for weights in own for layer in _input_layers(op.cell).values()]
    if isinstance(op, Recurrent):
        return [op.parameters(direction)[0][0] for direction in range(op.directions)]
    return [op.weight] if isinstance(op, Linear) else []


def _input_layers(cell: Cell) -> dict[Node, Linear]:
    """The nodes that read a cell's input, if they are all linear layers with weights of the cell's own."""
    input, live = cell.sequences[0], set(cell.nodes())
    readers = [node for node in cell.graph.users(input) if node in live]
    layers = {
        node: node.op for node in readers if isinstance(node.op, Linear) and {*node.op.operands[1:]} <= {*cell.weights}
    }
    return layers if len(layers) == len(readers) and input not in cell.results and input.rank > 1 else {}


def _merged_features(value: Value) -> tuple[Value, tuple[int, ...]] | None:
    """If `value` is a reshape, the tensor and the order of axes such that it is `reshape(permute(tensor, axes))`.

    It sees through a permutation before the reshape, and through one after it that moves the merged axis last.
    """
    match value.node.op:
        case Reshape(source):
            axes = tuple(range(source.rank))
        case Permute(Value(Node(Reshape(source, shape))), (*leading, first)) if source.rank > len(shape):
            extra = source.rank - len(shape)
            axes = (*(axis + extra if axis > first else axis for axis in leading), *range(first, first + extra + 1))
            if source.shape[:first] + source.shape[first + extra + 1 :] != shape[:first] + shape[first + 1 :]:
                return None
        case _:
            return None
    move = source.node.op
    return (move.input, tuple(move.dims[axis] for axis in axes)) if isinstance(move, Permute) else (source, axes)


def _is_channels_last(value: Value) -> bool:
    """Whether a value comes from a convolution, through pointwise operations and pools, and so lies channels-last."""
    while isinstance(op := value.node.op, Elementwise | Pool):
        value = next((operand for operand in op.operands if operand.shape == value.shape), op.operands[0])
    return isinstance(op, Filtering)


def _with_input(op: Op, input: Value, adapt: _Adapt) -> Op:
    """A copy of a layer that has `_input_matrices`, with another input."""
    if isinstance(op, Linear):
        return Linear(input, *adapt(op.weight, op.bias))
    if isinstance(op, Scan):
        return _scan_with_input(op, input, adapt)
    assert isinstance(op, Recurrent)
    weights, biases = list(op.weight), list(op.bias)
    for direction in range(op.directions):
        place = direction * len(op.parameters(0)[0])
        weights[place], bias = adapt(weights[place], biases[2 * direction] if biases else None)
        if bias:
            biases[2 * direction] = bias
    return replace(op, input=input, weight=tuple(weights), bias=tuple(biases))


def _scan_with_input(op: Scan, input: Value, adapt: _Adapt) -> Scan:
    """Each layer that reads the input gets weights of its own. The cell keeps those of the old that others read."""
    cell, layers = op.cell.pruned(), _input_layers(op.cell)
    own = [op.own_weights(direction) for direction in range(op.directions)]

    step = cell.add_input(TensorType(input.dtype, (cell.batch, *input.shape[2:])), cell.sequences[0].node.span)
    new: dict[Node, Linear] = {}
    for node, layer in layers.items():
        pairs = [adapt(weights[layer.weight], layer.bias and weights[layer.bias]) for weights in own]
        matrix, bias = (each and cell.add_input(each.type, node.span) for each in pairs[0])
        assert matrix
        new[node] = Linear(step, matrix, bias)
        for weights, pair in zip(own, pairs):
            weights |= {inner: outer for inner, outer in zip((matrix, bias), pair) if inner and outer}
    cell = replace(cell, sequences=(*cell.sequences, step), weights=(*own[0],)).pruned()
    cell = cell.rewritten(lambda builder, op, node: builder.emit(new[node]) if node in new else None)
    cell = replace(cell, sequences=(step, *cell.sequences[1:-1])).with_used_weights()
    weight = tuple(weights[value] for weights in own for value in cell.weights)
    return replace(op, cell=cell, sequences=(input, *op.sequences[1:]), weight=weight)
