"""The gradients of convolutions and pooling."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cgraph.compiler.gradients.pullback import Shares, Work, rule
from cgraph.compiler.gradients.terms import Term
from cgraph.compiler.ir.sizes import Shape, Size, all_fixed, fixed
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import DType, TensorType
from cgraph.compiler.ops.convolution import Convolution
from cgraph.compiler.ops.filter_gradient import FilterGradient
from cgraph.compiler.ops.filters import Filtering
from cgraph.compiler.ops.padding import Pad
from cgraph.compiler.ops.pooling import AveragePool, MaxPool, Pool
from cgraph.compiler.ops.transposed import TransposedConvolution
from cgraph.compiler.ops.windows import Window

_FEW_TAPS = 9


def _taps(x: Term, windows: Sequence[Window], counts: Shape, fill: float = 0) -> Term:
    """What windows read at so many positions along the last axes, as `[..., *counts, *kernel]`."""
    first = x.rank - len(windows)
    for axis, (window, count) in enumerate(zip(windows, counts), first):
        x = x.shifted(axis, window.before, (count - 1) * window.stride + window.reach, fill)
    for axis, window in enumerate(windows, first):
        x = x.unfold(axis, window.reach, window.stride)
        x = x.slice(-1, step=window.dilation) if window.dilation > 1 else x
    return x.reshape((*x.shape[:first], *counts, *x.shape[first + len(windows) :]))


@rule(MaxPool)
def _max_pool(work: Work, op: MaxPool, g: Term) -> Shares:
    def taps() -> Term:
        return _taps(work[op.input], op.windows, g.shape[op.leading :], -math.inf)

    chosen, rank = _first_largest(taps(), g.rank), len(op.kernel_size)
    if any(op.padding):  # where all of a window is -inf, its first tap may be padding
        is_real = g.filled(TensorType(DType.I32, op.input.shape[op.leading :]), 1)
        chosen = chosen.maximum(_first_largest(_taps(is_real, op.windows, g.shape[op.leading :]), rank))
    numbers = g.call("arange", math.prod(op.kernel_size), dtype=DType.I32).reshape(op.kernel_size)
    spread = (*g.shape, *[1] * rank)
    return work.through([op.input], taps, chosen.reshape(spread).eq(numbers).where(g.reshape(spread), 0))


def _first_largest(taps: Term, rank: int) -> Term:
    """The `argmax` over all axes but the first `rank`. Of a few taps it is pointwise, and so needs no copy of them."""
    shape, kernel = taps.shape[:rank], all_fixed(taps.shape[rank:])
    if not 1 < math.prod(kernel) <= _FEW_TAPS:
        return taps.reshape((*shape, math.prod(kernel))).argmax(-1).to(DType.I32)

    def tap(place: tuple[int, ...]) -> Term:
        return functools.reduce(lambda part, k: part.select(rank, k), place, taps)

    (largest, *others), chosen = map(tap, np.ndindex(kernel)), taps.filled(TensorType(DType.I32, ()))
    for number, each in enumerate(others, 1):
        stays = (each <= largest) | largest.ne(largest)
        chosen, largest = stays.where(chosen, number), stays.where(largest, each)
    return chosen


@rule(AveragePool)
def _average_pool(work: Work, op: AveragePool, g: Term) -> Shares:
    spread = (g / _divisors(g, op)).reshape((*g.shape, *[1] * len(op.kernel_size)))
    cotangent = spread.broadcast((*g.shape, *op.kernel_size))
    return work.through([op.input], lambda: _taps(work[op.input], op.windows, g.shape[op.leading :]), cotangent)


def _divisors(g: Term, op: AveragePool) -> Term | int:
    """What each window's sum is divided by. If they differ, they are read off the pooling of ones."""
    if all(op.margin(axis) is None for axis in range(op.leading, g.rank)):
        return op.whole_window()[1]
    ones = g.filled(TensorType(g.dtype.compute_type, (*[1] * op.leading, *op.input.shape[op.leading :])), 1).value
    means: Pool = replace(op, input=ones)
    return g.emit(replace(op, input=ones, divisor_override=1)) / g.emit(means)


@rule(Convolution)
def _convolution(work: Work, op: Convolution, g: Term) -> Shares:
    if op.padding_mode != "zeros":

        def spelt_out() -> Term:
            padding = op.explicit_padding(op.input.shape)
            amounts = tuple(amount for pair in reversed(padding.amounts) for amount in pair)
            padded = work.builder.emit(Pad(op.input, amounts, padding.mode, 0.0))
            return g.emit(replace(op, input=padded, padding=((0, 0),) * len(op.kernel), padding_mode="zeros"))

        return work.through([*dict.fromkeys(op.operands)], spelt_out, g)
    return _filtering(work, op, g)


@rule(TransposedConvolution)
def _filtering(work: Work, op: Filtering, g: Term) -> Shares:
    x = work[op.input]
    yield op.input, _opposite(op, g)
    if work.unused:  # by a count of the cotangents that each element meets, since an engine may round a zero
        ones = g.filled(TensorType(g.dtype, (1, 1, *op.kernel)), 1).value
        met = _opposite(replace(op, weight=ones, groups=1, algorithm="auto"), g.abs().summed([1]).ne(0).to(g.dtype))
        x = (met > 0.5).where(x, 0)
    yield op.weight, _of_filters(op, x, g)
    if op.bias:
        yield op.bias, g.summed(axis for axis in range(g.rank) if axis != 1)


@rule(FilterGradient)
def _filter_gradient(work: Work, op: FilterGradient, g: Term) -> Shares:
    """It is linear in each operand, so their gradients are convolutions with `g` for a weight."""
    x, signal = (work.needed(work[each], g, range(g.rank)) for each in op.operands)
    convolution = replace(op.convolution, input=x.value, weight=g.value)
    yield op.input, _opposite(convolution, signal)
    yield op.grad_output, g.emit(convolution)


def _of_filters(op: Filtering, x: Term, g: Term) -> Term:
    """The gradient of the weight. That of a transposed convolution is its opposite's, with the roles swapped."""
    if isinstance(op, Convolution):
        padding = op.padding
    else:
        assert isinstance(op, TransposedConvolution)
        padding = _opposite_padding(op)
        for axis, window in enumerate(op.windows, 2):
            if -fixed(window.after) >= window.stride:  # the output padding would make room for a further window
                g = g.shifted(axis, window.before, (x.shape[axis] - 1) * window.stride + window.reach)
                padding = with_item(padding, axis - 2, (0, 0))
        x, g = g, x
    size = all_fixed(op.weight.shape)
    return g.emit(FilterGradient(x.value, size, g.value, op.stride, padding, op.dilation, op.groups, op.allow_tf32))


def _opposite_padding(op: TransposedConvolution) -> tuple[tuple[int, int], ...]:
    """The padding of the convolution that is the opposite of a transposed one."""
    return tuple((fixed(each.before), max(fixed(each.after), 0)) for each in op.windows)


def _opposite(op: Filtering, g: Term) -> Term:
    """The gradient of the input: a convolution and a transposed one are each other's.

    It may come out too long, and is then cut. So its padding can be fixed, although the sizes are not.
    """
    shared = ("weight", "stride", "dilation", "groups", "algorithm", "allow_tf32")
    fields: dict[str, Any] = {"input": g.value, "bias": None} | {name: getattr(op, name) for name in shared}
    sizes, starts = op.input.shape[2:], list[Size]([0] * len(op.kernel))
    if isinstance(op, TransposedConvolution):
        result = g.emit(Convolution(**fields, padding=_opposite_padding(op)))
    else:
        assert isinstance(op, Convolution)
        windows = op.windows(op.input.shape)
        padding = tuple((0, 0) if each == "same" else each for each in op.padding)
        starts = [window.before if each == "same" else 0 for window, each in zip(windows, op.padding)]
        unread = ((size + w.before + w.after - w.reach) % w.stride for size, w in zip(sizes, windows))
        extra = tuple(n if isinstance(n, int) else w.stride - 1 for n, w in zip(unread, windows))
        result = g.emit(TransposedConvolution(**fields, padding=padding, output_padding=extra))
    for axis, (start, size) in enumerate(zip(starts, sizes), 2):
        result = result.narrow(axis, start, size)
    return result
