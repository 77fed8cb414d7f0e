"""Peephole rewrites, each of which looks at one operation or at two in a row."""

import math
from dataclasses import replace
from typing import Any

from cgraph.compiler.ir.graph import Builder, Graph, Node, Op, Value
from cgraph.compiler.ir.rewrite import rewrite
from cgraph.compiler.ir.trees import replace_leaves, with_item
from cgraph.compiler.ops.convolution import Convolution
from cgraph.compiler.ops.filling import Expand, Full
from cgraph.compiler.ops.indexing import TakeAlongDim
from cgraph.compiler.ops.padding import Pad
from cgraph.compiler.ops.pointwise import Pointwise
from cgraph.compiler.ops.reduction import Reduction
from cgraph.compiler.ops.shape import Flip, Permute, Reshape, Slice, permuted, reshaped
from cgraph.compiler.ops.transposed import TransposedConvolution
from cgraph.compiler.recurrence.along_time import AlongTime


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
            case Reduction(kind, input, axes) if kind != "argmax" and all(input.shape[axis] == 1 for axis in axes):
                return reshaped(builder, input, node.types[0].shape)
            case TakeAlongDim(input, indices, axis, size=int(size)) if (place := _only_element(indices)) in range(size):
                return input if size == 1 else builder.emit(Slice(input, axis, place, place + 1))
        return None

    return rewrite(graph, fold)


def _only_element(value: Value) -> int:
    """The integer in a tensor that has just one, if the program states it, and otherwise -1."""
    op = value.node.op
    while isinstance(op, Reshape | Expand):
        op = op.input.node.op
    return int(op.fill_value) if isinstance(op, Full) and all(size == 1 for size in value.shape) else -1


def merge_moves(graph: Graph) -> Graph:
    """Makes one, or none, of two reshapes, permutations or flips in a row.

    A recurrent layer that reads a flipped sequence runs the other way instead, so that flips on both sides meet.
    """

    def merge(builder: Builder, op: Op, node: Node) -> Value | tuple[Value, ...] | None:
        match op:
            case Reshape(Value(Node(Reshape(source))), shape):
                return reshaped(builder, source, shape)
            case Permute(Value(Node(Permute(source, first))), second):
                return permuted(builder, source, tuple(first[axis] for axis in second))
            case Flip(Value(Node(Flip(source, first))), second):
                axes = tuple(sorted(set(first) ^ set(second)))
                return builder.emit(Flip(source, axes)) if axes else source
            case AlongTime(bidirectional=False, lengths=None) if sources := _flipped_in_time(op):
                given = iter((*sources, *op.operands[len(sources) :]))
                layer = replace(replace_leaves(op, Value, lambda _: next(given)), reverse=not op.reverse)  # type: ignore[call-arg]
                results, count = builder.emit_all(layer), op.sequence_results
                return *(builder.emit(Flip(each, op.time_major[:1])) for each in results[:count]), *results[count:]
        return None

    return rewrite(graph, merge)


def _flipped_in_time(layer: AlongTime) -> list[Value]:
    """What a recurrent layer's sequences were flipped from, if they all were, and along time alone."""
    moves = [value.node.op for value in layer.stepped]
    sources = [move.input for move in moves if isinstance(move, Flip) and move.dims == layer.time_major[:1]]
    return sources if len(sources) == len(moves) else []


def fold_crops(graph: Graph) -> Graph:
    """Turns a slice of a convolution into its padding, so that what follows can fold and fuse into it."""

    def fold(builder: Builder, op: Op, node: Node) -> Value | None:
        match op:
            case Slice(Value(Node(Convolution() | TransposedConvolution() as source)), axis, step=1) if axis >= 2:
                before, length = op.extent()
                after = op.input.shape[axis] - before - length
                pair = source.padding[axis - 2]
                if not (isinstance(before, int) and isinstance(after, int)) or length == 0 or pair == "same":
                    return None
                # A transposed convolution's padding is what it cuts off.
                each = 1 if isinstance(source, TransposedConvolution) else -source.stride[axis - 2]
                pair = pair[0] + before * each, pair[1] + after * each
                if min(pair) >= 0 and graph.has_one_use(node.op.operands[0]):
                    there = Builder(builder.graph, op.input.node.span)
                    padding: tuple[Any, ...] = with_item(source.padding, axis - 2, pair)
                    return there.emit(replace(source, padding=padding))
        return None

    return rewrite(graph, fold)
