"""The push graph of one row at fixed sizes, with the counts that vary as tensors."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cgraph.compiler.derived.specializing import resized
from cgraph.compiler.ir.graph import Builder, Graph, Input, Node, Op, Value, Weight
from cgraph.compiler.ir.initializers import default_for_weight
from cgraph.compiler.ir.sizes import Dims, Size, Symbolic, symbols
from cgraph.compiler.ir.trees import replace_leaves
from cgraph.compiler.ir.types import Array, DType, TensorType, as_element
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.filling import Expand, Full
from cgraph.compiler.ops.indexing import Arange, TakeAlongDim, as_tensor
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.scattering import PutAlongDim
from cgraph.compiler.ops.shape import Slice, along_axis, reshaped
from cgraph.compiler.ops.splice import RaggedSplice, Splice
from cgraph.compiler.passes.rewrite import keep
from cgraph.compiler.pools.positions import FRAMES, Envelope
from cgraph.compiler.recurrence.along_time import AlongTime
from cgraph.compiler.streams.push_graph import PushGraph
from cgraph.grammar.text import START

POSITION = "index and end"
"""The name of the input that says where a row's push starts and ends. No program can have it."""


def pad_push_graph(push_graph: PushGraph, envelope: Envelope, dims: Dims) -> tuple[Graph, dict[str, Array]]:
    """The graph for the pushes of an envelope, and the arrays of the weights that it adds.

    Its inputs are the chunks if there are frames, the `POSITION`, and the states. Its outputs are those of the
    program's that can have frames, under their numbers, and unless it is the flush the next states, under their names.
    """
    columns: list[Array] = []
    _Padder(push_graph, envelope, dims, columns, 1 << 30).run()  # only to find out which counts it needs
    graph = _Padder(push_graph, envelope, dims, columns, len(columns)).run()
    weights = np.array(columns, np.int64).reshape(len(columns), len(envelope.positions.names)).T
    return graph, {"marks before": envelope.before @ weights, "marks after": envelope.after @ weights}


class _Padder:
    """Walks the push graph in order, and records what each of its values becomes.

    A row has `width` counts that vary. Each is a sum of marks, with one of the `columns` as its weights.
    """

    def __init__(self, push_graph: PushGraph, envelope: Envelope, dims: Dims, columns: list[Array], width: int) -> None:
        self._push_graph, self._envelope, self._dims, self._columns = push_graph, envelope, dims, columns
        self._sizes = {**dims, **envelope.positions.sizes(envelope)}
        self._graph = Graph(push_graph.graph.name)
        self._builder = builder = Builder(self._graph, START)
        self._values: dict[Value, Value] = {}
        inputs, chunks = push_graph.graph.inputs, push_graph.chunks
        has_frames = envelope.samples[:, envelope.positions.names.index(FRAMES)].any()
        for name in chunks:
            op = resized(inputs[name].node.op, self._sizes)
            assert isinstance(op, Input)
            self._values[inputs[name]] = builder.emit(op) if has_frames else self._zeros(op.type)
        position = builder.emit(Input(POSITION, TensorType(DType.I32, (2, 1))))
        for value in (value for name, value in inputs.items() if name not in chunks):
            self._values[value] = builder.emit(resized(value.node.op, self._sizes))
        marks = []
        for k, (name, table) in enumerate([("marks before", envelope.before), ("marks after", envelope.after)]):
            type = TensorType(DType.I64, (len(table), width))
            weight = keep(self._graph, op := Weight(name, type, default_for_weight(type)), Node(op, (type,), START))[0]
            marks.append(
                builder.emit(TakeAlongDim(weight, builder.emit(Slice(position, 0, k, k + 1)), 0, False, False))
            )
        self._counts = converted(builder, apply(builder, "sub", marks[1], marks[0]), DType.I32)

    def run(self) -> Graph:
        push_graph, graph = self._push_graph, self._graph
        for node in push_graph.graph:
            if not isinstance(node.op, Input):
                self._builder = Builder(graph, node.span)
                self._values |= zip(node.results, self._visit(node), strict=True)
        outputs = [*push_graph.graph.outputs.values()]
        for number, (value, axis) in enumerate(zip(outputs, push_graph.output_axes)):
            if self._count(value.shape[axis]) != 0:
                self._builder = Builder(graph, value.node.span)
                padded = self._zeroed(self._values[value], value.shape[axis], axis, 1)
                is_whole = push_graph.unstreamed[number]
                graph.outputs[str(number)] = reshaped(self._builder, padded, padded.shape[is_whole:])
        if not self._envelope.is_ending:
            names = [*push_graph.graph.inputs][len(push_graph.chunks) :]
            graph.outputs.update(zip(names, map(self._values.__getitem__, outputs[len(push_graph.output_axes) :])))
        return graph

    def _visit(self, node: Node) -> Sequence[Value]:
        builder, old = self._builder, node.op
        op, types = resized((replace_leaves(old, Value, self._values.__getitem__), node.types), self._sizes)
        match old, op:
            case Slice(Value(Node(Arange(end, dtype))), 0, Symbolic() as start, None, 1), _ if _counts(start, end):
                count = self._count(start)  # that is how a size becomes a tensor
                tensor = count if isinstance(count, Value) else as_tensor(builder, count, dtype, {})
                if isinstance(tensor, int):
                    tensor = builder.emit(Expand(builder.emit(Full((), tensor, dtype)), (1,)))
                return [converted(builder, tensor, dtype)]
            case Splice(), Splice():
                return [self._splice(old, op, types[0])]
            case AlongTime(), AlongTime():
                op = self._with_lengths(op, old.stepped[0].shape[old.time_major[0]])
            case _, TakeAlongDim() | PutAlongDim() if frames := self._push_graph.indexed.get(node):
                op = replace(op, indices=self._zeroed(op.indices, frames.rate.count, frames.axis, frames.outer))
        return keep(self._graph, op, replace(node, types=types))

    def _splice(self, old: Splice, op: Splice, type: TensorType) -> Value:
        """A splice of what is real in each piece. A recurrent layer's final states always are."""
        builder, pieces, counts = self._builder, list[Value](), list[Value | None]()
        ones = (1,) * len(type.shape)
        for was, piece in zip(old.pieces, op.pieces):
            count = self._count(was.shape[op.dim]) if self._split(was.shape[op.dim]) else piece.shape[op.dim]
            if isinstance(count, Value):
                pieces.append(piece)
                counts.append(reshaped(builder, count, ones))
            elif count != 0:
                whole = count == piece.shape[op.dim]
                pieces.append(piece if whole else builder.emit(Slice(piece, op.dim, 0, count)))
                counts.append(None)
        if not pieces or op.length == 0:
            return self._zeros(type, op.value)
        start, weights = self._split(old.start) or (op.start, None)
        shift = None if weights is None else reshaped(builder, self._column(weights), ones)
        op = replace(op, pieces=tuple(pieces), start=start)
        # A window of padded length may also reach further than a reflection does.
        if shift or any(counts) or op.mode != "constant":
            op = RaggedSplice(op.pieces, op.dim, start, op.length, op.mode, op.value, shift, tuple(counts))
        return builder.emit(op)

    def _with_lengths(self, op: AlongTime, steps: Size) -> Op:
        """A recurrent layer that stops at the row's last real step."""
        if not isinstance(count := self._count(steps), Value):
            return op
        builder = self._builder
        lengths = builder.emit(Expand(count, (op.stepped[0].shape[op.time_major[1]],)))
        return replace(op, lengths=apply(builder, "minimum", op.lengths, lengths) if op.lengths else lengths)  # type: ignore[call-arg]

    def _zeroed(self, value: Value, frames: Size, axis: int, outer: Size) -> Value:
        """A tensor with zeros past the row's real `frames`. They lie along `axis`, so many times over as `outer`."""
        builder, count = self._builder, self._count(frames)
        most, outer = resized((frames, outer), self._sizes)
        if count == most:
            return value
        places = builder.emit(Expand(builder.emit(Arange(most, DType.I32)), (outer, -1)))
        places = along_axis(builder, reshaped(builder, places, (outer * most,)), axis, value.rank)
        limit = count if isinstance(count, Value) else as_tensor(builder, count, DType.I32, {})
        return apply(builder, "where", apply(builder, "lt", places, limit), value, as_element(0, value.dtype))

    def _split(self, size: Size) -> tuple[Size, Array | None] | None:
        return self._envelope.split(resized(size, self._dims))

    def _count(self, size: Size) -> Value | Size:
        """What a size really is in a row: a tensor of one element, unless it is the same in every push."""
        split = self._split(size)
        assert split, f"`{size}` is no sum of counts"
        same, weights = split
        if weights is None:
            return same
        column, rest = self._column(weights), as_tensor(self._builder, same, DType.I32, {})
        return column if rest == 0 else apply(self._builder, "add", column, rest)

    def _column(self, weights: Array) -> Value:
        known = [k for k, column in enumerate(self._columns) if np.array_equal(column, weights)]
        if not known:
            self._columns.append(weights)
        k = known[0] if known else len(self._columns) - 1
        return reshaped(self._builder, self._builder.emit(Slice(self._counts, 1, k, k + 1)), (1,))

    def _zeros(self, type: TensorType, value: float = 0) -> Value:
        scalar = self._builder.emit(Full((), as_element(value, type.dtype), type.dtype))
        return self._builder.emit(Expand(scalar, type.shape))


def _counts(start: Size, end: Size) -> bool:
    """Whether the end of a range, from `start` on, is one element that depends on the counts of a push."""
    return end == start + 1 and any(name.startswith("#") for name in symbols(start))
