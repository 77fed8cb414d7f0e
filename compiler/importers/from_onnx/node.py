"""The table of ONNX operators.

A converter takes the node, then its inputs in order, then its attributes by name. Where a later opset made an attribute
an input, one parameter takes both. An attribute that a converter does not name is refused, never ignored.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from cgraph.compiler.importers.builder import ProgramBuilder, Tensor
from cgraph.compiler.importers.converters import Converters
from cgraph.compiler.importers.maths import sizes_in
from cgraph.compiler.importers.moves import axis_of

Integers = Tensor | Sequence[int]
CONVERTERS = Converters()
converts = CONVERTERS.converts


@dataclass(frozen=True)
class OnnxNode:
    """What a converter is told of its node, besides its inputs and attributes.

    kind: the operator, such as `Conv`.
    opset: the model's version of the standard operators.
    title: a name for a layer that is made of it.
    outputs: how many outputs the model asks of it.
    sole_reader: for each input, whether nothing else reads it.
    """

    builder: ProgramBuilder
    kind: str
    opset: int
    title: str
    outputs: int
    sole_reader: Sequence[bool]


def axes_in(axes: Integers | None, rank: int) -> list[int]:
    """The axes that an input or an attribute lists, counted from the front."""
    return [] if axes is None else [axis_of(axis, rank) for axis in sizes_in(axes, "`axes`")]
