"""LSTM, GRU and plain recurrent layers as cells."""

from collections.abc import Sequence

from cgraph.compiler.ir.cell import Cell, State
from cgraph.compiler.ir.graph import Builder, Graph, Input, Value
from cgraph.compiler.ir.sizes import fixed
from cgraph.compiler.ir.types import TensorType
from cgraph.compiler.ops.dense import Linear
from cgraph.compiler.ops.pointwise import Argument, apply
from cgraph.compiler.ops.shape import Slice
from cgraph.grammar.diagnostics import Span


def builtin_cell(
    kind: str, clip: float | None, step: TensorType, matrices: Sequence[Value], biases: Sequence[Value], span: Span
) -> Cell:
    """`kind` is "lstm", "gru" or a plain layer's nonlinearity. The weights are those of one pass, for their types."""
    builder = Builder(Graph(kind), span)

    def given(type: TensorType) -> Value:
        return builder.emit(Input(str(len(builder.graph.inputs)), type))

    def f(name: str, *arguments: Argument) -> Value:
        return apply(builder, name, *arguments)

    def gates(value: Value, count: int) -> list[Value]:
        width = fixed(value.shape[1]) // count
        return [builder.emit(Slice(value, 1, k * width, (k + 1) * width)) for k in range(count)]

    def clipped(cell: Value) -> Value:
        return cell if clip is None else f("clamp", cell, -clip, clip)

    x, weights = given(step), [given(value.type) for value in (*matrices, *biases)]
    (ih, hh, *projection), b = weights[: len(matrices)], weights[len(matrices) :]
    h = given(TensorType(step.dtype, (step.shape[0], hh.shape[1])))
    if kind == "gru":
        r, z, n = gates(builder.emit(Linear(x, ih, b[0] if b else None)), 3)
        hr, hz, hn = gates(builder.emit(Linear(h, hh, b[1] if b else None)), 3)
        n = f("tanh", f("add", n, f("mul", f("sigmoid", f("add", r, hr)), hn)))
        states = [State("h", h, f("add", n, f("mul", f("sigmoid", f("add", z, hz)), f("sub", h, n))))]
    else:
        bias = f("add", *b) if b else None
        total = f("add", builder.emit(Linear(x, ih, bias)), builder.emit(Linear(h, hh, None)))
        if kind == "lstm":
            i, forget, g, o = gates(total, 4)
            c = given(i.type)
            kept = f("mul", f("sigmoid", forget), clipped(c))
            cell = clipped(f("add", kept, f("mul", f("sigmoid", i), f("tanh", g))))
            hidden = f("mul", f("sigmoid", o), f("tanh", cell))
            hidden = builder.emit(Linear(hidden, projection[0], None)) if projection else hidden
            states = [State("h", h, hidden), State("c", c, cell)]
        else:
            states = [State("h", h, f(kind, total))]
    return Cell(builder.graph, (x,), (), tuple(weights), tuple(states), (states[0].after,))
