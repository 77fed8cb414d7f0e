"""The push graph of one row at fixed sizes, with the counts that vary as tensors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from cgraph.compiler.derived.specializing import resized
from cgraph.compiler.ir.graph import Builder, Graph, Input, Node, Op, Value
from cgraph.compiler.ir.rewrite import keep
from cgraph.compiler.ir.sizes import Dims, Size, Symbolic, symbols
from cgraph.compiler.ir.trees import replace_leaves
from cgraph.compiler.ir.types import DType, TensorType, as_element
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.filling import Expand, Full
from cgraph.compiler.ops.indexing import Arange, TakeAlongDim, as_tensor
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.scattering import PutAlongDim
from cgraph.compiler.ops.shape import Slice, along_axis, reshaped
from cgraph.compiler.ops.splice import RaggedSplice, Splice
from cgraph.compiler.pools.positions import FRAMES, Count, Envelope
from cgraph.compiler.recurrence.along_time import AlongTime
from cgraph.compiler.streams.push_graph import PushGraph
from cgraph.grammar.text import START


class PaddedGraph(NamedTuple):
    """The graph of one row's push.

    Its inputs are the chunks if there are frames, the states, and the `counts`. Its outputs are those of the program's
    that can have frames, under their numbers, and unless it is the flush the next states, under their names.

    padded: as in a `PoolGraph`.
    """

    graph: Graph
    counts: Sequence[Count]
    padded: dict[int, tuple[int, int]]


def pad_push_graph(push_graph: PushGraph, envelope: Envelope, dims: Dims) -> PaddedGraph:
    """The graph for the pushes of an envelope."""
    return _Padder(push_graph, envelope, dims).run()


class _Padder:
    """Walks the push graph in order, and records what each of its values becomes."""

    def __init__(self, push_graph: PushGraph, envelope: Envelope, dims: Dims) -> None:
        self._push_graph, self._envelope, self._dims = push_graph, envelope, dims
        self._sizes = {**dims, **envelope.positions.sizes(envelope)}
        self._graph = Graph(push_graph.graph.name)
        self._builder = builder = Builder(self._graph, START)
        self._values: dict[Value, Value] = {}
        self._counts: dict[Count, Value] = {}
        has_frames = envelope.samples[:, envelope.positions.names.index(FRAMES)].any()
        for name, value in push_graph.graph.inputs.items():
            op = resized(value.node.op, self._sizes)
            assert isinstance(op, Input)
            is_empty = name in push_graph.chunks and not has_frames
            self._values[value] = self._zeros(op.type) if is_empty else builder.emit(op)

    def run(self) -> PaddedGraph:
        push_graph, graph, padded = self._push_graph, self._graph, {}
        for node in push_graph.graph:
            if not isinstance(node.op, Input):
                self._builder = Builder(graph, node.span)
                self._values |= zip(node.results, self._visit(node), strict=True)
        outputs = [*push_graph.graph.outputs.values()]
        for number, (value, axis, is_whole) in enumerate(zip(outputs, push_graph.output_axes, push_graph.unstreamed)):
            result, count = self._values[value], self._count(value.shape[axis])
            if count != 0:
                graph.outputs[str(number)] = reshaped(Builder(graph, value.node.span), result, result.shape[is_whole:])
                if count != result.shape[axis]:
                    column = self._column(self._counted(value.shape[axis]))
                    padded[number] = axis, [*self._counts.values()].index(column)
        if not self._envelope.is_ending:
            names = [*push_graph.graph.inputs][len(push_graph.chunks) :]
            graph.outputs.update(zip(names, map(self._values.__getitem__, outputs[len(push_graph.output_axes) :])))
        return PaddedGraph(graph, [*self._counts], padded)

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
            count = self._count(was.shape[op.dim]) if self._is_count(was.shape[op.dim]) else piece.shape[op.dim]
            if isinstance(count, Value):
                pieces.append(piece)
                counts.append(reshaped(builder, count, ones))
            elif count != 0:
                whole = count == piece.shape[op.dim]
                pieces.append(piece if whole else builder.emit(Slice(piece, op.dim, 0, count)))
                counts.append(None)
        if not pieces or op.length == 0:
            return self._zeros(type, op.value)
        first = self._count(old.start) if self._is_count(old.start) else op.start
        start, shift = (0, reshaped(builder, first, ones)) if isinstance(first, Value) else (first, None)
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
        return op.with_lengths(builder, apply(builder, "minimum", op.lengths, lengths) if op.lengths else lengths)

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

    def _is_count(self, size: Size) -> bool:
        return self._envelope.count(resized(size, self._dims)) is not None

    def _counted(self, size: Size) -> Count:
        count = self._envelope.count(resized(size, self._dims))
        assert count, f"`{size}` is no sum of counts"
        return count

    def _count(self, size: Size) -> Value | int:
        """What a size really is in a row: a tensor of one element, unless it is the same in every push."""
        count = self._counted(size)
        return self._column(count) if any(count.weights) else count.same

    def _column(self, count: Count) -> Value:
        if count not in self._counts:
            self._counts[count] = self._builder.emit(Input(f"count {len(self._counts)}", TensorType(DType.I32, (1,))))
        return self._counts[count]

    def _zeros(self, type: TensorType, value: float = 0) -> Value:
        scalar = self._builder.emit(Full((), as_element(value, type.dtype), type.dtype))
        return self._builder.emit(Expand(scalar, type.shape))


def _counts(start: Size, end: Size) -> bool:
    """Whether the end of a range, from `start` on, is one element that depends on the counts of a push."""
    return end == start + 1 and any(name.startswith("#") for name in symbols(start))
