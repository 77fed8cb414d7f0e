"""Stands in for a sequence that a loop may go over or fill, and whose length may be symbolic."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Protocol

import torch

from cgraph.compiler.importers.refusals import expect, refusal


@dataclass(frozen=True, eq=False)
class Run:
    """Neighbours in a sequence.

    at: gives one of them by its position, which may be symbolic.
    stack: gives all of them along a first axis, if they are tensors.
    items: all of them, if they are there already.
    """

    count: Any
    at: Callable[[Any], Any]
    stack: Callable[[], Any] | None = None
    items: Sequence[Any] | None = None

    def reversed(self) -> "Run":
        stack = self.stack
        flipped = stack and (lambda: stack().flip(0))
        return Run(self.count, lambda k: self.at(self.count - 1 - k), flipped, self.items and self.items[::-1])

    def spelt_out(self) -> Sequence[Any]:
        """Each item by itself, which fixes how many there are."""
        return [*map(self.at, range(self.count))] if self.items is None else self.items


def run_of(tensor: Any, dim: int = 0, items: Sequence[Any] | None = None) -> Run:
    """The slices of a tensor along an axis."""
    return Run(tensor.shape[dim], functools.partial(tensor.select, dim), lambda: tensor.movedim(dim, 0), items)


class Looper(Protocol):
    """What a trace does with `Steps`."""

    def over(self, steps: "Steps") -> Iterator[Any]:
        """The items, for whatever has asked for an iterator."""

    def holds(self, test: Any) -> bool:
        """The outcome of a test of sizes, which the trace then assumes."""

    def outdated(self) -> NoReturn:
        """Raises an exception, since an iterator's list has been changed."""

    def has_step(self, number: Any) -> bool:
        """Whether a number follows from that of a step."""


class _Elements:
    """The one element that `Steps` has as a `list`. PyTorch takes it for a tensor, and shows the call to the trace."""

    @classmethod
    def __torch_function__(cls, *call: Any, **keywords: Any) -> Any:
        raise refusal("it hides a loop's results from the trace")


class Steps(list[Any]):
    """A `range`, a list, the slices of a tensor or the like. Whatever it has no rule for fixes its length.

    parts: its items, and `Run`s of them.
    kind: the class that it stands for. One that is an iterator can be gone through only once.
    """

    def __init__(self, looper: Looper, parts: Sequence[Any], kind: Any) -> None:
        super().__init__([_Elements()])
        self.looper, self.parts, self.kind = looper, [*parts], kind
        self._is_spent = False

    @property
    def length(self) -> Any:
        return sum(each.count if type(each) is Run else 1 for each in self.parts)

    @property
    def run(self) -> Run | None:
        """Its only part, if that is a `Run`."""
        return self.parts[0] if len(self.parts) == 1 and type(self.parts[0]) is Run else None

    def taken(self) -> list[Any]:
        """Its parts, for something that goes through them. An iterator cannot be used after that."""
        self._expect_unspent()
        self._is_spent = issubclass(self.kind, Iterator)
        return self.parts

    def followed(self) -> Run:
        """Its only part, for an iterator. That of a list would show any change that is made to the list meanwhile."""
        run: Run = self.taken()[0]

        def at(position: Any) -> Any:
            if len(self.parts) != 1 or self.parts[0] is not run:
                self.looper.outdated()
            return run.at(position)

        return replace(run, at=at)

    def _expect_unspent(self) -> None:
        expect(not self._is_spent, "it uses an iterator that a loop has taken from", "make the iterator anew")

    def spelt_out(self) -> list[Any]:
        """Each item by itself, which fixes how many there are."""
        self._expect_unspent()
        return [item for each in self.parts for item in (each.spelt_out() if type(each) is Run else [each])]

    def settled(self) -> list[Any]:
        """Its `parts`, once each is an item, so that they can be changed as those of a list are."""
        if Run in map(type, self.parts):
            self.parts = self.spelt_out()
        return self.parts

    def joined(self, dim: int, is_stacked: bool) -> Any:
        """What `torch.stack` or else `torch.cat` gives, or `None` if that needs each item by itself."""
        pieces = []
        for each in self.parts:
            if type(each) is Run and each.stack and each.items is None:
                stack = each.stack()
            elif torch.is_tensor(each):
                stack = each.unsqueeze(0)
            else:
                return None
            axis = dim + stack.ndim - (not is_stacked) if dim < 0 else dim
            moved = stack.movedim(0, axis).clone(memory_format=torch.contiguous_format)
            pieces.append(moved if is_stacked else moved.flatten(axis, axis + 1))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)

    def __iter__(self) -> Iterator[Any]:
        return self.looper.over(self)

    def __next__(self) -> Any:
        if not issubclass(self.kind, Iterator):
            raise TypeError(f"'{self.kind.__name__}' object is not an iterator")
        if not self.settled():
            raise StopIteration
        return self.parts.pop(0)

    def __len__(self) -> int:
        return int(self.length)

    def __bool__(self) -> bool:
        return issubclass(self.kind, Iterator) or self.looper.holds(self.length > 0)

    def __repr__(self) -> str:
        return repr(self.spelt_out())

    def __reversed__(self) -> Any:
        return Steps(self.looper, [self.followed().reversed()] if self.run else self[::-1].parts, reversed)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._slice(index)
        if type(index) is int and -len(self.parts) <= index < len(self.parts):
            passed = self.parts[:index] if index >= 0 else self.parts[index:][1:]
            if Run not in map(type, passed) and type(self.parts[index]) is not Run:
                return self.parts[index]
        runs = [each for each in self.parts if type(each) is Run]
        if (
            len(runs) == 1
            and isinstance(index, int | torch.SymInt)
            and (self.looper.has_step(index) or not runs[0].items)
        ):
            (run,), first = runs, [*map(type, self.parts)].index(Run)
            if self.looper.has_step(index):  # a tensor takes a negative index too, and a call checks it
                if run.stack and self.run:
                    return run.stack().select(0, index)
                if self.looper.has_step(self.length) and self.looper.holds(index == self.length - 1):
                    return self[-1]
            position = (index + self.length if self.looper.holds(index < 0) else index) - first
            if self.looper.holds(position >= 0) and self.looper.holds(position < run.count):
                return run.at(position)
        return self.spelt_out()[index]

    def _slice(self, index: slice) -> Any:
        if any(type(each) not in (int, type(None)) for each in (index.start, index.stop, index.step)):
            return self._as_kind(self.spelt_out()[index])
        if index == slice(None, None, -1):
            return self._as_kind([each.reversed() if type(each) is Run else each for each in self.parts[::-1]])
        start, stop = index.start or 0, -(index.stop or 0)
        dropped = [*self.parts[:start], *self.parts[len(self.parts) - stop :]]
        trims = index.step is None and index.stop != 0 and min(start, stop) >= 0 and start + stop < len(self.parts)
        return self._as_kind(self.parts[index] if trims and Run not in map(type, dropped) else self.spelt_out()[index])

    def _as_kind(self, parts: Sequence[Any]) -> "Steps":
        return Steps(self.looper, parts, self.kind)

    def append(self, item: Any) -> None:
        self.parts.append(item)

    def insert(self, index: Any, item: Any) -> None:
        (self.parts if type(index) is int and index == 0 else self.settled()).insert(index, item)

    def extend(self, items: Any) -> None:
        self.parts += items.taken() if isinstance(items, Steps) else items

    def reverse(self) -> None:
        self.parts[:] = self[::-1].parts

    def copy(self) -> Any:
        return self._as_kind(self.parts)

    def __iadd__(self, items: Any) -> Any:
        result = self if self.kind is list else self.copy()
        result.extend(items)
        return result

    def __add__(self, items: Any) -> Any:
        return self.copy().__iadd__(items) if isinstance(items, list | tuple) else NotImplemented

    def __radd__(self, items: Any) -> Any:
        return self._as_kind([*items, *self.parts]) if isinstance(items, list | tuple) else NotImplemented


def _spelling_out(name: str) -> Callable[..., Any]:
    """A method of `list`, for all the items by themselves."""

    def method(self: Steps, *arguments: Any, **keywords: Any) -> Any:
        items = self.settled() if self.kind is list else tuple(self.spelt_out())
        plain = (each.spelt_out() if isinstance(each, Steps) else each for each in arguments)
        return operator.methodcaller(name, *plain, **keywords)(items)

    return method


for _name in vars(list).keys() - vars(Steps).keys() - {"__new__", "__getattribute__", "__class_getitem__", "__hash__"}:
    setattr(Steps, _name, _spelling_out(_name))
