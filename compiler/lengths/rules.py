"""How each operation that works along a ragged axis is done on padded tensors.

Padding may hold anything, so a rule fills it before reading it. What a rule leaves there is of no account either.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from cgraph.compiler.ir.graph import Node, Op, Value
from cgraph.compiler.ir.sizes import is_ragged, maximum, padded, product
from cgraph.compiler.ir.types import DType
from cgraph.compiler.lengths.rows import RowBuilder
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.convolution import Convolution
from cgraph.compiler.ops.cumulative import Cumulative
from cgraph.compiler.ops.dense import Matmul
from cgraph.compiler.ops.frames import OverlapAdd, Unfold
from cgraph.compiler.ops.indexing import Arange
from cgraph.compiler.ops.interpolation import Interpolate
from cgraph.compiler.ops.padding import Pad
from cgraph.compiler.ops.pooling import AveragePool, Pool
from cgraph.compiler.ops.reduction import Reduction, Softmax, lowest
from cgraph.compiler.ops.shape import Cat, Flip, Slice
from cgraph.compiler.ops.transposed import TransposedConvolution
from cgraph.compiler.ops.windows import Window
from cgraph.compiler.recurrence.along_time import AlongTime
from cgraph.grammar.diagnostics import Code, Mistake
from cgraph.grammar.frozen import frozen


@frozen
class Work:
    """One node to rewrite, with all that a rule needs for it.

    node: the program's node, with ragged sizes.
    op: its operation on the padded tensors.
    axes: the marked axes that it works along.
    rows, result_rows: builders for tensors that are marked like its first operand, and like its result.
    zeroed: gives one of the node's operands with zeros as its padding.
    has_used_states: whether anything reads a recurrent layer's final states.
    """

    node: Node
    op: Op
    axes: set[int]
    rows: RowBuilder
    result_rows: RowBuilder
    zeroed: Callable[[Value], Value]
    has_used_states: bool

    def emit(self, op: Op) -> Value:
        return self.rows.builder.emit(op)

    def windowed(self, input: Value, axis: int, window: Window, mode: str, fill: float) -> Value:
        """`input` padded for a window at each row's own length, so that the operation itself need pad nothing."""
        size = (padded(self.node.types[0].shape[axis]) - 1) * window.stride + window.reach
        return self.rows.extended(input, axis, self.node.op.operands[0].shape[axis], window.before, size, mode, fill)


def by_rows(work: Work) -> Value | tuple[Value, ...]:
    """Emits an operation by its rule, or raises a `Mistake` if it has none."""
    ragged, op = work.node.op, work.op
    match op, ragged:
        case Convolution(), Convolution():
            return _convolution(work, op, ragged)
        case TransposedConvolution(), TransposedConvolution():
            return work.emit(replace(op, input=work.zeroed(ragged.input)))
        case OverlapAdd(), OverlapAdd() if work.axes == {op.dimension}:
            return work.emit(replace(op, input=work.zeroed(ragged.input)))
        case Unfold() | Cumulative(), _:  # no real element reads a later one than the row's last
            return work.emit(op)
        case Pool(), Pool():
            return _pool(work, op, ragged)
        case Pad(), Pad():
            return _pad(work, op, ragged)
        case Interpolate(), Interpolate() if all(0 < (f := op.factor(a) or 0) < 1 or f >= 2 for a in work.axes):
            return _interpolate(work, op, ragged)  # a factor just over 1 leaves a short row as it is
        case Slice(), Slice():
            return _slice(work, op, ragged)
        case Flip(), Flip():
            return _flip(work, op, ragged)
        case Cat(), Cat():
            return _cat(work, op, ragged)
        case Reduction(), Reduction():
            return _reduction(work, op, ragged)
        case Softmax(), _:
            return work.emit(replace(op, input=work.rows.within(work.axes).filled(op.input, -math.inf)))
        case Matmul(), Matmul() if is_ragged(ragged.input.shape[-1]) and is_ragged(ragged.other.shape[-2]):
            return work.emit(Matmul(work.zeroed(ragged.input), work.zeroed(ragged.other)))
        case AlongTime(), _ if work.axes <= {op.time_major[0]}:
            return _recurrent(work, op)
    help = "give both tensors their lengths" if isinstance(op, Matmul) else None
    raise Mistake(Code.LENGTHS, f"`{op.name}` cannot work along an axis with lengths here", help)


def _convolution(work: Work, op: Convolution, ragged: Convolution) -> Value:
    """Zeroes the padding, or pads each row explicitly where the convolution's own padding depends on the row."""
    mode = ragged.explicit_padding(ragged.input.shape).mode
    windows = ragged.windows(ragged.input.shape)
    amounts = {axis: (windows[axis - 2].before, windows[axis - 2].after) for axis in work.axes}
    own = {axis for axis, pair in amounts.items() if (is_ragged(pair[0]) if mode == "constant" else any(pair))}
    input = op.input if own == work.axes else work.zeroed(ragged.input)
    rows = work.rows
    for axis in sorted(own):
        window = windows[axis - 2]
        input = work.windowed(input, axis, window, mode, 0)
        op = op.without_padding(axis)
        if mode != "constant":  # some engines multiply what lies beyond a window by zero
            read = rows.size((work.node.types[0].shape[axis] - 1) * window.stride + window.reach)
            input = rows.apply("where", rows.apply("lt", rows.positions(axis, input.shape[axis]), read), input, 0)
    return work.emit(replace(op, input=input))


def _pool(work: Work, op: Pool, ragged: Pool) -> Value:
    """Fills the padding that a window can reach. An average is then rescaled by each row's own count."""
    input, rows = op.input, work.rows
    windows = dict(enumerate(op.windows, op.leading))
    overrun = {axis for axis in work.axes if op.ceil_mode or windows[axis].before}
    if not isinstance(ragged, AveragePool):
        return work.emit(replace(op, input=rows.within(overrun).filled(input, -math.inf)) if overrun else op)
    for axis in overrun:
        input = work.windowed(input, axis, windows[axis], "constant", 0)
        op = op.without_padding(axis)
    result = work.emit(replace(op, input=input))
    for axis in overrun:
        if (margin := ragged.margin(axis)) is not None:
            starts = rows.apply("mul", rows.positions(axis, result.shape[axis]), windows[axis].stride)
            low, high = windows[axis].before - margin, windows[axis].before + ragged.input.shape[axis] + margin
            result = ragged.recounted(rows.builder, result, axis, starts, rows.size(low), rows.size(high))
    return result


def _pad(work: Work, op: Pad, ragged: Pad) -> Value:
    input, amounts, shape = op.input, ragged.padding.amounts, work.node.types[0].shape
    own = [a for a, pair in enumerate(amounts) if a in work.axes or any(map(is_ragged, pair))]
    for axis in own:
        length, before = ragged.input.shape[axis], amounts[axis][0]
        input = work.rows.extended(input, axis, length, before, padded(shape[axis]), op.mode, op.value)
    op = op.without_padding(*own)
    return work.emit(replace(op, input=input)) if any(op.pad) else input


def _interpolate(work: Work, op: Interpolate, ragged: Interpolate) -> Value:
    """Repeats each row's last element beyond its end, since that is what interpolation reads there."""
    input = op.input
    for axis in (axis for axis in sorted(work.axes) if not op.repeats(axis)):
        input = work.rows.extended(input, axis, ragged.input.shape[axis], 0, input.shape[axis], "replicate", 0)
    return work.emit(replace(op, input=input))


def _slice(work: Work, op: Slice, ragged: Slice) -> Value:
    start, count = ragged.extent()
    rows = work.rows
    if not is_ragged(start):
        return work.emit(op)
    steps = rows.apply("mul", rows.positions(op.dim, count), op.step)
    return rows.moved(op.input, op.dim, rows.apply("add", steps, rows.size(start)))


def _flip(work: Work, op: Flip, ragged: Flip) -> Value:
    result, rows = op.input, work.rows
    for axis in work.axes:
        length = ragged.input.shape[axis]
        result = rows.moved(result, axis, rows.apply("sub", rows.size(length - 1), rows.positions(axis, length)))
    others = tuple(axis for axis in op.dims if axis not in work.axes)
    return work.emit(Flip(result, others)) if others else result


def _cat(work: Work, op: Cat, ragged: Cat) -> Value:
    """Joins the padded pieces, and then gathers each row so as to close the gaps that their padding leaves."""
    joined = work.emit(op)
    rows = work.result_rows
    lengths = [tensor.shape[op.dim] for tensor in ragged.tensors]
    if not any(map(is_ragged, lengths[:-1])):
        return joined
    sources = positions = rows.positions(op.dim, sum(lengths))
    for k, length in enumerate(lengths[:-1]):
        if is_ragged(length):
            past = rows.apply("ge", positions, rows.size(sum(lengths[: k + 1])))
            sources = rows.apply("where", past, rows.apply("add", sources, rows.size(padded(length) - length)), sources)
    return rows.moved(joined, op.dim, sources)


def _reduction(work: Work, op: Reduction, ragged: Reduction) -> Value:
    """Fills the padding with the reduction's identity. A mean divides by each row's own count."""
    builder, dtype = work.rows.builder, op.input.dtype
    input = work.rows.within(work.axes).filled(op.input, lowest(dtype) if op.seeks_largest else False)
    if op.kind != "mean":
        return work.emit(replace(op, input=input))
    total = work.emit(replace(op, kind="sum", input=converted(builder, input, dtype.compute_type)))
    count = work.result_rows.size(maximum(product(ragged.input.shape[axis] for axis in op.dim), 1))
    return converted(builder, work.rows.apply("div", total, count), dtype, lazy=True)


def _recurrent(work: Work, op: AlongTime) -> tuple[Value, ...]:
    """Gives a recurrent layer its rows' lengths, if it needs them or is faster with them.

    Going forwards, the padding comes last, and so shows only in the final states.
    """
    builder, rows = work.rows.builder, work.result_rows
    time, batch, _ = op.time_major
    if op.lengths:
        raise Mistake(Code.LENGTHS, f"`{op.name}` is given `lengths`, but its input has them already")
    can_gain = op.gains_by_lengths and {place.axis for place in rows.mark.batch_parts} == {batch}
    if not (any(op.backwards) or work.has_used_states or can_gain or op.needs_lengths):
        return builder.emit_all(op)
    if rows.mark.batch and rows.mark.batch.axis != batch:
        raise Mistake(Code.LENGTHS, f"`{op.name}` needs the rows of the batch on axis {batch}")
    shape = work.node.types[0].shape
    lengths = converted(builder, rows.along_batch(rows.lengths(shape[time])), DType.I32)
    if lengths.shape != (padded(shape[batch]),):  # they all belong to the one row of a batch that is fixed at 1
        zeros = rows.apply("mul", builder.emit(Arange(padded(shape[batch]), DType.I32)), 0)
        lengths = rows.apply("add", lengths, zeros)
    return builder.emit_all(op.with_lengths(builder, lengths))
