"""Imports modules only when they are needed, since importing is most of the time that a process takes to start."""

import gc
import importlib
import sys
from typing import Any

from cgraph.compiler.forks import delays_forks


class LazyModule:
    """Stands for a module, and imports it when the first of its names is used."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # tools look for such names in everything
            raise AttributeError(name)
        return getattr(imported(self.__name), name)


@delays_forks
def imported(name: str) -> Any:
    """The module of this name. The garbage collector rests meanwhile, since it would scan the heap for nothing."""
    # `gc.enable` would also end the pause of another thread, such as one that is capturing a CUDA graph.
    threshold = 0 if name in sys.modules else gc.get_threshold()[0]
    try:
        if threshold:
            gc.set_threshold(0)
        return importlib.import_module(name)
    finally:
        if threshold:
            gc.set_threshold(threshold)
