"""Puts an operation graph to cudnn-frontend, and asks which engines can run it."""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

from cgraph.compiler.ir.sizes import all_fixed
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.cudnn_graph import CudnnGraph
from cgraph.compiler.kernels.views import View
from cgraph.runtime.caches.tuning import Setting
from cgraph.runtime.cuda.device import cudnn
from cgraph.runtime.cuda.device.refusals import Refused, refusal
from cgraph.runtime.cuda.plans.plan import MAX_ELEMENTS
from cgraph.runtime.settings import Limits

_describing = threading.Lock()  # the frontend imports modules as it plans, and fails if two threads do so at once


def failures() -> tuple[type[Exception], ...]:
    """What the frontend raises."""
    return cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Turn the frontend's errors within a `with` block into refusals."""
    try:
        yield
    except failures() as error:
        raise refusal(str(error)) from None


def describe(step: CudnnGraph, limits: Limits, engine: Setting | None = None, **target: Any) -> Any:
    """The frontend's graph, with its engines in cuDNN's order, or with just one. Barred engines refuse to build.

    `target` is a handle or a description of the device, and perhaps a kernel cache.
    """
    sizes = [math.prod(all_fixed(view.shape)) for view in (*step.inputs, step.output)]
    if not 0 < min(sizes) <= max(sizes) <= MAX_ELEMENTS:
        raise Refused("a tensor is empty" if 0 in sizes else "a tensor has 2^31 elements or more")
    with _describing, refusing():
        graph = _translate(step, target)
        graph.validate()
        graph.build_operation_graph()
        if engine:
            graph.create_execution_plan(engine[0], dict(zip(map(cudnn.knob_type, engine[1::2]), engine[2::2])))
        elif len(step.operations) > 1:  # a fallback engine for a fusion is far slower than not fusing
            graph.create_execution_plans([cudnn.heur_mode.A])
        elif step.algorithm == "gemm":
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        else:  # the heuristics leave out the Winograd and FFT engines where they expect them to lose
            for number in range(graph.get_engine_count()):
                with contextlib.suppress(Refused), refusing():
                    graph.create_execution_plan(number, {})
        _bar_engines(graph, step, limits)
        graph.check_support()
    return graph


def engine_at(graph: Any, index: int) -> Setting:
    """The engine at a place in a graph's list, as its number and then each knob and its value."""
    number, knobs = graph.get_engine_and_knobs_at_index(index)
    return (int(number), *(int(part) for pair in knobs.items() for part in pair))


def compiles_at_run_time(graph: Any, index: int) -> bool:
    return cudnn.behavior_note.RUNTIME_COMPILATION in graph.get_behavior_notes_for_plan_at_index(index)


def _translate(step: CudnnGraph, target: dict[str, Any]) -> Any:
    """Build the frontend's graph for a step. The inputs have the uids from 1 up, and the output has the next."""

    def data_type(dtype: DType) -> Any:
        return getattr(cudnn.data_type, str(dtype.facts.cudnn_name))

    def layout(view: View) -> dict[str, Any]:
        return {"dim": list(view.shape), "stride": list(view.strides), "data_type": data_type(view.dtype)}

    stored, computed = data_type(step.inputs[0].dtype), data_type(step.inputs[0].dtype.compute_type)
    graph = cudnn.pygraph(io_data_type=stored, intermediate_data_type=computed, compute_data_type=computed, **target)
    tensors = [graph.tensor(**layout(view), uid=uid) for uid, view in enumerate(step.inputs, start=1)]
    output = layout(step.output)
    for operation in step.operations:
        attributes = {name: list(value) if isinstance(value, tuple) else value for name, value in operation.attributes}
        result = getattr(graph, operation.kind)(*(tensors[k] for k in operation.operands), **attributes)
        result.set_dim(output["dim"]).set_stride(output["stride"])
        if operation.kind.startswith(("cmp_", "logical_")):
            result.set_data_type(cudnn.data_type.BOOLEAN)
        tensors.append(result)
    tensors[-1].set_output(True).set_data_type(output["data_type"]).set_uid(len(step.inputs) + 1)
    return graph


def _bar_engines(graph: Any, step: CudnnGraph, limits: Limits) -> None:
    """Rule out the engines that are less accurate than the step allows, or that break the `limits`."""
    note = cudnn.numerical_note
    # Transforms lose accuracy and smear a NaN over a whole tile, so they are used only when asked for.
    transforms = {"winograd": note.WINOGRAD, "fft": note.FFT}
    if wanted := transforms.pop(step.algorithm, None):
        graph.select_numeric_notes([wanted])
    barred = [note.REDUCED_PRECISION_REDUCTION, note.DOWN_CONVERT_INPUTS, *transforms.values()]
    if not step.tensor_cores:
        barred.append(note.TENSOR_CORE)
    if limits.deterministic:
        barred.append(note.NONDETERMINISTIC)
    graph.deselect_numeric_notes(barred)
