"""Lowers a layer to its lifted work, and then one resident kernel for the whole sequence."""

from collections.abc import Iterator

from cgraph.compiler.cells.bounds import within_one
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
from cgraph.compiler.lowering.resident.schedules import misfit
from cgraph.compiler.lowering.target import Target
from cgraph.compiler.lowering.views import ALIGNMENT, View, allocate
from cgraph.compiler.ops.cast import converted


def resident(cell: Cell, sweep: Sweep, target: Target) -> list[Alternative]:
    """Raises `NotResident` if there is none."""
    dtype = cell.sequences[0].dtype
    if not target.tensor_cores(dtype):
        raise NotResident(
            f"it needs tensor cores, which {'have no f64' if dtype == DType.F64 else 'are not strict f32'}"
        )
    cell = split(cell)
    lifted = lift(cell, sweep.steps, len(sweep.backwards))
    circuit = Circuit(cell, lifted.loop, list(lifted.supplies[0]))
    misfits = {
        operand: misfit(circuit.shape(len(sweep.backwards), operand), target.device())
        for operand in _operand_types(cell, circuit, sweep)
    }
    if all(misfits.values()):
        raise NotResident(misfits[dtype])
    return [_alternative(cell, lifted, circuit, sweep, each, target) for each in misfits if not misfits[each]]


def _operand_types(cell: Cell, circuit: Circuit, sweep: Sweep) -> Iterator[DType]:
    """f16 has TF32's digits in half the room and time. It serves an f32 cell whose operands are known to fit in it."""
    weights = sweep.operands[len(cell.sequences) :]
    if circuit.dtype == DType.F32 and circuit.products and all(view.is_fixed_constant for view in weights):
        at_zero = {state.name for state in cell.states} - sweep.initial.keys()
        if within_one(cell, circuit.products, at_zero):
            yield DType.F16
    yield circuit.dtype


def _alternative(
    cell: Cell, lifted: Lifted, circuit: Circuit, sweep: Sweep, operand: DType, target: Target
) -> Alternative:
    def prepared(weight: Value) -> Value:
        builder = Builder(lifted.before, weight.node.span)
        return converted(builder, padded(builder, weight, 1), operand)

    matrices = [[supplies[gate.op.operands[1]] for gate in circuit.gates] for supplies in lifted.supplies]
    ready = {matrix: prepared(matrix) for each in matrices for matrix in each}
    others = [supplies[value] for supplies in lifted.supplies for value in (*circuit.streams, *circuit.constants)]
    narrowed = list(ready) * (operand != circuit.dtype)
    kernels, views = sweep.lower_before(lifted, [*ready.values(), *narrowed, *others], target)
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
            source=circuit.source(operand, sweep.backwards, ends, sweep.lengths is not None),
            shape=circuit.shape(len(sweep.backwards), operand),
            steps=sweep.steps,
            batch=sweep.batch,
            tensors=tuple(tuple(filter(None, tensors(direction))) for direction in range(len(sweep.backwards))),
            narrowed=tuple(views[matrix] for matrix in narrowed),
        )
    )
    return recipe.finish("resident kernel" + " with f16 operands" * bool(narrowed))


def _in_pieces(recipe: Recipe, view: View, dtype: DType) -> View:
    """`view`, or a copy in `dtype`, whose rows can be read in aligned pieces without leaving its buffer."""
    sizes = (view.offset, view.buffer.elements, *view.strides[:2])
    if view.dtype == dtype and view.strides[2] == 1 and all(size * dtype.bytes % ALIGNMENT == 0 for size in sizes):
        return view
    *leading, width = view.shape
    copy = allocate(dtype, (*leading, ceil_divide(width, OCTET) * OCTET)).slice(2, 0, width)
    recipe.add(copy_kernel(view, copy))
    return copy
