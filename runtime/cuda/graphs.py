"""Plans and runs operation graphs through cudnn-frontend."""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any

import cudnn

from cgraph.compiler.ir.sizes import all_fixed
from cgraph.compiler.ir.types import DType
from cgraph.compiler.lowering.program import CudnnGraph
from cgraph.compiler.lowering.views import View
from cgraph.runtime.cuda.plan import MAX_ELEMENTS, Launch, Refused

_TYPES = {DType.F16: "HALF", DType.BF16: "BFLOAT16", DType.F32: "FLOAT", DType.F64: "DOUBLE"}
_FAILURES = (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError)


class GraphPlan:
    capturable = True

    def __init__(self, step: CudnnGraph, handle: Any) -> None:
        self._views = (*step.inputs, step.output)
        self.buffers = [view.buffer for view in self._views]
        self._graph = describe(step, handle=handle)
        self.engine = next(build_each(self._graph))
        self.workspace = int(self._graph.get_workspace_size())

    def launch(self, at: Launch) -> None:
        addresses = {uid: at.address(view) for uid, view in enumerate(self._views, start=1)}
        self._graph.execute(addresses, at.workspace, handle=at.handle)


def describe(step: CudnnGraph, **target: Any) -> Any:
    """The frontend's graph, with its admissible engines in cuDNN's order. `target` is a handle or device properties."""
    sizes = [math.prod(all_fixed(view.shape)) for view in (*step.inputs, step.output)]
    if not 0 < min(sizes) <= max(sizes) <= MAX_ELEMENTS:
        raise Refused("a tensor is empty" if 0 in sizes else "a tensor has 2^31 elements or more")
    try:
        graph = _translate(step, target)
        graph.validate()
        graph.build_operation_graph()
        if len(step.operations) > 1:  # a fallback engine for a fusion is far slower than not fusing
            graph.create_execution_plans([cudnn.heur_mode.A])
        elif step.algorithm == "gemm":
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        else:  # the heuristics leave out the Winograd and FFT engines where they expect them to lose
            for engine in range(graph.get_engine_count()):
                with contextlib.suppress(*_FAILURES):
                    graph.create_execution_plan(engine, {})
        _filter(graph, step)
        graph.check_support()
    except _FAILURES as error:
        raise Refused(_reason(error)) from None
    return graph


def build_each(graph: Any) -> Iterator[str]:
    """Select each engine that builds, in turn, and give its name. Raises `Refused` after the last."""
    reason = "no engine is admissible"
    for index in range(graph.get_execution_plan_count()):
        try:
            graph.build_plan_at_index(index)
        except _FAILURES as error:
            reason = _reason(error)
        else:
            yield str(graph.get_plan_name_at_index(index))
    raise Refused(reason)


def _translate(step: CudnnGraph, target: dict[str, Any]) -> Any:
    def data_type(dtype: DType) -> Any:
        return getattr(cudnn.data_type, _TYPES[dtype])

    def layout(view: View) -> dict[str, Any]:
        return {"dim": list(view.shape), "stride": list(view.strides), "data_type": data_type(view.dtype)}

    wide = data_type(step.inputs[0].dtype.wide)
    graph = cudnn.pygraph(
        io_data_type=data_type(step.inputs[0].dtype), intermediate_data_type=wide, compute_data_type=wide, **target
    )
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


def _filter(graph: Any, step: CudnnGraph) -> None:
    note = cudnn.numerical_note
    # Transforms lose accuracy and smear a NaN over a whole tile, so they are used only when asked for.
    transforms = {"winograd": note.WINOGRAD, "fft": note.FFT}
    if wanted := transforms.pop(step.algorithm, None):
        graph.select_numeric_notes([wanted])
    barred = [note.REDUCED_PRECISION_REDUCTION, note.DOWN_CONVERT_INPUTS, *transforms.values()]
    graph.deselect_numeric_notes(barred + [note.TENSOR_CORE] * (not step.tensor_cores))


def _reason(error: Exception) -> str:
    """cuDNN's message lists every engine's objection. The first few say enough."""
    text = " ".join(str(error).split())
    objections = list(dict.fromkeys(re.findall(r"Reason: (.+?)(?= at: | Warning: |$)", text)))
    return "; ".join(objections[:3])[:300] or text[:300]
