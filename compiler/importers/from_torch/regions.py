"""Sets of values for a program's dimensions, which can be proved empty. Samples can only fail to find a member."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from cgraph.compiler.importers.from_torch.samples import Points
from cgraph.compiler.ir.sizes import (
    Atom,
    Size,
    Symbolic,
    atoms,
    evaluate,
    maximum,
    nonnegative,
    product,
    resolve,
    symbols,
    terms,
)
from cgraph.compiler.ir.types import Array

_MOST_VALUES = 1 << 20  # of one dimension, that a proof goes through
_MOST_BOXES = 1 << 6


@dataclass(frozen=True)
class _Box:
    """The values that lie in each dimension's pattern, and at which none of the `others` is negative."""

    patterns: Mapping[str, _Pattern] = field(default_factory=dict)
    others: tuple[Size, ...] = ()

    def where(self, slack: Size, room: int) -> list[_Box]:
        """The parts in which a size is not negative, less any proved empty. It splits only while there is `room`."""
        slack = slack if _pattern(slack) else self._simplified(slack)
        pattern, name = _pattern(slack), min(symbols(slack), default="")
        if pattern and (both := pattern.meet(self.patterns.get(name, pattern))):
            return [replace(self, patterns={**self.patterns, name: both})] if both.mask.any() else []
        if self._bounds(-1 - slack) or self._bounds(slack):
            return [self] if self._bounds(slack) else []
        needs_all, parts = _alternatives(slack)
        if not parts or len(parts) > room:
            return [replace(self, others=(*self.others, slack))]
        found, rest = list[_Box](), [self]
        for part in parts:
            share = room // max(len(found) + len(rest), 1)
            found += [] if needs_all else [each for box in rest for each in box.where(part, share)]
            rest = [each for box in rest for each in box.where(part if needs_all else -1 - part, share)]
        return rest if needs_all else found

    def _bounds(self, size: Size) -> bool:
        """Whether a size is provably at least 0 within the box."""
        if (pattern := self.patterns.get(min(symbols(size), default=""))) and pattern.keeps_nonnegative(size):
            return True
        related = (each for each in self.others if symbols(each) == symbols(size))
        return any(nonnegative(size - each) for each in (0, *related))

    def _simplified(self, size: Size) -> Size:
        """A size that is equal within the box, in fewer atoms: where `T` is even, it becomes `2 * (T // 2)`."""
        size = resolve(size, self._bounds)
        factors: dict[Atom, Size] = {
            atom: Symbolic((((atom,), 1),)) for monomial, _ in terms(size) for atom in monomial
        }
        for name, pattern in self.patterns.items():
            own = {atom: each for atom, each in factors.items() if symbols(each) == {name} and _pattern(each)}
            slowest = min(
                (each for each in own.values() if _trend(each).slope), key=lambda each: _trend(each).slope, default=None
            )
            for atom, each in own.items():
                guesses: list[Size] = [evaluate(each, {name: int(pattern.mask.argmax())})]
                guesses += [_trend(each).slope // _trend(slowest).slope * slowest] if slowest else []
                factors[atom] = next((guess for guess in guesses if pattern.is_zero(each - guess)), each)
        return sum(k * product(map(factors.__getitem__, monomial)) for monomial, k in terms(size))


@dataclass(frozen=True)
class Region:
    """The values at which none of some `slacks` is negative. Every one of them lies in one of its `boxes`."""

    slacks: tuple[Size, ...] = ()
    boxes: tuple[_Box, ...] = (_Box(),)

    @property
    def is_empty(self) -> bool:
        """Whether it is proved to have no member."""
        return not self.boxes

    def where(self, *slacks: Size) -> Region:
        """The part in which these are not negative either."""
        return functools.reduce(Region._narrowed, slacks, self)

    def implies(self, slack: Size) -> bool:
        return slack in self.slacks or self.where(-1 - slack).is_empty

    def outside(self, covers: Sequence[Sequence[Size]]) -> Iterator[Region]:
        """Yields parts that hold all its members which are in none of the `covers`, each given by its slacks."""
        if self.is_empty:
            return
        if not (covers := [*itertools.dropwhile(lambda cover: self.where(*cover).is_empty, covers)]):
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
        boxes = (each for box in self.boxes for each in box.where(slack, _MOST_BOXES // len(self.boxes)))
        return Region((*self.slacks, slack), () if -1 - slack in self.slacks else tuple(boxes))


@functools.lru_cache(1 << 10)
def _alternatives(slack: Size) -> tuple[bool, list[Size]]:
    """Whether a size is the least of some parts or else the greatest, and those. A plain size has no parts."""
    for monomial, k in terms(slack):
        if len(monomial) == 1 and (atom := monomial[0]).kind in ("minimum", "maximum"):
            rest = slack - Symbolic(((monomial, k),))
            return (atom.kind == "minimum") == (k > 0), [k * each + rest for each in atom.operands]
    return True, []


@dataclass(frozen=True)
class _Pattern:
    """A set of the values of one dimension, as a `mask` whose last `period` entries repeat for ever."""

    mask: Array
    period: int

    def keeps_nonnegative(self, size: Size) -> bool:
        """Whether a size in the same dimension is proved to be at least 0 at all of its values."""
        if isinstance(size, int):
            return size >= 0
        negative = _pattern(-1 - size)
        both = negative and negative.meet(self)
        return both is not None and not both.mask.any()

    def is_zero(self, size: Size) -> bool:
        return self.keeps_nonnegative(size) and self.keeps_nonnegative(-size)

    def meet(self, other: _Pattern) -> _Pattern | None:
        """The values that are in both, unless the pattern of those is too long."""
        period = math.lcm(self.period, other.period)
        count = max(len(each.mask) - each.period for each in (self, other)) + period
        return _Pattern(self._first(count) & other._first(count), period) if count <= _MOST_VALUES else None

    def _first(self, count: int) -> Array:
        return np.concatenate([self.mask, np.tile(self.mask[-self.period :], count // self.period)])[:count]


@functools.lru_cache(1 << 10)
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


@functools.lru_cache(1 << 10)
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
