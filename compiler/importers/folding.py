"""Constant folding for the importers, over arrays whose elements may be symbolic sizes.

This is how a model's arithmetic on shapes disappears from its program.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from cgraph.compiler.ir import sizes
from cgraph.compiler.ir.graph import Arrays, Node, Value
from cgraph.compiler.ir.interpreter import interpret
from cgraph.compiler.ir.sizes import Size, Symbolic
from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.ir.types import Array, DType, Number
from cgraph.compiler.ops.cast import Cast
from cgraph.compiler.ops.filling import Expand
from cgraph.compiler.ops.indexing import TakeAlongDim
from cgraph.compiler.ops.pointwise import Pointwise
from cgraph.compiler.ops.reduction import Reduction
from cgraph.compiler.ops.shape import Cat, Flip, Permute, Reshape, Slice

_FEW_ELEMENTS = 1 << 16  # a result this small is folded, however small its operands
_FEW_SIZES = 1 << 8  # the most elements in a result whose operands hold symbolic sizes
_FINEST = 1 << 10  # the largest denominator of a float that is treated as a fraction
_COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}


@dataclass(frozen=True)
class Ratio:
    """A size in floating point, as in `ceil(T / 2)`. The denominator is positive."""

    numerator: Size
    denominator: int = 1


Item = Number | Symbolic | Ratio
Prover = Callable[[Size], bool]
"""Whether a size is known not to be negative."""


class _Undecided(Exception):
    """A value cannot be worked out exactly until the model is called."""


def folded(prover: Prover, nodes: Sequence[Node], operands: Arrays, wanted: Sequence[Value]) -> list[Array] | None:
    """The `wanted` values, unless they depend on the call, or would be far larger than what they are made from."""
    symbolic = any(array.dtype == object for array in operands.values())
    most = _FEW_SIZES if symbolic else _FEW_ELEMENTS + 4 * sum(array.size for array in operands.values())
    for node in nodes:
        counts = [sizes.product(type.shape) for type in node.types]
        if any(leaves((node.op, node.types), Symbolic)) or max(sizes.all_fixed(counts)) > most:
            return None
    if not symbolic:
        return list(map(interpret(nodes, operands, wanted, {}).__getitem__, wanted))
    arrays = dict(operands)
    try:
        for node in nodes:
            arrays[Value(node)] = tidied(_compute(prover, node, arrays), node.types[0].dtype)
    except (_Undecided, ZeroDivisionError, OverflowError):
        return None
    return [arrays[value] for value in wanted]


def tidied(items: Any, dtype: DType) -> Array:
    """An array of numbers if nothing in it is symbolic, and otherwise one of Python objects."""
    array = np.asarray(items, object)
    if any(isinstance(item, Symbolic | Ratio) for item in array.flat):
        return array
    return array.astype(dtype.compute_type.numpy)


def _compute(prover: Prover, node: Node, arrays: Arrays) -> Any:
    """One node's result, where its operands may hold symbolic sizes. Raises `_Undecided` if there is no rule for it."""
    op = node.op
    if all(arrays[operand].dtype != object for operand in op.operands):
        return interpret([node], arrays, node.results, {})[Value(node)]
    if isinstance(op, Reshape | Permute | Flip | Slice | Cat | Expand):
        return op.compute(arrays)
    if isinstance(op, TakeAlongDim) and arrays[op.indices].dtype != object:
        return op.compute(arrays)
    function = _Arithmetic(prover, node.types[0].dtype)
    if isinstance(op, Reduction) and op.kind in ("sum", "amax") and len(op.dim) == 1:
        combine = np.frompyfunc(partial(function.apply, "add" if op.kind == "sum" else "maximum"), 2, 1)
        return combine.reduce(arrays[op.input], op.dim[0], keepdims=op.keepdim)
    if not isinstance(op, Cast | Pointwise):
        raise _Undecided
    given = [op.input] if isinstance(op, Cast) else [value for _, value in op.given]
    columns: list[Any] = [arrays[each].astype(object) if isinstance(each, Value) else each for each in given]
    return np.frompyfunc(partial(function.apply, op.name), len(columns), 1)(*columns)


@dataclass(frozen=True)
class _Arithmetic:
    """Pointwise operations on single elements that may be symbolic, with results of type `dtype`.

    The arithmetic is exact, so it declines whatever floating point would round in a way that shows.
    """

    nonnegative: Prover
    dtype: DType

    def apply(self, name: str, *items: Item | None) -> Item:
        """The result of the operation `name`. A fraction that becomes an integer is truncated towards zero."""
        if name == "where":
            result = items[1] if items[0] else items[2]
            assert result is not None
            return result
        if name == "clamp":
            low = items[0] if items[1] is None else self.apply("maximum", items[0], items[1])
            return self.apply("minimum", low, low if items[2] is None else items[2])
        ratio = self._exact(name, *map(_as_ratio, items))
        if isinstance(ratio, bool):
            return ratio
        if self.dtype == DType.BOOL:
            return self._compare("ne", ratio.numerator)
        top, bottom = ratio.numerator, ratio.denominator
        if self.dtype.is_float:
            return top / bottom if isinstance(top, int) else ratio
        return top if bottom == 1 else self._larger(top, 0) // bottom - self._larger(-top, 0) // bottom

    def _exact(self, name: str, a: Ratio, b: Ratio = Ratio(0), *others: Ratio) -> Ratio | bool:
        """The result of the operation `name` as a fraction, or as a truth value if it is a comparison."""
        left, right = a.numerator * b.denominator, b.numerator * a.denominator
        common = a.denominator * b.denominator
        # A float holds a fraction exactly only if its denominator is a power of two.
        rounded = [bool(each.denominator & (each.denominator - 1)) for each in (a, b)]
        match name:
            case "cast":
                return a
            case "neg" | "abs" | "relu":
                candidates = {"neg": (-left, -left), "abs": (left, -left), "relu": (left, 0)}
                return Ratio(self._larger(*candidates[name]), common)
            case "floor" | "ceil":
                return Ratio(left // common if name == "floor" else sizes.ceil_div(left, common))
            case "round":  # a tie goes to the even side
                tie = left // common % 2 - 1 if common % 2 == 0 else 0
                return Ratio((2 * left + common + tie) // (2 * common))
            case "add" | "sub" if not all(rounded):
                return Ratio(left + right if name == "add" else left - right, common)
            case "maximum" | "minimum":
                return Ratio(self._larger(left, right) if name == "maximum" else -self._larger(-left, -right), common)
            case "mul" if not any(rounded):
                return Ratio(a.numerator * b.numerator, common)
            case "div" if not any(rounded) and isinstance(right, int) and right:
                return Ratio(left if right > 0 else -left, abs(right))
            case "div" if not any(rounded) and (quotient := sizes.exact_quotient(left, right)) is not None:
                return Ratio(quotient)
            case "floor_divide" | "remainder" if not any(rounded):
                return Ratio(left // right) if name == "floor_divide" else Ratio(left % right, common)
            case _ if name in _COMPARISONS:
                return self._compare(name, left - right)
        raise _Undecided

    def _larger(self, a: Size, b: Size) -> Size:
        if self.nonnegative(a - b):
            return a
        return b if self.nonnegative(b - a) else sizes.maximum(a, b)

    def _compare(self, name: str, difference: Size) -> bool:
        """The answer of the comparison `name` between `difference` and 0, if it is the same at every size."""
        answers = {bool(_COMPARISONS[name](sign, 0)) for sign in sizes.possible_signs(difference, self.nonnegative)}
        if len(answers) != 1:
            raise _Undecided
        return answers.pop()


def _as_ratio(item: Item | None) -> Ratio:
    if isinstance(item, Ratio):
        return item
    if isinstance(item, Symbolic):
        return Ratio(item)
    if not isinstance(item, Number) or not np.isfinite(float(item)) or Fraction(item).denominator > _FINEST:
        raise _Undecided
    return Ratio(Fraction(item).numerator, Fraction(item).denominator)
