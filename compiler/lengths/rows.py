"""Emits the operations that treat each row of a padded tensor by its own sizes."""

import functools
from collections.abc import Iterable, Mapping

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


class RowBuilder:
    """Emits masks, per-row sizes and gathers, for tensors of one `mark` and `rank`.

    `lengths` has the tensor of lengths for each ragged symbol.
    """

    def __init__(self, builder: Builder, lengths: Mapping[str, Value], mark: Mark, rank: int) -> None:
        self.builder, self.mark, self._lengths, self._rank = builder, mark, lengths, rank
        self._dtype = common_type(*(each.dtype for each in lengths.values()))

    def apply(self, name: str, *arguments: Argument) -> Value:
        return apply(self.builder, name, *arguments)

    def lengths(self, size: Size) -> Value:
        """A vector of each row's value of a ragged size, with 0 where the row was too short."""
        result = self._per_row(size)
        assert isinstance(result, Value)
        if not _is_empty_anyway(size, self.mark.slack):
            result = self.apply("where", self.apply("ge", self._per_row(self.mark.slack), 0), result, 0)
        return result

    def along_batch(self, per_row: Value) -> Value:
        """Repeats a vector of one number for each row, to match the axis that the batch is folded into."""
        parts = self.mark.batch_parts
        if not parts and per_row.shape != (1,):
            help = "combine it with a tensor that has lengths first, or give it lengths with `with_lengths`"
            raise Mistake(Code.LENGTHS, "this tensor has a size that differs from row to row, but no batch axis", help)
        if len({place.axis for place in parts}) > 1:
            raise Mistake(Code.LENGTHS, "the rows of this tensor lie along several axes", "merge them with `reshape`")
        if all(place.outer == place.inner == 1 for place in parts):
            return per_row
        return self._of_rows(per_row, map(self._indices, parts))

    def spread(self, per_row: Value) -> Value:
        """A vector of one number for each row, shaped to broadcast against the tensor."""
        if len(parts := self.mark.batch_parts) < 2:
            return self._shaped(self.along_batch(per_row), parts[0].axis if parts else 0)
        return self._of_rows(per_row, (self._shaped(self._indices(place), place.axis) for place in parts))

    def size(self, size: Size) -> Value | int:
        """Each row's value of a size, shaped to broadcast against the tensor. A fixed size stays an integer."""
        per_row = self._per_row(size)
        if isinstance(per_row, int):
            return per_row
        return self.spread(per_row) if is_ragged(size) else self._shaped(per_row, 0)

    def positions(self, axis: int, size: Size) -> Value:
        """The indices from 0 up to the padded `size`, shaped to lie along `axis`."""
        return self._shaped(self.builder.emit(Arange(padded(size), self._dtype)), axis)

    def filled(self, value: Value, fill: Number) -> Value:
        """`value` with `fill` in place of its padding."""
        insides = (
            self.apply("lt", self._shaped(self._indices(place), place.axis), self.spread(self.lengths(place.size)))
            for place in self.mark.ragged
        )
        return self.apply("where", functools.reduce(functools.partial(self.apply, "logical_and"), insides), value, fill)

    def without_short_rows(self, value: Value) -> Value:
        """`value` with zeros in every row that was too short."""
        if nonnegative(self.mark.slack):
            return value
        return self.apply("where", self.spread(self.apply("ge", self._per_row(self.mark.slack), 0)), value, False)

    def moved(self, value: Value, axis: int, sources: Value) -> Value:
        """Gathers `value` along `axis` from the indices in `sources`.

        Where a source lies outside the row, the result is of no use, but harmless.
        """
        shaped = reshaped(self.builder, sources, (*[1] * (value.rank - sources.rank), *sources.shape))
        return self.builder.emit(TakeAlongDim(value, shaped, axis, check=False))

    def extended(
        self, value: Value, axis: int, length: Size, before: Size, size: Size, mode: str, fill: Number
    ) -> Value:
        """Pads each row of `length` by `mode`: by `before` at its start, and at its end up to the padded `size`."""
        if mode == "constant" and not is_ragged(before):
            clean = self.within({axis}).filled(value, fill) if is_ragged(length) else value
            return pad_axis(self.builder, clean, axis, before, size - before - value.shape[axis], fill)
        sources = self.apply("sub", self.positions(axis, size), self.size(before))
        end = self.size(length)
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

    def within(self, axes: set[int]) -> "RowBuilder":
        """A builder for which only these axes are ragged."""
        return RowBuilder(self.builder, self._lengths, self.mark.along(axes), self._rank)

    def _per_row(self, size: Size) -> Value | int:
        """A size as a tensor, with an element for each row if it is ragged. A fixed size stays an integer."""
        return as_tensor(self.builder, size, self._dtype, self._lengths)

    def _of_rows(self, per_row: Value, indices: Iterable[Value]) -> Value:
        """Gathers from a vector of one number for each row, by an index into each of the batch's parts."""
        strides = (self._per_row(place.stride) for place in self.mark.batch_parts)
        steps = (each if stride == 1 else self.apply("mul", each, stride) for each, stride in zip(indices, strides))
        rows = functools.reduce(functools.partial(self.apply, "add"), steps)
        per_row = reshaped(self.builder, per_row, (*per_row.shape, *[1] * (rows.rank - 1)))
        return self.builder.emit(TakeAlongDim(per_row, rows, 0, check=False))

    def _shaped(self, vector: Value, axis: int) -> Value:
        return along_axis(self.builder, vector, axis, self._rank)

    def _indices(self, place: Place) -> Value:
        """A factor's index at each index of its axis."""
        size = padded(place.size)
        indices = self.builder.emit(Arange(place.outer * size * place.inner, self._dtype))
        if place.inner != 1:
            indices = self.apply("floor_divide", indices, self._per_row(place.inner))
        return indices if place.outer == 1 else self.apply("remainder", indices, self._per_row(size))


def _is_empty_anyway(size: Size, slack: Size) -> bool:
    """Whether only a row of length 0 is too short, and its size comes to 0."""
    if nonnegative(slack):
        return True
    return any(slack == symbol(name) - 1 and substitute(size, {name: 0}) == 0 for name in ragged_symbols(slack))
