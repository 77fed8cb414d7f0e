"""Keeps recurrent layers whole while a module is exported.

`torch.export` would unroll them, and so freeze the length of the sequence. They are swapped for an operator that it
cannot look into, where `nn.LSTM` and its kin call into ATen, so the module itself is not touched.
"""

from typing import Any

import torch

_KINDS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}
_OPTIONS = "bool bias, int num_layers, bool bidirectional, bool batch_first"
_SCHEMA = f"(str kind, Tensor input, Tensor[] states, Tensor[] weights, {_OPTIONS}) -> Tensor[]"


def _result_types(kind: str, input: Any, states: list[Any], *options: Any) -> list[Any]:
    *_, bidirectional, _ = options
    sequence = input.new_empty(*input.shape[:2], states[0].shape[2] * (1 + bidirectional))
    return [sequence, *(state.new_empty(state.shape) for state in states)]


torch.library.define("cgraph::recurrent", _SCHEMA)
torch.library.register_fake("cgraph::recurrent", _result_types)


class WholeRecurrence(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _KINDS:
            return function(*args, **(kwargs or {}))
        if kwargs or not isinstance(args[3], bool):
            raise NotImplementedError("a `PackedSequence` cannot be exported")
        input, states, weights, bias, num_layers, _, _, bidirectional, batch_first = args
        states = list(states) if function is torch.lstm else [states]
        options = bias, num_layers, bidirectional, batch_first
        return tuple(torch.ops.cgraph.recurrent(_KINDS[function], input, states, list(weights), *options))
