"""Has the module's code take a symbolic size for the plain number that it is in a call."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch

_PLAIN = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


class Disguise:
    """Shadows `isinstance` and `type` in the given globals, so that they take a `SymInt` for an `int`, and so on.

    used: whether either has been asked about a symbolic value.
    """

    def __init__(self, namespaces: Collection[dict[str, Any]]) -> None:
        self._namespaces, self.used = namespaces, False

    @contextlib.contextmanager
    def worn(self) -> Iterator[None]:
        """Puts the shadows in place for a while, wherever those names are not taken."""
        plain = self._plain

        class AsType(type):
            """The metaclass of the shadow of `type`, which must both answer calls and serve as a class."""

            def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
                return type(*map(plain, arguments), **keywords)

            def __instancecheck__(cls, value: object) -> bool:
                return isinstance(value, type)

        shadows = {
            "isinstance": lambda value, kinds: isinstance(plain(value), kinds),
            "type": AsType("type", (type,), {}),
        }
        added = [(space, name) for space in self._namespaces for name in shadows if name not in space]
        try:
            for space, name in added:
                space[name] = shadows[name]
            yield
        finally:
            for space, name in added:
                space.pop(name, None)

    def _plain(self, value: object) -> object:
        self.used |= type(value) in _PLAIN
        return _PLAIN.get(type(value), value)
