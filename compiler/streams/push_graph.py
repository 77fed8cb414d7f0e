"""The graph of one push, and the means to build it: stages, held frames and other state."""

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
from cgraph.compiler.streams.frame_counts import ENDING, Counts, DelayBuffer, Need, Rate, Stage, Tap
from cgraph.grammar.diagnostics import Code, Mistake

SETTLED = 1 << 24
"""A length of stream by which every size that a frame depends on must have reached its limit."""

_FEW_FRAMES = 1 << 10


@dataclass(frozen=True)
class StreamedValue:
    """A tensor that comes in pieces. Its `axis` has `total` frames in the whole run, each `outer` times over."""

    piece: Value
    axis: int
    rate: Rate
    total: Size
    outer: Size = 1


@dataclass(frozen=True)
class Whole:
    """A tensor that each push computes whole. It is right once its `needs` are met.

    If it is `late`, it is right only at the flush, because of that node.
    """

    value: Value
    needs: tuple[Need, ...] = ()
    late: Node | None = None


@dataclass(frozen=True)
class Cut:
    """What a hold gives a push: the frames that were held, then the new ones, and the symbols that count them."""

    pieces: tuple[Value, Value]
    counts: Counts


@dataclass
class PushGraph:
    """The graph's inputs are the chunks and then the state. Its outputs are the program's, and then the next state.

    A state starts as zeros, unless it is named as an output of the `prelude`, which has the inputs that do not stream.
    """

    name: str
    graph: Graph
    prelude: Graph
    stages: list[Stage]
    holds: list[DelayBuffer] = field(default_factory=list)
    states: dict[str, Value] = field(default_factory=dict)
    chunks: dict[str, StreamedValue] = field(default_factory=dict)
    rates: list[Rate] = field(default_factory=list)
    unstreamed: list[bool] = field(default_factory=list)
    """For each output: whether it lacks the dimension. It then has a new first axis, which is empty until the flush."""


class PushGraphBuilder(Builder):
    def __init__(self, step: PushGraph, node: Node) -> None:
        super().__init__(step.graph, node.span)
        self.step, self.node = step, node

    def refuse(self, reason: str, help: str | None = None) -> Mistake:
        return Mistake(Code.STREAM, f"cannot stream along `{self.step.name}`: {reason}", help, self.span)

    def typed(self, op: Op, *types: TensorType) -> tuple[Value, ...]:
        """Shape rules do not know that counts agree, or that a push may have no frames."""
        self.graph.add(node := Node(op, types, self.span))
        return node.results

    def sized(self, op: Op, axis: int, size: Size) -> Value:
        """`op` with the type of the node's result, but for one axis."""
        whole = self.node.types[0]
        return self.typed(op, replace(whole, shape=with_item(whole.shape, axis, size)))[0]

    def grows(self, size: Size) -> bool:
        return self.step.name in symbols(size) and Growth(size, self.step.name).rate != 0

    def is_long(self, frames: Size) -> bool:
        """Whether they had better come in pieces, even if their number has a limit."""
        varies = self.step.name in symbols(frames)
        return self.grows(frames) or (varies and max(Growth(frames, self.step.name).values()) > _FEW_FRAMES)

    def settling(self, size: Size, role: str) -> tuple[Need, ...]:
        """How long a stream must be for a size to stay as it is."""
        if not (found := limit(size, self.step.name)) or found[1] > SETTLED:
            raise self.refuse(f"{role}, `{size}`, is not known until the stream ends")
        return (Need(Rate(), found[1]),) * bool(found[1])

    def stage(self, total: Size, taps: Sequence[Tap] = (), needs: Sequence[Need] = ()) -> Rate:
        """Tensors that keep in step have the same rate, and so can be combined without holding either."""
        if not Growth(total, self.step.name).seems_to_rise():
            raise self.refuse(f"the size `{total}` can fall as the stream gets longer")
        drifts = (total * tap.stride - self.step.stages[tap.source.stage].total * tap.source.scale for tap in taps)
        if self.grows(total) and any(map(self.grows, drifts)):
            lag = "so its frames would wait ever longer"
            raise self.refuse(f"the result of `{self.node.op.name}` grows at another rate than what it reads, {lag}")
        stage, stages = Stage(total, tuple(dict.fromkeys(taps)), tuple(dict.fromkeys(needs))), self.step.stages
        if len(stage.taps) == 1 and not needs:
            tap = stage.taps[0]
            if (tap.stride, tap.before, total) == (1, tap.reach - 1, stages[tap.source.stage].total * tap.source.scale):
                return tap.source
        if stage not in stages:
            stages.append(stage)
        return Rate(stages.index(stage))

    def state(self, type: TensorType) -> Value:
        return self.emit(Input(f"state {len(self.graph.inputs)}", type))

    def carry(self, state: Value, next: Splice) -> None:
        """Being a `Splice` that nothing reads, the next state gets a buffer of its own."""
        assert isinstance(state.node.op, Input)
        self.step.states[state.node.op.label] = self.emit(next)

    def carry_whole(self, state: Value, next: Value) -> None:
        self.carry(state, Splice((next,), 0, 0, next.shape[0]))

    def counter(self, count: Size) -> Value:
        """How many frames came before this push's `count`."""
        state = self.state(TensorType(DType.I64, (1,)))
        self.carry_whole(state, apply(self, "add", state, as_tensor(self, count, DType.I64, {})))
        return state

    def is_due(self, needs: Sequence[Need], late: bool) -> Value:
        """Whether a `Whole` is right yet, as a tensor of one element."""
        count = ENDING if late else self.stage(1, needs=needs).count
        return apply(self, "gt", apply(self, "add", self.counter(count), as_tensor(self, count, DType.I64, {})), 0)

    def hold(self, hold: DelayBuffer) -> Counts:
        self.step.holds.append(hold)
        return Counts.of(len(self.step.holds) - 1)

    def cut(self, flow: StreamedValue, hold: DelayBuffer, order: Order | None = None) -> Cut:
        """Frames are stored in the `order` in which they will be read."""
        counts, order = self.hold(hold), order or tuple(range(flow.piece.rank))
        new, axis = permuted(self, flow.piece, order), order.index(flow.axis)
        held = self.state(replace(new.type, shape=with_item(new.shape, axis, counts.held)))
        self.carry(held, Splice((held, new), axis, counts.dropped, counts.kept))
        return Cut((permuted(self, held, tuple(map(order.index, range(len(order))))), flow.piece), counts)

    def window(
        self, flow: StreamedValue, hold: DelayBuffer, mode: str = "constant", fill: Number = 0
    ) -> tuple[Value, Counts]:
        """What the target's frames of this push read, with any padding."""
        op = self.node.op
        order = op.operand_order(None) if isinstance(op, Filtering) else None
        cut = self.cut(flow, hold, order if order and len(order) == flow.piece.rank else None)
        return self.emit(Splice(cut.pieces, flow.axis, cut.counts.start, cut.counts.length, mode, fill)), cut.counts

    def delayed(self, flow: StreamedValue, target: Rate) -> Value:
        """The frames of a flow that go with those of a slower one."""
        if flow.rate == target:
            return flow.piece
        shape, axis = flow.piece.shape, flow.axis
        if flow.outer != 1:
            apart = reshaped(self, flow.piece, (*shape[:axis], flow.outer, flow.rate.count, *shape[axis + 1 :]))
            flow = replace(flow, piece=apart, axis=axis + 1)
        cut = self.cut(flow, DelayBuffer(Tap(flow.rate), target))
        frames = self.emit(Splice(cut.pieces, flow.axis, 0, target.count))
        return reshaped(self, frames, with_item(shape, axis, flow.outer * target.count))
