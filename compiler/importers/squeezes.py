"""A framework squeezes a dynamic axis only in the calls where it is 1, but a program's ranks are fixed.

So the axis stays. That changes no element until some operation depends on the rank, and from then on it must not be 1.
"""

from collections.abc import Hashable, Iterable, Sequence

from cgraph.compiler.importers.builder import ProgramBuilder, Tensor
from cgraph.compiler.ir.sizes import Shape, Size, Symbolic
from cgraph.compiler.ir.trees import leaves


class Squeezes:
    def __init__(self, builder: ProgramBuilder) -> None:
        self._builder, self._kept = builder, dict[Hashable, Sequence[Size]]()

    def keep(self, name: Hashable, sizes: Iterable[Size]) -> None:
        self._kept[name] = [size for size in sizes if not isinstance(size, int)]

    def read(self, operands: dict[Hashable, object], results: Iterable[Hashable], from_the_end: bool) -> None:
        """Not for a reshape, which forgets the old rank. Broadcasting and `linear` count axes `from_the_end`."""
        kept = [size for name in operands for size in self._kept.get(name, ())]
        tensors = [each for each in operands.values() if isinstance(each, Tensor) and each.rank]
        varying = {each.shape for each in tensors if any(leaves(each.shape, Symbolic))}
        alike = len({each.shape for each in tensors}) <= 1
        if from_the_end and (alike or (len(varying) == 1 and _only_first_varies(*varying))):
            self._kept |= dict.fromkeys(results, kept)
            return
        for size in kept:
            self._builder.require(size, 2, reason="at 1, the original squeezes this axis away")


def _only_first_varies(shape: Shape) -> bool:
    """Then the axes of a tensor of fixed shape meet the same ones, whether or not that one is there."""
    return not any(leaves(shape[1:], Symbolic))
