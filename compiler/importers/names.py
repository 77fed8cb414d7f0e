"""A model's names: those of its weights, and the identifiers that docs/importing.md makes of the others."""

import re
from collections import Counter
from collections.abc import Iterable

from cgraph.compiler.checker.constants import LITERALS
from cgraph.compiler.ir.types import DType

_RESERVED = {"_", "for", "in", "if", "else", "and", "or", "not", *LITERALS, *DType}


def is_identifier(name: str) -> bool:
    return bool(re.fullmatch(r"[^\W\d]\w*", name)) and name not in _RESERVED


def identifier(name: str) -> str:
    if is_identifier(name):
        return name
    text = re.sub(r"\W+", "_", name).strip("_") or "x"
    return f"{text}_" if text in _RESERVED else text if is_identifier(text) else f"x{text}"


def weight_norm_pairs(name: str) -> list[tuple[str, str]]:
    """The magnitude and the direction, as the old and the new `weight_norm` name them."""
    layer, dot, own = name.rpartition(".")
    parametrized = f"{layer}{dot}parametrizations.{own}"
    return [(f"{name}_g", f"{name}_v"), (f"{parametrized}.original0", f"{parametrized}.original1")]


class Names:
    """Hands out each name once, and numbers the repeats from 2."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._tries: Counter[str] = Counter()

    def fresh(self, wanted: str, suffixes: Iterable[str] = ("",)) -> str:
        """A name that is free with each of the `suffixes`."""
        while True:
            self._tries[wanted] += 1
            name = wanted if self._tries[wanted] == 1 else f"{wanted}_{self._tries[wanted]}"
            if self._taken.isdisjoint(claimed := {name + suffix for suffix in suffixes}):
                self._taken |= claimed
                return name

    def identifiers(self, names: Iterable[str]) -> dict[str, str]:
        """Those that are identifiers already go first, and so stay as they are."""
        ordered = sorted(dict.fromkeys(names), key=lambda name: not is_identifier(name))
        return {name: self.fresh(identifier(name)) for name in ordered}
