"""LSTM, GRU and plain recurrent layers as cells."""

from collections.abc import Sequence

from cgraph.compiler.ir.cell import Cell, State
from cgraph.compiler.ir.graph import Builder, Graph, Input, Value
from cgraph.compiler.ir.sizes import fixed
from cgraph.compiler.ir.types import TensorType
from cgraph.compiler.ops.dense import Linear
from cgraph.compiler.ops.pointwise import Argument, apply
from cgraph.compiler.ops.shape import Slice
from cgraph.grammar.text import Span

Pass = tuple[Sequence[Value], Sequence[Value]]
"""The matrices and biases of one direction of one layer."""


def builtin_cell(kind: str, clip: float | None, step: TensorType, parameters: Pass, span: Span) -> Cell:
    """The cell of a built-in layer, with the states `h` and `c`.

    `kind` is "lstm", "gru" or a plain layer's nonlinearity, and `step` is the type of one step of the input. The
    weights give only their types.
    """
    builder = Builder(Graph(kind), span)
    x = _given(builder, step)
    matrices, biases = ([_given(builder, value.type) for value in part] for part in parameters)
    states = tuple(State(name, *values) for name, values in zip("hc", _layer(builder, kind, clip, x, matrices, biases)))
    return Cell(builder.graph, (x,), (), (*matrices, *biases), states, (states[0].after,))


def _given(builder: Builder, type: TensorType) -> Value:
    """Adds an input to the cell's graph."""
    return builder.emit(Input(str(len(builder.graph.inputs)), type))


def _layer(
    builder: Builder, kind: str, clip: float | None, x: Value, matrices: Sequence[Value], b: Sequence[Value]
) -> list[tuple[Value, Value]]:
    """Emits one layer's step, with the biases `b`. Gives each state before and after it."""

    def f(name: str, *arguments: Argument) -> Value:
        return apply(builder, name, *arguments)

    def gates(value: Value, count: int) -> list[Value]:
        width = fixed(value.shape[1]) // count
        return [builder.emit(Slice(value, 1, k * width, (k + 1) * width)) for k in range(count)]

    def clipped(cell: Value) -> Value:
        return cell if clip is None else f("clamp", cell, -clip, clip)

    ih, hh, *projection = matrices
    h = _given(builder, TensorType(x.dtype, (x.shape[0], hh.shape[1])))
    if kind == "gru":
        r, z, n = gates(builder.emit(Linear(x, ih, b[0] if b else None)), 3)
        hr, hz, hn = gates(builder.emit(Linear(h, hh, b[1] if b else None)), 3)
        n = f("tanh", f("add", n, f("mul", f("sigmoid", f("add", r, hr)), hn)))
        return [(h, f("add", n, f("mul", f("sigmoid", f("add", z, hz)), f("sub", h, n))))]
    bias = f("add", *b) if b else None
    total = f("add", builder.emit(Linear(x, ih, bias)), builder.emit(Linear(h, hh, None)))
    if kind != "lstm":
        return [(h, f(kind, total))]
    i, forget, g, o = gates(total, 4)
    c = _given(builder, i.type)
    kept = f("mul", f("sigmoid", forget), clipped(c))
    cell = clipped(f("add", kept, f("mul", f("sigmoid", i), f("tanh", g))))
    hidden = f("mul", f("sigmoid", o), f("tanh", cell))
    return [(h, builder.emit(Linear(hidden, projection[0], None)) if projection else hidden), (c, cell)]
