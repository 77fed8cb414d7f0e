"""Batches a graph a node at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from cgraph.compiler.batching.batches import BatchBuilder, Tensor
from cgraph.compiler.batching.rules import Work, rule_for
from cgraph.compiler.ir.graph import Builder, Graph, Node, Value
from cgraph.compiler.ir.rewrite import keep
from cgraph.compiler.ir.trees import replace_leaves
from cgraph.compiler.ops.sequences import WithLengths


class Batcher:
    """Emits each node that it is given for all the rows. `tensors` has what each value has become, and the inputs'."""

    def __init__(self, builder: BatchBuilder, tensors: dict[Value, Tensor]) -> None:
        self.builder, self.tensors = builder, tensors

    def visit(self, node: Node) -> None:
        """Emits a node whose operands are among the `tensors`, at the builder's span."""
        op, work = node.op, Work(node, self.builder, self.tensors, self._expand)
        results: Sequence[Tensor]
        if work.varies(*op.operands) or isinstance(op, WithLengths):  # all the marks share one batch
            if not (rule := rule_for(type(op))):
                raise work.refuse("it has no rule", "run the model on each row")
            results = rule(work, op)
        else:
            shared = replace_leaves(op, Value, work.shared)
            results = keep(self.builder.graph, shared, replace(node, span=self.builder.span))
        self.tensors |= zip(node.results, results, strict=True)

    def along(self, value: Value, axis: int | None) -> Value:
        """What a value has become, with its rows along `axis`."""
        return self.builder.along(self.tensors[value], axis)

    def _expand(self, emit: Callable[[Builder], Value | Sequence[Value]]) -> Sequence[Tensor]:
        scratch = Builder(Graph(""), self.builder.span)
        results = emit(scratch)
        for node in scratch.nodes:
            self.visit(node)
        return [self.tensors[each] for each in ([results] if isinstance(results, Value) else results)]
