"""The NumPy interpreter of the IR, which defines what a graph means."""

from collections.abc import Collection, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from cgraph.compiler.ir.branches import running
from cgraph.compiler.ir.graph import Arrays, Compute, Node, Value
from cgraph.compiler.ir.sizes import Dims, all_fixed
from cgraph.compiler.ir.trees import with_dims
from cgraph.compiler.ir.types import Array, DType, expect_allocatable
from cgraph.grammar.diagnostics import Mistake


def rounded(array: Array, dtype: DType) -> Array:
    """Rounds an array to the values that `dtype` can hold. Halves are kept in f32, where NumPy is fast."""
    if (array := np.asarray(array)).dtype == dtype.numpy:
        return array.astype(dtype.compute_type.numpy, copy=False)
    with np.errstate(over="ignore"):
        return array.astype(dtype.numpy).astype(dtype.compute_type.numpy, copy=False)


def unrounded(node: Node, arrays: Arrays) -> dict[Value, Array]:
    """Computes a node that has no symbolic argument. Only an explicit `cast` rounds a result to a half."""
    found = node.op.compute(arrays)
    pairs = zip(node.results, found if isinstance(found, tuple) else (found,))
    return {value: np.asarray(array, value.dtype.compute_type.numpy) for value, array in pairs}


def interpret(
    nodes: Sequence[Node], known: Arrays, wanted: Collection[Value], dims: Dims, stored: Container[Value] = ()
) -> dict[Value, Array]:
    """Runs `nodes` once on the `known` values, as a `Routine`, and returns the `wanted` ones."""
    return Routine(nodes, wanted, dims, stored)(known)


class _Result(NamedTuple):
    """What becomes of one result of a node.

    shape: what its shape rule says.
    held_as: the NumPy type that it is kept in.
    is_rounded: whether it is a half that has to be rounded first.
    """

    value: Value
    shape: tuple[int, ...]
    held_as: np.dtype[Any]
    is_rounded: bool


class _Step(NamedTuple):
    """A node that is ready to run.

    loose: the operands that it reads rounded, although they are not kept so.
    dead: the values that nothing needs after it.
    """

    node: Node
    compute: Compute
    results: list[_Result]
    loose: list[Value]
    dead: list[Value]


class Routine:
    """Nodes that are ready to run at some dimensions, any number of times. All that sizes decide is worked out once.

    A run gives the `wanted` values, and drops each other array after its last use. A half is rounded if it is `stored`,
    or where a layer reads or gives it. Elsewhere it keeps the precision of an f32, as it does inside a kernel.
    Unless it `rounds`, a layer's does too.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        wanted: Collection[Value],
        dims: Dims,
        stored: Container[Value] = (),
        rounds: bool = True,
    ) -> None:
        self._wanted, self._steps = wanted, list[_Step]()
        nodes, loose = running(nodes, wanted, dims), set[Value]()
        last_user = {operand: node for node in nodes for operand in node.op.operands}
        for node in nodes:
            is_layer, operands, results = rounds and node.op.is_layer, dict.fromkeys(node.op.operands), list[_Result]()
            for value in node.results:
                is_rounded = value.dtype.is_half and (is_layer or value in stored)
                results.append(_Result(value, _shape(value, dims), value.dtype.compute_type.numpy, is_rounded))
                expect_allocatable(results[-1].shape)
                if value.dtype.is_half and not is_rounded:
                    loose.add(value)
            dead = [operand for operand in operands if last_user[operand] is node and operand not in wanted]
            read_rounded = [operand for operand in operands if is_layer and operand in loose]
            self._steps.append(_Step(node, _prepared(node, results, dims), results, read_rounded, dead))

    def __call__(self, known: Arrays) -> dict[Value, Array]:
        arrays = dict(known)
        with np.errstate(all="ignore"):
            for node, compute, results, loose, dead in self._steps:
                try:
                    found = compute(_with_rounded(node, loose, arrays) if loose else arrays)
                except Mistake as mistake:
                    mistake.span = node.span
                    raise
                found = found if isinstance(found, tuple) else (found,)
                for place, (value, shape, held_as, is_rounded) in enumerate(results):
                    array = rounded(found[place], value.dtype) if is_rounded else np.asarray(found[place], held_as)
                    assert array.shape == shape, f"`{node.op.name}` broke its shape rule"
                    arrays[value] = array
                for value in dead:
                    arrays.pop(value, None)  # the branch that a choice does not take has no value
        return {value: arrays[value] for value in self._wanted}


def _shape(value: Value, dims: Dims) -> tuple[int, ...]:
    return all_fixed(with_dims(value.shape, dims))


def _prepared(node: Node, results: Sequence[_Result], dims: Dims) -> Compute:
    """The function that computes a node's results at these dimensions."""
    if all(0 in result.shape for result in results):
        return lambda arrays: tuple(np.empty(result.shape) for result in results)
    try:
        return with_dims(node.op, dims).prepare(lambda value: _shape(value, dims))
    except Mistake as mistake:
        mistake.span = node.span
        raise


def _with_rounded(node: Node, loose: Container[Value], arrays: Arrays) -> Arrays:
    """A node's operands, with the `loose` ones rounded."""
    return {each: rounded(arrays[each], each.dtype) if each in loose else arrays[each] for each in node.op.operands}
