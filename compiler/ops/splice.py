"""`Splice`, which joins a stream's delay buffer to its new frames. Only the graph of a push has this operation."""

from collections.abc import Sequence

import numpy as np

from cgraph.compiler.ir.graph import Arrays, Builder, Node, Order, Value
from cgraph.compiler.ir.sizes import Size, fixed
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import Array, Number, TensorType
from cgraph.compiler.kernels.computed import joined
from cgraph.compiler.kernels.loops import copy_kernel
from cgraph.compiler.kernels.views import View
from cgraph.compiler.lowering.context import Lowerable, LoweringContext, Prologue, Seam, reads_in_parts
from cgraph.compiler.lowering.inlining import computed, store_or_inline
from cgraph.compiler.ops.padding import Padding
from cgraph.grammar.frozen import frozen


@frozen
class Splice(Lowerable):
    """Joins `pieces` along `dim`, and takes `length` elements from `start` on.

    Whatever lies before or after the pieces is padding, by `mode` and `value` as in `pad`.
    """

    pieces: tuple[Value, ...]
    dim: int
    start: Size
    length: Size
    mode: str = "constant"
    value: Number = 0

    def infer(self, builder: Builder) -> TensorType:
        return TensorType(self.pieces[-1].dtype, with_item(self.pieces[-1].shape, self.dim, self.length))

    def compute(self, arrays: Arrays) -> Array:
        joined, start = np.concatenate([arrays[piece] for piece in self.pieces], self.dim), fixed(self.start)
        before, after = max(-start, 0), max(start + fixed(self.length) - joined.shape[self.dim], 0)
        amounts = [(before, after) if axis == self.dim else (0, 0) for axis in range(joined.ndim)]
        part = slice(start + before, start + before + self.length)
        return Padding(amounts, self.mode, self.value).compute(joined)[(*[slice(None)] * self.dim, part)]

    def inlines(self, operand: Value, user: Node | None) -> bool:
        return not self._is_read_in_parts(user)

    def lower(self, context: LoweringContext) -> None:
        """Adds a copying kernel, unless the output's kernel or its readers can read the pieces where they lie."""
        pieces, user = [context.views[piece] for piece in self.pieces], context.only_user
        result, output = self._joined(context, pieces), context.allocate_like(*pieces)
        if not context.graph.users(context.result):  # one kernel then stores all the delay buffers
            context.define(result)
        elif user and self._is_read_in_parts(user):
            seam = Seam(self.dim, self.start, self.mode)
            context.prologues[user] = Prologue(context.nodes, pieces, (copy_kernel(result, output),), seam)
        else:
            store_or_inline(context, result, output)

    def operand_order(self, wanted: Order | None) -> Order | None:
        return wanted

    def _joined(self, context: LoweringContext, pieces: Sequence[View]) -> View:
        element = joined(pieces, self.dim, self.start, self.mode, self.value)
        return computed(context, element, context.like(*pieces), {self.dim: 1})

    def _is_read_in_parts(self, user: Node | None) -> bool:
        return user is not None and self.dim > 1 and not self.value and reads_in_parts(user, self, self.dim)


@frozen
class RaggedSplice(Splice):
    """A `Splice` whose rows each have their own start and their own sizes of pieces, as in a pool.

    Both are integer tensors that broadcast to the result, with a size of 1 along `dim`. What no padding reaches is
    `value`.

    shift: what is added to `start`, if anything.
    counts: how many of each piece's elements are real, or `None` for all.
    """

    shift: Value | None = None
    counts: tuple[Value | None, ...] = ()

    def compute(self, arrays: Arrays) -> Array:
        pieces = [arrays[piece] for piece in self.pieces]
        counts = [arrays[count] if count else piece.shape[self.dim] for piece, count in zip(pieces, self.counts)]
        shape, total = with_item(pieces[0].shape, self.dim, fixed(self.length)), sum(counts)
        place = np.arange(shape[self.dim]).reshape(with_item((1,) * len(shape), self.dim, -1))
        place = place + fixed(self.start) + (arrays[self.shift] if self.shift else 0)
        if self.mode == "reflect":
            place = np.where(place < 0, -place, np.where(place < total, place, 2 * (total - 1) - place))
        elif self.mode == "replicate":
            place = np.where(place < 0, 0, np.minimum(place, total - 1))
        result = np.full(shape, self.value, pieces[0].dtype)
        for piece, count in zip(pieces, counts):
            if piece.shape[self.dim]:
                is_inside = (place >= 0) & (place < count)
                np.copyto(result, np.take_along_axis(piece, np.where(is_inside, place, 0), self.dim), where=is_inside)
            place = place - count
        return result

    def inlines(self, operand: Value, user: Node | None) -> bool:
        return operand in self.pieces

    def _joined(self, context: LoweringContext, pieces: Sequence[View]) -> View:
        shift, *counts = numbers = [context.views[each] if each else None for each in (self.shift, *self.counts)]
        element = joined(pieces, self.dim, self.start, self.mode, self.value, shift, counts)
        apart = (axis for view in filter(None, numbers) for axis, size in enumerate(view.shape) if size != 1)
        return computed(context, element, context.like(*pieces), dict.fromkeys((self.dim, *apart), 1))

    def _is_read_in_parts(self, user: Node | None) -> bool:
        return False
