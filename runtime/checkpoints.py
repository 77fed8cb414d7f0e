"""Opens a checkpoint, and finds a weight in it under the names that PyTorch may have given it."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from cgraph.compiler.ir.types import Array, DType
from cgraph.runtime.arrays import convert, library_of
from cgraph.runtime.errors import WeightError
from cgraph.runtime.numpy_files import read_npz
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
    path = Path(checkpoint)
    if is_saved(path):
        return read_saved(path).weights
    try:
        if path.suffix.lower() == ".safetensors":
            with safetensors.safe_open(path, "numpy") as file:
                return tensors_in(file)
        if path.suffix.lower() == ".npz":
            with path.open("rb") as stream:
                return read_npz(stream)
    except Exception as error:  # damage surfaces from zipfile, zlib, tokenize and more
        raise WeightError(f"cannot read `{path}`: {error}") from None
    raise WeightError(f"cannot read `{path}`: weights come in a `.safetensors` or `.npz` file, and {CONVERSION}")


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


def weight_norm_pairs(name: str) -> list[tuple[str, str]]:
    """The magnitude and the direction, as the old and the new `weight_norm` name them."""
    layer, dot, own = name.rpartition(".")
    parametrized = f"{layer}{dot}parametrizations.{own}"
    return [(f"{name}_g", f"{name}_v"), (f"{parametrized}.original0", f"{parametrized}.original1")]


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
