"""Lets a layer that would multiply in TF32 multiply in f16, which has the same digits in half the room and time.

f16 lacks the range. So operands have to lie within ±1, and both they and the weights are scaled up towards f16's
largest value. What is tiny even then loses digits, which is harmless only beside a bias that is not tiny.
"""

import numpy as np

from cgraph.compiler.ir.types import Array
from cgraph.compiler.kernels.views import View
from cgraph.grammar.frozen import frozen

OPERAND_SCALE, WEIGHT_SCALE = 1 << 14, 1 << 8
_LARGEST, _LEAST_NORMAL, _UNDERFLOW_ERROR, _ROUNDING = 65504, 2.0**-14, 2.0**-25, 2.0**-11


@frozen
class Narrowed:
    """An f32 matrix that is held as f16, and the biases of the gates that its rows feed."""

    matrix: View
    biases: tuple[View, ...]


def objection(matrix: Array, bias: Array) -> str | None:
    """Why f16 would be less accurate than TF32, if it could be. `bias` is the magnitude of each row's bias."""
    sizes = np.abs(matrix)
    if not sizes.max() <= _LARGEST / WEIGHT_SCALE:
        return f"a weight of {sizes.max():.3g} is too large for f16"
    tiny = np.where(sizes < _LEAST_NORMAL / WEIGHT_SCALE, sizes, 0)
    lost = np.minimum(tiny, _UNDERFLOW_ERROR / WEIGHT_SCALE).sum(1) + sizes.sum(1) * (_UNDERFLOW_ERROR / OPERAND_SCALE)
    if not np.all(lost <= _ROUNDING * bias):
        return "a gate has next to no bias, so f16 could lose a tiny state or weight"
    return None
