"""The built-in names and functions that exist only at compile time."""

import math
from collections.abc import Sequence

from cgraph.compiler.ir.initializers import ONES, SCALED_BY_FAN, ZEROS, Initializer
from cgraph.compiler.ir.types import DType
from cgraph.compiler.ops.registry import bind, check_argument
from cgraph.grammar.diagnostics import Code, Mistake

LITERALS: dict[str, object] = {"true": True, "false": False, "none": None, "inf": math.inf}
"""The only names that cannot be bound to something else."""

_PLAIN_INITIALIZERS = {"zeros": ZEROS, "ones": ONES} | {kind: Initializer(kind) for kind in SCALED_BY_FAN}
CONSTANTS: dict[str, object] = LITERALS | _PLAIN_INITIALIZERS | {dtype.value: dtype for dtype in DType}
CONSTANTS |= {"True": True, "False": False, "None": None}

INITIALIZERS: dict[str, dict[str, float | None]] = {
    "constant": {"v": None},
    "uniform": {"a": 0.0, "b": 1.0},
    "normal": {"mean": 0.0, "std": 1.0},
    **{name: {} for name in _PLAIN_INITIALIZERS},
}
"""The parameters of each initializer, with their defaults. `None` marks one that is required."""


def initializer(name: str, positional: Sequence[object], keywords: Sequence[tuple[str, object]]) -> Initializer:
    """Evaluates a call of an initializer, such as `normal(0, 0.02)`."""
    defaults = INITIALIZERS[name]
    given = bind(name, {key: default is None for key, default in defaults.items()}, len(defaults), positional, keywords)
    values = []
    for key, value in (defaults | given).items():
        check_argument(f"`{key}` of `{name}`", value, float, key)
        assert isinstance(value, int | float)
        values.append(value)
    spread = 0.0
    if name == "uniform":
        spread = values[1] - values[0]
    elif name == "normal":
        spread = values[1]
    if any(map(math.isnan, values)) or not 0 <= spread < math.inf:
        raise Mistake(Code.VALUE, f"`{name}` cannot draw numbers from {values}")
    return _PLAIN_INITIALIZERS.get(name) or Initializer(name, tuple(values))
