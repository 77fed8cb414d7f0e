"""Fourier transforms at every kind of size and layout, and what half precision may not round."""

import numpy as np
import pytest
import torch
from support import assert_close, normal, one_line
from support.host_kernels import needs_compiler, run_generated

import cgraph

ALL_KINDS = """graph g(x: f32[N, {n}], z: f32[{n}, N, 2]) -> (a, b, c, d) {{
  a = rfft(x)  b = irfft(z, size(x, 1), 0)  c = fft(z, dim=0, norm="ortho")  d = ifft(z, dim=0)
}}"""
# Common ones; halves that are odd or have a large factor; primes; and sizes beyond shared memory.
SIZES = [256, 320, 400, 510, 512, 882, 960, 1022, 1024, 2048, 4093, 4094, 4096, 10000, 16384]


def check(run, n, rows, tolerance):
    x, z = normal(rows, n), normal(n, rows, 2, seed=1)
    whole = z.astype(float).view(complex)[..., 0]
    expected = [np.fft.rfft(x.astype(float)), np.fft.irfft(whole, n, 0), np.fft.fft(whole, axis=0, norm="ortho")]
    for result, wanted in zip(run(x, z), [*expected, np.fft.ifft(whole, axis=0)], strict=True):
        assert_close(result, wanted[..., None].view(float) if wanted.dtype == complex else wanted, tolerance, f"n={n}")


@needs_compiler
@pytest.mark.parametrize("n", [400, 512, 1022, 4096, 16384])
def test_the_kernel_is_right_on_the_host(n, tmp_path):
    model = cgraph.compile_source(ALL_KINDS.format(n=n), device="cpu")
    check(lambda *inputs: run_generated(model, inputs, tmp_path), n, 11, 2e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["f32", "f64"])
@pytest.mark.parametrize("n", SIZES)
def test_the_kernel_is_right(n, precision):
    model = cgraph.compile_source(ALL_KINDS.format(n=n), device="cuda", precision=precision)
    for rows in (1, 531):
        check(model, n, rows, 2e-6 if precision == "f32" else 1e-13)


def test_a_transform_may_have_a_dynamic_size(device):
    model = cgraph.compile_source(ALL_KINDS.format(n="T"), device=device)
    for n in (1, 2, 5, 64, 1001, 48000):
        check(model, n, 3, 3e-6)


def test_the_first_and_last_bins_are_real(device):
    for n in (16, 74, 15):
        spectra = one_line(f"x: f32[N, {n}]", "rfft(x)", device=device)(normal(50, n))
        ends = spectra[:, [0] if n % 2 else [0, -1], 1]
        assert not ends.any() and not np.signbit(ends).any()


def test_nan_stays_in_its_own_frames(device):
    x = normal(2, 64)
    x[0, 20] = np.nan
    spectra = one_line("x: f32[N, T]", "stft(x, 16, 8, center=false)", device=device)(x)
    assert np.argwhere(np.isnan(spectra).any((1, 3))).tolist() == [[0, 1], [0, 2]]


@pytest.mark.parametrize("precision", ["f16", "bf16"])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
def test_a_spectrum_stays_in_f32_until_a_layer(precision, scale, device):
    """A loud tone over a quiet one: rounding the window, the frames or the powers would lose the quiet bins."""
    source = """graph g(x: f32[N, T]) -> (y) {
      weight window: f32[512]
      z = stft(x, 512, 128, window=window)
      y = log(sum(z * z, -1) + 1e-20)
    }"""
    x = torch.tensor([1.0, 1, -1, -1]).repeat(1, 512)
    x = (x * scale).to(getattr(torch, {"f16": "float16", "bf16": "bfloat16"}[precision]))
    window = torch.kaiser_window(512, True, 10.0)
    model = cgraph.compile_source(source, weights={"window": window}, precision=precision, device=device)
    z = torch.stft(x.double(), 512, 128, window=window.double(), return_complex=True)
    expected = (z.abs() ** 2 + 1e-20).log().numpy()
    above_f32_noise = expected > expected.max() - 26
    errors = np.abs(np.asarray(model(x.float().numpy()), float) - expected)[above_f32_noise]
    assert errors.max() < 0.3 and (expected[above_f32_noise] < expected.max() - 22).any()


def test_a_sample_that_no_window_covers_is_nan(device):
    model = one_line("z: f32[5, T, 2]", "istft(z, 8, 4, window=hann_window(8), center=false)", device=device)
    assert np.flatnonzero(np.isnan(model(normal(5, 3, 2)))).tolist() == [0]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("irfft(x)", "needs a complex tensor"),
        ("rfft(x, 0)", "`n` to be at least 1"),
        ("stft(x, 8, win_length=9)", "at most `n_fft`"),
        ("stft(x, 8, window=hann_window(6))", "`window` of `stft` must have the shape"),
        ("istft(stft(x, 8), 16)", "needs 9 bins"),
        ("istft(stft(x, 8), 8, 9)", "no longer than its window"),
        ("unfold(x, 1, 33, 1)", "does not fit"),
        ("unfold(x, 1, 4, 0)", "`step` to be at least 1"),
        ("rfft(with_lengths(x, n, 1))", "differs from row to row"),
    ],
)
def test_a_mistake_is_named(expression, message):
    with pytest.raises(cgraph.CompileError, match=message):
        one_line("x: f32[N, 32], n: i32[N]", expression)
