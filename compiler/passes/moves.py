"""Rewrites that spare copies: of concatenations that are cut up again, of padding, and before activations."""

import bisect
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from cgraph.compiler.ir.graph import Builder, Graph, Node, Op, Value
from cgraph.compiler.ir.rewrite import rewrite
from cgraph.compiler.ir.sizes import all_fixed, product
from cgraph.compiler.ir.traits import Elementwise, TakesEpilogue
from cgraph.compiler.ir.trees import replace_leaves, with_item
from cgraph.compiler.ops.convolution import Convolution
from cgraph.compiler.ops.padding import Pad
from cgraph.compiler.ops.shape import FEW_PIECES, Cat, Permute, Reshape, Slice, reshaped

_MAX_DEPTH = 8  # how many moves a rewrite looks through

_Piece = Callable[[Builder], Value]
"""Emits one piece of a tensor."""


def fold_cats(graph: Graph) -> Graph:
    """Reads the pieces of a concatenation directly, for a slice that lies within one, and for another concatenation.

    So a complex tensor is not stacked just to be taken apart, and a cache that is assigned to in turns is copied once.
    """

    def fold(builder: Builder, op: Op, node: Node) -> Value | None:
        match op:
            case Slice(input, axis, step=1) if _is_fixed(*op.extent()):
                start, length = all_fixed(op.extent())
                if (found := _pieces(input, axis, start, start + length, _MAX_DEPTH)) and len(found) == 1:
                    return _typed(builder, found[0](builder), node)
            case Cat(tensors, axis) if op.borders:
                found = _within(op, 0, op.borders[-1], _MAX_DEPTH)
                if len(tensors) < len(found) <= FEW_PIECES:
                    return _typed(builder, builder.emit(Cat(tuple(piece(builder) for piece in found), axis)), node)
        return None

    return rewrite(graph, fold)


def _is_fixed(*sizes: object) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _typed(builder: Builder, value: Value, node: Node) -> Value:
    """The value with a node's shape, which may spell equal sizes differently."""
    return reshaped(builder, value, node.types[0].shape)


def _pieces(value: Value, axis: int, start: int, stop: int, depth: int) -> list[_Piece]:
    """The pieces that make up `start:stop` of a value's axis, or none unless a concatenation has put them there."""

    def through(input: Value, inner: int, redo: Callable[[Value], Op]) -> list[_Piece]:
        def moved(piece: _Piece, builder: Builder) -> Value:
            return builder.emit(redo(piece(builder)))

        return [partial(moved, piece) for piece in _pieces(input, inner, start, stop, depth - 1)]

    match op := value.node.op if depth else None:
        case Cat() if op.dim == axis and op.borders:
            return _within(op, start, stop, depth - 1)
        case Slice(input, dim, step=1) if dim == axis and isinstance(first := op.extent()[0], int):
            return _pieces(input, axis, first + start, first + stop, depth - 1)
        case Permute(input, dims):
            return through(input, dims[axis], lambda piece: Permute(piece, dims))
        case Reshape(input, shape):
            for inner, size in enumerate(input.shape):
                if size == shape[axis] and product(input.shape[inner + 1 :]) == product(shape[axis + 1 :]) != 0:
                    return through(input, inner, lambda each: Reshape(each, with_item(shape, axis, each.shape[inner])))  # noqa: B023
    return []


def _within(cat: Cat, start: int, stop: int, depth: int) -> list[_Piece]:
    """The pieces of `start:stop` in a concatenation. It gives up once they are more than `FEW_PIECES`."""
    found: list[_Piece] = []
    for k in range(bisect.bisect(cat.borders, start) - 1, len(cat.tensors)):
        tensor, border = cat.tensors[k], cat.borders[k]
        if border >= stop or len(found) > FEW_PIECES:
            break
        first, last = max(start - border, 0), min(stop, cat.borders[k + 1]) - border
        if first < last:
            found += _pieces(tensor, cat.dim, first, last, depth) or [partial(_sliced, tensor, cat.dim, first, last)]
    return found


def _sliced(value: Value, axis: int, start: int, stop: int, builder: Builder) -> Value:
    return value if stop - start == value.shape[axis] else builder.emit(Slice(value, axis, start, stop))


def fold_pads(graph: Graph) -> Graph:
    """Adds zero padding to that of the convolution that reads it."""

    def fold(builder: Builder, op: Op, node: Node) -> Value | None:
        if not (isinstance(op, Convolution) and isinstance(pad := op.input.node.op, Pad)):
            return None
        if pad.mode != "constant" or pad.value or op.padding_mode != "zeros" or "same" in op.padding:
            return None
        if not (_is_fixed(*pad.pad) and min(all_fixed(pad.pad)) >= 0 and pad.leaves_alone(0) and pad.leaves_alone(1)):
            return None
        windows, added = op.windows(op.input.shape), pad.padding.amounts[2:]
        sums = [all_fixed((own.before + before, own.after + after)) for own, (before, after) in zip(windows, added)]
        # With more, an empty input would give a result, and a convolution takes none.
        if any(sum(total) >= own.reach for total, own, pair in zip(sums, windows, added) if any(pair)):
            return None
        return _typed(builder, builder.emit(replace(op, input=pad.input, padding=tuple((a, b) for a, b in sums))), node)

    return rewrite(graph, fold)


def hoist_activations(graph: Graph) -> Graph:
    """Moves a pointwise operation of one tensor ahead of the moves that keep it out of an epilogue."""
    depths: dict[Value, int] = {}  # for each value that could still be in an epilogue, how many moves it is past it
    for node in graph:
        op, value = node.op, Value(node)
        if not graph.has_one_use(value):
            continue
        if isinstance(op, TakesEpilogue):
            depths[value] = 0
        elif isinstance(op, Elementwise) and len({*op.operands}) == 1 and op.operands[0] in depths:
            depths[value] = depths[op.operands[0]]
        elif _is_free(op) and depths.get(op.operands[0], _MAX_DEPTH) < _MAX_DEPTH:
            depths[value] = depths[op.operands[0]] + 1

    def hoisted(builder: Builder, op: Op, value: Value) -> Value:
        if not _is_free(move := value.node.op):
            return builder.emit(replace_leaves(op, Value, lambda _: value))
        inner = hoisted(builder, op, move.operands[0])
        return Builder(builder.graph, value.node.span).emit(replace_leaves(move, Value, lambda _: inner))

    def hoist(builder: Builder, op: Op, node: Node) -> Value | None:
        if isinstance(op, Elementwise) and len({*op.operands}) == 1 and depths.get(node.op.operands[0]):
            return hoisted(builder, op, op.operands[0])
        return None

    return rewrite(graph, hoist)


def _is_free(op: Op) -> bool:
    """Whether an operation moves all elements without a copy, in any layout."""
    return isinstance(op, Permute) or (isinstance(op, Reshape) and not op.merges)
