"""Times the workloads beside their PyTorch twins, and checks the outputs as it goes.

On a GPU it runs the ten cases of `twins.SUITE` against the best of eager, CUDA-graph and compiled PyTorch: in f16,
untuned, tuned and with `kernels="cudnn"`, and in f32 with the default options of both.
On the CPU it runs each workload's smaller case in f32 against eager PyTorch.
"""

import argparse
import functools
import gc
import multiprocessing
import os
import platform
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch
from measuring import (
    REPEATS,
    captured,
    checker,
    compile_workload,
    exit_if_wrong,
    milliseconds,
    prepared,
    print_card,
    print_ratios,
    print_table,
)
from tqdm import tqdm
from twins import SUITE


def compiled(peer):
    torch.compiler.reset()
    return torch.compile(peer, dynamic=False)


@torch.no_grad()
def fill_compile_cache(name, shape, half):
    _, peer, x = prepared(name, shape, "cuda", half)
    compiled(peer)(x)
    torch.cuda.synchronize()


def host_microseconds(run, idle):
    """The median time until a call returns: back to back, or each made once the card is `idle`."""
    times = []
    torch.cuda.synchronize()
    for _ in range(2 * REPEATS):
        if idle:
            torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        times.append(1e6 * (time.perf_counter() - start))
    torch.cuda.synchronize()
    return statistics.median(times)


@torch.no_grad()
def measure_on_cpu(name, shape):
    twin, _, x = prepared(name, shape, "cpu")
    model = compile_workload(name, twin, precision="f32", device="cpu")
    ours, peer = (milliseconds(lambda run=run: run(x), "cpu") for run in (model, twin))
    row = {"cgraph, ms": ours, "PyTorch, ms": peer, "Ratio": peer / ours}
    return [row | {"Error": checker(name, twin, x)(model(x)), "Bound": 1e-4}]


def emptied():
    """What PyTorch's allocator still holds once everything unused has been given back."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_reserved()


@torch.no_grad()
def eager_bytes(name, shape, benchmark):
    left_over = emptied()
    _, peer, x = prepared(name, shape, "cuda", half=True)
    torch.backends.cudnn.benchmark = benchmark
    peer(x)  # cuDNN's trials take memory that steady use does not
    emptied()
    for _ in range(3):
        peer(x)
    return torch.cuda.max_memory_reserved() - left_over


def peer_times(peer, x):
    return {
        "PyTorch eager, ms": milliseconds(lambda: peer(x), "cuda"),
        "CUDA graph, ms": milliseconds(captured(peer, x), "cuda"),
        "Compiled, ms": milliseconds(captured(compiled(peer), x), "cuda"),
    }


@torch.no_grad()
def measure_on_gpu(name, shape, rnn):
    from cgraph.runtime.cuda.device.memory import Memory

    # PyTorch keeps its choice of engines for each thread, so these defaults do not reach the timed peer.
    with ThreadPoolExecutor(1) as thread:
        default_bytes = thread.submit(eager_bytes, name, shape, False).result()
    peer_bytes = min(default_bytes, eager_bytes(name, shape, True))
    twin, peer, x = prepared(name, shape, "cuda", half=True)
    peers, plain, check = peer_times(peer, x), x.contiguous(), checker(name, twin, x)
    ours, errors, our_bytes = {}, [], 0
    with tempfile.TemporaryDirectory() as cache:
        for state in ("Untuned, ms", "Tuned, ms"):
            model = compile_workload(name, twin, precision="f16", device="cuda", rnn=rnn, cache_dir=cache)
            if ours:
                sizes = zip(next(iter(model.inputs.values())).shape, shape)
                model.tune(**{str(size): value for size, value in sizes if not isinstance(size, int)})
            errors.append(check(model(plain)))
            gc.collect()
            Memory.peak = Memory.held
            ours[state] = milliseconds(lambda model=model: model(plain), "cuda")
            errors.append(check(result := model(plain)))
            our_bytes = max(our_bytes, Memory.peak + plain.nbytes + result.nbytes)
    best, bound = min(peers.values()), 2 * check(peer(x))
    floor = {"Floor, ms": 1e3 * sum(kernel.floor for kernel in model.profile(plain).kernels)}
    ratios = {"Untuned ratio": best / ours["Untuned, ms"], "Ratio": best / ours["Tuned, ms"]}
    host = {
        "Host, µs": host_microseconds(lambda: model(plain), idle=False),
        "Host from idle, µs": host_microseconds(lambda: model(plain), idle=True),
        "PyTorch eager from idle, µs": host_microseconds(lambda: peer(x), idle=True),
        "Memory, MiB": our_bytes / 2**20,
        "PyTorch eager, MiB": peer_bytes / 2**20,
    }
    by_cudnn, error = with_cudnn(name, twin, plain, check)
    ours["cuDNN only, ms"], ratios["cuDNN only ratio"] = by_cudnn, best / by_cudnn
    return [
        ours | floor | peers | ratios | {"Error": torch.tensor([*errors, error]).max().item(), "Bound": bound},
        host,
        with_defaults(name, shape, check, rnn) | {"Bound": bound},
    ]


def with_cudnn(name, twin, x, check):
    """The time and the error of `kernels="cudnn"`, untuned."""
    with tempfile.TemporaryDirectory() as cache:
        model = compile_workload(name, twin, precision="f16", device="cuda", kernels="cudnn", cache_dir=cache)
        return milliseconds(lambda: model(x), "cuda"), check(model(x))


def with_defaults(name, shape, check, rnn):
    twin, peer, x = prepared(name, shape, "cuda")
    peers = peer_times(peer, x)
    with tempfile.TemporaryDirectory() as cache:
        model = compile_workload(name, twin, device="cuda", rnn=rnn, cache_dir=cache)
        ours = milliseconds(lambda: model(x), "cuda")
        errors = {"Error": check(model(x)), "PyTorch's error": check(peer(x))}
        return {"f32, ms": ours} | peers | {"f32 ratio": min(peers.values()) / ours} | errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(SUITE)}; by default all")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--rnn", choices=["auto", "cudnn"], default="auto", help="the path of recurrent layers")
    arguments = parser.parse_args()
    device, names = arguments.device, arguments.workloads or list(SUITE)
    if unknown := set(names) - set(SUITE):
        parser.error(f"there is no workload {', '.join(unknown)}")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("the peer needs a CUDA build of PyTorch and a GPU; try --device cpu")
    cases = [(name, shape) for name in names for shape in SUITE[name][1][: 2 if device == "cuda" else 1]]

    if device == "cuda":
        print_card()
        # torch.compile takes most of the run, and does not need the card to itself.
        with ProcessPoolExecutor(max(os.cpu_count() * 2 // 3, 1), multiprocessing.get_context("spawn")) as pool:
            list(pool.map(fill_compile_cache, *zip(*((*case, half) for case in cases for half in (True, False)))))
    else:
        print(f"{platform.machine()}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}, f32")
    measure = functools.partial(measure_on_gpu, rnn=arguments.rnn) if device == "cuda" else measure_on_cpu
    tables = list(zip(*(measure(*case) for case in tqdm(cases, leave=False))))
    print("A ratio is PyTorch's best time over cgraph's.")
    for rows in tables:
        print_table(cases, rows)
        print_ratios(rows)
    exit_if_wrong(cases, *tables)


if __name__ == "__main__":
    main()
