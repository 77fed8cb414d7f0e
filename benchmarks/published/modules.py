"""PyTorch modules, each built by its makers' package. Sizes are those of a published checkpoint."""

import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import distribution
from unittest import mock

import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

import cgraph
from published.trials import Call, Trial, drawn

N, T = Dim("N"), Dim("T")
MODULES = {}
"""For a model's name, the function that makes its `Subject`."""


def entry(name):
    return lambda make: MODULES.setdefault(name, make)


@dataclass(frozen=True)
class Subject:
    """A module, and how to call it.

    draw: gives random arguments for a size, which is a batch and, if the model has one, a length.
    sizes: the size to trace it at, and then those to try it at.
    time, must_stream: as for a `Trial`.
    """

    module: torch.nn.Module
    draw: Callable
    dynamic: list
    sizes: list
    time: str | None = "T"
    must_stream: bool = False

    def imported(self, **options):
        return cgraph.from_torch(self.module.eval(), self.draw(*self.sizes[0]), self.dynamic, **options)

    @torch.no_grad()
    def call(self, inputs, size):
        """The module's results for `inputs` of a size, on the device that it is on."""

        def run(arguments):
            return arrays(self.module.eval()(*(each.to(like, copy=True) for each, like in zip(arguments, inputs))))

        called = Call.of(run, inputs, lambda: self.draw(*size))
        return replace(called, inputs=arrays(inputs))

    def trial(self):
        torch.manual_seed(0)
        model, calls = self.imported(device="cpu"), [self.call(self.draw(*size), size) for size in self.sizes[1:]]
        route = "TorchScript" if isinstance(self.module, torch.jit.ScriptModule) else "PyTorch"
        return Trial(route, model.source, dict(model.weights), calls, self.time, self.must_stream)


def arrays(tree):
    return [each.cpu().numpy() for each in pytree.tree_leaves(tree) if isinstance(each, torch.Tensor)]


@torch.no_grad()
def enlivened(module, buffers=("running_mean", "running_var")):
    """The module with lively parameters and `buffers`. Its other buffers, such as filterbanks, are kept."""
    tensors = dict(module.named_parameters()) | {n: each for n, each in module.named_buffers() if n.endswith(buffers)}
    for name, tensor in tensors.items():
        tensor.copy_(drawn(name, tensor.shape))
    for path, layer in module.named_modules():
        if torch.nn.utils.parametrize.is_parametrized(layer, "weight"):
            layer.weight = drawn(f"{path}.weight", layer.weight.shape)
    return module


def noise(*shape):
    return 0.3 * torch.randn(shape)


def of_waveform(module, sizes, **options):
    """The subject for a module that takes `[N, 1, T]` samples."""
    return Subject(module, lambda n, t: (noise(n, 1, t),), [{0: N, 2: T}], sizes, **options)


@entry("DeepFilterNet3")
def deep_filter_net():
    # Its package imports this, for reading files, from a module that torchaudio no longer has.
    sys.modules.setdefault("torchaudio.backend.common", types.SimpleNamespace(AudioMetaData=None))
    from df.config import config
    from df.deepfilternet3 import init_model

    config.load(None, allow_defaults=True, allow_reload=True)
    network = {"conv_lookahead": 2, "conv_ch": 64, "convt_depthwise": False, "emb_num_layers": 3, "df_num_layers": 2}
    network |= {"enc_linear_groups": 32, "linear_groups": 16, "df_gru_skip": "groupedlinear"}
    network |= {"df_pathway_kernel_size_t": 5}
    config.parser.read_dict({"df": {"df_lookahead": 2, "min_nb_erb_freqs": 2}, "deepfilternet": network})

    def draw(n, t):
        return noise(n, 1, t, 481, 2), torch.randn(n, 1, t, 32), torch.randn(n, 1, t, 96, 2)

    module = enlivened(init_model().cpu())
    return Subject(module, draw, [{0: N, 2: T}] * 3, [(2, 10), (3, 37), (1, 6)], must_stream=True)


@entry("DPRNN-TasNet")
def dual_path():
    from asteroid.models import DPRNNTasNet

    return of_waveform(enlivened(DPRNNTasNet(n_src=2)), [(2, 900), (3, 2113), (1, 555)])


@entry("DCCRN")
def complex_recurrent():
    from asteroid.masknn.recurrent import DCCRMaskNetRNN
    from asteroid.models import DCCRNet

    # It gives `nn.LSTM` its size as a NumPy integer, which PyTorch no longer takes.
    with mock.patch("asteroid.masknn.recurrent.DCCRMaskNetRNN", lambda size: DCCRMaskNetRNN(int(size))):
        module = DCCRNet("DCCRN-CL")
    return of_waveform(enlivened(module), [(2, 1600), (3, 3333), (1, 1250)])


@entry("Tacotron2 encoder")
def tacotron():
    from torchaudio.models import Tacotron2

    def draw(n, t):
        return torch.randn(n, 512, t), torch.linspace(t - 2, 2, n).long()

    return Subject(enlivened(Tacotron2().encoder), draw, [{0: N, 2: T}, {0: N}], [(2, 12), (5, 41), (1, 7)])


def encodec():
    from transformers import EncodecConfig, EncodecModel

    return enlivened(EncodecModel(EncodecConfig()), buffers=("embed",))


@entry("EnCodec")
def encodec_both_ways():
    return of_waveform(encodec(), [(2, 3200), (3, 7001), (1, 2560)])


@entry("EnCodec encoder")
def encodec_before_codes():
    """The quantiser would hide a small error in this part."""
    return of_waveform(enlivened(encodec().encoder), [(2, 3200), (3, 7001), (1, 2560)])


@entry("EnCodec decode")
def encodec_from_codes():
    def draw(n, t):
        return (torch.randint(1024, (1, n, 8, t)),)

    class Decode(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.codec = encodec()

        def forward(self, codes):
            return self.codec.decode(codes, [None]).audio_values

    module = enlivened(Decode(), buffers=("embed",))
    return Subject(module, draw, [{1: N, 3: T}], [(2, 10), (3, 25), (1, 8)])


@entry("denoiser dns48")
def demucs():
    from denoiser.pretrained import dns48

    return of_waveform(enlivened(dns48(pretrained=False)), [(2, 1000), (3, 4321), (1, 597), (1, 50)])


def silero(network, samples):
    def draw(n):
        return noise(n, samples), noise(2, n, 128)

    whole = torch.jit.load(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit"))
    return Subject(getattr(whole, network), draw, [{0: N}, {1: N}], [(2,), (7,), (1,)], time=None)


@entry("silero_vad.jit 16 kHz")
def silero_wide():
    return silero("_model", 576)


@entry("silero_vad.jit 8 kHz")
def silero_narrow():
    return silero("_model_8k", 288)
