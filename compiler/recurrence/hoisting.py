"""Hoists the work that does not depend on a state out of a cell's loop, to be done once for the whole sequence.

Products of the same input become one, across gates and directions. Pointwise work stays in the loop unless hoisted work
needs it, since it costs less there than its own trip through memory would.
"""

from collections.abc import Collection, Sequence

from cgraph.compiler.batching.batcher import Batcher
from cgraph.compiler.batching.batches import BatchBuilder, Batched, Tensor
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
        a further first axis if it changes with time.
    """

    before: Graph
    loop: list[Node]
    supplies: list[dict[Value, Value]]


def hoist(cell: Cell, steps: Size, directions: int, kept: Collection[Node] = ()) -> Hoisted:
    """Divides a cell that runs for `steps` time steps in each of its directions.

    The nodes that are `kept` stay in the loop although they read no state, and their operands are supplied.
    """
    stepwise = cell.stepwise()
    leaving = {node for node, worthwhile in hoistable(cell).items() if worthwhile and node not in kept}
    leaving |= {operand.node for node in kept for operand in node.op.operands}
    needed = cell.graph.needed_for(cell.results, past=lambda node: node not in leaving)
    loop = [node for node in needed if node not in leaving and not isinstance(node.op, Input)]
    read = {*cell.results, *(operand for node in loop for operand in node.op.operands)}
    supplied = [value for node in needed if node in leaving for value in node.results if value in read]
    hoister = _Hoister(cell, steps, directions)
    moved = cell.graph.needed_for(supplied)
    for node in sorted(moved, key=stepwise.__contains__):
        if not isinstance(node.op, Input):
            hoister.move(node, node in stepwise, moved)
    supplies = [{value: hoister.supply(each.tensors[value]) for value in supplied} for each in hoister.directions]
    return Hoisted(hoister.builder.graph, loop, supplies)


def pad_to_octets(builder: Builder, value: Value, axis: int) -> Value:
    """Pads an axis with zeros to a multiple of `OCTET`."""
    return pad_axis(builder, value, axis, 0, -fixed(value.shape[axis]) % OCTET)


def cuts_features(op: Op) -> bool:
    """Whether an operation takes neighbouring features of a `[batch, width]`, or joins such."""
    is_plain = isinstance(op, Cat) or (isinstance(op, Slice) and op.step == 1)
    return is_plain and isinstance(op, Cat | Slice) and op.dim == 1 and op.operands[0].rank == 2


def hoistable(cell: Cell) -> dict[Node, bool]:
    """The nodes that read no state, and whether each should be hoisted for its own sake."""
    stepwise, found = cell.stepwise(), {value.node: True for value in cell.sequences}
    step_input_types = (cell.dtype, DType.BOOL)  # a resident kernel reads only these at each step
    for node in cell.graph:
        op, operands = node.op, [operand.node for operand in node.op.operands]
        if node not in stepwise:
            found[node] = True
        elif operands and all(operand in found for operand in operands):
            if isinstance(op, Elementwise):
                given = (value for value in op.operands if value.node in stepwise and found[value.node])
                found[node] = any(value.dtype not in step_input_types for value in given)
            elif isinstance(op, Slice) and cuts_features(op):
                found[node] = found[operands[0]]
            elif not isinstance(op, Cat) or stepwise.issuperset(operands):  # or it would repeat a tensor for all steps
                found[node] = not isinstance(op, Cat)
    return found


class _Hoister:
    """Builds the graph before the loop, in which the time steps are the rows of a batch."""

    def __init__(self, cell: Cell, steps: Size, directions: int) -> None:
        self.builder = BatchBuilder(Graph(cell.graph.name), steps, ())
        common: dict[Value, Tensor] = {
            value: Batched(self._input(value, (steps, *value.shape)), value.shape, None) for value in cell.sequences
        }
        common |= {value: self._input(value, value.shape) for value in cell.shared}
        self.directions = [
            Batcher(self.builder, common | {value: self._input(value, value.shape) for value in cell.weights})
            for _ in range(directions)
        ]

    def move(self, node: Node, stepwise: bool, siblings: Sequence[Node]) -> None:
        """Emits a node for each direction: over all time steps at once, if it is `stepwise`."""
        self.builder.span = node.span
        for batcher in self.directions:
            if Value(node) in batcher.tensors:
                continue
            if not stepwise:
                op = replace_leaves(node.op, Value, batcher.tensors.__getitem__)
                batcher.tensors |= zip(node.results, self.builder.emit_all(op))
            elif isinstance(node.op, Linear) and _is_bare_product(node.op, batcher):
                self._multiply_together(batcher.tensors[node.op.input], siblings)
            else:
                batcher.visit(node)

    def supply(self, tensor: Tensor) -> Value:
        return tensor if isinstance(tensor, Value) else self.builder.along(tensor, None)

    def _multiply_together(self, input: Tensor, nodes: Sequence[Node]) -> None:
        """Emits every product of `input` among `nodes`, in all directions, as one, and slices out each result."""
        builder = self.builder
        members = [
            (batcher.tensors, Value(node), self.supply(batcher.tensors[node.op.weight]))
            for batcher in self.directions
            for node in nodes
            if isinstance(node.op, Linear) and _is_bare_product(node.op, batcher)
            if batcher.tensors.get(node.op.input) == input and Value(node) not in batcher.tensors
        ]
        weights = tuple(pad_to_octets(builder, weight, 0) for _, _, weight in members)
        joined = builder.emit(Cat(weights, 0)) if len(weights) > 1 else weights[0]
        product, start = builder.emit(Linear(self.supply(input), joined, None)), 0
        for (tensors, value, _), weight in zip(members, weights):
            own = builder.emit(Slice(product, value.rank, start, start + value.shape[-1]))
            tensors[value] = Batched(own, value.shape, None)
            start += fixed(weight.shape[0])

    def _input(self, value: Value, shape: Shape) -> Value:
        self.builder.span = value.node.span
        return self.builder.emit(Input(str(len(self.builder.graph.inputs)), TensorType(value.dtype, shape)))


def _is_bare_product(op: Linear, batcher: Batcher) -> bool:
    """Whether a layer has no bias, and a matrix of a fixed height that is the same at every step."""
    return not op.bias and isinstance(batcher.tensors.get(op.weight), Value) and isinstance(op.weight.shape[0], int)
