"""ONNX's matrix products, softmax and normalisations."""

from cgraph.compiler.importers import layers
from cgraph.compiler.importers.draft import Tensor
from cgraph.compiler.importers.from_onnx.node import Node, converts
from cgraph.compiler.importers.maths import reduced, scaled
from cgraph.compiler.importers.moves import axis_of, cast, collapsed, flatten, pad, reshape, tile, transpose
from cgraph.compiler.importers.refusals import expect
from cgraph.compiler.ir.sizes import product


@converts("MatMul")
def matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    if b.rank == 2 and b.numbers is not None:
        return layers.linear(a, transpose(b, 0, 1), None, node.title)
    return a.pipe("matmul", b)


@converts("Gemm")
def gemm(
    node: Node,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Tensor:
    a, weight = transpose(a, -1, -2) if transA and a.rank > 1 else a, b if transB else transpose(b, 0, 1)
    bias = scaled(c, beta) if c and beta else None
    if bias and bias.shape == (1, weight.shape[0]) and a.rank > 1:
        bias = reshape(bias, [-1])
    return layers.linear(a, scaled(weight, alpha), bias, node.title)


@converts("Softmax", "LogSoftmax")
def softmax(node: Node, x: Tensor, axis: int | None = None) -> Tensor:
    name = "softmax" if node.kind == "Softmax" else "log_softmax"
    if node.opset >= 13:
        return x.pipe(name, dim=-1 if axis is None else axis)
    # Until then, it worked on all the axes from `axis` on.
    first = axis_of(1 if axis is None else axis, x.rank)
    return reshape(flatten(x, first, x.rank - 1).pipe(name, dim=-1), x.shape)


@converts("BatchNormalization")
def batch_norm(
    node: Node,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 1,
) -> Tensor:
    expect(not training_mode and node.outputs == 1, "it is in training mode")
    if scale.rank > 1 or x.rank < 2:  # each element has statistics of its own
        return (x - mean) / (variance + epsilon).pipe("sqrt") * scale + bias
    tensors: dict[str, Tensor | None] = {"weight": scale, "bias": bias, "running_mean": mean, "running_var": variance}
    return layers.norm("batch_norm", x, node.title, tensors, eps=epsilon)


@converts("InstanceNormalization")
def instance_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    return layers.norm("instance_norm", x, node.title, {"weight": scale, "bias": bias}, eps=epsilon)


@converts("GroupNormalization")
def group_norm(
    node: Node, x: Tensor, scale: Tensor, bias: Tensor, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    if node.opset < 21 and scale.shape == (num_groups,):  # they were given for each group
        scale, bias = (tile(each, [x.shape[1] // num_groups], neighbours=True) for each in (scale, bias))
    return layers.norm("group_norm", x, node.title, {"weight": scale, "bias": bias}, num_groups, eps=epsilon)


@converts("LayerNormalization")
def layer_norm(
    node: Node,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    axes = range(axis_of(axis, x.rank), x.rank)
    shape = x.shape[axes[0] :]
    whole = scale.rank == len(shape) and all(a == b or 1 not in (a, b) for a, b in zip(scale.shape, shape))
    if whole and (not bias or bias.shape == scale.shape):
        result = layers.norm("layer_norm", x, node.title, {"weight": scale, "bias": bias}, scale.shape, eps=epsilon)
    else:
        result = layers.norm("layer_norm", x, node.title, {"weight": None, "bias": None}, shape, eps=epsilon) * scale
        result = result + bias if bias else result
    if node.outputs == 1:
        return [result]
    wide = cast(x, x.dtype.wide)
    mean = reduced(wide, "mean", axes, True)
    variance = reduced((wide - mean).pipe("pow", 2), "mean", axes, True)
    return [result, mean, node.draft.call("div", 1, (variance + epsilon).pipe("sqrt"))]


@converts("RMSNormalization")
def rms_norm(
    node: Node, x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    x, shape = cast(x, scale.dtype), x.shape[axis_of(axis, x.rank) :]
    if scale.shape == shape:
        return node.draft.layer("rms_norm", node.title, {"weight": scale}, x, shape, eps=epsilon)[0]
    return x.pipe("rms_norm", shape, eps=epsilon, elementwise_affine=False) * scale


@converts("LpNormalization")
def lp_norm(node: Node, x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    length = x.pipe("norm", p=p, dim=axis, keepdim=True)
    return length.pipe("eq", 0).pipe("where", 0, x / length)


@converts("LRN")
def local_response_norm(
    node: Node, x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Tensor:
    wide = cast(x, x.dtype.wide)
    squares = reshape(wide * wide, (x.shape[0], 1, x.shape[1], product(x.shape[2:])))
    means = pad(squares, [((size - 1) // 2, size // 2), (0, 0)]).pipe("avg_pool2d", collapsed([size, 1]), 1)
    return cast(wide / (reshape(means, x.shape) * alpha + bias).pipe("pow", beta), x.dtype)
