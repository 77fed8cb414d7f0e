"""A framework squeezes a dynamic axis only in the calls where it is 1, but a program's ranks are fixed.

So the axis stays. That changes no element until some operation depends on the rank, and from then on it must not be 1.
"""

from collections.abc import Hashable, Iterable, Sequence

from cgraph.compiler.importers.draft import Draft, Tensor
from cgraph.compiler.ir.sizes import Size


class Squeezes:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._kept = draft, dict[Hashable, Sequence[Size]]()

    def keep(self, name: Hashable, sizes: Iterable[Size]) -> None:
        self._kept[name] = [size for size in sizes if not isinstance(size, int)]

    def read(self, operands: dict[Hashable, object], results: Iterable[Hashable], pointwise: bool) -> None:
        """Not for a reshape, which forgets the old rank."""
        kept = [size for name in operands for size in self._kept.get(name, ())]
        shapes = {each.shape for each in operands.values() if isinstance(each, Tensor) and each.rank}
        if pointwise and len(shapes) <= 1:
            self._kept |= dict.fromkeys(results, kept)
            return
        for size in kept:
            self._draft.require(size, 2, reason="at 1, the original squeezes this axis away")
