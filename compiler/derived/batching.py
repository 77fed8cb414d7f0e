"""Turns the program of one row into that of a batch of rows, as `jax.vmap` does."""

from collections.abc import Mapping
from dataclasses import replace

from cgraph.compiler.batching.batcher import Batcher
from cgraph.compiler.batching.batches import BatchBuilder, Batched, Tensor
from cgraph.compiler.derived.specializing import open_conditions
from cgraph.compiler.derived.writing import live_nodes
from cgraph.compiler.ir.graph import Condition, Graph, Input, Node, Value, Weight
from cgraph.compiler.ir.sizes import Size, substitute, symbol, symbols
from cgraph.compiler.ir.trees import symbols_in
from cgraph.compiler.ops.branching import Cond
from cgraph.grammar.diagnostics import Code, Mistake, located

Axes = Mapping[str, int | None]
"""Where the rows lie in some inputs or outputs, as in `Batched`, by name. Any other is the same for every row."""


def batch(graph: Graph, name: str) -> Graph:
    """The graph with a leading axis, of the dimension `name`, on every input and output."""
    return batch_along(graph, symbol(name), dict.fromkeys(graph.inputs), dict.fromkeys(graph.outputs))


def batch_along(graph: Graph, rows: Size, inputs: Axes, outputs: Axes) -> Graph:
    """The graph for so many `rows`, which lie along these axes. Raises a located `Mistake` if it cannot be batched."""
    return _ProgramBatcher(graph, rows, inputs).run(outputs)


class _ProgramBatcher:
    """Walks the program in order, and records what each of its values becomes."""

    def __init__(self, source: Graph, rows: Size, inputs: Axes) -> None:
        self._source, self._inputs = source, inputs
        self._graph = Graph(source.name)
        self._builder = BatchBuilder(self._graph, rows, {*source.inputs, *source.symbols(), str(rows)})
        self._tensors: dict[Value, Tensor] = {}
        self._batcher = Batcher(self._builder, self._tensors)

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
        if not self._builder.opposites.keys().isdisjoint(symbols_in(op.pred if isinstance(op, Cond) else op)):
            message = f"cannot batch `{op.name}`: it uses the flag of a choice that differs from row to row"
            raise Mistake(Code.BATCH, message, "use `where` on the predicate", node.span)
        if isinstance(op, Input) and op.label in self._inputs:
            self._tensors[Value(node)] = self._input(op, self._inputs[op.label])
        else:
            self._batcher.visit(node)

    def _input(self, op: Input, axis: int | None) -> Batched:
        """A new input. Its rows are folded into its first axis, which costs nothing and is most often a batch."""
        builder, row = self._builder, op.type.shape
        input = builder.emit(replace(op, type=replace(op.type, shape=builder.shape(row, axis))))
        return builder.batched(input, row, 0 if axis is None and row else axis)


def _by_branch(condition: Condition, flag: str, opposite: str) -> list[Condition]:
    """A condition that depends on a choice, as one for each branch, now that a call may take both."""
    if flag not in symbols(condition.slack):
        return [condition]
    slacks = (symbol(name) * substitute(condition.slack, {flag: value}) for name, value in ((flag, 1), (opposite, 0)))
    return [replace(condition, slack=slack) for slack in slacks if slack != 0]
