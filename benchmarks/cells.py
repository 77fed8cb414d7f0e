"""Times custom cells in f16, written and imported from their Python loops, beside PyTorch's loops in CUDA graphs.

The peer is the better of the loop as it is, and the loop with its step compiled.
"""

import argparse
import copy
import math
import sys
from pathlib import Path

import torch
from cell_twins import TWINS
from measuring import captured, in_turns, milliseconds, print_card, print_table
from twins import error, lively

import cgraph

# The cell, its width, and the shape of its input
CASES = [
    *((name, w, (400, n, w)) for name in ("norm_lstm", "slstm") for w in (256, 512) for n in (1, 64)),
    ("min_gru", 256, (50_000, 1, 256)),
    *(("conv_gru", 32, (20, n, 32, 64, 64)) for n in (1, 8)),
    *(("decoder", 512, (n, 512)) for n in (1, 64)),
]
MOST_CAPTURED_STEPS = 1000


def steady(name, width):
    """A twin with lively weights. A norm undoes their gain, so its own is lowered, or rounding would grow to chaos."""
    twin = lively(TWINS[name](width))
    if name == "norm_lstm":
        twin.norm_h.weight.data *= 0.25
    return twin


def written(name, width, twin, **options):
    source = (Path(__file__).with_name("cells") / f"{name}.cgraph").read_text().replace("WIDTH", str(width))
    weights = {f"rnn.{key.removeprefix('gru.')}": tensor for key, tensor in twin.state_dict().items()}
    return cgraph.compile_source(source, weights=weights, **options)


def imported(twin, shape, **options):
    """For any batch, and any length if the input has one."""
    axes = {0: "N"} if len(shape) == 2 else {0: "T", 1: "N"}
    example = torch.randn(*(5, 3)[: len(axes)], *shape[len(axes) :])
    dynamic = {axis: torch.export.Dim(name) for axis, name in axes.items()}
    return cgraph.from_torch(twin, (example,), dynamic_shapes=(dynamic,), **options)


def checker(twin, peer, x):
    """A function that gives a result's error and its bound."""
    exact = copy.deepcopy(twin).to(x.device).double()

    def of_tokens(tokens):
        """How far a chosen token's score is from the best. Rounding may turn one choice, and so all later ones."""
        scores = exact.scores(x.double(), tokens)
        shortfall = scores.amax(2) - scores.gather(2, tokens[..., None])[..., 0]
        return float(shortfall.max()), 2 * float((peer.scores(x, tokens) - scores).abs().max())

    if x.ndim == 2:
        return of_tokens
    references = exact(x[:, -2:].double()), exact(torch.randn_like(x[:, -2:].double()))
    bound = 2 * error(peer(x[:, -2:]), *references)
    return lambda y: (error(y[:, -2:], *references), bound)


def measure(name, width, shape, is_verbose):
    torch.backends.cudnn.benchmark = True
    twin, options = steady(name, width), {"precision": "f16", "device": "cuda"}
    x, peer = torch.randn(shape, device="cuda").half(), copy.deepcopy(twin).cuda().half()
    models = {"Written": written(name, width, twin, **options), "Imported": imported(twin, shape, **options)}
    if name == "norm_lstm":
        plain = f"graph g(x: f32[T, N, {width}]) -> (y) {{ y = lstm(x, {width}) }}"
        models["Plain LSTM"] = cgraph.compile_source(plain, seed=0, **options)
    for model in models.values():
        model(x)
    check, compiled, last = checker(twin, peer, x), copy.deepcopy(peer.to(memory_format=torch.channels_last)), x
    if x.ndim == 5:
        last = x.flatten(0, 1).contiguous(memory_format=torch.channels_last).unflatten(0, shape[:2])
    compiled.step = torch.compile(compiled.step, dynamic=False)
    if is_captured := x.ndim == 2 or len(x) <= MOST_CAPTURED_STEPS:
        compiled(last)
    yield

    times = dict.fromkeys(("Written", "Imported", "Plain LSTM", "Loop", "Compiled step"), math.inf)
    times |= {title: milliseconds(lambda model=model: model(x), "cuda") for title, model in models.items()}
    for title, module in {"Loop": peer, "Compiled step": compiled}.items() if is_captured else ():
        times[title] = milliseconds(captured(module, last), "cuda")
    profile = models["Written"].profile(x)
    times |= {"Kernels": 1e3 * profile.seconds, "Floor": 1e3 * sum(kernel.floor for kernel in profile.kernels)}
    if is_verbose:
        print(profile, flush=True)
    checks = [check(models[title](x)) for title in ("Written", "Imported")]
    ratios = {"Ratio": min(times["Loop"], times["Compiled step"]) / times["Written"]}
    ratios["Error over bound"] = float(torch.tensor([found / bound for found, bound in checks]).max())
    yield {f"{title}, ms": time for title, time in times.items()} | ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="*", help=f"any of {', '.join(TWINS)}; by default all")
    parser.add_argument("--profiles", action="store_true", help="also print each written cell's profile")
    arguments = parser.parse_args()
    chosen = arguments.cells or TWINS
    if unknown := set(chosen) - set(TWINS):
        parser.error(f"there is no cell {', '.join(unknown)}")
    print_card()
    cases = [case for case in CASES if case[0] in chosen]
    rows = in_turns(measure, [(*case, arguments.profiles) for case in cases])
    print_table([(f"{name} {width}", shape[len(shape) > 2 :]) for name, width, shape in cases], rows)
    if not all(row["Error over bound"] <= 1 for row in rows):
        sys.exit("outside the error bound")


if __name__ == "__main__":
    main()
