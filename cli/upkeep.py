"""The commands that import an ONNX model, manage the cache and check the installation."""

from operator import methodcaller
from pathlib import Path

import click

from cgraph.cli import options
from cgraph.grammar.diagnostics import Error
from cgraph.grammar.text import printable
from cgraph.runtime.errors import DeviceError


@click.command(
    "import",
    epilog=options.examples("""
        cgraph import model.onnx
        cgraph import model.onnx -o edited.cgraph --force
        cgraph import vad.onnx --specialize sr=16000
        cgraph import vad.onnx --batched --with-lengths T -o served.cgraph
    """),
)
@click.argument("model", type=options.FILE)
@click.option("-o", "--output", type=click.Path(path_type=Path), help="A .cgraph file, or a folder for it.")
@click.option("--force", is_flag=True, help="Replace files that are there already.")
@click.option(
    "--specialize",
    multiple=True,
    metavar="NAME=VALUE",
    help="Fix a dimension, or an input: to a number, a list or a .npy file. It may be repeated.",
)
@click.option("--batched", is_flag=True, help="Add a leading axis of rows.")
@click.option("--with-lengths", metavar="DIM", help="Add an input with each row's length along DIM.")
@click.option("--batch", metavar="DIM", help="The dimension of the rows. For --batched it is B by default.")
def import_(
    model: Path,
    output: Path | None,
    force: bool,
    specialize: tuple[str, ...],
    batched: bool,
    with_lengths: str | None,
    batch: str | None,
) -> None:
    """Write an ONNX model as a .cgraph program and a .safetensors file.

    The model is first specialized, then batched, and then given lengths, as far as the options ask.
    """
    from cgraph.cli import files

    program = output or model.parent
    if program.is_dir():
        program /= f"{model.stem}.cgraph"
    if program.suffix != ".cgraph":
        raise click.BadParameter(f"{str(program)!r} is neither a .cgraph file nor a folder", param_hint="--output")
    if batch is not None and not batched and with_lengths is None:
        raise click.BadParameter("it goes with --batched or --with-lengths", param_hint="--batch")
    changes = []
    if specialize:
        changes.append(methodcaller("specialize", **files.read_fixed(specialize)))
    if batched:
        changes.append(methodcaller("batched", batch or "B"))
    if with_lengths is not None:
        changes.append(methodcaller("with_lengths", with_lengths, batch))
    weights = program.with_suffix(".safetensors")
    click.echo(files.write_imported(model, program, weights, force, changes))
    click.echo(printable(f"wrote {program} and {weights}"))


@click.command(epilog=options.examples("cgraph cache\ncgraph cache clear"))
@click.argument("action", type=click.Choice(["show", "clear"]), default="show")
@options.cache
def cache(action: str, cache_dir: Path | None) -> None:
    """Show or clear the plans, kernels and tuning results on disk."""
    from cgraph.runtime.caches.disk import LIMITS, DiskCache, cache_folder

    disk = DiskCache(cache_folder(cache_dir))
    try:
        if action == "clear":
            disk.clear()
        usage = {kind: disk.usage(kind) for kind in LIMITS}
    except OSError as error:
        raise Error(f"cannot {action} `{disk.folder}`: {error.strerror}") from None
    click.echo(disk.folder)
    for kind, (count, size) in usage.items():
        click.echo(f"  {kind:<8}{count:>6} files{size / 2**20:>8.1f} of {LIMITS[kind] >> 20} MiB")


@click.command(epilog=options.examples("cgraph doctor"))
def doctor() -> None:
    """Check the driver, the card and the libraries."""
    from cgraph.runtime.doctor import findings

    all_healthy = True
    for subject, healthy, text in findings():
        click.echo(f"{'ok' if healthy else 'FAULT':<6}{subject:<16}{text}")
        all_healthy = all_healthy and healthy
    if not all_healthy:
        raise DeviceError('models cannot run on a GPU here; they still run with device="cpu"')
