"""What built-in recurrent layers and a program's own cells have in common."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from cgraph.compiler.ir import work
from cgraph.compiler.ir.graph import Builder, Order, Value
from cgraph.compiler.ir.sizes import Shape, Size, ceil_div, fixed
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.lowering.context import Lowerable
from cgraph.compiler.ops.indexing import Arange
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.sequences import expect_lengths
from cgraph.compiler.ops.shape import reshaped

SMALL_LAYER = 1 << 18
"""The weights of a step's recurrent products, up to which it is mostly waiting."""
_MAX_STACK = 3  # the most layers that overlap in one kernel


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

    def swapping(self, rank: int) -> Order:
        """The same for a sequence of any rank."""
        return (*self.time_major[:2], *range(2, rank))

    @property
    def sequence_results(self) -> int:
        """How many of its results are sequences. The rest are the final states, whose batch is axis 1."""
        return 1

    @property
    def needs_lengths(self) -> bool:
        """Whether a step could fail on padding."""
        return False

    @property
    def gains_by_lengths(self) -> bool:
        """Whether its steps are so heavy that leaving out rows that have ended saves more than lengths cost."""
        return False

    def batch_of(self, builder: Builder, sequence: Value) -> Size:
        """The batch size of a sequence. It also requires at least one step, and any `lengths` to fit the batch."""
        steps, batch = (sequence.shape[axis] for axis in self.time_major[:2])
        builder.require_at_least(steps, 1, f"`{self.name}` needs at least one step, found {sequence.type}")
        if self.lengths:
            builder.require_shape(self.lengths, (batch,), f"`lengths` of `{self.name}`")
            expect_lengths(self.name, self.lengths)
        return batch

    @property
    def stepped(self) -> tuple[Value, ...]:
        """The operands that it steps through."""
        raise NotImplementedError

    @property
    def batch_axes(self) -> Sequence[int | None]:
        """For each operand, the axis that counts the rows of the batch, if it has one and the rows are independent."""
        raise NotImplementedError

    def mapped_axis(self, position: int, axis: int) -> int | None:
        return self.time_major[1] if axis == self.batch_axes[position] else None

    def result_axes(self, results: int) -> list[int]:
        """The axis of the batch in each of its `results`."""
        return [self.time_major[1] if k < self.sequence_results else 1 for k in range(results)]

    def with_initial(self, initial: Sequence[Value]) -> Self:
        """The layer that starts from these states."""
        raise NotImplementedError

    def with_lengths(self, builder: Builder, lengths: Value) -> Self:
        """The layer whose rows have these lengths, in place of any that they had."""
        return replace(self, lengths=lengths)  # type: ignore[call-arg]

    def real_steps(self, builder: Builder, lengths: Value) -> Value:
        """A sequence of booleans that says which steps are within their row's length."""
        (time, batch, _), sizes = self.time_major, self.stepped[0].shape[:2]
        steps = reshaped(builder, builder.emit(Arange(sizes[time], lengths.dtype)), with_item(sizes, batch, 1))
        return apply(builder, "lt", steps, reshaped(builder, lengths, with_item(sizes, time, 1)))

    def numpy_work(self, results: Sequence[Shape]) -> int:
        return super().numpy_work(results) + work.TIME_STEP * fixed(results[0][self.time_major[0]])

    def operand_order(self, wanted: Order | None) -> Order | None:
        return self.time_major


def in_stacks(layers: int, weights: int) -> list[range]:
    """Divides layers evenly into stacks, each of which may run as one kernel.

    A step of a stack is longer than one layer's, so the more recurrent `weights` they have, the fewer layers overlap.
    """
    count = ceil_div(layers, _MAX_STACK if weights <= SMALL_LAYER else 2)
    bounds = [layers * k // count for k in range(count + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]
