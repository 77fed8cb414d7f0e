"""Keeps PyTorch's expressions for sizes short while it traces, since each operator's time grows with their length.

Every rule gives an equal expression. A network that rounds a length at each level would otherwise take minutes.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
from torch.utils._sympy.functions import CeilToInt, FloorDiv, FloorToInt, IntTrueDiv, Max, Min, TruncToInt


@contextlib.contextmanager
def short_sizes() -> Iterator[None]:
    """Applies the rules for a while."""
    rules: dict[Any, Any] = {FloorDiv: _quotient, CeilToInt: _ceiling, FloorToInt: _floor, TruncToInt: _truncation}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(sympy, "simplify", _cancelled))
        for function, rule in rules.items():
            stack.enter_context(mock.patch.object(function, "eval", _or_else(function.eval, rule)))
        yield


def _or_else(own: Callable[..., Any], rule: Callable[..., Any]) -> Any:
    """An `eval` method that tries a rule where PyTorch's own gives `None`, and so leaves the expression as it is."""
    return classmethod(lambda _, *parts: rule(*parts) if (result := own(*parts)) is None else result)


def _quotient(dividend: Any, divisor: Any) -> Any:
    """Merges a floor division with one inside it, and moves it into a maximum or a minimum."""
    if not (_is_count(divisor) and dividend.is_integer):
        return None
    offset, inner = dividend.as_coeff_Add()
    if isinstance(inner, FloorDiv) and _is_count(inner.args[1]):
        return FloorDiv(inner.args[0] + offset * inner.args[1], inner.args[1] * divisor)
    if isinstance(inner, Max | Min):
        return inner.func(*(FloorDiv(each + offset, divisor) for each in inner.args))
    if not 0 <= offset < divisor:
        return FloorDiv(inner + offset % divisor, divisor) + offset // divisor
    return None


def _floor(number: Any) -> Any:
    return FloorDiv(*number.args) if _is_fraction(number) else number if number.is_integer else None


def _ceiling(number: Any) -> Any:
    return FloorDiv(number.args[0] + number.args[1] - 1, number.args[1]) if _is_fraction(number) else _floor(number)


def _truncation(number: Any) -> Any:
    return _floor(number) if not _is_fraction(number) or number.args[0].is_nonnegative else None


def _is_fraction(number: Any) -> bool:
    return isinstance(number, IntTrueDiv) and bool(number.args[1].is_nonnegative)


def _is_count(number: Any) -> bool:
    return bool(number.is_Integer and number > 0)


def _cancelled(expression: Any) -> Any:
    """Stands in for `sympy.simplify`, which PyTorch calls on a quotient. It does not look inside functions."""
    names = {each: sympy.Dummy() for each in expression.atoms(sympy.core.function.Application)}
    return sympy.cancel(expression.xreplace(names)).xreplace({name: each for each, name in names.items()})
