"""Prints errors and warnings to the standard error, in colour where it can."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import click

from cgraph.grammar.diagnostics import CompileError, Diagnostic, Error, ProgramWarning
from cgraph.grammar.text import Source, printable

_COLOURS = {"error": "red", "warning": "yellow", "frame": "blue", "strong": None}


def paint(role: str, text: str) -> str:
    """Colours a text for its role, as a `Paint`. click takes the colour out again unless it writes to a terminal."""
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return text if plain else click.style(text, fg=_COLOURS[role], bold=True)


def show(diagnostic: Diagnostic, source: Source | None) -> None:
    click.echo(diagnostic.render(source, paint) + "\n", err=True)


def show_error(error: Error) -> None:
    if not isinstance(error, CompileError):
        return _remark("error", str(error))
    for diagnostic in error.diagnostics:
        show(diagnostic, error.source)


@contextlib.contextmanager
def showing_warnings() -> Iterator[None]:
    """Prints Python's warnings in the style of the command's own messages, for the length of a `with`."""

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        if isinstance(message, ProgramWarning):
            show(message.diagnostic, message.source)
        else:
            _remark("warning", str(message))

    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        yield


def _remark(severity: str, text: str) -> None:
    click.echo(f"{paint(severity, severity)}: {printable(text)}", err=True)
