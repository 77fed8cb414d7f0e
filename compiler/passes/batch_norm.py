"""Removes batch norms, leaving arithmetic on weights that runs at load."""

from collections.abc import Container
from dataclasses import replace

from cgraph.compiler.ir.graph import Builder, Graph, Node, Op, Value
from cgraph.compiler.ir.rewrite import rewrite
from cgraph.compiler.ir.traits import Elementwise, TakesEpilogue
from cgraph.compiler.ops.cast import converted, in_compute_type
from cgraph.compiler.ops.dense import Linear
from cgraph.compiler.ops.filters import Filtering
from cgraph.compiler.ops.normalization import BatchNorm
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.shape import Permute, Reshape, along_axis, reshaped
from cgraph.compiler.ops.transposed import TransposedConvolution
from cgraph.grammar.text import Span


def hoist_batch_norms(graph: Graph) -> Graph:
    """Moves a batch norm ahead of the reshape or permutation before it, so that it can fold or fuse.

    Such a move often only brings the channels to axis 1, where PyTorch needs them.
    """

    def hoist(builder: Builder, op: Op, node: Node) -> Value | None:
        if not (isinstance(op, BatchNorm) and isinstance(move := op.input.node.op, Permute | Reshape)):
            return None
        source = move.input
        can_join = isinstance(source.node.op, TakesEpilogue | Elementwise)
        has_axis = isinstance(move, Permute) or move.shape[op.dim :] == source.shape[-1:]
        if not (can_join and has_axis and graph.has_one_use(node.op.operands[0])):
            return None
        dim = move.dims[op.dim] if isinstance(move, Permute) else source.rank - 1
        return builder.emit(replace(move, input=builder.emit(replace(op, input=source, dim=dim))))

    return rewrite(graph, hoist)


def fold_batch_norms(graph: Graph) -> Graph:
    """Folds each batch norm into the weights of the layer just before it, if nothing else uses that layer.

    Any other becomes a scale and a shift.
    """
    constants = graph.constants()

    def fold(builder: Builder, op: Op, node: Node) -> Value | None:
        if not isinstance(op, BatchNorm):
            return None
        layer, old_input = op.input.node.op, node.op.operands[0]
        parameters = {operand.node for each in (node, old_input.node) for operand in each.op.operands[1:]}
        on_outputs = op.dim == (op.input.rank - 1 if isinstance(layer, Linear) else 1)
        if (
            isinstance(layer, Filtering | Linear)
            and on_outputs
            and graph.has_one_use(old_input)
            and parameters <= constants
        ):
            return _into_layer(builder, op, layer)
        return _unfolded(builder, op)

    return rewrite(graph, fold)


def keep_apart(graph: Graph, places: Container[Span]) -> Graph:
    """Turns the batch norms at these places in the source into a scale and a shift, so that they are not folded."""

    def unfold(builder: Builder, op: Op, node: Node) -> Value | None:
        return _unfolded(builder, op) if isinstance(op, BatchNorm) and node.span in places else None

    return rewrite(graph, unfold)


def _unfolded(builder: Builder, norm: BatchNorm) -> Value:
    """Emits a batch norm as a pointwise `x * scale + shift`."""
    input = norm.input
    scale, shift = (along_axis(builder, each, norm.dim, input.rank) for each in _scale_and_shift(builder, norm, None))
    scaled = apply(builder, "mul", in_compute_type(builder, input), scale)
    return converted(builder, apply(builder, "add", scaled, shift), input.dtype)


def _scale_and_shift(builder: Builder, norm: BatchNorm, bias: Value | None) -> tuple[Value, Value]:
    """Emits the per-channel vectors for which `norm(x + bias)` is `x * scale + shift`."""
    deviation = apply(builder, "sqrt", apply(builder, "add", in_compute_type(builder, norm.running_var), norm.eps))
    scale = apply(builder, "div", in_compute_type(builder, norm.weight) if norm.weight else 1, deviation)
    start = in_compute_type(builder, bias) if bias else 0
    offset = apply(builder, "sub", start, in_compute_type(builder, norm.running_mean))
    shift = apply(builder, "mul", offset, scale)
    if norm.bias:
        shift = apply(builder, "add", shift, in_compute_type(builder, norm.bias))
    return scale, shift


def _into_layer(builder: Builder, norm: BatchNorm, layer: Filtering | Linear) -> Value:
    """Emits `layer` again, with the norm folded into its weight and bias."""
    scale, shift = _scale_and_shift(builder, norm, layer.bias)
    weight, shape = in_compute_type(builder, layer.weight), layer.weight.shape
    if isinstance(layer, TransposedConvolution):  # its filters are [in, out of the group, ...]
        weight = reshaped(builder, weight, (layer.groups, shape[0] // layer.groups, *shape[1:]))
        scale = reshaped(builder, scale, (layer.groups, 1, shape[1], *[1] * len(layer.kernel)))
    else:
        scale = along_axis(builder, scale, 0, weight.rank)
    weight = reshaped(builder, apply(builder, "mul", weight, scale), shape)
    weight, bias = (converted(builder, each, norm.input.dtype) for each in (weight, shift))
    return Builder(builder.graph, norm.input.node.span).emit(replace(layer, weight=weight, bias=bias))
