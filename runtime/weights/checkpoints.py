"""Opens a checkpoint, and finds a weight in it under the names that PyTorch may have given it."""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from cgraph.compiler.importers.names import weight_norm_pairs
from cgraph.compiler.ir.types import Array, DType
from cgraph.grammar.diagnostics import quoted
from cgraph.grammar.frozen import frozen
from cgraph.runtime.errors import WeightError
from cgraph.runtime.inputs.arrays import as_array, convert, library_of
from cgraph.runtime.weights.atomic import leaves_folder
from cgraph.runtime.weights.lazy import LazyTensors
from cgraph.runtime.weights.npz import open_npz
from cgraph.runtime.weights.saved import CONVERSION, is_saved, read_saved, tensors_in

Checkpoint = Mapping[str, Any] | str | os.PathLike[str]

# Where training loops keep the weights, beside the optimiser's state and the like. The first that serves is taken.
_WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "network")
_MOST_NESTING, _MOST_PREFIX_PARTS = 3, 8


def opened(checkpoint: Checkpoint) -> tuple[Mapping[str, Any], tuple[Path, ...]]:
    """What a checkpoint holds, and the files in which it lies."""
    if isinstance(checkpoint, Mapping):
        return checkpoint, ()
    if not isinstance(checkpoint, str | os.PathLike):
        found = type(checkpoint).__name__
        raise WeightError(f"`weights` must be a mapping or a path, found {found}; pass a `state_dict()`")
    path = Path(os.fsdecode(checkpoint))
    return _sharded(path) if path.suffix.lower() == ".json" else (_tensors(path), (path,))


def _tensors(path: Path) -> Mapping[str, Array]:
    """The tensors of one file: a saved model, a `.safetensors` file or an `.npz` archive."""
    if is_saved(path):
        return read_saved(path).weights
    if (suffix := path.suffix.lower()) not in (".safetensors", ".npz"):
        kinds = "a `.safetensors` or `.npz` file, or the `.json` index of several"
        raise WeightError(f"cannot read `{path}`: weights come in {kinds}, and {CONVERSION}")
    with _reading(path):
        tensors = open_npz(path) if suffix == ".npz" else tensors_in(safetensors.safe_open(path, "numpy"))
    return LazyTensors(tensors, _reading(path)(tensors.__getitem__))


def _sharded(index: Path) -> tuple[Mapping[str, Array], tuple[Path, ...]]:
    """Opens the shards that an index names. One may be a link, as in Hugging Face's cache."""
    with _reading(index):
        match json.loads(index.read_bytes()):
            case {"weight_map": dict(listed)} if all(isinstance(file, str) for file in listed.values()):
                files = sorted({*listed.values()})
            case _:
                raise ValueError("it has no `weight_map` that gives each tensor's shard")
        for file in files:
            if leaves_folder(file):
                raise ValueError(f"its shards must be in its own folder, found `{file}`")
    shards = {file: _tensors(index.parent / file) for file in files}
    for name, file in listed.items():
        if name not in shards[file]:
            raise WeightError(f"`{index}` places `{name}` in `{file}`, which does not hold it")
    homes = {name: file for file, shard in shards.items() for name in shard} | listed
    return LazyTensors(homes, lambda name: shards[homes[name]][name]), (index, *(index.parent / file for file in files))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turns any failure into a `WeightError` that names the file."""
    try:
        yield
    except Exception as error:  # damage surfaces from zipfile, zlib, tokenize and more
        raise WeightError(f"cannot read `{path}`: {error}") from None


@frozen
class Located:
    """Where a checkpoint keeps a program's weights.

    stored: the mapping that holds them, which is the checkpoint or one inside it.
    prefix: what comes before each of their names.
    places: the keys that hold each weight: one, a weight-norm pair, or none if it is missing.
    """

    stored: Mapping[str, Any]
    prefix: str
    places: dict[str, tuple[str, ...]]

    @property
    def used(self) -> set[str]:
        """The checkpoint's keys that hold some weight."""
        return {key for keys in self.places.values() for key in keys}

    @property
    def found(self) -> int:
        """How many of the weights were found."""
        return sum(map(bool, self.places.values()))


def locate(names: Collection[str], checkpoint: Mapping[str, Any]) -> Located:
    """Finds the mapping and the prefix under which a checkpoint has the most of these weights."""
    forms = {name: [*_forms(name, names)] for name in names}
    choices = [each for stored in _mappings(checkpoint, _MOST_NESTING) for each in _choices(forms, stored)]
    best = max(choices, key=lambda each: each.found)
    complete = [each.prefix for each in choices if each.stored is best.stored and each.found == len(names)]
    if len(complete) > 1 and not _is_parallel(best.prefix):
        raise WeightError(
            f"the checkpoint has all the weights under each of {quoted(complete)}; pass those of one, as in "
            f"`{{k: v for k, v in state.items() if k.startswith({best.prefix!r})}}`"
        )
    return best


def glimpse(stored: Mapping[str, Any], key: str) -> object:
    """What a key holds, or else the error of reading it. A value that is not needed must not stand in the way."""
    try:
        return stored.get(key)
    except Exception as error:  # a mapping may run any code
        return error


def uncompiled(key: str) -> str:
    """A key without what `torch.compile` puts after the name of each module that it wraps."""
    return key.replace("_orig_mod.", "")


def _mappings(checkpoint: Mapping[str, Any], depth: int) -> Iterator[Mapping[str, Any]]:
    """The checkpoint, and the mappings inside it that may be a `state_dict`."""
    yield checkpoint
    for key in _WRAPPERS if depth else ():
        if isinstance(inner := glimpse(checkpoint, key), Mapping):
            yield from _mappings(inner, depth - 1)


def _choices(forms: Mapping[str, list[tuple[str, ...]]], stored: Mapping[str, Any]) -> Iterator[Located]:
    """Where the weights lie under each prefix that has the most of them. No prefix, or `DataParallel`'s, is first."""
    texts = [key for key in stored if isinstance(key, str)]
    keys = {uncompiled(key): key for key in texts} | {key: key for key in texts}
    owners = {uncompiled(part): name for name, each in forms.items() for parts in each for part in parts}
    under = defaultdict[str, set[str]](set, {"": set()})
    for key in map(uncompiled, texts):
        for rest in (key.split(".", depth)[-1] for depth in range(_MOST_PREFIX_PARTS + 1)):
            if rest in owners:
                under[key.removesuffix(rest)].add(owners[rest])

    def place(prefix: str, name: str) -> tuple[str, ...]:
        for parts in forms[name]:
            found = [keys.get(prefix + part, keys.get(prefix + uncompiled(part))) for part in parts]
            if None not in found:
                return tuple(map(str, found))
        return ()

    def is_submodule(prefix: str) -> bool:
        """Whether a prefix names only a part of the model.

        A part may have layers of the same names as the whole, and must not stand in for it.
        """
        ends = [0, *(dot + 1 for dot, letter in enumerate(prefix) if letter == ".")]
        return any(under.get(prefix[:end]) and not _is_parallel(prefix[end:]) for end in ends)

    prefixes = [prefix for prefix in under if not is_submodule(prefix)]
    most = max(len(under[prefix]) for prefix in prefixes)
    for prefix in sorted(prefixes, key=lambda prefix: (not _is_parallel(prefix), len(prefix))):
        if len(under[prefix]) == most:
            yield Located(stored, prefix, {name: place(prefix, name) for name in forms})


def _is_parallel(prefix: str) -> bool:
    """Whether a prefix is empty but for what `DataParallel` adds, and so belongs to the model itself."""
    return not prefix.replace("module.", "")


def _forms(name: str, names: Collection[str]) -> Iterator[tuple[str, ...]]:
    """The names under which a weight may be stored, alone or as a weight-norm pair. None is another weight's."""
    # A recurrent layer of one pass may have been saved as a cell, whose names have no `_l0`.
    stem = name.removesuffix("_l0")
    for spelling in [name, stem] if f"{name}_reverse" not in names and f"{stem}_l1" not in names else [name]:
        for parts in ((spelling,), *weight_norm_pairs(spelling)):
            if all(part == name or part not in names for part in parts):
                yield parts


def assembled(dtype: DType, *parts: Any) -> Array:
    """A weight on the host, from its one tensor or from the magnitude and direction of a weight-norm pair."""
    arrays = [library_of(part).to_host(as_array(part, dtype)) for part in parts]
    if len(arrays) == 1:
        return arrays[0]
    magnitude, direction = (convert(array, DType.F64) for array in arrays)
    kept = magnitude.shape or (1,) * direction.ndim
    if len(kept) != direction.ndim or any(size not in (1, whole) for size, whole in zip(kept, direction.shape)):
        raise ValueError(f"a magnitude of shape {list(kept)} does not fit a direction of shape {list(direction.shape)}")
    axes = tuple(axis for axis, size in enumerate(kept) if size == 1)
    with np.errstate(all="ignore"):
        return np.asarray(direction * (magnitude / np.sqrt(np.square(direction).sum(axes, keepdims=True))))
