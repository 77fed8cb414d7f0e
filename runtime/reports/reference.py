"""A graph run by NumPy in float64, for other runs to be measured against."""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import numpy as np

from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.graph import Arrays, Graph, Node, Value
from cgraph.compiler.ir.sizes import Dims
from cgraph.compiler.ir.trees import replace_leaves
from cgraph.compiler.ir.types import Array, DType
from cgraph.runtime.constants import fold_weights, interpreted

Tree = TypeVar("Tree")


class Reference:
    """A copy of a graph in float64, which can compute any of the original's values.

    It starts from the weights and inputs as the model holds them, and rounds nothing, not even at a `cast`.
    """

    def __init__(self, graph: Graph, weights: Mapping[str, Array], inputs: Sequence[Array], dims: Dims) -> None:
        wide, self._moved = graph.transformed(_in_f64)
        self.graph, self._dims = graph, dims
        self._order = {node: place for place, node in enumerate(wide)}
        self._given = fold_weights(wide, weights)
        self._given |= {value: _widened(array, value) for value, array in zip(wide.inputs.values(), inputs)}

    def values(self, wanted: Collection[Value], known: Arrays) -> dict[Value, Array]:
        """The `wanted` values, computed from the nearest `known` ones that they depend on, or else from the inputs."""
        arrays: dict[Value, Array] = {}
        nodes: set[Node] = set()
        waiting = list(wanted)
        while waiting:
            wide = self._moved[value := waiting.pop()]
            if value in known or wide in self._given:
                arrays[wide] = _widened(known[value], wide) if value in known else self._given[wide]
            elif wide.node not in nodes:
                nodes.add(wide.node)
                waiting += value.node.op.operands
        ordered = sorted(nodes, key=self._order.__getitem__)
        results = interpreted(ordered, arrays, {self._moved[value] for value in wanted}, self._dims)
        return {value: results[self._moved[value]] for value in wanted}


def _widened(array: Array, value: Value) -> Array:
    return np.asarray(array, value.dtype.numpy)


def _in_f64(tree: Tree) -> Tree:
    tree = replace_leaves(tree, DType, lambda dtype: DType.F64 if dtype.is_float else dtype)
    return replace_leaves(tree, Cell, lambda cell: cell.transformed(_in_f64))
