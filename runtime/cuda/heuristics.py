"""Choices that depend on the shape of a call. The thresholds were measured on an H100."""

import math
from dataclasses import dataclass
from enum import IntEnum

from cgraph.compiler.ir.sizes import Dims, all_fixed, evaluate, fixed
from cgraph.compiler.ir.trees import leaves, with_dims
from cgraph.compiler.ir.types import DType
from cgraph.compiler.lowering.program import Alternative, CudnnRnn, Kernel, Resident
from cgraph.compiler.lowering.resident.costs import ranked_schedules, step_microseconds
from cgraph.compiler.lowering.views import View
from cgraph.runtime.caches.winners import Candidate
from cgraph.runtime.cuda.driver import describe_device
from cgraph.runtime.cuda.plan import MAX_ELEMENTS, Workshop
from cgraph.runtime.settings import Limits

_PROJECTED_BYTES, _LEAST_PART = 16 << 20, 128


class RnnAlgorithm(IntEnum):
    STANDARD = 0
    PERSIST_STATIC = 1
    PERSIST_DYNAMIC = 2
    SMALL_H = 3


def rnn_algorithms(rnn: CudnnRnn) -> list[RnnAlgorithm]:
    """Best first. The persistent ones keep the weights on chip, which pays until the batch outgrows them."""
    batch, projects = fixed(rnn.input.shape[1]), len(rnn.weights[0]) == 3
    if rnn.input.dtype in (DType.BF16, DType.F64) or projects or rnn.clip is not None:
        return [RnnAlgorithm.STANDARD]
    small = [RnnAlgorithm.SMALL_H] * (rnn.hidden <= (128 if rnn.cell in ("lstm", "gru") else 384))
    static = [RnnAlgorithm.PERSIST_STATIC] * (batch <= (48 if rnn.input.dtype == DType.F16 else 4))
    return [*(static + small if rnn.hidden >= 128 and batch <= 2 else small + static), RnnAlgorithm.STANDARD]


def rnn_part(rnn: CudnnRnn, algorithm: RnnAlgorithm) -> int:
    """How many steps to run in one call. A call first projects all its inputs, and is faster while they fit in L2."""
    steps, batch, _ = all_fixed(rnn.input.shape)
    if algorithm != RnnAlgorithm.PERSIST_STATIC or len(rnn.weights) > 1:
        return steps
    return max(_PROJECTED_BYTES // (batch * rnn.gates * rnn.hidden * rnn.input.dtype.bytes), _LEAST_PART)


@dataclass(frozen=True)
class Ranking:
    candidates: list[Candidate]
    reason: str | None = None


def ranked(kernel: Kernel, dims: Dims, workshop: Workshop) -> Ranking:
    resident = [each for each in kernel.alternatives if isinstance(each.steps[-1], Resident)]
    others = [each for each in kernel.alternatives if not isinstance(each.steps[-1], Resident)]
    rnn = (
        next((with_dims(step, dims) for step in others[0].steps if isinstance(step, CudnnRnn)), None)
        if others
        else None
    )
    # Two wide directions do not fit on chip together, so the persistent kernel does better with one at a time.
    if rnn and rnn.hidden > 512 and rnn_algorithms(rnn)[0] == RnnAlgorithm.PERSIST_STATIC:
        others.reverse()
    order, reason = resident + others, None
    for step in leaves(tuple(each.steps[-1] for each in resident[:1]), Resident):
        batch, device = evaluate(step.batch, dims), describe_device(workshop.gpu, workshop.cache)
        ours = step_microseconds(ranked_schedules(step.shape, batch, device)[0], batch, device)
        reason = f"a resident step should take {ours:.2f} µs"
        if rnn:
            theirs = _cudnn_microseconds(rnn)
            too_large = oversized(resident[0], dims, workshop.limits)
            reason = too_large or f"{reason}, and cuDNN's {theirs:.2f} µs"
            order = others + resident if too_large or theirs < ours else order
    return Ranking([Candidate(each.title) for each in order], reason)


def lifted(alternative: Alternative, dims: Dims) -> list[View]:
    """What a recurrent layer computes before its loop."""
    return [with_dims(view, dims) for step in alternative.steps if isinstance(step, Kernel) for view in step.outputs]


def oversized(alternative: Alternative, dims: Dims, limits: Limits) -> str | None:
    """Lifted work is done for the whole sequence at once, whereas cuDNN's RNN can take it in parts."""
    views = lifted(alternative, dims)
    if any(math.prod(all_fixed(view.shape)) > MAX_ELEMENTS for view in views):
        return "a resident kernel's input product would have 2^31 elements or more"
    size = sum(fixed(view.bytes) for view in views)
    if limits.workspace is not None and size > limits.workspace:
        return f"a resident kernel's input product would take {size:,} bytes, more than the `workspace_limit`"
    return None


def _cudnn_microseconds(rnn: CudnnRnn) -> float:
    """For a step of every direction, without the input's product."""
    batch, directions = fixed(rnn.input.shape[1]), len(rnn.weights)
    weight_bytes = sum(fixed(view.bytes) for view in rnn.weights[0][1:])
    standard = 5 + weight_bytes * batch / 430e6
    algorithm = rnn_algorithms(rnn)[0]
    if algorithm == RnnAlgorithm.PERSIST_STATIC and weight_bytes <= 16 << 20:
        return directions * (1 + weight_bytes / 9e6) * -(-batch // 16)
    return 1 + weight_bytes * batch / 100e6 if algorithm == RnnAlgorithm.SMALL_H else directions * standard
