"""The table of ONNX operators.

A converter takes the node, then its inputs in order, then its attributes by name. Where a later opset made an attribute
an input, one parameter takes both. An attribute that a converter does not name is refused, never ignored.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cgraph.compiler.importers.draft import Draft, Tensor
from cgraph.compiler.importers.maths import sizes_in
from cgraph.compiler.importers.moves import axis_of
from cgraph.compiler.ops.registry import Function

Integers = Tensor | Sequence[int]
CONVERTERS: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Node:
    """`title` would suit a layer. `sole_reader` says, for each input, whether no other node reads it."""

    draft: Draft
    kind: str
    opset: int
    title: str
    outputs: int
    sole_reader: Sequence[bool]


def converts(*kinds: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(kinds, function))
        return function

    return register


def axes_in(axes: Integers | None, rank: int) -> list[int]:
    return [] if axes is None else [axis_of(axis, rank) for axis in sizes_in(axes, "`axes`")]
