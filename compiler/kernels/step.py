"""A step is one thing that the GPU is asked to do: a call of cuDNN, a generated kernel, or a group of other steps.

Each kind of step is a subclass that says how it prints and what source it has. The runtime plans it by its `kind`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import ClassVar, NamedTuple, Self

from cgraph.compiler.ir.sizes import Dims
from cgraph.compiler.ir.trees import binder
from cgraph.compiler.kernels.target import Target
from cgraph.compiler.kernels.views import View


class Step:
    """The base of every kind of step. A subclass is a frozen dataclass, whose sizes may be symbolic."""

    kind: ClassVar[str]
    """A stable id. Tuning results are stored under it, and `runtime/cuda/plans/kinds.py` finds its planner by it."""
    is_plain: ClassVar[bool]
    """Whether it does without cuDNN and the tensor cores. Plain steps are the reference that others are checked by."""

    def at(self, dims: Dims) -> Self:
        """The step with its sizes filled in."""
        return self._binder(dims)

    @functools.cached_property
    def _binder(self) -> Callable[[Dims], Self]:
        return binder(self)

    @property
    def summary(self) -> str:
        """A few words for dumps and `explain`."""
        raise NotImplementedError

    @property
    def inner(self) -> tuple[Step, ...]:
        """The steps that it runs, if it is a group of them. Where there is a choice, the preferred ones."""
        return ()

    def cudnn_steps(self) -> Iterator[CudnnStep]:
        """The calls that the dump of cuDNN's part shows for it."""
        for step in self.inner:
            yield from step.cudnn_steps()


class CudnnStep(Step):
    """A call of cuDNN. `tensor_cores` says whether cuDNN may use them."""

    is_plain = False
    title: ClassVar[str]
    tensor_cores: bool

    def call(self) -> dict[str, object]:
        """What cuDNN is told, as data for JSON."""
        raise NotImplementedError

    def cudnn_steps(self) -> Iterator[CudnnStep]:
        yield self


class Function(NamedTuple):
    """The source of one `__global__` function, without its headers."""

    name: str
    source: str


class GeneratedStep(Step):
    """A launch of CUDA source that cgraph writes. It is compiled after its `headers`."""

    headers: tuple[str, ...]

    def function(self, target: Target) -> Function | None:
        """Gives its source, if the card can run it. Unknown sizes are taken for one sample of middling size."""
        raise NotImplementedError


def tensor_of(view: View) -> dict[str, object]:
    """A tensor as cuDNN is told of it."""
    value = {"value": repr(view.buffer.constant)} if isinstance(view.buffer.constant, float) else {}
    return {"type": view.dtype, "dim": view.shape, "stride": view.strides, **value}
