"""The commands: a thin layer on the Python API."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import cgraph
from cgraph.cli import files
from cgraph.compiler.checker.program import check as check_graph
from cgraph.compiler.checker.program import graph_names
from cgraph.compiler.importers.entry import import_onnx
from cgraph.compiler.ir.printing import signature
from cgraph.compiler.lengths.derive import derive_lengths
from cgraph.grammar.diagnostics import Source, reported
from cgraph.runtime.caches.disk import LIMITS, DiskCache, cache_folder
from cgraph.runtime.doctor import findings
from cgraph.runtime.model import STAGES, made_up_inputs
from cgraph.runtime.options import PRECISIONS, RNN_PATHS
from cgraph.runtime.saved import encoded

_FILE = click.Path(dir_okay=False, path_type=Path)


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except cgraph.Error as error:
            click.echo(error if isinstance(error, cgraph.CompileError) else f"error: {error}", err=True)
            context.exit(1)


def _takes_program(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--graph", help="Which graph of the file.")(command)
    return click.argument("program", type=_FILE)(command)


def _takes_lowering(command: Callable[..., None]) -> Callable[..., None]:
    paths, precisions = click.Choice(RNN_PATHS), click.Choice(PRECISIONS)
    command = click.option("--rnn", type=paths, default="auto", help="Force a path for recurrent layers.")(command)
    help = "Convert the graph's floats. f32 also turns TF32 off."
    return click.option("--precision", type=precisions, help=help)(command)


_takes_cache = click.option(
    "--cache-dir", type=click.Path(path_type=Path), help="By default CGRAPH_CACHE_DIR, or ~/.cache/cgraph."
)


def _takes_planning(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--workspace-limit", type=int, help="The most scratch bytes for one kernel.")(command)
    command = click.option("--deterministic", is_flag=True, help="Give the same bits at every run.")(command)
    return _takes_cache(command)


def _takes_running(command: Callable[..., None]) -> Callable[..., None]:
    command = _takes_lowering(_takes_planning(command))
    command = click.option("--device", default="auto", help="auto, cpu, cuda or cuda:1.")(command)
    command = click.option("--seed", default=0, help="For the initializers.")(command)
    help = "A .safetensors or .npz file. Without it, initializers run."
    return click.option("--weights", type=_FILE, help=help)(command)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="cgraph-compiler")
def main() -> None:
    """Check, run, profile, tune and inspect .cgraph programs. An .onnx file or a saved model serves as one too."""


@main.command()
@_takes_program
def check(program: Path, graph: str | None) -> None:
    """Report a program's mistakes, or else the type of each graph."""
    source = files.source_of(program)
    names: list[str | None] = [graph] if graph else [*graph_names(source)] or [None]
    for name in names:
        with reported(source):
            click.echo(signature(derive_lengths(check_graph(source, name))[0]))


@main.command()
@_takes_program
@click.argument("inputs", nargs=-1)
@click.option("-o", "--output", type=_FILE, help="A .npy file for one result, or a .npz file for any number.")
@_takes_running
def run(program: Path, inputs: tuple[str, ...], output: Path | None, **options: Any) -> None:
    """Run a program on arrays from files. With no --output, print the results.

    Each input is a .npy file, in order; NAME=FILE.npy; or a .npz file of arrays by name.
    """
    model = files.model_of(program, **options)
    if output:
        files.check_destination(output, list(model.outputs))
    positional, named = files.read_inputs(inputs, list(model.inputs))
    results = model(*positional, **named)
    arrays = dict(zip(model.outputs, results if isinstance(results, tuple) else [results]))
    if output:
        files.write_outputs(output, arrays)
    for name, array in arrays.items():
        click.echo(f"{name}: {model.outputs[name].dtype}{list(array.shape)}" + ("" if output else f"\n{array}"))


@main.command()
@_takes_program
@click.argument("inputs", nargs=-1)
@_takes_running
def profile(program: Path, inputs: tuple[str, ...], **options: Any) -> None:
    """Time each kernel, and set it against the card's arithmetic and memory limits.

    INPUTS are files, as for `run`, or else dimensions, such as N=8 W=256, at which inputs are made up.
    """
    model = files.model_of(program, **options)
    names = [each.partition("=")[0] if "=" in each else "" for each in inputs]
    if all(name.isidentifier() and name not in model.inputs for name in names):
        click.echo(model.profile(**made_up_inputs(model, _sizes(inputs))), nl=False)
    else:
        positional, named = files.read_inputs(inputs, list(model.inputs))
        click.echo(model.profile(*positional, **named), nl=False)


@main.command()
@_takes_program
@click.argument("dims", nargs=-1)
@click.option("--stage", type=click.Choice(STAGES), default="optimized", show_default=True)
@_takes_lowering
def dump(program: Path, dims: tuple[str, ...], stage: str, **options: Any) -> None:
    """Print one stage of compilation. DIMS, such as N=8 W=256, fill in symbolic dimensions."""
    sizes = _sizes(dims)
    click.echo(files.model_of(program, device="cpu", **options).dump(stage, **sizes), nl=False)


@main.command()
@_takes_program
@click.argument("dims", nargs=-1)
@click.option("--weights", type=_FILE, help="A .safetensors or .npz file. The results serve any weights.")
@click.option("--device", default="cuda", help="cuda or cuda:1.")
@_takes_lowering
@_takes_planning
def tune(program: Path, dims: tuple[str, ...], **options: Any) -> None:
    """Time the candidates at DIMS, such as N=8 W=256, and keep the winners in the cache."""
    sizes = _sizes(dims)
    click.echo(files.model_of(program, **options).tune(**sizes), nl=False)


@main.command("import")
@click.argument("model", type=_FILE)
@click.option("-o", "--output", type=click.Path(path_type=Path), help="A .cgraph file, or a folder for it.")
@click.option("--force", is_flag=True, help="Replace files that are there already.")
def import_(model: Path, output: Path | None, force: bool) -> None:
    """Write an ONNX model as a .cgraph program, with its weights in a .safetensors beside it."""
    program = output or model.parent
    program = program / f"{model.stem}.cgraph" if program.is_dir() else program
    if program.suffix != ".cgraph":
        raise click.BadParameter(f"{str(program)!r} is neither a .cgraph file nor a folder", param_hint="--output")
    imported, weights = import_onnx(model), program.with_suffix(".safetensors")
    checked = signature(check_graph(Source(imported.text, f"<imported from {model}>")))
    files.write_all({weights: encoded(imported.weights), program: imported.text.encode()}, force)
    click.echo(f"{checked}\nwrote {program} and {weights}")


@main.command()
@click.argument("action", type=click.Choice(["show", "clear"]), default="show")
@_takes_cache
def cache(action: str, cache_dir: Path | None) -> None:
    """Show or clear the plans, compiled kernels and tuning results on disk."""
    disk = DiskCache(cache_folder(cache_dir))
    try:
        if action == "clear":
            disk.clear()
        usage = {kind: disk.usage(kind) for kind in LIMITS}
    except OSError as error:
        raise cgraph.Error(f"cannot {action} `{disk.folder}`: {error.strerror}") from None
    click.echo(disk.folder)
    for kind, (count, size) in usage.items():
        click.echo(f"  {kind:<8}{count:>6} files{size / 2**20:>8.1f} of {LIMITS[kind] >> 20} MiB")


@main.command()
def doctor() -> None:
    """Check the driver, the card and the libraries, and run a small fused graph."""
    faults = 0
    for subject, healthy, text in findings():
        click.echo(f"{'ok' if healthy else 'FAULT':<6}{subject:<16}{text}")
        faults += not healthy
    if faults:
        raise cgraph.DeviceError('models cannot run on a GPU here; they still run with device="cpu"')


def _sizes(dims: tuple[str, ...]) -> dict[str, int]:
    sizes = {}
    for name, _, size in (dim.partition("=") for dim in dims):
        if not size.isdecimal():
            raise click.BadParameter(f"{name!r} needs a size, as in N=8", param_hint="DIMS")
        sizes[name] = int(size)
    return sizes
