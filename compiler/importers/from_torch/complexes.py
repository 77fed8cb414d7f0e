"""Picks the converter of a node, by whether it works on complex tensors."""

from collections.abc import Callable
from typing import Any

from torch.utils import _pytree as pytree

from cgraph.compiler.importers.from_torch.node import CONVERTERS, name_of
from cgraph.compiler.importers.refusals import expect


def converter_for(node: Any) -> Callable[..., Any]:
    """The converter of an exported program's node."""
    fakes = pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    expect(not any(hasattr(each, "is_complex") and each.is_complex() for each in fakes), "it works on complex tensors")
    return CONVERTERS[name_of(node.target) or ""]
