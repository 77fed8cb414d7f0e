"""A model's contexts, which its calls borrow."""

import itertools
import threading
from collections.abc import Callable

from cgraph.runtime.cuda.context import Context
from cgraph.runtime.errors import OutOfMemory

_MOST = 4


class Contexts:
    """A call takes the first that is idle, so a second is made only when two calls overlap.

    Each is held by a plain `with` on its lock, which Ctrl-C cannot leave locked.
    """

    def __init__(self, gpu: int) -> None:
        self._gpu, self._made = gpu, dict[int, Context]()
        self._recording = threading.Lock()
        self._locks, self._turns = [threading.Lock() for _ in range(_MOST)], itertools.cycle(range(_MOST))

    def lend(self, work: Callable[[Context], None]) -> None:
        """Without memory for its arena, `work` runs again when the others are idle and have given up theirs."""
        for number, lock in enumerate(self._locks):  # noqa: B007
            if not lock.locked():
                break
        else:
            number = next(self._turns)
        try:
            with self._locks[number]:
                work(self._context(number))
        except OutOfMemory:
            self._lend_alone(work)

    def lend_for_graph(self, work: Callable[[Context], None]) -> Context:
        """Callers' graphs have a context apart, since they may be replayed at any time. Gives it, for them to keep."""
        with self._recording:
            work(context := self._context(_MOST))
            return context

    def _lend_alone(self, work: Callable[[Context], None], held: int = 0) -> None:
        if held == _MOST:
            self._made.clear()
            return work(self._context(0))
        with self._locks[held]:
            return self._lend_alone(work, held + 1)

    def _context(self, number: int) -> Context:
        return self._made.get(number) or self._made.setdefault(number, Context(self._gpu))
