"""Opens a checkpoint, and finds a weight in it under the names that PyTorch may have given it."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from cgraph.compiler.importers.names import weight_norm_pairs
from cgraph.compiler.ir.types import Array, DType
from cgraph.runtime.arrays import convert, library_of
from cgraph.runtime.errors import WeightError
from cgraph.runtime.lazy import LazyTensors
from cgraph.runtime.numpy_files import open_npz
from cgraph.runtime.saved import CONVERSION, is_saved, read_saved, tensors_in

Checkpoint = Mapping[str, Any] | str | os.PathLike[str]

# What `DataParallel` and `torch.compile` put before every name.
_PREFIXES = ("", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module.", "module.module.")


def opened(checkpoint: Checkpoint) -> Mapping[str, Any]:
    if isinstance(checkpoint, Mapping):
        return checkpoint
    if not isinstance(checkpoint, str | os.PathLike):
        found = type(checkpoint).__name__
        raise WeightError(f"`weights` must be a mapping or a path, found {found}; pass a `state_dict()`")
    path = Path(os.fsdecode(checkpoint))
    if is_saved(path):
        return read_saved(path).weights
    if (suffix := path.suffix.lower()) not in (".safetensors", ".npz"):
        raise WeightError(f"cannot read `{path}`: weights come in a `.safetensors` or `.npz` file, and {CONVERSION}")
    with _reading(path):
        tensors = open_npz(path) if suffix == ".npz" else tensors_in(safetensors.safe_open(path, "numpy"))
    return LazyTensors(tensors, _reading(path)(tensors.__getitem__))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # damage surfaces from zipfile, zlib, tokenize and more
        raise WeightError(f"cannot read `{path}`: {error}") from None


def locate(names: Collection[str], stored: Mapping[str, Any]) -> tuple[str, dict[str, tuple[str, ...]]]:
    """The prefix under which the most weights are found, and the keys that hold each: one, a pair, or none."""

    def keys(prefix: str, name: str) -> tuple[str, ...]:
        for spelling in _spellings(name, names):
            for parts in ([spelling], *weight_norm_pairs(spelling)):
                if all(prefix + part in stored and (part == name or part not in names) for part in parts):
                    return tuple(prefix + part for part in parts)
        return ()

    found = ((prefix, {name: keys(prefix, name) for name in names}) for prefix in _PREFIXES)
    return max(found, key=lambda each: sum(map(bool, each[1].values())))


def assembled(*parts: Any) -> Array:
    """One tensor on the host, or the weight that a weight-norm pair stands for."""
    arrays = [library_of(part).to_host(part) for part in parts]
    if len(arrays) == 1:
        return arrays[0]
    magnitude, direction = (convert(array, DType.F64) for array in arrays)
    kept = magnitude.shape or (1,) * direction.ndim
    if len(kept) != direction.ndim or any(size not in (1, whole) for size, whole in zip(kept, direction.shape)):
        raise ValueError(f"a magnitude of shape {list(kept)} does not fit a direction of shape {list(direction.shape)}")
    axes = tuple(axis for axis, size in enumerate(kept) if size == 1)
    with np.errstate(all="ignore"):
        return np.asarray(direction * (magnitude / np.sqrt(np.square(direction).sum(axes, keepdims=True))))


def _spellings(name: str, names: Collection[str]) -> list[str]:
    """A recurrent layer of one pass may have been saved as a cell, whose names have no `_l0`."""
    stem = name.removesuffix("_l0")
    return [name, stem] if f"{name}_reverse" not in names and f"{stem}_l1" not in names else [name]
