"""Lowers a layer to its hoisted work, and then one resident kernel for the whole sequence."""

import contextlib
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from cgraph.compiler.ir.cell import Cell, State, width_of
from cgraph.compiler.ir.graph import Builder, Graph, Input, Node, Value
from cgraph.compiler.ir.sizes import Shape, ceil_div, fixed, product
from cgraph.compiler.ir.types import DType, TensorType
from cgraph.compiler.kernels.loops import copy_kernel, copy_kernels
from cgraph.compiler.kernels.program import FIRST_ROW, SLICE_ROWS, Alternative, Kernel, Sliced
from cgraph.compiler.kernels.resident.narrowing import WEIGHT_SCALE
from cgraph.compiler.kernels.resident.schedules import LaneSchedule, misfit, schedules
from cgraph.compiler.kernels.resident.shape import NotResident
from cgraph.compiler.kernels.resident.step import Relay, Resident
from cgraph.compiler.kernels.sorting import sort_kernels
from cgraph.compiler.kernels.target import MmaType, Target
from cgraph.compiler.kernels.views import ALIGNMENT, View, allocate
from cgraph.compiler.lowering.alternatives import AlternativeBuilder
from cgraph.compiler.lowering.lower import lower_part
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.dense import Linear
from cgraph.compiler.ops.filling import Expand, Full
from cgraph.compiler.ops.indexing import TakeAlongDim
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.recurrence.flattening import flattened
from cgraph.compiler.recurrence.hoisting import OCTET, Hoisted, hoist, pad_to_octets
from cgraph.compiler.recurrence.lowering.cell_source import CellSource, Ends
from cgraph.compiler.recurrence.lowering.operands import LayerOperands
from cgraph.compiler.recurrence.rows import checks_indices, row_axes, with_batch
from cgraph.compiler.recurrence.splitting import split

_LEAST_CUT = 32  # units
_FEW_LANE_WEIGHTS = 48  # with more for each lane, the tensor cores are faster even after a copy of the step inputs


def resident(cell: Cell, layer: LayerOperands, target: Target) -> list[Alternative]:
    """A layer's resident alternatives. Raises `NotResident` if there is none.

    There is one for each operand type that fits. If the input's product fits too, another does that within the step.
    """
    if not (usual := target.linear_type(cell.dtype)):
        reason = "have no f64" if cell.dtype == DType.F64 else "are not strict f32"
        raise NotResident(f"it needs tensor cores, which {reason}")
    step = _Step.of(cell, layer, usual)

    def objection(step: _Step, mma: MmaType) -> str | None:
        return misfit(step.source.shape(len(layer.backwards), mma, layer.lengths is not None), target.device())

    def offer(step: _Step, mma: MmaType, multiplies_input: bool = False) -> Alternative:
        def lower_slice() -> Alternative:
            rows = layer.rows(len(cell.sequences), FIRST_ROW, SLICE_ROWS)
            own = _Step.of(with_batch(cell, SLICE_ROWS), rows, usual)
            return _alternative(
                own.multiplying_input(rows) if multiplies_input else own, rows, mma, target, multiplies_input
            )

        whole = _alternative(step, layer, mma, target, multiplies_input)
        return replace(whole, sliced=Sliced(layer.batch, functools.cache(lower_slice))) if can_slice else whole

    axes = row_axes(cell)
    can_slice = axes and axes.keys().isdisjoint(cell.shared) and not any(map(checks_indices, cell.nodes()))
    types = [MmaType.F16, usual] if usual == MmaType.TF32 and layer.narrowable else [usual]
    alternatives = [offer(step, mma) for mma in types if not objection(step, mma)]
    if not alternatives:
        raise NotResident(objection(step, usual))
    if _input_products(step):
        with contextlib.suppress(NotResident):
            if not objection(step := step.multiplying_input(layer), usual):
                alternatives.append(offer(step, usual, multiplies_input=True))
    return alternatives


class _Step(NamedTuple):
    """A cell that is flat and split, its hoisted work, and the source of what is left."""

    cell: Cell
    hoisted: Hoisted
    source: CellSource

    @staticmethod
    def of(cell: Cell, layer: LayerOperands, mma: MmaType) -> "_Step":
        """Also cuts the products that are wider than any state, since each unit has a place in every gate."""
        flat = flattened(cell)
        step = _Step.divided(split(flat), layer)
        widest = max((width_of(state.before) for state in step.cell.states), default=0)
        if widest >= _LEAST_CUT and any(width_of(Value(gate)) > widest for gate in step.source.gates):
            with contextlib.suppress(NotResident):
                return _Step.divided(split(flat, widest), layer)
        return step

    @staticmethod
    def divided(cell: Cell, layer: LayerOperands, kept: Collection[Node] = ()) -> "_Step":
        hoisted = hoist(cell, layer.steps, len(layer.backwards), kept)
        supplied, directions = list(hoisted.supplies[0]), len(layer.backwards)
        widths = [fixed(product(output.shape[2:])) // directions for output in layer.outputs]
        return _Step(cell, hoisted, CellSource(cell, hoisted.loop, supplied, directions, widths))

    def multiplying_input(self, layer: LayerOperands) -> "_Step":
        return _Step.divided(self.cell, layer, _input_products(self))


def _input_products(step: _Step) -> set[Node]:
    """The step inputs that are products."""
    inputs, stepwise = (value.node for value in step.source.step_inputs), step.cell.stepwise()
    products = (node for node in inputs if isinstance(node.op, Linear) and not node.op.bias)
    return {node for node in products if node.op.operands[1].node not in stepwise}


def _alternative(
    step: _Step, layer: LayerOperands, mma: MmaType, target: Target, multiplies_input: bool
) -> Alternative:
    """The hoisted kernels, and then the resident kernel that multiplies in `mma`."""
    cell, hoisted, cell_source = step
    narrows = mma.dtype != cell_source.dtype

    def prepared(weight: Value) -> Value:
        """A matrix as the kernel reads it: padded, in the operand type, and scaled if it is narrowed to f16."""
        builder = Builder(hoisted.before, weight.node.span)
        scaled = apply(builder, "mul", weight, WEIGHT_SCALE) if narrows else weight
        return converted(builder, pad_to_octets(builder, scaled, 1), mma.dtype)

    matrices = [[supplies[gate.op.operands[1]] for gate in cell_source.gates] for supplies in hoisted.supplies]
    ready = {matrix: prepared(matrix) for each in matrices for matrix in each}
    constants = [*cell_source.constants, *(op.input for op in cell_source.lookups.values())]
    heads, directions = cell_source.heads, range(len(layer.backwards))
    parts = {
        (v, way): hoisted.in_parts(v, way, heads) for way in directions for v in (*cell_source.step_inputs, *constants)
    }
    kernels, views = layer.lower_before(hoisted, [*ready.values(), *itertools.chain(*parts.values())], target)
    alternative = AlternativeBuilder()
    for kernel in kernels:
        alternative.add(kernel)
    step_inputs = {part: views[part] for (v, _), own in parts.items() if v in cell_source.step_inputs for part in own}
    initial, final = (
        {name: _flat(alternative, view) for name, view in side.items()} for side in (layer.initial, layer.final)
    )
    for state, lookup in cell_source.unchecked_states():
        for kernel in _checking(initial[state.name], state, lookup, target) if state.name in initial else ():
            alternative.add(kernel)
    outputs, copies = _in_rows(layer.outputs, cell_source.result_type)
    shape = cell_source.shape(len(layer.backwards), mma, layer.lengths is not None)
    awkward = {value: view for value, view in step_inputs.items() if not _is_in_vectors(view, cell_source.dtype)}
    # Lanes read any layout, so a cell that is small enough for them is spared the copies.
    if awkward and all(view.dtype == cell_source.dtype for view in awkward.values()):
        loose = replace(shape, in_vectors=False)
        in_lanes = (each for each in schedules(loose, target.device()) if isinstance(each, LaneSchedule))
        # That rules out the tensor cores, which is no loss where the hoisted alternative still has them.
        if any(multiplies_input or each.weights <= _FEW_LANE_WEIGHTS for each in in_lanes):
            shape = loose
    if shape.in_vectors:
        step_inputs |= {value: _in_vectors(alternative, view, cell_source.dtype) for value, view in awkward.items()}
    ends = Ends(
        *({s: side[s.name].dtype for s in cell.states if s.name in side} for side in (layer.initial, layer.final))
    )

    def tensors(direction: int, head: int) -> Iterator[View | None]:
        """The tensors of one direction and head, in the order that `CellSource` gives."""

        def own(view: View, axis: int = 2) -> View:
            size = view.shape[axis] // heads
            return view if view.shape[axis] == 1 else view.slice(axis, head * size, size)

        for value in cell_source.step_inputs:
            yield layer.in_running_order(step_inputs[parts[value, direction][head]], direction)
        yield from (own(dense[matrix].with_rank(3), 1) for matrix in matrices[direction])
        yield from (own(layer.own_part(output, direction)) for output in outputs)
        yield layer.lengths and layer.lengths.with_rank(3, first=1)
        yield from (views[parts[value, direction][head]].with_rank(3) for value in constants)
        yield from (own(_state_part(initial, state, direction)) for state in ends.initial)
        yield from (own(_state_part(final, state, direction)) for state in ends.final)

    dense = dict(zip(ready, alternative.all_dense([views[each] for each in ready.values()])))
    can_relay = all(state.before.dtype.is_float for state in cell.states)  # a leg hands on floats
    alternative.add(
        Resident(
            source=cell_source.source(mma, layer.backwards, ends, layer.lengths is not None),
            shape=shape,
            steps=layer.steps,
            batch=layer.batch,
            tensors=tuple((*filter(None, tensors(way, head)),) for way in directions for head in range(heads)),
            narrowed=layer.narrowable if narrows else (),
            relay=_relay(layer.lengths, (shape.directions, len(cell.states), shape.units))
            if layer.lengths and can_relay
            else None,
        )
    )
    for copy in copy_kernels(copies):
        alternative.add(copy)
    if multiplies_input:
        return alternative.finish("resident kernel with the input's product")
    return alternative.finish("resident kernel with f16 operands" if narrows else "resident kernel")


def _flat(alternative: AlternativeBuilder, states: View) -> View:
    """A state as `[directions, batch, width]`. Only an initial one can need a copy for that."""
    return alternative.reshape(states, (*states.shape[:2], product(states.shape[2:])))


def _state_part(states: Mapping[str, View], state: State, direction: int) -> View:
    """One direction's view of some units of a state, as `[1, batch, width]`."""
    return states[state.name].slice(0, direction, 1).slice(2, state.start, width_of(state.before))


def _in_rows(outputs: Sequence[View], dtype: DType) -> tuple[list[View], list[tuple[View, View]]]:
    """Where the kernel writes the outputs, as `[steps, batch, width]`, and any copies that then take them home."""
    shapes = [(*output.shape[:2], product(output.shape[2:])) for output in outputs]
    own = [view for each, shape in zip(outputs, shapes) if each.dtype == dtype and (view := each.reshape(shape))]
    if len(own) == len(outputs):
        return own, []
    copies = [(allocate(dtype, output.shape), output) for output in outputs]
    return _in_rows([source for source, _ in copies], dtype)[0], copies


def _checking(initial: View, state: State, node: Node, target: Target) -> list[Kernel]:
    """The kernels that fail if the first value of a state is no index of a lookup's table."""
    builder, lookup = Builder(Graph("check"), node.span), node.op
    assert isinstance(lookup, TakeAlongDim)
    indices = initial.slice(2, state.start, 1)
    given = builder.emit(Input("indices", TensorType(indices.dtype, indices.shape)))
    table = builder.emit(Expand(builder.emit(Full((), 0, DType.I32)), (1, 1, lookup.size)))
    return lower_part(
        builder.graph, [indices], [builder.emit(replace(lookup, input=table, indices=given, dim=2))], target
    )[0]


def _relay(lengths: View, states: Shape) -> Relay:
    """What it takes to run rows of these `lengths` in legs, if the states of each have that shape."""
    order = allocate(DType.I64, lengths.shape)
    sorting = sort_kernels(lengths, 0, True, lambda writer, index, key, place: writer.store(order, index, place))
    return Relay(sorting, order, allocate(DType.F32, (*lengths.shape, *states)))


def _is_in_vectors(view: View, dtype: DType) -> bool:
    """Whether a view has that type, and its rows can be read in aligned vectors without leaving its buffer."""
    sizes = (view.offset, view.buffer.elements, *view.strides[:2])
    return view.dtype == dtype and view.strides[2] == 1 and all(size * dtype.bytes % ALIGNMENT == 0 for size in sizes)


def _in_vectors(alternative: AlternativeBuilder, view: View, dtype: DType) -> View:
    """Gives a copy of `view` for which that holds."""
    *leading, width = view.shape
    copy = allocate(dtype, (*leading, ceil_div(width, OCTET) * OCTET)).slice(2, 0, width)
    alternative.add(copy_kernel(view, copy))
    return copy
