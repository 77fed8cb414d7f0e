"""Proves that values of a cell stay between -1 and 1 at every step, as an LSTM's and a GRU's output does."""

import itertools
from collections.abc import Collection

import numpy as np

from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.graph import Value
from cgraph.compiler.ops.pointwise import Pointwise

_RANGES = {"sigmoid": (0, 1), "hardsigmoid": (0, 1), "tanh": (-1, 1), "softsign": (-1, 1)}
_MAX_FACTORS = 12


def within_one(cell: Cell, values: Collection[Value], starting_at_zero: Collection[str]) -> bool:
    """By induction, over the largest set of states that start at zero and keep one another in range."""
    states = [state for state in cell.states if state.name in starting_at_zero]
    while True:
        assumed = {state.before for state in states}
        kept = [state for state in states if _holds(cell, state.after, assumed)]
        if len(kept) == len(states):
            return all(_holds(cell, value, assumed) for value in values)
        states = kept


def _holds(cell: Cell, value: Value, assumed: set[Value]) -> bool:
    """An expression that is linear in each of its bounded factors has its extremes where they all have theirs."""
    ranges: dict[Value, tuple[int, int]] = {}
    factors: dict[Value, set[Value]] = {}
    arithmetic = []
    for node in cell.graph.needed_for([value], past=lambda node: node.op.name not in _RANGES):
        result, reads = Value(node), [factors[operand] for operand in node.op.operands if operand in factors]
        if result in assumed or node.op.name in _RANGES:
            ranges[result], factors[result] = _RANGES.get(node.op.name, (-1, 1)), {result}
        elif isinstance(node.op, Pointwise) and node.op.name in ("add", "sub", "neg", "mul"):
            factors[result] = set().union(*reads)
            if node.op.name == "mul" and len(factors[result]) < sum(map(len, reads)):
                return False
            arithmetic.append(node)
        else:
            return False
    if len(ranges) > _MAX_FACTORS:
        return False
    corners = dict(zip(ranges, np.array(list(itertools.product(*ranges.values())), float).T))
    with np.errstate(all="ignore"):
        for node in arithmetic:
            corners[Value(node)] = np.asarray(node.op.compute(corners))
    return bool(np.abs(corners[value]).max() <= 1)
