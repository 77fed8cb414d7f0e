"""The table in which an importer finds its converters."""

import importlib
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any

from cgraph.compiler.ops.registry import Function


class Converters(dict[str, Callable[..., Any]]):
    """Maps an operator's name to its converter: the function that writes it as operations of the language."""

    def converts(self, *kinds: str) -> Callable[[Function], Function]:
        """A decorator that registers a function as the converter of these operators."""

        def register(function: Function) -> Function:
            self.update(dict.fromkeys(kinds, function))
            return function

        return register


def load_families(package: ModuleType) -> None:
    """Imports every module of a package of converters, which registers them."""
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
