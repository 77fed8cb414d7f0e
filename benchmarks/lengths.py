"""Times each workload's larger case in f16 with rows of mixed lengths, beside a full batch with and without a mark.

The peer is PyTorch on the padded batch with no masks, which is less work, and gives wrong results for the short rows.
"""

import copy
import re

import numpy as np
import torch
from measuring import (
    EXAMPLES,
    captured,
    compile_workload,
    exit_if_wrong,
    milliseconds,
    prepared,
    print_card,
    print_table,
)
from twins import SUITE, error

import cgraph

TIME_AXES = {"keyword": 2, "ocr": 3, "basecall": 2, "speech": 3, "enhance": 2}


def marked_source(name):
    mark = rf"graph {name}(\1\2, lengths: i32[N])\3 \1 = with_lengths(\1, lengths, {TIME_AXES[name]})"
    return re.sub(r"graph \w+\((\w+)(.*?)\)( ->.*\{)", mark, (EXAMPLES / f"{name}.cgraph").read_text())


def errors(name, twin, peer, x, lengths, y):
    """Of the shortest row, against the twin on that row alone."""
    row, exact = int(lengths.argmin()), copy.deepcopy(twin).cuda().double()
    alone = x[row, None].narrow(TIME_AXES[name], 0, int(lengths[row])).contiguous()
    reference, other = exact(alone.double()), exact(torch.randn_like(alone.double()))
    found = y[row, None, :, : reference.shape[2]] if name == "enhance" else y[: len(reference), row, None]
    return {"Error": error(found, reference, other), "Bound": 2 * error(peer(alone), reference, other)}


@torch.no_grad()
def measure(name, shape):
    twin, peer, laid_out = prepared(name, shape, "cuda", half=True)
    options, x, steps = {"precision": "f16", "device": "cuda"}, laid_out.contiguous(), shape[TIME_AXES[name]]
    plain = compile_workload(name, twin, **options)
    model = cgraph.compile_source(marked_source(name), weights=twin.state_dict(), **options)
    full, mixed = np.full(shape[0], steps, np.int32), np.random.default_rng(0).integers(steps // 4, steps, shape[0])
    mixed = np.append(mixed[1:], steps).astype(np.int32)
    runs = {
        "Mixed, ms": lambda: model(x, mixed),
        "Full, ms": lambda: model(x, full),
        "No lengths, ms": lambda: plain(x),
        "PyTorch CUDA graph, ms": captured(peer, laid_out),
    }
    row = {title: milliseconds(run, "cuda") for title, run in runs.items()}
    row |= {f"Over {base.lower()}": row["Mixed, ms"] / row[f"{base}, ms"] for base in ("Full", "No lengths")}
    torch.backends.cudnn.benchmark = False
    return row | errors(name, twin, peer, x, mixed, model(x, mixed))


def main():
    print_card()
    cases = [(name, shapes[1]) for name, (_, shapes) in SUITE.items()]
    rows = [measure(*case) for case in cases]
    print_table(cases, rows)
    exit_if_wrong(cases, rows)


if __name__ == "__main__":
    main()
