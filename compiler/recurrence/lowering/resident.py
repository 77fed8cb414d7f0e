"""Lowers a layer to its hoisted work, and then one resident kernel for the whole sequence."""

from collections.abc import Iterator

from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.graph import Builder, Value
from cgraph.compiler.ir.sizes import ceil_div
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.loops import copy_kernel
from cgraph.compiler.kernels.program import Alternative
from cgraph.compiler.kernels.resident.narrowing import WEIGHT_SCALE
from cgraph.compiler.kernels.resident.schedules import misfit
from cgraph.compiler.kernels.resident.shape import NotResident
from cgraph.compiler.kernels.resident.step import Resident
from cgraph.compiler.kernels.target import MmaType, Target
from cgraph.compiler.kernels.views import ALIGNMENT, View, allocate
from cgraph.compiler.lowering.alternatives import AlternativeBuilder
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.recurrence.hoisting import OCTET, Hoisted, hoist, pad_to_octets
from cgraph.compiler.recurrence.lowering.cell_source import CellSource, Ends
from cgraph.compiler.recurrence.lowering.operands import LayerOperands, state_part
from cgraph.compiler.recurrence.splitting import split


def resident(cell: Cell, layer: LayerOperands, target: Target) -> list[Alternative]:
    """A layer's resident alternatives, one for each operand type that fits. Raises `NotResident` if there is none."""
    dtype = cell.sequences[0].dtype
    if not (usual := target.linear_type(dtype)):
        raise NotResident(
            f"it needs tensor cores, which {'have no f64' if dtype == DType.F64 else 'are not strict f32'}"
        )
    cell = split(cell)
    hoisted = hoist(cell, layer.steps, len(layer.backwards))
    cell_source = CellSource(cell, hoisted.loop, list(hoisted.supplies[0]))
    types = [MmaType.F16, usual] if usual == MmaType.TF32 and layer.narrowable else [usual]
    misfits = {mma: misfit(cell_source.shape(len(layer.backwards), mma), target.device()) for mma in types}
    if all(misfits.values()):
        raise NotResident(misfits[usual])
    return [_alternative(cell, hoisted, cell_source, layer, mma, target) for mma in types if not misfits[mma]]


def _alternative(
    cell: Cell, hoisted: Hoisted, cell_source: CellSource, layer: LayerOperands, mma: MmaType, target: Target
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
    step_inputs = {
        value: _in_vectors(alternative, views[value], cell_source.dtype)
        for value in dict.fromkeys(others)
        if value.rank == 3
    }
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
            shape=cell_source.shape(len(layer.backwards), mma),
            steps=layer.steps,
            batch=layer.batch,
            tensors=tuple(tuple(filter(None, tensors(direction))) for direction in range(len(layer.backwards))),
            narrowed=layer.narrowable if narrows else (),
        )
    )
    return alternative.finish("resident kernel with f16 operands" if narrows else "resident kernel")


def _in_vectors(alternative: AlternativeBuilder, view: View, dtype: DType) -> View:
    """Gives `view`, or a copy in `dtype`, whose rows can be read in aligned vectors without leaving its buffer."""
    sizes = (view.offset, view.buffer.elements, *view.strides[:2])
    if view.dtype == dtype and view.strides[2] == 1 and all(size * dtype.bytes % ALIGNMENT == 0 for size in sizes):
        return view
    *leading, width = view.shape
    copy = allocate(dtype, (*leading, ceil_div(width, OCTET) * OCTET)).slice(2, 0, width)
    alternative.add(copy_kernel(view, copy))
    return copy
