"""Hides from `torch.export` the operators whose insides would tie a trace to the length of its example.

Each is swapped for a stand-in, which usually calls an operator of our own that only gives its results' types. That
happens where it calls into ATen, so the module is not touched. A stand-in is defined beside its converter.
"""

from collections.abc import Callable
from typing import Any

import torch

from cgraph.compiler.importers.refusals import refusal

STAND_INS: dict[Any, Callable[..., Any]] = {}
"""For a function of PyTorch, the one that takes its arguments in a trace."""


class Opaque(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A function mode that swaps functions for their `STAND_INS`.

    It also refuses an assignment to `.data`, which a trace would lose.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == torch.Tensor.data.__set__:
            raise refusal("a trace would lose the assignment to `.data`", "assign to the tensor's name instead")
        return STAND_INS.get(function, function)(*args, **(kwargs or {}))
