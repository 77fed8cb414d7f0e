"""Reads program text however an editor saved it."""

from collections.abc import Callable
from pathlib import Path

from cgraph.grammar import limits
from cgraph.grammar.diagnostics import Code, CompileError, Diagnostic
from cgraph.grammar.text import Source

_MOST_BYTES = 4 * (limits.SOURCE_CHARACTERS + 1)  # up to 4 for each character, and for a byte-order mark
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def from_text(text: str, name: str = "<source>") -> Source:
    """A source with no byte-order mark, and with Unix line endings."""
    return Source(text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), name)


def too_long(name: object) -> CompileError:
    return CompileError([Diagnostic(Code.LIMIT, f"`{name}` has more than {limits.SOURCE_CHARACTERS:,} characters")])


def _read_bounded(path: Path) -> bytes:
    """Reads no more of a file than it takes to tell that it is too long."""
    with path.open("rb") as file:
        return file.read(_MOST_BYTES + 1)


def from_file(path: Path, read: Callable[[Path], bytes] = _read_bounded) -> Source:
    """Reads and decodes a program, or raises a `CompileError`. `read` gives the bytes that the path stands for."""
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
    """The text of a file in UTF-8, in UTF-16 with a byte-order mark, or else in Windows-1252."""
    if data.isascii() and b"\0" not in data:
        return data.decode()
    from charset_normalizer import from_bytes  # here, so that only such a file waits for it to load

    # With no sample to score and no `coding:` comment obeyed, valid UTF-8 is always read as UTF-8. Scoring takes some
    # of it for Windows-1252, which would change the names of weights.
    match = from_bytes(data, cp_isolation=_ENCODINGS, steps=1, chunk_size=0, preemptive_behaviour=False).best()
    if match is None or "\0" in str(match):
        raise ValueError("binary data")
    return str(match)
