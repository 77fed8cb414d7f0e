"""Hoists the work that does not depend on a state out of a cell's loop, to be done once for the whole sequence.

Layers on the same input become one, across gates and directions. Pointwise work stays in the loop unless hoisted work
needs it, since it costs less there than its own trip through memory would.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from cgraph.compiler.batching.batcher import Batcher
from cgraph.compiler.batching.batches import BatchBuilder, Batched, Tensor
from cgraph.compiler.ir.cell import Cell, width_of
from cgraph.compiler.ir.graph import Builder, Graph, Input, Node, Op, Value
from cgraph.compiler.ir.sizes import Shape, Size, fixed
from cgraph.compiler.ir.traits import Elementwise
from cgraph.compiler.ir.trees import replace_leaves
from cgraph.compiler.ir.types import DType, TensorType
from cgraph.compiler.ops.convolution import Convolution
from cgraph.compiler.ops.dense import Linear
from cgraph.compiler.ops.padding import pad_axis
from cgraph.compiler.ops.shape import Cat, Reshape, Slice
from cgraph.grammar.frozen import frozen

Layer = Linear | Convolution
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
    supply: gives the value of `before` for any value that is hoisted, in some direction.
    """

    before: Graph
    loop: list[Node]
    supplies: list[dict[Value, Value]]
    supply: Callable[[Value, int], Value]

    def in_parts(self, value: Value, direction: int, count: int) -> list[Value]:
        """A supplied value in equal parts along its last axis. If it was joined from those, it need not be."""
        whole = self.supply(value, direction)
        if count == 1 or width_of(value) == 1:
            return [whole] * count
        op, size = value.node.op, width_of(value) // count
        op = op.input.node.op if isinstance(op, Reshape) and op.input.shape == value.shape else op
        if isinstance(op, Cat) and [piece.shape for piece in op.tensors] == [(*value.shape[:-1], size)] * count:
            return [self.supply(piece, direction) for piece in op.tensors]
        builder = Builder(self.before, value.node.span)
        return [builder.emit(Slice(whole, whole.rank - 1, k * size, (k + 1) * size)) for k in range(count)]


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

    @functools.cache
    def supply(value: Value, direction: int) -> Value:
        return hoister.supply(hoister.directions[direction].tensors[value])

    supplies = [{value: supply(value, direction) for value in supplied} for direction in range(directions)]
    return Hoisted(hoister.builder.graph, loop, supplies, supply)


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
            elif layer := self._over_all_steps(node.op, batcher):
                self._multiply_together(layer, siblings)
            else:
                batcher.visit(node)

    def supply(self, tensor: Tensor) -> Value:
        return tensor if isinstance(tensor, Value) else self.builder.along(tensor, None)

    def _multiply_together(self, layer: Layer, nodes: Sequence[Node]) -> None:
        """Emits the layers among `nodes` that differ from this one only in their weights as one, in all directions."""
        builder, members = self.builder, list[tuple[dict[Value, Tensor], Value, Layer]]()
        for batcher, node in itertools.product(self.directions, nodes):
            own = None if Value(node) in batcher.tensors else self._over_all_steps(node.op, batcher)
            if own and _outline(own) == _outline(layer):
                members.append((batcher.tensors, Value(node), own))

        def joined(tensors: Iterable[Value]) -> Value:
            is_alone = len(members) == 1 and isinstance(layer, Convolution)
            padded = tuple(each if is_alone else pad_to_octets(builder, each, 0) for each in tensors)
            return builder.emit(Cat(padded, 0)) if len(padded) > 1 else padded[0]

        weight, biases = joined(own.weight for *_, own in members), [own.bias for *_, own in members if own.bias]
        product, start = builder.emit(replace(layer, weight=weight, bias=joined(biases) if biases else None)), 0
        axis, rows = (product.rank - 1, None) if isinstance(layer, Linear) else (1, 0)
        for tensors, value, own in members:
            height = fixed(own.weight.shape[0])
            tensors[value] = Batched(builder.emit(Slice(product, axis, start, start + height)), value.shape, rows)
            start += height + -height % OCTET

    def _over_all_steps(self, op: Op, batcher: Batcher) -> Layer | None:
        """A dense layer as it is applied to a whole sequence, if its weights are the same at every step."""
        if not (isinstance(op, Linear) or (isinstance(op, Convolution) and op.groups == 1)):
            return None
        input, *weights = map(batcher.tensors.get, op.operands)
        if not (
            isinstance(input, Batched) and all(isinstance(w, Value) and isinstance(w.shape[0], int) for w in weights)
        ):
            return None
        whole = self.builder.along(input, None if isinstance(op, Linear) else 0)
        return replace_leaves(op, Value, lambda value: whole if value == op.input else batcher.tensors[value])

    def _input(self, value: Value, shape: Shape) -> Value:
        self.builder.span = value.node.span
        return self.builder.emit(Input(str(len(self.builder.graph.inputs)), TensorType(value.dtype, shape)))


def _outline(layer: Layer) -> object:
    """All of a layer but the values and the number of its filters."""
    return replace(layer, weight=layer.input, bias=layer.bias and layer.input), layer.weight.shape[1:]
