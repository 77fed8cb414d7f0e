"""What the benchmarks share: the peer, timing, checking and tables."""

import copy
import math
import multiprocessing
import os
import statistics
import sys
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


def captured(module, *inputs):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            module(*inputs)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        module(*inputs)
    return graph.replay


def in_turns(measure, cases):
    """Each case's row. `measure` is a generator: it compiles, yields, and then takes its times and yields the row.

    Every case has a process of its own. They compile all at once, and then have the machine to themselves in turn.
    """
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each would start a process for every core
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as shared, ProcessPoolExecutor(len(cases), spawn) as pool:
        all_ready, turn = shared.Barrier(len(cases)), shared.Lock()
        jobs = [pool.submit(_in_its_turn, measure, case, all_ready, turn) for case in cases]
        return [job.result() for job in tqdm(jobs, leave=False)]


def _in_its_turn(measure, case, all_ready, turn):
    advance = torch.no_grad()(measure(*case).__next__)
    try:
        advance()
        torch.cuda.synchronize()
    finally:
        all_ready.wait()
    # PyTorch keeps its choice of cuDNN's engines for each thread, so it now chooses anew, on a quiet card.
    with turn, ThreadPoolExecutor(1) as thread:
        return thread.submit(advance).result()


def prepared(name, shape, device, half=False, network=None):
    """The twin in float32, the peer as it is timed, and the peer's input."""
    twin = lively((network or SUITE[name][0])())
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


def checker(name, twin, x):
    """A function that gives an output's error. Rows are independent, so a few from across the batch are checked."""
    rows = torch.linspace(0, len(x) - 1, min(len(x), CHECKED_ROWS), device=x.device).long()
    exact, sample = copy.deepcopy(twin).to(x.device).double(), x[rows].double()
    reference, other = exact(sample), exact(torch.randn_like(sample))
    return lambda y: error(y.index_select(0 if name == "enhance" else 1, rows), reference, other)


def compile_workload(name, twin, **options):
    return cgraph.compile(EXAMPLES / f"{name}.cgraph", weights=twin.state_dict(), **options)


def table_cell(column, value):
    if value == math.inf and column.endswith(("ms", "Ratio")):
        return "–"
    if column in ("Error", "Bound", "PyTorch's error"):
        return f"{value:.1e}"
    digits = 0 if column.endswith(("µs", "MiB", "M/s")) else 4 if value < 0.01 else 3 if value < 1 else 2
    return f"{value:,.{digits}f}"


def print_table(cases, rows):
    print(f"\n| Workload | Batch | {' | '.join(rows[0])} |\n{'|---' * (len(rows[0]) + 2)}|")
    for (name, shape), row in zip(cases, rows):
        print(f"| {name} | {shape[0]} | {' | '.join(table_cell(*item) for item in row.items())} |")


def print_card():
    print(f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}, PyTorch {torch.__version__}")


def print_ratios(rows):
    for column in (column for column in rows[0] if column.lower().endswith("ratio")):
        ratios = [row[column] for row in rows]
        print(f"{column}: geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


def exit_if_wrong(cases, rows):
    if wrong := [case for case, row in zip(cases, rows) if "Error" in row and not row["Error"] <= row["Bound"]]:
        sys.exit(f"outside the error bound: {wrong}")
