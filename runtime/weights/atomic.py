"""Writes a file whole or not at all, and never over one that is being read."""

import contextlib
import io
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

from cgraph.grammar.diagnostics import Error


def protect(destination: Path, sources: Iterable[str | Path]) -> None:
    """Refuses a destination that is one of the `sources`, under any name or link."""
    for source in sources:
        if os.path.isfile(destination) and os.path.isfile(source) and destination.samefile(source):
            raise Error(f"cannot write `{destination}`: that would overwrite the source `{source}`; name another file")


def leaves_folder(name: str) -> bool:
    """Whether a file of this name would lie outside the folder or archive that lists it, on any system."""
    path = PureWindowsPath(name)  # which knows both kinds of slash
    return bool(path.anchor) or ".." in path.parts


def is_stream(path: Path) -> bool:
    """Whether a path is a FIFO, a device or the like, which is written to and never replaced."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """A seekable stream, whose contents reach `path` only if the block ends well. A link is written through."""
    try:
        with _buffering(path) if is_stream(path) else _replacing(Path(os.path.realpath(path))) as stream:
            yield stream
    except (OSError, ValueError) as error:
        raise Error(f"cannot write `{path}`: {getattr(error, 'strerror', None) or error}") from None


@contextlib.contextmanager
def _buffering(path: Path) -> Iterator[BinaryIO]:
    """Collects the contents in memory, for a destination that cannot seek or be replaced."""
    yield (buffer := io.BytesIO())
    path.write_bytes(buffer.getbuffer())


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[BinaryIO]:
    """Writes a temporary file and renames it, so that an earlier file stays until the new one is on the disk."""
    partial = target.parent / f".cgraph-{os.urandom(8).hex()}.partial"
    try:
        with partial.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
