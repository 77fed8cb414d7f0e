"""Lowers a linear recurrence to a parallel scan.

The steps go in chunks, and the chunks in groups. Any run of steps turns a state `h` into `slope * h + offset`. A first
kernel finds that pair for each chunk, two small ones chain them within each group and then across the groups, and a
last one runs each chunk from the state at its start. So every result comes from the cell's own arithmetic.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from cgraph.compiler.ir.cell import Cell, State
from cgraph.compiler.ir.graph import Node, Value
from cgraph.compiler.ir.sizes import Shape, Size, ceil_div, maximum, minimum, product
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.epilogue import Fusable
from cgraph.compiler.kernels.headers import QUICK_MATH, quick_math
from cgraph.compiler.kernels.loops import Job, jobs_kernel
from cgraph.compiler.kernels.program import Alternative, CudaKernel, ParallelScan
from cgraph.compiler.kernels.step import Step
from cgraph.compiler.kernels.target import Target
from cgraph.compiler.kernels.views import View, allocate
from cgraph.compiler.kernels.writer import Index, Writer
from cgraph.compiler.recurrence.hoisting import hoist
from cgraph.compiler.recurrence.lowering.linearity import linear_levels, slope_of
from cgraph.compiler.recurrence.lowering.operands import LayerOperands
from cgraph.compiler.recurrence.slicing import slicing_first

_LEAST_STEPS = 16  # of a chunk, if there are enough
_MOST = 32  # chunks of a group, and groups
_MAX_OPERATIONS, _MAX_TENSORS = 512, 100  # a launch has 4 KB of arguments
_BOUNDS = "256, 2"  # with fewer registers, the compiler would not load several steps at once
_UNROLL = '_Pragma("unroll 8")'


def parallel(cell: Cell, layer: LayerOperands, target: Target) -> Alternative | None:
    """The alternative that runs the hoisted work and then a parallel scan, if the cell's recurrence is linear."""
    stateful = cell.stateful()
    cell = slicing_first(cell, lambda node: node not in stateful)  # a thread has one element of every value
    hoisted = hoist(cell, layer.steps, len(layer.backwards))
    stepwise, supplied = cell.stepwise(), [*hoisted.supplies[0]]
    values = [*(state.before for state in cell.states), *cell.results, *map(Value, hoisted.loop)]
    shape = _common_shape([*values, *(value for value in supplied if value.node in stepwise)])
    is_small = len(hoisted.loop) <= _MAX_OPERATIONS and len(supplied) + 8 * len(cell.results) <= _MAX_TENSORS
    if shape is None or not is_small or not (levels := linear_levels(cell, hoisted.loop)):
        return None
    kernels, views = layer.lower_before(hoisted, (v for each in hoisted.supplies for v in each.values()), target)
    steps: list[Step] = [*kernels]
    for direction, supplies in enumerate(hoisted.supplies):
        given = {value: views[source] for value, source in supplies.items()}
        steps.append(_Direction(cell, hoisted.loop, layer, direction, given, shape).lowered(levels))
    return Alternative("parallel scan", tuple(steps))


def _common_shape(values: Sequence[Value]) -> Shape | None:
    """The shape that all the values broadcast to, if they have one rank."""
    if len({value.rank for value in values}) > 1:
        return None
    each = [{*sizes} - {1} or {1} for sizes in zip(*(value.shape for value in values))]
    return None if any(len(sizes) > 1 for sizes in each) else tuple(size for (size,) in each)


class _Maps(NamedTuple):
    """What each of some runs of steps does to a state."""

    slope: View
    offset: View


class _Direction:
    """Writes the kernels of one direction. A thread has one element of the `shape` of a step."""

    def __init__(
        self,
        cell: Cell,
        loop: Sequence[Node],
        layer: LayerOperands,
        direction: int,
        given: Mapping[Value, View],
        shape: Shape,
    ) -> None:
        self._cell, self._loop, self._layer, self._direction, self._shape = cell, loop, layer, direction, shape
        self._given, steps = given, layer.steps
        # A slope such as `1 - 1e-5` needs more digits than a state, since its rounding would bias every step alike.
        self._wide = DType.F32 if all(state.before.dtype.is_half for state in cell.states) else DType.F64
        self._groups = minimum(maximum(ceil_div(steps, _MOST * _LEAST_STEPS), 1), _MOST)
        self._in_group = minimum(maximum(ceil_div(steps, _LEAST_STEPS), 1), _MOST)
        self._chunks = self._groups * self._in_group
        self._length = ceil_div(steps, self._chunks)
        self._within: dict[State, _Maps] = {}  # from the start of a chunk's group to that of the chunk
        self._starts: dict[State, View] = {}  # the state at the start of each group

    def lowered(self, levels: Sequence[Sequence[State]]) -> ParallelScan:
        kernels = [kernel for level in levels for kernel in self._solve(level)]
        kernels.append(self._kernel("scan", self._chunks, self._finish))
        stepping = [view for value, view in self._given.items() if view.rank > value.rank]
        read, written = (sum(view.bytes for view in views) for views in (stepping, self._layer.outputs))
        chained = 6 * len(self._cell.states) * self._chunks * product(self._shape) * self._wide.bytes
        moved = (len(levels) + 1) * read + written + chained
        return ParallelScan(tuple(kernels), self._layer.steps, (len(levels) + 1) * self._length, moved)

    def _solve(self, level: Sequence[State]) -> Iterator[CudaKernel]:
        """The kernels after which the start of each chunk is known for these states."""
        within, groups = ({state: self._maps(count) for state in level} for count in (self._chunks, self._groups))
        starts = {state: self._room(self._groups) for state in level}

        def reduce(writer: Writer, index: Index) -> None:
            now = self._at_start(writer, index) | {state: writer.variable(state.before.dtype, "0") for state in level}
            slopes = {state: writer.variable(self._wide, "1") for state in level}
            with self._each_step(writer, index) as step:
                values = self._values(writer, step, now, [state.after for state in now])
                for state in level:
                    writer.assign(slopes[state], f"times({self._slope(writer, state, values)}, {slopes[state]})")
                self._advance(writer, now, values)
            for state in level:
                _store(writer, within[state], index, slopes[state], writer.variable(self._wide, now[state]))

        def chain_chunks(writer: Writer, index: Index) -> None:
            for state, maps in within.items():
                slope, offset = (writer.variable(self._wide, each) for each in "10")
                writer.line(_UNROLL)
                with writer.loop(self._in_group) as number:
                    chunk = [writer.index(f"{index[0]} * {writer.size(self._in_group)} + {number}"), *index[1:]]
                    a, b = (writer.load(view, chunk) for view in maps)
                    _store(writer, before[state], chunk, slope, offset)
                    writer.assign(slope, f"times({a}, {slope})")
                    writer.assign(offset, f"times({a}, {offset}) + {b}")
                _store(writer, groups[state], index, slope, offset)

        def chain_groups(writer: Writer, index: Index) -> None:
            for state, maps in groups.items():
                initial = self._layer.initial.get(state.name)
                first = writer.load(initial.slice(0, self._direction, 1), index) if initial else "0"
                now = writer.variable(self._wide, first)
                writer.line(_UNROLL)
                with writer.loop(self._groups) as number:
                    a, b = (writer.load(view, [number, *index[1:]]) for view in maps)
                    writer.store(starts[state], [number, *index[1:]], now)
                    writer.assign(now, f"times({a}, {now}) + {b}")

        before = {state: self._maps(self._chunks) for state in level}
        yield self._kernel("scan_chunks", self._chunks, reduce)
        yield self._kernel("chain_chunks", self._groups, chain_chunks)
        yield self._kernel("chain_groups", 1, chain_groups)
        self._within |= before
        self._starts |= starts

    def _finish(self, writer: Writer, index: Index) -> None:
        """Runs a chunk, and stores its outputs. The last has the final states."""
        cell, layer, now = self._cell, self._layer, self._at_start(writer, index)
        outputs = [layer.own_part(view, self._direction) for view in layer.outputs]

        def zeros(step: Index) -> None:
            for view in outputs:
                writer.store(view, step, writer.variable(view.dtype, "0"))

        with self._each_step(writer, index, zeros) as step:
            values = self._values(writer, step, now, cell.results)
            for view, value in zip(outputs, cell.outputs):
                writer.store(view, step, values[value])
            self._advance(writer, now, values)
        with writer.block(f"if ({index[0]} == {writer.size(self._chunks - 1)})"):
            for state in (state for state in cell.states if state.name in layer.final):
                writer.store(layer.final[state.name].slice(0, self._direction, 1), index, now[state])

    @contextmanager
    def _each_step(
        self, writer: Writer, index: Index, if_padding: Callable[[Index], None] | None = None
    ) -> Iterator[Index]:
        """Opens a loop over the real steps of a chunk, and gives the index of an element of a sequence."""
        layer, steps = self._layer, writer.size(self._layer.steps)
        first = writer.index(f"{index[0]} * {writer.size(self._length)}")
        stop = writer.index(f"minimum<Index>({first} + {writer.size(self._length)}, {steps})")
        length = layer.lengths and writer.integer(layer.lengths, [index[1]])
        writer.line(_UNROLL)
        with writer.loop(stop, first) as number:
            step = [number, *index[1:]]
            if length:
                with writer.block(
                    f"if ({f'{steps} - 1 - {number}' if layer.backwards[self._direction] else number} >= {length})"
                ):
                    if if_padding:
                        if_padding(step)
                    writer.line("continue;")
            yield step

    def _at_start(self, writer: Writer, index: Index) -> dict[State, str]:
        """Variables for the states that are solved, with their values at the start of a chunk."""
        group, now = [writer.index(f"{index[0]} / {writer.size(self._in_group)}"), *index[1:]], {}
        for state, maps in self._within.items():
            slope, offset, start = (
                *(writer.load(view, index) for view in maps),
                writer.load(self._starts[state], group),
            )
            now[state] = writer.variable(state.before.dtype, f"times({slope}, {start}) + {offset}")
        return now

    def _values(
        self, writer: Writer, step: Index, now: Mapping[State, str], wanted: Sequence[Value]
    ) -> dict[Value, str]:
        """Writes as much of a step as some values need. Gives the variable of each that it has computed."""
        values = {state.before: writer.variable(state.before.dtype, variable) for state, variable in now.items()}
        for node in self._cell.graph.needed_for(wanted, past=self._loop.__contains__):
            if node in self._loop:
                assert isinstance(node.op, Fusable)
                values[Value(node)] = writer.variable(node.types[0].dtype, node.op.cuda(values))
            for value in (value for value in node.results if value in self._given):
                view = self._given[value]
                view = self._layer.in_running_order(view, self._direction) if view.rank > value.rank else view
                values[value] = writer.load(view.with_rank(len(step)), step)
        return values

    def _slope(self, writer: Writer, state: State, values: Mapping[Value, str]) -> str:
        """Writes the factor by which a step multiplies a state."""
        slopes = {state.before: writer.variable(self._wide, "1")}
        for node in self._cell.graph.needed_for([state.after], past=self._loop.__contains__):
            if not slopes.keys().isdisjoint(node.op.operands):
                slopes[Value(node)] = writer.variable(self._wide, str(slope_of(node, values, slopes)))
        return writer.variable(self._wide, slopes.get(state.after, "0"))

    @staticmethod
    def _advance(writer: Writer, now: Mapping[State, str], values: Mapping[Value, str]) -> None:
        for state, variable in now.items():
            writer.assign(variable, values[state.after])

    def _maps(self, count: Size) -> _Maps:
        return _Maps(self._room(count), self._room(count))

    def _room(self, count: Size) -> View:
        return allocate(self._wide, (count, *self._shape))

    def _kernel(self, name: str, count: Size, body: Callable[[Writer, Index], None]) -> CudaKernel:
        """A kernel with a thread for each element of a step, so many times over.

        In the halves it approximates as a resident kernel does. The exact functions have branches, past which the
        compiler would not load the next steps.
        """
        dtype, values = self._cell.dtype, (value for node in self._cell.nodes() for value in node.results)
        is_quick = dtype.is_half and all(value.dtype != DType.F64 for value in values)

        def write(writer: Writer, index: Index) -> None:
            if is_quick:
                writer.line(quick_math(dtype))
            body(writer, index)

        job = Job(self._room(count), write, range(2, len(self._shape) + 1))
        return replace(jobs_kernel(name, job, bounds=_BOUNDS), headers=QUICK_MATH if is_quick else ())


def _store(writer: Writer, maps: _Maps, index: Index, slope: str, offset: str) -> None:
    writer.store(maps.slope, index, slope)
    writer.store(maps.offset, index, offset)
