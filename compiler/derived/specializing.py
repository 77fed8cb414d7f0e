"""Fixes some of a program's inputs and dimensions, and folds what follows from them."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from cgraph.compiler.batching.batches import unreshaped
from cgraph.compiler.derived.writing import live_nodes
from cgraph.compiler.ir.branches import has_branches
from cgraph.compiler.ir.graph import Builder, Condition, Graph, Input, Node, Op, Value, Weight
from cgraph.compiler.ir.initializers import default_for_weight
from cgraph.compiler.ir.interpreter import interpret
from cgraph.compiler.ir.rewrite import keep
from cgraph.compiler.ir.sizes import Size, Symbolic, is_ragged, ragged_symbols, substitute, symbol
from cgraph.compiler.ir.trees import Tree, leaves, replace_leaves, symbols_in
from cgraph.compiler.ir.types import Array, Number, TensorType
from cgraph.compiler.ops.branching import Cond
from cgraph.compiler.ops.filling import Expand, Full
from cgraph.compiler.ops.pointwise import Pointwise
from cgraph.compiler.ops.sequences import LengthsOf, Pack, Unpack, WithLengths
from cgraph.compiler.ops.shape import Constraint, Reshape
from cgraph.grammar.diagnostics import Mistake, located

_MOST_WORK = 1 << 20  # of one node that is folded here. Any other constant is still computed only once, at load.


def specialize(graph: Graph, sizes: Mapping[str, Size], arrays: Mapping[str, Array]) -> Graph:
    """The graph with `sizes` for some dimensions and `arrays` for some inputs, and without what is then unused.

    An array whose elements differ becomes a weight, under the input's name. Raises a located `Mistake` if the sizes
    suit no way through the graph's choices.
    """
    return _Specializer(graph, sizes, arrays).run()


class _Specializer:
    """Walks the program in order, and records what each of its values becomes.

    A branch that the sizes do not suit is left out. The conditions still refuse a call that takes it.
    """

    def __init__(self, source: Graph, sizes: Mapping[str, Size], arrays: Mapping[str, Array]) -> None:
        self._source, self._arrays, self._graph = source, arrays, Graph(source.name)
        self._sizes = dict(sizes)  # a choice that becomes known adds its flag
        self._has_branches = has_branches(source) and not any(map(is_ragged, sizes.values()))
        self._moved: dict[Value, Value] = {}
        self._known: dict[Value, Array] = {}
        self._unsuited: dict[Value, Mistake] = {}  # the values that no call can compute, with the reason

    def run(self) -> Graph:
        source, graph, moved = self._source, self._graph, self._moved
        for node in live_nodes(source):
            try:
                with located(node.span):
                    moved |= zip(node.results, self._visit(node))
            except Mistake as mistake:
                self._unsuited |= dict.fromkeys(node.results, mistake)
        graph.outputs = {name: self._value(value) for name, value in source.outputs.items()}
        # A choice that lay only in what is left out is never reached, and so its flag is 0.
        used = symbols_in(tuple(node.op for node in graph.needed_for(graph.outputs.values())))
        left_out = (node.op for node in source.needed_for(self._unsuited))
        flags = {op.size_name for op in left_out if isinstance(op, Cond) and op.size_name}
        unreached = dict.fromkeys(flags.difference(used), 0)
        graph.conditions = open_conditions(source, unreached | self._sizes)
        graph = graph.made_of(live_nodes(graph), {})
        defined = {node.op.size_name for node in graph if isinstance(node.op, Cond | Pack | Unpack)}
        graph.measured = [name for name in source.measured if name in defined]
        graph.named = {name: [moved[v] for v in values if v in moved] for name, values in source.named.items()}
        return graph

    def _value(self, old: Value) -> Value:
        if old in self._unsuited:
            raise self._unsuited[old]
        return self._moved[old]

    def _visit(self, node: Node) -> tuple[Value, ...]:
        if isinstance(node.op, Cond):
            return (self._choice(node, node.op),)
        builder, known = Builder(self._graph, node.span), self._known
        op, types = resized((replace_leaves(node.op, Value, self._value), node.types), self._sizes)
        node = replace(node, types=_inferred(op, node) if self._has_branches else types)
        if isinstance(op, Input) and op.label in self._arrays:
            array = self._arrays[op.label]
            value = _uniform(builder, array, op.type) or builder.emit(_weight(op))
            known[value] = array.astype(op.type.dtype.compute_type.numpy)
            return (value,)
        if isinstance(op, Reshape) and (source := unreshaped(op.input)) != op.input and op.input not in known:
            return (source,) if source.shape == op.shape else keep(self._graph, replace(op, input=source), node)
        if chosen := _chosen(builder, op, node.types[0], known):
            return (chosen,)
        return _folded(builder, op, node, known)

    def _choice(self, node: Node, op: Cond) -> Value:
        pred = self._value(op.pred) if isinstance(op.pred, Value) else resized(op.pred, self._sizes)
        if isinstance(pred, Value) and pred in self._known and op.size_name:
            self._sizes[op.size_name] = int(self._known[pred])
        op = replace(op, pred=pred, flag=resized(op.flag, self._sizes))
        if op.taken:
            return self._value(op.taken)
        suited = [each for each in (op.a, op.b) if each not in self._unsuited] or [op.a]
        op = replace(op, a=self._value(suited[0]), b=self._value(suited[-1]))
        return op.a if op.a == op.b and not op.size_name else Builder(self._graph, node.span).emit(op)


def _inferred(op: Op, node: Node) -> tuple[TensorType, ...]:
    """Runs the shape rule of the operation that takes a node's place, and drops the conditions that it makes."""
    types = op.infer(Builder(Graph(""), node.span))
    return types if isinstance(types, tuple) else (types,)


def resized(tree: Tree, sizes: Mapping[str, Size]) -> Tree:
    """A tree with `sizes` for its dimensions, even within cells and in the padded sizes of ragged symbols."""

    def one(size: Size) -> Size:
        ragged = {name: symbol(name, substitute(bound, sizes)) for name, bound in ragged_symbols(size).items()}
        return substitute(size, {**sizes, **ragged})

    return replace_leaves(tree, Symbolic, one)


def open_conditions(graph: Graph, sizes: Mapping[str, Size]) -> dict[tuple[Size, bool], Condition]:
    """The conditions that `sizes` leave open or break. Those of an operation on ragged sizes come with it."""
    found: dict[tuple[Size, bool], Condition] = {}
    for condition in graph.conditions.values():
        condition = replace(condition, slack=resized(condition.slack, sizes))
        is_met = isinstance(condition.slack, int) and not condition.fails({})
        if not is_met and (isinstance(condition, Constraint) or not is_ragged(condition.slack)):
            found.setdefault((condition.slack, condition.exact), condition)
    return found


def _weight(input: Input) -> Weight:
    return Weight(input.label, input.type, default_for_weight(input.type), requires_grad=False)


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
