"""Hides from `torch.export` the operators whose insides would freeze the length of a sequence.

It would unroll a recurrent layer, and `max_pool1d` reads its sizes as plain integers. Each is swapped for an operator
that only gives its results' types. That happens where it calls into ATen, so the module itself is not touched.
"""

from typing import Any

import torch
import torch.nn.functional as F

_KINDS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}
_RECURRENT = "str kind, Tensor x, Tensor[] states, Tensor[] weights, bool bias, int layers, bool both, bool batch_first"
_POOL = "Tensor input, int[1] kernel_size, int[1] stride=[], int[1] padding=0, int[1] dilation=1, bool ceil_mode=False"


def _recurrent_types(kind: str, input: Any, states: list[Any], *options: Any) -> list[Any]:
    *_, bidirectional, _ = options
    sequence = input.new_empty(*input.shape[:2], states[0].shape[2] * (1 + bidirectional))
    return [sequence, *(state.new_empty(state.shape) for state in states)]


def _pool_type(input: Any, *options: Any) -> Any:
    return torch.max_pool1d_with_indices(input, *options)[0]


torch.library.define("cgraph::recurrent", f"({_RECURRENT}) -> Tensor[]")
torch.library.register_fake("cgraph::recurrent", _recurrent_types)
torch.library.define("cgraph::max_pool1d", f"({_POOL}) -> Tensor")
torch.library.register_fake("cgraph::max_pool1d", _pool_type)


class Opaque(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (F.max_pool1d, torch.max_pool1d) and not kwargs.get("return_indices"):
            given = {key: each for key, each in kwargs.items() if key != "return_indices" and each is not None}
            return torch.ops.cgraph.max_pool1d(*args, **given)
        if function not in _KINDS:
            return function(*args, **kwargs)
        if kwargs or not isinstance(args[3], bool):
            raise NotImplementedError("a `PackedSequence` cannot be exported")
        input, states, weights, bias, num_layers, _, _, bidirectional, batch_first = args
        states = list(states) if function is torch.lstm else [states]
        options = bias, num_layers, bidirectional, batch_first
        return tuple(torch.ops.cgraph.recurrent(_KINDS[function], input, states, list(weights), *options))
