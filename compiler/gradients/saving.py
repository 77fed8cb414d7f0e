"""Chooses the values that the forward pass saves for the backward pass, which computes the others again."""

import math
from collections.abc import Collection, Container, Iterable

import networkx as nx

from cgraph.compiler.ir.graph import Graph, Input, Node, Order, Value
from cgraph.compiler.ir.sizes import product, typical
from cgraph.compiler.ir.traits import Elementwise, Move
from cgraph.compiler.ops.filters import Filtering
from cgraph.compiler.ops.padding import Pad
from cgraph.compiler.ops.pooling import Pool
from cgraph.compiler.ops.shape import Cat, Permute, Slice
from cgraph.compiler.recurrence.scan import Scan


def saved_values(
    forward: Graph, read: Iterable[Value], free: Container[Value], unsafe: Collection[Node]
) -> list[Value]:
    """The fewest bytes from which the values that are `read` follow by pointwise operations and moves.

    That is a minimum cut. Of equal ones it takes the last, which leaves the least to do again.

    free: the inputs that cost nothing to keep.
    unsafe: the nodes that some calls skip, whose results therefore cannot be outputs.
    """
    network: nx.DiGraph[object] = nx.DiGraph()
    network.add_nodes_from(["costly", "read"])
    constants, wanted = forward.constants(), [*read]
    network.add_edges_from(((value, "made"), "read") for value in wanted)

    def is_repeated(node: Node) -> bool:
        is_cheap = isinstance(node.op, Elementwise | Move | Pad) or not (node.op.operands or isinstance(node.op, Input))
        return is_cheap or node in unsafe or node in constants

    nodes = [node for node in forward.needed_for(wanted, past=is_repeated) if node not in constants]
    values = [value for node in nodes for value in node.results]
    for value in values:
        size = 0 if value in free else max(typical(product(value.shape)), 0) * value.dtype.bytes + 1
        network.add_edge(value, (value, "made"), capacity=math.inf if value.node in unsafe else size)
        sources = [(each, "made") for each in value.node.op.operands] if is_repeated(value.node) else ["costly"]
        network.add_edges_from((source, value) for source in sources)
    _, (before, _) = nx.minimum_cut(network, "costly", "read")
    return [value for value in values if value in before and (value, "made") not in before]


def likely_orders(graph: Graph) -> dict[Value, Order]:
    """The layouts of the values that come from convolutions, which store their channels last, and from scans.

    A graph's outputs and inputs are row-major, so saving such a value in its own order of axes spares two copies.
    """
    orders: dict[Value, Order] = {}
    for node in graph:
        op, value = node.op, Value(node)
        known = [orders[each] for each in op.operands if each in orders and each.rank == value.rank]
        if isinstance(op, Filtering):
            orders[value] = (0, *range(2, value.rank), 1)
        elif isinstance(op, Scan):
            orders |= zip(node.results, op.output_orders())
        elif known and isinstance(op, Permute):
            orders[value] = tuple(map(op.dims.index, known[0]))
        elif known and isinstance(op, Elementwise | Pool | Pad | Slice | Cat):
            orders[value] = known[0]
    return orders
