"""What every kind of step becomes once its shape is known."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from cgraph.compiler.ir.sizes import fixed
from cgraph.compiler.lowering.views import Buffer, View

MAX_ELEMENTS = (1 << 31) - 1
"""cuDNN accepts larger tensors, but some of its engines index with 32 bits."""


class Refused(Exception):
    """cuDNN has no plan for a step at this shape. The message says why."""


@dataclass(frozen=True)
class Launch:
    """Where a step runs. `handle` is cuDNN's, and is already set to `stream`."""

    base: Callable[[Buffer], int]
    workspace: int
    handle: Any
    stream: int

    def address(self, view: View) -> int:
        return self.base(view.buffer) + fixed(view.offset) * view.dtype.bytes


class Plan(Protocol):
    engine: str
    workspace: int
    buffers: list[Buffer]
    capturable: bool

    def launch(self, at: Launch) -> None: ...
