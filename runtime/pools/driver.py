"""What a pool asks of the program that it runs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from cgraph.compiler.ir.branches import Branching
from cgraph.compiler.ir.graph import Graph
from cgraph.compiler.ir.sizes import all_fixed
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.compiler.kernels.state_table import StateLayout
from cgraph.grammar.diagnostics import Code, Mistake
from cgraph.runtime.inputs.binding import Shapes
from cgraph.runtime.state_table import Runner


class Start(NamedTuple):
    """How a stream starts: the layout of its state, that state unless it is zeros, and its record's `choice`."""

    layout: StateLayout
    state: Sequence[Array] | None = None
    choice: int = 0


class Chunks(NamedTuple):
    """The `shapes` of a push's inputs, how many `frames` they have, and the `lengths` of any rows that bring fewer."""

    shapes: Shapes
    frames: int
    lengths: Array | None

    @property
    def brought(self) -> Array | int:
        return self.frames if self.lengths is None else self.lengths


class Round(NamedTuple):
    """What a push or a close has to run.

    groups: each runner, with the numbers of its rows, or `None` for all.
    types: for each result that it gives, by number, that of its longest row.
    is_usual: whether most pushes of its size get this very round, in which one runner takes all the rows.
    """

    groups: Sequence[tuple[Runner, Array | None]]
    types: Mapping[int, TensorType]
    is_usual: bool = False


class Driver(Protocol):
    """Works out the rounds of one program, whose other dimensions are fixed. `streams` are `STREAM` records."""

    def start(self, opening: Mapping[str, Array]) -> Start:
        """How a stream starts that is opened with these inputs."""

    def push(self, streams: Array, chunks: Chunks) -> Round:
        """What a push runs. The card waits for this, so it leaves all that it can to `advance`."""

    def advance(self, streams: Array, chunks: Chunks) -> Sequence[Array]:
        """Moves each stream's index past that push. Gives, for each result, how many frames each row has."""

    def close(self, streams: Array) -> tuple[Round, Sequence[Array]]:
        """What a close runs, and those counts."""

    def runners(self, frames: int) -> Iterator[Runner]:
        """All that pushes of up to so many frames may need, and the closes of long streams. The usual one is first."""


def covering(rounds: Iterable[Mapping[int, TensorType]]) -> dict[int, TensorType]:
    """For each result, the least type that has room for it in each of these rounds."""
    types: dict[int, TensorType] = {}
    for number, type in (each for round in rounds for each in round.items()):
        known = types.get(number, type)
        types[number] = TensorType(type.dtype, tuple(map(max, all_fixed(type.shape), all_fixed(known.shape))))
    return dict(sorted(types.items()))


def expect_no_choice(graph: Graph) -> None:
    """Refuses a program that branches, or sizes a tensor, by the values of a whole call."""
    for node in (node for node in graph if isinstance(node.op, Branching)):
        message = "a pool cannot run this choice, which is made for a whole call"
        raise Mistake(Code.STREAM, message, "fix what decides it with `specialize`", node.span)
    if graph.measured:
        span = next(iter(graph.inputs.values())).node.span
        raise Mistake(Code.STREAM, "a pool cannot run a program whose sizes depend on its inputs' values", span=span)
