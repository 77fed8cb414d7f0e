"""The examples read a WAV file as recorders and editors leave it, or say what is wrong with it."""

import struct
import sys
from functools import partial

import denoise
import live_vad
import many_recordings
import numpy as np
import onnx
import pytest
import vad
from support import EXAMPLES

soundfile = pytest.importorskip("soundfile")

SPEECH, _ = soundfile.read(EXAMPLES / "speech_16k.wav", dtype="float32")
SHORTS = (SPEECH * 2**15).astype("<i2")
PCM, EXTENSIBLE = 1, 0xFFFE


def chunk(name, data, size=None):
    return name + struct.pack("<I", len(data) if size is None else size) + data + bytes(len(data) % 2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "prise n° 1.wav"


def write(path, samples, bits=16, extensible=False, size=None, after=b""):
    """Integer samples, in slots as wide as their type. `size` is what the header says of them."""
    slot = samples.itemsize
    header = struct.pack("<HHIIHH", EXTENSIBLE if extensible else PCM, 1, 16000, 16000 * slot, slot, bits)
    if extensible:
        header += struct.pack("<HHIH", 22, bits, 0, PCM) + bytes.fromhex("000000001000800000aa00389b71")
    body = b"WAVE" + chunk(b"fmt ", header) + chunk(b"note", b"odd") + chunk(b"data", samples.tobytes(), size)
    path.write_bytes(chunk(b"RIFF", body + after, size and min(size + 48, 2**32 - 1)))
    return path


@pytest.mark.parametrize("format", ["WAV", "WAVEX", "RF64"])
@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_stereo_of_any_width(subtype, format, path):
    soundfile.write(path, np.array([[0.5, 0.25], [-0.5, -1]]), 16000, subtype, format=format)
    assert vad.read_wav(path).tolist() == [0.375, -0.75]


def test_the_examples_say_which_rate_they_need(path):
    soundfile.write(path, np.zeros(9), 44100)
    for read in (
        vad.read_wav,
        lambda path: [*live_vad.blocks_of(path)],
        partial(many_recordings.speech_in, model=repr),
    ):
        with pytest.raises(vad.Unusable, match=r"prise n° 1\.wav is at 44100 Hz.*16000 Hz.*ffmpeg"):
            read(path)


def test_24_bits_at_the_upper_end_of_4_bytes(path):
    assert np.array_equal(vad.read_wav(write(path, SHORTS.astype("<i4") << 16, 24)), SPEECH)


@pytest.mark.parametrize(
    ("samples", "bits", "extensible"),
    [
        (SHORTS.astype("<i4") << 8, 24, False),
        (SHORTS.astype("<i4") << 8 & 0xFFFFFF, 24, False),
        (SHORTS.astype("<i4") << 16, 24, True),
        (SHORTS.astype("<i4") << 16, 16, False),
    ],
    ids=["lower end", "lower end, no sign", "extensible", "16 bits"],
)
def test_other_samples_in_wider_slots_are_named(samples, bits, extensible, path):
    with pytest.raises(vad.Unusable, match=f"{bits}-bit samples in 4-byte slots"):
        vad.read_wav(write(path, samples, bits, extensible))


@pytest.mark.parametrize("value", [np.nan, np.inf, -20000.0])
def test_a_sample_out_of_range_is_named(value, path):
    soundfile.write(path, np.where(np.arange(len(SPEECH)) == 8000, value, SPEECH), 16000, "FLOAT")
    with pytest.raises(vad.Unusable, match=f"a sample of {value} at 0.50 s"):
        vad.read_wav(path)


def test_other_chunks_may_come_first(path):
    data = write(path, SHORTS).read_bytes()
    path.write_bytes(chunk(b"RIFF", b"WAVE" + chunk(b"bext", b"take 1, fmt 16 kHz" + bytes(584)) + data[12:]))
    assert np.array_equal(vad.read_wav(path), SPEECH)


@pytest.mark.parametrize("size", [0, 16000, 48000, SHORTS.nbytes // 2 + 1])
def test_a_header_that_gives_too_little_is_named(size, path):
    with pytest.raises(vad.Unusable, match=rf"gives {size / 32000:.2f} s, but the file holds more.*-ignore_length"):
        vad.read_wav(write(path, SHORTS, size=size))


@pytest.mark.parametrize("size", [SHORTS.nbytes + 2, 2**31 - 1, 2**32 - 1])
def test_a_header_may_give_too_much(size, path):
    assert np.array_equal(vad.read_wav(write(path, SHORTS, size=size)), SPEECH)


def test_a_file_may_stop_within_a_sample(path):
    path.write_bytes(write(path, SHORTS).read_bytes()[: 1 - 2 * 60000])
    assert np.array_equal(vad.read_wav(path), SPEECH[:-60000])


@pytest.mark.parametrize("after", [chunk(b"LIST", b"INFO"), chunk(b"id3 ", b"ID3\3"), b"TAG" + b"x" * 125, bytes(512)])
def test_metadata_may_follow_the_samples(after, path):
    assert np.array_equal(vad.read_wav(write(path, SHORTS, after=after)), SPEECH)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(vad.Unusable, match=r"pip install .*\[examples\]"):
        vad.read_wav(EXAMPLES / "speech_16k.wav")


def test_denoising_goes_from_waveform_to_waveform(path, tmp_path, device, monkeypatch):
    """The model halves each frame and gives it one step late, which is 256 samples."""
    frame = "float[1, 257, 1, 2]"
    text = f"""<ir_version: 8, opset_import: ["": 17]> late ({frame} x, {frame} held) => ({frame} y, {frame} kept) {{
        half = Constant<value_float=0.5>()  y = Mul(held, half)  kept = Identity(x) }}"""
    onnx.save(onnx.parser.parse_model(text), model := tmp_path / "late.onnx")
    arguments = [write(path, SHORTS[:9001]), clean := tmp_path / "clean.wav", "--model", model, "--device", device]
    monkeypatch.setattr(sys, "argv", ["denoise.py", *map(str, arguments)])
    denoise.main()
    np.testing.assert_allclose(soundfile.read(clean)[0][256:], SPEECH[: 9001 - 256] / 2, atol=1e-4)
    with pytest.raises(SystemExit, match="exists already"):
        denoise.main()
