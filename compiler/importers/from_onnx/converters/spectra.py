"""ONNX's Fourier transforms and windows. A signal has a last axis of 1 if it is real, and of 2 if it is complex."""

import numpy as np

from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.complexes import Complex
from cgraph.compiler.importers.frames import Patches, columns_to_image
from cgraph.compiler.importers.from_onnx.node import OnnxNode, converts
from cgraph.compiler.importers.from_onnx.tensors import dtype_of
from cgraph.compiler.importers.maths import size_of, sizes_in
from cgraph.compiler.importers.moves import axis_of, cast, cut, permute, squeeze, unsqueeze
from cgraph.compiler.importers.refusals import expect, refusal
from cgraph.compiler.ir.sizes import Size
from cgraph.compiler.ir.types import DType
from cgraph.compiler.ir.work import ARITHMETIC

_HAMMING_ENDS = 4 / 46  # ONNX's, where PyTorch has 0.08
_CORNER_WORK = 16 * ARITHMETIC  # several steps in f64, which NumPy takes before any operation is charged


@converts("DFT")
def fourier(
    node: OnnxNode,
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | int | None = None,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    if isinstance(axis, Tensor):
        dim = size_of(axis, "`axis`")
    else:
        dim = (1 if node.opset < 20 else -2) if axis is None else axis
    dim, n = axis_of(dim, x.rank), size_of(dft_length, "`dft_length`") if dft_length else None
    expect(dim < x.rank - 1, "its `axis` is that of the real and imaginary parts")
    if inverse and onesided:
        expect(x.shape[-1] == 2, "a one-sided inverse needs a complex input")
        return unsqueeze(x.pipe("irfft", n=n, dim=dim), x.rank - 1)
    return _transformed(x, n, dim, bool(inverse), bool(onesided))


@converts("STFT")
def short_time_fourier(
    node: OnnxNode,
    signal: Tensor,
    hop: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    onesided: int = 1,
) -> Tensor:
    if not (given := size_of(length, "`frame_length`") if length else window and window.shape[0]):
        raise refusal("it needs a `window` or a `frame_length`")
    expect(not window or window.shape == (given,), "its `frame_length` is not that of its window")
    signal = unsqueeze(signal, 2) if signal.rank == 2 else signal  # as PyTorch writes it
    step = size_of(hop, "`frame_step`")
    if signal.shape[2] == 1:
        options = {"window": window, "center": False, "onesided": None if onesided else False}
        return permute(squeeze(signal, [2]).pipe("stft", given, step, **options), [0, 2, 1, 3])
    frames = permute(signal.pipe("unfold", 1, given, step), [0, 1, 3, 2])
    return _transformed(frames * unsqueeze(window, 1) if window else frames, None, 2, False, bool(onesided))


def _transformed(x: Tensor, n: Size | None, dim: int, inverse: bool, onesided: bool) -> Tensor:
    """The transform of a real or complex signal, which gives a complex result."""
    expect(x.shape[-1] in (1, 2), f"the last axis of its input must be 1 or 2, found {x}")
    if x.shape[-1] == 1:
        if onesided:
            return squeeze(x, [x.rank - 1]).pipe("rfft", n=n, dim=dim)
        x = Complex.of(squeeze(x, [x.rank - 1])).pairs
    spectrum = x.pipe("ifft" if inverse else "fft", n=n, dim=dim)
    return cut(spectrum, dim, None, spectrum.shape[dim] // 2 + 1) if onesided else spectrum


@converts("HannWindow", "HammingWindow", "BlackmanWindow")
def window(node: OnnxNode, size: Tensor, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    dtype = dtype_of(output_datatype)
    options = {"periodic": bool(periodic), "dtype": None if dtype == DType.F32 else DType.F64}
    name = "blackman_window" if node.kind == "BlackmanWindow" else "hann_window"
    length = size_of(size, "`size`")
    node.builder.require(length, 2, reason="runtimes disagree on a window of one element")
    values = node.builder.call(name, length, **options)
    return cast(values * (1 - _HAMMING_ENDS) + _HAMMING_ENDS if node.kind == "HammingWindow" else values, dtype)


@converts("MelWeightMatrix")
def mel_filters(node: OnnxNode, *inputs: Tensor, output_datatype: int = 1) -> Tensor:
    """Triangles whose corners are evenly spaced on the mel scale, and rounded down to whole bins."""
    numbers = [each.numbers.item() for each in inputs if each.numbers is not None]
    expect(len(numbers) == len(inputs), "its inputs must be constants")
    count, size, rate, *edges = numbers
    expect(count >= 0 and size >= 0 and rate > 0, "its sizes and its rate must be positive")
    node.builder.budget.spend(work=_CORNER_WORK * count)
    low, high = np.log10(1 + np.array(edges) / 700)
    hertz = 700 * (10 ** np.linspace(low, high, count + 2, endpoint=False) - 1)
    corners = node.builder.constant((size + 1) * hertz // rate, DType.F64)
    left, peak, right = (cut(corners, 0, k, k + count) for k in range(3))
    bins = unsqueeze(node.builder.call("arange", size // 2 + 1), 1)
    slopes = bins.pipe("lt", peak).pipe("where", (bins - left) / (peak - left), (right - bins) / (right - peak))
    return cast(bins.pipe("eq", peak).pipe("where", 1, slopes.pipe("relu")), dtype_of(output_datatype))


@converts("Col2Im")
def to_image(
    node: OnnxNode,
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    dilations: tuple[int, ...] = (),
    pads: tuple[int, ...] = (),
    strides: tuple[int, ...] = (),
) -> Tensor:
    kernel = sizes_in(block_shape, "`block_shape`")
    ones, pads = (1,) * len(kernel), pads or (0,) * 2 * len(kernel)
    expect(min(dilations or ones) > 0, "its dilations must be positive")
    columns = kernel, strides or ones, dilations or ones, pads[: len(kernel)], pads[len(kernel) :]
    patches = [Patches(*each) for each in zip(*columns, strict=True)]
    return columns_to_image(x, sizes_in(image_shape, "`image_shape`"), patches)
