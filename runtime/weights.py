"""Reads a program's weights from a checkpoint, or draws them."""

import contextlib
import difflib
import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cgraph.compiler.ir.graph import Graph, Weight
from cgraph.compiler.ir.sizes import all_fixed
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.grammar.diagnostics import quoted
from cgraph.runtime.arrays import convert
from cgraph.runtime.checkpoints import Checkpoint, assembled, locate, opened
from cgraph.runtime.errors import WeightError

_COUNTER = "num_batches_tracked"
_NAMED = 6
_ADVISED = 20  # each piece of advice searches every name, which adds up when the whole checkpoint is the wrong one
_OPTIONS = {"_reverse$": "bidirectional", "_l[1-9]": "num_layers", "^weight_hr": "proj_size", "^bias": "bias"}
"""By the names of the weights that each one adds."""


@dataclass(frozen=True)
class Weights:
    """A model's weights by name.

    `stand_ins` names those that nobody chose: there was no checkpoint, no `init=` and no `seed`. Their arrays serve to
    plan and time kernels, and never to give a result.
    """

    arrays: dict[str, Array]
    stand_ins: tuple[str, ...] = ()


def no_weights(graph: Graph, weights: Weights) -> WeightError:
    return WeightError(
        f"`{graph.name}` was given no weights, and needs {_some(weights.stand_ins)}; give a checkpoint as `weights=` "
        "(--weights), or `seed=0` (--seed 0) to draw them at random"
    )


def initial_weights(graph: Graph, seed: int | None) -> Weights:
    """Draws the weights. Each has a generator of its own, so editing a program leaves the others as they were."""
    weights, stand_ins = {}, []
    for name, value in graph.weights.items():
        assert isinstance(value.node.op, Weight)
        if seed is None and not value.node.op.init.explicit:
            stand_ins.append(name)
        generator = np.random.default_rng([seed or 0, *hashlib.sha256(name.encode(errors="replace")).digest()])
        try:
            drawn = np.asarray(value.node.op.init.draw(all_fixed(value.shape), generator))
            if not value.dtype.is_float:
                with np.errstate(invalid="raise"):
                    drawn = drawn.astype(value.dtype.numpy)
            weights[name] = _owned(drawn, value.type)
        except (ValueError, MemoryError, FloatingPointError) as error:
            raise WeightError(f"cannot initialise `{name}`: {error}") from None
    return Weights(weights, tuple(stand_ins))


def load_weights(graph: Graph, checkpoint: Checkpoint) -> Weights:
    stored = opened(checkpoint)
    prefix, places = locate(graph.weights, stored)
    spare = _spare(stored, places)
    weights, problems = {}, [*_forgotten(graph, prefix, spare)]
    for name, keys in places.items():
        type = graph.weights[name].type
        if keys:
            try:
                weights[name] = _owned(assembled(*(stored[key] for key in keys)), type)
                continue
            except Exception as error:  # a mapping may hold anything, and converting that runs its own code
                problem = f"{quoted(keys)}: {error}"
        else:
            problem = f"`{name}`, {type}, is missing"
        advised = len(problems) < _ADVISED
        problems.append(problem + (_advice(name, type, prefix, places, stored) if advised else ""))
    if problems:
        nested = [key for key in spare if isinstance(_glimpse(stored, key), Mapping)]
        advice = f"; the checkpoint holds further mappings, so pass one of {quoted(nested)}" if nested else ""
        raise WeightError("\n  ".join([f"the weights do not fit `{graph.name}`{advice}:", *problems]))
    return Weights(weights)


def unused_keys(graph: Graph, stored: Mapping[str, Any]) -> list[str]:
    """Loading ignores those outside the program's layers, though one may be a layer that the program forgot."""
    return _spare(stored, locate(graph.weights, stored)[1])


def _some(names: Sequence[str]) -> str:
    rest = len(names) - _NAMED
    return f"{quoted(names[:_NAMED])} and {rest} more" if rest > 0 else quoted(names)


def _spare(stored: Mapping[str, Any], places: Mapping[str, tuple[str, ...]]) -> list[str]:
    used = {key for keys in places.values() for key in keys}
    return [key for key in stored if isinstance(key, str) and key not in used and not key.endswith(_COUNTER)]


def _advice(
    name: str, type: TensorType, prefix: str, places: Mapping[str, tuple[str, ...]], stored: Mapping[str, Any]
) -> str:
    """For a weight that is missing, or that does not fit."""

    def fitting(keys: list[str]) -> list[str]:
        return [key for key in keys if getattr(_glimpse(stored, key), "shape", ()) == type.shape]

    spare, own = _spare(stored, places), name.rpartition(".")[2]
    if keys := places[name]:
        others = sorted({key for each in places.values() for key in each} - {*keys})
        return _nearest(keys[-1], fitting([*spare, *others]))
    if "bias" in own and places.get(name.removesuffix(own) + own.replace("bias", "weight")):
        return _nearest(prefix + name, fitting(spare)) or "; if the layer has no bias, give it `bias=false`"
    return _nearest(prefix + name, spare)


def _glimpse(stored: Mapping[str, Any], key: str) -> object:
    """Advice can do without a tensor that cannot be read."""
    with contextlib.suppress(Exception):
        return stored[key]
    return None


def _nearest(name: str, keys: list[str]) -> str:
    near = difflib.get_close_matches(name, keys, cutoff=0.4)
    return f"; did you mean `{near[0]}`?" + f" Also near: {quoted(near[1:])}" * bool(near[1:]) if near else ""


def _owned(array: Array, type: TensorType) -> Array:
    if array.shape != type.shape:
        raise ValueError(f"expected the shape {list(type.shape)}, found {list(array.shape)}")
    converted = convert(array, type.dtype)
    weight = np.array(converted, order="C", copy=True if converted is array else None)
    infinite = np.count_nonzero(np.isinf(weight)) if type.dtype.is_float else 0
    if infinite and infinite > np.count_nonzero(np.isinf(array)):
        raise ValueError(f"it holds values too large for {type.dtype}")
    weight.flags.writeable = False
    return weight


def _forgotten(graph: Graph, prefix: str, spare: list[str]) -> Iterator[str]:
    """An unused weight of a used layer means that the program describes another network."""
    for key in spare:
        name = key.removeprefix(prefix)
        if layer := min((each for each in graph.layers if name.startswith(f"{each}.")), key=len, default=None):
            own = name.rpartition(".")[2]
            option = next((f"`{option}`" for sign, option in _OPTIONS.items() if re.search(sign, own)), "options")
            yield f"`{key}` is not used by the layer `{layer}`; check the layer's {option}"
