"""Reads NumPy's `.npy` and `.npz` files, and never unpickles one."""

import os
import zipfile
from typing import IO

import numpy as np

from cgraph.compiler.ir.types import Array

_INFLATED_BYTES, _INFLATED_TIMES = 256 << 20, 100


def read_npy(stream: IO[bytes]) -> Array:
    """NumPy stops where the header says. A damaged one would go unnoticed, since an archive checks only at the end."""
    array: Array = np.lib.format.read_array(stream, allow_pickle=False)
    if stream.read(1):
        raise ValueError(f"it holds more than the {array.dtype}{list(array.shape)} that its header describes")
    return array


def read_npz(stream: IO[bytes]) -> dict[str, Array]:
    most = _INFLATED_BYTES + _INFLATED_TIMES * stream.seek(0, os.SEEK_END)
    with zipfile.ZipFile(stream) as archive:
        # zipfile holds only these two methods to the size that a member declares.
        if any(each.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for each in archive.infolist()):
            raise ValueError("it is not compressed as NumPy does it; write it with `numpy.savez`")
        if (size := sum(each.file_size for each in archive.infolist())) > most:
            raise ValueError(f"it inflates to {size:,} bytes, over the limit of {most:,}; write it with `numpy.savez`")
        arrays = {}
        for name in filter(_is_array, dict.fromkeys(archive.namelist())):
            with archive.open(name) as member:
                arrays[name.removesuffix(".npy")] = read_npy(member)
        if archive.namelist() and not arrays:
            raise ValueError("it holds no .npy file")
        return arrays


def _is_array(name: str) -> bool:
    """An archive that was made by hand may also hold notes, and what macOS adds."""
    return name.endswith(".npy") and not name.startswith("__MACOSX/")
