"""The text of a tiled kernel: the numbers of a tiling, and then the generated function that uses them."""

import itertools
import math

from cgraph.compiler.kernels.headers import TENSOR_CORES, table
from cgraph.compiler.kernels.program import CudaKernel
from cgraph.compiler.kernels.target import Device
from cgraph.compiler.kernels.tiled.stencil import CHUNK
from cgraph.compiler.kernels.tiled.tilings import Tiling, patch, pitch
from cgraph.compiler.kernels.views import ALIGNMENT

HEADERS = (*TENSOR_CORES, "tiled/tiled")
_NOWHERE = -(1 << 30)  # an offset that the kernel clamps to its vector of zeros


def kernel_source(kernel: CudaKernel, tiling: Tiling, device: Device) -> str:
    """The kernel under one tiling, which `tiled.cuh` takes as its `T`. It is compiled after `HEADERS`."""
    t, s, extent = tiling, tiling.stencil, patch(tiling.stencil, tiling.tile)
    strides = [math.prod(extent[axis + 1 :]) * pitch(s) for axis in range(len(extent))]
    offsets: list[int] = []
    for phase in s.phases:
        starts = [sum(offset * stride for (_, offset), stride in zip(taps, strides)) for taps in phase]
        offsets += [(start + vector) * ALIGNMENT for start in starts for vector in range(s.vectors)]
        offsets += [_NOWHERE] * (-len(offsets) % CHUNK)
    outputs = [size * len(axis.phases) for size, axis in zip(t.tile, s.axes)]
    mask = [size if axis in s.masked_axes else 1 for axis, size in enumerate(outputs)]
    numbers = [
        {
            "rank": len(s.axes),
            "phases": len(s.phases),
            "chunks": sum(s.chunks),
            "vectors": s.vectors,
            "pitch": pitch(s),
        },
        {
            "groups": s.groups,
            "filters": s.filters,
            "slab": s.slab,
            "lanes": s.lanes,
            "most_chunks": max(s.chunks),
            "pool_size": s.pool_size,
            "patch": math.prod(extent),
        },
        {name: getattr(t, name) for name in ("along", "across", "octets", "slabs", "splits", "ahead")},
        {"whole_vectors": s.whole_vectors, "channels_last": s.channels_last, "ragged": _NOWHERE in offsets},
        {"sums_in_parts": s.sums_in_parts, "mask": math.prod(mask) if s.masked_axes else 0},
        {"threads": 32 * t.warps, "together": t.blocks_per_multiprocessor(device)},
    ]
    members = [
        f"using Stored = {s.dtype.c_type};",
        f"using Operand = {s.mma.value};",
        *(f"static constexpr int {', '.join(f'{k.upper()} = {v:d}' for k, v in row.items())};" for row in numbers),
        table("int", "tile", t.tile),
        table("int", "patch", extent),
        table("int", "mask", mask),
        table("int", "pool", [axis.pool for axis in s.axes]),
        table("int", "spread", [len(axis.phases) * axis.pool for axis in s.axes]),
        table("int", "stride", [axis.stride for axis in s.axes]),
        table("int", "step", [axis.step for axis in s.axes]),
        "static __device__ const int* offsets() { return OFFSETS; }",
        "static __device__ const int* first_chunks() { return FIRST_CHUNKS; }",
    ]
    arrays = {"OFFSETS": offsets, "FIRST_CHUNKS": itertools.accumulate(s.chunks, initial=0)}
    lines = [f"__device__ const int {name}[] = {{{', '.join(map(str, items))}}};" for name, items in arrays.items()]
    lines += ["", "struct Tiling {", *(f"  {member}" for member in members), "};", ""]
    return "\n".join([f"namespace {kernel.name}_parts {{", *lines, kernel.source + "}\n"])
