"""The ways to run a convolution or matrix product with its tail, from best to surest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cgraph.compiler.ir.graph import Order
from cgraph.compiler.ir.sizes import Shape
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import DType
from cgraph.compiler.lowering.loops import map_kernel
from cgraph.compiler.lowering.program import Alternative, Rival
from cgraph.compiler.lowering.recipe import Recipe
from cgraph.compiler.lowering.site import Site
from cgraph.compiler.lowering.tail import Tail
from cgraph.compiler.lowering.target import MmaType, cudnn_has
from cgraph.compiler.lowering.terms import Term, Unfusable, to_graph
from cgraph.compiler.lowering.tiled.kernel import Gathering
from cgraph.compiler.lowering.tiled.offering import tiled
from cgraph.compiler.lowering.views import View, allocate


@dataclass(frozen=True)
class Form:
    """One way to put the product to cuDNN.

    `head` brings the operands into place and gives the product's term. `arrange` turns a view that is shaped like the
    output, or broadcasts to it, into cuDNN's shape, which is laid out in `order`. With `crop`, cuDNN computes that
    larger shape instead, and the function finds the output in it.
    """

    title: str
    head: Callable[[Recipe], Term]
    arrange: Callable[[Recipe, View], View]
    order: Order
    fuses: bool = True
    crop: tuple[Shape, Callable[[View], View]] | None = None
    detour: bool = False


def offer_product(
    site: Site,
    output: View,
    tail: Tail,
    forms: Sequence[Form],
    generated: Alternative,
    mma: MmaType | None,
    channel_axis: int,
    gathering: Gathering | None = None,
    cliff: str | None = None,
    algorithm: str = "auto",
) -> None:
    """`generated` is the plain alternative, and `cliff` is a reason not to fuse."""
    assert tail.head is not None
    dtype, notes = tail.head.dtype, []
    tensor_cores = cudnn_has(mma)
    if not tensor_cores:
        cliff = f"cuDNN's fused engines {'have no f64' if dtype == DType.F64 else 'are very slow without TF32'}"
    front = tail.before_mask()  # cuDNN's best engines take no mask
    for view in front.views.values():
        # cuDNN 9.19 accepts an operand of [N, C, 1, 1] after a convolution, and then reads it wrongly.
        if view.shape != output.shape and any(size != 1 for size in with_item(view.shape, channel_axis, 1)):
            cliff = f"cuDNN broadcasts reliably only a number or one for each channel, not {list(view.shape)}"

    def fused(form: Form) -> Alternative:
        if cliff:
            raise Unfusable(cliff)
        recipe = Recipe()
        result = front.fuse(form.head(recipe), lambda view: recipe.dense(form.arrange(recipe, view), form.order))
        recipe.add(to_graph(result, recipe.destination(form.arrange(recipe, output), form.order), tensor_cores))
        if front is not tail:
            recipe.add(tail.masking(output))
        return recipe.finish(f"{form.title}, fused", form.detour)

    def unfused(form: Form, family: str) -> Alternative:
        recipe = Recipe()
        head = form.head(recipe)
        follows = bool(tail.names or form.crop)
        shape = form.crop[0] if form.crop else output.shape
        product = allocate(dtype, shape, output.order) if follows else output
        recipe.add(to_graph(head, recipe.destination(form.arrange(recipe, product), form.order), tensor_cores, family))
        if follows:
            kept = form.crop[1](product) if form.crop else product
            recipe.add(map_kernel("tail", output, tail.after(lambda writer, index: writer.load(kept, index))))
        title = form.title if family == "gemm" else f"{form.title} by {family}"
        return recipe.finish(f"{title}, then a generated tail" if follows else title, form.detour)

    alternatives = [unfused(form, algorithm) for form in forms if algorithm in ("winograd", "fft")]
    for form in forms:
        if front.names and form.fuses and not form.crop:
            try:
                alternatives.append(fused(form))
            except Unfusable as reason:
                notes.append(f"the tail is not fused: {reason}")
        alternatives.append(unfused(form, "gemm"))
    alternatives.append(generated)
    if site.prologue:
        alternatives = [replace(each, steps=(*site.prologue.copies, *each.steps)) for each in alternatives]
    if gathering and (own := tiled(site, gathering, output)):
        leads = gathering.rival >= Rival.AWKWARD and algorithm == "auto"
        alternatives.insert(0 if leads else -1, own)
        if leads:
            site.gatherings[site.result] = gathering
    site.offer(*alternatives, notes=notes, preferred_algorithm=algorithm)
