"""The NumPy interpreter of the IR, which defines what a graph means."""

from collections.abc import Collection, Container, Sequence

import numpy as np

from cgraph.compiler.ir.branches import running
from cgraph.compiler.ir.graph import Arrays, Node, Value
from cgraph.compiler.ir.sizes import Dims, all_fixed
from cgraph.compiler.ir.trees import with_dims
from cgraph.compiler.ir.types import Array, DType, expect_allocatable
from cgraph.grammar.diagnostics import Mistake


def rounded(array: Array, dtype: DType) -> Array:
    """Rounds an array to the values that `dtype` can hold. Halves are kept in f32, where NumPy is fast."""
    with np.errstate(over="ignore"):
        return np.asarray(array).astype(dtype.numpy, copy=False).astype(dtype.compute_type.numpy, copy=False)


def unrounded(node: Node, arrays: Arrays) -> Array:
    """Computes a node that has one result and no symbolic argument. Only an explicit `cast` rounds it to a half."""
    return np.asarray(node.op.compute(arrays), node.types[0].dtype.compute_type.numpy)


def interpret(
    nodes: Sequence[Node], known: Arrays, wanted: Collection[Value], dims: Dims, stored: Container[Value] = ()
) -> dict[Value, Array]:
    """Runs `nodes` on the `known` values and returns the `wanted` ones, dropping each other array after its last use.

    A half is rounded if it is `stored`, or where a layer reads or gives it. Elsewhere it keeps the precision of an f32,
    as it does inside a kernel.
    """
    arrays, nodes = dict(known), running(nodes, wanted, dims)
    loose: set[Value] = set()  # results that have not been rounded to their type
    last_user = {operand: node for node in nodes for operand in node.op.operands}
    with np.errstate(all="ignore"):
        for node in nodes:
            operands = {value: arrays[value] for value in node.op.operands if value in arrays}
            if node.op.is_layer:
                operands |= {value: rounded(arrays[value], value.dtype) for value in loose.intersection(operands)}
            for value, result in zip(node.results, _compute(node, operands, dims), strict=True):
                if node.op.is_layer or value in stored:
                    arrays[value] = rounded(result, value.dtype)
                else:
                    arrays[value] = np.asarray(result, value.dtype.compute_type.numpy)
                    loose.add(value)
            for operand in node.op.operands:
                if last_user[operand] is node and operand not in wanted:
                    arrays.pop(operand, None)
    return {value: arrays[value] for value in wanted}


def _compute(node: Node, arrays: Arrays, dims: Dims) -> Sequence[Array]:
    """Computes a node's results at these dimensions, and checks them against its shape rule."""
    shapes = [all_fixed(with_dims(type.shape, dims)) for type in node.types]
    for shape in shapes:
        expect_allocatable(shape)
    if all(0 in shape for shape in shapes):
        return [np.empty(shape) for shape in shapes]
    try:
        results = with_dims(node.op, dims).compute(arrays)
    except Mistake as mistake:
        mistake.span = node.span
        raise
    results = results if isinstance(results, tuple) else (results,)
    assert [np.shape(result) for result in results] == shapes, f"`{node.op.name}` broke its shape rule"
    return results
