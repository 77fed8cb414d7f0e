"""Lowers a layer to ordinary kernels that are launched at every step. It serves any cell, type and size."""

from dataclasses import replace
from functools import partial

from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.graph import Builder, Graph, Input, Value
from cgraph.compiler.ir.sizes import Shape, Size, ceil_div
from cgraph.compiler.ir.trees import replace_leaves
from cgraph.compiler.ir.types import DType, TensorType
from cgraph.compiler.kernels.loops import copy_kernel, map_kernel
from cgraph.compiler.kernels.program import Alternative, Loop, LoopSlice
from cgraph.compiler.kernels.step import Step
from cgraph.compiler.kernels.target import Target
from cgraph.compiler.kernels.views import ALIGNMENT, Buffer, View, allocate
from cgraph.compiler.kernels.writer import Index, Writer
from cgraph.compiler.lowering.lower import lower_part
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.dense import Linear
from cgraph.compiler.ops.pointwise import Pointwise, apply
from cgraph.compiler.recurrence.hoisting import Hoisted, hoist
from cgraph.compiler.recurrence.lowering.operands import LayerOperands, state_part


def per_step(cell: Cell, layer: LayerOperands, target: Target) -> Alternative:
    """The alternative that runs the hoisted work, and then a loop of ordinary kernels for each direction."""
    hoisted = hoist(cell, layer.steps, len(layer.backwards))
    kernels, views = layer.lower_before(hoisted, (v for each in hoisted.supplies for v in each.values()), target)
    steps: list[Step] = [*kernels]
    for direction, supplies in enumerate(hoisted.supplies):
        given = {value: views[source] for value, source in supplies.items()}
        steps += _direction(cell, hoisted, given, layer, direction, target)
    return Alternative("kernels for each step", tuple(steps))


def _direction(
    cell: Cell, hoisted: Hoisted, given: dict[Value, View], layer: LayerOperands, direction: int, target: Target
) -> list[Step]:
    """The steps of one direction: copies in, the loop, and copies out.

    Each value that changes with time has a slab for every step. Each state has two, which steps use in turn.
    """
    before: list[Step] = []
    after: list[Step] = []
    slices: list[LoopSlice] = []

    def loop_slice(slabs: View, first: int = 0, buffer: Buffer | None = None) -> View:
        view = allocate(slabs.dtype, slabs.shape[1:])
        slices.append(LoopSlice(buffer or view.buffer, slabs, first))
        return view

    for value, view in given.items():
        if view.rank > value.rank:
            slabs = _slabs(value.shape, value.dtype, layer.steps)
            before.append(copy_kernel(layer.in_running_order(view, direction), slabs))
            given[value] = loop_slice(slabs)
    destinations = []
    for state in cell.states:
        slabs = _slabs(state.before.shape, state.before.dtype.compute_type, 2)
        initial = state_part(layer.initial, state, direction)
        first = slabs.slice(0, 0, 1)
        before.append(copy_kernel(initial, first) if initial else _zeros(first))
        given[state.before] = loop_slice(slabs)
        destinations.append((slabs, 1))
        if final := state_part(layer.final, state, direction):
            after.append(copy_kernel(slabs.slice(0, layer.steps % 2, 1), final))
    for part, output in zip(cell.output, layer.output_parts(cell.output, direction)):
        destinations.append((_slabs(part.shape, part.dtype, layer.steps), 0))
        after.append(copy_kernel(destinations[-1][0], output))

    inputs = list(given.values())
    if layer.lengths:
        slabs = _slabs((layer.batch, 1), DType.BOOL, layer.steps)
        before.append(_real_steps(layer.lengths, layer.in_running_order(slabs, direction)))
        inputs.append(loop_slice(slabs))
    graph, results = _step_graph(cell, hoisted, given, inputs[-1] if layer.lengths else None)
    kernels, views = lower_part(graph, inputs, results, target)
    body: list[Step] = [*kernels]
    movable = {view.buffer for kernel in kernels for view in kernel.outputs}
    for result, (slabs, first_slab) in zip(results, destinations):
        view = views[result]
        if view.buffer in movable and view.as_dense((0, 1)) and view.buffer.elements == view.shape[0] * view.shape[1]:
            movable.remove(view.buffer)
            loop_slice(slabs, first_slab, view.buffer)  # the kernel that computes it then writes it in place
        else:
            body.append(copy_kernel(view, loop_slice(slabs, first_slab)))
    return [*before, Loop(layer.steps, tuple(slices), tuple(body)), *after]


def _slabs(shape: Shape, dtype: DType, count: Size) -> View:
    """Room for `count` values, each of them dense and aligned."""
    batch, width = shape
    size = ceil_div(batch * width, ALIGNMENT) * ALIGNMENT
    return replace(allocate(dtype, (count, size)), shape=(count, batch, width), strides=(size, width, 1))


def _zeros(view: View) -> Step:
    return map_kernel("zero", view, lambda writer, index: writer.variable(view.dtype, "0"))


def _real_steps(lengths: View, mask: View) -> Step:
    """The kernel that sets `mask` wherever a step is within its row's length."""

    def element(writer: Writer, index: Index) -> str:
        return writer.variable(DType.BOOL, f"{index[0]} < {writer.integer(lengths, [index[1]])}")

    return map_kernel("real_steps", mask, element, lane_axes=[])


def _step_graph(cell: Cell, hoisted: Hoisted, given: dict[Value, View], real: View | None) -> tuple[Graph, list[Value]]:
    """The graph of one time step, and its new states and output. `real` is the mask of rows that have not ended.

    As in a resident kernel, only products and the output are in half precision. Else a slow state would stall.
    """
    graph, known = Graph(cell.graph.name), dict[Value, Value]()
    for number, (value, view) in enumerate(given.items()):
        known[value] = Builder(graph, value.node.span).emit(Input(str(number), TensorType(view.dtype, value.shape)))

    def read(value: Value, widened: bool) -> Value:
        return converted(
            Builder(graph, value.node.span), known[value], value.dtype.compute_type if widened else value.dtype
        )

    for node in hoisted.loop:
        op = replace_leaves(node.op, Value, partial(read, widened=not isinstance(node.op, Linear)))
        op = replace(op, dtype=op.dtype.compute_type) if isinstance(op, Pointwise) else op
        known[Value(node)] = Builder(graph, node.span).emit(op)
    states, output = [read(state.after, True) for state in cell.states], [read(part, False) for part in cell.output]
    if real:
        builder = Builder(graph, cell.output[0].node.span)
        mask = builder.emit(Input("real", TensorType(real.dtype, real.shape)))
        states = [apply(builder, "where", mask, new, known[state.before]) for new, state in zip(states, cell.states)]
        output = [apply(builder, "where", mask, part, False) for part in output]
    return graph, [*states, *output]
