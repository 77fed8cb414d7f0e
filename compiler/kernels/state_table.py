"""The kernels that move the rows of a pool's push: in from its state table and the caller's arrays, and out again.

They find all of those through the program's one input, the control block. So one CUDA graph serves any rows, any table
and any arrays. The block starts with 64-bit words: the number of real rows, the table's address, and the address and
the shape of each chunk and each result. Then come the `Rows`, field by field, as 32-bit words.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from cgraph.compiler.ir.rows import ROWS, PoolGraph, Rows
from cgraph.compiler.ir.sizes import Size, ceil_div, fixed, product
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import Array, DType, TensorType
from cgraph.compiler.kernels.loops import Job, filling, lane_axes_of
from cgraph.compiler.kernels.views import ALIGNMENT, View, allocate
from cgraph.compiler.kernels.writer import Index, Writer, pack_of


def state_offsets(states: Sequence[TensorType]) -> list[int]:
    """Where each of a stream's states starts within its place in the table, and last the size of a place, in bytes."""
    sizes = (ceil_div(fixed(product(each.shape)) * each.dtype.bytes, ALIGNMENT) * ALIGNMENT for each in states)
    return [*itertools.accumulate(sizes, initial=0)]


def control_block(rows: Rows, size: int, table: int, arrays: Sequence[tuple[int, Sequence[int]]]) -> Array:
    """The control block for a launch of `size` rows. Those that are spare repeat the last, and store nothing.

    `arrays` has the address and the shape of each chunk, and then of each result.
    """
    count = len(rows.order)
    words = [count, table, *[word for address, shape in arrays for word in (address, *shape)]]
    block = np.empty(2 * len(words) + len(rows) * size, np.int32)
    block[: 2 * len(words)].view(np.int64)[:] = words
    fields = block[2 * len(words) :].reshape(len(rows), size)
    for field, given in zip(fields, rows):
        field[:count] = given
    fields[:, count:] = fields[:, count - 1 : count]
    return block


class Mover:
    """Writes the jobs that fill a pool graph's inputs, and that store its outputs.

    states: the type of each of one stream's states, as the table has them.
    """

    def __init__(self, pool_graph: PoolGraph, states: Sequence[TensorType]) -> None:
        self._axes, self._states, self._offsets = pool_graph, states, state_offsets(states)
        chunks = [*pool_graph.graph.inputs.values()][: len(pool_graph.chunks)]
        results = [*pool_graph.graph.outputs.values()][: len(pool_graph.results)]
        *self._firsts, words = itertools.accumulate((1 + each.rank for each in (*chunks, *results)), initial=2)
        self.control = allocate(DType.I32, (2 * words + len(Rows._fields) * ROWS,))
        self._fields = View(self.control.buffer, (len(Rows._fields), ROWS), (ROWS, 1), 2 * words)

    @property
    def positions(self) -> View:
        """The graph's input of each row's index and end."""
        return View(self.control.buffer, (ROWS, 2, 1), (1, ROWS, 0), self._fields.offset + 3 * ROWS)

    def gathering(self, chunks: Sequence[View], states: Sequence[View]) -> Iterator[Job]:
        for first, view, axis in zip(self._firsts, chunks, self._axes.chunks):
            yield self._load_chunk(first, view, axis)
        for number, (view, axis) in enumerate(zip(states, self._axes.states)):
            yield self._load_state(number, view, axis)

    def scattering(self, results: Sequence[View], states: Sequence[View]) -> Iterator[Job]:
        for first, view, axis in zip(self._firsts[len(self._axes.chunks) :], results, self._axes.results.values()):
            yield self._store_result(first, view, axis)
        for number, (view, axis) in enumerate(zip(states, self._axes.states)):
            yield self._store_state(number, view, axis)

    def _load_chunk(self, first: int, view: View, axis: int) -> Job:
        def element(writer: Writer, index: Index) -> str:
            return writer.variable(view.dtype, f"*{self._in_array(writer, first, view, index, axis)}")

        return filling(view, element, ())

    def _store_result(self, first: int, view: View, axis: int) -> Job:
        def store(writer: Writer, index: Index) -> None:
            limits = (self._word(writer, 0 if k == axis else first + 1 + k) for k in range(view.rank))
            with writer.block(f"if ({' && '.join(map('{} < {}'.format, index, limits))})"):
                value = pack_of(writer.load(view, index))
                writer.line(f"store({self._in_array(writer, first, view, index, axis)}, {value});")

        return Job(allocate(view.dtype, view.shape), store, ())

    def _load_state(self, number: int, view: View, axis: int) -> Job:
        def element(writer: Writer, index: Index) -> str:
            address, offset = self._in_table(writer, "source", number, view, index, axis)
            # At the flush of a short stream, a state that it has not used yet may have another shape.
            value = writer.variable(view.dtype, "0")
            with writer.block(f"if ({offset} < {writer.size(product(self._states[number].shape))})"):
                writer.line(f"{pack_of(value)} = load<{view.dtype.compute_type.c_type}, LANES>({address});")
            return value

        return filling(view, element, [view.rank - 1] if axis != view.rank - 1 else ())

    def _store_state(self, number: int, view: View, axis: int) -> Job:
        def store(writer: Writer, index: Index) -> None:
            with writer.block(f"if ({index[axis]} < {self._word(writer, 0)})"):
                address, _ = self._in_table(writer, "target", number, view, index, axis)
                writer.line(f"store({address}, {pack_of(writer.load(view, index))});")

        last = view.rank - 1
        return Job(
            allocate(view.dtype, view.shape), store, [last] if last != axis and last in lane_axes_of(view) else ()
        )

    def _in_array(self, writer: Writer, first: int, view: View, index: Index, axis: int) -> str:
        """The address of an element in one of the caller's arrays, whose words start at `first`."""
        offset = "0"
        for k, position in enumerate(with_item((*index,), axis, self._field(writer, "order", index[axis]))):
            offset = f"({offset}) * {self._word(writer, first + 1 + k)} + {position}"
        return f"(reinterpret_cast<{view.dtype.c_type}*>({self._word(writer, first)}) + {offset})"

    def _in_table(self, writer: Writer, side: str, number: int, view: View, index: Index, axis: int) -> tuple[str, str]:
        """The address of an element of a state, at a row's source or target, and its offset within that state."""
        shape = with_item(view.shape, axis, 1)
        strides: list[Size] = [product(shape[k + 1 :]) for k in range(view.rank)]
        offset = " + ".join(f"{i} * {writer.size(s)}" for i, s, size in zip(index, strides, shape) if size != 1)
        offset, place = writer.index(offset or "0"), self._field(writer, side, index[axis])
        start = f"{self._word(writer, 1)} + int64({place}) * {self._offsets[-1]} + {self._offsets[number]}"
        return f"reinterpret_cast<{view.dtype.c_type}*>({start}) + {offset}", offset

    def _word(self, writer: Writer, number: int) -> str:
        return f"reinterpret_cast<const int64*>({writer.address(self.control, ['0'])})[{number}]"

    def _field(self, writer: Writer, name: str, row: str) -> str:
        return writer.integer(self._fields, [str(Rows._fields.index(name)), row])
