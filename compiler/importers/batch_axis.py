"""Finds the batch of a loop, which a cell needs as the first axis of its states, its sequences and its results.

Any choice gives the right results, since a cell may mix its rows. But only one whose rows are independent is resident.
"""

from collections.abc import Collection, Mapping, Sequence

from cgraph.compiler.importers.builder import ProgramBuilder, Statement, Tensor
from cgraph.compiler.importers.moves import movedim, reshape, squeeze, unsqueeze
from cgraph.compiler.importers.refusals import expect
from cgraph.compiler.importers.stacking import RESHAPES, named, slope, with_arguments
from cgraph.compiler.ir.graph import Node, Value
from cgraph.compiler.ir.sizes import Shape, Size, exact_quotient, product, substitute, symbol, symbols
from cgraph.compiler.ir.trees import symbols_in, with_dims, with_item
from cgraph.compiler.ops.pointwise import FORMULAS
from cgraph.compiler.ops.shape import Reshape

_BY_LAST_AXIS = ("chunk", "split", "slice", "cat")


def batch_of(builder: ProgramBuilder, states: Mapping[Tensor, Tensor], recurrent: Sequence[Statement]) -> "BatchAxis":
    """The batch of a loop, given the next value of each of its `states`, and the statements that depend on those."""
    merged = _MergedAxes(builder, states)
    has_product = any(each.operation in ("linear", "matmul") for each in recurrent)
    is_worthwhile = has_product and all(sum(size != 1 for size in each.shape[:-1]) > 1 for each in states)
    fits = all(map(merged.has_rows, states)) and all(merged.suits(each, ()) for each in recurrent)
    return merged if is_worthwhile and fits else BatchAxis(builder, states)


class BatchAxis:
    """A batch that is one axis: a size that all the states have, along which a step works on each index alone, or 1.

    symbols: the dimensions of the states, under all their names.
    """

    def __init__(self, builder: ProgramBuilder, states: Mapping[Tensor, Tensor]) -> None:
        self._builder, self._equal = builder, _equations(builder)
        own = {*symbols_in(tuple(substitute(size, self._equal) for each in states for size in each.shape))}
        self.symbols = own | {name for name, size in self._equal.items() if symbols(size) <= own}
        self._size = self._chosen(max((each.shape for each in states), key=len, default=()), states)

    def _chosen(self, shape: Shape, states: Mapping[Tensor, Tensor]) -> Size:
        """The size of the batch, given the `shape` of the state with the most axes."""
        sizes = sorted(shape[:-1] or shape, key=lambda size: isinstance(size, int))
        return next((size for size in sizes if size != 1 and self._is_apart(size, states)), 1)

    def has_rows(self, tensor: Tensor) -> bool:
        return self.axis(tensor.shape) is not None

    def suits(self, statement: Statement, stepwise: Collection[Tensor]) -> bool:
        """Whether the cell can do a statement row by row, given the tensors that change from step to step."""
        return all(self.has_rows(each) for each in statement.operands if each in stepwise)

    def within(self, statement: Statement) -> Statement:
        """A statement as the cell makes it."""
        return statement

    def inner(self, shape: Shape) -> Shape:
        """The shape that a tensor of the step has in the cell."""
        return shape

    def entered(self, tensor: Tensor, shape: Shape) -> Tensor:
        """What the cell makes of a tensor that it is given, which had this `shape` before `leading`."""
        return self.restored(tensor, shape)

    def axis(self, shape: Shape, size: Size | None = None) -> int | None:
        """The first axis that is as long as the batch, or as another `size`."""
        wanted = self._size if size is None else size
        return next((axis for axis, each in enumerate(shape) if substitute(each - wanted, self._equal) == 0), None)

    def leading(self, tensor: Tensor, place: int = 0) -> Tensor:
        """The tensor with the batch right after `place` axes. If it has none, it is repeated for each row."""
        if (axis := self.axis(tensor.shape[place:])) is not None:
            if product(tensor.shape[place : place + axis]) == 1:
                return reshape(tensor, (*tensor.shape[:place], *tensor.shape[place + axis :]))
            return movedim(tensor, place + axis, place)
        row = unsqueeze(tensor, place)
        return row.pipe("expand", with_item(row.shape, place, self._size))

    def restored(self, tensor: Tensor, shape: Shape, place: int = 0) -> Tensor:
        """Undoes `leading`, for a tensor that had this `shape` after its `place` axes."""
        if (axis := self.axis(shape)) is not None:
            if product(shape[:axis]) == 1:
                return unsqueeze(tensor, *range(place, place + axis))
            return movedim(tensor, place, place + axis)
        return squeeze(tensor, [place]) if self._size == 1 else tensor.pipe("select", place, 0)

    def _is_apart(self, size: Size, states: Mapping[Tensor, Tensor]) -> bool:
        """Whether the states all have an axis of this size, whose indices a step treats alike and keeps apart."""
        axes = {each.value: axis for each in states if (axis := self.axis(each.shape, size)) is not None}
        if len(axes) < len(states):
            return False
        weights = {
            each.value for statement in self._builder.statements for each in statement.operands if not each.varies
        }
        for node in self._builder.nodes_for(states.values()):
            if weights.issuperset(node.op.operands) and node.op.operands:
                weights.update(node.results)
            if axes.keys().isdisjoint(node.op.operands):
                continue
            if (axis := self._follow(node, axes, size)) is None:
                return False
            operands = ((k, each) for k, each in enumerate(node.op.operands) if each in weights)
            if any(
                n != 1 and node.op.mapped_axis(k, own) == axis for k, w in operands for own, n in enumerate(w.shape)
            ):
                return False
            axes[Value(node)] = axis
        return True

    def _follow(self, node: Node, axes: Mapping[Value, int], size: Size) -> int | None:
        """The axis of a node's result that the `axes` of its operands lead to, if there is one."""
        op, shape = node.op, with_dims(node.types[0].shape, self._equal)
        if isinstance(op, Reshape):
            outer = substitute(product(op.input.shape[: axes[op.input]]), self._equal)
            fitting = (k for k, each in enumerate(shape) if exact_quotient(each, substitute(size, self._equal)))
            return next((k for k in fitting if product(shape[:k]) == outer), None)
        given = [(op.mapped_axis(k, axes[x]), x.shape[axes[x]]) for k, x in enumerate(op.operands) if x in axes]
        (target, length), *others = {*with_dims((*given,), self._equal)}
        return target if target is not None and shape[target] == length and not others else None


class _MergedAxes(BatchAxis):
    """A batch that is all the axes but the last, as where each frequency has a row. The cell sees only matrices."""

    def _chosen(self, shape: Shape, states: Mapping[Tensor, Tensor]) -> Size:
        return product(shape[:-1])

    def axis(self, shape: Shape, size: Size | None = None) -> int | None:
        return None

    def has_rows(self, tensor: Tensor) -> bool:
        return tensor.rank > 1 and substitute(product(tensor.shape[:-1]) - self._size, self._equal) == 0

    def suits(self, statement: Statement, stepwise: Collection[Tensor]) -> bool:
        name, (first, *others) = statement.operation, statement.operands or statement.results
        if not all(map(self.has_rows, statement.results)):
            return False
        if name in FORMULAS or name in (*RESHAPES, "cast"):
            return all(self.has_rows(each) if each.varies else each.rank < 2 for each in statement.operands)
        if name in _BY_LAST_AXIS:
            return named(statement)["dim"] in (-1, first.rank - 1)
        ranks = [each.rank for each in others if not each.varies]
        is_dense = name == "linear" or (name, ranks) in (("matmul", [2]), ("layer_norm", [1, 1]))
        return is_dense and first.varies and len(ranks) == len(others)

    def within(self, statement: Statement) -> Statement:
        expect(self.suits(statement, ()), f"`{statement.operation}` cannot be applied to all steps at once")
        return with_arguments(statement, dim=-1) if statement.operation in _BY_LAST_AXIS else statement

    def inner(self, shape: Shape) -> Shape:
        return self._size, shape[-1]

    def entered(self, tensor: Tensor, shape: Shape) -> Tensor:
        return tensor

    def leading(self, tensor: Tensor, place: int = 0) -> Tensor:
        return reshape(tensor, (*tensor.shape[:place], *self.inner(tensor.shape)))

    def restored(self, tensor: Tensor, shape: Shape, place: int = 0) -> Tensor:
        return reshape(tensor, (*tensor.shape[:place], *shape))


def _equations(builder: ProgramBuilder) -> dict[str, Size]:
    """What the conditions say that some dimensions equal, in terms of the others. Exporters name one batch twice."""
    equal: dict[str, Size] = {}
    for slack in (slack for slack, exact in builder.conditions if exact):
        slack = substitute(slack, equal)
        for name in sorted(symbols(slack)):
            if (sign := slope(slack, name)) in (1, -1) and sign:
                solved = {name: symbol(name) - slack * sign}
                equal = {other: substitute(size, solved) for other, size in equal.items()} | solved
                break
    return equal
