"""Decides where a model runs."""

import re
import warnings

from cgraph.runtime.cuda.device import libraries
from cgraph.runtime.errors import DeviceError


def choose_gpu(device: str) -> int | None:
    """The number of the GPU to use, or `None` for the CPU."""
    match = re.fullmatch(r"auto|cpu|cuda(?::([0-9]+))?", str(device))
    if match is None:
        raise DeviceError(f'`device` must be "auto", "cpu", "cuda" or like "cuda:1", found {device!r}')
    if match[0] == "cpu" or (match[0] == "auto" and not libraries.gpu_present()):
        return None
    try:
        return libraries.open_gpu(int(match[1]) if match[1] else None)
    except DeviceError as error:
        if match[0] != "auto":
            raise
        warnings.warn(f"running on the CPU, since the GPU cannot be used: {error}", RuntimeWarning, stacklevel=6)
        return None
