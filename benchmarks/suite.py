"""Times the workloads beside their PyTorch twins, and checks the outputs as it goes.

On a GPU it runs the ten cases of `twins.SUITE` in f16 against the best of eager, CUDA-graph and compiled PyTorch.
On the CPU it runs each workload's smaller case in f32 against eager PyTorch.
"""

import argparse
import copy
import multiprocessing
import os
import platform
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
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


def prepared(name, shape, device):
    """The twin in float32, the peer as it is timed, and the peer's input."""
    twin = lively(SUITE[name][0]())
    x = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    if device == "cpu":
        return twin, twin, x
    torch.backends.cudnn.benchmark = True
    peer, x = copy.deepcopy(twin).cuda().half().to(memory_format=torch.channels_last), x.cuda().half()
    for layer in peer.modules():
        if isinstance(layer, torch.nn.RNNBase):
            layer.flatten_parameters()
    return twin, peer, x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def compiled(peer):
    torch.compiler.reset()
    return torch.compile(peer, dynamic=False)


@torch.no_grad()
def fill_compile_cache(name, shape):
    _, peer, x = prepared(name, shape, "cuda")
    compiled(peer)(x)
    torch.cuda.synchronize()


@torch.no_grad()
def measure(name, shape, device):
    twin, peer, x = prepared(name, shape, device)
    precision = "f16" if device == "cuda" else "f32"
    model = cgraph.compile(EXAMPLES / f"{name}.cgraph", weights=twin.state_dict(), precision=precision, device=device)
    plain = x.contiguous()
    ours = milliseconds(lambda: model(plain), device)
    peers = {"eager": milliseconds(lambda: peer(x), device)}
    if device == "cuda":
        peers["graph"] = milliseconds(captured(peer, x), device)
        peers["compiled"] = milliseconds(captured(compiled(peer), x), device)

    # Rows are independent, so a few from across the batch are checked against float64.
    rows = torch.linspace(0, len(x) - 1, min(len(x), CHECKED_ROWS), device=device).long()
    exact, sample = copy.deepcopy(twin).to(device).double(), plain[rows].double()
    reference, other = exact(sample), exact(torch.randn_like(sample))
    batch_axis = 0 if name == "enhance" else 1
    errors = [error(y.index_select(batch_axis, rows), reference, other) for y in (model(plain), peer(x))]
    return ours, peers, errors[0], 2 * errors[1] if device == "cuda" else 1e-4


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(SUITE)}; by default all")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    device, names = arguments.device, arguments.workloads or list(SUITE)
    if unknown := set(names) - set(SUITE):
        parser.error(f"there is no workload {', '.join(unknown)}")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("the peer needs a CUDA build of PyTorch and a GPU; try --device cpu")
    cases = [(name, shape) for name in names for shape in SUITE[name][1][: 2 if device == "cuda" else 1]]

    if device == "cuda":
        print(
            f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}, PyTorch {torch.__version__}, f16"
        )
        # torch.compile takes most of the run, and does not need the card to itself.
        with ProcessPoolExecutor(max(os.cpu_count() // 2, 1), multiprocessing.get_context("spawn")) as pool:
            list(pool.map(fill_compile_cache, *zip(*cases)))
    else:
        print(f"{platform.machine()}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}, f32")
    columns = ["eager", "graph", "compiled"] if device == "cuda" else ["eager"]
    header = ["Workload", "Batch", "cgraph, ms", *(f"PyTorch {c}, ms" for c in columns), "Ratio", "Error", "Bound"]
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    ratios, wrong = [], []
    for name, shape in cases:
        ours, peers, found, bound = measure(name, shape, device)
        ratios.append(min(peers.values()) / ours)
        times = " | ".join(f"{each:.2f}" for each in (ours, *peers.values()))
        print(f"| {name} | {shape[0]} | {times} | {ratios[-1]:.2f} | {found:.1e} | {bound:.1e} |", flush=True)
        wrong += [f"{name} at batch {shape[0]}"] * (not found <= bound)
    mean = statistics.geometric_mean(ratios)
    print(f"\nPyTorch's best time over cgraph's: geometric mean {mean:.2f}, least {min(ratios):.2f}")
    if wrong:
        sys.exit(f"outside the error bound: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
