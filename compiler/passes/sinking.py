"""Sinks work out of a cell's loop: what only its outputs need is done afterwards, for all steps at once."""

from dataclasses import replace

from cgraph.compiler.batching.batcher import Batcher
from cgraph.compiler.batching.batches import BatchBuilder, Tensor
from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.graph import Builder, Graph, Input, Node, Op, Value
from cgraph.compiler.ir.rewrite import rewrite
from cgraph.compiler.ir.traits import Elementwise, Move
from cgraph.compiler.ir.types import DType, TensorType
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.shape import Cat, Slice, permuted, reshaped
from cgraph.compiler.recurrence.in_f32 import WidenedGraph
from cgraph.compiler.recurrence.scan import Scan


def sink_outputs(graph: Graph) -> Graph:
    """Moves after each cell its layers, norms and reductions that no state depends on, with all that follows them.

    Pointwise work alone stays, since it costs less in the loop than its own trip through memory would.
    """

    def sink(builder: Builder, op: Op, node: Node) -> tuple[Value, ...] | None:
        return _Sinker(builder, op, sunk).run() if isinstance(op, Scan) and (sunk := _sinkable(op.cell)) else None

    return rewrite(graph, sink)


def _sinkable(cell: Cell) -> set[Node]:
    """The nodes to move. Each value that they read of the loop has to have the batch as its first axis."""
    free = cell.stateful().intersection(cell.nodes()).difference(cell.graph.needed_for(s.after for s in cell.states))
    heavy = (node for node in free if not isinstance(node.op, Elementwise | Move | Input))
    sunk = cell.following(*(value for node in heavy for value in node.results)) & free
    stateful = cell.stateful()
    while late := {
        value.node
        for node in sunk
        for value in node.op.operands
        if value.node in stateful - sunk and (value.shape[:1] != (cell.batch,) or value.rank < 2)
    }:
        if not late <= free or any(isinstance(node.op, Input) for node in late):
            return set()
        sunk |= late
    return sunk


class _Sinker:
    """Emits a layer without the `sunk` nodes, and then those.

    They first become a graph of their own, whose inputs are `_sources` in the cell, each in some type.
    """

    def __init__(self, builder: Builder, scan: Scan, sunk: set[Node]) -> None:
        self._builder, self._scan, self._graph = builder, scan, Graph(scan.name)
        self._cell = cell = scan.cell.pruned()
        self._kept = cell.stateful() - sunk
        self._sources: dict[Value, tuple[Value, DType]] = {}
        self._late = [value for value in cell.outputs if value.node in sunk]
        needed = cell.graph.needed_for(self._late, past=lambda node: node not in self._kept)
        nodes = (node for node in needed if node not in self._kept and not isinstance(node.op, Input))
        after = WidenedGraph(self._graph, nodes, self._source)
        self._results = [after.read(value, False) for value in self._late]

    def run(self) -> tuple[Value, ...]:
        builder, scan, cell = self._builder, self._scan, self._cell
        early = [value for value in cell.outputs if value not in self._late]
        shown = {input: self._shown(*source) for input, source in self._sources.items() if source[0].node in self._kept}
        outputs = (*dict.fromkeys((*early, *shown.values())),)
        results = builder.emit_all(replace(scan, cell=replace(cell, outputs=outputs).pruned()))
        sequences = dict(zip(outputs, results))
        given = {input: sequences[value] for input, value in shown.items()}
        directions = zip(*(self._direction(given, direction) for direction in range(scan.directions)))
        for value, parts in zip(self._late, directions):
            sequence = builder.emit(Cat(parts, 2)) if len(parts) > 1 else parts[0]
            if scan.lengths:
                real = scan.real_steps(builder, scan.lengths)
                real = reshaped(builder, real, (*real.shape, *[1] * (sequence.rank - 2)))
                sequence = apply(builder, "where", real, sequence, False)
            sequences[value] = sequence
        return *map(sequences.__getitem__, cell.outputs), *results[len(outputs) :]

    def _source(self, value: Value, dtype: DType) -> Value:
        """An input for a value of the cell. The loop gives one in the type that is wanted."""
        dtype = dtype if value.node in self._kept else value.dtype
        input = Builder(self._graph, value.node.span).emit(
            Input(str(len(self._sources)), TensorType(dtype, value.shape))
        )
        self._sources[input] = value, dtype
        return input

    def _shown(self, value: Value, dtype: DType) -> Value:
        return converted(Builder(self._cell.graph, value.node.span), value, dtype)

    def _direction(self, given: dict[Value, Value], direction: int) -> list[Value]:
        """Emits the sunk work of one direction, from the sequences that the loop has `given`."""
        scan, cell = self._scan, self._cell
        builder = BatchBuilder(self._builder.graph, scan.sequences[0].shape[scan.time_major[0]], ())
        builder.span = self._builder.span
        outer = dict(zip((*cell.sequences, *cell.shared), (*scan.sequences, *scan.shared)))
        outer |= scan.own_weights(direction)

        def tensor(input: Value) -> Tensor:
            source = self._sources[input][0]
            if input not in given and source not in cell.sequences:
                return outer[source]
            sequence = given.get(input) or outer[source]
            if input in given and scan.bidirectional:
                sequence = builder.emit(
                    Slice(sequence, 2, direction * input.shape[1], (direction + 1) * input.shape[1])
                )
            return builder.batched(permuted(builder, sequence, scan.swapping(sequence.rank)), input.shape, None)

        batcher = Batcher(builder, {input: tensor(input) for input in self._sources})
        for node in (node for node in self._graph.needed_for(self._results) if not isinstance(node.op, Input)):
            builder.span = node.span
            batcher.visit(node)
        return [permuted(builder, batcher.along(each, None), scan.swapping(each.rank + 1)) for each in self._results]
