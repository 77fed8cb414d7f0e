"""The pool of contexts that a model's calls borrow."""

import itertools
import threading
from collections.abc import Callable

from cgraph.runtime.cuda.context import Context
from cgraph.runtime.errors import OutOfMemory

_MOST = 4


class ContextPool:
    """Up to four contexts, so that as many calls can overlap. A second is made only once two calls do.

    Each is held by a plain `with` on its lock, which Ctrl-C cannot leave locked.
    """

    def __init__(self, gpu: int) -> None:
        self._gpu, self._made = gpu, dict[int, Context]()
        self._recording = threading.Lock()
        self._locks, self._turns = [threading.Lock() for _ in range(_MOST)], itertools.cycle(range(_MOST))

    def lend(self, work: Callable[[Context], None]) -> None:
        """Do `work` in the first idle context. If memory runs out, retry once the others have freed theirs."""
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
        """Do `work` in the context that serves callers' own CUDA graphs, and give that for the graph to keep alive.

        It is apart from the others, since such a graph may be replayed at any time.
        """
        with self._recording:
            work(context := self._context(_MOST))
            return context

    def _lend_alone(self, work: Callable[[Context], None], held: int = 0) -> None:
        """Take every lock, drop every context, and do `work` in a new one."""
        if held == _MOST:
            self._made.clear()
            return work(self._context(0))
        with self._locks[held]:
            return self._lend_alone(work, held + 1)

    def _context(self, number: int) -> Context:
        return self._made.get(number) or self._made.setdefault(number, Context(self._gpu))
