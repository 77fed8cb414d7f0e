"""The graph of one push, and the builder that adds its stages, delay buffers and other state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cgraph.compiler.ir.graph import Builder, Graph, Input, Node, Op, Order, Value
from cgraph.compiler.ir.growth import Growth, limit
from cgraph.compiler.ir.sizes import Size, symbols
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import DType, Number, TensorType
from cgraph.compiler.ops.filters import Filtering
from cgraph.compiler.ops.indexing import as_tensor
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.shape import permuted, reshaped
from cgraph.compiler.ops.splice import Splice
from cgraph.compiler.streams.frame_counts import ENDING, DelayBuffer, DelayCounts, Need, Rate, Stage, Tap
from cgraph.grammar.diagnostics import Code, Mistake

SETTLED = 1 << 24
"""A length of stream by which every size that a frame depends on must have reached its limit."""

_FEW_FRAMES = 1 << 10  # a result of at most this many frames is given whole


@dataclass(frozen=True)
class StreamedValue:
    """A tensor that arrives a few frames at a time.

    piece: its frames of this push, as a value of the push graph.
    axis: the axis that the frames lie along.
    rate: which frames each push has.
    total: how many frames it has in a whole run.
    outer: the product of the sizes that are folded into the axis outside the frames, such as `n` in `(n t)`.
    """

    piece: Value
    axis: int
    rate: Rate
    total: Size
    outer: Size = 1


@dataclass(frozen=True)
class Whole:
    """A tensor that each push computes whole, though it may not be right yet.

    needs: what must have arrived before it is right.
    late: if it is right only at the flush, the node that makes it so.
    """

    value: Value
    needs: tuple[Need, ...] = ()
    late: Node | None = None


@dataclass(frozen=True)
class Buffered:
    """What a delay buffer gives a push: the held frames, then the new ones, and the symbols that count them."""

    pieces: tuple[Value, Value]
    counts: DelayCounts


@dataclass
class PushGraph:
    """The graph that one push runs, with all that a stream needs to drive it.

    dim: the name of the streamed dimension.
    graph: its inputs are the chunks and then the state. Its outputs are the program's, and then the next state.
    prelude: runs once, on the inputs that do not stream. Each output is the first value of the state of that name. Any
        other state starts as zeros.
    stages, delay_buffers: what `FrameCounts` works out the graph's symbols from.
    states: the next value of each state, by the name of its input.
    chunks: the inputs that stream, by name.
    output_rates: the rates of the outputs that are given a push at a time.
    output_axes: the axis along which each output's pieces are joined.
    indexed: the frames of each node that reads or writes by index, frame by frame.
    unstreamed: for each output, whether it lacks the dimension. It then has a new first axis, which is empty until the
        flush.
    """

    dim: str
    graph: Graph
    prelude: Graph
    stages: list[Stage]
    delay_buffers: list[DelayBuffer] = field(default_factory=list)
    states: dict[str, Value] = field(default_factory=dict)
    chunks: dict[str, StreamedValue] = field(default_factory=dict)
    output_rates: list[Rate] = field(default_factory=list)
    output_axes: list[int] = field(default_factory=list)
    indexed: dict[Node, StreamedValue] = field(default_factory=dict)
    unstreamed: list[bool] = field(default_factory=list)


class PushGraphBuilder(Builder):
    """Emits the operations that do the work of one `node` of the program in the push graph."""

    def __init__(self, push_graph: PushGraph, node: Node) -> None:
        super().__init__(push_graph.graph, node.span)
        self.push_graph, self.node = push_graph, node
        self.dim = push_graph.dim

    def refuse(self, reason: str, help: str | None = None) -> Mistake:
        """The error to raise, at this node, for a program that cannot stream."""
        return Mistake(Code.STREAM, f"cannot stream along `{self.dim}`: {reason}", help, self.span)

    def typed(self, op: Op, *types: TensorType) -> tuple[Value, ...]:
        """Emits `op` with the given result types, bypassing its shape rule.

        Shape rules do not know that counts agree, or that a push may have no frames.
        """
        self.graph.add(node := Node(op, types, self.span))
        return node.results

    def sized(self, op: Op, axis: int, size: Size) -> Value:
        """Emits `op` with the type of the node's result, except that `axis` has this size."""
        whole = self.node.types[0]
        return self.typed(op, replace(whole, shape=with_item(whole.shape, axis, size)))[0]

    def grows(self, size: Size) -> bool:
        """Whether a size grows without bound as the stream gets longer."""
        return self.dim in symbols(size) and Growth(size, self.dim).slope != 0

    def is_long(self, frames: Size) -> bool:
        """Whether this many frames should be streamed: their number grows, or its limit is large."""
        varies = self.dim in symbols(frames)
        return self.grows(frames) or (varies and max(Growth(frames, self.dim).values()) > _FEW_FRAMES)

    def settling(self, size: Size, role: str) -> tuple[Need, ...]:
        """The need that the stream be long enough for a size to have reached its limit.

        It refuses a size that has none. `role` names the size in that error.
        """
        if not (found := limit(size, self.dim)) or found[1] > SETTLED:
            raise self.refuse(f"{role}, `{size}`, is not known until the stream ends")
        _, length = found
        return (Need(Rate(), length),) if length else ()

    def stage(self, total: Size, taps: Sequence[Tap] = (), needs: Sequence[Need] = ()) -> Rate:
        """The rate of a stage, which is added unless an equivalent one exists.

        Sharing stages gives tensors that keep in step the same rate, so that they are combined without a delay buffer.
        """
        for rate in (*(tap.source for tap in taps), *(need.source for need in needs)):
            self._expect_steady(rate)
        if not Growth(total, self.dim).seems_to_rise():
            raise self.refuse(f"the size `{total}` can fall as the stream gets longer")
        stages = self.push_graph.stages
        drifts = (total * tap.stride - stages[tap.source.stage].total * tap.source.scale for tap in taps)
        if self.grows(total) and any(map(self.grows, drifts)):
            lag = "so its frames would wait ever longer"
            raise self.refuse(f"the result of `{self.node.op.name}` grows at another rate than what it reads, {lag}")
        stage = Stage(total, tuple(dict.fromkeys(taps)), tuple(dict.fromkeys(needs)))
        if len(stage.taps) == 1 and not needs:
            tap = stage.taps[0]
            if (tap.stride, tap.before, total) == (1, tap.reach - 1, stages[tap.source.stage].total * tap.source.scale):
                return tap.source  # a causal window gives one frame for each that arrives
        if stage not in stages:
            stages.append(stage)
        return Rate(stages.index(stage))

    def state(self, type: TensorType) -> Value:
        """Adds a state: an input of the graph, whose value for the next push is set by `carry`."""
        return self.emit(Input(f"state {len(self.graph.inputs)}", type))

    def carry(self, state: Value, next: Splice) -> None:
        """Sets a state's value for the next push. As a `Splice` that nothing reads, it gets a buffer of its own."""
        assert isinstance(state.node.op, Input)
        self.push_graph.states[state.node.op.label] = self.emit(next)

    def carry_whole(self, state: Value, next: Value) -> None:
        self.carry(state, Splice((next,), 0, 0, next.shape[0]))

    def counter(self, count: Size) -> Value:
        """A state of one element that has the sum of `count` over all earlier pushes."""
        state = self.state(TensorType(DType.I64, (1,)))
        self.carry_whole(state, apply(self, "add", state, as_tensor(self, count, DType.I64, {})))
        return state

    def is_due(self, needs: Sequence[Need], late: bool) -> Value:
        """Whether a `Whole` is right yet, as a tensor of one element."""
        count = ENDING if late else self.stage(1, needs=needs).count
        return apply(self, "gt", apply(self, "add", self.counter(count), as_tensor(self, count, DType.I64, {})), 0)

    def add_delay_buffer(self, delay: DelayBuffer) -> DelayCounts:
        """Has each push count a delay buffer's frames. The caller makes the state that stores them."""
        self._expect_steady(delay.tap.source)
        self.push_graph.delay_buffers.append(delay)
        return DelayCounts.of(len(self.push_graph.delay_buffers) - 1)

    def _expect_steady(self, rate: Rate) -> None:
        """Refuses frames that cannot be counted, since their number for each input frame varies with the length."""
        if self.dim in symbols(rate.scale):
            raise self.refuse(f"the frames come in groups of `{rate.scale}`, which depends on the whole length")

    def buffered(self, streamed: StreamedValue, delay: DelayBuffer, order: Order | None = None) -> Buffered:
        """Passes a tensor through a new delay buffer, which stores its axes in the `order` that they are read in."""
        counts = self.add_delay_buffer(delay)
        order = order or tuple(range(streamed.piece.rank))
        new, axis = permuted(self, streamed.piece, order), order.index(streamed.axis)
        held = self.state(replace(new.type, shape=with_item(new.shape, axis, counts.held)))
        self.carry(held, Splice((held, new), axis, counts.dropped, counts.kept))
        return Buffered((permuted(self, held, tuple(map(order.index, range(len(order))))), streamed.piece), counts)

    def window(
        self, streamed: StreamedValue, delay: DelayBuffer, mode: str = "constant", fill: Number = 0
    ) -> tuple[Value, DelayCounts]:
        """The frames that a delay buffer's tap reads in this push, padded by `mode` or `fill`, and their counts."""
        op = self.node.op
        order = op.operand_order(None) if isinstance(op, Filtering) else None
        buffered = self.buffered(streamed, delay, order if order and len(order) == streamed.piece.rank else None)
        counts = buffered.counts
        return self.emit(Splice(buffered.pieces, streamed.axis, counts.start, counts.length, mode, fill)), counts

    def delayed(self, streamed: StreamedValue, target: Rate) -> Value:
        """A tensor's frames, delayed so that they line up with those of a `target` rate that lags behind it."""
        if streamed.rate == target:
            return streamed.piece
        shape, axis = streamed.piece.shape, streamed.axis
        if streamed.outer != 1:
            unfolded = (*shape[:axis], streamed.outer, streamed.rate.count, *shape[axis + 1 :])
            streamed = replace(streamed, piece=reshaped(self, streamed.piece, unfolded), axis=axis + 1)
        buffered = self.buffered(streamed, DelayBuffer(Tap(streamed.rate), target))
        frames = self.emit(Splice(buffered.pieces, streamed.axis, 0, target.count))
        return reshaped(self, frames, with_item(shape, axis, streamed.outer * target.count))
