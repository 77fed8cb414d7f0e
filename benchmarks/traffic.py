"""Times requests that each have a new batch and length, in f16, beside eager PyTorch with its default settings.

cgraph starts with an empty cache. Each side gets the same requests, with the input on the GPU, and waits for each.
The published models need the packages that docs/models.md lists.
"""

import argparse
import copy
import itertools
import random
import statistics
import sys
import tempfile
import time

import torch
from measuring import compile_workload, print_card
from published.modules import MODULES, arrays
from published.trials import Call
from twins import SUITE, lively

WARM_UP, TIMED, CHECKED_EVERY = 30, 200, 20
# For each network: the largest batch, the range of lengths, and the shape of its input between the two.
REQUESTS = {
    "keyword": (32, range(90, 481), (80,)),
    "ocr": (32, range(90, 481), (1, 32)),
    "EnCodec encoder": (8, range(24_000, 120_001), (1,)),
    "denoiser dns48": (8, range(16_000, 80_001), (1,)),
}


def network(name, **options):
    """The module, and cgraph's model of it."""
    if name in SUITE:
        twin = lively(SUITE[name][0]())
        return twin, compile_workload(name, twin, **options)
    subject = MODULES[name]()
    return subject.module.eval(), subject.imported(**options)


def served(run, inputs):
    """The milliseconds of each request after the warm-up, and a sample of the results."""
    times, results = [], []
    for number, x in enumerate(inputs):
        start = time.perf_counter()
        y = run(x)
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
        if number % CHECKED_EVERY == 0:
            results.append(arrays(y))
    return times[WARM_UP:], results


@torch.no_grad()
def measure(name, timed=TIMED):
    """A row of the table, and whether the results are within twice PyTorch's error."""
    largest, lengths, middle = REQUESTS[name]
    sizes = random.Random(0).sample(list(itertools.product(range(1, largest + 1), lengths)), WARM_UP + timed)
    inputs = [0.3 * torch.randn(batch, *middle, length, device="cuda", dtype=torch.half) for batch, length in sizes]
    with tempfile.TemporaryDirectory() as cache:
        module, model = network(name, precision="f16", device="cuda", cache_dir=cache)
        ours, our_results = served(model, inputs)
    peers, peer_results = served(copy.deepcopy(module).cuda().half(), inputs)

    exact = module.cuda().double()
    calls = [
        Call.of(lambda x: arrays(exact(x)), x.double(), lambda x=x: 0.3 * torch.randn_like(x.double()))
        for x in inputs[::CHECKED_EVERY]
    ]
    error, peer_error = (max(map(Call.error, calls, results)) for results in (our_results, peer_results))
    figures = [each(times) for times in (ours, peers) for each in (statistics.mean, statistics.median, max)]
    cells = [f"{each:.2f}" for each in (*figures, sum(peers) / sum(ours))]
    return f"| {name} | {' | '.join(cells)} | {error:.1e} | {2 * peer_error:.1e} |", error <= 2 * peer_error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", help=f"any of {', '.join(REQUESTS)}; by default all")
    names = parser.parse_args().networks or list(REQUESTS)
    if unknown := set(names) - set(REQUESTS):
        parser.error(f"there is no network {', '.join(unknown)}")
    print_card()
    columns = "Network | Mean, ms | Median | Worst | PyTorch's mean, ms | Median | Worst | Ratio | Error | Bound"
    print(f"| {columns} |\n" + "|---" * 10 + "|")
    wrong = []
    for name in names:
        row, is_right = measure(name)
        print(row, flush=True)
        if not is_right:
            wrong.append(name)
    if wrong:
        sys.exit(f"outside the error bound: {wrong}")


if __name__ == "__main__":
    main()
