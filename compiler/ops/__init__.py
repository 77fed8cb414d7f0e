"""The language's operations. Each keeps its signature, shape rule, NumPy meaning and lowering together."""

from cgraph.compiler.ops import (  # noqa: F401 (importing a family registers it)
    activations,
    arithmetic,
    convolution,
    dense,
    filling,
    indexing,
    interpolation,
    measures,
    normalization,
    padding,
    pooling,
    rearrange,
    recurrent,
    reduction,
    sequences,
    shape,
    transposed,
)
from cgraph.compiler.ops.registry import OPERATIONS

__all__ = ["OPERATIONS"]
