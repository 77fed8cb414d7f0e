"""Joins small pointwise kernels into a few launches.

Where weights are inputs, as in training, each call does the work on them that is otherwise done at load.
"""

import itertools
from collections.abc import Mapping, Sequence

from cgraph.compiler.ir.graph import Graph, Input, Value
from cgraph.compiler.ir.sizes import fixed, product
from cgraph.compiler.kernels.loops import Job, jobs_kernels
from cgraph.compiler.kernels.program import Kernel
from cgraph.compiler.kernels.views import Buffer, View
from cgraph.compiler.lowering.context import alone

_SMALL, _MOST_INPUTS = 1 << 14, 8  # elements; and buffers, since a launch has only so many arguments


def with_joined_launches(
    kernels: Sequence[Kernel], jobs: Mapping[View, Job], graph: Graph, views: Mapping[Value, View]
) -> list[Kernel]:
    """The kernels, with those on weights and on small tensors joined. `jobs` has that of each pointwise result.

    Each joins the first launch that comes after what it reads. One that only gives an output waits for a last launch.
    """
    inputs = ((value.node.op, views[value].buffer) for value in graph.inputs.values())
    weights = {buffer for op, buffer in inputs if isinstance(op, Input) and op.is_weight}
    if not weights:
        return [*kernels]
    launches: list[list[Kernel]] = []
    last: list[Kernel] = []
    joinable: list[int] = []  # the places of the launches that take further kernels
    written: dict[Buffer, int] = {}  # the place of the launch that writes each buffer
    for kernel in kernels:
        reads = {view.buffer for view in kernel.inputs}
        output, *others = kernel.outputs
        can_join = output in jobs and not others and output.has_fixed_shape and len(reads) <= _MOST_INPUTS
        if can_join and not graph.users(*kernel.nodes[-1].results):
            last.append(kernel)
            continue
        joins = can_join and (reads <= weights or fixed(product(output.shape)) <= _SMALL)
        ready = max((written.get(buffer, -1) for buffer in reads), default=-1)
        place = next((each for each in joinable if each > ready), None) if joins else None
        if place is None:
            place = len(launches)
            launches.append([])
            if joins:
                joinable.append(place)
        launches[place].append(kernel)
        written |= dict.fromkeys((view.buffer for view in kernel.outputs), place)
    return [_joined(each, jobs) if len(each) > 1 else each[0] for each in (*launches, last) if each]


def _joined(kernels: Sequence[Kernel], jobs: Mapping[View, Job]) -> Kernel:
    """One kernel for several, of which none reads what another writes."""
    parts = ((each.operations, each.lines, each.inputs, each.outputs, each.nodes) for each in kernels)
    names, lines, inputs, outputs, nodes = (tuple(dict.fromkeys(itertools.chain(*each))) for each in zip(*parts))
    launches = jobs_kernels("joined", [jobs[output] for output in outputs])
    return Kernel(names, tuple(sorted(lines)), inputs, outputs, (alone(*launches),), nodes=nodes)
