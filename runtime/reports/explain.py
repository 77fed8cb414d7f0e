"""The report behind `Model.explain`, which says what each kernel does and how it runs."""

from collections.abc import Iterator, Sequence

from cgraph.compiler.ir.sizes import Size
from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.kernels.cudnn_graph import CudnnGraph
from cgraph.compiler.kernels.listing import heading
from cgraph.compiler.kernels.program import Kernel, Program
from cgraph.compiler.kernels.views import View
from cgraph.runtime.records import Choice


def explanation(title: str, program: Program, choices: Sequence[Choice] | None = None) -> str:
    """The report's text. `choices` say how each kernel was planned, if a GPU has planned this shape."""
    lines = [title]
    for number, kernel in enumerate(program.kernels):
        facts = facts_of(kernel, choices[number] if choices else None)
        lines += ["", heading(number, kernel), *(f"  {label:<10} {text}" for label, text in facts)]
    return "\n".join(lines) + "\n"


def facts_of(kernel: Kernel, choice: Choice | None) -> Iterator[tuple[str, str]]:
    """The label and text of each line about a kernel. Without a `choice`, they describe its first alternative."""
    alternative = choice.alternative if choice else kernel.alternatives[0]
    yield "runs as", alternative.summary
    if choice:
        yield "engine", "; ".join(choice.engines) or f"none, it is {'empty' if kernel.reach else 'not reached'}"
    else:
        yield "engine", "chosen on the GPU"
    if choice and (len(kernel.alternatives) > 1 or not alternative.is_plain):
        yield "chosen by", choice.chosen_by
    if choice and choice.reason:
        yield "because", choice.reason
    if choice and choice.checked_since:
        yield "checked", f"against the plain generated kernel, since {choice.checked_since}"
    if kernel.reach != 1:
        yield "branch", f"it runs only where {kernel.reach} is 1" if kernel.reach else "it is not taken"
    yield "shapes", f"{_shapes(kernel.inputs)} -> {_shapes(kernel.outputs)}"
    yield "bytes", _amount(kernel.bytes)
    yield "workspace", _amount(choice.workspace) if choice else "chosen on the GPU"
    yield from (("note", note) for note in kernel.notes)
    for title, reason in choice.refusals if choice else ():
        yield "no plan", f"for {title}: {reason}"
    preferred = kernel.preferred_algorithm
    if preferred != "auto" and not any(graph.algorithm == preferred for graph in leaves(alternative, CudnnGraph)):
        yield "note", f'algorithm="{preferred}" could not be met'
    elif preferred != "auto":
        yield "note", f'algorithm="{preferred}" {"is met" if choice else "is a preference that cuDNN may refuse"}'


def _shapes(views: Sequence[View]) -> str:
    return ", ".join(f"{view.dtype}{list(view.shape)}" for view in views)


def _amount(count: Size) -> str:
    return f"{count:,}" if isinstance(count, int) else str(count)
