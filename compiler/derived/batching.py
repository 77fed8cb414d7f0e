"""Turns the program of one row into that of a batch of rows, as `jax.vmap` does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from cgraph.compiler.derived.batches import BatchBuilder, Batched, Tensor
from cgraph.compiler.derived.rules import Work, rule_for
from cgraph.compiler.derived.specializing import open_conditions
from cgraph.compiler.derived.writing import live_nodes
from cgraph.compiler.ir.graph import Builder, Condition, Graph, Input, Node, Value, Weight
from cgraph.compiler.ir.sizes import Size, substitute, symbol, symbols
from cgraph.compiler.ir.trees import replace_leaves, symbols_in
from cgraph.compiler.ops.branching import Cond
from cgraph.compiler.ops.sequences import WithLengths
from cgraph.compiler.passes.rewrite import keep
from cgraph.grammar.diagnostics import Code, Mistake, located

Axes = Mapping[str, int | None]
"""Where the rows lie in some inputs or outputs, as in `Batched`, by name. Any other is the same for every row."""


def batch(graph: Graph, name: str) -> Graph:
    """The graph with a leading axis, of the dimension `name`, on every input and output."""
    return batch_along(graph, symbol(name), dict.fromkeys(graph.inputs), dict.fromkeys(graph.outputs))


def batch_along(graph: Graph, rows: Size, inputs: Axes, outputs: Axes) -> Graph:
    """The graph for so many `rows`, which lie along these axes. Raises a located `Mistake` if it cannot be batched."""
    return _Batcher(graph, rows, inputs).run(outputs)


class _Batcher:
    """Walks the program in order, and records what each of its values becomes."""

    def __init__(self, source: Graph, rows: Size, inputs: Axes) -> None:
        self._source, self._inputs = source, inputs
        self._graph = Graph(source.name)
        self._builder = BatchBuilder(self._graph, rows, {*source.inputs, *source.symbols(), str(rows)})
        self._tensors: dict[Value, Tensor] = {}

    def run(self, outputs: Axes) -> Graph:
        source, graph, builder = self._source, self._graph, self._builder
        live = set(live_nodes(source))
        for node in source:
            if node in live or isinstance(node.op, Weight):
                builder.span = node.span
                with located(node.span):
                    self._visit(node)
        for name, value in source.outputs.items():
            builder.span, tensor = value.node.span, self._tensors[value]
            if name in outputs:
                with located(builder.span):
                    tensor = builder.along(tensor, outputs[name])
            elif isinstance(tensor, Batched):
                message = f"the output `{name}` differs from row to row, but has no axis of the size `{builder.rows}`"
                raise Mistake(Code.BATCH, message, "keep the rows on an axis of their own", builder.span)
            graph.outputs[name] = tensor
        graph.measured = [*source.measured, *builder.opposites.values()]
        conditions = [*open_conditions(source, {}).values()]
        for flag, opposite in builder.opposites.items():
            conditions = [part for each in conditions for part in _by_branch(each, flag, opposite)]
        graph.conditions = {(each.slack, each.exact): each for each in conditions if not self._is_repeated(each)}
        for name, values in source.named.items():
            tensors = (self._tensors[value] for value in values if value in self._tensors)
            graph.named[name] = [each.value if isinstance(each, Batched) else each for each in tensors]
        return graph

    def _is_repeated(self, condition: Condition) -> bool:
        """Whether a new operation requires the same equation of all the rows together, so it need not be stated."""
        flags = dict.fromkeys([*self._builder.opposites, *self._builder.opposites.values()], 1)
        together = self._builder.rows * substitute(condition.slack, flags), True
        return condition.exact and together in self._graph.conditions

    def _visit(self, node: Node) -> None:
        op = node.op
        results: Sequence[Tensor]
        work = Work(node, self._builder, self._tensors, self._expand)
        if not self._builder.opposites.keys().isdisjoint(symbols_in(op.pred if isinstance(op, Cond) else op)):
            raise work.refuse(
                "it uses the flag of a choice that differs from row to row", "use `where` on the predicate"
            )
        if isinstance(op, Input) and op.label in self._inputs:
            results = [self._input(op, self._inputs[op.label])]
        elif work.varies(*op.operands) or isinstance(op, WithLengths):  # all the marks share one batch
            if not (rule := rule_for(type(op))):
                raise work.refuse("it has no rule", "run the model on each row")
            results = rule(work, op)
        else:
            results = keep(self._graph, replace_leaves(op, Value, work.shared), replace(node, span=self._builder.span))
        self._tensors |= zip(node.results, results, strict=True)

    def _input(self, op: Input, axis: int | None) -> Batched:
        """A new input. Its rows are folded into its first axis, which costs nothing and is most often a batch."""
        builder, row = self._builder, op.type.shape
        input = builder.emit(replace(op, type=replace(op.type, shape=builder.shape(row, axis))))
        return builder.batched(input, row, 0 if axis is None and row else axis)

    def _expand(self, emit: Callable[[Builder], Value]) -> Sequence[Tensor]:
        scratch = Builder(Graph(""), self._builder.span)
        result = emit(scratch)
        for node in scratch.nodes:
            self._visit(node)
        return [self._tensors[result]]


def _by_branch(condition: Condition, flag: str, opposite: str) -> list[Condition]:
    """A condition that depends on a choice, as one for each branch, now that a call may take both."""
    if flag not in symbols(condition.slack):
        return [condition]
    slacks = (symbol(name) * substitute(condition.slack, {flag: value}) for name, value in ((flag, 1), (opposite, 0)))
    return [replace(condition, slack=slack) for slack in slacks if slack != 0]
