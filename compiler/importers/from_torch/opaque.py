"""Hides from `torch.export` the operators whose insides would tie a trace to the length of its example.

It would unroll a recurrent layer, and its rules for pooling freeze a size or branch on it. Each is swapped for an
operator that only gives its results' types. That happens where it calls into ATen, so the module is not touched.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from cgraph.compiler.ops.registry import with_ranks

_KINDS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}
_RECURRENT = "str kind, Tensor x, Tensor[] states, Tensor[] weights, bool bias, int layers, bool both, bool batch_first"
_POOL_OPTIONS = {
    "max": {"stride": None, "padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False},
    "avg": {"stride": None, "padding": 0, "ceil_mode": False, "count_include_pad": True, "divisor_override": None},
}
_POOLS = {
    getattr(owner, name): name
    for owner in (F, torch)
    for name in (*with_ranks("max_pool"), *with_ranks("avg_pool"))
    if hasattr(owner, name)
}
_POOL = "Tensor x, bool is_max, int[] kernel, int[] stride, int[] padding, int[] dilation, bool ceil, bool all, int? by"


def _recurrent_types(kind: str, x: Any, states: list[Any], *options: Any) -> list[Any]:
    """The shape rule of `cgraph::recurrent`: empty tensors like the output sequence and the final states."""
    *_, bidirectional, batch_first = options
    width = states[0].shape[2] * (2 if bidirectional else 1)
    # Time is outermost in memory, which decides whether `contiguous` copies.
    if batch_first:
        sequence = x.new_empty(x.shape[1], x.shape[0], width).transpose(0, 1)
    else:
        sequence = x.new_empty(x.shape[0], x.shape[1], width)
    return [sequence, *(state.new_empty(state.shape) for state in states)]


def _pool_type(x: Any, is_max: bool, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool, *_: Any) -> Any:
    """The shape rule of `cgraph::pool`, which does not branch on a size."""

    def positions(size: Any, kernel: int, stride: int, padding: int, dilation: int) -> Any:
        reach = dilation * (kernel - 1) + 1
        count = (size + 2 * padding - reach + (stride - 1 if ceil else 0)) // stride + 1
        can_start_outside = ceil and reach - padding < stride
        return (size + padding - 1) // stride + 1 if can_start_outside else count

    sizes = map(positions, x.shape[-len(kernel) :], kernel, stride, padding, dilation)
    return x.new_empty(*x.shape[: -len(kernel)], *sizes)


torch.library.define("cgraph::recurrent", f"({_RECURRENT}) -> Tensor[]")
torch.library.register_fake("cgraph::recurrent", _recurrent_types)
torch.library.define("cgraph::pool", f"({_POOL}) -> Tensor")
torch.library.register_fake("cgraph::pool", _pool_type)


class Opaque(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A function mode that swaps recurrent layers and pools for `cgraph::recurrent` and `cgraph::pool`.

    It also refuses an assignment to `.data`, which a trace would lose.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == torch.Tensor.data.__set__:
            raise NotImplementedError("it would lose the assignment to `.data`; assign to the tensor's name instead")
        if function in _POOLS:
            function = functools.partial(_pool, _POOLS[function])
        elif function in _KINDS:
            function = functools.partial(_recurrent, _KINDS[function])
        return function(*args, **(kwargs or {}))


def _recurrent(kind: str, x: Any, states: Any, weights: Any, bias: Any, num_layers: int, *rest: Any) -> Any:
    """Stands in for `torch.lstm` and its like, and takes their arguments after `kind`."""
    if not isinstance(bias, bool):
        raise NotImplementedError("a `PackedSequence` cannot be exported")
    dropout, training, bidirectional, batch_first = rest
    if dropout and training and num_layers > 1:
        raise NotImplementedError("a recurrent layer drops elements even in evaluation mode")
    tensors = list(states) if kind == "lstm" else [states], list(weights)
    return tuple(torch.ops.cgraph.recurrent(kind, x, *tensors, bias, num_layers, bidirectional, batch_first))


def _pool(name: str, input: Any, kernel_size: Any, *rest: Any, **named: Any) -> Any:
    """Stands in for the pooling function `name`, and takes its arguments."""
    kind, axes = name.partition("_")[0], int(name[-2])  # as in "max_pool2d"
    is_max = kind == "max"
    defaults = _POOL_OPTIONS[kind]
    given = {"dilation": 1} | defaults | dict(zip(defaults, rest)) | named

    def per_axis(value: Any) -> list[Any]:
        values = [*value] if isinstance(value, tuple | list) else [value]
        return values * axes if len(values) == 1 else values

    stride = kernel_size if given["stride"] in (None, (), []) else given["stride"]
    geometry = list(map(per_axis, (kernel_size, stride, given["padding"], given["dilation"])))
    whole = all(statically_known_true(a == b) for a, b in zip(geometry[0], input.shape[-axes:]))
    if whole and geometry[2:] == [[0] * axes, [1] * axes] and not given.get("divisor_override"):
        # As in `max_pool1d(x, x.size(2))`. A kernel's size cannot be dynamic, but a reduction's can.
        return (input.amax if is_max else input.mean)([*range(-axes, 0)], True)
    options = given["ceil_mode"], given.get("count_include_pad", True), given.get("divisor_override")
    return torch.ops.cgraph.pool(input, is_max, *pytree.tree_map_only(torch.SymInt, int, (*geometry, *options)))
