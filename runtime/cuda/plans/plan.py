"""What every kind of step becomes once its shape is known."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cgraph.compiler.ir.sizes import fixed
from cgraph.compiler.kernels.views import Buffer, View
from cgraph.runtime.caches.cache import Cache
from cgraph.runtime.settings import Limits

Barred = tuple[tuple[str, str], ...]
"""The engines whose launch was refused on a stream, each with the reason."""

MAX_ELEMENTS = (1 << 31) - 1
"""cuDNN accepts larger tensors, but some of its engines index with 32 bits."""


@dataclass(frozen=True)
class PlanContext:
    """What plans are built with. `handle` is cuDNN's, and belongs to the calling thread for now."""

    gpu: int
    handle: Any
    cache: Cache
    limits: Limits
    barred: Barred = ()

    @property
    def has_whole_card(self) -> bool:
        """A stream on which a launch was refused may have only some of the multiprocessors."""
        return not self.barred


@dataclass(frozen=True)
class Launch:
    """Where a step runs. `handle` is cuDNN's, and is already set to `stream`.

    An `unattended` launch is part of a caller's graph, so nothing of ours runs after it.
    """

    base: Callable[[Buffer], int]
    workspace: int
    handle: Any
    stream: int
    unattended: bool = False

    def address(self, view: View) -> int:
        return self.base(view.buffer) + fixed(view.offset) * view.dtype.bytes


class Plan:
    """An `exclusive` plan has blocks that wait for one another, so no other such plan may share the card with it.

    One that has a `report` leaves word there of bad input, which `inspect` reads once the whole executable has run.
    """

    engine: str
    buffers: list[Buffer]
    workspace = 0
    capturable = True
    exclusive = False
    report: View | None = None

    def launch(self, at: Launch) -> None:
        raise NotImplementedError

    def inspect(self, address: int, stream: int) -> None:
        raise NotImplementedError
