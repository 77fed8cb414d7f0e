"""Runs the optimised IR on the CPU."""

import time
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cgraph.compiler.forks import delays_forks
from cgraph.compiler.ir.graph import Arrays, Graph, Input, Node, Value, Weight
from cgraph.compiler.ir.interpreter import interpret, rounded
from cgraph.compiler.ir.sizes import Dims, evaluate, product
from cgraph.compiler.ir.types import Array
from cgraph.grammar.diagnostics import Mistake
from cgraph.runtime.arrays import like_inputs
from cgraph.runtime.binding import on_host
from cgraph.runtime.errors import DeviceError, InputError
from cgraph.runtime.profile import KernelTime


@dataclass(frozen=True)
class Traced:
    """What a group of kernels left in memory during a run. `tf32` says that its f32 products may be that coarse."""

    numbers: range
    nodes: Sequence[Node]
    results: Arrays
    tf32: bool = False


def fold_weights(graph: Graph, weights: Mapping[str, Array]) -> dict[Value, Array]:
    """Run whatever depends on weights alone, and keep the results that the rest of the graph reads."""
    constants = graph.constants()
    read = [
        *(operand for node in graph if node not in constants for operand in node.op.operands),
        *graph.outputs.values(),
    ]
    known = {value: rounded(weights[name], value.dtype) for name, value in graph.weights.items()}
    nodes = [node for node in graph if node in constants and not isinstance(node.op, Weight)]
    wanted = {value for value in read if value.node in constants}
    return interpreted(nodes, known, wanted, {}, stored=wanted)


@delays_forks  # a fork stops BLAS's threads, even in the middle of a product
def interpreted(
    nodes: Sequence[Node], known: Arrays, wanted: set[Value], dims: Dims, stored: Container[Value] = ()
) -> dict[Value, Array]:
    try:
        return interpret(nodes, known, wanted, dims, stored)
    except Mistake as mistake:
        assert mistake.span
        raise InputError(f"on line {mistake.span.line}, {mistake.message}") from None
    except MemoryError as error:
        raise DeviceError(f"the host is out of memory: {error}") from None


class NumpyBackend:
    """In a stream, the graph's last inputs and outputs are the state that is carried."""

    def __init__(self, graph: Graph, constants: Arrays) -> None:
        self._graph, self._constants, self._outputs = graph, constants, set(graph.outputs.values())
        folded = graph.constants()
        self._nodes = [node for node in graph if node not in folded and not isinstance(node.op, Input)]

    def carry(self, initial: Sequence[Array]) -> list[Array]:
        return list(initial)

    def run(self, inputs: Sequence[Any], dims: Dims, carry: list[Array] | None = None) -> list[Any]:
        outputs, carry = self._graph.outputs.values(), [] if carry is None else carry
        arrays = interpreted(self._nodes, self._known([*inputs, *carry]), self._outputs, dims, self._outputs)
        # A result may be a view of an input, a weight or another result, so each is copied.
        results = [np.array(arrays[value], value.dtype.numpy, order="C") for value in outputs]
        count = len(results) - len(carry)
        carry[:] = results[count:]
        return [like_inputs(result, inputs) for result in results[:count]]

    def profile(self, inputs: Sequence[Any], dims: Dims) -> list[KernelTime]:
        """NumPy fuses nothing, so each operation is a kernel. They are timed in one run."""
        arrays, times = self._known(inputs), []
        last_user = {operand: node for node in self._nodes for operand in node.op.operands}
        for node in self._nodes:
            start = time.perf_counter()
            arrays |= interpreted([node], {v: arrays[v] for v in node.op.operands}, set(node.results), dims)
            stop = time.perf_counter()
            for operand in (operand for operand in set(node.op.operands) if last_user[operand] is node):
                del arrays[operand]
            size = sum(product(v.shape) * v.dtype.bytes for v in (*node.op.operands, *node.results))
            work = 2 * evaluate(node.multiply_adds, dims), evaluate(size, dims)
            times.append(KernelTime((node.op.name,), (node.span.line,), (("NumPy", stop - start),), *work))
        return times

    def trace(self, inputs: Sequence[Any], dims: Dims) -> tuple[list[Traced], list[Array]]:
        """What each operation gives, and the outputs."""
        wanted = {value for node in self._nodes for value in node.results}
        arrays = (known := self._known(inputs)) | interpreted(self._nodes, known, wanted, dims, self._outputs)
        traced = [
            Traced(range(number, number + 1), (node,), {value: arrays[value] for value in node.results})
            for number, node in enumerate(self._nodes)
        ]
        return traced, [arrays[value] for value in self._graph.outputs.values()]

    def _known(self, inputs: Sequence[Any]) -> dict[Value, Array]:
        known = dict(self._constants)
        for (name, value), array in zip(self._graph.inputs.items(), inputs):
            known[value] = rounded(on_host(name, array, value.dtype), value.dtype)
        return known
