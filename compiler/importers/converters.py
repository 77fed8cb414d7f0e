"""An importer's table of operators."""

from collections.abc import Callable
from typing import Any

from cgraph.compiler.ops.registry import Function


class Converters(dict[str, Callable[..., Any]]):
    def converts(self, *kinds: str) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            self.update(dict.fromkeys(kinds, function))
            return function

        return register
