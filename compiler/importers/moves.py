"""Reshapes, permutes, slices, pads and indexes tensors, with the simplest operations that the language has for it.

Both importers use these.
"""

from collections.abc import Sequence

from cgraph.compiler.importers.builder import ProgramBuilder, Statement, Tensor
from cgraph.compiler.importers.refusals import expect
from cgraph.compiler.ir.growth import rises
from cgraph.compiler.ir.sizes import (
    Shape,
    Size,
    Symbolic,
    exact_quotient,
    maximum,
    minimum,
    nonnegative,
    product,
    symbols,
)
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import Array, DType
from cgraph.compiler.ir.work import READS_PER_COPY

ENDLESS = (1 << 31) - 1
"""Exporters write a slice with no end as one that ends here, or later."""

_PLAIN_SIZE = 12  # characters; a longer size in a reshape is written as -1 where it can be


def axis_of(dim: Size, rank: int) -> int:
    """The axis that `dim` names, counted from the front. It refuses one that does not exist."""
    expect(isinstance(dim, int) and -rank <= dim < rank, f"a tensor of rank {rank} has no axis {dim}")
    assert isinstance(dim, int)
    return dim % rank


def cast(x: Tensor, dtype: DType) -> Tensor:
    """Casts to `dtype`. Booleans cast to f32 follow the option `precision`, since 0 and 1 are exact in any type."""
    return x.pipe("cast", "float" if (x.dtype, dtype) == (DType.BOOL, DType.F32) else dtype)


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Reshapes, skipping any reshapes just before. It writes a `squeeze` or an `unsqueeze` if that is all it does."""
    shape = x.pipe("reshape", tuple(shape)).shape
    while x.statement and x.statement.operation in ("reshape", "squeeze", "unsqueeze"):
        x = x.statement.arguments[0]
    for axis in range(max(x.rank, len(shape))):
        if x.shape == (*shape[:axis], 1, *shape[axis:]):
            return x.pipe("squeeze", axis)
        if shape == (*x.shape[:axis], 1, *x.shape[axis:]):
            return x.pipe("unsqueeze", axis)
    longest = max(range(len(shape)), key=lambda axis: len(str(shape[axis])), default=None)
    if longest is not None and len(str(shape[longest])) > _PLAIN_SIZE:
        others = product(with_item(shape, longest, 1))
        shape = with_item(shape, longest, -1) if exact_quotient(product(x.shape), others) == shape[longest] else shape
    return x.pipe("reshape", shape)


def squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Drops axes of size 1. The program checks at each call that a dynamic one is 1."""
    for axis in axes:
        expect(x.shape[axis] == 1 or not isinstance(x.shape[axis], int), f"axis {axis} of {x} is not of size 1")
    if all(x.shape[axis] == 1 for axis in axes):
        return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])
    for axis in axes:
        x.builder.require(x.shape[axis], 1, 1)
    return x.pipe("squeeze", collapsed(axes))


def unsqueeze(x: Tensor, *dims: Size) -> Tensor:
    shape = list(x.shape)
    for axis in sorted(axis_of(dim, x.rank + len(dims)) for dim in dims):
        shape.insert(axis, 1)
    return reshape(x, shape)


def flatten(x: Tensor, first: int, last: int) -> Tensor:
    return reshape(x, (*x.shape[:first], product(x.shape[first : last + 1]), *x.shape[last + 1 :]))


def with_rank(x: Tensor, rank: int) -> Tensor:
    """Adds or drops leading axes of size 1."""
    return reshape(x, (*[1] * (rank - x.rank), *x.shape[max(x.rank - rank, 0) :]))


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Reshapes `vector` to broadcast against a tensor of that `rank`, from `axis` on."""
    return reshape(vector, (*vector.shape, *[1] * (rank - axis - vector.rank)))


def fitted(x: Tensor, axis: int, size: Size) -> Tensor:
    """Fixes a dynamic axis at `size`: a layer needs a fixed number of channels, which only its weights may tell."""
    return x if isinstance(x.shape[axis], int) else x.pipe("reshape", with_item(x.shape, axis % x.rank, size))


def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Permutes the axes, merging with a permutation just before, or with an `unsqueeze` if only axes of 1 move."""
    expect(sorted(axis_of(dim, x.rank) for dim in dims) == list(range(x.rank)), f"cannot permute {x} by {list(dims)}")
    dims = [dim % x.rank for dim in dims]
    if x.statement and x.statement.operation == "permute":
        x, dims = x.statement.arguments[0], [x.statement.arguments[1][dim] for dim in dims]
    moved = [dim for dim in dims if x.shape[dim] != 1]
    if moved == sorted(moved) and x.statement and x.statement.operation == "unsqueeze":
        return reshape(x, [x.shape[dim] for dim in dims])
    return x.pipe("permute", tuple(dims))


def transpose(x: Tensor, first: int, second: int) -> Tensor:
    dims = list(range(x.rank))
    dims[first], dims[second] = dims[second], dims[first]
    return permute(x, dims)


def movedim(x: Tensor, source: int, destination: int) -> Tensor:
    dims = [axis for axis in range(x.rank) if axis != source % x.rank]
    dims.insert(destination % x.rank, source % x.rank)
    return permute(x, dims)


def cut(x: Tensor, axis: int, start: Size | None, stop: Size | None, step: int = 1) -> Tensor:
    """Slices an axis as Python's `start:stop:step` does. A negative step becomes a `flip` and a forward slice."""

    def mirrored(bound: Size) -> Size:
        if isinstance(bound, int) or nonnegative(-bound):
            return -1 - bound
        x.builder.require(bound, 0)
        return maximum(x.shape[axis] - 1 - bound, 0)

    if step < 0:
        start, stop = (None if bound is None else mirrored(bound) for bound in (start, stop))
        x, step = x.pipe("flip", axis), -step
    if (start is not None and nonnegative(start - ENDLESS)) or (stop is not None and nonnegative(-ENDLESS - stop)):
        start, stop = None, 0
    if stop is not None and not symbols(stop).isdisjoint(x.builder.steps) and not nonnegative(-stop):
        x.builder.assume(x.shape[axis] - stop)  # or the steps of a loop would get slices of different sizes
    if start is not None and (start == 0 or nonnegative(-ENDLESS - start)):
        start = None
    if stop is not None and (nonnegative(stop - x.shape[axis]) or nonnegative(stop - ENDLESS)):
        stop = None
    start, stop = (None if bound is None else _of_one_sign(x, axis, bound) for bound in (start, stop))
    return x if (start, stop, step) == (None, None, 1) else x.pipe("slice", dim=axis, start=start, stop=stop, step=step)


def _of_one_sign(x: Tensor, axis: int, bound: Size) -> Size:
    """A slice's bound, counted from the front if it may have either sign, as `3 - T` may.

    One that only grows, such as `T - 3`, stays plain so that it can stream. Calls then check that it is not negative.
    """
    names = symbols(bound)
    if all(rises(bound, name) for name in names) or not names.isdisjoint(x.builder.steps):
        return bound
    if nonnegative(-bound) or x.builder.is_nonnegative(bound):
        return bound
    return maximum(bound, 0) + minimum(maximum(-bound, 0), 1) * maximum(x.shape[axis] + bound, 0)


def split(x: Tensor, axis: int, sections: Sequence[Size]) -> list[Tensor]:
    if len(set(sections)) == 1 and sections[0] != 0 and sum(sections) == x.shape[axis]:
        return x.builder.results(Statement("chunk", (x, len(sections)), {"dim": axis}))
    return x.builder.results(Statement("split", (x, tuple(sections)), {"dim": axis}))


def cat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    kept = [tensor for tensor in tensors if tensor.shape[axis] != 0] or tensors[:1]
    return kept[0].builder.call("cat", tuple(kept), dim=axis) if len(kept) > 1 else kept[0]


def pad(x: Tensor, pairs: Sequence[tuple[Size, Size]], mode: str = "constant", value: object = 0) -> Tensor:
    """Pads the last axes, each by its `(before, after)` in `pairs`. A negative amount crops.

    The `value` may be a symbolic size or a scalar tensor.
    """
    if isinstance(value, Tensor | Symbolic):
        scalar = cast(value if isinstance(value, Tensor) else x.builder.sizes(value), x.dtype)
        inside = pad(x.builder.full(x.shape[x.rank - len(pairs) :], True, DType.BOOL), pairs)
        return inside.pipe("where", pad(x, pairs), reshape(scalar, ()))
    amounts = [amount for pair in reversed(pairs) for amount in pair]
    while amounts[-2:] == [0, 0]:
        del amounts[-2:]
    return x.pipe("pad", tuple(amounts), mode=mode, value=value or None) if amounts else x


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    """Broadcasts `x` against `shape`. Either side may have the 1, or the fewer axes."""
    shape = (*[1] * (x.rank - len(shape)), *shape)
    own = (*[1] * (len(shape) - x.rank), *x.shape)
    return x.pipe("expand", tuple(mine if wanted == 1 else wanted for mine, wanted in zip(own, shape)))


def tile(x: Tensor, counts: Sequence[Size], neighbours: bool = False) -> Tensor:
    """Repeats each axis whole, as `numpy.tile` does; or with `neighbours`, each element beside itself."""
    shape = (*[1] * (len(counts) - x.rank), *x.shape)
    pairs = [(size, count) if neighbours else (count, size) for count, size in zip(counts, shape, strict=True)]
    wanted = [size for pair in pairs for size in pair]
    own = [each for size in shape for each in ((size, 1) if neighbours else (1, size))]
    kept = [k for k, size in enumerate(wanted) if size != 1]
    stretched = reshape(x, [own[k] for k in kept]).pipe("expand", tuple(wanted[k] for k in kept))
    return reshape(stretched, list(map(product, pairs)))


def take(x: Tensor, axis: int, indices: Tensor, negative: bool = True) -> Tensor:
    """Indexes one axis, as `numpy.take` does. Constant indices become a `select` or a slice where they can.

    Unless they may be `negative`, a call checks that computed indices are not.
    """
    if indices.rank == 0 and isinstance(index := indices.fill, Size):
        return x.pipe("select", axis, index)
    if (numbers := indices.numbers) is not None and numbers.size:
        first, last = _required_range(x, axis, numbers)
        adjacent = indices.rank == 1 and last - first + 1 == numbers.size and (numbers[:-1] < numbers[1:]).all()
        if adjacent and (first >= 0 or last < 0):
            return cut(x, axis, first, last + 1 or None)
    taken = x.pipe("index_select", axis, if_reached(indices), negative=negative)
    return taken if indices.rank else squeeze(taken, [axis])


def gather(x: Tensor, axis: int, indices: Tensor, negative: bool = True) -> Tensor:
    """Picks elements along an axis as `torch.gather` does, whose indices may cover only a corner of the other axes."""
    expect(indices.rank == x.rank, f"the indices, {indices}, do not have the rank of {x}")
    for other in set(range(x.rank)) - {axis}:
        x = cut(x, other, None, indices.shape[other])
    return along_dim(x, axis, indices, negative)


def along_dim(x: Tensor, axis: int, indices: Tensor, negative: bool = True) -> Tensor:
    """Picks elements along an axis as `torch.take_along_dim` does, which broadcasts."""
    return x.pipe("take_along_dim", checked(x, axis, indices), axis, negative=negative)


def checked(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """Indices as an operation should take them: constant ones are checked now, and others only if they are reached."""
    if (numbers := indices.numbers) is not None and numbers.size:
        _required_range(x, axis, numbers)
    return if_reached(indices)


def if_reached(indices: Tensor) -> Tensor:
    """The indices, replaced by 0 in the calls that do not take the branch that they are in.

    Both branches of a choice run, but a bad index in the one that is not taken is no error.
    """
    if indices.numbers is not None:
        return indices
    for condition, wanted in indices.builder.branches:
        indices = condition.pipe("where", *((indices, 0) if wanted else (0, indices)))
    return indices


def _required_range(x: Tensor, axis: int, indices: Array) -> tuple[int, int]:
    """The least and the greatest of constant indices, which the axis is required to hold."""
    x.builder.budget.spend(work=indices.size // READS_PER_COPY)
    first, last = int(indices.min()), int(indices.max())
    x.builder.require(x.shape[axis], max(last + 1, -first))
    return first, last


def take_together(x: Tensor, first: int, indices: Sequence[Tensor]) -> Tensor:
    """Indexes neighbouring axes at once, from `first` on, as `x[:, i, j]` does. The indices broadcast."""
    if len(indices) == 1:
        return take(x, first, indices[0])
    flat, inside = x.builder.sizes(0), x.builder.full((), True, DType.BOOL)
    for index, size in zip(indices, x.shape[first:]):
        place = index.pipe("lt", 0).pipe("where", cast(index, DType.I64) + size, index)
        flat = flat * size + place
        inside = inside.pipe("logical_and", place.pipe("ge", 0).pipe("logical_and", place.pipe("lt", size)))
    merged = flatten(x, first, first + len(indices) - 1)
    return take(merged, first, inside.pipe("where", flat, merged.shape[first]))


def triangle(x: Tensor, diagonal: Tensor | int, upper: bool) -> Tensor:
    """Zeroes all but the upper or the lower triangle of the last two axes, as `triu` and `tril` do."""
    rows, columns = (x.builder.call("arange", size) for size in x.shape[-2:])
    return (columns - unsqueeze(rows, 1)).pipe("ge" if upper else "le", diagonal).pipe("where", x, False)


def eye(builder: ProgramBuilder, rows: Size, columns: Size, diagonal: int = 0) -> Tensor:
    """A boolean matrix that is true on one diagonal."""
    return (builder.call("arange", columns) - unsqueeze(builder.call("arange", rows), 1)).pipe("eq", diagonal)


def collapsed(values: Sequence[object]) -> object:
    """A per-axis argument as one value if all the axes agree, and otherwise as a tuple."""
    return values[0] if len(set(values)) == 1 and not isinstance(values[0], tuple) else tuple(values)
