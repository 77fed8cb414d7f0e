"""Builds the graph of one time step from a cell's body, and enforces what a cell may do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from cgraph.compiler.ir.cell import Cell, State
from cgraph.compiler.ir.graph import Builder, Graph, Input, Node, Op, Value, Weight
from cgraph.compiler.ir.initializers import Initializer
from cgraph.compiler.ir.printing import shown
from cgraph.compiler.ir.sizes import Size, Symbolic
from cgraph.compiler.ir.traits import Elementwise
from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.ir.types import TensorType
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.dense import Linear
from cgraph.compiler.ops.normalization import LayerNorm
from cgraph.compiler.ops.registry import CellUse, Operation
from cgraph.compiler.ops.shape import Cat, Slice, reshaped
from cgraph.compiler.passes.rewrite import rewrite
from cgraph.grammar.diagnostics import Code, Mistake
from cgraph.grammar.text import Span

Keywords = Sequence[tuple[str, object]]
_ALLOWED = "a step may use `linear`, `layer_norm`, pointwise operations, and `chunk`, `split` and `cat` on its features"
_STEPWISE = "cannot be applied to a value that changes from step to step"


class CellBody:
    """The graph of one time step of a cell, while its body is being checked.

    `bias` and `init` are the call's options, which become the defaults of the cell's `linear` layers.

    graph: the step so far. Its inputs stand for the caller's tensors and for the states.
    states: the input that holds each declared state's value before the step.
    sequences: the caller's tensors that are read a step at a time, by the labels of the inputs that stand for them.
    shared: the same for those that every step reads whole.
    """

    def __init__(self, call: Call, input: Value, batch_first: bool, bias: bool, init: Initializer | None) -> None:
        self._call, self._bias, self._init = call, bias, init
        self._dtype, self._leading, self._batch = input.dtype, input.shape[:2], input.shape[0 if batch_first else 1]
        self.graph = Graph(call.name)
        self.graph.conditions, self.graph.demands = call.graph.conditions, call.graph.demands
        self.states: dict[str, Value] = {}
        self.sequences: dict[str, Value] = {}
        self.shared: dict[str, Value] = {}
        self._entered: dict[Value, Value] = {}
        self._stepwise: dict[Node, bool] = {}
        self.enter(input)

    def enter(self, value: Value) -> Value:
        """The input that stands for a caller's tensor: for one step of it if its rank is 3, or else for all of it."""
        if value not in self._entered:
            call, label = self._call, f"argument {len(self._entered)}"
            call.expect(value.rank <= 3, f"takes tensors of rank 3 or less, found {value.type}", code=Code.RANK)
            if value.rank == 3:
                leading = self._leading
            elif value.rank == 2 and isinstance(value.shape[0], Symbolic):
                leading = (self._batch,)
            else:
                leading = value.shape[:-1]
            width = [call.fixed_size(value, value.rank - 1, "features")] if value.rank else []
            outer = fitted(call, value, TensorType(value.dtype, (*leading, *width)), f"a tensor given to `{call.name}`")
            (self.sequences if value.rank == 3 else self.shared)[label] = outer
            inner = TensorType(value.dtype, (self._batch, *width)) if value.rank == 3 else outer.type
            self._entered[value] = Builder(self.graph, call.span).emit(Input(label, inner))
        return self._entered[value]

    def declare(self, builder: Builder, name: str, shape: object) -> Value:
        """Adds the input for a `state` declaration."""
        if name in self.states:
            raise Mistake(Code.DUPLICATE, f"the state `{name}` is declared twice")
        match shape:
            case (int(width),) if width > 0 and type(width) is int:
                type_ = TensorType(self._dtype, (self._batch, width))
                return self.states.setdefault(name, builder.emit(Input(f"state {name}", type_)))
        message = f"the state `{name}` needs one fixed width from 1 up, found {shown(shape)}"
        raise Mistake(Code.VALUE, message, f"write it like `state {name}: [64]`, without the batch")

    def bind(self, operation: Operation, positional: Sequence[object], keywords: Keywords) -> dict[str, object]:
        """`Operation.bind` within a cell: it refuses what a cell may not do, and gives `linear` the call's options."""
        if operation.in_cell is CellUse.NEVER:
            raise Mistake(Code.CELL, f"`{operation.name}` cannot be used inside a cell", _ALLOWED)
        arguments = operation.bind(positional, keywords)
        if complaint := self._misuse(operation, arguments):
            raise Mistake(Code.CELL, f"inside a cell, `{operation.name}` {complaint}", _ALLOWED)
        if operation.name != "linear":
            return arguments
        bias = self._bias if arguments["bias"] is True else arguments["bias"]
        return arguments | {"bias": bias, "init": arguments["init"] or self._init}

    def finish(self, result: object, span: Span, states: Mapping[str, object]) -> tuple[Cell, list[Weight]]:
        """Checks the completed step. Returns it as a `Cell` whose weights are inputs, and those weights.

        `result` is what the body gave, `span` is where that is declared, and `states` has what it left in each state.
        """
        if not isinstance(result, Value) or result.rank != 2 or result.shape[0] != self._batch:
            message = f"the result of `{self.graph.name}` must be [{self._batch}, width], found {shown(result)}"
            raise Mistake(Code.CELL, message, span=span)
        self.graph.outputs["output"] = result
        for name, state in self.states.items():
            after, span = states[name], state.node.span
            if not isinstance(after, Value) or after.shape != state.shape or not after.dtype.is_float:
                message = f"the state `{name}` is {state.type}, but the step leaves it as {shown(after)}"
                raise Mistake(Code.CELL, message, span=span)
            # States are carried in the compute type, so one that has it is not rounded to a half.
            dtype = after.dtype if after.dtype == state.dtype.compute_type else state.dtype
            self.graph.outputs[f"state {name}"] = converted(Builder(self.graph, span), after, dtype)
        weights = [node.op for node in self.graph if isinstance(node.op, Weight)]
        graph = rewrite(self.graph, _weight_as_input)
        moved = dict(zip(self.graph, graph, strict=True))
        cell = Cell(
            graph,
            tuple(graph.inputs[label] for label in self.sequences),
            tuple(graph.inputs[label] for label in self.shared),
            tuple(graph.inputs[f"weight {weight.label}"] for weight in weights),
            tuple(State(name, graph.inputs[f"state {name}"], graph.outputs[f"state {name}"]) for name in self.states),
            (graph.outputs["output"],),
        )
        stepwise = cell.stepwise()
        for node in cell.nodes():
            if complaint := _objection(node, stepwise, self._batch):
                raise Mistake(Code.CELL, f"inside a cell, `{node.op.name}` {complaint}", _ALLOWED, node.span)
        used, named = stepwise.intersection(cell.nodes()), self.graph.named.items()
        graph.named = {name: [Value(moved[v.node]) for v in values if moved[v.node] in used] for name, values in named}
        return cell, weights

    def _misuse(self, operation: Operation, arguments: dict[str, object]) -> str | None:
        """Why a cell may not make this call, if it may not.

        This is asked before the operation is built, since its own complaint, or that of its parts, would mislead.
        """
        other, everything = arguments.get("other"), tuple(arguments.values())
        match operation.in_cell:
            case CellUse.ALONG_FEATURES if arguments["dim"] in (0, -2) and self._varies(everything):
                return "would work across the batch; give it `dim=-1`"
            case CellUse.FIXED_MATRIX if isinstance(other, Value):
                if self._varies(other if other.rank == 2 else everything):
                    return "needs a matrix that is the same at every step as its second operand"
            case CellUse.CONSTANTS if self._varies(everything):
                return _STEPWISE
        return None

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


def _objection(node: Node, stepwise: set[Node], batch: Size) -> str | None:
    """Why a node cannot be part of a cell, if it cannot. The `stepwise` nodes change from step to step."""
    op, type = node.op, node.types[0]
    by_row = len(type.shape) == 2 and type.shape[0] == batch
    widths = type.shape[1:] if by_row else type.shape
    if any(leaves(widths, Symbolic)) or (not isinstance(op, Input) and any(leaves(op, Symbolic))):
        return "cannot depend on a symbolic size"
    if node not in stepwise:
        return None
    match op:
        case Linear() | LayerNorm() if any(operand.node in stepwise for operand in op.operands[1:]):
            return "needs weights that are the same at every step"
        case Input() | Elementwise() | Linear() | Slice(dim=1, step=1) | Cat(dim=1) | LayerNorm(normalized_shape=(_,)):
            return None if by_row and type.shape[1] else f"must give [{batch}, width] of width 1 or more, found {type}"
        case Slice() | Cat() | LayerNorm():
            return "works only on neighbouring features"
    return _STEPWISE
