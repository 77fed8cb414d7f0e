"""How weights start when no checkpoint is given."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from cgraph.compiler.ir.sizes import product
from cgraph.compiler.ir.types import Array, TensorType

SCALED_BY_FAN = ("kaiming_uniform", "kaiming_normal", "xavier_uniform", "xavier_normal")


@dataclass(frozen=True, repr=False)
class Initializer:
    """A way to draw a weight.

    kind: "constant", "uniform", "normal", or one of `SCALED_BY_FAN`.
    parameters: the constant, the two bounds, or the mean and the standard deviation.
    explicit: whether the program chose it with `init=`. A default one needs a `seed`.
    """

    kind: str
    parameters: tuple[float, ...] = ()
    explicit: bool = False

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(map(repr, self.parameters))})"

    def draw(self, shape: tuple[int, ...], generator: np.random.Generator) -> Array:
        if self.kind in SCALED_BY_FAN:
            return self._scaled(shape).draw(shape, generator)
        if self.kind == "constant":
            return np.full(shape, self.parameters[0])
        distribution = generator.uniform if self.kind == "uniform" else generator.normal
        return distribution(self.parameters[0], self.parameters[1], shape)

    def _scaled(self, shape: tuple[int, ...]) -> Initializer:
        """The plain distribution that a Kaiming or Xavier scheme comes to for a weight of this shape."""
        scheme, distribution = self.kind.split("_")
        fan_in, fan_out = math.prod(shape[1:]), shape[0] * math.prod(shape[2:])
        deviation = math.sqrt(2 / max(fan_in if scheme == "kaiming" else fan_in + fan_out, 1))
        if distribution == "normal":
            return Initializer("normal", (0.0, deviation))
        return Initializer("uniform", (-math.sqrt(3) * deviation, math.sqrt(3) * deviation))


def constant(value: float) -> Initializer:
    return Initializer("constant", (value,))


def default_for(fan_in: int) -> Initializer:
    """PyTorch's default for convolutions, linear layers and RNNs."""
    bound = min(max(fan_in, 1), 1 << 63) ** -0.5  # one too large for a float is refused later, with its name
    return Initializer("uniform", (-bound, bound))


def default_for_weight(type: TensorType) -> Initializer:
    """The default for a declared weight, which is that of a linear layer if it holds floats."""
    fan_in = product(type.shape[1:] or type.shape)
    return default_for(fan_in) if isinstance(fan_in, int) and type.dtype.is_float else ZEROS


ZEROS, ONES = constant(0.0), constant(1.0)
