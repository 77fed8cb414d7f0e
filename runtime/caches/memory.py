"""A bounded table that threads share."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from cgraph.compiler.forks import forkable_lock

Item = TypeVar("Item")


class Lru(Generic[Item]):
    """A table of at most `capacity` items, which drops the least recently used.

    Threads that want the same missing item wait for one of them to build it.
    """

    def __init__(self, capacity: int, after_drop: Callable[[], None] = lambda: None) -> None:
        self._capacity, self._after_drop = capacity, after_drop
        self._slots: OrderedDict[Hashable, tuple[threading.Lock, list[Item]]] = OrderedDict()
        self._lock = forkable_lock()

    def get(self, key: Hashable, build: Callable[[], Item]) -> Item:
        with self._lock:
            building, held = self._slots.get(key) or self._slots.setdefault(key, (forkable_lock(), []))
            self._slots.move_to_end(key)
            if held:
                return held[0]
            evicted = self._slots.popitem(last=False) if len(self._slots) > self._capacity else None
        if evicted:
            del evicted  # freeing a GPU object may block, so it happens outside the lock
            self._after_drop()
        with building:
            if not held:
                held.append(build())
            return held[0]

    def clear(self) -> None:
        with self._lock:
            self._slots = OrderedDict()
