"""Proves bounds on the elements of an integer tensor, so that indices within them need no check."""

from collections.abc import Callable, Sequence

import numpy as np

from cgraph.compiler.ir.graph import Arrays, Graph, Input, Node, Range, Value
from cgraph.compiler.ir.sizes import Dims
from cgraph.compiler.ir.types import DType
from cgraph.grammar.frozen import frozen

_EXACT = 2.0**53  # a float holds every integer up to here


@frozen
class IndexBounds:
    """The valid indices into an axis of `size`. If `negative` ones are allowed, they count from its end."""

    size: int
    negative: bool

    @property
    def allowed(self) -> range:
        return range(-self.size if self.negative else 0, self.size)

    def complaint(self, index: int) -> str:
        """The message for an index that is not allowed."""
        if not self.size:
            return f"an index cannot be taken from an empty axis, found {index}"
        return f"an index must be from {self.allowed.start} to {self.size - 1}, found {index}"


def value_range(graph: Graph, value: Value, dims: Dims, compute: Callable[[Sequence[Value]], Arrays]) -> Range:
    """Bounds on the elements of `value` that hold for any inputs with these `dims`.

    `compute` evaluates tensors that depend on no input.
    """
    varying: set[Node] = set()
    for node in graph.needed_for([value]):
        if isinstance(node.op, Input) or any(operand.node in varying for operand in node.op.operands):
            varying.add(node)

    def follows_operands(node: Node) -> bool:
        return node in varying and len(node.types) == 1 and not node.types[0].dtype.is_float

    nodes = graph.needed_for([value], past=follows_operands)
    fixed = [each for node in nodes if node not in varying for each in node.results if not each.dtype.is_float]
    ranges = {each: (float(a.min()), float(a.max())) if a.size else (0.0, 0.0) for each, a in compute(fixed).items()}
    for each in (each for node in nodes if node in varying for each in node.results if not each.dtype.is_float):
        found = each.node.op.value_range(ranges, dims) if follows_operands(each.node) else None
        ranges[each] = found or _limits(each.dtype)
    return ranges[value]


def _limits(dtype: DType) -> Range:
    """The whole range of an integer or boolean type."""
    return (0, 1) if dtype == DType.BOOL else (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)


def unless_wrapped(found: Range, dtype: DType) -> Range | None:
    """The range that arithmetic gave, unless `dtype` would wrap around within it, or floats have lost its digits."""
    low, high = _limits(dtype)
    return None if found[0] < max(low, -_EXACT) or found[1] > min(high, _EXACT) else found
