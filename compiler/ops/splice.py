"""`Splice`, which joins a stream's delay buffer to its new frames. Only the graph of a push has this operation."""

import numpy as np

from cgraph.compiler.ir.graph import Arrays, Builder, Node, Order, Value
from cgraph.compiler.ir.sizes import Size, fixed
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import Array, Number, TensorType
from cgraph.compiler.kernels.computed import joined
from cgraph.compiler.kernels.loops import copy_kernel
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
        element = joined(pieces, self.dim, self.start, self.mode, self.value)
        result, output = (
            computed(context, element, context.like(*pieces), {self.dim: 1}),
            context.allocate_like(*pieces),
        )
        if not context.graph.users(context.result):  # one kernel then stores all the delay buffers
            context.define(result)
        elif user and self._is_read_in_parts(user):
            seam = Seam(self.dim, self.start, self.mode)
            context.prologues[user] = Prologue(context.nodes, pieces, (copy_kernel(result, output),), seam)
        else:
            store_or_inline(context, result, output)

    def operand_order(self, wanted: Order | None) -> Order | None:
        return wanted

    def _is_read_in_parts(self, user: Node | None) -> bool:
        return user is not None and self.dim > 1 and not self.value and reads_in_parts(user, self, self.dim)
