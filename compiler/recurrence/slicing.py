"""Moves a cell's slices ahead of the pointwise operations whose results they cut."""

import functools
from collections.abc import Callable
from dataclasses import replace

from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.graph import Builder, Node, Op, Value
from cgraph.compiler.ir.traits import Elementwise
from cgraph.compiler.ir.trees import replace_leaves
from cgraph.compiler.ops.shape import Slice

_MAX_DEPTH = 32


def slicing_first(cell: Cell, passes: Callable[[Node], bool]) -> Cell:
    """The cell in which a slice cuts the operands of each pointwise node that it `passes`, and not the result."""

    def can_pass(old: Value) -> bool:
        return isinstance(old.node.op, Elementwise) and passes(old.node)

    def rule(builder: Builder, op: Op, node: Node) -> Value | None:
        if not (isinstance(op, Slice) and can_pass(node.op.operands[0])):
            return None
        from_end, size = op.input.rank - op.dim, op.input.shape[op.dim]

        @functools.cache
        def cut(new: Value, old: Value, depth: int) -> Value:
            """The slice of a `new` value, which has taken the place of an `old` one."""
            if new.rank < from_end or new.shape[-from_end] == 1 != size:  # it is broadcast
                return new
            if depth == _MAX_DEPTH or not can_pass(old):
                return builder.emit(replace(op, input=new, dim=new.rank - from_end))
            olds = dict(zip(new.node.op.operands, old.node.op.operands))
            return builder.emit(replace_leaves(new.node.op, Value, lambda each: cut(each, olds[each], depth + 1)))

        return cut(op.input, node.op.operands[0], 0)

    return cell.rewritten(rule)
