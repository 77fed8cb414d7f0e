"""The operators that mark a loop in a trace. The nodes between `step_number` and `loop` are one step of it."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree

from cgraph.compiler.importers.buffers import run_filling
from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.complexes import Complex
from cgraph.compiler.importers.from_torch.complexes import converts_complex
from cgraph.compiler.importers.from_torch.node import CONVERTERS, AtenNode, converts
from cgraph.compiler.importers.from_torch.shape_rules import define
from cgraph.compiler.importers.from_torch.sizes import TRACED
from cgraph.compiler.importers.moves import cat, unsqueeze
from cgraph.compiler.importers.refusals import expect
from cgraph.compiler.importers.stepping import SHORT, Carried, Step
from cgraph.compiler.ir.graph import Condition
from cgraph.compiler.ir.sizes import Size, symbol
from cgraph.compiler.ir.types import TensorType


def _like(tensor: Any, *leading: Any) -> Any:
    """An empty tensor. With `new_empty`, a trace would take that of a constant for a constant, and read its values."""
    return torch.empty((*leading, *tensor.shape), dtype=tensor.dtype, device=tensor.device)


def _results(step: Any, befores: Any, afters: Sequence[Any], firsts: Any, outputs: Sequence[Any], length: Any) -> Any:
    return [*map(_like, afters), *(_like(each, length) for each in outputs)]


define("step_number(Tensor zero, int plan, int first, SymInt count) -> Tensor", lambda zero, *_: _like(zero))
define("carried(Tensor initial, Tensor step, str name) -> Tensor", lambda initial, *_: _like(initial))
_TENSORS = "Tensor[] befores, Tensor[] afters, Tensor[] firsts, Tensor[] outputs"
define(f"loop(Tensor step, {_TENSORS}, SymInt length) -> Tensor[]", _results)


@dataclass
class OpenLoop:
    """A loop whose step is being converted. The fields are as in `Step`, and `initials` has one for each `before`.

    plan: its place among the trace's plans.
    """

    plan: int
    start: int
    index: str
    count: Size
    conditions: Sequence[Condition]
    context: contextlib.ExitStack
    initials: dict[Tensor, Tensor] = field(default_factory=dict)


@converts("step_number")
def step_number(node: AtenNode, zero: Tensor, plan: int, first: int, count: Size) -> Tensor:
    """Begins a loop of the steps from `first` on, of `count` in all."""
    builder, context = node.builder, contextlib.ExitStack()
    builder.require(count, max(first, 1), reason=TRACED)
    index = builder.names.fresh("step_index")
    conditions = context.enter_context(builder.stepping(index, count - first))
    node.loops.append(OpenLoop(plan, len(builder.statements), index, count - first, conditions, context))
    return builder.sizes(symbol(index) + first)


@converts("carried")
def carried(node: AtenNode, initial: Tensor | None, step: Tensor, name: str) -> Tensor:
    """A tensor as a step begins. One that no step reads has no `initial` value."""
    before = node.builder.variable(TensorType(node.dtype, initial.shape if initial else node.shape))
    before.label = name
    node.loops[-1].initials[before] = initial or node.builder.full(node.shape, 0, node.dtype)
    return before


@converts("loop")
def loop(
    node: AtenNode,
    step: Tensor,
    befores: Sequence[Tensor | None],
    afters: Sequence[Tensor | None],
    firsts: Sequence[Tensor | None],
    outputs: Sequence[Tensor | None],
    length: Size,
) -> list[Tensor | None]:
    """Ends a loop. It gives the last value of each carried tensor, and the stack of each output after its `firsts`."""
    own = node.loops[-1]
    own.context.close()
    states = [
        Carried(own.initials[before], before, after) for before, after in zip(befores, afters) if before and after
    ]
    whole = Step(node.builder, own.start, own.index, own.count, own.conditions, states, [*filter(None, outputs)])
    is_worthwhile = states or not isinstance(own.count, int) or own.count > SHORT
    expect(is_worthwhile, "its few steps hand nothing on")
    lasts, stacks = run_filling(whole, node.title)
    results = [lasts.pop(0) if each else None for each in befores]
    for first, output in zip(firsts, outputs):
        stack = stacks.pop(0) if output else None
        results.append(cat([unsqueeze(first, 0), stack], 0) if first and stack else stack)
    return results


@converts_complex("carried", "loop")
def of_pairs(node: AtenNode, *arguments: Any) -> Any:
    """A loop hands on a complex tensor as it is held."""
    return CONVERTERS[node.kind](node, *pytree.tree_map_only(Complex, lambda each: each.pairs, arguments))
