"""Follows the marks through a graph, and rewrites each operation so that every row is as it would be alone."""

from collections.abc import Sequence
from dataclasses import replace

from cgraph.compiler.ir.branches import has_branches, reaches
from cgraph.compiler.ir.graph import Builder, Condition, Graph, Node, Op, Value
from cgraph.compiler.ir.growth import Growth, limit, rises, threshold
from cgraph.compiler.ir.rewrite import keep
from cgraph.compiler.ir.sizes import (
    Size,
    Symbolic,
    is_ragged,
    minimum,
    nonnegative,
    padded,
    ragged_symbols,
    symbol,
    symbols,
)
from cgraph.compiler.ir.trees import as_padded, leaves, replace_leaves
from cgraph.compiler.ir.types import DType
from cgraph.compiler.lengths.checks import Checks, Demand, Reading
from cgraph.compiler.lengths.leaks import expect_no_leaks
from cgraph.compiler.lengths.marks import Factor, Layout, Mark, regrouped
from cgraph.compiler.lengths.norms import expand_norms
from cgraph.compiler.lengths.rows import RowBuilder
from cgraph.compiler.lengths.rules import Work, by_rows
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.dense import Matmul
from cgraph.compiler.ops.filling import Full
from cgraph.compiler.ops.indexing import TakeAlongDim
from cgraph.compiler.ops.interpolation import Interpolate
from cgraph.compiler.ops.normalization import TrainingBatchNorm
from cgraph.compiler.ops.padding import Pad
from cgraph.compiler.ops.reduction import Reduction, Softmax
from cgraph.compiler.ops.scattering import PutAlongDim
from cgraph.compiler.ops.sequences import LengthsOf, Pack, Unpack, WithLengths
from cgraph.compiler.ops.shape import Cat, Constraint, Permute, Reshape, Slice, permuted, reshaped
from cgraph.compiler.recurrence.along_time import AlongTime
from cgraph.compiler.recurrence.rows import sizes_beside_batch
from cgraph.compiler.recurrence.scan import Scan
from cgraph.grammar.diagnostics import Code, Mistake

_MIXES = "mixes the rows of the batch, each of which must be as if run alone"


def on_padded_tensors(graph: Graph) -> tuple[Graph, Checks]:
    """Does the work of `derive_lengths`, for a graph that has lengths."""
    derived = _Deriver(expand_norms(graph)).run()
    expect_no_leaks(graph)
    return derived


class _Deriver:
    """Walks the program in order, and records each value's padded counterpart and its mark.

    Where a method takes both, `op` is an operation on padded tensors, and `ragged` is the same one as the program has
    it.
    """

    def __init__(self, source: Graph) -> None:
        self._source = source
        self._graph = Graph(source.name)
        self._checks = Checks()
        self._graph.measured = source.measured
        self._graph.conditions = {key: each for key, each in source.conditions.items() if not is_ragged(each.slack)}
        self._values: dict[Value, Value] = {}  # the padded value for each of the source's
        self._marks: dict[Value, Mark] = {}
        self._zero_padded: set[Value] = set()
        self._lengths: dict[str, Value] = {}  # by ragged symbol
        self._reach: Size = 1  # 0 in the calls whose choices leave out the node that is being rewritten

    def run(self) -> tuple[Graph, Checks]:
        reach = reaches(self._source, on_host=True) if has_branches(self._source) else {}
        try:
            for node in self._source:
                self._builder, self._reach = Builder(self._graph, node.span), reach.get(node, 1)
                earlier = len(self._graph.conditions)
                for value, result in zip(node.results, self._visit(node), strict=True):
                    self._values[value] = reshaped(self._builder, result, as_padded(value.shape))
                for each in self._graph.keep_conditions(earlier) if self._reach != 1 else ():
                    each = replace(each, slack=each.slack * self._reach)
                    self._graph.conditions.setdefault((each.slack, each.exact), each)
            for name, value in self._source.outputs.items():
                self._builder = Builder(self._graph, value.node.span)
                self._graph.outputs[name] = self._output(name, value)
        except Mistake as mistake:
            mistake.span = mistake.span or self._builder.span
            raise
        for each in self._source.conditions.values():
            if isinstance(each, Constraint) and (lengths := ragged_symbols(each.slack)):  # an empty row is excused
                self._checks.demands.append(Demand(each, minimum(*(symbol(*pair) - 1 for pair in lengths.items()))))
        return self._graph, self._checks

    def _visit(self, node: Node) -> Sequence[Value]:
        """Rewrites one node, and records the marks of its results."""
        op = as_padded(replace_leaves(node.op, Value, self._values.__getitem__))
        if isinstance(op, AlongTime) and op.lengths:
            self._read(op.lengths, most=op.operands[0].shape[op.time_major[0]])
            op = op.with_lengths(self._builder, converted(self._builder, op.lengths, DType.I32))
        match op, node.op:
            case WithLengths() | Unpack(), WithLengths() | Unpack():
                return [self._mark(node, op, node.op)]
            case LengthsOf(), LengthsOf():
                lengths = self._rows(node.op.input).lengths(self._sequence_size(node.op.input, op.dim))
                return [converted(self._builder, lengths, op.type.dtype)]
            case Pack(), Pack():
                return [self._pack(node, op, node.op)]
        if not any(map(is_ragged, leaves((node.op, node.types, *(v.type for v in node.op.operands)), Symbolic))):
            return keep(self._graph, op, node)
        if isinstance(op, PutAlongDim) or (isinstance(op, TakeAlongDim) and op.check):  # padding may hold any index
            op = replace(op, indices=self._zeroed(node.op.operands[1]))
        if isinstance(node.op, Scan) and any(map(is_ragged, sizes_beside_batch(node.op.cell))):
            raise Mistake(Code.LENGTHS, f"`{op.name}` has a size within its step that differs from row to row")
        layout, worked, conditions = self._reshape(node) if isinstance(node.op, Reshape) else self._follow(node)
        mark = Mark(layout, self._meet(conditions, self._inherited_slack(node)))
        self._expect_room(node, mark)
        results = self._emit(node, op, mark, worked)
        count = op.sequence_results if isinstance(op, AlongTime) else 1
        for value in node.results[count:]:  # a recurrent layer's states have its batch on axis 1
            if isinstance(op, AlongTime) and is_ragged(value.shape[1]):
                self._marks[value] = Mark({1: layout[op.time_major[1]]}, self._inherited_slack(node))
        if not mark.ragged:
            rows = RowBuilder(self._builder, self._lengths, mark, results[0].rank)
            return [rows.without_short_rows(results[0])]
        self._marks |= dict.fromkeys(node.results[:count], mark)
        return results

    def _emit(self, node: Node, op: Op, mark: Mark, worked: set[int] | None) -> Sequence[Value]:
        """Emits a node's operation as it is, or by its rule if it has `worked` axes."""
        result, operands = Value(node), node.op.operands
        if isinstance(op, TrainingBatchNorm):
            everywhere = self._builder.emit(Full((), True, DType.BOOL))
            op = replace(op, real=self._rows(operands[0]).filled(everywhere, False))
        if worked is None:
            moves_zeros = isinstance(op, Permute | Reshape) and operands[0] in self._zero_padded
            if moves_zeros and self._marks[operands[0]].slack == mark.slack:
                self._zero_padded.add(result)
            return self._builder.emit_all(op)
        rows = self._rows(operands[0])
        result_rows = RowBuilder(self._builder, self._lengths, mark, result.rank)
        count = op.sequence_results if isinstance(op, AlongTime) else 1
        used = any(self._source.users(value) or self._source.is_output(value) for value in node.results[count:])
        results = by_rows(Work(node, op, worked, rows, result_rows, self._zeroed, used))
        if not isinstance(results, tuple):
            return [results]
        if isinstance(layer := results[0].node.op, AlongTime) and layer.lengths and len(mark.ragged) == 1:
            self._zero_padded.update(node.results[:count])
        return results

    # Marks

    def _mark(self, node: Node, op: WithLengths | Unpack, ragged: WithLengths | Unpack) -> Value:
        """Rewrites `with_lengths` or `unpack`, the two operations that give a tensor a mark."""
        name = str(ragged.size) if is_ragged(ragged.size) else None
        batch = op.lengths.shape[0]
        if ragged.lengths in self._marks or (isinstance(ragged, Unpack) and ragged.data in self._marks):
            raise Mistake(Code.LENGTHS, f"`{op.name}` needs {'lengths' if name else 'data'} that are not marked")
        if name:
            self._lengths[name] = op.lengths
        rows = () if batch == 1 else (Factor(batch, is_batch=True),)
        if isinstance(op, Unpack):
            self._read(op.lengths, symbol=name, total=op.data.shape[0], longest_name=op.size_name)
            if name:
                self._marks[Value(node)] = Mark({0: (Factor(ragged.size),)} | ({1: rows} if rows else {}))
                self._zero_padded.add(Value(node))
            return self._builder.emit(op)
        assert isinstance(ragged, WithLengths)
        self._read(op.lengths, symbol=name, most=op.size)
        old = self._marks.get(ragged.input, Mark({}))
        if old.layout.get(op.batch_dim, rows) != rows or (old.batch and old.batch.axis != op.batch_dim):
            raise Mistake(Code.LENGTHS, f"this tensor has lengths already, and axis {op.batch_dim} is not their batch")
        if op.dim in old.layout:
            before = self._sequence_size(ragged.input, op.dim)
            self._demand(before - ragged.size, False, "`with_lengths` cannot make a row longer", old.slack)
        layout = {**old.layout, op.dim: (Factor(ragged.size),)} | ({op.batch_dim: rows} if rows else {})
        self._marks[Value(node)] = Mark(layout, old.slack)
        return op.input

    def _pack(self, node: Node, op: Pack, ragged: Pack) -> Value:
        """Rewrites `pack`, which takes its lengths from its input's mark unless it is given some."""
        time = 1 if is_ragged(ragged.input.shape[1]) else 0
        mark = self._marks.get(ragged.input)
        if mark and (len(mark.ragged) > 1 or set(mark.layout) - {0, 1} or len(mark.layout.get(1 - time, [0])) > 1):
            message = f"`pack` reads [time, batch, ...] or [batch, time, ...], found {ragged.input.type}"
            raise Mistake(Code.LENGTHS, message, "put the axes in order with `rearrange`")
        lengths = op.lengths or self._rows(ragged.input).lengths(self._sequence_size(ragged.input, time))
        input = self._zeroed(ragged.input) if op.lengths else op.input
        input = permuted(self._builder, input, (time, 1 - time, *range(2, input.rank)))
        self._read(lengths, most=input.shape[0], total_name=op.size_name)
        return self._builder.emit(replace(op, input=input, lengths=lengths))

    def _follow(self, node: Node) -> tuple[Layout, set[int] | None, list[Condition]]:
        """Carries the operands' marks through an operation other than a reshape.

        Gives the result's layout, the marked axes that it works along, and the conditions of its shape rule. The axes
        are `None` if it needs no rule.
        """
        op, shape = node.op, node.types[0].shape
        layout: dict[int, tuple[Factor, ...]] = {}
        worked: set[int] = set()
        ragged_work = isinstance(op, Pad | Slice) and any(map(is_ragged, leaves(op, Symbolic)))
        if isinstance(op, Interpolate) and any(map(is_ragged, op.size or ())):
            message = "`interpolate` cannot resize each row to a `size` of its own"
            raise Mistake(Code.LENGTHS, message, "give it a `scale_factor`")
        for position, operand in enumerate(op.operands):
            mark = self._marks.get(operand, Mark({}))
            for axis, factors in mark.layout.items():
                if (target := node.op.mapped_axis(position, axis)) is not None:
                    factors = (Factor(shape[target]),) if mark.is_sequence(axis) else factors
                    if layout.setdefault(target, factors) != factors:
                        raise Mistake(Code.LENGTHS, f"`{op.name}` combines axes that are folded in different ways")
                    continue
                if any(factor.is_batch for factor in factors):
                    message = f"this operation works along axis {axis} of {operand.type}, and so {_MIXES}"
                    raise Mistake(Code.LENGTHS, message)
                ignores_places = isinstance(op, Reduction | Softmax) and op.name != "argmax"
                if not (mark.is_sequence(axis) or ignores_places):
                    raise _folded(axis, operand)
                if position and not _may_be_ragged(op, operand):
                    raise Mistake(Code.LENGTHS, f"`{op.name}` cannot take {operand.type}, which has lengths, there")
                if isinstance(op, Softmax):
                    layout[axis] = factors
                worked.add(axis)
                ragged_work = True
        strides = [factor.stride for factors in layout.values() for factor in factors if factor.is_batch]
        if len(set(strides)) < len(strides):
            raise Mistake(Code.LENGTHS, f"`{op.name}` is given the batch on different axes, and so {_MIXES}")
        layout |= {a: (Factor(size),) for a, size in enumerate(shape) if is_ragged(size) and a not in layout}
        scratch = Builder(Graph(""), node.span)
        op.infer(scratch)
        if isinstance(op, Matmul):
            scratch.require_equal(op.input.shape[-1], op.other.shape[-2], "`matmul` needs rows of equal lengths")
        if isinstance(op, Scan):
            for sequence in op.sequences[1:]:
                scratch.require_shape(sequence, (*shape[:2], *sequence.shape[2:]), f"a tensor given to `{op.name}`")
        return layout, worked if ragged_work else None, list(scratch.graph.conditions.values())

    def _reshape(self, node: Node) -> tuple[Layout, None, list[Condition]]:
        """Carries a mark through a reshape. Gives the same as `_follow`."""
        (input,), shape = node.op.operands, node.types[0].shape
        if input not in self._marks and as_padded(shape) == input.shape:
            return {axis: (Factor(size),) for axis, size in enumerate(shape) if is_ragged(size)}, None, []
        layout = self._marks[input].layout if input in self._marks else {}
        found = regrouped(layout, input.shape, shape)
        lost: list[Size] = []
        if found is None:  # a size with a limit, like that of a row's last step, may be taken at that limit
            limits = {factor.size: _limit(factor.size) for factors in layout.values() for factor in factors}
            layout = {axis: tuple(replace(f, size=limits[f.size]) for f in each) for axis, each in layout.items()}
            found = regrouped(layout, input.shape, shape)
            lost = [size - most for size, most in limits.items()]
        message = f"cannot reshape {input.type} to {list(shape)}"
        if found is None:
            help = "keep the batch and each marked axis whole, and give the size of a marked one as `size(x, dim)`"
            raise Mistake(Code.LENGTHS, f"{message} and keep its rows apart", help)
        conditions = [Condition(each, True, message, node.span) for each in (*found[1], *lost) if each != 0]
        return found[0], None, conditions

    def _output(self, name: str, value: Value) -> Value:
        """An output with zeros as its padding. Refuses one that has padding among a row's real elements."""
        for axis, factors in self._marks[value].layout.items() if value in self._marks else ():
            first = min(k for k, factor in enumerate(factors) if not factor.is_batch) if len(factors) > 1 else 0
            if any(is_ragged(factor.size) for factor in factors[first + 1 :]):
                raise _folded(axis, value, f"the output `{name}`")
        return self._zeroed(value)

    # Conditions

    def _inherited_slack(self, node: Node) -> Size:
        """The least slack of a node's operands: a row that was too short for one of them stays so."""
        slacks = [self._marks[value].slack for value in node.op.operands if value in self._marks]
        return _least(slacks)

    def _meet(self, conditions: Sequence[Condition], slack: Size) -> Size:
        """Adds an operation's conditions to the `slack`, or to the call's demands, and gives the new slack.

        A row that fails a condition which all long rows meet is merely too short. Any other failure is an error.
        """
        demands = []
        for condition in (each for each in conditions if is_ragged(each.slack)):
            own = minimum(condition.slack, -condition.slack) if condition.exact else condition.slack
            growths = [Growth(own, name) for name in ragged_symbols(own)]
            if all(each.slope > 0 or (each.slope == 0 and min(each.eventual()) >= 0) for each in growths):
                slack = _least([slack, _as_threshold(condition, own)])
            else:
                demands.append(condition)
        self._checks.demands += [Demand(replace(each, slack=each.slack * self._reach), slack) for each in demands]
        return slack

    def _expect_room(self, node: Node, mark: Mark) -> None:
        """Makes sure that no row's result is larger than the padded one, which is sized for a full row."""
        for size in (place.size for place in mark.ragged):
            message = f"`{node.op.name}` gives a size, `{size}`, that can fall as a row gets longer"
            if not all(Growth(size, name).seems_to_rise() for name in ragged_symbols(size)):
                raise Mistake(Code.LENGTHS, message)
            if not all(rises(size, name) for name in ragged_symbols(size)):
                self._demand(padded(size) - size, False, message, mark.slack)

    def _demand(self, slack: Size, exact: bool, message: str, excuse: Size) -> None:
        slack *= self._reach
        if all((each.condition.slack, each.excuse) != (slack, excuse) for each in self._checks.demands) and slack != 0:
            self._checks.demands.append(Demand(Condition(slack, exact, message, self._builder.span), excuse))

    def _read(self, lengths: Value, **what: Size | str | None) -> None:
        self._checks.readings.append(Reading(lengths, self._builder.span, **what))  # type: ignore[arg-type]

    # Tensors

    def _rows(self, value: Value) -> RowBuilder:
        return RowBuilder(self._builder, self._lengths, self._marks.get(value, Mark({})), value.rank)

    def _zeroed(self, value: Value) -> Value:
        """A value with zeros as its padding. Later users get it too, so that the unfilled one need not be stored."""
        if value not in self._marks or value in self._zero_padded:
            return self._values[value]
        op, mark = value.node.op, self._marks[value]
        if isinstance(op, Cat) and all(self._marks.get(each) == mark for each in op.tensors):
            # Each piece's own kernel can fill it, and a convolution can still read the pieces where they lie.
            zeroed = self._builder.emit(Cat(tuple(map(self._zeroed, op.tensors)), op.dim))
        else:
            zeroed = self._rows(value).filled(self._values[value], False)
        self._values[value] = reshaped(self._builder, zeroed, as_padded(value.shape))
        self._zero_padded.add(value)
        return self._values[value]

    def _sequence_size(self, value: Value, axis: int) -> Size:
        """The ragged size of an axis, which must have nothing else folded into it."""
        if not self._marks[value].is_sequence(axis):
            raise _folded(axis, value)
        return value.shape[axis]


def _may_be_ragged(op: Op, operand: Value) -> bool:
    """Whether an operand other than the first may be ragged along the axis that the operation works on."""
    return isinstance(op, Cat | Matmul) or (isinstance(op, Scan) and operand in op.sequences)


def _folded(axis: int, value: Value, role: str | None = None) -> Mistake:
    """The error for an axis that cannot be used, since a marked axis is folded into it."""
    message = f"axis {axis} of {role or value.type} has a marked axis folded into it, with padding among its elements"
    return Mistake(Code.LENGTHS, message, "take the axes apart again first, or put the marked one outermost")


def _least(slacks: Sequence[Size]) -> Size:
    """The minimum of the slacks that may be negative, or 0 if none may."""
    return minimum(*doubtful) if (doubtful := [each for each in slacks if not nonnegative(each)]) else 0


def _limit(size: Size) -> Size:
    """What a ragged size comes to in long rows, if it has a limit, and otherwise the size itself."""
    for name in ragged_symbols(size):
        size = found[0] if (found := limit(size, name)) else size
    return size


def _as_threshold(condition: Condition, slack: Size) -> Size:
    """A slack in the form `length - least` if it can be, so that the conditions of many layers come to one."""
    (name, bound), *_ = ragged_symbols(slack).items()
    if symbols(slack) == {name} and not condition.exact and rises(slack, name):
        return symbol(name, bound) - threshold(slack, name)
    return slack
