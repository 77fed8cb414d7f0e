"""The saved model: a `.safetensors` file of its weights, with the program in the metadata.

Every release opens every earlier version. A change that an older release would misread needs a new one.
"""

import hashlib
import importlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from cgraph.compiler.ir.types import Array
from cgraph.grammar.frozen import frozen
from cgraph.runtime.errors import WeightError
from cgraph.runtime.settings import PRECISIONS
from cgraph.runtime.weights.atomic import writing
from cgraph.runtime.weights.lazy import LazyTensors

VERSION = 1
_FORMAT, _DEFAULT_PRECISION = "cgraph", "default"
_PICKLES = (".pt", ".pth", ".ckpt", ".pkl", ".bin")
CONVERSION = (
    "cgraph never unpickles a file. Convert a PyTorch checkpoint with\n"
    '  state = torch.load("model.pt", map_location="cpu", weights_only=True)\n'
    '  state = state.get("state_dict", state)\n'
    '  safetensors.torch.save_file({k: v.contiguous().clone() for k, v in state.items()}, "model.safetensors")\n'
    "or pass what `torch.load` gives"
)


@frozen
class Saved:
    """The contents of a saved model: all that decides its results. Where and how it runs is for its loader to say."""

    source: str
    graph: str
    precision: str | None
    weights: Mapping[str, Array]

    @property
    def fields(self) -> dict[str, str]:
        return {"source": self.source, "graph": self.graph, "precision": self.precision or _DEFAULT_PRECISION}

    @property
    def checksum(self) -> str:
        """A SHA-256 of the program and weights. safetensors has none, so a flipped bit would give a wrong answer."""
        names = sorted(self.weights)
        types = [[name, self.weights[name].dtype.name, self.weights[name].shape] for name in names]
        digest = hashlib.sha256(json.dumps([self.fields, types]).encode())
        for name in names:
            digest.update(self.weights[name].reshape(-1).view(np.uint8).data)
        return digest.hexdigest()


def write_saved(path: Path, saved: Saved) -> None:
    metadata = {"format": _FORMAT, "format_version": str(VERSION), **saved.fields, "sha256": saved.checksum}
    data = encoded(saved.weights, metadata)
    with writing(path) as stream:
        stream.write(data)


def encoded(weights: Mapping[str, Array], metadata: dict[str, str] | None = None) -> bytes:
    """The bytes of a `.safetensors` file."""
    if "__metadata__" in weights:
        raise WeightError("a `.safetensors` file cannot hold a weight called `__metadata__`")
    try:
        return safetensors.numpy.save({name: np.asarray(each, order="C") for name, each in weights.items()}, metadata)
    except (safetensors.SafetensorError, UnicodeError) as error:
        raise WeightError(f"a `.safetensors` file cannot hold this model: {error}") from None


def tensors_in(file: Any) -> LazyTensors:
    """The tensors of an open `.safetensors` file, read lazily."""

    def read(name: str) -> Any:
        stored = file.get_slice(name).get_dtype()
        if stored == "BF16":
            importlib.import_module("ml_dtypes")  # teaches NumPy the name that safetensors asks it for
        try:
            return file.get_tensor(name)
        except AttributeError:
            raise TypeError(f"its type, {stored}, is not supported") from None

    return LazyTensors(file.keys(), read)


def is_saved(path: Path) -> bool:
    """Whether a file is a saved model, as opposed to a plain checkpoint or anything else."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return bool((file.metadata() or {}).get("format") == _FORMAT)
    except (OSError, ValueError, safetensors.SafetensorError):
        return False


def read_saved(path: Path) -> Saved:
    """Reads a saved model, and verifies its version and checksum."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise WeightError(f"`{path}` holds weights but no program; give it to `compile` as `weights`")
            check_version(metadata.get("format_version", ""), f"`{path}`")
            weights = dict(tensors_in(file))
    except OSError as error:
        raise WeightError(f"cannot read `{path}`: {'it is a folder' if os.path.isdir(path) else error}") from None
    except (safetensors.SafetensorError, TypeError, ValueError) as error:
        advice = f"; {CONVERSION}" if path.suffix.lower() in _PICKLES else ""
        raise WeightError(f"`{path}` is damaged, or is not a saved model ({error}){advice}") from None
    source, graph, precision = (metadata.get(key, "") for key in ("source", "graph", "precision"))
    saved = Saved(source, graph, None if precision == _DEFAULT_PRECISION else precision, weights)
    if saved.checksum != metadata.get("sha256"):
        raise WeightError(f"`{path}` is damaged: its contents do not match its checksum")
    if saved.precision not in (None, *PRECISIONS):
        raise WeightError(f"`{path}` is damaged: its precision is {precision!r}")
    return saved


def check_version(version: str, subject: str) -> None:
    """Refuses a format version that is damaged or too new. `subject` names what has it, in the error."""
    if not (version.isascii() and version.isdecimal() and len(version) < 20 and int(version)):
        raise WeightError(f"{subject} is damaged: its format version is {version!r}")
    if int(version) > VERSION:
        message = f"{subject} has the format version {version}, which is newer than this release's {VERSION}"
        raise WeightError(f"{message}; upgrade with: pip install --upgrade cgraph-compiler")
