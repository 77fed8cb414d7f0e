"""Makes `fork` safe while other threads use cgraph: the child inherits no held lock, and no half-imported module."""

from __future__ import annotations

# The fork hooks of `concurrent.futures` and `logging` take locks that compiling may need, so ours has to run before
# them. The last hook to be registered runs first, which is why they are imported here.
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

_TIMEOUT = 60  # seconds, since the thread that a fork waits for might be waiting for the one that forks
_entry = threading.RLock()  # a fork holds it, so that no thread enters a guarded function meanwhile
_busy: dict[int, threading.Lock] = {}  # for each thread in a guarded function, a lock that it holds until it leaves
_locks: weakref.WeakSet[threading.Lock] = weakref.WeakSet()


def delays_forks(function: Callable[Given, Result]) -> Callable[Given, Result]:
    """Decorates a function so that a `fork` in another thread waits for it to return.

    It is for functions that may import modules, or use a library's own threads.
    """

    @functools.wraps(function)
    def guarded(*arguments: Given.args, **keywords: Given.kwargs) -> Result:
        if (thread := threading.get_ident()) in _busy:
            return function(*arguments, **keywords)
        with (running := threading.Lock()):
            try:
                with _entry:
                    _busy[thread] = running
                return function(*arguments, **keywords)
            finally:
                _busy.pop(thread, None)

    return guarded


def forkable_lock() -> threading.Lock:
    """A lock that is released in the child of a fork. What it guards must be consistent at every moment."""
    _locks.add(lock := threading.Lock())
    return lock


def _before() -> None:
    """Before a fork, waits for the other threads to leave their guarded functions."""
    _entry.acquire()
    deadline = time.monotonic() + _TIMEOUT
    for thread, running in _busy.copy().items():
        if thread != threading.get_ident() and running.acquire(timeout=max(deadline - time.monotonic(), 0)):
            running.release()


def _in_child() -> None:
    """After a fork, forgets the threads that the child does not have, and frees the locks that they held."""
    _entry.release()
    for thread in _busy.keys() - {threading.get_ident()}:
        del _busy[thread]
    for lock in _locks:
        if lock.locked():
            lock.release()
    if sys.version_info < (3, 12):  # each cached property has one lock for all the instances of its class
        modules = (each for name, each in sys.modules.items() if name.startswith(("cgraph.", "networkx.classes.")))
        for kind in {each for module in modules for each in vars(module).values() if isinstance(each, type)}:
            for each in vars(kind).values():
                if isinstance(each, functools.cached_property):
                    vars(each)["lock"] = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(before=_before, after_in_parent=_entry.release, after_in_child=_in_child)
