"""ATen's framing and overlap-add."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.frames import Patches, columns_to_image, image_to_columns
from cgraph.compiler.importers.from_torch.node import AtenNode, converts
from cgraph.compiler.importers.from_torch.opaque import STAND_INS
from cgraph.compiler.importers.from_torch.shape_rules import define
from cgraph.compiler.importers.moves import axis_of, reshape, unsqueeze
from cgraph.compiler.ir.sizes import Size

_PATCHES = "SymInt[] kernel, int[] dilation, SymInt[] padding, SymInt[] stride"


def _columns_type(x: Any, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Any:
    """The shape rule of `cgraph::im2col`. PyTorch's own would freeze the image's sizes."""
    parts = zip(x.shape[-2:], kernel, dilation, padding, stride)
    positions = ((size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, d, p, s in parts)
    return x.new_empty(*x.shape[:-3], x.shape[-3] * math.prod(kernel), math.prod(positions))


def _image_type(x: Any, sizes: Any, kernel: Any, *_: Any) -> Any:
    return x.new_empty(*x.shape[:-2], x.shape[-2] // math.prod(kernel), *sizes)


def _pairs(*values: Any) -> list[list[Any]]:
    """Each argument with a value for both axes."""
    lists = ([*each] if isinstance(each, Sequence) else [each] for each in values)
    return [each * (2 // len(each)) for each in lists]


def _unfold(input: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Any:
    return torch.ops.cgraph.im2col(input, *_pairs(kernel_size, dilation, padding, stride))


def _fold(input: Any, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Any:
    return torch.ops.cgraph.col2im(input, *_pairs(output_size, kernel_size, dilation, padding, stride))


def _as_strided(input: Any, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    """Stands in for `as_strided`: as `unfold` if it only cuts a tensor's last axis into frames."""
    if storage_offset is None and len(size) == input.ndim + 1 > 1 and isinstance(step := stride[-2], int) and step > 0:
        own, wanted = (*input.shape[:-1], *input.stride(), input.stride(-1)), (*size[:-2], *stride[:-2], stride[-1], 1)
        if all(statically_known_true(a == b) for a, b in zip(own, wanted)):
            return input.unfold(-1, size[-1], step).narrow(-2, 0, size[-2])
    return torch.as_strided(input, size, stride, storage_offset)


define(f"im2col(Tensor x, {_PATCHES}) -> Tensor", _columns_type)
define(f"col2im(Tensor x, SymInt[] sizes, {_PATCHES}) -> Tensor", _image_type)
STAND_INS.update(dict.fromkeys((torch.nn.functional.unfold, torch._C._nn.im2col), _unfold))
STAND_INS.update(dict.fromkeys((torch.nn.functional.fold, torch._C._nn.col2im), _fold))
STAND_INS.update(dict.fromkeys((torch.as_strided, torch.Tensor.as_strided), _as_strided))


def _patches(kernel: Any, dilation: Any, padding: Any, stride: Any) -> list[Patches]:
    return [Patches(k, s, d, p, p) for k, d, p, s in zip(*_pairs(kernel, dilation, padding, stride))]


@converts("im2col")
def to_columns(node: AtenNode, x: Tensor, *geometry: Sequence[Size]) -> Tensor:
    return reshape(image_to_columns(x if x.rank == 4 else unsqueeze(x, 0), _patches(*geometry)), node.shape)


@converts("col2im")
def to_image(node: AtenNode, x: Tensor, sizes: Sequence[Size], *geometry: Sequence[Size]) -> Tensor:
    return reshape(columns_to_image(x if x.rank == 3 else unsqueeze(x, 0), sizes, _patches(*geometry)), node.shape)


@converts("unfold")
def unfold(node: AtenNode, x: Tensor, dim: int, size: Size, step: Size) -> Tensor:
    return x.pipe("unfold", axis_of(dim, x.rank), size, step)


@converts("unfold_backward")
def overlap_add(node: AtenNode, x: Tensor, sizes: Sequence[Size], dim: int, size: Size, step: Size) -> Tensor:
    return x.pipe("overlap_add", axis_of(dim, len(sizes)), step, sizes[dim])
