"""Reads a program's weights from a checkpoint, or draws them."""

import contextlib
import difflib
import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cgraph.compiler.checker.program import check, graph_names
from cgraph.compiler.ir.graph import Graph, Weight
from cgraph.compiler.ir.sizes import all_fixed
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.grammar.diagnostics import CompileError, quoted
from cgraph.grammar.frozen import frozen
from cgraph.grammar.text import Source
from cgraph.runtime.errors import WeightError
from cgraph.runtime.inputs.arrays import convert
from cgraph.runtime.weights.checkpoints import Checkpoint, Located, assembled, glimpse, locate, opened, uncompiled
from cgraph.runtime.weights.lazy import LazyTensors

COUNTER = "num_batches_tracked"
"""What PyTorch calls a batch norm's count of batches, which a program has no use for."""
_NAMED = 6  # enough to show which layers lack weights
_ADVISED = 20  # each piece of advice searches every name, which adds up when the whole checkpoint is the wrong one
_OPTIONS = {"_reverse$": "bidirectional", "_l[1-9]": "num_layers", "^weight_hr": "proj_size", "^bias": "bias"}
"""The options of a layer that add weights, each under a pattern for the names of those weights."""


@frozen
class Weights:
    """A model's weights by name.

    stand_ins: those that nobody chose, since there was no checkpoint, no `init=` and no `seed`. Their arrays serve to
        plan and time kernels, and never to give a result.
    files: what they and their program were read from, which must not be overwritten.
    """

    arrays: dict[str, Array]
    stand_ins: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()


def no_weights(graph: Graph, weights: Weights) -> WeightError:
    """The error for running a model whose weights are only stand-ins."""
    return WeightError(
        f"`{graph.name}` was given no weights, and needs {_some(weights.stand_ins, _NAMED)}; "
        "give a checkpoint as `weights=` (--weights), or `seed=0` (--seed 0) to draw them at random"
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


def load_weights(graph: Graph, checkpoint: Checkpoint, source: Source | None = None) -> Weights:
    """Reads the weights. Given the graph's `source`, it is strict: every tensor must serve a graph of that file."""
    contents, files = opened(checkpoint)
    located = locate(graph.weights, contents)
    stored = located.stored
    forgotten = dict(_forgotten(graph, located))
    problems = [*forgotten.values()]
    weights = {}
    for name, keys in located.places.items():
        type = graph.weights[name].type
        if keys:
            try:
                weights[name] = _owned(assembled(type.dtype, *(stored[key] for key in keys)), type)
                continue
            except Exception as error:  # a mapping may hold anything, and converting that runs its own code
                problem = f"{quoted(keys)}: {error}"
        else:
            problem = f"`{name}`, {type}, is missing"
        problems.append(problem + (_advice(name, type, located) if len(problems) < _ADVISED else ""))
    if source and (unused := [key for key in unused_keys(graph, source, located) if key not in forgotten]):
        advice = "add what is missing to the program, or ignore them with `strict=False` (--no-strict)"
        problems.append(f"the program does not use {_some(unused, _ADVISED)}; {advice}")
    if problems:
        nested = [key for key in _spare(located) if isinstance(glimpse(stored, key), Mapping) and not located.found]
        advice = f"; the checkpoint holds further mappings, so pass one of {quoted(nested)}" if nested else ""
        raise WeightError("\n  ".join([f"the weights do not fit `{graph.name}`{advice}:", *problems]))
    return Weights(weights, files=files)


def unused_keys(graph: Graph, source: Source, located: Located) -> list[str]:
    """The checkpoint's tensors that no graph of the file uses. Each may be a layer that the program forgot."""
    unused = [key for key in _spare(located) if not _is_note(located.stored, key)]
    for name in graph_names(source) if unused else ():
        if unused and name != graph.name:
            with contextlib.suppress(CompileError, WeightError):  # such a graph cannot be loaded, and so uses nothing
                used = locate(check(source, name).weights, located.stored).used
                unused = [key for key in unused if key not in used]
    return unused


def declaring(graph: Graph, parsed: Graph) -> Graph:
    """The graph with the weights that passes have dropped from it, so that its dump takes the same checkpoint."""
    dropped = [value.node for name, value in parsed.weights.items() if name not in graph.weights]
    return graph.made_of([*graph, *dropped], {})


def _is_note(stored: Mapping[str, Any], key: str) -> bool:
    """Whether a key holds no tensor, but something like an epoch's number or an optimiser's state."""
    is_file = isinstance(stored, LazyTensors)
    return not is_file and isinstance(glimpse(stored, key), int | float | str | bytes | Mapping | None)


def _some(names: Sequence[str], most: int) -> str:
    """The first few names, quoted, and how many more there are."""
    return f"{quoted(names[:most])} and {len(names) - most} more" if len(names) > most else quoted(names)


def _spare(located: Located) -> list[str]:
    """The checkpoint's keys that hold no weight of the graph, apart from batch norms' counters."""
    used = located.used
    return [key for key in located.stored if isinstance(key, str) and key not in used and not key.endswith(COUNTER)]


def _advice(name: str, type: TensorType, located: Located) -> str:
    """A hint to append to the complaint about a weight that is missing or does not fit. It may be empty."""

    def fitting(keys: list[str]) -> list[str]:
        with contextlib.suppress(RuntimeError):  # a nested tensor has no shape
            return [key for key in keys if getattr(glimpse(located.stored, key), "shape", ()) == type.shape]
        return []

    spare = _spare(located)
    own = name.rpartition(".")[2]
    if keys := located.places[name]:
        if len(keys) == 1 and fitting([*keys]):  # the tensor is the one meant, and its elements are at fault
            return ""
        return _nearest(keys[-1], fitting([*spare, *sorted(located.used - {*keys})]))
    if "bias" in own and located.places.get(name.removesuffix(own) + own.replace("bias", "weight")):
        return _nearest(located.prefix + name, fitting(spare)) or "; if the layer has no bias, give it `bias=false`"
    return _nearest(located.prefix + name, spare)


def _nearest(name: str, keys: list[str]) -> str:
    """A hint that names the keys most like `name`, if any are."""
    near = difflib.get_close_matches(name, keys, cutoff=0.4)
    if not near:
        return ""
    others = f" Also near: {quoted(near[1:])}" if len(near) > 1 else ""
    return f"; did you mean `{near[0]}`?{others}"


def _owned(array: Array, type: TensorType) -> Array:
    """A read-only copy of an array as a weight of this type. Raises `ValueError` if it does not fit."""
    if array.shape != type.shape:
        raise ValueError(f"expected the shape {list(type.shape)}, found {list(array.shape)}")
    converted = convert(array, type.dtype)
    weight = np.array(converted, order="C", copy=True if converted is array else None)
    infinite = np.count_nonzero(np.isinf(weight)) if type.dtype.is_float else 0
    if infinite and infinite > np.count_nonzero(np.isinf(array)):
        raise ValueError(f"it holds values too large for {type.dtype}")
    weight.flags.writeable = False
    return weight


def _forgotten(graph: Graph, located: Located) -> Iterator[tuple[str, str]]:
    """Each unused key of a used layer, with a complaint. It means that the program describes another network."""
    for key in _spare(located):
        name = uncompiled(key).removeprefix(located.prefix)
        if layer := min((each for each in graph.layers if name.startswith(f"{each}.")), key=len, default=None):
            own = name.rpartition(".")[2]
            option = next((f"`{option}`" for sign, option in _OPTIONS.items() if re.search(sign, own)), "options")
            yield key, f"`{key}` is not used by the layer `{layer}`; check the layer's {option}"
