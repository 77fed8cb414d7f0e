"""Classifies operations by their numerical effect, which decides where half precision is not enough."""

from enum import Enum, auto


class Effect(Enum):
    """What an operation does to the magnitude and the precision of its operands."""

    PICKS = auto()
    """Each element is an operand's element, up to sign, so rounding before or after gives the same result."""
    BLENDS = auto()
    """The result is about as large as the operands, like a mean or most activation functions."""
    BOUNDS = auto()
    """The result lies between -1 and 1."""
    NORMALIZES = auto()
    """The result has the scale of an activation, like a layer's, whatever the scale of the operands."""
    MULTIPLIES = auto()
    """The result is a product, so it may overflow if two of its factors are large."""
    GROWS = auto()
    """The result may be of any size."""
    MAGNIFIES = auto()
    """The result may be of any size, and a tiny change in an operand may change it greatly."""
