"""How a size changes as one of its symbols grows. From some point on, it gains the same amount in every period."""

import bisect
import functools
import itertools
import math
from fractions import Fraction

from cgraph.compiler.ir.sizes import Atom, Size, atoms, evaluate, nonnegative, substitute, symbol, symbols, terms
from cgraph.grammar.frozen import frozen

_TYPICAL = 12  # the first of the values that the other symbols are given
_MAX_SAMPLES = 1 << 11
_FAR = 1 << 40  # larger than any real size


@frozen
class Growth:
    """A symbolic size as a function of the one symbol `name`. Any other symbol is fixed at a typical value."""

    size: Size
    name: str

    def at(self, value: int) -> int:
        return evaluate(self._alone, {self.name: value})

    @functools.cached_property
    def period(self) -> int:
        """How far the symbol has to grow for the rounding of the size's floor divisions to repeat."""
        return _period(self._alone)

    @functools.cached_property
    def horizon(self) -> int:
        """A value of the symbol past which no minimum or maximum changes sides for good."""
        extremes = (atom for atom in atoms(self._alone) if atom.kind in ("minimum", "maximum"))
        return max((2 * _offset_of(atom) * self.period for atom in extremes), default=0)

    @functools.cached_property
    def slope(self) -> Fraction:
        """How much the size gains for each unit of the symbol, on average, past the horizon."""
        return Fraction(self.at(self.horizon + self.period) - self.at(self.horizon), self.period)

    def eventual(self) -> list[int]:
        """The size's values over one period past the horizon, up to `_MAX_SAMPLES` of them."""
        return [self.at(self.horizon + k) for k in range(min(self.period, _MAX_SAMPLES))]

    def values(self) -> list[int]:
        """Samples of the size, in order: its first values, and then those of one period past the horizon."""
        return [
            *map(self.at, range(min(self.horizon, _MAX_SAMPLES))),
            *self.eventual(),
            self.at(self.horizon + self.period),
        ]

    def seems_to_rise(self) -> bool:
        """Whether the size never falls: by proof, or else among its sampled `values`."""
        return rises(self.size, self.name) or all(a <= b for a, b in itertools.pairwise(self.values()))

    @functools.cached_property
    def _alone(self) -> Size:
        """The size with every other symbol given its typical value."""
        others = sorted(symbols(self.size) - {self.name})
        return substitute(self.size, {other: _TYPICAL + k for k, other in enumerate(others)})


def rises(size: Size, name: str) -> bool:
    """Whether the form of a size proves that it never falls as the symbol `name` grows."""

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
    """The size that `size` provably settles at as the symbol grows, and the value from which it does, or `None`."""

    def beyond(start: int) -> Size:
        return substitute(size, {name: symbol(name) + start})

    if name not in symbols(size):
        return size, 0
    if name in symbols(beyond(_FAR)):
        return None
    return beyond(_FAR), bisect.bisect_left(range(_FAR), True, key=lambda start: name not in symbols(beyond(start)))


def threshold(size: Size, name: str) -> int:
    """The least value of `name` at which `size` is not negative. The size must have no other symbol, and never fall."""
    return bisect.bisect_left(range(_FAR), True, key=lambda value: evaluate(size, {name: value}) >= 0)


def _period(size: Size) -> int:
    def of_atom(atom: Atom) -> int:
        divisor = atom.operands[1] if atom.kind == "//" else 1
        return math.lcm(*map(_period, atom.operands)) * (divisor if isinstance(divisor, int) else 1)

    return math.lcm(*(of_atom(atom) for monomial, _ in terms(size) for atom in monomial))


def _offset_of(atom: Atom) -> int:
    """A bound on how far an atom strays from a line through zero."""
    offsets = [sum(abs(k) * math.prod(map(_offset_of, monomial)) for monomial, k in terms(o)) for o in atom.operands]
    if atom.kind == "//":
        return offsets[0] // max(offsets[1], 1) + 2
    return max(offsets, default=0) + 1
