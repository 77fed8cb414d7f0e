"""Row kernels, in which a team of threads goes over each row of a view, as a reduction, a norm or a scan does.

A row is the elements that differ only on some axes. A long one is cut into pieces. One launch then measures each piece,
and a second launch of the same function merges the pieces' statistics and finishes. `teams.py` decides that at a shape.
"""

import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager

from cgraph.compiler.ir.sizes import known_or, nonnegative, product
from cgraph.compiler.ir.types import DType, Number
from cgraph.compiler.kernels.loops import Job, lane_axes_of
from cgraph.compiler.kernels.program import CudaKernel
from cgraph.compiler.kernels.teams import Rows
from cgraph.compiler.kernels.views import View
from cgraph.compiler.kernels.writer import Index, Writer, c_literal, pack_of
from cgraph.grammar.frozen import frozen

_BATCH = 4  # the loads that a thread has in flight
_SHORT_ROW = 1 << 13  # beyond it, a thread may add so many elements that a sum in f32 would drift


@frozen
class Fold:
    """A way to combine values of a type: a commutative C function of two, and its identity."""

    combine: str
    dtype: DType
    start: Number = 0

    @property
    def function(self) -> str:
        """It as a C++ lambda."""
        type = self.dtype.compute_type.c_type
        return f"[]({type} a, {type} b) {{ return {self.combine}(a, b); }}"

    def variable(self, writer: Writer) -> str:
        """Declares a running value."""
        return writer.variable(self.dtype, c_literal(self.start, self.dtype))


@frozen
class Element:
    """An element of a row: its index, which is that of its pack's first lane, and its variable."""

    index: Index
    value: str


@frozen
class Piece:
    """A piece of a row that has been measured: C expressions for its number of elements, and for each statistic."""

    count: str
    statistics: Sequence[str]


class Row:
    """Writes the code by which a team goes over its share of a row: all of it, or one piece.

    index: that of the row's first element.
    length: how many elements the whole row has.
    lane_axis: the axis along which a thread takes several elements at once. They may be of one row, or of several.
    """

    def __init__(self, writer: Writer, job: Job, axes: Container[int], statistics: int) -> None:
        view = job.view
        self.writer, self.lane_axis, self._view, self._packs = writer, job.axis, view, job.packs
        self._axes = [axis for axis in view.order if axis in axes]
        self._lanes, self._statistics = job.lanes, statistics
        self._along = job.lanes if job.axis in self._axes else 0  # as ALONG in rows.cuh
        across = [axis for axis in view.order if axis not in axes]
        self.length = product(view.shape[axis] for axis in self._axes)
        self._rows, self._length = (product(job.packs[axis] for axis in each) for each in (across, self._axes))
        self._across = across
        self.index: Index = ()

    def rows(self, revisits: bool) -> Rows:
        """What the launches are chosen by."""
        inward = [axis for axis in reversed(self._view.order) if self._view.shape[axis] != 1]
        run = list(itertools.takewhile(self._axes.__contains__, inward))
        beside = list(itertools.takewhile(self._across.__contains__, inward[len(run) :]))
        if len(run) + len(beside) == len(inward) and run:
            beside = []
        run_length, turns = (product(self._packs[axis] for axis in each) for each in (run, beside))
        pack_bytes, partial_bytes = self._lanes * self._view.dtype.bytes, 8 * self._statistics * self._rows_in_pack
        return Rows(self._rows, self._length, run_length, turns, pack_bytes, partial_bytes, revisits)

    @contextmanager
    def each(self) -> Iterator[None]:
        """Opens the loop that gives each team its shares. All the teams of a block go round it equally often."""
        writer = self.writer
        writer.line("const RowTeam team(teams.size_bits, teams.spacing_bits);")
        with writer.loop("Index(teams.busy)", "Index(blockIdx.x) * team.in_block", "gridDim.x * team.in_block") as i:
            sizes = f"{writer.size(self._rows or 1)}, {writer.size(self._length)}"
            writer.line(f"const Share share(teams, {i} + team.place, {sizes});")
            self.index = self._moved(["0"] * self._view.rank, "share.row", self._across)
            yield

    @property
    def count(self) -> str:
        """The C expression for the number of elements in the team's share."""
        return f"((share.stop - share.first) * {self._along or 1})"

    def place(self, element: Element, axis: int) -> str:
        """The C expression for where each lane of an element lies along an axis."""
        return f"({element.index[axis]} + l)" if axis == self.lane_axis else element.index[axis]

    @contextmanager
    def elements(self) -> Iterator[Element]:
        """Opens a loop over the calling thread's elements."""
        self.writer.line(f'_Pragma("unroll {min(8 // self._lanes, _BATCH)}")')
        with self.writer.loop("share.stop", "share.first + team.member", "team.size") as flat:
            yield self._element(flat)

    @contextmanager
    def pieces(self) -> Iterator[Piece]:
        """Opens a loop over the calling thread's share of the row's measured pieces."""
        with self.writer.loop("Index(teams.pieces)", "team.member", "team.size") as number:
            yield self._piece(number)

    def fold(self, fold: Fold, term: Callable[[Element], str] = lambda element: element.value) -> str:
        """Combines a term of each element of the team's share. Every member gets the result."""
        batch = min(known_or(self._length, _BATCH), _BATCH)
        return self._fold(fold, "share.first", "share.stop", batch, self._along, lambda i: term(self._element(i)))

    def fold_pieces(self, fold: Fold, term: Callable[[Piece], str], earlier: bool = False) -> str:
        """Combines a term of each piece of the row, or just of those `earlier` than the team's own."""
        stop = "share.piece" if earlier else "Index(teams.pieces)"
        return self._fold(fold, "0", stop, _BATCH, min(self._along, 1), lambda i: term(self._piece(i)))

    def scan(self, fold: Fold, carry: str, store: Callable[[Index, str], None]) -> None:
        """Calls `store` with each index, and the variable that has `carry` combined with the elements up to there."""
        writer = self.writer
        with writer.loop("Index(teams.piece_length)", "0", "team.size") as step:
            flat, value = writer.index(f"share.first + {step} + team.member"), fold.variable(writer)
            with writer.block(f"if ({flat} < share.stop)"):
                writer.assign(value, self._element(flat).value)
            call = f"team.scan_packs<{self._along}>({pack_of(value)}, {pack_of(carry)}, {fold.function})"
            writer.line(f"{pack_of(value)} = {call};")
            with writer.block(f"if ({flat} < share.stop)"):
                store(self._moved(self.index, flat, self._axes), value)

    @contextmanager
    def once(self) -> Iterator[None]:
        """Opens a block that one member of the team runs, with a lane for each of its rows.

        A variable from outside may have more lanes, so it has to be copied before it is stored.
        """
        writer = self.writer
        with writer.block("if (share.real && team.member == 0)"):
            writer.set_lanes(self._rows_in_pack, self.lane_axis)
            yield
        writer.lanes, writer.lane_axis = self._lanes, self.lane_axis

    def declare_partial(self, types: Sequence[DType]) -> None:
        """Declares the type in which the workspace holds the statistics of a piece."""
        fields = (f"Pack<{each.compute_type.c_type}, {self._rows_in_pack}> s{k};" for k, each in enumerate(types))
        self.writer.line(f"struct Partial {{ {' '.join(fields)} }};")

    def store_partial(self, statistics: Sequence[str]) -> None:
        with self.once():
            for k, statistic in enumerate(statistics):
                self.writer.assign(f"{self._partial('share.piece')}.s{k}[l]", statistic)

    @property
    def _rows_in_pack(self) -> int:
        return 1 if self._along else self._lanes

    def _partial(self, piece: str) -> str:
        return f"static_cast<Partial*>(teams.partials)[{piece} * {self.writer.size(self._rows)} + share.row]"

    def _moved(self, index: Index, flat: str, axes: Sequence[int]) -> Index:
        """An index, with the positions on some axes replaced by those of the pack whose number among them is `flat`."""
        positions = self.writer.unravel(flat, self._packs, axes)
        if self.lane_axis in positions and self._lanes > 1:
            positions[self.lane_axis] = self.writer.index(f"{positions[self.lane_axis]} * {self._lanes}")
        return [positions.get(axis, position) for axis, position in enumerate(index)]

    def _element(self, flat: str) -> Element:
        index = self._moved(self.index, flat, self._axes)
        return Element(index, self.writer.load(self._view, index))

    def _piece(self, number: str) -> Piece:
        size, lane = "Index(teams.piece_length)", "0" if self._along else "l"
        packs = f"minimum<Index>({size}, {self.writer.size(self._length)} - {number} * {size})"
        self.writer.line(f"const Partial partial = {self._partial(number)};")
        return Piece(f"({packs} * {self._along or 1})", [f"partial.s{k}[{lane}]" for k in range(self._statistics)])

    def _fold(self, fold: Fold, first: str, stop: str, batch: int, along: int, term: Callable[[str], str]) -> str:
        """Combines the terms from `first` to before `stop`.

        A thread takes a `batch` of them with no branch, so that their loads overlap. Past the end it loads the last.
        """
        writer = self.writer
        drifts = fold.combine == "add" and fold.dtype.is_float and not nonnegative(_SHORT_ROW - self.length)
        total = writer.variable(DType.F64, "0") if drifts else fold.variable(writer)
        writer.line('_Pragma("unroll 1")')
        with writer.loop(stop, f"{first} + team.member", f"{batch} * team.size") as base:
            part = fold.variable(writer) if drifts else total
            writer.line('_Pragma("unroll")')
            with writer.loop(batch) as turn:
                i = writer.index(f"{base} + {turn} * team.size")
                value = writer.variable(fold.dtype, term(writer.index(f"minimum<Index>({i}, {stop} - 1)")))
                writer.assign(part, f"{i} < {stop} ? {fold.combine}({part}, {value}) : {part}")
            if drifts:
                writer.assign(total, f"{total} + {part}")
        result = writer.variable(fold.dtype, total)
        writer.line(f"{pack_of(result)} = team.reduce_packs<{along}>({pack_of(result)}, {fold.function});")
        return result


@frozen
class Statistics:
    """What a kernel has to know of a row before it can finish it, such as its mean.

    measure: writes the code that finds them for a team's share, by `Row.fold`, and gives their variables.
    merge: likewise, but from those of the pieces, by `Row.fold_pieces`.
    running: whether they are of the pieces before the team's own, so that a whole row needs no measuring.
    """

    types: Sequence[DType]
    measure: Callable[[Row], Sequence[str]]
    merge: Callable[[Row], Sequence[str]]
    running: bool = False

    @staticmethod
    def of(fold: Fold, running: bool = False) -> "Statistics":
        """The one statistic that combines the elements themselves."""
        return Statistics(
            [fold.dtype],
            lambda row: [row.fold(fold)],
            lambda row: [row.fold_pieces(fold, lambda piece: piece.statistics[0], running)],
            running,
        )


def row_kernel(
    name: str,
    view: View,
    axes: Container[int],
    statistics: Statistics | None,
    finish: Callable[..., None],
    *,
    revisits: bool = True,
    lane_axes: Container[int] | None = None,
) -> CudaKernel:
    """A kernel with a team for each row along `axes`. Without `statistics`, rows are never cut.

    finish: writes the rest of what a team does, given the `Row` and a variable for each statistic.
    revisits: whether that goes over the row's elements, rather than storing one result.
    lane_axes: as for a `Job`.
    """
    job = Job(view, lambda writer, index: None, lane_axes_of(view) if lane_axes is None else lane_axes)
    row = Row(Writer(job.lanes, job.axis), job, axes, len(statistics.types) if statistics else 0)
    rows = row.rows(revisits)
    with row.each():
        if statistics is None:
            finish(row)
        elif rows.may_be_cut or statistics.running:
            finish(row, *_found(row, statistics))
        else:
            finish(row, *statistics.measure(row))
    return row.writer.finish(name, rows.count, rows)


def reduction_kernel(
    name: str,
    view: View,
    axes: Container[int],
    statistics: Statistics,
    output: View,
    finish: Callable[[Writer, Index, str], str],
) -> CudaKernel:
    """A row kernel that stores one result for each row, which `finish` makes from its index and its last statistic.

    `output` has either all of the view's axes, or just those that are not among `axes`.
    """
    kept = [axis for axis in range(view.rank) if output.rank == view.rank or axis not in axes]

    def store(row: Row, *found: str) -> None:
        writer, index = row.writer, [row.index[axis] for axis in kept]
        with row.once(), writer.along(kept.index(row.lane_axis) if row.lane_axis in kept else None):
            writer.store(output, index, finish(writer, index, writer.variable(statistics.types[-1], found[-1])))

    return row_kernel(name, view, axes, statistics, store, revisits=False)


def _found(row: Row, statistics: Statistics) -> list[str]:
    """Writes the code that finds a row's statistics. A launch that only measures goes no further."""
    writer = row.writer
    row.declare_partial(statistics.types)
    found = [writer.variable(dtype, "0") for dtype in statistics.types]
    measures = "teams.phase == Teams::MEASURE" if statistics.running else "teams.phase != Teams::MERGE"
    for head, find in ((f"if ({measures})", statistics.measure), ("else", statistics.merge)):
        with writer.block(head):
            for variable, value in zip(found, find(row), strict=True):
                writer.assign(variable, value)
    with writer.block("if (teams.phase == Teams::MEASURE)"):
        row.store_partial(found)
        writer.line("continue;")
    return found
