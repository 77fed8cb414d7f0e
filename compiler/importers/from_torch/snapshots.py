"""Records all that a module's code can reach and change, so that a change can be named and undone.

That is its attributes and those of the objects in them, their classes, and the globals, closures and caches of their
functions. Libraries other than the module's own are not entered: their state is theirs to keep.
"""

import functools
import inspect
import operator
import sys
import sysconfig
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

_CACHE: Any = type(functools.cache(print))
_INSTALLED = {"site-packages", "dist-packages"}
_WRAPPED = ("__wrapped__", "__func__", "__self__", "func", "args", "keywords", "fget")
_WRAPPERS = MethodType, staticmethod, classmethod, property, functools.partial, functools.cached_property


@dataclass(frozen=True)
class Variable:
    """An attribute, item or global.

    summary: what tells whether it has changed: a copy of an array, the length of a container, or a plain value.
    assign: gives it another value, if it can have one.
    """

    value: Any
    summary: Any
    assign: Callable[[Any], None] | None


class Snapshot:
    """The state of a module at one moment.

    variables: by their paths from the module, or from a function for those that are not the module's.
    namespaces: the globals of the module's code, by their `id`.
    """

    def __init__(self, module: Any) -> None:
        self.variables: dict[str, Variable] = {}
        self.namespaces: dict[int, dict[str, Any]] = {}
        self._packages = {type(each).__module__.partition(".")[0] for each in module.modules()}
        self._undo: list[Callable[[], bool]] = []  # each says whether it found a change
        self._misses: dict[Any, int] = {}  # by `lru_cache`
        self._copies: dict[int, Any] = {}  # of arrays, by `id`
        self._seen: dict[int, Any] = {}  # it holds the objects, so that no `id` is reused
        self._waiting = deque([("", module)])
        while self._waiting:
            path, value = self._waiting.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._enter(path, value)

    def restore(self) -> bool:
        """Undoes every change, and says whether there was any."""
        changes = [undo() for undo in self._undo]
        return any(changes)

    def clear_caches(self) -> None:
        """Empties each `lru_cache` that has gained entries, since single ones cannot be taken out."""
        for cache, misses in self._misses.items():
            if cache.cache_info().misses != misses:
                cache.cache_clear()

    def changed_since(self, earlier: "Snapshot") -> list[str]:
        """The paths of the variables that are new since the `earlier` snapshot, or have changed."""
        old = {path: each.summary for path, each in earlier.variables.items()}
        return [path for path, each in self.variables.items() if path not in old or not _same(old[path], each.summary)]

    def _enter(self, path: str, value: Any) -> None:
        """Records the variables that an object holds, according to its kind, and queues the objects in them."""
        if isinstance(value, dict):
            self._mapping(value, lambda key: f"{path}[{key!r}]")
        elif isinstance(value, list | deque | set | tuple):
            self._sequence(path, value)
        elif isinstance(value, FunctionType):
            self._function(self._title(path, value, value.__qualname__), value)
        elif isinstance(value, type):
            if self._is_own(value.__module__):
                self._waiting += ((path, base) for base in value.__bases__)
                self._attributes(self._title(path, value, value.__name__), value, lambda: vars(value))
            return
        elif isinstance(value, (*_WRAPPERS, _CACHE)):
            self._waiting += ((path, getattr(value, name, None)) for name in _WRAPPED)
            if isinstance(value, _CACHE):
                self._misses[value] = value.cache_info().misses
        if isinstance(value, torch.nn.Module | SimpleNamespace) or self._is_own(type(value).__module__):
            self._instance(path, value)

    def _title(self, path: str, owner: Any, name: str) -> str:
        """What the paths of the variables of a function, a class or a Python module begin with."""
        return name

    def _instance(self, path: str, instance: Any) -> None:
        """Records an object's slots and attributes, and queues its class."""

        def name(key: str) -> str:
            return f"{path}.{key}".removeprefix(".")

        kinds = type(instance).__mro__
        slots = [key for kind in kinds if "__slots__" in vars(kind) for key in _slots(kind)]
        self._attributes(
            path, instance, lambda: {key: getattr(instance, key) for key in slots if hasattr(instance, key)}
        )
        if isinstance(instance, torch.nn.Module):  # what these hold is spelt as attributes
            for members in (instance._modules, instance._parameters, instance._buffers):
                self._seen[id(members)] = members
                self._mapping(members if isinstance(members, dict) else dict(members.items()), name)
        self._mapping(getattr(instance, "__dict__", {}), name)
        self._waiting.append((path, type(instance)))

    def _function(self, title: str, function: FunctionType) -> None:
        """Records a function's closure, attributes, defaults and globals, unless it is a library's."""
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))

        def enclosed() -> dict[str, Any]:
            return {name: cell.cell_contents for name, cell in cells.items() if cell != CellType()}  # not empty

        if not self._is_own(function.__globals__.get("__name__", "")):  # it may be a decorator of the module's code
            self._waiting += ((title, each) for each in enclosed().values() if callable(each))
            return
        self._record(
            enclosed,
            lambda name, value: setattr(cells[name], "cell_contents", value),
            lambda name: delattr(cells[name], "cell_contents"),
            lambda name: f"{title}.{name}",
        )
        self._mapping(vars(function), lambda name: f"{title}.{name}")
        self._waiting += [(f"{title}.defaults", each) for each in (function.__defaults__, function.__kwdefaults__)]
        self.namespaces[id(function.__globals__)] = function.__globals__
        self._globals(function.__globals__, enclosed().values(), set(_names(function.__code__)))

    def _globals(self, namespace: dict[str, Any], enclosed: Collection[Any], names: set[str]) -> None:
        """Records the globals that a function names, both its own and those of any Python module that it names."""
        spaces = [namespace]
        for space in spaces:
            self._mapping(
                space, functools.partial("{}.{}".format, self._title("", space, space.get("__name__", ""))), names
            )
            for each in (*enclosed, *map(space.get, names)):
                is_own = isinstance(each, ModuleType) and self._is_own(each.__name__)
                if is_own and not any(vars(each) is other for other in spaces):
                    spaces.append(vars(each))

    def _sequence(self, path: str, items: Any) -> None:
        saved = list(items)
        for index, item in enumerate(saved):
            assign = functools.partial(operator.setitem, items, index) if isinstance(items, list | deque) else None
            self._note(f"{path}[{index}]", item, assign)

        def undo() -> bool:
            if changed := len(items) != len(saved) or any(map(operator.is_not, items, saved)):
                items.clear()
                (items.update if isinstance(items, set) else items.extend)(saved)
            return changed

        self._undo.append(undo)

    def _mapping(self, items: dict[Any, Any], name: Callable[[Any], str], only: set[str] | None = None) -> None:
        """Records the items of a dictionary as they are stored, whatever a subclass makes of them."""
        base: Any = OrderedDict if isinstance(items, OrderedDict) else dict

        def read() -> dict[Any, Any]:
            return dict(base.items(items)) if only is None else {key: items[key] for key in only if key in items}

        self._record(read, MethodType(base.__setitem__, items), MethodType(base.__delitem__, items), name)

    def _attributes(self, path: str, owner: Any, read: Callable[[], Mapping[str, Any]]) -> None:
        assign, delete = functools.partial(setattr, owner), functools.partial(delattr, owner)
        self._record(read, assign, delete, lambda key: f"{path}.{key}")

    def _record(
        self,
        read: Callable[[], Mapping[Any, Any]],
        assign: Callable[[Any, Any], None],
        delete: Callable[[Any], None],
        name: Callable[[Any], str],
    ) -> None:
        """Records the variables that `read` gives, and how to put them back. `name` gives the path for a key."""
        saved = dict(read())
        for key, value in saved.items():
            self._note(name(key), value, functools.partial(assign, key))

        def undo() -> bool:
            now = dict(read())
            added = now.keys() - saved.keys()
            lost = [key for key, value in saved.items() if key not in now or now[key] is not value]
            for key in added:
                delete(key)
            for key in lost:
                assign(key, saved[key])
            return bool(added or lost)

        self._undo.append(undo)

    def _note(self, path: str, value: Any, assign: Callable[[Any], None] | None) -> None:
        """Records one variable, and queues its value unless that is an array or a plain value."""
        if is_array(value):
            if id(value) not in self._copies:
                self._copies[id(value)] = self._copied(value)
            summary = self._copies[id(value)]
        elif isinstance(value, int | float | str | np.generic | None):
            summary = value
        else:
            summary = len(value) if isinstance(value, list | deque | set | dict) else type(value)
            self._waiting.append((path, value))
        self.variables[path] = Variable(value, summary, assign)

    def _copied(self, array: Any) -> Any:
        """Copies an array or a tensor to the host, and records how to put its elements back."""
        if isinstance(array, np.ndarray):
            self._undo.append(functools.partial(_restore_array, array, copy := array.copy()))
        else:
            copy = array.detach().to("cpu", copy=True)
            self._undo.append(functools.partial(_restore_tensor, array, array.data, array.requires_grad, copy))
        return copy

    def _is_own(self, module: Any) -> bool:
        """Whether the Python module of that name is the user's, or is in a package that the network comes from."""
        package = str(module).partition(".")[0]
        return package not in ("torch", "cgraph") and (package in self._packages or not _is_library(package))


def is_array(value: Any) -> bool:
    """Whether it is a tensor or a NumPy array whose elements can be written."""
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not (value.is_meta or value.is_nested or value.is_quantized)
    return type(value) is np.ndarray and value.flags.writeable and value.dtype.kind in "biufc"


def _restore_array(array: Any, copy: Any) -> bool:
    if changed := not _same(array, copy):
        array[...] = copy
    return changed


def _restore_tensor(tensor: Any, memory: Any, requires_grad: bool, copy: Any) -> bool:
    """Puts a tensor back as it was, and says whether its elements or its storage had changed.

    It writes through `data`, so that a backward pass that is still to come does not find the tensor changed.
    """
    if written := not _same(memory.cpu(), copy):
        with torch.inference_mode(memory.is_inference()):
            memory.copy_(copy)
    if moved := tensor.data_ptr() != memory.data_ptr() or tensor.shape != memory.shape:
        tensor.data = memory
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad = requires_grad
    return written or moved


def _same(a: Any, b: Any) -> bool:
    """Whether two summaries are equal. A NaN equals a NaN."""
    if type(a) is not type(b) or (is_array(a) and (a.shape, a.dtype) != (b.shape, b.dtype)):
        return False
    if isinstance(a, torch.Tensor) and torch.equal(a, b):  # far quicker, but false wherever there is a NaN
        return True
    equal = (a == b) | ((a != a) & (b != b))
    return bool(equal.all() if is_array(a) else equal)


@functools.cache
def _is_library(package: str) -> bool:
    """Whether a package is installed or is in the standard library, and so is not the user's own code."""
    if (file := getattr(sys.modules.get(package), "__file__", None)) is None or package == "__main__":
        return package in sys.stdlib_module_names
    return not _INSTALLED.isdisjoint(Path(file).parts) or Path(file).is_relative_to(sysconfig.get_path("stdlib"))


def _slots(kind: type) -> list[str]:
    return [name for name, each in vars(kind).items() if isinstance(each, MemberDescriptorType)]


def _names(code: CodeType) -> Iterator[str]:
    """The globals and attributes that the code spells, in its inner functions too."""
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)
