"""Times a forward and a backward pass beside PyTorch's best, and checks the gradients as it goes. Its tables:

- `suite`: the five networks at their larger batch, under autocast to f16 and to bf16.
- `lstm`: one layer over 1,024 steps, in f16, also beside cuDNN's best algorithm.
- `cells`: `ligru` and a layer-norm LSTM, in f16.

Both sides keep f32 parameters, so each converts them at every call. On the CPU it runs small cases in f32.
"""

import argparse
import contextlib
import copy
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from cells import steady
from cudnn_lstm import ALGORITHMS, Unsupported, lstm_step
from measuring import EXAMPLES, captured, exit_if_wrong, in_turns, milliseconds, print_card, print_ratios, table_cell
from torch import nn
from tqdm import tqdm
from twins import CUSTOM_CELL, SUITE, Enhance, lively

import cgraph

TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
BOUNDS = {"f16": 1e-2, "bf16": 8e-2, "f32": 1e-2}  # even in f32, one activation may round across a kink
MOST_ERROR = 0.75  # so that a gradient of zeros always fails
INPUT = "the input"
LAYERS = ("lstm", "norm_lstm")  # as within a network, their inputs get gradients too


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
    """The twin, the program, and the name of each of the twin's tensors in it."""
    if name == "lstm":
        source = f'graph layer(x: f32[T, N, {shape[2]}]) -> (y) {{ y = lstm(x, {shape[2]}, name="rnn") }}'
        return lively(Lstm(shape[2])), source, "{}".format
    if name == "norm_lstm":
        source = Path(__file__).with_name("cells").joinpath("norm_lstm.cgraph").read_text()
        return steady(name, shape[2]), source.replace("WIDTH", str(shape[2])), "rnn.{}_l0".format
    twin = CausalEnhance if name == "enhance" else (SUITE | CUSTOM_CELL)[name][0]
    return lively(twin()), (EXAMPLES / f"{name}.cgraph").read_text(), "{}".format


def cases(table, device):
    """A list of cases for each precision."""
    if table == "suite":
        shapes = [*({name: shapes[1] for name, (_, shapes) in SUITE.items()} | {"basecall": (64, 1, 6000)}).items()]
    elif table == "lstm":
        shapes = [("lstm", (1024, batch, hidden)) for hidden in (128, 256, 512, 768) for batch in (16, 64)]
    else:
        shapes = [("ligru", CUSTOM_CELL["ligru"][1][1]), ("norm_lstm", (400, 64, 256))]
    if device == "cuda":
        precisions = ["f16", "bf16"] if table == "suite" else ["f16"]
        return [[(*each, precision) for each in shapes] for precision in precisions]
    small = {name: shapes[0] for name, (_, shapes) in (SUITE | CUSTOM_CELL).items()} | {"basecall": (1, 1, 600)}
    return [[*dict.fromkeys((name, small.get(name, (64, 2, 128)), "f32") for name, _ in shapes)]]


def step_of(module, precision, device):
    """A function from an input to the gradients of a loss in which every element of the result counts differently."""
    parameters, cotangents = [*module.parameters()], {}

    @torch.enable_grad()
    def step(x):
        with torch.autocast(device, TYPES[precision], enabled=precision != "f32", cache_enabled=False):
            y = module(x)
        if y.shape not in cotangents:
            cotangents[y.shape] = torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y) / 16
        with torch.autograd.set_multithreading_enabled(False):  # so that it chooses cuDNN's engines in this thread
            return torch.autograd.grad(y, [*parameters, x] if x.requires_grad else parameters, cotangents[y.shape])

    return step


def by_name(module, gradients):
    return dict(zip([*dict(module.named_parameters()), INPUT], gradients))


def gradient_error(found, exact):
    """The largest distance of a gradient from that in float64, as a share of its size.

    One that should be zero, as that of a bias before a batch norm, is measured against the largest.
    """
    sizes = {name: float(each.norm()) for name, each in exact.items()}
    largest = max(sizes.values())
    errors = ((found[name] - exact[name]).norm() / (n if n > 1e-9 * largest else largest) for name, n in sizes.items())
    return float(torch.stack([*errors]).max())


def peak_mib(step, x):
    """The most that a step takes from PyTorch's allocator, which serves both sides. The gradients count."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(x)
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def replayed(step, x, results=None):
    """The time of a step as a CUDA graph. What that gives is put last in `results`."""
    time = milliseconds(captured(step if results is None else lambda x: results.append(step(x)), x), "cuda")
    torch.cuda.empty_cache()
    return time


def best_of_cudnn(x):
    times = []
    for algorithm in ALGORITHMS:
        with contextlib.suppress(Unsupported):
            times.append(replayed(lstm_step(algorithm, x.shape), x.detach().half()))
    return min(times)


def compiled_form(twin):
    """A loop has its step compiled, since all 400 would be unrolled."""
    if not hasattr(twin, "step"):
        return torch.compile(twin, dynamic=False)
    twin = copy.deepcopy(twin)
    twin.step = torch.compile(twin.step, dynamic=False)
    return twin


def measure(name, shape, precision, device):
    """Compiles, yields, and then yields the row."""
    twin, source, names = workload(name, shape)
    twin, x = twin.train().to(device), torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(device)
    x.requires_grad_(name in LAYERS)
    weights = {names(own): each for own, each in twin.state_dict().items()}
    ours = cgraph.compile_source(source, weights=weights, device=device).to_torch()
    step, peer, compiled = (step_of(each, precision, device) for each in (ours, twin, compiled_form(twin)))
    step(x)
    if device == "cuda":
        compiled(x)
        torch.cuda.empty_cache()
    yield

    exact = step_of(copy.deepcopy(twin).double(), "f32", device)(x.double())
    exact = by_name(twin, exact)
    torch.cuda.empty_cache()
    torch.backends.cudnn.benchmark = True  # before the peer's first call here, whose choices it keeps
    theirs, results = gradient_error(by_name(twin, peer(x)), exact), [step(x)]
    own = {"cgraph, ms": milliseconds(lambda: step(x), device)}
    peers, memory = {"PyTorch eager, ms": milliseconds(lambda: peer(x), device)}, {}
    if device == "cuda":
        memory = {"cgraph, MiB": peak_mib(step, x), "PyTorch, MiB": peak_mib(peer, x)}
        own["In a CUDA graph, ms"] = replayed(step, x, results)
        layouts = [torch.channels_last] if x.ndim == 4 else []
        others = (step_of(copy.deepcopy(twin).to(memory_format=each), precision, device) for each in layouts)
        peers["PyTorch's graph, ms"] = min(replayed(each, x) for each in (peer, *others))
        peers["Compiled, ms"] = replayed(compiled, x)
        peers |= {"cuDNN, ms": best_of_cudnn(x)} if name == "lstm" else {}
    exact = {name if name == INPUT else names(name): each for name, each in exact.items()}
    error = np.max([gradient_error(by_name(ours, each), exact) for each in results])
    errors = {"Error": error, "PyTorch's error": theirs, "Bound": min(MOST_ERROR, max(BOUNDS[precision], 2 * theirs))}
    yield own | peers | {"Ratio": min(peers.values()) / min(own.values())} | memory | errors


def print_table(chosen, rows):
    print(f"\n| Workload | Input | Precision | {' | '.join(rows[0])} |\n{'|---' * (len(rows[0]) + 3)}|")
    for (name, shape, precision), row in zip(chosen, rows):
        print(f"| {name} | {list(shape)} | {precision} | {' | '.join(map(table_cell, row, row.values()))} |")
    print_ratios(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=["suite", "lstm", "cells"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    tables = [each for table in arguments.tables for each in cases(table, arguments.device)]
    chosen = [case for table in tables for case in table]
    if arguments.device == "cuda":
        print_card()
        rows = in_turns(measure, [(*case, "cuda") for case in chosen])
    else:
        rows = [[*measure(*case, "cpu")][-1] for case in tqdm(chosen, leave=False)]
    found = dict(zip(chosen, rows))
    for table in tables:
        print_table(table, [found[case] for case in table])
    exit_if_wrong(chosen, rows)


if __name__ == "__main__":
    main()
