"""Fixes some of a program's inputs and dimensions, and folds what follows from them."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from cgraph.compiler.derived.batches import unreshaped
from cgraph.compiler.derived.writing import live_nodes
from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.graph import Builder, Condition, Graph, Input, Node, Op, Value, Weight
from cgraph.compiler.ir.initializers import default_for_weight
from cgraph.compiler.ir.interpreter import interpret
from cgraph.compiler.ir.sizes import Size, Symbolic, is_ragged, ragged_symbols, substitute, symbol
from cgraph.compiler.ir.trees import Tree, leaves, replace_leaves
from cgraph.compiler.ir.types import Array, Number, TensorType
from cgraph.compiler.ops.branching import Cond
from cgraph.compiler.ops.filling import Expand, Full
from cgraph.compiler.ops.pointwise import Pointwise
from cgraph.compiler.ops.sequences import LengthsOf, Pack, Unpack, WithLengths
from cgraph.compiler.ops.shape import Constraint, Reshape
from cgraph.compiler.passes.rewrite import keep
from cgraph.grammar.diagnostics import Mistake

_MOST_WORK = 1 << 20  # of one node that is folded here. Any other constant is still computed only once, at load.


def specialize(graph: Graph, sizes: Mapping[str, Size], arrays: Mapping[str, Array]) -> Graph:
    """The graph with `sizes` for some dimensions and `arrays` for some inputs, and without what is then unused.

    An array whose elements differ becomes a weight, under the input's name. Raises `ZeroDivisionError` if a size
    comes to divide by zero.
    """
    result, moved = Graph(graph.name), dict[Value, Value]()
    known: dict[Value, Array] = {}
    sizes = dict(sizes)  # a choice that becomes known adds its flag
    for node in live_nodes(graph):
        op, types = _resized((replace_leaves(node.op, Value, moved.__getitem__), node.types), sizes)
        builder = Builder(result, node.span)
        if isinstance(op, Input) and op.label in arrays:
            array = arrays[op.label]
            moved[Value(node)] = _uniform(builder, array, op.type) or builder.emit(_weight(op))
            known[moved[Value(node)]] = array.astype(op.type.dtype.compute_type.numpy)
        elif isinstance(op, Cond):
            if isinstance(op.pred, Value) and op.pred in known and op.size_name:
                sizes[op.size_name] = flag = int(known[op.pred])
                op = replace(op, flag=flag)
            moved[Value(node)] = op.taken or keep(result, _possible(op, graph, sizes), replace(node, types=types))[0]
        elif isinstance(op, Reshape) and (source := unreshaped(op.input)) != op.input and op.input not in known:
            shorter = replace(op, input=source), replace(node, types=types)
            moved[Value(node)] = source if source.shape == op.shape else keep(result, *shorter)[0]
        elif chosen := _chosen(builder, op, types[0], known):
            moved[Value(node)] = chosen
        else:
            moved |= zip(node.results, _folded(builder, op, replace(node, types=types), known))
    result.outputs = {name: moved[value] for name, value in graph.outputs.items()}
    result.conditions = open_conditions(graph, sizes)
    result = result.made_of(live_nodes(result), {})
    defined = {node.op.size_name for node in result if isinstance(node.op, Cond | Pack | Unpack)}
    result.measured = [name for name in graph.measured if name in defined]
    result.named = {name: [moved[each] for each in values if each in moved] for name, values in graph.named.items()}
    return result


def _resized(tree: Tree, sizes: Mapping[str, Size]) -> Tree:
    """A tree with `sizes` for its dimensions, even within cells and in the padded sizes of ragged symbols."""

    def resized(size: Size) -> Size:
        ragged = {name: symbol(name, substitute(bound, sizes)) for name, bound in ragged_symbols(size).items()}
        return substitute(size, {**sizes, **ragged})

    tree = replace_leaves(tree, Cell, lambda cell: cell.transformed(lambda node: _resized(node, sizes)))
    return replace_leaves(tree, Symbolic, resized)


def open_conditions(graph: Graph, sizes: Mapping[str, Size]) -> dict[tuple[Size, bool], Condition]:
    """The conditions that `sizes` leave open or break. Those of an operation on ragged sizes come with it."""
    found: dict[tuple[Size, bool], Condition] = {}
    for condition in graph.conditions.values():
        condition = replace(condition, slack=_resized(condition.slack, sizes))
        is_met = isinstance(condition.slack, int) and not condition.fails({})
        if not is_met and (isinstance(condition, Constraint) or not is_ragged(condition.slack)):
            found.setdefault((condition.slack, condition.exact), condition)
    return found


def _possible(op: Cond, graph: Graph, sizes: Mapping[str, Size]) -> Cond:
    """A choice without the branch that `sizes` rule out, if any. The conditions still refuse a call that takes it."""
    for flag, other in ((1, op.b), (0, op.a)) if op.size_name else ():
        if any(each.fails({}) for each in open_conditions(graph, {**sizes, str(op.flag): flag}).values()):
            return replace(op, a=other, b=other)
    return op


def _weight(input: Input) -> Weight:
    return Weight(input.label, input.type, default_for_weight(input.type))


def is_uniform(array: Array) -> bool:
    """Whether all the elements are the same, down to the sign of a zero."""
    return array.tobytes() == array.tobytes()[: array.itemsize] * array.size


def _uniform(builder: Builder, array: Array, type: TensorType) -> Value | None:
    """An array as `full`, if it is uniform."""
    if not is_uniform(array):
        return None
    first = array.flat[0] if array.size else np.zeros((), array.dtype)
    fill: Number = float(first) if type.dtype.is_float else first.item()
    scalar = builder.emit(Full((), fill, type.dtype))
    return builder.emit(Expand(scalar, type.shape)) if type.shape else scalar


def _chosen(builder: Builder, op: Op, type: TensorType, known: Mapping[Value, Array]) -> Value | None:
    """The result of a `where` whose condition is known, if that takes every element from one tensor."""
    match op:
        case Pointwise(given=((_, Value() as holds), (_, then), (_, otherwise))) if op.name == "where":
            if holds in known and known[holds].all() == known[holds].any():
                chosen = then if known[holds].all() else otherwise
                if isinstance(chosen, Value):
                    own = (1,) * (len(type.shape) - chosen.rank) + chosen.shape
                    new = len(type.shape) - chosen.rank
                    size = tuple(n if k < new or own[k] == 1 != n else -1 for k, n in enumerate(type.shape))
                    return builder.emit(Expand(chosen, size)) if set(size) - {-1} else chosen
    return None


def _folded(builder: Builder, op: Op, node: Node, known: dict[Value, Array]) -> tuple[Value, ...]:
    """Adds a node, and works it out if its operands are `known`. Integers or booleans all alike become `full`.

    A float is never written out, since how a half is rounded depends on how it was made.
    """
    results = keep(builder.graph, op, node)
    is_opaque = isinstance(op, Input | Weight | WithLengths | LengthsOf | Pack | Unpack)
    if is_opaque or any(leaves((op, node.types), Symbolic)) or not all(each in known for each in op.operands):
        return results
    if any(each.dtype.is_half for each in results) or results[0].node.numpy_work > _MOST_WORK:
        return results
    try:
        known |= interpret([results[0].node], {each: known[each] for each in op.operands}, results, {})
    except Mistake:  # an index that is out of range is reported if the node turns out to be used
        return results
    if len(results) > 1 or results[0].dtype.is_float or isinstance(op, Full | Expand):
        return results
    if uniform := _uniform(builder, known[results[0]], results[0].type):
        known[uniform] = known[results[0]]
    return (uniform or results[0],)
