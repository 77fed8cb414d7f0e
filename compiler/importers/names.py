"""Names in an imported program: those of its weights, and identifiers for the model's other names."""

import re
from collections import Counter
from collections.abc import Iterable

from cgraph.compiler.checker.constants import LITERALS
from cgraph.compiler.ir.types import DType

_RESERVED = {"_", "for", "in", "if", "else", "and", "or", "not", *LITERALS, *DType}


def is_identifier(name: str) -> bool:
    return bool(re.fullmatch(r"[^\W\d]\w*", name)) and name not in _RESERVED


def identifier(name: str) -> str:
    """The name as an identifier of the language, by the rules in docs/onnx.md."""
    if is_identifier(name):
        return name
    text = re.sub(r"\W+", "_", name).strip("_") or "x"
    if text in _RESERVED:
        return f"{text}_"
    return text if is_identifier(text) else f"x{text}"


def weight_norm_pairs(name: str) -> list[tuple[str, str]]:
    """The names of a weight's magnitude and direction, under PyTorch's old `weight_norm` and under its new one."""
    layer, dot, own = name.rpartition(".")
    parametrized = f"{layer}{dot}parametrizations.{own}"
    return [(f"{name}_g", f"{name}_v"), (f"{parametrized}.original0", f"{parametrized}.original1")]


def weight_norm_name(direction: str) -> str:
    """The name of the weight whose direction has this name."""
    return re.sub(r"_v$|parametrizations\.(\w+)\.original1$", r"\1", direction)


class Names:
    """Hands out each name once, and numbers the repeats from 2."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._tries: Counter[str] = Counter()

    def fresh(self, wanted: str, suffixes: Iterable[str] = ("",)) -> str:
        """Claims a name like `wanted` that is free with each of the `suffixes`."""
        while True:
            self._tries[wanted] += 1
            name = wanted if self._tries[wanted] == 1 else f"{wanted}_{self._tries[wanted]}"
            if self._taken.isdisjoint(claimed := {name + suffix for suffix in suffixes}):
                self._taken |= claimed
                return name

    def identifiers(self, names: Iterable[str]) -> dict[str, str]:
        """A fresh identifier for each name. Those that are identifiers already go first, and so stay as they are."""
        ordered = sorted(dict.fromkeys(names), key=lambda name: not is_identifier(name))
        return {name: self.fresh(identifier(name)) for name in ordered}
