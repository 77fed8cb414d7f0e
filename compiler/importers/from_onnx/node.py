"""The table of ONNX operators.

A converter takes the node, then its inputs in order, then its attributes by name. Where a later opset made an attribute
an input, one parameter takes both. An attribute that a converter does not name is refused, never ignored, unless
it passes its `**options` on to another.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from cgraph.compiler.importers.builder import ProgramBuilder, Tensor
from cgraph.compiler.importers.converters import Converters
from cgraph.compiler.importers.maths import sizes_in
from cgraph.compiler.importers.moves import axis_of
from cgraph.grammar.diagnostics import Code, Mistake

Integers = Tensor | Sequence[int]
CONVERTERS = Converters()
converts = CONVERTERS.converts


@dataclass(frozen=True)
class Widened:
    """A tensor with its element type in the model. That matters for a small integer, which is held in a wider one."""

    tensor: Tensor
    data_type: int


@dataclass(frozen=True)
class Refused:
    """A node that could not be converted. With no `mistake`, its operator is not supported in any form."""

    node: Any
    mistake: Mistake | None = None


class Unconverted(Exception):
    """Some nodes of a branch or of a loop's body were refused."""

    def __init__(self, refused: Sequence[Refused]) -> None:
        self.refused = refused

    @property
    def is_about_shapes(self) -> bool:
        """Whether they only got tensors that they cannot take, and so would fail in any runtime."""
        return all(each.mistake and each.mistake.code in (Code.SHAPE, Code.RANK) for each in self.refused)


class Subgraphs(Protocol):
    """The methods of the `Walker` by which a converter has the graphs in its attributes converted."""

    def subgraph(
        self, graph: Any, inputs: Mapping[str, Any] | None = None, outputs: Sequence[str] | None = None
    ) -> list[Any]: ...

    def survey(self, graph: Any) -> None: ...


@dataclass(frozen=True)
class OnnxNode:
    """What a converter is told of its node, besides its inputs and attributes.

    kind: the operator, such as `Conv`.
    opset: the model's version of the standard operators.
    title: a name for a layer that is made of it.
    outputs: how many outputs the model asks of it.
    sole_reader: for each input, whether nothing else reads it.
    widened: for each input that is a widened integer, its own element type.
    """

    builder: ProgramBuilder
    walker: Subgraphs
    kind: str
    opset: int
    title: str
    outputs: int
    sole_reader: Sequence[bool]
    widened: Sequence[int | None]


def axes_in(axes: Integers | None, rank: int) -> list[int]:
    """The axes that an input or an attribute lists, counted from the front."""
    return [] if axes is None else [axis_of(axis, rank) for axis in sizes_in(axes, "`axes`")]
