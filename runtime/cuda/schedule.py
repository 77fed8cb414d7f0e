"""The plans for one shape in running order, with a place in the arena for each buffer."""

import functools
from collections.abc import Sequence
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
        self._plans, self._constants = plans, constants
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
        self._offsets, self.arena_bytes = place([[item for item in step if item in sizes] for step in steps], sizes)

    def address(self, view: View, arena: int) -> int:
        return self._base(view.buffer, arena) + fixed(view.offset) * view.dtype.bytes

    def launch(self, arena: int, handle: Any) -> None:
        """On the handle's stream."""
        base = functools.partial(self._base, arena=arena)
        for plan in self._plans:
            plan.launch(Launch(base, arena + self._offsets[plan], handle, handle.stream))

    def _base(self, buffer: Buffer, arena: int) -> int:
        return arena + self._offsets[buffer] if buffer.constant is None else self._constants.address(buffer)
