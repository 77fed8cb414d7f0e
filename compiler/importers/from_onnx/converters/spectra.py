"""ONNX's Fourier transforms."""

import numpy as np

from cgraph.compiler.importers import layers
from cgraph.compiler.importers.budget import HELD
from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.from_onnx.node import OnnxNode, converts
from cgraph.compiler.importers.maths import size_of
from cgraph.compiler.importers.moves import permute, reshape
from cgraph.compiler.importers.refusals import expect, refusal
from cgraph.compiler.ir.sizes import Size
from cgraph.compiler.ir.work import ARITHMETIC


@converts("STFT")
def short_time_fourier(
    node: OnnxNode,
    signal: Tensor,
    hop: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    onesided: int = 1,
) -> Tensor:
    """An STFT, as a convolution by the Fourier basis, so that it runs on a convolution's kernels."""
    if window:
        count: Size | None = window.shape[0]
    else:
        count = size_of(length, "`frame_length`") if length else None
    if not isinstance(count, int) or count < 1 or signal.shape[2:] not in ((), (1,)):
        raise refusal("it needs a real signal and frames of a fixed length")
    expect(not length or size_of(length, "`frame_length`") == count, "its `frame_length` is not that of its window")
    bins = count // 2 + 1 if onesided else count
    node.builder.budget.spend(work=(ARITHMETIC + HELD) * 2 * bins * count)
    angles = -2 * np.pi * (np.outer(np.arange(bins), np.arange(count)) % count) / count
    basis = np.stack([np.cos(angles), np.sin(angles)], 1).reshape(-1, 1, count).astype(signal.dtype.numpy)
    filters = node.builder.constant(basis, signal.dtype)
    samples = reshape(signal, (signal.shape[0], 1, signal.shape[1]))
    stride = [size_of(hop, "`frame_step`")]
    if window:
        filters = filters * window
    spectra = layers.convolution(samples, filters, None, node.title, False, 1, True, stride=stride)
    frames = permute(spectra, [0, 2, 1])
    return reshape(frames, (*frames.shape[:2], bins, 2))
