"""ATen's layers: convolution, products, normalisation and resizing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cgraph.compiler.importers import layers
from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.from_torch.node import AtenNode, converts
from cgraph.compiler.importers.moves import along, cast, collapsed, reshape, squeeze, transpose, unsqueeze
from cgraph.compiler.importers.names import weight_norm_name, weight_norm_pairs
from cgraph.compiler.importers.refusals import expect, refusal
from cgraph.compiler.ir.sizes import Size
from cgraph.compiler.ops.registry import with_ranks

Ints = Sequence[int]
_UPSAMPLINGS = {f"upsample_{name}": "nearest" for name in with_ranks("nearest")}
_UPSAMPLINGS |= {f"_upsample_{name}": "nearest-exact" for name in with_ranks("nearest_exact")}
_UPSAMPLINGS |= {f"upsample_{name}": name[:-2] for name in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")}


@converts("convolution")
def convolution(
    node: AtenNode,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    """ATen's general convolution. The input may lack its batch axis, and one value may stand for every axis."""
    given = {"stride": stride, "padding": [padding] if isinstance(padding, str) else padding, "dilation": dilation}
    if transposed:
        given["output_padding"] = output_padding
    options = {name: [*values] * (weight.rank - 2 if len(values) == 1 else 1) for name, values in given.items()}
    batch = x if x.rank == weight.rank else unsqueeze(x, 0)
    result = layers.convolution(batch, weight, bias, node.title, transposed, groups, **options)
    return result if batch is x else squeeze(result, [0])


@converts(*with_ranks("conv"))
def plain_convolution(
    node: AtenNode,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = (1,),
    padding: Ints | str = (0,),
    dilation: Ints = (1,),
    groups: int = 1,
) -> Tensor:
    return convolution(node, x, weight, bias, stride, padding, dilation, False, (), groups)


@converts(*with_ranks("conv_transpose"))
def transposed_convolution(
    node: AtenNode,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = (1,),
    padding: Ints = (0,),
    output_padding: Ints = (0,),
    groups: int = 1,
    dilation: Ints = (1,),
) -> Tensor:
    return convolution(node, x, weight, bias, stride, padding, dilation, True, output_padding, groups)


@converts("linear")
def linear(node: AtenNode, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return layers.linear(x, weight, bias, node.title)


@converts("matmul", "mm", "bmm", "mv", "dot")
def matmul(node: AtenNode, a: Tensor, b: Tensor) -> Tensor:
    return a.pipe("matmul", b)


@converts("einsum")
def einsum(node: AtenNode, equation: str, operands: Sequence[Tensor], path: object = None) -> Tensor:
    return node.builder.call("einsum", equation, tuple(operands))


@converts("bilinear")
def bilinear(node: AtenNode, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = einsum(node, "...i,oij,...j->...o", (a, weight, b))
    return product + bias if bias else product


@converts("addmm")
def add_product(node: AtenNode, bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return layers.scaled_linear(a, transpose(b, 0, 1), bias, alpha, beta, node.title)


@converts("embedding")
def embedding(node: AtenNode, weight: Tensor, indices: Tensor, padding: int = -1, *others: object) -> Tensor:
    options = {"padding_idx": padding if padding >= 0 else None}
    return node.builder.layer("embedding", node.title, {"weight": weight}, indices, *weight.shape, **options)[0]


@converts("prelu")
def prelu(node: AtenNode, x: Tensor, weight: Tensor) -> Tensor:
    slopes = reshape(weight, [-1])
    return node.builder.layer("prelu", node.title, {"weight": slopes}, x, *slopes.shape)[0]


@converts("_weight_norm")
def weight_norm(node: AtenNode, direction: Tensor, magnitude: Tensor, dim: int = 0) -> Tensor:
    """The weight that a magnitude and a direction stand for.

    A pair with PyTorch's usual names becomes the one parameter that it loads as. Any other is computed by the program.
    """
    axes = tuple(axis for axis in range(direction.rank) if dim == -1 or axis != dim % direction.rank)
    name = weight_norm_name(direction.label)
    is_pair = (magnitude.label, direction.label) in weight_norm_pairs(name)
    if direction.parameter is None or magnitude.parameter is None or not is_pair:
        direction = cast(direction, direction.dtype.compute_type)
        norm = direction.pipe("norm", dim=axes, keepdim=True) if axes else direction.pipe("abs")
        return direction * (magnitude / norm)
    length = np.sqrt(np.square(direction.parameter, dtype=float).sum(axes, keepdims=True))
    return node.builder.parameter(name, direction.parameter * (magnitude.parameter / length), direction.dtype)


@converts("batch_norm", "instance_norm", "native_batch_norm", "_native_batch_norm_legit_functional")
def batch_norm(
    node: AtenNode,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    own_statistics: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = False,
) -> Tensor:
    """A batch norm or an instance norm. With `own_statistics`, it normalises by those of its input."""
    affine = {"weight": weight, "bias": bias}
    if not own_statistics:
        tensors = {"running_mean": mean, "running_var": variance}
        statistics = "instance" if node.kind == "instance_norm" else "batch"
        in_training = {"momentum": min(max(momentum, 0), 1), "statistics": statistics}
        return layers.norm("batch_norm", x, node.title, affine | tensors, eps=eps, **in_training)
    expect(mean is None, "it is in training mode")
    if node.kind == "instance_norm":
        return layers.norm("instance_norm", x, node.title, affine, eps=eps)
    channels_first = transpose(cast(x, x.dtype.compute_type), 0, 1)
    plain = layers.norm("layer_norm", channels_first, "", dict.fromkeys(affine), channels_first.shape[1:], eps=eps)
    result = transpose(plain, 0, 1) * along(weight, 1, x.rank) if weight else transpose(plain, 0, 1)
    return result + along(bias, 1, x.rank) if bias else result


@converts("_native_batch_norm_legit", "_native_batch_norm_legit_no_training")
def functional_batch_norm(node: AtenNode, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Tensor:
    """The forms of `batch_norm` that lack its flag for training, or its running statistics."""
    if node.kind.endswith("no_training"):
        rest = (*rest[:2], False, *rest[2:])
    elif node.overload == "no_stats":
        rest = (None, None, *rest)
    return batch_norm(node, x, weight, bias, *rest)


@converts("layer_norm", "native_layer_norm")
def layer_norm(
    node: AtenNode,
    x: Tensor,
    shape: Sequence[Size],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return layers.norm("layer_norm", x, node.title, {"weight": weight, "bias": bias}, tuple(shape), eps=eps)


@converts("rms_norm")
def rms_norm(
    node: AtenNode, x: Tensor, shape: Sequence[Size], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    options = {"eps": eps, "elementwise_affine": weight is not None}
    return node.builder.layer("rms_norm", node.title, {"weight": weight}, x, tuple(shape), **options)[0]


@converts("group_norm")
def group_norm(
    node: AtenNode,
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    return layers.norm("group_norm", x, node.title, {"weight": weight, "bias": bias}, groups, eps=eps)


@converts("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "native_dropout")
def dropout(node: AtenNode, x: Tensor, p: float, train: bool | None) -> Tensor:
    expect(train is False or p == 0, "it drops elements even in evaluation mode")
    return x


torch.library.define("cgraph::dropped", "(Tensor x, float p, int spatial) -> Tensor")
torch.library.register_fake("cgraph::dropped", lambda x, p, spatial: x.new_empty(x.shape))


torch.library.define("cgraph::through_dropout", "(Tensor x) -> Tensor")
torch.library.register_fake("cgraph::through_dropout", lambda x: x.new_empty(x.shape))


@converts("through_dropout")
def through_dropout(node: AtenNode, x: Tensor) -> Tensor:
    """A write that reaches a tensor only while a dropout is off. No one program has both modes, if that is read."""
    raise refusal("a write in place passes through a dropout")


@converts("dropped")
def dropped(node: AtenNode, x: Tensor, p: float, spatial: int) -> Tensor:
    """A dropout that is off. In training it has one mask along so many last axes."""
    return x.pipe("dropout", p, broadcast_dims=tuple(range(-spatial, 0)))


@converts(*_UPSAMPLINGS)
def upsample(node: AtenNode, x: Tensor, size: Sequence[Size] | None, *rest: Any) -> Tensor:
    expect(node.overload == "vec", "it is supported as `F.interpolate` calls it")
    *corners, factors = rest
    sizes = {"size": collapsed(size)} if size else {"scale_factor": collapsed(factors)}
    return x.pipe("interpolate", **sizes, mode=_UPSAMPLINGS[node.kind], align_corners=any(corners) or None)
