"""Writes the text of one CUDA kernel.

Fixed sizes become literals and symbolic ones parameters, so a new input shape needs no new code. Every identifier is
made up here: no name from a program reaches the source.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import field

from cgraph.compiler.ir.graph import Node
from cgraph.compiler.ir.sizes import Shape, Size
from cgraph.compiler.ir.types import DType, Number
from cgraph.compiler.kernels.program import CudaKernel
from cgraph.compiler.kernels.teams import Rows
from cgraph.compiler.kernels.views import Buffer, View
from cgraph.grammar.frozen import frozen

Index = Sequence[str]
"""A position in a tensor: one C expression for each axis."""


@frozen(eq=False, kw_only=True)
class Computed(Buffer):
    """A buffer that takes no memory: loading an element writes the code that computes it.

    Its one view is moved only by `computed.py`. The view's strides just say in which order it is best read.

    element: writes that code, and gives the variable.
    grains: by axis, the most lanes that `element` can take along it at once, where there is a limit.
    nodes, reads: the nodes that it computes, and the views of memory that they load.
    terms: how many operations and loads its code has.
    depth: how many results and moves lie within one another in that code.
    loaded_bytes: how much memory it reads for each element, on average.
    is_repeatable: whether it is cheap and has no product, which the CUDA compiler may round differently each time.
    """

    element: Callable[["Writer", Index], str]
    grains: Mapping[int, int] = field(default_factory=dict)
    nodes: tuple[Node, ...] = ()
    reads: tuple[View, ...] = ()
    terms: int = 1
    depth: int = 1
    loaded_bytes: float = 0
    is_repeatable: bool = False


def pack_of(variable: str) -> str:
    """The C expression for all the lanes of a variable."""
    return variable.removesuffix("[l]")


def grain(*sizes: Size) -> int:
    """The most lanes that divide all these sizes."""
    return next(lanes for lanes in (8, 4, 2, 1) if all(size % lanes == 0 for size in sizes))


def c_literal(value: Number, dtype: DType) -> str:
    if not dtype.is_float:
        text = "-9223372036854775807 - 1" if value == -(1 << 63) else str(int(value))
    elif math.isnan(value):
        text = "NOT_A_NUMBER"
    else:
        text = repr(float(value)).replace("inf", "INF")
    return f"{dtype.compute_type.c_type}({text})"


class Writer:
    """Builds the source of one kernel line by line, and collects the buffers and sizes that become its parameters.

    A thread takes `lanes` neighbouring elements along the output's `lane_axis` at once, so that its accesses are
    vectorised. A variable is thus a `Pack`, and is handed around as the C expression `name[l]`, for lane `l`.
    """

    def __init__(self, lanes: int = 1, lane_axis: int | None = None) -> None:
        self._lines: list[str] = []
        self._depth = 1
        self._numbers = itertools.count()
        self._buffers: dict[Buffer, str] = {}
        self._written: set[Buffer] = set()
        self._sizes: dict[Size, str] = {}
        self._largest = 0
        self._store_conditions: list[str] = []
        self.set_lanes(lanes, lane_axis)

    def set_lanes(self, lanes: int, axis: int | None) -> None:
        """Sets the number of lanes, and their axis, for the rest of the current block."""
        self.lanes, self.lane_axis = lanes, axis
        self.line(f"constexpr int LANES = {lanes};")

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    @contextmanager
    def block(self, head: str, after: str = "") -> Iterator[None]:
        self.line(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}" + after)

    @contextmanager
    def loop(self, stop: Size | str, start: str = "0", step: str = "1") -> Iterator[str]:
        i, end = self._fresh("i"), stop if isinstance(stop, str) else self.size(stop)
        with self.block(f"for (Index {i} = {start}; {i} < {end}; {i} += {step})"):
            yield i

    @contextmanager
    def loops(self, shape: Shape) -> Iterator[Index]:
        """Opens nested loops over a shape, and gives their index."""
        with ExitStack() as stack:
            yield ["0" if size == 1 else stack.enter_context(self.loop(size)) for size in shape]

    def size(self, size: Size) -> str:
        """The C expression for a size: a literal if it is fixed, and otherwise a parameter."""
        if isinstance(size, int):
            self.allow_for(size)
            return str(size) if size >= 0 else f"({size})"
        return self._sizes.setdefault(size, f"n{len(self._sizes)}")

    def allow_for(self, *numbers: int) -> None:
        """Notes numbers that the kernel's index type has to hold."""
        self._largest = max([self._largest, *map(abs, numbers)])

    def index(self, expression: str) -> str:
        """Declares a constant of the index type, and gives its name."""
        i = self._fresh("i")
        self.line(f"const Index {i} = {expression};")
        return i

    def real(self, expression: str) -> str:
        """Declares a position between elements, as a double. A float could not tell those of a long axis apart."""
        name = self._fresh("r")
        self.line(f"const double {name} = {expression};")
        return name

    def integer(self, view: View, index: Index) -> str:
        """Loads an element that is the same for every lane, so that it can be part of an index."""
        return self.index(f"*({self.address(view, index)})")

    def unravel(self, flat: str, shape: Shape, axes: Sequence[int]) -> dict[int, str]:
        """The position on each of `axes`, outermost first, that a flat position stands for."""
        positions = dict.fromkeys(axes, "0")
        moving = [axis for axis in axes if shape[axis] != 1]
        for axis in reversed(moving[1:]):
            positions[axis] = self.index(f"{flat} % {self._divisor(shape[axis])}")
            flat = self.index(f"{flat} / {self._divisor(shape[axis])}")
        return positions | dict.fromkeys(moving[:1], flat)

    def inside(self, index: Index, shape: Shape) -> str:
        """The C condition that an index is within a shape."""
        return " && ".join(f"{i} >= 0 && {i} < {self.size(size)}" for i, size in zip(index, shape)) or "true"

    def variable(self, dtype: DType, expression: str) -> str:
        """Declares a variable in the type that `dtype` is computed in, and sets each lane to the expression."""
        name = self._fresh("v")
        self.line(f"Pack<{dtype.compute_type.c_type}, LANES> {name}; FOR_LANES {name}[l] = {expression};")
        return f"{name}[l]"

    def assign(self, variable: str, expression: str) -> None:
        self.line(f"FOR_LANES {variable} = {expression};")

    @contextmanager
    def along(self, axis: int | None) -> Iterator[None]:
        """Load from views whose lanes run along another axis than the output's, or all hold the same element."""
        usual, self.lane_axis = self.lane_axis, axis
        yield
        self.lane_axis = usual

    def address(self, view: View, index: Index) -> str:
        """The C expression for the address of an element."""
        terms = [self._buffers.setdefault(view.buffer, f"p{len(self._buffers)}")]
        offsets = [self.size(view.offset)] if view.offset != 0 else []
        for i, size, stride in zip(index, view.shape, view.strides, strict=True):
            if i != "0" and size != 1 and stride != 0:
                offsets.append(i if stride == 1 else f"{i} * {self.size(stride)}")
        return " + ".join(terms + ([f"({' + '.join(offsets)})"] if offsets else []))

    def load(self, view: View, index: Index) -> str:
        """Loads the lanes that start at an index, in one access if they allow it. Gives their variable."""
        if isinstance(view.buffer, Computed):
            return self._compute(view.buffer, view.shape, index)
        name, address, stride = self._fresh("v"), self.address(view, index), self._lane_stride(view)
        kind = f"<{view.dtype.compute_type.c_type}, LANES>"
        call = f"load{kind}({address})" if stride is None else f"gather{kind}({address}, {stride})"
        self.line(f"const auto {name} = {call};")
        return f"{name}[l]"

    def destination(self, view: View, index: Index) -> str:
        """An address that may be written to."""
        self._written.add(view.buffer)
        return self.address(view, index)

    def store(self, view: View, index: Index, variable: str) -> None:
        address, stride = self.destination(view, index), self._lane_stride(view)
        pack = pack_of(variable)
        call = f"store({address}, {pack});" if stride is None else f"scatter({address}, {stride}, {pack});"
        self.line(f"if ({' && '.join(self._store_conditions)}) {call}" if self._store_conditions else call)

    @contextmanager
    def storing_if(self, condition: str) -> Iterator[None]:
        """Makes each `store` depend on a C condition."""
        self._store_conditions.append(condition)
        yield
        self._store_conditions.pop()

    def finish(self, name: str, work: Size, rows: Rows | None = None, bounds: str = "256") -> CudaKernel:
        """Wraps the lines in a `__global__` function. `bounds` is the text of its `__launch_bounds__`."""
        parameters = [
            f"{'' if buffer in self._written else 'const '}{buffer.dtype.c_type}* __restrict__ {pointer}"
            for buffer, pointer in self._buffers.items()
        ] + [f"Index {size}" for size in self._sizes.values()]
        if rows:
            parameters.append("const Teams teams")
        head = f'extern "C" __global__ void __launch_bounds__({bounds}) {name}_kernel({", ".join(parameters)}) {{'
        source = "\n".join([head, *self._lines, "}\n"])
        return CudaKernel(f"{name}_kernel", source, tuple(self._buffers), tuple(self._sizes), work, rows, self._largest)

    def _compute(self, buffer: Computed, shape: Shape, index: Index) -> str:
        """Writes the code for the lanes that start at an index: for all at once if it can, and else one by one."""
        for size in shape:  # the index type has to hold it, though no buffer may be so large
            self.size(size)
        index = ["0" if size == 1 else position for position, size in zip(index, shape, strict=True)]
        lanes, axis = self.lanes, self.lane_axis
        if lanes == 1 or axis is None or shape[axis] == 1:
            with self.along(None):
                return buffer.element(self, index)
        if lanes <= buffer.grains.get(axis, lanes):
            return buffer.element(self, index)
        result, lane = self.variable(buffer.dtype, "0"), self._fresh("i")
        with self.block(f'_Pragma("unroll") for (int {lane} = 0; {lane} < {lanes}; ++{lane})'):
            self.set_lanes(1, None)
            index[axis] = self.index(f"{index[axis]} + {lane}")
            self.assign(result.replace("[l]", f"[{lane}]"), buffer.element(self, index))
        self.lanes, self.lane_axis = lanes, axis
        return result

    def _fresh(self, letter: str) -> str:
        return f"{letter}{next(self._numbers)}"

    def _divisor(self, size: Size) -> str:
        # Nothing runs when a size is zero, but the division must still compile.
        return self.size(1 if size == 0 else size)

    def _lane_stride(self, view: View) -> str | None:
        """The distance between lanes, or `None` if they are neighbours and aligned for one vectorised access."""
        axis = self.lane_axis
        if self.lanes == 1:
            return None
        if axis is None or view.shape[axis] == 1:
            return "0"
        others = [stride for a, stride in enumerate(view.strides) if a != axis and view.shape[a] != 1]
        aligned = all(size % self.lanes == 0 for size in (view.offset, *others))
        return None if aligned and view.strides[axis] == 1 else self.size(view.strides[axis])
