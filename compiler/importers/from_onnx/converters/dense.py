"""ONNX's matrix products, softmax and normalisations."""

from cgraph.compiler.importers import layers
from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.from_onnx.node import OnnxNode, converts
from cgraph.compiler.importers.from_onnx.tensors import dtype_of
from cgraph.compiler.importers.maths import in_full_width, reduced
from cgraph.compiler.importers.moves import along, axis_of, cast, collapsed, flatten, pad, reshape, tile, transpose
from cgraph.compiler.importers.refusals import expect
from cgraph.compiler.ir.sizes import product
from cgraph.compiler.ir.types import DType
from cgraph.compiler.ops.cast import common_type


@converts("MatMul")
def matmul(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    if b.rank == 2 and b.numbers is not None:
        return layers.linear(a, transpose(b, 0, 1), None, node.title)
    return a.pipe("matmul", b)


@converts("Gemm")
def gemm(
    node: OnnxNode,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Tensor:
    if transA and a.rank > 1:
        a = transpose(a, -1, -2)
    weight = b if transB else transpose(b, 0, 1)
    bias = reshape(c, [-1]) if c and c.shape == (1, weight.shape[0]) and a.rank > 1 else c
    return layers.scaled_linear(a, weight, bias, alpha, beta, node.title)


@converts("Einsum")
def einsum(node: OnnxNode, *operands: Tensor, equation: str) -> Tensor:
    return node.builder.call("einsum", equation, operands)


@converts("Softmax", "LogSoftmax", "Hardmax")
def softmax(node: OnnxNode, x: Tensor, axis: int | None = None) -> Tensor:
    def over(x: Tensor, axis: int) -> Tensor:
        if node.kind != "Hardmax":
            return x.pipe("softmax" if node.kind == "Softmax" else "log_softmax", dim=axis)
        places = along(node.builder.call("arange", x.shape[axis]), axis_of(axis, x.rank), x.rank)
        return cast(x.pipe("argmax", axis, keepdim=True).pipe("eq", places), x.dtype)

    if node.opset >= 13:
        return over(x, -1 if axis is None else axis)
    # Until then, it worked on all the axes from `axis` on.
    first = axis_of(1 if axis is None else axis, x.rank)
    return reshape(over(flatten(x, first, x.rank - 1), -1), x.shape)


@converts("BatchNormalization")
def batch_norm(
    node: OnnxNode,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 0,
) -> Tensor:
    """A batch norm: as the language's layer if its statistics are per channel, and otherwise as arithmetic."""
    expect(not training_mode and node.outputs == 1 and (is_test or node.opset > 6), "it is in training mode")
    if not spatial and x.rank > 2 and scale.shape != x.shape[1:2]:
        scale, bias, mean, variance = (reshape(each, x.shape[1:]) for each in (scale, bias, mean, variance))
    if scale.rank > 1 or x.rank < 2:  # each element has statistics of its own
        wide, scale, bias, mean, variance = (
            cast(each, each.dtype.compute_type) for each in (x, scale, bias, mean, variance)
        )
        return cast((wide - mean) / (variance + epsilon).pipe("sqrt") * scale + bias, x.dtype)
    tensors: dict[str, Tensor | None] = {"weight": scale, "bias": bias, "running_mean": mean, "running_var": variance}
    return layers.norm("batch_norm", x, node.title, tensors, eps=epsilon)


@converts("InstanceNormalization")
def instance_norm(node: OnnxNode, x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    return layers.norm("instance_norm", x, node.title, {"weight": scale, "bias": bias}, eps=epsilon)


@converts("GroupNormalization")
def group_norm(
    node: OnnxNode, x: Tensor, scale: Tensor, bias: Tensor, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    if node.opset < 21 and scale.shape == (num_groups,):  # they were given for each group
        scale, bias = (tile(each, [x.shape[1] // num_groups], neighbours=True) for each in (scale, bias))
    affine: dict[str, Tensor | None] = {"weight": scale, "bias": bias}
    result = layers.norm("group_norm", _stashed(x, stash_type), node.title, affine, num_groups, eps=epsilon)
    return cast(result, x.dtype)


@converts("LayerNormalization")
def layer_norm(
    node: OnnxNode,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    """A layer norm, and its mean and inverse deviation if they are asked for. The scale and the bias may broadcast."""
    axes = range(axis_of(axis, x.rank), x.rank)
    dtype, shape = x.dtype, x.shape[axes[0] :]
    x = _stashed(x, stash_type)
    wide = cast(x, x.dtype.compute_type)
    whole = scale.rank == len(shape) and all(a == b or 1 not in (a, b) for a, b in zip(scale.shape, shape))
    if whole and (not bias or bias.shape == scale.shape):
        result = layers.norm("layer_norm", x, node.title, {"weight": scale, "bias": bias}, scale.shape, eps=epsilon)
    else:
        result = layers.norm("layer_norm", wide, node.title, {"weight": None, "bias": None}, shape, eps=epsilon) * scale
        result = result + bias if bias else result
    if node.outputs == 1:
        return [cast(result, dtype)]
    mean = reduced(wide, "mean", axes, True)
    variance = reduced((wide - mean).pipe("pow", 2), "mean", axes, True)
    statistics = mean, node.builder.call("div", 1, (variance + epsilon).pipe("sqrt"))
    return [cast(result, dtype), *(cast(each, dtype_of(stash_type)) for each in statistics)]


@converts("RMSNormalization")
def rms_norm(
    node: OnnxNode, x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    x = _stashed(x, stash_type)
    shape = x.shape[axis_of(axis, x.rank) :]
    if scale.shape == shape:
        result = node.builder.layer("rms_norm", node.title, {"weight": scale}, x, shape, eps=epsilon)[0]
        return cast(result, scale.dtype)
    wide = cast(x, common_type(x.dtype, scale.dtype))
    return cast(wide.pipe("rms_norm", shape, eps=epsilon, elementwise_affine=False) * scale, scale.dtype)


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """`x` in a type whose statistics are as precise as `stash_type` asks. Those of a half are taken in f32 anyway."""
    return cast(x, DType.F64) if dtype_of(stash_type) == DType.F64 else x


@converts("LpNormalization")
@in_full_width
def lp_norm(node: OnnxNode, x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    length = x.pipe("norm", p=p, dim=axis, keepdim=True)
    return length.pipe("eq", 0).pipe("where", 0, x / length)


@converts("LRN")
@in_full_width
def local_response_norm(
    node: OnnxNode, x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Tensor:
    squares = reshape(x * x, (x.shape[0], 1, x.shape[1], product(x.shape[2:])))
    means = pad(squares, [((size - 1) // 2, size // 2), (0, 0)]).pipe("avg_pool2d", collapsed([size, 1]), 1)
    return x / (reshape(means, x.shape) * alpha + bias).pipe("pow", beta)
