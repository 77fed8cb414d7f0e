"""Times each twin as `from_torch` imports it, with a dynamic batch and length, beside its written program."""

import statistics
import time

import torch
from lengths import TIME_AXES
from measuring import checker, compile_workload, exit_if_wrong, milliseconds, prepared, print_card, print_table
from torch.export import Dim
from twins import SUITE

import cgraph

ROUNDS = 7


@torch.no_grad()
def measure(name, precision):
    twin, peer, _ = prepared(name, SUITE[name][1][0], "cuda", half=True)
    options, example = {"precision": precision, "device": "cuda"}, torch.randn(SUITE[name][1][0])
    start = time.perf_counter()
    imported = cgraph.from_torch(twin, example, [{0: Dim("N"), TIME_AXES[name]: Dim("T")}], **options)
    seconds, written = time.perf_counter() - start, compile_workload(name, twin, **options)
    for shape in SUITE[name][1]:
        x = torch.randn(shape, device="cuda").half()
        given = x if precision else x.float()
        # They take turns, so that a change of clock falls on both.
        times = [[milliseconds(lambda: m(given), "cuda") for m in (imported, written)] for _ in range(ROUNDS)]  # noqa: B023
        own, theirs = map(statistics.median, zip(*times))
        error = checker(name, twin, x)
        torch.backends.cudnn.benchmark = False
        row = {"Imported, ms": own, "Written, ms": theirs, "Ratio": own / theirs, "Import, s": seconds}
        yield (name, shape), row | {"Error": error(imported(given)), "Bound": 2 * error(peer(x))}


def main():
    print_card()
    for title, precision in (("In f16", "f16"), ("With default options", None)):
        cases, rows = zip(*(each for name in SUITE for each in measure(name, precision)))
        print(f"\n{title}")
        print_table(cases, rows)
        exit_if_wrong(cases, rows)


if __name__ == "__main__":
    main()
