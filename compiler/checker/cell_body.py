"""Builds the graph of one time step from a cell's body, and enforces what a cell may do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from cgraph.compiler.checker.declared import check_tensor
from cgraph.compiler.ir.cell import Cell, State
from cgraph.compiler.ir.graph import Builder, Graph, Input, Node, Op, Value, Weight
from cgraph.compiler.ir.initializers import Initializer
from cgraph.compiler.ir.printing import shown
from cgraph.compiler.ir.sizes import Shape
from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.ir.types import TensorType
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.registry import CellUse, Operation
from cgraph.compiler.ops.shape import reshaped
from cgraph.compiler.recurrence.along_time import AlongTime
from cgraph.grammar.diagnostics import Code, Mistake
from cgraph.grammar.text import Span

Keywords = Sequence[tuple[str, object]]


class CellBody:
    """The graph of one time step of a cell, while its body is being checked.

    `bias` and `init` are the call's options, which become the defaults of the cell's `linear` layers.

    dtype: the element type of a state that names none.
    graph: the step so far. Its inputs stand for the caller's tensors and for the states.
    states: the input that holds each declared state's value before the step.
    sequences: the caller's tensors that are read a step at a time, by the labels of the inputs that stand for them.
    shared: the same for those that every step reads whole.
    """

    def __init__(self, call: Call, input: Value, batch_first: bool, bias: bool, init: Initializer | None) -> None:
        self._call, self._bias, self._init = call, bias, init
        self._leading, self._batch = input.shape[:2], input.shape[0 if batch_first else 1]
        self.dtype = input.dtype if input.dtype.is_float else call.default_float
        self.graph = Graph(call.name)
        self.graph.conditions, self.graph.demands = call.graph.conditions, call.graph.demands
        self.states: dict[str, Value] = {}
        self.sequences: dict[str, Value] = {}
        self.shared: dict[str, Value] = {}
        self._entered: dict[tuple[Value, bool], Value] = {}
        self._stepwise: dict[Node, bool] = {}
        self.enter(input, is_sequence=True)

    def enter(self, value: Value, is_sequence: bool, is_by_row: bool = False) -> Value:
        """The input that stands for a caller's tensor: for one step of a sequence, or else for all of it.

        The first axis of one that `is_by_row` has to be the batch.
        """
        if (key := (value, is_sequence)) not in self._entered:
            call, label = self._call, f"argument {len(self._entered)}"
            leading = self._leading if is_sequence else (self._batch,) if is_by_row else ()
            rest = value.shape[len(leading) :]
            outer = fitted(call, value, TensorType(value.dtype, (*leading, *rest)), f"a tensor given to `{call.name}`")
            (self.sequences if is_sequence else self.shared)[label] = outer
            inner = TensorType(value.dtype, (self._batch, *rest)) if is_sequence else outer.type
            self._entered[key] = Builder(self.graph, call.span).emit(Input(label, inner))
        return self._entered[key]

    def declare(self, builder: Builder, name: str, row: TensorType) -> Value:
        """Adds the input for a `state` declaration, which gives the type of one `row`."""
        if name in self.states:
            raise Mistake(Code.DUPLICATE, f"the state `{name}` is declared twice")
        for size in row.shape:
            builder.require_at_least(size, 1, f"the state `{name}` needs sizes from 1 up, found {list(row.shape)}")
        state = builder.emit(Input(f"state {name}", TensorType(row.dtype, (self._batch, *row.shape))))
        return self.states.setdefault(name, state)

    def bind(self, operation: Operation, positional: Sequence[object], keywords: Keywords) -> dict[str, object]:
        """`Operation.bind` within a cell: it refuses what a cell may not do, and gives `linear` the call's options."""
        if operation.in_cell is CellUse.NEVER:
            help = "the host decides it before a call; choose with `where`, and give `lengths` to the cell's call"
            raise Mistake(Code.CELL, f"`{operation.name}` cannot be used inside a cell", help)
        arguments = operation.bind(positional, keywords)
        given = {*operation.positional_parameters[: len(positional)], *dict(keywords)}
        is_unsaid = operation.in_cell is CellUse.NEEDS_AXIS and "dim" not in given and arguments["dim"] == 0
        if is_unsaid and self._varies(tuple(arguments.values())):
            message = f"inside a cell, `{operation.name}` would work across the batch; give it `dim=-1`"
            raise Mistake(Code.CELL, message, "write `dim=0` if you mean the first axis")
        if operation.name != "linear":
            return arguments
        bias = self._bias if arguments["bias"] is True else arguments["bias"]
        return arguments | {"bias": bias, "init": arguments["init"] or self._init}

    def finish(self, results: Sequence[tuple[object, Span]], states: Mapping[str, object]) -> tuple[Cell, list[Weight]]:
        """Checks the completed step. Returns it as a `Cell` whose weights are inputs, and those weights.

        `results` has what the body gave, with where that is declared, and `states` what it left in each state.
        """
        outputs = [self._output(*each) for each in results]
        carried = [State(name, before, self._next(name, states[name])) for name, before in self.states.items()]
        inputs, own = self.graph.inputs, {node.op: Value(node) for node in self.graph if isinstance(node.op, Weight)}
        sequences, shared = (tuple(inputs[label] for label in labels) for labels in (self.sequences, self.shared))
        cell = Cell(self.graph, sequences, shared, (*own.values(),), (*carried,), (*outputs,))
        cell = cell.rewritten(_weight_as_input).pruned()
        for node in (node for node in cell.nodes() if isinstance(node.op, AlongTime) and node.op.lengths):
            raise Mistake(Code.CELL, f"inside a cell, `{node.op.name}` cannot be given `lengths`", span=node.span)
        used, named = cell.stepwise(), cell.graph.named.items()
        cell.graph.named = {name: [value for value in values if value.node in used] for name, values in named}
        return cell, [*own]

    def _output(self, result: object, span: Span) -> Value:
        if isinstance(result, Value) and result.rank and self._agrees(result, (self._batch, *result.shape[1:]), span):
            return reshaped(Builder(self.graph, span), result, (self._batch, *result.shape[1:]))
        message = f"a result of `{self.graph.name}` must be [{self._batch}, ...], found {shown(result)}"
        raise Mistake(Code.CELL, message, span=span)

    def _next(self, name: str, after: object) -> Value:
        """What a state becomes. It is carried in its compute type, so one that has that is not rounded to a half."""
        state = self.states[name]
        builder, kind = Builder(self.graph, state.node.span), state.dtype.facts.kind
        if not (
            isinstance(after, Value)
            and after.dtype.facts.kind == kind
            and self._agrees(after, state.shape, builder.span)
        ):
            message = f"the state `{name}` is {state.type}, but the step leaves it as {shown(after)}"
            raise Mistake(Code.CELL, message, span=builder.span)
        dtype = after.dtype if after.dtype == state.dtype.compute_type else state.dtype
        return converted(builder, reshaped(builder, after, state.shape), dtype)

    def _agrees(self, value: Value, shape: Shape, span: Span) -> bool:
        """Whether a value may have a shape. If that depends on the dimensions, each call has to check it."""
        try:
            check_tensor(Builder(self.graph, span), "a step's result", value, TensorType(value.dtype, shape), None)
        except Mistake:
            return False
        return True

    def _varies(self, values: object) -> bool:
        """Whether any tensor among `values` changes from step to step."""
        tensors, known = list(leaves(values, Value)), self._stepwise
        sources = (*(self.graph.inputs[label] for label in self.sequences), *self.states.values())
        known |= {source.node: True for source in sources}
        for node in self.graph.needed_for(tensors, past=lambda node: node not in known):
            if node not in known:
                known[node] = any(known[operand.node] for operand in node.op.operands)
        return any(known[tensor.node] for tensor in tensors)


def fitted(call: Call, value: Value, type: TensorType, role: str) -> Value:
    """`value` as a tensor of `type`. Its shape must agree, and only a float is converted, to another float type.

    `role` is what a mistake calls it.
    """
    call.require_shape(value, type.shape, role)
    if value.dtype != type.dtype and not (value.dtype.is_float and type.dtype.is_float):
        raise Mistake(Code.DTYPE, f"{role} must be {type.dtype}, found {value.type}")
    return reshaped(call, converted(call, value, type.dtype), type.shape)


def _weight_as_input(builder: Builder, op: Op, node: Node) -> Value | None:
    return builder.emit(Input(f"weight {op.label}", op.type)) if isinstance(op, Weight) else None
