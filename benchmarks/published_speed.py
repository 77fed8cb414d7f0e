"""Times published models, imported and untuned, beside PyTorch's best, in f16, and checks the results.

PyTorch runs each module in half precision, or under autocast if that fails, with `cudnn.benchmark`: eagerly, in a CUDA
graph, and compiled. The models need the packages that docs/models.md lists.
"""

import argparse
import contextlib
import copy
import math
import tempfile
from functools import partial

import torch
from measuring import captured, exit_if_wrong, in_turns, milliseconds, print_card, print_ratios, print_table
from published.modules import MODULES, arrays

# For each model: its large batch, and its length, which is four seconds where that is of audio.
SIZES = {
    "DeepFilterNet3": (32, 400),
    "DPRNN-TasNet": (16, 32_000),
    "DCCRN": (16, 64_000),
    "Tacotron2 encoder": (64, 150),
    "EnCodec encoder": (16, 96_000),
    "EnCodec decode": (16, 300),
    "denoiser dns48": (16, 64_000),
    "silero_vad.jit 16 kHz": (1024,),
}
FORMS = ("PyTorch eager, ms", "CUDA graph, ms", "Compiled, ms")


def on_card(tensor):
    """An input in f16 on the card. Lengths stay on the host, where PyTorch needs them."""
    if tensor.is_floating_point():
        return tensor.half().cuda()
    return tensor if tensor.ndim == 1 else tensor.cuda()


def widened(inputs):
    return [each.float() if each.is_floating_point() else each for each in inputs]


def in_half(module, inputs):
    """The module to time, in half precision if that runs, and a function that binds it to the inputs."""

    def under_autocast(run, wide):
        with torch.autocast("cuda"):
            return run(*wide)

    half = copy.deepcopy(module).half()
    with contextlib.suppress(RuntimeError):
        half(*inputs)
        return half, lambda run: partial(run, *inputs)
    # Autocast leaves complex numbers alone, and few operations take them in half precision.
    torch.view_as_complex = lambda pairs, as_complex=torch.view_as_complex: as_complex(pairs.float())
    return module, lambda run: partial(under_autocast, run, widened(inputs))


def if_it_runs(make):
    """The function that `make` gives, once it has run. Not every module can be captured or compiled."""
    try:
        (run := make())()
        torch.cuda.synchronize()
    except Exception:
        return None
    return run


def in_graph(run):
    """The milliseconds of `run` in a CUDA graph, or infinity if it cannot be captured.

    The graph is timed at once. A module that flattens its weights at each call frees memory that the graph reads,
    and the next capture would give that back to the driver.
    """
    graph = if_it_runs(lambda: captured(run))
    return milliseconds(graph, "cuda") if graph else math.inf


def measure(name, size, compiles):
    torch.manual_seed(0)
    subject, cache = MODULES[name](), tempfile.TemporaryDirectory()
    model = subject.imported(precision="f16", device="cuda", cache_dir=cache.name)
    inputs = [on_card(each) for each in subject.draw(*size)]
    results = arrays(model(*inputs))
    subject.module.cuda()
    torch.backends.cudnn.allow_tf32 = False
    exact = subject.call(widened(inputs), size)
    torch.backends.cudnn.allow_tf32 = True
    peer, bind = in_half(subject.module, inputs)
    compiled = if_it_runs(lambda: bind(torch.compile(peer, dynamic=False))) if compiles else None
    yield

    ours = milliseconds(lambda: model(*inputs), "cuda")
    error = max(exact.error(results), exact.error(arrays(model(*inputs))))
    torch.backends.cudnn.benchmark = True
    eager, bound = milliseconds(bind(peer), "cuda"), 2 * exact.error(arrays(bind(peer)()))
    alone = milliseconds(compiled, "cuda") if compiled else math.inf
    times = [eager, in_graph(bind(peer)), min(alone, in_graph(compiled)) if compiled else alone]
    yield {"cgraph, ms": ours, **dict(zip(FORMS, times)), "Ratio": min(times) / ours, "Error": error, "Bound": bound}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="time the models with this in a name")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    arguments = parser.parse_args()
    names = [name for name in SIZES if any(text in name for text in arguments.only)]
    if not names:
        parser.error("no model was chosen")
    cases = [(name, (batch, *SIZES[name][1:])) for name in names for batch in (1, SIZES[name][0])]
    rows = in_turns(partial(measure, compiles=not arguments.no_compile), cases)
    print_card()
    print_table(cases, rows)
    print_ratios(rows)
    exit_if_wrong(cases, rows)


if __name__ == "__main__":
    main()
