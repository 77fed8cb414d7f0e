"""Rough prices of NumPy's work, counted in elements copied. With them an import refuses a file that asks too much."""

import math
from collections.abc import Iterable, Sequence

from cgraph.compiler.ir.sizes import Shape, all_fixed

ARITHMETIC = 8
"""The price of computing one element."""
TAP = 1 << 8
"""The price of one turn of a Python loop over a window's taps."""
READS_PER_COPY = 16
"""How many reads, or multiply-adds, cost as much as one copy."""
TIME_STEP = 1 << 12
"""The price of one turn of a Python loop over a sequence."""


def elements(*shapes: Shape) -> int:
    """How many elements tensors of these fixed shapes have together."""
    return sum(math.prod(all_fixed(shape)) for shape in shapes)


def padded_elements(shape: Shape, margins: Sequence[Iterable[int]]) -> int:
    """How many elements a tensor has with `margins` added to its last axes. NumPy pads before it crops."""
    added = [0] * (len(shape) - len(margins)) + [sum(max(amount, 0) for amount in each) for each in margins]
    return math.prod(size + more for size, more in zip(all_fixed(shape), added))
