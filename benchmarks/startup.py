"""Times the first result from a new process, beside eager PyTorch, in f16.

Each figure comes from a new process that has imported only NumPy. The time to import CuPy or PyTorch and start CUDA is
printed above the table. The table has all the rest: importing cgraph, `compile` and the first call.
"""

import argparse
import compileall
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
SHAPES = {
    "keyword": (1, 80, 400),
    "ocr": (1, 1, 32, 256),
    "basecall": (32, 1, 6000),
    "speech": (1, 1, 161, 1000),
    "enhance": (1, 1, 400, 161),
    "vad": (200, 576),
}


class Times(NamedTuple):
    """Seconds: to start CUDA, and from then to the first result."""

    cuda: float
    start: float


def seconds(run, *arguments):
    start = time.perf_counter()
    return run(*arguments), time.perf_counter() - start


def timeline(start_cuda, load, name):
    x = np.random.default_rng(0).standard_normal(SHAPES[name]).astype(np.float16)
    _, starting = seconds(start_cuda)
    model, loading = seconds(load)
    result, running = seconds(model, x)
    assert np.isfinite(result).all()
    return Times(starting, loading + running)


def ours(name, folder, require_cache=False, checked=False):
    """With `checked`, it is as on a card or a cuDNN that cgraph has not been tested on."""
    os.environ["CGRAPH_REQUIRE_CACHE"] = "1" if require_cache else "0"

    def start_cuda():
        import cupy

        cupy.cuda.runtime.free(0)

    def load():
        import cgraph

        if checked:
            from cgraph.runtime.cuda.device import tested

            tested.novelty = lambda gpu: "this is a benchmark"
        cache = folder / (f"{name}, checked" if checked else name)
        options = {"weights": folder / f"{name}.safetensors", "cache_dir": cache, "precision": "f16", "device": "cuda"}
        return cgraph.compile(EXAMPLES / f"{name}.cgraph", **options)

    return timeline(start_cuda, load, name)


def peer(name, folder):
    def start_cuda():
        import torch

        torch.zeros(1, device="cuda")

    def load():
        import safetensors.torch
        import torch
        from twins import SUITE

        torch.set_grad_enabled(False)
        twin = SUITE[name][0]().eval()
        twin.load_state_dict(safetensors.torch.load_file(folder / f"{name}.safetensors"), strict=False)
        twin.cuda().half()
        return lambda x: twin(torch.from_numpy(x).cuda()).cpu().numpy()

    return timeline(start_cuda, load, name)


def install(folder, names):
    """Writes the checkpoints, and compiles cgraph's bytecode as pip does."""
    import safetensors.numpy

    import cgraph

    for part in ("compiler", "grammar", "runtime"):
        compileall.compile_dir(Path(cgraph.__file__).parent / part, quiet=1)
    for name in names:
        weights = cgraph.compile(EXAMPLES / f"{name}.cgraph", seed=0, device="cpu").weights
        safetensors.numpy.save_file(weights, folder / f"{name}.safetensors")


def alone(function, *arguments):
    """Calls a function in a child process, so that this one imports nothing that a clock should count."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def card():
    import cupy

    return cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(SHAPES)}; by default all")
    names = parser.parse_args().workloads or list(SHAPES)
    if unknown := set(names) - set(SHAPES):
        parser.error(f"there is no workload {', '.join(unknown)}")
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC has a cache of its own, which would not be empty
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        alone(install, folder, names)
        print(f"{alone(card)}, f16\n", flush=True)
        cold = {name: alone(ours, name, folder) for name in names}
        checks = {name: alone(ours, name, folder, False, True) for name in names}
        warm = {name: alone(ours, name, folder, True) for name in names}
        peers = {name: alone(peer, name, folder) for name in names if name != "vad"}
    for library, times in (("CuPy", warm), ("PyTorch", peers)):
        if times:
            first = statistics.median(each.cuda for each in times.values())
            print(f"Importing {library} and starting CUDA come first, and take {first:.2f} s.")
    print("\n| Workload | Empty cache, s | With checks, s | Warm cache, s | PyTorch, s |\n" + "|---" * 5 + "|")
    for name in names:
        starts = (f"{times[name].start:.2f}" if name in times else "" for times in (cold, checks, warm, peers))
        print(f"| {' | '.join([name, *starts])} |")


if __name__ == "__main__":
    main()
