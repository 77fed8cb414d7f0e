"""The graph that a pool runs, and the rows of one launch of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field
from typing import NamedTuple

from cgraph.compiler.ir.graph import Graph, Value
from cgraph.compiler.ir.sizes import symbol
from cgraph.compiler.ir.types import Array
from cgraph.grammar.frozen import frozen

ROWS = symbol("#rows")
"""How many rows a pool's graph runs."""

FRESH = 1 << 30
"""A flag on a place in the state table, which says that the state there is to be read as zeros."""


@frozen(eq=False)
class PoolGraph:
    """A graph on `ROWS` rows, with the axis of the rows in each of its inputs and outputs.

    Its inputs are the `chunks`, the `states`, and then each count of frames that differs from row to row. Its outputs
    are the `results`, and then the next states, unless it `is_ending`.

    results: by their numbers among the program's, of which it may leave some out.
    marks: two constant tables, with a column for each count. That is the second at the end of a row's push, less the
        first at its index.
    padded: for each result that has padding, the axis of its frames, and the column that counts the real ones.
    """

    graph: Graph
    chunks: tuple[int, ...]
    states: tuple[int, ...]
    results: Mapping[int, int]
    is_ending: bool = False
    marks: Mapping[Value, Array] = field(default_factory=dict)
    padded: Mapping[int, tuple[int, int]] = field(default_factory=dict)


class Rows(NamedTuple):
    """The rows of a launch.

    place: where each reads its state in the table. It writes the next to the other place of that pair.
    start: the index of each among the `Positions`.
    lengths: how many frames each brings, or all do.
    order: where each lies in the caller's arrays, unless they are all of them, in order.
    """

    place: Array
    start: Array
    lengths: Array | int
    order: Array | None = None

    def part(self, members: Array) -> Rows:
        """Some of all the rows."""
        lengths = self.lengths if isinstance(self.lengths, int) else self.lengths[members]
        return Rows(self.place[members], self.start[members], lengths, members)


def other_place(place: Array) -> Array:
    """Where rows write their next states. It is not where they read, so a push can fail harmlessly."""
    other: Array = place & ~FRESH ^ 1
    return other
