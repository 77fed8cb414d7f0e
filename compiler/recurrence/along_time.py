"""What built-in recurrent layers and a program's own cells have in common."""

from collections.abc import Sequence

from cgraph.compiler.ir import work
from cgraph.compiler.ir.graph import Builder, Order, Value
from cgraph.compiler.ir.sizes import Shape, Size
from cgraph.compiler.lowering.context import Lowerable
from cgraph.compiler.ops.sequences import expect_lengths


class AlongTime(Lowerable):
    """An operation that steps through a sequence, in one direction or both. A subclass has these among its fields.

    batch_first: whether sequences are `[batch, time, features]`, and not `[time, batch, features]`.
    reverse: whether a single direction runs from the last step to the first. The output keeps the input's order.
    lengths: each row's number of steps, if they are given.
    """

    batch_first: bool
    bidirectional: bool
    reverse: bool
    lengths: Value | None

    @property
    def is_recurrent(self) -> bool:
        return True

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def backwards(self) -> list[bool]:
        """For each direction, whether it runs from the last step to the first."""
        return [False, True] if self.bidirectional else [self.reverse]

    @property
    def time_major(self) -> Order:
        """The permutation between its sequences and `[time, batch, features]`, either way."""
        return (1, 0, 2) if self.batch_first else (0, 1, 2)

    @property
    def gains_by_lengths(self) -> bool:
        """Whether its steps are so heavy that leaving out rows that have ended saves more than lengths cost."""
        return False

    def batch_of(self, builder: Builder, sequence: Value) -> Size:
        """The batch size of a sequence. It also requires at least one step, and any `lengths` to fit the batch."""
        steps, batch, _ = (sequence.shape[axis] for axis in self.time_major)
        builder.require_at_least(steps, 1, f"`{self.name}` needs at least one step, found {sequence.type}")
        if self.lengths:
            builder.require_shape(self.lengths, (batch,), f"`lengths` of `{self.name}`")
            expect_lengths(self.name, self.lengths)
        return batch

    @property
    def stepped(self) -> tuple[Value, ...]:
        """The operands that it steps through."""
        raise NotImplementedError

    def batch_axis(self, operand: Value) -> int | None:
        """The axis of an operand that counts the rows of the batch, if it has one."""
        if operand in self.stepped:
            return self.time_major[1]
        return 0 if operand == self.lengths else None

    def mapped_axis(self, position: int, axis: int) -> int | None:
        return self.time_major[1] if axis == self.batch_axis(self.operands[position]) else None

    def numpy_work(self, results: Sequence[Shape]) -> int:
        return super().numpy_work(results) + work.time_steps(results[0], self.batch_first)

    def operand_order(self, wanted: Order | None) -> Order | None:
        return self.time_major
