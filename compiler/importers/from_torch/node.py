"""The table of ATen operators. A converter takes the node, and then the operator's own arguments.

An operator that has none is left to PyTorch to decompose into those that do.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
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
# Checks, and reads of a size, whose values come from the trace.
IGNORED = {"_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range_for_size"}
IGNORED |= {"sym_size", "sym_numel", "sym_stride"}
READS = ("item", "_local_scalar_dense")  # of a tensor's one element
PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking")  # keywords that change no value


@dataclass(frozen=True)
class AtenNode:
    """What a converter is told of its node, besides the operator's arguments.

    kind, overload: the operator's names, such as `add` and `Tensor`.
    title: a name for a layer that is made of it: the path of its module, or else `kind`.
    results: the trace's fake tensors for its results. What a converter gives is cast to their element types.
    sizes: translates the symbolic sizes in those.
    loops: those that the node lies in, from the outermost, as `converters/loops.py` keeps them.
    """

    builder: ProgramBuilder
    kind: str
    overload: str
    title: str
    results: Sequence[Any]
    sizes: Sizes
    loops: list[Any] = field(default_factory=list)

    @property
    def shape(self) -> Shape:
        """The shape that PyTorch gave to the first result."""
        return tuple(map(self.sizes.size, real_shape(self.results[0])))

    @property
    def dtype(self) -> DType:
        """The element type that PyTorch gave to the first result."""
        return dtype_of(self.results[0].dtype)


def name_of(target: Any) -> str | None:
    """An operator's name without its overload, as `CONVERTERS` has it. `None` for a Python function, as on sizes."""
    if isinstance(target, torch._ops.OpOverload):
        name: str = target.name().partition(".")[0]
        return name.removeprefix("aten::").removeprefix("cgraph::")
    return str(target) if isinstance(target, torch._ops.OperatorBase) else None


def real_shape(tensor: Any) -> tuple[Any, ...]:
    """The shape that a tensor has in the program, where a complex one has a last axis for its two parts."""
    return (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)


def wraps_around(dtype: Any) -> bool:
    """Whether an element type is an integer that is narrower than the i32 in which a program holds it."""
    return dtype in (torch.uint8, torch.int8, torch.uint16, torch.int16)


def dtype_of(dtype: Any) -> DType:
    """The element type for one of PyTorch's. A complex one gives that of its parts."""
    if wraps_around(dtype):
        return DType.I32
    for each in DType:
        if str(dtype.to_real()) == f"torch.{each.numpy.name}":
            return each
    raise refusal(f"the element type `{dtype}` is not supported")
