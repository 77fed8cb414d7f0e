"""The graph that a pool runs, and the rows of one launch of it."""

from collections.abc import Mapping
from dataclasses import field
from typing import NamedTuple

from cgraph.compiler.ir.graph import Graph
from cgraph.compiler.ir.sizes import symbol
from cgraph.compiler.ir.types import Array
from cgraph.grammar.frozen import frozen

ROWS = symbol("#rows")
"""How many rows a pool's graph runs."""


@frozen(eq=False)
class PoolGraph:
    """A graph on `ROWS` rows, with the axis of the rows in each of its inputs and outputs.

    Its inputs are the `chunks`, then if it `has_positions` each row's index and end, and then the `states`. Its outputs
    are the `results`, and then the next states, unless it `is_ending`.

    results: by their numbers among the program's, of which it may leave some out.
    weights: the arrays of the weights that it has and the program lacks.
    """

    graph: Graph
    chunks: tuple[int, ...]
    states: tuple[int, ...]
    results: Mapping[int, int]
    has_positions: bool = False
    is_ending: bool = False
    weights: Mapping[str, Array] = field(default_factory=dict)


class Rows(NamedTuple):
    """The rows of a launch, as a vector for each field.

    order: where each lies in the caller's arrays.
    source, target: the places in the state table from which it reads its state, and to which it writes the next.
    start, end: its `index` and the `end` of its push, as `Positions` counts them.
    """

    order: Array
    source: Array
    target: Array
    start: Array
    end: Array
