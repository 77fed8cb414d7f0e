"""The kernels that move the rows of a pool's push: in from its state table and the caller's arrays, and out again.

They find all of those through the program's one input, the control block. So one CUDA graph serves any rows, any table
and any arrays. The block starts with 64-bit words: the `_HEADER`, and then the address and the shape of each chunk and
each result. Then come the fields of the `Rows`, as vectors of 32-bit words.
"""

import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from cgraph.compiler.ir.rows import FRESH, ROWS, PoolGraph, Rows
from cgraph.compiler.ir.sizes import Size, ceil_div, fixed, product
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import Array, DType, TensorType
from cgraph.compiler.kernels.loops import Job, filling, lane_axes_of
from cgraph.compiler.kernels.views import ALIGNMENT, View, allocate, packed
from cgraph.compiler.kernels.writer import Index, Writer, pack_of

_HEADER = _COUNT, _TABLE, _LENGTH, _IS_LISTED, _IN_F32 = range(5)
"""The number of real rows; the table's address; the length of every row; whether the rows instead have their own
lengths and order; and a bit for each chunk of halves that lies in f32."""
MAX_IN_F32 = 63


class StateLayout:
    """Where each of a stream's states lies within its place in a table, in bytes. `types` are those for one row."""

    def __init__(self, types: Sequence[TensorType]) -> None:
        self.types, self.sizes = types, [fixed(product(each.shape)) * each.dtype.bytes for each in types]
        aligned = (ceil_div(size, ALIGNMENT) * ALIGNMENT for size in self.sizes)
        *self.offsets, self.bytes = itertools.accumulate(aligned, initial=0)

    def packed(self, state: Sequence[Array]) -> Array:
        """The bytes of a place that holds these arrays."""
        return packed(state, self.offsets, self.bytes)


class ControlBlock:
    """The host's copy of a graph's control block, for launches of `size` rows."""

    def __init__(self, pool_graph: PoolGraph, size: int) -> None:
        words = _firsts(pool_graph)[-1]
        self.array = np.zeros(2 * words + len(Rows._fields) * size, np.int32)
        self.address, self._header = self.array.ctypes.data, struct.Struct(f"{words}q")
        self._fields, self._has_counts = [*self.array[2 * words :].reshape(-1, size)], bool(pool_graph.marks)

    def fill(self, rows: Rows, table: int, in_f32: int, arrays: Sequence[int]) -> int:
        """Describes a launch, and gives how many bytes of the block that takes.

        `arrays` has the address and then the shape of each chunk, and of each result.
        """
        (places, starts, lengths, order), count, used = self._fields, len(rows.place), 1
        places[:count] = rows.place
        if self._has_counts:
            starts[:count], used = rows.start, 2
        if is_listed := rows.order is not None or not isinstance(rows.lengths, int):
            lengths[:count], used = rows.lengths, 4
            order[:count] = np.arange(count) if rows.order is None else rows.order
        self._header.pack_into(
            self.array.data, 0, count, table, 0 if is_listed else rows.lengths, is_listed, in_f32, *arrays
        )
        return self._header.size + used * int(places.nbytes)


def _firsts(pool_graph: PoolGraph) -> list[int]:
    """The first word of each chunk and each result in a control block, and last the number of words."""
    chunks = [*pool_graph.graph.inputs.values()][: len(pool_graph.chunks)]
    results = [*pool_graph.graph.outputs.values()][: len(pool_graph.results)]
    return [*itertools.accumulate((1 + each.rank for each in (*chunks, *results)), initial=len(_HEADER))]


class Mover:
    """Writes the jobs that fill a pool graph's inputs, and that store its outputs.

    Spare rows repeat the last real one, and store nothing.

    counts: the last inputs, one after another.
    """

    def __init__(self, pool_graph: PoolGraph, layout: StateLayout) -> None:
        self._graph, self._layout = pool_graph, layout
        *self._firsts, words = _firsts(pool_graph)
        self.control = allocate(DType.I32, (2 * words + len(Rows._fields) * ROWS,))
        self._fields = View(self.control.buffer, (len(Rows._fields), ROWS), (ROWS, 1), 2 * words)
        self.marks = [allocate(value.dtype, value.shape, constant=value) for value in pool_graph.marks]
        self.counts = allocate(DType.I32, (self.marks[0].shape[1] if self.marks else 0, ROWS, 1))

    def gathering(self, chunks: Sequence[View], states: Sequence[View]) -> Iterator[Job]:
        if self.marks:
            yield filling(self.counts, self._count, ())
        for number, (view, axis) in enumerate(zip(chunks, self._graph.chunks)):
            yield self._load_chunk(number, view, axis)
        for number, (view, axis) in enumerate(zip(states, self._graph.states)):
            yield self._load_state(number, view, axis)

    def scattering(self, results: Sequence[View], states: Sequence[View]) -> Iterator[Job]:
        for first, view, number in zip(self._firsts[len(self._graph.chunks) :], results, self._graph.results):
            yield self._store_result(first, view, self._graph.results[number], self._graph.padded.get(number))
        for number, (view, axis) in enumerate(zip(states, self._graph.states)):
            yield self._store_state(number, view, axis)

    def _count(self, writer: Writer, index: Index) -> str:
        (column, row, _), (before, after) = index, self.marks
        end = start = self._field(writer, "start", row)
        if not self._graph.is_ending:
            length = self._listed(writer, "lengths", row, self._word(writer, _LENGTH))
            end = writer.index(f"maximum<Index>({start} - 1, 0) + {length}")
        marks = writer.load(after, [end, column]), writer.load(before, [start, column])
        return writer.variable(DType.I32, " - ".join(marks))

    def _load_chunk(self, number: int, view: View, axis: int) -> Job:
        first = self._firsts[number]

        def element(writer: Writer, index: Index) -> str:
            value, offset = writer.variable(view.dtype, "0"), self._in_array(writer, first, index, axis)
            own, wide = (
                f"reinterpret_cast<const {each}*>({self._word(writer, first)})[{offset}]"
                for each in (view.dtype.c_type, "float")
            )
            if view.dtype.is_half and number < MAX_IN_F32:
                own = f"{self._word(writer, _IN_F32)} >> {number} & 1 ? {view.dtype.c_type}({wide}) : {own}"
            with writer.block(f"if ({self._inside(writer, first, index, axis)})"):
                writer.assign(value, own)
            return value

        return replace(filling(view, element, ()), is_short=True)

    def _store_result(self, first: int, view: View, axis: int, padded: tuple[int, int] | None) -> Job:
        def store(writer: Writer, index: Index) -> None:
            with writer.block(
                f"if ({self._is_real(writer, index[axis])} && {self._inside(writer, first, index, axis)})"
            ):
                value = writer.load(view, index)
                if padded:
                    count = writer.integer(self.counts, [str(padded[1]), index[axis], "0"])
                    value = writer.variable(view.dtype, f"{index[padded[0]]} < {count} ? {value} : 0")
                array = f"reinterpret_cast<{view.dtype.c_type}*>({self._word(writer, first)})"
                writer.line(f"store({array} + {self._in_array(writer, first, index, axis)}, {pack_of(value)});")

        return Job(allocate(view.dtype, view.shape), store, ())

    def _load_state(self, number: int, view: View, axis: int) -> Job:
        def element(writer: Writer, index: Index) -> str:
            place = self._field(writer, "place", index[axis])
            address, offset = self._in_table(writer, place, number, view, index, axis)
            # At the flush of a short stream, a state that it has not used yet may have another shape.
            value, size = writer.variable(view.dtype, "0"), writer.size(product(self._layout.types[number].shape))
            with writer.block(f"if ({place} < {FRESH} && {offset} < {size})"):
                writer.line(f"{pack_of(value)} = load<{view.dtype.compute_type.c_type}, LANES>({address});")
            return value

        return filling(view, element, self._lane_axes(view, axis))

    def _store_state(self, number: int, view: View, axis: int) -> Job:
        def store(writer: Writer, index: Index) -> None:
            with writer.block(f"if ({self._is_real(writer, index[axis])})"):
                place = f"{self._field(writer, 'place', index[axis])} % {FRESH} ^ 1"
                address, _ = self._in_table(writer, place, number, view, index, axis)
                writer.line(f"store({address}, {pack_of(writer.load(view, index))});")

        return Job(allocate(view.dtype, view.shape), store, self._lane_axes(view, axis))

    @staticmethod
    def _lane_axes(view: View, rows: int) -> list[int]:
        """The axis along which a state's elements are neighbours in the table, if they can be taken together."""
        moving = [axis for axis, size in enumerate(view.shape) if size != 1]
        return [axis for axis in moving[-1:] if axis != rows and axis in lane_axes_of(view)]

    def _in_array(self, writer: Writer, first: int, index: Index, axis: int) -> str:
        """The offset of an element in one of the caller's arrays, whose words start at `first`."""
        offset, row = "0", self._listed(writer, "order", index[axis], self._real(writer, index[axis]))
        for k, position in enumerate(with_item((*index,), axis, row)):
            offset = f"({offset}) * {self._word(writer, first + 1 + k)} + {position}"
        return offset

    def _inside(self, writer: Writer, first: int, index: Index, axis: int) -> str:
        """Whether that array has such an element in each row. It may be shorter than the graph has room for."""
        limits = (f"{i} < {self._word(writer, first + 1 + k)}" for k, i in enumerate(index) if k != axis)
        return " && ".join(limits) or "true"

    def _in_table(
        self, writer: Writer, place: str, number: int, view: View, index: Index, axis: int
    ) -> tuple[str, str]:
        """The address of an element of a state at some place, and its offset within that state."""
        shape, layout = with_item(view.shape, axis, 1), self._layout
        strides: list[Size] = [product(shape[k + 1 :]) for k in range(view.rank)]
        offset = " + ".join(f"{i} * {writer.size(s)}" for i, s, size in zip(index, strides, shape) if size != 1)
        offset = writer.index(offset or "0")
        start = f"{self._word(writer, _TABLE)} + int64({place}) * {layout.bytes} + {layout.offsets[number]}"
        return f"reinterpret_cast<{view.dtype.c_type}*>({start}) + {offset}", offset

    def _is_real(self, writer: Writer, row: str) -> str:
        return f"{row} < {self._word(writer, _COUNT)}"

    def _real(self, writer: Writer, row: str) -> str:
        return f"minimum<Index>({row}, {self._word(writer, _COUNT)} - 1)"

    def _word(self, writer: Writer, number: int) -> str:
        return f"reinterpret_cast<const int64*>({writer.address(self.control, ['0'])})[{number}]"

    def _field(self, writer: Writer, name: str, row: str) -> str:
        return writer.integer(self._fields, [str(Rows._fields.index(name)), self._real(writer, row)])

    def _listed(self, writer: Writer, name: str, row: str, usual: str) -> str:
        """A field that the block has only if the rows differ from the `usual`."""
        return writer.index(f"{self._word(writer, _IS_LISTED)} ? {self._field(writer, name, row)} : {usual}")
