"""Reads a program's weights from a checkpoint, or draws them."""

import difflib
import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cgraph.compiler.ir.graph import Graph, Weight
from cgraph.compiler.ir.sizes import all_fixed
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.grammar.diagnostics import quoted
from cgraph.runtime.arrays import UNREADABLE, convert
from cgraph.runtime.checkpoints import Checkpoint, assembled, locate, opened
from cgraph.runtime.errors import WeightError

_COUNTER = "num_batches_tracked"
_OPTIONS = {"_reverse$": "bidirectional", "_l[1-9]": "num_layers", "^weight_hr": "proj_size", "^bias": "bias"}
"""By the names of the weights that each one adds."""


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
    stored = opened(checkpoint)
    prefix, places = locate(graph.weights, stored)
    used, spare = sorted({key for keys in places.values() for key in keys}), _spare(stored, places)
    weights, problems = {}, [*_forgotten(graph, prefix, spare)]
    for name, keys in places.items():
        type = graph.weights[name].type
        if not keys:
            unbiased = "bias" in (own := name.rpartition(".")[2]) and places.get(
                name.removesuffix(own) + own.replace("bias", "weight")
            )
            advice = _nearest(
                prefix + name, [key for key in spare if not unbiased or _shape(stored[key]) == type.shape]
            )
            advice += "; if the layer has no bias, give it `bias=false`" * bool(unbiased and not advice)
            problems.append(f"`{name}`, {type}, is missing{advice}")
            continue
        try:
            weights[name] = _owned(assembled(*(stored[key] for key in keys)), type)
        except UNREADABLE as error:
            fitting = [key for key in [*spare, *used] if key not in keys and _shape(stored[key]) == type.shape]
            problems.append(f"{quoted(keys)}: {error}{_nearest(keys[-1], fitting)}")
    if problems:
        nested = [key for key in spare if isinstance(stored[key], Mapping)]
        advice = f"; the checkpoint holds further mappings, so pass one of {quoted(nested)}" if nested else ""
        raise WeightError("\n  ".join([f"the weights do not fit `{graph.name}`{advice}:", *problems]))
    return weights


def unused_keys(graph: Graph, stored: Mapping[str, Any]) -> list[str]:
    """Loading ignores those outside the program's layers, though one may be a layer that the program forgot."""
    return _spare(stored, locate(graph.weights, stored)[1])


def _spare(stored: Mapping[str, Any], places: Mapping[str, tuple[str, ...]]) -> list[str]:
    used = {key for keys in places.values() for key in keys}
    return [key for key in stored if isinstance(key, str) and key not in used and not key.endswith(_COUNTER)]


def _shape(tensor: Any) -> tuple[int, ...]:
    return tuple(getattr(tensor, "shape", ()))


def _nearest(name: str, keys: list[str]) -> str:
    near = difflib.get_close_matches(name, keys, cutoff=0.4)
    return f"; did you mean `{near[0]}`?" + f" Also near: {quoted(near[1:])}" * bool(near[1:]) if near else ""


def _owned(array: Array, type: TensorType) -> Array:
    if array.shape != type.shape:
        raise ValueError(f"expected the shape {list(type.shape)}, found {list(array.shape)}")
    weight = np.array(convert(array, type.dtype), order="C")
    if type.dtype.is_float and np.isinf(weight).any() and np.isinf(weight).sum() > np.isinf(array).sum():
        raise ValueError(f"it holds values too large for {type.dtype}")
    weight.flags.writeable = False
    return weight


def _forgotten(graph: Graph, prefix: str, spare: list[str]) -> Iterator[str]:
    """An unused weight of a used layer means that the program describes another network."""
    for key in spare:
        parts = key.removeprefix(prefix).split(".")
        layer = next((name for n in range(1, len(parts)) if (name := ".".join(parts[:n])) in graph.layers), None)
        if layer:
            option = next((f"`{option}`" for sign, option in _OPTIONS.items() if re.search(sign, parts[-1])), "options")
            yield f"`{key}` is not used by the layer `{layer}`; check the layer's {option}"
