"""Has Dynamo capture recurrent layers, at any length, for our back end alone.

PyTorch has no public way to do either. What is installed here does nothing in a call of any other back end.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.repro.after_dynamo import WrapBackendDebug
from torch._subclasses import FakeTensor

from cgraph.compiler.importers.from_torch.converters.recurrent import recurrent_types

_IS_OURS = contextvars.ContextVar("cgraph's compiled call", default=False)


@contextlib.contextmanager
def _our_call() -> Iterator[None]:
    """Dynamo then also takes a float, such as `eps`, for a constant."""
    token = _IS_OURS.set(True)
    try:
        with torch._dynamo.config.patch(allow_rnn=True, specialize_float=True):
            yield
    finally:
        _IS_OURS.reset(token)


def _without_steps(unrolled: Callable[..., Any], x: Any, states: Any, weights: Any, *options: Any) -> Any:
    """The types of a layer's results. PyTorch finds them by unrolling it, which ties the graph to one length."""
    if not (_IS_OURS.get() and isinstance(x, FakeTensor)):
        return unrolled(x, states, weights, *options)
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(x.device.type))
    states = [states] if isinstance(states, torch.Tensor) else states
    results = recurrent_types("", x, states, *options)
    link = sum(each.sum().to(x.dtype) for each in (x, *states, *weights))  # so that they need gradients if those do
    return tuple(result.to(x.dtype) + link for result in results)


@functools.cache
def install() -> None:
    # Dynamo asks a back end what to enter around a compiled call, but `torch.compile` wraps ours so as to hide that.
    around = functools.cached_property(
        lambda each: _our_call if each._compiler_name == "cgraph" else contextlib.nullcontext
    )
    WrapBackendDebug.backend_ctx_ctor = around
    around.__set_name__(WrapBackendDebug, "backend_ctx_ctor")
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        operator = getattr(torch.ops.aten, name).input
        operator.py_kernels |= {
            key: functools.partial(_without_steps, each) for key, each in operator.py_kernels.items()
        }
        operator._dispatch_cache.clear()
