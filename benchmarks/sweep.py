"""Times every kind of kernel at awkward shapes, and lists them by their distance from the card's limit, worst first.

Each case is first compiled and checked against the NumPy back end, by several processes. It is then timed alone.
"""

import argparse
import functools
import math
import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from sweep_cases import CASES

import cgraph

LAUNCH_MICROSECONDS = 3
BOUND = 4e-3
TYPES = {"f16": np.float16, "f32": np.float32, "i64": np.int64}
INDICES_BELOW = 1000


@functools.cache
def numbers(dtype):
    """A supply to fill inputs from. Its length is prime, so that no two rows are alike."""
    random, count = np.random.default_rng(0), 1_000_003
    drawn = random.integers(0, INDICES_BELOW, count) if dtype == "i64" else random.standard_normal(count)
    return drawn.astype(TYPES[dtype])


def arrays(inputs):
    """An array for each input of a case."""
    typed = re.findall(r"(\w+)\[(.*?)\]", inputs)
    shapes = [[int(size.rpartition("=")[2]) for size in sizes.split(",")] for _, sizes in typed]
    return [np.resize(numbers(dtype)[k:], shape) for k, ((dtype, _), shape) in enumerate(zip(typed, shapes))]


def compiled(inputs, expression, device):
    source = f"graph g({re.sub(r'=[0-9_]+', '', inputs)}) -> (y) {{ y = {expression} }}"
    return cgraph.compile_source(source, seed=0, device=device)


def error(case, device):
    """The largest difference from the NumPy back end, as a share of the largest result."""
    given = arrays(case[0])
    found, expected = (compiled(*case, each)(*given).astype(np.float32) for each in (device, "cpu"))
    return float(np.abs(found - expected).max() / np.abs(expected).max())


def timed(case, device):
    """A case's time and floor in microseconds, and what ran."""
    given = arrays(case[0])
    if device == "cuda":
        import cupy

        given = map(cupy.asarray, given)
    kernels = compiled(*case, device).profile(*given).kernels
    engines = "; ".join(engine.removeprefix("generated ") for each in kernels for engine, _ in each.launches)
    return 1e6 * sum(each.seconds for each in kernels), 1e6 * sum(each.floor or 0 for each in kernels), engines


def check(cases, device, jobs):
    """Prints the cases whose results are wrong, and gives how many there are."""
    wrong = 0
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        for case, found in zip(cases, pool.map(functools.partial(error, device=device), cases)):
            if math.isnan(found) or found > BOUND:
                print(f"`{case[1]}` of `{case[0]}` is off by {found:.1e}", flush=True)
                wrong += 1
    print(f"{len(cases) - wrong} of {len(cases)} results are right", flush=True)
    return wrong


def print_times(cases, device):
    rows = []
    for case in cases:
        time, floor, engines = timed(case, device)
        rows.append((time / (floor + LAUNCH_MICROSECONDS), time, floor, *case, engines))
    print(f"\nThe ratio is the time over the floor and {LAUNCH_MICROSECONDS} µs for a launch.\n")
    print("| Ratio | µs | Floor µs | Inputs | Expression | Runs as |\n|---|---|---|---|---|---|")
    for row in sorted(rows, reverse=True):
        print("| {:.1f} | {:,.1f} | {:,.1f} | `{}` | `{}` | {} |".format(*row), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--matching", default="", help="only the cases whose expression has this regular expression")
    parser.add_argument("--only", choices=["check", "time"], help="do just one of the two")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 8), help="processes that compile and check")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    options = parser.parse_args()
    if unknown := set(options.kinds) - set(CASES):
        parser.error(f"there is no kind {unknown.pop()!r}")
    cases = [case for kind in options.kinds or CASES for case in CASES[kind] if re.search(options.matching, case[1])]
    wrong = options.only != "time" and check(cases, options.device, options.jobs)
    if options.only != "check":
        print_times(cases, options.device)
    if wrong:
        sys.exit("some results are outside the error bound")


if __name__ == "__main__":
    main()
