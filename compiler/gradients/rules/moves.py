"""The gradients of operations that move, repeat or drop elements by their positions. Each is another such move."""

import itertools

from cgraph.compiler.gradients.pullback import Shares, Work, rule
from cgraph.compiler.gradients.terms import Term
from cgraph.compiler.ir.sizes import minimum
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ops.branching import Cond
from cgraph.compiler.ops.filling import Expand
from cgraph.compiler.ops.frames import OverlapAdd, Unfold
from cgraph.compiler.ops.shape import Cat, Flip, Permute, Reshape, Slice


@rule(Reshape)
def _reshape(work: Work, op: Reshape, g: Term) -> Shares:
    yield op.input, g


@rule(Permute)
def _permute(work: Work, op: Permute, g: Term) -> Shares:
    yield op.input, g.unpermute(op.dims)


@rule(Flip)
def _flip(work: Work, op: Flip, g: Term) -> Shares:
    yield op.input, g.emit(Flip(g.value, op.dims))


@rule(Expand)
def _expand(work: Work, op: Expand, g: Term) -> Shares:
    yield op.input, g.summed_to(op.input.shape)


@rule(Slice)
def _slice(work: Work, op: Slice, g: Term) -> Shares:
    size = op.input.shape[op.dim]
    start = minimum(op.extent()[0], size)
    if op.step > 1:
        g = g.emit(OverlapAdd(g.reshape((*g.shape, 1)).value, op.dim, op.step, size - start))
    yield op.input, g.padded(op.dim, start, size - start - g.shape[op.dim])


@rule(Cat)
def _cat(work: Work, op: Cat, g: Term) -> Shares:
    lengths = [tensor.shape[op.dim] for tensor in op.tensors]
    for tensor, start, length in zip(op.tensors, (0, *itertools.accumulate(lengths)), lengths):
        yield tensor, g.narrow(op.dim, start, length)


@rule(Unfold)
def _unfold(work: Work, op: Unfold, g: Term) -> Shares:
    axis, length = op.dimension, op.input.shape[op.dimension]
    if op.size != op.step:
        yield op.input, g.emit(OverlapAdd(g.value, axis, op.step, length))
        return
    covered = g.shape[axis] * op.size  # frames that lie end to end need no sum, and so no kernel
    frames = g.permute((*range(axis + 1), g.rank - 1, *range(axis + 1, g.rank - 1)))
    yield op.input, frames.reshape(with_item(op.input.shape, axis, covered)).padded(axis, 0, length - covered)


@rule(OverlapAdd)
def _overlap_add(work: Work, op: OverlapAdd, g: Term) -> Shares:
    count = op.input.shape[op.dimension]
    signal = g.shifted(op.dimension, op.start, count * op.step + op.size)  # a frame too many, since there may be none
    yield op.input, signal.unfold(op.dimension, op.size, op.step).narrow(op.dimension, 0, count)


@rule(Cond)
def _cond(work: Work, op: Cond, g: Term) -> Shares:
    """`pullback` confines each share to the calls that take its branch."""
    return [(op.a, g), (op.b, g)]
