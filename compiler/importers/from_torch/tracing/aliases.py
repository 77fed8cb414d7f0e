"""Makes a write in place reach, in a trace, all the tensors that it reaches in a call.

A trace takes for a copy what may be the input itself: the result of dropout, and that of `contiguous` or `reshape`,
which copy nothing at sizes that leave the elements in order, such as a batch of 1.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch.utils import _pytree as pytree

_DROPOUTS = {f"{kind}dropout" for kind in ("", "alpha_", "feature_", "feature_alpha_")}
_DROPOUTS |= {f"dropout{rank}d" for rank in (1, 2, 3)}
WRITES = re.compile(r".*[^_]_|__(setitem|i(add|sub|mul|(true|floor)?div|mod|pow|and|or|xor))__")
_PACKING, _RESHAPING = ("contiguous", "ravel"), ("reshape", "reshape_as", "flatten")


@dataclass(frozen=True, eq=False)
class _Pair:
    """A tensor, and what the trace made of it as a copy.

    order: the axes from the outermost, if the copy was made to pack them so, and not to change the shape.
    is_dropout: whether the copy is a dropout's result, which is the source itself only in evaluation mode.
    """

    source: Any
    copy: Any
    order: list[int] | None
    is_dropout: bool = False


class Aliases(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A function mode that pairs each tensor with its doubtful copies, and repeats a write to either on the other.

    The second write takes effect only at the sizes where the two are one tensor. If nothing reads the other again, as
    is usual, it is dead code and leaves nothing in the program.
    """

    def __init__(self, keeps_dropout: bool) -> None:
        super().__init__()
        self._keeps_dropout = keeps_dropout
        self._pairs: list[_Pair] = []
        self._made: dict[int, Any] = {}  # the storages that the call has allocated, by `id`

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "").partition(".")[0]
        kwargs = kwargs or {}
        if function == torch.Tensor.data.__get__:  # which a trace cannot follow
            return args[0].detach()
        if name.removesuffix("_") in _DROPOUTS:
            given = dict(zip(("input", "p", "train"), args)) | kwargs
            if given["p"] == 0 or not given.get("train", given.get("training")):
                return self._dropout(name, given) if self._keeps_dropout else given["input"]
        if name == "einsum" and len(operands := pytree.tree_leaves(args[1:])) == 1:  # it may be a view
            with torch._C.DisableTorchFunction():
                return torch.ops.aten.einsum.default.decompose(args[0], operands)
        first = args[0] if args else kwargs.get("input")
        if name in (*_PACKING, *_RESHAPING) and args and _memory(first) is not None:
            return self._view_or_copy(lambda each: function(each, *args[1:], **kwargs), first, name, kwargs)
        result = function(*args, **kwargs)
        if (memory := _memory(result)) is not None and memory is not _memory(first):
            self._made[id(memory)] = memory
        written = first if WRITES.fullmatch(name) or kwargs.get("inplace") else kwargs.get("out")
        if written is not None:
            for tensor in pytree.tree_leaves(written):
                self._spread(_memory(tensor))
        return result

    def _view_or_copy(self, function: Callable[[Any], Any], source: Any, name: str, options: dict[str, Any]) -> Any:
        """Applies a function such as `reshape`: as a view if it gives one at all sizes, and otherwise to a copy.

        PyTorch would go by the example's sizes, and tie the trace to them.
        """
        layout = options.get("memory_format", torch.contiguous_format)
        axes = [*range(source.ndim)]
        order = axes if layout == torch.contiguous_format else [0, *axes[2:], 1]
        if _is_packed(source, order):
            return function(source)
        copy = function(source.clone(memory_format=layout))
        pair = _Pair(source, copy, order if name in _PACKING else None)
        if _always(_distance_from_a_view(pair) == 0):
            return function(source)
        return self._paired(pair)

    def _dropout(self, name: str, given: dict[str, Any]) -> Any:
        """A dropout that is off, as `cgraph::dropped`. Its result is its input, but for what training will do to it."""
        source, kind = given["input"], name.removesuffix("_")
        if not given["p"] or "alpha" in kind or not source.is_floating_point():
            return source
        spatial = {"dropout": 0, "dropout1d": 1, "dropout3d": 3}.get(kind, source.ndim - 2)
        copy = torch.ops.cgraph.dropped(source, float(given["p"]), spatial)
        if (given.get("inplace") or kind != name) and id(_memory(source)) in self._made:
            self._spread(_memory(source.copy_(copy)))
            return source
        return self._paired(_Pair(source, copy, None, is_dropout=True))

    def _paired(self, pair: _Pair) -> Any:
        """Notes a pair, and gives its copy."""
        source, copy, memory = pair.source, pair.copy, _memory(pair.source)
        self._made[id(_memory(copy))] = _memory(copy)
        # A write to the module's own tensor would make it a state, though only at a size that may never be called.
        if id(memory) in self._made or not isinstance(memory.nbytes(), int):
            # New views keep their shapes, whatever `transpose_` or the like does to the module's.
            self._pairs.append(replace(pair, source=source[...], copy=copy[...]))
        return copy

    def _spread(self, memory: Any, origin: _Pair | None = None) -> None:
        """Repeats a write to the storage `memory` on all that are paired with it, except the pair that it came from."""
        for pair in self._pairs:
            is_copy = _memory(pair.copy) is memory
            if pair is origin or not (is_copy or _memory(pair.source) is memory):
                continue
            if _always((distance := _distance_from_a_view(pair)) > 0):
                continue
            if is_copy:  # where an expanded tensor is its own copy, it repeats nothing
                once = tuple(slice(1 if _always(stride == 0) else None) for stride in pair.source.stride())
                written, other = pair.copy.view(pair.source.shape)[once], pair.source[once]
            else:
                written = pair.source.clone(memory_format=torch.contiguous_format).view(pair.copy.shape)
                other = pair.copy
            written = torch.ops.cgraph.through_dropout(written) if pair.is_dropout else written
            shared = torch.full((), distance, dtype=torch.int64, device=other.device) == 0
            self._spread(_memory(other.copy_(torch.where(shared, written, other))), pair)


def _memory(value: Any) -> Any:
    """The storage that a tensor shares with its views, or `None` for anything else."""
    return value.untyped_storage() if isinstance(value, torch.Tensor) and value.layout == torch.strided else None


def _always(test: Any) -> bool:
    """Whether a test of sizes holds at every size.

    Unlike `statically_known_true`, it does not count on what PyTorch has assumed, which a program may not check.
    """
    return test if isinstance(test, bool) else bool(test.node.expr == sympy.true)


def _is_packed(tensor: Any, order: list[int]) -> bool:
    """Whether, at every size, the tensor is dense in memory with its axes in that `order` from the outermost."""
    sizes, strides = [tensor.shape[axis] for axis in order], [tensor.stride(axis) for axis in order]
    return all(_always(stride == math.prod(sizes[axis + 1 :])) for axis, stride in enumerate(strides))


def _distance_from_a_view(pair: _Pair) -> Any:
    """A size that is 0 just where PyTorch would not copy, and positive elsewhere.

    That is where, leaving out the axes of size 1, each axis runs on from the next, or the new shape parts them too.
    """
    order = pair.order or range(pair.source.ndim)
    sizes, strides = [pair.source.shape[axis] for axis in order], [pair.source.stride(axis) for axis in order]
    ends = [] if pair.order else [math.prod(pair.copy.shape[: axis + 1]) for axis in range(pair.copy.ndim)]
    spans = [size * stride for size, stride in zip(sizes, strides)]
    if pair.order:  # packed elements are also neighbours, as if a last axis spanned one of them
        sizes, spans = [*sizes, 2], [*spans, 1]
    distance = 0
    for outer, inner in itertools.combinations(range(len(sizes)), 2):
        equalities = [(sizes[outer], 1), (sizes[inner], 1), (strides[outer], spans[inner])]
        equalities += [(math.prod(sizes[: outer + 1]), end) for end in ends]
        between = sizes[outer + 1 : inner]
        if any(_always(a == b) for a, b in equalities) or any(_always(n > 1) for n in between):
            continue
        excuses = [torch.sym_max(a - b, b - a) for a, b in equalities if not _always(a != b)]
        excuses += [torch.sym_max(2 - size, 0) for size in between if not isinstance(size, int)]
        distance += functools.reduce(torch.sym_min, excuses or [1])
    return distance
