"""Splits a derivative into a forward pass that saves some values, and a backward pass that reads them."""

from collections.abc import Container, Iterable
from dataclasses import replace

from cgraph.compiler.gradients.derivative import Derivative
from cgraph.compiler.gradients.pullback import influenced
from cgraph.compiler.gradients.saving import likely_orders, saved_values
from cgraph.compiler.gradients.terms import Term
from cgraph.compiler.ir.branches import Branching, has_branches, reaches
from cgraph.compiler.ir.graph import Builder, Graph, Input, Node, Op, Order, Value, Weight
from cgraph.compiler.ir.rewrite import Copier, keep, rewrite
from cgraph.compiler.ir.types import DType
from cgraph.compiler.ops.cast import Cast, converted
from cgraph.compiler.passes.cleanup import remove_dead_code
from cgraph.compiler.passes.inference import for_inference
from cgraph.compiler.passes.pipeline import optimize
from cgraph.compiler.passes.widening import with_own_casts
from cgraph.grammar.text import START


class TwoPasses:
    """The optimised graphs of a derivative. Both run at the dimensions that the program's own call has.

    With `live` weights, each is an input in its compute type, and the backward pass reads the caller's own inputs.
    Otherwise they are constants, and all that is saved is a copy.

    forward: the derivative's graph, with any live `weights` as its last inputs, and further outputs that are saved.
    saved: the place of each saved value among the forward pass's inputs and then outputs.
    varying: the places of the outputs from which a gradient flows.
    """

    def __init__(self, derivative: Derivative, live: bool = False) -> None:
        self._derivative, graph = derivative, remove_dead_code(rewrite(derivative.graph, _by_flag))
        self._sources, self.weights = derivative.values(graph), [*graph.weights] if live else []
        if live:
            derivative.refuse_on_host((Weight,), "which training may change")
            graph = rewrite(graph, _as_input)
            given = (graph.inputs.get(_input_name(name)) for name in derivative.sources.weights)
            self._sources = [*self._sources[: len(derivative.sources.inputs)], *given]
        self._graph, inputs, outputs = graph, [*graph.inputs.values()], [*graph.outputs.values()]
        active = influenced(graph, filter(None, self._sources))
        self.varying = tuple(k for k, value in enumerate(outputs[: derivative.results]) if value in active)
        # A later call may move running statistics before this one's backward pass.
        statistics = {graph.inputs.get(_input_name(name)) for name in derivative.statistics}
        lent = {value for value in inputs if live and value not in statistics}
        self._saved = self._to_save(lent)
        further = [value for value in self._saved if value not in lent]
        first = len(inputs) + len(outputs)
        self.saved = [first + further.index(v) if v in further else inputs.index(v) for v in self._saved]
        forward, self._orders = graph.made_of(graph, {}), likely_orders(graph)
        stored = (Term(Builder(forward, v.node.span), v).permute(self._order_of(v)).value for v in further)
        forward.outputs = {**graph.outputs, **{f"saved {k}": value for k, value in enumerate(stored)}}
        self.forward = optimize(remove_dead_code(for_inference(forward)))

    def backward(self, outputs: Iterable[int]) -> Graph:
        """The graph from the saved values, and then the cotangents of these outputs, to the gradients.

        Each of its outputs is called by the place of its source. One that these outputs do not depend on has none.
        """
        joint, cotangents, gradients = self._joint(outputs)
        backward = Graph(f"{joint.name}_backward")
        builder, backward.conditions = Builder(backward, START), joint.conditions

        def given(value: Value) -> Value:
            order = self._order_of(value)
            type = replace(value.type, shape=tuple(value.shape[axis] for axis in order))
            is_weight = isinstance(value.node.op, Input) and value.node.op.is_weight
            input = builder.emit(Input(f"given {len(backward.inputs)}", type, is_weight))
            return Term(builder, input).unpermute(order).value

        copier = Copier(backward, {value: given(value) for value in (*self._saved, *cotangents)})
        for node in joint.needed_for(filter(None, gradients)):  # what is done again comes just before its first use
            if node not in self._graph:
                copier[Value(node)]
        backward.outputs = {str(k): copier[gradient] for k, gradient in enumerate(gradients) if gradient}
        return with_own_casts(optimize(remove_dead_code(for_inference(backward))))

    def _order_of(self, value: Value) -> Order:
        """The order of axes in which a value goes from one pass to the other."""
        return self._orders.get(value, (*range(value.rank),))

    def _joint(self, places: Iterable[int]) -> tuple[Graph, list[Value], list[Value | None]]:
        """The forward pass with the gradients of some outputs after it, the inputs that those take, and them."""
        joint = self._graph.made_of(self._graph, {})
        outputs = [*map([*joint.outputs.values()].__getitem__, places)]
        cotangents = [Builder(joint, START).emit(Input(f"cotangent {k}", v.type)) for k, v in enumerate(outputs)]
        return joint, cotangents, self._derivative.differentiated(joint, self._sources, zip(outputs, cotangents))

    def _to_save(self, free: Container[Value]) -> list[Value]:
        graph, (joint, _, gradients) = self._graph, self._joint(self.varying)
        backward = [node for node in joint.needed_for(filter(None, gradients)) if node not in graph]
        read = (value for node in backward for value in node.op.operands if value.node in graph)
        reach = reaches(graph) if has_branches(graph) else {}
        unsafe = {node for node, own in reach.items() if own != 1 and not isinstance(node.op, Input)}
        return saved_values(graph, dict.fromkeys(read), free, unsafe)


def _by_flag(builder: Builder, op: Op, node: Node) -> tuple[Value, ...] | None:
    """The rewrite that has a choice go by its flag alone, since the host has looked at its predicate already."""
    if isinstance(op, Branching) and isinstance(op.pred, Value):
        return keep(builder.graph, replace(op, pred=op.flag, size_name=None), node)
    return None


def _as_input(builder: Builder, op: Op, node: Node) -> Value | None:
    """The rewrite that makes a weight live. What widens it again reads it with all its digits."""
    is_widened = isinstance(op, Cast) and isinstance(node.op.operands[0].node.op, Weight) and op.input.dtype.is_half
    if is_widened and node.types[0].dtype == DType.F32:
        return op.operands[0].node.op.operands[0]
    if not isinstance(op, Weight):
        return None
    master = builder.emit(
        Input(_input_name(op.label), replace(op.type, dtype=op.type.dtype.compute_type), is_weight=True)
    )
    return converted(builder, master, op.type.dtype)


def _input_name(weight: str) -> str:
    return f"weight {weight}"
