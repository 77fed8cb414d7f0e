"""Follows the streamed dimension through a graph, and rewrites each operation to work a push at a time."""

from collections.abc import Sequence
from dataclasses import replace

from cgraph.compiler.ir.graph import Graph, Input, Node, Op, Value
from cgraph.compiler.ir.growth import limit
from cgraph.compiler.ir.sizes import Size, Symbolic, exact_quotient, symbol, symbols
from cgraph.compiler.ir.trees import leaves, replace_leaves, symbols_in, with_item
from cgraph.compiler.ir.types import TensorType
from cgraph.compiler.ops.convolution import Convolution
from cgraph.compiler.ops.cumulative import Cumulative
from cgraph.compiler.ops.filling import Expand
from cgraph.compiler.ops.frames import OverlapAdd, Unfold
from cgraph.compiler.ops.indexing import Arange, TakeAlongDim
from cgraph.compiler.ops.interpolation import Interpolate
from cgraph.compiler.ops.padding import Pad
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.pooling import Pool
from cgraph.compiler.ops.scattering import PutAlongDim
from cgraph.compiler.ops.shape import Cat, Reshape, Slice, reshaped
from cgraph.compiler.ops.splice import Splice
from cgraph.compiler.ops.transposed import TransposedConvolution
from cgraph.compiler.passes.cleanup import remove_dead_code
from cgraph.compiler.passes.widening import widen_halves
from cgraph.compiler.recurrence.along_time import AlongTime
from cgraph.compiler.recurrence.recurrent import Recurrent
from cgraph.compiler.recurrence.rows import sizes_beside_batch, with_batch
from cgraph.compiler.recurrence.scan import Scan
from cgraph.compiler.streams import rules
from cgraph.compiler.streams.frame_counts import ENDING, Need, Rate, Stage, Tap
from cgraph.compiler.streams.push_graph import PushGraph, PushGraphBuilder, StreamedValue, Whole

Tensor = StreamedValue | Whole
"""What a value of the program has become in the push graph."""


def derive_push_graph(graph: Graph, dim: str) -> PushGraph:
    """The graph of one push along `dim`. Raises a located `Mistake` if the program cannot stream along it."""
    # A delay buffer may store any value, even one that a whole run keeps inside a kernel.
    return _Deriver(widen_halves(graph, fused=False), dim).run()


class _Deriver:
    """Walks the program in order, and records what each of its values becomes in the push graph."""

    def __init__(self, source: Graph, dim: str) -> None:
        self._source, self._dim = source, dim
        self._constants = source.constants()
        self._push_graph = PushGraph(dim, Graph(source.name), Graph(source.name), [Stage(symbol(dim))])
        self._tensors: dict[Value, Tensor] = {}

    def run(self) -> PushGraph:
        """Builds the push graph. Nodes that do not depend on the streamed dimension go into its prelude."""
        push_graph, source = self._push_graph, self._source
        for label, value in source.inputs.items():
            if self._dim in symbols_in(value.type):
                builder = PushGraphBuilder(push_graph, value.node)
                self._tensors[value] = push_graph.chunks[label] = self._chunk(builder, label, value)
        unchanging: set[Node] = set()
        for node in source:
            has_dim = self._dim in symbols_in((node.op, node.types))
            if not has_dim and all(value.node in unchanging for value in node.op.operands):
                unchanging.add(node)
                push_graph.prelude.add(node)
                if node in self._constants:
                    push_graph.graph.add(node)
            elif not isinstance(node.op, Input):
                self._tensors |= zip(node.results, self._visit(PushGraphBuilder(push_graph, node)), strict=True)
        outputs = [self._output(label, value) for label, value in source.outputs.items()]
        states = [push_graph.states[label] for label in list(push_graph.graph.inputs)[len(push_graph.chunks) :]]
        push_graph.graph.outputs = {str(number): value for number, value in enumerate([*outputs, *states])}
        push_graph.graph = remove_dead_code(push_graph.graph)
        push_graph.prelude = remove_dead_code(push_graph.prelude)
        return push_graph

    def _chunk(self, builder: PushGraphBuilder, label: str, value: Value) -> StreamedValue:
        """The push graph's input for an input of the program that has the streamed dimension."""
        axis, *others = (k for k, size in enumerate(value.shape) if self._dim in symbols(size))
        if others or not builder.grows(value.shape[axis]):
            raise builder.refuse(f"the input `{label}`, {value.type}, does not grow along just one axis")
        rate = builder.stage(value.shape[axis])
        type = replace(value.type, shape=with_item(value.shape, axis, rate.count))
        return StreamedValue(builder.emit(Input(label, type)), axis, rate, value.shape[axis])

    def _tensor(self, value: Value) -> Tensor:
        """What a value has become. One from the prelude becomes a state that is carried unchanged, on first use."""
        if value.node in self._constants:
            return Whole(value)
        if value not in self._tensors:
            builder = PushGraphBuilder(self._push_graph, value.node)
            state = builder.state(replace(value.type, shape=value.shape or (1,)))
            builder.carry_whole(state, state)
            self._push_graph.prelude.outputs[list(self._push_graph.graph.inputs)[-1]] = value
            self._tensors[value] = Whole(reshaped(builder, state, value.shape))
        return self._tensors[value]

    def _visit(self, builder: PushGraphBuilder) -> Sequence[Tensor]:
        """Rewrites a node, according to whether its operands stream and whether it works along their frames."""
        node = builder.node
        operands = [self._tensor(value) for value in node.op.operands]
        streamed_operands = {k: each for k, each in enumerate(operands) if isinstance(each, StreamedValue)}
        if not streamed_operands:
            return self._whole(builder, operands)
        if isinstance(node.op, Reshape):
            frame_axes = rules.frame_axes(builder, node.op, streamed_operands[0])
            sizes = [size for k, size in enumerate(node.op.shape) if k not in frame_axes]
            return [rules.reshape(builder, node.op, streamed_operands[0], self._needs(builder, [], sizes))]
        axes = {node.op.mapped_axis(position, each.axis) for position, each in streamed_operands.items()}
        if axes == {None}:
            return self._along_time(builder, operands, list(streamed_operands.values()))
        axis, *others = axes
        if others or axis is None:
            raise builder.refuse(f"`{node.op.name}` combines every frame with every other")
        return self._frame_by_frame(builder, operands, axis)

    def _whole(self, builder: PushGraphBuilder, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        """Rewrites a node with no streamed operand. Only `arange` and `expand` can make a streamed result of that."""
        node = builder.node
        wholes = [each for each in operands if isinstance(each, Whole)]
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
        if not late and not all(limit(size, self._dim) for size in sizes):
            late = node
        needs = () if late else self._needs(builder, wholes, sizes)
        op = self._with_operands(node.op, operands)
        if isinstance(op, TakeAlongDim) and op.check and (late or needs):  # until then, an index may be anything
            op = replace(op, indices=apply(builder, "where", builder.is_due(needs, bool(late)), op.indices, 0))
        return [Whole(value, needs, late) for value in builder.typed(op, *node.types)]

    def _frame_by_frame(self, builder: PushGraphBuilder, operands: Sequence[Tensor], axis: int) -> Sequence[Tensor]:
        """Rewrites a node that treats each frame on its own. The frames lie along `axis` of its result."""
        node, shape = builder.node, builder.node.types[0].shape
        outer, *others = {each.outer for each in operands if isinstance(each, StreamedValue)}
        total = None if others else exact_quotient(shape[axis], outer)
        if total is None:
            raise builder.refuse(f"`{node.op.name}` combines axes that are folded in different ways")
        for position, (value, each) in enumerate(zip(node.op.operands, operands)):
            on_axis = (size for k, size in enumerate(value.shape) if node.op.mapped_axis(position, k) == axis)
            if isinstance(each, Whole) and not each.late and any(size != 1 for size in on_axis):
                raise builder.refuse(f"`{node.op.name}` ties its length to that of {value.type}, which does not stream")
        sizes = sizes_beside_batch(node.op.cell) if isinstance(node.op, Scan) else leaves(node.op, Symbolic)
        needs = self._needs(builder, operands, [*sizes, *with_item(shape, axis, 0)])
        op, rate = self._aligned(builder, operands, total, needs)
        if isinstance(op, Scan):
            op = replace(op, cell=with_batch(op.cell, outer * rate.count))
        axes = op.result_axes(len(node.types)) if isinstance(op, AlongTime) else [axis]
        types = (TensorType(t.dtype, with_item(t.shape, k, outer * rate.count)) for t, k in zip(node.types, axes))
        results = [StreamedValue(value, k, rate, total, outer) for value, k in zip(builder.typed(op, *types), axes)]
        if isinstance(op, TakeAlongDim | PutAlongDim):
            self._push_graph.indexed[results[0].piece.node] = results[0]
        return results

    def _along_time(
        self, builder: PushGraphBuilder, operands: Sequence[Tensor], streamed_operands: list[StreamedValue]
    ) -> Sequence[Tensor]:
        """Rewrites a node that works along the streamed axis by its rule, or refuses it if it has none."""
        node, streamed = builder.node, streamed_operands[0]
        op = self._with_operands(node.op, operands)
        shape = node.types[0].shape
        alone = streamed_operands == [operands[0]]  # only the first operand streams
        others = [size for k, size in enumerate(shape) if k != streamed.axis]
        if any(each.outer != 1 for each in streamed_operands):
            raise builder.refuse(f"`{op.name}` works along an axis that has the frames folded into it")
        match op:
            case Convolution() if alone and streamed.axis > 1:
                return [rules.convolution(builder, op, streamed, self._needs(builder, operands, others))]
            case TransposedConvolution() if alone and streamed.axis > 1:
                return [rules.transposed(builder, op, streamed, self._needs(builder, operands, others))]
            case Unfold(size=int(), step=int()):
                return [rules.unfold(builder, op, streamed, self._needs(builder, operands, others))]
            case OverlapAdd(size=int(), step=int()) if streamed.axis == op.dimension:
                return [rules.overlap_add(builder, op, streamed, self._needs(builder, operands, others))]
            case Cumulative():
                op, rate = self._aligned(builder, operands, streamed.total, self._needs(builder, operands, others))
                assert isinstance(op, Cumulative)
                return [rules.cumulative(builder, op, rate)]
            case Pool():
                return [rules.pool(builder, op, streamed, self._needs(builder, operands, others))]
            case Pad():
                others += [size for k, pair in enumerate(op.padding.amounts) if k != streamed.axis for size in pair]
                return [rules.pad(builder, op, streamed, self._needs(builder, operands, others))]
            case Interpolate() if repeats := op.repeats(streamed.axis):
                op, rate = self._aligned(builder, operands, streamed.total, self._needs(builder, operands, others))
                return [rules.resulting(builder, op, streamed.axis, replace(rate, scale=rate.scale * repeats))]
            case Slice():
                return [rules.sliced(builder, op, streamed, self._needs(builder, operands, others))]
            case Cat():
                leading = operands[: operands.index(streamed)]
                return [rules.cat(builder, op, operands, self._needs(builder, leading, others))]
            case Recurrent() | Scan() if self._steps_through(op, operands):
                if any(op.backwards):
                    raise builder.refuse(f"`{op.name}` runs backwards, so its first output depends on its last input")
                needs = self._needs(builder, operands, [*others, *leaves(op, Symbolic)])
                layer, rate = self._aligned(builder, operands, shape[streamed.axis], needs)
                assert isinstance(layer, Recurrent | Scan)
                return rules.recurrent(builder, layer, rate)
        reason = f"`{op.name}` reads the whole of axis {streamed.axis} of {node.op.operands[0].type} at once"
        raise builder.refuse(reason)

    def _steps_through(self, op: Recurrent | Scan, operands: Sequence[Tensor]) -> bool:
        """Whether just the layer's sequences stream, and each along the axis that the layer steps through."""
        axes = [each.axis if isinstance(each, StreamedValue) else None for each in operands]
        count = len(op.stepped)
        return axes == [op.time_major[0]] * count + [None] * (len(axes) - count)

    def _aligned(
        self, builder: PushGraphBuilder, operands: Sequence[Tensor], total: Size, needs: Sequence[Need]
    ) -> tuple[Op, Rate]:
        """The node's operation on the frames that all of its operands have, and the rate of those frames."""
        streamed_operands = [each for each in operands if isinstance(each, StreamedValue)]
        rate = streamed_operands[0].rate
        if needs or any(each.rate != rate for each in streamed_operands):
            rate = builder.stage(total, [Tap(each.rate) for each in streamed_operands], needs)
        delayed = {each: Whole(builder.delayed(each, rate)) for each in dict.fromkeys(streamed_operands)}
        aligned = [delayed[each] if isinstance(each, StreamedValue) else each for each in operands]
        return self._with_operands(builder.node.op, aligned), rate

    def _with_operands(self, op: Op, operands: Sequence[Tensor]) -> Op:
        """`op` with the push graph's values in place of its operands."""
        values = (each.piece if isinstance(each, StreamedValue) else each.value for each in operands)
        return replace_leaves(op, Value, dict(zip(op.operands, values)).__getitem__)

    def _needs(self, builder: PushGraphBuilder, operands: Sequence[Tensor], sizes: Sequence[Size]) -> tuple[Need, ...]:
        """What must have arrived before a frame can be computed from these operands and sizes."""
        name = builder.node.op.name
        wholes = [each for each in operands if isinstance(each, Whole)]
        if late := next((each.late for each in wholes if each.late), None):
            source = f"the `{late.op.name}` of line {late.span.line}"
            raise builder.refuse(f"every frame of `{name}` depends on {source}, which waits for the end of the stream")
        waits = (need for size in sizes for need in builder.settling(size, f"a size in `{name}`"))
        return tuple(dict.fromkeys([*(need for each in wholes for need in each.needs), *waits]))

    def _output(self, label: str, value: Value) -> Value:
        """The push graph's value for an output of the program. A `Whole` is given empty until the flush."""
        builder = PushGraphBuilder(self._push_graph, value.node)
        tensor = self._tensor(value)
        axes = [axis for axis, size in enumerate(value.shape) if self._dim in symbols(size)]
        self._push_graph.unstreamed.append(not axes)
        if isinstance(tensor, StreamedValue) and tensor.outer != 1:
            reason = f"the frames of the output `{label}` are folded into an axis, and so not in order"
            raise builder.refuse(reason, "give the frames an axis of their own, or put them outermost")
        if isinstance(tensor, StreamedValue) and not axes:
            tensor = rules.gathered(builder, tensor)
        if isinstance(tensor, Whole):
            whole = tensor.value if axes else reshaped(builder, tensor.value, (1, *value.shape))
            self._push_graph.output_axes.append(axis := min(axes, default=0))
            return builder.emit(Splice((whole,), axis, 0, whole.shape[axis] * ENDING))
        self._push_graph.output_rates.append(tensor.rate)
        self._push_graph.output_axes.append(tensor.axis)
        return tensor.piece
