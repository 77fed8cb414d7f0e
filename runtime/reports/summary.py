"""The summary of a program: what each call gives and costs, as its author wrote it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cgraph.compiler.ir.graph import Called, Graph, Input, Weight
from cgraph.compiler.ir.sizes import Dims, Size, product
from cgraph.compiler.ir.trees import as_padded, with_dims
from cgraph.compiler.ir.types import TensorType
from cgraph.grammar.text import one_line
from cgraph.runtime.reports.tables import aligned

COUNTS = ("parameters", "parameter_bytes", "output_bytes", "flops")


@dataclass(frozen=True)
class SummaryRow:
    """One call in the program, with its outputs and its costs.

    A shared weight counts where it is first used. `flops` counts products alone, as a profile does.
    """

    line: int
    column: int
    operation: str
    name: str | None
    outputs: tuple[TensorType, ...]
    parameters: Size
    parameter_bytes: Size
    output_bytes: Size
    flops: Size


def layers(graph: Graph, dims: Dims) -> list[SummaryRow]:
    """A row for each call, at padded sizes and with any `dims` filled in."""
    calls = (call for call in graph.calls if not isinstance(call.nodes[0].op, Input))
    return [with_dims(as_padded(_layer(call)), dims) for call in calls]


def totals(layers: Sequence[SummaryRow]) -> dict[str, Size]:
    return {count: sum(getattr(layer, count) for layer in layers) for count in COUNTS}


def table(layers: Sequence[SummaryRow]) -> Iterator[str]:
    rows = [["line", "operation", "name", "output", "parameters", "their bytes", "output bytes", "FLOPs"]]
    for layer in layers:
        output = str(layer.outputs[0])
        if len(layer.outputs) > 1:
            output += f" and {len(layer.outputs) - 1} more"
        counts = (_shown(getattr(layer, count)) for count in COUNTS)
        rows.append([str(layer.line), layer.operation, one_line(layer.name or ""), output, *counts])
    # A sum of symbolic sizes is too long to tell anything.
    sums = [_shown(total) if isinstance(total, int) else "" for total in totals(layers).values()]
    return aligned([*rows, ["", "total", "", "", *sums]], left=[1, 2, 3])


def _layer(call: Called) -> SummaryRow:
    weights = [node.types[0] for node in call.nodes if isinstance(node.op, Weight)]
    used = {operand for node in call.nodes for operand in node.op.operands}
    outputs = [value.type for node in call.nodes for value in node.results if value not in used]
    parameters = sum(product(type.shape) for type in weights)
    span = call.nodes[0].span
    operation = call.operation or call.nodes[-1].op.name
    computed = [] if operation == "weight" else outputs
    counts = parameters, _bytes(weights), _bytes(computed), 2 * sum(node.multiply_adds for node in call.nodes)
    return SummaryRow(span.line, span.column, operation, call.layer, tuple(outputs), *counts)


def _bytes(types: Sequence[TensorType]) -> Size:
    return sum(product(type.shape) * type.dtype.bytes for type in types)


def _shown(count: Size) -> str:
    if count == 0:
        return ""
    return f"{count:,}" if isinstance(count, int) else str(count)
