"""A lowered program as text."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cgraph.compiler.ir.sizes import Size
from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.lowering.headers import prelude
from cgraph.compiler.lowering.program import (
    Alternative,
    CudaKernel,
    CudnnGraph,
    CudnnRnn,
    Kernel,
    Loop,
    Program,
    Resident,
    Step,
    Tiled,
)
from cgraph.compiler.lowering.resident import source as resident
from cgraph.compiler.lowering.resident.costs import ranked_schedules
from cgraph.compiler.lowering.target import Target
from cgraph.compiler.lowering.tiled import source as tiled
from cgraph.compiler.lowering.tiled.tilings import fits, ranked_tilings
from cgraph.compiler.lowering.views import Buffer, View


def heading(number: int, kernel: Kernel) -> str:
    return f"kernel {number}: {describe(kernel)}"


def describe(kernel: Kernel) -> str:
    return f"{' + '.join(kernel.operations)}  ({lines_text(kernel.lines)})"


def lines_text(lines: Sequence[int]) -> str:
    return f"line{'s' * (len(lines) > 1)} {', '.join(map(str, lines))}"


def group_text(group: range) -> str:
    return f"kernels {group[0]} to {group[-1]}" if group[1:] else f"kernel {group[0]}"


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
    match step:
        case CudnnGraph():
            return " > ".join(operation.kind for operation in step.operations)
        case CudnnRnn():
            return f"cudnnRNNForward {step.cell}"
        case Resident():
            return resident.ENTRY
        case Tiled():
            return step.kernel.name
        case Loop():
            return f"{step.steps} times ({'; '.join(map(summary, step.body))})"
        case Kernel():
            return " + ".join(step.operations)
    return step.name


def cudnn_json(program: Program) -> str:
    """The cuDNN calls of each kernel's first alternative, and of a recurrent layer's first that is cuDNN's."""
    calls = [
        {"kernel": number, "lines": kernel.lines, **call}
        for number, kernel in enumerate(program.kernels)
        for call in _calls([kernel])
    ]
    return json.dumps(calls, indent=2, default=str) + "\n"


def _calls(steps: Iterable[Step]) -> Iterator[dict[str, object]]:
    for step in steps:
        match step:
            case CudnnGraph():
                yield _graph(step)
            case CudnnRnn():
                yield _rnn(step)
            case Loop():
                yield from _calls(step.body)
            case Kernel(alternatives=(first, *others)):
                yield from _calls(first.steps)
                if not first.calls_cudnn:
                    yield from _calls(next((each.steps for each in others if _reaches_cudnn(each)), ()))


def _reaches_cudnn(alternative: Alternative) -> bool:
    return alternative.calls_cudnn or alternative.only_kernels


def cuda_source(program: Program, target: Target) -> str:
    """Every generated kernel, fallbacks included, as one file that compiles."""
    needs = [
        names for kind, names in ((Resident, resident.HEADERS), (Tiled, tiled.HEADERS)) if any(leaves(program, kind))
    ]
    parts, seen = [prelude(more=dict.fromkeys(itertools.chain(*needs)))], set[str]()
    for number, kernel in enumerate(program.kernels):
        for alternative in kernel.alternatives:
            for name, source in _sources(alternative, target):
                if source not in seen:
                    parts += [f"// {heading(number, kernel)}: {alternative.title}"]
                    parts += [source.replace(name, f"{name}_{len(seen)}")]
                    seen.add(source)
    return "\n".join(parts)


def code_of(steps: Iterable[Step], target: Target) -> Iterator[tuple[str, str]]:
    """Each cuDNN call and CUDA kernel, with a title. Helpers come later, and nested kernels' first forms last."""
    for step in sorted(steps, key=lambda step: (isinstance(step, Kernel), isinstance(step, CudaKernel))):
        match step:
            case CudnnGraph() | CudnnRnn():
                title = "cuDNN graph" if isinstance(step, CudnnGraph) else "cuDNN RNN"
                yield title, _flat_json(next(_calls([step])))
            case Loop():
                yield from code_of(step.body, target)
            case Kernel():
                yield from code_of(step.alternatives[0].steps, target)
            case _:
                yield from ((f"CUDA source of {name}", source) for name, source in _sources(step, target))


def _flat_json(call: dict[str, object]) -> str:
    """With a line for each tensor and operation."""

    def entry(value: object) -> str:
        if not isinstance(value, list):
            return json.dumps(value, default=str)
        return "[" + ",".join(f"\n    {entry(item)}" for item in value) + "\n  ]"

    return "{" + ",".join(f'\n  "{key}": {entry(value)}' for key, value in call.items()) + "\n}\n"


def _sources(part: Alternative | Step, target: Target) -> Iterator[tuple[str, str]]:
    """Under the best schedule or tiling for the sizes. Where they are not known, for one sample of a middling size."""
    kinds: Any = CudaKernel | Tiled | Resident
    for step in leaves(part, kinds):
        if isinstance(step, CudaKernel):
            yield step.name, step.source
        elif isinstance(step, Resident):
            schedule = ranked_schedules(step.shape, _known(step.batch, 1), target.device())[0]
            yield resident.ENTRY, resident.kernel_source(step.source, schedule)
        elif fits(step.stencil, target.device()):
            grid = (_known(step.grid[0], 1), *(_known(size, 256) for size in step.grid[1:]))
            tiling = ranked_tilings(step.stencil, grid, target.device())[0]
            yield step.kernel.name, tiled.kernel_source(step.kernel, tiling, target.device())


def _known(size: Size, otherwise: int) -> int:
    return max(size, 1) if isinstance(size, int) else otherwise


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
