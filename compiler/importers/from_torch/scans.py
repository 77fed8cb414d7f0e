"""Runs PyTorch's `scan` as a loop in Python, which is then traced like any of the module's own."""

import importlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree


def plain_scans() -> AbstractContextManager[Any]:
    """While it is entered, `scan` does not call `torch.compile`. It still moves and flips its axes itself."""
    return mock.patch.object(
        importlib.import_module("torch._higher_order_ops.scan"), "_maybe_compile_and_run_fn", _scan
    )


def _scan(compiled: Any, combine: Any, carry: Any, xs: Sequence[Any]) -> Any:
    """The last carry, and the stack of each result. `combine` takes the leaves of the carry and of the frames."""
    columns: dict[int, list[Any]] = {}
    for frames in zip(*xs, strict=True):
        carry, results = combine(*pytree.tree_leaves(carry), *frames)
        for place, result in enumerate(pytree.tree_leaves(results)):
            columns.setdefault(place, []).extend([] if result is None else [result])
    stacks = iter([torch.stack(each) if each else None for each in columns.values()])
    return carry, pytree.tree_map(lambda _: next(stacks), results)
