"""Watches a module run, to learn whether a program of its evaluation can also stand for its training.

It can if `self.training` is read only to be handed to a dropout or a norm, and if autograd sees all the work on
parameters. The module is never run in training mode, where it might talk to other processes.
"""

import contextlib
import dis
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.modules import batchnorm, instancenorm
from torch.utils import _pytree as pytree

from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.from_torch.eager import Eager
from cgraph.compiler.importers.from_torch.flags import Flag, training_flag
from cgraph.compiler.importers.from_torch.merging import Path
from cgraph.compiler.importers.from_torch.tracing.aliases import WRITES
from cgraph.compiler.importers.names import weight_norm_name

_NO_GRADIENT = re.compile(r".*_like|new(_.*)?|detach|__get__")
_TESTS = re.compile(r".*JUMP.*|COPY|TO_BOOL|UNARY.*")  # instructions that look at a flag, and do not just pass it on
_CHANGE_GRADIENTS = ("register_hook", "detach_", "item", "tolist", "__float__")
_TRANSFORMERS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_ANOTHER_PATH = "its code takes another path in training"


@dataclass
class Training:
    """How a module trains.

    drops: whether it has dropout.
    moving: the names of the running means that its norms move.
    frozen: the names of its buffers, and of the parameters that need no gradient.
    objection: why a program cannot train as it does, if it cannot.
    differentiable: whether a program's gradient is the module's, at least in evaluation mode.
    """

    drops: bool = False
    moving: set[str] = field(default_factory=set)
    frozen: set[str] = field(default_factory=set)
    objection: str | None = None
    differentiable: bool = True

    def refuse(self, reason: str, differentiable: bool = True) -> None:
        """Notes an objection. One against any gradient goes before one against training."""
        if not self.objection or (self.differentiable and not differentiable):
            self.objection, self.differentiable = reason, differentiable

    def applied(self, program: Path) -> dict[str, Tensor]:
        """Tells a program's norms which of them are frozen. Gives its outputs, of which one carries any objection."""
        norms = [each for each in program.builder.statements if each.operation == "batch_norm"]
        for statement in norms:
            if statement.owned["running_mean"].label not in self.moving:
                statement.keywords["statistics"] = "stored"
        if self.moving - {statement.owned["running_mean"].label for statement in norms}:
            self.refuse("it runs a norm only to move its statistics")
        outputs = dict(program.outputs)
        carrier = next((name for name, each in outputs.items() if each.known is None), None)
        if self.objection and carrier:
            outputs[carrier] = outputs[carrier].pipe("inference_only", self.objection, self.differentiable)
        return outputs


def set_aside(root: Any) -> list[Any]:
    """The layers that someone has put in evaluation mode, within a module that is in training."""
    return [each for each in root.root.modules() if not each.training] if root.root.training else []


def watched(eager: Eager, resting: Collection[Any]) -> Training:
    """`resting` are layers that stay in evaluation mode, beside those that the module's own `train` leaves so."""
    root = eager.root
    tensors = dict(root.named_parameters(remove_duplicate=False)) | dict(root.named_buffers(remove_duplicate=False))
    frozen = {root.own_name(name) for name, tensor in tensors.items() if not tensor.requires_grad}
    found = Training(frozen=frozen | {*map(weight_norm_name, frozen)})
    if any(tensor._backward_hooks for tensor in tensors.values()):
        found.refuse("it changes a gradient", differentiable=False)
    try:
        eager.start.restore()
        resting = [*resting, *(each for each in root.train().modules() if not each.training)]
        eager.start.restore()
        names = {id(tensor): root.own_name(name) for name, tensor in reversed(tensors.items())}
        _Watcher(found, names, resting).watch(eager)
    except Exception as error:  # it has run the module's own code
        found.refuse(f"with gradients, it fails on its example with {type(error).__name__}", differentiable=False)
    finally:
        eager.start.restore()
    return found


class _Watcher(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A function mode that matches each read of `training` with the call that takes it.

    _reader: the layer whose flag has been read, and not yet handed on.
    _statistics: for each running mean that moves, the inputs of its norm.
    _others: the `id` of each of the module's tensors that some call but a moving norm reads.
    _detached: tensors that share the memory of one that has a gradient.
    """

    def __init__(self, found: Training, names: dict[int, str], resting: Collection[Any]) -> None:
        super().__init__()
        self._found, self._names, self._resting = found, names, {*map(id, resting)}
        self._reader: Any = None
        self._statistics: dict[int, list[Any]] = {}
        self._others: set[int] = set()
        self._detached: list[Any] = []

    def watch(self, eager: Eager) -> None:
        args, kwargs = eager.arguments(eager.examples)
        forgetting = torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing)
        with eager.isolated(), torch.enable_grad(), forgetting, self._noting_reads(eager.root), self:
            eager.root(*args, **kwargs)
        self._expect_no_reader()
        if not self._others.isdisjoint(self._statistics):
            self._found.refuse("it reads a norm's running statistics, which training moves")

    @contextlib.contextmanager
    def _noting_reads(self, root: Any) -> Iterator[None]:
        own = {*map(id, root.modules())}

        def read(layer: Any) -> Any:
            if id(layer) in own:
                self._note_read(layer, sys._getframe(1))
            return vars(layer)["training"]

        noting = property(read, lambda layer, value: vars(layer).__setitem__("training", value))
        with mock.patch.object(nn.Module, "training", noting, create=True):
            yield

    def _note_read(self, layer: Any, frame: Any) -> None:
        module = frame.f_globals.get("__name__", "")
        if module in (batchnorm.__name__, instancenorm.__name__):  # these read it several times, for one call
            if self._reader is not layer:
                self._expect_no_reader()
            self._reader = layer
        elif not (module.startswith("torch.nn.") and isinstance(layer, _TRANSFORMERS) and not _drops_attention(layer)):
            self._expect_no_reader()
            following = next(each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
            self._reader = layer
            if _TESTS.fullmatch(following.opname):
                self._expect_no_reader()

    def _expect_no_reader(self) -> None:
        if self._reader is not None:
            self._found.refuse(_ANOTHER_PATH)
        self._reader = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", "").partition(".")[0], kwargs or {}
        operands, flag = [*_tensors((args, kwargs))], training_flag(name, [*args], kwargs)
        moved = self._take(flag, operands[0]) if flag else ()
        has_gradient = any(each.requires_grad for each in operands)
        result = function(*args, **kwargs)
        if results := [*_tensors(result)]:
            if name in ("batch_norm", "instance_norm") and type(self._reader).__module__.startswith("torch.nn."):
                self._reader = None  # it takes its own statistics in either mode
            self._others.update(id(each) for each in operands if id(each) in self._names and id(each) not in moved)
        if has_gradient:
            self._check_gradient(function, name, kwargs, results)
        if WRITES.fullmatch(name) and operands and any(_is_same_memory(operands[0], each) for each in self._detached):
            self._found.refuse("it writes to a tensor through `.data` or `detach`", differentiable=False)
        return result

    def _take(self, flag: Flag, input: Any) -> Collection[int]:
        """Matches a call's flag with the last read. Gives the `id` of each running statistic that the call moves."""
        layer, self._reader, found = self._reader, None, self._found
        is_on = layer is not None and id(layer) not in self._resting
        found.drops |= bool(flag.share)
        if flag.share and not is_on:
            found.refuse("one of its dropouts is off even in training")
        if not (flag.statistics and is_on):
            return ()
        if isinstance(layer, nn.SyncBatchNorm) or getattr(layer, "momentum", 0) is None:
            found.refuse("it has a `SyncBatchNorm`, or a norm with `momentum=None`")
        if not getattr(layer, "track_running_stats", True):
            found.refuse(_ANOTHER_PATH)
        if not all(id(each) in self._names for each in flag.statistics):
            found.refuse("a norm's running statistics are not buffers of their own")
        found.moving.add(self._names.get(id(flag.statistics[0]), ""))
        if any(input is each for each in self._statistics.get(id(flag.statistics[0]), ())):
            found.refuse("it runs a norm only to move its statistics")
        for each in flag.statistics:
            self._statistics.setdefault(id(each), []).append(input)
        return [*map(id, flag.statistics)]

    def _check_gradient(self, function: Any, name: str, kwargs: dict[str, Any], results: list[Any]) -> None:
        """Objects to a call on a tensor that has a gradient, if autograd would treat it in a way of its own."""
        if name == "detach" or function == torch.Tensor.data.__get__:
            self._detached += results
        is_hidden = not torch.is_grad_enabled() and any(each.is_floating_point() for each in results)
        if is_hidden and not _NO_GRADIENT.fullmatch(name):
            self._found.refuse("it works on parameters under `no_grad`, or in an `autograd.Function` of its own", False)
        if name in _CHANGE_GRADIENTS or kwargs.get("scale_grad_by_freq") or kwargs.get("sparse"):
            self._found.refuse(f"its `{name}` changes a gradient", differentiable=False)


def _drops_attention(layer: Any) -> bool:
    return isinstance(layer, nn.MultiheadAttention) and bool(layer.dropout)


def _is_same_memory(first: Any, second: Any) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def _tensors(tree: Any) -> Iterator[Any]:
    return (each for each in pytree.tree_leaves(tree) if isinstance(each, torch.Tensor))
