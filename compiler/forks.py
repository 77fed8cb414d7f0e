"""Keeps a `fork` from leaving its child with what another thread held: a lock, or a module that is half imported."""

from __future__ import annotations

# The last hook to be added runs first. Those of these two modules take locks that compiling may need, so ours follows.
import concurrent.futures.thread  # noqa: F401
import functools
import logging  # noqa: F401
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Given = ParamSpec("Given")
Result = TypeVar("Result")

_PATIENCE = 60  # seconds, since the thread that a fork waits for might be waiting for the one that forks
_door = threading.RLock()
_busy: dict[int, threading.Lock] = {}
_locks: weakref.WeakSet[threading.Lock] = weakref.WeakSet()


def delays_forks(function: Callable[Given, Result]) -> Callable[Given, Result]:
    """Has another thread's `fork` wait for the function, which may import modules or use a library's own threads."""

    @functools.wraps(function)
    def guarded(*arguments: Given.args, **keywords: Given.kwargs) -> Result:
        if (thread := threading.get_ident()) in _busy:
            return function(*arguments, **keywords)
        with (running := threading.Lock()):
            try:
                with _door:
                    _busy[thread] = running
                return function(*arguments, **keywords)
            finally:
                _busy.pop(thread, None)

    return guarded


def forkable_lock() -> threading.Lock:
    """A lock that is free in the child of a fork. What it guards must be whole at every moment."""
    _locks.add(lock := threading.Lock())
    return lock


def _before() -> None:
    _door.acquire()
    deadline = time.monotonic() + _PATIENCE
    for thread, running in _busy.copy().items():
        if thread != threading.get_ident() and running.acquire(timeout=max(deadline - time.monotonic(), 0)):
            running.release()


def _in_child() -> None:
    _door.release()
    for thread in _busy.keys() - {threading.get_ident()}:
        del _busy[thread]
    for lock in filter(lambda lock: lock.locked(), _locks):
        lock.release()
    if sys.version_info < (3, 12):  # each cached property has one lock for all the instances of its class
        modules = (each for name, each in sys.modules.items() if name.startswith(("cgraph.", "networkx.classes.")))
        for kind in {each for module in modules for each in vars(module).values() if isinstance(each, type)}:
            for each in vars(kind).values():
                if isinstance(each, functools.cached_property):
                    vars(each)["lock"] = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(before=_before, after_in_parent=_door.release, after_in_child=_in_child)
