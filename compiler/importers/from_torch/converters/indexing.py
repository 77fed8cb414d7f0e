"""ATen's operators that read and write by index, and that sort."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cgraph.compiler.importers import moves, scatters
from cgraph.compiler.importers.builder import Statement, Tensor
from cgraph.compiler.importers.frames import taken_frames
from cgraph.compiler.importers.from_torch.node import AtenNode, converts
from cgraph.compiler.importers.from_torch.opaque import STAND_INS
from cgraph.compiler.importers.from_torch.shape_rules import define, is_symbolic
from cgraph.compiler.importers.maths import reversed_order, scaled
from cgraph.compiler.importers.moves import axis_of, reshape
from cgraph.compiler.importers.refusals import expect
from cgraph.compiler.ir.sizes import Size
from cgraph.compiler.ir.types import DType

_REDUCTIONS = {"add": "sum", "multiply": "prod"}
_SAMPLINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


@converts("index_select")
def index_select(node: AtenNode, x: Tensor, dim: int, index: Tensor) -> Tensor:
    axis, index = axis_of(dim, x.rank), reshape(index, [-1])
    return taken_frames(x, axis, index) or moves.take(x, axis, index, negative=False)


@converts("gather")
def gather(node: AtenNode, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    return moves.gather(x, axis_of(dim, x.rank), index, negative=False)


@converts("take_along")
def take_along(node: AtenNode, x: Tensor, indices: Tensor, dim: int) -> Tensor:
    return moves.along_dim(x, axis_of(dim, x.rank), indices)


def _taken_type(x: Any, indices: Any, dim: int) -> Any:
    pairs = enumerate(zip(x.shape, indices.shape, strict=True))
    return x.new_empty([b if k == dim % x.ndim or statically_known_true(a == 1) else a for k, (a, b) in pairs])


def _take_along_dim(input: Any, indices: Any, dim: int | None = None) -> Any:
    given = (input.flatten(), indices.flatten(), 0) if dim is None else (input, indices, dim)
    return torch.ops.cgraph.take_along(*given)


def _one_hot(tensor: Any, num_classes: Any = -1) -> Any:
    return torch.ops.cgraph.one_hot(tensor, num_classes) if is_symbolic(num_classes) else F.one_hot(tensor, num_classes)


define("take_along(Tensor x, Tensor indices, int dim) -> Tensor", _taken_type)
define("one_hot(Tensor x, SymInt classes) -> Tensor", lambda x, classes: x.new_empty(*x.shape, classes))
STAND_INS.update(dict.fromkeys([torch.take_along_dim, torch.Tensor.take_along_dim], _take_along_dim))
STAND_INS[F.one_hot] = _one_hot


@converts("one_hot")
def one_hot(node: AtenNode, x: Tensor, num_classes: Size = -1) -> Tensor:
    """One-hot rows. Each class is looked up, so that one which does not exist is an error and not a row of zeros."""
    expect(num_classes != -1, "without `num_classes`, its size depends on values")
    classes = node.builder.call("arange", num_classes)
    return moves.unsqueeze(moves.take(classes, 0, x, negative=False), x.rank).pipe("eq", classes)


@converts("index")
def index(node: AtenNode, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """Indexing by tensors, as in `x[:, i, j]`."""
    given, first = _given(indices)
    expect(all(each.dtype != DType.BOOL for each in given.values()), "a mask gives a size that depends on values")
    if len(given) == 1 and (framed := taken_frames(x, first, given[first])):
        return framed
    others = [axis for axis in range(x.rank) if axis not in given]
    return moves.take_together(moves.permute(x, [*others[:first], *given, *others[first:]]), first, [*given.values()])


def _given(indices: Sequence[Tensor | None]) -> tuple[dict[int, Tensor], int]:
    """The indices by axis, and where their own axes go. As in NumPy, that is first unless they are neighbours."""
    given = {axis: each for axis, each in enumerate(indices) if each}
    return given, min(given) if max(given) - min(given) < len(given) else 0


@converts("index_put", "_unsafe_index_put")
def put(node: AtenNode, x: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool = False) -> Tensor:
    given, first = _given(indices)
    reduce = "sum" if accumulate else None
    if all(each.dtype != DType.BOOL for each in given.values()):
        return scatters.put(x, given, value, first, reduce)
    expect(len(given) == 1, "it mixes a mask with other indices", "make one mask of them, or use `torch.where`")
    return scatters.put_under(x, given[first], first, value, reduce)


@converts("masked_scatter")
def masked_scatter(node: AtenNode, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    return scatters.put_under(x.pipe("expand", node.shape), mask.pipe("expand", node.shape), 0, reshape(source, [-1]))


def _assign(x: Any, index: Any, value: Any) -> None:
    """Stands in for `x[index] = value`, which would take a dynamic position as a plain number."""
    items = index if isinstance(index, tuple) else (index,)
    is_view = all(each is None or each is ... or type(each) in (int, slice, torch.SymInt) for each in items)
    if not (is_view and is_symbolic(items)):
        x[index] = value
        return
    part, axis = x, 0
    for k, each in enumerate(items):
        if each is ...:
            axis = part.ndim - sum(later is not None for later in items[k + 1 :])
        elif each is None:
            part, axis = part.unsqueeze(axis), axis + 1
        elif isinstance(each, slice):
            part, axis = torch.ops.aten.slice(part, axis, each.start, each.stop, each.step or 1), axis + 1
        else:
            part = part.select(axis, each)
    if torch.is_tensor(value):
        part.copy_(value[(0,) * (value.ndim - part.ndim)])
    else:
        part.fill_(value)


STAND_INS[torch.Tensor.__setitem__] = _assign


@converts("slice_scatter")
def overwrite(
    node: AtenNode,
    x: Tensor,
    part: Tensor,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: int = 1,
) -> Tensor:
    """`x` with a slice replaced by `part`, which is how `x[start:end] = part` is exported."""
    return scatters.overwrite(x, axis_of(dim, x.rank), start or 0, step, part)


@converts("select_scatter")
def overwrite_one(node: AtenNode, x: Tensor, part: Tensor, dim: int, index: Size) -> Tensor:
    return overwrite(node, x, moves.unsqueeze(part, axis_of(dim, x.rank)), dim, index)


@converts("scatter", "scatter_add", "scatter_reduce")
def scatter(
    node: AtenNode, x: Tensor, dim: int, index: Tensor, src: Any, reduce: str | None = None, include_self: bool = True
) -> Tensor:
    axis, src = axis_of(dim, x.rank), _tensor(x, src)
    if reduce == "mean" or not include_self:
        return x.pipe("scatter_reduce", axis, index, src, reduce, include_self=include_self, negative=False)
    reduce = "sum" if node.kind == "scatter_add" else reduce and _REDUCTIONS.get(reduce, reduce)
    return scatters.scatter(x, axis, index, src, reduce, negative=False)


@converts("index_add", "index_copy", "index_fill")
def index_copy(node: AtenNode, x: Tensor, dim: int, index: Tensor, source: Any, alpha: float = 1) -> Tensor:
    axis, reduce = axis_of(dim, x.rank), "sum" if node.kind == "index_add" else None
    values = scaled(_tensor(x, source), alpha)
    return scatters.put(x, {axis: reshape(index, [-1])}, values, axis, reduce, negative=node.kind == "index_fill")


def _tensor(x: Tensor, value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else x.builder.full((), value, x.dtype)


@converts("sort", "argsort")
def sort(node: AtenNode, x: Tensor, dim: int = -1, descending: bool = False, stable: object = None) -> list[Tensor]:
    return node.builder.results(Statement(node.kind, (x,), {"dim": dim, "descending": descending}))


@converts("topk")
def topk(node: AtenNode, x: Tensor, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Tensor]:
    return node.builder.results(Statement("topk", (x, k), {"dim": dim, "largest": largest}))


@converts("kthvalue")
def kth_value(node: AtenNode, x: Tensor, k: Size, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    axis = axis_of(dim, x.rank)
    last = (each.pipe("select", axis, -1) for each in topk(node, x, k, axis, largest=False))
    return [moves.unsqueeze(each, axis) if keepdim else each for each in last]


@converts("median")
def median(node: AtenNode, x: Tensor, dim: int | None = None, keepdim: bool = False) -> list[Tensor]:
    """The lower median, or the first NaN if there is one."""
    x, axis = (reshape(x, [-1]), 0) if dim is None else (x, axis_of(dim, x.rank))
    middle = kth_value(node, x, (x.shape[axis] + 1) // 2, axis, True)[1]
    peak = x.pipe("argmax", axis, keepdim=True)
    largest = moves.along_dim(x, axis, peak)
    place = largest.pipe("ne", largest).pipe("where", peak, middle)
    return [reshape(each, node.shape) for each in (moves.along_dim(x, axis, place), place)]


@converts("cummax", "cummin")
def running_extreme(node: AtenNode, x: Tensor, dim: int) -> list[Tensor]:
    turned = reversed_order if node.kind == "cummin" else lambda each: each
    values, indices = node.builder.results(Statement("cummax", (turned(x), dim), {}))
    return [turned(values), indices]


@converts("bucketize", "searchsorted")
def search(
    node: AtenNode, a: Any, b: Any, out_int32: bool = False, right: bool = False, side: str | None = None
) -> Tensor:
    """How many of the boundaries come before each value. They are all compared with it."""
    boundaries, values = (b, a) if node.kind == "bucketize" else (a, b)
    values = moves.unsqueeze(values, -1) if isinstance(values, Tensor) else values
    rows = moves.unsqueeze(boundaries, -2) if boundaries.rank > 1 else boundaries
    return rows.pipe("gt" if right or side == "right" else "ge", values).pipe("logical_not").pipe("sum", dim=-1)


@converts("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(node: AtenNode, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    names = {"mode": _SAMPLINGS[0][mode], "padding_mode": _SAMPLINGS[1][padding]}
    return x.pipe("grid_sample", grid, **names, align_corners=align_corners or None)


def _affine_grid(theta: Any, size: Sequence[Any], align_corners: bool | None = None) -> Any:
    return torch.ops.cgraph.affine_grid_generator(theta, size, bool(align_corners))


define(
    "affine_grid_generator(Tensor theta, SymInt[] size, bool align_corners) -> Tensor",
    lambda theta, size, align_corners: theta.new_empty(size[0], *size[2:], len(size) - 2),
)
STAND_INS[F.affine_grid] = _affine_grid


@converts("affine_grid_generator")
def affine_grid(node: AtenNode, theta: Tensor, size: Sequence[Size], align_corners: bool) -> Tensor:
    return theta.pipe("affine_grid", tuple(size), align_corners=align_corners or None)
