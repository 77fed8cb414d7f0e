"""The command: a thin layer on the Python API.

Each subcommand imports what it needs as it runs, so that help and usage errors need neither NumPy nor the compiler.
"""

import gc
from typing import Any

import click

from cgraph.cli import inspecting, options, running, terminal, upkeep
from cgraph.grammar.diagnostics import Error

_INTERRUPTED = 130  # the shell's exit status for Ctrl-C
_GC_THRESHOLD = 200_000  # new objects between collections
_EXAMPLES = """
    cgraph check net.cgraph
    cgraph run net.cgraph x.npy --weights net.safetensors -o y.npy
    cgraph draw net.cgraph -o net.html
    cgraph run --help
"""
_STATUSES = "The exit status is 0 for success, 1 for a failure, and 2 for a mistake in the command line."


class _Commands(click.Group):
    """The group of subcommands. It turns errors into messages and exit statuses, and keeps its own order in help."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Runs the command as a process of its own, with little garbage collection.

        Loading makes many objects and no garbage, so collecting would only slow it.
        """
        gc.set_threshold(_GC_THRESHOLD)
        try:
            return super().__call__(*arguments, **keywords)
        finally:
            gc.freeze()

    def invoke(self, context: click.Context) -> Any:
        try:
            with terminal.showing_warnings():
                return super().invoke(context)
        except Error as error:
            terminal.show_error(error)
            context.exit(1)
        except KeyboardInterrupt:
            context.exit(_INTERRUPTED)

    def list_commands(self, context: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_Commands,
    commands=[
        *(inspecting.check, running.run, inspecting.dump, inspecting.draw, running.profile, running.tune),
        *(upkeep.import_, upkeep.cache, upkeep.doctor),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=f"{options.examples(_EXAMPLES)}\n\n{_STATUSES}",
)
@click.version_option(package_name="cgraph-compiler")
def main() -> None:
    """Check, run, inspect and tune .cgraph programs. An .onnx file or a saved model serves as one too."""
