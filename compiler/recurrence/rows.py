"""Finds where the rows of the batch lie in each value of a cell, and so whether they are independent."""

from collections.abc import Mapping
from dataclasses import replace

from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.graph import Builder, Graph, Input, Node, Op, Value
from cgraph.compiler.ir.rewrite import keep
from cgraph.compiler.ir.sizes import Size, exact_quotient, product
from cgraph.compiler.ir.trees import replace_leaves, with_item
from cgraph.compiler.ir.types import DType, TensorType
from cgraph.compiler.ops.filling import Expand
from cgraph.compiler.ops.indexing import TakeAlongDim
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.scattering import PutAlongDim
from cgraph.compiler.ops.shape import Reshape, along_axis, reshaped
from cgraph.compiler.recurrence.along_time import AlongTime

RowAxes = Mapping[Value, int]
"""For each value that differs from row to row, the axis of which the batch is the outermost factor."""


class _Mixed(Exception):
    """A node lets one row reach another."""


def row_axes(cell: Cell) -> RowAxes | None:
    """Where a cell's rows lie, or `None` if one may depend on another, or on its place in the batch."""
    by_row = {value: value.shape.index(cell.batch) for value in cell.shared if cell.batch in value.shape}
    attempts = [by_row]
    if isinstance(cell.batch, int):  # then a size may equal it by chance
        leading = [value for value, axis in by_row.items() if axis == 0 and value.rank > 1]
        likely = [
            value for value in leading if all(_keeps_first_axis(user.op, value) for user in cell.graph.users(value))
        ]
        attempts = [dict.fromkeys(each, 0) for each in ((), likely, leading)]
    for shared in attempts:
        axes = _followed(cell, shared)
        if axes and all(axes.get(value) == 0 for value in cell.results) and _are_alike(cell, axes):
            return axes
    return None


def rows_meet(cell: Cell) -> bool:
    """Whether what one row steps through or carries may reach another."""
    axes = _followed(cell, {}, repeats=not isinstance(cell.batch, int))  # a size may equal a fixed batch by chance
    return axes is None or any(axes.get(value, 0) != 0 for value in cell.results)


def _followed(cell: Cell, shared: RowAxes, repeats: bool = True) -> RowAxes | None:
    """Follows the rows from the sequences, the states and the `shared` inputs, unless they come to meet.

    With `repeats`, whatever is expanded to the size of the batch has rows too.
    """
    axes = dict.fromkeys((*cell.sequences, *(state.before for state in cell.states)), 0) | {**shared}
    try:
        for node in cell.nodes():
            if not repeats and axes.keys().isdisjoint(node.op.operands):
                continue
            if (axis := _axis(node, axes, cell.batch)) is not None:
                op = node.op
                axes |= zip(node.results, op.result_axes(len(node.types)) if isinstance(op, AlongTime) else [axis])
    except _Mixed:
        return None
    return axes


def _are_alike(cell: Cell, axes: RowAxes) -> bool:
    """Whether no row meets its own part of a value that has no rows, such as a weight."""
    for node in (node for node in cell.nodes() if Value(node) in axes and not axes.keys().isdisjoint(node.op.operands)):
        for position, value in enumerate(node.op.operands):
            along = (n for k, n in enumerate(value.shape) if node.op.mapped_axis(position, k) == axes[Value(node)])
            if value not in axes and any(size != 1 for size in along):
                return False
    return True


def with_batch(cell: Cell, batch: Size) -> Cell:
    """The copy, for another size of batch, of a cell whose rows are independent."""
    if batch == cell.batch:
        return cell
    axes, graph, moved = row_axes(cell), Graph(cell.graph.name), dict[Value, Value]()
    assert axes is not None

    def resized(value: Value) -> tuple[Size, ...]:
        if value not in axes:
            return value.shape
        return with_item(value.shape, axes[value], batch * (exact_quotient(value.shape[axes[value]], cell.batch) or 0))

    for node in cell.pruned().graph:
        op, result = replace_leaves(node.op, Value, moved.__getitem__), Value(node)
        types = tuple(replace(value.type, shape=resized(value)) for value in node.results)
        match op if result in axes else None:
            case Input(label):
                op = Input(label, types[0])
            case Reshape(input):
                op = Reshape(input, types[0].shape)
            case Expand(input, size) if size[axes[result]] != -1:
                op = Expand(input, with_item(size, axes[result], types[0].shape[axes[result]]))
            case AlongTime() as layer:
                op = replace_leaves(op, Cell, lambda inner: with_batch(inner, types[0].shape[layer.time_major[1]]))  # noqa: B023
        moved |= zip(node.results, keep(graph, op, replace(node, types=types)))
    return cell.moved_to(graph, moved).pruned()


def sizes_beside_batch(cell: Cell) -> tuple[Size, ...]:
    """The symbolic sizes that a cell has for any other reason than to count its rows."""
    return cell.sizes if row_axes(cell) is None else with_batch(cell, 1).sizes


def checks_indices(node: Node) -> bool:
    """Whether a node fails on an index that is out of range."""
    return isinstance(node.op, PutAlongDim) or (isinstance(node.op, TakeAlongDim) and node.op.check)


def masking_indices(cell: Cell) -> Cell:
    """The cell with a last sequence of booleans. Where that is false, each index that it checks becomes 0."""
    axes, own = row_axes(cell) or {}, cell.pruned()
    real = own.add_input(TensorType(DType.BOOL, (cell.batch,)), cell.outputs[0].node.span)

    def masked(builder: Builder, op: Op, node: Node) -> Value | None:
        if not (isinstance(op, TakeAlongDim | PutAlongDim) and checks_indices(node)):
            return None
        if (axis := axes.get(node.op.operands[1])) is None:
            return None
        shape = op.indices.shape
        rows = (*shape[:axis], cell.batch, exact_quotient(shape[axis], cell.batch) or 0, *shape[axis + 1 :])
        kept = apply(
            builder, "where", along_axis(builder, real, axis, len(rows)), reshaped(builder, op.indices, rows), 0
        )
        return builder.emit(replace(op, indices=reshaped(builder, kept, shape)))

    return replace(own, sequences=(*cell.sequences, real)).pruned().rewritten(masked)


def _keeps_first_axis(op: Op, value: Value) -> bool:
    return all(op.mapped_axis(position, 0) == 0 for position, each in enumerate(op.operands) if each == value)


def _axis(node: Node, axes: RowAxes, batch: Size) -> int | None:
    """Where the rows lie in a node's first result, if it has any."""
    op, shape = node.op, node.types[0].shape
    varying = [(position, value) for position, value in enumerate(op.operands) if value in axes]
    if not varying:
        is_repeated = (
            isinstance(op, Expand) and batch in op.size and (not isinstance(batch, int) or op.size[0] == batch)
        )
        return op.size.index(batch) if is_repeated and isinstance(op, Expand) else None
    if isinstance(op, Reshape):
        outer = product(op.input.shape[: axes[op.input]])
        for axis, size in enumerate(shape):
            if product(shape[:axis]) == outer and exact_quotient(size, batch) is not None:
                return axis
        raise _Mixed
    target, *others = {op.mapped_axis(position, axes[value]) for position, value in varying}
    if target is None or others or any(value.shape[axes[value]] != shape[target] for _, value in varying):
        raise _Mixed
    return target
