"""Takes the noise out of a WAV file, by the pretrained speech enhancer GTCRN.

GTCRN is by Xiaobin Rong and others, under the MIT licence. Its `gtcrn_simple.onnx` is in `stream/onnx_models/` of
https://github.com/Xiaobin-Rong/gtcrn. That file cleans one frame of a spectrogram, and passes its state in and out.
"""

import argparse
import io
import sys
from pathlib import Path

import numpy as np
from tqdm import tqdm
from vad import RATE, Unusable, needed, read_wav

import cgraph

SIZE = 512
FRAME = (1, SIZE // 2 + 1, 1, 2)
TRANSFORMS = f"""
graph analysis(samples: f32[N, T]) -> (spectra) {{
  spectra = stft(samples, {SIZE}, {SIZE // 2}, window=sqrt(hann_window({SIZE})))
}}

graph synthesis(spectra: f32[N, {SIZE // 2 + 1}, F, 2]) -> (samples) {{
  samples = istft(spectra, {SIZE}, {SIZE // 2}, window=sqrt(hann_window({SIZE})))
}}
"""


def denoised(samples: np.ndarray, path: Path, device: str) -> np.ndarray:
    options = {"precision": "f32", "device": device}
    step = cgraph.compile(path, **options)
    frame, *states = types = [each.shape for each in step.inputs.values()]
    if frame != FRAME or types != [each.shape for each in step.outputs.values()]:
        raise Unusable(f"{path} must take a frame of {list(FRAME)} and its states, and give the same")
    analysis, synthesis = (
        cgraph.compile_source(TRANSFORMS, graph=name, **options) for name in ("analysis", "synthesis")
    )
    spectra = analysis(np.pad(samples, (0, SIZE))[None])  # so that whole frames cover the last sample
    cleaned, state = [], [np.zeros(shape, np.float32) for shape in states]
    for frame in tqdm(np.split(spectra, spectra.shape[2], axis=2), unit="frame", disable=None):
        frame, *state = step(frame, *state)
        cleaned.append(frame)
    return synthesis(np.concatenate(cleaned, axis=2))[0, : len(samples)]


def write_wav(path: Path, samples: np.ndarray) -> None:
    needed("soundfile", "examples").write(data := io.BytesIO(), samples.clip(-1, 1), RATE, format="WAV")
    try:
        with path.open("xb") as file:
            file.write(data.getvalue())
    except OSError as error:
        raise Unusable(f"cannot write {path}: {error.strerror}") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("noisy", type=Path, help="a WAV file at 16 kHz")
    parser.add_argument("clean", type=Path, help="the WAV file to write, which must not exist")
    parser.add_argument("--model", type=Path, required=True, help="GTCRN's ONNX file")
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda")
    arguments = parser.parse_args()
    try:
        if arguments.clean.exists():
            raise Unusable(f"{arguments.clean} exists already; name a new file")
        noisy = read_wav(arguments.noisy)
        write_wav(arguments.clean, denoised(noisy, arguments.model, arguments.device))
    except (Unusable, cgraph.Error) as error:
        sys.exit(f"error: {error}")
    print(f"{arguments.clean}: {len(noisy) / RATE:.2f} s")


if __name__ == "__main__":
    main()
