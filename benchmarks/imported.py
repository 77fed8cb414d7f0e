"""Times each twin as `from_torch` imports it, with a dynamic batch and length, beside its written program."""

import statistics
import sys
import time

import torch
from lengths import TIME_AXES
from suite import checker, compile_workload, milliseconds, prepared, print_table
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
    print(f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}, PyTorch {torch.__version__}")
    for title, precision in (("In f16", "f16"), ("With default options", None)):
        cases, rows = zip(*(each for name in SUITE for each in measure(name, precision)))
        print(f"\n{title}")
        print_table(cases, rows)
        if wrong := [case for case, row in zip(cases, rows) if not row["Error"] <= row["Bound"]]:
            sys.exit(f"outside the error bound: {wrong}")


if __name__ == "__main__":
    main()
