"""Fuses all of a graph's masks and counts into one first kernel.

They come from positions and lengths, by chains of tiny operations.
"""

from collections.abc import Container, Mapping
from functools import partial

from cgraph.compiler.ir.graph import Graph, Input, Node, Value
from cgraph.compiler.ir.sizes import Size
from cgraph.compiler.kernels.epilogue import Fusable
from cgraph.compiler.kernels.loops import Element, filling, jobs_kernels
from cgraph.compiler.kernels.program import Kernel
from cgraph.compiler.kernels.views import View, allocate
from cgraph.compiler.kernels.writer import Index, Writer
from cgraph.compiler.lowering.context import Lowerable, alone
from cgraph.grammar.frozen import frozen

_MAX_OPERATIONS = 64  # what is shared is written out again at each use


@frozen
class Positional(Lowerable):
    """An operation that can be part of the masks' kernel, where it only makes positions or passes them on."""

    def mask_element(self, operands: Mapping[Value, Element]) -> Element | None:
        """How to compute one of its elements from those of its operands, or `None` if it cannot join that kernel."""
        raise NotImplementedError


def lower_masks(
    graph: Graph, constants: Container[Node], reach: Mapping[Node, Size], views: dict[Value, View]
) -> tuple[set[Node], list[Kernel]]:
    """Gives the nodes that the masks' kernel computes, and that kernel. Adds the `views` of those that others read.

    The nodes of a branch, which have a `reach` of their own, get a kernel of their own.
    """
    elements = _elements(graph, constants, views)
    nodes = [node for node in graph if Value(node) in elements and Value(node) not in views]
    if all(node.op.operands for node in nodes):  # with no `arange`, ordinary fusion does as well
        return set(), []
    done, operands = set(nodes), (operand for node in nodes for operand in node.op.operands)
    reads = tuple(dict.fromkeys(views[operand] for operand in operands if operand in views))
    wanted = [v for v in map(Value, nodes) if graph.is_output(v) or not done.issuperset(graph.users(v))]
    views |= {value: allocate(value.dtype, value.shape) for value in wanted}
    kernels = []
    for size in dict.fromkeys(reach.get(value.node, 0) for value in wanted):
        own = tuple(node for node in nodes if reach.get(node, 0) == size)
        jobs = {views[value]: elements[value] for value in wanted if reach.get(value.node, 0) == size}
        steps = jobs_kernels("masks", [filling(view, element, []) for view, element in jobs.items()])
        names, lines = dict.fromkeys(node.op.name for node in own), sorted({node.span.line for node in own})
        kernels.append(Kernel(tuple(names), tuple(lines), reads, tuple(jobs), (alone(*steps),), nodes=own))
    return done, kernels


def _elements(graph: Graph, constants: Container[Node], views: Mapping[Value, View]) -> dict[Value, Element]:
    """How to compute an element of each value that can be in the masks' kernel.

    Those are the integers and booleans that come from positions, and from inputs and constants of at most one axis.
    """
    elements, operations = dict[Value, Element](), dict[Value, int]()
    for node in graph:
        op, value = node.op, Value(node)
        operations[value] = 1 + sum(operations.get(operand, 0) for operand in op.operands)
        if value.dtype.is_float:
            continue
        if isinstance(op, Input) or node in constants:
            if value.rank <= 1:
                elements[value], operations[value] = partial(_loaded, views[value]), 1
        elif operations[value] <= _MAX_OPERATIONS and all(operand in elements for operand in op.operands):
            if isinstance(op, Fusable):
                elements[value] = partial(_applied, op, value, elements)
            elif isinstance(op, Positional) and (element := op.mask_element(elements)):
                elements[value] = element
    return elements


def _loaded(view: View, writer: Writer, index: Index) -> str:
    return writer.load(view, index)


def _applied(op: Fusable, result: Value, elements: Mapping[Value, Element], writer: Writer, index: Index) -> str:
    """Writes one element of an elementwise operation, with its operands broadcast."""

    def read(value: Value) -> str:
        own = zip(index[len(index) - value.rank :], value.shape)
        return elements[value](writer, ["0" if size == 1 else position for position, size in own])

    return writer.variable(result.dtype, op.cuda({operand: read(operand) for operand in op.operands}))
