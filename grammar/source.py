"""Reads program text however an editor saved it."""

import codecs
from collections.abc import Callable
from pathlib import Path

from cgraph.grammar import limits
from cgraph.grammar.diagnostics import Code, CompileError, Diagnostic
from cgraph.grammar.text import Source

_MOST_BYTES = 4 * (limits.SOURCE_CHARACTERS + 1)


def from_text(text: str, name: str = "<source>") -> Source:
    return Source(text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), name)


def too_long(name: object) -> CompileError:
    return CompileError([Diagnostic(Code.LIMIT, f"`{name}` has more than {limits.SOURCE_CHARACTERS:,} characters")])


def _beginning(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_MOST_BYTES + 1)


def from_file(path: Path, read: Callable[[Path], bytes] = _beginning) -> Source:
    try:
        if len(data := read(path)) > _MOST_BYTES:
            raise too_long(path)
        return from_text(_decode(data), str(path))
    except OSError as error:
        reason = error.strerror
    except ValueError:
        reason = "it is not a text file"
    raise CompileError([Diagnostic(Code.UNREADABLE, f"cannot read `{path}`: {reason}")])


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    if b"\0" in data:
        raise ValueError("binary data")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return data.decode("windows-1252")
