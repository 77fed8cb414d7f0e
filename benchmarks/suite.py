"""Times the workloads beside their PyTorch twins, and checks the outputs as it goes.

On a GPU it runs the ten cases of `twins.SUITE` against the best of eager, CUDA-graph and compiled PyTorch. Its tables:

- `f16`: untuned, tuned and with `kernels="cudnn"`.
- `defaults`: in f32, with the default options of both.
- `host`: the time until a call returns, and the memory, in f16.

On the CPU it runs each workload's smaller case in f32 against eager PyTorch.
"""

import argparse
import functools
import gc
import platform
import statistics
import tempfile
import time

import torch
from measuring import (
    REPEATS,
    captured,
    checker,
    compile_workload,
    exit_if_wrong,
    in_turns,
    milliseconds,
    prepared,
    print_card,
    print_ratios,
    print_table,
)
from tqdm import tqdm
from twins import SUITE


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
    return row | {"Error": checker(name, twin, x)(model(x)), "Bound": 1e-4}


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


def peer_forms(peer, x):
    """Compiles the peer, and gives the function that times each of its forms."""
    compiled = torch.compile(peer, dynamic=False)
    compiled(x)
    return lambda: {
        "PyTorch eager, ms": milliseconds(lambda: peer(x), "cuda"),
        "CUDA graph, ms": milliseconds(captured(peer, x), "cuda"),
        "Compiled, ms": milliseconds(captured(compiled, x), "cuda"),
    }


def with_empty_cache(name, twin, folder, x, **options):
    """A model on the card that has been called once, and that no earlier tuning reaches."""
    model = compile_workload(name, twin, device="cuda", cache_dir=tempfile.mkdtemp(dir=folder), **options)
    model(x)
    return model


def in_f16(name, shape, folder, rnn):
    twin, peer, x = prepared(name, shape, "cuda", half=True)
    peer_times, plain, check = peer_forms(peer, x), x.contiguous(), checker(name, twin, x)
    make = functools.partial(with_empty_cache, name, twin, folder, plain, precision="f16")
    models = {"Untuned": make(rnn=rnn), "Tuned": make(rnn=rnn), "cuDNN only": make(kernels="cudnn")}
    sizes = zip(next(iter(models["Tuned"].inputs.values())).shape, shape)
    dims = {str(size): value for size, value in sizes if not isinstance(size, int)}
    models["Tuned"].tune(**dims)  # to compile the candidates; they are timed again
    yield

    models["Tuned"].tune(**dims)
    ours = {title: milliseconds(functools.partial(model, plain), "cuda") for title, model in models.items()}
    floor = 1e3 * sum(kernel.floor for kernel in models["Tuned"].profile(plain).kernels)
    peers, errors = peer_times(), torch.tensor([check(model(plain)) for model in models.values()])
    row = {f"{title}, ms": time for title, time in ours.items()} | {"Floor, ms": floor} | peers
    row |= {f"{title} ratio": min(peers.values()) / time for title, time in ours.items()}
    yield row | {"Error": errors.max().item(), "Bound": 2 * check(peer(x))}


def with_defaults(name, shape, folder, rnn):
    twin, half_peer, half_x = prepared(name, shape, "cuda", half=True)
    check = checker(name, twin, half_x)
    bound = 2 * check(half_peer(half_x))
    twin, peer, x = prepared(name, shape, "cuda")
    peer_times, model = peer_forms(peer, x), with_empty_cache(name, twin, folder, x, rnn=rnn)
    yield

    ours, peers = milliseconds(lambda: model(x), "cuda"), peer_times()
    errors = {"Error": check(model(x)), "PyTorch's error": check(peer(x)), "Bound": bound}
    yield {"f32, ms": ours} | peers | {"f32 ratio": min(peers.values()) / ours} | errors


def on_the_host(name, shape, folder, rnn):
    """cgraph's memory is its weights and arena, one input and one output. PyTorch's is what its allocator reserves."""
    from cgraph.runtime.cuda.device.memory import Memory

    default_bytes = eager_bytes(name, shape, False)
    yield

    peer_bytes = min(default_bytes, eager_bytes(name, shape, True))
    twin, peer, x = prepared(name, shape, "cuda", half=True)
    model = with_empty_cache(name, twin, folder, plain := x.contiguous(), precision="f16", rnn=rnn)
    for run in (lambda: model(plain), lambda: peer(x)):
        milliseconds(run, "cuda")
    yield {
        "Host, µs": host_microseconds(lambda: model(plain), idle=False),
        "Host from idle, µs": host_microseconds(lambda: model(plain), idle=True),
        "PyTorch eager from idle, µs": host_microseconds(lambda: peer(x), idle=True),
        "Memory, MiB": (Memory.peak + plain.nbytes + model(plain).nbytes) / 2**20,
        "PyTorch eager, MiB": peer_bytes / 2**20,
    }


TABLES = {"f16": in_f16, "defaults": with_defaults, "host": on_the_host}


def report(cases, rows):
    print_table(cases, rows)
    print_ratios(rows)
    exit_if_wrong(cases, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(SUITE)}; by default all")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=["f16"], help="which to print on a GPU")
    parser.add_argument("--rnn", choices=["auto", "cudnn"], default="auto", help="the path of recurrent layers")
    arguments = parser.parse_args()
    device, names = arguments.device, arguments.workloads or list(SUITE)
    if unknown := set(names) - set(SUITE):
        parser.error(f"there is no workload {', '.join(unknown)}")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("the peer needs a CUDA build of PyTorch and a GPU; try --device cpu")
    cases = [(name, shape) for name in names for shape in SUITE[name][1][: 2 if device == "cuda" else 1]]

    print("A ratio is PyTorch's best time over cgraph's.")
    if device == "cpu":
        print(f"{platform.machine()}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}, f32")
        report(cases, [measure_on_cpu(*case) for case in tqdm(cases, leave=False)])
        return
    print_card()
    with tempfile.TemporaryDirectory() as folder:
        for table in arguments.tables:
            report(cases, in_turns(functools.partial(TABLES[table], folder=folder, rnn=arguments.rnn), cases))


if __name__ == "__main__":
    main()
