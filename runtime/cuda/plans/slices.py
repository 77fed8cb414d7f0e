"""Runs a recurrent layer in slices of the batch, where its hoisted work would be too large for the whole.

That keeps the input's product within cuDNN's limit on a tensor, and bounds its memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from cgraph.compiler.ir.sizes import Dims, ceil_div, evaluate, symbols
from cgraph.compiler.kernels.program import FIRST_ROW, SLICE_ROWS, Alternative
from cgraph.compiler.kernels.step import Step
from cgraph.compiler.kernels.views import Buffer
from cgraph.runtime.cuda.arena import place
from cgraph.runtime.cuda.plans.kinds import PLANNERS
from cgraph.runtime.cuda.plans.plan import MAX_ELEMENTS, Launch, Plan, PlanContext

_SIZES_WEIGHED = 32


class SlicePlan(Plan):
    """The plans of one slice. What they keep for its rows lies in its workspace, which the next slice reuses."""

    def __init__(self, plans: Sequence[Plan], dims: Dims) -> None:
        self._plans, used = plans, dict.fromkeys(buffer for plan in plans for buffer in plan.buffers)
        sizes: dict[Buffer | Plan, int] = {plan: plan.workspace for plan in plans}
        for buffer in used:
            if symbols(SLICE_ROWS) <= symbols(buffer.elements):
                sizes[buffer] = evaluate(buffer.elements, dims) * buffer.dtype.bytes
        uses: list[list[Buffer | Plan]] = [[plan, *filter(sizes.__contains__, plan.buffers)] for plan in plans]
        self._offsets, self.workspace = place(uses, sizes)
        self.buffers = [buffer for buffer in used if buffer not in sizes]
        self.engine = f"a slice of {evaluate(SLICE_ROWS, dims)} rows ({'; '.join(plan.engine for plan in plans)})"
        self.capturable = all(plan.capturable for plan in plans)
        self.exclusive, self.leaves_room = any(plan.exclusive for plan in plans), False

    def launch(self, at: Launch) -> None:
        def base(buffer: Buffer) -> int:
            return at.workspace + self._offsets[buffer] if buffer in self._offsets else at.base(buffer)

        for plan in self._plans:
            plan.launch(replace(at, base=base, workspace=at.workspace + self._offsets[plan]))


def whole_or_in_slices(
    alternative: Alternative, dims: Dims, context: PlanContext, plan: Callable[[Sequence[Step], Dims], list[Plan]]
) -> list[Plan]:
    """An alternative's plans. `plan` gives those of some steps at a shape."""
    if not alternative.sliced or (largest := _largest_hoisted(alternative, dims)) <= MAX_ELEMENTS:
        return plan(alternative.steps, dims)
    part, batch = alternative.sliced.lower(), evaluate(alternative.sliced.batch, dims)

    def dims_of(first: int, rows: int) -> Dims:
        return {**dims, str(FIRST_ROW): first, str(SLICE_ROWS): min(rows, batch - first)}

    def step_time(rows: int) -> float:
        return PLANNERS[part.lead.kind].time_step_microseconds(part.lead, dims_of(0, rows), context) or 0

    def total_time(rows: int) -> float:
        return batch // rows * step_time(rows) + (step_time(batch % rows) if batch % rows else 0)

    # The largest slices are not always the fastest, since their teams may leave much of the card idle in a last wave.
    most = max(MAX_ELEMENTS // ceil_div(largest, batch), 1)
    even = ceil_div(batch, ceil_div(batch, most))
    rows = min([even, *range(most, most // 2, -ceil_div(most, 2 * _SIZES_WEIGHED))], key=total_time)
    shapes = (dims_of(first, rows) for first in range(0, batch, rows))
    return [SlicePlan(plan(part.steps, shape), shape) for shape in shapes]


def _largest_hoisted(alternative: Alternative, dims: Dims) -> int:
    """The elements of the largest tensor that is computed before the loop."""
    views = (view for kernel in alternative.hoisted for view in kernel.outputs)
    return max((evaluate(view.buffer.elements, dims) for view in views), default=0)
