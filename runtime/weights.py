"""Reads a program's weights from a checkpoint, or draws them."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from cgraph.compiler.ir.graph import Graph, Weight
from cgraph.compiler.ir.sizes import all_fixed
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.grammar.diagnostics import suggest
from cgraph.runtime.arrays import UNREADABLE, convert, library_of
from cgraph.runtime.errors import WeightError

Checkpoint = Mapping[str, Any] | str | os.PathLike[str]


def initial_weights(graph: Graph, seed: int) -> dict[str, Array]:
    """Each weight has a generator of its own, so editing a program leaves the others as they were."""
    weights = {}
    for name, value in graph.weights.items():
        assert isinstance(value.node.op, Weight)
        generator = np.random.default_rng([seed, *hashlib.sha256(name.encode(errors="replace")).digest()])
        try:
            drawn = np.asarray(value.node.op.init.draw(all_fixed(value.shape), generator))
            if not value.dtype.is_float:
                with np.errstate(invalid="raise"):
                    drawn = drawn.astype(value.dtype.numpy)
            weights[name] = _owned(drawn, value.type)
        except (ValueError, MemoryError, FloatingPointError) as error:
            raise WeightError(f"cannot initialise `{name}`: {error}") from None
    return weights


def load_weights(graph: Graph, checkpoint: Checkpoint) -> dict[str, Array]:
    stored = checkpoint if isinstance(checkpoint, Mapping) else _read(checkpoint)
    keys = {name: _key(name, graph, stored) for name in graph.weights}
    spare = [key for key in stored if isinstance(key, str) and key not in set(keys.values())]
    weights, problems = {}, []
    for name, key in keys.items():
        type = graph.weights[name].type
        if key not in stored:
            problems.append("; ".join(filter(None, [f"`{name}`, {type}, is missing", suggest(name, spare)])))
            continue
        try:
            weights[name] = _owned(library_of(stored[key]).to_host(stored[key]), type)
        except UNREADABLE as error:
            problems.append(f"`{key}`: {error}")
    problems += _forgotten(graph, spare)
    if problems:
        raise WeightError("\n  ".join([f"the weights do not fit `{graph.name}`:", *problems]))
    return weights


def _read(file: str | os.PathLike[str]) -> Mapping[str, Array]:
    if not isinstance(file, str | os.PathLike):
        raise WeightError(f"`weights` must be a mapping or a path, found {type(file).__name__}; pass a `state_dict()`")
    path = Path(file)
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.numpy.load_file(path)
        if path.suffix.lower() == ".npz":
            with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
                return dict(archive)
    except Exception as error:  # damage surfaces from zipfile, zlib, tokenize and more
        raise WeightError(f"cannot read `{path}`: {error}") from None
    raise WeightError(
        f"cannot read `{path}`: weights come in a `.safetensors` or `.npz` file. "
        "From PyTorch, pass the `state_dict`, or save it with `safetensors.torch.save_file`"
    )


def _key(name: str, graph: Graph, stored: Mapping[str, Any]) -> str:
    """A recurrent layer of one pass may have been saved as a cell, whose names have no `_l0`."""
    stem = name.removesuffix("_l0")
    single = f"{name}_reverse" not in graph.weights and f"{stem}_l1" not in graph.weights
    return stem if name not in stored and stem in stored and single and stem not in graph.weights else name


def _owned(array: Array, type: TensorType) -> Array:
    if array.shape != type.shape:
        raise ValueError(f"expected the shape {list(type.shape)}, found {list(array.shape)}")
    weight = np.array(convert(array, type.dtype), order="C")
    if type.dtype.is_float and np.isinf(weight).sum() > np.isinf(array).sum():
        raise ValueError(f"it holds values too large for {type.dtype}")
    weight.flags.writeable = False
    return weight


def _forgotten(graph: Graph, spare: list[str]) -> Iterator[str]:
    """An unused weight of a used layer means that the program describes another network."""
    for key in spare:
        parts = key.split(".")
        layer = next((name for n in range(1, len(parts)) if (name := ".".join(parts[:n])) in graph.layers), None)
        if layer and parts[-1] != "num_batches_tracked":
            yield f"`{key}` is not used by the layer `{layer}`; check the layer's options"
