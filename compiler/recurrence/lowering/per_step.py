"""Lowers a layer to ordinary kernels that are launched at every step. It serves any cell, type and size."""

import functools
from collections.abc import Mapping
from dataclasses import replace

from cgraph.compiler.ir.cell import Cell, State
from cgraph.compiler.ir.graph import Builder, Graph, Input, Node, Order, Value
from cgraph.compiler.ir.sizes import Size, ceil_div, product
from cgraph.compiler.ir.types import DType, TensorType
from cgraph.compiler.kernels.loops import Job, copy_kernels, copying, filling, jobs_kernels
from cgraph.compiler.kernels.program import Alternative, Loop, LoopSlice
from cgraph.compiler.kernels.step import Step
from cgraph.compiler.kernels.target import Target
from cgraph.compiler.kernels.views import ALIGNMENT, Buffer, View, allocate, channels_last, row_major
from cgraph.compiler.kernels.writer import Index, Writer
from cgraph.compiler.lowering.lower import lower_part
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.filters import Filtering
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.shape import Slice, along_axis
from cgraph.compiler.recurrence.hoisting import hoist
from cgraph.compiler.recurrence.in_f32 import WidenedGraph
from cgraph.compiler.recurrence.lowering.operands import LayerOperands
from cgraph.compiler.recurrence.slicing import slicing_first


def per_step(cell: Cell, layer: LayerOperands, target: Target) -> Alternative:
    """The alternative that runs the hoisted work, and then a loop of ordinary kernels for each direction."""
    cell = cell.pruned()
    cell = slicing_first(cell, functools.partial(_is_sum_of_gates, cell.graph))
    hoisted = hoist(cell, layer.steps, len(layer.backwards))
    kernels, views = layer.lower_before(hoisted, (v for each in hoisted.supplies for v in each.values()), target)
    steps: list[Step] = [*kernels]
    for direction, supplies in enumerate(hoisted.supplies):
        given = {value: views[source] for value, source in supplies.items()}
        steps += _Direction(cell, layer, direction, given).lowered(hoisted.loop, target)
    return Alternative("kernels for each step", tuple(steps))


def output_order(cell: Cell, value: Value) -> Order:
    """The layout in which a step leaves a state or an output: that of the cell's convolutions, if it has any."""
    is_image = any(isinstance(node.op, Filtering) and Value(node).rank == value.rank for node in cell.graph)
    return channels_last(value.rank) if is_image else row_major(value.rank)


def _is_sum_of_gates(graph: Graph, node: Node) -> bool:
    """Whether a node is a sum that is only cut. With its operands cut instead, all the arithmetic is one kernel."""
    value = Value(node)
    is_only_cut = all(isinstance(user.op, Slice) for user in graph.users(value)) or graph.has_one_use(value)
    return node.op.name in ("add", "sub") and is_only_cut and not graph.is_output(value)


class _Direction:
    """Builds the steps of one direction: copies in, the loop, and copies out.

    A sequence has a slab for every step, which the loop reads or writes in place if it can. A state has two, which
    steps use in turn, for each type in which it is read. If it is an output too, the next step reads that.
    """

    def __init__(self, cell: Cell, layer: LayerOperands, direction: int, given: Mapping[Value, View]) -> None:
        self._cell, self._layer, self._direction, self._given = cell, layer, direction, given
        self._graph, self._inputs = Graph(cell.graph.name), list[View]()
        self._before, self._after = list[Job](), list[tuple[View, View]]()
        self._slices: list[LoopSlice] = []
        self._carried: dict[tuple[State, DType], tuple[Value, View]] = {}

    def lowered(self, loop: list[Node], target: Target) -> list[Step]:
        cell, layer = self._cell, self._layer
        step = WidenedGraph(self._graph, loop, self._source)
        builder = Builder(self._graph, cell.outputs[0].node.span)
        real = self._real_steps(layer.lengths) if layer.lengths else None

        def if_real(new: Value, old: Value | bool) -> Value:
            return apply(builder, "where", along_axis(builder, real, 0, new.rank), new, old) if real else new

        outputs = [if_real(step.read(value, False), False) for value in cell.outputs]
        for state in (state for state in cell.states if state.name in layer.final):
            if not any(state == each for each, _ in self._carried):
                self._source(state.before, state.before.dtype.compute_type)
        nexts: dict[tuple[State, DType], Value] = {}
        while waiting := [key for key in self._carried if key not in nexts]:  # one state may read another
            for state, dtype in waiting:
                new = converted(builder, step.read(state.after, dtype == dtype.compute_type), dtype)
                nexts[state, dtype] = if_real(new, self._carried[state, dtype][0])

        results = [*outputs, *nexts.values()]
        orders = {value: output_order(cell, value) for value in results}
        kernels, views = lower_part(self._graph, self._inputs, results, target, orders)
        written = [(value, self._output_slabs(value, view), 0) for value, view in zip(outputs, layer.outputs)]
        for (state, dtype), value in nexts.items():
            shown = next((slabs for each, slabs, _ in written[: len(outputs)] if each == value), None)
            if own := self._carry(state, self._carried[state, dtype][1], shown):
                written.append((value, own, 1))
        movable, copies = {view.buffer for kernel in kernels for view in kernel.outputs}, []
        for value, slabs, first in written:
            view, slab = views[value], _slab(slabs)
            if view.buffer in movable and view.as_dense(slab.order) and view.buffer.elements == product(view.shape):
                movable.remove(view.buffer)
                self._slices.append(LoopSlice(view.buffer, slabs, first))  # its kernel then writes it in place
            else:
                self._slices.append(LoopSlice(slab.buffer, slabs, first))
                copies.append((view, slab))
        loop_step = Loop(layer.steps, tuple(self._slices), (*kernels, *copy_kernels(copies)))
        return [*jobs_kernels("copy", self._before), loop_step, *copy_kernels(self._after)]

    def _source(self, value: Value, dtype: DType) -> Value:
        """The step's input for a state in some type, or for what is supplied."""
        if state := next((state for state in self._cell.states if state.before == value), None):
            if (state, dtype) not in self._carried:
                view = allocate(dtype, value.shape, output_order(self._cell, value))
                self._carried[state, dtype] = self._input(view), view
            return self._carried[state, dtype][0]
        view = self._given[value]
        return self._input(self._stepping(self._in_order(view)) if view.rank > value.rank else view)

    def _input(self, view: View) -> Value:
        self._inputs.append(view)
        type = TensorType(view.dtype, view.shape)
        return Builder(self._graph, self._cell.outputs[0].node.span).emit(Input(str(len(self._inputs)), type))

    def _stepping(self, sequence: View) -> View:
        """One step of a sequence that the loop reads."""
        if not self._is_aligned(replace(sequence, offset=0)):
            slabs = _slabs(allocate(sequence.dtype, sequence.shape[1:], _slab(sequence).order), self._layer.steps)
            self._before.append(copying(sequence, slabs))
            sequence = slabs
        buffer = Buffer(sequence.dtype, sequence.buffer.elements)
        self._slices.append(LoopSlice(buffer, replace(sequence, offset=0), 0))
        return View(buffer, sequence.shape[1:], sequence.strides[1:], sequence.offset)

    def _real_steps(self, lengths: View) -> Value:
        """The step's input that says which rows have not ended."""
        slabs = _slabs(allocate(DType.BOOL, (self._layer.batch,)), self._layer.steps)

        def element(writer: Writer, index: Index) -> str:
            return writer.variable(DType.BOOL, f"{index[0]} < {writer.integer(lengths, [index[1]])}")

        self._before.append(filling(self._in_order(slabs), element, ()))
        return self._input(self._stepping(slabs))

    def _output_slabs(self, value: Value, output: View) -> View:
        """Where the loop writes an output: in its place, or else where it is copied from afterwards."""
        own = self._layer.own_part(output, self._direction)
        slab = allocate(value.dtype, value.shape, output_order(self._cell, value))
        if self._is_aligned(own) and replace(_slab(own), offset=0).as_dense(slab.order):
            return replace(own, strides=(own.strides[0], *slab.strides))
        self._after.append((slabs := _slabs(slab, self._layer.steps), own))
        return slabs

    def _carry(self, state: State, view: View, output: View | None) -> View | None:
        """Has each step read in `view` what the last one wrote: in an `output`, or in two slabs that it gives."""
        layer, slabs = self._layer, _slabs(view, 1 if output else 2)
        first = slabs.slice(0, 0, 1)
        if initial := layer.initial.get(state.name):
            self._before.append(copying(initial.slice(0, self._direction, 1), first))
        else:
            self._before.append(filling(first, lambda writer, index: writer.variable(view.dtype, "0")))
        self._slices.append(LoopSlice(view.buffer, output, -1, first) if output else LoopSlice(view.buffer, slabs, 0))
        is_widest = view.dtype == view.dtype.compute_type or (state, view.dtype.compute_type) not in self._carried
        if (final := layer.final.get(state.name)) and is_widest:
            last = output.slice(0, layer.steps - 1, 1) if output else slabs.slice(0, layer.steps % 2, 1)
            self._after.append((last, final.slice(0, self._direction, 1)))
        return None if output else slabs

    def _in_order(self, sequence: View) -> View:
        return self._layer.in_running_order(sequence, self._direction)

    def _is_aligned(self, sequence: View) -> bool:
        """Whether every step of a sequence starts on a whole vector."""
        sizes = (sequence.offset, 0 if self._layer.steps == 1 else sequence.strides[0])
        return all(size * sequence.dtype.bytes % ALIGNMENT == 0 for size in sizes)


def _slabs(slab: View, count: Size) -> View:
    """Room for `count` tensors like a dense one, each of them aligned."""
    size = ceil_div(product(slab.shape), ALIGNMENT) * ALIGNMENT
    return replace(allocate(slab.dtype, (count, size)), shape=(count, *slab.shape), strides=(size, *slab.strides))


def _slab(slabs: View) -> View:
    """A view of a new buffer that is like each of some slabs."""
    return View(Buffer(slabs.dtype, product(slabs.shape[1:])), slabs.shape[1:], slabs.strides[1:])
