"""Launches the same plans at every step of a sequence."""

from collections.abc import Sequence
from dataclasses import replace

from cgraph.compiler.ir.sizes import fixed
from cgraph.compiler.lowering.program import Window
from cgraph.runtime.cuda.plan import Launch, Plan

_MAX_CAPTURED_LAUNCHES = 1 << 17


class LoopPlan(Plan):
    def __init__(self, steps: int, windows: Sequence[Window], plans: Sequence[Plan]) -> None:
        self._steps, self._windows, self._plans = steps, windows, plans
        self.engine = f"{steps} times ({'; '.join(plan.engine for plan in plans)})"
        self.workspace = max(plan.workspace for plan in plans)
        self.capturable = steps * len(plans) <= _MAX_CAPTURED_LAUNCHES
        slabs = {window.buffer: window.slabs.buffer for window in windows}
        self.buffers = [slabs.get(buffer, buffer) for plan in plans for buffer in plan.buffers]
        self.buffers += slabs.values()

    def launch(self, at: Launch) -> None:
        places = {buffer: at.base(buffer) for buffer in self.buffers}
        inside = replace(at, base=places.__getitem__)
        for step in range(self._steps):
            for window in self._windows:
                slabs = window.slabs
                slab = (window.first + step) % fixed(slabs.shape[0])
                places[window.buffer] = places[slabs.buffer] + slab * fixed(slabs.strides[0]) * slabs.dtype.bytes
            for plan in self._plans:
                plan.launch(inside)
