"""ONNX's operators that read and write by index, and that sort."""

import numpy as np

from cgraph.compiler.importers import moves, scatters
from cgraph.compiler.importers.budget import HELD
from cgraph.compiler.importers.builder import Statement, Tensor
from cgraph.compiler.importers.frames import taken_frames
from cgraph.compiler.importers.from_onnx.node import OnnxNode, converts
from cgraph.compiler.importers.maths import size_of, sizes_in
from cgraph.compiler.importers.moves import axis_of, cast
from cgraph.compiler.importers.progressions import columns
from cgraph.compiler.importers.refusals import expect, refusal
from cgraph.compiler.ir.types import DType, Number

_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
_SAMPLINGS = {"linear": "bilinear", "cubic": "bicubic"}


@converts("Gather")
def gather(node: OnnxNode, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.rank)
    return taken_frames(x, axis, indices) or moves.take(x, axis, indices)


@converts("GatherElements")
def gather_elements(node: OnnxNode, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return moves.gather(x, axis_of(axis, x.rank), indices)


@converts("GatherND")
def gather_together(node: OnnxNode, x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    batch = [moves.along(node.builder.call("arange", x.shape[k]), k, indices.rank - 1) for k in range(batch_dims)]
    places = [*batch, *_columns(indices, x.rank - batch_dims)]
    return gather(node, x, places[0]) if len(places) == 1 else moves.take_together(x, 0, places)


@converts("ScatterND")
def scatter_together(node: OnnxNode, x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    if indices.dtype == DType.BOOL:  # see `nodes_with_masks`
        return scatters.put_under(x, indices, 0, updates, _reduction(reduction))
    places = _columns(indices, x.rank)
    expect(updates.rank == indices.rank - 1 + x.rank - len(places), f"it cannot put {updates} at {indices} in {x}")
    return scatters.put(x, dict(enumerate(places)), updates, reduce=_reduction(reduction))


def _columns(indices: Tensor, most: int) -> list[Tensor]:
    """The indices for each axis, which lie side by side along the last axis of `indices`."""
    if not isinstance(depth := indices.shape[-1], int):
        raise refusal("its indices need a fixed depth")
    expect(1 <= depth <= most, f"its indices need a depth of 1 to {most}, found {indices}")
    return columns(indices, depth)


@converts("ScatterElements", "Scatter")
def scatter(
    node: OnnxNode, x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return scatters.scatter(x, axis_of(axis, x.rank), indices, updates, _reduction(reduction), negative=True)


def _reduction(name: str) -> str | None:
    expect(name in _REDUCTIONS, f'it has no reduction "{name}"')
    return _REDUCTIONS[name]


@converts("NonZero")
def nonzero(node: OnnxNode, x: Tensor) -> Tensor:
    """Only of a constant, or of a vector of ones, which is how older exporters write `arange`."""
    if x.rank == 1 and isinstance(fill := x.fill, Number) and fill:
        return moves.unsqueeze(node.builder.call("arange", x.shape[0]), 0)
    if x.numbers is None or not x.rank:
        raise refusal("its size depends on a tensor's values", "keep the shape fixed, and mask with `Where`")
    node.builder.budget.spend(work=HELD * x.numbers.size * x.rank)
    return node.builder.constant(np.array(x.numbers.nonzero()), DType.I64, node.title)


@converts("OneHot")
def one_hot(node: OnnxNode, indices: Tensor, depth: Tensor, values: Tensor, axis: int = -1) -> Tensor:
    """Unlike PyTorch's, it takes negative classes from the end, and gives no hit for one that does not exist."""
    count, axis = size_of(cast(depth, DType.I64), "`depth`"), axis_of(axis, indices.rank + 1)
    classes = moves.along(node.builder.call("arange", count), axis, indices.rank + 1)
    given = moves.unsqueeze(cast(indices, DType.I64), axis)
    hits = given.pipe("eq", classes).pipe("logical_or", given.pipe("eq", classes - count))
    return hits.pipe("where", values.pipe("select", 0, 1), values.pipe("select", 0, 0))


@converts("TopK")
def top_k(
    node: OnnxNode, x: Tensor, k: Tensor | int, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    count = size_of(k, "`K`") if isinstance(k, Tensor) else k
    return node.builder.results(Statement("topk", (x, count), {"dim": axis, "largest": bool(largest)}))


@converts("GridSample")
def grid_sample(
    node: OnnxNode, x: Tensor, grid: Tensor, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    options = {"mode": _SAMPLINGS.get(mode, mode), "padding_mode": padding_mode}
    return x.pipe("grid_sample", grid, **options, align_corners=bool(align_corners) or None)


@converts("AffineGrid")
def affine_grid(node: OnnxNode, theta: Tensor, size: Tensor, align_corners: int = 0) -> Tensor:
    sizes = sizes_in(size, "`size`")
    for each in sizes[2:] if align_corners else ():
        node.builder.require(each, 2, reason="runtimes disagree on aligning the corners of a single element")
    return theta.pipe("affine_grid", sizes, align_corners=bool(align_corners) or None)
