"""Rewrites a program for training: dropout draws masks, and batch norms take statistics of their own.

A mask is a hash of each element's position and of a seed, which is an input. So a call is a pure function, which a CUDA
graph can replay, and the backward pass can make a mask again in place of keeping it.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace

from cgraph.compiler.gradients.pullback import within
from cgraph.compiler.gradients.rules.scans import as_cells
from cgraph.compiler.gradients.terms import Term
from cgraph.compiler.ir.branches import has_branches, reaches
from cgraph.compiler.ir.graph import Builder, Graph, Input, Node, Op, Value, Weight
from cgraph.compiler.ir.rewrite import keep, rewrite
from cgraph.compiler.ir.sizes import Shape, Size, exact_quotient, product
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import DType, TensorType
from cgraph.compiler.ops.cast import Cast
from cgraph.compiler.ops.normalization import BatchNorm, TrainingBatchNorm
from cgraph.compiler.ops.training import Dropout
from cgraph.compiler.recurrence.batched import one_way_scans
from cgraph.compiler.recurrence.recurrent import Recurrent
from cgraph.compiler.recurrence.scan import Scan
from cgraph.grammar.diagnostics import Code, Mistake
from cgraph.grammar.text import START

SEED = TensorType(DType.I64, (2,))
"""The input from which masks are drawn: two integers below `SEED_LIMIT`."""
SEED_LIMIT = 1 << 32

_Masks = Callable[[Builder, Shape, Dropout], Value]
"""Emits a new boolean tensor of a shape, which is true for the elements that a dropout keeps."""


@dataclass(frozen=True)
class Mode:
    """Whether a program is in `training`. The batch norms whose running means are `exceptions` do the opposite."""

    training: bool = False
    exceptions: frozenset[str] = frozenset()


def statistic_of(operand: Value) -> str | None:
    """The name of the weight that a batch norm's running mean or variance is, if it is one."""
    op = operand.node.op
    op = op.input.node.op if isinstance(op, Cast) else op
    return op.label if isinstance(op, Weight) else None


def running_statistics(graph: Graph) -> set[str]:
    """The names of the weights that batch norms keep their statistics in."""

    def found(graph: Graph, outer: Callable[[Value], list[Value]]) -> list[Value]:
        values: list[Value] = []
        for op in (node.op for node in graph):
            if isinstance(op, BatchNorm):
                values += [*outer(op.running_mean), *outer(op.running_var)]
            elif isinstance(op, Scan):
                ways = [*map(op.own_weights, range(op.directions))]
                inner = found(op.cell.graph, lambda value: [own[value] for own in ways if value in own])  # noqa: B023
                values += itertools.chain(*map(outer, inner))
        return values

    return set(filter(None, map(statistic_of, found(graph, lambda value: [value]))))


def marking_norms(graph: Graph, mode: Mode) -> Graph:
    """Makes a `TrainingBatchNorm` of each batch norm that is to take its own statistics, for lengths to see."""

    def mark(builder: Builder, op: Op, node: Node) -> tuple[Value, ...] | None:
        if isinstance(op, Scan) and mode.training:
            _expect_stored_statistics(op)
        if not isinstance(op, BatchNorm) or op.statistics == "stored":
            return None
        if mode.training == (statistic_of(op.running_mean) in mode.exceptions):
            return None
        marked = TrainingBatchNorm(**{each.name: getattr(op, each.name) for each in fields(op)})
        return keep(builder.graph, marked, node)

    return rewrite(graph, mark)


def _expect_stored_statistics(scan: Scan) -> None:
    for node in scan.cell.nodes():
        if isinstance(node.op, Scan):
            _expect_stored_statistics(node.op)
        elif isinstance(node.op, BatchNorm) and node.op.statistics != "stored":
            help = 'use `layer_norm`, apply it before the cell, or give it `statistics="stored"`'
            raise Mistake(
                Code.GRADIENT, "inside a cell, `batch_norm` cannot take a batch's statistics", help, node.span
            )


def with_batch_statistics(graph: Graph) -> tuple[Graph, tuple[str, ...]]:
    """Spells out each `TrainingBatchNorm`. Also gives the weights that they move, whose next values become outputs."""
    reach = reaches(graph) if has_branches(graph) else dict.fromkeys(graph.needed_for(graph.outputs.values()), 1)
    moved: dict[str, Value] = {}

    def spell_out(builder: Builder, op: Op, node: Node) -> Value | None:
        if not isinstance(op, TrainingBatchNorm):
            return None
        result, statistics = _normalized(Term(builder, op.input), op)
        for stored, (own, exists) in zip((op.running_mean, op.running_var), statistics):
            if (name := statistic_of(stored)) and node in reach:
                old = result.of(moved.get(name, graph.weights[name])).widened()
                new = _moved(old, own, exists, op)
                moved[name] = (new if reach[node] == 1 else within(reach[node], new, old)).value
        return result.value

    trained = rewrite(graph, spell_out)
    trained.outputs = {**trained.outputs, **{f"next {name}": value for name, value in moved.items()}}
    return trained, (*moved,)


def _normalized(input: Term, op: TrainingBatchNorm) -> tuple[Term, list[tuple[Term, Term]]]:
    """A batch norm's result by its own statistics, and its mean and unbiased variance, each with where there is one.

    The mean's gradient goes through a shift for each channel, not through each element. That is exact, since the
    variance is flat in the mean, and leaves the backward pass two sums and one pointwise kernel.
    """
    x, rank = input.widened(), input.rank
    axes = [axis for axis in range(op.statistics == "instance", rank) if axis != op.dim]

    def real(term: Term) -> Term:
        return x.of(op.real).where(term, 0) if op.real else term

    if op.real:
        is_real = x.of(op.real).broadcast(with_item(x.shape, op.dim, 1))
        count = is_real.to(DType.I64).summed(axes)
    else:
        count = x.call("full", (), product(x.shape[axis] for axis in axes))
    mean = real(x).summed(axes) / count.maximum(1)
    centred = real(x - mean.detach())
    squares = (centred * centred).summed(axes)
    weight = x.of(op.weight).widened().along(op.dim, rank) if op.weight else 1
    bias = x.of(op.bias).widened().along(op.dim, rank) if op.bias else 0
    scale = weight / (squares / count.maximum(1) + op.eps).sqrt()
    result = centred * scale + (bias - (mean - mean.detach()) * scale.detach())
    return result.cast(input.dtype), [(mean, count > 0), (squares / (count - 1).maximum(1), count > 1)]


def _moved(old: Term, own: Term, exists: Term, op: TrainingBatchNorm) -> Term:
    """A running statistic after a step towards the mean of those that exist: one for the batch, or each instance's."""
    axes = [axis for axis in range(own.rank) if axis != op.dim]
    count = exists.broadcast(own.shape).to(DType.I64).summed(axes).reshape(old.shape)
    target = exists.where(own, 0).summed(axes).reshape(old.shape) / count
    return (count > 0).where(old + (target - old) * op.momentum, old).to(old.dtype)


def with_masks(graph: Graph) -> tuple[Graph, bool]:
    """Gives each dropout a mask. Also says whether there is any, and so the graph has a new last input, a `SEED`."""
    if not _has_dropout(graph):
        return graph, False
    for node in (node for node in graph if isinstance(node.op, Dropout) and node.op.locked):
        help = "outside one, name the axis of time in `broadcast_dims`"
        raise Mistake(Code.GRADIENT, "`locked` is for a `dropout` inside a cell", help, node.span)
    graph = rewrite(graph, lambda builder, op, node: as_cells(builder, op, node) if _has_dropout([node]) else None)
    seed, sites = Value(Node(Input("the seed", SEED), (SEED,), START)), itertools.count()

    def draw(builder: Builder, shape: Shape, op: Dropout) -> Value:
        return _kept(Term(builder, seed), next(sites), shape, op.p).value

    inputs = [value.node for value in graph.inputs.values()]
    seeded = graph.made_of(dict.fromkeys([*inputs, seed.node, *graph]), {})
    return rewrite(rewrite(seeded, _one_way), lambda builder, op, node: _masked(builder, op, node, draw)), True


def _has_dropout(nodes: Iterable[Node]) -> bool:
    def drops(op: Op) -> bool:
        if isinstance(op, Scan):
            return _has_dropout(op.cell.graph)
        return isinstance(op, Dropout) or (isinstance(op, Recurrent) and bool(op.dropout))

    return any(drops(node.op) for node in nodes)


def _masked(builder: Builder, op: Op, node: Node, masks: _Masks) -> Value | tuple[Value, ...] | None:
    """The rewrite of a dropout, or of a layer that has one in its cell."""
    if isinstance(op, Dropout):
        x = Term(builder, op.input)
        shape = tuple(1 if axis in op.broadcast_dims else size for axis, size in enumerate(x.shape, -x.rank))
        return x.of(masks(builder, shape, op)).where(x / (1 - op.p) if op.p < 1 else x, 0).value
    return _with_given_masks(builder, op, masks) if isinstance(op, Scan) and _has_dropout([node]) else None


def _one_way(builder: Builder, op: Op, node: Node) -> tuple[Value, ...] | None:
    """The rewrite that parts the directions of a cell that has dropout, so that each gets masks of its own."""
    if isinstance(op, Scan) and op.bidirectional and _has_dropout([node]):
        return (*one_way_scans(builder, op, node.types),)
    return None


def _with_given_masks(builder: Builder, scan: Scan, masks: _Masks) -> tuple[Value, ...]:
    """Emits a layer whose masks are drawn before it: as sequences, or if they are locked, as shared tensors."""
    cell, sequences, shared = scan.cell.pruned().rewritten(_one_way), dict[Value, Value](), dict[Value, Value]()

    def given(inner: Builder, shape: Shape, op: Dropout) -> Value:
        row: Size | None = exact_quotient(product(shape), cell.batch)
        if op.locked:  # a cell around this one draws it anew at each of its own steps, if it can
            outer, own = masks(builder, shape, replace(op, locked=row is None)), shape
        elif row is not None:
            rest = shape[1:] if shape[:1] == (cell.batch,) else (row,)
            outer, own = masks(builder, (*scan.sequences[0].shape[:2], *rest), op), (cell.batch, *rest)
        else:
            message = "inside a cell, `dropout` can draw a new mask at each step only if the mask has the batch"
            raise Mistake(Code.GRADIENT, message, "give it `locked=true`", inner.span)
        input = inner.emit(Input(f"mask {len(sequences) + len(shared)}", TensorType(DType.BOOL, own)))
        (shared if op.locked else sequences)[input] = outer
        return Term(inner, input).reshape(shape).value

    cell = cell.rewritten(lambda inner, op, node: _masked(inner, op, node, given))
    cell = replace(cell, sequences=(*cell.sequences, *sequences), shared=(*cell.shared, *shared)).pruned()
    scan = replace(scan, sequences=(*scan.sequences, *sequences.values()), shared=(*scan.shared, *shared.values()))
    return builder.emit_all(replace(scan, cell=cell))


def _kept(seed: Term, site: int, shape: Shape, p: float) -> Term:
    """The mask of the dropout with the number `site`."""
    keys = _mixed(_mixed(seed + site, 0) + site, 0)
    first, second = (keys.select(0, k) for k in range(2))
    return (_mixed(seed.counting(product(shape)) + first, second) >= round(p * SEED_LIMIT)).reshape(shape)


def _mixed(numbers: Term, key: Term | int) -> Term:
    """A keyed hash of the low 32 bits of integers. Its multipliers are below 2^31, so that nothing overflows an i64."""

    def folded(bits: Term, shift: int) -> Term:
        return bits.bitwise_xor(bits // (1 << shift))

    def low(bits: Term) -> Term:
        return bits.bitwise_and(SEED_LIMIT - 1)

    first = low(folded(low(numbers), 16) * 0x21F0AAAD).bitwise_xor(key)
    return folded(low(folded(first, 15) * 0x735A2D97), 15)
