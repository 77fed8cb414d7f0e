"""Finds out whether a kernel met an index outside its axis."""

from collections.abc import Sequence

import cupy
import numpy as np

from cgraph.compiler.ir.graph import Arrays, Node, Value
from cgraph.compiler.ir.sizes import Dims, evaluate
from cgraph.compiler.lowering.program import Guard, Kernel
from cgraph.compiler.ops.indexing import TakeAlongDim
from cgraph.compiler.ops.ranges import value_range
from cgraph.runtime.cuda.memory import ConstantStore, copy_async
from cgraph.runtime.cuda.plan import Launch, Plan
from cgraph.runtime.errors import InputError
from cgraph.runtime.numpy_backend import interpreted

_FAULT = 1  # as `report_index` writes it
_UNATTENDED = 0xFF


class GuardedPlan(Plan):
    """Clears the guard's report before the kernel runs. If nobody will read it, the kernel fails instead."""

    def __init__(self, plan: Plan, guard: Guard, dims: Dims) -> None:
        self._plan, self._guard, self._dims = plan, guard, dims
        self.engine, self.buffers, self.report = f"{plan.engine}, and a wait for its check", plan.buffers, guard.report

    def launch(self, at: Launch) -> None:
        cupy.cuda.runtime.memsetAsync(
            at.address(self._guard.report), _UNATTENDED if at.unattended else 0, 16, at.stream
        )
        self._plan.launch(at)

    def inspect(self, address: int, stream: int) -> None:
        report, op = np.zeros(2, np.int64), self._guard.node.op
        copy_async(report.ctypes.data, address, report.nbytes, stream)
        cupy.cuda.runtime.streamSynchronize(stream)
        if report[0] == _FAULT:
            assert isinstance(op, TakeAlongDim)
            complaint = op.complaint(int(report[1]), evaluate(op.size, self._dims))
            raise InputError(f"on line {self._guard.node.span.line}, {complaint}")


def guarded(kernel: Kernel, plans: list[Plan], dims: Dims, constants: ConstantStore) -> list[Plan]:
    """The kernel's plans as they are, unless it reads indices that cannot be proved to be in range."""
    if not (guard := kernel.guard):
        return plans
    op = guard.node.op
    assert isinstance(op, TakeAlongDim)

    def compute(fixed: Sequence[Value]) -> Arrays:
        needed = guard.graph.needed_for(fixed, past=lambda node: not _is_folded(node, constants))
        return interpreted(
            [node for node in needed if not _is_folded(node, constants)], constants.arrays, {*fixed}, dims
        )

    low, high = value_range(guard.graph, op.indices, dims, compute)
    allowed = op.allowed(evaluate(op.size, dims))
    return plans if allowed.start <= low and high < allowed.stop else [GuardedPlan(p, guard, dims) for p in plans]


def _is_folded(node: Node, constants: ConstantStore) -> bool:
    return any(value in constants.arrays for value in node.results)
