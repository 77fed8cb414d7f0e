"""Spells out the norms whose statistics run over a ragged axis, so that only their means have to know of it."""

from cgraph.compiler.ir.graph import Builder, Graph, Node, Op, Value
from cgraph.compiler.ir.rewrite import rewrite
from cgraph.compiler.ir.sizes import is_ragged
from cgraph.compiler.ops.cast import converted, in_compute_type
from cgraph.compiler.ops.normalization import RowNorm
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.reduction import Reduction
from cgraph.compiler.ops.shape import reshaped


def expand_norms(graph: Graph) -> Graph:
    """The graph with each norm over a ragged axis replaced by means and pointwise operations."""

    def expand(builder: Builder, op: Op, node: Node) -> Value | None:
        if not (isinstance(op, RowNorm) and any(map(is_ragged, op.grouped(op.input.shape)[op.first :]))):
            return None
        rows = in_compute_type(builder, reshaped(builder, op.input, op.grouped(op.input.shape)))

        def mean(value: Value) -> Value:
            return builder.emit(Reduction("mean", value, tuple(range(op.first, rows.rank)), True))

        centred = apply(builder, "sub", rows, mean(rows))
        deviation = apply(builder, "sqrt", apply(builder, "add", mean(apply(builder, "mul", centred, centred)), op.eps))
        result = reshaped(builder, apply(builder, "div", centred, deviation), op.input.shape)
        for name, tensor in (("mul", op.weight), ("add", op.bias)):
            if tensor:
                result = apply(builder, name, result, reshaped(builder, tensor, (*tensor.shape, *[1] * op.trailing)))
        return converted(builder, result, op.input.dtype)

    return rewrite(graph, expand)
