"""Decides which paths a recurrent layer is offered on."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from cgraph.compiler.cells.per_step import per_step
from cgraph.compiler.cells.resident import resident
from cgraph.compiler.cells.sweep import Sweep
from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.lowering.program import Alternative, Kernel, NotResident, Reserve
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
    _offer(site, cell, sweep, alternatives, notes)


def offer_stack(site: Site, cell: Cell, sweep: Sweep, layers: Sequence[Kernel]) -> None:
    """As a wavefront, if the `cell` that has all of the `layers` can be resident. They can also run one by one."""
    try:
        together = resident(cell, sweep, site.target) if site.target.rnn != "cudnn" else []
    except NotResident:
        together = []
    if together:
        wavefronts = (replace(each, title=f"wavefront in a {each.title}") for each in together)
        _offer(site, cell, sweep, [*wavefronts, Alternative("layer by layer", tuple(layers))], [])
    else:
        site.kernels += layers


def _offer(site: Site, cell: Cell, sweep: Sweep, alternatives: Sequence[Alternative], notes: Sequence[str]) -> None:
    reads, writes = [*sweep.operands, *sweep.initial.values()], [sweep.output, *sweep.final.values()]
    if sweep.lengths:
        reads.append(sweep.lengths)
    reserve = None
    if not alternatives[-1].is_plain:
        plain = functools.cache(functools.partial(per_step, cell, sweep, site.target))
        reserve = Reserve(plain, may_serve=site.target.rnn == "auto")
    multiply_adds = sweep.steps * len(sweep.backwards) * cell.multiply_adds
    site.offer(
        *alternatives,
        notes=notes,
        reads=reads,
        writes=writes,
        multiply_adds=multiply_adds,
        reserve=reserve,
        lengths=sweep.lengths,
    )
