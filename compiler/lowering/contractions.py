"""The ways to run a convolution or matrix product with its epilogue, from best to surest."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from cgraph.compiler.ir.graph import Order
from cgraph.compiler.ir.sizes import Shape
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.cudnn_graph import CudnnExpr, Unfusable, to_graph
from cgraph.compiler.kernels.depthwise import depthwise_kernels
from cgraph.compiler.kernels.epilogue import Epilogue
from cgraph.compiler.kernels.loops import map_kernel
from cgraph.compiler.kernels.program import Alternative
from cgraph.compiler.kernels.target import MmaType, cudnn_has
from cgraph.compiler.kernels.tiled.kernel import ConvProblem
from cgraph.compiler.kernels.views import View, allocate
from cgraph.compiler.lowering.alternatives import AlternativeBuilder, cudnn_first
from cgraph.compiler.lowering.context import LoweringContext
from cgraph.compiler.lowering.tiled import tiled, tiled_leads
from cgraph.grammar.frozen import frozen

MANY_CHANNELS = 64
"""With fewer channels or filters than this, cuDNN's tiles fit badly."""


@frozen
class Form:
    """One way to put a convolution or matrix product to cuDNN.

    head: brings the operands into place, and gives the product's cuDNN expression.
    arrange: turns a view that is shaped like the output, or broadcasts to it, into cuDNN's shape.
    order: the layout of that shape.
    fuses: whether an epilogue may join the graph.
    crop: a larger shape that cuDNN computes instead, and the function that finds the output in it.
    detour: as for an `Alternative`.
    """

    title: str
    head: Callable[[AlternativeBuilder], CudnnExpr]
    arrange: Callable[[AlternativeBuilder, View], View]
    order: Order
    fuses: bool = True
    crop: tuple[Shape, Callable[[View], View]] | None = None
    detour: bool = False


def lower_contraction(
    context: LoweringContext,
    output: View,
    epilogue: Epilogue,
    forms: Sequence[Form],
    generated: Alternative,
    mma: MmaType | None,
    channel_axis: int,
    problem: ConvProblem | None = None,
    no_fusion_reason: str | None = None,
    algorithm: str = "auto",
) -> None:
    """Adds the kernel of a convolution or matrix product, with all of its alternatives.

    Each of the `forms` is offered with the epilogue fused, unless there is a `no_fusion_reason`, and then without. The
    plain alternative, `generated`, comes last. If there is a `problem`, a depthwise or a tiled kernel may come first or
    just before that.
    """
    assert epilogue.head is not None
    dtype, notes = epilogue.head.dtype, []
    tensor_cores = cudnn_has(mma)
    if not tensor_cores:
        no_fusion_reason = (
            f"cuDNN's fused engines {'have no f64' if dtype == DType.F64 else 'are very slow without TF32'}"
        )
    front = epilogue.before_mask()  # cuDNN's best engines take no mask
    for view in front.views.values():
        # cuDNN 9.19 accepts an operand of [N, C, 1, 1] after a convolution, and then reads it wrongly.
        if view.shape != output.shape and any(size != 1 for size in with_item(view.shape, channel_axis, 1)):
            no_fusion_reason = (
                f"cuDNN broadcasts reliably only a number or one for each channel, not {list(view.shape)}"
            )

    def fused(form: Form) -> Alternative:
        """One cuDNN graph, epilogue and all. Raises `Unfusable` if there is none."""
        if no_fusion_reason:
            raise Unfusable(no_fusion_reason)
        alternative = AlternativeBuilder()
        result = front.fuse(
            form.head(alternative), lambda view: alternative.dense(form.arrange(alternative, view), form.order)
        )
        alternative.add(
            to_graph(result, alternative.destination(form.arrange(alternative, output), form.order), tensor_cores)
        )
        if front is not epilogue:
            alternative.add(epilogue.masking(output))
        return alternative.finish(f"{form.title}, fused", form.detour)

    def unfused(form: Form, family: str) -> Alternative:
        """cuDNN's product alone, by that family of engines, and then any epilogue as a generated kernel."""
        alternative = AlternativeBuilder()
        head = form.head(alternative)
        follows = bool(epilogue.names or form.crop)
        shape = form.crop[0] if form.crop else output.shape
        product = allocate(dtype, shape, output.order) if follows else output
        alternative.add(
            to_graph(
                head, alternative.destination(form.arrange(alternative, product), form.order), tensor_cores, family
            )
        )
        if follows:
            kept = form.crop[1](product) if form.crop else product
            alternative.add(
                map_kernel("epilogue", output, epilogue.after(lambda writer, index: writer.load(kept, index)))
            )
        title = form.title if family == "gemm" else f"{form.title} by {family}"
        return alternative.finish(f"{title}, then a generated epilogue" if follows else title, form.detour)

    alternatives = [unfused(form, algorithm) for form in forms if algorithm in ("winograd", "fft")]
    is_slower_fused = "softplus_backward" in front.names and not context.target.prefers_cudnn
    for form in forms:
        ways = [unfused(form, "gemm")]
        if front.names and form.fuses and not form.crop:
            try:
                ways.insert(is_slower_fused, fused(form))
            except Unfusable as reason:
                notes.append(f"the epilogue is not fused: {reason}")
        alternatives += ways
    alternatives.append(generated)
    if context.prologue:
        alternatives = [replace(each, steps=(*context.prologue.copies, *each.steps)) for each in alternatives]
    if problem and (launches := depthwise_kernels(problem, output)):
        alternatives.insert(0 if algorithm == "auto" else -1, Alternative("depthwise kernel", launches))
    elif problem and (own := tiled(problem, output)):
        leads = tiled_leads(context, problem) and algorithm == "auto"
        alternatives.insert(0 if leads else -1, own)
        if algorithm == "auto" and not context.target.prefers_cudnn:
            context.conv_problems[context.result] = problem
    if context.target.prefers_cudnn:
        alternatives = cudnn_first(alternatives)
    context.add_kernel(*alternatives, notes=notes, preferred_algorithm=algorithm)
