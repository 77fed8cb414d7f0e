"""Walks a graph from its outputs back to its inputs, and emits each value's cotangent by a table of rules."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from cgraph.compiler.gradients.terms import Term
from cgraph.compiler.ir.branches import Branching
from cgraph.compiler.ir.graph import Builder, Graph, Node, Op, Value
from cgraph.compiler.ir.sizes import Size, all_fixed, fixed, maximum, minimum
from cgraph.compiler.ops.branching import Cond
from cgraph.compiler.ops.filters import Filtering
from cgraph.compiler.ops.padding import Pad
from cgraph.compiler.ops.shape import Cat, Slice
from cgraph.compiler.ops.training import Detach
from cgraph.grammar.diagnostics import Code, Mistake

Kind = TypeVar("Kind", bound=Op)
Shares = Iterable[tuple[Value, Term]]
"""What a node adds to the cotangents of its operands. Each share has as many elements as its operand."""


@dataclass(frozen=True)
class Work:
    """One node to differentiate.

    cotangents: those of its results. One that the loss does not depend on has `None`.
    unused: the values of the program that may hold anything where their cotangent is zero, as padding and a branch
        that a row does not take do. If there are any, each rule must give zero for zero times NaN.
    """

    node: Node
    builder: Builder
    cotangents: Sequence[Term | None]
    unused: Collection[Value]

    def __getitem__(self, value: Value) -> Term:
        return Term(self.builder, value)

    @property
    def result(self) -> Term:
        return self[Value(self.node)]

    def gated(self, cotangent: Term, share: Term) -> Term:
        """A share that is a multiple of a cotangent, element by element."""
        return cotangent.eq(0).where(0, share) if self.unused else share

    def needed(self, tensor: Term, cotangent: Term, axes: Iterable[int]) -> Term:
        """A tensor that meets whole rows of a cotangent, along these axes. It is zero where all of a row is."""
        return self.gated(cotangent.abs().summed(axes), tensor) if self.unused else tensor

    def through(self, operands: Sequence[Value], emit: Callable[[], Term], cotangent: Term) -> Shares:
        """The operands' shares of the `cotangent` of a tensor that `emit` makes from them."""
        result = emit().value
        given = {value.node for value in operands}
        nodes = self.builder.graph.needed_for([result], past=lambda node: node not in given)
        seeds = [(result, cotangent.value)]
        found = pullback(self.builder.graph, [n for n in nodes if n not in given], seeds, operands, self.unused)
        return [(operand, self[each]) for operand in operands if (each := found.get(operand))]


Rule = Callable[[Work, Kind, Term], Shares]
"""Gives the shares of a node's operands, from its operation and the first cotangent that it has."""

RULES: dict[type[Op], Rule[Any]] = {}
"""The rule for each kind of operation from floats to floats. One for a base class serves its subclasses."""


def rule(*kinds: type[Op]) -> Callable[[Rule[Kind]], Rule[Kind]]:
    """A decorator that enters a function in `RULES`."""

    def register(function: Rule[Kind]) -> Rule[Kind]:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def rule_for(kind: type[Op]) -> Rule[Any] | None:
    return next((RULES[each] for each in kind.__mro__ if each in RULES), None)


def no_gradient(node: Node) -> Mistake:
    """The refusal of an operation that was added to the language without a rule."""
    return Mistake(Code.GRADIENT, f"`{node.op.name}` has no gradient", "apply `detach` to its result", node.span)


def influenced(nodes: Iterable[Node], sources: Iterable[Value]) -> set[Value]:
    """The sources, and the floats from which a gradient can flow back to them."""
    found = set(sources)
    for node in nodes:
        if not (found.isdisjoint(node.op.operands) or (isinstance(node.op, Detach) and not node.op.mask)):
            found.update(value for value in node.results if value.dtype.is_float)
    return found


def pullback(
    graph: Graph,
    nodes: Sequence[Node],
    seeds: Iterable[tuple[Value, Value]],
    sources: Collection[Value],
    unused: Collection[Value],
    reach: Mapping[Node, Size] | None = None,
    known: Mapping[Value, Value] | None = None,
) -> dict[Value, Value]:
    """Adds to a graph the gradients of some of its `nodes`. Gives the cotangent of each value that has one.

    seeds: results of the nodes, each with its cotangent.
    reach: that of each node, if the graph has choices. A branch's gradient then runs only where the branch does.
    known: results whose whole cotangent is known already, so that their users add nothing to it.
    """
    active, reach, known = influenced(nodes, sources), reach or {}, known or {}
    shares, totals = defaultdict[Value, list[Term]](list), dict[Value, Value]()

    def add(value: Value, share: Term, own_reach: Size) -> None:
        share = share.reshape(value.shape)
        if share.dtype != value.dtype:
            share = share.cast(value.dtype) if _is_convolved(value) else share.to(value.dtype)
        if own_reach != (1 if value in sources else reach.get(value.node, 1)):
            share = within(own_reach, share, share.filled(value.type))
        shares[value].append(share)

    for value, cotangent in (*(seed for seed in seeds if seed[0] not in known), *known.items()):
        if value in active:
            add(value, Term(Builder(graph, value.node.span), cotangent), 1)
    for node in reversed(nodes):
        if any(value in shares and value not in sources for value in node.results):
            op, builder, own_reach = node.op, Builder(graph, node.span), reach.get(node, 1)
            cotangents = [_total(builder, shares.pop(value)) if value in shares else None for value in node.results]
            totals |= {value: g.value for value, g in zip(node.results, cotangents) if g is not None}
            if not (differentiate := rule_for(type(op))):
                raise no_gradient(node)
            first = next(each for each in cotangents if each is not None)
            found = differentiate(Work(node, builder, cotangents, unused), op, first)
            flags = (op.flag, 1 - op.flag) if isinstance(op, Branching) else None
            for position, (operand, share) in enumerate(found):
                if operand in active and operand not in known:
                    add(operand, share, own_reach * flags[position] if flags else own_reach)
    return totals | {value: _total(Builder(graph, value.node.span), own).value for value, own in shares.items()}


def _is_convolved(value: Value) -> bool:
    """Whether a value is a convolution's result, or a part of one. Its cotangent is rounded, as in PyTorch."""
    return _is_convolved(op.input) if isinstance(op := value.node.op, Slice) else isinstance(op, Filtering)


def within(reach: Size, taken: Term, otherwise: Term) -> Term:
    """A tensor that is computed only in the calls where a `reach` is 1."""
    return taken.emit(Cond(reach, taken.value, otherwise.value, minimum(maximum(reach, 0), 1)))


def _total(builder: Builder, shares: Sequence[Term]) -> Term:
    """The sum of a value's shares. Those of slices that tile an axis are joined, as the gates of a cell need to be."""
    terms, parts = list[Term](), defaultdict[int, list[Pad]](list)
    for share in shares:
        if isinstance(op := share.value.node.op, Pad) and (axis := _only_padded_axis(op)) is not None:
            parts[axis].append(op)
        else:
            terms.append(Term(builder, share.value))
    for axis, pads in parts.items():
        terms += _joined(builder, axis, pads)
    return functools.reduce(operator.add, terms)


def _only_padded_axis(op: Pad) -> int | None:
    """The one axis of a fixed size that gets zeros at its ends, if that is all that the padding does."""
    axes = [axis for axis, pair in enumerate(op.padding.amounts) if pair != (0, 0)]
    sizes = (*op.pad, *(op.input.shape[axis] for axis in axes))
    is_plain = op.mode == "constant" and not op.value and all(isinstance(each, int) and each >= 0 for each in sizes)
    return axes[0] if is_plain and len(axes) == 1 else None


def _joined(builder: Builder, axis: int, pads: Sequence[Pad]) -> Iterator[Term]:
    """Tensors that add up to the padded ones, each a concatenation of as many of them as do not overlap."""
    places = defaultdict[tuple[int, int], list[Term]](list)
    for op in pads:
        before, after = all_fixed(op.padding.amounts[axis])
        places[before, after].append(Term(builder, op.input))
    while places:
        (start, _), end, pieces = min(places), 0, list[Value]()
        for before, after in sorted(places):
            if before >= end:
                piece, rest = functools.reduce(operator.add, places.pop((before, after))), after
                pieces.append(piece.padded(axis, before - end if pieces else 0, 0).value)
                end = before + fixed(piece.shape[axis])
        joined = builder.emit(Cat((*pieces,), axis)) if len(pieces) > 1 else pieces[0]
        yield Term(builder, joined).padded(axis, start, rest)
