"""Random calls of the operations on frames and spectra."""

import warnings

import torch
import torch.nn.functional as F

from support.case_drawing import Case, Free, generates, written

# Powers of two, mixed radices, odd sizes, the largest butterfly, and primes beyond it.
SIZES = [1, 2, 3, 4, 6, 7, 8, 12, 16, 20, 31, 34, 37, 45, 64, 74]


def _complex(tensor):
    return torch.view_as_complex(tensor.contiguous())


@generates("unfold")
def unfold(d, name):
    shape = d.operand(d.shape())
    axis = d.axis(shape)
    size, step = d.randint(1, max(shape[axis], 1)), d.randint(1, 4)
    return Case(f"unfold(a, {axis}, {size}, {step})", [shape], lambda a: a.unfold(axis, size, step))


@generates("overlap_add")
def overlap_add(d, name):
    shape = d.operand([*d.shape(1, 3), d.choice([d.size(), 8, 16])])
    axis, step, start = d.axis(shape[:-1]), d.choice([1, 2, 3, 8]), d.choice([0, 0, 1, 8])
    whole = (shape[:-1][axis] - 1) * step + shape[-1]
    length = d.choice([*[None] * (whole >= start), d.randint(1, 20), 16])

    def reference(a):
        sizes = [*a.shape[:-1]]
        sizes[axis] = whole
        total = torch.ops.aten.unfold_backward(a, sizes, axis % len(sizes), a.shape[-1], step).movedim(axis, -1)
        return F.pad(total, [0, start + (length or 0)])[..., start : start + (length or whole - start)].movedim(
            -1, axis
        )

    return Case(written(name, "a", dimension=axis, step=step, length=length, start=start), [shape], reference)


@generates("rfft", "irfft", "fft", "ifft")
def fourier(d, name):
    shape = d.shape(1, 3)
    size = d.choice(SIZES[name == "irfft" :])
    shape[axis := d.axis(shape)] = Free(size) if d.random() < 0.25 else size
    shape = d.operand(shape) if name == "rfft" else [*shape, 2]
    options = {"n": d.choice([None, None, d.choice(SIZES)]), "dim": axis}
    options["norm"] = d.choice([None, "backward", "ortho", "forward"])

    def reference(a):
        result = getattr(torch.fft, name)(a if name == "rfft" else _complex(a), **options)
        return result if name == "irfft" else torch.view_as_real(result)

    return Case(written(name, "a", **options), [shape], reference)


def _framing(d):
    n_fft = d.choice([4, 7, 8, 16, 20, 32])
    width = d.choice([n_fft, d.randint(3, n_fft)])
    options = {"n_fft": n_fft, "hop_length": d.choice([1, max(width // 4, 1), width // 2]), "win_length": width}
    return options | {"center": d.flag(), "normalized": d.flag(), "onesided": d.choice([None, None, True, False])}


@generates("stft")
def stft(d, name):
    options, has_window = _framing(d) | {"pad_mode": d.choice(["reflect", "constant", "replicate"])}, d.flag()
    shapes = [[*[d.size()] * d.flag(), d.size(33, 70)], *[[options["win_length"]]] * has_window]

    def reference(a, b=None):
        window = torch.ones(options["win_length"], dtype=a.dtype) if b is None else b
        return torch.view_as_real(torch.stft(a, **options, window=window, return_complex=True))

    return Case(written(name, "a", *["window=b"] * has_window, **options), shapes, reference)


@generates("istft")
def istft(d, name):
    options = _framing(d)
    n_fft, width, count = options["n_fft"], options["win_length"], d.size(2, 9)
    options["center"] |= width < n_fft  # or the first samples have no window
    longer = (count - 1) * options["hop_length"] + (n_fft + 3) * (width == n_fft)
    options["length"] = d.choice([None, d.randint(1, longer), longer])
    shape = [*[d.size()] * d.flag(), n_fft if options["onesided"] is False else n_fft // 2 + 1, count, 2]

    def reference(a):
        with warnings.catch_warnings(action="ignore"):  # of a `length` that it pads to
            return torch.istft(_complex(a), **options, window=torch.hamming_window(width, dtype=a.dtype))

    return Case(written(name, "a", f"window=hamming_window({width})", **options), [shape], reference)


@generates("hann_window", "hamming_window", "blackman_window")
def window(d, name):
    shape, periodic = d.operand(d.shape()), d.flag()

    def reference(a):
        return a * getattr(torch, name)(a.shape[-1], periodic, dtype=a.dtype)

    return Case(f"a * {written(name, 'size(a, -1)', periodic=periodic)}", [shape], reference)
