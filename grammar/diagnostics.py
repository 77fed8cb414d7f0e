"""Errors, and the located records that explain them."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum


class Code(StrEnum):
    """Stable names for the kinds of mistake. A code is never reused."""

    UNREADABLE = "E0001"
    OPTION = "E0002"
    SYNTAX = "E0101"
    UNKNOWN_NAME = "E0102"
    DUPLICATE = "E0103"
    ARGUMENTS = "E0104"
    VALUE = "E0105"
    RESULTS = "E0106"
    RECURSION = "E0107"
    LIMIT = "E0108"
    DTYPE = "E0201"
    SHAPE = "E0202"
    RANK = "E0203"
    DECLARED_TYPE = "E0204"
    SYMBOLIC = "E0205"
    SHARED_WEIGHT = "E0206"
    CELL = "E0207"
    LENGTHS = "E0208"
    STREAM = "E0209"
    IMPORT = "E0301"


@dataclass(frozen=True, order=True)
class Span:
    """A stretch of source, counted from 1. The end is exclusive."""

    line: int
    column: int
    end_line: int
    end_column: int


START = Span(1, 1, 1, 1)


@dataclass(frozen=True)
class Source:
    text: str
    name: str = "<source>"

    def excerpt(self, span: Span) -> str:
        """The span's location and its first line, underlined."""
        margin = " " * len(str(span.line))
        location = f"{margin}--> {self.name}:{span.line}:{span.column}"
        line = self.text.split("\n")[span.line - 1].replace("\t", " ").rstrip()
        if not line:
            return location
        end = span.end_column if span.end_line == span.line else len(line) + 1
        underline = " " * (span.column - 1) + "^" * max(end - span.column, 1)
        return f"{location}\n{margin} |\n{span.line} | {line}\n{margin} | {underline}"


@dataclass(frozen=True)
class Diagnostic:
    code: Code
    message: str
    span: Span = START
    notes: tuple[str, ...] = ()
    help: str | None = None

    @property
    def line(self) -> int:
        return self.span.line

    @property
    def column(self) -> int:
        return self.span.column

    def render(self, source: Source | None) -> str:
        margin = " " * len(str(self.line))
        lines = [f"error[{self.code}]: {self.message}"]
        lines += [source.excerpt(self.span)] if source else []
        lines += [f"{margin} = note: {note}" for note in self.notes]
        lines += [f"{margin} = help: {self.help}"] if self.help else []
        return "\n".join(lines)


class Error(Exception):
    """The base of every error that cgraph raises."""


class CompileError(Error):
    """The program, or an option for compiling it, is wrong."""

    def __init__(self, diagnostics: Iterable[Diagnostic], source: Source | None = None) -> None:
        self.diagnostics = list(diagnostics)
        self._source = source
        super().__init__(self.diagnostics, source)

    def __str__(self) -> str:
        return "\n\n".join(diagnostic.render(self._source) for diagnostic in self.diagnostics)


class Mistake(Exception):
    """A mistake found by code that may not know where it stands. The checker locates it."""

    def __init__(self, code: Code, message: str, help: str | None = None, span: Span | None = None) -> None:
        super().__init__(message)
        self.code, self.message, self.help, self.span = code, message, help, span

    def diagnostic(self, span: Span = START, notes: tuple[str, ...] = ()) -> Diagnostic:
        return Diagnostic(self.code, self.message, self.span or span, notes, self.help)


@contextmanager
def reported(source: Source) -> Iterator[None]:
    """For the stages after the checker, whose mistakes know where they stand."""
    try:
        yield
    except Mistake as mistake:
        raise CompileError([mistake.diagnostic()], source) from None


def suggest(word: str, known: Iterable[str]) -> str | None:
    """A spelling suggestion, if one of `known` is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f"did you mean `{by_lower_case[close[0]]}`?" if close else None


def quoted(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
