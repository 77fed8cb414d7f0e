"""Checks a call of a cell. The body is checked once for each layer, as one time step in a graph of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from cgraph.compiler.checker.cell_body import CellBody, Keywords, fitted
from cgraph.compiler.checker.scope import unpoisoned
from cgraph.compiler.ir.graph import Node, Value, Weight
from cgraph.compiler.ir.initializers import Initializer
from cgraph.compiler.ir.sizes import is_ragged, product
from cgraph.compiler.ir.trees import leaves, replace_leaves
from cgraph.compiler.ir.types import TensorType
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.registry import bind, check_argument
from cgraph.compiler.ops.shape import Cat, Slice
from cgraph.compiler.recurrence.recurrent import check_layers
from cgraph.compiler.recurrence.scan import Scan
from cgraph.grammar import syntax
from cgraph.grammar.diagnostics import Code, blaming, counted

_POSITIONAL_OPTIONS = {"num_layers": 1, "bias": True, "batch_first": False, "bidirectional": False, "reverse": False}
_KEYWORD_OPTIONS = {
    "lengths": Value | None,
    "weight": tuple[Value, ...] | None,
    "name": str | None,
    "init": Initializer | None,
}

CheckBody = Callable[[CellBody, dict[str, object]], tuple[object, Mapping[str, object]]]
"""Checks a cell's body on the given arguments. Returns its result, and what it leaves in each state."""


def call_cell(
    call: Call, cell: syntax.Definition, positional: list[object], keywords: Keywords, check_body: CheckBody
) -> list[Value]:
    """Emits a `Scan` for each layer of the call. Returns the output sequence, and then each final state."""
    arguments, initial, options = _bind_call(cell, positional, keywords)
    unpoisoned([*positional, *dict(keywords).values()])
    first = cell.parameters[0].name
    directions = 2 if options["bidirectional"] else 1
    sequence = arguments[first]
    check_argument(f"`{first}` of `{cell.name}`", sequence, Value, first)
    assert isinstance(sequence, Value)
    layout = {name: options[name] for name in ("batch_first", "bidirectional", "reverse")}
    check_layers(call, sequence, options["num_layers"], **layout)
    for other in leaves(tuple(arguments.values()), Value):
        if other.rank == 3 and is_ragged(product(other.shape[:2])) and not is_ragged(product(sequence.shape)):
            marked = TensorType(sequence.dtype, (*other.shape[:2], sequence.shape[2]))
            sequence = fitted(call, sequence, marked, f"`{first}` of `{cell.name}`")
    layer, given = call.layer(options["name"], None, sequence.dtype), list(options["weight"] or ())
    finals = []

    def weight(inner: Weight, suffix: str) -> Value:
        """The caller's tensor for a weight of the body: the next one given in `weight`, or else a new weight."""
        if options["weight"] is None:
            call.graph.layers.add(layer.name)
            return call.weight(f"{layer.name}.{inner.label}{suffix}", inner.type, inner.init)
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
        cell_body = CellBody(call, sequence, options["batch_first"], options["bias"], options["init"])
        arguments[first] = sequence
        entered = {name: replace_leaves(each, Value, cell_body.enter) for name, each in arguments.items()}
        result, after = check_body(cell_body, entered)
        checked, own = cell_body.finish(result, cell.results[0].span, after)
        suffixes = [f"_l{number}", f"_l{number}_reverse"][:directions]
        weights = tuple(weight(each, suffix) for suffix in suffixes for each in own)
        states = tuple(
            initial_state(name, state, number) if name in initial else None for name, state in cell_body.states.items()
        )
        sequences, shared = tuple(cell_body.sequences.values()), tuple(cell_body.shared.values())
        scan = Scan(checked, sequences, shared, weights, states, options["lengths"], **layout)
        sequence, *final = call.emit_all(scan)
        _remember_inner_values(call, layer.name, scan)
        # A cell may give a wider type than it is given, and so widen the later layers.
        finals.append([converted(call, each, layer.dtype) for each in final])
    complaint = f"is given {counted(len(given), 'tensor')} too many in `weight`"
    call.expect(not given, complaint, code=Code.ARGUMENTS, argument="weight")
    return [sequence, *(call.emit(Cat(each, 0)) if len(each) > 1 else each[0] for each in zip(*finals))]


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
        for value in values:
            showing = replace(scan, cell=replace(scan.cell, output=(value,)))
            call.graph.remember(f"{layer}.{name}", Value(Node(showing, showing.infer(call), call.span)))


def _bind_call(
    cell: syntax.Definition, positional: list[object], keywords: Keywords
) -> tuple[dict[str, object], dict[str, Value], dict[str, Any]]:
    """Sorts a call's arguments into the cell's own, the initial states, and the options of a recurrent layer.

    A parameter or state hides the option of the same name.
    """
    own = {parameter.name: parameter.default is None or k == 0 for k, parameter in enumerate(cell.parameters)}
    states = state_names(cell)
    in_order = dict.fromkeys(positional_parameters(cell), False) | own
    by_keyword = {name: False for name in (*states, *_KEYWORD_OPTIONS) if name not in own}
    kinds = {name: type(default) for name, default in _POSITIONAL_OPTIONS.items()} | _KEYWORD_OPTIONS
    kinds = {name: kind for name, kind in (kinds | dict.fromkeys(states, Value | None)).items() if name not in own}
    given = bind(cell.name, in_order | by_keyword, len(in_order), positional, keywords, kinds)
    arguments = {name: given.pop(name) for name in own if name in given}
    initial = {name: value for name in states if isinstance(value := given.pop(name, None), Value)}
    return arguments, initial, _POSITIONAL_OPTIONS | dict.fromkeys(_KEYWORD_OPTIONS) | given
