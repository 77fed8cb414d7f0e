"""The entry point. It loads the rest of this folder only for a program that has lengths."""

from typing import TYPE_CHECKING

from cgraph.compiler.imports import LazyModule
from cgraph.compiler.ir.graph import Graph
from cgraph.compiler.lengths.checks import Checks
from cgraph.compiler.ops.sequences import Pack, Unpack, WithLengths
from cgraph.compiler.recurrence.along_time import AlongTime

if TYPE_CHECKING:
    from cgraph.compiler.lengths import derive
else:
    derive = LazyModule("cgraph.compiler.lengths.derive")


def derive_lengths(graph: Graph) -> tuple[Graph, Checks]:
    """The graph with padded sizes only, and what each call must check about its lengths.

    Raises a located `Mistake` if some operation cannot keep the rows apart.
    """
    ops = [node.op for node in graph]
    if any(isinstance(op, WithLengths | Unpack | Pack) or (isinstance(op, AlongTime) and op.lengths) for op in ops):
        return derive.on_padded_tensors(graph)
    return graph, Checks()
