"""The contents of constant buffers."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from cgraph.compiler.ir.graph import Arrays, Value
from cgraph.compiler.ir.sizes import all_fixed, fixed
from cgraph.compiler.ir.types import Array
from cgraph.compiler.lowering.views import Buffer, View


def contents(buffer: Buffer, constants: Arrays) -> Array:
    """The buffer's elements, flat and in its own type."""
    source = buffer.constant
    array = (
        constants[source]
        if isinstance(source, Value)
        else read(source, contents(source.buffer, constants))
        if isinstance(source, View)
        else source
    )
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(array, buffer.dtype.numpy).reshape(-1)


def read(view: View, flat: Array) -> Array:
    """A view's elements, given its buffer's contents."""
    width = view.dtype.bytes
    strides = [stride * width for stride in all_fixed(view.strides)]
    # NumPy cannot take a strided view of bf16, so it is done on the bits.
    return as_strided(flat.view(f"u{width}")[fixed(view.offset) :], all_fixed(view.shape), strides).view(flat.dtype)
