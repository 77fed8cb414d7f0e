"""Times a forward and a backward pass beside PyTorch's best, and checks the gradients as it goes. Its tables:

- `suite`: the five networks at their larger batch, under autocast to f16 and to bf16.
- `lstm`: one layer over 1,024 steps, in f16.
- `cells`: `ligru` and a layer-norm LSTM, in f16.

Both sides keep f32 parameters, so each converts them at every call. On the CPU it runs small cases in f32.
"""

import argparse
import copy
import gc
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from cell_twins import NormLstm
from measuring import EXAMPLES, captured, exit_if_wrong, milliseconds, print_card, print_ratios
from torch import nn
from tqdm import tqdm
from twins import CUSTOM_CELL, SUITE, Enhance, lively

import cgraph

TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
BOUNDS = {"f16": 1e-2, "bf16": 8e-2, "f32": 1e-2}  # even in f32, one activation may round across a kink
CHECKED_ROWS = 2


class Lstm(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.rnn = nn.LSTM(hidden, hidden)

    def forward(self, x):
        return self.rnn(x)[0]


class CausalEnhance(Enhance):
    """It drops a layer's last frame before the norm, as the program does. Only a batch's statistics can tell."""

    def forward(self, x):
        skips = []
        for layer in self.down:
            skips.append(x := F.elu(layer.norm(layer.conv(x)[:, :, :-1])))
        x = self.rnn(x.transpose(1, 2).flatten(2))[0].unflatten(2, (256, 4)).transpose(1, 2)
        for layer in self.up:
            x = layer.norm(layer.conv(torch.cat([x, skips.pop()], 1))[:, :, :-1])
            x = F.elu(x) if skips else F.softplus(x)
        return x


def workload(name, shape):
    """The twin, the program, the name of each of the twin's tensors in it, and the axis of the input's batch."""
    if name == "lstm":
        source = f'graph layer(x: f32[T, N, {shape[2]}]) -> (y) {{ y = lstm(x, {shape[2]}, name="rnn") }}'
        return Lstm(shape[2]), source, "{}".format, 1
    if name == "norm_lstm":
        source = Path(__file__).with_name("cells").joinpath("norm_lstm.cgraph").read_text()
        return NormLstm(shape[2]), source.replace("WIDTH", str(shape[2])), "rnn.{}_l0".format, 1
    twin = CausalEnhance if name == "enhance" else (SUITE | CUSTOM_CELL)[name][0]
    return twin(), (EXAMPLES / f"{name}.cgraph").read_text(), "{}".format, 0


def cases(table, device):
    if table == "suite":
        shapes = {name: shapes[1] for name, (_, shapes) in SUITE.items()} | {"basecall": (64, 1, 6000)}
        found = [(name, shape, precision) for precision in ("f16", "bf16") for name, shape in shapes.items()]
    elif table == "lstm":
        found = [("lstm", (1024, batch, hidden), "f16") for hidden in (128, 256, 512, 768) for batch in (16, 64)]
    else:
        found = [("ligru", CUSTOM_CELL["ligru"][1][1], "f16"), ("norm_lstm", (400, 64, 256), "f16")]
    if device == "cuda":
        return found
    small = {name: shapes[0] for name, (_, shapes) in (SUITE | CUSTOM_CELL).items()} | {"basecall": (1, 1, 600)}
    return [*dict.fromkeys((name, small.get(name, (64, 2, 128)), "f32") for name, _, _ in found)]


def step_of(module, precision, device):
    """A function from an input to the gradients of a loss in which every element of the result counts differently."""
    parameters, cotangents = [*module.parameters()], {}

    def step(x):
        with torch.autocast(device, TYPES[precision], enabled=precision != "f32", cache_enabled=False):
            y = module(x)
        if y.shape not in cotangents:
            cotangents[y.shape] = torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y) / 16
        return torch.autograd.grad(y, parameters, cotangents[y.shape])

    return step


def gradient_error(module, names, exact, x, precision, device):
    """The distance of all the gradients from those in float64, as a share of their size."""
    found = dict(zip(dict(module.named_parameters()), step_of(module, precision, device)(x)))
    squares = sum((found[names(name)].double() - each).square().sum() for name, each in exact.items())
    return float((squares / sum(each.square().sum() for each in exact.values())).sqrt())


def peak_mib(step, x):
    """What a step needs at most: from PyTorch's allocator, and whatever else it takes from the card and keeps."""
    gc.collect()
    torch.cuda.empty_cache()
    outside = -torch.cuda.mem_get_info()[0] - torch.cuda.memory_reserved()
    for _ in range(2):  # the first tries engines, and is not counted
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(x)
    kept = -torch.cuda.mem_get_info()[0] - torch.cuda.memory_reserved() - outside
    return (torch.cuda.max_memory_allocated() - before + max(kept, 0)) / 2**20


def measure(name, shape, precision, device):
    twin, source, names, axis = workload(name, shape)
    twin, x = lively(twin).train().to(device), torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(device)
    weights = {names(own): each for own, each in twin.state_dict().items()}
    ours, sample = (
        cgraph.compile_source(source, weights=weights, device=device).to_torch(),
        x.narrow(axis, 0, min(shape[axis], CHECKED_ROWS)),
    )
    double = copy.deepcopy(twin).double()
    exact = dict(zip(dict(twin.named_parameters()), step_of(double, "f32", device)(sample.double())))
    step, peer = (step_of(each, precision, device) for each in (ours, twin))
    row = {"cgraph, MiB": peak_mib(step, x), "PyTorch, MiB": peak_mib(peer, x)} if device == "cuda" else {}
    own, peers = [milliseconds(lambda: step(x), device)], {"PyTorch eager, ms": milliseconds(lambda: peer(x), device)}
    if device == "cuda":
        own.append(milliseconds(captured(step, x), device))
        peers["CUDA graph, ms"] = milliseconds(captured(peer, x), device)
        compiled = step_of(compiled_form(twin, name), precision, device)
        peers["Compiled, ms"] = math.inf if name in ("lstm", "ligru") else milliseconds(captured(compiled, x), device)
    row |= {"cgraph, ms": min(own), **peers, "Ratio": min(peers.values()) / min(own)}
    theirs = gradient_error(twin, "{}".format, exact, sample, precision, device)
    error = gradient_error(ours, names, exact, sample, precision, device)
    return row | {"Error": error, "PyTorch's error": theirs, "Bound": max(BOUNDS[precision], 2 * theirs)}


def compiled_form(twin, name):
    """A loop has its step compiled, since all 400 would be unrolled."""
    if name != "norm_lstm":
        return torch.compile(twin, dynamic=False)
    twin = copy.deepcopy(twin)
    twin.step = torch.compile(twin.step, dynamic=False)
    return twin


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["suite", "lstm", "cells"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    if arguments.device == "cuda":
        torch.backends.cudnn.benchmark = True
        print_card()
    chosen = cases(arguments.table, arguments.device)
    rows = [measure(*case, arguments.device) for case in tqdm(chosen, leave=False)]
    print(f"| Workload | Input | Precision | {' | '.join(rows[0])} |\n{'|---' * (len(rows[0]) + 3)}|")
    for (name, shape, precision), row in zip(chosen, rows):
        print(f"| {name} | {list(shape)} | {precision} | {' | '.join(f'{each:.3g}' for each in row.values())} |")
    print_ratios(rows)
    exit_if_wrong(chosen, rows)


if __name__ == "__main__":
    main()
