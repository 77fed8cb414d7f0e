"""The commands that look at a program."""

from pathlib import Path
from typing import Any

import click

from cgraph.cli import options
from cgraph.grammar.diagnostics import suggest
from cgraph.grammar.text import printable
from cgraph.runtime.weights.atomic import is_stream

_PICTURES = {".svg": "svg", ".dot": "dot", ".gv": "dot", ".html": "html", ".htm": "html"}


@click.command(
    epilog=options.examples("""
        cgraph check examples/ocr.cgraph
        cgraph check examples/ocr.cgraph N=8 W=256 --precision f16
        cgraph check examples/ocr.cgraph --json
    """)
)
@options.program
@options.dims
@options.precision
@click.option("--weights", type=options.FILE, help="Check a checkpoint too.")
@options.strict
@click.option("--values", is_flag=True, help="List the names that `run --fetch` takes, instead of the layers.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with the mistakes in it.")
def check(program: Path, values: bool, as_json: bool, **choices: Any) -> None:
    """Report a program's mistakes, or each layer's shape and cost.

    DIMS, such as N=8 W=256, fill in symbolic dimensions. A PROGRAM of - is read from the standard input.
    """
    from cgraph.cli.checking import Checked

    checked = Checked.of(program, **choices)
    if as_json:
        click.echo(checked.json())
    else:
        checked.show(values)
    click.get_current_context().exit(int(checked.failed))


@click.command(
    epilog=options.examples("""
        cgraph dump examples/ocr.cgraph
        cgraph dump examples/ocr.cgraph --list
        cgraph dump examples/ocr.cgraph --after fold_batch_norms
        cgraph dump examples/ocr.cgraph N=8 W=256 --stage cudnn --precision f16
    """)
)
@options.program
@options.dims
@click.option(
    "--stage",
    "--after",
    metavar="NAME",
    default="optimized",
    help="parsed, optimized (the default), kernels, cudnn, cuda, or the name of a pass.",
)
@click.option("--list", "lists", is_flag=True, help="Name every stage and pass, in order.")
@options.lowering
def dump(program: Path, dims: dict[str, int], stage: str, lists: bool, **choices: Any) -> None:
    """Print a stage of compilation, or the IR after a pass.

    DIMS, such as N=8 W=256, fill in symbolic dimensions. It needs no GPU.
    """
    from cgraph.cli import files

    model = files.model_of(program, device="cpu", **choices)
    if stage not in model.stages:
        help = f"{suggest(stage, model.stages) or ''} --list names them all".lstrip()
        raise click.BadParameter(f"there is no stage {stage!r}; {help}", param_hint="--stage or --after")
    click.echo("\n".join(model.stages) if lists else model.dump(stage, **dims), nl=lists)


@click.command(
    epilog=options.examples("""
        cgraph draw examples/ocr.cgraph -o ocr.svg
        cgraph draw examples/ocr.cgraph --format dot
        cgraph draw examples/keyword.cgraph N=8 T=100 --profile -o keyword.html
    """)
)
@options.program
@click.argument("inputs", nargs=-1)
@click.option(
    "-o", "--output", type=options.FILE, help="A .svg, .dot or .html file. Without it, the picture is printed."
)
@click.option("--format", type=click.Choice(["svg", "dot", "html"]), help="By default that of --output, or svg.")
@click.option("--profile", is_flag=True, help="Run the program, and colour each kernel by its time.")
@options.running
def draw(
    program: Path, inputs: tuple[str, ...], output: Path | None, format: str | None, profile: bool, **choices: Any
) -> None:
    """Draw the graph and its kernels as SVG, DOT or interactive HTML.

    INPUTS are dimensions, such as N=8 W=256. With --profile they are as for `profile`. SVG and HTML need Graphviz.
    """
    from cgraph.cli import files

    named = _PICTURES.get(output.suffix.lower()) if output else None
    if not (format or named) and output and not is_stream(output):
        raise click.BadParameter("name a .svg, .dot or .html file, or give --format", param_hint="--output")
    format = format or named or "svg"
    dims = {} if profile else options.sizes(inputs)
    if not profile:
        choices["device"] = "cpu"
    model = files.model_of(program, **choices)
    if output:
        files.protect_sources(output, program, model, inputs)
    picture = model.draw(format, files.profiled(model, inputs) if profile else None, **dims).encode()
    if output:
        files.write_all({output: picture}, force=True)
        files.report(printable(f"wrote {output}"), output)
    else:
        click.echo(picture, nl=False)
