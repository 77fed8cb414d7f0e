"""Complex arithmetic, on real tensors that have the two parts along a last axis.

Sums and products are pointwise operations on such whole tensors, so they fuse as real ones do.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cgraph.compiler.importers.builder import ProgramBuilder, Tensor
from cgraph.compiler.importers.moves import cast, cut, pad, unsqueeze
from cgraph.compiler.ir.sizes import Size
from cgraph.compiler.ir.types import DType, Number

Real = Tensor | Number | Size


@dataclass(frozen=True)
class Complex:
    """A complex tensor. `pairs` is what `view_as_real` gives."""

    pairs: Tensor

    @staticmethod
    def of(real: Tensor, imag: Tensor | None = None) -> Complex:
        """The tensor with these parts, which broadcast."""
        if imag is None:
            return Complex(pad(unsqueeze(real, real.rank), [(0, 1)]))
        if real.shape == imag.shape:
            return Complex(real.builder.call("stack", (real, imag), dim=-1))
        first = real.builder.call("arange", 2).pipe("eq", 0)
        return Complex(first.pipe("where", _spread(real), _spread(imag)))

    @staticmethod
    def number(builder: ProgramBuilder, value: complex, dtype: DType) -> Complex:
        return Complex(builder.constant(np.array([value.real, value.imag]), dtype))

    @staticmethod
    def polar(length: Real, angle: Tensor) -> Complex:
        return Complex.of(angle.pipe("cos"), angle.pipe("sin")) * length

    @property
    def parts(self) -> tuple[Tensor, Tensor]:
        """The real and the imaginary one."""
        made = self.pairs.statement
        if made and made.operation == "stack" and made.keywords.get("dim") == -1:
            real, imag = made.arguments[0]
            return real, imag
        return self.pairs.pipe("select", -1, 0), self.pairs.pipe("select", -1, 1)

    def cast(self, dtype: DType) -> Complex:
        return Complex(cast(self.pairs, dtype))

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.pairs + other.pairs)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.pairs - other.pairs)

    def __neg__(self) -> Complex:
        return Complex(-self.pairs)

    def __mul__(self, other: Complex | Real) -> Complex:
        if not isinstance(other, Complex):
            return self if other == 1 else Complex(self.pairs * _spread(other))
        real, imag = (cut(other.pairs, other.pairs.rank - 1, k, k + 1) for k in range(2))
        return Complex(self.pairs * real + self.times_i().pairs * imag)

    def __truediv__(self, other: Complex | Real) -> Complex:
        if not isinstance(other, Complex):
            return Complex(self.pairs.pipe("div", _spread(other)))
        scale = other._scale()
        scaled = other / scale
        return self * scaled.conj() / (scaled.squared() * scale)

    def conj(self) -> Complex:
        return Complex(self.pairs * self._signs())

    def times_i(self) -> Complex:
        return Complex(self.pairs.pipe("flip", -1) * -self._signs())

    def squared(self) -> Tensor:
        """The square of the absolute value."""
        real, imag = self.parts
        return real * real + imag * imag

    def abs(self) -> Tensor:
        return self.parts[0].pipe("hypot", self.parts[1])

    def angle(self) -> Tensor:
        return self.parts[1].pipe("atan2", self.parts[0])

    def sgn(self) -> Complex:
        length = self.abs()
        return self / length.pipe("eq", 0).pipe("where", 1, length)

    def exp(self) -> Complex:
        return Complex.polar(self.parts[0].pipe("exp"), self.parts[1])

    def log(self) -> Complex:
        return Complex.of(self.abs().pipe("log"), self.angle())

    def pow(self, exponent: Complex | Real) -> Complex:
        if isinstance(exponent, Complex):
            (real, imag), angle, logarithm = exponent.parts, self.angle(), self.abs().pipe("log")
            turn = self.abs().pipe("eq", 0).pipe("where", 0, logarithm * imag)  # 0 has no direction to turn
            return Complex.polar((logarithm * real - angle * imag).pipe("exp"), angle * real + turn)
        if exponent == 2:
            return self * self
        return Complex.polar(self.abs().pipe("pow", exponent), self.angle() * exponent)

    def _scale(self) -> Tensor:
        """The larger part's size. Dividing by it first keeps a square within range."""
        real, imag = self.parts
        return real.pipe("abs").pipe("maximum", imag.pipe("abs"))

    def _signs(self) -> Tensor:
        """1 for the real part, and -1 for the imaginary one."""
        return self.pairs.builder.call("sub", 1, self.pairs.builder.call("arange", 2) * 2)


def bilinear(product: Callable[[Tensor, Tensor], Tensor], a: Complex, b: Complex) -> Complex:
    """A `product` of real tensors, such as that of matrices, applied to complex ones."""
    (p, q), (r, s) = a.parts, b.parts
    return Complex.of(product(p, r) - product(q, s), product(p, s) + product(q, r))


def _spread(real: Real) -> Real:
    """A real operand, shaped to meet both parts."""
    return unsqueeze(real, real.rank) if isinstance(real, Tensor) and real.rank else real
