"""Stand-ins, which let a call at a new shape go ahead without building anything.

Generated kernels take sizes as arguments, so what one shape has compiled can serve any other, if not at its best.
"""

import functools
from collections.abc import Callable, Iterator

from cgraph.compiler.kernels.program import Kernel
from cgraph.runtime.caches.tuning import Candidate, distance, nearby
from cgraph.runtime.cuda.heuristics import Ranking

Sizes = tuple[int, ...]
_NEAR = 2
_MOST = 64


class StandIns:
    """One kernel's stand-ins. Each is its best candidate at some shape, cuDNN's aside, and serves the shapes near that.

    A stand-in has no setting until it has been built. A shape has `None` if nothing is fit to stand in there.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._by_shape: dict[Sizes, Candidate | None] = {}

    def to_try(self, sizes: Sizes, ranking: Callable[[], Ranking]) -> Iterator[tuple[Sizes, Candidate]]:
        """The stand-ins with their shapes, nearest first. If none is near, `ranking` gives one for this shape."""
        known = self._by_shape
        near = nearby(known, sizes, _NEAR)
        if near is None:
            near, known = sizes, self._with(sizes, self._first_in(ranking()))
        if first := known[near]:
            yield near, first
            for shape in sorted(known, key=functools.partial(distance, sizes)):
                if (other := known[shape]) and other.setting and shape != near:
                    yield shape, other

    def offer(self, sizes: Sizes, candidate: Candidate) -> None:
        """Take a candidate that was built for a shape, if that has no stand-in near it."""
        if nearby(self._by_shape, sizes, _NEAR) is None:
            self._with(sizes, candidate)

    def settle(self, sizes: Sizes, candidate: Candidate) -> None:
        """Replace a shape's stand-in by the same with its setting."""
        self._with(sizes, candidate)

    def _with(self, sizes: Sizes, candidate: Candidate | None) -> dict[Sizes, Candidate | None]:
        """Set one entry in a new table, since other threads may be reading the old one."""
        table = self._by_shape = dict([*self._by_shape.items(), (sizes, candidate)][-_MOST:])
        return table

    def _first_in(self, ranking: Ranking) -> Candidate | None:
        """The best candidate that is not cuDNN's, unless an option bars it, or it is the slow, plain form."""
        kernel, best = self._kernel, ranking.candidates[0]
        own = next((each for each in ranking.candidates if not kernel.by_id[each.id].calls_cudnn), None)
        if own is None or own is best:
            return own
        alternative = kernel.by_id[own.id]
        is_slow = alternative is kernel.alternatives[-1] and alternative.is_plain and not alternative.only_kernels
        return None if is_slow or own.id in ranking.last_resorts or kernel.preferred_algorithm != "auto" else own
