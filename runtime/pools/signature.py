"""Checks the arguments of `Model.pool`, and finds the rows in a program."""

from __future__ import annotations

from collections.abc import Mapping

from cgraph.compiler.derived.marking import expect_runs_alone, mixing, row_axes, synonyms
from cgraph.compiler.derived.specializing import specialize
from cgraph.compiler.ir.graph import Graph, Value
from cgraph.compiler.ir.sizes import substitute, symbol, symbols
from cgraph.compiler.ir.trees import symbols_in
from cgraph.grammar.diagnostics import Code, Mistake, quoted
from cgraph.grammar.frozen import frozen
from cgraph.runtime.errors import InputError
from cgraph.runtime.inputs.binding import dimension, dimensions


@frozen(eq=False)
class Signature:
    """A program as a pool takes it.

    row: the program for one row.
    dim: the dimension that streams, or `None` for a step.
    batch: the dimension of the rows.
    state: for a step, the output that gives each state's next value, by the name of its input.
    chunks: the inputs that a push is given, for all of its rows.
    uneven: the axis of each of those whose size is no multiple of `dim`, so that rows may bring unequal parts of it.
    opening: the other inputs, for one row.
    results: the names of the outputs that a push gives.
    input_axes, output_axes: where the rows lie, by name.
    """

    row: Graph
    dim: str | None
    batch: str
    state: Mapping[str, str]
    chunks: Mapping[str, Value]
    uneven: Mapping[str, int]
    opening: Mapping[str, Value]
    results: tuple[str, ...]
    input_axes: Mapping[str, int]
    output_axes: Mapping[str, int]

    @property
    def others(self) -> list[str]:
        """The dimensions that the first push fixes."""
        return [name for name in dimensions(self.row) if name != self.dim]

    @staticmethod
    def of(graph: Graph, dim: object, batch: object, state: object) -> Signature:
        """Raises a located `Mistake` if the program's rows cannot run apart."""
        if (dim is None) == (state is None):
            raise InputError('`pool` takes either a dimension, as in `pool("T")`, or a `state` such as {"h": "hn"}')
        dim, state = None if dim is None else dimension(graph, "pool", dim), _checked_state(graph, state)
        batch = None if batch is None else dimension(graph, "batch", batch)
        same = synonyms(graph, [*filter(None, [dim, batch])])
        graph = specialize(graph, same, {})
        pushed = [n for n, v in graph.inputs.items() if (dim in symbols_in(v.type) if dim else n not in state)]
        if not pushed:
            raise InputError(f"every input of `{graph.name}` is a state, so a push would have no rows")
        batch = str(same[batch]) if batch else _rows_of(graph, dim, [*state] or pushed)
        if batch == dim:
            raise InputError(f"the rows cannot lie along `{batch}`, which is the dimension that streams")
        inputs, outputs = (
            _axes(graph, batch, "input", [*pushed, *state]),
            _axes(graph, batch, "output", [*graph.outputs]),
        )
        row = _one_row(graph, batch)
        chunks = {name: graph.inputs[name] for name in pushed}
        opening = {name: value for name, value in row.inputs.items() if name not in pushed}
        results = tuple(name for name in graph.outputs if name not in state.values())
        return Signature(
            row, dim, batch, state, chunks, _uneven(chunks, dim) if dim else {}, opening, results, inputs, outputs
        )


def _uneven(chunks: Mapping[str, Value], dim: str) -> dict[str, int]:
    sizes = ((name, axis, size) for name, value in chunks.items() for axis, size in enumerate(value.shape))
    return {
        name: axis
        for name, axis, size in sizes
        if dim in symbols(size) and size != substitute(size, {dim: 1}) * symbol(dim)
    }


def _checked_state(graph: Graph, state: object) -> dict[str, str]:
    if not isinstance(state, Mapping | None):
        raise InputError(f"`state` maps the names of inputs to those of outputs, found {type(state).__name__}")
    for pair in (state or {}).items():
        for name, side, known in zip(pair, ("input", "output"), (graph.inputs, graph.outputs)):
            if not isinstance(name, str) or name not in known:
                raise InputError(f"`{graph.name}` has no {side} {name!r} for a state; it has {quoted(known)}")
    return dict(state or {})


def _rows_of(graph: Graph, dim: str | None, names: list[str]) -> str:
    """The one dimension, other than `dim`, that all of these inputs have."""
    each = [symbols_in(graph.inputs[name].shape) for name in names]
    common = [name for name in graph.symbols() if name != dim and all(name in own for own in each)]
    if len(common) > 1:
        raise InputError(f'any of {quoted(common)} could count the rows; name one, as in `batch="{common[0]}"`')
    if not common:
        raise InputError(f"{quoted(names)} must have a dimension for the rows; add one with `batched` first")
    return common[0]


def _axes(graph: Graph, batch: str, side: str, needed: list[str]) -> dict[str, int]:
    axes = dict(row_axes(graph, batch, side))
    values = graph.inputs if side == "input" else graph.outputs
    # A scalar comes first: fixing it may settle a branch, and so show that other dimensions are the rows.
    for name in sorted((name for name in needed if name not in axes), key=lambda name: values[name].rank):
        value = values[name]
        help = "fix it with `specialize`" if side == "input" else f"keep `{batch}` as an axis of every output"
        message = f"the {side} `{name}`, {value.type}, has no row for each stream of a pool"
        raise Mistake(Code.BATCH, message, help, value.node.span)
    return axes


def _one_row(graph: Graph, batch: str) -> Graph:
    if node := mixing(graph, batch):
        message = f"this operation works along `{batch}`, so the streams of a pool would not be independent"
        raise Mistake(Code.BATCH, message, "to run the whole program for each stream, call `batched` first", node.span)
    expect_runs_alone(graph, {batch: 1}, Code.BATCH)
    return specialize(graph, {batch: 1}, {})
