"""Calls a module as its user does, hooks and all, while wrappers that only compile or distribute it do nothing."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

_PARALLEL = torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel
_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


class Root(torch.nn.Module):  # type: ignore[misc]
    """A parent for the module, since `torch.export` passes over the wrappers of a module that it is given itself.

    title: the name of the class inside the wrappers.
    """

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.root = module
        nested = dict(_nested(module))
        self.title = type([*nested.values()][-1]).__name__
        self._prefix = [path for path, each in nested.items() if len(each.state_dict()) == len(module.state_dict())][-1]

        def forward(*args: Any, **kwargs: Any) -> Any:
            return self.root(*args, **kwargs)

        signatures = [inspect.signature(each.forward) for each in nested.values()]
        telling = (each for each in signatures if any(part.kind not in _VARIADIC for part in each.parameters.values()))
        forward.__signature__ = next(telling, signatures[-1])  # type: ignore[attr-defined]
        self.forward = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls `forward` without the hooks that apply to all modules, which would run once too often."""
        return self.forward(*args, **kwargs)

    def own_name(self, path: str) -> str:
        """The name of a child or an attribute, without the wrappers that have no weights of their own."""
        prefix = self._prefix if f"{path}.".startswith(f"{self._prefix}.") else "root"
        return f"{path}.".removeprefix(f"{prefix}.").removesuffix(".")


@contextlib.contextmanager
def plain_wrappers() -> Iterator[None]:
    """Makes `torch.compile`, `DataParallel` and `DistributedDataParallel` simply call the module that they wrap.

    A subclass's `forward` still runs, and reaches the module through `super()`.
    """

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.device_ids and (weight := next(self.parameters(), None)) is not None:  # they take inputs from anywhere
            args, kwargs = pytree.tree_map_only(torch.Tensor, lambda each: each.to(weight.device), (args, kwargs))
        return self.module(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for kind in _PARALLEL:
            stack.enter_context(mock.patch.object(kind, "forward", forward))
        yield


def _nested(module: Any, path: str = "root") -> Iterator[tuple[str, Any]]:
    """The module and all that it wraps, from the outside in."""
    yield path, module
    name = "module" if isinstance(module, _PARALLEL) else "_orig_mod"
    if inner := [child for key, child in module.named_children() if key == name]:
        yield from _nested(inner[0], f"{path}.{name}")
