"""How each operation that works along the streamed axis is done a push at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace

from cgraph.compiler.ir.graph import Op, Value
from cgraph.compiler.ir.growth import limit
from cgraph.compiler.ir.sizes import Size, ceil_div, exact_quotient, fixed, maximum, minimum, product, symbols
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import DType, Number, TensorType
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.convolution import Convolution
from cgraph.compiler.ops.filling import Expand
from cgraph.compiler.ops.indexing import Arange, as_tensor
from cgraph.compiler.ops.padding import Pad
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.pooling import AveragePool, Pool
from cgraph.compiler.ops.shape import Cat, Reshape, Slice, along_axis, reshaped
from cgraph.compiler.ops.splice import Splice
from cgraph.compiler.ops.transposed import TransposedConvolution
from cgraph.compiler.ops.windows import Window
from cgraph.compiler.recurrence.recurrent import Recurrent
from cgraph.compiler.recurrence.scan import Scan
from cgraph.compiler.streams.frame_counts import Counts, DelayBuffer, Need, Rate, Tap
from cgraph.compiler.streams.push_graph import PushGraphBuilder, StreamedValue, Whole

Needs = tuple[Need, ...]


def convolution(builder: PushGraphBuilder, op: Convolution, flow: StreamedValue, needs: Needs) -> StreamedValue:
    whole = builder.node.op.operands[0].shape
    window, mode = op.windows(whole)[flow.axis - 2], op.explicit_padding(whole).mode
    if op.padding[flow.axis - 2] == "same":
        lengths = (window.stride + rest for rest in _remainders(flow.total, window.stride))
        leads = {op.windows(with_item(whole, flow.axis, length))[flow.axis - 2].before for length in lengths}
        if len(leads) > 1:
            help = "give the padding as a pair `[before, after]`"
            raise builder.refuse('the padding that a strided "same" puts first depends on the whole length', help)
        window = replace(window, before=leads.pop())
    frames, rate, _ = _slide(builder, flow, window, mode, 0, needs)
    return resulting(builder, replace(op.without_padding(flow.axis), input=frames), flow.axis, rate)


def pool(builder: PushGraphBuilder, op: Pool, flow: StreamedValue, needs: Needs) -> StreamedValue:
    axis, window = flow.axis, op.windows[flow.axis - op.leading]
    fill = 0 if isinstance(op, AveragePool) else -math.inf
    frames, rate, counts = _slide(builder, flow, window, "constant", fill, needs, counts_padding=True)
    result = resulting(builder, replace(op.without_padding(axis), input=frames), axis, rate)
    if not isinstance(op, AveragePool) or (margin := op.margin(axis)) is None:
        return result
    starts = apply(builder, "mul", builder.emit(Arange(rate.count)), window.stride)
    starts = along_axis(builder, starts, axis, frames.rank)
    limits = -counts.start - margin, counts.held + flow.rate.count - counts.start + margin
    tensors = (as_tensor(builder, each, DType.I64, {}) for each in limits)
    return replace(result, piece=op.recounted(builder, result.piece, axis, starts, *tensors))


def pad(builder: PushGraphBuilder, op: Pad, flow: StreamedValue, needs: Needs) -> StreamedValue:
    amounts = op.padding.amounts
    needs += builder.settling(amounts[flow.axis][0], "the padding at its start")
    frames, rate, _ = _slide(builder, flow, Window(1, 1, 1, *amounts[flow.axis]), op.mode, op.value, needs)
    frames, op = (
        reshaped(builder, frames, with_item(frames.shape, flow.axis, rate.count)),
        op.without_padding(flow.axis),
    )
    if any(op.pad):
        return resulting(builder, replace(op, input=frames), flow.axis, rate)
    return StreamedValue(frames, flow.axis, rate, builder.node.types[0].shape[flow.axis])


def transposed(
    builder: PushGraphBuilder, op: TransposedConvolution, flow: StreamedValue, needs: Needs
) -> StreamedValue:
    """Each input frame completes one stride of the uncut result. That is then cut."""
    axis, total, window = flow.axis, builder.node.types[0].shape[flow.axis], op.windows[flow.axis - 2]
    stride, earlier = window.stride, (window.reach - 1) // window.stride
    tap, strides = Tap(flow.rate, earlier + 1, 1, earlier), ceil_div(total + window.before, stride)
    rate = builder.stage(strides, [tap], needs)
    overhang = window.reach - stride
    op = replace(
        op,
        input=builder.window(flow, DelayBuffer(tap, rate, primed=True))[0],
        padding=with_item(op.padding, axis - 2, (earlier * stride, max(overhang, 0))),
        output_padding=with_item(op.output_padding, axis - 2, max(-overhang, 0)),
    )
    rate = replace(rate, scale=rate.scale * stride)
    uncut = StreamedValue(builder.sized(op, axis, rate.count), axis, rate, strides * stride)
    return uncut if (window.before, uncut.total) == (0, total) else _from(builder, uncut, window.before, 1, ())


def sliced(builder: PushGraphBuilder, op: Slice, flow: StreamedValue, needs: Needs) -> StreamedValue | Whole:
    whole = builder.node.op
    assert isinstance(whole, Slice)
    (start, count), name = whole.extent(), builder.step.name
    if builder.is_long(count):
        return _from(builder, flow, start, op.step, needs + builder.settling(start, "the start of `slice`"))
    length = maximum((count - 1) * op.step + 1, 0)
    if not builder.is_long(start):
        cut, late = builder.cut(flow, DelayBuffer(Tap(flow.rate), first=start + length)), None
        if (ends := limit(start + length, name)) and limit(start, name) and limit(count, name):
            waits = (need for size in (start, count) for need in builder.settling(size, "a bound of `slice`"))
            needs += (Need(flow.rate, ends[0]), *waits)
        else:
            late = builder.node
    elif not builder.grows(flow.total - start):
        cut, late = builder.cut(flow, DelayBuffer(Tap(flow.rate), last=flow.total - start)), builder.node
        start = cut.counts.held + flow.rate.count - (flow.total - start)
    else:
        raise builder.refuse(f"the start of `slice`, `{start}`, is not known until the stream ends")
    frames = builder.emit(Splice(cut.pieces, flow.axis, start, length))
    return Whole(_every(builder, frames, flow.axis, op.step, count), needs, late)


def cat(builder: PushGraphBuilder, op: Cat, tensors: Sequence[StreamedValue | Whole], needs: Needs) -> StreamedValue:
    """What comes before and after the one streamed tensor takes the place of padding."""
    (place, flow), *others = ((k, each) for k, each in enumerate(tensors) if isinstance(each, StreamedValue))
    if others:
        raise builder.refuse("`cat` would have to hold all of one sequence until another has ended")
    heads, epilogues = op.tensors[:place], op.tensors[place + 1 :]
    before = sum(head.shape[op.dim] for head in heads)
    tap, total = Tap(flow.rate, before=before), builder.node.types[0].shape[op.dim]
    rate = builder.stage(total, [tap], needs + builder.settling(before, "the size of what `cat` puts first"))
    cut = builder.cut(flow, DelayBuffer(tap, rate))
    start = cut.counts.start + before
    return StreamedValue(
        builder.emit(Splice((*heads, *cut.pieces, *epilogues), op.dim, start, rate.count)), op.dim, rate, total
    )


def frame_axes(builder: PushGraphBuilder, op: Reshape, flow: StreamedValue) -> list[int]:
    """Those of the result that get longer with the flow."""
    varying = [k for k, size in enumerate(op.shape) if builder.step.name in symbols(size)]
    return [k for k in varying if builder.grows(op.shape[k]) == builder.grows(flow.total)]


def reshape(builder: PushGraphBuilder, op: Reshape, flow: StreamedValue, needs: Needs) -> StreamedValue:
    """Whatever lies outside the frames must stay there. Whatever lies within them may make more frames, or fewer."""
    source, growing = flow.piece.shape, frame_axes(builder, op, flow)
    axis, around = min(growing, default=0), product(source[: flow.axis]) * flow.outer
    outer = exact_quotient(around, product(op.shape[:axis])) if len(growing) == 1 else None
    if outer is None or (total := exact_quotient(op.shape[axis], outer)) is None:
        whole = builder.node.op.operands[0].type
        raise builder.refuse(f"where the frames of {whole} go in {list(op.shape)} depends on the whole length")
    given, wanted = product(source[flow.axis + 1 :]), product(op.shape[axis + 1 :])
    scale, piece = exact_quotient(flow.rate.scale * given, wanted), flow.piece
    if scale is not None and not needs:
        rate = replace(flow.rate, scale=scale)
    else:
        elements = replace(flow.rate, scale=flow.rate.scale * given)
        tap = Tap(elements, wanted, wanted)
        rate = builder.stage(total, [tap], needs)
        flat = StreamedValue(reshaped(builder, piece, (around, elements.count)), 1, elements, flow.total * given)
        piece = builder.emit(Splice(builder.cut(flat, DelayBuffer(tap, rate)).pieces, 1, 0, rate.count * wanted))
    return StreamedValue(
        reshaped(builder, piece, with_item(op.shape, axis, outer * rate.count)), axis, rate, total, outer
    )


def gathered(builder: PushGraphBuilder, flow: StreamedValue) -> Whole:
    """A flow of a fixed length, at the flush."""
    cut = builder.cut(flow, DelayBuffer(Tap(flow.rate), first=flow.total))
    return Whole(builder.emit(Splice(cut.pieces, flow.axis, 0, flow.total)), late=builder.node)


def arange(builder: PushGraphBuilder, op: Arange) -> StreamedValue:
    rate = builder.stage(op.end)
    positions = apply(builder, "add", builder.emit(Arange(rate.count)), builder.counter(rate.count))
    return StreamedValue(converted(builder, positions, op.dtype), 0, rate, op.end)


def expand(builder: PushGraphBuilder, op: Expand, axis: int, needs: Needs) -> StreamedValue:
    rate = builder.stage(op.size[axis], (), needs)
    return resulting(builder, replace(op, size=with_item(op.size, axis, rate.count)), axis, rate)


def recurrent(builder: PushGraphBuilder, op: Recurrent | Scan, rate: Rate) -> list[StreamedValue | Whole]:
    """`op` has this push's frames. States are carried in full width, as they are from one step to the next."""
    (sequence, *finals), (time, batch, _) = builder.node.types, op.time_major
    rows, states = sequence.shape[batch], list[tuple[Value, Value, Size]]()
    for given, final in zip(op.initial, finals):
        wide, held, kept = TensorType(final.dtype.compute_type, final.shape), rows, rows
        if given:  # it serves until a step has been taken
            counts = builder.hold(DelayBuffer(Tap(rate), first=1))
            held, kept = rows * counts.held, rows * counts.kept
        state = builder.state(replace(wide, shape=with_item(wide.shape, 1, held)))
        now = builder.emit(Splice((state, converted(builder, given, wide.dtype)), 1, 0, rows)) if given else state
        states.append((state, now, kept))
    initial = tuple(now for _, now, _ in states)
    op = replace(op, initial=initial) if isinstance(op, Scan) else replace(op, h=initial[0], c=(*initial, None)[1])
    if op.lengths:
        left = apply(builder, "clamp", apply(builder, "sub", op.lengths, builder.counter(rate.count)), 0)
        op = replace(op, lengths=converted(builder, left, DType.I32))
    # In a push with no frames every result is empty, so nothing runs, and the states stay as they are.
    stepped = (replace(now.type, shape=with_item(now.shape, 1, rows * minimum(rate.count, 1))) for now in initial)
    output, *ends = builder.typed(op, replace(sequence, shape=with_item(sequence.shape, time, rate.count)), *stepped)
    results: list[StreamedValue | Whole] = [StreamedValue(output, time, rate, sequence.shape[time])]
    for (state, now, kept), end, final in zip(states, ends, finals):
        builder.carry(state, Splice((end, now), 1, 0, kept))
        last = builder.emit(Splice((end, now), 1, 0, rows))
        results.append(Whole(converted(builder, last, final.dtype), late=builder.node))
    return results


def _remainders(size: Size, divisor: int) -> list[int]:
    """Those that a size may leave."""
    step = next(k for k in range(divisor, 0, -1) if divisor % k == 0 and isinstance(size % k, int))
    return list(range(fixed(size % step), divisor, step))


def _slide(
    builder: PushGraphBuilder,
    flow: StreamedValue,
    window: Window,
    mode: str,
    fill: Number,
    needs: Needs,
    counts_padding: bool = False,
) -> tuple[Value, Rate, Counts]:
    """The padded frames that this push's windows read, and the rate of their results."""
    last: Size = 0
    if mode != "constant":
        if mode == "circular" and (window.before, window.after) != (0, 0):
            raise builder.refuse("circular padding joins its end to its start")
        if builder.grows(window.after):
            raise builder.refuse(f"{mode} padding by `{window.after}` would have to hold the whole sequence")
        last = maximum(window.after, 0) + 1 if mode == "reflect" else 1
        needs += (Need(flow.rate, window.before + 1 if mode == "reflect" else 1),) * (window.before != 0)
    tap = Tap(flow.rate, window.reach, window.stride, window.before)
    rate = builder.stage(builder.node.types[0].shape[flow.axis], [tap], needs)
    primed = (mode, fill) == ("constant", 0) and isinstance(window.before, int) and not counts_padding
    hold = DelayBuffer(tap, rate, last, primed=primed)
    frames, counts = builder.window(flow, hold, "constant" if mode == "circular" else mode, fill)
    return frames, rate, counts


def resulting(builder: PushGraphBuilder, op: Op, axis: int, rate: Rate) -> StreamedValue:
    return StreamedValue(builder.sized(op, axis, rate.count), axis, rate, builder.node.types[0].shape[axis])


def _from(builder: PushGraphBuilder, flow: StreamedValue, start: Size, step: int, needs: Needs) -> StreamedValue:
    """Every `step`-th frame from `start` on, as far as the node's result goes."""
    tap, total = Tap(flow.rate, 1, step, -start), builder.node.types[0].shape[flow.axis]
    rate = builder.stage(total, [tap], needs)
    frames, _ = builder.window(flow, DelayBuffer(tap, rate))
    return StreamedValue(_every(builder, frames, flow.axis, step, rate.count), flow.axis, rate, total)


def _every(builder: PushGraphBuilder, frames: Value, axis: int, step: int, count: Size) -> Value:
    taken = frames if step == 1 else builder.emit(Slice(frames, axis, step=step))
    return reshaped(builder, taken, with_item(frames.shape, axis, count))
