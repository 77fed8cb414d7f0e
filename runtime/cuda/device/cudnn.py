"""Stands for the module `cudnn`, the frontend, and loads it with cuDNN's engines only when something of it is used.

They are slow to load, and many models run on cgraph's own kernels alone.
"""

import sys
from typing import Any

from cgraph.runtime.cuda.device import libraries


def __getattr__(name: str) -> Any:
    if name.startswith("__"):  # tools look for such names in every module
        raise AttributeError(name)
    libraries.load()
    return getattr(sys.modules["cudnn"], name)
