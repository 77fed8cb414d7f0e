"""Writes the operations that treat each row of a padded tensor by its own sizes."""

import functools
from collections.abc import Mapping

from cgraph.compiler.ir.graph import Builder, Value
from cgraph.compiler.ir.sizes import Size, is_ragged, nonnegative, padded, ragged_symbols, substitute, symbol
from cgraph.compiler.ir.types import Number
from cgraph.compiler.lengths.marks import Mark, Place
from cgraph.compiler.ops.cast import common_type
from cgraph.compiler.ops.indexing import Arange, TakeAlongDim, as_tensor
from cgraph.compiler.ops.padding import pad_axis
from cgraph.compiler.ops.pointwise import Argument, apply
from cgraph.compiler.ops.shape import along_axis, reshaped
from cgraph.grammar.diagnostics import Code, Mistake


class Rows:
    """For tensors of one `mark` and `rank`. `lengths` has a tensor for each ragged symbol."""

    def __init__(self, builder: Builder, lengths: Mapping[str, Value], mark: Mark, rank: int) -> None:
        self.builder, self.mark, self._lengths, self._rank = builder, mark, lengths, rank
        self._dtype = common_type(*(each.dtype for each in lengths.values()))

    def apply(self, name: str, *arguments: Argument) -> Value:
        return apply(self.builder, name, *arguments)

    def lengths(self, size: Size) -> Value:
        """A ragged size in each row, or 0 where the row was too short."""
        result = self._listed(size)
        assert isinstance(result, Value)
        if not _is_empty_anyway(size, self.mark.slack):
            result = self.apply("where", self.apply("ge", self._listed(self.mark.slack), 0), result, 0)
        return result

    def along_batch(self, listed: Value) -> Value:
        """A number for each row, at each index of the axis that has the batch."""
        place = self.mark.batch
        if place is None and listed.shape != (1,):
            help = "combine it with a tensor that has lengths first, or give it lengths with `with_lengths`"
            raise Mistake(Code.LENGTHS, "this tensor has a size that differs from row to row, but no batch axis", help)
        if place is None or place.outer == place.inner == 1:
            return listed
        return self.builder.emit(TakeAlongDim(listed, self._indices(place), 0, check=False))

    def spread(self, listed: Value) -> Value:
        """A number for each row, shaped to broadcast."""
        return self._shaped(self.along_batch(listed), self.mark.batch.axis if self.mark.batch else 0)

    def size(self, size: Size) -> Value | int:
        """In each row, shaped to broadcast."""
        listed = self._listed(size)
        if isinstance(listed, int):
            return listed
        return self.spread(listed) if is_ragged(size) else self._shaped(listed, 0)

    def positions(self, axis: int, size: Size) -> Value:
        return self._shaped(self.builder.emit(Arange(padded(size), self._dtype)), axis)

    def filled(self, value: Value, fill: Number) -> Value:
        """With `fill` in place of its padding."""
        insides = (
            self.apply("lt", self._shaped(self._indices(place), place.axis), self.spread(self.lengths(place.size)))
            for place in self.mark.ragged
        )
        return self.apply("where", functools.reduce(functools.partial(self.apply, "logical_and"), insides), value, fill)

    def without_short_rows(self, value: Value) -> Value:
        if nonnegative(self.mark.slack):
            return value
        return self.apply("where", self.spread(self.apply("ge", self._listed(self.mark.slack), 0)), value, False)

    def moved(self, value: Value, axis: int, sources: Value) -> Value:
        """Where a source lies outside the row, the result is of no use, but harmless."""
        shaped = reshaped(self.builder, sources, (*[1] * (value.rank - sources.rank), *sources.shape))
        return self.builder.emit(TakeAlongDim(value, shaped, axis, check=False))

    def extended(
        self, value: Value, axis: int, length: Size, before: Size, size: Size, mode: str, fill: Number
    ) -> Value:
        """Each row of `length`, padded by `before` at its start, and at its end as far as the padded `size` goes."""
        if mode == "constant" and not is_ragged(before):
            clean = self.within({axis}).filled(value, fill) if is_ragged(length) else value
            return pad_axis(self.builder, clean, axis, before, size - before - value.shape[axis], fill)
        sources, end = self.apply("sub", self.positions(axis, size), self.size(before)), self.size(length)
        early, late = self.apply("lt", sources, 0), self.apply("ge", sources, end)
        if mode == "constant":
            return self.apply("where", self.apply("logical_or", early, late), fill, self.moved(value, axis, sources))
        first: Argument
        if mode == "replicate":
            first, last = 0, self.size(length - 1)
        elif mode == "reflect":
            first, last = self.apply("neg", sources), self.apply("sub", self.size(2 * length - 2), sources)
        else:
            first, last = self.apply("add", sources, end), self.apply("sub", sources, end)
        return self.moved(value, axis, self.apply("where", early, first, self.apply("where", late, last, sources)))

    def within(self, axes: set[int]) -> "Rows":
        return Rows(self.builder, self._lengths, self.mark.along(axes), self._rank)

    def _listed(self, size: Size) -> Value | int:
        return as_tensor(self.builder, size, self._dtype, self._lengths)

    def _shaped(self, vector: Value, axis: int) -> Value:
        return along_axis(self.builder, vector, axis, self._rank)

    def _indices(self, place: Place) -> Value:
        size = padded(place.size)
        indices = self.builder.emit(Arange(place.outer * size * place.inner, self._dtype))
        if place.inner != 1:
            indices = self.apply("floor_divide", indices, self._listed(place.inner))
        return indices if place.outer == 1 else self.apply("remainder", indices, self._listed(size))


def _is_empty_anyway(size: Size, slack: Size) -> bool:
    """Whether only a row of length 0 is too short, and its size comes to 0."""
    if nonnegative(slack):
        return True
    return any(slack == symbol(name) - 1 and substitute(size, {name: 0}) == 0 for name in ragged_symbols(slack))
