"""The plans for one shape in running order, with a place in the arena for each buffer."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from cgraph.compiler.ir.sizes import Dims, all_fixed, evaluate, fixed
from cgraph.compiler.lowering.views import Buffer, View
from cgraph.runtime.arena import place
from cgraph.runtime.cuda.memory import ConstantStore
from cgraph.runtime.cuda.plan import Launch, Plan
from cgraph.runtime.explain import Choice


class Schedule:
    """It does not change once built, and belongs to no arena, handle or stream."""

    def __init__(
        self,
        plans: Sequence[Plan],
        inputs: Sequence[View],
        outputs: Sequence[View],
        dims: Dims,
        constants: ConstantStore,
        choices: Sequence[Choice] = (),
    ) -> None:
        self.inputs, self.outputs, self.choices = inputs, outputs, choices
        self.input_types = [view.dtype for view in inputs]
        self.output_types = [(all_fixed(view.shape), view.dtype) for view in outputs]
        self.plans, self._dims, self._constants = plans, dims, constants
        self.capturable = bool(plans) and all(plan.capturable for plan in plans)
        self.exclusive = any(plan.exclusive for plan in plans)

        # A plan stands for its own workspace.
        steps: list[Sequence[Buffer | Plan]] = [[view.buffer for view in inputs]]
        steps += [[plan, *plan.buffers] for plan in plans]
        steps.append([view.buffer for view in outputs])
        sizes: dict[Buffer | Plan, int] = {}
        for item in {item for step in steps for item in step}:
            if isinstance(item, Plan):
                sizes[item] = item.workspace
            elif item.constant is None:
                sizes[item] = evaluate(item.elements, dims) * item.dtype.bytes
            else:
                constants.address(item)  # uploads it now, since that cannot be captured
        ends = [*inputs, *outputs]
        self.can_run_in_place = len({view.buffer for view in ends}) == len(ends) and all(
            sizes.get(view.buffer) == view.bytes for view in ends
        )
        self._offsets, self.arena_bytes = place([[item for item in step if item in sizes] for step in steps], sizes)

    def with_plans(self, plans: Sequence[Plan]) -> "Schedule":
        return Schedule(plans, self.inputs, self.outputs, self._dims, self._constants)

    def address(self, view: View, arena: int) -> int:
        return self._base(view.buffer, arena, {}) + fixed(view.offset) * view.dtype.bytes

    def launch(self, arena: int, handle: Any, in_place: Sequence[int] = ()) -> None:
        """On the handle's stream. `in_place` has the addresses of inputs and outputs that are not in the arena."""
        outside = {view.buffer: address for view, address in zip([*self.inputs, *self.outputs], in_place)}
        base = functools.partial(self._base, arena=arena, outside=outside)
        for plan in self.plans:
            plan.launch(Launch(base, arena + self._offsets[plan], handle, handle.stream))

    def _base(self, buffer: Buffer, arena: int, outside: Mapping[Buffer, int]) -> int:
        if buffer.constant is not None:
            return self._constants.address(buffer)
        return outside.get(buffer) or arena + self._offsets[buffer]
