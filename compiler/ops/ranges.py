"""Proves bounds on the elements of an integer tensor, so that indices within them need no check."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from cgraph.compiler.ir.graph import Arrays, Graph, Input, Node, Value
from cgraph.compiler.ir.sizes import Dims, evaluate
from cgraph.compiler.ir.types import DType
from cgraph.compiler.ops.cast import Cast
from cgraph.compiler.ops.filling import Expand
from cgraph.compiler.ops.pointwise import Pointwise
from cgraph.compiler.ops.reduction import Reduction
from cgraph.compiler.ops.shape import Cat, Flip, Permute, Reshape, Slice

Range = tuple[float, float]
"""The least and the greatest value."""

_ARITHMETIC, _SELECTING = {"add", "sub", "mul", "neg"}, {"minimum", "maximum", "clamp", "relu", "where"}
_EXACT = 2.0**53


def value_range(graph: Graph, value: Value, dims: Dims, compute: Callable[[Sequence[Value]], Arrays]) -> Range:
    """At any inputs of these `dims`. `compute` gives the values of tensors that depend on no input."""
    varying: set[Node] = set()
    for node in graph.needed_for([value]):
        if isinstance(node.op, Input) or any(operand.node in varying for operand in node.op.operands):
            varying.add(node)
    nodes = graph.needed_for([value], past=lambda node: node in varying and not node.types[0].dtype.is_float)
    fixed = [each for node in nodes if node not in varying for each in node.results if not each.dtype.is_float]
    ranges = {each: (float(a.min()), float(a.max())) if a.size else (0.0, 0.0) for each, a in compute(fixed).items()}
    for node in (node for node in nodes if node in varying and not node.types[0].dtype.is_float):
        low, high = limits = _limits(node.types[0].dtype)
        found = _rule(node, ranges, dims) or limits
        may_wrap = found[0] < max(low, -_EXACT) or found[1] > min(high, _EXACT)
        ranges[Value(node)] = limits if may_wrap and node.op.name not in _SELECTING else found
    return ranges[value]


def _limits(dtype: DType) -> Range:
    return (0, 1) if dtype == DType.BOOL else (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)


def _rule(node: Node, ranges: Mapping[Value, Range], dims: Dims) -> Range | None:
    op = node.op
    if isinstance(op, Reduction) and op.kind == "argmax":
        return 0, evaluate(op.input.shape[op.dim[0]], dims) - 1
    if any(operand not in ranges for operand in op.operands):
        return None
    if isinstance(op, Cast | Cat | Expand | Flip | Permute | Reshape | Slice) and node.types[0].dtype != DType.BOOL:
        return min(ranges[each][0] for each in op.operands), max(ranges[each][1] for each in op.operands)
    if not isinstance(op, Pointwise):
        return None
    # One tensor in two places would be taken at its ends only, whereas `x * x` is least in between.
    is_monotonic = op.name in _ARITHMETIC | _SELECTING and len({*op.operands}) == len(op.operands)
    if op.name in ("remainder", "floor_divide"):
        divisor = op.given[1][1]
        least, most = ranges[divisor] if isinstance(divisor, Value) else (float(divisor or 0),) * 2
        if least > 0 and op.name == "remainder":
            return 0, most - 1
        is_monotonic = least > 0
    if not is_monotonic:
        return None
    corners = np.array(list(itertools.product(*(ranges[each] for each in op.operands))), float)
    results = op.compute(dict(zip(op.operands, corners.T)))
    return float(results.min()), float(results.max())
