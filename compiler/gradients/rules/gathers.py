"""The gradients of gathers and scatters, which are each other's, and of the operations that amount to a gather."""

from dataclasses import replace

from cgraph.compiler.gradients.pullback import Shares, Work, rule
from cgraph.compiler.gradients.terms import Term
from cgraph.compiler.ir.graph import Value
from cgraph.compiler.ir.sizes import Size, product
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import DType, TensorType
from cgraph.compiler.ops.indexing import TakeAlongDim
from cgraph.compiler.ops.interpolation import Interpolate
from cgraph.compiler.ops.padding import Pad
from cgraph.compiler.ops.scattering import PutAlongDim
from cgraph.compiler.ops.sequences import Pack, Unpack


def scattered(g: Term, axis: int, sources: Term, size: Size) -> Term:
    """Sums each element of `g` into the place that it was gathered from, along an axis that had `size`."""
    zeros = g.filled(TensorType(g.dtype, with_item((1,) * g.rank, axis, size)))
    return zeros.put_along_dim(sources.reshape((1,) * (g.rank - sources.rank) + sources.shape), g, axis, reduce="sum")


@rule(TakeAlongDim)
def _take(work: Work, op: TakeAlongDim, g: Term) -> Shares:
    """Axes along which the input is repeated are merged into `dim`, or a table would be made for each index."""
    indices = work[op.indices]
    if not op.check:
        size = g.number(op.size)
        is_inside = (indices >= (-size if op.negative else 0)) & (indices < size)
        g, indices = is_inside.where(g, 0), is_inside.where(indices, 0)
    merged = [op.dim, *(axis for axis, size in enumerate(op.input.shape) if size == 1 and axis != op.dim)]
    order = [*merged, *(axis for axis in range(g.rank) if axis not in merged)]

    def flat(term: Term) -> Term:
        moved = term.permute(order)
        return moved.reshape((product(g.shape[axis] for axis in merged), *moved.shape[len(merged) :]))

    # An input with no elements has no place for the indices that were set to 0.
    total = scattered(flat(g), 0, flat(indices), op.size + (not op.check)).narrow(0, 0, op.size)
    yield op.input, total.reshape(op.input.shape[axis] for axis in order).unpermute(order)


@rule(PutAlongDim)
def _put(work: Work, op: PutAlongDim, g: Term) -> Shares:
    input, indices = work[op.input], work[op.indices]
    values = work[op.values].broadcast(with_item(g.shape, op.dim, indices.shape[op.dim]))

    def taken(term: Term) -> Term:
        return term.take_along_dim(indices, op.dim)

    def put(there: Term, new: Term | float, reduce: str | None = None) -> Term:
        return there.put_along_dim(indices, new, op.dim, reduce=reduce)

    of_input, of_values = g, taken(g)
    if op.reduce is None:  # of several values for one index, only the last counts
        turns = g.counting(indices.shape[op.dim]).along(op.dim, g.rank)
        last = put(g.filled(TensorType(DType.I64, with_item((1,) * g.rank, op.dim, g.shape[op.dim]))), turns)
        of_input, of_values = put(g, 0.0), taken(last).eq(turns).where(of_values, 0)
    elif op.reduce == "prod":
        zeros = put(input.eq(0).to(DType.I64), values.eq(0).to(DType.I64), "sum")
        rest = work.gated(g, g * put(input.eq(0).where(1, input), values.eq(0).where(1, values), "prod"))
        of_input = work.gated(rest, _share_of_factor(input, zeros, rest))
        of_values = work.gated(taken(rest), _share_of_factor(values, taken(zeros), taken(rest)))
    elif op.reduce != "sum":  # ties share
        input, values = input.widened(), values.widened()
        extreme = put(input, values, op.reduce)
        is_kept, is_put = input.eq(extreme), values.eq(taken(extreme))
        each = work.gated(g, g / put(is_kept.to(DType.I64), is_put.to(DType.I64), "sum"))
        of_input, of_values = is_kept.where(each, 0), is_put.where(taken(each), 0)
    yield op.input, of_input.summed_to(op.input.shape)
    yield op.values, of_values.summed_to(op.values.shape)


def _share_of_factor(factor: Term, zeros: Term, rest: Term) -> Term:
    """The share of one factor of a product, in which so many are `zeros`, and the `rest` times the cotangent."""
    return zeros.eq(0).where(rest / factor, (zeros.eq(1) & factor.eq(0)).where(rest, 0))


@rule(Pad)
def _pad(work: Work, op: Pad, g: Term) -> Shares:
    """Padding that repeats elements is a gather, by the padded positions."""
    if op.mode == "constant":
        yield op.input, g.emit(Pad(g.value, tuple(-amount for amount in op.pad), value=0.0))
        return
    for axis, (size, amounts) in enumerate(zip(op.input.shape, op.padding.amounts)):
        if amounts != (0, 0):
            g = scattered(g, axis, g.counting(size).pad(amounts, op.mode).along(axis, g.rank), size)
    yield op.input, g


@rule(Interpolate)
def _interpolate(work: Work, op: Interpolate, g: Term) -> Shares:
    """An axis at a time, it finds what each output read by resizing combs, of which no output meets two teeth."""
    g, taps = g.widened(), len(op.taps)
    for axis, size in enumerate(op.input.shape[2:], 2):
        if repeats := op.repeats(axis):
            apart = g.reshape((*g.shape[:axis], size, repeats, *g.shape[axis + 1 :]))
            g = apart.summed([axis + 1]).reshape(with_item(g.shape, axis, size))
            continue
        places, totals = g.counting(size).reshape(with_item((1,) * g.rank, axis, size)), []
        for tooth in range(taps):
            is_tooth = (places % taps).eq(tooth)
            weights, weighted = (_resized(op, axis, each) for each in (is_tooth, is_tooth.where(places, 0)))
            sources = weights.eq(0).where(0, weighted / weights).round().to(DType.I64).clamp(0, g.number(size - 1))
            totals.append(scattered(g * weights.to(g.dtype), axis, sources, size))
        g = sum(totals[1:], totals[0])
    yield op.input, g


def _resized(op: Interpolate, axis: int, line: Term) -> Term:
    """Resizes in f64 a tensor that lies along just one axis."""
    ones = (1,) * (line.rank - 2)
    size = op.size and with_item(ones, axis - 2, op.size[axis - 2])
    factors = op.scale_factor and with_item((*map(float, ones),), axis - 2, op.scale_factor[axis - 2])
    return line.emit(replace(op, input=line.to(DType.F64).value, size=size, scale_factor=factors))


def _packed_places(work: Work, lengths: Value, padded: Term) -> tuple[Term, Term]:
    """For each step of each row of a `padded` batch: whether it is real, and its place among the packed elements."""
    own, steps = work[lengths].to(DType.I64), padded.counting(padded.shape[0]).unsqueeze(1)
    places = steps.minimum(own).sum(1, True) + own.argsort(0, True).argsort(0)
    shape = (*padded.shape[:2], *[1] * (padded.rank - 2))
    return (steps < own).reshape(shape), places.reshape(shape)


@rule(Pack)
def _pack(work: Work, op: Pack, g: Term) -> Shares:
    assert op.lengths
    is_real, places = _packed_places(work, op.lengths, work[op.input])
    yield op.input, is_real.where(g.unsqueeze(1).take_along_dim(places, 0, check=False), 0)


@rule(Unpack)
def _unpack(work: Work, op: Unpack, g: Term) -> Shares:
    """The padding goes to one further place, which is then cut off."""
    (is_real, places), total, count = _packed_places(work, op.lengths, g), op.data.shape[0], product(g.shape[:2])
    places = is_real.where(places, g.number(total)).reshape((count, *places.shape[2:]))
    yield op.data, scattered(g.reshape((count, *g.shape[2:])), 0, places, total + 1).narrow(0, 0, total)
