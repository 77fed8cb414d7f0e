"""Fuses into a tiled kernel what follows its epilogue, and makes one result of several: a pooling, or a gate."""

import math
from dataclasses import replace

from cgraph.compiler.ir.graph import Value
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.program import Alternative, Kernel
from cgraph.compiler.kernels.tiled.kernel import Gate, Pooling
from cgraph.compiler.kernels.views import allocate
from cgraph.compiler.kernels.writer import Computed
from cgraph.compiler.lowering.context import LoweringContext
from cgraph.compiler.lowering.tiled import tiled, tiled_leads

_MAX_WINDOW = 64


def fuse_pooling(context: LoweringContext, input: Value, pooling: Pooling) -> None:
    """Offers the last two kernels as one, if they are a tiled convolution that gives `input`, and then its pooling."""
    problem = context.conv_problems.get(input)
    if not problem or context.kernels[-2].outputs != (context.views[input],) or not context.graph.has_one_use(input):
        return
    if len(problem.axes) != len(pooling.window) or any(axis.upsamples for axis in problem.axes):
        return
    if not tiled_leads(context, problem) or input.dtype == DType.F64 or math.prod(pooling.window) > _MAX_WINDOW:
        return
    if both := tiled(problem, context.views[context.result], pooling):
        _join_last_two(context, both)


def fuse_gate(context: LoweringContext) -> bool:
    """Lowers a pointwise group into the last kernel, if it combines the halves of that one's filters, as `glu` does.

    On the way to a layer it may read just one half, and others may read them too, as with a GRU's reset gate.
    Gives whether it did.
    """
    graph, epilogue = context.graph, context.epilogue
    written = [view.buffer for kernel in context.kernels[-1:] for view in kernel.outputs]
    halves = [value for value, view in epilogue.views.items() if view.buffer in written]
    sources = {operand for half in halves for operand in half.node.op.operands}
    if len(sources) != 1 or not (problem := context.conv_problems.get(source := sources.pop())):
        return False
    whole, axis = context.views[source], problem.order[1]
    size = whole.shape[axis] // 2
    by_view = {context.views[half]: half for half in halves}
    first, second = (by_view.get(whole.slice(axis, start, size)) for start in (0, size))
    if {first, second} - {None} != {*halves} or whole.shape[axis] % 2 != 0 or context.result.shape != halves[0].shape:
        return False
    is_shared = not {*graph.users(source, *halves)} <= {*(half.node for half in halves), *context.nodes}
    if (is_shared or len(halves) == 1) and not (context.only_user and context.only_user.op.is_layer):
        return False
    if any(map(graph.is_output, (source, *halves))) or source.dtype == DType.F64 or len(written) > 1:
        return False
    is_computed = any(isinstance(view.buffer, Computed) for view in epilogue.views.values())
    if is_computed or problem.groups > 1 or any(each.shuffle > 1 for each in problem.axes):
        return False
    wanted = context.wanted_order
    output = allocate(context.result.dtype, halves[0].shape, wanted if wanted and wanted[-1] == axis else whole.order)
    gate = Gate((first, second), epilogue, whole if is_shared else None)
    both = tiled(replace(problem, gate=gate), output)
    if both:
        context.add_kernel(context.generated(context.define(output), lambda w, index: epilogue.write(w, index, None)))
        _join_last_two(context, both, is_shared)
    return bool(both)


def _join_last_two(context: LoweringContext, both: Alternative, keeps_both: bool = False) -> None:
    """Makes one kernel of the last two, which runs as `both` or else as they did. It `keeps_both` results, or one."""
    first, second = apart = tuple(context.kernels[-2:])
    between = {view.buffer for view in first.outputs}
    context.kernels[-2:] = [
        Kernel(
            first.operations + second.operations,
            tuple(sorted({*first.lines, *second.lines})),
            tuple(dict.fromkeys(view for view in first.inputs + second.inputs if view.buffer not in between)),
            second.outputs + first.outputs if keeps_both else second.outputs,
            (both, Alternative("one by one", apart)),
            multiply_adds=first.multiply_adds,
            nodes=first.nodes + second.nodes,
        )
    ]
