"""A lowered program as text."""

import json
from collections.abc import Iterator

from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.lowering.program import CudaKernel, CudnnGraph, CudnnRnn, Kernel, Program, Step
from cgraph.compiler.lowering.views import Buffer, View
from cgraph.compiler.lowering.writer import prelude


def heading(number: int, kernel: Kernel) -> str:
    lines = ", ".join(map(str, kernel.lines))
    return f"kernel {number}: {' + '.join(kernel.operations)}  (line{'s' * (len(kernel.lines) > 1)} {lines})"


def kernels_text(program: Program) -> str:
    names = {buffer: f"b{k}" for k, buffer in enumerate(dict.fromkeys(leaves(program, Buffer)))}

    def show(view: View) -> str:
        place = names[view.buffer] + (f" + {view.offset}" if view.offset != 0 else "")
        return f"{place}: {'constant ' * view.is_constant}{view.dtype}{list(view.shape)} strides {list(view.strides)}"

    lines = [f"input {show(view)}" for view in program.inputs]
    for number, kernel in enumerate(program.kernels):
        lines += ["", heading(number, kernel)]
        lines += [f"  reads  {show(view)}" for view in kernel.inputs]
        lines += [f"  writes {show(view)}" for view in kernel.outputs]
        lines += [f"  note: {note}" for note in kernel.notes]
        for rank, alternative in enumerate(kernel.alternatives, start=1):
            lines.append(f"  {rank}. {alternative.title}: {'; '.join(map(summary, alternative.steps))}")
    return "\n".join([*lines, "", *(f"output {show(view)}" for view in program.outputs)]) + "\n"


def summary(step: Step) -> str:
    if isinstance(step, CudnnGraph):
        return " > ".join(operation.kind for operation in step.operations)
    return f"cudnnRNNForward {step.cell}" if isinstance(step, CudnnRnn) else step.name


def cudnn_json(program: Program) -> str:
    """Each kernel's first choice of cuDNN calls."""
    calls = [
        {"kernel": number, "lines": kernel.lines, **(_graph(step) if isinstance(step, CudnnGraph) else _rnn(step))}
        for number, kernel in enumerate(program.kernels)
        for step in kernel.alternatives[0].steps
        if not isinstance(step, CudaKernel)
    ]
    return json.dumps(calls, indent=2, default=str) + "\n"


def cuda_source(program: Program) -> str:
    """Every generated kernel, fallbacks included, as one file that compiles."""
    return "\n".join([prelude(), *_numbered_kernels(program)])


def _numbered_kernels(program: Program) -> Iterator[str]:
    names: dict[str, str] = {}
    for number, kernel in enumerate(program.kernels):
        for alternative in kernel.alternatives:
            for step in leaves(alternative, CudaKernel):
                if step.source not in names:
                    names[step.source] = f"{step.name}_{len(names)}"
                    yield f"// {heading(number, kernel)}: {alternative.title}"
                    yield step.source.replace(step.name, names[step.source], 1)


def _tensor(view: View) -> dict[str, object]:
    value = {"value": repr(view.buffer.constant)} if isinstance(view.buffer.constant, float) else {}
    return {"type": view.dtype, "dim": view.shape, "stride": view.strides, **value}


def _graph(graph: CudnnGraph) -> dict[str, object]:
    return {
        "tensor_cores": graph.tensor_cores,
        "algorithm": graph.algorithm,
        "inputs": [{"id": k, **_tensor(view)} for k, view in enumerate(graph.inputs)],
        "operations": [
            {"id": k, "kind": operation.kind, "operands": operation.operands, **dict(operation.attributes)}
            for k, operation in enumerate(graph.operations, start=len(graph.inputs))
        ],
        "output": _tensor(graph.output),
    }


def _rnn(rnn: CudnnRnn) -> dict[str, object]:
    layer = {
        "cell": rnn.cell,
        "hidden": rnn.hidden,
        "directions": len(rnn.weights),
        "clip": rnn.clip and repr(rnn.clip),
    }
    return {
        "tensor_cores": rnn.tensor_cores,
        "rnn": layer,
        "inputs": [_tensor(rnn.input)],
        "output": _tensor(rnn.output),
    }
