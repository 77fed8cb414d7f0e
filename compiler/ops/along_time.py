"""What built-in recurrent layers and a program's own cells have in common."""

from cgraph.compiler.ir.graph import Builder, Op, Order, Value
from cgraph.compiler.ir.sizes import Size
from cgraph.compiler.ops.sequences import expect_lengths


class AlongTime(Op):
    """An operation that steps through a sequence, in one direction or both. A subclass has these among its fields."""

    batch_first: bool
    bidirectional: bool
    reverse: bool
    lengths: Value | None

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    @property
    def backwards(self) -> list[bool]:
        """For each direction."""
        return [False, True] if self.bidirectional else [self.reverse]

    @property
    def time_major(self) -> Order:
        return (1, 0, 2) if self.batch_first else (0, 1, 2)

    def batch_of(self, builder: Builder, sequence: Value) -> Size:
        """It also requires that there is a step."""
        steps, batch, _ = (sequence.shape[axis] for axis in self.time_major)
        builder.require_at_least(steps, 1, f"`{self.name}` needs at least one step, found {sequence.type}")
        if self.lengths:
            builder.require_shape(self.lengths, (batch,), f"`lengths` of `{self.name}`")
            expect_lengths(self.name, self.lengths)
        return batch

    def operand_order(self, wanted: Order | None) -> Order | None:
        return self.time_major
