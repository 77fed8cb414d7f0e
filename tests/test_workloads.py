"""The example programs against their PyTorch twins, and Silero's detector against ONNX Runtime."""

import copy
import struct
import subprocess
import sys
import wave
from functools import partial

import live_vad
import many_recordings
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


def test_silero_matches_onnx_runtime(silero, device):
    frames, state = vad.to_frames(vad.read_wav(EXAMPLES / "speech_16k.wav")), np.zeros((1, 1, 128), np.float32)
    expected = onnxruntime.InferenceSession(silero[1]).run(None, {"input": frames.copy(), "h": state, "c": state})[0]
    model = cgraph.compile(EXAMPLES / "vad.cgraph", weights=silero[0], precision="f32", device=device)
    assert expected.min() < 0.01 and expected.max() > 0.99
    np.testing.assert_allclose(model(frames), expected, rtol=0, atol=1e-4)
    if device == "cuda":
        report = model.explain(T=len(frames))
        assert report.count("runs as    cuDNN conv_fprop") == 6 and "cuDNN RNN" in report


def test_the_example_prints_the_speech(silero, device):
    command = [sys.executable, EXAMPLES / "vad.py", "--device", device]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert f"on {device}" in lines[0]
    assert lines[1:] == [f"speech from {a:.2f} s to {b:.2f} s" for a, b in [(1.06, 2.3), (2.43, 3.52), (3.65, 5.15)]]


@pytest.mark.parametrize("piped", [False, True])
def test_the_live_example_finds_the_same_speech(silero, piped, device):
    command = [sys.executable, EXAMPLES / "live_vad.py", "--device", device, *["-"] * piped]
    samples = (vad.read_wav(EXAMPLES / "speech_16k.wav") * 2**15).astype("<i2").tobytes()
    lines = subprocess.run(command, input=samples, capture_output=True, check=True).stdout.decode().splitlines()
    times = [1.06, 2.3, 2.43, 3.52, 3.65, 5.15]
    assert lines == [f"{time:.2f} s: {what}" for time, what in zip(times, ["speech", "silence"] * 3)]


def test_the_example_of_mixed_widths_needs_its_lengths(capsys):
    mixed_widths.main()
    widths, frames, marked, unaware = np.loadtxt(capsys.readouterr().out.splitlines()[1:]).T
    assert (frames == -(-widths // 8)).all() and marked.max() < 1e-4 < unaware[widths < widths.max()].min()


def write_wav(path, samples, width=2, rate=16000):
    words = (samples * 2**31).astype("<i4")[..., None].view(np.uint8)[..., 4 - width :]
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], width, rate, 0, "NONE", ""))
        file.writeframes((words ^ (0x80 if width == 1 else 0)).tobytes())
    return path


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_the_example_reads_stereo_of_any_width(width, tmp_path):
    path = write_wav(tmp_path / "a.wav", np.array([[0.5, 0.25], [-0.5, -1]]), width)
    assert vad.read_wav(path).tolist() == [0.375, -0.75]


def test_the_examples_say_which_rate_they_need(tmp_path):
    path = write_wav(tmp_path / "à 44,1 kHz.wav", np.zeros((9, 1)), rate=44100)
    for read in (
        vad.read_wav,
        lambda path: [*live_vad.blocks_of(path)],
        partial(many_recordings.speech_in, model=repr),
    ):
        with pytest.raises(vad.Unusable, match=r"à 44,1 kHz\.wav is at 44100 Hz.*16000 Hz.*ffmpeg"):
            read(path)


@pytest.mark.parametrize("extensible", [False, True])
@pytest.mark.parametrize(
    ("encoding", "data"),
    [(1, b"\0\0\x40\0\0\x80"), (3, struct.pack("<2f", 0.5, -1)), (3, struct.pack("<2d", 0.5, -1))],
    ids=["i24", "f32", "f64"],
)
def test_the_example_reads_either_header(encoding, data, extensible, tmp_path):
    width = len(data) // 2
    header = struct.pack("<HHIIHH", 0xFFFE if extensible else encoding, 1, 16000, 16000 * width, width, 8 * width)
    header += struct.pack("<HHIH14x", 22, 8 * width, 0, encoding) * extensible
    chunks = {b"fmt ": header, b"LIST": b"odd", b"data": data}
    body = b"".join(name + struct.pack("<I", len(each)) + each + bytes(len(each) % 2) for name, each in chunks.items())
    (path := tmp_path / "prise n° 1.wav").write_bytes(b"RIFF\0\0\0\0WAVE" + body)
    assert vad.read_wav(path).tolist() == [0.5, -1]
