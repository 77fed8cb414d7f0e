"""Times one recurrent layer beside the best of cuDNN's algorithms, and a custom cell beside PyTorch.

cgraph's time is a whole tuned call, synchronised. cuDNN's is a replay of `cudnnRNNForward` in a CUDA graph, by events.
"""

import argparse
import copy
import math
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cupy
import torch
from measuring import REPEATS, captured, compile_workload, milliseconds, print_card
from twins import CUSTOM_CELL, error, lively

import cgraph

STEPS, LONG = 1024, 10_000
HIDDEN, BATCHES = (64, 128, 256, 384, 512, 1024), (1, 16, 64, 512)
GRIDS = ("lstm-f16", "gru-f16", "lstm-bf16", "gru-bf16")
TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float16}  # of the peer, for its error
CHECKED_ROWS = 2


def layer(cell, precision, hidden, **options):
    twin = lively({"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}[cell](hidden, hidden))
    source = f'graph layer(x: f32[T, N, {hidden}]) -> (y) {{ y = {cell}(x, {hidden}, name="rnn") }}'
    weights = {f"rnn.{name}": tensor for name, tensor in twin.state_dict().items()}
    precision = None if precision == "tf32" else precision
    return twin, cgraph.compile_source(source, weights=weights, precision=precision, device="cuda", **options)


def share_of_bound(result, twin, x, precision, batch_axis=1):
    """The error against float64, over twice PyTorch's own. Rows are independent, so the first and last are checked."""

    def run(dtype, x):
        output = copy.deepcopy(twin).to("cuda", dtype)(x.to(dtype))
        return output[0] if isinstance(output, tuple) else output

    rows = torch.linspace(0, x.shape[batch_axis] - 1, min(x.shape[batch_axis], CHECKED_ROWS), device="cuda").long()
    sample = x.index_select(batch_axis, rows)
    reference, other = (run(torch.float64, each) for each in (sample, torch.randn_like(sample)))
    return error(result[:, rows], reference, other) / (2 * error(run(TYPES[precision], sample), reference, other))


def cudnn_milliseconds(model, dims, x):
    """The time of each algorithm that takes the shape, given the sequence whole or in parts that fit in L2.

    The dynamic algorithm is left out: it compiles for seconds at each size, and is the slowest.
    """
    from cgraph.compiler.ir.trees import leaves, with_dims
    from cgraph.compiler.kernels.cudnn_rnn import CudnnRnn
    from cgraph.runtime.caches.tuning import Candidate
    from cgraph.runtime.cuda.context import Context
    from cgraph.runtime.cuda.device.handles import lease_handle
    from cgraph.runtime.cuda.device.refusals import Refused
    from cgraph.runtime.cuda.executable import Executable
    from cgraph.runtime.cuda.plans.rnn_algorithms import RnnAlgorithm, rnn_part

    planner, times = model._backend._planner, {}
    (kernel,), context, program = planner.program.kernels, Context(planner.gpu), planner.program.with_dims(dims)
    step = with_dims(next(leaves(kernel, CudnnRnn)), dims)
    for algorithm in (RnnAlgorithm.STANDARD, RnnAlgorithm.PERSIST_STATIC, RnnAlgorithm.SMALL_H):
        for part in {STEPS, min(rnn_part(step, algorithm), STEPS)}:
            try:
                with lease_handle(planner.gpu) as handle:
                    candidate, plan_context = Candidate(CudnnRnn.kind, (algorithm, part)), planner.plan_context(handle)
                    _, plans = planner.planned(kernel, candidate, dims, plan_context, planner.constants)
            except Refused:
                continue
            executable = Executable(plans, program.inputs, program.outputs, dims, planner.constants)
            context.run(executable, [x.data_ptr()], context.stream.ptr)
            time = replay_milliseconds(
                context.capture(executable), context.stream, 2 * min([math.inf, *times.values()])
            )
            times[algorithm.name.lower()] = min(time, times.get(algorithm.name.lower(), math.inf))
    return times


def replay_milliseconds(graph, stream, hopeless):
    """The median after warming up, as for cgraph, but by events, so that the host's time is not counted."""
    times = []
    while len(times) < 3 + REPEATS and (len(times) < 2 or times[-1] < hopeless):
        start = stream.record()
        graph.launch(stream)
        stop = stream.record()
        stop.synchronize()
        times.append(cupy.cuda.get_elapsed_time(start, stop))
    return statistics.median(times[3:] or times[-1:])


def compile_candidates(cell, precision, hidden, batches, cache):
    _, model = layer(cell, precision, hidden, cache_dir=cache, rnn="resident")
    for batch in batches:
        model.tune(T=8, N=batch)


@torch.no_grad()
def measure_row(cell, precision, hidden, batches, cache):
    twin, model = layer(cell, precision, hidden, cache_dir=cache)
    for batch in batches:
        dims, x = {"T": STEPS, "N": batch}, torch.randn(STEPS, batch, hidden, device="cuda", dtype=TYPES[precision])
        untuned = milliseconds(lambda x=x: model(x), "cuda")
        model.tune(**dims)
        ours, peers = milliseconds(lambda x=x: model(x), "cuda"), cudnn_milliseconds(model, dims, x)
        best = min(peers, key=peers.get)
        ratio, share = peers[best] / ours, share_of_bound(model(x), twin, x, precision)
        path = (
            next(line for line in model.explain(**dims).splitlines() if "engine" in line)
            .split("; ")[-1]
            .replace("engine", "")
        )
        steps = " | ".join(f"{1e3 * time / STEPS:.2f}" for time in (untuned, ours, peers[best]))
        print(f"| {hidden} | {batch} | {steps} | {best} | {ratio:.2f} | {share:.2f} | {path.strip()} |", flush=True)
        yield ratio, share


def measure_grid(grid, sizes, batches, cache):
    print(f"\n{grid}, µs a step\n")
    print(
        "| Hidden | Batch | Untuned | Tuned | cuDNN | Algorithm | Ratio | Error over bound | Path |\n"
        + "|---" * 9
        + "|"
    )
    ratios, shares = zip(*(case for size in sizes for case in measure_row(*grid.split("-"), size, batches, cache)))
    print(f"\nRatio: geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
    return shares


@torch.no_grad()
def measure_custom_cell(cache):
    print(
        "\n| Network | Batch | cgraph, ms | PyTorch in a CUDA graph, ms | Ratio | Error over bound |\n"
        + "|---" * 6
        + "|"
    )
    for name, (network, shapes) in CUSTOM_CELL.items():
        twin = lively(network())
        model, peer = compile_workload(name, twin, precision="f16", cache_dir=cache), copy.deepcopy(twin).cuda().half()
        for shape in shapes:
            x = torch.randn(shape, device="cuda", dtype=torch.float16)
            model.tune(N=shape[0], T=shape[2])
            ours, theirs = milliseconds(lambda m=model, x=x: m(x), "cuda"), milliseconds(captured(peer, x), "cuda")
            share = share_of_bound(model(x), twin, x, "f16", batch_axis=0)
            print(
                f"| {name} | {shape[0]} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.1f} | {share:.2f} |", flush=True
            )
            yield share


@torch.no_grad()
def measure_long_errors(cache):
    print(f"\nError over bound in {LONG:,} steps\n\n| Cell | {' | '.join(TYPES)} |\n" + "|---" * 4 + "|")
    for cell, hidden in [("lstm", 256), ("gru", 256), ("lstm", 1024), ("ligru", 256)]:
        shares = []
        for precision in TYPES:
            if cell in CUSTOM_CELL:
                twin, x = lively(CUSTOM_CELL[cell][0]()), torch.randn(1, 40, LONG, device="cuda")
                model = compile_workload(
                    cell, twin, precision=None if precision == "tf32" else precision, cache_dir=cache
                )
            else:
                twin, model = layer(cell, precision, hidden, cache_dir=cache, rnn="resident")
                x = torch.randn(LONG, 2, hidden, device="cuda")
            x = x.to(TYPES[precision]).float()
            shares.append(share_of_bound(model(x), twin, x, precision, batch_axis=int(cell not in CUSTOM_CELL)))
        print(f"| {cell} {hidden} | {' | '.join(f'{share:.2f}' for share in shares)} |", flush=True)
        yield from shares


def main():
    parts = (*GRIDS, "custom", "long")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--hidden", nargs="+", type=int, default=HIDDEN)
    parser.add_argument("--batch", nargs="+", type=int, default=BATCHES)
    arguments = parser.parse_args()
    chosen, sizes, batches = arguments.parts or parts, arguments.hidden, arguments.batch
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("it needs a CUDA build of PyTorch and a GPU")
    print_card()
    grids, shares = [grid for grid in GRIDS if grid in chosen], []
    with tempfile.TemporaryDirectory() as cache:
        # Compiling does not need the card to itself. Timing does, so what these processes measure is thrown away.
        with ProcessPoolExecutor(max(os.cpu_count() * 3 // 4, 1), multiprocessing.get_context("spawn")) as pool:
            rows = [(*grid.split("-"), size, batches, cache) for size in sizes[::-1] for grid in grids]
            for job in [pool.submit(compile_candidates, *row) for row in rows]:
                job.result()
        shutil.rmtree(Path(cache, "tuning"), ignore_errors=True)
        for grid in grids:
            shares += measure_grid(grid, sizes, batches, cache)
        shares += measure_custom_cell(cache) if "custom" in chosen else ()
        shares += measure_long_errors(cache) if "long" in chosen else ()
    if not all(share <= 1 for share in shares):
        sys.exit("outside the error bound")


if __name__ == "__main__":
    main()
