"""The table of ATen operators. A converter takes the node, and then the operator's own arguments.

An operator that has none is left to PyTorch to decompose into those that do.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cgraph.compiler.importers.builder import ProgramBuilder
from cgraph.compiler.importers.converters import Converters
from cgraph.compiler.importers.from_torch.sizes import Sizes
from cgraph.compiler.importers.refusals import refusal
from cgraph.compiler.ir.sizes import Shape
from cgraph.compiler.ir.types import DType

CONVERTERS = Converters()
converts = CONVERTERS.converts
IGNORED = {"_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range_for_size"}
IGNORED |= {"sym_size", "sym_numel", "sym_stride"}


@dataclass(frozen=True)
class Node:
    """`results` are the fake tensors of the trace. What a converter gives is converted to their element types."""

    builder: ProgramBuilder
    kind: str
    overload: str
    title: str
    results: Sequence[Any]
    sizes: Sizes

    @property
    def shape(self) -> Shape:
        return tuple(map(self.sizes.size, self.results[0].shape))

    @property
    def dtype(self) -> DType:
        return dtype_of(self.results[0].dtype)


def name_of(target: Any) -> str | None:
    """`None` for a Python function, as is used on sizes."""
    if isinstance(target, torch._ops.OpOverload):
        name: str = target.name().partition(".")[0]
        return name.removeprefix("aten::").removeprefix("cgraph::")
    return str(target) if isinstance(target, torch._ops.OperatorBase) else None


def dtype_of(dtype: Any) -> DType:
    for each in DType:
        if str(dtype) == f"torch.{each.numpy.name}":
            return each
    raise refusal(f"the element type `{dtype}` is not supported")
