"""Writes a loop as a cell, given the statements of one step.

The cell's body is those statements as they are. `stacking.py` makes its sequences from what the step reads by its
number, and `batch_axis.py` finds the batch, which a cell's sequences and states have first.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from cgraph.compiler.importers.batch_axis import batch_of
from cgraph.compiler.importers.builder import ProgramBuilder, Statement, Tensor
from cgraph.compiler.importers.layers import initial_state
from cgraph.compiler.importers.moves import cut, pad, reshape, squeeze, unsqueeze
from cgraph.compiler.importers.refusals import expect, refusal
from cgraph.compiler.importers.stacking import RESHAPES, Stacker, named, reads_backward, with_arguments
from cgraph.compiler.importers.writing import CellParts, written_cell
from cgraph.compiler.ir.graph import Condition
from cgraph.compiler.ir.growth import rises
from cgraph.compiler.ir.sizes import Shape, Size, maximum, nonnegative, resolve, substitute, symbol, symbols
from cgraph.compiler.ir.trees import replace_leaves, symbols_in, with_item
from cgraph.compiler.ir.types import DType, TensorType
from cgraph.compiler.library import OPERATIONS
from cgraph.compiler.ops.pointwise import FORMULAS
from cgraph.compiler.ops.registry import CellUse
from cgraph.grammar.diagnostics import Mistake

SHORT = 32
"""Up to this fixed number of steps, a loop that is no recurrence over time is better unrolled."""


@dataclass(frozen=True)
class Carried:
    """A tensor that one step hands to the next. `before` stands for it as a step begins, and `after` as it ends."""

    initial: Tensor
    before: Tensor
    after: Tensor


@dataclass(frozen=True)
class Step:
    """One step of a loop, whose statements have been added to the `builder` from the position `start` on.

    index: the symbol for the number of the step.
    count: how many steps there are.
    conditions: what the step demands of sizes.
    outputs: the tensors that are wanted at every step.
    unread: tensors that stand for what the step may measure, but not read.
    """

    builder: ProgramBuilder
    start: int
    index: str
    count: Size
    conditions: Sequence[Condition]
    carried: Sequence[Carried]
    outputs: Sequence[Tensor]
    unread: Sequence[Tensor] = ()


def run_steps(step: Step, title: str) -> tuple[list[Tensor], list[Tensor]]:
    """Adds the whole loop. Gives the last value of each carried tensor, and the stack of each output.

    It raises a refusal, which says why, if the step cannot be a cell.
    """
    builder = step.builder
    _require_throughout(step)
    carried = [replace(each, after=builder.computed(each.after)) for each in step.carried]
    outputs = [builder.computed(each) for each in step.outputs]
    body = needed(builder.statements[step.start :], [*(each.after for each in carried), *outputs])
    read = {operand for statement in body for operand in statement.operands}.union(outputs, (c.after for c in carried))
    expect(read.isdisjoint(step.unread), "it reads what earlier steps have collected")
    changes_shape = any(step.index in symbols_in(each.shape) for each in read)
    expect(not changes_shape, "a shape in its body changes from step to step")
    # One that no step reads is best a state too, since it is still there after no step at all.
    states = [each for each in carried if each.before in read or each.before.value.type == each.after.value.type]
    loop = _Loop(step, body, states)
    is_short = isinstance(step.count, int) and step.count <= SHORT
    expect(not (states and is_short) or loop.is_over_time(bool(outputs)), "its few steps are better unrolled")
    wanted = dict.fromkeys([*outputs, *(each.after for each in carried if each not in states)])
    shown = [each for each in wanted if not loop.can_stack(each)]
    finals = dict(zip(states, loop.call_cell(shown, title))) if states or shown else {}
    lasts = [finals.get(each) or loop.stack(each.after).pipe("select", 0, -1) for each in carried]
    return lasts, [*map(loop.stack, outputs)]


class _Loop:
    """Divides the `body` of a loop into a cell and what comes before that."""

    def __init__(self, step: Step, body: Sequence[Statement], states: Sequence[Carried]) -> None:
        self._step, self._body, self._states = step, body, states
        self._stateful, self._stepwise = {each.before for each in states}, {each.before for each in states}
        for statement in body:
            if not self._stateful.isdisjoint(statement.operands):
                self._stateful.update(statement.results)
            if self._has_index(statement) or statement.is_random or not self._stepwise.isdisjoint(statement.operands):
                self._stepwise.update(statement.results)
        self._backward = reads_backward(body, step.index)
        self._stacker = Stacker(step.builder, step.index, step.count, self._stepwise, self._backward)
        self._recurrent = [each for each in body if each.results[0] in self._stateful]
        self._batch = batch_of(step.builder, {each.before: each.after for each in states}, self._recurrent)
        self._cell = ProgramBuilder(step.builder.budget)
        self._inner: dict[Tensor, Tensor] = {}  # the cell's own for each of the step's tensors that it has
        self._sequences: dict[Tensor, Tensor] = {}  # this and the next two have the cell's own for the caller's
        self._shared: dict[Tensor, Tensor] = {}
        self._weights: dict[Tensor, Tensor] = {}

    def is_over_time(self, has_outputs: bool) -> bool:
        """Whether the loop looks like a recurrence over time, and not like a repeated block or a filter's taps.

        Unrolled, those fuse with their neighbours, and can stream along a dynamic size of their states.
        """
        has_frames = any(map(self._has_index, self._body))
        dynamic = {size for each in self._states for size in each.before.shape if not isinstance(size, int)}
        if len(dynamic) > 1 or any(
            not isinstance(size, int) for each in self._states for size in each.before.shape[2:]
        ):
            return has_frames and has_outputs
        is_light = all(each.operation in FORMULAS or each.only_moves for each in self._recurrent)
        return has_outputs or (has_frames and not is_light)

    def stack(self, tensor: Tensor) -> Tensor:
        """The tensor at every step, in order."""
        stack = self._stacker.stack(tensor)
        return stack.pipe("flip", 0) if self._backward else stack

    def can_stack(self, tensor: Tensor) -> bool:
        """Whether a tensor can be computed for all steps at once."""
        if tensor in self._stateful:
            return False
        try:
            self._stacker.stack(tensor)
        except Mistake:
            return False
        return True

    def call_cell(self, shown: Sequence[Tensor], title: str) -> list[Tensor]:
        """Calls the cell, and gives the final states. The stacker gets the stacks of the `shown` tensors."""
        builder, count, batch = self._step.builder, self._step.count, self._batch
        parts = self._parts(shown)
        cell = written_cell(self._cell, parts)
        steps = maximum(count, 1) if _may_be_none(builder, count) else count  # a cell takes at least one
        given = {own: pad(each, [(0, steps - count), *[(0, 0)] * own.rank]) for each, own in self._sequences.items()}
        given |= {own: each for each, own in (*self._shared.items(), *self._weights.items())}
        keywords: dict[str, Size | Tensor] = {} if self._sequences else {"steps": steps}
        keywords |= {"reverse": True} if self._backward else {}
        starts = [(name, each.initial) for name, each in zip(cell.states, self._states)]
        # With no sequence, only a state can tell the batch.
        starts = [each for each in starts if initial_state(each[1])] or ([] if self._sequences else starts[:1])
        keywords |= {name: unsqueeze(batch.leading(initial), 0) for name, initial in starts}
        weights = {"weight": {f"{name}_l0": given[own] for name, own in cell.weights.items()}} if cell.weights else {}
        call = Statement("step", replace_leaves(cell.arguments, Tensor, given.__getitem__), keywords, weights, title)
        types = [TensorType(each.dtype, (steps, *each.shape)) for each in parts.results]
        types += [TensorType(each.dtype, (1, *each.shape)) for each in parts.states]
        callees = [each.operation for each in self._cell.statements]
        results = builder.scan(call, cell.text, types, callees, self._recurrent)
        for tensor, sequence in zip(shown, results):
            self._stacker.stacks[tensor] = batch.restored(cut(sequence, 0, None, count), tensor.shape, 1)
        finals = (each.pipe("squeeze", 0) for each in results[len(parts.results) :])
        lasts = [batch.restored(final, each.before.shape) for final, each in zip(finals, self._states)]
        if steps == count:
            return lasts
        ran = builder.sizes(count).pipe("gt", 0)
        return [ran.pipe("where", last, each.initial) for last, each in zip(lasts, self._states)]

    def _parts(self, shown: Sequence[Tensor]) -> CellParts:
        """Adds the cell's statements, between those that move the batch of what it takes and of what it gives."""
        cell, batch = self._cell, self._batch
        types = [batch.leading(each.before).value.type for each in self._states]
        befores = [replace(cell.variable(type), label=each.before.label) for type, each in zip(types, self._states)]
        self._inner |= {each.before: batch.entered(own, each.before.shape) for each, own in zip(self._states, befores)}
        ends = [*(each.after for each in self._states), *shown]
        for statement in needed(self._body, ends, self._is_inside):
            self._inner |= zip(statement.results, self._translated(statement))
        moved = [batch.leading(self._read(each)) for each in ends]
        results = [*map(cell.unpinned, moved[len(befores) :] or moved[:1])]
        sequences = sorted(self._sequences.values(), key=lambda each: not each.dtype.is_float)
        return CellParts(
            sequences, [*self._shared.values()], [*self._weights.values()], dict(zip(befores, moved)), results
        )

    def _is_inside(self, statement: Statement) -> bool:
        """Whether a statement belongs in the cell. The compiler hoists those that read no state, if they have rows.

        One that brings in a dynamic size would keep the cell from being resident.
        """
        if statement.results[0] not in self._stepwise:
            return False
        has_rows = self._batch.suits(statement, self._stepwise)
        sizes = {*symbols_in(tuple(each.shape for each in statement.operands))}
        is_plain = has_rows and sizes <= self._batch.symbols and not self._has_index(statement)
        return is_plain or not self.can_stack(statement.results[0])

    def _translated(self, statement: Statement) -> list[Tensor]:
        """Adds a statement of the step to the cell, and gives its results there."""
        name, operation, results = statement.operation, OPERATIONS.get(statement.operation), statement.results
        if name == "select" and self._has_index(statement):
            return [self._selected(**named(statement))]
        if self._has_index(statement):
            if statement.results[0] not in self._stateful:
                self._stacker.stack(statement.results[0])  # which says why not
            raise refusal(f"`{name}` is applied to a state, and depends on the number of the step")
        is_allowed = not (operation and operation.in_cell is CellUse.NEVER) and not statement.keywords.get("lengths")
        expect(is_allowed, f"a cell cannot apply `{name}` to what it carries from step to step")
        if name in RESHAPES:  # it may undo a move of the batch
            return [reshape(self._read(statement.arguments[0]), self._batch.inner(results[0].shape))]
        if operation and operation.in_cell is CellUse.NEEDS_AXIS:
            statement = with_arguments(statement, dim=named(statement)["dim"])
        statement = self._batch.within(statement)
        read = functools.partial(self._broadcast, statement.operands, results[0]) if name in FORMULAS else self._read
        arguments, keywords = replace_leaves((statement.arguments, (*statement.spelt_out.items(),)), Tensor, read)
        types = [TensorType(each.dtype, self._batch.inner(each.shape)) for each in results]
        return self._cell.adopt(Statement(name, arguments, dict(keywords)), types)

    def _selected(self, input: Tensor, dim: int, index: Size) -> Tensor:
        """Adds a `select` whose index moves with the step. The cell is given that index as a sequence."""
        self._stepwise.add(place := self._step.builder.full((1,), index, DType.I64))
        return squeeze(self._read(input).pipe("index_select", dim, self._read(place)), [dim % input.rank])

    def _broadcast(self, operands: Sequence[Tensor], result: Tensor, tensor: Tensor) -> Tensor:
        """An operand of a pointwise statement. One that is the same in all rows, as a step's number is, gets rows."""
        shape = (*[1] * (result.rank - tensor.rank), *tensor.shape)
        axis = self._batch.axis(result.shape)
        if tensor in self._inner or tensor not in self._stepwise or axis is None or shape[axis] != 1:
            return self._read(tensor)
        stack = self._stacker.aligned(tensor, result.rank, operands)
        return self._frame(stack.pipe("expand", (self._step.count, *with_item(shape, axis, result.shape[axis]))))

    def _read(self, tensor: Tensor) -> Tensor:
        """A tensor of the step, in the cell. One that the cell does not compute is given to it."""
        if tensor in self._inner:
            return self._inner[tensor]
        if tensor in self._stepwise:
            return self._frame(self._stacker.stack(tensor))
        if not (tensor.varies or tensor.pinned):
            own = self._given(self._weights, tensor, tensor.shape)
            own.label = tensor.label
            return own
        if not self._batch.has_rows(tensor):
            return self._given(self._shared, tensor, tensor.shape)
        rows = self._batch.leading(tensor)
        return self._batch.entered(self._given(self._shared, rows, rows.shape), tensor.shape)

    def _frame(self, stack: Tensor) -> Tensor:
        """One step of a stack, in the cell."""
        sequence = self._batch.leading(stack, 1)
        return self._batch.entered(self._given(self._sequences, sequence, sequence.shape[1:]), stack.shape[1:])

    def _given(self, known: dict[Tensor, Tensor], tensor: Tensor, shape: Shape) -> Tensor:
        if tensor not in known:
            known[tensor] = self._cell.variable(TensorType(tensor.dtype, shape))
        return known[tensor]

    def _has_index(self, statement: Statement) -> bool:
        return self._step.index in symbols_in((statement.arguments, *statement.keywords.values()))


def needed(
    statements: Sequence[Statement], wanted: Iterable[Tensor], follows: Callable[[Statement], bool] = bool
) -> list[Statement]:
    """Those of the statements that the `wanted` tensors depend on, in order, as far back as it `follows` them."""
    tensors, found = set(wanted), []
    for statement in reversed(statements):
        if not tensors.isdisjoint(statement.results) and follows(statement):
            tensors.update(statement.operands)
            found.append(statement)
    return found[::-1]


def _may_be_none(builder: ProgramBuilder, count: Size) -> bool:
    """Whether a loop may take no step though no input is empty, as one from the second frame on may."""
    if_filled = substitute(count, {name: symbol(name) + 1 for name in symbols(count) - {*builder.flags.values()}})
    return not (nonnegative(if_filled - 1) or builder.is_nonnegative(count - 1))


def _require_throughout(step: Step) -> None:
    """Requires the conditions of a step at every step. Of one that depends on the step, the first or the last decides.

    An equation can only follow from the inequalities.
    """
    builder, conditions, index, count = step.builder, step.conditions, step.index, step.count
    facts = [each.slack for each in conditions if not each.exact]

    def is_proved(size: Size) -> bool:
        return builder.is_nonnegative(size) or any(nonnegative(size - fact) for fact in facts)

    for each in conditions:
        slack = resolve(each.slack, is_proved if each.exact else builder.is_nonnegative)
        if index in symbols(slack):
            if each.exact or not (rises(slack, index) or rises(-slack, index)):
                raise refusal(f"it cannot be known for all steps at once that this holds: {each.message}")
            slack = substitute(slack, {index: 0 if rises(slack, index) else count - 1})
            slack = 0 if nonnegative(slack - count + 1) else slack  # it holds if there is any step
        builder.require_all([replace(each, slack=slack)])
