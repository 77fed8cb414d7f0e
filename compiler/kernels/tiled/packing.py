"""Packs filters into mma fragments, in the order in which a tiled kernel's lanes read them.

NumPy packs a constant at load. Any other weight is packed by a generated kernel, at each call.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cgraph.compiler.ir.graph import Arrays, Input, Node, Op, Value
from cgraph.compiler.ir.types import Array, DType, TensorType
from cgraph.compiler.kernels.loops import filling, jobs_kernel
from cgraph.compiler.kernels.program import CudaKernel
from cgraph.compiler.kernels.target import MmaType
from cgraph.compiler.kernels.tiled.stencil import CHUNK, Stencil
from cgraph.compiler.kernels.views import Derived, View, allocate, channels_last
from cgraph.compiler.kernels.writer import Index, Writer
from cgraph.grammar.frozen import frozen
from cgraph.grammar.text import START

_FRAGMENTS = (0, 1, 5, 7, 3, 2, 6, 8, 4, 9)  # the layout of the `_parts` in memory


def packed_filters(weight: View, stencil: Stencil) -> tuple[View, CudaKernel | None]:
    """A weight of `[filters, channels, *taps]` packed as `[groups, elements]`, and the kernel that fills it, if any."""
    shape = (stencil.groups, stencil.packed_elements)
    if not weight.is_fixed_constant:
        packed = allocate(weight.dtype, shape)
        return packed, _packing_kernel(weight, stencil, packed)
    source = weight.permute(channels_last(weight.rank))
    type = TensorType(source.dtype, source.shape)
    given = Value(Node(Input("weight", type), (type,), START))
    return _constant(PackedFilters(given, stencil), TensorType(weight.dtype, shape), {given: source}), None


@frozen
class PackedFilters(Op):
    """The fragments of a `weight` of `[filters, *taps, channels]`."""

    weight: Value
    stencil: Stencil

    def compute(self, arrays: Arrays) -> Array:
        s = self.stencil
        weight = arrays[self.weight].reshape(s.groups, s.filters, -1)
        rows = np.zeros((s.groups, s.slabs * s.slab, s.depth), np.float32)
        for packed, own in _taps(s):
            rows[:, : s.filters, packed] = weight[..., own]
        if s.mma == MmaType.TF32:  # the tensor cores would cut it to TF32 rather than round it
            rows = np.where(np.isnan(rows), np.float32("nan"), ((rows.view(np.uint32) + 0x1000) >> 13 << 13).view("f4"))
        return rows.reshape(_parts(s)).transpose(_FRAGMENTS).reshape(s.groups, -1)


@frozen
class PackedPlaces(Op):
    """For each element of a packed filter, its place among the filter's `[*taps, channels]`, or -1 for padding."""

    stencil: Stencil

    def compute(self, arrays: Arrays) -> Array:
        places = np.full(self.stencil.depth, -1, np.int32)
        for packed, own in _taps(self.stencil):
            places[packed] = np.arange(own.start, own.stop)
        return places


def _taps(s: Stencil) -> Iterator[tuple[slice, slice]]:
    """Where the channels of each tap lie: in a packed filter, and in one of `[*taps, channels]`."""
    counts = [sum(map(len, axis.phases)) for axis in s.axes]
    strides = [math.prod(counts[k + 1 :]) * s.channels for k in range(len(counts))]
    for phase, first_chunk in zip(s.phases, itertools.accumulate(s.chunks, initial=0)):
        for number, taps in enumerate(phase):
            packed = (first_chunk * CHUNK + number * s.vectors) * s.per_vector
            own = sum(tap * stride for (tap, _), stride in zip(taps, strides))
            yield slice(packed, packed + s.channels), slice(own, own + s.channels)


def _parts(s: Stencil) -> tuple[int, ...]:
    """The group; a filter as slab, lane // 4, strip and row; its depth as chunk, lane % 4, half, word and element."""
    return s.groups, s.slabs, 8, s.slab // 16, 2, sum(s.chunks), CHUNK, 2, 2, s.per_vector // 4


def _packing_kernel(weight: View, s: Stencil, packed: View) -> CudaKernel:
    parts, places = _parts(s), _constant(PackedPlaces(s), TensorType(DType.I32, (s.depth,)), {})

    def joined(index: Index, axes: range) -> str:
        return " + ".join(f"{index[axis]} * {math.prod(parts[axis + 1 : axes.stop])}" for axis in axes)

    def element(writer: Writer, index: Index) -> str:
        filter = writer.index(joined(index, range(1, 5)))
        place = writer.integer(places, [writer.index(joined(index, range(5, len(parts))))])
        value = writer.variable(weight.dtype, "0")
        with writer.block(f"if ({filter} < {s.filters} && {place} >= 0)"):
            at = writer.unravel(place, weight.shape, channels_last(weight.rank)[1:])
            at[0] = writer.index(f"{index[0]} * {s.filters} + {filter}")
            loaded = writer.load(weight, [at[axis] for axis in range(weight.rank)])
            writer.assign(value, f"__uint_as_float(Tf32({loaded}).bits)" if s.mma == MmaType.TF32 else loaded)
        return value

    fragments = replace(allocate(packed.dtype, parts, _FRAGMENTS), buffer=packed.buffer)
    return replace(jobs_kernel("pack", filling(fragments, element, lane_axes=[])), headers=("basics",))


def _constant(op: Op, type: TensorType, sources: dict[Value, View]) -> View:
    return allocate(type.dtype, type.shape, constant=Derived(Value(Node(op, (type,), START)), sources))
