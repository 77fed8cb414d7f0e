"""Shape rules of our own, for a trace to use where PyTorch's would lose track of a dynamic size."""

import sys
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch._subclasses import fake_impls
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree


def define(schema: str, result: Callable[..., Any]) -> None:
    """Declares an operator in `cgraph::`. It has no kernel: `result` makes an empty tensor of the right type."""
    name, _, rest = schema.partition("(")
    torch.library.define(f"cgraph::{name}", f"({rest}")
    torch.library.register_fake(f"cgraph::{name}", result)


def is_symbolic(*arguments: Any) -> bool:
    """Whether any number among the arguments follows from a dynamic size."""
    return any(type(each) in (torch.SymInt, torch.SymFloat) for each in pytree.tree_leaves(arguments))


def exact_slices(steps: Collection[Any]) -> AbstractContextManager[Any]:
    """While it is entered, a slice that may pass the end of its axis has a formula for its size.

    Releases before 2.13 give each such slice a new symbol, and then cannot tell that two of them are alike. One that
    moves with the number of a loop's step, which is among the symbols `steps`, has to lie within its axis.
    """
    rules, key = fake_impls.op_implementations_dict, torch.ops.aten.slice.Tensor
    if key not in rules:
        return nullcontext()
    usual = rules[key]

    def moves(bound: Any) -> bool:
        return isinstance(bound, torch.SymInt) and not bound.node.expr.free_symbols.isdisjoint(steps)

    def rule(mode: Any, op: Any, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
        if moves(start) and moves(end) and not moves(span := end - start) and statically_known_true(span > 0):
            return _part(x, dim, start, int(span) if span.node.expr.is_number else span, step)
        if torch.__version__ >= (2, 13):
            return usual(mode, op, x, dim, start, end, step)
        size = x.shape[dim]
        first, last = _position(start or 0, size), _position(size if end is None else end, size)
        if first is None or last is None or not is_symbolic(size, start, end):
            return usual(mode, op, x, dim, start, end, step)
        span = last - first if statically_known_true(last >= first) else torch.sym_max(last - first, 0)
        return _part(x, dim, first, span, step)

    return mock.patch.dict(rules, {key: rule})


def _part(x: Any, dim: int, first: Any, span: Any, step: int) -> Any:
    """The view of a tensor that a slice gives."""
    shape, strides = list(x.shape), list(x.stride())
    shape[dim], strides[dim] = (span + step - 1) // step, strides[dim] * step
    return x.as_strided(shape, strides, x.storage_offset() + first * x.stride(dim))


def _position(bound: Any, size: Any) -> Any:
    """Where a slice's bound lies on an axis, or `None` if its sign is unknown."""
    if statically_known_true(bound >= 0):
        return size if statically_known_true(bound >= sys.maxsize) else _least(bound, size)
    return size - _least(-bound, size) if statically_known_true(bound < 0) else None


def _least(a: Any, b: Any) -> Any:
    if statically_known_true(a <= b):
        return a
    return b if statically_known_true(b <= a) else torch.sym_min(a, b)
