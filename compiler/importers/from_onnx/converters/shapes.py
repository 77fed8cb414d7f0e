"""ONNX's operators that make, measure and move tensors. A sequence of tensors is a tuple."""

from typing import Any

from cgraph.compiler.importers import moves
from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.from_onnx.node import Integers, OnnxNode, axes_in, converts
from cgraph.compiler.importers.from_onnx.tensors import constant, dtype_of, is_widened
from cgraph.compiler.importers.maths import progression, sizes_in
from cgraph.compiler.importers.moves import ENDLESS, axis_of
from cgraph.compiler.importers.refusals import expect, refusal
from cgraph.compiler.ir.sizes import ceil_div, maximum, minimum, nonnegative, product
from cgraph.compiler.ir.types import DType, Number

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


@converts("Identity")
def identity(node: OnnxNode, x: Tensor) -> Tensor:
    return x


@converts("Shape")
def shape_of(node: OnnxNode, x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    return node.builder.sizes(x.shape[start:end])


@converts("Size")
def size(node: OnnxNode, x: Tensor) -> Tensor:
    return node.builder.sizes(product(x.shape))


@converts("ConstantOfShape")
def constant_of_shape(node: OnnxNode, shape: Tensor, value: Any = None) -> Tensor:
    expect(value is None or not is_widened(value.data_type), "it makes unsigned or small integers")
    sizes = sizes_in(shape, "the shape")
    if value is None:
        return node.builder.full(sizes, 0, DType.F32)
    scalar = constant(node.builder, value, "")
    return node.builder.full(sizes, _number(scalar, "the value"), scalar.dtype)


@converts("Range")
def range_(node: OnnxNode, start: Tensor, limit: Tensor, delta: Tensor, stash_type: int = 1) -> Tensor:
    first, last, step = (moves.cast(moves.reshape(each, ()), each.dtype.compute_type) for each in (start, limit, delta))
    return progression(first, last, step, start.dtype)


@converts("Reshape")
def reshape(node: OnnxNode, x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    sizes = sizes_in(shape, "the shape")
    return moves.reshape(x, [x.shape[k] if each == 0 and not allowzero else each for k, each in enumerate(sizes)])


@converts("Flatten")
def flatten(node: OnnxNode, x: Tensor, axis: int = 1) -> Tensor:
    expect(abs(axis) <= x.rank, f"{x} has no axis {axis}")
    return moves.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@converts("Squeeze")
def squeeze(node: OnnxNode, x: Tensor, axes: Integers | None = None) -> Tensor:
    ones = [axis for axis, size in enumerate(x.shape) if node.builder.is_one(size)]
    return moves.squeeze(x, axes_in(axes, x.rank) or ones)


@converts("Unsqueeze")
def unsqueeze(node: OnnxNode, x: Tensor, axes: Integers) -> Tensor:
    return moves.unsqueeze(x, *sizes_in(axes, "`axes`"))


@converts("Transpose")
def transpose(node: OnnxNode, x: Tensor, perm: tuple[int, ...] | None = None) -> Tensor:
    return moves.permute(x, range(x.rank)[::-1] if perm is None else perm)


@converts("Concat")
def concat(node: OnnxNode, *tensors: Tensor, axis: int) -> Tensor:
    return moves.cat(tensors, axis_of(axis, tensors[0].rank))


@converts("Split")
def split(
    node: OnnxNode, x: Tensor, split: Integers | None = None, axis: int = 0, num_outputs: int | None = None
) -> list[Tensor]:
    expect(num_outputs in (None, node.outputs), f"its `num_outputs` is {num_outputs}, but it has {node.outputs}")
    axis = axis_of(axis, x.rank)
    sections = sizes_in(split or (), "`split`")
    piece, count = ceil_div(x.shape[axis], node.outputs), node.outputs
    return moves.split(x, axis, sections or [*[piece] * (count - 1), x.shape[axis] - piece * (count - 1)])


@converts("Slice")
def slice_(
    node: OnnxNode,
    x: Tensor,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts, lasts = sizes_in(starts, "`starts`"), sizes_in(ends, "`ends`")
    strides = sizes_in(steps or [1] * len(firsts), "`steps`")
    over = axes_in(axes, x.rank) or range(len(firsts))
    for axis, start, stop, step in zip(over, firsts, lasts, strides, strict=True):
        if not isinstance(step, int) or step == 0:
            raise refusal(f"it cannot step by {step}")
        if step < 0 and start not in (0, -1) and nonnegative(-start):
            # Unlike Python's, a start before the beginning still takes the first element.
            node.builder.require(start, most=-1)
            start = 0 if nonnegative(-ENDLESS - start) else maximum(x.shape[axis] + start, 0)
        # ONNX Runtime reads the largest integer as "no end" in both directions, and exporters count on it.
        x = moves.cut(x, axis, start, None if stop in (ENDLESS, (1 << 63) - 1) else stop, step)
    return x


@converts("Pad")
def pad(
    node: OnnxNode,
    x: Tensor,
    pads: Integers,
    value: Tensor | float | None = None,
    axes: Tensor | None = None,
    mode: str = "constant",
) -> Tensor:
    amounts, over = sizes_in(pads, "`pads`"), axes_in(axes, x.rank) or range(x.rank)
    expect(mode in _PAD_MODES and len(amounts) == 2 * len(over), f'it cannot pad {x} by {list(amounts)} as "{mode}"')
    given = dict(zip(over, zip(amounts, amounts[len(over) :])))
    pairs = [given.get(axis, (0, 0)) for axis in range(x.rank)]
    if mode == "constant":
        if isinstance(value, Tensor) and product(value.shape) != 0:
            return moves.pad(x, pairs, value=value if value.numbers is None else _number(value, "the value"))
        return moves.pad(x, pairs, value=value if isinstance(value, float) else 0)
    # What is cropped goes first, and so is not reflected.
    cropped = moves.pad(x, [(minimum(before, 0), minimum(after, 0)) for before, after in pairs])
    return moves.pad(cropped, [(maximum(before, 0), maximum(after, 0)) for before, after in pairs], _PAD_MODES[mode])


@converts("Expand")
def expand(node: OnnxNode, x: Tensor, shape: Tensor) -> Tensor:
    return moves.broadcast(x, sizes_in(shape, "the shape"))


@converts("Tile")
def tile(node: OnnxNode, x: Tensor, repeats: Tensor) -> Tensor:
    return moves.tile(x, sizes_in(repeats, "`repeats`"))


@converts("EyeLike")
def eye_like(node: OnnxNode, x: Tensor, dtype: int | None = None, k: int = 0) -> Tensor:
    expect(x.rank == 2, f"it takes a matrix, found {x}")
    expect(dtype is None or not is_widened(dtype), "it makes unsigned or small integers")
    return moves.cast(moves.eye(node.builder, x.shape[0], x.shape[1], k), x.dtype if dtype is None else dtype_of(dtype))


@converts("Trilu")
def triangle(node: OnnxNode, x: Tensor, k: Tensor | None = None, upper: int = 1) -> Tensor:
    return moves.triangle(x, moves.reshape(k, ()) if k else 0, bool(upper))


@converts("ReverseSequence")
def reverse_sequence(node: OnnxNode, x: Tensor, lengths: Tensor, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    if lengths.fill == x.shape[time_axis]:
        return x.pipe("flip", time_axis)
    steps = moves.along(node.builder.call("arange", x.shape[time_axis]), time_axis, x.rank)
    ends = moves.along(lengths, batch_axis, x.rank)
    return moves.along_dim(x, time_axis, steps.pipe("lt", ends).pipe("where", ends - 1 - steps, steps))


@converts("DepthToSpace", "SpaceToDepth")
def blocks(node: OnnxNode, x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    expect(mode in ("DCR", "CRD"), f'it has no mode "{mode}"')
    sides = [f"n {'(i j c)' if mode == 'DCR' else '(c i j)'} h w", "n c (h i) (w j)"]
    pattern = " -> ".join(sides if node.kind == "DepthToSpace" else sides[::-1])
    return x.pipe("rearrange", pattern, i=blocksize, j=blocksize)


def _number(x: Any, role: str) -> Number:
    """The one number in a constant tensor. A refusal calls it by its `role`."""
    if x.numbers is None or x.numbers.size != 1:
        raise refusal(f"{role} must be one constant")
    number: Number = x.numbers.item() if x.fill is None else x.fill
    return number
