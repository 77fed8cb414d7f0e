"""Writes a loop as a cell, given the statements of one step.

The cell holds what the next step's states are computed from. `stacking.py` does the rest before it or after it. A cell
sees every tensor as a matrix: the leading axes are its rows, the same throughout, and the others its features.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from cgraph.compiler.importers.builder import ProgramBuilder, Statement, Tensor, Weights
from cgraph.compiler.importers.layers import initial_state
from cgraph.compiler.importers.moves import cat, cut, pad, reshape, split
from cgraph.compiler.importers.refusals import expect, refusal
from cgraph.compiler.importers.stacking import RESHAPES, Stacker, named, slope, with_arguments
from cgraph.compiler.importers.writing import written_cell
from cgraph.compiler.ir.sizes import (
    Shape,
    Size,
    fixed,
    maximum,
    nonnegative,
    product,
    substitute,
    symbol,
    symbols,
)
from cgraph.compiler.ir.trees import replace_leaves, symbols_in, with_dims
from cgraph.compiler.ir.types import TensorType
from cgraph.compiler.library import OPERATIONS
from cgraph.compiler.ops.pointwise import FORMULAS
from cgraph.grammar.diagnostics import Mistake

_CUTS = ("slice", "select", "chunk", "split")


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
    outputs: the tensors that are wanted at every step.
    unread: tensors that stand for what the step may measure, but not read.
    """

    builder: ProgramBuilder
    start: int
    index: str
    count: Size
    carried: Sequence[Carried]
    outputs: Sequence[Tensor]
    unread: Sequence[Tensor] = ()


def run_steps(step: Step, title: str) -> tuple[list[Tensor], list[Tensor]]:
    """Adds the whole loop. Gives the last value of each carried tensor, and the stack of each output.

    It raises a refusal, which says why, if the step cannot be a cell.
    """
    builder = step.builder
    carried = [replace(each, after=builder.computed(each.after)) for each in step.carried]
    outputs = [builder.computed(each) for each in step.outputs]
    body = _needed([*_past_joins(builder.statements[step.start :])], [*(each.after for each in carried), *outputs])
    read = {operand for statement in body for operand in statement.operands}.union(outputs, (c.after for c in carried))
    expect(read.isdisjoint(step.unread), "it reads what earlier steps have collected")
    states = [each for each in carried if each.before in read or _can_be_state(each)]
    stateful, stepwise = {each.before for each in states}, {each.before for each in states}
    for statement in body:
        if not stateful.isdisjoint(statement.operands):
            stateful.update(statement.results)
        mentions = step.index in symbols_in((statement.arguments, *statement.keywords.values()))
        if mentions or not stepwise.isdisjoint(statement.operands):
            stepwise.update(statement.results)
    changes_shape = any(step.index in symbols_in(each.shape) for each in read)
    expect(not changes_shape, "a shape in its body changes from step to step")
    stacker, finals = Stacker(builder, step.index, step.count, stepwise), {}
    if states:
        cell = _CellWriter(step, states, stacker, stepwise)
        for statement in _needed(body, [each.after for each in states]):
            cell.add(statement, is_needed=statement.results[0] in stateful)
        kept = {each for each in stateful if each in cell.inner}
        wanted = [*outputs, *(each.after for each in carried if each not in states)]
        later = _needed([each for each in body if each.results[0] not in kept], wanted)
        shown = [each for each in (*wanted, *(t for statement in later for t in statement.operands)) if each in kept]
        finals = dict(zip(states, cell.call([*dict.fromkeys(shown)], title)))
    lasts = [finals.get(each) or stacker.stack(each.after).pipe("select", 0, -1) for each in carried]
    return lasts, [*map(stacker.stack, outputs)]


def _can_be_state(carried: Carried) -> bool:
    """Whether a tensor that no step reads is best kept as a state, since it is still there after no step at all."""
    return carried.before.dtype.is_float and carried.before.value.type == carried.after.value.type


def _past_joins(statements: Iterable[Statement]) -> Iterator[Statement]:
    """The statements, with each cut that only takes a `cat` or a `stack` apart again replaced by reshapes."""
    for statement in statements:
        pieces = _joined_pieces(statement)
        for result, piece in zip(statement.results, pieces):
            result.statement = Statement("reshape", (piece, result.shape), {}, results=[result])
            yield result.statement
        if not pieces:
            yield statement


def _joined_pieces(statement: Statement) -> list[Tensor]:
    """The tensors that a cut along the first axis gives back, if its operand was joined from one for each index."""
    if statement.operation not in _CUTS or not (join := statement.arguments[0].statement):
        return []
    whole, given = statement.arguments[0], named(statement)
    if join.operation not in ("cat", "stack") or any(each["dim"] % whole.rank for each in (given, named(join))):
        return []
    pieces = join.arguments[0]
    if any(product(each.shape) * len(pieces) != product(whole.shape) for each in (*pieces, *statement.results)):
        return []
    first = given.get("index", given.get("start")) or 0
    is_known = isinstance(first, int) and whole.shape[0] == len(pieces) and abs(first) <= len(pieces)
    return list(pieces[first:][: len(statement.results)]) if is_known else []


def _needed(statements: Sequence[Statement], wanted: Iterable[Tensor]) -> list[Statement]:
    """Those of the statements that the `wanted` tensors depend on, in order."""
    tensors, found = set(wanted), []
    for statement in reversed(statements):
        if not tensors.isdisjoint(statement.results):
            tensors.update(statement.operands)
            found.append(statement)
    return found[::-1]


class _CellWriter:
    """Translates statements into those of a cell, and then calls it.

    inner: the matrix in the cell for each of the step's tensors that it has.
    """

    def __init__(self, step: Step, states: Sequence[Carried], stacker: Stacker, stepwise: set[Tensor]) -> None:
        self._step, self._states, self._stacker, self._stepwise = step, states, stacker, stepwise
        self._cell = ProgramBuilder(step.builder.budget)
        self._parameters: dict[Tensor, Tensor] = {}  # the cell's own for each of the caller's tensors
        self._dtype = states[0].before.dtype
        shape = max((each.before.shape for each in states), key=len)
        self._rows = product(shape[:-1] if shape and isinstance(shape[-1], int) else shape)
        self._equal = _equations(step.builder)
        self.inner: dict[Tensor, Tensor] = {}
        for before, after in ((each.before, each.after) for each in states):
            complaint = f"it carries {before} from step to step, and a cell's states are floats of one type"
            expect(before.dtype == self._dtype and self._dtype.is_float, complaint)
            fits = with_dims(before.value.type, self._equal) == with_dims(after.value.type, self._equal)
            expect(fits, f"a step turns {before} into {after}")
            self.inner[before] = self._cell.input(self._cell.names.fresh("h"), self._matrix_type(before))

    def add(self, statement: Statement, is_needed: bool) -> None:
        """Puts a statement in the cell. One that reads no state need not be, and is only if it follows a product."""
        if is_needed:
            self._add(statement)
        elif statement.results[0] in self._stepwise and (
            statement.operation == "linear" or any(each in self.inner for each in statement.operands)
        ):
            with suppress(Mistake):
                self._add(statement)

    def call(self, shown: Sequence[Tensor], title: str) -> list[Tensor]:
        """Calls the cell, and gives the final states. The stacker gets the stacks of the `shown` tensors."""
        builder, count, rows = self._step.builder, self._step.count, self._rows
        afters = {self.inner[each.before]: self._matrix(each.after) for each in self._states}
        expect(all(each.dtype == self._dtype for each in shown), "its body gives tensors of several element types")
        result = cat([self.inner[each] for each in shown], 1) if shown else next(iter(afters.values()))
        sequences = [own for given, own in self._parameters.items() if given.rank == 3 and own.dtype == self._dtype]
        first = sequences[0] if sequences else self._parameter(builder.full((count, rows, 1), 0, self._dtype))
        text, parameters, arrays = written_cell(self._cell, first, afters, result)
        given = {own: tensor for tensor, own in self._parameters.items()}
        weights = {f"{name}_l0": builder.constant(array, self._dtype) for name, array in arrays.items()}
        types = [TensorType(self._dtype, (1, *state.shape)) for state in afters]
        names = (name for name, each in self._cell.inputs.items() if each in afters)
        initial = zip(names, (initial_state(each.initial) for each in self._states), types)
        keywords = {name: reshape(each, type.shape) for name, each, type in initial if each}
        steps = maximum(count, 1) if _may_be_none(builder, count) else count  # a cell takes at least one
        margins = [(0, steps - count), (0, 0), (0, 0)]
        arguments = tuple(pad(given[own], margins) if given[own].rank == 3 else given[own] for own in parameters)
        statement = Statement("step", arguments, keywords, {"weight": weights}, title)
        sequence, *finals = builder.scan(statement, text, [TensorType(self._dtype, (steps, *result.shape)), *types])
        finals = [reshape(final, each.before.shape) for final, each in zip(finals, self._states)]
        if steps != count:
            sequence, ran = cut(sequence, 0, None, count), builder.sizes(count).pipe("gt", 0)
            finals = [ran.pipe("where", final, each.initial) for final, each in zip(finals, self._states)]
        pieces = split(sequence, 2, [self.inner[each].shape[1] for each in shown]) if len(shown) > 1 else [sequence]
        self._stacker.stacks |= {each: reshape(piece, (count, *each.shape)) for each, piece in zip(shown, pieces)}
        return finals

    def _add(self, statement: Statement) -> None:
        results = self._translated(statement)
        for old, new in zip(statement.results, results, strict=True):
            expect(new.shape == self._matrix_type(old).shape, f"`{statement.operation}` does not work on features")
        self.inner |= zip(statement.results, results)

    def _translated(self, statement: Statement) -> list[Tensor]:
        """A statement's results in the cell."""
        name, first, result = statement.operation, statement.arguments[0], statement.results[0]
        expect(name in OPERATIONS, "its body has a recurrent layer")
        given, cell = named(statement), self._cell
        if symbols_in((*given.values(),)) and name not in RESHAPES:
            raise refusal(f"`{name}` is applied to a state, with a size that is not fixed")
        if name in FORMULAS or name == "cast":
            tensors = {key: each for key, each in given.items() if isinstance(each, Tensor)}
            changes = {key: self._broadcast(each, result.shape) for key, each in tensors.items()}
            return cell.results(with_arguments(statement, **changes))
        takes_all = name in _CUTS and [product(each.shape) for each in statement.results] == [product(first.shape)]
        if name in RESHAPES or takes_all or (name == "permute" and _keeps_order(first.shape, given["dims"])):
            return [self._matrix(first)]
        if name in ("cat", "stack"):
            self._features_after(name, result, given["dim"])
            return [cell.call("cat", tuple(map(self._matrix, first)), dim=-1)]
        if name in _CUTS and given.get("step", 1) == 1:
            return self._pieces(statement, self._features_after(name, first, given["dim"]))
        if name in ("sum", "mean") and first.dtype == self._dtype:
            return [self._summed(name, first, result, given["dim"])]
        others = statement.operands[1:]
        by_matrix = name == "linear" or (name == "matmul" and others[0].rank == 2)
        if (by_matrix or name == "layer_norm") and self._stepwise.isdisjoint(others):
            self._features_after(name, first, -1)
            changes = {"input": self._matrix(first)} | {key: self._shared(others[0]) for key in {"other"} & {*given}}
            weights: Weights = {key: replace_leaves(t, Tensor, self._shared) for key, t in statement.weights.items()}
            title = statement.title.rpartition(".")[2]
            return cell.results(replace(with_arguments(statement, **changes), weights=weights, title=title))
        raise refusal(f"a cell cannot apply `{name}` to what it carries from step to step")

    def _summed(self, name: str, tensor: Tensor, result: Tensor, dim: int | Sequence[int] | None) -> Tensor:
        """Translates a sum or a mean of all the features, as in a norm that is spelt out, into a product."""
        axes = range(tensor.rank) if dim is None else [dim] if isinstance(dim, int) else dim
        self._features_after(name, tensor, min(axis % tensor.rank for axis in axes))
        expect(self._matrix_type(result).shape[1] == 1, f"`{name}` leaves out some of the features of {tensor}")
        matrix = self._matrix(tensor)
        width = fixed(matrix.shape[1])
        weight = self._cell.constant(np.full((1, width), 1 / width if name == "mean" else 1), self._dtype)
        return self._cell.layer("linear", name, {"weight": weight, "bias": None}, matrix, 1)[0]

    def _pieces(self, statement: Statement, inner: int) -> list[Tensor]:
        """Translates a cut along the outermost axis of the features, each index of which has `inner` of them."""
        given, whole = named(statement), statement.arguments[0]
        matrix, size = self._matrix(whole), fixed(whole.shape[given["dim"]])
        widths = [self._matrix_type(each).shape[1] for each in statement.results]
        if statement.operation in ("chunk", "split"):
            return split(matrix, -1, widths)
        start = given["index"] % size if "index" in given else slice(given["start"], None).indices(size)[0]
        return [cut(matrix, -1, start * inner, start * inner + widths[0])]

    def _features_after(self, name: str, tensor: Tensor, axis: int) -> int:
        """How many elements each index of an axis has. The axis must be the outermost of the features."""
        before, after = tensor.shape[: axis % tensor.rank], tensor.shape[axis % tensor.rank :]
        is_outermost = product(after) == self._matrix_type(tensor).shape[1]
        expect(is_outermost, f"`{name}` works on axis {len(before)} of {tensor}, and a cell only on its features")
        return fixed(product(after[1:]))

    def _row_axes(self, shape: Shape) -> int:
        """How many leading axes of a shape make the rows."""
        least = max((axis + 1 for axis, size in enumerate(shape) if not isinstance(size, int)), default=0)
        for count in range(least, len(shape) + 1):
            if substitute(product(shape[:count]) - self._rows, self._equal) == 0:
                return count
        raise refusal(f"its body has a tensor of the shape {list(shape)}, and its states have {self._rows} rows")

    def _matrix_type(self, tensor: Tensor) -> TensorType:
        width = product(tensor.shape[self._row_axes(tensor.shape) :])
        expect(width, f"its body has the empty tensor {tensor}")
        return TensorType(tensor.dtype, (self._rows, width))

    def _matrix(self, tensor: Tensor) -> Tensor:
        """A tensor of the step as the cell has it, with all its rows."""
        if tensor in self.inner:
            return self.inner[tensor]
        shape = self._matrix_type(tensor).shape
        if tensor not in self._stepwise:
            return self._parameter(reshape(tensor, shape))
        return self._parameter(reshape(self._stacker.stack(tensor), (self._step.count, *shape)))

    def _broadcast(self, tensor: Tensor, shape: Shape) -> Tensor:
        """An operand of a pointwise operation that gives `shape`. A cell can broadcast a row or a column."""
        count, own = self._row_axes(shape), (*[1] * (len(shape) - tensor.rank), *tensor.shape)
        features = own[count:] if product(own[count:]) == 1 else shape[count:]
        if tensor in self.inner:
            fits = self.inner[tensor].shape[1] == product(own[count:]) == product(features)
            expect(fits, f"it broadcasts {tensor} to {list(shape)}, which a cell cannot")
            return self.inner[tensor]
        if tensor in self._stepwise:
            steps = self._step.count
            stack = self._stacker.aligned(tensor, len(shape)).pipe("expand", (steps, *shape[:count], *features))
            return self._parameter(reshape(stack, (steps, self._rows, product(features))))
        if product(own[:count]) == 1:
            row = reshape(tensor, own[count:]).pipe("expand", features)
            return self._shared(reshape(row, (product(features),)) if tensor.rank else tensor)
        whole = tensor.pipe("expand", (*shape[:count], *features))
        return self._shared(reshape(whole, (self._rows, product(features))))

    def _shared(self, tensor: Tensor) -> Tensor:
        """A tensor that is the same at every step: as the cell's own weight if it can be, or else as a parameter."""
        if tensor.numbers is None or tensor.dtype != self._dtype:
            return self._parameter(tensor)
        return self._cell.constant(tensor.numbers, tensor.dtype, tensor.label.rpartition(".")[2])

    def _parameter(self, tensor: Tensor) -> Tensor:
        """The cell's parameter for a tensor of the caller. One of rank 3 is a sequence."""
        if tensor not in self._parameters:
            name = self._cell.names.fresh("x" if tensor.rank == 3 else "shared")
            self._parameters[tensor] = self._cell.input(name, TensorType(tensor.dtype, tensor.shape[-2:]))
        return self._parameters[tensor]


def _may_be_none(builder: ProgramBuilder, count: Size) -> bool:
    """Whether a loop may take no step though no input is empty, as one from the second frame on may."""
    if_filled = substitute(count, {name: symbol(name) + 1 for name in symbols(count) - {*builder.flags.values()}})
    return not (nonnegative(if_filled - 1) or builder.is_nonnegative(count - 1))


def _keeps_order(shape: Shape, dims: Sequence[int]) -> bool:
    """Whether a permutation moves only axes of size 1."""
    moved = [dim for dim in dims if shape[dim] != 1]
    return moved == sorted(moved)


def _equations(builder: ProgramBuilder) -> dict[str, Size]:
    """What the conditions say that some dimensions equal, in terms of the others. Exporters name one batch twice."""
    equal: dict[str, Size] = {}
    for slack in (slack for slack, exact in builder.conditions if exact):
        slack = substitute(slack, equal)
        for name in sorted(symbols(slack)):
            if (sign := slope(slack, name)) in (1, -1) and sign:
                solved = {name: symbol(name) - slack * sign}
                equal = {other: substitute(size, solved) for other, size in equal.items()} | solved
                break
    return equal
