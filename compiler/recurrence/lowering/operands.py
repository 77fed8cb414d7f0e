"""One recurrent layer, with its tensors in their places on the GPU."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.graph import Value
from cgraph.compiler.ir.sizes import Size
from cgraph.compiler.kernels.program import Kernel
from cgraph.compiler.kernels.resident.narrowing import Narrowed
from cgraph.compiler.kernels.target import Target
from cgraph.compiler.kernels.views import View
from cgraph.compiler.lowering.lower import lower_part
from cgraph.compiler.recurrence.hoisting import Hoisted
from cgraph.compiler.recurrence.stacking import stacked_name
from cgraph.grammar.frozen import frozen


@frozen
class LayerOperands:
    """The GPU views that one recurrent layer reads and writes.

    operands: the inputs of `Hoisted.before`.
    backwards: for each direction, whether it runs in reverse.
    initial, final: the states that are given, and those that are wanted, by name. They are `[directions, batch,
        ...]`, and may have a wider type than the cell's.
    outputs: time-major, and dense within a step.
    lengths: an i32 for each row. Later steps leave its states as they are, and give zeros.
    narrowable: the matrices of the loop's products, if every operand of those stays within ±1.
    """

    operands: Sequence[View]
    backwards: Sequence[bool]
    initial: Mapping[str, View]
    outputs: Sequence[View]
    final: Mapping[str, View]
    lengths: View | None = None
    narrowable: tuple[Narrowed, ...] = ()

    @staticmethod
    def stacked(
        cells: Sequence[Cell], layers: Sequence["LayerOperands"], narrowable: tuple[Narrowed, ...] = ()
    ) -> "LayerOperands":
        """The operands of the `stacked` cell of some layers of one direction."""
        pairs = [(len(cell.sequences), len(cell.shared), layer.operands) for cell, layer in zip(cells, layers)]
        shared = [view for first, count, views in pairs for view in views[first : first + count]]
        weights = [view for first, count, views in pairs for view in views[first + count :]]

        def by_name(sides: Iterable[Mapping[str, View]]) -> dict[str, View]:
            return {stacked_name(name, k): view for k, side in enumerate(sides) for name, view in side.items()}

        return replace(
            layers[-1],
            operands=[*layers[0].operands[: pairs[0][0]], *shared, *weights],
            initial=by_name(layer.initial for layer in layers),
            final=by_name(layer.final for layer in layers),
            narrowable=narrowable,
        )

    @property
    def steps(self) -> Size:
        return self.outputs[0].shape[0]

    @property
    def batch(self) -> Size:
        return self.outputs[0].shape[1]

    def rows(self, sequences: int, first: Size, count: Size) -> "LayerOperands":
        """The same for `count` rows from `first` on. So many of the first operands are `sequences`."""
        operands = [view.slice(1, first, count) for view in self.operands[:sequences]]
        initial, final = ({n: v.slice(1, first, count) for n, v in side.items()} for side in (self.initial, self.final))
        return replace(
            self,
            operands=[*operands, *self.operands[sequences:]],
            initial=initial,
            outputs=[view.slice(1, first, count) for view in self.outputs],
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

    def own_part(self, output: View, direction: int) -> View:
        """Where one direction writes an output, in running order."""
        if len(self.backwards) > 1:
            output = output.slice(2, direction * (size := output.shape[2] // 2), size)
        return self.in_running_order(output, direction)
