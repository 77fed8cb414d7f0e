"""The commands: a thin layer on the Python API."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import cgraph
from cgraph.cli import files
from cgraph.compiler.checker.program import check as check_graph
from cgraph.compiler.checker.program import graph_names
from cgraph.compiler.ir.printing import signature
from cgraph.grammar.source import from_file
from cgraph.runtime.compiling import PRECISIONS
from cgraph.runtime.model import STAGES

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


_takes_precision = click.option(
    "--precision", type=click.Choice(PRECISIONS), help="Convert the graph's floats. f32 also turns TF32 off."
)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="cgraph-compiler")
def main() -> None:
    """Check, run and inspect .cgraph programs."""


@main.command()
@_takes_program
def check(program: Path, graph: str | None) -> None:
    """Report a program's mistakes, or else the type of each graph."""
    source = from_file(program)
    names: list[str | None] = [graph] if graph else [*graph_names(source)] or [None]
    for name in names:
        click.echo(signature(check_graph(source, name)))


@main.command()
@_takes_program
@click.argument("inputs", nargs=-1)
@click.option("-o", "--output", type=_FILE, help="A .npy file for one result, or a .npz file for any number.")
@click.option("--weights", type=_FILE, help="A .safetensors or .npz file. Without it, initializers run.")
@click.option("--seed", default=0, help="For the initializers.")
@click.option("--device", default="auto", help="auto, cpu, cuda or cuda:1.")
@_takes_precision
def run(program: Path, inputs: tuple[str, ...], output: Path | None, **options: Any) -> None:
    """Run a program on arrays from files. With no --output, print the results.

    Each input is a .npy file, in order; NAME=FILE.npy; or a .npz file of arrays by name.
    """
    model = cgraph.compile(program, **options)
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
@click.argument("dims", nargs=-1)
@click.option("--stage", type=click.Choice(STAGES), default="optimized", show_default=True)
@_takes_precision
def dump(program: Path, dims: tuple[str, ...], stage: str, **options: Any) -> None:
    """Print one stage of compilation. DIMS, such as N=8 W=256, fill in symbolic dimensions."""
    sizes = {}
    for name, _, size in (dim.partition("=") for dim in dims):
        if not size.isdecimal():
            raise click.BadParameter(f"{name!r} needs a size, as in N=8", param_hint="DIMS")
        sizes[name] = int(size)
    click.echo(cgraph.compile(program, device="cpu", **options).dump(stage, **sizes), nl=False)
