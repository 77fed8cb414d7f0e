"""Tells which memory the nodes of a trace use, and which they write to in place."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental import proxy_tensor
from torch.utils import _pytree as pytree

from cgraph.compiler.importers.from_torch.node import name_of


def node_of(tensor: Any) -> Any:
    """The node that gives a tensor, or `None` for a real one that the trace has not met."""
    slot = proxy_tensor.get_proxy_slot(tensor, proxy_tensor.get_proxy_mode().tracer, None)
    return slot and slot.proxy.node


def is_tensor(node: Any) -> bool:
    return isinstance(node, torch.fx.Node) and bool(memories(node))


def memories(node: Any) -> set[int]:
    """The `id` of the storage of each tensor that a node gives."""
    return {_storage(each) for each in pytree.tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor)}


def written_by(node: Any) -> set[int]:
    """The storages that a node writes to."""
    if not (hasattr(node.target, "_schema") and node.target._schema.is_mutable) or name_of(node.target) == "detach_":
        return set()
    parameters = node.target._schema.arguments
    given = dict(zip((each.name for each in parameters), node.args)) | node.kwargs
    targets = pytree.tree_leaves([given.get(each.name) for each in parameters if each.is_write])
    return set().union(*map(memories, filter(is_tensor, targets)))


@dataclass(frozen=True)
class _Loan:
    """The nodes that stand for a loop's tensor, though they do not share its memory as the tensor does.

    result: the one that stands for it after the loop.
    shared: the storages from before the step that the tensor may be a view of.
    is_whole: whether a step makes it afresh, packed, and with a storage that has nothing else.
    made: the storage that it has in the step.
    """

    placeholder: Any
    result: Any
    shared: set[int]
    is_whole: bool
    made: int

    def is_used(self, results: Collection[Any]) -> bool:
        """Whether anything but its loop reads it, given the nodes of the module's `results`."""
        users = (user for node in (self.placeholder, self.result) for user in node.users)
        return self.result in results or any(each is not self.result.args[0] for each in users)


@dataclass(frozen=True)
class Borrowing:
    """The `loans` of a loop, and the `memory` from its last step on."""

    memory: "Memory"
    loans: Sequence[_Loan]

    def is_safe(self, results: Collection[Any]) -> bool:
        """Whether each write in place since that step began has reached all that it reaches in a call."""
        written, used = self.memory.written(), [each for each in self.loans if each.is_used(results)]
        for loan in used:
            is_alone = loan.is_whole and [each.made for each in used].count(loan.made) == 1
            if loan.shared & written or (memories(loan.result) & written and not is_alone):
                return False
        return True


class Memory:
    """Watches the writes in place from this point of the trace on."""

    def __init__(self) -> None:
        self._graph = proxy_tensor.get_proxy_mode().tracer.graph
        self._last = next(iter(reversed(self._graph.nodes)))

    def written(self) -> set[int]:
        return set().union(*map(written_by, self._later()))

    def written_among(self, tensors: Iterable[Any]) -> list[Any]:
        """For each storage of the tensors that has been written to, the one tensor that they are all views of."""
        written = self.written()
        bases = (
            each if each._base is None else each._base for each in tensors if written and _storage(each) in written
        )
        found = {id(each): each for each in bases}.values()
        storages = [*map(_storage, found)]
        return [each for each in found if storages.count(_storage(each)) == 1 and self._is_first(each)]

    def writes_only(self, tensors: Iterable[Any]) -> bool:
        """Whether, of the memory that was there before, only that of these tensors has been written to."""
        written = self.written().difference(map(_storage, tensors))
        return not (written and written & self._old())

    def borrowing(self, tensors: Sequence[Sequence[Any]]) -> Borrowing:
        """Takes for each of a loop's tensors its first value, its next, its placeholder and its last value."""
        old = self._old()
        placeholders = {_storage(each[2]) for each in tensors}
        loans = []
        for first, after, placeholder, result in tensors:
            made = _storage(after)
            # One that is handed on may be any of the others.
            sources = [each for row in tensors for each in row[:2]] if made in placeholders else [first, after]
            is_whole = all(each._base is None and is_packed(each) for each in (first, after)) and made not in old
            shared = old.intersection(map(_storage, sources))
            loans.append(_Loan(node_of(placeholder), node_of(result), shared, is_whole, made))
        return Borrowing(self, loans)

    def _later(self) -> Iterator[Any]:
        return itertools.takewhile(lambda node: node is not self._last, reversed(self._graph.nodes))

    def _old(self) -> set[int]:
        return set().union(*(memories(node) for node in self._graph.nodes if node <= self._last))

    def _is_first(self, tensor: Any) -> bool:
        """Whether a tensor has all of its storage, as the one that was made with it does. `detach` hides a view."""
        made = next(node.meta["val"] for node in self._graph.nodes if _storage(tensor) in memories(node))
        return torch.is_tensor(made) and str(made.shape) == str(tensor.shape)


def _storage(tensor: Any) -> int:
    return id(tensor.untyped_storage())


def is_packed(tensor: Any) -> bool:
    return bool(torch._prims_common.is_contiguous_or_false(tensor))
