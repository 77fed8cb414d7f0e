"""The operators of our own in which `packing.py` traces a `PackedSequence`. A padded batch is `[time, batch, ...]`."""

from typing import Any

import torch

from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.from_torch.node import AtenNode, converts
from cgraph.compiler.importers.maths import element_for
from cgraph.compiler.importers.moves import along, cast, pad, unsqueeze
from cgraph.compiler.ir.sizes import Size, nonnegative
from cgraph.compiler.ir.types import DType


def _measured() -> Any:
    """A size that the values of the lengths decide."""
    return torch.library.get_ctx().new_dynamic_size(min=1)


def _repadded_type(x: Any, lengths: Any, steps: Any, value: float) -> Any:
    return x.new_empty(_measured() if steps is None else steps, *x.shape[1:])


_SHAPE_RULES = {
    "pack(Tensor x, Tensor lengths) -> Tensor": lambda x, lengths: x.new_empty(_measured(), *x.shape[2:]),
    "unpack(Tensor data, Tensor lengths, SymInt steps) -> Tensor": (
        lambda data, lengths, steps: data.new_empty(steps, *lengths.shape, *data.shape[1:])
    ),
    "repad(Tensor x, Tensor lengths, SymInt? steps, float value) -> Tensor": _repadded_type,
    "batch_sizes(Tensor lengths) -> Tensor": lambda lengths: lengths.new_empty(_measured(), device="cpu"),
    "order(Tensor lengths) -> (Tensor, Tensor)": lambda lengths: (torch.empty_like(lengths), torch.empty_like(lengths)),
}
for _schema, _rule in _SHAPE_RULES.items():
    _name = _schema.partition("(")[0]
    torch.library.define(f"cgraph::{_name}", _schema.removeprefix(_name))
    torch.library.register_fake(f"cgraph::{_name}", _rule)


@converts("pack")
def pack(node: AtenNode, x: Tensor, lengths: Tensor) -> Tensor:
    return x.pipe("pack", lengths, size_name=node.builder.names.fresh("Packed"))


@converts("unpack")
def unpack(node: AtenNode, data: Tensor, lengths: Tensor, steps: Size) -> Tensor:
    """Packed data as a batch of so many `steps`. What its padding holds is left open."""
    return _resized(data.pipe("unpack", lengths, size_name=node.builder.names.fresh("Steps"), mark=False), steps)


@converts("repad")
def repad(node: AtenNode, x: Tensor, lengths: Tensor, steps: Size | None, value: float) -> Tensor:
    """A batch that is padded with `value`, to so many `steps` or else to its longest row."""
    is_zeroed = x.statement is not None and x.statement.keywords.get("lengths") is lengths
    if steps is not None and not nonnegative(steps - x.shape[0]):
        node.builder.require(steps, node.sizes.longest(lengths), reason="`total_length` must hold the longest row")
    x = node.sizes.trimmed(x, lengths) if steps is None else _resized(x, steps)
    if is_zeroed and not value:
        return x
    return along(_is_real(x.shape[0], lengths), 0, x.rank).pipe("where", x, element_for(x, value))


@converts("batch_sizes")
def batch_sizes(node: AtenNode, lengths: Tensor) -> Tensor:
    return cast(_is_real(node.sizes.longest(lengths), lengths), DType.I64).pipe("sum", dim=1)


@converts("order")
def order(node: AtenNode, lengths: Tensor) -> list[Tensor]:
    """The rows from the longest to the shortest, and the place of each row among them."""
    rows = node.builder.call("arange", lengths.shape[0])
    keys = lengths * lengths.shape[0] - rows  # rows of equal length go by their position
    places = cast(keys.pipe("gt", unsqueeze(keys, 1)), DType.I64).pipe("sum", dim=1)
    return [places.pipe("eq", unsqueeze(rows, 1)).pipe("where", rows, 0).pipe("sum", dim=1), places]


def _is_real(steps: Size, lengths: Tensor) -> Tensor:
    """Whether each step lies within each row, as `[steps, batch]`."""
    return unsqueeze(lengths.builder.call("arange", steps), 1).pipe("lt", lengths)


def _resized(x: Tensor, steps: Size) -> Tensor:
    return pad(x, [(0, steps - x.shape[0]), *[(0, 0)] * (x.rank - 1)])
