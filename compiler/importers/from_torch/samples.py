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


class Samples:
    """Values around some `centres`, of which the first is the example's. A set of them is a mask.

    From each centre, each dimension moves alone: over the small sizes, those near the centre's, those around each
    number that the `landmarks` have in them, and some of every magnitude. Then all move together, near the example.

    values: those of each dimension.
    """

    def __init__(self, centres: Sequence[Dims], landmarks: Iterable[Size]) -> None:
        parts = (part for size in landmarks for part in (size, *(o for atom in atoms(size) for o in atom.operands)))
        numbers = {abs(k) for part in parts for _, k in terms(part) if abs(k) < _MAGNITUDES[-1]}
        far = [*_MAGNITUDES, *(number + step for number in numbers for step in range(-2, 3))]
        self._random = np.random.default_rng(0)
        self._lines: list[slice] = []
        self._count = 0
        columns: dict[str, list[Array]] = {name: [] for name in centres[0]}
        for centre, name in itertools.product(centres, columns):
            span = _DENSE if centre is centres[0] else _NEAR
            line = np.unique([*range(span), *range(centre[name] - _NEAR, centre[name] + span), *far])
            line = line[line > 0]
            self._lines.append(slice(self._count, self._count + len(line)))
            self._count += len(line)
            for other, column in columns.items():
                column.append(line if other == name else np.full(len(line), centre[other]))
        self._count += _MIXED
        self.values: Mapping[str, Array] = {
            name: np.concatenate([*column, centres[0][name] + self._random.integers(_NEAR, size=_MIXED)])
            for name, column in columns.items()
        }
        self._atoms: dict[Atom, Array] = {}

    def of(self, size: Size) -> Array:
        """A size's value at each sample. A dimension that lengths measure is given values at random."""
        products = (math.prod(map(self._atom, monomial), start=k) for monomial, k in terms(size))
        return np.asarray(sum(products, np.zeros(self._count, np.int64)))

    def holding(self, slacks: Iterable[Size]) -> Array:
        """The samples at which none of these sizes is negative."""
        return functools.reduce(np.logical_and, (self.of(slack) >= 0 for slack in slacks), np.ones(self._count, bool))

    def only_grows(self, mask: Array) -> bool:
        """Whether a sample stays in the set as any one dimension grows, as it does in that of a lower bound."""
        return not any((mask[line][:-1] > mask[line][1:]).any() for line in self._lines)

    def at(self, index: int) -> Dims:
        return {name: int(values[index]) for name, values in self.values.items()}

    def _atom(self, atom: Atom) -> Array:
        if atom.text in self.values:
            return self.values[atom.text]
        if atom not in self._atoms and not atom.operands:
            self._atoms[atom] = self._random.integers(1, _NEAR, size=self._count)
        elif atom not in self._atoms:
            with np.errstate(divide="ignore"):
                self._atoms[atom] = functools.reduce(_FUNCTIONS[atom.kind], map(self.of, atom.operands))
        return self._atoms[atom]
