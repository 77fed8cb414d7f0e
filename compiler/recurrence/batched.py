"""The rules that batch recurrent layers. The new rows are folded into a layer's own batch."""

from collections.abc import Sequence
from dataclasses import replace

from cgraph.compiler.batching.batcher import Batcher
from cgraph.compiler.batching.batches import BatchBuilder, Batched, Tensor
from cgraph.compiler.batching.rules import Results, Work, rule
from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.graph import Builder, Graph, Input, Node, Op, Value
from cgraph.compiler.ir.traits import Elementwise
from cgraph.compiler.ir.trees import replace_leaves, with_item
from cgraph.compiler.ir.types import TensorType
from cgraph.compiler.ops.filling import Expand
from cgraph.compiler.ops.shape import Cat, Slice
from cgraph.compiler.ops.training import Dropout
from cgraph.compiler.recurrence.builtin import builtin_cell
from cgraph.compiler.recurrence.recurrent import Recurrent
from cgraph.compiler.recurrence.scan import Scan


@rule(Recurrent)
def _recurrent(work: Work, op: Recurrent) -> Results:
    """A layer whose weights differ from row to row is batched as cells."""
    if work.varies(*op.weight, *op.bias):
        return work.expand(lambda builder: as_scans(builder, op, work.node.types))
    operands = [work.shared(v) if axis is None else work.along(v, axis) for v, axis in zip(op.operands, op.batch_axes)]
    return work.emit(op, operands, op.time_major[1], 1)


def as_scans(builder: Builder, op: Recurrent, types: Sequence[TensorType]) -> list[Value]:
    """Emits a built-in layer as a `Scan` for each of its layers, with results of these `types`."""
    sequence, count, finals = op.input, op.directions, list[Sequence[Value]]()
    for first in range(0, op.num_layers * count, count):
        if first and op.dropout:
            sequence = builder.emit(Dropout(sequence, op.dropout))
        step = TensorType(sequence.dtype, (sequence.shape[op.time_major[1]], sequence.shape[2]))
        cell = builtin_cell(op.cell, op.clip, step, op.parameters(first), builder.span)
        weights = tuple(
            value for which in range(first, first + count) for part in op.parameters(which) for value in part
        )
        initial = tuple(state and builder.emit(Slice(state, 0, first, first + count)) for state in op.initial)
        scan = Scan(cell, (sequence,), (), weights, initial, op.lengths, op.batch_first, op.bidirectional, op.reverse)
        own = [replace(type, shape=(count, *type.shape[1:])) for type in types[1:]]
        sequence, *final = _added(builder, scan, (types[0], *own))
        finals.append(final)
    return [sequence, *(builder.emit(Cat(each, 0)) if len(each) > 1 else each[0] for each in zip(*finals))]


def one_way_scans(builder: Builder, op: Scan, types: Sequence[TensorType]) -> list[Value]:
    """Emits a `Scan` for each direction, whose cell takes the weights as arguments. Unlike weights, those have rows."""
    cell, count = replace(op.cell, shared=(*op.cell.shared, *op.cell.weights), weights=()), op.sequence_results
    axes, ways = [2] * count + [0] * (len(types) - count), list[Sequence[Value]]()
    if op.bidirectional:
        types = [replace(t, shape=with_item(t.shape, axis, t.shape[axis] // 2)) for t, axis in zip(types, axes)]
    for way, reverse in enumerate(op.backwards):
        shared = (*op.shared, *op.own_weights(way).values())
        initial = tuple(state and builder.emit(Slice(state, 0, way, way + 1)) for state in op.initial)
        scan = Scan(cell, op.sequences, shared, (), initial, op.lengths, op.batch_first, reverse=reverse)
        ways.append(_added(builder, scan, types))
    return [builder.emit(Cat(each, axis)) if len(each) > 1 else each[0] for each, axis in zip(zip(*ways), axes)]


def _added(builder: Builder, scan: Scan, types: Sequence[TensorType]) -> Sequence[Value]:
    """Adds a layer whose types are known. In a stream they are not those of the shape rule, and a push may be empty."""
    builder.graph.add(node := Node(scan, tuple(types), builder.span))
    builder.nodes.append(node)
    return node.results


@rule(Scan)
def _scan(work: Work, op: Scan) -> Results:
    """Batches the cell too. A tensor that has a row for each of the layer's own is folded with them."""
    if work.varies(*op.weight):
        return work.expand(lambda builder: one_way_scans(builder, op, work.node.types))
    cell, batch = op.cell, op.time_major[1]
    axes: dict[Value, int | None] = dict.fromkeys((*cell.sequences, *(state.before for state in cell.states)), 0)
    for inner, value in zip(cell.shared, op.shared):
        if (axis := (op.row_axes or {}).get(inner)) is not None or work.varies(value):
            axes[inner] = axis

    def given(inner: Value, value: Value) -> Value:
        return work.along(value, axes[inner]) if inner in axes else work.shared(value)

    operands = [
        *(work.along(value, batch) for value in op.sequences),
        *map(given, cell.shared, op.shared),
        *map(work.shared, op.weight),
        *(work.along(state, 1) for state in op.initial if state),
        *(work.along(lengths, 0) for lengths in [op.lengths] if lengths),
    ]
    batched = replace(op, cell=_batched_cell(work, cell, axes))
    return work.emit(batched, operands, *op.result_axes(len(work.node.types)))


def _batched_cell(work: Work, cell: Cell, axes: dict[Value, int | None]) -> Cell:
    """The cell for all the rows, which lie along these axes of its inputs."""
    stepwise = cell.stepwise()
    by_row = cell.following(*axes) - stepwise

    def spread(builder: Builder, op: Op, node: Node) -> Value | None:
        """Repeats before the loop what a step would broadcast, or the rows could not stay folded."""
        if not (isinstance(op, Elementwise) and node in stepwise and node.types[0].shape[:1] == (cell.batch,)):
            return None
        rank, fixed = Value(node).rank, (new for new, old in zip(op.operands, node.op.operands) if old.node in by_row)
        short = {value for value in fixed if value.rank < rank or value.shape[0] != cell.batch}

        def repeated(value: Value) -> Value:
            size = (cell.batch, *[1] * (rank - 1 - value.rank), *[-1] * min(value.rank, rank - 1))
            return builder.emit(Expand(value, size)) if value in short else value

        return builder.emit(replace_leaves(op, Value, repeated)) if short else None

    cell = cell.pruned() if cell.batch == 1 else cell.pruned().rewritten(spread)
    builder, tensors = BatchBuilder(Graph(cell.graph.name), work.builder.rows, ()), dict[Value, Tensor]()
    batcher = Batcher(builder, tensors)
    for node in cell.graph:
        builder.span, value = node.span, Value(node)
        if isinstance(node.op, Input) and value in axes:
            type = TensorType(value.dtype, builder.shape(value.shape, axes[value]))
            tensors[value] = Batched(builder.emit(Input(node.op.label, type)), value.shape, axes[value])
        else:
            batcher.visit(node)
    known = {old: each.value if isinstance(each, Batched) else each for old, each in tensors.items()}
    batched = cell.moved_to(builder.graph, known)
    states = tuple(replace(new, after=batcher.along(old.after, 0)) for old, new in zip(cell.states, batched.states))
    return replace(batched, states=states, outputs=tuple(batcher.along(each, 0) for each in cell.outputs)).pruned()
