"""Follows the streamed dimension through a graph, and has each operation work a push at a time, or refuses it."""

from collections.abc import Sequence
from dataclasses import replace

from cgraph.compiler.ir.graph import Graph, Input, Node, Op, Value
from cgraph.compiler.ir.growth import limit
from cgraph.compiler.ir.sizes import Size, Symbolic, exact_quotient, symbol, symbols
from cgraph.compiler.ir.trees import leaves, replace_leaves, symbols_in, with_item
from cgraph.compiler.ir.types import TensorType
from cgraph.compiler.ops.convolution import Convolution
from cgraph.compiler.ops.filling import Expand
from cgraph.compiler.ops.indexing import Arange, TakeAlongDim
from cgraph.compiler.ops.interpolation import Interpolate
from cgraph.compiler.ops.padding import Pad
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.pooling import Pool
from cgraph.compiler.ops.shape import Cat, Reshape, Slice, reshaped
from cgraph.compiler.ops.splice import Splice
from cgraph.compiler.ops.transposed import TransposedConvolution
from cgraph.compiler.passes.cleanup import remove_dead_code
from cgraph.compiler.passes.widening import widen_halves
from cgraph.compiler.recurrence.recurrent import Recurrent
from cgraph.compiler.recurrence.scan import Scan
from cgraph.compiler.streams import rules
from cgraph.compiler.streams.frame_counts import ENDING, Need, Rate, Stage, Tap
from cgraph.compiler.streams.push_graph import PushGraph, PushGraphBuilder, StreamedValue, Whole

Tensor = StreamedValue | Whole


def derive_push_graph(graph: Graph, name: str) -> PushGraph:
    """Raises a located `Mistake` if the graph cannot stream along the dimension."""
    # A delay may store any value, even one that a whole run keeps inside a kernel.
    return _Deriver(widen_halves(graph, fused=False), name).run()


class _Deriver:
    def __init__(self, source: Graph, name: str) -> None:
        self._source, self._name, self._constants = source, name, source.constants()
        self._step = PushGraph(name, Graph(source.name), Graph(source.name), [Stage(symbol(name))])
        self._tensors: dict[Value, Tensor] = {}

    def run(self) -> PushGraph:
        step, source = self._step, self._source
        for label, value in source.inputs.items():
            if self._name in symbols_in(value.type):
                self._tensors[value] = step.chunks[label] = self._chunk(
                    PushGraphBuilder(step, value.node), label, value
                )
        unchanging: set[Node] = set()
        for node in source:
            if self._name not in symbols_in((node.op, node.types)) and all(
                v.node in unchanging for v in node.op.operands
            ):
                unchanging.add(node)
                step.prelude.add(node)
                if node in self._constants:
                    step.graph.add(node)
            elif not isinstance(node.op, Input):
                self._tensors |= zip(node.results, self._visit(PushGraphBuilder(step, node)), strict=True)
        outputs = [
            self._output(PushGraphBuilder(step, value.node), label, value) for label, value in source.outputs.items()
        ]
        states = [step.states[label] for label in list(step.graph.inputs)[len(step.chunks) :]]
        step.graph.outputs = {str(number): value for number, value in enumerate([*outputs, *states])}
        step.graph, step.prelude = remove_dead_code(step.graph), remove_dead_code(step.prelude)
        return step

    def _chunk(self, builder: PushGraphBuilder, label: str, value: Value) -> StreamedValue:
        axis, *others = (k for k, size in enumerate(value.shape) if self._name in symbols(size))
        if others or not builder.grows(value.shape[axis]):
            raise builder.refuse(f"the input `{label}`, {value.type}, does not grow along just one axis")
        rate = builder.stage(value.shape[axis])
        type = replace(value.type, shape=with_item(value.shape, axis, rate.count))
        return StreamedValue(builder.emit(Input(label, type)), axis, rate, value.shape[axis])

    def _tensor(self, value: Value) -> Tensor:
        """What does not change is computed before the first push, and carried."""
        if value.node in self._constants:
            return Whole(value)
        if value not in self._tensors:
            builder = PushGraphBuilder(self._step, value.node)
            state = builder.state(replace(value.type, shape=value.shape or (1,)))
            builder.carry_whole(state, state)
            self._step.prelude.outputs[list(self._step.graph.inputs)[-1]] = value
            self._tensors[value] = Whole(reshaped(builder, state, value.shape))
        return self._tensors[value]

    def _visit(self, builder: PushGraphBuilder) -> Sequence[Tensor]:
        node = builder.node
        operands = [self._tensor(value) for value in node.op.operands]
        flows = {position: each for position, each in enumerate(operands) if isinstance(each, StreamedValue)}
        if not flows:
            return self._whole(builder, operands)
        if isinstance(node.op, Reshape):
            frame_axes = rules.frame_axes(builder, node.op, flows[0])
            sizes = [size for k, size in enumerate(node.op.shape) if k not in frame_axes]
            return [rules.reshape(builder, node.op, flows[0], self._needs(builder, [], sizes))]
        axes = {node.op.mapped_axis(position, flow.axis) for position, flow in flows.items()}
        if axes == {None}:
            return self._along_time(builder, operands, list(flows.values()))
        axis, *others = axes
        if others or axis is None:
            raise builder.refuse(f"`{node.op.name}` combines every frame with every other")
        return self._frame_by_frame(builder, operands, axis)

    def _whole(self, builder: PushGraphBuilder, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        node, wholes = builder.node, [each for each in operands if isinstance(each, Whole)]
        sizes = list(leaves((node.op, node.types), Symbolic))
        if isinstance(node.op, Arange) and builder.is_long(node.op.end):
            return [rules.arange(builder, node.op)]
        late = next((each.late for each in wholes if each.late), None)
        if isinstance(node.op, Expand) and len(long := list(filter(builder.grows, node.op.size))) == 1:
            axis = node.op.size.index(long[0])
            needs = self._needs(builder, wholes, with_item(node.types[0].shape, axis, 0))
            return [rules.expand(builder, replace(node.op, input=wholes[0].value), axis, needs)]
        if any(map(builder.grows, leaves(node.types, Symbolic))):
            raise builder.refuse(f"`{node.op.name}` makes a sequence out of tensors that do not stream")
        late = late or (None if all(limit(size, self._name) for size in sizes) else node)
        needs = () if late else self._needs(builder, wholes, sizes)
        op = self._on(node.op, operands)
        if isinstance(op, TakeAlongDim) and op.check and (late or needs):  # until then, an index may be anything
            op = replace(op, indices=apply(builder, "where", builder.is_due(needs, bool(late)), op.indices, 0))
        return [Whole(value, needs, late) for value in builder.typed(op, *node.types)]

    def _frame_by_frame(self, builder: PushGraphBuilder, operands: Sequence[Tensor], axis: int) -> Sequence[Tensor]:
        node, shape = builder.node, builder.node.types[0].shape
        outer, *others = {each.outer for each in operands if isinstance(each, StreamedValue)}
        total = None if others else exact_quotient(shape[axis], outer)
        if total is None:
            raise builder.refuse(f"`{node.op.name}` combines axes that are folded in different ways")
        for position, (value, each) in enumerate(zip(node.op.operands, operands)):
            on_axis = (size for k, size in enumerate(value.shape) if node.op.mapped_axis(position, k) == axis)
            if isinstance(each, Whole) and not each.late and any(size != 1 for size in on_axis):
                raise builder.refuse(f"`{node.op.name}` ties its length to that of {value.type}, which does not stream")
        needs = self._needs(builder, operands, [*leaves(node.op, Symbolic), *with_item(shape, axis, 0)])
        op, rate = self._in_step(builder, operands, total, needs)
        if isinstance(op, Scan):
            op = replace(op, cell=op.cell.with_batch(outer * rate.count))
        axes = [axis, *[1] * len(node.types[1:])]  # a recurrent layer's states have its batch on axis 1
        types = (TensorType(t.dtype, with_item(t.shape, k, outer * rate.count)) for t, k in zip(node.types, axes))
        return [StreamedValue(value, k, rate, total, outer) for value, k in zip(builder.typed(op, *types), axes)]

    def _along_time(
        self, builder: PushGraphBuilder, operands: Sequence[Tensor], flows: list[StreamedValue]
    ) -> Sequence[Tensor]:
        node, flow, op = builder.node, flows[0], self._on(builder.node.op, operands)
        shape, alone = node.types[0].shape, flows == [operands[0]]
        others = [size for k, size in enumerate(shape) if k != flow.axis]
        if any(each.outer != 1 for each in flows):
            raise builder.refuse(f"`{op.name}` works along an axis that has the frames folded into it")
        match op:
            case Convolution() if alone and flow.axis > 1:
                return [rules.convolution(builder, op, flow, self._needs(builder, operands, others))]
            case TransposedConvolution() if alone and flow.axis > 1:
                return [rules.transposed(builder, op, flow, self._needs(builder, operands, others))]
            case Pool():
                return [rules.pool(builder, op, flow, self._needs(builder, operands, others))]
            case Pad():
                others += [size for k, pair in enumerate(op.padding.amounts) if k != flow.axis for size in pair]
                return [rules.pad(builder, op, flow, self._needs(builder, operands, others))]
            case Interpolate() if repeats := op.repeats(flow.axis):
                op, rate = self._in_step(builder, operands, flow.total, self._needs(builder, operands, others))
                return [rules.resulting(builder, op, flow.axis, replace(rate, scale=rate.scale * repeats))]
            case Slice():
                return [rules.sliced(builder, op, flow, self._needs(builder, operands, others))]
            case Cat():
                heads = operands[: operands.index(flow)]
                return [rules.cat(builder, op, operands, self._needs(builder, heads, others))]
            case Recurrent() | Scan() if self._steps_through(op, operands):
                if any(op.backwards):
                    raise builder.refuse(f"`{op.name}` runs backwards, so its first output depends on its last input")
                stepping, rate = self._in_step(
                    builder, operands, shape[flow.axis], self._needs(builder, operands, others)
                )
                assert isinstance(stepping, Recurrent | Scan)
                return rules.recurrent(builder, stepping, rate)
        raise builder.refuse(f"`{op.name}` reads the whole of axis {flow.axis} of {node.op.operands[0].type} at once")

    def _steps_through(self, op: Recurrent | Scan, operands: Sequence[Tensor]) -> bool:
        axes = [each.axis if isinstance(each, StreamedValue) else None for each in operands]
        count = len(op.stepped)
        return axes == [op.time_major[0]] * count + [None] * (len(axes) - count)

    def _in_step(
        self, builder: PushGraphBuilder, operands: Sequence[Tensor], total: Size, needs: Sequence[Need]
    ) -> tuple[Op, Rate]:
        """The node's operation on the frames that all of its operands have."""
        flows, op = [each for each in operands if isinstance(each, StreamedValue)], builder.node.op
        rate = flows[0].rate
        if needs or any(flow.rate != rate for flow in flows):
            rate = builder.stage(total, [Tap(flow.rate) for flow in flows], needs)
        delayed = {flow: Whole(builder.delayed(flow, rate)) for flow in dict.fromkeys(flows)}
        return self._on(op, [delayed[each] if isinstance(each, StreamedValue) else each for each in operands]), rate

    def _on(self, op: Op, operands: Sequence[Tensor]) -> Op:
        values = (each.piece if isinstance(each, StreamedValue) else each.value for each in operands)
        return replace_leaves(op, Value, dict(zip(op.operands, values)).__getitem__)

    def _needs(self, builder: PushGraphBuilder, operands: Sequence[Tensor], sizes: Sequence[Size]) -> tuple[Need, ...]:
        """What must have come before a frame can be computed from these operands and sizes."""
        name, wholes = builder.node.op.name, [each for each in operands if isinstance(each, Whole)]
        if late := next((each.late for each in wholes if each.late), None):
            source = f"the `{late.op.name}` of line {late.span.line}"
            raise builder.refuse(f"every frame of `{name}` depends on {source}, which waits for the end of the stream")
        waits = (need for size in sizes for need in builder.settling(size, f"a size in `{name}`"))
        return tuple(dict.fromkeys([*(need for each in wholes for need in each.needs), *waits]))

    def _output(self, builder: PushGraphBuilder, label: str, value: Value) -> Value:
        tensor = self._tensor(value)
        axes = [axis for axis, size in enumerate(value.shape) if self._name in symbols(size)]
        self._step.unstreamed.append(not axes)
        if isinstance(tensor, StreamedValue) and tensor.outer != 1:
            help = "give the frames an axis of their own, or put them outermost"
            raise builder.refuse(
                f"the frames of the output `{label}` are folded into an axis, and so not in order", help
            )
        if isinstance(tensor, StreamedValue) and not axes:
            tensor = rules.gathered(builder, tensor)
        if isinstance(tensor, Whole):
            whole = tensor.value if axes else reshaped(builder, tensor.value, (1, *value.shape))
            axis = min(axes, default=0)
            return builder.emit(Splice((whole,), axis, 0, whole.shape[axis] * ENDING))
        self._step.rates.append(tensor.rate)
        return tensor.piece
