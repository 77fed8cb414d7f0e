"""The arguments and options that several commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from cgraph.runtime.settings import KERNEL_CHOICES, PRECISIONS, RNN_PATHS

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

FILE = click.Path(dir_okay=False, path_type=Path)


def examples(lines: str) -> str:
    """Formats example commands as the epilog of a command's help.

    click does not wrap a paragraph that starts with a backspace.
    """
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in inspect.cleandoc(lines).splitlines())


def sizes(dims: tuple[str, ...]) -> dict[str, int]:
    """Parses arguments such as `N=8` into sizes by name."""
    found = {}
    for name, _, size in (dim.partition("=") for dim in dims):
        if not (size.isdecimal() and len(size) < 20):
            raise click.BadParameter(f"{name!r} needs a size, as in N=8", param_hint="DIMS")
        found[name] = int(size)
    return found


def _together(*decorators: Decorator) -> Decorator:
    """One decorator that applies several, as if they were stacked in this order."""

    def decorate(command: Callable[..., None]) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


program = _together(click.argument("program", type=FILE), click.option("--graph", help="Which graph of the file."))
dims: Decorator = click.argument("dims", nargs=-1, callback=lambda context, parameter, given: sizes(given))
precision: Decorator = click.option(
    "--precision", type=click.Choice(PRECISIONS), help="Convert the graph's floats. f32 also turns TF32 off."
)
lowering = _together(
    precision,
    click.option(
        "--kernels",
        type=click.Choice(KERNEL_CHOICES),
        default="auto",
        help="The fastest kernels, or cuDNN's wherever it has a plan.",
    ),
    click.option("--rnn", type=click.Choice(RNN_PATHS), default="auto", help="Force a path for recurrent layers."),
)
cache: Decorator = click.option(
    "--cache-dir", type=click.Path(path_type=Path), help="By default CGRAPH_CACHE_DIR, or ~/.cache/cgraph."
)
planning = _together(
    cache,
    click.option("--deterministic", is_flag=True, help="Give the same bits at every run."),
    click.option("--workspace-limit", type=int, help="The most scratch bytes for one kernel."),
)
strict: Decorator = click.option(
    "--strict/--no-strict", default=True, help="Refuse (the default) or ignore tensors of --weights that are unused."
)
running = _together(
    click.option("--weights", type=FILE, help="A .safetensors or .npz file, or the .json index of a sharded one."),
    strict,
    click.option("--seed", type=int, help="With no --weights, draw them at random from this seed."),
    click.option("--device", default="auto", help="auto, cpu, cuda or cuda:1."),
    lowering,
    planning,
)
