"""Keeps an import right where the model squeezes a dynamic axis.

A framework drops such an axis only in the calls where it is 1, but a program's ranks are fixed, so the axis stays. That
changes no element until some operation depends on the rank, and from then on the axis must not be 1.
"""

from collections.abc import Hashable, Iterable, Sequence

from cgraph.compiler.importers.builder import ProgramBuilder, Tensor
from cgraph.compiler.ir.sizes import Shape, Size, Symbolic
from cgraph.compiler.ir.trees import leaves


class Squeezes:
    """Tracks, for each of the model's tensors, the dynamic axes that a squeeze has left in it."""

    def __init__(self, builder: ProgramBuilder) -> None:
        self._builder = builder
        self._kept: dict[Hashable, Sequence[Size]] = {}

    def keep(self, name: Hashable, sizes: Iterable[Size]) -> None:
        """Notes that the result of a squeeze still has the dynamic ones among these `sizes`."""
        self._kept[name] = [size for size in sizes if not isinstance(size, int)]

    def read(self, operands: dict[Hashable, object], results: Iterable[Hashable], from_the_end: bool) -> None:
        """Passes the operands' kept axes on to a node's results or, if the rank matters, requires them to be over 1.

        Broadcasting and `linear` count axes `from_the_end`, so to them the rank may not matter. Do not call this for a
        reshape, which forgets the old rank.
        """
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
    """Whether no axis but the first is dynamic.

    Then the axes of a tensor of fixed shape broadcast against the same ones, whether or not the first is there.
    """
    return not any(leaves(shape[1:], Symbolic))
