"""Rewrites part of a cell in the types that a resident kernel would compute it in.

There only a layer reads and gives halves. All else is in f32, or a slow state would stall.
"""

import operator
from collections.abc import Callable, Iterable

from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.graph import Builder, Graph, Node, Value
from cgraph.compiler.ir.traits import Elementwise, Move
from cgraph.compiler.ir.trees import replace_leaves
from cgraph.compiler.ir.types import DType
from cgraph.compiler.ops.cast import Cast, converted

_KEEP_RANGE = (Effect.PICKS, Effect.BOUNDS)


class WidenedGraph:
    """A graph that computes some `nodes`, with the casts that this takes.

    `source` gives its value for an operand that is not among them, given the type that is wanted. It may give another.
    """

    def __init__(self, graph: Graph, nodes: Iterable[Node], source: Callable[[Value, DType], Value]) -> None:
        self._graph, self._source, self._moves = graph, source, set[Node]()
        self._computed: dict[Value, Value] = {}
        self._held: dict[tuple[Value, DType], Value] = {}
        self._narrowed: dict[Value, Value] = {}
        for node in nodes:
            if isinstance(node.op, Move):  # they are made for each type that is read, so that a cast comes last
                self._moves.add(node)
            else:
                self._computed |= zip(node.results, self._emit(node))

    def read(self, value: Value, is_wide: bool) -> Value:
        """One of the cell's values, in its compute type if it `is_wide`, and else in its own."""
        dtype, builder = value.dtype.compute_type if is_wide else value.dtype, Builder(self._graph, value.node.span)
        held = self._as_held(value, dtype)
        if dtype == dtype.compute_type:  # each reader widens for itself, since a shared cast would have to be stored
            return converted(builder, held, dtype)
        return self._narrowed.get(held) or self._narrowed.setdefault(held, converted(builder, held, dtype))

    def _emit(self, node: Node) -> tuple[Value, ...]:
        op = node.op
        only_picks = op.effect in _KEEP_RANGE and not isinstance(op, Elementwise)
        is_wide = not op.is_layer
        if only_picks and is_wide:
            is_wide = any(self._as_held(each, each.dtype).dtype != each.dtype for each in op.operands)
        op = replace_leaves(op, Value, lambda operand: self.read(operand, is_wide))
        if is_wide and not (isinstance(op, Cast) and not op.lazy):
            op = replace_leaves(op, DType, operator.attrgetter("compute_type"))
        if isinstance(op, Cast) and op.dtype == op.input.dtype:
            return (op.input,)
        return Builder(self._graph, node.span).emit_all(op)

    def _as_held(self, value: Value, dtype: DType) -> Value:
        """A value in whichever type it has without a cast, and in `dtype` if there is a choice."""
        if value in self._computed:
            return self._computed[value]
        if (value, dtype) not in self._held:
            self._held[value, dtype] = (
                self._moved(value, dtype) if value.node in self._moves else self._source(value, dtype)
            )
        return self._held[value, dtype]

    def _moved(self, value: Value, dtype: DType) -> Value:
        builder, op = Builder(self._graph, value.node.span), value.node.op
        held = {operand: self._as_held(operand, dtype) for operand in op.operands}
        if len({each.dtype for each in held.values()}) > 1:
            held = {operand: converted(builder, each, dtype) for operand, each in held.items()}
        return builder.emit(replace_leaves(op, Value, held.__getitem__))
