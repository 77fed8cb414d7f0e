"""Recognises the index tensors that exporters write for a slice: arithmetic progressions, repeated along other axes."""

from dataclasses import dataclass

import numpy as np

from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.moves import cut, reshape
from cgraph.compiler.ir.sizes import Size, product
from cgraph.compiler.ir.types import DType
from cgraph.compiler.ops.shape import Slice

_DEPTH = 8  # how many statements back to look
_RESHAPES = ("reshape", "squeeze", "unsqueeze")


@dataclass(frozen=True)
class Progression:
    """The integers `first`, `first + step` and so on."""

    first: Size
    step: Size = 0


def long_axes(x: Tensor) -> list[int]:
    """The axes that are not fixed at 1."""
    return [axis for axis, size in enumerate(x.shape) if size != 1]


def columns(indices: Tensor, count: int) -> list[Tensor]:
    """The `count` slices of the last axis. If they were joined to make it, they are the tensors that were."""
    if (statement := indices.statement) and statement.operation == "cat":
        parts = statement.arguments[0]
        if all(part.shape[-1] == 1 for part in parts):
            return [reshape(part, part.shape[:-1]) for part in parts]
    return [reshape(cut(indices, indices.rank - 1, k, k + 1), indices.shape[:-1]) for k in range(count)]


def unrepeated(x: Tensor, depth: int = _DEPTH) -> Tensor:
    """A tensor of the same rank that broadcasts to `x`, with the size 1 on the axes known only to repeat it."""
    if (numbers := x.numbers) is not None:
        x.builder.budget.spend(work=numbers.size * x.rank)
        for axis in (axis for axis in long_axes(x) if numbers.size and (numbers == numbers.take([0], axis)).all()):
            x = cut(x, axis, None, 1)
        return x
    if not (depth and x.statement and x.statement.operation in ("expand", *_RESHAPES)):
        return x
    source = x.statement.arguments[0]
    core = unrepeated(source, depth - 1)
    if x.statement.operation == "expand":
        return reshape(core, (*[1] * (x.rank - core.rank), *core.shape))
    before, after = long_axes(source), long_axes(x)
    if [source.shape[axis] for axis in before] != [x.shape[axis] for axis in after]:
        return x
    sizes = {new: core.shape[old] for old, new in zip(before, after)}
    return reshape(core, [sizes.get(axis, 1) for axis in range(x.rank)])


def progression_in(x: Tensor | Size, depth: int = _DEPTH) -> Progression | None:
    """The elements of an integer tensor with at most one long axis, if they are known to be evenly spaced."""
    if not isinstance(x, Tensor):
        return Progression(x)
    if not (depth and x.dtype.is_integer) or len(long_axes(x)) > 1:
        return None
    if isinstance(fill := x.fill, Size):
        return Progression(fill)
    if (numbers := x.numbers) is not None:
        x.builder.budget.spend(work=numbers.size)
        steps = np.diff(numbers.ravel())
        return Progression(int(numbers.flat[0]), int(steps[0])) if steps.size and (steps == steps[0]).all() else None
    if not (statement := x.statement):
        return None
    if statement.operation == "arange":
        return Progression(0, 1)
    if statement.operation in ("add", "sub", "mul"):
        return _combined(x, statement.operation, statement.arguments, depth)
    keeps = statement.operation in (*_RESHAPES, "permute") or (statement.operation, x.dtype) == ("cast", DType.I64)
    if not (keeps or statement.operation == "slice") or not (
        found := progression_in(statement.arguments[0], depth - 1)
    ):
        return None
    if keeps:
        return found
    source, op = statement.arguments[0], Slice(statement.arguments[0].value, **{"dim": 0} | statement.keywords)
    if len(statement.arguments) > 1 or long_axes(source) != [op.dim % source.rank]:
        return None
    return Progression(found.first + op.extent()[0] * found.step, found.step * op.step)


def _combined(x: Tensor, operation: str, operands: tuple[Tensor | Size, ...], depth: int) -> Progression | None:
    """The progression in the sum, difference or product `x`."""
    found = []
    for operand in operands:
        if not (each := progression_in(operand, depth - 1)):
            return None
        is_stretched = isinstance(operand, Tensor) and product(operand.shape) != product(x.shape)
        found.append(Progression(each.first) if is_stretched else each)
    a, b = found
    if operation == "mul":
        return Progression(a.first * b.first, a.first * b.step + a.step * b.first) if 0 in (a.step, b.step) else None
    sign = 1 if operation == "add" else -1
    return Progression(a.first + sign * b.first, a.step + sign * b.step)
