"""The language's operators: Python's on compile-time values, and pointwise operations on tensors."""

import operator
from collections.abc import Callable
from typing import Any

from cgraph.compiler.ir import sizes
from cgraph.compiler.ir.graph import Builder, Value
from cgraph.compiler.ir.printing import INFIX, shown
from cgraph.compiler.ir.sizes import Size, Symbolic
from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.registry import check_argument
from cgraph.grammar import limits
from cgraph.grammar.diagnostics import Code, Mistake, counted

_ON_TENSORS = {spelling: name for name, spelling in INFIX.items()}
_ON_TENSORS |= {"**": "pow", "and": "logical_and", "or": "logical_or"}
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
}
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_ON_CONSTANTS = _ARITHMETIC | _COMPARISONS


def unary(builder: Builder, spelling: str, operand: Any) -> object:
    if isinstance(operand, Value):
        if spelling == "+":
            return operand
        return apply(builder, "neg" if spelling == "-" else "logical_not", operand)
    if spelling == "not":
        return not truth(operand)
    if not isinstance(operand, int | float | Symbolic):
        raise Mistake(Code.VALUE, f"`{spelling}` needs a number, found {shown(operand)}")
    return within_limits(operand * (-1 if spelling == "-" else 1))


def binary(builder: Builder, spelling: str, left: Any, right: Any) -> object:
    """Applies a binary operator to constants, symbolic sizes or tensors.

    `and` and `or` come here only with a tensor, since on other values they skip their right side.
    """
    if isinstance(left, Value) or isinstance(right, Value):
        if spelling in ("==", "!=") and (left is None or right is None):
            return spelling == "!="
        for operand in (left, right):
            check_argument(f"an operand of `{spelling}` on a tensor", operand, Value | float | bool)
        return apply(builder, _ON_TENSORS[spelling], left, right)
    try:
        if isinstance(left, Symbolic) or isinstance(right, Symbolic):
            return within_limits(_on_sizes(builder, spelling, left, right))
        if (
            spelling in _COMPARISONS
            and left != right
            and any(leaves((left, right), Symbolic))
            and None not in (left, right)
        ):
            raise Mistake(Code.SYMBOLIC, "lists of symbolic sizes cannot be compared", "compare one size at a time")
        _refuse_huge(spelling, left, right)
        return within_limits(_ON_CONSTANTS[spelling](left, right))
    except TypeError:
        raise Mistake(Code.VALUE, f"cannot apply `{spelling}` to {shown(left)} and {shown(right)}") from None
    except ZeroDivisionError:
        raise Mistake(Code.VALUE, "division by zero") from None
    except OverflowError:
        raise Mistake(Code.LIMIT, f"the result of `{spelling}` is too large") from None


def item(items: object, index: object) -> object:
    """Evaluates `items[index]`."""
    if not isinstance(items, tuple):
        help = "take part of a tensor with `slice`" if isinstance(items, Value) else None
        raise Mistake(Code.VALUE, f"only a list can be indexed, found {shown(items)}", help)
    check_argument("an index", index, int)
    assert isinstance(index, int)
    if not -len(items) <= index < len(items):
        raise Mistake(Code.VALUE, f"a list of {counted(len(items), 'item')} has no index {index}")
    return items[index]


def truth(value: object) -> bool:
    """Whether a condition holds. That has to be known at compile time."""
    if isinstance(value, Value):
        raise Mistake(Code.VALUE, "a condition must be known at compile time, found a tensor", "use `where`")
    return _compare_sizes("!=", value, 0) if isinstance(value, Symbolic) else bool(value)


def within_limits(value: object) -> object:
    """Returns `value`, unless it is complex, does not fit in 64 bits, or is too long a list or string."""
    if isinstance(value, complex):
        raise Mistake(Code.VALUE, "the result is not a real number")
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
        raise Mistake(Code.LIMIT, "this integer does not fit in 64 bits")
    if isinstance(value, Symbolic) and not sizes.fits_64_bits(value):
        raise Mistake(Code.LIMIT, "a number in this symbolic size does not fit in 64 bits")
    if isinstance(value, str | tuple):
        expect_short(len(value))
    return value


def expect_short(length: int) -> None:
    if length > limits.LENGTH:
        raise Mistake(Code.LIMIT, f"a list or string holds at most {limits.LENGTH} items")


def _refuse_huge(spelling: str, left: object, right: object) -> None:
    """Stops the few results that would exhaust memory before their size could be checked."""
    if spelling == "%" and isinstance(left, str):
        raise TypeError
    if spelling == "**" and isinstance(left, int) and isinstance(right, int) and abs(left) > 1 and right > 64:
        raise OverflowError
    if spelling == "*":
        for items, count in ((left, right), (right, left)):
            if isinstance(items, str | tuple) and isinstance(count, int) and len(items) * count > limits.LENGTH:
                raise OverflowError


def _on_sizes(builder: Builder, spelling: str, left: object, right: object) -> object:
    """Applies a binary operator where at least one operand is a symbolic size."""
    if not isinstance(left, Size) or not isinstance(right, Size):
        if spelling in ("==", "!=") and not isinstance(left, float) and not isinstance(right, float):
            return spelling == "!="
        raise Mistake(
            Code.SYMBOLIC, f"a symbolic size combines only with integers: `{shown(left)} {spelling} {shown(right)}`"
        )
    if spelling in _COMPARISONS:
        return _compare_sizes(spelling, left, right)
    if spelling == "**" and isinstance(right, int) and 0 <= right <= 8:
        return sizes.product([left] * right)
    if spelling in ("/", "**"):
        help = "divide sizes with `//`" if spelling == "/" else None
        raise Mistake(Code.SYMBOLIC, f"`{spelling}` does not take a symbolic size", help)
    if spelling in ("//", "%") and isinstance(right, Symbolic):
        builder.require_at_least(sizes.maximum(right, -right), 1, f"the divisor `{right}` is zero")
    return _ARITHMETIC[spelling](left, right)


def _compare_sizes(spelling: str, left: Size, right: Size) -> bool:
    """Compares two sizes. It is a mistake if the answer could depend on the values of their symbols."""
    answers = {bool(_COMPARISONS[spelling](sign, 0)) for sign in sizes.possible_signs(left - right)}
    if len(answers) > 1:
        raise Mistake(Code.SYMBOLIC, f"`{left} {spelling} {right}` is not known until the model is called")
    return answers.pop()
