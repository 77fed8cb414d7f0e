"""Moving elements about, in the plainest words that the language has for it. Both importers use these."""

from collections.abc import Sequence

from cgraph.compiler.importers.builder import Statement, Tensor
from cgraph.compiler.importers.refusals import expect
from cgraph.compiler.ir.sizes import Shape, Size, exact_quotient, maximum, nonnegative, product
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import Array, DType
from cgraph.compiler.ir.work import READS_PER_COPY

ENDLESS = (1 << 31) - 1
"""Exporters write a slice with no end as one that ends here, or later."""

_PLAIN_SIZE = 12


def axis_of(dim: Size, rank: int) -> int:
    expect(isinstance(dim, int) and -rank <= dim < rank, f"a tensor of rank {rank} has no axis {dim}")
    assert isinstance(dim, int)
    return dim % rank


def cast(x: Tensor, dtype: DType) -> Tensor:
    """Zeros and ones are exact at any precision."""
    return x.pipe("cast", "float" if (x.dtype, dtype) == (DType.BOOL, DType.F32) else dtype)


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    shape = x.pipe("reshape", tuple(shape)).shape
    while x.step and x.step.operation in ("reshape", "squeeze", "unsqueeze"):
        x = x.step.arguments[0]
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


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Shaped to broadcast from `axis` on."""
    return reshape(vector, (*vector.shape, *[1] * (rank - axis - vector.rank)))


def fitted(x: Tensor, axis: int, size: Size) -> Tensor:
    """A layer needs a fixed number of channels, which a model may leave to its weights to say."""
    return x if isinstance(x.shape[axis], int) else x.pipe("reshape", with_item(x.shape, axis % x.rank, size))


def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    expect(sorted(axis_of(dim, x.rank) for dim in dims) == list(range(x.rank)), f"cannot permute {x} by {list(dims)}")
    dims = [dim % x.rank for dim in dims]
    if x.step and x.step.operation == "permute":
        x, dims = x.step.arguments[0], [x.step.arguments[1][dim] for dim in dims]
    moved = [dim for dim in dims if x.shape[dim] != 1]
    if moved == sorted(moved) and x.step and x.step.operation == "unsqueeze":
        return reshape(x, [x.shape[dim] for dim in dims])
    return x.pipe("permute", tuple(dims))


def transpose(x: Tensor, first: int, second: int) -> Tensor:
    dims = list(range(x.rank))
    dims[first], dims[second] = dims[second], dims[first]
    return permute(x, dims)


def cut(x: Tensor, axis: int, start: Size | None, stop: Size | None, step: int = 1) -> Tensor:
    """Python's `start:stop:step`."""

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
    if start is not None and (start == 0 or nonnegative(-ENDLESS - start)):
        start = None
    if stop is not None and (nonnegative(stop - x.shape[axis]) or nonnegative(stop - ENDLESS)):
        stop = None
    return x if (start, stop, step) == (None, None, 1) else x.pipe("slice", dim=axis, start=start, stop=stop, step=step)


def split(x: Tensor, axis: int, sections: Sequence[Size]) -> list[Tensor]:
    if len(set(sections)) == 1 and sections[0] != 0 and sum(sections) == x.shape[axis]:
        return x.builder.results(Statement("chunk", (x, len(sections)), {"dim": axis}))
    return x.builder.results(Statement("split", (x, tuple(sections)), {"dim": axis}))


def cat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    kept = [tensor for tensor in tensors if tensor.shape[axis] != 0] or tensors[:1]
    return kept[0].builder.call("cat", tuple(kept), dim=axis) if kept[1:] else kept[0]


def pad(x: Tensor, pairs: Sequence[tuple[Size, Size]], mode: str = "constant", value: object = 0) -> Tensor:
    """`pairs` are those of the last axes, in order."""
    amounts = [amount for pair in reversed(pairs) for amount in pair]
    while amounts[-2:] == [0, 0]:
        del amounts[-2:]
    return x.pipe("pad", tuple(amounts), mode=mode, value=value or None) if amounts else x


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    """Either side may have the 1, or the fewer axes."""
    shape = (*[1] * (x.rank - len(shape)), *shape)
    own = (*[1] * (len(shape) - x.rank), *x.shape)
    return x.pipe("expand", tuple(mine if wanted == 1 else wanted for mine, wanted in zip(own, shape)))


def tile(x: Tensor, counts: Sequence[Size], neighbours: bool = False) -> Tensor:
    """Repeats each axis whole, or else each element beside itself."""
    shape = (*[1] * (len(counts) - x.rank), *x.shape)
    pairs = [(size, count) if neighbours else (count, size) for count, size in zip(counts, shape, strict=True)]
    wanted = [size for pair in pairs for size in pair]
    own = [1 if k % 2 == neighbours else size for k, size in enumerate(wanted)]
    kept = [k for k, size in enumerate(wanted) if size != 1]
    stretched = reshape(x, [own[k] for k in kept]).pipe("expand", tuple(wanted[k] for k in kept))
    return reshape(stretched, list(map(product, pairs)))


def take(x: Tensor, axis: int, indices: Tensor, negative: bool = True) -> Tensor:
    """As `numpy.take`. Unless they may be `negative`, a call checks that computed indices are not."""
    if indices.rank == 0 and isinstance(index := indices.fill, Size):
        return x.pipe("select", axis, index)
    if (numbers := indices.numbers) is not None and numbers.size:
        first, last = _required_range(x, axis, numbers)
        adjacent = indices.rank == 1 and last - first + 1 == numbers.size and (numbers[:-1] < numbers[1:]).all()
        if adjacent and (first >= 0 or last < 0):
            return cut(x, axis, first, last + 1 or None)
    taken = x.pipe("index_select", axis, _if_reached(indices), negative=negative)
    return taken if indices.rank else squeeze(taken, [axis])


def gather(x: Tensor, axis: int, indices: Tensor, negative: bool = True) -> Tensor:
    """As `torch.gather`, whose indices may cover only a corner of the other axes."""
    expect(indices.rank == x.rank, f"the indices, {indices}, do not have the rank of {x}")
    for other in set(range(x.rank)) - {axis}:
        x = cut(x, other, None, indices.shape[other])
    if (numbers := indices.numbers) is not None and numbers.size:
        _required_range(x, axis, numbers)
    return along_dim(x, axis, indices, negative)


def along_dim(x: Tensor, axis: int, indices: Tensor, negative: bool = True) -> Tensor:
    """As `torch.take_along_dim`, which broadcasts."""
    return x.pipe("take_along_dim", _if_reached(indices), axis, negative=negative)


def _if_reached(indices: Tensor) -> Tensor:
    """Both branches of a choice run, but a bad index in the one that is not taken is no error."""
    for condition, wanted in indices.builder.branches if indices.numbers is None else ():
        indices = condition.pipe("where", *((indices, 0) if wanted else (0, indices)))
    return indices


def _required_range(x: Tensor, axis: int, indices: Array) -> tuple[int, int]:
    """The least and the greatest of constant indices, which the axis is required to hold."""
    x.builder.budget.spend(work=indices.size // READS_PER_COPY)
    first, last = int(indices.min()), int(indices.max())
    x.builder.require(x.shape[axis], max(last + 1, -first))
    return first, last


def take_together(x: Tensor, first: int, indices: Sequence[Tensor]) -> Tensor:
    """As `x[:, i, j]`, with an index for each axis from `first` on. They broadcast."""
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
    rows, columns = (x.builder.call("arange", size) for size in x.shape[-2:])
    return (columns - unsqueeze(rows, 1)).pipe("ge" if upper else "le", diagonal).pipe("where", x, False)


def collapsed(values: Sequence[object]) -> object:
    """One value that stands for every axis, if they agree."""
    return values[0] if len(set(values)) == 1 and not isinstance(values[0], tuple) else tuple(values)
