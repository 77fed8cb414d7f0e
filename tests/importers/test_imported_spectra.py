"""Transforms, frames and complex arithmetic, imported and compared with PyTorch at other sizes than the example's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, kernels
from support.parity import check, load_snippets
from torch import nn
from torch.export import Dim
from twins import lively

import cgraph

DYNAMIC = [{0: Dim("N"), 1: Dim("T")}]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def as_real(tensor):
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.resolve_neg()


def spectrum(x, **options):
    return torch.stft(x, 16, 4, window=torch.hann_window(16), return_complex=True, center=False, **options)


def round_trip(x, change=lambda z: z, n_fft=16, hop=4, **options):
    window = torch.hann_window(options.get("win_length", n_fft)).sqrt()
    z = torch.stft(x, n_fft, hop, window=window, return_complex=True, **options)
    return torch.istft(change(z), n_fft, hop, window=window, length=x.shape[1], **options)


def assigned(x):
    z = spectrum(x)
    z[:, :2] = 1 - 2j
    z[:, 3] *= 0.5
    z.real *= 2
    z[:, 5:7] += z[:, 7:9].abs()
    return z


def chunks(x):
    """A dual-path separator's segments, and their sum."""
    columns = F.unfold(x[:, None, :, None], (8, 1), padding=(8, 0), stride=(4, 1))
    return F.fold(columns.tanh(), (x.shape[1], 1), (8, 1), padding=(8, 0), stride=(4, 1))


def added_by_index(x):
    """As Conv-TasNet does it."""
    frames = x.unfold(1, 6, 3).tanh()
    length = (frames.shape[1] - 1) * 2 + 6
    places = torch.arange(length).unfold(0, 6, 2).contiguous().view(-1)
    return x.new_zeros(x.shape[0], length).index_add_(1, places, frames.flatten(1))


def image(x):
    return x[:, None, None] * torch.arange(1.0, 13).reshape(2, 6, 1)


FUNCTIONS = {
    "stft": spectrum,
    "stft of real pairs": lambda x: torch.stft(x, 12, return_complex=False, window=torch.hamming_window(12)),
    "stft with a short window": lambda x: torch.stft(
        x, 20, 7, 9, torch.blackman_window(9), pad_mode="constant", normalized=True, return_complex=True
    ),
    "stft of one signal": lambda x: x[0].stft(8, 2, window=torch.kaiser_window(8), onesided=False, return_complex=True),
    "stft of a complex signal": lambda x: torch.stft(x * (1 + 2j), 8, window=torch.bartlett_window(8)),
    "istft": lambda x: round_trip(x, lambda z: z * torch.sigmoid(z.abs())),
    "istft that is padded": lambda x: round_trip(x, hop=12, normalized=True),
    "istft of a whole spectrum": lambda x: round_trip(x, n_fft=15, win_length=12, onesided=False),
    "istft to a complex signal": lambda x: torch.istft(
        spectrum(x, onesided=False) * 1j + 1, 16, 4, window=torch.ones(16), return_complex=True
    ),
    "a complex mask": lambda x: round_trip(x, lambda z: z * torch.complex(z.imag.tanh(), z.real.sigmoid())),
    "magnitude and phase": lambda x: round_trip(x, lambda z: torch.polar(z.abs() ** 0.3, z.angle() * 2)),
    "a phase by exp": lambda x: spectrum(x).abs() * torch.exp(1j * spectrum(x).angle()),
    "quotients": lambda x: (z := spectrum(x)) / (z.conj() + 30) - 2 / (z + 30j) + z / 3 + z.real / (z + 30),
    "powers": lambda x: (z := spectrum(x) + 0.5j) ** 2 + z.sqrt() + z**1.5 + z.log() + z.sgn() + z.conj().imag,
    "a complex power of zero": lambda x: (
        torch.complex(x.relu(), 2 * x.relu()) ** torch.tensor([[[1.5 + 0.5j]], [[1 + 0j]]])
    ),
    "moves": lambda x: torch.cat([(z := spectrum(x)).flip(-1), z.real], -2).transpose(-1, 1).unsqueeze(-1)[:, 1:, -2],
    "sums": lambda x: (z := spectrum(x)).sum(-1, keepdim=True) + z.mean() + z.cumsum(-1) + z.roll(1, -2),
    "sizes": lambda x: (
        (z := spectrum(x)) / x.shape[1] + z.mean(-1, True) * x.shape[1] ** -0.5 + z.std(-1, keepdim=True)
    ),
    "frequencies": lambda x: spectrum(x) * torch.fft.rfftfreq(16, 0.5)[:, None] + torch.fft.fftfreq(9)[:, None],
    "choices": lambda x: torch.where((z := spectrum(x)).abs() > 1, z, 1j) + F.pad(z[:, 1:], [0, 0, 1, 0], value=2),
    "real fills": lambda x: torch.zeros_like(z := spectrum(x), dtype=x.dtype) + z.new_full([1], 2, dtype=x.dtype),
    "assignments": assigned,
    "products": lambda x: (z := spectrum(x)) @ z.mH + torch.einsum("nft,ngt->nfg", z, z),
    "view_as_complex": lambda x: torch.view_as_complex(torch.stack([x, x * x], -1)).mul(2j).to(torch.complex128),
    "rfft of frames": lambda x: torch.fft.irfft(torch.fft.rfft(x.unfold(1, 10, 3), 16, norm="ortho") * 1j, 12),
    "rfft of the whole": lambda x: torch.fft.irfft(torch.fft.rfft(x, 2 * x.shape[1]) ** 2)[:, : x.shape[1]],
    "fft over two axes": lambda x: torch.fft.ifft2(torch.fft.fft2(image(x), norm="ortho") * 1j, norm="forward"),
    "rfft over two axes": lambda x: torch.fft.irfft2(torch.fft.rfft2(image(x), dim=(3, 2)) * 1j, dim=(3, 2)),
    "a window of the length": lambda x: x * torch.hamming_window(x.shape[1], False, 0.6, 0.4),
    "a window of one": lambda x: x * torch.hamming_window(len(x), False, 0.6, 0.3)[:, None],
    "as_strided": lambda x: x.as_strided((x.shape[0], (x.shape[1] - 8) // 3 + 1, 8), (x.stride(0), 3, 1)),
    "a group for each row": lambda x: F.conv1d(
        x[None], x[:, None, :5].repeat(2, 1, 1), x[:, 0].repeat(2), 2, 3, 2, len(x)
    ),
    "fold": chunks,
    "frames by index": lambda x: x[:, torch.arange((x.shape[1] - 6) // 4)[:, None] * 4 + 2 * torch.arange(3) + 1],
    "overlap-add by index": added_by_index,
    "unfold of an image": lambda x: F.unfold(image(x), (2, 3), (2, 1), (1, 2), (1, 2)),
    "fold of an image": lambda x: F.fold(F.unfold(image(x), 3, 2, 1, 2), (6, x.shape[1]), 3, 2, 1, 2),
}
ALONG_TIME = ["istft", "fold", "rfft of frames", "as_strided", "frames by index", "overlap-add by index"]


@pytest.mark.filterwarnings("ignore:(The length of signal|stft with return_complex)")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_agrees_with_pytorch(name, device):
    model = cgraph.from_torch(Function(FUNCTIONS[name]), randn(2, 48), DYNAMIC, device=device, precision="f32")
    for shape in (1, 37), (3, 70):
        x = randn(*shape, seed=1)
        assert_close(model(x.numpy()), as_real(FUNCTIONS[name](x)), 2e-5, model.source)


def test_complex_inputs_and_weights_are_pairs():
    module = nn.Linear(3, 2, dtype=torch.complex64)
    z = torch.view_as_complex(randn(5, 3, 2))
    model = cgraph.from_torch(module, z[:2], [{0: Dim("N")}], device="cpu")
    assert_close(model(as_real(z)), as_real(module(z).detach()), 1e-6)
    assert model.weights["weight"].shape == (2, 3, 2)


def test_what_has_no_complex_form_is_refused_with_a_way_out():
    with pytest.raises(cgraph.CompileError, match=r"(?s)tanh.*complex.*view_as_real"):
        cgraph.from_torch(Function(lambda x: spectrum(x).tanh()), randn(2, 48), device="cpu")


class Enhancer(nn.Module):
    """A causal network inside its transforms, with neighbouring bins as features and a running norm."""

    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(32).sqrt())
        self.neighbours = nn.Unfold((1, 3), padding=(0, 1))
        self.conv, self.rnn, self.mask = nn.Conv2d(3, 2, (2, 1)), nn.GRU(34, 8, batch_first=True), nn.Linear(8, 34)

    def forward(self, x):
        z = torch.stft(x, 32, 16, window=self.window, return_complex=True).transpose(1, 2)
        n, t, f = z.shape
        level = (z.abs() ** 2 + 1e-9).log()
        level = level - level.mean(2, keepdim=True).cumsum(1) / torch.arange(1, t + 1)[:, None]
        features = self.conv(F.pad(self.neighbours(level[:, None]).reshape(n, 3, t, f), [0, 0, 1, 0])).tanh()
        mask = self.mask(self.rnn(features.transpose(1, 2).flatten(2))[0]).reshape(n, t, f, 2)
        masked = z * torch.view_as_complex(mask.tanh())
        return torch.istft(masked.transpose(1, 2), 32, 16, window=self.window, length=x.shape[1])


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_an_enhancer_streams_samples_in_and_out(precision, device):
    module, x = lively(Enhancer()), (randn(2, 400, seed=1) * 300).half().float()
    model = cgraph.from_torch(module, randn(1, 100), DYNAMIC, device=device, precision=precision)
    expected, tolerance = module(x).detach(), 2e-5 if precision == "f32" else 1e-2
    assert_close(model(x.numpy()), expected, tolerance)
    stream = model.stream("T")
    pieces = [stream.push(chunk) for chunk in np.split(x.numpy(), [3, 19, 19, 64, 80, 96, 333], 1)]
    assert_close(np.concatenate([*pieces, stream.flush()], 1), expected, tolerance)
    assert stream.latency == 31 and [piece.shape[1] for piece in pieces[4:6]] == [16, 16]


def test_framing_and_windows_take_no_kernels_of_their_own():
    model = cgraph.from_torch(Function(lambda x: round_trip(x, lambda z: z * 1j)), randn(2, 48), DYNAMIC, device="cpu")
    assert [name.rpartition("+")[2] for name in kernels(model)[:2]] == ["rfft", "irfft"]
    assert len(kernels(model)) == 4, "the sums of the window and of the frames follow"


@pytest.mark.parametrize("name", ALONG_TIME)
def test_frames_stream_and_take_lengths(name, device):
    function, x, lengths = FUNCTIONS[name], randn(3, 70, seed=1), [70, 23, 48]
    model = cgraph.from_torch(Function(function), randn(2, 48), DYNAMIC, device=device, precision="f32")
    stream, expected = model.stream("T"), function(x)
    pieces = [*map(stream.push, np.split(x.numpy(), [1, 9, 30, 31], 1)), stream.flush()]
    axis = 2 if name == "fold" else 1
    assert_close(np.concatenate(pieces, axis), expected, 2e-5)
    padded = np.where(np.arange(70) < np.array(lengths)[:, None], x.numpy(), np.nan)
    results, counts = model.with_lengths("T")(padded, lengths)
    for row, length in enumerate(lengths):
        alone = function(x[row : row + 1, :length])
        assert counts[row] == alone.shape[axis]
        assert_close(np.take(results[row : row + 1], range(counts[row]), axis), alone, 2e-5)


@pytest.mark.parametrize(
    ("name", "route"),
    [("neighbouring_bins", "legacy"), ("neighbouring_bins", "dynamo"), ("overlapping_chunks", "dynamo")],
)
def test_frames_stream_from_an_exported_file(name, route):
    model, x = check(load_snippets()[name], route), randn(2, 8, 30).numpy()
    stream = model.stream(str(next(iter(model.inputs.values())).shape[2]))
    assert_close(np.concatenate([*map(stream.push, np.split(x, [1, 9, 11], 2)), stream.flush()], 2), model(x), 1e-6)
