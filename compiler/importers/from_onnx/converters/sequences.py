"""ONNX's operators on sequences of tensors. A sequence is a tuple of tensors, and of `Run`s of them."""

from dataclasses import dataclass
from typing import Any

from cgraph.compiler.importers import moves
from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.from_onnx.node import OnnxNode, converts
from cgraph.compiler.importers.maths import size_of, sizes_in
from cgraph.compiler.importers.moves import axis_of
from cgraph.compiler.importers.refusals import expect, refusal
from cgraph.compiler.ir.sizes import Size


@dataclass(frozen=True)
class Run:
    """Neighbours in a sequence, which lie along the first axis of one tensor. Their number may be symbolic."""

    stack: Tensor


Tensors = tuple[Tensor | Run, ...]


@converts("SplitToSequence")
def split_to_sequence(
    node: OnnxNode, x: Tensor, split: Tensor | None = None, axis: int = 0, keepdims: int = 1
) -> Tensors:
    axis = axis_of(axis, x.rank)
    if split and split.rank:
        return tuple(moves.split(x, axis, sizes_in(split, "`split`")))
    whole, piece = x.shape[axis], size_of(split, "`split`") if split else 1
    if piece == 1:  # the standard ignores `keepdims` beside a `split`, but PyTorch's `unbind` and ONNX Runtime do not
        stack = moves.movedim(x, axis, 0)
        return (Run(moves.unsqueeze(stack, axis + 1) if keepdims else stack),)
    if not isinstance(whole, int) or not isinstance(piece, int):
        raise refusal("the number of its pieces is known only at the call", "reshape the axis into pieces instead")
    node.builder.budget.spend(len(starts := range(0, whole, piece)))
    return tuple(moves.split(x, axis, [min(piece, whole - start) for start in starts]))


@converts("SequenceConstruct", "SequenceEmpty")
def sequence(node: OnnxNode, *tensors: Tensor, dtype: int = 1) -> Tensors:
    return tensors


@converts("SequenceLength")
def sequence_length(node: OnnxNode, tensors: Tensors) -> Tensor:
    node.builder.budget.spend(len(tensors) // 64)
    return node.builder.sizes(sum(each.stack.shape[0] if isinstance(each, Run) else 1 for each in tensors))


@converts("SequenceAt")
def sequence_at(node: OnnxNode, tensors: Tensors, position: Tensor) -> Tensor:
    if position.numbers is not None and not any(isinstance(each, Run) for each in tensors):
        return _apart(node, tensors)[_position(position, len(tensors), len(tensors) - 1)]
    return moves.take(concat_sequence(node, tensors, 0, 1), 0, moves.reshape(position, ()))


@converts("SequenceInsert")
def sequence_insert(node: OnnxNode, tensors: Tensors, tensor: Tensor, position: Tensor | None = None) -> Tensors:
    expect(isinstance(tensor, Tensor), "it inserts a sequence, and not a tensor")
    node.builder.budget.spend(len(tensors) // 64)
    if position is None or position.fill == 0:
        return (*tensors, tensor) if position is None else (tensor, *tensors)
    items = _apart(node, tensors)
    index = _position(position, len(items), len(items))
    return (*items[:index], tensor, *items[index:])


@converts("SequenceErase")
def sequence_erase(node: OnnxNode, tensors: Tensors, position: Tensor | None = None) -> Tensors:
    items = _apart(node, tensors)
    index = _position(position or node.builder.sizes(-1), len(items), len(items) - 1)
    return (*items[:index], *items[index + 1 :])


@converts("SequenceMap")
def sequence_map(node: OnnxNode, first: Tensors, *others: Tensors | Tensor, body: Any) -> list[Tensors]:
    """Converts the body once for each position. An input that is a tensor is the same at all of them."""
    count, names = len(items := _apart(node, first)), [each.name for each in body.input]
    columns = [items, *([each] * count if isinstance(each, Tensor) else _apart(node, each) for each in others)]
    rows = [node.walker.subgraph(body, dict(zip(names, row, strict=True))) for row in zip(*columns, strict=True)]
    expect(all(isinstance(each, Tensor) for row in rows for each in row), "its body gives a sequence")
    return [tuple(row[k] for row in rows) for k in range(len(body.output))]


@converts("ConcatFromSequence")
def concat_sequence(node: OnnxNode, tensors: Tensors, axis: int, new_axis: int = 0) -> Tensor:
    expect(tensors, "the sequence is empty")
    if not any(isinstance(each, Run) for each in tensors):
        return node.builder.call("stack" if new_axis else "cat", tensors, dim=axis)
    stacks = [each.stack if isinstance(each, Run) else moves.unsqueeze(each, 0) for each in tensors]
    axis = axis_of(axis, stacks[0].rank - 1 + new_axis)
    moved = [moves.movedim(each, 0, axis) for each in stacks]
    return moves.cat(moved if new_axis else [moves.flatten(each, axis, axis + 1) for each in moved], axis)


def _apart(node: OnnxNode, tensors: Tensors) -> list[Tensor]:
    """Each tensor of a sequence by itself."""
    node.builder.budget.spend(len(tensors) // 64)
    items: list[Tensor] = []
    for each in tensors:
        if isinstance(each, Tensor):
            items.append(each)
        elif isinstance(count := each.stack.shape[0], int):
            items += (each.stack.pipe("select", 0, index) for index in range(count))
        else:
            raise refusal("the length of the sequence is known only at the call", "work on the stacked tensor instead")
    return items


def _position(position: Tensor, length: int, last: int) -> int:
    """A constant position in a sequence of that `length`, counted from the front."""
    index: Size = size_of(position, "the position")
    if not isinstance(index, int) or not -length <= index <= last:
        raise refusal(f"the sequence has no position {index}")
    return index + length if index < 0 else index
