"""ATen's pooling. PyTorch's rules for it freeze a size or branch on it, so `cgraph::pool` stands in for it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from cgraph.compiler.importers.builder import Statement, Tensor
from cgraph.compiler.importers.from_torch.node import AtenNode, converts
from cgraph.compiler.importers.from_torch.opaque import STAND_INS
from cgraph.compiler.importers.from_torch.shape_rules import define
from cgraph.compiler.importers.maths import reduced
from cgraph.compiler.importers.moves import collapsed, reshape
from cgraph.compiler.importers.refusals import refusal
from cgraph.compiler.ir.sizes import Size, ceil_div, exact_quotient
from cgraph.compiler.ops.registry import with_ranks

Ints = Sequence[int]
_POOL_OPTIONS = {
    "max": {"stride": None, "padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False},
    "avg": {"stride": None, "padding": 0, "ceil_mode": False, "count_include_pad": True, "divisor_override": None},
}
_WITH_INDICES = [f"{name}_with_indices" for name in with_ranks("max_pool")]
_POOLS = {
    getattr(owner, name): name
    for owner in (F, torch)
    for name in (*with_ranks("max_pool"), *with_ranks("avg_pool"), *_WITH_INDICES)
    if hasattr(owner, name)
}
_POOL = "Tensor x, bool is_max, int[] kernel, int[] stride, int[] padding, int[] dilation, bool ceil, bool all, int? by"


def _pool_type(x: Any, is_max: bool, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool, *_: Any) -> Any:
    """The shape rule of `cgraph::pool`, which does not branch on a size."""

    def positions(size: Any, kernel: int, stride: int, padding: int, dilation: int) -> Any:
        reach = dilation * (kernel - 1) + 1
        count = (size + 2 * padding - reach + (stride - 1 if ceil else 0)) // stride + 1
        can_start_outside = ceil and reach - padding < stride
        return (size + padding - 1) // stride + 1 if can_start_outside else count

    sizes = map(positions, x.shape[-len(kernel) :], kernel, stride, padding, dilation)
    return x.new_empty(*x.shape[: -len(kernel)], *sizes)


def _pool(name: str, input: Any, kernel_size: Any, *rest: Any, **named: Any) -> Any:
    """Stands in for the pooling function `name`, and takes its arguments."""
    kind, axes = name.partition("_")[0], int(name[8])  # as in "max_pool2d"
    is_max = kind == "max"
    defaults = _POOL_OPTIONS[kind]
    given = {"dilation": 1} | defaults | dict(zip(defaults, rest)) | named

    def per_axis(value: Any) -> list[Any]:
        values = [*value] if isinstance(value, tuple | list) else [value]
        return values * axes if len(values) == 1 else values

    stride = kernel_size if given["stride"] in (None, (), []) else given["stride"]
    geometry = list(map(per_axis, (kernel_size, stride, given["padding"], given["dilation"])))
    indexed = name in _WITH_INDICES
    whole = all(statically_known_true(a == b) for a, b in zip(geometry[0], input.shape[-axes:]))
    if whole and geometry[2:] == [[0] * axes, [1] * axes] and not given.get("divisor_override"):
        # As in `max_pool1d(x, x.size(2))`. A kernel's size cannot be dynamic, but a reduction's can.
        values = (input.amax if is_max else input.mean)([*range(-axes, 0)], True)
        return (values, input.flatten(-axes).argmax(-1).view_as(values)) if indexed else values
    options = given["ceil_mode"], given.get("count_include_pad", True), given.get("divisor_override")
    arguments = input, is_max, *pytree.tree_map_only(torch.SymInt, int, (*geometry, *options))
    values = torch.ops.cgraph.pool(*arguments)
    return (values, torch.ops.cgraph.pool_indices(*arguments)) if indexed else values


define(f"pool({_POOL}) -> Tensor", _pool_type)
define(f"pool_indices({_POOL}) -> Tensor", lambda *arguments: _pool_type(*arguments).long())
STAND_INS.update({function: functools.partial(_pool, name) for function, name in _POOLS.items()})


@converts("pool", "pool_indices")
def pool(
    node: AtenNode, x: Tensor, is_max: bool, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, *rest: Any
) -> Tensor:
    """`cgraph::pool`, as a max or an average pool, or the indices of its maxima."""
    options = dict(zip(("ceil_mode", "count_include_pad", "divisor_override"), rest))
    options = {"dilation": collapsed(dilation), "ceil_mode": options["ceil_mode"]} if is_max else options
    name = f"{'max' if is_max else 'avg'}_pool{len(kernel)}d"
    strides = collapsed(stride) if stride != kernel else None
    options |= {"return_indices": True} if node.kind == "pool_indices" else {}
    keywords = {"stride": strides, "padding": collapsed(padding), **options}
    return node.builder.results(Statement(name, (x, collapsed(kernel)), keywords))[-1]


@converts("max_unpool2d", "max_unpool3d")
def unpool(node: AtenNode, x: Tensor, indices: Tensor, sizes: Sequence[Size], *windows: object) -> Tensor:
    return x.pipe(node.kind, indices, 1, output_size=tuple(sizes))


@converts(*with_ranks("avg_pool"))
def average_pool(
    node: AtenNode, x: Tensor, kernel: Ints, stride: Ints = (), padding: Ints = (0,), *rest: Any
) -> Tensor:
    """An average pool inside another function, such as `local_response_norm`, where nothing can stand in for it."""
    return pool(node, x, False, [*kernel] * (int(node.kind[-2]) // len(kernel)), stride or kernel, padding, (), *rest)


@converts(*with_ranks("adaptive_avg_pool"), *with_ranks("_adaptive_avg_pool"), *with_ranks("adaptive_max_pool"))
def adaptive_pool(node: AtenNode, x: Tensor, counts: Sequence[Size]) -> Tensor:
    """An adaptive pool, as reductions: of whole axes, of equal windows, or else of each window on its own."""
    kind = "amax" if "max" in node.kind else "mean"
    axes = range(x.rank - int(node.kind[-2]), x.rank)
    x = reduced(x, kind, [axis for axis in axes if node.shape[axis] == 1 != x.shape[axis]], True)
    for axis in (axis for axis in axes if x.shape[axis] != node.shape[axis]):
        size, count = x.shape[axis], node.shape[axis]
        if (window := exact_quotient(size, count)) is not None:
            x = reduced(reshape(x, (*x.shape[:axis], count, window, *x.shape[axis + 1 :])), kind, [axis + 1], False)
        elif isinstance(count, int):
            bounds = ((k * size // count, ceil_div((k + 1) * size, count)) for k in range(count))
            windows = (x.pipe("slice", axis, start, stop) for start, stop in bounds)
            x = node.builder.call("cat", tuple(reduced(window, kind, [axis], True) for window in windows), dim=axis)
        else:
            raise refusal(f"it cannot pool `{size}` elements to `{count}`")
    return x
