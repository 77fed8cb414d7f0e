"""Fourier transforms, and the windows that go with them. A complex tensor is a real one with a last axis of 2."""

import functools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.graph import Arrays, Builder, Value
from cgraph.compiler.ir.sizes import Shape, Size, fixed, is_ragged, maximum, minimum, nonnegative
from cgraph.compiler.ir.traits import TakesEpilogue
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import Array, DType, TensorType, TypeName
from cgraph.compiler.kernels.fourier import Transform, fourier_kernel
from cgraph.compiler.lowering.context import Lowerable, LoweringContext, alone
from cgraph.compiler.ops.call import Call
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.filling import full
from cgraph.compiler.ops.frames import OverlapAdd, Unfold, expect_same_in_every_row
from cgraph.compiler.ops.indexing import Arange, as_tensor
from cgraph.compiler.ops.padding import Pad, pad_axis
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.registry import operation
from cgraph.compiler.ops.shape import Slice, permuted, reshaped
from cgraph.grammar.diagnostics import Code
from cgraph.grammar.frozen import frozen

Norm = Literal["backward", "ortho", "forward"]

_LEAST_ENVELOPE = 1e-11  # PyTorch's
_COSINE_SUMS = {"hann_window": (0.5, -0.5), "hamming_window": (0.54, -0.46), "blackman_window": (0.42, -0.5, 0.08)}


@frozen
class Fourier(Lowerable, TakesEpilogue):
    """A transform of `n` points along `dim`. Its `kind` is "rfft", "irfft", "fft" or "ifft".

    The input has just the samples or the bins that it reads.
    """

    kind: str
    input: Value
    n: Size
    dim: int
    norm: Norm = "backward"

    effect = Effect.MAGNIFIES  # rounding a loud sample drowns the quiet bins

    @property
    def name(self) -> str:
        return self.kind

    @property
    def takes_prologue(self) -> bool:
        return True

    @property
    def transform(self) -> Transform:
        inverse = self.kind.startswith("i")
        power = 0.5 if self.norm == "ortho" else int(inverse == (self.norm == "backward"))
        return Transform(self.dim, self.n, "r" in self.kind, inverse, power)

    @property
    def rank(self) -> int:
        """How many axes it has in PyTorch, where a complex number is one element."""
        return self.input.rank if self.kind == "rfft" else self.input.rank - 1

    def arguments(self) -> dict[str, object]:
        return {name: value for name, value in super().arguments().items() if name != "kind"}

    def infer(self, builder: Builder) -> TensorType:
        expect_same_in_every_row(builder, self.kind, n=self.n)
        shape = with_item(
            self.input.shape[: self.rank], self.dim, self.transform.bins if self.kind == "rfft" else self.n
        )
        return TensorType(self.input.dtype, shape if self.kind == "irfft" else (*shape, 2))

    def leaves_alone(self, axis: int) -> bool:
        return axis != self.dim and axis < self.rank

    def numpy_work(self, results: Sequence[Shape]) -> int:
        return super().numpy_work(results) * fixed(self.n).bit_length()

    def compute(self, arrays: Arrays) -> Array:
        input = arrays[self.input]
        if self.kind != "rfft":
            input = np.ascontiguousarray(input).view(np.result_type(input, np.complex64))[..., 0]
        result: Array = getattr(np.fft, self.kind)(input, fixed(self.n), self.dim, self.norm)
        return result if self.kind == "irfft" else result[..., None].view(result.real.dtype)

    def lower(self, context: LoweringContext) -> None:
        view = context.views[self.input]
        order = (*(axis for axis in view.order if self.leaves_alone(axis)), self.dim, self.rank)
        output = context.allocate(context.wanted_order or order[: context.result.rank])
        context.add_kernel(alone(fourier_kernel(self.kind, self.transform, view, output, context.epilogue)))


@operation("Spectra", "rfft", "irfft", "fft", "ifft")
def fourier(call: Call, input: Value, n: Size | None = None, dim: int = -1, norm: Norm | None = None) -> Value:
    """As in `torch.fft`. Only `rfft` takes a real tensor. `dim` does not count a complex one's last axis."""
    call.expect_float(input)
    if call.name != "rfft":
        input = _complex(call, input, 1)
    axis = call.axis(dim, input.rank if call.name == "rfft" else input.rank - 1)
    if n is None:
        n = 2 * (input.shape[axis] - 1) if call.name == "irfft" else input.shape[axis]
    return _transformed(call, call.name, input, n, axis, norm or "backward")


def _transformed(builder: Builder, kind: str, input: Value, n: Size, axis: int, norm: Norm) -> Value:
    """Emits a transform, after cutting the axis or padding it with zeros to the size that the transform reads."""
    expect_same_in_every_row(builder, kind, n=n)
    wanted = n // 2 + 1 if kind == "irfft" else n
    missing = wanted - input.shape[axis]
    if missing != 0 and nonnegative(-missing):
        input = builder.emit(Slice(input, axis, stop=wanted))
    else:
        input = pad_axis(builder, input, axis, 0, missing)
    return builder.emit(Fourier(kind, reshaped(builder, input, with_item(input.shape, axis, wanted)), n, axis, norm))


def _complex(call: Call, input: Value, rank: int) -> Value:
    """Checks that the input is a complex tensor of at least this rank."""
    fits = input.rank > rank and (input.shape[-1] == 2 or not isinstance(input.shape[-1], int))
    complaint = f"needs a complex tensor, of rank {rank + 1} or more with a last axis of 2, found {input.type}"
    call.expect(fits, complaint, "join the real and imaginary parts with `stack([re, im], -1)`", Code.SHAPE, "input")
    call.require_equal(input.shape[-1], 2, f"`{call.name}` {complaint}")
    return reshaped(call, input, (*input.shape[:-1], 2))


@operation("Spectra")
def stft(
    call: Call,
    input: Value,
    n_fft: Size,
    hop_length: Size | None = None,
    win_length: Size | None = None,
    window: Value | None = None,
    center: bool = True,
    pad_mode: Literal["constant", "reflect", "replicate", "circular"] = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
) -> Value:
    """The short-time Fourier transform of `[..., samples]`, as `[..., bins, frames, 2]`."""
    call.expect_float(input)
    call.expect_rank(input, 1, None, "[..., samples]")
    hop, window = _framing(call, input, n_fft, hop_length, win_length, window)
    if center and n_fft != 1:
        input = call.emit(Pad(input, (n_fft // 2, n_fft // 2), pad_mode, 0.0))
    time = input.rank - 1
    frames = call.emit(Unfold(input, time, n_fft, hop))
    frames = apply(call, "mul", frames, window) if window else frames
    if onesided is False:
        frames = pad_axis(call, reshaped(call, frames, (*frames.shape, 1)), time + 2, 0, 1)
    kind = "fft" if onesided is False else "rfft"
    spectra = _transformed(call, kind, frames, n_fft, time + 1, "ortho" if normalized else "backward")
    return permuted(call, spectra, (*range(time), time + 1, time, time + 2))


@operation("Spectra")
def istft(
    call: Call,
    input: Value,
    n_fft: Size,
    hop_length: Size | None = None,
    win_length: Size | None = None,
    window: Value | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Size | None = None,
    return_complex: Literal[False] = False,
) -> Value:
    """The inverse of `stft`. A sample that the windows leave out, which PyTorch refuses, is NaN."""
    call.expect_float(input)
    input = _complex(call, input, 2)
    hop, window = _framing(call, input, n_fft, hop_length, win_length, window)
    time = input.rank - 3
    bins, count = input.shape[time : time + 2]
    wanted = n_fft if onesided is False or (onesided is None and bins == n_fft) else n_fft // 2 + 1
    call.require_equal(bins, wanted, f"`istft` needs {wanted} bins on axis {time} of {input.type}", input)
    call.require_at_least(count, 1, f"`istft` needs a frame on axis {time + 1} of {input.type}")
    call.require_at_least(win_length or n_fft, hop, "`istft` needs a `hop_length` no longer than its window")
    start = n_fft // 2 if center else 0
    call.expect(isinstance(start, int), "needs a fixed `n_fft` with `center`", code=Code.SYMBOLIC, argument="n_fft")
    covered = (count - 1) * hop + n_fft - start
    length = covered - start if length is None else length

    def overlapped(frames: Value) -> Value:
        return call.emit(OverlapAdd(frames, time, hop, minimum(length, covered), fixed(start)))

    spectra = permuted(call, input, (*range(time), time + 1, time, time + 2))
    frames = _transformed(call, "irfft", spectra, n_fft, time + 1, "ortho" if normalized else "backward")
    window = window or full(call, (n_fft,), 1.0, dtype=input.dtype)
    # Nothing equals NaN. So this is the squared window in every frame, and has the frames' lengths and streams.
    squares = apply(call, "where", apply(call, "ne", frames, math.nan), apply(call, "mul", window, window), 0)
    envelope = overlapped(squares)
    envelope = apply(call, "where", apply(call, "lt", envelope, _LEAST_ENVELOPE), math.nan, envelope)
    signal = apply(call, "div", overlapped(apply(call, "mul", frames, window)), envelope)
    signal = pad_axis(call, signal, time, 0, maximum(length - covered, 0))
    return reshaped(call, signal, (*signal.shape[:-1], length))


def _framing(
    call: Call, input: Value, n_fft: Size, hop_length: Size | None, win_length: Size | None, window: Value | None
) -> tuple[Size, Value | None]:
    """Checks the arguments that `stft` and `istft` share. Gives the hop, and any window padded to `n_fft`."""
    hop = n_fft // 4 if hop_length is None else hop_length
    width = n_fft if win_length is None else win_length
    expect_same_in_every_row(call, call.name, n_fft=n_fft, hop_length=hop, win_length=width)
    call.require_at_least(n_fft, width, f"`{call.name}` needs a `win_length` of at most `n_fft`, found {width}")
    if window is None and width == n_fft:
        return hop, None
    window = window or full(call, (width,), 1.0, dtype=input.dtype)
    call.require_shape(window, (width,), f"the `window` of `{call.name}`")
    before = (n_fft - width) // 2
    window = converted(call, reshaped(call, window, (width,)), input.dtype, lazy=True)
    return hop, pad_axis(call, window, 0, before, n_fft - width - before, 0.0)


@operation("Spectra", *_COSINE_SUMS)
def cosine_window(
    call: Call, window_length: Size, periodic: bool = True, *, dtype: DType | TypeName | None = None
) -> Value:
    """A window for `stft`. One that is not `periodic` is symmetric."""
    result_type = DType(dtype or call.default_float)
    call.expect(result_type.is_float, f"gives floats, not `{dtype}`", code=Code.DTYPE, argument="dtype")
    call.expect(not is_ragged(window_length), "cannot have a length that differs from row to row", code=Code.LENGTHS)
    period = as_tensor(call, maximum(window_length if periodic else window_length - 1, 1), DType.I64, {})
    turns = apply(call, "div", converted(call, call.emit(Arange(window_length)), DType.F64), period)
    if not nonnegative(window_length - 2):  # as in PyTorch, a single element is the middle of a window
        turns = apply(call, "where", apply(call, "eq", full(call, (), window_length), 1), 0.5, turns)
    mean, *amplitudes = _COSINE_SUMS[call.name]
    waves = (
        apply(call, "mul", apply(call, "cos", apply(call, "mul", turns, 2 * math.pi * k)), amplitude)
        for k, amplitude in enumerate(amplitudes, 1)
    )
    total = functools.reduce(functools.partial(apply, call, "add"), waves)
    return converted(call, apply(call, "add", total, mean), result_type, lazy=True)
