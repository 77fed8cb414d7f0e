"""Runs an executable with the plans that it always has, and keeps what each kernel writes."""

import itertools
from collections.abc import Callable, Mapping

import numpy as np

from cgraph.compiler.ir.graph import Value
from cgraph.compiler.ir.sizes import Dims, evaluate
from cgraph.compiler.ir.trees import with_dims
from cgraph.compiler.ir.types import Array
from cgraph.compiler.kernels.program import Program
from cgraph.compiler.kernels.views import View
from cgraph.runtime.constants import read
from cgraph.runtime.cuda.device.memory import copy_async
from cgraph.runtime.cuda.executable import Executable
from cgraph.runtime.cuda.plans.plan import Launch, Plan
from cgraph.runtime.records import Traced


class _Snapshot(Plan):
    """A plan that copies some values to the host, before a later kernel reuses their memory."""

    capturable = False

    def __init__(self, views: Mapping[Value, View], dims: Dims) -> None:
        self._views = {value: with_dims(view, dims) for value, view in views.items()}
        self.buffers = list(dict.fromkeys(view.buffer for view in views.values()))
        self._copies = {each: np.empty(evaluate(each.elements, dims), each.dtype.numpy) for each in self.buffers}

    def launch(self, at: Launch) -> None:
        for buffer, copy in self._copies.items():
            copy_async(copy.ctypes.data, at.base(buffer), copy.nbytes, at.stream)

    def take(self) -> dict[Value, Array]:
        """The copied values. It lets go of them, since a context holds on to an executable for a long time."""
        copies, self._copies = self._copies, {}
        return {value: read(view, copies[view.buffer]) for value, view in self._views.items()}


def trace(
    program: Program, dims: Dims, executable: Executable, run: Callable[[Executable], list[Array]]
) -> tuple[list[Traced], list[Array]]:
    """What each group of kernels wrote during one run, and the outputs.

    `run` runs an executable on the caller's inputs, waits, and gives the outputs.
    """
    waiting, plans, snapshots = iter(executable.plans), list[Plan](), dict[range, _Snapshot]()
    for group in program.groups():
        plans += itertools.islice(waiting, sum(len(executable.choices[number].engines) for number in group))
        is_reached = any(with_dims(program.kernels[number].reach, dims) for number in group)
        if is_reached and (views := program.written(group)):
            plans.append(snapshots.setdefault(group, _Snapshot(views, dims)))
    outputs, traced = run(executable.with_plans(plans)), []
    for group, snapshot in snapshots.items():
        kernel = program.kernels[group[0]]
        traced.append(Traced(group, kernel.nodes, snapshot.take(), tf32=kernel.rounds_factors))
    return traced, outputs
