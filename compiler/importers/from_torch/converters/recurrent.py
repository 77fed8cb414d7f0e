"""ATen's recurrent layers. A trace would unroll one, so `cgraph::recurrent` stands in for it."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from cgraph.compiler.importers import layers
from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.from_torch.node import AtenNode, converts
from cgraph.compiler.importers.from_torch.opaque import STAND_INS
from cgraph.compiler.importers.moves import cat, cut, squeeze, unsqueeze
from cgraph.compiler.importers.refusals import refusal
from cgraph.compiler.ir.sizes import fixed

_KINDS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}
_TENSORS = "Tensor x, Tensor[] states, Tensor[] weights, Tensor? lengths"
_RECURRENT = f"str kind, {_TENSORS}, bool bias, int layers, float dropout, bool both, bool batch_first"


def recurrent_types(kind: str, x: Any, states: list[Any], *options: Any) -> list[Any]:
    """The shape rule of `cgraph::recurrent`: empty tensors like the output sequence and the final states."""
    *_, bidirectional, batch_first = options
    width = states[0].shape[2] * (2 if bidirectional else 1)
    # Time is outermost in memory, which decides whether `contiguous` copies.
    if batch_first:
        sequence = x.new_empty(x.shape[1], x.shape[0], width).transpose(0, 1)
    else:
        sequence = x.new_empty(x.shape[0], x.shape[1], width)
    return [sequence, *(state.new_empty(state.shape) for state in states)]


def _recurrent(kind: str, x: Any, states: Any, weights: Any, *options: Any, lengths: Any = None) -> Any:
    """Stands in for `torch.lstm` and its like, and takes their arguments after `kind`."""
    bias, num_layers, dropout, training, bidirectional, batch_first = options
    if dropout and training and num_layers > 1:
        raise refusal("a recurrent layer drops elements even in evaluation mode", "pass it `self.training`")
    tensors = list(states) if kind == "lstm" else [states], list(weights), lengths
    return tuple(torch.ops.cgraph.recurrent(kind, x, *tensors, bias, num_layers, dropout, bidirectional, batch_first))


torch.library.define("cgraph::recurrent", f"({_RECURRENT}) -> Tensor[]")
torch.library.register_fake("cgraph::recurrent", recurrent_types)
STAND_INS.update({function: functools.partial(_recurrent, kind) for function, kind in _KINDS.items()})


@converts("recurrent")
def recurrent(
    node: AtenNode,
    kind: str,
    x: Tensor,
    states: Sequence[Tensor],
    tensors: Sequence[Tensor],
    lengths: Tensor | None,
    bias: bool,
    num_layers: int,
    dropout: float,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """`cgraph::recurrent`, as `lstm`, `gru` or `rnn`. `tensors` are in PyTorch's flat order."""
    width, hidden = states[0].shape[2], states[-1].shape[2]
    if node.loops and x.shape[batch_first] == 1 and width == hidden and not (bidirectional or lengths):
        return _one_step(kind, x, states, tensors, dropout, batch_first)
    parts = ["weight_ih", "weight_hh"]
    if bias:
        parts += ["bias_ih", "bias_hh"]
    if width != hidden:
        parts.append("weight_hr")
    places = itertools.product(range(num_layers), ["", "_reverse"] if bidirectional else [""], parts)
    named = dict(zip((f"{part}_l{layer}{end}" for layer, end, part in places), tensors, strict=True))
    weights = {
        role: {name: each for name, each in named.items() if name.startswith(role)} for role in ("weight", "bias")
    }
    options = {"num_layers": num_layers, "batch_first": batch_first, "bidirectional": bidirectional, "lengths": lengths}
    keywords: dict[str, Any] = options | dict(zip("hc", map(_initial, states)))
    if num_layers > 1:
        keywords["dropout"] = dropout or 0
    if width != hidden:
        keywords["proj_size"] = width
    elif kind == "relu":
        keywords["nonlinearity"] = kind
    return node.builder.layer(kind if kind in ("lstm", "gru") else "rnn", node.title, weights, x, hidden, **keywords)


def _one_step(
    kind: str, x: Tensor, states: Sequence[Tensor], tensors: Sequence[Tensor], dropout: float, batch_first: bool
) -> list[Tensor]:
    """Layers that take one step, as plain operations, so that the loop around them can be a resident cell."""
    count, frame, finals = len(tensors) // fixed(states[0].shape[0]), squeeze(x, [int(batch_first)]), []
    for layer, start in enumerate(range(0, len(tensors), count)):
        given, own = [squeeze(cut(each, 0, layer, layer + 1), [0]) for each in states], tensors[start : start + count]
        frame = frame.pipe("dropout", dropout) if layer else frame
        finals.append(layers.recurrent_step(kind, frame, given, own[:2], own[2:], kind))
        frame = finals[-1][0]
    return [unsqueeze(frame, int(batch_first)), *(cat([unsqueeze(own, 0) for own in each], 0) for each in zip(*finals))]


def _initial(state: Tensor) -> Tensor | None:
    """A state, or `None` if it is all zeros, in whatever order a packed sequence has put its rows."""
    source = state.statement.arguments[0] if state.statement and state.statement.operation == "index_select" else state
    return layers.initial_state(source) and state
