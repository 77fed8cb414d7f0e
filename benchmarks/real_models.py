"""Imports published models unedited, and compares each with its own runtime at other sizes than the traced ones.

docs/models.md has the method and the table. Exits with 1 if a model is refused or is outside the error bound.
"""

import argparse
import multiprocessing
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from published.trials import Trial

import cgraph

BOUND, TF32_BOUND = 1e-4, 2e-2


def command_line():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--onnx", type=Path, metavar="FOLDER", help="also try every ONNX file under this folder")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="try the models with this in a name")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tf32", action="store_true", help="use the default precision, and not strict f32")
    parser.add_argument("--jobs", type=int, default=1, help="how many models to try at once")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="keep the programs and the expected results")
    parser.add_argument("--load", type=Path, metavar="FOLDER", help="run what was saved, and import nothing")
    return parser.parse_args()


def chosen(arguments):
    """For each model's name, the function that makes its trial."""
    if arguments.load:
        return {path.stem: partial(Trial.load, path) for path in sorted(arguments.load.glob("*.npz"))}
    from published.files import files_in
    from published.modules import MODULES

    modules = {name: partial(module_trial, make) for name, make in MODULES.items()}
    return (files_in(arguments.onnx) if arguments.onnx else {}) | modules


def module_trial(make):
    return make().trial()


def tried(arguments, name, make):
    """A model's row of the table, and whether it passed. Progress and reasons go to the standard error."""
    start, bound = time.perf_counter(), TF32_BOUND if arguments.tf32 else BOUND
    try:
        trial = make()
        if arguments.save:
            arguments.save.mkdir(parents=True, exist_ok=True)
            trial.save(arguments.save / f"{name}.npz")
        whole, stream = trial.run(device=arguments.device, precision=None if arguments.tf32 else "f32")
    except Exception as error:
        print(f"{name}: {error if isinstance(error, cgraph.Error) else traceback.format_exc()}\n", file=sys.stderr)
        return f"| {name} | | {type(error).__name__} | |", False
    streams = "–" if stream is None else "No" if isinstance(stream, str) else f"Yes, {stream:.1e}"
    remark = f"; {stream}" if isinstance(stream, str) else ""
    print(f"{name}: {whole:.1e} in {time.perf_counter() - start:.0f} s{remark}", file=sys.stderr)
    passed = all(error <= bound for error in (whole, stream) if isinstance(error, float))
    return f"| {name} | {trial.route} | {whole:.1e} | {streams} |", passed


def report(makers, arguments):
    """Tries the models, prints the table, and exits if one failed."""
    makers = {name: make for name, make in makers.items() if any(text in name for text in arguments.only)}
    if not makers:
        sys.exit("no model was chosen")
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        rows = [*(pool.map if arguments.jobs > 1 else map)(partial(tried, arguments), makers, makers.values())]
    print("| Model | Route | Error | Streams |\n|---|---|---|---|", *(row for row, _ in rows), sep="\n")
    if failed := [name for name, (_, passed) in zip(makers, rows) if not passed]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    arguments = command_line()
    report(chosen(arguments), arguments)
