"""Transforms, frames and complex arithmetic."""

import torch
import torch.nn.functional as F

from support.parity import snippet, snippets


def spectrum(x, **options):
    return torch.stft(x.flatten(0, 1), 8, 2, window=torch.hann_window(8), **{"return_complex": True} | options)


snippets(
    stft_as_pairs=lambda x: spectrum(x, return_complex=False),
    stft_of_two_sides=lambda x: spectrum(x, return_complex=False, onesided=False, center=False, normalized=True),
    power_spectrum=lambda x: spectrum(x).abs() ** 2,
    complex_product=lambda x: torch.view_as_real(spectrum(x) * spectrum(x.tanh()).conj()),
    rfft_of_channels=lambda x: torch.view_as_real(torch.fft.rfft(x, dim=1, norm="ortho")),
    rfft_of_time=lambda x: torch.view_as_real(torch.fft.rfft(x)),
    ifft_of_pairs=lambda x: torch.view_as_real(torch.fft.ifft(torch.complex(x, x * x), 10, 1)),
    frames_of_time=lambda x: x.unfold(2, 5, 2),
    image_patches=lambda x: F.unfold(x[:, None], (2, 3), (2, 1), (1, 2), (1, 2)),
)


@snippet(chains=True)
def filtered_channels(x):
    return torch.fft.irfft(torch.fft.rfft(x, dim=1) * torch.arange(5.0)[:, None], 8, 1)


@snippet(chains=True)
def masked_spectrum(x):
    z = spectrum(x)
    return torch.istft(z * z.abs().sigmoid(), 8, 2, window=torch.hann_window(8), length=x.shape[2]).reshape(x.shape)


@snippet(chains=True)
def overlapping_chunks(x):
    geometry = {"kernel_size": (8, 1), "padding": (8, 0), "stride": (4, 1)}
    return F.fold(F.unfold(x[..., None], **geometry).tanh(), (x.shape[2], 1), **geometry)[..., 0]


@snippet(chains=True)
def neighbouring_bins(x):
    image = x.transpose(1, 2)[:, None]
    return F.unfold(image, (1, 3), padding=(0, 1)).reshape(x.shape[0], 3, x.shape[2], 8).amax(1).transpose(1, 2)
