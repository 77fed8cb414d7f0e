"""Source text, places in it, and how they are shown."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field

from cgraph.grammar.frozen import frozen

Paint = Callable[[str, str], str]
"""Styles a text for its role: "error", "warning", "strong" or "frame"."""

_SHOWN_COLUMNS = 160


def plain(role: str, text: str) -> str:
    """The `Paint` that adds no style."""
    return text


def printable(text: str) -> str:
    """The text with escapes for the characters that a terminal would obey, or that XML cannot hold."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def one_line(text: str) -> str:
    """The text made `printable`, with its newlines escaped too."""
    return printable(text).replace("\n", r"\n")


@dataclass(frozen=True, order=True)
class Span:
    """A stretch of source. Lines and columns count from 1, and the end is exclusive.

    In the span of a layer's nodes, `layer` is that layer's name, since one call in a block or loop makes many layers.
    """

    line: int
    column: int
    end_line: int
    end_column: int
    layer: str | None = field(default=None, compare=False, repr=False)

    def first(self, length: int) -> Span:
        """The span of its first `length` characters."""
        return Span(self.line, self.column, self.line, self.column + length)

    @property
    def end(self) -> Span:
        """The empty span at its end."""
        return Span(self.end_line, self.end_column, self.end_line, self.end_column)

    def to(self, other: Span) -> Span:
        """The span from its start to the end of `other`."""
        return Span(self.line, self.column, other.end_line, other.end_column)


START = Span(1, 1, 1, 1)


@frozen
class Edit:
    """A suggested change to the source, which puts `text` in the place of a span."""

    span: Span
    text: str


@frozen
class Source:
    """A program's text, and the name that messages give it, such as its path."""

    text: str
    name: str = "<source>"

    def line(self, number: int) -> str:
        return self.text.split("\n", number)[number - 1]

    def excerpt(self, span: Span, label: str | None = None, paint: Paint = plain, role: str = "error") -> str:
        """The span's location and its first line, underlined."""
        margin = " " * len(str(span.line))
        location = f"{margin}{paint('frame', '-->')} {printable(self.name)}:{span.line}:{span.column}"
        line = "".join(" " if each.isspace() else each for each in self.line(span.line)).rstrip()
        if not line:
            return location
        start = span.column - 1
        end = span.end_column - 1 if span.end_line == span.line else len(line)
        before, marked, after = line[:start].ljust(start), line[start:end], line[end:]
        if len(before) > _SHOWN_COLUMNS:
            before = "..." + before[-_SHOWN_COLUMNS // 2 :]
        if len(marked + after) > _SHOWN_COLUMNS:
            marked, after = marked[:_SHOWN_COLUMNS], after[: max(_SHOWN_COLUMNS - len(marked), 0)] + "..."
        before, marked, after = map(printable, (before, marked, after))
        underline = paint(role, "^" * max(_width(marked), 1) + (f" {label}" if label else ""))
        bar, number = paint("frame", f"{margin} |"), paint("frame", f"{span.line} |")
        return f"{location}\n{bar}\n{number} {before}{marked}{after}\n{bar} {' ' * _width(before)}{underline}"


def _width(text: str) -> int:
    """How many columns the text takes in a terminal."""
    spacing = (each for each in text if not unicodedata.combining(each))
    return sum(2 if unicodedata.east_asian_width(each) in ("W", "F") else 1 for each in spacing)
