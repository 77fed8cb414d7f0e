"""Traits: base classes that say what kind an operation is, for the passes and for fusion."""

from collections.abc import Mapping, Sequence

from cgraph.compiler.ir import work
from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.graph import Op, Range, Value
from cgraph.compiler.ir.sizes import Dims, Shape
from cgraph.grammar.frozen import frozen


@frozen
class Elementwise(Op):
    """An operation whose result at an index depends on its operands at that index alone."""

    def mapped_axis(self, position: int, axis: int) -> int | None:
        return axis + max(operand.rank for operand in self.operands) - self.operands[position].rank


@frozen
class Move(Op):
    """An operation that only rearranges, repeats or drops the elements of its operands."""

    effect = Effect.PICKS

    def value_range(self, ranges: Mapping[Value, Range], dims: Dims) -> Range | None:
        return min(ranges[each][0] for each in self.operands), max(ranges[each][1] for each in self.operands)

    def numpy_work(self, results: Sequence[Shape]) -> int:
        return work.elements(*results)


@frozen
class TakesEpilogue(Op):
    """An operation whose kernel can also apply the elementwise operations that follow it."""
