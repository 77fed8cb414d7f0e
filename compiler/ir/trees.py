"""Walks the nested tuples and dataclasses that operations and kernels are made of.

A dataclass that compares by identity, such as a node or a buffer, is a leaf.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from cgraph.compiler.ir.sizes import Size, Symbolic, padded, substitute, symbols

Tree = TypeVar("Tree")
Leaf = TypeVar("Leaf")


def leaves(tree: object, kind: type[Leaf]) -> Iterator[Leaf]:
    if isinstance(tree, kind):
        yield tree
    else:
        for child in tree if isinstance(tree, tuple) else _fields(tree).values():
            yield from leaves(child, kind)


def replace_leaves(tree: Tree, kind: type[Leaf], replacement: Callable[[Leaf], object]) -> Tree:
    def walk(part: Any) -> Any:
        if isinstance(part, kind):
            return replacement(part)
        if isinstance(part, tuple):
            return tuple(map(walk, part))
        fields = _fields(part)
        return dataclasses.replace(part, **{name: walk(child) for name, child in fields.items()}) if fields else part

    result: Tree = walk(tree)
    return result


def with_dims(tree: Tree, dims: Mapping[str, Size]) -> Tree:
    return replace_leaves(tree, Symbolic, lambda size: substitute(size, dims))


def as_padded(tree: Tree) -> Tree:
    return replace_leaves(tree, Symbolic, padded)


def symbols_in(tree: object) -> list[str]:
    return sorted({name for size in leaves(tree, Symbolic) for name in symbols(size)})


def _fields(tree: object) -> dict[str, Any]:
    return {name: getattr(tree, name) for name in _field_names(type(tree))}  # type: ignore[arg-type]


@functools.cache
def _field_names(kind: type) -> tuple[str, ...]:
    if kind is Symbolic or not dataclasses.is_dataclass(kind) or kind.__eq__ is object.__eq__:
        return ()
    return tuple(field.name for field in dataclasses.fields(kind))
