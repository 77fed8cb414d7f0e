"""The checker's entry point: from source text to typed IR."""

import itertools
import re
from collections.abc import Iterable, Iterator

from cgraph.compiler.checker.checker import Checker
from cgraph.compiler.forks import delays_forks
from cgraph.compiler.ir.graph import Graph
from cgraph.compiler.ir.types import DType
from cgraph.compiler.passes.widening import magnified_weights
from cgraph.grammar import limits, syntax
from cgraph.grammar.diagnostics import Code, CompileError, Diagnostic, quoted, suggest
from cgraph.grammar.parser import parse
from cgraph.grammar.text import Source


@delays_forks
def check(source: Source, graph: str | None = None, precision: DType | None = None) -> Graph:
    """Checks the named graph, or the only one, and returns its IR.

    `precision` replaces the float types of its inputs and weights. If rounding a declared weight to a half would do
    harm, the graph is checked a second time with that weight kept in f32. So it is if a condition turns out to lie in
    a branch, since sizes elsewhere may have been simplified by it.
    """
    definitions = parse(source)
    graphs = {definition.name: definition for definition in definitions if definition.kind == "graph"}
    if mistakes := [*itertools.islice(_repeated_names(definitions), limits.MISTAKES), *_choice_mistakes(graphs, graph)]:
        raise CompileError(mistakes, source)
    chosen = graphs[graph] if graph is not None else next(iter(graphs.values()))
    by_name = {definition.name: definition for definition in definitions}
    try:
        checked = (checker := Checker(source, by_name, precision)).check(chosen)
    except CompileError as error:
        if not re.search(r"\bcond\b", source.text):
            raise
        try:  # the mistake may follow only from a condition that lies in a branch
            checked = (checker := Checker(source, by_name, precision, trusted=())).check(chosen)
        except CompileError:
            raise error from None
    # Only the whole graph shows which weights are no more than constants in its arithmetic. A layer may share one.
    loose = {name for name in checker.narrowed if name.rpartition(".")[0] not in checked.layers}
    spared = loose and loose & magnified_weights(checked)
    is_confined = any((each.slack, each.exact) not in checked.conditions for each, _ in checked.demands)
    trusted = checked.conditions if is_confined else None
    return Checker(source, by_name, precision, spared, trusted).check(chosen) if spared or is_confined else checked


def graph_names(source: Source) -> list[str]:
    return [definition.name for definition in parse(source) if definition.kind == "graph"]


def _choice_mistakes(graphs: dict[str, syntax.Definition], name: str | None) -> Iterator[Diagnostic]:
    """The errors in choosing a graph: there is none, there are several and no `name`, or none has that name."""
    if not graphs:
        yield Diagnostic(Code.UNKNOWN_NAME, "the program has no `graph`")
    elif name is None and len(graphs) > 1:
        second = list(graphs.values())[1]
        help = "choose one with the option `graph`"
        yield Diagnostic(Code.OPTION, f"the program has several graphs: {quoted(graphs)}", second.span, help=help)
    elif name is not None and name not in graphs:
        help = suggest(str(name), graphs) or f"it has {quoted(graphs)}"
        yield Diagnostic(Code.OPTION, f"the program has no graph `{name}`", help=help)


def _repeated_names(definitions: tuple[syntax.Definition, ...]) -> Iterator[Diagnostic]:
    """An error for each definition, parameter or result whose name is already taken by another."""
    groups: list[Iterable[syntax.Definition | syntax.Target]] = [definitions]
    groups += [group for definition in definitions for group in (definition.parameters, definition.results)]
    for group in groups:
        first: dict[str, syntax.Located] = {}
        for item in group:
            if (earlier := first.setdefault(item.name, item)) is not item:
                yield Diagnostic(
                    Code.DUPLICATE, f"`{item.name}` is already defined on line {earlier.span.line}", item.span
                )
