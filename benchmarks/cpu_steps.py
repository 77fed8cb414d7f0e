"""Times one call of each ONNX file under a folder on the CPU, beside ONNX Runtime, in CPU time on one thread.

A file `NAME.onnx` runs on the inputs `in.<name>` of `NAME.case.npz`, or on made-up ones if there is no such file.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy reads it as it is imported

import argparse
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from published.files import opened

ROUNDS, ROUND_SECONDS = 15, 0.03
BOUND = 1e-4


def seconds_a_call(run):
    start, calls = time.process_time(), 0
    while (elapsed := time.process_time() - start) < ROUND_SECONDS:
        run()
        calls += 1
    return elapsed / calls


def measured(path):
    """Our time and ONNX Runtime's, each the best of rounds that take turns, and the largest difference in results."""
    model, example, peer = opened(path)
    inputs = [*example.values()]
    results = model(*inputs)
    pairs = zip(results if isinstance(results, tuple) else [results], peer(inputs), strict=True)
    error = np.max([np.abs(found - expected).max() / max(np.abs(expected).max(), 1) for found, expected in pairs])
    runs = partial(model, *inputs), partial(peer, inputs)
    ours, theirs = map(min, zip(*([*map(seconds_a_call, runs)] for _ in range(ROUNDS))))
    return inputs[0].shape, ours, theirs, error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if not (paths := sorted(folder.rglob("*.onnx"))):
        sys.exit(f"there is no ONNX file under {folder}")
    print("| File | First input | cgraph, µs | ONNX Runtime, µs | Ratio | Error |\n" + "|---" * 6 + "|")
    wrong = []
    for path in paths:
        (shape, ours, theirs, error), name = measured(path), str(path.relative_to(folder))
        times = f"{1e6 * ours:,.0f} | {1e6 * theirs:,.0f} | {ours / theirs:.1f}"
        print(f"| {name} | {list(shape)} | {times} | {error:.1e} |", flush=True)
        if not error <= BOUND:
            wrong.append(name)
    if wrong:
        sys.exit(f"outside the error bound: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
