"""Sets single layers in f32 beside PyTorch's, both with their default options, for speed and for accuracy."""

import copy
import sys
import tempfile

import torch
from measuring import captured, compile_workload, milliseconds, print_card
from torch import nn
from twins import CUSTOM_CELL, lively

import cgraph

ALLOWED = 2  # times PyTorch's error: two orders of summing differ by about as much


class Scores(nn.Module):
    def forward(self, x):
        return x @ (x - 100).mT


def far_from_zero(*shape):
    return 100 + torch.randn(shape)


def cases():
    """Each one's title, module and input."""
    for rows, features, out in [
        (64, 256, 64),
        (4096, 256, 64),
        (4096, 1024, 1024),
        (65536, 384, 1024),
        (8, 4096, 4096),
    ]:
        yield f"`linear` of {rows:,} × {features:,} to {out:,}", nn.Linear(features, out), far_from_zero(rows, features)
    for shape in [(8, 100, 64), (64, 512, 64)]:
        yield f"`matmul` of {' × '.join(map(str, shape))} by its transpose", Scores(), far_from_zero(*shape)
    yield "`conv1d` of 64 channels", nn.Conv1d(64, 64, 3), torch.randn(32, 64, 1000)
    yield "`lstm` of 256", nn.LSTM(256, 256), torch.randn(200, 32, 256)
    yield "`gru` of 256", nn.GRU(256, 256), torch.randn(200, 32, 256)
    yield "`lstm` of 64, no bias, near 1e-11", nn.LSTM(64, 64, bias=False), 1e-11 * torch.randn(200, 32, 64)


def first(result):
    return result[0] if isinstance(result, tuple) else result


@torch.no_grad()
def measure(title, module, x, model):
    peer, x = copy.deepcopy(module).cuda(), x.cuda()
    exact = first(copy.deepcopy(peer).double()(x.double()))
    errors = [float((first(run(x)) - exact).norm() / exact.norm()) for run in (model, peer)]
    times = [milliseconds(run, "cuda") for run in (lambda: model(x), captured(peer, x))]
    print(f"| {title} | {times[0]:.3f} | {times[1]:.3f} | {errors[0]:.1e} | {errors[1]:.1e} |", flush=True)
    return errors[0] <= ALLOWED * errors[1]


def main():
    print_card()
    print("\n| Layer | cgraph, ms | PyTorch in a CUDA graph, ms | Error | PyTorch's error |\n" + "|---" * 5 + "|")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as cache:
        options = {"device": "cuda", "cache_dir": cache}
        held = [measure(title, module, x, cgraph.from_torch(module, x, **options)) for title, module, x in cases()]
        twin = lively(CUSTOM_CELL["ligru"][0]())
        model = compile_workload("ligru", twin, **options)
        held.append(measure("`examples/ligru.cgraph`", twin, torch.randn(64, 40, 400), model))
    if not all(held):
        sys.exit("less accurate than PyTorch")


if __name__ == "__main__":
    main()
