"""Checks a call of a cell. The body is checked once for each layer, as one time step in a graph of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from cgraph.compiler.checker.cell_body import CellBody, Keywords, fitted
from cgraph.compiler.checker.scope import unpoisoned
from cgraph.compiler.ir.graph import Node, Value, Weight
from cgraph.compiler.ir.initializers import Initializer
from cgraph.compiler.ir.sizes import Size, Symbolic, is_ragged, product
from cgraph.compiler.ir.trees import leaves, replace_leaves
from cgraph.compiler.ir.types import TensorType, as_element
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.filling import Expand, Full
from cgraph.compiler.ops.registry import bind, check_argument
from cgraph.compiler.ops.shape import Cat, Slice
from cgraph.compiler.ops.training import dropout
from cgraph.compiler.recurrence.recurrent import check_layers
from cgraph.compiler.recurrence.rows import rows_meet
from cgraph.compiler.recurrence.scan import Scan
from cgraph.grammar import syntax
from cgraph.grammar.diagnostics import Code, Mistake, blaming, counted

_POSITIONAL_OPTIONS = {"num_layers": 1, "bias": True, "batch_first": False, "bidirectional": False, "reverse": False}
_KEYWORD_OPTIONS = {
    "steps": Size | None,
    "dropout": float | None,
    "lengths": Value | None,
    "weight": tuple[Value, ...] | None,
    "name": str | None,
    "init": Initializer | None,
}

CheckBody = Callable[[CellBody, dict[str, object]], tuple[list[object], Mapping[str, object]]]
"""Checks a cell's body on the given arguments. Returns its results, and what it leaves in each state."""


def call_cell(
    call: Call, cell: syntax.Definition, positional: list[object], keywords: Keywords, check_body: CheckBody
) -> list[Value]:
    """Emits a `Scan` for each layer of the call. Returns the sequence of each result, and then each final state."""
    arguments, initial, options = _bind_call(cell, positional, keywords)
    unpoisoned([*positional, *dict(keywords).values()])
    directions, is_counted = 2 if options["bidirectional"] else 1, options["steps"] is not None
    layout = {name: options[name] for name in ("batch_first", "bidirectional", "reverse")}
    check_layers(call, options["num_layers"], options["bidirectional"], options["reverse"], options["dropout"] or 0)
    sequence = _clock(call, arguments, initial, options) if is_counted else _input(call, cell, arguments)
    rank = sequence.rank
    for parameter in () if is_counted else cell.parameters[1:]:
        for other in leaves(arguments.get(parameter.name), Value):
            has_lengths = _is_sequence(parameter, other, rank) and is_ragged(product(other.shape[:2]))
            if has_lengths and not is_ragged(product(sequence.shape[:2])):
                marked = TensorType(sequence.dtype, (*other.shape[:2], *sequence.shape[2:]))
                sequence = fitted(call, sequence, marked, f"`{cell.parameters[0].name}` of `{cell.name}`")
    layer, given = call.layer(options["name"], None, sequence.dtype), list(options["weight"] or ())
    finals: list[list[Value]] = []

    def entered(body: CellBody, parameter: syntax.Target) -> object:
        """An argument, with the body's inputs in place of its tensors."""
        if parameter is cell.parameters[0] and not is_counted:
            return body.enter(sequence, is_sequence=True)

        def enter(value: Value) -> Value:
            is_by_row = value.rank == 2 and isinstance(value.shape[0], Symbolic) and not parameter.annotation
            return body.enter(value, not is_counted and _is_sequence(parameter, value, rank), is_by_row)

        return replace_leaves(arguments[parameter.name], Value, enter)

    def weight(inner: Weight, suffix: str) -> Value:
        """The caller's tensor for a weight of the body: the next one given in `weight`, or else a new weight."""
        if options["weight"] is None:
            call.graph.layers.add(layer.name)
            return call.weight(f"{layer.name}.{inner.label}{suffix}", inner.type, inner.init, inner.requires_grad)
        with blaming("weight"):
            call.expect(bool(given), f"lacks a tensor in `weight` for `{inner.label}{suffix}`", code=Code.ARGUMENTS)
            return fitted(call, given.pop(0), inner.type, f"`{inner.label}{suffix}` of `{cell.name}`")

    def initial_state(name: str, state: Value, number: int) -> Value:
        """The part of a given initial state that belongs to the layer `number`."""
        all_layers = TensorType(state.dtype, (options["num_layers"] * directions, *state.shape))
        with blaming(name):
            value = fitted(call, initial[name], all_layers, f"the initial `{name}` of `{cell.name}`")
        start = number * directions
        return value if options["num_layers"] == 1 else call.emit(Slice(value, 0, start, start + directions))

    for number in range(options["num_layers"]):
        if number and options["dropout"]:
            sequence = dropout(call, sequence, options["dropout"])
        cell_body = CellBody(call, sequence, options["batch_first"], options["bias"], options["init"])
        inner = {each.name: entered(cell_body, each) for each in cell.parameters if each.name in arguments}
        results, after = check_body(cell_body, inner)
        checked, own = cell_body.finish([*zip(results, (target.span for target in cell.results))], after)
        has_features = all(output.rank > 1 for output in checked.outputs)
        complaint = "joins its directions along each result's first axis after the batch, which one lacks"
        call.expect(has_features or directions == 1, complaint, "add it with `unsqueeze`", Code.RANK, "bidirectional")
        if options["lengths"] and rows_meet(checked):
            complaint = "cannot take `lengths`, since its step mixes the rows of the batch"
            raise Mistake(Code.LENGTHS, f"`{call.name}` {complaint}", "give it a sequence that masks the padding")
        suffixes = [f"_l{number}", f"_l{number}_reverse"][:directions]
        weights = tuple(weight(each, suffix) for suffix in suffixes for each in own)
        states = tuple(
            initial_state(name, state, number) if name in initial else None for name, state in cell_body.states.items()
        )
        sequences, shared = tuple(cell_body.sequences.values()), tuple(cell_body.shared.values())
        scan = Scan(checked, sequences, shared, weights, states, options["lengths"], **layout)
        emitted = call.emit_all(scan)
        (sequence, *others), final = emitted[: len(results)], emitted[len(results) :]
        _remember_inner_values(call, layer.name, scan)
        # A cell may give a wider type than it is given, and so widen the later layers.
        finals.append([converted(call, each, first.dtype) for each, first in zip(final, (*finals, final)[0])])
    complaint = f"is given {counted(len(given), 'tensor')} too many in `weight`"
    call.expect(not given, complaint, code=Code.ARGUMENTS, argument="weight")
    return [sequence, *others, *(call.emit(Cat(each, 0)) if len(each) > 1 else each[0] for each in zip(*finals))]


def _input(call: Call, cell: syntax.Definition, arguments: Mapping[str, object]) -> Value:
    """The sequence that a call steps through."""
    call.expect(bool(cell.parameters), "has no input, and so needs `steps`", code=Code.ARGUMENTS)
    first = cell.parameters[0].name
    call.expect(first in arguments, f"needs `{first}`, or else `steps`", code=Code.ARGUMENTS)
    check_argument(f"`{first}` of `{cell.name}`", sequence := arguments[first], Value, first)
    assert isinstance(sequence, Value)
    call.expect_rank(sequence, 2, None, "[time, batch, ...], or [batch, time, ...] with `batch_first`")
    return sequence


def _clock(
    call: Call, arguments: Mapping[str, object], initial: Mapping[str, Value], options: Mapping[str, Any]
) -> Value:
    """A sequence that only counts the steps of a cell that has none. It takes no memory.

    Its batch and its type are those of the first initial state, or else of the first tensor that the cell is given.
    """
    call.expect(options["num_layers"] == 1, "has one layer if it is given `steps`", argument="num_layers")
    call.require_at_least(steps := options["steps"], 1, f"`{call.name}` needs at least one step, found {steps}")
    tensors = [*leaves((*arguments.values(),), Value)]
    batches = [*(each.shape[1:2] for each in initial.values()), *(each.shape[:1] for each in tensors)]
    batch = next((size for sizes in batches for size in sizes), 1)
    dtype = next((each.dtype for each in (*initial.values(), *tensors) if each.dtype.is_float), call.default_float)
    zero = call.emit(Full((), as_element(0, dtype), dtype))
    return call.emit(Expand(zero, (batch, steps, 1) if options["batch_first"] else (steps, batch, 1)))


def _is_sequence(parameter: syntax.Target, value: Value, rank: int) -> bool:
    """Whether the body sees a further tensor a step at a time, if the input has this `rank`."""
    if parameter.annotation and parameter.annotation.shape:
        return len(parameter.annotation.shape.items) == value.rank - 1 > 0
    return value.rank == rank > 2


def state_names(cell: syntax.Definition) -> list[str]:
    return [statement.name for statement in cell.body if isinstance(statement, syntax.StateDeclaration)]


def positional_parameters(cell: syntax.Definition) -> list[str]:
    """What a call of the cell can give by position: its own parameters, and then the options of a recurrent layer."""
    own = [parameter.name for parameter in cell.parameters]
    hidden = {*own, *state_names(cell)}
    return own + [name for name in _POSITIONAL_OPTIONS if name not in hidden]


def _remember_inner_values(call: Call, layer: str, scan: Scan) -> None:
    """Makes the values that a cell's body names available to be fetched, as `layer.name`.

    Each is the output sequence of a copy of the layer. That copy joins a graph only if the value is fetched.
    """
    for name, values in scan.cell.graph.named.items():
        for value in (each for each in values if each.shape[:1] == (scan.cell.batch,) and each.rank >= scan.directions):
            showing = replace(scan, cell=replace(scan.cell, outputs=(value,)))
            call.graph.remember(f"{layer}.{name}", Value(Node(showing, showing.infer(call), call.span)))


def _bind_call(
    cell: syntax.Definition, positional: list[object], keywords: Keywords
) -> tuple[dict[str, object], dict[str, Value], dict[str, Any]]:
    """Sorts a call's arguments into the cell's own, the initial states, and the options of a recurrent layer.

    A parameter or state hides the option of the same name.
    """
    own = {parameter.name: parameter.default is None for parameter in cell.parameters}
    states = state_names(cell)
    in_order = dict.fromkeys(positional_parameters(cell), False) | own
    by_keyword = {name: False for name in (*states, *_KEYWORD_OPTIONS) if name not in own}
    kinds = {name: type(default) for name, default in _POSITIONAL_OPTIONS.items()} | _KEYWORD_OPTIONS
    kinds = {name: kind for name, kind in (kinds | dict.fromkeys(states, Value | None)).items() if name not in own}
    given = bind(cell.name, in_order | by_keyword, len(in_order), positional, keywords, kinds)
    arguments = {name: given.pop(name) for name in own if name in given}
    initial = {name: value for name in states if isinstance(value := given.pop(name, None), Value)}
    return arguments, initial, _POSITIONAL_OPTIONS | dict.fromkeys(_KEYWORD_OPTIONS) | given
