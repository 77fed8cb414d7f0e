"""One recurrent layer, with its tensors in their places on the GPU."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from cgraph.compiler.ir.cell import State
from cgraph.compiler.ir.graph import Value
from cgraph.compiler.ir.sizes import Size
from cgraph.compiler.kernels.program import Kernel
from cgraph.compiler.kernels.resident.narrowing import Narrowed
from cgraph.compiler.kernels.target import Target
from cgraph.compiler.kernels.views import View
from cgraph.compiler.lowering.lower import lower_part
from cgraph.compiler.recurrence.hoisting import Hoisted
from cgraph.grammar.frozen import frozen


@frozen
class LayerOperands:
    """The GPU views that one recurrent layer reads and writes.

    operands: the inputs of `Hoisted.before`.
    backwards: for each direction, whether it runs in reverse.
    initial, final: the states that are given, and those that are wanted, by name. They are `[directions, batch,
        width]`, and may have a wider type than the output.
    output: time-major, and dense within a step.
    lengths: an i32 for each row. Later steps leave its states as they are, and give zeros.
    narrowable: the matrices of the loop's products, if every operand of those stays within ±1.
    """

    operands: Sequence[View]
    backwards: Sequence[bool]
    initial: Mapping[str, View]
    output: View
    final: Mapping[str, View]
    lengths: View | None = None
    narrowable: tuple[Narrowed, ...] = ()

    @property
    def steps(self) -> Size:
        return self.output.shape[0]

    @property
    def batch(self) -> Size:
        return self.output.shape[1]

    def rows(self, sequences: int, first: Size, count: Size) -> "LayerOperands":
        """The same for `count` rows from `first` on. So many of the first operands are `sequences`."""
        operands = [view.slice(1, first, count) for view in self.operands[:sequences]]
        initial, final = ({n: v.slice(1, first, count) for n, v in side.items()} for side in (self.initial, self.final))
        return replace(
            self,
            operands=[*operands, *self.operands[sequences:]],
            initial=initial,
            output=self.output.slice(1, first, count),
            final=final,
            lengths=self.lengths and self.lengths.slice(0, first, count),
        )

    def lower_before(
        self, hoisted: Hoisted, wanted: Iterable[Value], target: Target
    ) -> tuple[list[Kernel], dict[Value, View]]:
        """Lowers the hoisted work. Gives its kernels, and where the `wanted` values are."""
        return lower_part(hoisted.before, self.operands, list(wanted), target)

    def in_running_order(self, sequence: View, direction: int) -> View:
        return sequence.flip(0) if self.backwards[direction] else sequence

    def output_parts(self, parts: Sequence[Value], direction: int) -> list[View]:
        """Where one direction writes each part of the cell's output, in running order."""
        widths = [part.shape[1] for part in parts]
        output = self.in_running_order(self.output, direction)
        return [output.slice(2, direction * sum(widths) + sum(widths[:k]), width) for k, width in enumerate(widths)]


def state_part(states: Mapping[str, View], state: State, direction: int) -> View | None:
    """One direction's view of a state, as `[1, batch, width]`, or `None` if it is not among `states`."""
    view = states.get(state.name)
    return view and view.slice(0, direction, 1).slice(2, state.start, state.before.shape[1])
