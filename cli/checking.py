"""The work of `cgraph check`, and its report: as text for people, and as JSON for editors."""

from __future__ import annotations

import dataclasses
import json
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from cgraph.cli import terminal
from cgraph.compiler.checker.program import check, graph_names
from cgraph.compiler.ir.graph import Condition, Graph, Value
from cgraph.compiler.ir.printing import signature
from cgraph.compiler.ir.sizes import Symbolic, positive_part, substitute, symbols
from cgraph.compiler.ir.trees import as_padded, with_dims
from cgraph.compiler.ir.types import DType
from cgraph.compiler.lengths.entry import derive_lengths
from cgraph.grammar.diagnostics import Code, CompileError, Diagnostic, ProgramWarning, quoted, reported
from cgraph.grammar.source import from_file
from cgraph.grammar.text import Source, Span, one_line
from cgraph.runtime.errors import WeightError
from cgraph.runtime.inputs.binding import where
from cgraph.runtime.reports import summary
from cgraph.runtime.reports.tables import aligned
from cgraph.runtime.reports.values import named_values


@dataclass
class _Passed:
    """A graph that has no mistake.

    dims: those dimensions from the command line that this graph has.
    conditions: what each call's sizes have to satisfy.
    unused: the names of the checkpoint's unused tensors.
    """

    graph: Graph
    dims: dict[str, int]
    conditions: list[Condition]
    unused: Sequence[str] = ()

    def lines(self, values: bool) -> Iterator[str]:
        """The report for people: the signature, then a table of the layers or of the named `values`, then remarks."""
        yield signature(self.graph, self.dims)
        yield ""
        if values:
            types = self._types(named_values(self.graph))
            yield from aligned([[one_line(name), type] for name, type in types.items()], left=[0, 1])
        else:
            yield from summary.table(summary.layers(self.graph, self.dims))
        # A size that has to equal another is often a slip in broadcasting. One that has to be large enough is not.
        remarks = [f"line {line} needs {text} at each call" for line, text in self._conditions() if "==" in text]
        if self.unused:
            remarks.append(one_line(f"the checkpoint also has {quoted(self.unused)}"))
        if remarks:
            yield from ["", *remarks]

    def record(self) -> dict[str, object]:
        """The graph's entry in the JSON report."""
        graph, layers = self.graph, summary.layers(self.graph, self.dims)
        return {
            "name": graph.name,
            "inputs": self._types(graph.inputs),
            "outputs": self._types(graph.outputs),
            "values": self._types(named_values(graph)),
            "layers": [*map(vars, layers)],
            "totals": summary.totals(layers),
            "conditions": [{"line": line, "text": text} for line, text in self._conditions()],
            "unused_weights": self.unused,
        }

    def _types(self, values: Mapping[str, Value]) -> dict[str, str]:
        return {name: str(with_dims(as_padded(value.type), self.dims)) for name, value in values.items()}

    def _conditions(self) -> Iterator[tuple[int, str]]:
        """The line number and the text of each condition that `dims` do not settle."""
        for each in self.conditions:
            if isinstance(slack := substitute(each.slack, self.dims), Symbolic):
                sides = [positive_part(slack), positive_part(-slack)]
                sides.sort(key=lambda side: each.exact and isinstance(side, int))
                yield each.span.line, f"{sides[0]} {'==' if each.exact else '>='} {sides[1]}"


@dataclass
class Checked:
    """The outcome of checking one file.

    source: the program, unless it could not be read.
    diagnostics: its errors and warnings, in source order.
    graphs: the graphs that passed.
    weight_error: what is wrong with the checkpoint, if one was given.
    """

    path: Path
    source: Source | None = None
    diagnostics: list[Diagnostic] = dataclasses.field(default_factory=list)
    graphs: list[_Passed] = dataclasses.field(default_factory=list)
    weight_error: WeightError | None = None

    @staticmethod
    def of(
        path: Path, graph: str | None, dims: dict[str, int], precision: str | None, weights: Path | None, strict: bool
    ) -> Checked:
        """Checks a file with the command's options. Mistakes are collected, not raised."""
        checked = Checked(path)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ProgramWarning)
            try:
                checked._check(graph, dims, precision)
            except CompileError as error:
                checked.diagnostics += error.diagnostics
            except WeightError as error:  # from a saved model
                checked.diagnostics.append(Diagnostic(Code.UNREADABLE, str(error)))
        for other in (each for each in caught if not isinstance(each.message, ProgramWarning)):
            warnings.showwarning(other.message, other.category, other.filename, other.lineno)
        warned = [each.message.diagnostic for each in caught if isinstance(each.message, ProgramWarning)]
        checked.diagnostics = sorted(dict.fromkeys([*warned, *checked.diagnostics]), key=lambda each: each.span)
        if weights:
            checked._check_weights(weights, strict)
        return checked

    @property
    def failed(self) -> bool:
        return bool(self.weight_error) or any(each.severity == "error" for each in self.diagnostics)

    def show(self, values: bool) -> None:
        for diagnostic in self.diagnostics:
            terminal.show(diagnostic, self.source)
        if self.graphs:
            click.echo("\n\n".join("\n".join(each.lines(values)) for each in self.graphs))
        if self.weight_error:
            terminal.show_error(self.weight_error)

    def json(self) -> str:
        diagnostics = [_diagnostic(each, self.source) for each in self.diagnostics]
        report = {"file": self.path, "diagnostics": diagnostics, "graphs": [each.record() for each in self.graphs]}
        return json.dumps(report | {"weight_error": self.weight_error}, indent=2, default=str)

    def _check(self, chosen: str | None, dims: dict[str, int], precision: str | None) -> None:
        """Checks the `chosen` graph, or else every graph, and then its conditions at the given dimensions."""
        self.source, saved_precision = _read(self.path)
        dtype = precision or saved_precision
        graphs = []
        names: list[str | None] = [chosen] if chosen else [*graph_names(self.source)]
        for name in names or [None]:
            try:
                graph = check(self.source, name, DType(dtype) if dtype else None)
                with reported(self.source):
                    graphs.append((graph, derive_lengths(graph)[0]))
            except CompileError as error:
                self.diagnostics += error.diagnostics
        if not self.failed and (unknown := dims.keys() - {name for graph, _ in graphs for name in graph.symbols()}):
            self.diagnostics.append(Diagnostic(Code.OPTION, f"the program has no dimension {quoted(sorted(unknown))}"))
            return
        for graph, padded in graphs:
            own = {name: size for name, size in dims.items() if name in graph.symbols()}
            if unmet := next((each for each in padded.conditions.values() if each.fails(own)), None):
                message = unmet.message + where(symbols(unmet.slack), own)
                self.diagnostics.append(Diagnostic(Code.SHAPE, message, unmet.span))
            else:
                self.graphs.append(_Passed(graph, own, [*padded.conditions.values()]))

    def _check_weights(self, path: Path, strict: bool) -> None:
        """Checks that the checkpoint loads into each graph that passed, and notes its unused tensors."""
        from cgraph.runtime.weights.checkpoints import locate, opened
        from cgraph.runtime.weights.loading import load_weights, unused_keys

        try:
            stored = opened(path)[0]
            for each in self.graphs:
                assert self.source
                each.unused = unused_keys(each.graph, self.source, locate(each.graph.weights, stored))
                load_weights(each.graph, stored, self.source if strict else None)
        except WeightError as error:
            self.weight_error = error


def _read(path: Path) -> tuple[Source, str | None]:
    """The program in a file of any kind, and its precision if it is a saved model."""
    if path.suffix.lower() == ".onnx":
        from cgraph.compiler.importers.entry import import_onnx

        return Source(import_onnx(path).text, f"<imported from {path}>"), None
    if path.suffix.lower() == ".safetensors":
        from cgraph.runtime.weights.saved import read_saved

        saved = read_saved(path)
        return Source(saved.source, f"<saved in {path}>"), saved.precision
    if str(path) == "-":
        return from_file(Path("<stdin>"), lambda _: sys.stdin.buffer.read()), None
    return from_file(path), None


def _diagnostic(diagnostic: Diagnostic, source: Source | None) -> dict[str, object]:
    """A diagnostic's entry in the JSON report."""
    return {
        "severity": diagnostic.severity,
        "code": diagnostic.code,
        "message": diagnostic.message,
        **_place(diagnostic.span),
        "label": diagnostic.label,
        "notes": diagnostic.notes,
        "related": [{"message": each.message, **_place(each.span)} for each in diagnostic.related],
        "help": diagnostic.help,
        "fix": [{"text": each.text, **_place(each.span)} for each in diagnostic.fix],
        "fix_is_a_guess": diagnostic.guess,
        "rendered": diagnostic.render(source),
    }


def _place(span: Span) -> dict[str, int]:
    return {"line": span.line, "column": span.column, "end_line": span.end_line, "end_column": span.end_column}
