"""Lowers a graph: chooses layouts, groups the nodes, and lets each group's leader describe its kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from cgraph.compiler.ir.branches import has_branches, reaches
from cgraph.compiler.ir.fusion import fused_groups
from cgraph.compiler.ir.graph import Graph, Node, Order, Value
from cgraph.compiler.ir.rows import ROWS, PoolGraph
from cgraph.compiler.ir.sizes import Size, product
from cgraph.compiler.kernels.loops import copy_kernels, jobs_kernels
from cgraph.compiler.kernels.program import Kernel, Program
from cgraph.compiler.kernels.state_table import Mover, StateLayout
from cgraph.compiler.kernels.target import Target
from cgraph.compiler.kernels.views import Derived, View, allocate, row_major
from cgraph.compiler.kernels.writer import Computed
from cgraph.compiler.lowering.alternatives import AlternativeBuilder
from cgraph.compiler.lowering.context import Lowerable, LoweringContext, alone, inlined_nodes, loaded_views, lowerable
from cgraph.compiler.lowering.inlining import uncompared_values
from cgraph.compiler.lowering.launches import with_joined_launches
from cgraph.compiler.lowering.masks import lower_masks
from cgraph.compiler.lowering.sections import with_sections


def lower(graph: Graph, target: Target) -> Program:
    """Turns an optimised graph into a program of kernels for a target."""
    constants = graph.constants()
    views = {value: allocate(value.dtype, value.shape) for value in graph.inputs.values()}
    inputs = tuple(views.values())
    views |= {v: allocate(v.dtype, v.shape, constant=v) for node in constants for v in node.results}
    kernels = _kernels(graph, constants, views, target, _is_not_row_major)
    outputs = _row_major_outputs(list(graph.outputs.values()), views, kernels, inputs if target.trains else None)
    return Program(inputs, tuple(kernels), outputs, borrows=target.trains, places=views)


def lower_for_pool(pool_graph: PoolGraph, layout: StateLayout, target: Target) -> Program:
    """Lowers a pool's graph, between kernels that move its rows in and out. Its one input is their control block."""
    graph, mover = pool_graph.graph, Mover(pool_graph, layout)
    inputs, outputs, constants = [*graph.inputs.values()], [*graph.outputs.values()], graph.constants()
    chunks, results, counts = len(pool_graph.chunks), len(pool_graph.results), mover.counts
    given = [allocate(value.dtype, value.shape) for value in inputs[: chunks + len(pool_graph.states)]]
    views = dict(zip(inputs, given))
    views |= {value: View(counts.buffer, value.shape, (1, 1), k * ROWS) for k, value in enumerate(inputs[len(given) :])}
    gathering = jobs_kernels("gather_rows", [*mover.gathering(given[:chunks], given[chunks:])])
    reads, writes = (mover.control, *mover.marks), (*given, counts)
    kernels = [Kernel(("gather_rows",), (), reads, writes, (alone(*gathering),))] if gathering else []
    views |= {v: allocate(v.dtype, v.shape, constant=v) for node in constants for v in node.results}
    kernels += _kernels(graph, constants, views, target, lambda view: True)
    found = [views[value] for value in outputs]
    if scattering := jobs_kernels("scatter_rows", [*mover.scattering(found[:results], found[results:])]):
        # It writes no buffer, but a kernel with no output would not run.
        kernels.append(Kernel(("scatter_rows",), (), loaded_views(found), (mover.control,), (alone(*scattering),)))
    return Program((mover.control,), tuple(kernels), (), places=views)


def lower_part(
    graph: Graph,
    inputs: Sequence[View],
    wanted: Sequence[Value],
    target: Target,
    orders: Mapping[Value, Order] | None = None,
) -> tuple[list[Kernel], dict[Value, View]]:
    """Lowers a graph that an operation makes as it is lowered. Gives its kernels, and where the `wanted` values are.

    The step of a loop gives the `orders` in which it would like them. One of its kernels may then store several.
    """
    graph = graph.part_for(wanted)
    views = dict(zip(graph.inputs.values(), inputs, strict=True))
    sources = {value: view for value, view in views.items() if view.is_fixed_constant}
    constants = graph.constants(sources)
    for value in {value for node in constants for value in node.results} - sources.keys():
        views[value] = allocate(value.dtype, value.shape, constant=Derived(value, sources))
    kernels = _kernels(graph, constants, views, target, lambda view: False, orders)
    return kernels, {value: views[value] for value in wanted}


def _kernels(
    graph: Graph,
    constants: set[Node],
    views: dict[Value, View],
    target: Target,
    copies_output: Callable[[View], bool],
    orders: Mapping[Value, Order] | None = None,
) -> list[Kernel]:
    is_branched = has_branches(graph)
    reach = reaches(graph) if is_branched else dict.fromkeys(graph, 1)
    masks, kernels = lower_masks(graph, constants, reach, views)
    wanted, (groups, sections) = (
        _wanted_orders(graph, orders or {}),
        with_sections(fused_groups(graph, constants | masks, bool(orders))),
    )
    for value in (Value(node) for nodes in groups for node in nodes[:-1] if graph.is_output(Value(node))):
        views[value] = allocate(value.dtype, value.shape, wanted[value])
    group_of = {node: nodes for nodes in groups for node in nodes}
    uncompared = uncompared_values(graph) if target.trains else ()
    context = LoweringContext(graph, (), views, kernels, None, target, group_of, copies_output, is_branched, uncompared)
    for nodes in groups:
        lowerable(nodes[0]).lower(replace(context, nodes=nodes, wanted_order=wanted.get(Value(nodes[-1]))))
    if not is_branched:
        kernels = with_joined_launches(kernels, {view: job for view, (job, _) in context.stored.items()}, graph, views)
    reached = (each for kernel in kernels if (each := _within(kernel, reach)).reach != 0)
    return [replace(k, section=sections[k.nodes[-1]]) if k.nodes and k.nodes[-1] in sections else k for k in reached]


def _is_not_row_major(view: View) -> bool:
    return not view.as_dense(row_major(view.rank))


def _within(kernel: Kernel, reach: Mapping[Node, Size]) -> Kernel:
    """The kernel, to be run only in the calls that need its nodes. Those of a predicate are left to the host."""
    own = reach.get(kernel.nodes[-1], 0) if kernel.nodes else 1
    return kernel if own == 1 else replace(kernel, reach=kernel.reach * own)


def _wanted_orders(graph: Graph, orders: Mapping[Value, Order]) -> dict[Value, Order]:
    """The layout that each value's first user would like, so that a producer free to choose spares it a copy."""
    wanted = {value: orders.get(value, row_major(value.rank)) for value in graph.outputs.values()}
    for node in reversed(list(graph)):
        if isinstance(node.op, Lowerable) and (order := node.op.operand_order(wanted.get(Value(node)))):
            wanted |= {
                operand: order for operand in node.op.operands if operand.rank == len(order) and operand not in orders
            }
    return wanted


def _row_major_outputs(
    values: Sequence[Value], views: dict[Value, View], kernels: list[Kernel], apart_from: Sequence[View] | None
) -> tuple[View, ...]:
    """Gives the outputs as dense, row-major views. It adds one last kernel that copies all that are not so already.

    That also copies an output that repeats another, or a call could not write both straight into the caller's arrays.
    If they must be `apart_from` some inputs, each gets a whole buffer of its own, so that a call always can.
    """
    outputs, copies, lines = list[View](), list[tuple[View, View]](), set[int]()
    own = {view.buffer for view in apart_from or ()}
    for value in values:
        view = views[value]
        in_place = not (isinstance(view.buffer, Computed) or _is_not_row_major(view))
        is_whole = product(view.shape) == view.buffer.elements
        if apart_from is None:
            stays = (in_place and not (is_whole and view.buffer in own)) or view.is_fixed_constant
        else:
            stays = in_place and is_whole and view.buffer not in own and not view.is_constant
        if stays:
            outputs.append(AlternativeBuilder().dense(view))
            own.add(view.buffer)
        else:
            outputs.append(allocate(view.dtype, view.shape))
            copies.append((view, outputs[-1]))
            lines.add(value.node.span.line)
    if copies:
        reads, writes = zip(*copies)
        nodes, copying = inlined_nodes(reads), alone(*copy_kernels(copies))
        names, lines = (*(node.op.name for node in nodes), "output"), lines | {node.span.line for node in nodes}
        kernels.append(Kernel(names, tuple(sorted(lines)), loaded_views(reads), writes, (copying,), nodes=nodes))
        views |= {value: output for value, output in zip(values, outputs) if value.node in nodes}
    return tuple(outputs)
