"""Ranks a kernel's alternatives at a shape, without running them. Each kind of step brings its own estimates."""

import math
from collections.abc import Collection

from cgraph.compiler.ir.sizes import Dims, evaluate, fixed
from cgraph.compiler.ir.trees import leaves, with_dims
from cgraph.compiler.kernels.program import Alternative, Kernel
from cgraph.compiler.kernels.views import View
from cgraph.grammar.frozen import frozen
from cgraph.runtime.caches.tuning import Candidate
from cgraph.runtime.cuda.plans.kinds import PLANNERS
from cgraph.runtime.cuda.plans.plan import PlanContext
from cgraph.runtime.cuda.plans.step_planner import Preference
from cgraph.runtime.settings import Limits

# Hoisted work on an H100: the microseconds of a launch, and then the multiply-adds and the bytes written in each.
_LAUNCH, _RATE, _BANDWIDTH = 4, 300e6, 1.5e6


@frozen
class Ranking:
    """A kernel's candidates, best first. The ids among the `last_resorts` stay last, whatever tuning says."""

    candidates: list[Candidate]
    reason: str | None
    last_resorts: Collection[str]


def ranked(kernel: Kernel, dims: Dims, context: PlanContext) -> Ranking:
    """Lowering's order, as each kind of step amends it. The paths of a recurrent layer go by their time for a step."""
    preference = Preference(list(kernel.by_id))
    for kind in dict.fromkeys(alternative.lead.kind for alternative in kernel.alternatives):
        preference = PLANNERS[kind].reorder(kernel, preference, dims, context)
    times, oversized = _step_times(kernel, dims, context), _oversized(kernel, dims, context.limits)
    last_resorts = {*oversized, *(id for id, alternative in kernel.by_id.items() if alternative.last_resort)}
    ids = sorted(preference.ids, key=lambda id: (id in last_resorts, id in oversized, times.get(id, math.inf)))
    reason = preference.reason
    if any(alternative.last_resort for alternative in kernel.alternatives):
        reason = '`kernels="cudnn"` puts cuDNN first'
    elif oversized:
        reason = next(iter(oversized.values()))
    elif times:
        reason = "a step should take " + ", ".join(f"{t:.2f} µs as {kernel.by_id[id].title}" for id, t in times.items())
    return Ranking(list(map(Candidate, ids)), reason, last_resorts)


def hoisted(alternative: Alternative, dims: Dims) -> list[View]:
    """What a recurrent layer computes before its loop."""
    return [with_dims(view, dims) for kernel in alternative.hoisted for view in kernel.outputs]


def _step_times(kernel: Kernel, dims: Dims, context: PlanContext) -> dict[str, float]:
    """The microseconds of one time step, by id, for each path of a recurrent layer or stack that has an estimate.

    They include a step's share of the work before the loop.
    """
    times = {}
    for id, alternative in kernel.by_id.items():
        estimates = (PLANNERS[step.kind].time_step_microseconds(step, dims, context) for step in alternative.steps)
        if known := [estimate for estimate in estimates if estimate is not None]:
            times[id] = sum(known)
    if not times:
        return times
    steps = evaluate(kernel.outputs[0].shape[0], dims)
    before = {id: _fixed_microseconds(kernel.by_id[id], dims, context) / steps for id in times}
    for id in times:  # cuDNN hoists the input's product too, and loads the same weights
        times[id] += max(before.values()) if kernel.by_id[id].calls_cudnn else before[id]
    if (apart := kernel.by_id.get(Kernel.kind)) and apart.only_kernels:
        alone = (min(_step_times(layer, dims, context).values(), default=math.inf) for layer in leaves(apart, Kernel))
        times[Kernel.kind] = sum(alone)
    return times


def _fixed_microseconds(alternative: Alternative, dims: Dims, context: PlanContext) -> float:
    """The time that a path takes outside its loop."""
    total = sum(PLANNERS[step.kind].starting_microseconds(step, dims, context) for step in alternative.steps)
    for kernel in alternative.hoisted:
        written = sum(evaluate(view.buffer.elements, dims) * view.dtype.bytes for view in kernel.outputs)
        total += _LAUNCH + max(evaluate(kernel.multiply_adds, dims) / _RATE, written / _BANDWIDTH)
    return total


def _oversized(kernel: Kernel, dims: Dims, limits: Limits) -> dict[str, str]:
    """The alternatives whose hoisted work is over the `workspace_limit`, by id, with the reasons.

    That work is done for the whole sequence at once, whereas cuDNN's RNN can take it in parts.
    """
    if limits.workspace is None or not any(each.calls_cudnn or each.only_kernels for each in kernel.alternatives):
        return {}
    sizes = {id: sum(fixed(view.bytes) for view in hoisted(each, dims)) for id, each in kernel.by_id.items()}
    reason = "a resident kernel's input product would take {:,} bytes, more than the `workspace_limit`"
    return {id: reason.format(size) for id, size in sizes.items() if size > limits.workspace}
