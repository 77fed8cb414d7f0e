"""ATen's Fourier transforms and windows, and the operators that make a complex tensor or take one apart.

PyTorch's rules for `stft` and `istft` branch on sizes, so operators of our own stand in for them.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.complexes import Complex
from cgraph.compiler.importers.from_torch.complexes import converts_complex
from cgraph.compiler.importers.from_torch.node import AtenNode, converts
from cgraph.compiler.importers.from_torch.opaque import STAND_INS
from cgraph.compiler.importers.from_torch.shape_rules import define
from cgraph.compiler.importers.moves import cast
from cgraph.compiler.importers.refusals import expect
from cgraph.compiler.ir.sizes import Size
from cgraph.compiler.ir.types import DType

_FRAMING = "Tensor x, SymInt n_fft, SymInt hop, SymInt width, Tensor? window, bool center, bool normalized"
_COSINE_SUMS = "hann_window", "hamming_window", "blackman_window"
_NORMS = "backward", "ortho", "forward"  # by ATen's number for how a forward transform is scaled


def _spectra_type(x: Any, n_fft: Any, hop: Any, width: Any, window: Any, center: bool, *rest: Any) -> Any:
    """The shape rule of `cgraph::to_spectra`. The bins are innermost in memory, as in PyTorch."""
    *_, onesided = rest
    frames = (x.shape[-1] + (n_fft // 2 * 2 if center else 0) - n_fft) // hop + 1
    dtype = torch.promote_types(x.dtype, x.dtype if window is None else window.dtype).to_complex()
    return x.new_empty(*x.shape[:-1], frames, n_fft // 2 + 1 if onesided else n_fft, dtype=dtype).transpose(-1, -2)


def _signal_type(x: Any, n_fft: Any, hop: Any, width: Any, window: Any, center: bool, *rest: Any) -> Any:
    *_, length = rest
    whole = (x.shape[-1] - 1) * hop + n_fft - (n_fft // 2 * 2 if center else 0)
    return x.new_empty(*x.shape[:-2], whole if length is None else length, dtype=x.dtype.to_real())


def _framing(n_fft: Any, hop_length: Any, win_length: Any, window: Any) -> tuple[Any, ...]:
    return n_fft, n_fft // 4 if hop_length is None else hop_length, n_fft if win_length is None else win_length, window


def _stft(
    input: Any,
    n_fft: Any,
    hop_length: Any = None,
    win_length: Any = None,
    window: Any = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    """Stands in for `torch.stft`. The transform is linear, so a complex signal or window is taken a part at a time."""
    n_fft, hop, width, window = _framing(n_fft, hop_length, win_length, window)
    is_complex = input.is_complex() or (window is not None and window.is_complex())
    if align_to_window:
        input = torch.nn.functional.pad(input[None], [(n_fft - width) // 2] * 2)[0]

    def transformed(x: Any, window: Any) -> Any:
        if x.is_complex():
            return transformed(x.real, window) + 1j * transformed(x.imag, window)
        if window is not None and window.is_complex():
            return transformed(x, window.real) + 1j * transformed(x, window.imag)
        half = not is_complex if onesided is None else onesided
        return torch.ops.cgraph.to_spectra(x, n_fft, hop, width, window, center, normalized, pad_mode, half)

    spectra = transformed(input, window)
    return spectra if (is_complex if return_complex is None else return_complex) else torch.view_as_real(spectra)


def _plain_stft(input: Any, *arguments: Any, **keywords: Any) -> Any:
    """Stands in for ATen's `stft`, whose first form has no `center` and no `pad_mode`."""
    if "center" in keywords or any(isinstance(each, str) for each in (*arguments, *keywords.values())):
        return _stft(input, *arguments, **keywords)
    names = "n_fft", "hop_length", "win_length", "window", "normalized", "onesided", "return_complex", "align_to_window"
    return _stft(input, center=False, **dict(zip(names, arguments)), **keywords)


def _istft(
    input: Any,
    n_fft: Any,
    hop_length: Any = None,
    win_length: Any = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    """Stands in for `torch.istft`. Each part of a complex signal comes from the symmetric part of a spectrum."""

    def signal(spectra: Any) -> Any:
        framing = _framing(n_fft, hop_length, win_length, window)
        return torch.ops.cgraph.to_signal(spectra, *framing, center, normalized, length)

    if not return_complex:
        return signal(input)
    mirrored = torch.cat([input[..., :1, :], input[..., 1:, :].flip(-2)], -2).conj()
    return torch.complex(signal((input + mirrored) / 2), signal((input - mirrored) / 2j))


def _window(name: str, window_length: Any, *arguments: Any, **keywords: Any) -> Any:
    """Stands in for the window function `name`, which would freeze a dynamic length."""
    if isinstance(window_length, int):
        return getattr(torch, name)(window_length, *arguments, **keywords)
    given = dict(zip(("periodic", "alpha", "beta"), arguments)) | keywords
    factors = [given.pop(key) for key in ("alpha", "beta") if key in given]
    periodic = given.pop("periodic", True)
    return torch.ops.cgraph.window(torch.empty(window_length, **given), name, periodic, factors)


define(
    "window(Tensor like, str name, bool periodic, float[] factors) -> Tensor", lambda like, *_: torch.empty_like(like)
)
STAND_INS.update({getattr(torch, name): functools.partial(_window, name) for name in _COSINE_SUMS})
define(f"to_spectra({_FRAMING}, str pad_mode, bool onesided) -> Tensor", _spectra_type)
define(f"to_signal({_FRAMING}, SymInt? length) -> Tensor", _signal_type)
STAND_INS.update({torch.stft: _stft, torch.Tensor.stft: _stft, torch._VF.stft: _plain_stft})
STAND_INS.update({torch.istft: _istft, torch.Tensor.istft: _istft})


def _keywords(n_fft: Size, hop: Size, width: Size, window: Tensor | None, center: bool, normalized: bool) -> Any:
    return {
        "win_length": None if width == n_fft else width,
        "window": window,
        "center": center,
        "normalized": normalized,
    }


@converts_complex("to_spectra")
def stft(node: AtenNode, x: Tensor, *arguments: Any) -> Complex:
    *framing, pad_mode, onesided = arguments
    options = _keywords(*framing) | {"pad_mode": pad_mode, "onesided": None if onesided else False}
    return Complex(cast(x, node.dtype).pipe("stft", *framing[:2], **options))


@converts_complex("to_signal")
def istft(node: AtenNode, x: Complex, *arguments: Any) -> Tensor:
    *framing, length = arguments
    expect(not isinstance(framing[3], Complex), "its window is complex", "use a real window")
    return x.pairs.pipe("istft", *framing[:2], **_keywords(*framing), length=length)


@converts_complex("fft_rfft", "fft_irfft", "fft_fft", "fft_ifft")
def transform(node: AtenNode, x: Tensor | Complex, n: Size | None = None, dim: int = -1, norm: Any = None) -> Any:
    kind = node.kind.removeprefix("fft_")
    x = x if isinstance(x, Complex) else cast(x, node.dtype)
    return _transformed(kind, x, n, dim, None if norm == "backward" else norm)


@converts_complex("_fft_r2c", "_fft_c2c", "_fft_c2r")
def transform_axes(node: AtenNode, x: Any, dims: Sequence[int], scaling: int, last: Any) -> Any:
    """What the transforms over several axes decompose into. The last of `dims` is the one that is real."""
    forward, backward = _NORMS[scaling], _NORMS[2 - scaling]
    if node.kind == "_fft_r2c" and last:
        x, dims = _transformed("rfft", x, None, dims[-1], forward), dims[:-1]
    inverse = node.kind == "_fft_c2r" or (node.kind == "_fft_c2c" and not last)
    for dim in dims[:-1] if node.kind == "_fft_c2r" else dims:
        x = _transformed("ifft" if inverse else "fft", x, None, dim, backward if inverse else forward)
    return _transformed("irfft", x, last, dims[-1], backward) if node.kind == "_fft_c2r" else x


def _transformed(kind: str, x: Tensor | Complex, n: Size | None, dim: int, norm: str | None) -> Tensor | Complex:
    if kind != "rfft" and isinstance(x, Tensor):
        x = Complex.of(x)
    result = (x.pairs if isinstance(x, Complex) else x).pipe(kind, n=n, dim=dim, norm=norm)
    return result if kind == "irfft" else Complex(result)


@converts(*_COSINE_SUMS)
def window(node: AtenNode, length: Size, periodic: bool = True, *factors: float, dtype: object = None) -> Tensor:
    """A window that is a sum of cosines. Hamming's may be given its own two `factors`."""
    options = {"periodic": periodic, "dtype": None if node.dtype == DType.F32 else node.dtype}
    if not factors:
        return node.builder.call(node.kind, length, **options)
    alpha, beta = (*factors, 0.46)[:2]
    cosines = node.builder.call("hann_window", length, **options) * (2 * beta) + (alpha - beta)
    return node.builder.sizes(length).pipe("eq", 1).pipe("where", 1, cosines)


@converts("window")
def dynamic_window(node: AtenNode, like: Tensor, name: str, periodic: bool, factors: Sequence[float]) -> Tensor:
    return window(replace(node, kind=name), like.shape[0], periodic, *factors)


@converts("bartlett_window", "kaiser_window")
def other_window(node: AtenNode, length: Size, *arguments: Any, dtype: object = None) -> Tensor:
    expect(isinstance(length, int), "its length is dynamic", "keep the window in a buffer")
    values = getattr(torch, node.kind)(length, *arguments, dtype=torch.float64, device="cpu")
    return node.builder.constant(values.numpy(), node.dtype, node.kind)


@converts("fft_fftfreq", "fft_rfftfreq")
def frequencies(node: AtenNode, n: Size, d: float = 1.0, dtype: object = None) -> Tensor:
    """The frequency of each bin. In a whole spectrum, those of the second half are negative."""
    bins = node.builder.call("arange", node.shape[0])
    if node.kind == "fft_fftfreq":
        bins = (bins * 2).pipe("lt", n).pipe("where", bins, bins - n)
    return cast(bins, DType.F64) / (cast(node.builder.sizes(n), DType.F64) * d)


@converts_complex("view_as_complex")
def view_as_complex(node: AtenNode, pairs: Tensor) -> Complex:
    return Complex(pairs)


@converts_complex("view_as_real")
def view_as_real(node: AtenNode, x: Complex) -> Tensor:
    return x.pairs


@converts_complex("complex", "polar")
def joined(node: AtenNode, first: Tensor, second: Tensor) -> Complex:
    return Complex.of(first, second) if node.kind == "complex" else Complex.polar(first, second)


@converts("angle")
def angle(node: AtenNode, x: Tensor) -> Tensor:
    x = cast(x, node.dtype)
    return x.pipe("eq", x).pipe("where", cast(x.pipe("lt", 0), node.dtype) * math.pi, x)
