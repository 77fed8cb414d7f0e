"""What tuning found, kept for the shapes that were tuned and for those near them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from cgraph.runtime.caches.cache import Cache

_NEARBY = 1.5  # an RNN algorithm that wins at one batch can lose badly at twice that
_MAX_SHAPES = 256

Setting = tuple[int, ...]
"""How to run a cuDNN step: an engine and its knobs, or an RNN algorithm and the steps in each of its calls."""


@dataclass(frozen=True)
class Candidate:
    """An alternative of a kernel, by its title. With no `setting`, the heuristics choose."""

    title: str
    setting: Setting | None = None


class Winners:
    """Those of one kernel, by the values of the symbolic dimensions that it depends on."""

    def __init__(self, cache: Cache, key: str) -> None:
        self._cache, self._key = cache, key
        self._records = self._read()

    def nearest(self, sizes: Sequence[int]) -> tuple[Candidate, bool] | None:
        """The winner at the closest shape, if that is near, and whether it is this very shape."""

        def distance(other: Sequence[int]) -> float:
            return max((max(a, b, 1) / max(min(a, b), 1) for a, b in zip(sizes, other)), default=1)

        records = self._records
        closest = min(records, key=distance, default=None)
        return None if closest is None or distance(closest) > _NEARBY else (records[closest], closest == tuple(sizes))

    def record(self, sizes: Sequence[int], winner: Candidate) -> None:
        others = self._records | self._read()  # another process may have tuned other shapes meanwhile
        others.pop(tuple(sizes), None)
        self._records = dict([*others.items(), (tuple(sizes), winner)][-_MAX_SHAPES:])
        rows = [[sizes, candidate.title, candidate.setting] for sizes, candidate in self._records.items()]
        self._cache.write("tuning", self._key, json.dumps(rows).encode())

    def _read(self) -> dict[tuple[int, ...], Candidate]:
        rows = json.loads(self._cache.read("tuning", self._key) or "[]")
        return {tuple(sizes): Candidate(title, setting and tuple(setting)) for sizes, title, setting in rows}


def winners_of(cache: Cache, key: str) -> Winners:
    return cache.in_memory("tuning", key, lambda: Winners(cache, key))
