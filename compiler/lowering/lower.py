"""Lowers a graph: chooses layouts, groups the nodes, and lets each group's leader describe its kernels."""

from cgraph.compiler.ir.graph import Graph, Order, Value
from cgraph.compiler.lowering.fusion import fused_groups
from cgraph.compiler.lowering.program import Kernel, Program
from cgraph.compiler.lowering.recipe import Recipe
from cgraph.compiler.lowering.site import Site
from cgraph.compiler.lowering.views import View, allocate, row_major


def lower(graph: Graph, strict: bool) -> Program:
    """`strict` keeps f32 products off the tensor cores."""
    constants = graph.constants()
    views = {value: allocate(value.dtype, value.shape) for value in graph.inputs.values()}
    inputs = tuple(views.values())
    views |= {v: allocate(v.dtype, v.shape, constant=v) for node in constants for v in node.results}
    wanted = _wanted_orders(graph)
    kernels: list[Kernel] = []
    for nodes in fused_groups(graph, constants):
        nodes[0].op.lower(Site(graph, nodes, views, kernels, wanted.get(Value(nodes[-1])), strict))
    outputs = tuple(_row_major_output(value, views[value], kernels) for value in graph.outputs.values())
    return Program(inputs, tuple(kernels), outputs)


def _wanted_orders(graph: Graph) -> dict[Value, Order]:
    """The layout that each value's first user would like, so that a producer free to choose spares it a copy."""
    wanted = {value: row_major(value.rank) for value in graph.outputs.values()}
    for node in reversed(list(graph)):
        if order := node.op.operand_order(wanted.get(Value(node))):
            wanted |= {operand: order for operand in node.op.operands if operand.rank == len(order)}
    return wanted


def _row_major_output(value: Value, view: View, kernels: list[Kernel]) -> View:
    recipe = Recipe()
    output = recipe.dense(view)
    if recipe:
        kernels.append(Kernel(("output",), (value.node.span.line,), (view,), (output,), (recipe.finish("generated"),)))
    return output
