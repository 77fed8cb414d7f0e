"""Decides which nodes share a kernel."""

from collections.abc import Container

from cgraph.compiler.ir.graph import Graph, Input, Node, Value
from cgraph.compiler.ir.sizes import product, typical
from cgraph.compiler.ir.traits import Elementwise, TakesEpilogue

_MAX_GROUP = 64  # keeps a kernel's parameters and its compile time bounded
_LIGHT_WORK = 512  # multiply-adds for each element of the input


def fused_groups(graph: Graph, done: Container[Node], stores_outputs: bool = False) -> list[list[Node]]:
    """Partitions the nodes into groups that each become one kernel, in running order.

    A group is at most one leading operation, then its epilogue of pointwise ones, and has a single result. Inputs, and
    the nodes that are already `done`, are left out. If a kernel `stores_outputs` on its way to another, those need not
    end a group.
    """
    nodes = [node for node in graph if node not in done and not isinstance(node.op, Input)]
    leaders = _leaders(nodes)
    root_of: dict[Node, Node] = {}  # a group's root is the node that gives its result
    members: dict[Node, list[Node]] = {}
    for node in reversed(nodes):
        users = graph.users(*node.results)
        roots = {root_of[user] for user in users}
        root = roots.pop() if len(roots) == 1 else node
        joins = (
            isinstance(node.op, TakesEpilogue | Elementwise)
            and all(isinstance(user.op, Elementwise) for user in users)
            and (not graph.is_output(Value(node)) or (stores_outputs and _is_on_the_way(graph, node, root)))
            and node.types[0].shape == root.types[0].shape
            and leaders[node] in (None, leaders[root])
            and len(members.get(root, ())) < _MAX_GROUP
        )
        root_of[node] = root if joins else node
        members.setdefault(root_of[node], []).append(node)
    for group in members.values():
        group.reverse()
        group.sort(key=lambda node: isinstance(node.op, Elementwise))
    return list(reversed(members.values()))


def is_light(layer: Node) -> bool:
    """Whether a layer does so little for each element that sparing a copy matters more than the fastest product."""
    return typical(layer.multiply_adds) <= _LIGHT_WORK * typical(product(layer.op.operands[0].shape))


def _is_on_the_way(graph: Graph, node: Node, root: Node) -> bool:
    return isinstance(node.op, Elementwise) and graph.is_output(Value(root))


def _leaders(nodes: list[Node]) -> dict[Node, Node | None]:
    """Maps each node to the operation whose epilogue it could join. Where two epilogues meet, the first goes on."""
    leaders: dict[Node, Node | None] = {}
    for node in nodes:
        leaders[node] = node if isinstance(node.op, TakesEpilogue) else None
        if isinstance(node.op, Elementwise):
            alike = (operand.node for operand in node.op.operands if operand.shape == node.types[0].shape)
            leaders[node] = next(filter(None, map(leaders.get, alike)), None)
    return leaders
