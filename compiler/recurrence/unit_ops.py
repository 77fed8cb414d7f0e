"""Operations that a cell has only on its way to a resident kernel. Like products, they move values between units."""

import numpy as np

from cgraph.compiler.ir.cell import width_of
from cgraph.compiler.ir.graph import Arrays, Builder, Node, Op, Value
from cgraph.compiler.ir.types import Array, DType, TensorType
from cgraph.compiler.kernels.resident.shape import Fold, NotResident
from cgraph.grammar.frozen import frozen


def not_resident(node: Node, complaint: str) -> NotResident:
    return NotResident(f"`{node.op.name}` on line {node.span.line} {complaint}")


@frozen
class BlockLinear(Op):
    """A product by a block-diagonal matrix, of which `weight` has just the blocks, one below the other.

    Each `block` rows multiply the next of the input's equal parts, and after the last part the first again.
    """

    input: Value
    weight: Value
    block: int

    @property
    def blocks(self) -> int:
        return width_of(self.input) // width_of(self.weight)

    def infer(self, builder: Builder) -> TensorType:
        return TensorType(self.input.dtype, (self.input.shape[0], self.weight.shape[0]))

    def compute(self, arrays: Arrays) -> Array:
        input, weight = arrays[self.input], arrays[self.weight]
        parts = input.reshape(len(input), self.blocks, weight.shape[1])
        products: Array = (parts[:, np.arange(len(weight)) // self.block % self.blocks] * weight).sum(2)
        return products


@frozen
class Statistic(Op):
    """A fold over all the units of a row, which lie in `parts`. Each result is `[batch, 1]`.

    A fold that `normalises` gives two: the mean, and one over the root of the variance plus `eps`.
    """

    fold: Fold
    parts: tuple[Value, ...]
    eps: float = 0

    def infer(self, builder: Builder) -> tuple[TensorType, ...]:
        type = TensorType(DType.I64 if self.fold == Fold.ARGMAX else self.parts[0].dtype, (self.parts[0].shape[0], 1))
        return (type, type) if self.fold.normalises else (type,)

    def compute(self, arrays: Arrays) -> tuple[Array, ...]:
        rows = np.concatenate([arrays[part] for part in self.parts], 1)
        if self.fold.normalises:
            return rows.mean(1, keepdims=True), 1 / np.sqrt(rows.var(1, keepdims=True) + self.eps)
        return (getattr(rows, self.fold.name.lower())(1, keepdims=True),)
