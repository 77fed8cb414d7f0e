"""Has the module's code take a symbolic size for the plain number that it is in a call, and compute with it as one."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cgraph.compiler.importers.from_torch.tracing.steps import Steps
from cgraph.compiler.importers.from_torch.tracing.variables import Unknown

_SQRT = math.sqrt
_SEQUENCES = range, enumerate, zip, list, tuple


class Listed(Sequence[Any]):
    """Stands for the list of a tensor's values, which a trace lacks. Going through it fixes the tensor's size."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        part = self.tensor[index]
        return Listed(part) if part.ndim else part.item()


_PLAIN = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False, Listed: []}
_EMPTY: dict[type, object] = {
    range: range(0),
    enumerate: enumerate(()),
    zip: zip(),
    reversed: reversed(()),
    list: [],
    tuple: (),
}


class Disguise:
    """Shadows builtins in the given globals: `isinstance` takes a `SymInt` for an `int`, `int` keeps it, and so on.

    bare: the names to leave alone.
    used: whether any shadow has met a symbolic value.
    looping: for the classes of sequences, the forms that come first in a trace of loops.
    """

    def __init__(self, namespaces: Collection[dict[str, Any]], bare: Collection[str] = ()) -> None:
        self._namespaces, self.bare, self.used = namespaces, bare, False
        self.looping: Mapping[Any, Callable[..., Any]] = {}
        classes: dict[type, Any] = {int: _int, float: _float, range: _range}
        functions: dict[Any, Any] = {
            len: _len,
            divmod: _divmod,
            max: _extreme(max, torch.sym_max),
            min: _extreme(min, torch.sym_min),
        }
        shadows = {kind.__name__: _class_like(kind, self._or_else(own, kind)) for kind, own in classes.items()}
        shadows |= {
            kind.__name__: _class_like(kind, self._for_loops(kind, shadows.get(kind.__name__, kind)))
            for kind in _SEQUENCES
        }
        shadows |= {function.__name__: self._or_else(own, function) for function, own in functions.items()}
        shadows["isinstance"] = lambda value, kinds: isinstance(self._plain(value), kinds)
        shadows["type"] = _class_like(type, self._type)
        self._shadows = {name: shadow for name, shadow in shadows.items() if name not in bare}

    @contextlib.contextmanager
    def worn(self) -> Iterator[None]:
        """Puts the shadows in place for a while, wherever those names are not taken."""
        sqrt = self._or_else(_sqrt, _SQRT)
        with contextlib.ExitStack() as stack:
            for space in (*self._namespaces, vars(math)):
                for name in [name for name, value in space.items() if value is _SQRT]:
                    stack.callback(space.__setitem__, name, _SQRT)
                    space[name] = sqrt
            for space in self._namespaces:
                for name in self._shadows.keys() - space.keys():
                    stack.callback(space.pop, name, None)
                    space[name] = self._shadows[name]
            for kind in (torch.SymInt, torch.SymFloat):  # NumPy's functions call these methods of what is no number
                stack.enter_context(mock.patch.multiple(kind, create=True, sqrt=_sqrt, rint=_rint, astype=_astype))
            yield

    def _plain(self, value: object) -> object:
        if type(value) is Unknown:
            value.used()
        if type(value) is Steps:
            return _EMPTY[value.kind]
        self.used |= type(value) in _PLAIN
        return _PLAIN.get(type(value), value)

    def _type(self, *arguments: Any, **keywords: Any) -> Any:
        """`type`, giving a class's shadow so that `type(size) is int` holds."""
        kind = type(*map(self._plain, arguments), **keywords)
        return self._shadows.get(kind.__name__, kind) if kind.__module__ == "builtins" else kind

    def _for_loops(self, kind: type, other: Callable[..., Any]) -> Callable[..., Any]:
        """A function that tries the `looping` form of a class, and then the `other`."""

        def either(*arguments: Any, **keywords: Any) -> Any:
            result = (
                self.looping[kind](*arguments, **keywords) if arguments and kind in self.looping else NotImplemented
            )
            return other(*arguments, **keywords) if result is NotImplemented else result

        return either

    def _or_else(self, symbolic: Callable[..., Any], plain: Callable[..., Any]) -> Any:
        """A function that tries the `symbolic` form of a builtin, which may give `NotImplemented`, and then its own."""

        def either(*arguments: Any, **keywords: Any) -> Any:
            if keywords or not arguments or (result := symbolic(*arguments)) is NotImplemented:
                return plain(*arguments, **keywords)
            self.used = True
            return result

        return either


def _class_like(kind: type, call: Callable[..., Any]) -> Any:
    """The shadow of a class, which answers calls with `call`, and in all else passes for the class."""

    class Like(type):
        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            return call(*arguments, **keywords)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, kind)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, kind)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is kind

        def __hash__(cls) -> int:
            return hash(kind)

    # NumPy reads `dtype` from a class that it does not know.
    return Like(kind.__name__, () if kind is range else (kind,), {"dtype": np.dtype(kind)})


def _is_symbolic(*values: object) -> bool:
    return any(isinstance(value, torch.SymInt | torch.SymFloat) for value in values)


def _number(convert: Callable[[Any], Any]) -> Callable[..., Any]:
    """The symbolic form of `int` or `float`. The one element of a tensor may be a size too."""

    def converted(value: Any, *others: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.dtype != torch.bool:
            return convert(value.item())
        return convert(value) if _is_symbolic(value) else NotImplemented

    return converted


_int, _float = _number(torch.sym_int), _number(torch.sym_float)


def _len(value: Any) -> Any:
    if type(value) is Steps:
        return value.length
    value = value.tensor if isinstance(value, Listed) else value
    return value.shape[0] if isinstance(value, torch.Tensor) and value.shape else NotImplemented


def _divmod(a: Any, b: Any) -> Any:
    return (a // b, a % b) if _is_symbolic(a, b) else NotImplemented


def _sqrt(value: Any) -> Any:
    return torch.sym_sqrt(value) if _is_symbolic(value) else NotImplemented


def _rint(value: Any) -> Any:
    return torch.sym_float(round(value))


def _astype(value: Any, dtype: Any) -> Any:
    return {"i": torch.sym_int, "f": torch.sym_float}[np.dtype(dtype).kind](value)


def _extreme(plain: Any, symbolic: Any) -> Callable[..., Any]:
    """The symbolic form of `max` or `min`, which takes no branch."""
    bound = "min" if plain is max else "max"  # `torch.export` will swap both builtins

    def of_two(a: Any, b: Any) -> Any:
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
            return getattr(torch, f"{plain.__name__}imum")(a, b)
        if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor):
            tensor, number = (a, b) if isinstance(a, torch.Tensor) else (b, a)
            return tensor.clamp(**{bound: number})
        return symbolic(a, b) if _is_symbolic(a, b) else plain(a, b)

    def extreme(*arguments: Any) -> Any:
        if len(arguments) == 1 and isinstance(arguments[0], Listed):
            return extreme(arguments[0].tensor).item()
        if len(arguments) == 1 and isinstance(values := arguments[0], torch.Tensor) and values.ndim == 1:
            return getattr(values, plain.__name__)()
        items = list(arguments if len(arguments) > 1 else arguments[0])
        if not (_is_symbolic(*items) or any(isinstance(item, torch.Tensor) for item in items)):
            return NotImplemented if len(arguments) > 1 else plain(items)  # an iterator is now spent
        return functools.reduce(of_two, items)

    return extreme


def _range(*bounds: Any) -> Any:
    """The symbolic form of `range`, which fixes how many items there are, but not what they are."""
    if not _is_symbolic(*bounds):
        return NotImplemented
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    span, stride = (stop - start, step) if step > 0 else (start - stop, -step)
    count = 1 if statically_known_true(span == stride) else int(torch.sym_max((span + stride - 1) // stride, 0))
    return [start + k * step if k else start for k in range(count)]
