"""Reads NumPy's `.npy` and `.npz` files, and never unpickles one."""

import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from cgraph.compiler.ir.types import Array
from cgraph.runtime.weights.lazy import LazyTensors

_INFLATED_BYTES, _INFLATED_TIMES = 256 << 20, 100


def read_npy(stream: IO[bytes]) -> Array:
    """Reads one array, and refuses any bytes after it.

    NumPy stops where the header says, so a damaged header would go unnoticed: an archive checks a member only at its
    end.
    """
    array: Array = np.lib.format.read_array(stream, allow_pickle=False)
    if stream.read(1):
        raise ValueError(f"it holds more than the {array.dtype}{list(array.shape)} that its header describes")
    return array


def open_npz(path: Path) -> LazyTensors:
    """The arrays of an archive, read lazily. It refuses one that would inflate out of proportion to its size."""
    archive = zipfile.ZipFile(path)
    most = _INFLATED_BYTES + _INFLATED_TIMES * path.stat().st_size
    # zipfile holds only these two methods to the size that a member declares.
    if any(each.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for each in archive.infolist()):
        raise ValueError("it is not compressed as NumPy does it; write it with `numpy.savez`")
    if (size := sum(each.file_size for each in archive.infolist())) > most:
        raise ValueError(f"it inflates to {size:,} bytes, over the limit of {most:,}; write it with `numpy.savez`")
    names = [name.removesuffix(".npy") for name in archive.namelist() if _is_array(name)]
    if archive.namelist() and not names:
        raise ValueError("it holds no .npy file")

    def read(name: str) -> Array:
        with archive.open(f"{name}.npy") as member:
            return read_npy(member)

    return LazyTensors(names, read)


def _is_array(name: str) -> bool:
    """Whether a member is an array. An archive that was made by hand may also hold notes, and what macOS adds."""
    return name.endswith(".npy") and not name.startswith("__MACOSX/")
