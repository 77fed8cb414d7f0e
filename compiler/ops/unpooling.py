"""`max_unpool`, which scatters what a max pool found back to where it lay."""

from cgraph.compiler.ir.graph import Value
from cgraph.compiler.ir.sizes import Size, product
from cgraph.compiler.ops.call import Call, Ints
from cgraph.compiler.ops.filling import full
from cgraph.compiler.ops.pooling import geometry
from cgraph.compiler.ops.registry import operation, with_ranks
from cgraph.compiler.ops.scattering import put_along_dim
from cgraph.compiler.ops.shape import reshaped


@operation("Pooling", *with_ranks("max_unpool"))
def max_unpool(
    call: Call,
    input: Value,
    indices: Value,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: tuple[Size, ...] | None = None,
) -> Value:
    """Zeros, with `input` at the `indices` that a max pool gave. By default its windows just cover the result."""
    rank, windows = call.spatial_rank, zip(*geometry(call, input, kernel_size, stride, padding))
    call.require_shape(indices, input.shape, f"`indices` of `{call.name}`")
    leading, pooled = input.shape[:-rank], input.shape[-rank:]
    if output_size is None:
        output_size = tuple((size - 1) * step + kernel - 2 * pad for size, (kernel, step, pad) in zip(pooled, windows))
    complaint = f"needs {rank} or {input.rank} values for `output_size`, found {len(output_size)}"
    call.expect(len(output_size) in (rank, input.rank), complaint, argument="output_size")
    values, places = (reshaped(call, each, (*leading, product(pooled))) for each in (input, indices))
    zeros = full(call, (*[1] * len(leading), product(output_size[-rank:])), 0, dtype=input.dtype)
    result = put_along_dim(call, zeros, places, values, -1, negative=False)
    return reshaped(call, result, (*leading, *output_size[-rank:]))
