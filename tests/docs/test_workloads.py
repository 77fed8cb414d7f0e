"""The example programs against their PyTorch twins, and Silero's detector against ONNX Runtime."""

import copy
import subprocess
import sys
import wave

import mixed_widths
import numpy as np
import onnxruntime
import pytest
import torch
import vad
from support import EXAMPLES, pretrained
from twins import CUSTOM_CELL, SUITE, error, lively

import cgraph

SHAPES = {
    "keyword": (3, 80, 41),
    "ocr": (2, 1, 32, 50),
    "basecall": (2, 1, 101),
    "speech": (2, 1, 161, 15),
    "enhance": (2, 1, 7, 161),
    "ligru": (3, 40, 30),
}
HALVES = {"f16": torch.float16, "bf16": torch.bfloat16}


@pytest.mark.parametrize("name", SHAPES)
@torch.no_grad()
def test_matches_its_twin(name, device):
    twin = lively((SUITE | CUSTOM_CELL)[name][0]())
    x, other = torch.randn(2, *SHAPES[name], generator=torch.Generator().manual_seed(0))
    reference, moved = map(copy.deepcopy(twin).double(), (x.double(), other.double()))
    bounds = {"f64": 1e-10, "f32": 1e-4}
    peer_device = device if torch.cuda.is_available() else "cpu"
    for precision, dtype in HALVES.items():
        peer = copy.deepcopy(twin).to(peer_device, dtype)
        bounds[precision] = 2 * error(peer(x.to(peer_device, dtype)).cpu(), reference, moved)
    bounds[None] = bounds["f16"]  # TF32 has f16's mantissa
    for precision, bound in bounds.items():
        model = cgraph.compile(
            EXAMPLES / f"{name}.cgraph", weights=twin.state_dict(), precision=precision, device=device
        )
        results = [model(x) for _ in range(3 if device == "cuda" else 1)]  # direct, captured, replayed
        assert max(error(result, reference, moved) for result in results) < bound, precision
        assert "generated conv" not in model.explain(**dict(zip(model._parsed.symbols(), (2, 64))))


@pytest.fixture(scope="module")
def silero():
    return [pretrained(name) for name in (vad.WEIGHTS, "silero_vad_16k_sequence.onnx")]


def clip():
    """The example's recording as 16-bit integers, read without soundfile."""
    with wave.open(str(EXAMPLES / "speech_16k.wav")) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2")


def test_silero_matches_onnx_runtime(silero, device):
    frames, state = vad.to_frames(clip() / np.float32(2**15)), np.zeros((1, 1, 128), np.float32)
    expected = onnxruntime.InferenceSession(silero[1]).run(None, {"input": frames.copy(), "h": state, "c": state})[0]
    model = cgraph.compile(EXAMPLES / "vad.cgraph", weights=silero[0], precision="f32", device=device)
    assert expected.min() < 0.01 and expected.max() > 0.99
    np.testing.assert_allclose(model(frames), expected, rtol=0, atol=1e-4)
    if device == "cuda":
        report = model.explain(T=len(frames))
        assert report.count("runs as    cuDNN conv_fprop") == 6 and "cuDNN RNN" in report


def test_the_example_prints_the_speech(silero, device):
    pytest.importorskip("soundfile")
    command = [sys.executable, EXAMPLES / "vad.py", "--device", device]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert f"on {device}" in lines[0]
    assert lines[1:] == [f"speech from {a:.2f} s to {b:.2f} s" for a, b in [(1.06, 2.3), (2.43, 3.52), (3.65, 5.15)]]


@pytest.mark.parametrize("piped", [False, True])
def test_the_live_example_finds_the_same_speech(silero, piped, device):
    if not piped:
        pytest.importorskip("soundfile")
    command = [sys.executable, EXAMPLES / "live_vad.py", "--device", device, *["-"] * piped]
    samples = clip().tobytes()
    lines = subprocess.run(command, input=samples, capture_output=True, check=True).stdout.decode().splitlines()
    times = [1.06, 2.3, 2.43, 3.52, 3.65, 5.15]
    assert lines == [f"{time:.2f} s: {what}" for time, what in zip(times, ["speech", "silence"] * 3)]


def test_the_example_of_mixed_widths_needs_its_lengths(capsys):
    mixed_widths.main()
    widths, frames, marked, unaware = np.loadtxt(capsys.readouterr().out.splitlines()[1:]).T
    assert (frames == -(-widths // 8)).all() and marked.max() < 1e-4 < unaware[widths < widths.max()].min()
