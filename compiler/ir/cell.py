"""One time step of a recurrent layer, as a graph of its own."""

from __future__ import annotations

from dataclasses import dataclass

from cgraph.compiler.ir.graph import Change, Graph, Node, Value
from cgraph.compiler.ir.sizes import Size, Symbolic, fixed
from cgraph.compiler.ir.trees import replace_leaves


@dataclass(frozen=True)
class State:
    """The part of the state `name` from unit `start` on, before and after a step. It is `delay` steps late."""

    name: str
    before: Value
    after: Value
    start: int = 0
    delay: int = 0


@dataclass(frozen=True, eq=False)
class Cell:
    """The graph's inputs are a step of each of the `sequences`, the `shared` tensors, the `weights` and the states.

    Each direction has its own weights. What changes from step to step is `[batch, width]`, with a fixed width.
    The `output` is in parts that lie side by side.
    """

    graph: Graph
    sequences: tuple[Value, ...]
    shared: tuple[Value, ...]
    weights: tuple[Value, ...]
    states: tuple[State, ...]
    output: tuple[Value, ...]

    @property
    def results(self) -> tuple[Value, ...]:
        return (*(state.after for state in self.states), *self.output)

    @property
    def lag(self) -> int:
        """How many steps late the output is. Only a resident kernel runs a cell that has any."""
        return max((state.delay for state in self.states), default=0)

    def with_batch(self, batch: Size) -> Cell:
        """The batch is a cell's only symbolic size."""
        return self.transformed(lambda node: replace_leaves(node, Symbolic, lambda size: batch))

    def transformed(self, change: Change) -> Cell:
        graph, moved = self.graph.transformed(change)
        parts = (self.sequences, self.shared, self.weights, self.states, self.output)
        return Cell(graph, *replace_leaves(parts, Value, moved.__getitem__))

    def nodes(self) -> list[Node]:
        """Those that the results depend on, in order."""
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
        """Of one step."""
        return sum(node.multiply_adds for node in self.stepwise().intersection(self.nodes()))


def width_of(value: Value) -> int:
    return fixed(value.shape[-1]) if value.rank else 1
