"""Times `basecall` at large batches, untuned and in f16, in millions of samples a second, beside eager PyTorch."""

import argparse

import torch
from measuring import checker, compile_workload, exit_if_wrong, milliseconds, prepared, print_card, print_table

BATCHES, SAMPLES = (512, 640, 768, 1024, 1536, 2048, 3328), 6000


@torch.no_grad()
def measure(name, shape):
    twin, peer, x = prepared(name, shape, "cuda", half=True)
    model, check = compile_workload(name, twin, precision="f16", device="cuda"), checker(name, twin, x)
    torch.backends.cudnn.benchmark = False
    ours, theirs = (x.numel() / milliseconds(lambda run=run: run(x), "cuda") / 1e3 for run in (model, peer))
    row = {"cgraph, M/s": ours, "PyTorch, M/s": theirs, "Ratio": ours / theirs}
    return row | {"Error": check(model(x)), "Bound": 2 * check(peer(x))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("batches", nargs="*", type=int, default=BATCHES)
    cases = [("basecall", (batch, 1, SAMPLES)) for batch in parser.parse_args().batches]
    print_card()
    rows = [measure(*case) for case in cases]
    print_table(cases, rows)
    exit_if_wrong(cases, rows)


if __name__ == "__main__":
    main()
