"""Local identities."""

import math
from dataclasses import replace

from cgraph.compiler.ir.graph import Builder, Graph, Node, Op, Value
from cgraph.compiler.ops.padding import Pad
from cgraph.compiler.ops.pointwise import Pointwise
from cgraph.compiler.ops.shape import Flip, Permute, Reshape, Slice, permuted, reshaped
from cgraph.compiler.ops.transposed import TransposedConvolution
from cgraph.compiler.passes.rewrite import rewrite


def fold_constants(graph: Graph) -> Graph:
    """Drops operations whose constants make them do nothing.

    The checker has already folded arithmetic on numbers, and arithmetic on weights runs once, at load.
    """

    def fold(builder: Builder, op: Op, node: Node) -> Value | None:
        match op:
            case Pointwise(given=((_, Value() as tensor), (_, 1))) if op.name in ("mul", "div", "pow"):
                return tensor
            case Pointwise(given=((_, 1), (_, Value() as tensor))) if op.name == "mul":
                return tensor
            case Pointwise(given=((_, Value() as tensor), (_, 0 as zero))) if op.name in ("add", "sub"):
                # Adding +0 turns -0 into +0, which a later division would show.
                exact = not op.dtype.is_float or (math.copysign(1, zero) < 0) == (op.name == "add")
                return tensor if exact else None
            case Pointwise(given=((_, bool(holds)), (_, then), (_, otherwise))) if op.name == "where":
                chosen = then if holds else otherwise
                return chosen if isinstance(chosen, Value) and chosen.type == node.types[0] else None
            case Slice() if op.extent() == (0, op.input.shape[op.dim]):
                return op.input
            case Pad() if not any(op.pad):
                return op.input
        return None

    return rewrite(graph, fold)


def merge_moves(graph: Graph) -> Graph:
    """Makes one, or none, of two reshapes, permutations or flips in a row."""

    def merge(builder: Builder, op: Op, node: Node) -> Value | None:
        match op:
            case Reshape(Value(Node(Reshape(source))), shape):
                return reshaped(builder, source, shape)
            case Permute(Value(Node(Permute(source, first))), second):
                return permuted(builder, source, tuple(first[axis] for axis in second))
            case Flip(Value(Node(Flip(source, first))), second):
                axes = tuple(sorted(set(first) ^ set(second)))
                return builder.emit(Flip(source, axes)) if axes else source
        return None

    return rewrite(graph, merge)


def fold_crops(graph: Graph) -> Graph:
    """Turns a slice of a transposed convolution into its padding, so that what follows can fold and fuse into it."""

    def fold(builder: Builder, op: Op, node: Node) -> Value | None:
        match op:
            case Slice(Value(Node(TransposedConvolution() as source)), axis, step=1) if axis >= 2:
                before, length = op.extent()
                after = op.input.shape[axis] - before - length
                if isinstance(before, int) and isinstance(after, int) and length != 0:
                    padding = list(source.padding)
                    padding[axis - 2] = (padding[axis - 2][0] + before, padding[axis - 2][1] + after)
                    if graph.has_one_use(node.op.operands[0]):
                        line = Builder(builder.graph, op.input.node.span)
                        return line.emit(replace(source, padding=tuple(padding)))
        return None

    return rewrite(graph, fold)
