"""Choices that depend on the shape of a call. The thresholds were measured on an H100."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeVar

from cgraph.compiler.ir.sizes import Dims, all_fixed, evaluate, fixed
from cgraph.compiler.ir.trees import leaves, with_dims
from cgraph.compiler.ir.types import DType
from cgraph.compiler.lowering.program import Alternative, CudnnRnn, Kernel, Resident, Rival, Tiled
from cgraph.compiler.lowering.resident.costs import ranked_schedules, step_microseconds
from cgraph.compiler.lowering.tiled.tilings import Tiling, fits, microseconds
from cgraph.compiler.lowering.views import View
from cgraph.runtime.caches.winners import Candidate
from cgraph.runtime.cuda.driver import describe_device
from cgraph.runtime.cuda.plan import MAX_ELEMENTS, Workshop
from cgraph.runtime.cuda.tiled import grid_of, untuned_setting
from cgraph.runtime.settings import Limits

Kind = TypeVar("Kind")
_PROJECTED_BYTES, _LEAST_PART = 16 << 20, 128
_PRODUCT_LAUNCH, _PRODUCT_RATE = 5, 250e6  # microseconds, and multiply-adds in one
# Microseconds to start, and then multiply-adds and bytes in each. The tiled kernel's are the best that it does.
_CUDNN_SPEEDS = {
    Rival.READY: (5.5, 300e6, 2.5e6),
    Rival.COMPILED: (8, 165e6, 1.5e6),
    Rival.AWKWARD: (12, 100e6, 0.9e6),
    Rival.THIN: (8, 20e6, 0.9e6),
    Rival.WITHOUT_TENSOR_CORES: (12, 12e6, 0.6e6),
}
_TILED_LAUNCH, _TILED_RATE = 3.5, 220e6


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
    """The `oversized` titles are a last resort, whatever tuning says."""

    candidates: list[Candidate]
    reason: str | None = None
    oversized: Collection[str] = ()


def ranked(kernel: Kernel, dims: Dims, workshop: Workshop) -> Ranking:
    """Lowering's order stands, except for a tiled kernel, and among the paths of a recurrent layer or stack."""
    if tiled := _steps_by_title(kernel, Tiled):
        return _with_tiled(kernel, *tiled.popitem(), dims, workshop)
    titles, rnns = [each.title for each in kernel.alternatives], _steps_by_title(kernel, CudnnRnn)
    times = _step_times(kernel, dims, workshop)
    too_large: dict[str, str] = {}
    if rnns:
        titles = [*_steps_by_title(kernel, Resident), *_cudnn_paths(kernel, dims)]
    if rnns or kernel.alternatives[-1].only_kernels:
        too_large = {a.title: why for a in kernel.alternatives if (why := _oversize(a, dims, workshop.limits))}
    titles.sort(key=lambda title: (title in too_large, times.get(title, math.inf)))
    expected = ", ".join(f"{time:.2f} µs as {title}" for title, time in times.items())
    reason = next(iter(too_large.values()), f"a step should take {expected}" if times else None)
    return Ranking(list(map(Candidate, titles)), reason, too_large.keys())


def _with_tiled(kernel: Kernel, title: str, step: Tiled, dims: Dims, workshop: Workshop) -> Ranking:
    """It goes first if it should be faster than cuDNN, and otherwise just before the plain generated kernel."""
    device, grid = describe_device(workshop.gpu, workshop.cache), grid_of(step, dims)
    titles, reason, leads = [each.title for each in kernel.alternatives if each.title != title], None, False
    if kernel.preferred_algorithm == "auto" and fits(step.stencil, device):
        work = evaluate(kernel.multiply_adds, dims) * step.stencil.dtype.bytes / 2  # TF32 takes twice as long
        launch, rate, bandwidth = _CUDNN_SPEEDS[step.rival]
        cudnn = launch + max(work / rate, evaluate(kernel.bytes, dims) / bandwidth)
        if cudnn > _TILED_LAUNCH + work / _TILED_RATE:
            own = microseconds(Tiling.of(step.stencil, untuned_setting(step, grid, device, workshop)), grid, device)
            leads, reason = own < cudnn, f"it should take {own:.1f} µs as a tiled kernel, and {cudnn:.1f} µs by cuDNN"
    titles.insert(0 if leads else max(len(titles) - 1, 1), title)
    return Ranking(list(map(Candidate, titles)), reason)


def _step_times(kernel: Kernel, dims: Dims, workshop: Workshop) -> dict[str, float]:
    """Microseconds for each path that has an estimate. All leave out the product of the kernel's input."""
    times = {
        title: _resident_microseconds(step, dims, workshop) for title, step in _steps_by_title(kernel, Resident).items()
    }
    if times and (paths := _cudnn_paths(kernel, dims)):
        calls = leaves(next(each for each in kernel.alternatives if each.title == paths[0]), CudnnRnn)
        times[paths[0]] = sum(_cudnn_microseconds(with_dims(call, dims)) for call in calls)
    if times and (apart := kernel.alternatives[-1]).only_kernels:
        layers, steps = list(leaves(apart, Kernel)), evaluate(kernel.outputs[0].shape[0], dims)
        products = sum(_PRODUCT_LAUNCH + evaluate(each.multiply_adds, dims) / 2 / _PRODUCT_RATE for each in layers[1:])
        alone = (min(_step_times(layer, dims, workshop).values(), default=math.inf) for layer in layers)
        times[apart.title] = sum(alone) + products / steps
    return times


def _cudnn_paths(kernel: Kernel, dims: Dims) -> list[str]:
    """Two wide directions do not fit on chip together, so the persistent kernel does better with one at a time."""
    rnns = _steps_by_title(kernel, CudnnRnn)
    if len(rnns) < 2:
        return list(rnns)
    rnn = with_dims(next(iter(rnns.values())), dims)
    return list(rnns)[:: -1 if rnn.hidden > 512 and rnn_algorithms(rnn)[0] == RnnAlgorithm.PERSIST_STATIC else 1]


def lifted(alternative: Alternative, dims: Dims) -> list[View]:
    """What a recurrent layer computes before its loop."""
    if alternative.only_kernels:
        return []
    return [with_dims(view, dims) for step in alternative.steps if isinstance(step, Kernel) for view in step.outputs]


def _oversize(alternative: Alternative, dims: Dims, limits: Limits) -> str | None:
    """Lifted work is done for the whole sequence at once, whereas cuDNN's RNN can take it in parts."""
    views = lifted(alternative, dims)
    if any(math.prod(all_fixed(view.shape)) > MAX_ELEMENTS for view in views):
        return "a resident kernel's input product would have 2^31 elements or more"
    size = sum(fixed(view.bytes) for view in views)
    if limits.workspace is not None and size > limits.workspace:
        return f"a resident kernel's input product would take {size:,} bytes, more than the `workspace_limit`"
    return None


def _steps_by_title(kernel: Kernel, kind: type[Kind]) -> dict[str, Kind]:
    return {each.title: step for each in kernel.alternatives for step in each.steps if isinstance(step, kind)}


def _resident_microseconds(step: Resident, dims: Dims, workshop: Workshop) -> float:
    batch, device = evaluate(step.batch, dims), describe_device(workshop.gpu, workshop.cache)
    return step_microseconds(ranked_schedules(step.shape, batch, device)[0], batch, device)


def _cudnn_microseconds(rnn: CudnnRnn) -> float:
    """For a step of every direction, without the input's product. It is rough, and matters only for large layers."""
    batch, directions = fixed(rnn.input.shape[1]), len(rnn.weights)
    weight_bytes = sum(fixed(view.bytes) for view in rnn.weights[0][1:])
    standard = 5 + weight_bytes * batch / 430e6
    algorithm = rnn_algorithms(rnn)[0]
    if algorithm == RnnAlgorithm.PERSIST_STATIC and weight_bytes <= 16 << 20:
        return directions * (1 + weight_bytes / 9e6) * -(-batch // 16)
    return 1 + weight_bytes * batch / 100e6 if algorithm == RnnAlgorithm.SMALL_H else directions * standard
