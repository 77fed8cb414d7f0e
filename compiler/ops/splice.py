"""`Splice`, which joins a stream's delay buffer to its new frames. Only the graph of a push has this operation."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from cgraph.compiler.ir.graph import Arrays, Builder, Order, Value
from cgraph.compiler.ir.sizes import Size, fixed
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import Array, Number, TensorType
from cgraph.compiler.kernels.loops import map_kernel
from cgraph.compiler.kernels.views import View
from cgraph.compiler.kernels.writer import Computed, Index, Writer, c_literal
from cgraph.compiler.lowering.context import Lowerable, LoweringContext, Prologue, Seam, alone, lowerable
from cgraph.compiler.ops.padding import Padding


@dataclass(frozen=True)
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

    def lower(self, context: LoweringContext) -> None:
        """Adds a copying kernel, unless the output's kernel or its only user can read the pieces where they lie."""
        pieces, user = [context.views[piece] for piece in self.pieces], context.only_user
        output, element = context.allocate_like(*pieces), functools.partial(self._element, pieces)
        lane_axes = set(range(output.rank)) - {self.dim}
        if not context.graph.users(context.result):  # the kernel that stores the outputs then makes it
            context.define(replace(output, buffer=Computed(output.dtype, 0, element=element, lane_axes=lane_axes)))
            return
        kernel = map_kernel("splice", output, element, lane_axes)
        if user and self.dim > 1 and not self.value and lowerable(user).reads_in_parts(context.result, self.dim):
            context.prologues[user] = Prologue(context.nodes, pieces, (kernel,), Seam(self.dim, self.start, self.mode))
        else:
            context.add_kernel(alone(kernel))

    def operand_order(self, wanted: Order | None) -> Order | None:
        return wanted

    def _element(self, pieces: list[View], writer: Writer, index: Index) -> str:
        """Writes the CUDA that reads one element from whichever piece holds it."""
        place = f"{index[self.dim]} + {writer.size(self.start)}"
        if self.mode != "constant":
            place = f"pad_{self.mode}({place}, {writer.size(sum(piece.shape[self.dim] for piece in pieces))})"
        value = writer.variable(pieces[0].dtype, c_literal(self.value, pieces[0].dtype))
        for piece in pieces:
            own = writer.index(place)
            with writer.block(f"if ({writer.inside([own], (piece.shape[self.dim],))})"):
                writer.assign(value, writer.load(piece, [*index[: self.dim], own, *index[self.dim + 1 :]]))
            place = f"{own} - {writer.size(piece.shape[self.dim])}"
        return value
