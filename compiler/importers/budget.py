"""Bounds what an import may cost, since a few bytes of a file can ask for any number of operations or elements."""

import math
from collections.abc import Iterable, Sequence

from cgraph.compiler.ir.graph import Node
from cgraph.compiler.ir.sizes import Shape, all_fixed, fixed
from cgraph.compiler.ops.along_time import AlongTime
from cgraph.compiler.ops.convolution import Convolution
from cgraph.compiler.ops.filling import Expand, Full
from cgraph.compiler.ops.indexing import TakeAlongDim
from cgraph.compiler.ops.interpolation import Interpolate
from cgraph.compiler.ops.padding import Pad
from cgraph.compiler.ops.pooling import Pool
from cgraph.compiler.ops.shape import Cat, Flip, Permute, Reshape, Slice
from cgraph.compiler.ops.transposed import TransposedConvolution
from cgraph.compiler.ops.windows import Window

_OPERATIONS, _BYTES_PER_OPERATION = 1 << 14, 4
_CHARACTERS_PER_OPERATION = 8
_WORK, _WORK_PER_BYTE = 1 << 32, 64

# Work is counted in elements that are copied. These are the rough prices of other things.
ARITHMETIC, READS_PER_COPY = 8, 16
HELD = 16  # for each element that stays in memory until the import ends
_TAP, _TIME_STEP = 1 << 8, 1 << 12


class Overspent(Exception):
    """Unlike a refusal, it ends the import at once."""


class Budget:
    """It grows with the bytes that the model came in. A module, which is code that has run already, has no bound."""

    def __init__(self, size: float = math.inf) -> None:
        self._size, self._operations, self._work = size, 0, 0

    def grow(self, size: int) -> None:
        self._size += size

    def spend(self, operations: int = 0, work: int = 0) -> None:
        """Before the cost is incurred."""
        self._operations += operations
        self._work += work
        if self._operations > (most := _OPERATIONS + self._size / _BYTES_PER_OPERATION):
            raise Overspent(f"it grows to more than {most:,.0f} operations, the limit for a model of its size")
        if self._work > (most := _WORK + self._size * _WORK_PER_BYTE):
            raise Overspent(f"its constants take over {most:,.0f} elements of work, the limit for a model of its size")

    def spend_on_sizes(self, sizes: Iterable[object]) -> None:
        """A symbolic size can double in length at each step, and all later steps pay for that."""
        self.spend(sum(1 + len(str(size)) // _CHARACTERS_PER_OPERATION for size in sizes))


def work_of(node: Node) -> int:
    """What NumPy needs for a node of constants, whether it is folded now or runs at load."""
    op, result = node.op, node.types[0].shape
    written = sum(_count(type.shape) for type in node.types)
    if isinstance(op, Full | Expand | Reshape | Permute | Flip | Slice | Cat | TakeAlongDim):
        return written
    held, extra = max([written, *(_count(operand.shape) for operand in op.operands)]), 0
    match op:
        case Pad():
            held = _padded(op.input.shape, [all_fixed(pair) for pair in op.padding.amounts])
        case Interpolate():  # an axis at a time
            held = math.prod(map(max, all_fixed(op.input.shape), all_fixed(result))) * len(op.taps)
        case Convolution():
            extra = _padded(op.input.shape, _margins(op.windows(op.input.shape)))
        case TransposedConvolution():
            extra = _padded(result, _margins(op.windows)) + math.prod(op.kernel) * _TAP
        case Pool():
            extra = _padded(op.input.shape, _margins(op.windows)) + math.prod(op.kernel_size) * (_TAP + written)
        case AlongTime():
            extra = recurrence_work(result, op.batch_first)
    return ARITHMETIC * held + extra + fixed(node.multiply_adds) // READS_PER_COPY


def recurrence_work(sequence: Shape, batch_first: bool) -> int:
    return fixed(sequence[batch_first]) * _TIME_STEP


def _count(shape: Shape) -> int:
    return math.prod(all_fixed(shape))


def _margins(windows: Iterable[Window]) -> list[tuple[int, ...]]:
    return [(abs(fixed(each.before)), abs(fixed(each.after)), each.reach - 1) for each in windows]


def _padded(shape: Shape, margins: Sequence[Iterable[int]]) -> int:
    """The `margins` are those of the last axes. NumPy pads before it crops."""
    added = [0] * (len(shape) - len(margins)) + [sum(max(amount, 0) for amount in each) for each in margins]
    return math.prod(size + more for size, more in zip(all_fixed(shape), added))
