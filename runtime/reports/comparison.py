"""The report behind `Model.compare`."""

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
    error: float = 0
    detail: str = field(default="", compare=False)


@dataclass(frozen=True)
class KernelError:
    """`own` is against float64 on the inputs that the kernel was given, and `total` against a whole run in float64."""

    numbers: range
    operations: tuple[str, ...]
    lines: tuple[int, ...]
    own: float
    total: float
    bound: float


_Fault = tuple[KernelError, str]


class Comparison(Report):
    """A table and a verdict, as text. `stray` is the first of the `kernels` to stray, if one does."""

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
        """The outputs are set against the program as it was `written`, so that a wrong pass shows too."""
        kernels, wrong, drifted = _measured(trace, optimized, source)
        outputs, allowed = written.graph.outputs, _DRIFT * _bound(written.graph, any(each.tf32 for each in trace))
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
    """Each kernel's errors, those that are wrong by themselves, and those that have drifted."""
    whole = reference.values([value for traced in trace for value in traced.results], {})
    kernels, wrong, drifted, seen, loosest = [], [], [], dict[Value, Array](), 0.0
    for traced in trace:
        nodes, bound = traced.nodes, _bound(traced.nodes, traced.tf32)
        loosest = max(loosest, bound)
        own = _worst(traced.results, reference.values(traced.results, seen), bound)
        total = _worst(traced.results, whole, _DRIFT * loosest)
        names, lines = tuple(node.op.name for node in nodes), tuple(sorted({node.span.line for node in nodes}))
        kernels.append(kernel := KernelError(traced.numbers, names, lines, own.error, total.error, bound))
        if own.error > bound:
            reason = f"Even on the inputs that it was given, {own.detail}."
            wrong.append((kernel, _accusation(kernel, source, nodes, reason)))
        elif total.error > _DRIFT * loosest:
            reason = f"It is right for its inputs, but the rounding in those has grown: {total.detail}."
            drifted.append((kernel, _accusation(kernel, source, nodes, reason)))
        seen |= traced.results
    return kernels, wrong, drifted


def _accusation(kernel: KernelError, source: Source, nodes: Sequence[Node], reason: str) -> str:
    place = f"{group_text(kernel.numbers)}, {' + '.join(kernel.operations)} ({lines_text(kernel.lines)})"
    spans = sorted({node.span.line: node.span for node in reversed(nodes)}.values())[:_SHOWN_LINES]
    return "\n".join([f"The first to stray is {place}.", *map(source.excerpt, spans), reason])


def _bound(nodes: Iterable[Node], tf32: bool) -> float:
    """That of the coarsest float that they compute in. Integers have to be exact."""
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
        work = " + ".join(kernel.operations) + "  <- strays" * (kernel is stray)
        rows.append([numbers, ",".join(map(str, kernel.lines)), *errors, work])
    rows += [["output", "", "", "", f"{error:.1e}", name] for name, error in outputs.items()]
    yield f"{title}, against float64"
    yield ""
    yield from aligned(rows, left=[5])
