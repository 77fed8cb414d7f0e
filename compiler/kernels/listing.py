"""A lowered program as text."""

import json
from collections.abc import Iterable, Iterator, Sequence

from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.kernels.headers import prelude
from cgraph.compiler.kernels.program import CudaKernel, Kernel, Program
from cgraph.compiler.kernels.step import CudnnStep, GeneratedStep, Step
from cgraph.compiler.kernels.target import Target
from cgraph.compiler.kernels.views import Buffer, View


def heading(number: int, kernel: Kernel) -> str:
    return f"kernel {number}: {describe(kernel)}"


def describe(kernel: Kernel) -> str:
    """A kernel's operations and source lines, such as `conv1d + relu  (line 3)`."""
    return f"{' + '.join(kernel.operations)}  ({lines_text(kernel.lines)})"


def lines_text(lines: Sequence[int]) -> str:
    return f"{'lines' if len(lines) > 1 else 'line'} {', '.join(map(str, lines))}"


def group_text(group: range) -> str:
    return f"kernels {group[0]} to {group[-1]}" if len(group) > 1 else f"kernel {group[0]}"


def kernels_text(program: Program) -> str:
    """The `kernels` dump: what each kernel reads and writes, and its alternatives in order."""
    names = {buffer: f"b{k}" for k, buffer in enumerate(dict.fromkeys(leaves(program, Buffer)))}

    def show(view: View) -> str:
        place = names[view.buffer] + (f" + {view.offset}" if view.offset != 0 else "")
        constant = "constant " if view.is_constant else ""
        return f"{place}: {constant}{view.dtype}{list(view.shape)} strides {list(view.strides)}"

    lines = [f"input {show(view)}" for view in program.inputs]
    for number, kernel in enumerate(program.kernels):
        lines += ["", heading(number, kernel)]
        lines += [f"  reads  {show(view)}" for view in kernel.inputs]
        lines += [f"  writes {show(view)}" for view in kernel.outputs]
        lines += [f"  note: {note}" for note in kernel.notes]
        for rank, alternative in enumerate(kernel.alternatives, start=1):
            lines.append(f"  {rank}. {alternative.summary}")
    return "\n".join([*lines, "", *(f"output {show(view)}" for view in program.outputs)]) + "\n"


def cudnn_json(program: Program) -> str:
    """The dump of cuDNN's part: each kernel's first way to call cuDNN, as JSON."""
    calls = [
        {"kernel": number, "lines": kernel.lines, **step.call()}
        for number, kernel in enumerate(program.kernels)
        for step in kernel.cudnn_steps()
    ]
    return json.dumps(calls, indent=2, default=str) + "\n"


def cuda_source(program: Program, target: Target) -> str:
    """Every generated kernel, fallbacks included, as one file that compiles."""
    steps = sorted(leaves(program, GeneratedStep), key=lambda step: step.kind)
    parts, seen = [prelude(more=dict.fromkeys(name for step in steps for name in step.headers))], set[str]()
    for number, kernel in enumerate(program.kernels):
        for alternative in kernel.alternatives:
            for name, source in filter(None, (step.function(target) for step in leaves(alternative, GeneratedStep))):
                if source not in seen:
                    parts += [f"// {heading(number, kernel)}: {alternative.title}"]
                    parts += [source.replace(name, f"{name}_{len(seen)}")]
                    seen.add(source)
    return "\n".join(parts)


def code_of(steps: Iterable[Step], target: Target) -> Iterator[tuple[str, str]]:
    """Each cuDNN call and CUDA kernel, with a title. Helpers come later, and nested kernels' first forms last."""
    for step in sorted(steps, key=lambda step: (isinstance(step, Kernel), isinstance(step, CudaKernel))):
        if isinstance(step, CudnnStep):
            yield step.title, _flat_json(step.call())
        elif isinstance(step, GeneratedStep) and (function := step.function(target)):
            yield f"CUDA source of {function.name}", function.source
        yield from code_of(step.inner, target)


def _flat_json(call: dict[str, object]) -> str:
    """A cuDNN call as JSON, with a line for each tensor and operation."""

    def entry(value: object) -> str:
        if not isinstance(value, list):
            return json.dumps(value, default=str)
        return "[" + ",".join(f"\n    {entry(item)}" for item in value) + "\n  ]"

    return "{" + ",".join(f'\n  "{key}": {entry(value)}' for key, value in call.items()) + "\n}\n"
