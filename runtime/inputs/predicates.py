"""Computes on the host, before anything runs, the booleans by which a program's `cond`s choose."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from cgraph.compiler.ir.branches import Branching, require_shape_rules
from cgraph.compiler.ir.graph import Condition, Graph, Input, Node, Value
from cgraph.compiler.ir.sizes import Dims, Size, Symbolic, maximum, product, symbols
from cgraph.compiler.ir.trees import leaves, symbols_in, with_dims
from cgraph.compiler.ir.types import Array
from cgraph.compiler.passes.widening import widen_halves
from cgraph.grammar.frozen import frozen
from cgraph.grammar.text import Source
from cgraph.runtime.caches.memory import Lru
from cgraph.runtime.inputs.binding import checked_dims

_REMEMBERED_CALLS, _MOST_OPEN_FLAGS = 1 << 10, 6

Compute = Callable[[Value, Sequence[Node], Dims], Array]
"""Gives a value in this call, from the nodes that it depends on."""
_Uses = Mapping[str, Sequence[tuple[Size, Size]]]
"""For each flag, the sizes that have it, each after its reach."""


@frozen
class _Predicate:
    """A boolean that gives the dimension `name` the value 1 or 0.

    nodes: those that compute it.
    conditions: what their shape rules demand. A call that does not need it need not meet them.
    reach: the size that is 0 in the calls that come to no choice by it. Those may still use a size that it decides.
    """

    name: str
    value: Value
    nodes: Sequence[Node]
    conditions: Sequence[Condition]
    reach: Size


class PredicateReader:
    """Finds which way each choice of a program goes in a call. `reach` has that of each of the graph's nodes."""

    def __init__(self, graph: Graph, reach: dict[Node, Size], source: Source) -> None:
        values, reached = dict[str, Value](), dict[str, Size]()
        for node in graph:
            if isinstance(op := node.op, Branching) and isinstance(op.pred, Value) and op.size_name:
                values[op.size_name] = op.pred
                reached[op.size_name] = maximum(reached.get(op.size_name, 0), reach[node])
        part = widen_halves(graph.part_for([*values.values()]), fused=False)
        pairs = zip(values, part.outputs.values())
        self._predicates = _in_order([_predicate(name, value, part, reached[name]) for name, value in pairs])
        self._inputs = [Value(node) for node in part.needed_for(part.outputs.values()) if isinstance(node.op, Input)]
        self._are_scalars = all(product(value.shape) == 1 for value in self._inputs)
        self._matters = functools.lru_cache(_REMEMBERED_CALLS)(functools.partial(_matters, _uses(graph, reach, values)))
        self._found: Lru[Dims] = Lru(_REMEMBERED_CALLS)
        self._checked = functools.lru_cache(_REMEMBERED_CALLS)(functools.partial(checked_dims, graph, source))

    def read(self, compute: Compute, dims: Dims) -> Dims:
        """Gives `dims` with the flags, each checked against the conditions of the branch that it leads to."""
        if not self._are_scalars:
            return self._read(compute, dims)
        key = *dims.items(), *(compute(value, (), dims).tobytes() for value in self._inputs)
        return self._found.get(key, lambda: self._read(compute, dims))

    def _read(self, compute: Compute, dims: Dims) -> Dims:
        for each in self._predicates:
            is_needed = self._matters(each.name, (*dims.items(),)) and not any(c.fails(dims) for c in each.conditions)
            holds = is_needed and bool(compute(each.value, each.nodes, dims))
            dims = self._checked((*dims.items(), (each.name, int(holds))))
        return dims


def _predicate(name: str, value: Value, graph: Graph, reach: Size) -> _Predicate:
    part = graph.part_for([value])
    part.conditions = {}
    require_shape_rules(part)
    return _Predicate(name, value, graph.needed_for([value]), [*part.conditions.values()], reach)


def _in_order(predicates: Sequence[_Predicate]) -> list[_Predicate]:
    """Puts each after those that it is computed from, and if it can, after those that decide whether it is needed."""
    waiting, ordered = {each.name: each for each in predicates}, []
    sources = {each.name: symbols_in(tuple((node.op, node.types) for node in each.nodes)) for each in predicates}
    while waiting:
        ready = [each for name, each in waiting.items() if waiting.keys().isdisjoint(sources[name])]
        first = next((each for each in ready if waiting.keys().isdisjoint(symbols(each.reach))), ready[0])
        ordered.append(waiting.pop(first.name))
    return ordered


def _uses(graph: Graph, reach: dict[Node, Size], flags: Iterable[str]) -> _Uses:
    """The sizes that have each flag: operations' arguments, and the amounts by which the conditions fail."""
    sizes = {(own, size) for node, own in reach.items() for size in leaves(node.op, Symbolic)}
    faults = (maximum(-slack, slack if exact else 0) for slack, exact in graph.conditions)
    uses = [*sizes, *((1, fault) for fault in faults)]
    return {flag: [use for use in uses if flag in symbols(use[1])] for flag in flags}


def _matters(uses: _Uses, flag: str, items: tuple[tuple[str, int], ...]) -> bool:
    """Whether a flag could change any size that a call with these dimensions uses. If not, it may as well be 0."""
    for reach, size in with_dims((*uses[flag],), dict(items)):
        if reach == 0 or flag not in symbols(size):
            continue
        others = sorted((symbols(reach) | symbols(size)) - {flag})
        if len(others) > _MOST_OPEN_FLAGS or not uses.keys() >= {*others}:
            return True
        for values in itertools.product((0, 1), repeat=len(others)):
            off, on = (with_dims((reach, size), {**dict(zip(others, values)), flag: value}) for value in (0, 1))
            if (off[0] or on[0]) and off[1] != on[1]:
                return True
    return False
