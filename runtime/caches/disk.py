"""A folder of cache entries that many processes share.

An entry is one file: a checksum of its key and contents, then the contents. It appears by an atomic rename, so there
are no locks, and anything damaged reads as missing. Its modification time is its last use.
"""

import contextlib
import functools
import hashlib
import os
import re
import stat
import tempfile
import threading
import warnings
from pathlib import Path

LIMITS = {"plans": 512 << 20, "kernels": 256 << 20, "tuning": 64 << 20}
"""Bytes. Each kind has its own, so that a flood of shapes cannot push out what tuning found."""

_LEAST_CHARGE = 32 << 10  # bounds the number of files too, which keeps a sweep quick
_SWEEP_SHARE = 16
_OUR_FILE = re.compile(r"[0-9a-f]{64}(\.\w+\.partial)?")
_CHECKSUM_BYTES = 32


def cache_folder(option: str | os.PathLike[str] | None = None) -> Path:
    """Where the cache lies: at the `option`, or `CGRAPH_CACHE_DIR`, or in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "cgraph")
    return Path(os.path.expanduser(option or os.environ.get("CGRAPH_CACHE_DIR") or default)).absolute()


class DiskCache:
    """One cache folder, with a subfolder and a size limit for each kind of entry."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._unswept: dict[str, int] = {}
        self._warned = False
        self._lock = threading.Lock()

    def read(self, kind: str, key: str) -> bytes | None:
        """The contents of an entry, or `None` if it is missing, damaged or not private."""
        path = self._path(kind, key)
        try:
            with path.open("rb") as file:
                # An entry may hold machine code, so one that another user could have written is never read.
                data = file.read() if _is_private(os.fstat(file.fileno())) else b""
        except OSError:
            return None
        contents = data[_CHECKSUM_BYTES:]
        if data[:_CHECKSUM_BYTES] != _checksum(key, contents):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return contents

    def write(self, kind: str, key: str, contents: bytes) -> None:
        """Store an entry. A failure costs only time later, so it is a warning, once."""
        try:
            self._replace(self._path(kind, key), _checksum(key, contents) + contents)
            if self._sweep_is_due(kind, len(contents)):
                self._sweep(kind)
        except OSError as error:
            with self._lock:
                first, self._warned = not self._warned, True
            if first:
                reason = f"cannot write to the cache in `{self.folder}` ({error.strerror or error})"
                warnings.warn(
                    f"{reason}; what is built now will be built again next time", RuntimeWarning, stacklevel=1
                )

    def usage(self, kind: str) -> tuple[int, int]:
        """The number of entries, and their bytes."""
        sizes = [status.st_size for _, status in self._files(kind)]
        return len(sizes), sum(sizes)

    def clear(self) -> None:
        """Removes cgraph's own files, and nothing else that the folder may hold."""
        for kind in LIMITS:
            for path, _ in self._files(kind):
                path.unlink(missing_ok=True)

    def _path(self, kind: str, key: str) -> Path:
        return self.folder / kind / hashlib.sha256(key.encode()).hexdigest()

    def _replace(self, path: Path, data: bytes) -> None:
        """Write a file under another name, and rename it into place."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(0o700, exist_ok=True)
        if not _is_private(path.parent.stat()):
            raise PermissionError(f"other users can write to `{path.parent.name}`")
        descriptor, partial = tempfile.mkstemp(".partial", f"{path.name}.", path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
            os.replace(partial, path)
        except FileNotFoundError:
            pass  # another process has just cleared the cache
        finally:
            Path(partial).unlink(missing_ok=True)

    def _sweep_is_due(self, kind: str, written: int) -> bool:
        """Whether to sweep: at a process's first write, and whenever it has used up the room that a sweep leaves."""
        with self._lock:
            self._unswept[kind] = self._unswept.get(kind, LIMITS[kind]) + max(written, _LEAST_CHARGE)
            if due := self._unswept[kind] > LIMITS[kind] // _SWEEP_SHARE:
                self._unswept[kind] = 0
        return due

    def _sweep(self, kind: str) -> None:
        """Remove the least recently used entries beyond the limit. What a killed writer left ages out with them."""
        room = LIMITS[kind] - LIMITS[kind] // _SWEEP_SHARE
        for path, status in sorted(self._files(kind), key=lambda file: -file[1].st_mtime_ns):
            room -= max(status.st_size, _LEAST_CHARGE)
            if room < 0:
                path.unlink(missing_ok=True)

    def _files(self, kind: str) -> list[tuple[Path, os.stat_result]]:
        found = []
        for path in (self.folder / kind).glob("*"):
            with contextlib.suppress(FileNotFoundError):
                if _OUR_FILE.fullmatch(path.name) and stat.S_ISREG((status := path.lstat()).st_mode):
                    found.append((path, status))
        return found


disk_cache = functools.cache(DiskCache)
"""One for each folder, so that a process warns about it once."""


def _checksum(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + b"\0" + contents).digest()


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
