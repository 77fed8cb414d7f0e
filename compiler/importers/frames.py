"""Patches of an image as the columns of a matrix, and back: im2col and col2im, made of `unfold` and `overlap_add`."""

from collections.abc import Sequence
from dataclasses import dataclass

from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.moves import cut, flatten, pad, permute, reshape, squeeze, unsqueeze
from cgraph.compiler.ir.sizes import Size, product


@dataclass(frozen=True)
class Patches:
    """How patches lie along one axis: as a `Window`, but each of its numbers may come from a dynamic size."""

    kernel: Size
    stride: Size
    dilation: int
    before: Size
    after: Size

    @property
    def reach(self) -> Size:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def is_point(self) -> bool:
        return self.kernel == self.stride == 1


def image_to_columns(x: Tensor, axes: Sequence[Patches]) -> Tensor:
    """The patches of `[batch, channels, ...]`, as `[batch, channels * taps, positions]`."""
    x = pad(x, [(each.before, each.after) for each in axes])
    for axis, each in enumerate(axes, 2):
        if each.is_point:
            x = unsqueeze(x, x.rank)
        else:
            x = cut(x.pipe("unfold", axis, each.reach, each.stride), x.rank, None, None, each.dilation)
    taps = 2 + len(axes)
    x = permute(x, [0, 1, *range(taps, x.rank), *range(2, taps)])
    return reshape(x, (x.shape[0], product(x.shape[1:taps]), product(x.shape[taps:])))


def columns_to_image(x: Tensor, sizes: Sequence[Size], axes: Sequence[Patches]) -> Tensor:
    """The sum of the patches in `[batch, channels * taps, positions]`, as `[batch, channels, *sizes]`."""
    kernel = [each.kernel for each in axes]
    counts = [(each.before + size + each.after - each.reach) // each.stride + 1 for size, each in zip(sizes, axes)]
    x = reshape(x, (x.shape[0], x.shape[1] // product(kernel), *kernel, *counts))
    positions = 2 + len(axes)
    x = permute(x, [0, 1, *range(positions, x.rank), *range(2, positions)])
    for axis, (size, each) in reversed([*enumerate(zip(sizes, axes, strict=True), 2)]):
        if each.dilation > 1:  # zeros go between the taps
            x = flatten(pad(unsqueeze(x, x.rank), [(0, each.dilation - 1)]), x.rank - 1, x.rank)
        if each.is_point and each.before == each.after == 0 and each.dilation == 1:
            x = squeeze(x, [x.rank - 1])
        elif isinstance(each.before, int):
            x = x.pipe("overlap_add", axis, each.stride, size, start=each.before)
        else:
            x = cut(x.pipe("overlap_add", axis, each.stride, each.before + size), axis, each.before, None)
    return x
