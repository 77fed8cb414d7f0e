"""The cache of plans, kernels and tuning results. It looks in memory, then on disk, and only then builds."""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from cgraph.compiler.ir.trees import replace_leaves
from cgraph.compiler.kernels.views import Buffer
from cgraph.runtime.caches.disk import LIMITS, disk_cache
from cgraph.runtime.caches.heap import note_drop
from cgraph.runtime.caches.memory import Lru
from cgraph.runtime.errors import DeviceError

Item = TypeVar("Item")

_FORMAT = 4
"""Part of every key. Raise it when an entry's encoding changes, or the same description would be built differently."""

_MEMORY: dict[str, Lru[Any]] = {kind: Lru(1024, note_drop) for kind in LIMITS}

BUILDS: Counter[str] = Counter()
"""How many of each kind this process has had to build."""


class Stale(Exception):
    """Raised for an entry that is whole, but can no longer be used."""


class NotCached(DeviceError):
    """Raised for an entry that is missing, when `CGRAPH_REQUIRE_CACHE` forbids building it."""


def fingerprint(*parts: object) -> str:
    """A cache key: the same text for the same steps or kernels, whichever model or process they belong to."""
    numbers: dict[Buffer, int] = {}
    return repr(replace_leaves(parts, Buffer, lambda buffer: (numbers.setdefault(buffer, len(numbers)), buffer.dtype)))


class Cache:
    """The cache as one GPU sees it.

    `environment` names the card and the libraries, and is part of every key. Identical cards share the disk, but not
    loaded objects.
    """

    def __init__(self, folder: Path, environment: str, gpu: int) -> None:
        self._disk, self._environment, self._gpu = disk_cache(folder), environment, gpu

    def depending_on(self, more: str) -> "Cache":
        """The cache for what depends on `more` of the environment."""
        return Cache(self._disk.folder, f"{self._environment}, {more}", self._gpu)

    def get(
        self,
        kind: str,
        key: str,
        build: Callable[[], tuple[Item, bytes | None]],
        load: Callable[[bytes], Item] | None = None,
    ) -> Item:
        """The item of a `kind` under a `key`, from memory, from disk, or newly built.

        `build` gives the item and the bytes to store, if any. `load` makes the item from those, or raises `Stale`.
        """

        def load_or_build() -> Item:
            try:
                if load and (stored := self.read(kind, key)) is not None:
                    return load(stored)
            except Stale:
                pass
            if os.environ.get("CGRAPH_REQUIRE_CACHE") == "1":
                raise NotCached(f"CGRAPH_REQUIRE_CACHE is set, but `{self._disk.folder}` lacks one of the {kind}")
            item, stored = build()
            BUILDS[kind] += 1
            if stored is not None:
                self.write(kind, key, stored)
            return item

        return self.in_memory(kind, key, load_or_build)

    def in_memory(self, kind: str, key: str, make: Callable[[], Item]) -> Item:
        """An item that is never stored on disk."""
        item: Item = _MEMORY[kind].get((self._disk, self._gpu, self._environment, key), make)
        return item

    def read(self, kind: str, key: str) -> bytes | None:
        return self._disk.read(kind, self._qualified(key))

    def write(self, kind: str, key: str, contents: bytes) -> None:
        self._disk.write(kind, self._qualified(key), contents)

    def _qualified(self, key: str) -> str:
        return f"{_FORMAT}\n{self._environment}\n{key}"
