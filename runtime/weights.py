"""Reads a program's weights from a checkpoint, or draws them."""

import difflib
import hashlib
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
    used = {key for keys in places.values() for key in keys}
    spare = [key for key in stored if isinstance(key, str) and key not in used]
    weights, problems = {}, []
    for name, keys in places.items():
        type = graph.weights[name].type
        if not keys:
            problems.append(f"`{name}`, {type}, is missing{_nearest(prefix + name, spare)}")
            continue
        try:
            weights[name] = _owned(assembled(*(stored[key] for key in keys)), type)
        except UNREADABLE as error:
            fitting = [key for key in [*spare, *sorted(used)] if key not in keys and _shape(stored[key]) == type.shape]
            problems.append(f"{quoted(keys)}: {error}{_nearest(keys[-1], fitting)}")
    problems += _forgotten(graph, prefix, spare)
    if problems:
        nested = [key for key in spare if isinstance(stored[key], Mapping)]
        problems += [f"the checkpoint holds further mappings; pass one of {quoted(nested)}"] if nested else []
        raise WeightError("\n  ".join([f"the weights do not fit `{graph.name}`:", *problems]))
    return weights


def _shape(tensor: Any) -> tuple[int, ...]:
    return tuple(getattr(tensor, "shape", ()))


def _nearest(name: str, keys: list[str]) -> str:
    near = difflib.get_close_matches(name, keys, cutoff=0.4)
    return f"; did you mean `{near[0]}`?" + f" Also near: {quoted(near[1:])}" * bool(near[1:]) if near else ""


def _owned(array: Array, type: TensorType) -> Array:
    if array.shape != type.shape:
        raise ValueError(f"expected the shape {list(type.shape)}, found {list(array.shape)}")
    weight = np.array(convert(array, type.dtype), order="C")
    if type.dtype.is_float and np.isinf(weight).sum() > np.isinf(array).sum():
        raise ValueError(f"it holds values too large for {type.dtype}")
    weight.flags.writeable = False
    return weight


def _forgotten(graph: Graph, prefix: str, spare: list[str]) -> Iterator[str]:
    """An unused weight of a used layer means that the program describes another network."""
    for key in spare:
        parts = key.removeprefix(prefix).split(".")
        layer = next((name for n in range(1, len(parts)) if (name := ".".join(parts[:n])) in graph.layers), None)
        if layer and parts[-1] != "num_batches_tracked":
            yield f"`{key}` is not used by the layer `{layer}`; check the layer's options"
