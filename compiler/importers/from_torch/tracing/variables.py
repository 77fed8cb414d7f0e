"""Finds every variable that the body of a loop can read or change, and gives them other values."""

import copyreg
import ctypes
import functools
import io
import pickle
import re
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from torch._subclasses import FakeTensor

from cgraph.compiler.importers.from_torch.snapshots import Snapshot, Variable
from cgraph.compiler.importers.from_torch.tracing.bytecode import reads_strides, sees_unbound, tests_identity
from cgraph.compiler.importers.from_torch.tracing.steps import Steps

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_OF_FAKES = {*FakeTensor.__annotations__, *dir(FakeTensor)}
_OPERATORS = "add sub mul truediv floordiv mod divmod pow matmul and or xor lshift rshift"
_USES = "bool int float complex index round hash len iter call contains getitem setitem str repr format array getattr"
_USES += " eq ne lt le gt ge neg pos abs invert trunc floor ceil next enter"


class Unknown:
    """Stands for a value that differs from step to step. Any use of it calls `used`, which raises an exception."""

    def __init__(self, kind: type, used: Callable[[], NoReturn]) -> None:
        self.kind, self.used = kind, used

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind


for _name in (*_USES.split(), *_OPERATORS.split(), *(f"r{each}" for each in _OPERATORS.split())):
    setattr(Unknown, f"__{_name}__", lambda self, *arguments, **keywords: self.used())


def spelt(path: str) -> str:
    """A variable as its user would spell it."""
    return re.sub(r"^\d+:", "", path).replace("module.root.", "self.")


def is_tensor(value: Any) -> bool:
    """Whether a value is a tensor, and not an `Unknown` that passes for one."""
    return issubclass(type(value), torch.Tensor)


def _is_leaf(value: Any) -> bool:
    return type(value) in (Unknown, Steps) or is_tensor(value)


class Variables(Snapshot):
    """The state of a module, with the locals of some `frames` of its call. It copies no tensor.

    A variable's summary is equal at two moments only if the code cannot tell them apart, the variables in it aside.

    locals: the paths of the first frame's own.
    lists: for each list or tuple, its items.
    opaque: the paths of the objects, such as generators, whose state cannot be seen.
    """

    def __init__(self, module: Any, frames: Sequence[FrameType], kept: Mapping[int, str] | None = None) -> None:
        self._module, self._frames, self._is_first = module, frames, kept is None
        self._names = dict(kept or {})  # of objects, by `id`
        self.locals = set(frames[0].f_locals)
        self.lists: dict[str, list[Any]] = {}
        self.opaque: list[str] = []
        super().__init__(module)

    def later(self) -> "Variables":
        """The variables as they are now. Those of an object that is still in its place keep their paths.

        So it changes nothing if a step gives a second name to a layer.
        """
        kept, held = self._names, {id(each.value) for each in self.variables.values()}
        while True:
            now = Variables(self._module, self._frames, kept)
            common = self.variables.keys() & now.variables.keys()
            pairs = ((self.variables[path].value, now.variables[path].value) for path in common)
            placed = {id(old) for old, new in pairs if old is new}
            if not (moved := (held & kept.keys() & now._seen.keys()) - placed):
                return now
            kept = {key: name for key, name in kept.items() if key not in moved}

    def is_container(self, value: Any) -> bool:
        """Whether the variables in an object are recorded."""
        if _is_leaf(value):
            return False
        kinds = dict, list, deque, set, tuple, FunctionType, torch.nn.Module, SimpleNamespace
        return isinstance(value, kinds) or self._is_own(type(value).__module__)

    def tells_tensors_apart(self) -> bool:
        """Whether any of the code may ask if two tensors are one object, as a dictionary does of its keys."""
        return bool(self.tensor_keys()) or any(tests_identity(*each) for each in self._codes())

    def tells_layouts_apart(self) -> bool:
        """Whether any of the code may ask how a tensor lies in memory."""
        return any(reads_strides(code) for code, _ in self._codes())

    def _codes(self) -> list[tuple[CodeType, dict[str, Any]]]:
        """The code of each of the module's own functions, with its globals."""
        functions = (each for each in self._seen.values() if type(each) is FunctionType)
        codes = [(each.__code__, each.__globals__) for each in functions if id(each.__globals__) in self.namespaces]
        return [*codes, *((each.f_code, each.f_globals) for each in self._frames)]

    def tensor_keys(self) -> list[Any]:
        """The tensors that are keys of dictionaries or members of sets."""
        holders = (each for each in self._seen.values() if issubclass(type(each), dict | set | frozenset))
        return [key for each in holders for key in each if is_tensor(key)]

    def unread_since(self, earlier: "Variables") -> set[str]:
        """The locals that are new since then, unless the code could tell that they were not there."""
        return set() if sees_unbound(self._frames[0].f_code) else self.locals - earlier.locals

    def _enter(self, path: str, value: Any) -> None:
        if not path:  # the module is the first
            for depth, frame in enumerate(self._frames):
                self._globals(frame.f_globals, (), {*frame.f_code.co_names})
                for name, each in [*frame.f_locals.items()]:
                    self._note(f"0{depth}:{name}" if depth else name, each, functools.partial(_assign, frame, name))
        if not _is_leaf(value):
            super()._enter(self._name(path or "module", value), value)

    def _name(self, path: str, value: Any) -> str:
        """The path that an object's variables begin with, given a `path` that leads to it."""
        return self._names.setdefault(id(value), f"{len(self._names)}:{spelt(path)}" if self._is_first else path)

    def _title(self, path: str, owner: Any, name: str) -> str:
        return path or f"{id(owner)}:{name}"

    def _note(self, path: str, value: Any, assign: Callable[[Any], None] | None) -> None:
        while path in self.variables and self.variables[path].value is not value:  # as in a `partial`
            path += "'"
        self.variables[path] = Variable(value, (type(value), self._summary(path, value)), assign)
        if type(value) is Steps:
            self.lists[path] = [*value.parts]
        elif type(value) in (list, tuple):
            self.lists[path] = [*value]
        for key in vars(value).keys() - _OF_FAKES if is_tensor(value) else ():
            if not key.startswith("_"):  # the module has given it this attribute
                self._note_attribute(f"{path}.{key}", vars(value)[key])
        if _is_leaf(value):
            return
        if not isinstance(value, tuple):
            self._waiting.append((path, value))
            return
        items = [*value]

        def assign_item(place: int, item: Any) -> None:
            assert assign
            items[place] = item
            assign(getattr(value, "_make", type(value))(items))

        for place, item in enumerate(value):
            self._note(f"{path}[{place}]", item, assign and functools.partial(assign_item, place))

    def _note_attribute(self, path: str, value: Any) -> None:
        """Records an attribute of a tensor. If that is a tensor too, its own attributes might lead back."""
        if is_tensor(value):
            self.variables[path] = Variable(value, id(value), None)
        else:
            self._note(path, value, None)

    def _summary(self, path: str, value: Any) -> object:
        if type(value) is Unknown or isinstance(value, torch.Tensor | type | ModuleType):
            return id(value)
        if type(value) is Steps:
            return id(value), *map(id, value.parts)
        if isinstance(value, SYMBOLIC):
            return value.node._expr
        if isinstance(value, int | float | str | np.generic | None):
            return repr(value)
        if isinstance(value, tuple):
            return len(value)
        if self.is_container(value):
            size = len(value) if isinstance(value, list | deque | set | dict) else None
            order = [key for key in value if type(key) in (int, str)] if isinstance(value, dict) else None
            return self._name(path, value), size, order, type(value) is FunctionType and value.__code__
        pickler = _Pickler(file := io.BytesIO())
        try:
            with warnings.catch_warnings(action="ignore"):
                pickler.dump(value)
        except Exception:  # it has run a library's code
            pickler.is_complete = False
        self.opaque += [] if pickler.is_complete else [path]
        return file.getvalue()


class _Pickler(pickle.Pickler):
    """Writes the state of a library's object, with an `id` for what has a summary of its own, or is a lock or the like.

    is_complete: whether that is all of its state that a step could change and tell.
    """

    is_complete = True

    def persistent_id(self, value: Any) -> int | None:
        if _is_leaf(value) or isinstance(value, (torch.nn.Module, FunctionType, type, ModuleType, *SYMBOLIC)):
            return id(value)
        if type(value) is object:  # a sentinel, which has nothing else
            return id(value)
        if type(value) in (int, float, str, bytes, tuple, list, dict):
            return None
        try:
            copyreg.dispatch_table.get(type(value), lambda each: each.__reduce_ex__(pickle.DEFAULT_PROTOCOL))(value)
        except Exception:
            self.is_complete &= not isinstance(value, Iterator) or isinstance(value, io.IOBase)
            return id(value)
        return None


def _assign(frame: FrameType, name: str, value: Any) -> None:
    """Assigns to a local of a function that is running, as a debugger does."""
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
