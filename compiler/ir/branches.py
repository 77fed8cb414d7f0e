"""Control flow in a flat graph: which nodes a call needs, given which way each choice goes.

A choice takes one of two values, by a `flag`: a symbolic size that is 1 or 0. Its branches are not marked. They are
whatever only one of the two values depends on, so the passes need not know of them. A node's `reach` is the size that
is 1 in the calls that need the node, and 0 in the others.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from cgraph.compiler.ir.graph import Builder, Condition, Graph, Node, Op, Value, Weight
from cgraph.compiler.ir.sizes import Dims, Size, Symbolic, atoms, maximum, minimum, product, substitute
from cgraph.compiler.ir.trees import leaves
from cgraph.grammar.diagnostics import Code, Mistake
from cgraph.grammar.frozen import frozen

_Path = frozenset[Size]
"""The flags, or their opposites, that are all 1 on one way to a node."""

_MAX_PATHS, _MAX_FACTORS = 64, 3


@frozen
class Branching(Op):
    """An operation whose result is `a` in the calls where `flag` is 1, and `b` in those where it is 0.

    pred: what decides the flag. That is a size, or else a boolean, which the host computes before the call.
    size_name: for a boolean, the measured dimension that `flag` is.
    """

    pred: Value | Size
    a: Value
    b: Value
    flag: Size
    size_name: str | None = None

    @property
    def taken(self) -> Value | None:
        """The value that it gives, if the flag is a number."""
        if not isinstance(self.flag, int):
            return None
        return self.a if self.flag else self.b


def has_branches(nodes: Iterable[Node]) -> bool:
    return any(isinstance(node.op, Branching) for node in nodes)


def running(nodes: Sequence[Node], wanted: Iterable[Value], dims: Dims) -> Sequence[Node]:
    """The nodes, less those that the `wanted` values do not need because of how the choices go at these dimensions."""
    if not has_branches(nodes):
        return nodes
    needed = {value.node for value in wanted}
    for node in reversed(nodes):
        if node in needed and isinstance(op := node.op, Branching):
            needed.add((op.a if substitute(op.flag, dims) else op.b).node)
        elif node in needed:
            needed.update(operand.node for operand in node.op.operands)
    return [node for node in nodes if node in needed]


def reaches(graph: Graph, on_host: bool = False) -> dict[Node, Size]:
    """The reach of each node that some call needs.

    What a back end computes does not include the predicates. With `on_host`, they count, as do unused choices.
    """
    paths: dict[Node, set[_Path]] = {value.node: {_Path()} for value in graph.outputs.values()}
    for node in reversed([*graph]):
        if on_host and isinstance(node.op, Branching):
            paths.setdefault(node, {_Path()})
        if node not in paths:
            continue
        own = paths[node] = _simplified(paths[node], node)
        uses: Sequence[tuple[object, set[Size]]] = [(operand, set()) for operand in node.op.operands]
        if isinstance(op := node.op, Branching):
            uses = [(op.a, {op.flag}), (op.b, {1 - op.flag}), (op.pred if on_host else None, set())]
        for operand, flags in uses:
            if isinstance(operand, Value):
                paths.setdefault(operand.node, set()).update(path | flags for path in own)
    return {node: maximum(*sorted(map(_all_of, own), key=str)) for node, own in paths.items()}


def _all_of(path: _Path) -> Size:
    """The size that is 1 where all the flags are. Their product reads best, but doubles in length with each."""
    return product(path) if len(path) <= _MAX_FACTORS else minimum(*sorted(path, key=str))


def _simplified(paths: set[_Path], node: Node) -> set[_Path]:
    """Fewer paths that cover the same calls. Two that differ only in which way one choice goes become one."""
    if _Path() in paths:
        return {_Path()}
    while len(paths) > 1:
        if len(paths) > _MAX_PATHS:
            message = f"a value is needed under more than {_MAX_PATHS} combinations of choices"
            raise Mistake(Code.LIMIT, message, "choose with `where`", node.span)
        merged = {path - {flag} for path in paths for flag in path if path - {flag} | {1 - flag} in paths} | paths
        shortest = {path for path in merged if not any(other < path for other in merged)}
        if shortest == paths:
            break
        paths = shortest
    return paths


def confine_conditions(graph: Graph) -> None:
    """Makes each condition on sizes count only in the calls that need a node which rests on it."""
    reach = reaches(graph, on_host=True)
    stated, graph.conditions = graph.conditions, {}
    dividing = _dividing(reach)
    for condition, nodes in graph.demands:
        condition = _confined(condition, nodes or dividing.get(condition.slack, ()), reach)
        key = condition.slack, condition.exact
        graph.conditions.setdefault(key, stated.get(key, condition))


def _dividing(nodes: Iterable[Node]) -> dict[Size, list[Node]]:
    """The nodes whose arguments have a quotient, by the slack of the condition that its divisor is not zero."""
    found: dict[Size, list[Node]] = {}
    for node in nodes:
        quotients = (atom for size in leaves(node.op, Symbolic) for atom in atoms(size) if atom.kind == "//")
        for divisor in {atom.operands[1] for atom in quotients}:
            found.setdefault(maximum(divisor, -divisor) - 1, []).append(node)
    return found


def _confined(condition: Condition, nodes: Collection[Node], reach: Mapping[Node, Size]) -> Condition:
    """The condition, which the `nodes` rest on, times their reach. If none of them is ever needed, it always counts.

    A weight rests on none, and a layer elsewhere may share it.
    """
    sizes = [reach[node] for node in nodes if node in reach and not isinstance(node.op, Weight)]
    if not sizes or 1 in sizes:
        return condition
    return replace(condition, slack=condition.slack * maximum(*sizes))


def require_shape_rules(graph: Graph) -> None:
    """Adds the conditions of each node's shape rule, for a graph that may need a node in more calls than it did."""
    graph.conditions, graph.demands = (
        dict(graph.conditions),
        [(condition, ()) for condition in graph.conditions.values()],
    )
    for node in reaches(graph, on_host=True):
        builder = Builder(graph, node.span)
        builder.nodes.append(node)
        node.op.infer(builder)
    confine_conditions(graph)
