"""Times the first result from a new process, and the first call at a new shape, beside eager PyTorch, in f16.

Each figure comes from a process of its own, timed from when its imports are done and its CUDA context is up.
"""

import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cupy
import numpy as np
import safetensors.numpy

import cgraph
from cgraph.runtime.cuda.device import tested

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
SHAPES = {
    "keyword": (1, 80, 400),
    "ocr": (1, 1, 32, 256),
    "basecall": (32, 1, 6000),
    "speech": (1, 1, 161, 1000),
    "enhance": (1, 1, 400, 161),
    "vad": (200, 576),
}
NEW_SIZES = {name: random.Random(0).sample(range(90, 481), 31) for name in ("keyword", "ocr")}


def seconds(run, *arguments):
    start = time.perf_counter()
    return run(*arguments), time.perf_counter() - start


def timeline(load, name, new_sizes):
    """The time to the first result, and the median time of a first call at each new size."""
    shapes = [SHAPES[name], *((*SHAPES[name][:-1], size) for size in new_sizes)]
    first, *later = (np.random.default_rng(0).standard_normal(shape).astype(np.float16) for shape in shapes)
    model, loading = seconds(load)
    result, running = seconds(model, first)
    assert np.isfinite(result).all()
    return loading + running, statistics.median([seconds(model, x)[1] for x in later] or [0])


def ours(name, folder, new_sizes=(), require_cache=False, cache=None):
    os.environ["CGRAPH_REQUIRE_CACHE"] = "1" if require_cache else "0"
    cupy.cuda.runtime.free(0)
    options = {"weights": folder / f"{name}.safetensors", "cache_dir": folder / (cache or name)}
    return timeline(
        lambda: cgraph.compile(EXAMPLES / f"{name}.cgraph", precision="f16", device="cuda", **options), name, new_sizes
    )


def checked(name, folder):
    """As on a card or a cuDNN that cgraph has not been tested on."""
    tested.novelty = lambda gpu: "this is a benchmark"
    return ours(name, folder, cache=f"{name}, checked")


def peer(name, folder, new_sizes=()):
    import safetensors.torch
    import torch
    from twins import SUITE

    torch.zeros(1, device="cuda")
    torch.set_grad_enabled(False)

    def load():
        twin = SUITE[name][0]().eval()
        twin.load_state_dict(safetensors.torch.load_file(folder / f"{name}.safetensors"), strict=False)
        twin.cuda().half()
        return lambda x: twin(torch.from_numpy(x).cuda()).cpu().numpy()

    return timeline(load, name, new_sizes)


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def card():
    return cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()


def main():
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC has a cache of its own, which would not be empty
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in SHAPES:
            weights = cgraph.compile(EXAMPLES / f"{name}.cgraph", seed=0, device="cpu").weights
            safetensors.numpy.save_file(weights, folder / f"{name}.safetensors")
        print(f"{alone(card)}, f16\n", flush=True)
        cold = {name: alone(ours, name, folder, NEW_SIZES.get(name, ())) for name in SHAPES}
        checks = {name: alone(checked, name, folder) for name in SHAPES}
        warm = {name: alone(ours, name, folder, (), True) for name in SHAPES}
        import twins  # only now, since importing PyTorch would load cuDNN for us

        peers = {name: alone(peer, name, folder, NEW_SIZES.get(name, ())) for name in twins.SUITE}
    columns = "Workload | Empty cache, s | With checks, s | Warm cache, s | PyTorch, s | New shape, ms | PyTorch, ms"
    print(f"| {columns} |\n" + "|---" * 7 + "|")
    for name in SHAPES:
        starts = (f"{times[name][0]:.2f}" if name in times else "" for times in (cold, checks, warm, peers))
        shapes = (f"{1e3 * times[name][1]:.0f}" if name in NEW_SIZES else "" for times in (cold, peers))
        print(f"| {' | '.join([name, *starts, *shapes])} |")


if __name__ == "__main__":
    main()
