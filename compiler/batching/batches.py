"""A tensor that holds a value for each row of a new batch, and the moves between its layouts."""

from collections.abc import Container
from dataclasses import dataclass

from cgraph.compiler.ir.graph import Builder, Graph, Op, Value
from cgraph.compiler.ir.sizes import Shape, Size, product
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ops.filling import Expand
from cgraph.compiler.ops.shape import Permute, Reshape, permuted, reshaped
from cgraph.grammar.text import START


@dataclass(frozen=True)
class Batched:
    """One of a program's values, for all the rows at once.

    shape: that of one row, which is the old value's.
    axis: the axis of that shape which the rows are folded into, as its outer factor. With `None`, they have a leading
        axis of their own.
    """

    value: Value
    shape: Shape
    axis: int | None


Tensor = Batched | Value
"""What a value of the program has become. A plain `Value` is the same for every row."""


def unreshaped(value: Value) -> Value:
    """What a value was reshaped from, or else the value itself. A reshape that asserts something of sizes is kept."""
    op = value.node.op
    return op.input if isinstance(op, Reshape) and product(op.input.shape) == product(op.shape) else value


class BatchBuilder(Builder):
    """Emits the operations on a batch of `rows`. It emits nothing twice, and joins moves that follow one another.

    Set its `span` before each use.

    taken: the names that a new dimension cannot have.
    opposites: for the flag of a choice that each row makes for itself, which now says that some row takes the first
        branch, the flag that says that some row takes the second.
    """

    def __init__(self, graph: Graph, rows: Size, taken: Container[str]) -> None:
        super().__init__(graph, START)
        self.rows, self._taken = rows, taken
        self.opposites: dict[str, str] = {}
        self._done: dict[tuple[Op, str], tuple[Value, ...]] = {}

    def emit_all(self, op: Op) -> tuple[Value, ...]:
        match op:
            case Reshape(input, shape) if (source := unreshaped(input)) != input:
                return (reshaped(self, source, shape),)
            case Permute(input, dims) if isinstance(first := input.node.op, Permute):
                return (permuted(self, first.input, tuple(first.dims[axis] for axis in dims)),)
        if op.identity not in self._done:
            self._done[op.identity] = super().emit_all(op)
        return self._done[op.identity]

    def opposite(self, flag: str) -> str:
        """The name of a flag's entry in `opposites`, which it makes on first use."""
        name = f"Not{flag}"
        while name in self._taken:
            name = f"{name}_{flag}"
        return self.opposites.setdefault(flag, name)

    def shape(self, row: Shape, axis: int | None) -> Shape:
        """The shape of a batch of rows of this shape, as they lie along `axis`."""
        return (self.rows, *row) if axis is None else with_item(row, axis, self.rows * row[axis])

    def batched(self, value: Value, row: Shape, axis: int | None) -> Batched:
        """A result whose rows lie along `axis`. It takes the sizes of the old value, which may be simpler."""
        return Batched(reshaped(self, value, self.shape(row, axis)), row, axis)

    def along(self, tensor: Tensor, axis: int | None) -> Value:
        """A tensor with its rows along `axis`, as in `Batched`. One that is the same for every row is repeated."""
        if isinstance(tensor, Value):
            kept: Shape = (-1,) * tensor.rank
            if axis is not None and tensor.shape[axis] == 1:
                return self.emit(Expand(tensor, with_item(kept, axis, self.rows)))
            tensor = Batched(self.emit(Expand(tensor, (self.rows, *kept))), tensor.shape, None)
        row, now, wanted = tensor.shape, tensor.axis or 0, axis or 0
        if all(size == 1 for size in row[min(now, wanted) : max(now, wanted)]):
            return reshaped(self, tensor.value, self.shape(row, axis))
        if tensor.axis is not None and axis is not None and row[now] == row[wanted] == 1:
            return permuted(self, tensor.value, with_item(with_item((*range(len(row)),), now, wanted), wanted, now))
        apart = reshaped(self, tensor.value, (*row[:now], self.rows, *row[now:]))
        others = [each for each in range(apart.rank) if each != now]
        return reshaped(self, permuted(self, apart, (*others[:wanted], now, *others[wanted:])), self.shape(row, axis))

    def with_rank(self, tensor: Batched, rank: int) -> Batched:
        """A tensor with axes of size 1 put before those of each row, as broadcasting does."""
        added = rank - len(tensor.shape)
        axis = None if tensor.axis is None else tensor.axis + added
        return self.batched(tensor.value, (*[1] * added, *tensor.shape), axis)
