"""Does slow work on other threads, while calls go on."""

import atexit
import contextlib
import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Result = TypeVar("Result")

_THREAD_NAME = "cgraph in the background"
_turns = threading.Semaphore(min(max((os.cpu_count() or 1) // 2, 1), 4))
_exiting = threading.Event()


class Deferred(Generic[Result]):
    """Work that is done once: in the background if it is `start`ed, or by whoever needs its `result` sooner.

    is_ready: whether `result` would not wait for the background. Work that has failed there fails again in `result`.
    """

    def __init__(self, work: Callable[[], Result]) -> None:
        self._work, self._results, self._lock = work, list[Result](), threading.Lock()
        self._is_started = self.is_ready = False

    def start(self) -> None:
        if not self._is_started:
            try:
                threading.Thread(target=self._run, name=_THREAD_NAME, daemon=True).start()
            except RuntimeError:  # the process may have no more threads, so the next caller does the work
                self.is_ready = True
            self._is_started = True

    def result(self) -> Result:
        with self._lock:
            if not self._results:
                self._results.append(self._work())
        return self._results[0]

    def _run(self) -> None:
        with _turns, contextlib.suppress(Exception):
            if not _exiting.is_set():
                self.result()
        self.is_ready = True


def wait_for_background() -> None:
    """Wait until all the work that has been started is done."""
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME and thread.is_alive():
            thread.join()


@atexit.register
def _finish() -> None:
    """Skip the work that has not begun, and wait for the rest. A library that unloads under a thread would crash."""
    _exiting.set()
    wait_for_background()
