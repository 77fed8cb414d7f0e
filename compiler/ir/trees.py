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


class Opaque:
    """A leaf that has symbolic sizes within it, as a cell does. A walk for those goes inside."""

    @property
    def sizes(self) -> tuple[Symbolic, ...]:
        raise NotImplementedError

    def with_sizes(self, replacement: Callable[[Symbolic], object]) -> "Opaque":
        raise NotImplementedError


def leaves(tree: object, kind: type[Leaf]) -> Iterator[Leaf]:
    """Yields every instance of `kind` in a tree, from left to right, without looking inside one."""
    waiting = [tree]
    while waiting:
        if isinstance(part := waiting.pop(), kind):
            yield part
        elif isinstance(part, tuple):
            waiting += reversed(part)
        elif names := _field_names(part.__class__):  # type: ignore[arg-type]
            waiting += [getattr(part, name) for name in reversed(names)]
        elif kind is Symbolic and isinstance(part, Opaque):
            waiting.append(part.sizes)


def replace_leaves(tree: Tree, kind: type[Leaf], replacement: Callable[[Leaf], object]) -> Tree:
    """A copy of a tree with `replacement` applied to every instance of `kind`."""

    def walk(part: Any) -> Any:
        if isinstance(part, kind):
            return replacement(part)
        if isinstance(part, tuple):
            return tuple(map(walk, part))
        if names := _field_names(part.__class__):
            return part.__class__(**{name: walk(getattr(part, name)) for name in names})
        return part.with_sizes(walk) if kind is Symbolic and isinstance(part, Opaque) else part

    result: Tree = walk(tree)
    return result


def with_item(items: tuple[Leaf, ...], place: int, item: Leaf) -> tuple[Leaf, ...]:
    """A copy of a tuple with the item at `place` replaced."""
    return (*items[:place], item, *items[place + 1 :])


def with_dims(tree: Tree, dims: Mapping[str, Size]) -> Tree:
    """The tree with `dims` substituted into every symbolic size."""
    return replace_leaves(tree, Symbolic, lambda size: substitute(size, dims)) if dims else tree


def binder(tree: Tree) -> Callable[[Mapping[str, Size]], Tree]:
    """A quicker `with_dims` for a tree that is bound many times. It rebuilds only the parts that have symbols."""
    return _binder(tree) or (lambda dims: tree)


def _binder(part: Any) -> Callable[[Mapping[str, Size]], Any] | None:
    if isinstance(part, Symbolic):
        return functools.partial(substitute, part)
    names = _field_names(part.__class__)
    items = list(part) if isinstance(part, tuple) else [getattr(part, name) for name in names]
    varying = [(place, bind) for place, item in enumerate(items) if (bind := _binder(item))]

    def bound(dims: Mapping[str, Size]) -> Any:
        own = items.copy()
        for place, bind in varying:
            own[place] = bind(dims)
        return part.__class__(**dict(zip(names, own))) if names else tuple(own)

    return bound if varying else None


def as_padded(tree: Tree) -> Tree:
    """The tree with every ragged size replaced by its padded size."""
    return replace_leaves(tree, Symbolic, padded)


def symbols_in(tree: object) -> list[str]:
    return sorted({name for size in leaves(tree, Symbolic) for name in symbols(size)})


@functools.cache
def _field_names(kind: type) -> tuple[str, ...]:
    """The fields to walk in an instance of a class. A leaf has none."""
    if kind is Symbolic or not dataclasses.is_dataclass(kind) or kind.__eq__ is object.__eq__:
        return ()
    return tuple(field.name for field in dataclasses.fields(kind))
