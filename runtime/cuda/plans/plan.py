"""The plan: what every kind of step becomes once its shape is known."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import field, replace
from typing import Any

from cgraph.compiler.ir.sizes import fixed
from cgraph.compiler.ir.types import Array
from cgraph.compiler.kernels.views import Buffer, View
from cgraph.grammar.frozen import frozen
from cgraph.runtime.caches.cache import Cache
from cgraph.runtime.caches.tuning import Setting
from cgraph.runtime.cuda.device import libraries
from cgraph.runtime.settings import Limits

Barred = tuple[tuple[str, str], ...]
"""The engines whose launch was refused on a stream, each with the reason."""

MAX_ELEMENTS = (1 << 31) - 1
"""cuDNN accepts larger tensors, but some of its engines index with 32 bits."""


@frozen
class PlanContext:
    """What plans are built with.

    handle: a `Handle`, which belongs to the calling thread for now.
    barred: the engines that may not be used, since the driver has refused to launch them on this stream.
    functions: the kernels that the model has loaded, by any key that is quick to make.
    hurried: whether a kernel may take a stand-in for its best candidate.
    waits: whether a step may wait for NVRTC. Otherwise it raises `NotReady`.
    """

    gpu: int
    handle: Any
    cache: Cache
    limits: Limits
    barred: Barred = ()
    functions: dict[Hashable, Any] = field(default_factory=dict)
    hurried: bool = False
    waits: bool = True

    @property
    def has_whole_card(self) -> bool:
        """Whether every multiprocessor can be counted on. A stream on which a launch was refused may have only some."""
        return not self.barred

    def for_cudnn(self) -> "PlanContext":
        """The context for a step of cuDNN's. It loads the libraries that only those need, which key its cache."""
        return replace(self, cache=self.cache.depending_on(str(libraries.load())))


@frozen
class Launch:
    """Where one launch of a plan runs.

    base: gives the address of a buffer.
    workspace: the address of the plan's scratch memory.
    handle: a `Handle`, already set to `stream`.
    unattended: whether the launch is part of a caller's CUDA graph, so that nothing of ours runs after it.
    is_repeat: whether a loop has launched the plan before in this call, so that its report has to be kept.
    """

    base: Callable[[Buffer], int]
    workspace: int
    handle: Any
    stream: int
    unattended: bool = False
    is_repeat: bool = False

    def address(self, view: View) -> int:
        return self.base(view.buffer) + fixed(view.offset) * view.dtype.bytes


class Plan:
    """A step that is built for one shape, and ready to launch.

    engine: what runs it, in words, for reports.
    setting: the one that it was built with, if it can serve other shapes without more building.
    buffers: all that it reads or writes, so that the arena keeps them alive.
    workspace: the bytes of scratch memory that it needs.
    launches: about how many nodes it adds to a CUDA graph.
    capturable: whether it may be part of a CUDA graph.
    exclusive: whether its blocks wait for one another, so that no other such plan may share the card with it.
    leaves_room: if it runs a recurrent layer, whether that leaves most of the card idle for a long time.
    report: where it leaves word of bad input, if it checks any.
    """

    engine: str
    buffers: list[Buffer]
    setting: Setting | None = None
    workspace = 0
    launches = 1
    capturable = True
    exclusive = False
    leaves_room: bool | None = None
    report: View | None = None

    @property
    def checks(self) -> Sequence["Plan"]:
        """The plans that have a `report`: itself, or some of those that it launches."""
        return [self] if self.report else []

    def launch(self, at: Launch) -> None:
        """Queue it on the stream of `at`."""
        raise NotImplementedError

    def inspect(self, report: Array) -> None:
        """Raise any error that it has left in its `report`, once the whole executable has run."""
        raise NotImplementedError
