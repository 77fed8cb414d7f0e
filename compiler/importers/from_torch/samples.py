"""Many values for a program's dimensions, at which sizes and conditions on them are worked out all at once."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from cgraph.compiler.ir.sizes import Atom, Dims, Size, atoms, terms
from cgraph.compiler.ir.types import Array

_DENSE, _NEAR, _MIXED = 1 << 12, 1 << 6, 1 << 11
_MAGNITUDES = [int(1.1**k) for k in range(44, 220)]
_FUNCTIONS = {"//": np.floor_divide, "minimum": np.minimum, "maximum": np.maximum}


class Points:
    """Values for some dimensions, with an array for each. A set of them is a mask."""

    def __init__(self, values: Mapping[str, Array]) -> None:
        self.values = values
        self._count = len(next(iter(values.values())))
        self._atoms: dict[Atom, Array] = {}

    def of(self, size: Size) -> Array:
        """A size's value at each point. Any other dimension, as one that lengths measure, is given values at random."""
        products = (math.prod(map(self._atom, monomial), start=k) for monomial, k in terms(size))
        return np.asarray(sum(products, np.zeros(self._count, np.int64)))

    def holding(self, slacks: Iterable[Size]) -> Array:
        """The points at which none of these sizes is negative."""
        return functools.reduce(np.logical_and, (self.of(slack) >= 0 for slack in slacks), np.ones(self._count, bool))

    def at(self, index: int) -> Dims:
        return {name: int(values[index]) for name, values in self.values.items()}

    def _atom(self, atom: Atom) -> Array:
        if atom.text in self.values:
            return self.values[atom.text]
        if atom not in self._atoms and not atom.operands:
            self._atoms[atom] = np.random.default_rng([*atom.text.encode()]).integers(1, _NEAR, size=self._count)
        elif atom not in self._atoms:
            with np.errstate(divide="ignore"):
                self._atoms[atom] = functools.reduce(_FUNCTIONS[atom.kind], map(self.of, atom.operands))
        return self._atoms[atom]


class Samples(Points):
    """Points around some `centres`, of which the first is the example's.

    From each centre, each dimension moves alone: over the small sizes, those near the centre's, those around the first
    multiples of each number that the `landmarks` have in them, and some of every magnitude. Then all move together,
    near the example.
    """

    def __init__(self, centres: Sequence[Dims], landmarks: Iterable[Size]) -> None:
        parts = (part for size in landmarks for part in (size, *(o for atom in atoms(size) for o in atom.operands)))
        numbers = {abs(k) for part in parts for _, k in terms(part) if abs(k) < _MAGNITUDES[-1]}
        far = [*_MAGNITUDES, *(k * number + step for number in numbers for k in range(1, 5) for step in range(-2, 3))]
        self._lines: list[slice] = []
        columns: dict[str, list[Array]] = {name: [] for name in centres[0]}
        for centre, name in itertools.product(centres, columns):
            span = _DENSE if centre is centres[0] else _NEAR
            line = np.unique([*range(span), *range(centre[name] - _NEAR, centre[name] + span), *far])
            line, start = line[line > 0], sum(map(len, columns[name]))
            self._lines.append(slice(start, start + len(line)))
            for other, column in columns.items():
                column.append(line if other == name else np.full(len(line), centre[other]))
        random = np.random.default_rng(0)
        for name, column in columns.items():
            column.append(centres[0][name] + random.integers(_NEAR, size=_MIXED))
        super().__init__({name: np.concatenate(column) for name, column in columns.items()})

    def only_grows(self, mask: Array) -> bool:
        """Whether a sample stays in the set as any one dimension grows, as it does in that of a lower bound."""
        return not any((mask[line][:-1] > mask[line][1:]).any() for line in self._lines)
