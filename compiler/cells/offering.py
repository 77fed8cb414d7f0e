"""Decides which paths a recurrent layer is offered on."""

from collections.abc import Sequence

from cgraph.compiler.cells.per_step import per_step
from cgraph.compiler.cells.resident import resident
from cgraph.compiler.cells.sweep import Sweep
from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.lowering.program import Alternative, NotResident
from cgraph.compiler.lowering.site import Site
from cgraph.grammar.diagnostics import Code, Mistake


def offer_layer(site: Site, cell: Cell, sweep: Sweep, cudnn: Sequence[Alternative] = ()) -> None:
    """Resident kernels first. Then `cudnn` for a cell that it has, and kernels for each step for any other."""
    path, node, alternatives, notes = site.target.rnn, site.nodes[0], [], []

    def refuse(reason: str) -> Mistake:
        return Mistake(Code.OPTION, f'`rnn="{path}"` cannot be met: {reason}', 'use `rnn="auto"`', node.span)

    if path == "cudnn" and not cudnn:
        raise refuse(f"cuDNN has no cell `{node.op.name}`")
    if path != "cudnn":
        try:
            alternatives = resident(cell, sweep, site.target)
        except NotResident as reason:
            if path == "resident":
                raise refuse(f"`{node.op.name}` has no resident kernel, since {reason}") from None
            notes.append(f"there is no resident kernel, since {reason}")
    if path != "resident":
        alternatives += cudnn or [per_step(cell, sweep, site.target)]
    if path != "auto":
        notes.append(f'`rnn="{path}"` rules out the other paths')
    reads, writes = [*sweep.operands, *sweep.initial.values()], [sweep.output, *sweep.final.values()]
    multiply_adds = sweep.steps * len(sweep.backwards) * cell.multiply_adds
    site.offer(*alternatives, notes=notes, reads=reads, writes=writes, multiply_adds=multiply_adds)
