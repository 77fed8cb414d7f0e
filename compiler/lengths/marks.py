"""Where a tensor's rows and their real elements lie, once axes have been folded together."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from cgraph.compiler.ir.sizes import Shape, Size, exact_quotient, is_ragged, padded, product
from cgraph.grammar.frozen import frozen


@frozen
class Factor:
    """One of the sizes whose product is an axis.

    stride: for the batch, or a part that was split from it, how many rows lie between neighbouring indices.
    """

    size: Size
    is_batch: bool = False
    stride: Size = 1

    @property
    def is_plain(self) -> bool:
        return not (self.is_batch or is_ragged(self.size))


@frozen
class Place:
    """Where the batch or a ragged factor lies within an axis.

    size: the factor's own. Its index is that of the `axis`, divided by `inner`, modulo its padded size.
    outer, inner: the products of the padded sizes of the factors outside it and inside it.
    stride: that of the factor.
    """

    axis: int
    size: Size
    outer: Size
    inner: Size
    stride: Size = 1


Layout = Mapping[int, tuple[Factor, ...]]
"""The factors, outermost first, of each axis that has the batch or a ragged size in it."""


@frozen
class Mark:
    """What is known of a tensor that has lengths.

    layout: where its batch and its ragged sizes lie. A batch that is fixed at 1 has no factor.
    slack: a size that is negative in any row that was too short for some earlier layer.
    """

    layout: Layout
    slack: Size = 0

    @property
    def batch(self) -> Place | None:
        """The outermost of the `batch_parts`, if there are any."""
        return next(iter(self.batch_parts), None)

    @property
    def batch_parts(self) -> list[Place]:
        """Where the batch lies: in one place, unless a reshape has split it."""
        return [place for factor, place in self._places() if factor.is_batch]

    @property
    def ragged(self) -> list[Place]:
        return [place for factor, place in self._places() if is_ragged(factor.size)]

    def is_sequence(self, axis: int) -> bool:
        """Whether a row's real elements come first on the axis, and nothing else is folded into it."""
        return len(factors := self.layout.get(axis, ())) == 1 and not factors[0].is_batch

    def along(self, axes: set[int]) -> Mark:
        """The same mark, with only these axes taken to be ragged."""
        layout = {
            axis: tuple(f if axis in axes else replace(f, size=padded(f.size)) for f in factors)
            for axis, factors in self.layout.items()
        }
        return replace(self, layout=layout)

    def _places(self) -> Iterator[tuple[Factor, Place]]:
        for axis, factors in self.layout.items():
            sizes = [padded(factor.size) for factor in factors]
            for k, factor in enumerate(factors):
                yield factor, Place(axis, factor.size, product(sizes[:k]), product(sizes[k + 1 :]), factor.stride)


def regrouped(layout: Layout, source: Shape, target: Shape) -> tuple[Layout, list[Size]] | None:
    """The layout after a reshape, with the differences that must be zero in each row. `None` if it would mix rows."""
    axes = [layout.get(axis, (Factor(size),)) for axis, size in enumerate(source)]
    old, new = [each for each in axes if _size(each) != 1], [axis for axis, size in enumerate(target) if size != 1]
    if [*map(_size, old)] == [target[axis] for axis in new]:  # this holds for an empty tensor too
        return {axis: each for axis, each in zip(new, old) if not all(factor.is_plain for factor in each)}, []
    left = _joined(layout, source)
    result: dict[int, tuple[Factor, ...]] = {}
    differences: list[Size] = []
    for axis, wanted in reversed(list(enumerate(target))):
        taken: list[Factor] = []
        while wanted != 1:
            if not left:
                return None
            factor = left.pop()
            if (rest := exact_quotient(wanted, factor.size)) is not None:
                taken, wanted = [factor, *taken], rest
                continue
            if factor.is_batch and (rest := exact_quotient(factor.size, wanted)) is not None:
                left.append(Factor(rest, True, factor.stride * wanted))
                taken, wanted = [replace(factor, size=wanted), *taken], 1
                continue
            if factor.is_batch or wanted == 0 or (factor.is_plain and is_ragged(wanted)):
                return None
            rest = 1 if is_ragged(wanted) else factor.size // wanted
            if factor.is_plain and rest * wanted != factor.size:
                return None
            differences.append(rest * wanted - factor.size)
            if rest != 1:
                left.append(Factor(rest))
            taken, wanted = [Factor(wanted), *taken], 1
        if not all(factor.is_plain for factor in taken):
            result[axis] = _merged(taken)
    return None if left else (result, differences)


def _size(factors: tuple[Factor, ...]) -> Size:
    return product(factor.size for factor in factors)


def _joined(layout: Layout, shape: Shape) -> list[Factor]:
    """The factors of all the axes of a tensor, outermost first."""
    return list(_merged([factor for axis, size in enumerate(shape) for factor in layout.get(axis, [Factor(size)])]))


def _merged(factors: list[Factor]) -> tuple[Factor, ...]:
    """Multiplies each plain factor into the one before it, unless that is the batch, and joins the batch's parts.

    What follows a ragged factor only makes it longer: its real elements still come first.
    """
    merged: list[Factor] = []
    for factor in (each for each in factors if each.size != 1):
        if factor.is_plain and merged and not merged[-1].is_batch:
            factor = Factor(merged.pop().size * factor.size)
        elif factor.is_batch and merged and merged[-1].is_batch and merged[-1].stride == factor.size * factor.stride:
            factor = replace(factor, size=merged.pop().size * factor.size)
        merged.append(factor)
    return tuple(merged)
