"""Decides which paths a recurrent layer is offered on."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.kernels.program import Alternative, Kernel, Reserve
from cgraph.compiler.kernels.resident.shape import NotResident
from cgraph.compiler.lowering.alternatives import cudnn_first
from cgraph.compiler.lowering.context import LoweringContext
from cgraph.compiler.recurrence.lowering.operands import LayerOperands
from cgraph.compiler.recurrence.lowering.parallel import parallel
from cgraph.compiler.recurrence.lowering.per_step import per_step
from cgraph.compiler.recurrence.lowering.resident import resident
from cgraph.grammar.diagnostics import Code, Mistake

_FEW_STEPS = 8


def lower_layer(
    context: LoweringContext,
    cell: Cell,
    layer: LayerOperands,
    cudnn: Sequence[Alternative] = (),
    is_large: bool = False,
) -> None:
    """Adds the kernel of one layer, with the paths that the `rnn` option allows as its alternatives.

    Resident kernels come first. Then come the `cudnn` alternatives of a built-in layer, or for any other a parallel
    scan and kernels for each step. Those also suit a built-in layer that `is_large` and takes few steps, since they
    load no weights beforehand.
    """
    path, node, alternatives, notes = context.target.rnn, context.nodes[0], [], []

    def refuse(reason: str) -> Mistake:
        return Mistake(Code.OPTION, f'`rnn="{path}"` cannot be met: {reason}', 'use `rnn="auto"`', node.span)

    if path == "cudnn" and not cudnn:
        raise refuse(f"cuDNN has no cell `{node.op.name}`")
    if path != "cudnn":
        try:
            alternatives = resident(cell, layer, context.target)
        except NotResident as reason:
            if path == "resident":
                raise refuse(f"`{node.op.name}` has no resident kernel, since {reason}") from None
            notes.append(f"there is no resident kernel, since {reason}")
    if path != "resident":
        alternatives += cudnn or filter(None, [parallel(cell, layer, context.target)])
    is_short = layer.steps <= _FEW_STEPS if isinstance(layer.steps, int) else context.target.takes_pushes
    if path == "auto" and (not cudnn or (is_large and is_short)):
        alternatives.append(per_step(cell, layer, context.target))
    if context.target.prefers_cudnn:
        alternatives = cudnn_first(alternatives)
    if path != "auto":
        notes.append(f'`rnn="{path}"` rules out the other paths')
    _add_kernel(context, cell, layer, alternatives, notes)


def lower_stack(context: LoweringContext, cell: Cell, layer: LayerOperands, layers: Sequence[Kernel]) -> None:
    """Adds a stack of `layers`, which are lowered already.

    If the `cell` that has all of them can be resident, they become one kernel that runs as a wavefront or layer by
    layer.
    """
    try:
        together = [] if context.target.rnn_goes_to_cudnn else resident(cell, layer, context.target)
    except NotResident:
        together = []
    if together:
        wavefronts = (replace(each, title=f"wavefront in a {each.title}") for each in together)
        _add_kernel(context, cell, layer, [*wavefronts, Alternative("layer by layer", tuple(layers))], [])
    else:
        context.kernels += layers


def _add_kernel(
    context: LoweringContext,
    cell: Cell,
    layer: LayerOperands,
    alternatives: Sequence[Alternative],
    notes: Sequence[str],
) -> None:
    """Adds a layer's kernel. If its last alternative is not plain, kernels for each step are kept in reserve."""
    reads = [*layer.operands, *layer.initial.values()]
    writes = [*layer.outputs, *layer.final.values()]
    if layer.lengths:
        reads.append(layer.lengths)
    reserve = None
    if not alternatives[-1].is_plain:
        plain = functools.cache(functools.partial(per_step, cell, layer, context.target))
        reserve = Reserve(plain, may_serve=context.target.rnn == "auto")
    multiply_adds = layer.steps * len(layer.backwards) * cell.multiply_adds
    context.add_kernel(
        *alternatives,
        notes=notes,
        reads=reads,
        writes=writes,
        multiply_adds=multiply_adds,
        reserve=reserve,
        lengths=layer.lengths,
    )
