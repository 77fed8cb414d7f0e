"""Checks the arguments of `specialize`, `with_lengths` and `batched`, and writes the programs that they give."""

import itertools
from collections.abc import Mapping
from dataclasses import field, replace
from typing import Any

from cgraph.compiler.derived.batching import batch
from cgraph.compiler.derived.marking import LENGTHS, expect_no_lengths, mark, mixing, synonyms
from cgraph.compiler.derived.specializing import is_uniform, specialize
from cgraph.compiler.derived.writing import written
from cgraph.compiler.importers.names import is_identifier
from cgraph.compiler.ir.graph import Graph
from cgraph.compiler.ir.trees import symbols_in, with_dims
from cgraph.compiler.ir.types import Array, DType
from cgraph.grammar.diagnostics import Code, Mistake, quoted, suggest
from cgraph.grammar.frozen import frozen
from cgraph.grammar.text import START, Source
from cgraph.runtime.errors import InputError
from cgraph.runtime.inputs.binding import (
    arguments_in_order,
    check_conditions,
    check_dims,
    dimension,
    dimensions,
    located,
    named_dims,
    on_host,
    where,
)
from cgraph.runtime.options import Options, graph_for
from cgraph.runtime.weights.loading import Weights, load_weights


@frozen
class Derived:
    """A graph that was derived from a model's.

    method: the `Model` method that made it.
    comment: what was changed, for the head of its program.
    arrays: the inputs that were fixed, some of which may have become weights.
    """

    graph: Graph
    method: str
    comment: str
    arrays: Mapping[str, Array] = field(default_factory=dict)

    def checked(self, origin: Source, weights: Weights, options: Options) -> tuple[Source, Graph, Weights]:
        """Its program, the graph that this checks to, and its weights. The arguments are those of the old model."""
        heading = [*itertools.takewhile(lambda line: line.startswith("#"), origin.text.split("\n"))]
        program = written(self.graph, DType(options.get("precision") or "f32"))
        source = Source(
            "\n".join([*heading, f"# {self.comment}", program]), f"<{self.method} of {origin.name.strip('<>')}>"
        )
        graph = graph_for(source, options)
        arrays = {**self.arrays, **weights.arrays}
        loaded = load_weights(graph, {name: arrays[name] for name in graph.weights})
        stand_ins = tuple(name for name in weights.stand_ins if name in graph.weights)
        return source, graph, replace(loaded, stand_ins=stand_ins, files=weights.files)


def specialized(graph: Graph, source: Source, fixed: Mapping[str, Any]) -> Derived:
    """Fixes inputs and dimensions by name. An input's shape fixes the dimensions that it has."""
    known = [*graph.inputs, *dimensions(graph)]
    if not fixed:
        raise InputError(f"`specialize` needs a value for some input or dimension: {quoted(known) or 'there is none'}")
    for name in fixed:
        if name in graph.measured:
            raise InputError(f"`{name}` cannot be fixed, since each call works it out from the values of the inputs")
        if name not in known:
            help = suggest(name, known) or f"it has {quoted(known)}"
            raise InputError(f"`{graph.name}` has no input or dimension `{name}`; {help}")
    inputs = {name: value for name, value in graph.inputs.items() if name in fixed}
    given = arguments_in_order(graph.name, inputs, (), {name: fixed[name] for name in inputs})
    arrays = {name: on_host(name, array, inputs[name].dtype) for name, array in zip(inputs, given)}
    dims = {name: size for name, size in fixed.items() if name not in inputs}
    dims = check_dims(graph, source, named_dims(inputs, tuple(array.shape for array in arrays.values())) | dims)
    for name, array in arrays.items():
        type = inputs[name].type
        if unknown := [each for each in symbols_in(type) if each not in dims and array.ndim == len(type.shape)]:
            raise InputError(f"the input `{name}` is {type}, so fixing it needs a value for {quoted(unknown)} too")
        if with_dims(type.shape, dims) != array.shape:
            values = where(symbols_in(type), dims) if array.ndim == len(type.shape) else ""
            raise InputError(f"the input `{name}` must be {type}{values}, found the shape {list(array.shape)}")
    try:
        result = specialize(graph, dims, arrays)
    except Mistake as mistake:
        raise located(source, mistake.span or START, mistake.message + where(dims, dims)) from None
    check_conditions(result, source, dims)
    if clashes := [name for name in arrays if name in graph.weights and not is_uniform(arrays[name])]:
        raise InputError(f"the input {quoted(clashes)} would become a weight, but a weight has that name; rename one")
    texts = [f"{name} = {array.item()}" if array.size == 1 else name for name, array in arrays.items()]
    texts += [f"{name} = {size}" for name, size in dims.items()]
    return Derived(result, "specialize", f"Fixed: {', '.join(texts)}.", arrays)


def with_lengths(graph: Graph, source: Source, dim: object, rows: object) -> Derived:
    """Adds lengths along `dim`. `rows` is the batch's dimension, or `None` to infer it."""
    dim = dimension(graph, "with_lengths", dim)
    named = None if rows is None else dimension(graph, "batch", rows)
    if LENGTHS in (*graph.inputs, *graph.symbols()):
        raise InputError(f"`{graph.name}` has the name `{LENGTHS}` already, which `with_lengths` needs for its input")
    same = synonyms(graph, [dim, *filter(None, [named])])
    if named and str(same[named]) == dim:
        raise InputError(f"the rows cannot lie along `{named}`, which is the dimension that gets the lengths")
    unified = specialize(graph, same, {})
    expect_no_lengths(unified, dim)
    batch = named or _rows_of(unified, dim)
    if batch and not named and (node := mixing(unified, batch)):
        message = f"this operation works along `{batch}`, which so does not seem to count the rows of a batch"
        help = f'if each index of it is to run alone, say `batch="{batch}"`. If not, call `batched` first'
        raise Mistake(Code.LENGTHS, message, help, node.span)
    marked = mark(unified, dim, batch)
    for value in (value for name, value in graph.weights.items() if name not in marked.weights):
        marked.add(value.node)  # so that it takes the same checkpoint
    return Derived(marked, "with_lengths", f"Each row has a length of its own along {dim}.")


def batched(graph: Graph, source: Source, dim: object) -> Derived:
    """Adds a leading axis of the new dimension `dim`."""
    if not (isinstance(dim, str) and is_identifier(dim)):
        raise InputError(f'`batched` takes a name for the new dimension, such as "B", found {dim!r}')
    if dim in (*graph.inputs, *graph.outputs, *graph.symbols()):
        raise InputError(f'`{graph.name}` has the name `{dim}` already; give `batched` another, such as "{dim}2"')
    if not graph.inputs:
        raise InputError(f"`{graph.name}` has no input that could have a row for each `{dim}`")
    return Derived(batch(graph, dim), "batched", f"Batched along {dim}.")


def _rows_of(graph: Graph, dim: str) -> str | None:
    """The one other dimension of the inputs that have `dim`, or `None` for a model that takes a single row."""
    shapes = [value.shape for value in graph.inputs.values() if dim in symbols_in(value.shape)]
    others = [name for name in symbols_in((*shapes,)) if name != dim]
    if len(others) > 1:
        raise InputError(f'any of {quoted(others)} could count the rows; name one, as in `batch="{others[0]}"`')
    if not others and not all(1 in shape for shape in shapes):
        raise InputError(f"the inputs that have `{dim}` have no dimension for the rows; add one with `batched` first")
    return others[0] if others else None
