"""Moves back into a loop the input's product that a module takes before it, for all steps at once.

The compiler hoists it again, unless the cell's own kernel does it faster.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from cgraph.compiler.importers.from_torch.node import name_of
from cgraph.compiler.importers.from_torch.tracing.memory import is_tensor


def take_in_product(frame: Any, needed: Collection[Any]) -> None:
    """Swaps a `select` by a step's number with the `linear` before it, if no other `needed` node reads that."""
    source, dim, index = frame.args
    if not (isinstance(index, torch.fx.Node) and free_unbacked_symbols(index.meta["val"])):
        return
    axes = [*range(source.meta["val"].ndim)]  # of `source`, in the order that the frame is taken from

    def has_one_reader(node: Any) -> bool:
        return sum(user in needed and (is_tensor(user) or user.op == "output") for user in node.users) == 1

    while name_of(source.target) in ("permute", "transpose") and has_one_reader(source):
        source, axes = source.args[0], [*map(_order(source).__getitem__, axes)]
    axis = axes.pop(dim)
    keeps_order = axes == sorted(axes) and axis < len(axes)
    if not (name_of(source.target) == "linear" and has_one_reader(source) and keeps_order):
        return
    input, result = source.args[0], frame.meta["val"]
    with frame.graph.inserting_before(frame):
        own = frame.graph.call_function(frame.target, (input, axis, index))
    own.meta = frame.meta | {"val": input.meta["val"].new_empty(*result.shape[:-1], input.meta["val"].shape[-1])}
    frame.target, frame.args, frame.kwargs = source.target, (own, *source.args[1:]), source.kwargs
    frame.meta = source.meta | {"val": result}


def _order(node: Any) -> list[int]:
    """For each axis of the result of a `permute` or a `transpose`, the axis that it comes from."""
    rank = node.meta["val"].ndim
    if name_of(node.target) == "permute":
        return [axis % rank for axis in node.args[1]]
    order, (_, first, second) = [*range(rank)], node.args
    order[first], order[second] = order[second], order[first]
    return order
