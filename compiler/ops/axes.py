"""Which axes an operation leaves alone. Rows of a batch, and frames of a stream, can be told apart only along those."""

from cgraph.compiler.ir.graph import Node, Op, Value
from cgraph.compiler.lowering.tail import Elementwise
from cgraph.compiler.ops.convolution import Convolution
from cgraph.compiler.ops.dense import Linear, Matmul
from cgraph.compiler.ops.filling import Expand
from cgraph.compiler.ops.filters import Filtering
from cgraph.compiler.ops.indexing import TakeAlongDim
from cgraph.compiler.ops.interpolation import Interpolate
from cgraph.compiler.ops.normalization import BatchNorm, GroupNorm, LayerNorm
from cgraph.compiler.ops.padding import Pad
from cgraph.compiler.ops.pooling import Pool
from cgraph.compiler.ops.recurrent import Recurrent
from cgraph.compiler.ops.reduction import Reduction, Softmax
from cgraph.compiler.ops.scan import Scan
from cgraph.compiler.ops.shape import Cat, Flip, Permute, Slice
from cgraph.compiler.ops.transposed import TransposedConvolution
from cgraph.compiler.ops.windows import Window

_POINT = Window(1, 1, 1, 0, 0)


def followed(node: Node, position: int, axis: int) -> int | None:
    """The axis of the first result whose every index depends on only that index of an operand's `axis`, if any."""
    op, rank = node.op, len(node.types[0].shape)
    operand = op.operands[position]
    aligned = axis + rank - operand.rank
    match op:
        case Elementwise() | Expand():
            return aligned
        case Matmul():
            return aligned if axis != operand.rank - 1 - position else None
        case Permute():
            return op.dims.index(axis)
        case Reduction():
            return None if axis in op.dim else op.kept.index(axis)
        case Cat():
            return None if axis == op.dim else axis
        case TakeAlongDim():
            return None if (position, axis) == (0, op.dim) else axis
        case Recurrent() | Scan():
            return op.time_major[1] if axis == _batch_axis(op, operand) else None
    return axis if position == 0 and _leaves_alone(op, axis) else None


def sequences_of(op: Recurrent | Scan) -> tuple[Value, ...]:
    return op.sequences if isinstance(op, Scan) else (op.input,)


def _batch_axis(op: Recurrent | Scan, operand: Value) -> int | None:
    if operand in sequences_of(op):
        return op.time_major[1]
    if operand in op.initial:
        return 1
    by_row = isinstance(op, Scan) and operand in op.shared and operand.rank == 2
    return 0 if by_row or operand == op.lengths else None


def _leaves_alone(op: Op, axis: int) -> bool:
    match op:
        case Filtering() if axis < 2 or op.algorithm in ("winograd", "fft"):  # those spread a NaN
            return axis == 0
        case Convolution():
            return op.windows(op.input.shape)[axis - 2] == _POINT
        case TransposedConvolution():
            return op.windows[axis - 2] == _POINT
        case Pool():
            return axis < op.leading or op.windows[axis - op.leading] == _POINT
        case Interpolate():
            return axis < 2 or op.repeats(axis) == 1
        case Linear():
            return axis < op.input.rank - 1
        case Softmax() | Slice() | BatchNorm():
            return axis != op.dim
        case Flip():
            return axis not in op.dims
        case Pad():
            return axis in op.padding.untouched_axes
        case LayerNorm():
            return axis < op.first
        case GroupNorm():
            return axis == 0
    return False
