"""The language's library: every operation, by name. Importing a family of operations registers it."""

from cgraph.compiler.ops import (  # noqa: F401
    activations,
    arithmetic,
    branching,
    convolution,
    cumulative,
    dense,
    einsum,
    filling,
    filter_gradient,
    frames,
    indexing,
    interpolation,
    measures,
    normalization,
    padding,
    pooling,
    rearrange,
    reduction,
    sampling,
    scattering,
    sequences,
    shape,
    sorting,
    spectra,
    training,
    transposed,
    trigonometry,
    unpooling,
)
from cgraph.compiler.ops.registry import OPERATIONS
from cgraph.compiler.recurrence import batched, recurrent  # noqa: F401

__all__ = ["OPERATIONS"]
