"""Parallel sections: recurrent layers that do not depend on one another, and so may run side by side.

At a small batch a layer mostly waits for its own last step, and leaves the card nearly idle.
"""

import itertools
from collections.abc import Sequence

from cgraph.compiler.ir.graph import Node
from cgraph.compiler.lowering.context import lowerable

_MAX_LAYERS = 4  # each needs its memory at the same time


def with_sections(groups: Sequence[list[Node]]) -> tuple[list[list[Node]], dict[Node, Node]]:
    """The groups, with each section's layers next to one another, and for each such layer the first of its section.

    Only what a section needs is moved forward, so other values live no longer than they did.
    """
    number_of = {node: number for number, nodes in enumerate(groups) for node in nodes}
    needs = [
        {number_of[value.node] for node in nodes for value in node.op.operands if value.node in number_of} - {number}
        for number, nodes in enumerate(groups)
    ]
    is_recurrent = [lowerable(nodes[0]).is_recurrent for nodes in groups]
    depths: list[int] = []  # the most recurrent layers on a path to each group; two at one depth are independent
    for needed in needs:
        depths.append(max((depths[each] + is_recurrent[each] for each in needed), default=0))

    def level(number: int) -> tuple[int, bool]:
        return depths[number], is_recurrent[number]

    units: list[list[int]] = []  # each is a section or a single group, and needs only earlier ones
    for (_, recurrent), run in itertools.groupby(sorted(range(len(groups)), key=level), level):
        numbers, most = list(run), _MAX_LAYERS if recurrent else 1
        units += (numbers[first : first + most] for first in range(0, len(numbers), most))
    due = list(range(len(groups)))  # the earliest place at which each group is needed
    for unit in reversed(units):
        earliest = min(due[number] for number in unit)
        for each in itertools.chain(unit, *(needs[number] for number in unit)):
            due[each] = min(due[each], earliest)
    units.sort(key=lambda unit: due[unit[0]])
    firsts = {groups[number][0]: groups[unit[0]][0] for unit in units if len(unit) > 1 for number in unit}
    return [groups[number] for unit in units for number in unit], firsts
