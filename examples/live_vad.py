"""Says when speech starts and stops, as the audio arrives. It streams the same program that vad.py runs whole.

From a microphone: arecord -q -t raw -f S16_LE -r 16000 | python examples/live_vad.py -
"""

import argparse
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from vad import CONTEXT, HERE, HOP, RATE, Unusable, add_model_options, compile_silero, read_wav

import cgraph

BLOCK = 160  # 10 ms, so most pushes have no frame
THRESHOLD, PAUSE_FRAMES = 0.5, 4


def blocks_of(path: Path) -> Iterator[np.ndarray]:
    if str(path) != "-":
        samples = read_wav(path)
        yield from np.split(samples, range(BLOCK, len(samples), BLOCK))
        return
    while data := sys.stdin.buffer.read(2 * BLOCK):
        yield np.frombuffer(data, "<i2", len(data) // 2) / 2**15


def probabilities(model, blocks: Iterable[np.ndarray]) -> Iterator[float]:
    """One for each frame, as soon as its last sample has come."""
    stream, waiting = model.stream("T"), np.zeros(CONTEXT)
    for block in blocks:
        waiting = np.concatenate([waiting, block])
        count = (len(waiting) - CONTEXT) // HOP
        yield from stream.push(waiting[HOP * np.arange(count)[:, None] + np.arange(CONTEXT + HOP)])
        waiting = waiting[count * HOP :]


def report(frames: Iterable[float]) -> None:
    last_speech = None
    for number, probability in enumerate(frames):
        if probability > THRESHOLD:
            if last_speech is None:
                print(f"{number * HOP / RATE:.2f} s: speech", flush=True)
            last_speech = number
        elif last_speech is not None and number - last_speech >= PAUSE_FRAMES:
            print(f"{(last_speech + 1) * HOP / RATE:.2f} s: silence", flush=True)
            last_speech = None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    help = "a WAV file at 16 kHz, or - for 16-bit mono samples on standard input"
    parser.add_argument("wav", nargs="?", type=Path, default=HERE / "speech_16k.wav", help=help)
    add_model_options(parser)
    arguments = parser.parse_args()
    try:
        report(probabilities(compile_silero(arguments), blocks_of(arguments.wav)))
    except (Unusable, cgraph.Error) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
