"""How each operation that works along the streamed axis is done a push at a time.

A rule's `op` has the push graph's values as its operands, while `builder.node` is the program's own node, with the
sizes of a whole run. `needs` is what must have arrived before the rule may give a frame.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from cgraph.compiler.ir.graph import Op, Value
from cgraph.compiler.ir.growth import limit
from cgraph.compiler.ir.sizes import Size, ceil_div, exact_quotient, fixed, maximum, minimum, product, symbols
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import DType, Number, TensorType
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.convolution import Convolution
from cgraph.compiler.ops.cumulative import Cumulative
from cgraph.compiler.ops.filling import Expand
from cgraph.compiler.ops.frames import OverlapAdd, Unfold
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
from cgraph.compiler.streams.frame_counts import DelayBuffer, DelayCounts, Need, Rate, Tap
from cgraph.compiler.streams.push_graph import PushGraphBuilder, StreamedValue, Whole

Needs = tuple[Need, ...]


def convolution(builder: PushGraphBuilder, op: Convolution, streamed: StreamedValue, needs: Needs) -> StreamedValue:
    """Convolves the window that a delay buffer supplies, which has the padding along time in it already."""
    whole = builder.node.op.operands[0].shape
    window = op.windows(whole)[streamed.axis - 2]
    mode = op.explicit_padding(whole).mode
    if op.padding[streamed.axis - 2] == "same":
        lengths = (window.stride + rest for rest in _remainders(streamed.total, window.stride))
        shapes = (with_item(whole, streamed.axis, length) for length in lengths)
        leads = {op.windows(shape)[streamed.axis - 2].before for shape in shapes}
        if len(leads) > 1:
            help = "give the padding as a pair `[before, after]`"
            raise builder.refuse('the padding that a strided "same" puts first depends on the whole length', help)
        window = replace(window, before=leads.pop())
    frames, rate, _ = _slide(builder, streamed, window, mode, 0, needs)
    return resulting(builder, replace(op.without_padding(streamed.axis), input=frames), streamed.axis, rate)


def pool(builder: PushGraphBuilder, op: Pool, streamed: StreamedValue, needs: Needs) -> StreamedValue:
    """Pools the window that a delay buffer supplies. An average that leaves out padding is then rescaled."""
    axis, window = streamed.axis, op.windows[streamed.axis - op.leading]
    fill = 0 if isinstance(op, AveragePool) else -math.inf
    frames, rate, counts = _slide(builder, streamed, window, "constant", fill, needs, counts_padding=True)
    result = resulting(builder, replace(op.without_padding(axis), input=frames), axis, rate)
    if not isinstance(op, AveragePool) or (margin := op.margin(axis)) is None:
        return result
    starts = apply(builder, "mul", builder.emit(Arange(rate.count)), window.stride)
    starts = along_axis(builder, starts, axis, frames.rank)
    limits = -counts.start - margin, counts.held + streamed.rate.count - counts.start + margin
    tensors = (as_tensor(builder, each, DType.I64, {}) for each in limits)
    return replace(result, piece=op.recounted(builder, result.piece, axis, starts, *tensors))


def pad(builder: PushGraphBuilder, op: Pad, streamed: StreamedValue, needs: Needs) -> StreamedValue:
    """Pads along time as a window of one frame, and along the other axes as usual."""
    amounts = op.padding.amounts
    needs += builder.settling(amounts[streamed.axis][0], "the padding at its start")
    frames, rate, _ = _slide(builder, streamed, Window(1, 1, 1, *amounts[streamed.axis]), op.mode, op.value, needs)
    frames = reshaped(builder, frames, with_item(frames.shape, streamed.axis, rate.count))
    op = op.without_padding(streamed.axis)
    if any(op.pad):
        return resulting(builder, replace(op, input=frames), streamed.axis, rate)
    return StreamedValue(frames, streamed.axis, rate, builder.node.types[0].shape[streamed.axis])


def unfold(builder: PushGraphBuilder, op: Unfold, streamed: StreamedValue, needs: Needs) -> StreamedValue:
    """Cuts into frames the window that a delay buffer supplies."""
    samples, rate, _ = _slide(builder, streamed, Window(fixed(op.size), fixed(op.step), 1, 0, 0), "constant", 0, needs)
    return resulting(builder, replace(op, input=samples), streamed.axis, rate)


def transposed(
    builder: PushGraphBuilder, op: TransposedConvolution, streamed: StreamedValue, needs: Needs
) -> StreamedValue:
    """Streams a transposed convolution, which is an overlap-add of its filters."""
    axis = streamed.axis - 2
    window = op.windows[axis]
    overhang = window.reach - window.stride

    def part(frames: Value, start: int, length: Size) -> Op:
        padding = with_item(op.padding, axis, (start, max(overhang, 0)))
        extra = with_item(op.output_padding, axis, max(-overhang, 0))
        return replace(op, input=frames, padding=padding, output_padding=extra)

    return _overlap(builder, streamed, window, part, needs)


def overlap_add(builder: PushGraphBuilder, op: OverlapAdd, streamed: StreamedValue, needs: Needs) -> StreamedValue:
    def part(frames: Value, start: int, length: Size) -> Op:
        return replace(op, input=frames, start=start, length=length)

    return _overlap(builder, streamed, Window(fixed(op.size), fixed(op.step), 1, op.start, 0), part, needs)


def cumulative(builder: PushGraphBuilder, op: Cumulative, rate: Rate) -> StreamedValue:
    """Goes on from the last element of the push before, which is kept with all the digits that a whole run has."""
    counts = builder.add_delay_buffer(DelayBuffer(Tap(rate), first=1))
    frames, count = converted(builder, op.input, op.running_type), counts.held + rate.count
    last = builder.state(replace(frames.type, shape=with_item(frames.shape, op.dim, counts.held)))
    totals = builder.emit(replace(op, input=builder.emit(Splice((last, frames), op.dim, 0, count))))
    builder.carry(last, Splice((totals,), op.dim, count - counts.kept, counts.kept))
    piece = converted(builder, builder.emit(Splice((totals,), op.dim, counts.held, rate.count)), op.input.dtype)
    return StreamedValue(piece, op.dim, rate, builder.node.types[0].shape[op.dim])


def sliced(builder: PushGraphBuilder, op: Slice, streamed: StreamedValue, needs: Needs) -> StreamedValue | Whole:
    """Slices along time. A long slice streams; a short one is a `Whole`, from the first or the last frames."""
    whole = builder.node.op
    assert isinstance(whole, Slice)
    start, count = whole.extent()
    if builder.is_long(count):
        return _frames_from(builder, streamed, start, op.step, needs + builder.settling(start, "the start of `slice`"))
    length = maximum((count - 1) * op.step + 1, 0)
    if not builder.is_long(start):
        buffered = builder.buffered(streamed, DelayBuffer(Tap(streamed.rate), first=start + length))
        late = None
        if (ends := limit(start + length, builder.dim)) and limit(start, builder.dim) and limit(count, builder.dim):
            waits = (need for size in (start, count) for need in builder.settling(size, "a bound of `slice`"))
            needs += (Need(streamed.rate, ends[0]), *waits)
        else:
            late = builder.node
    elif not builder.grows(streamed.total - start):
        buffered = builder.buffered(streamed, DelayBuffer(Tap(streamed.rate), last=streamed.total - start))
        late = builder.node
        start = buffered.counts.held + streamed.rate.count - (streamed.total - start)
    else:
        raise builder.refuse(f"the start of `slice`, `{start}`, is not known until the stream ends")
    frames = builder.emit(Splice(buffered.pieces, streamed.axis, start, length))
    return Whole(_every(builder, frames, streamed.axis, op.step, count), needs, late)


def cat(builder: PushGraphBuilder, op: Cat, tensors: Sequence[StreamedValue | Whole], needs: Needs) -> StreamedValue:
    """Joins one streamed tensor with others along time. Those before and after it take the place of padding."""
    (place, streamed), *others = ((k, each) for k, each in enumerate(tensors) if isinstance(each, StreamedValue))
    if others:
        raise builder.refuse("`cat` would have to hold all of one sequence until another has ended")
    leading, trailing = op.tensors[:place], op.tensors[place + 1 :]
    before = sum(each.shape[op.dim] for each in leading)
    tap = Tap(streamed.rate, before=before)
    total = builder.node.types[0].shape[op.dim]
    rate = builder.stage(total, [tap], needs + builder.settling(before, "the size of what `cat` puts first"))
    buffered = builder.buffered(streamed, DelayBuffer(tap, rate))
    start = buffered.counts.start + before
    piece = builder.emit(Splice((*leading, *buffered.pieces, *trailing), op.dim, start, rate.count))
    return StreamedValue(piece, op.dim, rate, total)


def frame_axes(builder: PushGraphBuilder, op: Reshape, streamed: StreamedValue) -> list[int]:
    """The axes of a reshape's result that get longer with its streamed input."""
    varying = [k for k, size in enumerate(op.shape) if builder.dim in symbols(size)]
    return [k for k in varying if builder.grows(op.shape[k]) == builder.grows(streamed.total)]


def reshape(builder: PushGraphBuilder, op: Reshape, streamed: StreamedValue, needs: Needs) -> StreamedValue:
    """Reshapes a streamed tensor, buffering elements if a push may not have a whole number of the new frames.

    Whatever lies outside the frames must stay there. Whatever lies within them may make more frames, or fewer.
    """
    piece, source = streamed.piece, streamed.piece.shape
    growing = frame_axes(builder, op, streamed)
    axis = min(growing, default=0)
    around = product(source[: streamed.axis]) * streamed.outer
    outer = exact_quotient(around, product(op.shape[:axis])) if len(growing) == 1 else None
    if outer is None or (total := exact_quotient(op.shape[axis], outer)) is None:
        whole = builder.node.op.operands[0].type
        raise builder.refuse(f"where the frames of {whole} go in {list(op.shape)} depends on the whole length")
    given, wanted = product(source[streamed.axis + 1 :]), product(op.shape[axis + 1 :])  # elements in a frame
    scale = exact_quotient(streamed.rate.scale * given, wanted)
    if scale is not None and not needs:
        rate = replace(streamed.rate, scale=scale)
    else:
        elements = replace(streamed.rate, scale=streamed.rate.scale * given)
        tap = Tap(elements, wanted, wanted)
        rate = builder.stage(total, [tap], needs)
        flat = StreamedValue(reshaped(builder, piece, (around, elements.count)), 1, elements, streamed.total * given)
        buffered = builder.buffered(flat, DelayBuffer(tap, rate))
        piece = builder.emit(Splice(buffered.pieces, 1, 0, rate.count * wanted))
    piece = reshaped(builder, piece, with_item(op.shape, axis, outer * rate.count))
    return StreamedValue(piece, axis, rate, total, outer)


def gathered(builder: PushGraphBuilder, streamed: StreamedValue) -> Whole:
    """Collects all the frames of a streamed tensor of a fixed length, to give them at the flush."""
    buffered = builder.buffered(streamed, DelayBuffer(Tap(streamed.rate), first=streamed.total))
    return Whole(builder.emit(Splice(buffered.pieces, streamed.axis, 0, streamed.total)), late=builder.node)


def arange(builder: PushGraphBuilder, op: Arange) -> StreamedValue:
    """Counts on from where the previous push stopped."""
    rate = builder.stage(op.end)
    positions = apply(builder, "add", builder.emit(Arange(rate.count)), builder.counter(rate.count))
    return StreamedValue(converted(builder, positions, op.dtype), 0, rate, op.end)


def expand(builder: PushGraphBuilder, op: Expand, axis: int, needs: Needs) -> StreamedValue:
    """Repeats a tensor along an `axis` that grows with the stream, as far as this push goes."""
    rate = builder.stage(op.size[axis], (), needs)
    return resulting(builder, replace(op, size=with_item(op.size, axis, rate.count)), axis, rate)


def recurrent(builder: PushGraphBuilder, op: Recurrent | Scan, rate: Rate) -> list[StreamedValue | Whole]:
    """Runs a recurrent layer on this push's frames, which `op` has already, and carries its states to the next.

    States are carried in their compute type, as they are from one time step to the next.
    """
    sequences, finals = builder.node.types[: op.sequence_results], builder.node.types[op.sequence_results :]
    time, batch, _ = op.time_major
    rows = sequences[0].shape[batch]
    states: list[tuple[Value, Value, Size]] = []
    for given, final in zip(op.initial, finals):
        wide = TensorType(final.dtype.compute_type, final.shape)
        held = kept = rows
        if given:  # the carried state is empty until a step has been taken, so the splice gives the initial one
            counts = builder.add_delay_buffer(DelayBuffer(Tap(rate), first=1))
            held, kept = rows * counts.held, rows * counts.kept
        state = builder.state(replace(wide, shape=with_item(wide.shape, 1, held)))
        now = builder.emit(Splice((state, converted(builder, given, wide.dtype)), 1, 0, rows)) if given else state
        states.append((state, now, kept))
    initial = tuple(now for _, now, _ in states)
    op = op.with_initial(initial)
    if op.lengths:
        left = apply(builder, "clamp", apply(builder, "sub", op.lengths, builder.counter(rate.count)), 0)
        op = replace(op, lengths=converted(builder, left, DType.I32))
    # In a push with no frames every result is empty, so nothing runs, and the states stay as they are.
    stepped = (replace(now.type, shape=with_item(now.shape, 1, rows * minimum(rate.count, 1))) for now in initial)
    pieces = (replace(sequence, shape=with_item(sequence.shape, time, rate.count)) for sequence in sequences)
    emitted = builder.typed(op, *pieces, *stepped)
    outputs, ends = emitted[: len(sequences)], emitted[len(sequences) :]
    results: list[StreamedValue | Whole] = [
        StreamedValue(each, time, rate, sequences[0].shape[time]) for each in outputs
    ]
    for (state, now, kept), end, final in zip(states, ends, finals):
        builder.carry(state, Splice((end, now), 1, 0, kept))
        last = builder.emit(Splice((end, now), 1, 0, rows))
        results.append(Whole(converted(builder, last, final.dtype), late=builder.node))
    return results


def _remainders(size: Size, divisor: int) -> list[int]:
    """The remainders that a symbolic size may leave when it is divided by `divisor`."""
    step = next(k for k in range(divisor, 0, -1) if divisor % k == 0 and isinstance(size % k, int))
    return list(range(fixed(size % step), divisor, step))


def _slide(
    builder: PushGraphBuilder,
    streamed: StreamedValue,
    window: Window,
    mode: str,
    fill: Number,
    needs: Needs,
    counts_padding: bool = False,
) -> tuple[Value, Rate, DelayCounts]:
    """Adds a sliding window's stage and delay buffer. Gives the padded frames, the result's rate, and the counts.

    `counts_padding` is for a caller that must tell padding from real frames, which a primed buffer would hide.
    """
    last: Size = 0
    if mode != "constant":
        if mode == "circular" and (window.before, window.after) != (0, 0):
            raise builder.refuse("circular padding joins its end to its start")
        if builder.grows(window.after):
            raise builder.refuse(f"{mode} padding by `{window.after}` would have to hold the whole sequence")
        last = maximum(window.after, 0) + 1 if mode == "reflect" else 1
        if window.before != 0:  # the leading padding is copied from the first frames
            needs += (Need(streamed.rate, window.before + 1 if mode == "reflect" else 1),)
    tap = Tap(streamed.rate, window.reach, window.stride, window.before)
    rate = builder.stage(builder.node.types[0].shape[streamed.axis], [tap], needs)
    primed = (mode, fill) == ("constant", 0) and isinstance(window.before, int) and not counts_padding
    delay = DelayBuffer(tap, rate, last, primed=primed)
    frames, counts = builder.window(streamed, delay, "constant" if mode == "circular" else mode, fill)
    return frames, rate, counts


def _overlap(
    builder: PushGraphBuilder,
    streamed: StreamedValue,
    window: Window,
    part: Callable[[Value, int, Size], Op],
    needs: Needs,
) -> StreamedValue:
    """Streams a sum of overlapping windows. Each input frame completes one stride of that sum, before its cropping.

    `part` gives the operation that sums some frames, and keeps a length of the result from a start on.
    """
    axis, stride = streamed.axis, window.stride
    total = builder.node.types[0].shape[axis]
    earlier = (window.reach - 1) // stride  # how many earlier input frames reach into this one's stride
    tap = Tap(streamed.rate, earlier + 1, 1, earlier)
    strides = ceil_div(total + window.before, stride)
    rate = builder.stage(strides, [tap], needs)
    frames, _ = builder.window(streamed, DelayBuffer(tap, rate, primed=True))
    rate = replace(rate, scale=rate.scale * stride)
    piece = builder.sized(part(frames, earlier * stride, rate.count), axis, rate.count)
    uncut = StreamedValue(piece, axis, rate, strides * stride)
    return uncut if (window.before, uncut.total) == (0, total) else _frames_from(builder, uncut, window.before, 1, ())


def resulting(builder: PushGraphBuilder, op: Op, axis: int, rate: Rate) -> StreamedValue:
    """Emits `op`, and gives its result as the node's, streamed along `axis` at this rate."""
    return StreamedValue(builder.sized(op, axis, rate.count), axis, rate, builder.node.types[0].shape[axis])


def _frames_from(
    builder: PushGraphBuilder, streamed: StreamedValue, start: Size, step: int, needs: Needs
) -> StreamedValue:
    """Every `step`-th frame from `start` on, as far as the node's result goes."""
    tap = Tap(streamed.rate, 1, step, -start)
    total = builder.node.types[0].shape[streamed.axis]
    rate = builder.stage(total, [tap], needs)
    frames, _ = builder.window(streamed, DelayBuffer(tap, rate))
    return StreamedValue(_every(builder, frames, streamed.axis, step, rate.count), streamed.axis, rate, total)


def _every(builder: PushGraphBuilder, frames: Value, axis: int, step: int, count: Size) -> Value:
    """Every `step`-th of these frames, of which there are `count`."""
    taken = frames if step == 1 else builder.emit(Slice(frames, axis, step=step))
    return reshaped(builder, taken, with_item(frames.shape, axis, count))
