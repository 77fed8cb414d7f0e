"""Collects the steps of one alternative, with the copies that bring views into the layouts a library needs."""

from collections.abc import Sequence
from dataclasses import replace

from cgraph.compiler.ir.graph import Order
from cgraph.compiler.ir.sizes import Shape
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.computed import in_shape, moved
from cgraph.compiler.kernels.loops import copy_kernel, copy_kernels
from cgraph.compiler.kernels.program import Alternative
from cgraph.compiler.kernels.step import Step
from cgraph.compiler.kernels.views import View, allocate, dense_strides, row_major


class AlternativeBuilder:
    """Collects the steps of one alternative, and adds the copies that their layouts need before and after them."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._copies_out: list[Step] = []

    def add(self, step: Step) -> None:
        """Adds a step, and then the copies out of any `destination` that was made for it."""
        self._steps += [step, *self._copies_out]
        self._copies_out = []

    def dense(self, view: View, order: Order | None = None, dtype: DType | None = None) -> View:
        """Gives the elements of `view`, dense in `order`: in place, laid out at load, or copied by a new step."""
        result, needs_copy = _made_dense(view, order, dtype)
        if needs_copy:
            self._steps.append(copy_kernel(view, result))
        return result

    def all_dense(self, views: Sequence[View]) -> list[View]:
        """Gives each view `dense` and row-major, with all the copies in one launch."""
        found = [*map(_made_dense, views)]
        self._steps += copy_kernels([(view, result) for view, (result, needs_copy) in zip(views, found) if needs_copy])
        return [result for result, _ in found]

    def reshape(self, view: View, shape: Shape) -> View:
        """Gives `view` in a new shape, through a copy if strides cannot express it."""
        if in_place := view.reshape(shape):
            return in_place
        return replace(self.dense(view), shape=shape, strides=dense_strides(shape, row_major(len(shape))))

    def destination(self, view: View, order: Order | None = None, dtype: DType | None = None) -> View:
        """Gives a view that the next step can write densely in `order`, so that the result ends up in `view`."""
        order, dtype = row_major(view.rank) if order is None else order, dtype or view.dtype
        if dtype == view.dtype and (in_place := view.as_dense(order)):
            return in_place
        staging = allocate(dtype, view.shape, order)
        self._copies_out.append(copy_kernel(staging, view))
        return staging

    def finish(self, title: str, detour: bool = False) -> Alternative:
        return Alternative(title, tuple(self._steps), detour)

    def __bool__(self) -> bool:
        return bool(self._steps)


def _made_dense(view: View, order: Order | None = None, dtype: DType | None = None) -> tuple[View, bool]:
    """Where the elements of `view` lie dense in `order`, and whether a step has to copy them there."""
    order, dtype = row_major(view.rank) if order is None else order, dtype or view.dtype
    if dtype == view.dtype and (in_place := view.as_dense(order)):
        return in_place, False
    if view.is_fixed_constant:
        return allocate(dtype, view.shape, order, constant=view.permute(order)), False
    return allocate(dtype, view.shape, order), True


def reshaped_weight(weight: View, shape: Shape) -> View:
    """A weight in a new shape, with no step of its own: in place, laid out at load, or computed as it is read."""
    if weight.is_fixed_constant:
        return AlternativeBuilder().reshape(weight, shape)
    return moved(weight, lambda each: each.reshape(shape)) or in_shape(weight, shape)


def cudnn_first(alternatives: Sequence[Alternative]) -> list[Alternative]:
    """Reorders alternatives for `kernels="cudnn"`: if cuDNN has any of them, the others are a last resort."""
    own = [each for each in alternatives if each.calls_cudnn]
    return own + [replace(each, last_resort=bool(own)) for each in alternatives if not each.calls_cudnn]
