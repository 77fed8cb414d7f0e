"""The commands that run a program."""

from pathlib import Path
from typing import Any

import click

from cgraph.cli import options


@click.command(
    epilog=options.examples("""
        cgraph run examples/ocr.cgraph image.npy --weights ocr.safetensors -o scores.npy
        cgraph run examples/ocr.cgraph image.npy --seed 0 --fetch cnn.0 --fetch rnn1 -o inside.npz
        cgraph run examples/ocr.cgraph image.npy --seed 0 --precision f16 --compare
    """)
)
@options.program
@click.argument("inputs", nargs=-1)
@click.option("-o", "--output", type=options.FILE, help="A .npy file for one result, or a .npz file for any number.")
@click.option(
    "--fetch", multiple=True, metavar="NAME", help="Give this value instead of the outputs. It may be repeated."
)
@click.option("--compare", is_flag=True, help="Compare each kernel with float64, and fail at the first that strays.")
@options.running
def run(
    program: Path, inputs: tuple[str, ...], output: Path | None, fetch: tuple[str, ...], compare: bool, **choices: Any
) -> None:
    """Run a program on arrays from files.

    Each input is a .npy file, in order; NAME=FILE.npy; or a .npz file of arrays by name. With no --output, the results
    are printed.
    """
    from cgraph.cli import files

    model = files.model_of(program, **choices)
    if output:
        files.protect_sources(output, program, model, inputs)
        files.check_destination(output, list(dict.fromkeys(fetch or model.outputs)))
    positional, named = files.read_inputs(inputs, list(model.inputs))
    if fetch:
        files.deliver(model.fetch(fetch, *positional, **named), model.values, output)
    elif output or not compare:
        results = model(*positional, **named)
        arrays = results if isinstance(results, tuple) else [results]
        files.deliver(dict(zip(model.outputs, arrays)), model.outputs, output)
    if compare:
        comparison = model.compare(*positional, **named)
        files.report(comparison.removesuffix("\n"), output)
        click.get_current_context().exit(int(not comparison.agrees))


@click.command(
    epilog=options.examples("""
        cgraph profile examples/keyword.cgraph N=8 T=100 --precision f16
        cgraph profile examples/ocr.cgraph image.npy
    """)
)
@options.program
@click.argument("inputs", nargs=-1)
@options.running
def profile(program: Path, inputs: tuple[str, ...], **choices: Any) -> None:
    """Time each kernel, and compare it with the card's limits.

    INPUTS are files, as for `run`, or else dimensions, such as N=8 W=256, at which inputs are made up.
    """
    from cgraph.cli import files

    click.echo(files.profiled(files.model_of(program, **choices), inputs), nl=False)


@click.command(epilog=options.examples("cgraph tune examples/keyword.cgraph N=8 T=100 --precision f16"))
@options.program
@options.dims
@click.option("--weights", type=options.FILE, help="A checkpoint. The results serve any weights.")
@options.strict
@click.option("--device", default="cuda", help="cuda or cuda:1.")
@options.lowering
@options.planning
def tune(program: Path, dims: dict[str, int], **choices: Any) -> None:
    """Time the candidate kernels, and cache the fastest choices.

    DIMS, such as N=8 W=256, give every symbolic dimension.
    """
    from cgraph.cli import files

    click.echo(files.model_of(program, **choices).tune(**dims), nl=False)
