"""Symbolic integers.

A size is a plain `int` whenever it is constant. Otherwise it is a polynomial over atoms, kept in one canonical form so
that equal sizes usually compare equal: `(W // 2 - 2) // 2 + 1` is `W // 4`. Symbols are never negative.

A ragged symbol is the length of one row of a batch, so the shape rules give each row's own sizes.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NoReturn, overload

from cgraph.grammar import limits
from cgraph.grammar.diagnostics import Code, Mistake

_CACHE_SIZE = 1 << 12
# The budget of one proof in `nonnegative`. A size costs steps in proportion to the length of its text.
_PROOF_STEPS = 1 << 10
_PROOF_DEPTH = 1 << 6
_CHARACTERS_IN_A_STEP = 1 << 8


@dataclass(frozen=True, order=True)
class Atom:
    """A factor of a polynomial: a symbol, or a floor division, minimum or maximum that does not simplify.

    text: how it prints. Atoms compare by this alone.
    kind: "symbol", "//", "minimum" or "maximum".
    padded: for a ragged symbol, the size of the padded axis. Any other atom has none.
    depth: how deeply divisions, minima and maxima nest in it.
    """

    text: str
    kind: str = field(default="symbol", compare=False)
    operands: tuple[Size, ...] = field(default=(), compare=False)
    padded: Size | None = field(default=None, compare=False)
    depth: int = field(default=0, compare=False)


_Monomial = tuple[Atom, ...]
"""A product of atoms, sorted. The empty one is 1."""


@dataclass(frozen=True, repr=False)
class Symbolic:
    """A size that is not constant: a polynomial over atoms, with the arithmetic operators of an `int`.

    terms: each monomial with its coefficient, from the highest degree down.
    """

    terms: tuple[tuple[_Monomial, int], ...]

    def __hash__(self) -> int:
        return hash(self._text)

    def __add__(self, other: Size) -> Size:
        return _add(self, other)

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __repr__(self) -> str:
        return self._text

    @functools.cached_property
    def _symbols(self) -> frozenset[str]:
        own = [atom for monomial, _ in self.terms for atom in monomial]
        nested = (symbols(operand) for atom in own for operand in atom.operands)
        return frozenset(atom.text for atom in own if not atom.operands).union(*nested)

    @functools.cached_property
    def _ragged(self) -> tuple[tuple[str, Size], ...]:
        found: dict[str, Size] = {}
        for atom in (atom for monomial, _ in self.terms for atom in monomial):
            if atom.padded is not None:
                found[atom.text] = atom.padded
            found.update(pair for operand in atom.operands for pair in _ragged(operand))
        return tuple(found.items())

    @functools.cached_property
    def _text(self) -> str:
        text = ""
        for monomial, coefficient in sorted(self.terms, key=lambda term: term[1] < 0):
            alone = len(monomial) == 1 and (coefficient == 1 or (coefficient == -1 and text))
            factors = [f"({atom.text})" if atom.kind == "//" and not alone else atom.text for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            plus, minus = (" + ", " - ") if text else ("", "-")
            text += (minus if coefficient < 0 else plus) + " * ".join(factors)
        return text


Size = int | Symbolic
Shape = tuple[Size, ...]
Dims = Mapping[str, int]
"""The values of symbolic dimensions, by name."""


class CachingDims(dict[str, int]):
    """Dimensions that remember each size that is worked out from them. They must not be changed."""

    def __init__(self, dims: Dims) -> None:
        super().__init__(dims)
        self.sizes: dict[str, Size] = {}


def symbol(name: str, padded: Size | None = None) -> Size:
    """The size that is just this symbol. It is ragged if it is given a `padded` size."""
    return _from_atom(Atom(name, padded=padded))


def atoms(size: Size) -> Iterator[Atom]:
    """Yields the atoms of a size, and those nested within them."""
    for atom in (atom for monomial, _ in terms(size) for atom in monomial):
        yield atom
        for operand in atom.operands:
            yield from atoms(operand)


def symbols(size: Size) -> frozenset[str]:
    return size._symbols if isinstance(size, Symbolic) else frozenset()


def ragged_symbols(size: Size) -> dict[str, Size]:
    """The ragged symbols in a size, each with its padded size."""
    return dict(_ragged(size))


def known_or(size: Size, otherwise: int) -> int:
    """A size to estimate with: at least 1, and `otherwise` if it is symbolic."""
    return max(size, 1) if isinstance(size, int) else otherwise


def typical(size: Size) -> int:
    """A size with every symbol large, for the choices that are made once for all calls."""
    return evaluate(size, dict.fromkeys(symbols(size), 1 << 12))


def is_ragged(size: Size) -> bool:
    return bool(_ragged(size))


def padded(size: Size) -> Size:
    """The size with each ragged symbol at its padded size, as in a row that needs no padding."""
    return substitute(size, ragged) if (ragged := ragged_symbols(size)) else size


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


@overload
def ceil_div(size: int, divisor: int) -> int: ...
@overload
def ceil_div(size: Size, divisor: Size) -> Size: ...
def ceil_div(size: Size, divisor: Size) -> Size:
    """The quotient, rounded up."""
    return (size + divisor - 1) // divisor


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """The quotient, or `None` unless the division provably leaves no remainder."""
    return quotient if divisor != 0 and (quotient := dividend // divisor) * divisor == dividend else None


def maximum(*sizes: Size) -> Size:
    return _extreme("maximum", 1, sizes)


def minimum(*sizes: Size) -> Size:
    return _extreme("minimum", -1, sizes)


_FUNCTIONS: dict[str, Callable[..., Size]] = {"//": operator.floordiv, "minimum": minimum, "maximum": maximum}


def substitute(size: Size, dims: Mapping[str, Size]) -> Size:
    """Gives values to some or all symbols.

    A quotient by zero is 0. A condition refuses such a call, unless the size lies in a branch that it does not take.
    """
    if isinstance(size, int):
        return size
    if type(dims) is not CachingDims:
        return _substitute_terms(size, dims)
    if size._text not in dims.sizes:
        dims.sizes[size._text] = _substitute_terms(size, dims)
    return dims.sizes[size._text]


def evaluate(size: Size, dims: Dims) -> int:
    """The value of a size, given `dims` for all its symbols."""
    return fixed(substitute(size, dims))


def fixed(size: Size) -> int:
    """Asserts that a size is constant, and returns it as an `int`."""
    assert isinstance(size, int), f"{size} has no value"
    return size


def all_fixed(sizes: Iterable[Size]) -> tuple[int, ...]:
    return tuple(map(fixed, sizes))


@functools.lru_cache(_CACHE_SIZE)
def nonnegative(size: Size) -> bool:
    """Whether `size >= 0` can be proved for all values of its symbols.

    Each minimum or maximum in a sum doubles the cases, so a proof that grows too long is given up.
    """
    steps = 0

    def proved(size: Size, depth: int) -> bool:
        nonlocal steps
        if isinstance(size, int):
            return size >= 0
        if all(k > 0 and all(map(_atom_nonnegative, monomial)) for monomial, k in size.terms):
            return True
        steps += ceil_div(len(str(size)), _CHARACTERS_IN_A_STEP)
        if steps > _PROOF_STEPS or depth > _PROOF_DEPTH:
            return False
        for atom, k, rest in _linear_atoms(size):
            if atom.kind == "//" and isinstance(divisor := atom.operands[1], int):
                # An integer is nonnegative if it is above -1, so each side may lose just under one unit.
                dividend = atom.operands[0] - (divisor - 1 if k > 0 else 0)
                return proved(k * dividend + divisor * rest + divisor - 1, depth + 1)
            if atom.kind in ("minimum", "maximum"):
                one_suffices = (atom.kind == "maximum") == (k > 0)
                return (any if one_suffices else all)(proved(k * each + rest, depth + 1) for each in atom.operands)
        return False

    return proved(size, 0)


@functools.lru_cache(_CACHE_SIZE)
def fits_64_bits(size: Size) -> bool:
    """Whether every number in a size fits in 64 bits, so that it can be written in a program."""
    parts = (size, *(operand for atom in atoms(size) for operand in atom.operands))
    return all(abs(k) < 1 << 63 for part in parts for _, k in terms(part))


def resolve(size: Size, known_nonnegative: Callable[[Size], bool]) -> Size:
    """Replaces each minimum and maximum by the operand that `known_nonnegative` proves it to be, if any."""

    def whole(size: Size) -> Size:
        return sum(k * product(map(resolved, monomial)) for monomial, k in terms(size))

    @functools.cache  # a nested size has the same atoms many times over
    def resolved(atom: Atom) -> Size:
        operands = [*map(whole, atom.operands)]
        sign = {"maximum": 1, "minimum": -1}.get(atom.kind)
        for one in operands:
            if sign and all(known_nonnegative(sign * (one - other)) for other in operands):
                return one
        return _FUNCTIONS[atom.kind](*operands) if operands else _from_atom(atom)

    return whole(size)


def simplest(sizes: Iterable[Size]) -> Size:
    """Picks the simplest of several sizes that are equal, so that sizes do not grow with every layer.

    A ragged one is preferred, since it equals a padded one only in a full row.
    """
    return min(sizes, key=lambda size: (not is_ragged(size), not isinstance(size, int), len(str(size))))


def possible_signs(size: Size, prover: Callable[[Size], bool] = nonnegative) -> list[int]:
    """The signs, among -1, 0 and 1, that a size may have. `prover` says whether a size is provably not negative."""
    ruled_out = {-1: prover(size), 0: prover(size - 1) or prover(-size - 1), 1: prover(-size)}
    return [sign for sign in ruled_out if not ruled_out[sign]]


def never_equal(a: Size, b: Size) -> bool:
    """Whether one size is provably greater than the other."""
    return nonnegative(a - b - 1) or nonnegative(b - a - 1)


def terms(size: Size) -> tuple[tuple[_Monomial, int], ...]:
    """The monomials of any size, each with its coefficient. Zero has none."""
    if isinstance(size, Symbolic):
        return size.terms
    return (((), size),) if size else ()


def positive_part(size: Size) -> Size:
    """The sum of the terms that have a positive coefficient."""
    return _polynomial((monomial, k) for monomial, k in terms(size) if k > 0)


def _from_atom(atom: Atom) -> Symbolic:
    return Symbolic((((atom,), 1),))


def _ragged(size: Size) -> tuple[tuple[str, Size], ...]:
    return size._ragged if isinstance(size, Symbolic) else ()


def _memoized(operation: Callable[[Size, Size], Size]) -> Callable[[Size, Size], Size]:
    """Caches a binary operation on sizes. A program has few sizes, and does the same sums on them at every layer.

    Ragged symbols of two programs may be equal and yet be padded differently, so the padding is part of the key.
    """
    cached = functools.lru_cache(_CACHE_SIZE, typed=True)(lambda a, b, *padding: operation(a, b))
    return lambda a, b: cached(a, b, _ragged(a), _ragged(b))


@_memoized
def _add(a: Size, b: Size) -> Size:
    return _polynomial([*terms(a), *terms(b)])


@_memoized
def _multiply(a: Size, b: Size) -> Size:
    if math.prod(sum(len(monomial) for monomial, _ in terms(size)) for size in (a, b)) > limits.SIZE_PRODUCTS:
        _refuse(f"{limits.SIZE_PRODUCTS:,} products to multiply out")
    return _polynomial((tuple(sorted(m + n)), i * j) for m, i in terms(a) for n, j in terms(b))


def _polynomial(summands: Iterable[tuple[_Monomial, int]]) -> Size:
    """Sums terms into the canonical form, which is an `int` if only a constant is left."""
    totals: Counter[_Monomial] = Counter()
    for monomial, k in summands:
        totals[monomial] += k
    kept = sorted(((monomial, k) for monomial, k in totals.items() if k), key=lambda term: (-len(term[0]), term[0]))
    if not (kept and kept[0][0]):
        return totals[()]
    if max(abs(k) for _, k in kept) >> limits.SIZE_COEFFICIENT_BITS:
        _refuse(f"{limits.SIZE_COEFFICIENT_BITS:,} bits in a coefficient")
    return _if_short(Symbolic(tuple(kept)))


def _compound(text: str, kind: str, operands: tuple[Size, ...]) -> Size:
    """A size that is one new division, minimum or maximum, taken as it stands."""
    depth = 1 + max(atom.depth for operand in operands for monomial, _ in terms(operand) for atom in monomial)
    if depth > limits.SIZE_DEPTH:
        _refuse(f"{limits.SIZE_DEPTH} levels of `//`, `minimum` and `maximum`")
    return _if_short(_from_atom(Atom(text, kind, operands, depth=depth)))


def _if_short(size: Symbolic) -> Symbolic:
    """Returns the size, or refuses it if its text is over the limit."""
    if len(str(size)) > limits.SIZE_CHARACTERS:
        _refuse(f"{limits.SIZE_CHARACTERS:,} characters")
    return size


def _refuse(amount: str) -> NoReturn:
    raise Mistake(Code.LIMIT, f"a symbolic size grows to more than {amount}", "declare a simpler size on the way")


def _linear_atoms(size: Size) -> Iterator[tuple[Atom, int, Size]]:
    """Yields `(atom, k, rest)` for each way to write `size` as `k * atom + rest`, where the atom is no symbol."""
    return ((m[0], k, size - k * _from_atom(m[0])) for m, k in terms(size) if len(m) == 1 and m[0].operands)


def _atom_nonnegative(atom: Atom) -> bool:
    return (any if atom.kind == "maximum" else all)(map(nonnegative, atom.operands))


def _substitute_terms(size: Symbolic, dims: Mapping[str, Size]) -> Size:
    total: Size = 0
    for monomial, k in size.terms:
        term: Size = k
        for atom in monomial:
            term *= _substitute_atom(atom, dims)
        total += term
    return total


def _substitute_atom(atom: Atom, dims: Mapping[str, Size]) -> Size:
    if atom.kind == "symbol":
        return dims[atom.text] if atom.text in dims else _from_atom(atom)
    operands = [substitute(operand, dims) for operand in atom.operands]
    return 0 if atom.kind == "//" and operands[1] == 0 else _FUNCTIONS[atom.kind](*operands)


@_memoized
def _floor_divide(dividend: Size, divisor: Size) -> Size:
    """`dividend // divisor`, in canonical form.

    For a constant divisor, it takes out whole multiples, cancels a common factor, and merges nested divisions.
    """
    if isinstance(divisor, Symbolic):
        quotient = _divide_exactly(dividend, divisor)
        return _quotient_atom(dividend, divisor) if quotient is None else quotient
    if divisor < 0:
        return -dividend // -divisor
    whole = _polynomial((monomial, k // divisor) for monomial, k in terms(dividend))
    rest = dividend - whole * divisor
    if isinstance(rest, int):
        return whole
    common = math.gcd(divisor, *(k for monomial, k in rest.terms if monomial))
    if common > 1:
        return whole + _polynomial((monomial, k // common) for monomial, k in rest.terms) // (divisor // common)
    for atom, k, others in _linear_atoms(rest):
        if k == 1 and atom.kind == "//" and isinstance(inner := atom.operands[1], int):
            return whole + (atom.operands[0] + inner * others) // (inner * divisor)
    return whole + _quotient_atom(rest, divisor)


def _divide_exactly(dividend: Size, divisor: Symbolic) -> Size | None:
    """Polynomial long division, or `None` if it leaves a remainder."""
    leading, scale = divisor.terms[0]
    quotient: Size = 0
    while dividend != 0:
        monomial, k = terms(dividend)[0]
        if k % scale or Counter(leading) - Counter(monomial):
            return None
        term = _polynomial([(tuple(sorted((Counter(monomial) - Counter(leading)).elements())), k // scale)])
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def _quotient_atom(dividend: Size, divisor: Size) -> Size:
    texts = [str(size) if str(size).isalnum() else f"({size})" for size in (dividend, divisor)]
    return _compound(" // ".join(texts), "//", (dividend, divisor))


def _extreme(kind: str, sign: int, sizes: tuple[Size, ...]) -> Size:
    """The maximum (`sign` 1) or minimum (`sign` -1) of sizes, without those that another provably makes redundant."""
    if len(numbers := [size for size in sizes if isinstance(size, int)]) == len(sizes):
        return max(numbers) if sign > 0 else min(numbers)
    kept: list[Size] = []
    for size in (each for outer in sizes for each in _unnest(kind, outer)):
        if not any(nonnegative(sign * (other - size)) for other in kept):
            kept = [other for other in kept if not nonnegative(sign * (size - other))] + [size]
    if len(kept) == 1:
        return kept[0]
    kept.sort(key=str, reverse=True)
    text = functools.reduce(lambda a, b: f"{kind}({a}, {b})", map(str, kept))
    return _compound(text, kind, tuple(kept))


def _unnest(kind: str, size: Size) -> list[Size]:
    """The candidates that a size adds to an outer extreme of this `kind`.

    Inside another maximum, `maximum(a, b) + c` is the two candidates `a + c` and `b + c`.
    """
    for atom, k, rest in _linear_atoms(size):
        if atom.kind == kind and k == 1:
            return [operand + rest for operand in atom.operands]
    return [size]
