"""ONNX's convolutions and pooling, whose padding is freer than PyTorch's."""

import functools
import math
from collections.abc import Sequence

from cgraph.compiler.importers import layers
from cgraph.compiler.importers.builder import Statement, Tensor
from cgraph.compiler.importers.from_onnx.node import OnnxNode, converts
from cgraph.compiler.importers.maths import reduced, sizes_in
from cgraph.compiler.importers.moves import along, collapsed, pad, reshape
from cgraph.compiler.importers.refusals import expect, refusal
from cgraph.compiler.importers.scatters import put
from cgraph.compiler.ir.sizes import Shape, Size, fixed, nonnegative, product
from cgraph.compiler.ops.windows import Window

Ints = tuple[int, ...]
_SAME = ("SAME_UPPER", "SAME_LOWER")


def _windows(kernel: Shape, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str) -> list[Window]:
    """The window along each spatial axis, with the explicit padding only. `_same` adds that of `auto_pad`."""
    expect(auto_pad in ("", "NOTSET", "VALID", *_SAME), f'it has no `auto_pad` "{auto_pad}"')
    expect(all(isinstance(size, int) for size in kernel), "its filters have no fixed size")
    ones, count = (1,) * len(kernel), len(kernel)
    pads = pads if pads and auto_pad in ("", "NOTSET") else (0,) * 2 * count
    columns = map(fixed, kernel), strides or ones, dilations or ones, pads[:count], pads[count:]
    return [Window(*row) for row in zip(*columns, strict=True)]


def _kernel(weight: Tensor, declared: Ints) -> Shape:
    expect(declared in ((), weight.shape[2:]), f"its `kernel_shape` is {list(declared)}, but its filters are {weight}")
    return weight.shape[2:]


def _same(node: OnnxNode, window: Window, size: Size, auto_pad: str) -> Window:
    """The window with its SAME padding for an axis of `size`, if `auto_pad` asks for that."""
    if auto_pad not in _SAME:
        return window
    # Where the windows leave elements over, ONNX Runtime skips some of them at the start, and others skip none.
    most = 2 if node.kind == "Conv" else 1  # how many can be left over before it does
    if auto_pad == "SAME_LOWER":
        most += 1
    if window.stride - window.reach > most:
        reason = "runtimes disagree on where SAME windows start if they leave elements over; give `pads` instead"
        node.builder.require((size - 1) % window.stride + 1 - window.reach, most=most, reason=reason)
    return window.padded_by(window.same_padding(size), auto_pad == "SAME_UPPER")


def _pairs(windows: Sequence[Window]) -> list[tuple[Size, Size]]:
    return [(window.before, window.after) for window in windows]


def _spacing(windows: Sequence[Window]) -> dict[str, Sequence[object]]:
    return {"stride": [window.stride for window in windows], "dilation": [window.dilation for window in windows]}


def _padding(windows: Sequence[Window]) -> list[object]:
    """The padding as the language takes it: for each axis one amount, or a pair if its ends differ."""
    return [before if before == after else (before, after) for before, after in _pairs(windows)]


@converts("Conv")
def convolution(
    node: OnnxNode,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    """A convolution. Padding that is negative or symbolic becomes a `pad` before it, unless it is SAME_UPPER."""
    windows = _windows(_kernel(weight, kernel_shape), strides, dilations, pads, auto_pad)
    windows = [_same(node, window, size, auto_pad) for window, size in zip(windows, x.shape[2:], strict=True)]
    padding: Sequence[object] = _padding(windows)
    if auto_pad == "SAME_UPPER":
        padding = ["same"] * len(windows)
    elif not all(isinstance(amount, int) and amount >= 0 for pair in _pairs(windows) for amount in pair):
        x, padding = pad(x, _pairs(windows)), [0] * len(windows)
    return layers.convolution(x, weight, bias, node.title, False, group, **_spacing(windows), padding=padding)


@converts("ConvTranspose")
def transposed(
    node: OnnxNode,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    """A transposed convolution. An output padding that PyTorch would refuse becomes a `pad` after it."""
    windows = _windows(_kernel(weight, kernel_shape), strides, dilations, pads, auto_pad)
    extras = list(output_padding or [0] * len(windows))
    for axis, (window, size) in enumerate(zip(windows, x.shape[2:], strict=True)):
        if output_shape or auto_pad in _SAME:
            wanted = output_shape[axis - len(windows)] if output_shape else size * window.stride
            total = (size - 1) * window.stride + extras[axis] + window.reach - wanted
            if not isinstance(total, int):
                raise refusal("with an `output_shape`, its input needs fixed sizes")
            expect(output_shape or total >= 0, "runtimes disagree on a SAME padding with filters under the stride")
            windows[axis] = window.padded_by(max(total, 0), auto_pad == "SAME_UPPER")
            extras[axis] -= min(total, 0)
    usual = all(extra < max(window.stride, window.dilation) for extra, window in zip(extras, windows, strict=True))
    if usual:
        options = {**_spacing(windows), "padding": _padding(windows), "output_padding": extras}
        return layers.convolution(x, weight, bias, node.title, True, group, **options)
    uncut = layers.convolution(x, weight, None, node.title, True, group, **_spacing(windows))
    result = pad(uncut, [(-window.before, extra - window.after) for window, extra in zip(windows, extras)])
    return result + along(bias, 1, x.rank) if bias else result


@converts("MaxPool", "AveragePool")
def pool(
    node: OnnxNode,
    x: Tensor,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> list[Tensor]:
    """A max or an average pool: as the language's own if PyTorch has that form, and otherwise after a `pad`."""
    expect(1 <= len(kernel_shape) == x.rank - 2 <= 3, f"only 1 to 3 axes can be pooled, found {x}")
    windows = _windows(kernel_shape, strides, dilations, pads, auto_pad)
    windows = [_same(node, window, size, auto_pad) for window, size in zip(windows, x.shape[2:])]
    is_max = node.kind == "MaxPool"
    ceil = bool(ceil_mode) and auto_pad not in _SAME
    if ceil and auto_pad == "VALID":
        for window, size in zip(windows, x.shape[2:]):
            reason = "runtimes disagree on whether `ceil_mode` adds a window to VALID padding; give `pads` instead"
            node.builder.require((size - window.reach) % window.stride, 0, 0, reason)
    plain = all(w.before == w.after and isinstance(w.before, int) and 0 <= 2 * w.before <= w.kernel for w in windows)
    if plain and (is_max or all(window.dilation == 1 for window in windows)):
        counts_all = bool(count_include_pad) or not any(window.before for window in windows)
        options = {"padding": collapsed(_padding(windows)), "ceil_mode": ceil}
        if is_max:
            return _maxima(node, x, [(0, 0)] * len(windows), windows, options, bool(storage_order))
        return _pooled(x, windows, False, options | {"count_include_pad": counts_all})
    reached = [window.padded_to_end(size, ceil) if ceil else window for window, size in zip(windows, x.shape[2:])]
    if is_max:
        return _maxima(node, x, _pairs(reached), windows, {}, bool(storage_order))
    if count_include_pad and any(window.dilation > 1 for window in windows):
        overhangs = (each.after - window.after for each, window in zip(reached, windows))
        expect(all(nonnegative(-each) for each in overhangs), "runtimes disagree on a dilated window that overhangs")
    # The same mean of ones gives the share of each window that counts.
    counted = _pairs(windows) if count_include_pad else [(0, 0)] * len(windows)
    ones = node.builder.full((1, 1, *(size + sum(pair) for size, pair in zip(x.shape[2:], counted))), 1, x.dtype)
    margins = [(window.before - before, window.after - after) for window, (before, after) in zip(reached, counted)]
    (means,), (shares,) = (_pooled(each, windows, False, {}) for each in (pad(x, _pairs(reached)), pad(ones, margins)))
    return [means / shares]


def _maxima(
    node: OnnxNode,
    x: Tensor,
    margins: Sequence[tuple[Size, Size]],
    windows: Sequence[Window],
    options: dict[str, object],
    column_major: bool,
) -> list[Tensor]:
    """A max pool of `x` padded by `margins`. Unlike PyTorch's, its indices count through the batch and channels too."""
    padded = pad(x, margins, value=-math.inf)
    if node.outputs == 1:
        return _pooled(padded, windows, True, options)
    values, places = _pooled(padded, windows, True, options | {"return_indices": True})
    sizes = x.shape[2:]
    if padded is not x or column_major:
        positions = []
        for k, (size, (before, _)) in enumerate(zip(sizes, margins)):
            own = places.pipe("floor_divide", product(padded.shape[k + 3 :])).pipe("remainder", padded.shape[k + 2])
            stride = product(sizes[:k] if column_major else sizes[k + 1 :])
            positions.append((own - before).pipe("clamp", 0, size - 1) * stride)
        places = functools.reduce(Tensor.__add__, positions)
    planes = reshape(node.builder.call("arange", product(x.shape[:2])), (*x.shape[:2], *[1] * len(sizes)))
    return [values, planes * product(sizes) + places]


@converts("MaxUnpool")
def unpool(
    node: OnnxNode,
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    windows = zip(_windows(kernel_shape, strides, (), pads, "NOTSET"), x.shape[2:], strict=True)
    shape = (*x.shape[:2], *((size - 1) * w.stride + w.kernel - w.before - w.after for w, size in windows))
    if output_shape:
        for wanted, own in zip(sizes_in(output_shape, "`output_shape`"), shape, strict=True):
            reason = "runtimes disagree on what the indices count if `output_shape` is not the windows' own"
            node.builder.require(wanted, own, own, reason)
    zeros = node.builder.full((product(shape),), 0, x.dtype)
    return reshape(put(zeros, {0: reshape(indices, [-1])}, reshape(x, [-1]), negative=False), shape)


def _pooled(x: Tensor, windows: Sequence[Window], is_max: bool, options: dict[str, object]) -> list[Tensor]:
    """Pools by the windows' sizes, strides and dilations. Any padding must be in `options`."""
    kernel, spacing = [window.kernel for window in windows], _spacing(windows)
    stride = None if spacing["stride"] == kernel else collapsed(spacing["stride"])
    if is_max:
        options["dilation"] = collapsed(spacing["dilation"])
    elif set(spacing["dilation"]) != {1}:  # only a convolution can skip elements
        filters = x.builder.full((1, 1, *kernel), 1 / math.prod(kernel), x.dtype)
        planes = reshape(x, (x.shape[0] * x.shape[1], 1, *x.shape[2:]))
        means = layers.convolution(planes, filters, None, "mean", False, 1, True, **spacing)
        return [reshape(means, (*x.shape[:2], *means.shape[2:]))]
    name = f"{'max' if is_max else 'avg'}_pool{len(kernel)}d"
    return x.builder.results(Statement(name, (x, collapsed(kernel)), {"stride": stride, **options}))


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: OnnxNode, x: Tensor) -> Tensor:
    return reduced(x, "amax" if node.kind == "GlobalMaxPool" else "mean", range(2, x.rank), True)
