"""Frozen dataclasses that are quick to define.

`dataclass` compiles the source of every method of every class as it is imported, though a program uses few of them.
With a class for each operation and each kind of syntax, that would be a third of the time that a start takes.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import MISSING
from typing import Any, TypeVar, dataclass_transform, overload

Kind = TypeVar("Kind", bound=type)


@overload
def frozen(kind: Kind, /) -> Kind: ...
@overload
def frozen(*, eq: bool = True, kw_only: bool = False) -> Callable[[Kind], Kind]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(kind: Any = None, /, *, eq: bool = True, kw_only: bool = False) -> Any:
    """As `dataclass(frozen=True)`. `__init__` is compiled for the first instance, and the other methods never.

    It has no `InitVar`, no `hash=`, and no factory for a field with `init=False`.
    """
    if kind is None:
        return functools.partial(frozen, eq=eq, kw_only=kw_only)
    dataclasses.dataclass(kind, frozen=True, kw_only=kw_only, init=False, repr=False, eq=False)
    fields = dataclasses.fields(kind)
    compared = _getter([each.name for each in fields if each.compare])
    shown = [each.name for each in fields if each.repr]

    def __init__(self: Any, /, *arguments: object, **keywords: object) -> None:
        kind.__init__ = _initializer(kind)
        kind.__init__(self, *arguments, **keywords)

    def __repr__(self: Any) -> str:
        return f"{type(self).__qualname__}({', '.join([f'{name}={getattr(self, name)!r}' for name in shown])})"

    def __eq__(self: Any, other: object) -> Any:
        return compared(self) == compared(other) if type(other) is type(self) else NotImplemented

    def __hash__(self: Any) -> int:
        return hash(compared(self))

    methods: list[Any] = [__init__, __repr__, __eq__, __hash__] if eq else [__init__, __repr__]
    for method in methods:
        if not vars(kind).get(method.__name__):
            setattr(kind, method.__name__, method)
    return kind


def _initializer(kind: Any) -> Any:
    """Writes and compiles a class's `__init__`, since one that served every class would be twice as slow."""
    fields = {each.name: each for each in dataclasses.fields(kind) if each.init}
    positional, keywords, body = ["self"], list[str](), ["pass"]
    for name, field in fields.items():
        has_factory = field.default_factory is not MISSING
        is_optional = has_factory or field.default is not MISSING
        (keywords if field.kw_only else positional).append(f"{name}=_fields[{name!r}].default" if is_optional else name)
        made = f"_fields[{name!r}].default_factory() if {name} is MISSING else {name}"
        body.append(f"_set(self, {name!r}, {made if has_factory else name})")
    if hasattr(kind, "__post_init__"):
        body.append("self.__post_init__()")
    parameters = [*positional, "*", *keywords] if keywords else positional
    scope: dict[str, Any] = {"_fields": fields, "_set": object.__setattr__, "MISSING": MISSING}
    exec(compile(f"def __init__({', '.join(parameters)}): {'; '.join(body)}", f"<{kind.__name__}>", "exec"), scope)
    return scope["__init__"]


def _getter(names: Sequence[str]) -> Callable[[object], tuple[object, ...]]:
    """A function that gives these attributes. `attrgetter` gives a tuple only for several."""
    return operator.attrgetter(*names) if len(names) > 1 else lambda item: tuple([getattr(item, n) for n in names])
