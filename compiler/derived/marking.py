"""Gives each row of a batch a length of its own.

Each row is to be what the program gives for that row alone. So the batch is first fixed at 1, and the dimension is
replaced everywhere by the row's length. Batching that program then brings the batch back.
"""

import functools
from collections.abc import Iterator

from cgraph.compiler.derived.batching import batch_along
from cgraph.compiler.derived.specializing import specialize
from cgraph.compiler.derived.writing import live_nodes
from cgraph.compiler.ir.graph import Builder, Graph, Input, Node, Op, Value
from cgraph.compiler.ir.rewrite import keep
from cgraph.compiler.ir.sizes import Dims, Size, is_ragged, ragged_symbols, symbol, symbols
from cgraph.compiler.ir.trees import as_padded, replace_leaves, symbols_in
from cgraph.compiler.ir.types import DType, TensorType
from cgraph.compiler.ops.branching import Cond
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.filling import Expand, Full
from cgraph.compiler.ops.indexing import Arange, TakeAlongDim
from cgraph.compiler.ops.padding import pad_axis
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.scattering import PutAlongDim
from cgraph.compiler.ops.sequences import LengthsOf, Pack, Unpack, WithLengths
from cgraph.compiler.ops.shape import Reshape, Slice, reshaped
from cgraph.compiler.recurrence.along_time import AlongTime
from cgraph.grammar.diagnostics import Code, Mistake, quoted
from cgraph.grammar.text import START

LENGTHS = "lengths"
"""The name of the new input."""
_OWN = "own length"  # the ragged symbol, which no program can have


def synonyms(graph: Graph, preferred: list[str]) -> dict[str, Size]:
    """For each dimension that the conditions make equal to others, the one of them to use.

    An ONNX file that names no axis has a dimension for each.
    """
    order = [*preferred, *graph.symbols()]
    groups = {name: {name} for name in graph.symbols() if name not in graph.measured}
    for slack, exact in graph.conditions:
        names = sorted(symbols(slack))
        if exact and len(names) == 2 and groups.keys() >= {*names}:
            difference = symbol(names[0]) - symbol(names[1])
            if slack in (difference, -difference):
                groups |= dict.fromkeys(joined := groups[names[0]] | groups[names[1]], joined)
    return {name: symbol(min(group, key=order.index)) for name, group in groups.items()}


def expect_no_lengths(graph: Graph, dim: str) -> None:
    """Refuses a program that takes lengths along `dim` already."""
    for node in live_nodes(graph):
        has_lengths = isinstance(node.op, WithLengths | Pack) or (isinstance(node.op, AlongTime) and node.op.lengths)
        if isinstance(node.op, Unpack) or (has_lengths and dim in symbols_in(as_padded(_worked_size(node.op)))):
            message = f"`{node.op.name}` gives this model lengths already"
            raise Mistake(Code.LENGTHS, message, "pass the lengths that it takes", node.span)


def mixing(graph: Graph, batch: str) -> Node | None:
    """The first operation that works along the dimension `batch` of a tensor that comes from the inputs, if any."""
    varying = {value.node for value in graph.inputs.values()}
    for node in live_nodes(graph):
        for position, operand in ((k, each) for k, each in enumerate(node.op.operands) if each.node in varying):
            varying.add(node)
            axes = (axis for axis, size in enumerate(operand.shape) if batch in symbols(size))
            is_move = isinstance(node.op, Reshape | WithLengths | LengthsOf | Cond)
            if not is_move and any(node.op.mapped_axis(position, axis) is None for axis in axes):
                return node
    return None


def expect_runs_alone(graph: Graph, alone: Dims, code: Code) -> None:
    """Refuses a program whose conditions rule out `alone`, the sizes of a single row."""
    if unmet := next((each for each in graph.conditions.values() if each.fails(alone)), None):
        raise Mistake(code, f"a row cannot run alone: {unmet.message}", span=unmet.span)


def mark(graph: Graph, dim: str, batch: str | None) -> Graph:
    """The graph with an input of lengths along `dim`, one for each index of `batch`, or else for a single row.

    Raises a located `Mistake` if the rows cannot be told apart.
    """
    inputs, outputs = dict(row_axes(graph, batch, "input")), dict(row_axes(graph, batch, "output"))
    alone = {batch: 1} if batch else {}
    expect_runs_alone(graph, alone, Code.LENGTHS)
    length = symbol(_OWN, symbol(dim))
    marked = _Marker(specialize(graph, {**alone, dim: length}, {}), length, inputs).run()
    if not batch:
        return marked
    outputs |= {name: 0 for name in marked.outputs if name not in graph.outputs}
    return batch_along(marked, symbol(batch), {**inputs, LENGTHS: 0}, outputs)


def _worked_size(op: Op) -> object:
    """The sizes of the axes to which an operation applies its lengths."""
    if isinstance(op, AlongTime):
        return op.stepped[0].shape[op.time_major[0]]
    return op.size if isinstance(op, WithLengths) else op.operands[0].shape[:2]


def row_axes(graph: Graph, batch: str | None, side: str) -> Iterator[tuple[str, int]]:
    """The axis that counts the rows, for each input or each output that has one."""
    for name, value in (graph.inputs if side == "input" else graph.outputs).items():
        axes = [axis for axis, size in enumerate(value.shape) if batch in symbols(size)]
        if batch and axes and [value.shape[axis] for axis in axes] != [symbol(batch)]:
            message = f"the {side} `{name}`, {value.type}, does not have its rows on one axis of the size `{batch}`"
            help = f"fix `{batch}` at 1 with `specialize`, and give the model a new batch with `batched`"
            raise Mistake(Code.LENGTHS, message, help, value.node.span)
        yield from ((name, axis) for axis in axes)


class _Marker:
    """Marks the inputs of a program for one row, whose sizes are in terms of the row's `length` already.

    A tensor that is made to that length, as by `arange`, has a ragged size but no row that it belongs to. Before
    anything works along it, it is combined with a marked tensor, which ties it to the row.

    `rows` has the axis of the batch in those inputs that had one.
    """

    def __init__(self, source: Graph, length: Size, rows: dict[str, int]) -> None:
        self._source, self._length, self._rows = source, length, rows
        self._graph = Graph(source.name)
        self._builder = Builder(self._graph, START)
        self._values: dict[Value, Value] = {}
        for value in source.inputs.values():
            self._values[value] = Builder(self._graph, value.node.span).emit(as_padded(value.node.op))
        self._lengths = self._builder.emit(Input(LENGTHS, TensorType(DType.I32, (1,))))
        self._tied: set[Value] = set()  # the source's values that are tied to the row

    def run(self) -> Graph:
        source, graph, builder = self._source, self._graph, self._builder
        inputs = [*source.inputs.values()]
        for value in inputs:
            builder.span = value.node.span
            self._values[value] = self._marked(value, self._values[value])
        if not self._tied:
            _ = self._row  # a ragged size can be written only after a mark
        for node in source:
            builder.span, first = node.span, Value(node)
            results = [reshaped(builder, self._values[first], first.shape)] if first in inputs else self._visit(node)
            self._values |= zip(node.results, results)
        counts = {}
        for name, value in source.outputs.items():
            builder.span, axes = value.node.span, self._marked_axes(value)
            graph.outputs[name] = self._tie(value)
            if len({value.shape[axis] for axis in axes}) > 1:
                message = f"the output `{name}` has marked axes of different sizes, and so no single length"
                raise Mistake(Code.LENGTHS, message, "mark the inputs in the program itself", builder.span)
            if axes:
                counts[f"{name}_{LENGTHS}"] = builder.emit(LengthsOf(graph.outputs[name], axes[0], self._lengths.type))
        if taken := [name for name in counts if name in graph.outputs]:
            message = f"the model has an output {quoted(taken)} already"
            raise Mistake(Code.DUPLICATE, message, "rename it in the program", source.outputs[taken[0]].node.span)
        graph.outputs.update(counts)
        graph.conditions, graph.measured = source.conditions, source.measured
        graph.named = {
            name: [self._values[v] for v in each if v in self._values] for name, each in source.named.items()
        }
        return graph

    def _marked_axes(self, value: Value) -> list[int]:
        return [axis for axis, size in enumerate(value.shape) if _OWN in ragged_symbols(size)]

    def _marked(self, value: Value, padded: Value) -> Value:
        """Marks an input, unless it has no axis for the row, or a size such as `T // 4`."""
        op = value.node.op
        assert isinstance(op, Input)
        axes, row = self._marked_axes(value), self._rows.get(op.label)
        if not self._rows and 1 in value.shape:
            row = value.shape.index(1)
        if row is None or any(value.shape[axis] != self._length for axis in axes):
            return padded
        for axis in axes:
            self._tied.add(value)
            padded = self._builder.emit(WithLengths(padded, self._lengths, axis, row, self._length))
        return padded

    def _visit(self, node: Node) -> tuple[Value, ...]:
        op = node.op
        match op:
            case Slice(Value(Node(Arange(end, dtype))), 0, self._length, None, 1) if end == self._length + 1:
                return (converted(self._builder, self._lengths, dtype),)  # that is how a size becomes a tensor
        is_prefix = isinstance(op, Slice) and not is_ragged(op.extent()[0])
        for position, operand in enumerate(op.operands if not (is_prefix or isinstance(op, Reshape)) else ()):
            is_index = isinstance(op, TakeAlongDim | PutAlongDim) and position == 1  # only real ones are checked
            if is_index or any(op.mapped_axis(position, axis) is None for axis in self._marked_axes(operand)):
                self._tie(operand)
        if any(each in self._tied and self._marked_axes(each) for each in op.operands):
            self._tied.update(value for value in node.results if self._marked_axes(value))
        return keep(self._graph, replace_leaves(op, Value, self._values.__getitem__), node)

    def _tie(self, value: Value) -> Value:
        """A value that is tied to the row if it has a marked axis. Later users get it too."""
        if (axes := self._marked_axes(value)) and value not in self._tied:
            self._tied.add(value)
            builder, size = self._builder, value.shape[axes[0]]
            real = pad_axis(builder, self._row, 1, 0, size - self._length, True)
            real = reshaped(builder, real, (size, *[1] * (value.rank - axes[0] - 1)))
            self._values[value] = apply(builder, "where", real, self._values[value], False)
        return self._values[value]

    @functools.cached_property
    def _row(self) -> Value:
        """A marked `[1, length]` that is true throughout."""
        true = self._builder.emit(Expand(self._builder.emit(Full((), True, DType.BOOL)), as_padded((1, self._length))))
        return self._builder.emit(WithLengths(true, self._lengths, 1, 0, self._length))
