"""Many values for a program's dimensions, at which sizes and conditions on them are worked out all at once."""

import functools
import math
from collections.abc import Iterable, Mapping

import numpy as np

from cgraph.compiler.ir.sizes import Atom, Dims, Size, atoms, terms
from cgraph.compiler.ir.types import Array

_DENSE, _NEAR, _MIXED = 1 << 12, 1 << 6, 1 << 11
_MAGNITUDES = [int(1.1**k) for k in range(80, 220)]
_FUNCTIONS = {"//": np.floor_divide, "minimum": np.minimum, "maximum": np.maximum}


class Samples:
    """Values around an `example`. A set of them is a mask.

    Each dimension moves alone: over all small sizes, those past the example's, those around each number that the
    `landmarks` have in them, and some of every magnitude. Then they all move together, near the example.

    values: those of each dimension.
    """

    def __init__(self, example: Dims, landmarks: Iterable[Size]) -> None:
        parts = (part for size in landmarks for part in (size, *(o for atom in atoms(size) for o in atom.operands)))
        numbers = {abs(k) for part in parts for _, k in terms(part) if abs(k) < _MAGNITUDES[-1]}
        far = [*_MAGNITUDES, *(number + step for number in numbers for step in range(-2, 3))]
        self._lines, self._random = {}, np.random.default_rng(0)
        columns: dict[str, list[Array]] = {name: [] for name in example}
        self._count = 0
        for name, size in example.items():
            line = np.unique([*range(_DENSE), *range(max(size - _NEAR, 0), size + _DENSE), *far])
            line = line[line > 0]
            self._lines[name] = slice(self._count, self._count + len(line))
            self._count += len(line)
            for other, column in columns.items():
                column.append(line if other == name else np.full(len(line), example[other]))
        self._count += _MIXED
        self.values: Mapping[str, Array] = {
            name: np.concatenate([*column, example[name] + self._random.integers(_NEAR, size=_MIXED)])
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
        return not any((mask[line][:-1] > mask[line][1:]).any() for line in self._lines.values())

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
