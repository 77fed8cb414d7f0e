"""ONNX's `Resize`: as `interpolate` where the two agree, and otherwise an axis at a time."""

from dataclasses import dataclass

import numpy as np

from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.from_onnx.node import OnnxNode, axes_in, converts
from cgraph.compiler.importers.maths import as_integers, in_full_width, size_of, sizes_in
from cgraph.compiler.importers.moves import along, cast, collapsed
from cgraph.compiler.importers.refusals import expect, refusal
from cgraph.compiler.ir.sizes import Size, exact_quotient, product
from cgraph.compiler.ir.types import DType

_CENTRED = ("half_pixel", "pytorch_half_pixel")
_TIE = 1e-6  # how near to a half a position must be to count as one


@dataclass(frozen=True)
class _Axis:
    """How one axis is resized: from `size` elements to `count`. With no `scale`, their ratio is the scale."""

    size: Size
    count: Size
    scale: float | None

    @property
    def whole_scale(self) -> int | None:
        """The scale, if it is a whole number."""
        ratio = exact_quotient(self.count, self.size)
        return ratio if isinstance(ratio, int) and ratio and self.scale in (None, ratio) else None


@converts("Upsample")
def upsample(
    node: OnnxNode,
    x: Tensor,
    scales: Tensor | tuple[float, ...] = (),
    mode: str = "nearest",
    height_scale: float = 1,
    width_scale: float = 1,
) -> Tensor:
    if not isinstance(scales, Tensor):
        scales = node.builder.constant(np.array(scales or (1, 1, height_scale, width_scale)), DType.F32)
    return _resized(x, _axes(x, scales, None, None), mode.replace("bilinear", "linear"), "asymmetric", "simple")


@converts("Resize")
def resize(
    node: OnnxNode,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    antialias: int = 0,
    axes: tuple[int, ...] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    if node.opset < 11:  # its second input was the scales
        return upsample(node, x, roi or (), mode)
    expect(not antialias and keep_aspect_ratio_policy == "stretch", "it cannot antialias or keep an aspect ratio")
    expect(mode != "cubic" or (cubic_coeff_a, exclude_outside) == (-0.75, 0), "it has only PyTorch's cubic kernel")
    return _resized(x, _axes(x, scales, sizes, axes), mode, coordinate_transformation_mode, nearest_mode)


def _axes(x: Tensor, scales: Tensor | None, sizes: Tensor | None, which: tuple[int, ...] | None) -> list[_Axis]:
    """How each axis of `x` is resized, given `sizes` or else `scales` for the axes `which`."""
    axes = [_Axis(size, size, None) for size in x.shape]
    chosen = axes_in(which, x.rank) or range(x.rank)
    if sizes and product(sizes.shape) != 0:
        for axis, count in zip(chosen, sizes_in(sizes, "`sizes`"), strict=True):
            axes[axis] = _Axis(x.shape[axis], count, None)
        return axes
    if not scales or scales.numbers is None:
        raise refusal("its `scales` must be constants")
    for axis, scale in zip(chosen, scales.numbers.tolist(), strict=True):
        scaled = as_integers(cast(x.builder.sizes(x.shape[axis]), DType.F32) * scale, DType.I64)
        expect(scaled.known is not None, f"it cannot scale the dynamic size `{x.shape[axis]}` by {scale:g} exactly")
        axes[axis] = _Axis(x.shape[axis], size_of(scaled, "a size"), scale)
    return axes


def _resized(x: Tensor, axes: list[_Axis], mode: str, coordinates: str, rounding: str) -> Tensor:
    """Resizes by `interpolate` if it can, and otherwise by indexing one axis at a time.

    `coordinates` and `rounding` are ONNX's `coordinate_transformation_mode` and `nearest_mode`.
    """
    known = coordinates in (*_CENTRED, "asymmetric", "align_corners", "tf_half_pixel_for_nn")
    expect(known and mode in ("nearest", "linear", "cubic"), f'it has no mode "{mode}" with "{coordinates}"')
    changed = {k: axis for k, axis in enumerate(axes) if axis.whole_scale != 1}
    expect(mode == "nearest" or x.dtype.is_float or not changed, "runtimes disagree on interpolating integers")
    for axis in changed.values():
        if coordinates == "align_corners" and axis.scale and axis.scale % 1:
            top, bottom = axis.scale.as_integer_ratio()
            rest = axis.size * top - axis.count * bottom
            expect(not isinstance(rest, int) or not rest, "runtimes disagree on aligning a size that is not whole")
            x.builder.require(rest, 0, 0)
        if coordinates == "pytorch_half_pixel" and not isinstance(axis.count, int) and not axis.whole_scale:
            x.builder.require(axis.count, 2)  # a single element is taken from the corner
    if changed and min(changed) >= 2 and (result := _interpolated(x, axes[2:], mode, coordinates, rounding)):
        return result
    expect(mode != "cubic" or not changed, "it is cubic only over the last two of four axes, as in PyTorch")
    for k, axis in changed.items():
        places, last = _places(x, axis, coordinates), x.builder.sizes(axis.size - 1)
        if mode == "nearest":
            nearest = cast(_rounded(places, axis, rounding), DType.I64)
            x = x.pipe("index_select", k, nearest.pipe("clamp", 0, last))
            continue
        places = places.pipe("clamp", 0, cast(last, DType.F32))
        below = cast(places, DType.I64)
        low, high = (x.pipe("index_select", k, each) for each in (below, (below + 1).pipe("minimum", last)))
        x = _between(low, high, along(places - places.pipe("floor"), k, x.rank))
    return x


@in_full_width
def _between(low: Tensor, high: Tensor, share: Tensor) -> Tensor:
    return low + (high - low) * cast(share, low.dtype)


def _interpolated(x: Tensor, axes: list[_Axis], mode: str, coordinates: str, rounding: str) -> Tensor | None:
    """The resizing of the spatial `axes` as a call of `interpolate`, or `None` if that may give another result."""
    factors = [axis.whole_scale or axis.scale for axis in axes]
    if mode == "nearest":
        floors = coordinates == "asymmetric" and rounding in ("floor", "simple")
        repeats = floors or (coordinates in _CENTRED and rounding.startswith("round"))
        whole = x.dtype.is_float and all(axis.whole_scale for axis in axes)
        return x.pipe("interpolate", scale_factor=collapsed(factors)) if repeats and whole else None
    name = {("linear", 1): "linear", ("linear", 2): "bilinear", ("linear", 3): "trilinear", ("cubic", 2): "bicubic"}
    if (mode, len(axes)) not in name or coordinates not in (*_CENTRED, "align_corners"):
        return None
    if coordinates == "pytorch_half_pixel" and any(axis.count == 1 != axis.size for axis in axes):
        return None
    options = {"mode": name[mode, len(axes)], "align_corners": coordinates == "align_corners" or None}
    if None in factors:
        return x.pipe("interpolate", size=collapsed([axis.count for axis in axes]), **options)
    # PyTorch leaves an axis alone if a factor just over 1 adds no element, and it multiplies sizes in f64.
    if any(1 < (axis.scale or 1) < 2 and not isinstance(axis.size, int) for axis in axes):
        return None
    result = x.pipe("interpolate", scale_factor=collapsed(factors), **options)
    agrees = all(
        size == axis.count and (size != axis.size or axis.whole_scale) for size, axis in zip(result.shape[2:], axes)
    )
    return result if agrees else None


def _places(x: Tensor, axis: _Axis, coordinates: str) -> Tensor:
    """The position in the input of each element of a resized axis.

    It is worked out in f32 and in ONNX Runtime's order of operations, since rounding decides the ties.
    """
    positions = cast(x.builder.call("arange", axis.count), DType.F32)
    size, count = (cast(x.builder.sizes(each), DType.F32) for each in (axis.size, axis.count))
    scale = axis.scale or count / size
    if coordinates == "align_corners":
        return positions * (size - 1) / (count - 1).pipe("maximum", 1)
    if coordinates == "asymmetric" or (coordinates == "pytorch_half_pixel" and axis.count == 1):
        return positions / scale
    centres = (positions + 0.5) / scale
    return centres if coordinates == "tf_half_pixel_for_nn" else centres - 0.5


def _rounded(places: Tensor, axis: _Axis, rounding: str) -> Tensor:
    if rounding == "simple":  # before opset 11
        rounding = "ceil" if axis.scale and axis.scale < 1 else "floor"
    expect(rounding in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"), f'it cannot round as "{rounding}"')
    if rounding in ("floor", "ceil"):
        return places.pipe(rounding)
    below = places.pipe("floor")
    return below + (places - below).pipe("gt", 0.5 + (_TIE if rounding == "round_prefer_floor" else -_TIE))
