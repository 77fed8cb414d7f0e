"""Traces a `PackedSequence` as a padded batch with lengths. `converters/packing.py` has the operators for that.

Its `data` is still the real elements, in PyTorch's order, but is left out wherever only recurrent layers read it.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch.nn.utils import rnn
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakTensorKeyDictionary

from cgraph.compiler.importers.from_torch.node import name_of
from cgraph.compiler.importers.from_torch.opaque import STAND_INS
from cgraph.compiler.importers.from_torch.tracing.disguise import Disguise, Listed
from cgraph.compiler.importers.refusals import expect, refusal

_RECURRENT = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu
_COPIES = ("alias", "clone", "contiguous", "to", "_to_copy")
_HELP = "take the padded batch and its lengths as arguments, and call `pack_padded_sequence` in `forward`"
_ops = torch.ops.cgraph


@dataclass(frozen=True)
class _Batch:
    """What a sequence was packed from.

    steps: the padded size of the time axis.
    order, inverse: its rows from the longest to the shortest, and the way back, unless they came sorted.
    """

    lengths: Any
    steps: Any
    order: Any
    inverse: Any


class Packing(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A function mode that stands in for packing, for unpacking and for recurrent layers on packed data."""

    def __init__(self) -> None:
        super().__init__()
        self._batches = WeakTensorKeyDictionary()  # by a sequence's `batch_sizes`
        self._stand_ins = {rnn.pack_padded_sequence: self._pack, rnn.pad_packed_sequence: self._pad}

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """Enters the mode, and shows it the two functions that PyTorch shows to no mode."""
        with contextlib.ExitStack() as stack:
            for function in self._stand_ins:
                stack.enter_context(_overridable(function))
            stack.enter_context(Disguise([vars(torch.nn.modules.rnn)]).worn())  # it takes `int` of the batch size
            stack.enter_context(self)
            yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _RECURRENT and len(args) > 4 and not isinstance(args[3], bool):
            return self._recurrent(function, *args)
        if function is torch.Tensor.__getitem__ and args[0] in self._batches and type(args[1]) is int and not args[1]:
            return torch.scalar_tensor(self._batches[args[0]].lengths.shape[0], dtype=torch.int64)
        return self._stand_ins.get(function, function)(*args, **(kwargs or {}))

    def _pack(self, input: Any, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True) -> Any:
        if isinstance(lengths, Listed):
            lengths = lengths.tensor
        elif isinstance(lengths, list | tuple) and any(isinstance(n, torch.SymInt | torch.Tensor) for n in lengths):
            lengths = torch.stack([n if isinstance(n, torch.Tensor) else torch.full((), n) for n in lengths])
        lengths = torch.as_tensor(lengths).to(torch.int64, copy=True)
        padded = input.transpose(0, 1) if batch_first else input
        torch._check(padded.shape[1] == lengths.shape[0])
        order, inverse = (None, None) if enforce_sorted else _ops.order(lengths.to(input.device))
        batch_sizes = _ops.batch_sizes(lengths)
        self._batches[batch_sizes] = _Batch(lengths, padded.shape[0], order, inverse)
        return rnn.PackedSequence(_ops.pack(padded, lengths), batch_sizes, order, inverse)

    def _pad(self, sequence: Any, batch_first: bool = False, padding_value: float = 0, total_length: Any = None) -> Any:
        batch = self._batch(sequence.batch_sizes)
        padded = _ops.unpack(sequence.data, batch.lengths, batch.steps)
        padded, lengths = _ops.repad(padded, batch.lengths, total_length, padding_value), batch.lengths.clone()
        if (inverse := sequence.unsorted_indices) is not batch.inverse:
            padded = _in_order(_in_order(padded, 1, batch.order), 1, inverse)
            lengths = _in_order(_in_order(lengths.to(padded.device), 0, batch.order), 0, inverse).cpu()
        padded = padded.transpose(0, 1) if batch_first else padded
        return padded if inverse is None else padded.clone(memory_format=torch.contiguous_format), lengths

    def _recurrent(self, function: Any, data: Any, batch_sizes: Any, states: Any, *options: Any) -> Any:
        """A layer on packed data. Its states have their rows from the longest to the shortest."""
        batch = self._batch(batch_sizes)
        states = pytree.tree_map(lambda state: _in_order(state, 1, batch.inverse), states)
        padded = _ops.unpack(data, batch.lengths, batch.steps)
        output, *finals = STAND_INS[function](padded, states, *options, False, lengths=batch.lengths)
        return _ops.pack(output, batch.lengths), *(_in_order(state, 1, batch.order) for state in finals)

    def _batch(self, batch_sizes: Any) -> _Batch:
        if batch_sizes not in self._batches:
            raise refusal("it uses a `PackedSequence` that it did not pack", _HELP)
        batch: _Batch = self._batches[batch_sizes]
        return batch


def expect_unpacked(arguments: Any) -> None:
    """Refuses a call whose arguments hold a `PackedSequence`, since a trace could not tell its batch size."""
    parts = pytree.tree_leaves(arguments, is_leaf=lambda part: isinstance(part, rnn.PackedSequence))
    expect(not any(isinstance(part, rnn.PackedSequence) for part in parts), "it is given a `PackedSequence`", _HELP)


def skip_round_trips(graph: Any) -> None:
    """Has an exported graph pass over data that is packed only to be unpacked, and rows sorted only to be put back."""
    for node in [*graph.nodes]:
        if name_of(node.target) not in ("unpack", "index_select"):
            continue
        between, inner = [], _uncopied(node.args[0])
        while _is_by_element(inner):
            between.append(inner)
            inner = _uncopied(inner.args[0])
        if _undoes(node, inner):
            result = inner.args[0]
            for each in reversed(between):
                with graph.inserting_before(node):
                    result = graph.call_function(each.target, (result, *each.args[1:]))
                result.meta = dict(node.meta)
            node.replace_all_uses_with(result)


def _is_by_element(node: Any) -> bool:
    """Whether a node matters only in training, and may as well take the elements in any other order."""
    return name_of(node.target) == "detach" or (name_of(node.target) == "dropped" and not node.args[2])


def _undoes(node: Any, inner: Any) -> bool:
    kinds = name_of(node.target), name_of(inner.target)
    if kinds == ("unpack", "pack"):
        return node.args[1] is inner.args[1]
    if kinds != ("index_select", "index_select") or node.args[1] != inner.args[1]:
        return False
    first, second = (each.args[2].args for each in (inner, node))  # each picks a result of `order`
    return len(first) == len(second) == 2 and first == (second[0], second[1] == 0) and _is_order(first[0])


def _is_order(node: Any) -> bool:
    return name_of(getattr(node, "target", None)) == "order"


def _uncopied(node: Any) -> Any:
    while name_of(node.target) in _COPIES and node.meta["val"].dtype == node.args[0].meta["val"].dtype:
        node = node.args[0]
    return node


def _in_order(tensor: Any, dim: int, order: Any) -> Any:
    return tensor if order is None else tensor.index_select(dim, order)


@contextlib.contextmanager
def _overridable(function: Any) -> Iterator[None]:
    """Shows a Python function to function modes for a while. It swaps the code, to reach every name for it."""

    def forwarding(*args: Any, shown: Any, original: Any, **kwargs: Any) -> Any:
        if torch._C._is_torch_function_mode_enabled():
            return torch.overrides.handle_torch_function(shown, (), *args, **kwargs)
        return original(*args, **kwargs)

    original = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    function.__kwdefaults__, function.__code__ = {"shown": function, "original": original}, forwarding.__code__
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = original.__code__, None
