"""Gives each TorchScript module a twin that runs in Python, since `torch.export` cannot trace TorchScript's sizes.

A twin is a plain module with the same children, weights and attributes, so all that guards a trace applies to it.
`graphs.py` writes its methods. The program is compared with the scripted module itself, and not with the twin.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

import torch
from torch.utils import _pytree as pytree

from cgraph.compiler.importers.from_torch.torchscript.graphs import PACKAGE, python_function
from cgraph.compiler.importers.refusals import failure

_CALL_SCRIPTED = torch.jit.ScriptFunction.__call__
_ORIGINALS: "WeakKeyDictionary[Any, Any]" = WeakKeyDictionary()
"""For a twin, its scripted module. As an attribute, it would be taken for a part of the twin."""


@contextlib.contextmanager
def with_twins(module: Any) -> Iterator[Any]:
    """Lends the module with a twin for each scripted part, while scripted functions run in Python too."""
    holder, translated = torch.nn.ModuleList([module]), functools.cache(python_function)

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return translated(function)(*args, **kwargs)

    with _swapped(holder, _twin), mock.patch.object(torch.jit.ScriptFunction, "__call__", call):
        yield holder[0]


@contextlib.contextmanager
def scripted_again(root: Any) -> Iterator[None]:
    """Undoes `with_twins` for a while, with copies of the scripted modules, in evaluation mode."""

    def original(module: Any) -> Any:
        return copy.deepcopy(_ORIGINALS[module]).eval() if module in _ORIGINALS else None

    functions = mock.patch.object(torch.jit.ScriptFunction, "__call__", _CALL_SCRIPTED)
    with _swapped(root, original), functions, torch.jit.optimized_execution(False):
        yield


@contextlib.contextmanager
def _swapped(root: Any, substitute: Callable[[Any], Any]) -> Iterator[None]:
    """Replaces for a while the outermost descendants for which `substitute` gives a module."""
    substitute, parents = functools.cache(substitute), [root]
    with contextlib.ExitStack() as stack:
        for parent in parents:
            for name, child in list(parent._modules.items()):
                if child is not None and (other := substitute(child)) is not None:
                    stack.callback(parent._modules.__setitem__, name, child)
                    parent._modules[name] = other
                elif child is not None and child not in parents:
                    parents.append(child)
        yield


class _Twin(torch.nn.Module):  # type: ignore[misc]
    """The base of the twins' classes."""

    def __getattr__(self, name: str) -> Any:
        """Also gives the scripted module's constants, which a parent in Python may read."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if self not in _ORIGINALS or not _ORIGINALS[self]._c.hasattr(name):
                raise
        return _ORIGINALS[self]._c.getattr(name)


def _twin(module: Any) -> Any:
    """The twin of a scripted module, or `None` for any other."""
    if not isinstance(module, torch.jit.ScriptModule):
        return None
    try:
        twin = _built(module._c, {each._c._type().annotation_str for each in module.modules()}, {})
    except (RuntimeError, SyntaxError) as error:
        message = f"cannot read the TorchScript module `{module.original_name}`: {error}"
        raise failure(message, "import the module as it was before it was scripted or quantised") from error
    # Those of its children are already called by its graphs.
    twin._forward_pre_hooks.update(enumerate(module._c._get_forward_pre_hooks()))
    twin._forward_hooks.update(enumerate(module._c._get_forward_hooks()))
    _ORIGINALS[twin] = module
    return twin


def _built(script: Any, types: set[str], parameters: dict[Any, Any]) -> Any:
    """The twin of a module in C++. It shares that module's tensors.

    types: the names of all the modules' types.
    parameters: the twins' parameters so far, by the scripted tensors, so that tied ones stay tied.
    """
    names = (name for name in script._method_names() if not name.endswith("state__"))
    methods = {name: python_function(script._get_method(name), types) for name in names}
    twin = type(script._type().name(), (_Twin,), methods | {"__module__": PACKAGE})()
    for name, child in torch._C.ModuleDict(script).items():
        twin._modules[name] = _built(child, types, parameters)
    weights = dict(torch._C.ParameterDict(script).items())
    for name, tensor in weights.items():
        twin._parameters[name] = parameters.setdefault(
            tensor, torch.nn.Parameter(tensor.detach(), tensor.requires_grad)
        )
    twin._buffers.update(torch._C.BufferDict(script).items())
    own = {id(tensor): name for name, tensor in weights.items()}
    for name, value in torch._C._jit_debug_module_iterators(script)["named_attributes"]:
        if any(name in members for members in (twin._modules, twin._parameters, twin._buffers)):
            continue
        if isinstance(value, list) and value and all(id(each) in own for each in value):
            setattr(type(twin), name, _weights_named([own[id(each)] for each in value]))
        else:
            vars(twin)[name] = value
        if any(isinstance(each, torch.ScriptObject) for each in pytree.tree_leaves(value)):  # it could hide a state
            raise RuntimeError(f"`{name}` is of a class that Python does not have, as a quantised layer's weights are")
    return twin


def _weights_named(names: list[str]) -> property:
    """A list of a module's weights, as a recurrent layer keeps, that follows them when a trace replaces them."""
    return property(lambda module: [getattr(module, name) for name in names])
