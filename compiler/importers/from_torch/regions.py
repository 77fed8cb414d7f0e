"""Sets of values for a program's dimensions, which can be proved empty. Samples can only fail to find a member."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from cgraph.compiler.importers.from_torch.samples import Points
from cgraph.compiler.ir.sizes import (
    Atom,
    Size,
    Symbolic,
    atoms,
    maximum,
    nonnegative,
    resolve,
    substitute,
    symbols,
    terms,
)
from cgraph.compiler.ir.types import Array

_MOST_VALUES = 1 << 20  # of one dimension, that a proof goes through


@dataclass(frozen=True)
class Region:
    """The values at which none of some `slacks` is negative.

    patterns: for each dimension, the values that the slacks in it alone allow.
    is_empty: whether it is proved to have no member.
    """

    slacks: tuple[Size, ...] = ()
    patterns: Mapping[str, _Pattern] = field(default_factory=dict)
    is_empty: bool = False

    def where(self, *slacks: Size) -> Region:
        """The part in which these are not negative either."""
        return functools.reduce(Region._narrowed, slacks, self)

    def implies(self, slack: Size) -> bool:
        """Whether a size is proved not to be negative at any member."""
        if slack in self.slacks or self.where(-1 - slack).is_empty:
            return True
        splits = (_by_factors(slack, name) for name in self.patterns)
        return any(parts and all(self.where(-1 - part).is_empty for part in parts) for parts in splits)

    def outside(self, covers: Sequence[Sequence[Size]]) -> Iterator[Region]:
        """Yields parts that hold all its members which are in none of the `covers`, each given by its slacks."""
        if self.is_empty:
            return
        covers = [cover for cover in covers if not self.where(*cover).is_empty]
        if not covers:
            yield self
            return
        inside = self
        for slack in covers[0]:
            if not inside.implies(slack):
                yield from inside.where(-1 - slack).outside(covers[1:])
                inside = inside.where(slack)

    def escape(self, known: Region) -> Size:
        """A size that is negative just at the members, among those of a `known` region."""
        return maximum(*[-1 - slack for slack in self.slacks if not known.implies(slack)] or [-1])

    def _narrowed(self, slack: Size) -> Region:
        if self.is_empty or slack in self.slacks:
            return self
        slacks = *self.slacks, slack
        if not _pattern(slack):
            with contextlib.suppress(ZeroDivisionError):
                slack = substitute(slack, {name: each.only for name, each in self.patterns.items() if each.only})
            slack = resolve(slack, self._bounds)
        names = symbols(slack)
        if (pattern := _pattern(slack)) and (both := pattern.meet(self.patterns.get(name := min(names), pattern))):
            return Region(slacks, {**self.patterns, name: both}, not both.mask.any())
        return Region(slacks, self.patterns, self._bounds(-1 - slack))

    def _bounds(self, size: Size) -> bool:
        """Whether a size is provably at least 0, or at least one of the slacks."""
        related = (each for each in self.slacks if symbols(each) == symbols(size))
        return any(nonnegative(size - each) for each in (0, *related))


def _by_factors(size: Size, name: str) -> list[Size]:
    """What each product of the other dimensions multiplies in a size, unless they are in it in some other way too."""
    parts: defaultdict[object, Size] = defaultdict(int)
    for monomial, k in terms(size):
        own = tuple(atom for atom in monomial if atom.operands or atom.text == name)
        parts[tuple(atom for atom in monomial if atom not in own)] += Symbolic(((own, k),)) if own else k
    return [*parts.values()] if all(symbols(part) <= {name} for part in parts.values()) else []


@dataclass(frozen=True)
class _Pattern:
    """A set of the values of one dimension, as a `mask` whose last `period` entries repeat for ever."""

    mask: Array
    period: int

    @property
    def only(self) -> int:
        """Its one value, or else 0."""
        return int(self.mask.argmax()) if self.mask.sum() == 1 and not self.mask[-self.period :].any() else 0

    def meet(self, other: _Pattern) -> _Pattern | None:
        """The values that are in both, unless the pattern of those is too long."""
        period = math.lcm(self.period, other.period)
        count = max(len(each.mask) - each.period for each in (self, other)) + period
        return _Pattern(self._first(count) & other._first(count), period) if count <= _MOST_VALUES else None

    def _first(self, count: int) -> Array:
        return np.concatenate([self.mask, np.tile(self.mask[-self.period :], count // self.period)])[:count]


@functools.lru_cache(1 << 8)
def _pattern(slack: Size) -> _Pattern | None:
    """Where a size is not negative, if it is in one dimension and has no product or quotient of two sizes."""
    parts = (slack, *(operand for atom in atoms(slack) for operand in atom.operands))
    divisors = (atom.operands[1] for atom in atoms(slack) if atom.kind == "//")
    has_product = any(len(monomial) > 1 for part in parts for monomial, _ in terms(part))
    if len(symbols(slack)) != 1 or has_product or any(map(symbols, divisors)):
        return None
    trend = _trend(slack)
    count = max(trend.start, _crossing(trend, _trend(0))) + trend.period
    if count > _MOST_VALUES:
        return None
    return _Pattern(Points({min(symbols(slack)): np.arange(count)}).of(slack) >= 0, trend.period)


@dataclass(frozen=True)
class _Trend:
    """How a size in one dimension grows: it is always within `spread` of `slope` times the dimension.

    From `start` on, its distance from that line repeats with the `period`.
    """

    slope: Fraction
    spread: Fraction
    period: int = 1
    start: int = 0


def _trend(size: Size) -> _Trend:
    parts = [(k, _trend_of(*monomial) if monomial else _Trend(Fraction(), Fraction(1))) for monomial, k in terms(size)]
    return _Trend(
        sum((k * each.slope for k, each in parts), Fraction()),
        sum((abs(k) * each.spread for k, each in parts), Fraction()),
        math.lcm(*(each.period for _, each in parts)),
        max((each.start for _, each in parts), default=0),
    )


def _trend_of(atom: Atom) -> _Trend:
    if not atom.operands:
        return _Trend(Fraction(1), Fraction())
    parts = [*map(_trend, atom.operands)]
    if atom.kind == "//":
        dividend, divisor = parts[0], parts[1].spread
        slope = dividend.slope / divisor
        return _Trend(
            slope, dividend.spread / divisor + 1, math.lcm(dividend.period, slope.denominator), dividend.start
        )
    return _Trend(
        (min if atom.kind == "minimum" else max)(each.slope for each in parts),
        max(each.spread for each in parts),
        math.lcm(*(each.period for each in parts)),
        max(*(each.start for each in parts), *itertools.starmap(_crossing, itertools.combinations(parts, 2))),
    )


def _crossing(a: _Trend, b: _Trend) -> int:
    """A value from which the steeper of two sizes is the greater. It is 0 if neither is steeper."""
    return 0 if a.slope == b.slope else (a.spread + b.spread) // abs(a.slope - b.slope) + 1
