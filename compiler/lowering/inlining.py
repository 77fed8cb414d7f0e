"""Inlining: leaving a pointwise result or a copy to the kernels that read it, so that it is never stored.

An operation describes its result with `computed`, and `store_or_inline` decides. Moves on the way to the readers become
arithmetic on the index.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.graph import Graph, Node, Value
from cgraph.compiler.ir.sizes import Shape, product, typical
from cgraph.compiler.ir.traits import Elementwise, Move
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.computed import moved
from cgraph.compiler.kernels.epilogue import Fusable
from cgraph.compiler.kernels.loops import MAX_JOBS, Element, Job, copying, jobs_kernel, jobs_kernels
from cgraph.compiler.kernels.views import View
from cgraph.compiler.kernels.writer import Computed, Index, Writer
from cgraph.compiler.lowering.context import Lowerable, LoweringContext, alone, lowerable
from cgraph.grammar.frozen import frozen

# These bound a kernel's parameters and its compile time.
_MAX_TERMS = 256  # in all the operands of one reader
_MAX_DEPTH = 32  # the code is written by recursion, which has to fit Python's stack
_MAX_MOVES, _MAX_READERS = 8, 8
_MAX_REPEATS = 6  # how often the readers may compute each element, in all
_SLACK = 1.125  # for the small operands that are broadcast


@frozen
class Strided(Lowerable, Move):
    """A move that needs no kernel, since strides express it."""

    input: Value

    def strided(self, view: View, shape: Shape) -> View | None:
        """Where its result of this `shape` lies, if its input is `view`. It is `None` if it has to be copied."""
        raise NotImplementedError

    def lower(self, context: LoweringContext) -> None:
        view = moved(context.views[self.input], lambda each: self.strided(each, context.result.shape))
        assert view
        context.define(view)


class _Reader(NamedTuple):
    """A kernel that reads a tensor.

    inlines: whether it can compute the tensor instead.
    elements: how many of the tensor's elements it reads, with repeats, at typical sizes.
    operands: how many tensors it reads. Any beyond `MAX_JOBS` need not be counted.
    """

    inlines: bool
    elements: int = 0
    operands: int = 1


def computed(context: LoweringContext, element: Element, layout: View, grains: Mapping[int, int] | None = None) -> View:
    """The result of a group of nodes as a `Computed` view.

    layout: that in which its operands are best read.
    """
    operands, size = context.operands, max(_elements(layout.shape), 1)
    inner = [view.buffer for view in operands if isinstance(view.buffer, Computed)]
    arithmetic = [node.op for node in context.nodes if isinstance(node.op, Fusable)]
    buffer = Computed(
        layout.dtype,
        0,
        element=element,
        grains=grains or {},
        nodes=context.kernel_nodes,
        reads=context.kernel_reads(operands),
        terms=len(context.nodes) + len(operands) + sum(each.terms for each in inner),
        depth=1 + max((each.depth for each in inner), default=0),
        loaded_bytes=sum(map(_loaded_bytes, operands)) / size,
        is_repeatable=all(each.is_repeatable for each in inner)
        and all(op.is_cheap and op.effect != Effect.MULTIPLIES for op in arithmetic),
    )
    return replace(layout, buffer=buffer)


def store_or_inline(
    context: LoweringContext, result: View, output: View, jobs: Callable[[], Sequence[Job]] | None = None
) -> None:
    """Leaves a `computed` result to its readers if that is better, and else adds a kernel that stores it in `output`.

    `jobs` gives another way to store it than element by element.
    """
    if inlined := _inlined(context, result, output):
        context.define(inlined)
        return
    context.define(output)
    name = "copy" if isinstance(context.nodes[0].op, Move) else context.nodes[0].op.name
    if jobs:
        context.add_kernel(alone(*jobs_kernels(name, jobs())))
        return
    job = copying(result, output, [view for view in context.operands if view.rank == output.rank])
    context.add_kernel(alone(jobs_kernel(name, job)))
    if not _join_producer(context, output) and not context.stores:
        context.stored[output] = job, lambda writer, index: writer.load(result, index)


def uncompared_values(graph: Graph) -> set[Value]:
    """The values whose last bit decides no comparison of two tensors, so two kernels may round them differently."""
    comparisons = (node.op for node in graph if node.types[0].dtype == DType.BOOL and len(node.op.operands) > 1)
    floats = (op.operands for op in comparisons if op.operands[0].dtype.is_float)
    compared = graph.needed_for(itertools.chain(*floats), past=lambda node: not node.op.is_layer)
    return {Value(node) for node in set(graph).difference(compared)}


def _join_producer(context: LoweringContext, output: View) -> bool:
    """Makes one of the last two kernels, if the second only maps what the first stores. Gives whether it did.

    So a sum that is kept in f32 is cast for the next layer as it is made.
    """
    source, *others = context.operands
    if others or context.stores or source not in context.stored or context.kernels[-2].outputs != (source,):
        return False
    if not isinstance(context.nodes[0].op, Fusable) or output.order != source.order or context.has_branches:
        return False
    (job, element), (first, second) = context.stored[source], context.kernels[-2:]
    epilogue = replace(context.epilogue, head=context.nodes[0].op.operands[0], views={})

    def store_both(writer: Writer, index: Index) -> None:
        writer.store(source, index, value := element(writer, index))
        writer.store(output, index, epilogue.write(writer, index, _as_stored(writer, source, value)))

    context.kernels[-2:] = [
        replace(
            first,
            operations=first.operations + second.operations,
            lines=tuple(sorted({*first.lines, *second.lines})),
            outputs=(source, output),
            alternatives=(alone(jobs_kernel(first.operations[-1], replace(job, body=store_both))),),
            nodes=first.nodes + second.nodes,
        )
    ]
    return True


def _as_stored(writer: Writer, view: View, variable: str) -> str:
    """A variable, rounded as if it had been stored in a view and loaded again."""
    return writer.variable(view.dtype, f"{view.dtype.c_type}({variable})") if view.dtype.is_half else variable


def _inlined(context: LoweringContext, result: View, output: View) -> View | None:
    """The view from which the readers compute a result, or `None` if it should be stored.

    What is read more than once has to be cheap. If several kernels read it, it must load no more than it would store.
    In training, one that is never compared need not be cheap.
    """
    buffer, readers = result.buffer, list[_Reader]()
    assert isinstance(buffer, Computed)
    if buffer.depth > _MAX_DEPTH:
        return None
    for reader in _readers(context, context.result, output, _MAX_MOVES):
        readers.append(reader)
        is_small = buffer.terms * min(reader.operands, MAX_JOBS) <= _MAX_TERMS
        if not (reader.inlines and is_small) or len(readers) > _MAX_READERS:
            return None
    repeats = sum(reader.elements for reader in readers) / max(_elements(result.shape), 1)
    if len(readers) <= 1 and repeats <= 1:
        return result
    is_frugal = len(readers) == 1 or repeats <= 1 or buffer.loaded_bytes <= _SLACK * result.dtype.bytes
    may_differ = context.result in context.uncompared and repeats <= len(readers)
    if not ((buffer.is_repeatable or may_differ) and is_frugal and repeats <= _MAX_REPEATS):
        return None

    # One reader may store what another compares, so all of them have to see it rounded.
    rounded = replace(buffer, element=lambda writer, index: _as_stored(writer, result, buffer.element(writer, index)))
    return replace(result, buffer=rounded)


def _readers(context: LoweringContext, value: Value, view: View, moves: int) -> Iterator[_Reader]:
    """The kernels that would read a value if it were stored in `view`, through at most so many `moves`."""
    graph, seen = context.graph, set[Node]()
    if graph.is_output(value):
        is_copied = context.copies_output(view)
        yield from [_Reader(is_copied, _elements(view.shape), len(graph.outputs))] * graph.outputs.counts[value]
    for user in graph.users(value):
        group = context.groups[user]
        if isinstance(user.op, Strided) and (after := user.op.strided(view, user.types[0].shape)):
            yield from _readers(context, Value(user), after, moves - 1) if moves else [_Reader(False)]
            continue
        leader = lowerable(group[0])
        # Counting those of a wide concatenation, for each of them, would take quadratic time.
        operands = len(context.operands_of(group)) if len(leader.operands) < MAX_JOBS else MAX_JOBS
        if not isinstance(user.op, Elementwise):
            inlines = leader.inlines(value, context.only_user_of(Value(group[-1])))
            yield from [_Reader(inlines, _elements(view.shape), operands)] * graph.uses(value).count(user)
        elif group[0] not in seen:  # an epilogue loads each operand once
            seen.add(group[0])
            yield _Reader(leader.inlines_in_epilogue, _elements(user.types[0].shape), operands)


def _elements(shape: Shape) -> int:
    return typical(product(shape))


def _loaded_bytes(view: View) -> float:
    """How much memory it takes to read all of a view, at typical sizes."""
    distinct = typical(view.distinct_elements)
    return distinct * (view.buffer.loaded_bytes if isinstance(view.buffer, Computed) else view.dtype.bytes)
