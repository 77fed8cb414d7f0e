"""The trigonometric and hyperbolic functions, and their inverses. `tanh` is among the activations."""

import numpy as np

from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.types import Array
from cgraph.compiler.ops.pointwise import pointwise


def _define(name: str, function: np.ufunc, summary: str, effect: Effect = Effect.MAGNIFIES) -> None:
    """Defines a function of one tensor that has the same name in CUDA C++."""

    def formula(input: Array) -> Array:
        return np.asarray(function(input))

    formula.__name__, formula.__doc__ = name, summary
    pointwise(f"{name}({{input}})", effect=effect)(formula)


_define("sin", np.sin, "The sine.")
_define("cos", np.cos, "The cosine.")
_define("tan", np.tan, "The tangent.")
_define("asin", np.arcsin, "The inverse sine.")
_define("acos", np.arccos, "The inverse cosine.")
_define("atan", np.arctan, "The inverse tangent.", Effect.BLENDS)
_define("sinh", np.sinh, "The hyperbolic sine.")
_define("cosh", np.cosh, "The hyperbolic cosine.")
_define("asinh", np.arcsinh, "The inverse hyperbolic sine.", Effect.BLENDS)
_define("acosh", np.arccosh, "The inverse hyperbolic cosine.")
_define("atanh", np.arctanh, "The inverse hyperbolic tangent.")


@pointwise("atan2({input}, {other})", effect=Effect.MAGNIFIES)
def atan2(input: Array, other: Array) -> Array:
    """The angle in radians of the point whose y is `input` and whose x is `other`."""
    return np.arctan2(input, other)


@pointwise("hypot({input}, {other})", effect=Effect.MAGNIFIES)
def hypot(input: Array, other: Array) -> Array:
    """`sqrt(input ** 2 + other ** 2)`, with no overflow."""
    return np.hypot(input, other)
