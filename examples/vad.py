"""Prints when someone is speaking in a WAV file, by Silero's pretrained voice-activity detector."""

import argparse
import hashlib
import struct
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

import cgraph

HERE = Path(__file__).resolve().parent
MODELS = HERE.parent / ".models" / "silero"
WEIGHTS = "silero_vad_16k.safetensors"
RATE, HOP, CONTEXT = 16000, 512, 64
PCM, FLOAT, EXTENSIBLE = 1, 3, 0xFFFE

# Silero VAD is by the Silero team, under the MIT licence. The wheel is only unpacked, never installed.
WHEEL = "silero-vad==6.3"
WHEEL_SHA256 = "4ac390372ab796e13051684f3f61bb87e2ee49ed947626285f4d55a19e6a3b90"


class Unusable(Exception):
    pass


def silero_file(name: str) -> Path:
    return from_wheel(WHEEL, WHEEL_SHA256, f"silero_vad/data/{name}", MODELS)


def from_wheel(requirement: str, sha256: str, member: str, store: Path) -> Path:
    """A file of a wheel, which is downloaded the first time."""
    path = store / Path(member).name
    if not path.exists():
        store.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=store) as folder:
            command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "-d", folder]
            if (download := subprocess.run([*command, requirement], capture_output=True, text=True)).returncode:
                advice = f"name its {path.name} with --weights"
                raise Unusable(f"cannot download {requirement}; {advice}\n{download.stderr.strip()}")
            (wheel,) = Path(folder).glob("*.whl")
            if hashlib.sha256(wheel.read_bytes()).hexdigest() != sha256:
                raise Unusable(f"the download of {requirement} does not have the expected hash")
            with zipfile.ZipFile(wheel) as archive:
                Path(archive.extract(member, folder)).replace(path)
    return path


def wav_chunks(data: bytes) -> dict[bytes, bytes]:
    """Read by hand, since Python's `wave` refuses floats and the header that most 24-bit files have."""
    chunks, position = {}, 12
    while data[:4] + data[8:12] == b"RIFFWAVE" and position + 8 <= len(data):
        name, size = struct.unpack_from("<4sI", data, position)
        chunks.setdefault(name, data[position + 8 : position + 8 + size])
        position += 8 + size + size % 2
    return chunks


def read_wav(path: Path) -> np.ndarray:
    """Samples from -1 to 1, with the channels averaged."""
    advice = f"convert it with: ffmpeg -i FILE -ar {RATE} -c:a pcm_s16le OUT.wav"
    try:
        chunks = wav_chunks(path.read_bytes())
        (encoding, channels, rate, _, _, bits), data = struct.unpack_from("<HHIIHH", chunks[b"fmt "]), chunks[b"data"]
        if encoding == EXTENSIBLE:
            (encoding,) = struct.unpack_from("<H", chunks[b"fmt "], 24)
    except OSError as error:
        raise Unusable(f"cannot read {path}: {error.strerror}") from None
    except (KeyError, struct.error):
        raise Unusable(f"{path} is not a WAV file; {advice}") from None
    if not channels or bits not in {PCM: (8, 16, 24, 32), FLOAT: (32, 64)}.get(encoding, ()):
        raise Unusable(f"{path} holds neither plain integers nor floats; {advice}")
    if rate != RATE:
        raise Unusable(f"{path} is at {rate} Hz, and the model needs {RATE} Hz; {advice}")
    width = bits // 8
    count = len(data) // (channels * width) * channels
    if encoding == FLOAT:
        samples = np.frombuffer(data, f"<f{width}", count)
    else:
        words = np.zeros((count, 4), np.uint8)
        words[:, 4 - width :] = np.frombuffer(data, np.uint8, count * width).reshape(count, width)
        words[:, 3] ^= 0x80 * (width == 1)  # 8-bit samples alone are unsigned
        samples = words.view("<i4") / 2**31
    return samples.reshape(-1, channels).mean(axis=1).astype(np.float32)


def to_frames(samples: np.ndarray) -> np.ndarray:
    """Each whole hop of the recording, after the samples that precede it."""
    if len(samples) < HOP:
        raise Unusable(f"the recording is shorter than one frame of {HOP} samples")
    return np.lib.stride_tricks.sliding_window_view(np.pad(samples, (CONTEXT, 0)), CONTEXT + HOP)[::HOP]


def speech_spans(probabilities: np.ndarray, threshold: float = 0.5, pause: float = 0.1) -> list[tuple[float, float]]:
    """Start and end times in seconds. A silence shorter than `pause` does not end a span."""
    spans: list[tuple[float, float]] = []
    for frame in np.flatnonzero(probabilities > threshold):
        start, end = frame * HOP / RATE, (frame + 1) * HOP / RATE
        spans.append((spans.pop()[0] if spans and start - spans[-1][1] < pause else start, end))
    return spans


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", type=Path, help=f"{WEIGHTS}, or its folder; by default it is downloaded")
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda")


def compile_silero(options: argparse.Namespace) -> cgraph.Model:
    weights = options.weights or silero_file(WEIGHTS)
    weights = weights / WEIGHTS if weights.is_dir() else weights
    return cgraph.compile(HERE / "vad.cgraph", weights=weights, precision="f32", device=options.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wav", nargs="?", type=Path, default=HERE / "speech_16k.wav", help="a WAV file at 16 kHz")
    add_model_options(parser)
    parser.add_argument("--explain", action="store_true", help="also show how each kernel runs")
    arguments = parser.parse_args()
    try:
        frames = to_frames(read_wav(arguments.wav))
        model = compile_silero(arguments)
        spans = speech_spans(model(frames))
    except (Unusable, cgraph.Error) as error:
        sys.exit(f"error: {error}")
    if arguments.explain:
        print(model.explain(T=len(frames)))
    print(f"{arguments.wav.name}: {len(frames) * HOP / RATE:.2f} s, on {model.device}")
    print("\n".join(f"speech from {start:.2f} s to {end:.2f} s" for start, end in spans) or "no speech")


if __name__ == "__main__":
    main()
