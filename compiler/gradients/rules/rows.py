"""The gradients of operations on whole rows: reductions, softmax, norms, running sums and Fourier transforms."""

import math
from dataclasses import replace

from cgraph.compiler.gradients.pullback import Shares, Work, rule
from cgraph.compiler.gradients.rules.gathers import scattered
from cgraph.compiler.gradients.terms import Term
from cgraph.compiler.ir.sizes import product
from cgraph.compiler.ir.types import DType
from cgraph.compiler.ops.cumulative import Cummax, Cumprod, Cumsum, Logcumsumexp
from cgraph.compiler.ops.normalization import RowNorm
from cgraph.compiler.ops.reduction import Reduction, Softmax
from cgraph.compiler.ops.spectra import Fourier, Norm

_ADJOINT_NORMS: dict[Norm, Norm] = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
_ADJOINT_KINDS = {"fft": "ifft", "ifft": "fft", "rfft": "irfft", "irfft": "rfft"}


@rule(Reduction)
def _reduction(work: Work, op: Reduction, g: Term) -> Shares:
    shape = op.input.shape
    g = g.reshape(1 if axis in op.dim else size for axis, size in enumerate(shape))
    if op.kind == "mean":
        g = g / g.number(product(shape[axis] for axis in op.dim))
    if op.kind == "amax" and op.dim:  # it is found again, since the result may have been rounded and the input not
        x = work[op.input].widened()
        is_largest = x.eq(x.amax(op.dim, True))
        g = work.gated(g, g / is_largest.sum(op.dim, True) * is_largest)
    yield op.input, g.broadcast(shape)


@rule(Softmax)
def _softmax(work: Work, op: Softmax, g: Term) -> Shares:
    y = work.needed(work.result, g, [op.dim])
    yield op.input, g - y.exp() * g.summed([op.dim]) if op.log else y * (g - (g * y).summed([op.dim]))


@rule(RowNorm)
def _row_norm(work: Work, op: RowNorm, g: Term) -> Shares:
    """What it needs of the input is rounded to that one's type, so that a resident kernel can read it at each step."""
    shape, g = op.input.shape, g.widened()
    rows = work[op.input].widened().reshape(op.grouped(shape))
    axes, by_row = (*range(op.first, rows.rank),), g.reshape(rows.shape)
    centred = rows - rows.mean(axes, True)
    deviation = ((centred * centred).mean(axes, True) + op.eps).sqrt()
    normal = work.needed((centred / deviation).cast(op.input.dtype), by_row, axes)
    if op.bias:
        yield op.bias, g.summed_to((*op.bias.shape, *[1] * op.trailing))
    if op.weight:
        weight = work[op.weight].reshape((*op.weight.shape, *[1] * op.trailing))
        yield op.weight, (g * normal.reshape(shape)).summed_to(weight.shape)
        by_row = (g * weight).reshape(rows.shape)
    projected = by_row - by_row.mean(axes, True) - normal * (by_row * normal).mean(axes, True)
    yield op.input, work.gated(projected, projected / deviation.cast(op.input.dtype))


def _sum_of_later(term: Term, dim: int) -> Term:
    return term.flip(dim).cumsum(dim).flip(dim)


@rule(Cumsum)
def _cumsum(work: Work, op: Cumsum, g: Term) -> Shares:
    yield op.input, _sum_of_later(g, op.dim)


@rule(Cumprod)
def _cumprod(work: Work, op: Cumprod, g: Term) -> Shares:
    """Before a row's first zero, a share is the later products over the element. At it, they are made without it."""
    x = work[op.input].widened()
    zeros = x.eq(0).cumsum(op.dim)
    is_first = x.eq(0) & zeros.eq(1)
    factors = is_first.where(1, x)
    products = factors.cumprod(op.dim)
    before, at = (_sum_of_later(work.gated(g, g * each), op.dim) for each in (zeros.eq(0).where(products, 0), products))
    yield op.input, zeros.eq(0).where(work.gated(before, before / x), is_first.where(at, 0))


@rule(Logcumsumexp)
def _logcumsumexp(work: Work, op: Logcumsumexp, g: Term) -> Shares:
    """The sum of `g * exp(x - y)` over the later elements, kept in logarithms, for each sign of `g`."""
    x = work[op.input].widened()
    y = x.logcumsumexp(op.dim)

    def of_positive(g: Term) -> Term:
        later = (g <= 0).where(-math.inf, g.log() - y).flip(op.dim).logcumsumexp(op.dim).flip(op.dim)
        return later.eq(-math.inf).where(0, (x + later).exp())

    yield op.input, of_positive(g.widened()) - of_positive(-g.widened())


@rule(Cummax)
def _cummax(work: Work, op: Cummax, g: Term) -> Shares:
    x, size = work[op.input].widened(), g.shape[op.dim]
    is_reached = x.eq(x.cummax(op.dim)) | x.ne(x)
    sources = is_reached.where(g.counting(size).along(op.dim, g.rank), 0).cummax(op.dim)
    yield op.input, scattered(g, op.dim, sources, size)


@rule(Fourier)
def _fourier(work: Work, op: Fourier, g: Term) -> Shares:
    """The opposite transform. Of a real signal's bins, all but the first and the middle one stand for two."""

    def copies(spectrum: Term) -> Term:
        bins = g.counting(spectrum.shape[op.dim]).along(op.dim, spectrum.rank)
        return 2 - (bins.eq(0) | (bins * 2).eq(g.number(op.n))).to(DType.I64)

    g = g / copies(g) if op.kind == "rfft" else g
    g = g.emit(replace(op, kind=_ADJOINT_KINDS[op.kind], input=g.value, norm=_ADJOINT_NORMS[op.norm]))
    yield op.input, g * copies(g) if op.kind == "irfft" else g
