"""What every kind of step becomes once its shape is known."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cgraph.compiler.ir.sizes import fixed
from cgraph.compiler.lowering.views import Buffer, View
from cgraph.runtime.caches.cache import Cache
from cgraph.runtime.errors import DeviceError
from cgraph.runtime.settings import Limits

Barred = tuple[tuple[str, str], ...]
"""The engines whose launch was refused on a stream, each with the reason."""

MAX_ELEMENTS = (1 << 31) - 1
"""cuDNN accepts larger tensors, but some of its engines index with 32 bits."""

_FAULT = re.compile(r"ALLOC\w*_FAILED|OUT_OF_MEMORY|out of memory|SUBLIBRARY_|RUNTIME_PREREQUISITE_MISSING")
# A failure to compile is not among these: NVRTC is known to be whole, and some of cuDNN's kernels never compile.
_MISHAP = re.compile(r"INTERNAL_ERROR(?!_COMPILATION)|EXECUTION_FAILED|NOT_INITIALIZED(?! ==)|cudaError|CUDA_ERROR")


class Refused(Exception):
    """cuDNN or the driver will not run a step at this shape. Only a `lasting` refusal is kept on disk."""

    def __init__(self, reason: str, lasting: bool = True) -> None:
        super().__init__(reason)
        self.lasting = lasting


def refusal(reason: str) -> Refused:
    """A refusal leads to a slower form, so a missing library or a lack of memory must not pass as one."""
    if fault := _FAULT.search(reason):
        raise DeviceError(f"cuDNN failed: {reason[max(fault.start() - 100, 0) :][:300]}; try `cgraph doctor`")
    # The frontend lists every engine's objection. The first few say enough.
    text = " ".join(reason.split())
    objections = list(dict.fromkeys(re.findall(r"Reason: (.+?)(?= at: | Warning: |$)", text)))
    return Refused(("; ".join(objections[:3]) or text)[:300], lasting=not _MISHAP.search(reason))


@dataclass(frozen=True)
class Workshop:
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

    One that has a `report` leaves word there of bad input, which `inspect` reads once the whole schedule has run.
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


class LaunchRefused(Refused):
    """A plan was built, but may not run here, as on a stream that has only part of the card."""

    def __init__(self, engine: str, reason: str) -> None:
        super().__init__(reason, lasting=False)
        self.engine = engine
