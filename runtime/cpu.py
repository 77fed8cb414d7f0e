"""The CPU back end, which runs the optimised IR on NumPy."""

import functools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from cgraph.compiler.ir.branches import running
from cgraph.compiler.ir.graph import Arrays, Graph, Input, Node, Value
from cgraph.compiler.ir.interpreter import Routine, rounded
from cgraph.compiler.ir.sizes import Dims, evaluate, product
from cgraph.compiler.ir.types import Array
from cgraph.runtime.constants import interpreted, on_numpy
from cgraph.runtime.inputs.arrays import like_inputs
from cgraph.runtime.inputs.binding import on_host
from cgraph.runtime.records import KernelTime, Traced

_REMEMBERED_SHAPES = 32


class NumpyBackend:
    """Runs a graph an operation at a time. In a stream, the graph's last inputs and outputs are the state."""

    def __init__(self, graph: Graph, constants: Arrays) -> None:
        self._graph, self._constants, self._outputs = graph, constants, set(graph.outputs.values())
        folded = graph.constants()
        self._nodes = [node for node in graph if node not in folded and not isinstance(node.op, Input)]
        self._routine = functools.lru_cache(_REMEMBERED_SHAPES)(functools.partial(_routine, self._nodes, self._outputs))

    def stream_state(self, initial: Sequence[Array]) -> list[Array]:
        return list(initial)

    def run(self, inputs: Sequence[Any], dims: Dims, stream_state: list[Array] | None = None) -> list[Any]:
        """The outputs, in the array library of the inputs. A `stream_state` is advanced in place."""
        if stream_state is None:
            stream_state = []
        known = self._known([*inputs, *stream_state])
        arrays = on_numpy(lambda: self._routine(*dims.items())(known))
        # A result may be a view of an input, a weight or another result, so each is copied.
        results = [np.array(arrays[value], value.dtype.numpy, order="C") for value in self._graph.outputs.values()]
        count = len(results) - len(stream_state)
        stream_state[:] = results[count:]
        return [like_inputs(result, inputs) for result in results[:count]]

    def run_directly(self, inputs: Sequence[Any], bind: object, stream_state: object = None) -> list[Any] | None:
        """The CUDA back end's shortcut, which no call takes here."""
        return None

    def profile(self, inputs: Sequence[Any], dims: Dims) -> list[KernelTime]:
        """Times each operation, in one run. NumPy fuses nothing, so each counts as a kernel."""
        arrays, times, nodes = self._known(inputs), [], running(self._nodes, self._outputs, dims)
        last_user = {operand: node for node in nodes for operand in node.op.operands}
        for node in nodes:
            operands = [operand for operand in node.op.operands if operand in arrays]
            start = time.perf_counter()
            arrays |= interpreted([node], {v: arrays[v] for v in operands}, set(node.results), dims)
            stop = time.perf_counter()
            for operand in (operand for operand in set(operands) if last_user[operand] is node):
                del arrays[operand]
            size = sum(product(v.shape) * v.dtype.bytes for v in (*operands, *node.results))
            work = 2 * evaluate(node.multiply_adds, dims), evaluate(size, dims)
            times.append(KernelTime((node.op.name,), (node.span.line,), (("NumPy", stop - start),), *work))
        return times

    def trace(self, inputs: Sequence[Any], dims: Dims) -> tuple[list[Traced], list[Array]]:
        """Runs the graph, and gives the results of every operation as well as the outputs."""
        taken = set(running(self._nodes, self._outputs, dims))
        wanted = {value for node in taken for value in node.results}
        known = self._known(inputs)
        arrays = known | interpreted(self._nodes, known, wanted, dims, self._outputs)
        traced = [
            Traced(range(number, number + 1), (node,), {value: arrays[value] for value in node.results})
            for number, node in enumerate(self._nodes)
            if node in taken
        ]
        return traced, [arrays[value] for value in self._graph.outputs.values()]

    def _known(self, inputs: Sequence[Any]) -> dict[Value, Array]:
        """The values that a run starts from: the constants, and the inputs on the host."""
        known = dict(self._constants)
        for (name, value), array in zip(self._graph.inputs.items(), inputs):
            known[value] = rounded(on_host(name, array, value.dtype), value.dtype)
        return known


def _routine(nodes: Sequence[Node], outputs: set[Value], *dims: tuple[str, int]) -> Routine:
    return Routine(nodes, outputs, dict(dims), outputs)
