"""Keeps integers of 8 and 16 bits, which a program holds in i32, to the values that they have in PyTorch."""

from typing import Any

import torch

from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.from_torch.node import name_of, wraps_around
from cgraph.compiler.importers.moves import cast
from cgraph.compiler.importers.refusals import expect
from cgraph.compiler.ir.sizes import Size
from cgraph.compiler.ir.types import DType

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_HELP = "convert the tensor with `.float()` or `.long()` first"


def narrowed_operands(node: Any, args: Any) -> Any:
    """A node's converted arguments. PyTorch brings a scalar to the narrow type that it meets before it computes."""
    kind = name_of(node.target) or ""
    fakes = torch.fx.node.map_arg(node.args, lambda each: each.meta.get("val"))
    if kind.startswith(("index", "_unsafe_index")) and isinstance(fakes[1], list | tuple):
        is_mask = any(each is not None and each.dtype == torch.uint8 for each in fakes[1])
        expect(not is_mask, "its mask is of `uint8`", "convert the mask with `.bool()`")
    if torch.Tag.pointwise not in node.target.tags or not any(wraps_around(_dtype(each)) for each in fakes):
        return args
    plain = (
        0 if isinstance(each, torch.SymInt) else 0.0 if isinstance(each, torch.SymFloat) else each for each in fakes
    )
    dtype = torch.result_type(*plain) if kind in _COMPARISONS else _dtype(node.meta["val"])
    if not wraps_around(dtype):
        return args
    builder = next(each.builder for each in args if isinstance(each, Tensor))

    def narrowed(argument: Any, fake: Any) -> Any:
        if isinstance(argument, Size) and not isinstance(argument, bool) and kind != "pow":
            return _wrapped(builder.sizes(argument), dtype)
        is_wider = isinstance(argument, Tensor) and not argument.rank and _dtype(fake) not in (dtype, torch.bool)
        return _wrapped(argument, dtype) if is_wider else argument

    return tuple(map(narrowed, args, fakes))


def narrowed_result(node: Any, args: Any, tensor: Tensor, dtype: Any) -> Tensor:
    """A result of a node, wrapped around if it may have left the range of its narrow `dtype`."""
    given = {_dtype(each.meta.get("val")) for each in node.all_input_nodes} - {None}
    is_cast = any(each.is_floating_point for each in given)
    expect(is_cast or not tensor.dtype.is_float, f"PyTorch has its own rounding for `{dtype}`", _HELP)
    source = tensor
    while source not in args and source.statement and source.statement.only_moves:
        source = source.statement.arguments[0]
    return tensor if given == {dtype} and source in args else _wrapped(tensor, dtype)


def _wrapped(tensor: Tensor, dtype: Any) -> Tensor:
    limits = torch.iinfo(dtype)
    whole = cast(tensor, tensor.dtype if tensor.dtype.is_integer else DType.I64)
    rest = (whole - limits.min if limits.min else whole).pipe("remainder", 1 << limits.bits)
    return cast(rest + limits.min if limits.min else rest, DType.I32)


def _dtype(fake: Any) -> Any:
    return getattr(fake, "dtype", None)
