"""Rewrites a cell so that all that depends on a state is `[batch, width]`, as a resident kernel needs it.

A row's elements are numbered in row-major order, and each value is asked for some of them: its picks. A move only
changes the picks, which NumPy works out. They then choose the rows of a product's matrix.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.graph import Builder, Graph, Input, Node, Value
from cgraph.compiler.ir.sizes import Size, all_fixed, fixed
from cgraph.compiler.ir.traits import Elementwise, Move
from cgraph.compiler.ir.trees import replace_leaves
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.compiler.kernels.resident.shape import NotResident
from cgraph.compiler.ops.dense import Linear, Matmul
from cgraph.compiler.ops.filling import Expand
from cgraph.compiler.ops.indexing import TakeAlongDim
from cgraph.compiler.ops.normalization import LayerNorm
from cgraph.compiler.ops.pointwise import apply
from cgraph.compiler.ops.reduction import Reduction, Softmax
from cgraph.compiler.ops.shape import Cat, Reshape, Slice, permuted, reshaped
from cgraph.compiler.recurrence.hoisting import cuts_features, hoistable
from cgraph.compiler.recurrence.rows import row_axes, sizes_beside_batch, with_batch
from cgraph.compiler.recurrence.unit_ops import BlockLinear, not_resident

_MAX_RUNS, _MAX_WIDTH = 64, 1 << 20
_DEPTH_STEP, _BLOCK_STEP = 32, 8  # what a block's sizes have to be multiples of, for a warp to stay within one


def flattened(cell: Cell) -> Cell:
    """The same cell with flat states and outputs. Raises `NotResident` if it has more than such a kernel can do."""
    if cell.dimensions and sizes_beside_batch(cell):
        raise NotResident("a size within its step is not fixed")
    stepwise = cell.stepwise()
    recurrent = stepwise.difference(hoistable(cell))
    ends = (*cell.results, *(state.before for state in cell.states))
    if all(is_flat(value, cell.batch) for value in ends) and all(
        _is_plain(node, stepwise, cell.batch) for node in cell.nodes() if node in recurrent
    ):
        return cell
    return _Flattener(cell.pruned()).run()


def is_flat(value: Value, batch: Size) -> bool:
    """Whether a value is `[batch, width]`, with a fixed width."""
    return value.rank == 2 and value.shape[0] == batch and isinstance(value.shape[1], int) and value.shape[1] > 0


def _is_plain(node: Node, stepwise: set[Node], batch: Size) -> bool:
    """Whether a node is one that the splitter takes as it is."""
    op, varying = node.op, [value for value in node.op.operands if value.node in stepwise]
    if not all(is_flat(value, batch) for value in (*node.results, *varying)):
        return False
    return (
        isinstance(op, Input | Elementwise) or cuts_features(op) or (isinstance(op, Linear) and varying == [op.input])
    )


class _Flattener:
    """Builds the new graph on demand. `_whole` has the copy of each value that reads no state, as it was."""

    def __init__(self, cell: Cell) -> None:
        if (axes := row_axes(cell)) is None:
            raise NotResident("the rows of its batch are not independent")
        self._cell, self._axes, self._graph = cell, axes, Graph(cell.graph.name)
        self._stepwise, self._stateful = cell.stepwise(), cell.stateful()
        self._row = dict(zip(cell.graph, with_batch(cell, 1).pruned().graph, strict=True))
        self._whole: dict[Value, Value] = {}
        self._known: dict[tuple[Value, bytes], Value] = {}

    def run(self) -> Cell:
        cell = self._cell
        for node in cell.graph:
            if node in self._stateful and not 0 < self._width(Value(node)) <= _MAX_WIDTH:
                raise not_resident(node, f"has rows of no or of over {_MAX_WIDTH:,} elements")
            if node not in self._stateful:
                op = replace_leaves(node.op, Value, self._whole.__getitem__)
                self._whole |= zip(node.results, Builder(self._graph, node.span).emit_all(op))
        try:
            states = tuple(
                replace(each, before=self._flat(each.before), after=self._flat(each.after)) for each in cell.states
            )
            outputs = tuple(map(self._flat, cell.outputs))
        except RecursionError:
            raise NotResident("its step has too long a chain of operations") from None
        return replace(cell.moved_to(self._graph, self._whole), states=states, outputs=outputs).pruned()

    def _shape(self, value: Value) -> tuple[int, ...]:
        """The shape that a value has for one row."""
        return all_fixed(self._row[value.node].types[value.index].shape)

    def _width(self, value: Value) -> int:
        return math.prod(self._shape(value))

    def _numbers(self, value: Value) -> Array:
        return np.arange(self._width(value)).reshape(self._shape(value))

    def _flat(self, value: Value, picks: Array | None = None) -> Value:
        """Some elements of each row of a value, or all. It is a vector if the rows are all alike."""
        every = np.arange(self._width(value))
        picks = every if picks is None else picks
        if (key := (value, picks.tobytes())) not in self._known:
            node, builder = value.node, Builder(self._graph, value.node.span)
            is_whole, is_run = np.array_equal(picks, every), len(_runs(picks)) == 1
            passes_on = node in self._stepwise and isinstance(node.op, Elementwise | Linear | Matmul)
            if node in self._stateful and isinstance(node.op, Move):
                self._known[key] = self._moved(builder, node, picks)
            elif is_whole and node not in self._stateful:
                self._known[key] = self._reshaped(builder, value)
            elif is_whole or (passes_on and not is_run):
                self._known[key] = self._computed(builder, node, picks)
            else:
                self._known[key] = self._picked(builder, self._flat(value), -1, picks, node)
        return self._known[key]

    def _reshaped(self, builder: Builder, value: Value) -> Value:
        """All of a value that reads no state."""
        whole, shape = self._whole[value], self._shape(value)
        if (axis := self._axes.get(value)) is None:
            return reshaped(builder, whole, (math.prod(shape),))
        if is_flat(whole, self._cell.batch):
            return whole
        apart = reshaped(builder, whole, (*shape[:axis], self._cell.batch, *shape[axis:]))
        leading = permuted(builder, apart, (axis, *(each for each in range(apart.rank) if each != axis)))
        return reshaped(builder, leading, (self._cell.batch, math.prod(shape)))

    def _picked(self, builder: Builder, value: Value, axis: int, picks: Array, node: Node) -> Value:
        """Some indices of an axis, as slices that are joined."""
        if len(runs := _runs(picks)) > _MAX_RUNS:
            raise not_resident(node, "is shuffled too finely")
        axis %= value.rank
        if runs == [(0, value.shape[axis])]:
            return value
        picked = _joined(builder, [builder.emit(Slice(value, axis, start, stop)) for start, stop in runs], axis)
        # A reshape is hoisted, and so spares the loop cuts that no state needs.
        return picked if len(runs) == 1 or node in self._stateful else builder.emit(Reshape(picked, picked.shape))

    def _moved(self, builder: Builder, node: Node, picks: Array) -> Value:
        op, operands = self._row[node].op, [*dict.fromkeys(node.op.operands)]
        starts = [0, *itertools.accumulate(map(self._width, operands))]
        inner = dict(zip(node.op.operands, op.operands))
        numbers = {inner[value]: self._numbers(value) + start for value, start in zip(operands, starts)}
        sources = np.asarray(op.compute(numbers)).reshape(-1)[picks]
        owners = np.searchsorted(starts, sources, "right") - 1
        if len(edges := np.flatnonzero(np.diff(owners)) + 1) >= _MAX_RUNS:
            raise not_resident(node, "is shuffled too finely")
        pairs = zip(np.split(owners, edges), np.split(sources, edges))
        pieces = (self._flat(operands[owner[0]], own - starts[owner[0]]) for owner, own in pairs)
        return _joined(builder, [self._by_row(builder, piece) for piece in pieces], 1)

    def _by_row(self, builder: Builder, value: Value) -> Value:
        return value if value.rank == 2 else builder.emit(Expand(value, (self._cell.batch, -1)))

    def _computed(self, builder: Builder, node: Node, picks: Array) -> Value:
        """Some elements of a node that does arithmetic. Only a pointwise one or a product is asked for part."""
        op, result = node.op, Value(node)
        varying = [value for value in op.operands if value.node in self._stepwise]
        match op:
            case Input(label):
                return builder.emit(Input(label, TensorType(result.dtype, (self._cell.batch, len(picks)))))
            case Elementwise():
                return builder.emit(
                    replace_leaves(op, Value, functools.partial(self._broadcast, builder, result, picks))
                )
            case Linear() | Matmul() if len(varying) == 1 and varying[0] in op.operands[: 1 + isinstance(op, Matmul)]:
                return self._product(builder, node, varying[0], picks)
            case Reduction(input=input) if input.dtype.is_float and self._width(result) == 1:
                return builder.emit(Reduction(op.kind, self._flat(input), (1,), True))
            case LayerNorm(input=input) if varying == [input] and math.prod(self._shape(input)[: op.first]) == 1:
                flat = replace_leaves(op, Value, self._flat)
                return builder.emit(replace(flat, normalized_shape=(len(picks),)))
            case Softmax(input=input) if self._shape(input)[op.dim] == len(picks):
                return _softmax(builder, self._flat(input), op.log)
            case TakeAlongDim(input=table, indices=indices) if table not in self._axes and self._width(indices) == 1:
                order = (op.dim, *(axis for axis in range(table.rank) if axis != op.dim))
                rows = reshaped(builder, permuted(builder, self._whole[table], order), (op.size, len(picks)))
                return builder.emit(replace(op, input=rows, indices=self._flat(indices), dim=0))
        if node in self._stateful:
            raise not_resident(node, "cannot be done within a resident step")
        return self._picked(builder, self._flat(result), -1, picks, node)

    def _broadcast(self, builder: Builder, result: Value, picks: Array, operand: Value) -> Value:
        """The elements of an operand that go into some of a pointwise result."""
        if self._width(operand) == 1:
            return self._flat(operand)
        if operand.node in self._stateful or self._width(operand) == self._width(result):
            return self._flat(operand, np.broadcast_to(self._numbers(operand), self._shape(result)).reshape(-1)[picks])
        shape = (1,) * (result.rank - operand.rank) + self._shape(operand)
        rows = (self._cell.batch,) if operand in self._axes else ()
        spread = builder.emit(
            Expand(reshaped(builder, self._flat(operand), (*rows, *shape)), (*rows, *self._shape(result)))
        )
        return self._picked(builder, reshaped(builder, spread, (*rows, self._width(result))), -1, picks, operand.node)

    def _product(self, builder: Builder, node: Node, input: Value, picks: Array) -> Value:
        """Some elements of a product by a matrix that is the same for every step and row."""
        op, shape = node.op, self._shape(Value(node))
        weight = op.operands[1] if input == op.operands[0] else op.operands[0]
        if weight in self._axes or (isinstance(op, Linear) and op.bias in self._axes):
            raise not_resident(node, "has weights that differ from row to row")
        # Each factor gets its depth last, and the result's axes before that.
        numbers, matrix = self._numbers(input), self._whole[weight]
        swapped = (*range(weight.rank - 2), weight.rank - 1, weight.rank - 2)
        if isinstance(op, Matmul) and input == op.input:
            matrix = permuted(builder, matrix, swapped)
        is_left = input == op.operands[0]
        numbers = numbers[..., None, :] if is_left else numbers.swapaxes(-1, -2)[..., None, :, :]
        heights, depth = all_fixed(matrix.shape[:-1]), fixed(matrix.shape[-1])
        rows = np.arange(math.prod(heights)).reshape(heights)
        rows = rows[..., None] if not is_left else rows[..., None, :] if isinstance(op, Matmul) else rows
        vectors = np.arange(numbers.size // depth).reshape(numbers.shape[:-1])
        rows, vectors = (np.broadcast_to(each, shape).reshape(-1)[picks] for each in (rows, vectors))
        matrix = reshaped(builder, matrix, (math.prod(heights), depth))

        def operand(own: Sequence[int]) -> Value:
            return self._flat(input, numbers.reshape(-1, depth)[own].reshape(-1))

        product = _in_blocks(builder, operand, self._picked(builder, matrix, 0, rows, node), vectors, node)
        if not (isinstance(op, Linear) and op.bias):
            return product
        return apply(builder, "add", product, self._picked(builder, self._whole[op.bias], 0, rows, node))


def _in_blocks(
    builder: Builder, operand: Callable[[Sequence[int]], Value], matrix: Value, vectors: Array, node: Node
) -> Value:
    """The product in which each row of a matrix multiplies one of an input's `vectors`, which `operand` joins."""
    used, edges = (
        [*dict.fromkeys(vectors.tolist())],
        [0, *(np.flatnonzero(np.diff(vectors)) + 1).tolist(), len(vectors)],
    )
    if len(used) == 1:
        return builder.emit(Linear(operand(used), matrix, None))
    is_regular = np.array_equal(vectors, np.take(used, np.arange(len(vectors)) // edges[1] % len(used)))
    if is_regular and edges[1] % _BLOCK_STEP == 0 and matrix.shape[1] % _DEPTH_STEP == 0:
        return builder.emit(BlockLinear(operand(used), matrix, edges[1]))
    if len(edges) > _MAX_RUNS:
        raise not_resident(node, "has too many blocks")
    pieces = (builder.emit(Slice(matrix, 0, start, stop)) for start, stop in itertools.pairwise(edges))
    return _joined(
        builder, [builder.emit(Linear(operand([vectors[k]]), rows, None)) for k, rows in zip(edges, pieces)], 1
    )


def _softmax(builder: Builder, input: Value, log: bool) -> Value:
    shifted = apply(builder, "sub", input, builder.emit(Reduction("amax", input, (1,), True)))
    powers = apply(builder, "exp", shifted)
    total = builder.emit(Reduction("sum", powers, (1,), True))
    return apply(builder, "sub", shifted, apply(builder, "log", total)) if log else apply(builder, "div", powers, total)


def _runs(picks: Array) -> list[tuple[int, int]]:
    """The start and the stop of each run of neighbouring numbers."""
    edges = np.flatnonzero(np.diff(picks) != 1) + 1
    return [*zip(picks[[0, *edges]].tolist(), (picks[[*(edges - 1), -1]] + 1).tolist())]


def _joined(builder: Builder, pieces: Sequence[Value], axis: int) -> Value:
    return pieces[0] if len(pieces) == 1 else builder.emit(Cat(tuple(pieces), axis))
