"""What a pool asks of the program that it runs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from cgraph.compiler.ir.branches import Branching
from cgraph.compiler.ir.graph import Graph
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.grammar.diagnostics import Code, Mistake
from cgraph.runtime.state_table import Runner


class Group(NamedTuple):
    """The rows of a call that one graph runs, as an index into all of them."""

    runner: Runner
    members: Array | slice


class Round(NamedTuple):
    """What a push or a close has to run, and what it gives.

    end, following: for each row, its `end` among the `Positions`, and the `index` that it has afterwards.
    types: for each result, that of its longest row, or `None` if it is not given yet.
    counts: for each result, how many frames each row has.
    """

    groups: Sequence[Group]
    end: Array
    following: Array
    types: Sequence[TensorType | None]
    counts: Sequence[Array]


class Driver(Protocol):
    """Works out the rounds of one program, whose other dimensions are fixed. `states` has the types for one row."""

    states: Sequence[TensorType]

    def first_state(self, opening: Mapping[str, Array]) -> Sequence[Array] | None:
        """The state of a stream that is opened with these inputs, or `None` for zeros."""

    def push(self, index: Array, frames: int, lengths: Array | None) -> Round:
        """The push of so many frames, or of `lengths` up to so many, by streams at these indices."""

    def close(self, index: Array, frames: Array) -> Round:
        """The close of streams at these indices, which have had so many frames."""

    def runners(self, frames: int) -> Iterator[Runner]:
        """All that pushes of up to so many frames may need, and the closes of long streams. The usual one is first."""


def expect_no_choice(graph: Graph) -> None:
    """Refuses a program that branches, or sizes a tensor, by the values of a whole call."""
    for node in (node for node in graph if isinstance(node.op, Branching)):
        message = "a pool cannot run this choice, which is made for a whole call"
        raise Mistake(Code.STREAM, message, "fix what decides it with `specialize`", node.span)
    if graph.measured:
        span = next(iter(graph.inputs.values())).node.span
        raise Mistake(Code.STREAM, "a pool cannot run a program whose sizes depend on its inputs' values", span=span)
