"""Works out how far padding spreads along an axis that has no mark, one operation at a time."""

from __future__ import annotations

from dataclasses import replace

from cgraph.compiler.ir.graph import Node, Op
from cgraph.compiler.ir.growth import Growth
from cgraph.compiler.ir.sizes import (
    Shape,
    Size,
    ceil_div,
    exact_quotient,
    is_ragged,
    maximum,
    minimum,
    nonnegative,
    product,
    substitute,
    symbol,
    symbols,
)
from cgraph.compiler.ir.trees import as_padded, symbols_in
from cgraph.compiler.ops.convolution import Convolution
from cgraph.compiler.ops.cumulative import Cumulative
from cgraph.compiler.ops.filters import Filtering
from cgraph.compiler.ops.frames import OverlapAdd, Unfold
from cgraph.compiler.ops.indexing import TakeAlongDim
from cgraph.compiler.ops.interpolation import Interpolate
from cgraph.compiler.ops.padding import Pad
from cgraph.compiler.ops.pooling import Pool
from cgraph.compiler.ops.reduction import Reduction
from cgraph.compiler.ops.shape import Cat, Flip, Reshape, Slice
from cgraph.compiler.ops.spectra import Fourier
from cgraph.compiler.ops.transposed import TransposedConvolution
from cgraph.compiler.ops.windows import Window
from cgraph.compiler.recurrence.along_time import AlongTime
from cgraph.compiler.recurrence.scan import Scan
from cgraph.grammar.frozen import frozen

LENGTH = symbol("(length)")
"""How many elements of a row are real, where a track starts."""

_FROM_THE_START = ("constant", "zeros", "replicate")  # the modes whose leading padding reads no later element


@frozen
class Track:
    """An unmarked axis that may have padding, followed from where it started to some later tensor.

    axis: where it lies in that tensor.
    origins: the dimensions in its size, or else a name for it.
    full: its size where it started.
    has_rows: whether it started in an input that has a batch, unlike a table of positions.
    outer: the product of the sizes that are folded into the axis outside it.
    whole: the size that it would have for a row alone.
    clean: how many of its first elements are as they would be for that row, whatever the padding.
    changed_by: the operation that is to blame if those are too few.
    is_one_element: whether it was cut down to one element, and then reshaped away.
    """

    axis: int
    origins: frozenset[str]
    full: Size
    has_rows: bool
    outer: Size = 1
    whole: Size = LENGTH
    clean: Size = LENGTH
    changed_by: Node | None = None
    is_one_element: bool = False

    def covers(self, size: Size, length: str = str(LENGTH)) -> bool:
        """Whether the first `size` elements are clean in any row that is not empty.

        `length` names the symbol that stands for the row's length in `size`.
        """
        some = symbol(length) + 1
        spare = substitute(maximum(self.clean, 0) - size, {str(LENGTH): some, length: some})
        return nonnegative(spare) or ((growth := Growth(spare, length)).slope >= 0 and min(growth.values()) >= 0)

    @property
    def is_first_element(self) -> bool:
        """Whether all that is left of the axis is the row's first element."""
        return self.clean == LENGTH and nonnegative(1 - self.whole)


def is_move(op: Op) -> bool:
    """Whether the operation only picks or reorders the elements of its operands."""
    return isinstance(op, Slice | Flip | Cat | Reshape | TakeAlongDim)


def sizes_read(op: Op) -> list[str]:
    """The dimensions on which the values of an operation's results depend, and not only their number."""
    match op:
        case Slice():
            return symbols_in(op.extent()[0])
        case Pad():
            return symbols_in(op.pad[::2])
        case Interpolate():
            return symbols_in(op.size)
        case Unfold() | OverlapAdd():
            return symbols_in((op.size, op.step))
        case Fourier():
            return symbols_in(op.n)
        case Scan():
            return [name for node in op.cell.nodes() for name in sizes_read(node.op)]
    return []


def reshaped(track: Track, source: Shape, target: Shape) -> Track | None:
    """The track after a reshape, or `None` if the real elements of a row would no longer come first."""
    source, target = as_padded((source, target))
    around, given = product(source[: track.axis]) * track.outer, product(source[track.axis + 1 :])
    for axis in reversed(range(len(target))):
        outer, wanted = exact_quotient(around, product(target[:axis])), product(target[axis + 1 :])
        if outer is None or wanted == 0 or exact_quotient(target[axis], outer) in (None, 1):
            continue
        if track.origins & (symbols(wanted) - symbols(given)):
            return None
        whole, clean = (size * given // wanted for size in (track.whole, track.clean))
        is_one = track.is_one_element or (track.full != 1 and nonnegative(1 - source[track.axis]))
        return replace(track, axis=axis, outer=outer, whole=whole, clean=clean, is_one_element=is_one)
    return None


def along(node: Node, position: int, track: Track) -> tuple[Track | None, bool]:
    """The track after an operation that works along it, and whether any element may then depend on the padding.

    `position` says which operand has the track.
    """
    op, axis = node.op, track.axis
    operand, shape = op.operands[position], node.types[0].shape
    if isinstance(op, AlongTime) and position < len(op.stepped) and axis == op.time_major[0]:
        return track, track.outer != 1 or (any(op.backwards) and not op.lengths)
    leads = position == (_longest(op) if isinstance(op, Cat) else 0)
    keeps_axes = len(shape) == operand.rank or (isinstance(op, Unfold | OverlapAdd) and axis == op.dimension)
    if not (leads and keeps_axes) or (isinstance(op, Cat) and is_ragged(shape[axis])):
        return None, True
    if track.outer != 1 or (sizes := _sizes(op, position, track)) is None:
        # A product or a reduction makes a new axis in its place, which is taken for the old one only if it is as long.
        is_new = isinstance(op, Reduction) or (op.is_layer and not (isinstance(op, Filtering) and axis > 1))
        return None if is_new and shape[axis] != operand.shape[axis] else track, True
    # The first operation to reach past the end stays to blame, unless a later one cuts off what it spoilt.
    culprit = node if sizes != (track.whole, track.clean) and track.covers(track.whole) else track.changed_by
    return replace(track, whole=sizes[0], clean=sizes[1], changed_by=culprit), False


def _sizes(op: Op, position: int, track: Track) -> tuple[Size, Size] | None:
    """The result's `whole` and `clean`, if each of its elements reads no further than some way past its own place."""
    axis, whole, clean = track.axis, track.whole, track.clean
    match op:
        case Convolution() | TransposedConvolution() if axis == 0 or op.mixes_everywhere(axis):
            return None
        case Convolution() if op.padding[axis - 2] != "same":
            window = op.windows(op.input.shape)[axis - 2]
            if op.padding_mode in _FROM_THE_START or window.before == 0:
                return window.positions(whole), _within(window, clean)
        case TransposedConvolution():
            window = op.windows[axis - 2]
            size = (whole - 1) * window.stride + window.reach - window.before - window.after
            return size, clean * window.stride - window.before
        case Pool():
            window = op.windows[axis - op.leading]
            return window.positions(whole, op.ceil_mode), _within(window, clean)
        case Unfold():
            return op.frames(whole), op.frames(clean)
        case OverlapAdd() if isinstance(cut := op.input.shape[axis] * op.step - op.length, int):
            return whole * op.step - cut, clean * op.step - op.start
        case Cumulative():
            return whole, clean
        case Interpolate() if repeats := op.repeats(axis):
            return whole * repeats, clean * repeats
        case Pad():
            before, after = op.padding.amounts[axis]
            if op.mode in _FROM_THE_START or before == 0:
                return before + whole + after, before + clean
        case Slice() if op.start is None or nonnegative(op.start):
            start, stop = op.start or 0, whole if op.stop is None else op.stop
            stop = whole + stop if nonnegative(-stop - 1) else minimum(stop, whole)
            return ceil_div(stop - start, op.step), ceil_div(clean - start, op.step)
        case Cat():
            sizes = [tensor.shape[axis] for tensor in op.tensors]
            before = sum(sizes[:position])
            return before + whole + sum(sizes[position + 1 :]), before + clean
    return None


def _within(window: Window, size: Size) -> Size:
    """How many of a window's positions end within the first `size` elements."""
    return replace(window, after=0).positions(size)


def _longest(op: Cat) -> int:
    """Which operand of a `cat` is the sequence: the last whose size varies, or else the last of the largest."""
    sizes = [tensor.shape[op.dim] for tensor in op.tensors]
    varying = [k for k, size in enumerate(sizes) if not isinstance(size, int)]
    return varying[-1] if varying else max(range(len(sizes)), key=lambda k: (sizes[k], k))
