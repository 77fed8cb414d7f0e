"""What `cgraph check` finds, for people and as JSON for editors."""

from __future__ import annotations

import dataclasses
import json
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from cgraph.cli import terminal
from cgraph.compiler.checker.program import check, graph_names
from cgraph.compiler.ir.graph import Graph
from cgraph.compiler.ir.printing import signature
from cgraph.compiler.ir.trees import as_padded, with_dims
from cgraph.compiler.ir.types import DType
from cgraph.compiler.lengths.derive import derive_lengths
from cgraph.compiler.lengths.leaks import warn_of_leaks
from cgraph.grammar.diagnostics import CompileError, Diagnostic, ProgramWarning, reported
from cgraph.grammar.source import from_file
from cgraph.grammar.text import Source, printable
from cgraph.runtime import summary
from cgraph.runtime.binding import check_dims
from cgraph.runtime.fetching import named_values
from cgraph.runtime.reports import aligned


@dataclass
class Checked:
    """Each of the `graphs` that has no mistake, with those of the given dimensions that are its own."""

    path: Path
    source: Source | None = None
    diagnostics: list[Diagnostic] = dataclasses.field(default_factory=list)
    graphs: dict[Graph, dict[str, int]] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(path: Path, graph: str | None, dims: dict[str, int], precision: str | None) -> Checked:
        checked = Checked(path)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ProgramWarning)
            try:
                checked._check(graph, dims, precision)
            except CompileError as error:
                checked.diagnostics += error.diagnostics
        for other in (each for each in caught if not isinstance(each.message, ProgramWarning)):
            warnings.showwarning(other.message, other.category, other.filename, other.lineno)
        doubts = [each.message.diagnostic for each in caught if isinstance(each.message, ProgramWarning)]
        checked.diagnostics = sorted(dict.fromkeys([*doubts, *checked.diagnostics]), key=lambda each: each.span)
        return checked

    @property
    def failed(self) -> bool:
        return any(each.severity == "error" for each in self.diagnostics)

    def show(self, values: bool) -> None:
        for diagnostic in self.diagnostics:
            terminal.show(diagnostic, self.source)
        if self.graphs:
            click.echo("\n\n".join("\n".join(_lines(graph, dims, values)) for graph, dims in self.graphs.items()))

    def json(self) -> str:
        diagnostics = [_diagnostic(each, self.source) for each in self.diagnostics]
        graphs = [_graph(graph, dims) for graph, dims in self.graphs.items()]
        return json.dumps({"file": str(self.path), "diagnostics": diagnostics, "graphs": graphs}, indent=2, default=str)

    def _check(self, chosen: str | None, dims: dict[str, int], precision: str | None) -> None:
        self.source, saved_precision = _read(self.path)
        dtype, graphs = precision or saved_precision, []
        names: list[str | None] = [chosen] if chosen else [*graph_names(self.source)]
        for name in names or [None]:
            try:
                graph = check(self.source, name, DType(dtype) if dtype else None)
                with reported(self.source):
                    graphs.append((graph, derive_lengths(graph)[0]))
                warn_of_leaks(graph, self.source)
            except CompileError as error:
                self.diagnostics += error.diagnostics
        known = {name for graph, _ in graphs for name in graph.symbols()}
        for graph, padded in graphs:
            # One that no graph has is passed on, to be refused.
            own = {n: size for n, size in dims.items() if n in graph.symbols() or not (n in known or self.failed)}
            self.graphs[graph] = check_dims(padded, self.source, own)


def _read(path: Path) -> tuple[Source, str | None]:
    """The program, and the precision that it was saved with."""
    if path.suffix.lower() == ".onnx":
        from cgraph.compiler.importers.entry import import_onnx

        return Source(import_onnx(path).text, f"<imported from {path}>"), None
    if path.suffix.lower() == ".safetensors":
        from cgraph.runtime.saved import read_saved

        saved = read_saved(path)
        return Source(saved.source, f"<saved in {path}>"), saved.precision
    return from_file(Path("<stdin>"), lambda _: sys.stdin.buffer.read()) if str(path) == "-" else from_file(path), None


def _lines(graph: Graph, dims: dict[str, int], values: bool) -> Iterator[str]:
    yield signature(graph, dims)
    yield ""
    if values:
        yield from aligned([[printable(name), type] for name, type in _values(graph, dims).items()], left=[0, 1])
    else:
        yield from summary.table(summary.layers(graph, dims))


def _values(graph: Graph, dims: dict[str, int]) -> dict[str, str]:
    return {name: str(with_dims(as_padded(value.type), dims)) for name, value in named_values(graph).items()}


def _graph(graph: Graph, dims: dict[str, int]) -> dict[str, object]:
    layers, values = summary.layers(graph, dims), _values(graph, dims)
    inputs, outputs = (
        {name: with_dims(as_padded(value.type), dims) for name, value in side.items()}
        for side in (graph.inputs, graph.outputs)
    )
    head = {"name": graph.name, "inputs": inputs, "outputs": outputs, "values": values}
    return head | {"layers": [*map(vars, layers)], "totals": summary.totals(layers)}


def _diagnostic(diagnostic: Diagnostic, source: Source | None) -> dict[str, object]:
    return {
        "severity": diagnostic.severity,
        "code": diagnostic.code,
        "message": diagnostic.message,
        **vars(diagnostic.span),
        "label": diagnostic.label,
        "notes": diagnostic.notes,
        "related": [{"message": each.message, **vars(each.span)} for each in diagnostic.related],
        "help": diagnostic.help,
        "fix": [{"text": each.text, **vars(each.span)} for each in diagnostic.fix],
        "rendered": diagnostic.render(source),
    }
