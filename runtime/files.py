"""Writes a file whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from cgraph.grammar.diagnostics import Error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """An earlier file stays as it is until the new one is on the disk. A link is written through."""
    try:
        target = Path(os.path.realpath(path))
        partial = target.parent / f".cgraph-{secrets.token_hex(8)}.partial"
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
    except (OSError, ValueError) as error:
        raise Error(f"cannot write `{path}`: {getattr(error, 'strerror', None) or error}") from None
