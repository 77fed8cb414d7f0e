"""Hoists the work that does not depend on a state out of a cell's loop, to be done once for the whole sequence.

Products of the same input become one, across gates and directions. Pointwise work stays in the loop unless hoisted work
needs it, since it costs less there than its own trip through memory would.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.graph import Builder, Graph, Input, Node, Op, Value
from cgraph.compiler.ir.sizes import Shape, Size, fixed
from cgraph.compiler.ir.traits import Elementwise
from cgraph.compiler.ir.trees import replace_leaves
from cgraph.compiler.ir.types import DType, TensorType
from cgraph.compiler.ops.dense import Linear
from cgraph.compiler.ops.padding import pad_axis
from cgraph.compiler.ops.shape import Cat, Slice
from cgraph.grammar.frozen import frozen

OCTET = 8
"""Widths are padded to a multiple of this, so that rows start on whole 16-byte vectors."""


@frozen
class Hoisted:
    """A cell, divided into the work before its loop and the work within it.

    before: the hoisted work. Its inputs are the whole sequences, the shared tensors, and each direction's weights in
        turn.
    loop: what is left of the cell's nodes.
    supplies: for each direction, the value of `before` for every other value that the loop reads, states aside. It has
        rank 3 if it changes with time.
    """

    before: Graph
    loop: list[Node]
    supplies: list[dict[Value, Value]]


def hoist(cell: Cell, steps: Size, directions: int, kept: Collection[Node] = (), rows: Size | None = None) -> Hoisted:
    """Divides a cell that runs for `steps` time steps in each of its directions.

    The nodes that are `kept` stay in the loop although they read no state, and their operands are supplied. If only
    part of the batch is to run, `rows` is its size.
    """
    stepwise = cell.stepwise()
    leaving = {node for node, worthwhile in hoistable(cell).items() if worthwhile and node not in kept}
    leaving |= {operand.node for node in kept for operand in node.op.operands}
    needed = cell.graph.needed_for(cell.results, past=lambda node: node not in leaving)
    loop = [node for node in needed if node not in leaving and not isinstance(node.op, Input)]
    supplied = [Value(node) for node in needed if node in leaving]
    hoister = _Hoister(cell, steps, cell.sequences[0].shape[0] if rows is None else rows, directions)
    moved = cell.graph.needed_for(supplied)
    for node in sorted(moved, key=stepwise.__contains__):
        if not isinstance(node.op, Input):
            hoister.move(node, node in stepwise, moved)
    return Hoisted(hoister.graph, loop, [{value: known[value] for value in supplied} for known in hoister.known])


def pad_to_octets(builder: Builder, value: Value, axis: int) -> Value:
    """Pads an axis with zeros to a multiple of `OCTET`."""
    return pad_axis(builder, value, axis, 0, -fixed(value.shape[axis]) % OCTET)


def hoistable(cell: Cell) -> dict[Node, bool]:
    """The nodes that read no state, and whether each should be hoisted for its own sake."""
    stepwise, found = cell.stepwise(), {value.node: True for value in cell.sequences}
    step_input_types = (cell.sequences[0].dtype, DType.BOOL)  # a resident kernel reads only these at each step
    for node in cell.graph:
        operands = [operand.node for operand in node.op.operands]
        if node not in stepwise:
            found[node] = True
        elif operands and all(operand in found for operand in operands):
            if isinstance(node.op, Slice):
                found[node] = found[operands[0]]
            elif isinstance(node.op, Elementwise):
                found[node] = any(
                    found[n] and n.types[0].dtype not in step_input_types for n in stepwise.intersection(operands)
                )
            elif not isinstance(node.op, Cat) or stepwise.issuperset(operands):  # `cat` cannot broadcast over time
                found[node] = not isinstance(node.op, Cat)
    return found


class _Hoister:
    """Builds the graph before the loop. For each direction, `known` maps the cell's values to that graph's."""

    def __init__(self, cell: Cell, steps: Size, batch: Size, directions: int) -> None:
        self.graph = Graph(cell.graph.name)
        self._emitted: dict[tuple[Op, str], Value] = {}
        common = {value: self._input(value, (steps, batch, *value.shape[1:])) for value in cell.sequences}
        common |= {value: self._input(value, value.shape) for value in cell.shared}
        self.known = [
            common | {value: self._input(value, value.shape) for value in cell.weights} for _ in range(directions)
        ]

    def move(self, node: Node, stepwise: bool, siblings: Sequence[Node]) -> None:
        """Emits a node for each direction: over all time steps at once, if it is `stepwise`."""
        builder = Builder(self.graph, node.span)
        for known in self.known:
            if Value(node) in known:
                continue
            op = replace_leaves(node.op, Value, known.__getitem__)
            if stepwise and isinstance(op, Linear) and not op.bias:
                self._multiply_together(builder, op.input, siblings)
                continue
            op = replace(op, dim=2) if stepwise and isinstance(op, Slice | Cat) else op
            key = op.identity
            known[Value(node)] = self._emitted[key] = self._emitted.get(key) or builder.emit(op)

    def _multiply_together(self, builder: Builder, input: Value, nodes: Sequence[Node]) -> None:
        """Emits every product of `input` among `nodes`, in all directions, as one, and slices out each result."""
        members = [
            (known, Value(node), known[node.op.weight])
            for known in self.known
            for node in nodes
            if isinstance(node.op, Linear) and not node.op.bias and known.get(node.op.input) == input
            if Value(node) not in known
        ]
        weights = tuple(pad_to_octets(builder, weight, 0) for _, _, weight in members)
        product = builder.emit(Linear(input, builder.emit(Cat(weights, 0)) if len(weights) > 1 else weights[0], None))
        start = 0
        for (known, value, _), weight in zip(members, weights):
            known[value] = builder.emit(Slice(product, 2, start, start + value.shape[1]))
            start += fixed(weight.shape[0])

    def _input(self, value: Value, shape: Shape) -> Value:
        op = Input(str(len(self.graph.inputs)), TensorType(value.dtype, shape))
        return Builder(self.graph, value.node.span).emit(op)
