"""Finds out whether a kernel met an index outside its axis."""

from collections.abc import Sequence

import cupy

from cgraph.compiler.ir.graph import Arrays, Node, Value
from cgraph.compiler.ir.ranges import value_range
from cgraph.compiler.ir.sizes import Dims
from cgraph.compiler.ir.types import Array
from cgraph.compiler.kernels.program import Guard, Kernel
from cgraph.runtime.constants import interpreted
from cgraph.runtime.cuda.device.memory import ConstantStore
from cgraph.runtime.cuda.plans.plan import Launch, Plan
from cgraph.runtime.errors import input_error_at

_FAULT = 1  # as `report_index` writes it
_UNATTENDED = 0xFF


class GuardedPlan(Plan):
    """A plan whose kernel checks its indices. It clears the guard's report before the launch, and reads it afterwards.

    If nobody will read the report, as in a caller's CUDA graph, a bad index makes the kernel fail instead.
    """

    def __init__(self, plan: Plan, guard: Guard, dims: Dims) -> None:
        self._plan, self._guard, self._dims = plan, guard, dims
        self.engine, self.buffers, self.report = f"{plan.engine}, and a wait for its check", plan.buffers, guard.report

    def launch(self, at: Launch) -> None:
        if not at.is_repeat:
            blank = _UNATTENDED if at.unattended else 0
            cupy.cuda.runtime.memsetAsync(at.address(self._guard.report), blank, 16, at.stream)
        self._plan.launch(at)

    def inspect(self, report: Array) -> None:
        if report[0] == _FAULT:
            raise input_error_at(self._guard.line, self._guard.bounds(self._dims).complaint(int(report[1])))


def guarded(kernel: Kernel, plans: list[Plan], dims: Dims, constants: ConstantStore) -> list[Plan]:
    """A kernel's plans, with a `GuardedPlan` for the one that checks indices, unless they are provably in range."""
    if not (guard := kernel.guard):
        return plans

    def is_unfolded(node: Node) -> bool:
        return not any(value in constants.arrays for value in node.results)

    def compute(fixed: Sequence[Value]) -> Arrays:
        needed = guard.graph.needed_for(fixed, past=is_unfolded)
        return interpreted([*filter(is_unfolded, needed)], constants.arrays, {*fixed}, dims)

    (low, high), allowed = value_range(guard.graph, guard.indices, dims, compute), guard.bounds(dims).allowed
    if allowed.start <= low and high < allowed.stop:
        return plans
    return [GuardedPlan(plan, guard, dims) if guard.report.buffer in plan.buffers else plan for plan in plans]
