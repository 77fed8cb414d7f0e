"""The gradients of matrix products."""

from cgraph.compiler.gradients.pullback import Shares, Work, rule
from cgraph.compiler.gradients.terms import Term
from cgraph.compiler.ir.sizes import product
from cgraph.compiler.ops.dense import Linear, Matmul


def transposed(matrices: Term) -> Term:
    return matrices.permute((*range(matrices.rank - 2), matrices.rank - 1, matrices.rank - 2))


@rule(Linear)
def _linear(work: Work, op: Linear, g: Term) -> Shares:
    count, (out, features) = product(g.shape[:-1]), op.weight.shape
    weight = work[op.weight]
    if op.weight in work.unused or not isinstance(out, int):  # it is then no weight, but data
        weight = work.needed(weight, transposed(g.reshape((count, out))), [1])
    yield op.input, g.matmul(weight)
    x = work.needed(work[op.input], g, [g.rank - 1])
    yield op.weight, transposed(g.reshape((count, out))).matmul(x.reshape((count, features)))
    if op.bias:
        yield op.bias, g.summed_to(op.bias.shape)


@rule(Matmul)
def _matmul(work: Work, op: Matmul, g: Term) -> Shares:
    left, right = work.needed(work[op.input], g, [g.rank - 1]), work.needed(work[op.other], g, [g.rank - 2])
    yield op.input, g.matmul(transposed(right)).summed_to(op.input.shape)
    yield op.other, transposed(left).matmul(g).summed_to(op.other.shape)
