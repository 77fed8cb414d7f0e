"""How each operation that works along the streamed axis is done a push at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace

from cgraph.compiler.ir.graph import Op, Value
from cgraph.compiler.ir.growth import limit
from cgraph.compiler.ir.sizes import Size, ceil_divide, exact_quotient, fixed, maximum, minimum, product, symbols
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import DType, Number, TensorType
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.convolution import Convolution
from cgraph.compiler.ops.filling import Expand
from cgraph.compiler.ops.indexing import Arange, as_tensor
from cgraph.compiler.ops.padding import Pad
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.pooling import AveragePool, Pool
from cgraph.compiler.ops.recurrent import Recurrent
from cgraph.compiler.ops.scan import Scan
from cgraph.compiler.ops.shape import Cat, Reshape, Slice, along_axis, reshaped
from cgraph.compiler.ops.transposed import TransposedConvolution
from cgraph.compiler.ops.windows import Window
from cgraph.compiler.streams.splice import Splice
from cgraph.compiler.streams.step import Flow, StepBuilder, Whole
from cgraph.compiler.streams.timetable import Counts, Hold, Need, Pace, Tap

Needs = tuple[Need, ...]


def convolution(builder: StepBuilder, op: Convolution, flow: Flow, needs: Needs) -> Flow:
    whole = builder.node.op.operands[0].shape
    window, mode = op.windows(whole)[flow.axis - 2], op.explicit_padding(whole).mode
    if op.padding[flow.axis - 2] == "same":
        lengths = (window.stride + rest for rest in _remainders(flow.total, window.stride))
        leads = {op.windows(with_item(whole, flow.axis, length))[flow.axis - 2].before for length in lengths}
        if len(leads) > 1:
            help = "give the padding as a pair `[before, after]`"
            raise builder.refuse('the padding that a strided "same" puts first depends on the whole length', help)
        window = replace(window, before=leads.pop())
    frames, pace, _ = _slide(builder, flow, window, mode, 0, needs)
    return resulting(builder, replace(op.without_padding(flow.axis), input=frames), flow.axis, pace)


def pool(builder: StepBuilder, op: Pool, flow: Flow, needs: Needs) -> Flow:
    axis, window = flow.axis, op.windows[flow.axis - op.leading]
    fill = 0 if isinstance(op, AveragePool) else -math.inf
    frames, pace, counts = _slide(builder, flow, window, "constant", fill, needs, counts_padding=True)
    result = resulting(builder, replace(op.without_padding(axis), input=frames), axis, pace)
    if not isinstance(op, AveragePool) or (margin := op.margin(axis)) is None:
        return result
    starts = apply(builder, "mul", builder.emit(Arange(pace.count)), window.stride)
    starts = along_axis(builder, starts, axis, frames.rank)
    limits = -counts.start - margin, counts.held + flow.pace.count - counts.start + margin
    tensors = (as_tensor(builder, each, DType.I64, {}) for each in limits)
    return replace(result, piece=op.recounted(builder, result.piece, axis, starts, *tensors))


def pad(builder: StepBuilder, op: Pad, flow: Flow, needs: Needs) -> Flow:
    amounts = op.padding.amounts
    needs += builder.settling(amounts[flow.axis][0], "the padding at its start")
    frames, pace, _ = _slide(builder, flow, Window(1, 1, 1, *amounts[flow.axis]), op.mode, op.value, needs)
    frames, op = (
        reshaped(builder, frames, with_item(frames.shape, flow.axis, pace.count)),
        op.without_padding(flow.axis),
    )
    if any(op.pad):
        return resulting(builder, replace(op, input=frames), flow.axis, pace)
    return Flow(frames, flow.axis, pace, builder.node.types[0].shape[flow.axis])


def transposed(builder: StepBuilder, op: TransposedConvolution, flow: Flow, needs: Needs) -> Flow:
    """Each input frame completes one stride of the uncut result. That is then cut."""
    axis, total, window = flow.axis, builder.node.types[0].shape[flow.axis], op.windows[flow.axis - 2]
    stride, earlier = window.stride, (window.reach - 1) // window.stride
    tap, strides = Tap(flow.pace, earlier + 1, 1, earlier), ceil_divide(total + window.before, stride)
    pace = builder.stage(strides, [tap], needs)
    overhang = window.reach - stride
    op = replace(
        op,
        input=builder.window(flow, Hold(tap, pace, primed=True))[0],
        padding=with_item(op.padding, axis - 2, (earlier * stride, max(overhang, 0))),
        output_padding=with_item(op.output_padding, axis - 2, max(-overhang, 0)),
    )
    pace = replace(pace, scale=pace.scale * stride)
    uncut = Flow(builder.sized(op, axis, pace.count), axis, pace, strides * stride)
    return uncut if (window.before, uncut.total) == (0, total) else _from(builder, uncut, window.before, 1, ())


def sliced(builder: StepBuilder, op: Slice, flow: Flow, needs: Needs) -> Flow | Whole:
    whole = builder.node.op
    assert isinstance(whole, Slice)
    (start, count), name = whole.extent(), builder.step.name
    if builder.is_long(count):
        return _from(builder, flow, start, op.step, needs + builder.settling(start, "the start of `slice`"))
    length = maximum((count - 1) * op.step + 1, 0)
    if not builder.is_long(start):
        cut, late = builder.cut(flow, Hold(Tap(flow.pace), first=start + length)), None
        if (ends := limit(start + length, name)) and limit(start, name) and limit(count, name):
            waits = (need for size in (start, count) for need in builder.settling(size, "a bound of `slice`"))
            needs += (Need(flow.pace, ends[0]), *waits)
        else:
            late = builder.node
    elif not builder.grows(flow.total - start):
        cut, late = builder.cut(flow, Hold(Tap(flow.pace), last=flow.total - start)), builder.node
        start = cut.counts.held + flow.pace.count - (flow.total - start)
    else:
        raise builder.refuse(f"the start of `slice`, `{start}`, is not known until the stream ends")
    frames = builder.emit(Splice(cut.pieces, flow.axis, start, length))
    return Whole(_every(builder, frames, flow.axis, op.step, count), needs, late)


def cat(builder: StepBuilder, op: Cat, tensors: Sequence[Flow | Whole], needs: Needs) -> Flow:
    """What comes before and after the one streamed tensor takes the place of padding."""
    (place, flow), *others = ((k, each) for k, each in enumerate(tensors) if isinstance(each, Flow))
    if others:
        raise builder.refuse("`cat` would have to hold all of one sequence until another has ended")
    heads, tails = op.tensors[:place], op.tensors[place + 1 :]
    before = sum(head.shape[op.dim] for head in heads)
    tap, total = Tap(flow.pace, before=before), builder.node.types[0].shape[op.dim]
    pace = builder.stage(total, [tap], needs + builder.settling(before, "the size of what `cat` puts first"))
    cut = builder.cut(flow, Hold(tap, pace))
    start = cut.counts.start + before
    return Flow(builder.emit(Splice((*heads, *cut.pieces, *tails), op.dim, start, pace.count)), op.dim, pace, total)


def frame_axes(builder: StepBuilder, op: Reshape, flow: Flow) -> list[int]:
    """Those of the result that get longer with the flow."""
    varying = [k for k, size in enumerate(op.shape) if builder.step.name in symbols(size)]
    return [k for k in varying if builder.grows(op.shape[k]) == builder.grows(flow.total)]


def reshape(builder: StepBuilder, op: Reshape, flow: Flow, needs: Needs) -> Flow:
    """Whatever lies outside the frames must stay there. Whatever lies within them may make more frames, or fewer."""
    source, growing = flow.piece.shape, frame_axes(builder, op, flow)
    axis, around = min(growing, default=0), product(source[: flow.axis]) * flow.outer
    outer = exact_quotient(around, product(op.shape[:axis])) if len(growing) == 1 else None
    if outer is None or (total := exact_quotient(op.shape[axis], outer)) is None:
        whole = builder.node.op.operands[0].type
        raise builder.refuse(f"where the frames of {whole} go in {list(op.shape)} depends on the whole length")
    given, wanted = product(source[flow.axis + 1 :]), product(op.shape[axis + 1 :])
    scale, piece = exact_quotient(flow.pace.scale * given, wanted), flow.piece
    if scale is not None and not needs:
        pace = replace(flow.pace, scale=scale)
    else:
        elements = replace(flow.pace, scale=flow.pace.scale * given)
        tap = Tap(elements, wanted, wanted)
        pace = builder.stage(total, [tap], needs)
        flat = Flow(reshaped(builder, piece, (around, elements.count)), 1, elements, flow.total * given)
        piece = builder.emit(Splice(builder.cut(flat, Hold(tap, pace)).pieces, 1, 0, pace.count * wanted))
    return Flow(reshaped(builder, piece, with_item(op.shape, axis, outer * pace.count)), axis, pace, total, outer)


def gathered(builder: StepBuilder, flow: Flow) -> Whole:
    """A flow of a fixed length, at the flush."""
    cut = builder.cut(flow, Hold(Tap(flow.pace), first=flow.total))
    return Whole(builder.emit(Splice(cut.pieces, flow.axis, 0, flow.total)), late=builder.node)


def arange(builder: StepBuilder, op: Arange) -> Flow:
    pace = builder.stage(op.end)
    positions = apply(builder, "add", builder.emit(Arange(pace.count)), builder.counter(pace.count))
    return Flow(converted(builder, positions, op.dtype), 0, pace, op.end)


def expand(builder: StepBuilder, op: Expand, axis: int, needs: Needs) -> Flow:
    pace = builder.stage(op.size[axis], (), needs)
    return resulting(builder, replace(op, size=with_item(op.size, axis, pace.count)), axis, pace)


def recurrent(builder: StepBuilder, op: Recurrent | Scan, pace: Pace) -> list[Flow | Whole]:
    """`op` has this push's frames. States are carried in full width, as they are from one step to the next."""
    (sequence, *finals), (time, batch, _) = builder.node.types, op.time_major
    rows, states = sequence.shape[batch], list[tuple[Value, Value, Size]]()
    for given, final in zip(op.initial, finals):
        wide, held, kept = TensorType(final.dtype.wide, final.shape), rows, rows
        if given:  # it serves until a step has been taken
            counts = builder.hold(Hold(Tap(pace), first=1))
            held, kept = rows * counts.held, rows * counts.kept
        state = builder.state(replace(wide, shape=with_item(wide.shape, 1, held)))
        now = builder.emit(Splice((state, converted(builder, given, wide.dtype)), 1, 0, rows)) if given else state
        states.append((state, now, kept))
    initial = tuple(now for _, now, _ in states)
    op = replace(op, initial=initial) if isinstance(op, Scan) else replace(op, h=initial[0], c=(*initial, None)[1])
    if op.lengths:
        left = apply(builder, "clamp", apply(builder, "sub", op.lengths, builder.counter(pace.count)), 0)
        op = replace(op, lengths=converted(builder, left, DType.I32))
    # In a push with no frames every result is empty, so nothing runs, and the states stay as they are.
    stepped = (replace(now.type, shape=with_item(now.shape, 1, rows * minimum(pace.count, 1))) for now in initial)
    output, *ends = builder.typed(op, replace(sequence, shape=with_item(sequence.shape, time, pace.count)), *stepped)
    results: list[Flow | Whole] = [Flow(output, time, pace, sequence.shape[time])]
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
    builder: StepBuilder,
    flow: Flow,
    window: Window,
    mode: str,
    fill: Number,
    needs: Needs,
    counts_padding: bool = False,
) -> tuple[Value, Pace, Counts]:
    """The padded frames that this push's windows read, and the pace of their results."""
    last: Size = 0
    if mode != "constant":
        if mode == "circular" and (window.before, window.after) != (0, 0):
            raise builder.refuse("circular padding joins its end to its start")
        if builder.grows(window.after):
            raise builder.refuse(f"{mode} padding by `{window.after}` would have to hold the whole sequence")
        last = maximum(window.after, 0) + 1 if mode == "reflect" else 1
        needs += (Need(flow.pace, window.before + 1 if mode == "reflect" else 1),) * (window.before != 0)
    tap = Tap(flow.pace, window.reach, window.stride, window.before)
    pace = builder.stage(builder.node.types[0].shape[flow.axis], [tap], needs)
    primed = (mode, fill) == ("constant", 0) and isinstance(window.before, int) and not counts_padding
    hold = Hold(tap, pace, last, primed=primed)
    frames, counts = builder.window(flow, hold, "constant" if mode == "circular" else mode, fill)
    return frames, pace, counts


def resulting(builder: StepBuilder, op: Op, axis: int, pace: Pace) -> Flow:
    return Flow(builder.sized(op, axis, pace.count), axis, pace, builder.node.types[0].shape[axis])


def _from(builder: StepBuilder, flow: Flow, start: Size, step: int, needs: Needs) -> Flow:
    """Every `step`-th frame from `start` on, as far as the node's result goes."""
    tap, total = Tap(flow.pace, 1, step, -start), builder.node.types[0].shape[flow.axis]
    pace = builder.stage(total, [tap], needs)
    frames, _ = builder.window(flow, Hold(tap, pace))
    return Flow(_every(builder, frames, flow.axis, step, pace.count), flow.axis, pace, total)


def _every(builder: StepBuilder, frames: Value, axis: int, step: int, count: Size) -> Value:
    taken = frames if step == 1 else builder.emit(Slice(frames, axis, step=step))
    return reshaped(builder, taken, with_item(frames.shape, axis, count))
