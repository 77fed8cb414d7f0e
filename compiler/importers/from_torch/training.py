"""Watches a module run in both modes, to learn whether a program of its evaluation can also stand for its training.

It can if the two differ only in the flags of dropouts and of norms, and if autograd sees all the work on parameters.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree

from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.from_torch.eager import Eager
from cgraph.compiler.importers.from_torch.flags import Flag, training_flag
from cgraph.compiler.importers.from_torch.merging import Path

_NO_GRADIENT = re.compile(r".*_like|new(_.*)?|detach|__get__")


@dataclass
class Training:
    """How a module trains.

    drops: whether it has dropout.
    stored: the names of the running means of the norms that keep to them even in training.
    frozen: the names of its buffers, and of the parameters that need no gradient.
    objection: why a program cannot train as it does, if it cannot.
    differentiable: whether a program's gradient is the module's, at least in evaluation mode.
    """

    drops: bool = False
    stored: set[str] = field(default_factory=set)
    frozen: set[str] = field(default_factory=set)
    objection: str | None = None
    differentiable: bool = True

    def applied(self, program: Path) -> dict[str, Tensor]:
        """Tells a program's norms which of them are frozen. Gives its outputs, of which one carries any objection."""
        for statement in program.builder.statements:
            if statement.operation == "batch_norm" and statement.owned["running_mean"].label in self.stored:
                statement.keywords["statistics"] = "stored"
        outputs = dict(program.outputs)
        carrier = next((name for name, each in outputs.items() if each.known is None), None)
        if self.objection and carrier:
            outputs[carrier] = outputs[carrier].pipe("inference_only", self.objection, self.differentiable)
        return outputs


def watched(eager: Eager) -> Training:
    root = eager.root
    tensors = dict(root.named_parameters(remove_duplicate=False)) | dict(root.named_buffers(remove_duplicate=False))
    names = {id(tensor): root.own_name(name) for name, tensor in tensors.items()}
    found = Training(frozen={root.own_name(name) for name, tensor in tensors.items() if not tensor.requires_grad})
    evaluating, training = (_Watcher(names).watch(eager, mode) for mode in (False, True))
    if objection := evaluating.objection:
        found.objection, found.differentiable = objection, False
    elif training.objection or training.calls != evaluating.calls:
        found.objection = training.objection or "its code takes another path in training"
    found.drops, found.stored = evaluating.drops, training.stored
    return found


class _Watcher(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A function mode that lists the calls which give tensors. It notes and clears the flags of dropouts and norms."""

    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self._names, self._is_training = names, False
        self.calls: list[tuple[Any, ...]] = []
        self.drops, self.stored = False, set[str]()
        self.objection: str | None = None

    def watch(self, eager: Eager, is_training: bool) -> "_Watcher":
        self._is_training = is_training
        forgetting = torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing)
        try:
            eager.start.restore()
            if is_training:
                eager.root.train()
            args, kwargs = eager.arguments(eager.examples)
            with eager.isolated(), torch.enable_grad(), forgetting, self:
                eager.root(*args, **kwargs)
        except Exception as error:  # it has run the module's own code
            how = "in training" if is_training else "with gradients"
            self.objection = f"it fails on its example {how}, with {type(error).__name__}"
        finally:
            eager.start.restore()
        return self

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, args, kwargs = getattr(function, "__name__", "").partition(".")[0], [*args], dict(kwargs or {})
        if args and self._names.get(id(args[0]), "").endswith("num_batches_tracked") and name == "add_":
            return args[0]
        if flag := training_flag(name, args, kwargs):
            self._turn_off(flag)
        result = function(*args, **kwargs)
        leaves, results = pytree.tree_leaves((args, kwargs)), [*_tensors(result)]
        if results:
            self.calls.append((name, *(each for each in leaves if isinstance(each, int | float | str | None))))
        is_lost = not torch.is_grad_enabled() and any(each.is_floating_point() for each in results)
        if is_lost and any(each.requires_grad for each in _tensors(leaves)) and not _NO_GRADIENT.fullmatch(name):
            self.objection = "it works on parameters under `no_grad`, or in an `autograd.Function` of its own"
        if name == "register_hook" or kwargs.get("scale_grad_by_freq"):
            self.objection = "it changes a gradient"
        return result

    def _turn_off(self, flag: Flag) -> None:
        if flag.running_mean is not None and not flag.value:
            self.stored.add(self._names.get(id(flag.running_mean), ""))
        if flag.share:
            self.drops = True
            if self._is_training and not flag.value:
                self.objection = "one of its dropouts is off even in training"
        flag.value = False


def _tensors(tree: Any) -> Iterator[Any]:
    return (each for each in pytree.tree_leaves(tree) if isinstance(each, torch.Tensor))
