"""Reads the arithmetic by which a program works out lengths, as in `floor((n - 3) / 2 + 1)`, as a symbolic size."""

import math
from collections.abc import Callable

from cgraph.compiler.ir.graph import Graph, Node, Op, Value
from cgraph.compiler.ir.sizes import Size, ceil_div, maximum, minimum, ragged_symbols, substitute, symbol
from cgraph.compiler.ir.types import Number
from cgraph.compiler.lengths.tracks import LENGTH
from cgraph.compiler.ops.cast import Cast
from cgraph.compiler.ops.pointwise import Pointwise
from cgraph.compiler.ops.sequences import LengthsOf, Unpack, WithLengths
from cgraph.grammar.frozen import frozen


@frozen
class _Ratio:
    """An exact fraction: a symbolic size over a positive integer."""

    numerator: Size
    denominator: int = 1

    def floor(self) -> "_Ratio":
        return _Ratio(self.numerator // self.denominator)

    def ceil(self) -> "_Ratio":
        return _Ratio(ceil_div(self.numerator, self.denominator))

    def truncated(self) -> "_Ratio":
        if self.denominator == 1:
            return self
        return _Ratio(maximum(self.floor().numerator, minimum(self.ceil().numerator, 0)))


def _on_common_denominator(function: Callable[[Size, Size], Size]) -> Callable[[_Ratio, _Ratio], _Ratio]:
    def apply(a: _Ratio, b: _Ratio) -> _Ratio:
        numerator = function(a.numerator * b.denominator, b.numerator * a.denominator)
        return _Ratio(numerator, a.denominator * b.denominator)

    return apply


_least, _most = _on_common_denominator(minimum), _on_common_denominator(maximum)


def _clamp(ratio: _Ratio, low: _Ratio | None, high: _Ratio | None) -> _Ratio:
    ratio = ratio if low is None else _most(ratio, low)
    return ratio if high is None else _least(ratio, high)


def _divide(a: _Ratio, b: _Ratio) -> _Ratio:
    assert isinstance(b.numerator, int)
    return _Ratio(a.numerator * b.denominator, a.denominator * b.numerator)


def _floor_divide(a: _Ratio, b: _Ratio) -> _Ratio:
    return _Ratio(a.numerator * b.denominator // (b.numerator * a.denominator) if b.numerator != 0 else 0)


_ARITHMETIC: dict[str, Callable[..., _Ratio]] = {
    "add": _on_common_denominator(lambda a, b: a + b),
    "sub": _on_common_denominator(lambda a, b: a - b),
    "mul": lambda a, b: _Ratio(a.numerator * b.numerator, a.denominator * b.denominator),
    "div": _divide,
    "floor_divide": _floor_divide,
    "floor": _Ratio.floor,
    "ceil": _Ratio.ceil,
    "minimum": _least,
    "maximum": _most,
    "relu": lambda a: _most(a, _Ratio(0)),
    "clamp": _clamp,
}


def formula(graph: Graph, lengths: Value) -> Size:
    """Computed lengths as a symbolic size, in which `LENGTH` stands for the first ones that they come from."""
    ratios: dict[Value, _Ratio] = {}

    def ratio_of(given: object) -> _Ratio | None:
        if isinstance(given, Number):
            return _Ratio(*given.as_integer_ratio())
        return ratios[given] if isinstance(given, Value) else None

    exact: set[Node] = set()  # arithmetic on integers, and on floats that started as integers
    for node in graph.needed_for([lengths], past=_is_arithmetic):
        if _is_arithmetic(node) and all(each.node in exact for each in node.op.operands if each.dtype.is_float):
            exact.add(node)
    for node in graph.needed_for([lengths], past=exact.__contains__):
        op, result = node.op, Value(node)
        if node not in exact:
            source = symbol(f"other {len(ratios)}") if ratios else _first_source(graph, op)
            ratios |= dict.fromkeys(node.results, _Ratio(source))
        elif isinstance(op, Pointwise):
            ratios[result] = _ARITHMETIC[op.name](*(ratio_of(each) for _, each in op.given))
        else:
            ratios[result] = ratios[op.operands[0]] if result.dtype.is_float else ratios[op.operands[0]].truncated()
    return ratios[lengths].floor().numerator


def _first_source(graph: Graph, op: Op) -> Size:
    """The size that stands for the first lengths of a formula. A marked tensor's follow from those of its mark."""
    if not (isinstance(op, LengthsOf) and len(names := ragged_symbols(size := op.input.shape[op.dim])) == 1):
        return LENGTH
    marks = (node.op for node in graph if isinstance(node.op, WithLengths | Unpack))
    mark = next(each for each in marks if str(each.size) in names)
    return substitute(size, dict.fromkeys(names, formula(graph, mark.lengths)))


def _is_arithmetic(node: Node) -> bool:
    """Whether a node's arithmetic can be followed exactly.

    A half cannot count far, and a float cannot hold a number like 0.1, so neither is followed.
    """
    op = node.op
    if isinstance(op, Cast):
        return op.lazy or not op.dtype.is_half
    if not (isinstance(op, Pointwise) and op.name in _ARITHMETIC):
        return False
    if op.name == "div" and not (isinstance(divisor := op.given[1][1], Number) and divisor > 0):
        return False
    return all(math.isfinite(number) and number.as_integer_ratio()[1] <= 256 for number in op.numbers)
