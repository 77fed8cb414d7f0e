"""What tuning found, kept for the shapes that were tuned and for those near them."""

import functools
import json
from collections.abc import Iterable, Sequence

from cgraph.grammar.frozen import frozen
from cgraph.runtime.caches.cache import Cache

_NEARBY = 1.5  # an RNN algorithm that wins at one batch can lose badly at twice that
_MAX_SHAPES = 256

Setting = tuple[int, ...]
"""How to run a step: a cuDNN engine and its knobs, an RNN algorithm and its steps a call, a schedule or a tiling."""


@frozen
class Candidate:
    """An alternative of a kernel, by its id. With no `setting`, the heuristics choose one."""

    id: str
    setting: Setting | None = None


class TuningResults:
    """The winners of one kernel's tuning, by the values of the symbolic dimensions that it depends on."""

    def __init__(self, cache: Cache, key: str) -> None:
        self._cache, self._key = cache, key
        self._found_here: dict[tuple[int, ...], Candidate] = {}
        self.refresh()

    def refresh(self) -> None:
        """Take in what other processes have tuned. This one's own results stand, whether or not they could be saved."""
        rows = json.loads(self._cache.read("tuning", self._key) or "[]")
        saved = {tuple(sizes): Candidate(id, setting and tuple(setting)) for sizes, id, setting in rows}
        others = [record for record in saved.items() if record[0] not in self._found_here]
        self._records = dict([*others, *self._found_here.items()][-_MAX_SHAPES:])

    def nearest(self, sizes: Sequence[int]) -> tuple[Candidate, bool] | None:
        """The winner at the closest shape, if that is near, and whether it is this very shape."""
        records = self._records
        closest = nearby(records, sizes)
        return None if closest is None else (records[closest], closest == tuple(sizes))

    def record(self, sizes: Sequence[int], winner: Candidate) -> None:
        """Add the winner at a shape, and save it for other processes."""
        self._found_here = dict([*self._found_here.items(), (tuple(sizes), winner)][-_MAX_SHAPES:])
        self.refresh()
        rows = [[sizes, candidate.id, candidate.setting] for sizes, candidate in self._records.items()]
        self._cache.write("tuning", self._key, json.dumps(rows).encode())


def distance(a: Sequence[int], b: Sequence[int]) -> float:
    """The largest factor by which two shapes differ in any dimension."""
    largest = 1.0
    for x, y in zip(a, b):
        factor = (x or 1) / (y or 1) if x > y else (y or 1) / (x or 1)
        largest = factor if factor > largest else largest
    return largest


def nearby(shapes: Iterable[tuple[int, ...]], sizes: Sequence[int], factor: float = _NEARBY) -> tuple[int, ...] | None:
    """The closest of `shapes`, if it is near."""
    closest = min(shapes, key=functools.partial(distance, sizes), default=None)
    return None if closest is None or distance(sizes, closest) > factor else closest


def tuning_results(cache: Cache, key: str) -> TuningResults:
    """The up-to-date results of the kernel that has this `key`. A process has one object for each."""
    results = cache.in_memory("tuning", key, lambda: TuningResults(cache, key))
    results.refresh()
    return results
