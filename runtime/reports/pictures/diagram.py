"""The boxes, arrows and groups that a picture shows, independent of its format."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from cgraph.compiler.ir.branches import running
from cgraph.compiler.ir.graph import Graph, Input, Node, Value
from cgraph.compiler.ir.printing import call_text, value_names
from cgraph.compiler.ir.sizes import Dims
from cgraph.compiler.ir.trees import with_dims
from cgraph.compiler.kernels.listing import group_text
from cgraph.compiler.kernels.program import Kernel, Program
from cgraph.compiler.network import layers_of
from cgraph.runtime.errors import InputError
from cgraph.runtime.reports.profile import Profile

_MANY = 4  # a mask kernel with more nodes than this is drawn as one box


@dataclass(frozen=True)
class Box:
    """One node of the picture.

    role: "input", "output", "operation", or "view" for an operation that needs no kernel.
    layers: the names of the layers whose weights it reads.
    lines: its source line, and those of its layers, since a layer may have been folded into it.
    statement: its text in the IR.
    """

    id: str
    role: str
    title: str
    layers: Sequence[str]
    lines: Sequence[int]
    statement: str


@dataclass(frozen=True)
class Arrow:
    """A tensor of some `type` that goes from one box to another, by their ids."""

    start: str
    end: str
    type: str


@dataclass(frozen=True)
class Group:
    """The boxes that run as one kernel. `heat` is its time as a share of the slowest group's."""

    id: str
    title: str
    time: str
    boxes: Sequence[Box]
    kernels: Mapping[int, Kernel]
    heat: float | None


@dataclass(frozen=True)
class Diagram:
    """A picture of the optimised graph. Weights, and the work on them that is done at load, are left out."""

    title: str
    boxes: Sequence[Box]
    arrows: Sequence[Arrow]
    groups: Sequence[Group]

    @staticmethod
    def of(title: str, parsed: Graph, graph: Graph, program: Program, dims: Dims, profile: Profile | None) -> Diagram:
        """Draws the optimised `graph`, grouped by the `program`'s kernels. Layers get their names from `parsed`."""
        constants = graph.constants()
        names = value_names(graph)
        owners = layers_of(parsed, graph)
        fused = {node for each in program.kernels for node in each.nodes}

        def typed(value: Value) -> str:
            return str(with_dims(value.type, dims))

        def box(node: Node) -> Box:
            id, op, line = f"n{len(boxes)}", node.op, node.span.line
            if isinstance(op, Input):
                return Box(id, "input", op.label, (), (line,), f"{op.label}: {typed(Value(node))}")
            calls = owners[node]
            lines = dict.fromkeys([line, *(each.nodes[0].span.line for each in calls.values())])
            results = ", ".join(f"{names[value]}: {typed(value)}" for value in node.results)
            statement = f"{results} = {call_text(op.name, with_dims(op, dims), names)}"
            return Box(id, "operation" if node in fused else "view", op.name, (*map(str, calls),), (*lines,), statement)

        boxes: dict[Node, Box] = {}
        for node in (node for node in graph if node not in constants):
            boxes[node] = box(node)
        for kernel in filter(_makes_masks, program.kernels):
            boxes |= dict.fromkeys(kernel.nodes, _as_one([boxes[node] for node in kernel.nodes]))
        ends = {
            Box(f"o{k}", "output", name, (), (value.node.span.line,), f"{name}: {typed(value)}"): value
            for k, (name, value) in enumerate(graph.outputs.items())
        }
        uses = [(value, each) for node, each in boxes.items() for value in dict.fromkeys(node.op.operands)]
        uses += [(value, each) for each, value in ends.items()]
        links = {(boxes[value.node].id, user.id, value): None for value, user in uses if value.node in boxes}
        arrows = [Arrow(start, end, typed(value)) for start, end, value in links if start != end]
        title += f": {_microseconds(profile.seconds)}" if profile else ""
        seconds = {}
        if profile:
            nodes = [node for node in boxes if not isinstance(node.op, Input)]
            seconds = _seconds(program, running(nodes, graph.outputs.values(), dims), profile)
        groups = list(_groups(program, boxes, [*ends], seconds))
        return Diagram(title, [*dict.fromkeys(boxes.values()), *ends], arrows, groups)


def _makes_masks(kernel: Kernel) -> bool:
    """Whether a kernel computes the masks and counts of lengths, whose many tiny nodes would hide the network."""
    return (
        "arange" in kernel.operations
        and len(kernel.nodes) > _MANY
        and not any(v.dtype.is_float for v in kernel.outputs)
    )


def _as_one(boxes: Sequence[Box]) -> Box:
    lines = sorted({line for box in boxes for line in box.lines})
    statements = (box.statement for box in boxes)
    return Box(boxes[0].id, "operation", "masks and counts", (), (*lines,), "\n".join(statements))


def _groups(
    program: Program, boxes: Mapping[Node, Box], ends: list[Box], seconds: Mapping[range, float]
) -> Iterator[Group]:
    """A group for each kernel. The one that has no nodes copies outputs into their order, so it gets their boxes."""
    slowest = max(seconds.values(), default=0)
    for group in program.groups():
        time, heat = "", None
        if slowest:
            time = f"{_microseconds(seconds[group])} · {seconds[group] / sum(seconds.values()):.0%}"
            heat = seconds[group] / slowest
        kernels = {number: program.kernels[number] for number in group}
        members = [*dict.fromkeys(boxes[node] for node in kernels[group[0]].nodes)]
        yield Group(f"k{group[0]}", group_text(group), time, members or ends, kernels, heat)


def _seconds(program: Program, nodes: Sequence[Node], profile: Profile) -> dict[range, float]:
    """The time of each group. A GPU's profile has a row for each kernel, and NumPy's for each node that it ran."""
    rows = [(kernel.operations, kernel.lines) for kernel in profile.kernels]
    if rows == [(kernel.operations, kernel.lines) for kernel in program.kernels]:
        return {group: sum(profile.kernels[number].seconds for number in group) for group in program.groups()}
    if rows != [((node.op.name,), (node.span.line,)) for node in nodes]:
        raise InputError("the profile is of another program, or of other options")
    by_node = {node: kernel.seconds for node, kernel in zip(nodes, profile.kernels)}
    return {group: sum(by_node.get(node, 0) for node in program.kernels[group[0]].nodes) for group in program.groups()}


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} µs"
