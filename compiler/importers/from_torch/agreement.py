"""Checks the written program against the module, since Python can tell a trace from a call in countless ways."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from cgraph.compiler.checker.program import check
from cgraph.compiler.importers.from_torch.eager import Eager
from cgraph.compiler.importers.from_torch.state import expect_forgotten, stores_the_same
from cgraph.compiler.importers.from_torch.ties import StableOrder
from cgraph.compiler.importers.from_torch.torchscript.twins import scripted_again
from cgraph.compiler.importers.refusals import failure
from cgraph.compiler.ir.graph import Graph, Input, Value, Weight
from cgraph.compiler.ir.interpreter import interpret, rounded
from cgraph.compiler.ir.sizes import Dims, evaluate
from cgraph.compiler.ir.types import Array
from cgraph.compiler.ops.sequences import Pack, Unpack
from cgraph.grammar.text import Source

_MOST_WORK = 1 << 34
"""The multiply-adds beyond which only the smallest call is compared. NumPy takes about a second for them."""
_HELP = "look for code that acts otherwise under `torch.export`, as a test of `is_exporting()` or `str` of a size does"


def expect_agreement(
    eager: Eager, text: str, weights: Mapping[str, Array], places: Sequence[int], others: Sequence[Sequence[Any]]
) -> None:
    """Refuses the import if the program, run on NumPy, and the module clearly differ on some trial inputs.

    `places` say which leaves of the module's result are the program's outputs. `others` are more inputs to try.
    """
    graph = check(Source(text))
    has_halves = any(value.dtype.is_half for node in graph for value in node.results)
    share = 2e-2 if has_halves or eager.cards else 1e-3  # well over the rounding of halves or TF32, or else of f32
    eager.start.restore()  # from the trace
    calls = ((_measured(graph, weights, dims, inputs), inputs) for dims, inputs in _trials(eager, graph, others))
    trials = [(dims, inputs, _work(graph, dims)) for dims, inputs in calls]
    most_work = max(_MOST_WORK, min((work for _, _, work in trials if work < math.inf), default=0))
    for dims, inputs, work in trials:
        results = _interpreted(graph, weights, dims, inputs, [*graph.outputs.values()]) if work <= most_work else None
        expected = _by_module(eager, inputs, places)
        if eager.stores and inputs is not eager.examples:  # it may keep a size
            if not stores_the_same(eager, inputs):
                expect_forgotten(eager, inputs)
            eager.reset()
        if results is None or expected is None:
            continue
        errors = np.array(list(map(_distance, results, expected)))
        allowed = share * np.array([_distance(np.zeros_like(each), each) for each in expected])
        if (errors > allowed).any():
            with StableOrder():
                errors = np.array(list(map(_distance, results, _by_module(eager, inputs, places) or expected)))
            allowed += 8 * _sensitivity(eager, inputs, places, expected, share)
        for name in (name for name, wrong in zip(graph.outputs, errors > allowed) if wrong):
            shapes = ", ".join(str(list(each.shape)) for each in inputs)
            message = f"its trace gives another `{name}` than it does itself, for inputs of the shapes {shapes}"
            raise failure(f"cannot import `{eager.root.title}`: {message}", _HELP)


def _trials(eager: Eager, graph: Graph, others: Sequence[Sequence[Any]]) -> Iterator[tuple[Dims, Sequence[Any]]]:
    """The calls to compare, each as its symbols' values and its inputs.

    They are the example and the `others`; other values at larger sizes; and each dimension at 1, where PyTorch has most
    special cases.
    """
    declared = [x.shape[: each.ndim] for x, each in zip(graph.inputs.values(), eager.examples)]  # less a complex 2
    yield from ((eager.dims(declared, inputs), inputs) for inputs in (eager.examples, *others))
    given = eager.dims(declared)
    for dims in ({name: size + 3 for name, size in given.items()}, *(given | {name: 1} for name in given)):
        shapes = [[max(evaluate(size, dims), 0) for size in shape] for shape in declared]
        yield dims, (eager.may_take_lengths and eager.accepted(shapes)) or eager.others(shapes)


def _measured(graph: Graph, weights: Mapping[str, Array], dims: Dims, inputs: Sequence[Any]) -> Dims:
    """`dims`, with the dimensions that a call on these inputs measures from its lengths."""
    for op in (node.op for node in graph if isinstance(node.op, Pack | Unpack)):
        if op.lengths and (found := _interpreted(graph, weights, dims, inputs, [op.lengths])):
            dims = {**dims, op.size_name: int(found[0].sum() if isinstance(op, Pack) else found[0].max(initial=1))}
    return dims


def _work(graph: Graph, dims: Dims) -> float:
    """The multiply-adds of a call, or infinity if the program refuses its sizes."""
    with contextlib.suppress(Exception):  # such as a division by a size of 0
        if not any(each.fails(dims) for each in graph.conditions.values()):
            return sum(evaluate(node.multiply_adds, dims) for node in graph)
    return math.inf


def _interpreted(
    graph: Graph, weights: Mapping[str, Array], dims: Dims, inputs: Sequence[Any], wanted: Sequence[Value]
) -> list[Array] | None:
    """The `wanted` values of the program, or `None` if it refuses the call."""
    with contextlib.suppress(Exception):  # such as an index out of range, which a call would report
        arrays = dict(zip(graph.inputs.values(), map(_as_array, inputs)))
        arrays |= {value: weights[name] for name, value in graph.weights.items()}
        known = {value: rounded(array, value.dtype) for value, array in arrays.items()}
        nodes = [node for node in graph.needed_for(wanted) if not isinstance(node.op, Input | Weight)]
        return list(map(interpret(nodes, known, set(wanted), dims).__getitem__, wanted))
    return None


def _by_module(eager: Eager, inputs: Sequence[Any], places: Sequence[int], weights: Any = None) -> list[Array] | None:
    """The module's results at `places`, or `None` if it fails on these inputs. The module is reset afterwards."""
    with contextlib.nullcontext() if weights else scripted_again(eager.root):
        leaves = eager.attempt(inputs, weights)
    eager.reset()
    if leaves is None:
        return None
    found = (leaves[place] if place < len(leaves) else None for place in places)
    return [_as_array(each if isinstance(each, torch.Tensor | int | float) else []) for each in found]


def _sensitivity(
    eager: Eager, inputs: Sequence[Any], places: Sequence[int], expected: Sequence[Array], share: float
) -> Array:
    """How far the module's own results move when its inputs and weights are nudged by far more than rounding.

    That is far at a tie or a threshold, or where large terms cancel, and there a difference proves nothing.
    """
    moves = [[0.0] * len(places)]
    for _ in range(4):
        weights = {name: eager.nudged(each, share / 4) for name, each in eager.root.named_parameters()}
        if results := _by_module(eager, [eager.nudged(each, share / 4) for each in inputs], places, weights):
            moves.append(list(map(_distance, results, expected)))
    return np.asarray(np.max(moves, 0))


def _as_array(value: Any) -> Array:
    tensor = torch.as_tensor(value).detach().cpu()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return np.asarray(tensor.double() if tensor.is_floating_point() else tensor)


def _distance(result: Array, expected: Array) -> float:
    """The mean difference where `expected` is finite. Axes of size 1 do not count, since a program may keep them."""
    if result.squeeze().shape != expected.squeeze().shape:
        return np.inf if result.size or expected.size else 0.0
    with np.errstate(all="ignore"):
        gaps = np.abs(np.where(np.isfinite(result), result, 0.0).ravel() - expected.ravel())
        return float(np.nan_to_num(gaps, posinf=0).sum() / max(gaps.size, 1))
