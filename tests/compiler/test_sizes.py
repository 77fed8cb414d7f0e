"""Symbolic integers behave as Python's do."""

import operator
import random

import pytest

from cgraph.compiler.ir import sizes

N, T = sizes.symbol("N"), sizes.symbol("T")
PAIRS = [(f, f) for f in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)]
PAIRS += [(sizes.minimum, min), (sizes.maximum, max)]


def expression(draw, depth):
    """A size, and a function that gives its value by plain arithmetic."""
    if depth == 0:
        leaf = draw.choice([N, T, T, draw.choice([-3, 1, 2, 4, 6])])
        return leaf, lambda dims: dims.get(str(leaf), leaf)
    symbolic, plain = draw.choice(PAIRS)
    (a, first), (b, second) = expression(draw, depth - 1), expression(draw, draw.randrange(depth))
    return symbolic(a, b), lambda dims: plain(first(dims), second(dims))


def test_random_expressions_keep_their_value_and_print_as_python():
    checked = 0
    for seed in range(1500):
        draw = random.Random(seed)
        try:
            size, value = expression(draw, draw.randint(1, 4))
            for dims in ({"N": draw.randint(0, 9), "T": draw.randint(0, 30)} for _ in range(8)):
                expected = value(dims)
                assert sizes.evaluate(size, dims) == expected, size
                assert eval(str(size), {"minimum": min, "maximum": max}, dims) == expected, size
                assert expected >= 0 or not sizes.nonnegative(size), size
                checked += 1
        except ZeroDivisionError:
            continue
    assert checked > 8000


@pytest.mark.parametrize(
    ("size", "text"),
    [
        ((T // 2 - 2) // 2 + 1, "T // 4"),
        ((T - 1) // 2 + 1, "(T + 1) // 2"),
        ((4 * T + 2) // 2, "2 * T + 1"),
        ((N + 1) * (T // 2 + 3) // (N + 1), "T // 2 + 3"),
        (sizes.minimum(T // 2, T), "T // 2"),
        (sizes.maximum(sizes.maximum(T - 1, 0) - 1, 0), "maximum(T - 2, 0)"),
        (8 * T % 4, "0"),
    ],
)
def test_canonical_forms(size, text):
    assert str(size) == text
