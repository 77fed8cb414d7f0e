"""Calls four models at mixed shapes from many threads, checks every result, and follows the memory in use.

The network is causal, so a call on some rows' first frames must give part of one large run in float64.
"""

import argparse
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import cgraph

SOURCE = """graph g(x: f32[N, 16, T]) -> (y) {
  y = x |> conv1d(32, 3, padding="causal", init=kaiming_normal) |> softplus
    |> conv1d(64, 3, padding="causal", algorithm="gemm", init=kaiming_normal) |> relu
    |> rearrange("n c t -> t n c") |> lstm(128, init=xavier_normal) |> linear(8, init=kaiming_normal)
}"""
# Options, and the error that each may have. Between them they take every kind of plan.
MODELS = [({"precision": "f16"}, 4e-3), ({"precision": "f16", "rnn": "cudnn"}, 4e-3), ({}, 4e-3)]
MODELS += [({"precision": "f32"}, 1e-4)]
ROWS, FRAMES = 32, 96
# More than an arena keeps graphs for, so that some are dropped and captured again all along.
SHAPES = [(batch, frames) for frames in range(FRAMES, 0, -5) for batch in (8, 5, 3, 1)]
STAGES = 10


def memory_in_use():
    """The process's bytes on the host, and on the card. Where a container hides its pid, the card's in all."""
    import cupy

    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    used = dict(line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    free, total = cupy.cuda.runtime.memGetInfo()
    host = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return host, int(used[str(os.getpid())]) << 20 if str(os.getpid()) in used else total - free


def soak(calls, threads):
    """After each stage: the calls so far, how many of them were wrong, and `memory_in_use`."""
    import cupy

    weights = cgraph.compile_source(SOURCE, seed=0, device="cpu", precision="f16").weights
    x = np.random.default_rng(0).standard_normal((ROWS, 16, FRAMES)).astype(np.float16)
    expected = cgraph.compile_source(SOURCE, weights=weights, device="cpu", precision="f64")(x)
    models = [(cgraph.compile_source(SOURCE, weights=weights, device="cuda", **each), bound) for each, bound in MODELS]
    on_card, streams = cupy.asarray(x), [cupy.cuda.Stream(non_blocking=True) for _ in range(threads)]
    share = calls // STAGES // threads

    def is_wrong(draw):
        (model, bound), (batch, frames) = draw.choice(models), draw.choice(SHAPES)
        rows = slice(first := draw.randint(0, ROWS - batch), first + batch)
        y = model(on_card[rows, :, :frames]).get() if draw.random() < 0.5 else model(x[rows, :, :frames])
        return y.shape != (frames, batch, 8) or not np.abs(y - expected[:frames, rows]).max() <= bound

    def work(stream, seed):
        draw = random.Random(seed)
        with stream:
            return sum(is_wrong(draw) for _ in range(share))

    wrong = 0
    with ThreadPoolExecutor(threads) as pool:
        for stage in range(STAGES):
            wrong += sum(pool.map(work, streams, range(stage * threads, (stage + 1) * threads)))
            yield (stage + 1) * share * threads, wrong, *memory_in_use()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--threads", type=int, default=8)
    arguments = parser.parse_args()
    print("| Calls so far | Wrong | Host, MiB | GPU, MiB |\n|---|---|---|---|")
    for calls, wrong, host, card in soak(arguments.calls, arguments.threads):
        print(f"| {calls:,} | {wrong} | {host / 2**20:,.1f} | {card / 2**20:,.1f} |", flush=True)
    if wrong:
        sys.exit("some results are wrong")


if __name__ == "__main__":
    main()
