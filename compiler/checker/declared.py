"""Compares the types that an author declared with those that were inferred."""

from cgraph.compiler.ir.graph import Builder, Value
from cgraph.compiler.ir.printing import shown
from cgraph.compiler.ir.sizes import Size, simplest, substitute, symbols
from cgraph.compiler.ir.trees import as_padded
from cgraph.compiler.ir.types import DType, TensorType
from cgraph.compiler.ops.shape import reshaped
from cgraph.grammar.diagnostics import Code, Mistake

PLAIN_TYPES: dict[str, type] = {"int": int, "float": float, "bool": bool, "str": str, "list": tuple}

# `_may_agree` tries sizes just above powers of a number with many factors, so that it meets every small remainder.
_ROUND_SIZE = 2**12 * 3**4 * 5**3 * 7 * 11 * 13
_REMAINDERS = 512


def check_tensor(builder: Builder, name: str, value: object, declared: TensorType, precision: DType | None) -> Value:
    """Checks a tensor against its declared type. Returns it with the declared sizes, where those are simpler.

    A marked axis is declared by its padded size.
    """
    declared, sizes = as_padded((declared, value.shape if isinstance(value, Value) else ()))
    found = TensorType(value.dtype, sizes) if isinstance(value, Value) else value
    message = f"`{name}` is declared as {declared}, but is {shown(found)}"
    if not (
        isinstance(value, Value)
        and value.dtype in (declared.dtype, at_precision(declared.dtype, precision))
        and value.rank == len(declared.shape)
        and all(_may_agree(builder, *pair) for pair in zip(sizes, declared.shape))
    ):
        raise Mistake(Code.DECLARED_TYPE, message)
    for size, wanted in zip(sizes, declared.shape):
        builder.require_equal(size, wanted, message)
    return reshaped(builder, value, tuple(map(simplest, zip(value.shape, declared.shape))))


def at_precision(dtype: DType, precision: DType | None) -> DType:
    """The type that a declared `dtype` has under the option `precision`, which replaces every float type."""
    return precision if precision and dtype.is_float else dtype


def _may_agree(builder: Builder, found: Size, declared: Size) -> bool:
    """Whether the sizes agree for some inputs of any size, and so are worth checking at the call.

    `2 * (T // 2)` is `T` for every even `T`. That `W // 4` is `W // 2` for a `W` of 1 does not excuse the mistake.
    """
    difference = found - declared
    if difference == 0 or any((slack, True) in builder.graph.conditions for slack in (difference, -difference)):
        return True
    names = sorted(symbols(difference))
    if any(name in builder.graph.measured for name in names):
        return True
    for remainder in range(_REMAINDERS if names else 0):
        dims = {name: _ROUND_SIZE ** (k + 1) + remainder for k, name in enumerate(names)}
        if substitute(difference, dims) == 0:
            return True
    return False
