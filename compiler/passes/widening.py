"""Keeps in f32 the half-precision values, or halves, that f16 and bf16 would ruin.

A kernel computes in f32, and rounds only what it stores. That does no harm to an activation, but it ruins a square on
its way to a logarithm, say, or a count of frames.
"""

import functools
import math
import operator
from collections.abc import Collection
from dataclasses import replace
from enum import Flag, auto

import numpy as np

from cgraph.compiler.ir.cell import Cell, State
from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.fusion import fused_groups
from cgraph.compiler.ir.graph import Builder, Graph, Input, Node, Op, Value, Weight
from cgraph.compiler.ir.interpreter import rounded
from cgraph.compiler.ir.rewrite import keep, rewrite
from cgraph.compiler.ir.trees import replace_leaves
from cgraph.compiler.ir.types import DType, Number
from cgraph.compiler.ops.cast import Cast, converted, in_compute_type
from cgraph.compiler.ops.dense import Linear, Matmul
from cgraph.compiler.ops.filters import Filtering
from cgraph.compiler.ops.normalization import BatchNorm
from cgraph.compiler.ops.pointwise import Pointwise
from cgraph.compiler.ops.reduction import Reduction
from cgraph.compiler.passes.cleanup import remove_dead_code
from cgraph.compiler.recurrence.hoisting import hoistable
from cgraph.compiler.recurrence.scan import Scan

# Arithmetic with a number whose magnitude is in this range leaves an activation at the scale of an activation.
_LEAST_NUMBER, _MOST_NUMBER = 2.0**-8, 2.0**5
_ROUNDING = 2.0**-8  # the largest relative error with which a half still counts as holding a number


class _Traits(Flag):
    """What is known of a float's elements."""

    NONE = 0
    INEXACT = auto()
    """They have more digits than a half."""
    LARGE = auto()
    """They are as large as activations get, unlike a gate or a weight, so the product of two may overflow."""
    WILD = auto()
    """They may lie outside a half's range, or need all of their digits."""
    ALL = INEXACT | LARGE | WILD


def widen_halves(graph: Graph, fused: bool = True) -> Graph:
    """Computes in f32 the halves that need its range or precision, in cells too.

    If the graph is to be `fused` as it stands, and that keeps all such halves inside kernels, it needs no change.
    """
    if not any(type.dtype.is_half for node in graph for type in node.types):
        return graph
    graph = rewrite(graph, _widen_cell)
    widening = _Widening(graph)
    needless = not widening.values or (fused and not (widening.is_compared() or widening.is_stored()))
    return graph if needless else widening.applied()


def with_own_casts(graph: Graph) -> Graph:
    """Has each sum and pointwise operation widen a half for itself. A cast that they shared would be stored in f32."""

    def is_shared(value: Value) -> bool:
        op = value.node.op
        is_widened = isinstance(op, Cast) and op.input.dtype.is_half and value.dtype == DType.F32
        return is_widened and len(graph.users(value)) > 1

    def cast_anew(builder: Builder, op: Op, node: Node) -> tuple[Value, ...] | None:
        shared = dict.fromkeys(new for new, old in zip(op.operands, node.op.operands) if is_shared(old))
        if not shared or not isinstance(op, Pointwise | Reduction):
            return None
        own = {value: builder.emit(value.node.op) for value in shared}
        return keep(builder.graph, replace_leaves(op, Value, lambda value: own.get(value, value)), node)

    return widen_halves(remove_dead_code(rewrite(graph, cast_anew)))


def magnified_weights(graph: Graph) -> set[str]:
    """The names of the half weights whose rounding error arithmetic would magnify, such as the floor of a logarithm."""
    sources = _magnified(graph)
    return {name for name, value in graph.weights.items() if value.node in sources and value.dtype.is_half}


def fragile_states(cell: Cell) -> set[State]:
    """The states of which a half would be a poor copy, such as a phase or a sum of exponentials."""
    graph = cell.graph.part_for(cell.results)
    sources, widening = _magnified(graph), _Widening(graph, carried=[*graph.outputs][: len(cell.states)])
    halves = (state for state in cell.states if state.before.dtype.is_half)
    return {state for state in halves if state.before.node in sources or widening.is_wild(state.after)}


def _magnified(graph: Graph) -> set[Node]:
    """The nodes from which a rounding error would reach an operation that magnifies it, with no layer in between."""

    def is_arithmetic(node: Node) -> bool:
        return not _is_source(node.op) and node.op.effect != Effect.NORMALIZES

    magnifiers = [Value(node) for node in graph if is_arithmetic(node) and _magnifies(node)]
    magnifiers += [node.op.running_var for node in graph if isinstance(node.op, BatchNorm)]
    return set(graph.needed_for(magnifiers, past=is_arithmetic))


def _widen_cell(builder: Builder, op: Op, node: Node) -> tuple[Value, ...] | None:
    """The rule that widens the halves in a `Scan`'s cell, if any of them would be rounded.

    A cell's loop is all in f32 already, but what reads no state may be hoisted out of it, and stored.
    """
    if not isinstance(op, Scan):
        return None
    cell = op.cell
    cell = cell.rewritten(_widen_cell)
    graph = cell.graph.part_for(cell.results)
    count = len(cell.states)
    widening = _Widening(graph, carried=[*graph.outputs][:count])
    stateless = hoistable(cell)
    at_risk = (value.node in stateless or isinstance(value.node.op, Cast) for value in widening.values)
    if not (any(at_risk) or widening.is_compared()):
        return None if cell is op.cell else keep(builder.graph, replace(op, cell=cell), node)
    graph = widening.applied()
    results = tuple(graph.outputs.values())
    states = tuple(replace(state, after=after) for state, after in zip(cell.states, results))
    widened = replace(cell, graph=graph, states=states, outputs=results[count:])
    return keep(builder.graph, replace(op, cell=widened), node)


class _Widening:
    """Finds the halves of a graph that need f32, as its `values`, and rewrites the graph to keep them in it.

    They are the `WILD` ones that more arithmetic reads, and the `INEXACT` ones whose rounding it would magnify. A layer
    between a wild value and a logarithm, as a mel filterbank is, counts as arithmetic. The outputs named in `carried`,
    which are a cell's states, may stay in f32.
    """

    def __init__(self, graph: Graph, carried: Collection[str] = ()) -> None:
        self._graph, self._carried = graph, carried
        self._logged = set() if carried else _under_logarithms(graph)
        self._traits: dict[Value, _Traits] = {}
        for node in graph:
            self._traits |= {value: self._traits_of(value) for value in node.results if value.dtype.is_float}
        self.values: set[Value] = set()
        self._readers: set[Node] = set()  # the nodes that do arithmetic, or that pass on one of the `values`
        read = {graph.outputs[name] for name in carried}
        magnified: set[Value] = set()
        for node in reversed([*graph]):
            if self._is_source(node):
                continue
            halves = [value for value in node.results if value.dtype.is_half]
            fragile = {value for value in halves if value in magnified and _Traits.INEXACT in self._traits[value]}
            self.values |= fragile | {value for value in halves if value in read and self.is_wild(value)}
            if node.op.effect != Effect.PICKS or not self.values.isdisjoint(halves):
                self._readers.add(node)
                read.update(node.op.operands)
            if fragile or _magnifies(node):
                magnified.update(node.op.operands)

    def is_compared(self) -> bool:
        """Whether one of the `values` is compared with a number, for which a half is rounded even inside a kernel."""
        return any(isinstance(node.op, Pointwise) and node.op.rounds for node in self._graph if self._is_wide(node))

    def is_stored(self) -> bool:
        """Whether one of the `values` goes through memory on its way to further arithmetic."""
        groups = fused_groups(self._graph, self._graph.constants())
        kernel = {node: number for number, group in enumerate(groups) for node in group}
        uses = ((value, user) for value in self.values for user in self._graph.users(value) if user in self._readers)
        return any(kernel.get(value.node) != kernel.get(user) for value, user in uses)

    def applied(self) -> Graph:
        """The graph with the `values` computed in f32, and cast back for the nodes that still read halves."""
        in_f32: dict[Value, Value] = {}

        def widen(builder: Builder, op: Op, node: Node) -> tuple[Value, ...] | None:
            if not self._is_wide(node):
                return None
            # Each user casts for itself, since a cast that several shared would have to be stored.
            wide = {
                new: in_f32.get(old) or in_compute_type(builder, new)
                for new, old in dict(zip(op.operands, node.op.operands)).items()
            }
            if isinstance(op, Cast):
                dtype = op.dtype.compute_type if Value(node) in self.values else op.dtype
                results: tuple[Value, ...] = (converted(builder, wide[op.input], dtype, op.lazy),)
            else:
                op = replace_leaves(op, Value, wide.__getitem__)
                results = builder.emit_all(replace_leaves(op, DType, operator.attrgetter("compute_type")))
            in_f32.update((old, new) for old, new in zip(node.results, results) if new.dtype != old.dtype)
            # Every node that reads one of the `values` as a half must see the same rounding, stored or not.
            pairs = zip(node.results, results)
            return tuple(converted(builder, new, old.dtype, lazy=old not in self.values) for old, new in pairs)

        graph = rewrite(self._graph, widen)
        carried = {name: in_f32.get(self._graph.outputs[name], graph.outputs[name]) for name in self._carried}
        graph.outputs = {**graph.outputs, **carried}
        return remove_dead_code(graph)

    def _is_wide(self, node: Node) -> bool:
        """Whether a node is to compute in f32.

        A comparison of activations stays one of halves, so that a half equals the number that it was given.
        """
        operands = [operand for operand in node.op.operands if operand in self.values]
        if isinstance(node.op, Pointwise) and node.op.formula.predicate:
            return any(map(self.is_wild, operands))
        return node in self._readers and bool(operands or self.values.intersection(node.results))

    def _is_source(self, node: Node) -> bool:
        """Like the module's `_is_source`, but false for a layer between a wild value and a logarithm."""
        if node in self._logged and isinstance(node.op, Linear | Matmul | Filtering):
            return not any(map(self.is_wild, node.op.operands))
        return _is_source(node.op)

    def is_wild(self, value: Value) -> bool:
        return _Traits.WILD in self._traits[value]

    def _traits_of(self, value: Value) -> _Traits:
        """A value's traits, from the effect of its operation and the traits of the operands."""
        op = value.node.op
        if isinstance(op, Cast) and (op.lazy or not value.dtype.is_half or op.input.dtype == DType.BOOL):
            return _Traits.NONE if op.input.dtype == DType.BOOL else self._traits.get(op.input, _Traits.ALL)
        effect, numbers = _effect_and_numbers(value.node)
        if self._is_source(value.node) or isinstance(op, Cast) or effect == Effect.NORMALIZES:
            if not value.dtype.is_half:
                return _Traits.ALL
            return _Traits.NONE if isinstance(op, Weight) else _Traits.LARGE
        parts = [numbers, *(self._traits[operand] for operand in op.operands if operand.dtype.is_float)]
        joined = functools.reduce(operator.or_, parts)
        if effect == Effect.PICKS:
            return joined
        if effect == Effect.BOUNDS:
            return _Traits.INEXACT
        if effect == Effect.BLENDS or (effect == Effect.MULTIPLIES and sum(_Traits.LARGE in p for p in parts) < 2):
            return joined | _Traits.INEXACT
        return _Traits.ALL


def _under_logarithms(graph: Graph) -> set[Node]:
    """The nodes whose range reaches a logarithm, with no layer, norm or gate in between."""

    def keeps_range(node: Node) -> bool:
        return not _is_source(node.op) and node.op.effect not in (Effect.NORMALIZES, Effect.BOUNDS)

    logarithms = [Value(node) for node in graph if isinstance(node.op, Pointwise) and node.op.formula.logarithm]
    return set(graph.needed_for(logarithms, past=keeps_range))


def _is_source(op: Op) -> bool:
    """Whether an operation is an input, a weight or a layer, whose result has the program's type whatever it reads."""
    return op.is_layer or isinstance(op, Input | Weight)


def _magnifies(node: Node) -> bool:
    """Whether a node would magnify a rounding error in its operands."""
    effect, numbers = _effect_and_numbers(node)
    return effect == Effect.MAGNIFIES or (effect != Effect.PICKS and _Traits.WILD in numbers)


def _effect_and_numbers(node: Node) -> tuple[Effect, _Traits]:
    """A node's effect, and the joint traits of the numbers that it takes in place of tensors."""
    op, effect, dtype = node.op, node.op.effect, node.types[0].dtype
    if not dtype.is_float:
        return effect, _Traits.NONE
    numbers = op.numbers
    if isinstance(op, Pointwise) and op.name == "div" and not isinstance(op.given[1][1], Value):
        effect, numbers = Effect.MULTIPLIES, [1 / number for number in numbers if number]
    traits = (_number_traits(float(number), dtype, effect == Effect.PICKS) for number in numbers)
    return effect, functools.reduce(operator.or_, traits, _Traits.NONE)


def _number_traits(number: Number, dtype: DType, is_picked: bool) -> _Traits:
    """The traits of a number in an operation on `dtype`. It `is_picked` if it is only copied, as padding is."""
    if not (number and math.isfinite(number)):
        return _Traits.NONE
    error = abs(float(rounded(np.array(number), dtype)) / number - 1)
    if error > _ROUNDING or not (is_picked or _LEAST_NUMBER <= abs(number) <= _MOST_NUMBER):
        return _Traits.ALL
    return (_Traits.INEXACT if error else _Traits.NONE) | (_Traits.LARGE if abs(number) > 1 else _Traits.NONE)
