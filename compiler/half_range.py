"""Checks that f16 can hold the weights made by folding a batch norm, which may scale a channel far out of range."""

from collections.abc import Callable

import numpy as np

from cgraph.compiler.ir.graph import Arrays, Graph, Node, Value
from cgraph.compiler.ir.types import Array, DType
from cgraph.compiler.ops.cast import Cast
from cgraph.compiler.ops.shape import Reshape
from cgraph.grammar.text import Span

_LEAST, _MOST = float(np.finfo(np.float16).smallest_normal), float(np.finfo(np.float16).max)
_FAINT = 2.0**-21  # below it, f16 keeps fewer than four bits
_ROUNDS_TO_ZERO = 2.0**-25


def misfolded(graph: Graph, fold: Callable[[Graph], Arrays]) -> set[Span]:
    """The source spans of the batch norms whose folded weights overflow or underflow in f16.

    `fold` evaluates a graph that depends on weights alone.
    """
    casts = {
        node: node.op.input for node in graph.constants() if isinstance(node.op, Cast) and node.op.dtype == DType.F16
    }
    factors = {value: _factors(value) for value in casts.values()}
    arrays = fold(graph.part_for([*factors, *(each for pair in factors.values() for each in pair)]))
    return {
        node.span
        for node, value in casts.items()
        if _overflows(arrays[value]) or (factors[value] and _underflows(*map(arrays.__getitem__, factors[value])))
    }


def _factors(folded: Value) -> tuple[Value, ...]:
    """The layer's weight and the scale of each channel, if `folded` is their product. Otherwise it is empty."""
    node: Node = folded.node.op.input.node if isinstance(folded.node.op, Reshape) else folded.node
    return (*node.op.operands,) if node.op.name == "mul" and len(node.op.operands) == 2 and folded.rank > 1 else ()


def _overflows(array: Array) -> bool:
    """Whether any finite element is too large for f16."""
    return bool(np.abs(array).max(initial=0, where=np.isfinite(array)) > _MOST)


def _underflows(weight: Array, scale: Array) -> bool:
    """Whether scaling costs a channel the digits of its largest weight, or nearly all those of another.

    A channel so faint that it rounds to 0 on any input has nothing to lose. Trained networks have many.
    """
    with np.errstate(all="ignore"):
        scaled = np.abs(weight * scale)
    scale = scale.reshape((1,) * (scaled.ndim - scale.ndim) + scale.shape)
    within = tuple(axis for axis, size in enumerate(scale.shape) if size == 1)
    peak, total = scaled.max(within, keepdims=True, initial=0), scaled.sum(within, np.float64, keepdims=True)
    lost = ((peak < _LEAST) & (np.abs(scale) < 1)) | ((scaled < _FAINT) & (np.abs(weight) >= _LEAST))
    return bool((lost & (total * _MOST > _ROUNDS_TO_ZERO)).any())
