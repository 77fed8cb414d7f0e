"""Times the workloads beside their PyTorch twins, and checks the outputs as it goes.

On a GPU it runs the ten cases of `twins.SUITE` against the best of eager, CUDA-graph and compiled PyTorch: in f16,
untuned and then tuned, and in f32 with the default options of both.
On the CPU it runs each workload's smaller case in f32 against eager PyTorch.
"""

import argparse
import copy
import functools
import gc
import multiprocessing
import os
import platform
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import torch
from tqdm import tqdm
from twins import SUITE, error, lively

import cgraph

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
REPEATS = 9
CHECKED_ROWS = 4


def milliseconds(run, device):
    """The median synchronised wall time, after warming up."""
    times = []
    for _ in range(3 + REPEATS):
        start = time.perf_counter()
        run()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[3:])


def captured(module, x):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            module(x)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        module(x)
    return graph.replay


def prepared(name, shape, device, half=False):
    """The twin in float32, the peer as it is timed, and the peer's input."""
    twin = lively(SUITE[name][0]())
    x = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    if device == "cpu":
        return twin, twin, x
    torch.backends.cudnn.benchmark = half
    peer, x = copy.deepcopy(twin).cuda(), x.half().cuda()
    if half:
        peer = peer.half().to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
    for layer in peer.modules():
        if isinstance(layer, torch.nn.RNNBase):
            layer.flatten_parameters()
    return twin, peer, x if half else x.float()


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


def checker(name, twin, x):
    """A function that gives an output's error. Rows are independent, so a few from across the batch are checked."""
    rows = torch.linspace(0, len(x) - 1, min(len(x), CHECKED_ROWS), device=x.device).long()
    exact, sample = copy.deepcopy(twin).to(x.device).double(), x[rows].double()
    reference, other = exact(sample), exact(torch.randn_like(sample))
    return lambda y: error(y.index_select(0 if name == "enhance" else 1, rows), reference, other)


def compile_workload(name, twin, **options):
    return cgraph.compile(EXAMPLES / f"{name}.cgraph", weights=twin.state_dict(), **options)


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
    from cgraph.runtime.cuda.memory import Memory

    # PyTorch keeps its choice of engines for each thread, so these defaults do not reach the timed peer.
    with ThreadPoolExecutor(1) as thread:
        default_bytes = thread.submit(eager_bytes, name, shape, False).result()
    peer_bytes = min(default_bytes, eager_bytes(name, shape, True))
    twin, peer, x = prepared(name, shape, "cuda", half=True)
    peers, plain, check, ours, errors, our_bytes = (
        peer_times(peer, x),
        x.contiguous(),
        checker(name, twin, x),
        {},
        [],
        0,
    )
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
    return [
        ours | floor | peers | ratios | {"Error": torch.tensor(errors).max().item(), "Bound": bound},
        host,
        with_defaults(name, shape, check, rnn) | {"Bound": bound},
    ]


def with_defaults(name, shape, check, rnn):
    twin, peer, x = prepared(name, shape, "cuda")
    peers = peer_times(peer, x)
    with tempfile.TemporaryDirectory() as cache:
        model = compile_workload(name, twin, device="cuda", rnn=rnn, cache_dir=cache)
        ours = milliseconds(lambda: model(x), "cuda")
        return {"f32, ms": ours} | peers | {"f32 ratio": min(peers.values()) / ours, "Error": check(model(x))}


def print_table(cases, rows):
    def cell(column, value):
        if column in ("Error", "Bound"):
            return f"{value:.1e}"
        digits = 0 if column.endswith(("µs", "MiB")) else 4 if value < 0.01 else 3 if value < 1 else 2
        return f"{value:,.{digits}f}"

    print(f"\n| Workload | Batch | {' | '.join(rows[0])} |\n{'|---' * (len(rows[0]) + 2)}|")
    for (name, shape), row in zip(cases, rows):
        print(f"| {name} | {shape[0]} | {' | '.join(cell(*item) for item in row.items())} |")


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
        print(f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}, PyTorch {torch.__version__}")
        # torch.compile takes most of the run, and does not need the card to itself.
        with ProcessPoolExecutor(max(os.cpu_count() * 2 // 3, 1), multiprocessing.get_context("spawn")) as pool:
            list(pool.map(fill_compile_cache, *zip(*((*case, half) for case in cases for half in (True, False)))))
    else:
        print(f"{platform.machine()}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}, f32")
    measure = functools.partial(measure_on_gpu, rnn=arguments.rnn) if device == "cuda" else measure_on_cpu
    tables, wrong = list(zip(*(measure(*case) for case in tqdm(cases, leave=False)))), []
    print("A ratio is PyTorch's best time over cgraph's.")
    for rows in tables:
        print_table(cases, rows)
        for column in (column for column in rows[0] if column.lower().endswith("ratio")):
            ratios = [row[column] for row in rows]
            print(f"{column}: geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
        wrong += [case for case, row in zip(cases, rows) if "Error" in row and not row["Error"] <= row["Bound"]]
    if wrong:
        sys.exit(f"outside the error bound: {wrong}")


if __name__ == "__main__":
    main()
