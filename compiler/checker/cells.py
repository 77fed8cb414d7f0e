"""A call of a cell: its body is checked once for each layer, as one step, in a graph of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cgraph.compiler.ir.cell import Cell, State
from cgraph.compiler.ir.graph import Builder, Graph, Input, Node, Op, Value, Weight
from cgraph.compiler.ir.initializers import Initializer
from cgraph.compiler.ir.printing import literal
from cgraph.compiler.ir.sizes import Size, Symbolic
from cgraph.compiler.ir.trees import leaves, replace_leaves
from cgraph.compiler.ir.types import TensorType
from cgraph.compiler.lowering.tail import Elementwise
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.dense import Linear
from cgraph.compiler.ops.normalization import LayerNorm
from cgraph.compiler.ops.recurrent import check_layers
from cgraph.compiler.ops.registry import Operation, bind, check_argument
from cgraph.compiler.ops.scan import Scan
from cgraph.compiler.ops.shape import Cat, Slice, reshaped
from cgraph.compiler.passes.rewrite import rewrite
from cgraph.grammar import syntax
from cgraph.grammar.diagnostics import Code, Mistake, counted

_ALLOWED = (
    "a step may use `linear`, `chunk`, `split` and `cat` along its features, `layer_norm` and pointwise operations"
)
_Keywords = Sequence[tuple[str, object]]
_POSITIONAL_OPTIONS = {"num_layers": 1, "bias": True, "batch_first": False, "bidirectional": False, "reverse": False}
_KEYWORD_OPTIONS = {"weight": tuple[Value, ...] | None, "name": str | None, "init": Initializer | None}


@dataclass
class Step:
    """What a cell's body is checked in. `bias` and `init` are the call's options for its `linear` layers."""

    graph: Graph
    sequences: Sequence[Value]
    bias: bool
    init: Initializer | None
    states: dict[str, Value] = field(default_factory=dict)

    def declare(self, builder: Builder, name: str, shape: object) -> Value:
        if name in self.states:
            raise Mistake(Code.DUPLICATE, f"the state `{name}` is declared twice")
        match shape:
            case (int(width),) if width > 0 and type(width) is int:
                type_ = TensorType(self.sequences[0].dtype, (self.sequences[0].shape[0], width))
                return self.states.setdefault(name, builder.emit(Input(f"state {name}", type_)))
        message = f"the state `{name}` needs one fixed width from 1 up, found {literal(shape)}"
        raise Mistake(Code.VALUE, message, f"write it like `state {name}: [64]`, without the batch")

    def bind(self, operation: Operation, positional: Sequence[object], keywords: _Keywords) -> dict[str, object]:
        is_norm = operation.family == "Normalisation" and operation.name != "layer_norm"
        if is_norm or operation.family in ("Convolution", "Recurrent") or "pool" in operation.name:
            raise Mistake(Code.CELL, f"`{operation.name}` cannot be used inside a cell", _ALLOWED)
        arguments = operation.bind(positional, keywords)
        if complaint := self._misuse(operation, arguments):
            raise Mistake(Code.CELL, f"inside a cell, `{operation.name}` {complaint}", _ALLOWED)
        if operation.name != "linear":
            return arguments
        bias = self.bias if arguments["bias"] is True else arguments["bias"]
        return arguments | {"bias": bias, "init": arguments["init"] or self.init}

    def _misuse(self, operation: Operation, arguments: dict[str, object]) -> str | None:
        """Said before the operation is built, since its own complaint, or its parts', would mislead."""
        name, other = operation.name, arguments.get("other")
        if name in ("chunk", "split", "slice", "cat", "glu"):
            if arguments["dim"] in (0, -2) and self._varies(tuple(arguments.values())):
                return "would work across the batch; give it `dim=-1`"
        elif name == "matmul":
            if isinstance(other, Value) and (
                self._varies(other) or (other.rank != 2 and self._varies(arguments["input"]))
            ):
                return "needs a matrix that is the same at every step as its second operand"
        elif operation.family != "Pointwise" and name not in ("linear", "layer_norm", "size"):
            return "cannot be applied to a value that changes from step to step" * self._varies(
                tuple(arguments.values())
            )
        return None

    def _varies(self, values: object) -> bool:
        sources = {value.node for value in (*self.sequences, *self.states.values())}
        return not sources.isdisjoint(self.graph.needed_for(leaves(values, Value)))


Body = Callable[[Step, dict[str, object]], tuple[object, Mapping[str, object]]]
"""Checks the body on these arguments. Gives its result, and what it leaves in each state."""


def call_cell(
    call: Call, cell: syntax.Definition, positional: list[object], keywords: _Keywords, body: Body
) -> list[Value]:
    arguments, initial, options = _sorted_arguments(cell, positional, keywords)
    first, directions = cell.parameters[0].name, 1 + options["bidirectional"]
    sequence = arguments[first]
    check_argument(f"`{first}` of `{cell.name}`", sequence, Value)
    assert isinstance(sequence, Value)
    layout = {name: options[name] for name in ("batch_first", "bidirectional", "reverse")}
    check_layers(call, sequence, options["num_layers"], **layout)
    layer, given = call.layer(options["name"], None, sequence.dtype), list(options["weight"] or ())
    finals = []

    def weight(inner: Weight, suffix: str) -> Value:
        if options["weight"] is None:
            call.graph.layers.add(layer.name)
            return call.weight(f"{layer.name}.{inner.label}{suffix}", inner.type, inner.init)
        call.expect(bool(given), f"lacks a tensor in `weight` for `{inner.label}{suffix}`", code=Code.ARGUMENTS)
        return _fitted(call, given.pop(0), inner.type, f"`{inner.label}{suffix}` of `{cell.name}`")

    def own_part(name: str, state: Value, number: int) -> Value:
        whole = TensorType(state.dtype, (options["num_layers"] * directions, *state.shape))
        value = _fitted(call, initial[name], whole, f"the initial `{name}` of `{cell.name}`")
        start = number * directions
        return value if options["num_layers"] == 1 else call.emit(Slice(value, 0, start, start + directions))

    for number in range(options["num_layers"]):
        entry = _Entry(call, sequence, options["batch_first"])
        inner = {
            name: replace_leaves(value, Value, entry.enter) for name, value in (arguments | {first: sequence}).items()
        }
        step = Step(entry.graph, list(entry.sequences.values()), options["bias"], options["init"])
        checked, own = _finish(cell, step, entry, *body(step, inner))
        suffixes = [f"_l{number}", f"_l{number}_reverse"][:directions]
        weights = tuple(weight(each, suffix) for suffix in suffixes for each in own)
        states = tuple(
            own_part(name, state, number) if name in initial else None for name, state in step.states.items()
        )
        sequence, *final = call.emit_all(Scan(checked, *entry.operands(), weights, states, **layout))
        finals.append(final)
    call.expect(not given, f"is given {counted(len(given), 'tensor')} too many in `weight`", code=Code.ARGUMENTS)
    return [sequence, *(call.emit(Cat(each, 0)) if each[1:] else each[0] for each in zip(*finals))]


def state_names(cell: syntax.Definition) -> list[str]:
    return [statement.name for statement in cell.body if isinstance(statement, syntax.StateDeclaration)]


def _sorted_arguments(
    cell: syntax.Definition, positional: list[object], keywords: _Keywords
) -> tuple[dict[str, object], dict[str, Value], dict[str, Any]]:
    """The cell's own, the initial states, and the options. A parameter or state hides the option of its name."""
    own = {parameter.name: parameter.default is None or not k for k, parameter in enumerate(cell.parameters)}
    states = state_names(cell)
    in_order = own | {name: False for name in _POSITIONAL_OPTIONS if name not in (*own, *states)}
    by_keyword = {name: False for name in (*states, *_KEYWORD_OPTIONS) if name not in own}
    given = bind(cell.name, in_order | by_keyword, len(in_order), positional, keywords)
    arguments = {name: given.pop(name) for name in own if name in given}
    kinds = {name: type(default) for name, default in _POSITIONAL_OPTIONS.items()} | _KEYWORD_OPTIONS
    for name, value in given.items():
        check_argument(f"`{name}` of `{cell.name}`", value, Value | None if name in states else kinds[name])
    initial = {name: value for name in states if isinstance(value := given.pop(name, None), Value)}
    return arguments, initial, _POSITIONAL_OPTIONS | dict.fromkeys(_KEYWORD_OPTIONS) | given


def _fitted(call: Call, value: Value, type: TensorType, role: str) -> Value:
    call.require_shape(value, type.shape, role)
    if value.dtype != type.dtype and not (value.dtype.is_float and type.dtype.is_float):
        raise Mistake(Code.DTYPE, f"{role} must be {type.dtype}, found {value.type}")
    return reshaped(call, converted(call, value, type.dtype), type.shape)


class _Entry:
    """Brings tensors into a step: one of rank 3 a step at a time, and any other whole."""

    def __init__(self, call: Call, first: Value, batch_first: bool) -> None:
        self._call, self._leading, self.batch = call, first.shape[:2], first.shape[not batch_first]
        self.graph = Graph(call.name)
        self.graph.conditions = call.graph.conditions
        self.sequences: dict[Value, Value] = {}
        self.shared: dict[Value, Value] = {}
        self._outer: dict[Value, Value] = {}
        self.enter(first)

    def enter(self, value: Value) -> Value:
        call, group = self._call, self.sequences if value.rank == 3 else self.shared
        if value not in group:
            call.expect(value.rank <= 3, f"takes tensors of rank 3 or less, found {value.type}", code=Code.RANK)
            by_row = value.rank == 2 and isinstance(value.shape[0], Symbolic)
            leading = self._leading if value.rank == 3 else (self.batch,) if by_row else value.shape[:-1]
            width = [call.fixed_size(value, value.rank - 1, "features")] if value.rank else []
            type = TensorType(value.dtype, (*leading, *width))
            self._outer[value] = _fitted(call, value, type, f"a tensor given to `{call.name}`")
            step = TensorType(value.dtype, (self.batch, *width)) if value.rank == 3 else type
            group[value] = Builder(self.graph, call.span).emit(Input(f"argument {len(self._outer)}", step))
        return group[value]

    def operands(self) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
        return tuple(self._outer[value] for value in self.sequences), tuple(self._outer[v] for v in self.shared)


def _finish(
    cell: syntax.Definition, step: Step, entry: _Entry, result: object, names: Mapping[str, object]
) -> tuple[Cell, list[Weight]]:
    """The checked step with its weights as inputs, and those weights."""
    graph = step.graph
    if not isinstance(result, Value) or result.rank != 2 or result.shape[0] != entry.batch:
        message = f"the result of `{cell.name}` must be [{entry.batch}, width], found {literal(result)}"
        raise Mistake(Code.CELL, message, span=cell.results[0].span)
    graph.outputs["output"] = result
    for name, state in step.states.items():
        after, span = names[name], state.node.span
        if not isinstance(after, Value) or after.shape != state.shape or not after.dtype.is_float:
            message = f"the state `{name}` is {state.type}, but the step leaves it as {literal(after)}"
            raise Mistake(Code.CELL, message, span=span)
        graph.outputs[f"state {name}"] = converted(Builder(graph, span), after, state.dtype)

    def as_input(builder: Builder, op: Op, node: Node) -> Value | None:
        return builder.emit(Input(f"weight {op.label}", op.type)) if isinstance(op, Weight) else None

    def inputs(values: Mapping[Value, Value]) -> tuple[Value, ...]:
        labels = {value: label for label, value in step.graph.inputs.items()}
        return tuple(graph.inputs[labels[value]] for value in values.values())

    weights, graph = [node.op for node in graph if isinstance(node.op, Weight)], rewrite(graph, as_input)
    checked = Cell(
        graph,
        inputs(entry.sequences),
        inputs(entry.shared),
        tuple(graph.inputs[f"weight {weight.label}"] for weight in weights),
        tuple(State(name, graph.inputs[f"state {name}"], graph.outputs[f"state {name}"]) for name in step.states),
        (graph.outputs["output"],),
    )
    stepwise = checked.stepwise()
    for node in checked.nodes():
        if complaint := _objection(node, stepwise, entry.batch):
            raise Mistake(Code.CELL, f"inside a cell, `{node.op.name}` {complaint}", _ALLOWED, node.span)
    return checked, weights


def _objection(node: Node, stepwise: set[Node], batch: Size) -> str | None:
    op, type = node.op, node.types[0]
    by_row = len(type.shape) == 2 and type.shape[0] == batch
    if any(leaves(type.shape[by_row:], Symbolic)) or (not isinstance(op, Input) and any(leaves(op, Symbolic))):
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
    return "cannot be applied to a value that changes from step to step"
