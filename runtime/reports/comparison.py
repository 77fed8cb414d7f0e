"""The report behind `Model.compare`, which measures each kernel's results against float64."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.graph import Arrays, Node, Value
from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.ir.types import Array, DType
from cgraph.compiler.kernels.listing import group_text, lines_text
from cgraph.grammar.text import Source
from cgraph.runtime.records import Traced
from cgraph.runtime.reports.reference import Reference
from cgraph.runtime.reports.tables import Report, aligned

_SHOWN_LINES = 3
_DRIFT = 5  # how many times the bound the rounding of all the kernels so far may add up to


@dataclass(frozen=True, order=True)
class _Gap:
    """How far an array is from its reference, and a description of its worst element."""

    error: float = 0
    detail: str = field(default="", compare=False)


@dataclass(frozen=True)
class KernelError:
    """How far one kernel's results are from float64. It is a row of a `Comparison`, not an exception.

    numbers: the kernel's place in the program, or the places of those that make up one recurrent call.
    operations, lines: the names of the operations that it does, and their source lines.
    own: its error against float64 on the inputs that it was given, as a share of the largest value.
    total: its error against a whole run in float64.
    bound: the `own` error beyond which it strays.
    """

    numbers: range
    operations: tuple[str, ...]
    lines: tuple[int, ...]
    own: float
    total: float
    bound: float


_Fault = tuple[KernelError, str]
"""A kernel that strays, and the verdict that says how."""


class Comparison(Report):
    """A table of each kernel's error and a verdict, as text.

    kernels: the table's rows.
    stray: the first of them to stray, if one does.
    outputs: each output's error against the program as it was written.
    agrees: whether nothing strays.
    """

    kernels: tuple[KernelError, ...]
    stray: KernelError | None
    outputs: Mapping[str, float]
    agrees: bool

    @staticmethod
    def of(
        title: str,
        source: Source,
        trace: Sequence[Traced],
        results: Sequence[Array],
        optimized: Reference,
        written: Reference,
    ) -> Comparison:
        """Builds the report. The outputs are set against the program as `written`, so that a wrong pass shows too."""
        kernels, wrong, drifted = _measured(trace, optimized, source)
        outputs = written.graph.outputs
        allowed = _DRIFT * _bound(written.graph, any(each.tf32 for each in trace))
        expected = written.values(outputs.values(), {})
        gaps = {name: _gap(result, expected[value], allowed) for (name, value), result in zip(outputs.items(), results)}
        name = next((name for name, gap in gaps.items() if gap.error > allowed), None)
        faults = wrong + drifted if name else wrong  # rounding is no fault unless it reaches an output
        stray, verdict = faults[0] if faults else (None, "")
        if name and not faults:
            verdict = f"No kernel strays from the optimised IR, but `{name}` does from the program as written: "
            verdict += f"{gaps[name].detail}.\nDump the IR after each pass, to find the one that changes it."
        errors = {name: gap.error for name, gap in gaps.items()}
        comparison = Comparison.from_lines([*_table(title, kernels, stray, errors), "", verdict or "No kernel strays."])
        comparison.kernels, comparison.stray, comparison.outputs = tuple(kernels), stray, errors
        comparison.agrees = not verdict
        return comparison


def _measured(
    trace: Sequence[Traced], reference: Reference, source: Source
) -> tuple[list[KernelError], list[_Fault], list[_Fault]]:
    """Each kernel's errors; then the kernels that are wrong by themselves, and those whose rounding has grown."""
    whole = reference.values([value for traced in trace for value in traced.results], {})
    kernels, wrong, drifted = [], [], []
    seen: dict[Value, Array] = {}
    loosest = 0.0
    for traced in trace:
        nodes = traced.nodes
        bound = _bound(nodes, traced.tf32)
        loosest = max(loosest, bound)
        own = _worst(traced.results, reference.values(traced.results, seen), bound)
        total = _worst(traced.results, whole, _DRIFT * loosest)
        names = tuple(node.op.name for node in nodes)
        lines = tuple(sorted({node.span.line for node in nodes}))
        kernels.append(kernel := KernelError(traced.numbers, names, lines, own.error, total.error, bound))
        if own.error > bound:
            reason = f"Even on the inputs that it was given, {own.detail}."
            wrong.append((kernel, _verdict(kernel, source, nodes, reason)))
        elif total.error > _DRIFT * loosest:
            reason = f"It is right for its inputs, but the rounding in those has grown: {total.detail}."
            drifted.append((kernel, _verdict(kernel, source, nodes, reason)))
        seen |= traced.results
    return kernels, wrong, drifted


def _verdict(kernel: KernelError, source: Source, nodes: Sequence[Node], reason: str) -> str:
    """The text that names a straying kernel, with its source lines."""
    place = f"{group_text(kernel.numbers)}, {' + '.join(kernel.operations)} ({lines_text(kernel.lines)})"
    spans = sorted({node.span.line: node.span for node in reversed(nodes)}.values())[:_SHOWN_LINES]
    return "\n".join([f"The first to stray is {place}.", *map(source.excerpt, spans), reason])


def _bound(nodes: Iterable[Node], tf32: bool) -> float:
    """The error bound of the coarsest float that these nodes compute in. Integers have to be exact."""
    inside = [each for node in nodes for each in (node, *(n for cell in leaves(node.op, Cell) for n in cell.graph))]
    dtypes = {type.dtype for node in inside for type in node.types}
    return max(((DType.F16 if tf32 and each == DType.F32 else each).facts.error_bound for each in dtypes), default=0)


def _worst(found: Arrays, expected: Arrays, bound: float) -> _Gap:
    return max((_gap(array, expected[value], bound) for value, array in found.items()), default=_Gap())


def _gap(found: Array, expected: Array, bound: float) -> _Gap:
    """The largest difference as a share of the largest value, or the share of integers that differ."""
    found, expected = np.asarray(found, expected.dtype), np.asarray(expected)
    differs = (found != expected) & ((found == found) | (expected == expected))
    if not differs.any():
        return _Gap()
    errors, error = differs.astype(float), float(differs.mean())
    if expected.dtype.kind == "f":
        with np.errstate(all="ignore"):
            errors = abs(found - expected) / np.abs(expected[np.isfinite(expected)]).max(initial=0)
        errors = np.where(differs, np.where(np.isnan(errors), np.inf, errors), 0)
        error = float(errors.max())
    place = np.unravel_index(errors.argmax(), errors.shape)
    style = f".{6 if error > 1e-4 else 17}g" if expected.dtype.kind == "f" else ""
    worst = f"at {list(map(int, place))} it gives {found[place]:{style}} for {expected[place]:{style}}"
    return _Gap(error, f"{(errors > bound).sum():,} of {errors.size:,} elements are off; {worst}")


def _table(
    title: str, kernels: Sequence[KernelError], stray: KernelError | None, outputs: Mapping[str, float]
) -> Iterator[str]:
    rows = [["kernel", "lines", "own error", "bound", "total error", ""]]
    for kernel in kernels:
        numbers = "-".join(map(str, dict.fromkeys([kernel.numbers[0], kernel.numbers[-1]])))
        errors = [f"{kernel.own:.1e}", f"{kernel.bound:.0e}", f"{kernel.total:.1e}"]
        work = " + ".join(kernel.operations)
        if kernel is stray:
            work += "  <- strays"
        rows.append([numbers, ",".join(map(str, kernel.lines)), *errors, work])
    rows += [["output", "", "", "", f"{error:.1e}", name] for name, error in outputs.items()]
    yield f"{title}, against float64"
    yield ""
    yield from aligned(rows, left=[5])
