"""Lowers a layer to its lifted work, and then one resident kernel for the whole sequence."""

from collections.abc import Iterator

from cgraph.compiler.cells.circuit import Circuit, Ends
from cgraph.compiler.cells.lifting import OCTET, Lifted, lift, padded
from cgraph.compiler.cells.splitting import split
from cgraph.compiler.cells.sweep import Sweep, state_part
from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.graph import Builder, Value
from cgraph.compiler.ir.sizes import ceil_divide
from cgraph.compiler.ir.types import DType
from cgraph.compiler.lowering.loops import copy_kernel
from cgraph.compiler.lowering.program import Alternative, NotResident, Resident
from cgraph.compiler.lowering.recipe import Recipe
from cgraph.compiler.lowering.resident.narrowing import WEIGHT_SCALE
from cgraph.compiler.lowering.resident.schedules import misfit
from cgraph.compiler.lowering.target import MmaType, Target
from cgraph.compiler.lowering.views import ALIGNMENT, View, allocate
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.pointwise import apply


def resident(cell: Cell, sweep: Sweep, target: Target) -> list[Alternative]:
    """Raises `NotResident` if there is none."""
    dtype = cell.sequences[0].dtype
    if not (usual := target.linear_type(dtype)):
        raise NotResident(
            f"it needs tensor cores, which {'have no f64' if dtype == DType.F64 else 'are not strict f32'}"
        )
    cell = split(cell)
    lifted = lift(cell, sweep.steps, len(sweep.backwards))
    circuit = Circuit(cell, lifted.loop, list(lifted.supplies[0]))
    types = [MmaType.F16, usual] if usual == MmaType.TF32 and sweep.narrowable else [usual]
    misfits = {mma: misfit(circuit.shape(len(sweep.backwards), mma), target.device()) for mma in types}
    if all(misfits.values()):
        raise NotResident(misfits[usual])
    return [_alternative(cell, lifted, circuit, sweep, mma, target) for mma in types if not misfits[mma]]


def _alternative(
    cell: Cell, lifted: Lifted, circuit: Circuit, sweep: Sweep, mma: MmaType, target: Target
) -> Alternative:
    narrows = mma.dtype != circuit.dtype

    def prepared(weight: Value) -> Value:
        builder = Builder(lifted.before, weight.node.span)
        scaled = apply(builder, "mul", weight, WEIGHT_SCALE) if narrows else weight
        return converted(builder, padded(builder, scaled, 1), mma.dtype)

    matrices = [[supplies[gate.op.operands[1]] for gate in circuit.gates] for supplies in lifted.supplies]
    ready = {matrix: prepared(matrix) for each in matrices for matrix in each}
    others = [supplies[value] for supplies in lifted.supplies for value in (*circuit.streams, *circuit.constants)]
    kernels, views = sweep.lower_before(lifted, [*ready.values(), *others], target)
    recipe = Recipe()
    for kernel in kernels:
        recipe.add(kernel)
    streams = {
        value: _in_pieces(recipe, views[value], circuit.dtype) for value in dict.fromkeys(others) if value.rank == 3
    }
    ends = Ends(
        *({s: side[s.name].dtype for s in cell.states if s.name in side} for side in (sweep.initial, sweep.final))
    )

    def tensors(direction: int) -> Iterator[View | None]:
        supplies = lifted.supplies[direction]
        yield from (sweep.in_running_order(streams[supplies[value]], direction) for value in circuit.streams)
        yield from (recipe.dense(views[ready[matrix]]).with_rank(3) for matrix in matrices[direction])
        yield sweep.output_parts(cell.output, direction)[0]
        yield sweep.lengths and sweep.lengths.with_rank(3, first=1)
        yield from (views[supplies[value]].with_rank(3) for value in circuit.constants)
        yield from (state_part(sweep.initial, state, direction) for state in ends.initial)
        yield from (state_part(sweep.final, state, direction) for state in ends.final)

    recipe.add(
        Resident(
            source=circuit.source(mma, sweep.backwards, ends, sweep.lengths is not None),
            shape=circuit.shape(len(sweep.backwards), mma),
            steps=sweep.steps,
            batch=sweep.batch,
            tensors=tuple(tuple(filter(None, tensors(direction))) for direction in range(len(sweep.backwards))),
            narrowed=sweep.narrowable if narrows else (),
        )
    )
    return recipe.finish("resident kernel with f16 operands" if narrows else "resident kernel")


def _in_pieces(recipe: Recipe, view: View, dtype: DType) -> View:
    """`view`, or a copy in `dtype`, whose rows can be read in aligned pieces without leaving its buffer."""
    sizes = (view.offset, view.buffer.elements, *view.strides[:2])
    if view.dtype == dtype and view.strides[2] == 1 and all(size * dtype.bytes % ALIGNMENT == 0 for size in sizes):
        return view
    *leading, width = view.shape
    copy = allocate(dtype, (*leading, ceil_divide(width, OCTET) * OCTET)).slice(2, 0, width)
    recipe.add(copy_kernel(view, copy))
    return copy
