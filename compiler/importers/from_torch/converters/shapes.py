"""ATen's operators that make and move tensors. Most take their sizes from the type that PyTorch gave to the result."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from cgraph.compiler.importers import moves
from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.from_torch.node import AtenNode, converts
from cgraph.compiler.importers.from_torch.opaque import STAND_INS
from cgraph.compiler.importers.from_torch.shape_rules import define, is_symbolic
from cgraph.compiler.importers.maths import progression
from cgraph.compiler.importers.moves import axis_of
from cgraph.compiler.importers.refusals import expect
from cgraph.compiler.importers.scatters import written_frame
from cgraph.compiler.ir.sizes import Size, Symbolic, maximum, nonnegative, symbols
from cgraph.compiler.ir.types import DType
from cgraph.compiler.ops.registry import with_ranks

_FILLS = {"zeros": 0, "ones": 1, "empty": 0}


@converts("clone", "contiguous", "alias", "lift_fresh_copy", "to", "_to_copy", "type_as")
def same_values(node: AtenNode, x: Tensor, *how: object, **options: object) -> Tensor:
    """An operator that changes no value, but for the cast to PyTorch's element type that every result gets."""
    return x


@converts("detach")
def detach(node: AtenNode, x: Tensor) -> Tensor:
    return x.pipe("detach") if x.known is None and x.fill is None else x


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
    start, stop, step = (_scalar(node, each, working) for each in given)
    return progression(start, stop, step, node.dtype)


@converts("linspace")
def linspace(node: AtenNode, start: Any, end: Any, steps: Size, dtype: object = None) -> Tensor:
    """As in PyTorch, the second half counts back from the end, which is thus exact."""
    first, last, gaps = (_scalar(node, each, DType.F64) for each in (start, end, maximum(steps - 1, 1)))
    if not node.dtype.is_float:
        first, last = (moves.cast(moves.cast(each, node.dtype), DType.F64) for each in (first, last))
    positions, step = node.builder.call("arange", steps), (last - first) / gaps
    ahead = moves.cast(positions, DType.F64)
    return positions.pipe("lt", maximum(steps // 2, 1)).pipe(
        "where", first + step * ahead, last - step * (gaps - ahead)
    )


def _linspace(start: Any, end: Any, steps: Any, **options: Any) -> Any:
    if not is_symbolic(start, end, steps):
        return torch.linspace(start, end, steps, **options)
    dtype = options.get("dtype") or torch.get_default_dtype()
    ends = (torch.full((), each, dtype=torch.float64) if not torch.is_tensor(each) else each for each in (start, end))
    return torch.ops.cgraph.linspace(*ends, steps, dtype)


define(
    "linspace(Tensor start, Tensor end, SymInt steps, ScalarType dtype) -> Tensor",
    lambda start, end, steps, dtype: start.new_empty(steps, dtype=dtype),
)
STAND_INS[torch.linspace] = _linspace


def _scalar(node: AtenNode, value: Any, dtype: DType) -> Tensor:
    value = node.builder.sizes(value) if isinstance(value, Symbolic) else value
    return moves.cast(value, dtype) if isinstance(value, Tensor) else node.builder.full((), value, dtype)


@converts("eye")
def eye(node: AtenNode, *sizes: object, dtype: object = None) -> Tensor:
    return moves.eye(node.builder, node.shape[0], node.shape[1])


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
    axis = axis_of(dim, x.rank)
    if (found := written_frame(x)) and (found[1], found[2], found[3].shape[axis]) == (axis, index, 1):
        return moves.squeeze(found[3], [axis])
    if x.shape[axis] == 1 and index in (0, -1):
        return moves.squeeze(x, [axis])
    if isinstance(x.shape[axis], int) if isinstance(index, int) else symbols(index).isdisjoint(node.builder.steps):
        return x.pipe("select", dim, index)
    # All that its conditions come to. They would be hard to read, and to prove for all the steps of a loop.
    from_end = nonnegative(-index - 1)
    node.builder.require(
        -index - 1 if from_end else index, 0, x.shape[axis] - 1, f"an index lies outside axis {axis} of {x}"
    )
    with node.builder.tentatively():
        return x.pipe("select", dim, index)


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


def _pad(input: Any, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Any:
    """Stands in for `F.pad`, whose value has to be a plain number."""
    if not (is_symbolic(value) or torch.is_tensor(value)):
        return F.pad(input, pad, mode, value)
    return torch.ops.cgraph.pad_with(input, pad, value if torch.is_tensor(value) else input.new_full((), value))


define("pad_with(Tensor x, SymInt[] amounts, Tensor value) -> Tensor", lambda x, amounts, value: F.pad(x, amounts))
STAND_INS[F.pad] = _pad


@converts("pad_with")
def pad_with(node: AtenNode, x: Tensor, amounts: Sequence[Size], value: Any) -> Tensor:
    return pad(node, x, amounts, value=value)


@converts("constant_pad_nd", *with_ranks("reflection_pad"), *with_ranks("replication_pad"))
def named_pad(node: AtenNode, x: Tensor, amounts: Sequence[Size], value: float = 0) -> Tensor:
    modes = {"constant": "constant", "reflection": "reflect", "replication": "replicate"}
    return pad(node, x, amounts, modes[node.kind.partition("_")[0]], value)


@converts("diagonal")
def diagonal(node: AtenNode, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    rows, columns = axis_of(dim1, x.rank), axis_of(dim2, x.rank)
    moved = moves.permute(x, [*(axis for axis in range(x.rank) if axis not in (rows, columns)), rows, columns])
    width = x.shape[columns]
    places = node.builder.call("arange", node.shape[-1]) * (width + 1) + (offset if offset >= 0 else -offset * width)
    return moves.flatten(moved, x.rank - 2, x.rank - 1).pipe("index_select", x.rank - 2, places)


@converts("triu", "tril")
def triangle(node: AtenNode, x: Tensor, diagonal: int = 0) -> Tensor:
    return moves.triangle(x, diagonal, node.kind == "triu")
