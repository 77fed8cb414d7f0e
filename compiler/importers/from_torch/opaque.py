"""Hides from `torch.export` the operators whose insides would freeze the length of a sequence.

It would unroll a recurrent layer, and `max_pool1d` reads its sizes as plain integers. Each is swapped for an operator
that only gives its results' types. That happens where it calls into ATen, so the module itself is not touched.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

_KINDS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}
_POOLS = {F.max_pool1d: ("amax", 1), F.max_pool2d: ("amax", 2), F.avg_pool1d: ("mean", 1), F.avg_pool2d: ("mean", 2)}
_RECURRENT = "str kind, Tensor x, Tensor[] states, Tensor[] weights, bool bias, int layers, bool both, bool batch_first"
_POOL = "Tensor input, int[1] kernel_size, int[1] stride=[], int[1] padding=0, int[1] dilation=1, bool ceil_mode=False"


def _recurrent_types(kind: str, input: Any, states: list[Any], *options: Any) -> list[Any]:
    *_, bidirectional, _ = options
    sequence = input.new_empty(*input.shape[:2], states[0].shape[2] * (1 + bidirectional))
    return [sequence, *(state.new_empty(state.shape) for state in states)]


def _pool_type(input: Any, *options: Any) -> Any:
    return torch.max_pool1d_with_indices(input, *options)[0]


def _over_everything(kind: str, axes: int, input: Any, kernel_size: Any, *rest: Any, **options: Any) -> Any:
    """`max_pool1d(x, x.size(2))` as a reduction, since a kernel's size cannot be dynamic. Otherwise `None`."""
    kernel = [*kernel_size] if isinstance(kernel_size, tuple | list) else [kernel_size] * axes
    plain = not rest and all(not each or (key, each) == ("dilation", 1) for key, each in options.items())
    whole = len(kernel) == axes and all(statically_known_true(a == b) for a, b in zip(kernel, input.shape[-axes:]))
    return getattr(input, kind)([*range(-axes, 0)], True) if plain and whole else None


torch.library.define("cgraph::recurrent", f"({_RECURRENT}) -> Tensor[]")
torch.library.register_fake("cgraph::recurrent", _recurrent_types)
torch.library.define("cgraph::max_pool1d", f"({_POOL}) -> Tensor")
torch.library.register_fake("cgraph::max_pool1d", _pool_type)


class Opaque(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _POOLS and (result := _over_everything(*_POOLS[function], *args, **kwargs)) is not None:
            return result
        if function in (F.max_pool1d, torch.max_pool1d) and not kwargs.get("return_indices"):
            given = {key: each for key, each in kwargs.items() if key != "return_indices" and each is not None}
            args, given = pytree.tree_map_only(torch.SymInt, int, (args, given))
            return torch.ops.cgraph.max_pool1d(*args, **given)
        if function not in _KINDS:
            return function(*args, **kwargs)
        if kwargs or not isinstance(args[3], bool):
            raise NotImplementedError("a `PackedSequence` cannot be exported")
        input, states, weights, bias, num_layers, _, _, bidirectional, batch_first = args
        states = list(states) if function is torch.lstm else [states]
        options = bias, num_layers, bidirectional, batch_first
        return tuple(torch.ops.cgraph.recurrent(_KINDS[function], input, states, list(weights), *options))
