"""Readies a whole program to be differentiated, and makes the one graph that gives its gradients."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cgraph.compiler.gradients import rules  # noqa: F401
from cgraph.compiler.gradients.pullback import influenced, pullback
from cgraph.compiler.gradients.rules.scans import as_cells, saving_steps
from cgraph.compiler.gradients.terms import Term
from cgraph.compiler.gradients.training import (
    Mode,
    marking_norms,
    running_statistics,
    with_batch_statistics,
    with_masks,
)
from cgraph.compiler.importers.names import Names, identifier
from cgraph.compiler.ir.branches import Branching, has_branches, reaches
from cgraph.compiler.ir.graph import Builder, Graph, Input, Node, Op, Value, Weight
from cgraph.compiler.ir.rewrite import Rule, rewrite
from cgraph.compiler.ir.sizes import symbol, symbols
from cgraph.compiler.ir.types import TensorType
from cgraph.compiler.lengths.checks import Checks
from cgraph.compiler.lengths.entry import derive_lengths
from cgraph.compiler.ops.normalization import TrainingBatchNorm
from cgraph.compiler.ops.pointwise import Pointwise
from cgraph.compiler.ops.shape import reshaped
from cgraph.compiler.ops.training import Dropout, InferenceOnly
from cgraph.compiler.passes.batch_norm import keep_apart
from cgraph.compiler.passes.cells import simplify_cells
from cgraph.compiler.passes.cleanup import remove_dead_code, remove_repeated_code
from cgraph.compiler.passes.inference import for_inference
from cgraph.compiler.passes.moves import fold_pads
from cgraph.compiler.passes.pipeline import optimize
from cgraph.compiler.passes.simplify import fold_crops
from cgraph.compiler.passes.widening import widen_halves
from cgraph.compiler.recurrence.scan import Scan
from cgraph.grammar.diagnostics import Code, Mistake
from cgraph.grammar.text import START


@dataclass(frozen=True)
class Sources:
    """The names of the inputs and of the weights whose gradients are wanted."""

    inputs: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()

    @staticmethod
    def every(graph: Graph) -> "Sources":
        """Every float input, and every weight that training changes by its gradient."""
        inputs = (name for name, value in graph.inputs.items() if value.dtype.is_float)
        statistics, weights = running_statistics(graph), (value.node.op for value in graph.weights.values())
        trained = (op for op in weights if isinstance(op, Weight) and op.requires_grad and op.type.dtype.is_float)
        return Sources((*inputs,), tuple(op.label for op in trained if op.label not in statistics))


class Derivative:
    """A program's forward pass, as `graph`, and its gradients with respect to some `sources`.

    The graph's inputs are the program's and then any seed. Its outputs are the program's, which are so many `results`,
    and then the next value of each running statistic that is `moved`. `statistics` names them all, moved or not.
    """

    def __init__(self, parsed: Graph, sources: Sources, mode: Mode) -> None:
        _expect_allowed(parsed, sources, mode)
        graph, checks = derive_lengths(marking_norms(parsed if mode.training else for_inference(parsed, Dropout), mode))
        self.sources, self.results, self._has_unused = sources, len(graph.outputs), bool(checks.readings)
        self._has_unused |= any(map(_chooses_for_rows, graph))
        self._data = [*graph.inputs]
        self.statistics = running_statistics(parsed)
        self._on_host = _on_host(graph, checks)
        self.refuse_on_host((Dropout, TrainingBatchNorm), "which differs in training")
        graph, self.moved = with_batch_statistics(graph)
        graph, self.has_seed = with_masks(graph)
        graph = remove_dead_code(remove_repeated_code(keep_apart(graph, {node.span for node in graph})))
        graph = remove_dead_code(fold_crops(remove_dead_code(fold_pads(graph))))
        graph = widen_halves(simplify_cells(self._where_active(graph, as_cells)), fused=False)
        self.graph = self._where_active(graph, saving_steps)

    def refuse_on_host(self, kinds: tuple[type[Op], ...], reason: str) -> None:
        """Raises a `Mistake` if lengths or choices, which the host works out first, depend on such an operation."""
        for node in (node for node in self._on_host if isinstance(node.op, kinds)):
            message = f"lengths or a `cond` depend on this `{node.op.name}`, {reason}"
            raise Mistake(Code.GRADIENT, message, "choose with `where`, and give lengths as an input", node.span)

    def values(self, graph: Graph) -> list[Value | None]:
        """The sources in a form of the forward pass. A weight that it does not read has no value."""
        return [*map(graph.inputs.get, self.sources.inputs), *map(graph.weights.get, self.sources.weights)]

    def differentiated(
        self, forward: Graph, sources: Sequence[Value | None], outputs: Iterable[tuple[Value, Value]]
    ) -> list[Value | None]:
        """Adds to a form of the forward pass the gradient of each source, if it has one.

        `outputs` are some of the program's, each with its cotangent.
        """
        nodes = forward.needed_for(forward.outputs.values())
        reach = reaches(forward) if has_branches(nodes) else None
        # The conditions of the rules' operations follow from the program's.
        conditions, forward.conditions = forward.conditions, dict(forward.conditions)
        unused = influenced(nodes, map(forward.inputs.__getitem__, self._data)) if self._has_unused else ()
        found = pullback(forward, nodes, outputs, dict.fromkeys(filter(None, sources)), unused, reach)
        forward.conditions = conditions
        return [source and found.get(source) for source in sources]

    def _where_active(self, graph: Graph, rule: Rule) -> Graph:
        """Rewrites the nodes that a gradient flows through."""
        active = influenced(graph, filter(None, self.values(graph)))
        return rewrite(graph, lambda new, op, node: None if active.isdisjoint(node.results) else rule(new, op, node))


def _expect_allowed(graph: Graph, sources: Sources, mode: Mode) -> None:
    """Raises a `Mistake` if the program itself says that it cannot be used so."""
    for node in graph:
        if isinstance(node.op, Scan):
            _expect_allowed(node.op.cell.graph, sources, mode)
        if isinstance(op := node.op, InferenceOnly):
            help = 'train the module itself, with `torch.compile(module, backend="cgraph")`; or delete this call'
            if mode.training or (sources != Sources() and not op.differentiable):
                use = "be trained" if mode.training else "be differentiated"
                raise Mistake(Code.GRADIENT, f"`{graph.name}` cannot {use}: {op.reason}", help, node.span)


def _chooses_for_rows(node: Node) -> bool:
    """Whether a node is a `where` between whole rows, which is what a branch becomes if each row has its own."""
    if node.op.name != "where" or not isinstance(node.op, Pointwise) or len(node.op.operands) < 3:
        return False
    return node.op.operands[0].shape[-1:] in ((), (1,)) or any(
        isinstance(v.node.op, Branching) for v in node.op.operands
    )


def _on_host(graph: Graph, checks: Checks) -> list[Node]:
    """The nodes that lengths and predicates are computed from."""
    predicates = (op.pred for op in (node.op for node in graph) if isinstance(op, Branching))
    lengths = (reading.lengths for reading in checks.readings)
    return graph.needed_for(each for each in (*predicates, *lengths) if isinstance(each, Value))


def gradient_program(parsed: Graph) -> Graph:
    """One optimised graph from a program's inputs and the cotangents of its float outputs to every gradient.

    Each new input and output is called `grad_` and the name of what it belongs to.
    """
    derivative = Derivative(parsed, sources := Sources.every(parsed), Mode())
    graph, names = derivative.graph.made_of(derivative.graph, {}), Names()
    builder = Builder(graph, START)
    for name in (*graph.inputs, *graph.symbols()):
        names.fresh(name)

    def cotangent(name: str, output: Value) -> Value:
        """A size that a call measures cannot be an input's, so that gets a dimension of its own."""
        sizes = (n if symbols(n).isdisjoint(graph.measured) else symbol(names.fresh("G")) for n in output.shape)
        given = builder.emit(Input(names.fresh(f"grad_{name}"), TensorType(output.dtype, (*sizes,))))
        return reshaped(builder, given, output.shape)

    seeds = [(value, cotangent(name, value)) for name, value in graph.outputs.items() if value.dtype.is_float]
    gradients = derivative.differentiated(graph, derivative.values(graph), seeds)
    outputs = {}
    for name, value, gradient in zip((*sources.inputs, *sources.weights), derivative.values(parsed), gradients):
        assert value
        outputs[names.fresh(identifier(f"grad_{name}"))] = gradient or Term(builder, value).filled(value.type).value
    if not outputs:
        raise Mistake(Code.GRADIENT, f"`{parsed.name}` has no float input or weight, and so no gradient", span=START)
    graph.name, graph.outputs = f"{parsed.name}_gradient", outputs
    return optimize(remove_dead_code(for_inference(graph)))
