"""Plans a program for one shape: an alternative for each kernel, and a place in the arena for each buffer."""

import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy

from cgraph.compiler.ir.sizes import Dims, evaluate
from cgraph.compiler.ir.trees import with_dims
from cgraph.compiler.lowering.listing import heading
from cgraph.compiler.lowering.program import CudaKernel, CudnnGraph, Kernel, Program, Step
from cgraph.compiler.lowering.views import Buffer
from cgraph.runtime.arena import place
from cgraph.runtime.cuda.generated import KernelPlan
from cgraph.runtime.cuda.graphs import GraphPlan
from cgraph.runtime.cuda.handles import lease_handle
from cgraph.runtime.cuda.heuristics import ranked
from cgraph.runtime.cuda.memory import ConstantStore
from cgraph.runtime.cuda.plan import Launch, Plan, Refused
from cgraph.runtime.cuda.rnn import RnnPlan
from cgraph.runtime.errors import DeviceError
from cgraph.runtime.explain import Choice

_MAX_PLANNERS = 8


class Schedule:
    """It does not change once built, and belongs to no arena, handle or stream."""

    def __init__(self, program: Program, dims: Dims, constants: ConstantStore, gpu: int, stream: int) -> None:
        self._dims, self._constants, self._gpu = dims, constants, gpu
        self.inputs, self.outputs = with_dims((program.inputs, program.outputs), dims)

        def choose(number: int) -> tuple[Choice, list[Plan]]:
            cupy.cuda.runtime.setDevice(gpu)
            with lease_handle(gpu, stream) as handle:
                return self._choose(number, program.kernels[number], handle)

        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_PLANNERS)) as planners:
            chosen = list(planners.map(choose, range(len(program.kernels))))
        self.choices = [choice for choice, _ in chosen]
        self._plans = [plan for _, plans in chosen for plan in plans]
        self.capturable = bool(self._plans) and all(plan.capturable for plan in self._plans)
        self._lay_out()

    def address(self, buffer: Buffer, arena: int) -> int:
        return arena + self._offsets[buffer] if buffer.constant is None else self._constants.address(buffer)

    def launch(self, arena: int, handle: Any) -> None:
        """On the handle's stream."""
        base = functools.partial(self.address, arena=arena)
        for plan in self._plans:
            plan.launch(Launch(base, arena + self._offsets[plan], handle, handle.stream))

    def _choose(self, number: int, kernel: Kernel, handle: Any) -> tuple[Choice, list[Plan]]:
        if all(0 in with_dims(view.shape, self._dims) for view in kernel.outputs):
            return Choice(kernel.alternatives[0], (), 0, ()), []
        refusals = []
        for alternative in ranked(kernel, self._dims):
            try:
                plans = [self._plan(with_dims(step, self._dims), handle) for step in alternative.steps]
            except Refused as refusal:
                refusals.append((alternative.title, str(refusal)))
            else:
                engines, workspace = tuple(plan.engine for plan in plans), max(plan.workspace for plan in plans)
                return Choice(alternative, engines, workspace, tuple(refusals)), plans
        raise DeviceError(f"cuDNN cannot run {heading(number, kernel)}: {refusals[-1][1]}")

    def _plan(self, step: Step, handle: Any) -> Plan:
        if isinstance(step, CudaKernel):
            return KernelPlan(step, self._dims, self._gpu)
        return GraphPlan(step, handle) if isinstance(step, CudnnGraph) else RnnPlan(step, handle, self._constants)

    def _lay_out(self) -> None:
        """A plan stands for its own workspace. Constants are uploaded now, since that cannot be captured."""
        inputs, outputs = ([view.buffer for view in views] for views in (self.inputs, self.outputs))
        steps: list[Sequence[Buffer | Plan]] = [inputs]
        steps += [[plan, *plan.buffers] for plan in self._plans]
        steps.append(outputs)
        sizes: dict[Buffer | Plan, int] = {}
        for item in {item for step in steps for item in step}:
            if not isinstance(item, Buffer):
                sizes[item] = item.workspace
            elif item.constant is None:
                sizes[item] = evaluate(item.elements, self._dims) * item.dtype.bytes
            else:
                self._constants.address(item)
        self._offsets, self.arena_bytes = place([[item for item in step if item in sizes] for step in steps], sizes)
