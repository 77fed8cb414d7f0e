"""What each operation does to the size and the digits of its operands. It decides where a half is not enough."""

from cgraph.compiler.ir.graph import Op
from cgraph.compiler.ops.cast import Cast
from cgraph.compiler.ops.filling import Expand, Full
from cgraph.compiler.ops.indexing import TakeAlongDim
from cgraph.compiler.ops.interpolation import Interpolate
from cgraph.compiler.ops.normalization import Norm
from cgraph.compiler.ops.padding import Pad
from cgraph.compiler.ops.pointwise import Effect, Pointwise
from cgraph.compiler.ops.pooling import AveragePool, MaxPool
from cgraph.compiler.ops.reduction import Reduction, Softmax
from cgraph.compiler.ops.sequences import Pack, Unpack
from cgraph.compiler.ops.shape import Cat, Flip, Permute, Reshape, Slice


def effect_of(op: Op) -> Effect:
    """Of an operation that is no layer. One that is not named here is taken to give results of any size."""
    match op:
        case Pointwise():
            return op.formula.effect
        case Cast():
            return Effect.BLENDS if op.dtype.is_float else Effect.MAGNIFIES
        case Reshape() | Permute() | Flip() | Slice() | Cat() | Expand() | Pack() | Unpack() | TakeAlongDim():
            return Effect.PICKS
        case Full() | Pad() | MaxPool() | Reduction(kind="amax"):
            return Effect.PICKS
        case AveragePool() | Interpolate() | Reduction(kind="mean") | Softmax(log=True):
            return Effect.BLENDS
        case Softmax():
            return Effect.BOUNDS
        case Norm():
            return Effect.NORMALIZES
    return Effect.GROWS
