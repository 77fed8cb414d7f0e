"""One time step of a recurrent layer, as a graph of its own."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace

from cgraph.compiler.ir.graph import Builder, Change, Graph, Input, Node, Value
from cgraph.compiler.ir.rewrite import Rule, rewritten
from cgraph.compiler.ir.sizes import Size, Symbolic, fixed
from cgraph.compiler.ir.trees import Opaque, leaves, replace_leaves, symbols_in
from cgraph.compiler.ir.types import DType, TensorType
from cgraph.grammar.frozen import frozen
from cgraph.grammar.text import Span


@frozen
class State:
    """A value that a cell carries from one time step to the next: the state `name`, or a range of its units.

    before, after: its value as a step begins, and as it ends.
    start: the first unit of the whole state that it covers.
    delay: how many steps it runs behind the input. Where one cell holds stacked layers, layer `k` is `k` behind.
    """

    name: str
    before: Value
    after: Value
    start: int = 0
    delay: int = 0


@frozen(eq=False)
class Cell(Opaque):
    """The graph of one time step, with the role of each input and result.

    Its sequences, states and outputs all have the batch as their first axis. Its symbols are those of the graph that
    runs it.

    sequences: the inputs that each take one step of a sequence. There is at least one, which may be unused.
    shared: the inputs that are the same at every step and in both directions.
    weights: the inputs that are the same at every step, and that each direction has its own of.
    states: what one step hands to the next. Their `before` values are the graph's other inputs.
    outputs: what it gives at each step.
    lag: how many steps the outputs run behind the input. Only a resident kernel runs a cell that lags.
    """

    graph: Graph
    sequences: tuple[Value, ...]
    shared: tuple[Value, ...]
    weights: tuple[Value, ...]
    states: tuple[State, ...]
    outputs: tuple[Value, ...]
    lag: int = 0

    @property
    def results(self) -> tuple[Value, ...]:
        """All that a step computes: the new states, then the outputs."""
        return (*(state.after for state in self.states), *self.outputs)

    @property
    def batch(self) -> Size:
        return self.sequences[0].shape[0]

    @property
    def dtype(self) -> DType:
        """The type of the floats that it steps through, or else of those that it carries."""
        values = (*self.sequences[:1], *(state.before for state in self.states), *self.outputs)
        return next((value.dtype for value in values if value.dtype.is_float), DType.F32)

    @property
    def sizes(self) -> tuple[Symbolic, ...]:
        return self._sizes

    @functools.cached_property
    def _sizes(self) -> tuple[Symbolic, ...]:
        return (*dict.fromkeys(leaves(tuple((node.op, node.types) for node in self.graph), Symbolic)),)

    @property
    def dimensions(self) -> list[str]:
        """The symbols that its text has to be given. There are none if the batch is its only symbolic size."""
        return [] if {*self.sizes} <= {self.batch} else symbols_in(self.sizes)

    def with_sizes(self, replacement: Callable[[Symbolic], object]) -> Cell:
        if all(replacement(size) == size for size in self.sizes):
            return self
        return self.transformed(lambda node: replace_leaves(node, Symbolic, replacement))

    def transformed(self, change: Change) -> Cell:
        """A copy with `change` applied to each node."""
        return self.moved_to(*self.graph.transformed(change))

    def rewritten(self, rule: Rule) -> Cell:
        """The cell with a rule applied to each node, as by a pass. It is the same object if nothing changes."""
        graph, replacements = rewritten(self.graph, rule)
        return self.moved_to(graph, replacements).pruned() if replacements else self

    def moved_to(self, graph: Graph, moved: Mapping[Value, Value]) -> Cell:
        """The cell of another graph, which has the `moved` values in place of this one's, and shares any other."""
        parts = (self.sequences, self.shared, self.weights, self.states, self.outputs)
        graph.named = {name: [moved.get(v, v) for v in values] for name, values in self.graph.named.items()}
        return Cell(graph, *replace_leaves(parts, Value, lambda value: moved.get(value, value)), lag=self.lag)

    def pruned(self) -> Cell:
        """The cell with just its inputs and what its results depend on. They are then its graph's outputs."""
        inputs = (*self.sequences, *self.shared, *self.weights, *(state.before for state in self.states))
        graph = Graph(self.graph.name)
        for node in dict.fromkeys([*(value.node for value in inputs), *self.nodes()]):
            graph.add(node)
        graph.outputs = {str(number): value for number, value in enumerate(self.results)}
        return self.moved_to(graph, {})

    def with_used_weights(self) -> Cell:
        """The cell without the weights that nothing reads."""
        cell = self.pruned()
        used = (value for value in cell.weights if cell.graph.users(value) or value in cell.results)
        return replace(cell, weights=tuple(used)).pruned()

    def add_input(self, type: TensorType, span: Span) -> Value:
        """Adds an input to its graph, which has to be a copy of its own, as `pruned` gives. It has no role yet."""
        labels = (f"input {number}" for number in itertools.count(len(self.graph.inputs)))
        return Builder(self.graph, span).emit(
            Input(next(each for each in labels if each not in self.graph.inputs), type)
        )

    def nodes(self) -> list[Node]:
        """The nodes that the results depend on, in order."""
        return self.graph.needed_for(self.results)

    def stepwise(self) -> set[Node]:
        """The nodes that change from step to step."""
        return self.following(*self.sequences, *(state.before for state in self.states))

    def stateful(self) -> set[Node]:
        """The nodes that depend on a state."""
        return self.following(*(state.before for state in self.states))

    def following(self, *values: Value) -> set[Node]:
        """The nodes of some values, and all that depend on them."""
        found = {value.node for value in values}
        for node in self.graph:
            if any(operand.node in found for operand in node.op.operands):
                found.add(node)
        return found

    @property
    def multiply_adds(self) -> Size:
        """The multiply-adds of one time step."""
        return sum(node.multiply_adds for node in self.stepwise().intersection(self.nodes()))


def width_of(value: Value) -> int:
    """The size of a value's last axis, or 1 for a scalar."""
    return fixed(value.shape[-1]) if value.rank else 1
