"""One time step of a recurrent layer, as a graph of its own."""

from __future__ import annotations

from cgraph.compiler.ir.graph import Change, Graph, Node, Value
from cgraph.compiler.ir.sizes import Size, Symbolic, fixed
from cgraph.compiler.ir.trees import replace_leaves
from cgraph.grammar.frozen import frozen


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
class Cell:
    """The graph of one time step, with the role of each input and result.

    Whatever changes from step to step is `[batch, width]`, with a fixed width.

    sequences: the inputs that each take one step of a sequence.
    shared: the inputs that are the same at every step and in both directions.
    weights: the inputs that are the same at every step, and that each direction has its own of.
    states: what one step hands to the next. Their `before` values are the graph's other inputs.
    output: the step's output, in parts that lie side by side.
    """

    graph: Graph
    sequences: tuple[Value, ...]
    shared: tuple[Value, ...]
    weights: tuple[Value, ...]
    states: tuple[State, ...]
    output: tuple[Value, ...]

    @property
    def results(self) -> tuple[Value, ...]:
        """All that a step computes: the new states, then the parts of the output."""
        return (*(state.after for state in self.states), *self.output)

    @property
    def lag(self) -> int:
        """How many steps the output runs behind the input. Only a resident kernel runs a cell that lags."""
        return max((state.delay for state in self.states), default=0)

    def with_batch(self, batch: Size) -> Cell:
        """A copy for another batch size, which is a cell's only symbolic size."""
        return self.transformed(lambda node: replace_leaves(node, Symbolic, lambda size: batch))

    def transformed(self, change: Change) -> Cell:
        """A copy with `change` applied to each node."""
        graph, moved = self.graph.transformed(change)
        parts = (self.sequences, self.shared, self.weights, self.states, self.output)
        return Cell(graph, *replace_leaves(parts, Value, moved.__getitem__))

    def nodes(self) -> list[Node]:
        """The nodes that the results depend on, in order."""
        return self.graph.needed_for(self.results)

    def stepwise(self) -> set[Node]:
        """The nodes that change from step to step."""
        found = {value.node for value in (*self.sequences, *(state.before for state in self.states))}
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
