"""What an operation does to the size and the digits of its operands. It decides where a half is not enough."""

from enum import Enum, auto


class Effect(Enum):
    """What an operation does to the size and the digits of its operands."""

    PICKS = auto()
    """Each element is one of theirs, but for its sign, so it is all one whether they or it are rounded."""
    BLENDS = auto()
    """The result is about as large as they are, like a mean or most activation functions."""
    BOUNDS = auto()
    """The result lies within 1."""
    NORMALIZES = auto()
    """The result is an activation, like a layer's."""
    MULTIPLIES = auto()
    GROWS = auto()
    """The result may be of any size."""
    MAGNIFIES = auto()
    """The result may be of any size, and a tiny change in an operand may change it greatly."""
