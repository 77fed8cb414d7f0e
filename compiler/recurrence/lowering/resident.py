"""Lowers a layer to its hoisted work, and then one resident kernel for the whole sequence."""

import contextlib
import functools
from collections.abc import Collection, Iterator
from dataclasses import replace

from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.graph import Builder, Node, Value
from cgraph.compiler.ir.sizes import Shape, ceil_div
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.loops import copy_kernel
from cgraph.compiler.kernels.program import FIRST_ROW, SLICE_ROWS, Alternative, Sliced
from cgraph.compiler.kernels.resident.narrowing import WEIGHT_SCALE
from cgraph.compiler.kernels.resident.schedules import LaneSchedule, misfit, schedules
from cgraph.compiler.kernels.resident.shape import NotResident
from cgraph.compiler.kernels.resident.step import Relay, Resident
from cgraph.compiler.kernels.sorting import sort_kernels
from cgraph.compiler.kernels.target import MmaType, Target
from cgraph.compiler.kernels.views import ALIGNMENT, View, allocate
from cgraph.compiler.lowering.alternatives import AlternativeBuilder
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.dense import Linear
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.recurrence.hoisting import OCTET, Hoisted, hoist, pad_to_octets
from cgraph.compiler.recurrence.lowering.cell_source import CellSource, Ends
from cgraph.compiler.recurrence.lowering.operands import LayerOperands, state_part
from cgraph.compiler.recurrence.splitting import split

_FEW_LANE_WEIGHTS = 48  # with more for each lane, the tensor cores are faster even after a copy of the step inputs


def resident(cell: Cell, layer: LayerOperands, target: Target) -> list[Alternative]:
    """A layer's resident alternatives. Raises `NotResident` if there is none.

    There is one for each operand type that fits. If the input's product fits too, another does that within the step.
    """
    dtype = cell.sequences[0].dtype
    if not (usual := target.linear_type(dtype)):
        raise NotResident(
            f"it needs tensor cores, which {'have no f64' if dtype == DType.F64 else 'are not strict f32'}"
        )
    cell = split(cell)
    hoisted, cell_source = _divided(cell, layer, ())

    def objection(cell_source: CellSource, mma: MmaType) -> str | None:
        return misfit(cell_source.shape(len(layer.backwards), mma, layer.lengths is not None), target.device())

    def offer(hoisted: Hoisted, cell_source: CellSource, mma: MmaType, kept: Collection[Node] = ()) -> Alternative:
        whole = _alternative(cell, hoisted, cell_source, layer, mma, target, bool(kept))

        def lower_slice() -> Alternative:
            part = layer.rows(len(cell.sequences), FIRST_ROW, SLICE_ROWS)
            return _alternative(cell, *_divided(cell, part, kept), part, mma, target, bool(kept))

        sliced = None if _has_constants_by_row(cell) else Sliced(layer.batch, functools.cache(lower_slice))
        return replace(whole, sliced=sliced)

    types = [MmaType.F16, usual] if usual == MmaType.TF32 and layer.narrowable else [usual]
    alternatives = [offer(hoisted, cell_source, mma) for mma in types if not objection(cell_source, mma)]
    if not alternatives:
        raise NotResident(objection(cell_source, usual))
    if kept := _input_products(cell_source):
        with contextlib.suppress(NotResident):
            hoisted, cell_source = _divided(cell, layer, kept)
            if not objection(cell_source, usual):
                alternatives.append(offer(hoisted, cell_source, usual, kept))
    return alternatives


def _divided(cell: Cell, layer: LayerOperands, kept: Collection[Node]) -> tuple[Hoisted, CellSource]:
    hoisted = hoist(cell, layer.steps, len(layer.backwards), kept, layer.batch)
    return hoisted, CellSource(cell, hoisted.loop, list(hoisted.supplies[0]))


def _input_products(cell_source: CellSource) -> set[Node]:
    """The step inputs that are products."""
    inputs = (value.node for value in cell_source.step_inputs)
    return {node for node in inputs if isinstance(node.op, Linear) and not node.op.bias}


def _has_constants_by_row(cell: Cell) -> bool:
    """Whether something that is the same at every step differs from row to row."""
    stepwise = cell.stepwise()
    read = [operand for node in stepwise if not isinstance(node.op, Linear) for operand in node.op.operands]
    return any(v.node not in stepwise and v.rank == 2 and v.shape[0] != 1 for v in (*read, *cell.results))


def _alternative(
    cell: Cell,
    hoisted: Hoisted,
    cell_source: CellSource,
    layer: LayerOperands,
    mma: MmaType,
    target: Target,
    multiplies_input: bool,
) -> Alternative:
    """The hoisted kernels, and then the resident kernel that multiplies in `mma`."""
    narrows = mma.dtype != cell_source.dtype

    def prepared(weight: Value) -> Value:
        """A matrix as the kernel reads it: padded, in the operand type, and scaled if it is narrowed to f16."""
        builder = Builder(hoisted.before, weight.node.span)
        scaled = apply(builder, "mul", weight, WEIGHT_SCALE) if narrows else weight
        return converted(builder, pad_to_octets(builder, scaled, 1), mma.dtype)

    matrices = [[supplies[gate.op.operands[1]] for gate in cell_source.gates] for supplies in hoisted.supplies]
    ready = {matrix: prepared(matrix) for each in matrices for matrix in each}
    others = [
        supplies[value] for supplies in hoisted.supplies for value in (*cell_source.step_inputs, *cell_source.constants)
    ]
    kernels, views = layer.lower_before(hoisted, [*ready.values(), *others], target)
    alternative = AlternativeBuilder()
    for kernel in kernels:
        alternative.add(kernel)
    step_inputs = {value: views[value] for value in others if value.rank == 3}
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

    def tensors(direction: int) -> Iterator[View | None]:
        """One direction's tensors, in the order that `CellSource` gives."""
        supplies = hoisted.supplies[direction]
        yield from (
            layer.in_running_order(step_inputs[supplies[value]], direction) for value in cell_source.step_inputs
        )
        yield from (alternative.dense(views[ready[matrix]]).with_rank(3) for matrix in matrices[direction])
        yield layer.output_parts(cell.output, direction)[0]
        yield layer.lengths and layer.lengths.with_rank(3, first=1)
        yield from (views[supplies[value]].with_rank(3) for value in cell_source.constants)
        yield from (state_part(layer.initial, state, direction) for state in ends.initial)
        yield from (state_part(layer.final, state, direction) for state in ends.final)

    alternative.add(
        Resident(
            source=cell_source.source(mma, layer.backwards, ends, layer.lengths is not None),
            shape=shape,
            steps=layer.steps,
            batch=layer.batch,
            tensors=tuple(tuple(filter(None, tensors(direction))) for direction in range(len(layer.backwards))),
            narrowed=layer.narrowable if narrows else (),
            relay=_relay(layer.lengths, (shape.directions, len(cell.states), shape.units)) if layer.lengths else None,
        )
    )
    if multiplies_input:
        return alternative.finish("resident kernel with the input's product")
    return alternative.finish("resident kernel with f16 operands" if narrows else "resident kernel")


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
