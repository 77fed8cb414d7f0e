"""Decides whether a product can be a tiled kernel, and how that reads its input and its filters."""

import math
from collections.abc import Sequence
from dataclasses import replace

from cgraph.compiler.ir.sizes import ceil_div, fixed, product
from cgraph.compiler.kernels.computed import permuted
from cgraph.compiler.kernels.program import Alternative
from cgraph.compiler.kernels.tiled.kernel import Axis, ConvProblem, Pooling, write_kernel
from cgraph.compiler.kernels.tiled.packing import packed_filters
from cgraph.compiler.kernels.tiled.stencil import Stencil, Taps
from cgraph.compiler.kernels.tiled.step import CudnnFit, Tiled
from cgraph.compiler.kernels.views import ALIGNMENT, View, channels_last
from cgraph.compiler.lowering.alternatives import AlternativeBuilder, reshaped_weight
from cgraph.compiler.lowering.context import LoweringContext

_MAX_CHUNKS, _MAX_PARTS = 1 << 12, 16
_SHALLOW = 32  # bytes; once unfolding has begun, it goes on while the depth stays within this


def tiled_leads(context: LoweringContext, problem: ConvProblem) -> bool:
    """Whether a tiled kernel is the likely choice, before the shape is known."""
    return problem.cudnn_fit >= CudnnFit.AWKWARD and not context.target.prefers_cudnn


def tiled(problem: ConvProblem, output: View, pooling: Pooling | None = None) -> Alternative | None:
    """The alternative that runs `problem`, and any `pooling`, as a tiled kernel, or `None` if there can be none."""
    weight, alternative = problem.weight, AlternativeBuilder()
    if not (problem.mma and weight.has_fixed_shape) or 0 in weight.shape:
        return None
    window = pooling.window if pooling else (1,) * len(problem.axes)
    axes = [Axis(), *(replace(axis, taps=replace(axis.taps, pool=size)) for axis, size in zip(problem.axes, window))]
    parts = [part.permute(problem.order) for part in problem.parts if part.shape[problem.order[1]] != 0]
    if len(parts) > _MAX_PARTS or not all(isinstance(part.shape[1], int) for part in parts):
        return None
    unfolded, per_vector = _unfolded_axes(weight, axes), ALIGNMENT // weight.dtype.bytes
    # Where a stream's chunk is not channels-last, the few frames before it are no reason to copy it.
    some = any if problem.seam == 1 else all
    whole = all(view.shape[1] % per_vector == 0 for view in (weight, *parts)) and some(map(_in_whole_vectors, parts))
    if whole:
        parts = [
            part if _in_whole_vectors(part) else alternative.dense(part, channels_last(part.rank)) for part in parts
        ]
    mask = problem.mask(pooling)
    stencil = Stencil(
        axes=tuple(Taps(pool=axis.taps.pool) if k in unfolded else axis.taps for k, axis in enumerate(axes)),
        mma=problem.mma,
        channels=fixed(product([weight.shape[1], *(weight.shape[k + 1] for k in unfolded)])),
        filters=fixed(weight.shape[0]) // problem.groups,
        whole_vectors=whole,
        channels_last=not unfolded and parts[0 if problem.seam == 1 else -1].order[-1] == 1,
        epilogue_instructions=problem.epilogue.instructions
        + (problem.gate.epilogue.instructions // 2 if problem.gate else 0),
        groups=problem.groups,
        shuffled=math.prod(axis.shuffle for axis in axes),
        masked_axes=tuple(k for k, size in enumerate((mask.shape[0], *mask.shape[2:])) if size != 1) if mask else (),
    )
    if sum(stencil.chunks) > _MAX_CHUNKS:
        return None
    grid = tuple(ceil_div(size, len(axis.taps.phases)) for size, axis in zip(problem.positions(output), axes))
    if problem.gate:  # a lane's filters then come from both halves
        halves = reshaped_weight(weight, (2, stencil.filters // stencil.lanes, stencil.lanes // 2, *weight.shape[1:]))
        weight = reshaped_weight(permuted(halves, (1, 0, *range(2, halves.rank))), weight.shape)
    filters, packing = packed_filters(weight, stencil)
    if packing:
        alternative.add(packing)
    kernel = write_kernel(replace(problem, parts=parts, axes=axes[1:]), pooling, stencil, unfolded, filters, output)
    alternative.add(Tiled(kernel, stencil, grid, problem.cudnn_fit, bool(packing)))
    return alternative.finish("tiled kernel")


def _in_whole_vectors(view: View) -> bool:
    """Whether a view's channels are contiguous, and start on a multiple of 16 bytes at every position."""
    others = (stride for axis, stride in enumerate(view.strides) if axis != 1 and view.shape[axis] != 1)
    return view.strides[1] == 1 and all(size * view.dtype.bytes % ALIGNMENT == 0 for size in (view.offset, *others))


def _unfolded_axes(weight: View, axes: Sequence[Axis]) -> list[int]:
    """The last axes, whose taps are stored as more channels, as in im2col.

    Too few channels would otherwise leave most of a 16-byte vector empty.
    """
    unfolded, depth = list[int](), fixed(weight.shape[1]) * weight.dtype.bytes
    for k in reversed(range(1, len(axes))):
        taps = fixed(weight.shape[k + 1])
        if axes[k].taps.has_several_phases or (2 * depth > ALIGNMENT and (not unfolded or depth * taps > _SHALLOW)):
            break
        unfolded, depth = [k, *unfolded], depth * taps
    return unfolded
