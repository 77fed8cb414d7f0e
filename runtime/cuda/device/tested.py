"""The cuDNN versions and cards that the GPU tests have passed on. On any other, a fast kernel is checked before use."""

import functools
from importlib import import_module

from cgraph.runtime.cuda.device import libraries

_CUDNN_VERSIONS, _ARCHITECTURES = {"9.19.0"}, {"90"}


@functools.cache
def novelty(gpu: int) -> str | None:
    """What is new about this card and cuDNN, if anything is."""
    version, architecture = libraries.essentials()["cuDNN"], import_module("cupy").cuda.Device(gpu).compute_capability
    new = [f"cuDNN {version}"] if version not in _CUDNN_VERSIONS else []
    new += [f"sm_{architecture}"] if architecture not in _ARCHITECTURES else []
    return f"cgraph has not been tested on {' or '.join(new)}" if new else None
