"""Declares operators of our own, for stand-ins to call where PyTorch's would take a dynamic size as a plain number."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree


def define(schema: str, result: Callable[..., Any]) -> None:
    """Declares an operator in `cgraph::`. It has no kernel: `result` makes an empty tensor of the right type."""
    name, _, rest = schema.partition("(")
    torch.library.define(f"cgraph::{name}", f"({rest}")
    torch.library.register_fake(f"cgraph::{name}", result)


def is_symbolic(*arguments: Any) -> bool:
    """Whether any number among the arguments follows from a dynamic size."""
    return any(type(each) in (torch.SymInt, torch.SymFloat) for each in pytree.tree_leaves(arguments))
