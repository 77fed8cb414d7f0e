"""Refusals: cuDNN or the driver declines a step, and the planner moves on to the next alternative."""

import re

from cgraph.runtime.errors import DeviceError

_FAULT = re.compile(r"ALLOC\w*_FAILED|OUT_OF_MEMORY|out of memory|SUBLIBRARY_|RUNTIME_PREREQUISITE_MISSING")
# A failure to compile is not among these: NVRTC is known to be whole, and some of cuDNN's kernels never compile.
_TRANSIENT = re.compile(r"INTERNAL_ERROR(?!_COMPILATION)|EXECUTION_FAILED|NOT_INITIALIZED(?! ==)|cudaError|CUDA_ERROR")


class Refused(Exception):
    """cuDNN or the driver will not run a step at this shape. Only a `lasting` refusal is kept on disk."""

    def __init__(self, reason: str, lasting: bool = True) -> None:
        super().__init__(reason)
        self.lasting = lasting


def refusal(reason: str) -> Refused:
    """The `Refused` for one of cuDNN's error messages.

    A refusal leads to a slower form, so a missing library or a lack of memory must not pass as one: those raise a
    `DeviceError`.
    """
    if fault := _FAULT.search(reason):
        raise DeviceError(f"cuDNN failed: {reason[max(fault.start() - 100, 0) :][:300]}; try `cgraph doctor`")
    # The frontend lists every engine's objection. The first few say enough.
    text = " ".join(reason.split())
    objections = list(dict.fromkeys(re.findall(r"Reason: (.+?)(?= at: | Warning: |$)", text)))
    return Refused(("; ".join(objections[:3]) or text)[:300], lasting=not _TRANSIENT.search(reason))


class NotReady(Exception):
    """A step is not built yet, and its caller will not wait for that."""


class LaunchRefused(Refused):
    """A plan was built, but may not run here, as on a stream that has only part of the card."""

    def __init__(self, engine: str, reason: str) -> None:
        super().__init__(reason, lasting=False)
        self.engine = engine
