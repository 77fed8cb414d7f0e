"""Builds layers from their weights, with PyTorch's meaning. Both importers use these.

Throughout, `title` is the name that a layer takes if its weights do not decide it.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.frames import Patches, image_to_columns
from cgraph.compiler.importers.maths import in_full_width, scaled
from cgraph.compiler.importers.moves import along, cast, collapsed, fitted, reshape, split, transpose
from cgraph.compiler.importers.refusals import expect
from cgraph.compiler.ir.sizes import Size, product


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, title: str) -> Tensor:
    """A `linear` layer, or a `matmul` if the weight is not a matrix of a fixed, nonzero size."""
    if weight.rank != 2 or not all(isinstance(size, int) and size for size in weight.shape):
        product = x.pipe("matmul", transpose(weight, -1, -2) if weight.rank > 1 else weight)
        return product + bias if bias else product
    if bias and bias.shape != weight.shape[:1]:
        return linear(x, weight, None, title) + bias
    weights = {"weight": weight, "bias": bias}
    return x.builder.layer("linear", title, weights, fitted(x, -1, weight.shape[1]), weight.shape[0])[0]


def scaled_linear(x: Tensor, weight: Tensor, bias: Tensor | None, alpha: float, beta: float, title: str) -> Tensor:
    """Computes `alpha * linear(x, weight) + beta * bias`, as a GEMM does."""

    @in_full_width
    def with_factors(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        bias = scaled(bias, beta) if bias else None
        if abs(alpha) <= 1:
            return linear(x, scaled(weight, alpha), bias, title)
        product = linear(x, weight, None, title) * alpha  # grown weights might not fit the option `precision`
        return product + bias if bias else product

    bias = bias if beta else None
    return linear(x, weight, bias, title) if alpha == 1 and (beta == 1 or not bias) else with_factors(x, weight, bias)


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    title: str,
    transposed: bool,
    groups: Size,
    invented: bool = False,
    /,
    **per_axis: Sequence[Any],
) -> Tensor:
    """A convolution, transposed or not, over 1 to 3 axes.

    `per_axis` has the stride, padding and so on. One that is `invented` to stand for another operator may not use TF32.
    """
    expect(3 <= weight.rank == x.rank <= 5, f"only 1 to 3 axes can be convolved, found {x} and the filters {weight}")
    first, second, *kernel = weight.shape
    channels, out = (first, second * groups) if transposed else (second * groups, first)
    operation = f"conv_transpose{len(kernel)}d" if transposed else f"conv{len(kernel)}d"
    for name, values in per_axis.items():
        expect(len(values) == len(kernel), f"its {name} needs {len(kernel)} values, found {len(values)}")
    if not (isinstance(groups, int) or transposed):
        return _by_groups(x, weight, bias, groups, **per_axis)
    keywords = {name: collapsed(values) for name, values in per_axis.items()}
    if invented:
        keywords["allow_tf32"] = False
    x = fitted(x, 1, channels)
    weights = {"weight": weight, "bias": bias}
    return x.builder.layer(operation, title, weights, x, out, collapsed(kernel), **keywords, groups=groups)[0]


def _by_groups(x: Tensor, weight: Tensor, bias: Tensor | None, groups: Size, **per_axis: Sequence[Any]) -> Tensor:
    """A convolution as a matrix product for each group. It needs no fixed number of them, as a layer does."""
    out, _, *kernel = weight.shape
    expect(all(isinstance(each, Size) for each in per_axis["padding"]), "with dynamic `groups`, it needs plain padding")
    geometry = zip(kernel, per_axis["stride"], per_axis["dilation"], per_axis["padding"], per_axis["padding"])
    axes = [Patches(*each) for each in geometry]
    columns, depth = image_to_columns(x, axes), product(weight.shape[1:])
    grouped = reshape(columns, (x.shape[0], groups, depth, columns.shape[2]))
    result = reshape(weight, (groups, out // groups, depth)).pipe("matmul", grouped)
    result = reshape(result, (x.shape[0], out, *map(Patches.positions, axes, x.shape[2:])))
    return result + along(bias, 1, x.rank) if bias else result


def norm(
    operation: str, x: Tensor, title: str, tensors: dict[str, Tensor | None], *arguments: Any, **keywords: Any
) -> Tensor:
    """A normalisation layer, whose result has the type of `x`.

    `tensors` has the `weight` and `bias`, either of which may be `None`, and any statistics.
    """
    weight, bias = tensors["weight"], tensors["bias"]
    by_channel = operation != "layer_norm"
    if bias and not weight:  # the layer would own both or neither
        result = norm(operation, x, title, tensors | {"bias": None}, *arguments, **keywords)
        return cast(result + (along(bias, 1, x.rank) if by_channel else bias), x.dtype)
    if known := next(filter(None, tensors.values()), None):
        for axis, size in enumerate(known.shape, 1 if by_channel else -known.rank):
            x = fitted(x, axis, size)
    keywords["affine" if by_channel else "elementwise_affine"] = weight is not None
    weights = tensors if weight else {name: each for name, each in tensors.items() if each}
    return cast(x.builder.layer(operation, title, weights, x, *arguments, **keywords)[0], x.dtype)


def recurrent_step(
    kind: str, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], biases: Sequence[Tensor], title: str
) -> list[Tensor]:
    """The states after one step of an `lstm`, a `gru`, or an `rnn` whose nonlinearity is `kind`, in plain operations.

    The `weights`, and any `biases`, are that of the input and then that of the state.
    """
    h, hidden = states[0], states[0].shape[-1]
    ih, hh = (
        linear(*each, f"{title}.{name}") for each, name in zip(zip_longest((x, h), weights, biases), ("ih", "hh"))
    )
    if kind == "lstm":
        i, f, g, o = split(ih + hh, x.rank - 1, [hidden] * 4)
        c = f.pipe("sigmoid") * states[1] + i.pipe("sigmoid") * g.pipe("tanh")
        return [o.pipe("sigmoid") * c.pipe("tanh"), c]
    if kind == "gru":
        (r, z, n), (hr, hz, hn) = (split(each, x.rank - 1, [hidden] * 3) for each in (ih, hh))
        n = (n + (r + hr).pipe("sigmoid") * hn).pipe("tanh")
        return [n + (z + hz).pipe("sigmoid") * (h - n)]
    return [(ih + hh).pipe(kind)]


def initial_state(state: Tensor | None) -> Tensor | None:
    """The state, or `None` if it is all zeros: exporters spell out the zeros that a layer starts from anyway."""
    return None if state is None or state.fill == 0 else state
