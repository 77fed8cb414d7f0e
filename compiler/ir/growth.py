"""How a size changes as one of its symbols grows. From some point on, it gains the same amount in every period."""

import bisect
import functools
import itertools
import math
from dataclasses import dataclass
from fractions import Fraction

from cgraph.compiler.ir.sizes import Atom, Size, atoms, evaluate, nonnegative, substitute, symbol, symbols, terms

_TYPICAL, _MAX_SAMPLES, _FAR = 12, 1 << 11, 1 << 40


@dataclass(frozen=True)
class Growth:
    """Any other symbol is taken at a typical value."""

    size: Size
    name: str

    def at(self, value: int) -> int:
        return evaluate(self._alone, {self.name: value})

    @functools.cached_property
    def period(self) -> int:
        return _period(self._alone)

    @functools.cached_property
    def horizon(self) -> int:
        """Past it, no minimum or maximum changes sides for good."""
        extremes = (atom for atom in atoms(self._alone) if atom.kind in ("minimum", "maximum"))
        return max((2 * _offset_of(atom) * self.period for atom in extremes), default=0)

    @functools.cached_property
    def rate(self) -> Fraction:
        return Fraction(self.at(self.horizon + self.period) - self.at(self.horizon), self.period)

    def eventual(self) -> list[int]:
        """Its values over a period."""
        return [self.at(self.horizon + k) for k in range(min(self.period, _MAX_SAMPLES))]

    def values(self) -> list[int]:
        """In order: the first ones, and then a period's."""
        return [
            *map(self.at, range(min(self.horizon, _MAX_SAMPLES))),
            *self.eventual(),
            self.at(self.horizon + self.period),
        ]

    def seems_to_rise(self) -> bool:
        """Whether it never falls: by proof, or else among its `values`."""
        return rises(self.size, self.name) or all(a <= b for a, b in itertools.pairwise(self.values()))

    @functools.cached_property
    def _alone(self) -> Size:
        others = sorted(symbols(self.size) - {self.name})
        return substitute(self.size, {other: _TYPICAL + k for k, other in enumerate(others)})


def rises(size: Size, name: str) -> bool:
    """Whether its form shows that it never falls as the symbol grows."""

    def atom_rises(atom: Atom) -> bool:
        if atom.kind == "//" and (name in symbols(atom.operands[1]) or not nonnegative(atom.operands[1])):
            return False
        return all(rises(operand, name) for operand in atom.operands)

    for monomial, k in terms(size):
        varies = any(name in {atom.text}.union(*map(symbols, atom.operands)) for atom in monomial)
        signs_known = len(monomial) == 1 or all(nonnegative(each) for atom in monomial for each in atom.operands)
        if varies and not (k > 0 and signs_known and all(map(atom_rises, monomial))):
            return False
    return True


def limit(size: Size, name: str) -> tuple[Size, int] | None:
    """What it provably stays at once the symbol is large, and from which value on."""

    def beyond(start: int) -> Size:
        return substitute(size, {name: symbol(name) + start})

    if name not in symbols(size):
        return size, 0
    if name in symbols(beyond(_FAR)):
        return None
    return beyond(_FAR), bisect.bisect_left(range(_FAR), True, key=lambda start: name not in symbols(beyond(start)))


def threshold(size: Size, name: str) -> int:
    """The least value of its only symbol at which a size that `rises` is not negative."""
    return bisect.bisect_left(range(_FAR), True, key=lambda value: evaluate(size, {name: value}) >= 0)


def _period(size: Size) -> int:
    def of_atom(atom: Atom) -> int:
        divisor = atom.operands[1] if atom.kind == "//" else 1
        return math.lcm(*map(_period, atom.operands)) * (divisor if isinstance(divisor, int) else 1)

    return math.lcm(*(of_atom(atom) for monomial, _ in terms(size) for atom in monomial))


def _offset_of(atom: Atom) -> int:
    """A bound on how far it strays from a line through zero."""
    offsets = [sum(abs(k) * math.prod(map(_offset_of, monomial)) for monomial, k in terms(o)) for o in atom.operands]
    return (offsets[0] // max(offsets[1], 1) + 1 if atom.kind == "//" else max(offsets, default=0)) + 1
