"""Finds the cells whose states follow linear recurrences, `h = a * h + b`, element by element."""

from collections.abc import Mapping, Sequence
from typing import Any

from cgraph.compiler.ir.cell import Cell, State
from cgraph.compiler.ir.graph import Node, Value
from cgraph.compiler.ir.traits import Elementwise
from cgraph.compiler.kernels.writer import c_literal
from cgraph.compiler.ops.cast import Cast


def linear_levels(cell: Cell, loop: Sequence[Node]) -> list[list[State]] | None:
    """The states in levels, if each is linear in itself and otherwise reads only those of earlier levels.

    So a running mean comes after its count.
    """
    if not cell.states or not all(isinstance(node.op, Elementwise) for node in loop):
        return None
    following = {state: cell.following(state.before) for state in cell.states}
    needs = {
        state: {each for each in cell.states if state.after.node in following[each]} - {state} for state in following
    }
    for state, nodes in following.items():
        path = (node for node in cell.graph.needed_for([state.after]) if node in nodes and node in loop)
        slopes = {Value(node): "1" for node in nodes}
        if not state.before.dtype.is_float or any(slope_of(node, {}, slopes) is None for node in path):
            return None
    levels: list[list[State]] = []
    while needs:
        if not (level := [state for state, others in needs.items() if others.isdisjoint(needs)]):
            return None
        levels.append(level)
        needs = {state: others for state, others in needs.items() if state not in level}
    return levels


def slope_of(node: Node, values: Mapping[Value, str], slopes: Mapping[Value, str]) -> str | None:
    """The C expression for how a node grows with a state, or `None` unless it is linear in it.

    `slopes` has those of the values that depend on that state, and `values` the variables of any others.
    """
    op = node.op
    arguments = [*op.all_arguments().values()]
    own = [slopes.get(each) if isinstance(each, Value) else None for each in arguments]

    def given(position: int) -> str:
        each: Any = arguments[position]
        return values.get(each, "") if isinstance(each, Value) else c_literal(each, node.types[0].dtype)

    match op.name, own:
        case "add" | "sub", [a, b]:
            return f"{a or 0} {'+' if op.name == 'add' else '-'} {b or 0}"
        case "neg", [a]:
            return f"-{a}"
        case "mul", [a, None] | [None, a]:
            return f"{a} * {given(own.index(None))}"
        case "div", [a, None]:
            return f"{a} / {given(1)}"
        # With the state on one side only, it could drop a NaN, which no factor does.
        case "where", [None, str(a), str(b)] if isinstance(arguments[0], Value):
            return f"{given(0)} ? {a} : {b}"
        case "cast", [a, *_] if isinstance(op, Cast) and op.dtype.is_float and (op.lazy or not op.dtype.is_half):
            return a if op.dtype.compute_type == op.input.dtype.compute_type else None
    return None
