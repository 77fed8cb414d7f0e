"""ATen's operators that make and move tensors. Most take their sizes from the type that PyTorch gave to the result."""

from collections.abc import Sequence
from typing import Any

from cgraph.compiler.importers import moves
from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.from_torch.node import AtenNode, converts
from cgraph.compiler.importers.maths import element_for, progression
from cgraph.compiler.importers.moves import axis_of
from cgraph.compiler.importers.refusals import expect, refusal
from cgraph.compiler.ir.sizes import Size, Symbolic
from cgraph.compiler.ir.types import DType
from cgraph.compiler.ops.registry import with_ranks

_FILLS = {"zeros": 0, "ones": 1, "empty": 0}


@converts("clone", "contiguous", "detach", "alias", "lift_fresh_copy", "to", "_to_copy", "type_as")
def same_values(node: AtenNode, x: Tensor, *how: object, **options: object) -> Tensor:
    """An operator that changes no value, but for the cast to PyTorch's element type that every result gets."""
    return x


@converts(*(form.format(name) for name in _FILLS for form in ("{}", "{}_like", "new_{}")), "empty_strided")
def filled(node: AtenNode, *sizes: object, dtype: object = None) -> Tensor:
    return node.builder.full(node.shape, next(_FILLS[name] for name in _FILLS if name in node.kind), node.dtype)


@converts("full", "full_like", "new_full", "fill", "scalar_tensor")
def full(node: AtenNode, *arguments: Any, dtype: object = None) -> Tensor:
    value = arguments[-1]
    if isinstance(value, Tensor):
        return moves.broadcast(moves.cast(value, node.dtype), node.shape)
    return node.builder.full(node.shape, value, node.dtype)


@converts("copy")
def copy(node: AtenNode, destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return moves.reshape(moves.broadcast(source, node.shape), node.shape)


@converts("arange")
def arange(node: AtenNode, *bounds: Any, dtype: object = None) -> Tensor:
    given = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    working = DType.I64 if all(isinstance(each, Size) for each in given) else DType.F64
    scalars = (node.builder.sizes(each) if isinstance(each, Symbolic) else each for each in given)
    start, stop, step = (
        moves.cast(each, working) if isinstance(each, Tensor) else node.builder.full((), each, working)
        for each in scalars
    )
    return progression(start, stop, step, node.dtype)


@converts("view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")
def reshape(node: AtenNode, x: Tensor, *sizes: object) -> Tensor:
    expect(x.dtype == node.dtype, "it reads the bits of one type as another")
    return moves.reshape(x, node.shape)


@converts("expand", "expand_as")
def expand(node: AtenNode, x: Tensor, sizes: object, implicit: bool = False) -> Tensor:
    return x.pipe("expand", node.shape)


@converts("repeat")
def repeat(node: AtenNode, x: Tensor, counts: Sequence[Size]) -> Tensor:
    return moves.tile(x, counts)


@converts("permute")
def permute(node: AtenNode, x: Tensor, dims: Sequence[int]) -> Tensor:
    return moves.permute(x, dims)


@converts("transpose", "t")
def transpose(node: AtenNode, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    return moves.transpose(x, first, second) if x.rank else x


@converts("flip")
def flip(node: AtenNode, x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.pipe("flip", moves.collapsed(dims)) if dims else x


@converts("slice")
def slice_(
    node: AtenNode, x: Tensor, dim: int = 0, start: Size | None = None, end: Size | None = None, step: int = 1
) -> Tensor:
    return moves.cut(x, axis_of(dim, x.rank), start, end, step)


@converts("select")
def select(node: AtenNode, x: Tensor, dim: int, index: Size) -> Tensor:
    return x.pipe("select", dim, index)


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
    axis = axis_of(dim, x.rank)
    before = moves.cut(x, axis, None, start or 0)
    first, count = before.shape[axis], part.shape[axis]
    if step == 1:
        return moves.cat([before, moves.cast(part, x.dtype), moves.cut(x, axis, first + count, None)], axis)
    positions = node.builder.call("arange", x.shape[axis])
    offsets = positions - first
    places = offsets.pipe("floor_divide", step)
    inside = offsets.pipe("ge", 0).pipe("logical_and", places.pipe("lt", count))
    hit = inside.pipe("logical_and", offsets.pipe("remainder", step).pipe("eq", 0))
    both = moves.cat([x, moves.cast(part, x.dtype)], axis)
    return both.pipe("index_select", axis, hit.pipe("where", places + x.shape[axis], positions))


@converts("select_scatter")
def overwrite_one(node: AtenNode, x: Tensor, part: Tensor, dim: int, index: Size) -> Tensor:
    return overwrite(node, x, moves.unsqueeze(part, axis_of(dim, x.rank)), dim, index)


@converts("chunk", "split", "split_with_sizes", "unsafe_chunk", "unsafe_split")
def split(node: AtenNode, x: Tensor, how: object, dim: int = 0) -> list[Tensor]:
    return moves.split(x, axis_of(dim, x.rank), [node.sizes.size(each.shape[dim]) for each in node.results])


@converts("unbind")
def unbind(node: AtenNode, x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.pipe("select", dim, index) for index in range(len(node.results))]


@converts("cat", "concat", "concatenate")
def cat(node: AtenNode, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Concatenates, leaving out tensors of another rank: PyTorch lets an empty vector join anything."""
    return moves.cat([each for each in tensors if each.rank == len(node.shape)], axis_of(dim, len(node.shape)))


@converts("stack")
def stack(node: AtenNode, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return node.builder.call("stack", tuple(tensors), dim=dim)


@converts("pad")
def pad(
    node: AtenNode, x: Tensor, amounts: Sequence[Size], mode: str = "constant", value: float | None = None
) -> Tensor:
    return moves.pad(x, [*zip(amounts[::2], amounts[1::2])][::-1], mode, value)


@converts("constant_pad_nd", *with_ranks("reflection_pad"), *with_ranks("replication_pad"))
def named_pad(node: AtenNode, x: Tensor, amounts: Sequence[Size], value: float = 0) -> Tensor:
    modes = {"constant": "constant", "reflection": "reflect", "replication": "replicate"}
    return pad(node, x, amounts, modes[node.kind.partition("_")[0]], value)


@converts("index_select")
def index_select(node: AtenNode, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return moves.take(x, axis_of(dim, x.rank), moves.reshape(index, [-1]), negative=False)


@converts("gather")
def gather(node: AtenNode, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    return moves.gather(x, axis_of(dim, x.rank), index, negative=False)


@converts("one_hot")
def one_hot(node: AtenNode, x: Tensor, num_classes: Size = -1) -> Tensor:
    """One-hot rows. Each class is looked up, so that one which does not exist is an error and not a row of zeros."""
    expect(num_classes != -1, "without `num_classes`, its size depends on values")
    classes = node.builder.call("arange", num_classes)
    return moves.unsqueeze(moves.take(classes, 0, x, negative=False), x.rank).pipe("eq", classes)


@converts("index")
def index(node: AtenNode, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """Indexing by tensors, as in `x[:, i, j]`. As in NumPy, indices that are not neighbours put their axes first."""
    given = {axis: each for axis, each in enumerate(indices) if each}
    expect(all(each.dtype != DType.BOOL for each in given.values()), "a mask gives a size that depends on values")
    first = min(given) if max(given) - min(given) < len(given) else 0
    others = [axis for axis in range(x.rank) if axis not in given]
    return moves.take_together(moves.permute(x, [*others[:first], *given, *others[first:]]), first, [*given.values()])


@converts("index_put")
def put(node: AtenNode, x: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool = False) -> Tensor:
    mask = indices[-1]
    if accumulate or any(indices[:-1]) or not mask or mask.dtype != DType.BOOL or value.shape not in ((), (1,)):
        raise refusal("it is supported only as `x[mask] = number`")
    return moves.along(mask, len(indices) - 1, x.rank).pipe("where", element_for(x, moves.reshape(value, ())), x)


@converts("unfold")
def unfold(node: AtenNode, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    axis = axis_of(dim, x.rank)
    node.builder.require(x.shape[axis], size)
    starts = moves.unsqueeze(node.builder.call("arange", node.shape[axis]) * step, 1)
    frames = x.pipe("index_select", axis, starts + node.builder.call("arange", size))
    return moves.permute(frames, [*(k for k in range(frames.rank) if k != axis + 1), axis + 1])


@converts("triu", "tril")
def triangle(node: AtenNode, x: Tensor, diagonal: int = 0) -> Tensor:
    return moves.triangle(x, diagonal, node.kind == "triu")
