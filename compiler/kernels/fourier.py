"""The kernel of a Fourier transform: it loads rows, has `fourier.cuh` transform them, and stores them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from cgraph.compiler.ir.sizes import Size, ceil_div, maximum, minimum, product
from cgraph.compiler.kernels.epilogue import Epilogue
from cgraph.compiler.kernels.program import CudaKernel
from cgraph.compiler.kernels.views import View, allocate
from cgraph.compiler.kernels.writer import Index, Writer
from cgraph.grammar.frozen import frozen

_THREADS = 256  # in a block of a plain kernel
_POINTS = 3072  # the most that a block takes at once, if rows are short
_SHARED_BYTES = 44 << 10  # for the points. With the gaps between them, that is all that a kernel may declare.
_RADIX, _LARGEST_PRIME = 8, 31  # a butterfly has to fit in registers
_MOST_BLOCKS, _MOST_POINTS = 1024, 1 << 26  # that have global memory of their own, for Bluestein's algorithm


@frozen
class Transform:
    """A discrete Fourier transform of `n` points along an `axis`. A complex view has a last axis for its two parts.

    real: whether the signal is real, so that its spectrum has only the bins up to `n // 2`.
    inverse: whether it goes from the spectrum to the signal.
    power: the result is divided by `n` to this power.
    """

    axis: int
    n: Size
    real: bool
    inverse: bool
    power: float

    @property
    def is_halved(self) -> bool:
        """Whether pairs of real samples make the points of a complex transform of half the size."""
        return self.real and isinstance(self.n, int) and self.n % 2 == 0

    @property
    def points(self) -> Size:
        """The size of the complex transform that does it."""
        return self.n // 2 if self.is_halved else self.n

    @property
    def bins(self) -> Size:
        return self.n // 2 + 1 if self.real else self.n


def fourier_kernel(name: str, transform: Transform, input: View, output: View, epilogue: Epilogue) -> CudaKernel:
    """The kernel that transforms `input` into `output`, through an epilogue."""
    return _FourierWriter(transform, input, output, epilogue).kernel(name)


def _radices(size: int) -> list[int] | None:
    """The sizes of the butterflies whose product is `size`, or `None` if it has a prime factor that is too large."""
    radices = []
    while size > 1:
        radix = next(
            (each for each in (*range(_RADIX, 1, -1), *range(_RADIX, _LARGEST_PRIME + 1)) if size % each == 0), 0
        )
        if not radix:
            return None
        radices.append(radix)
        size //= radix
    return radices


class _FourierWriter:
    """Writes one such kernel. A block takes a group of rows at a time."""

    def __init__(self, transform: Transform, input: View, output: View, epilogue: Epilogue) -> None:
        self._transform, self._input, self._output, self._epilogue = transform, input, output, epilogue
        self._writer, self._dtype = Writer(), input.dtype.compute_type
        self._type = self._dtype.c_type
        self._rank = input.rank if transform.real and not transform.inverse else input.rank - 1
        self._across = [axis for axis in input.order if axis < self._rank and axis != transform.axis]
        self._rows = product(input.shape[axis] for axis in self._across)
        points = transform.points
        self._radices = _radices(points) if isinstance(points, int) and self._rows_that_fit(points) else None
        self._padded = 1 << max(2 * points - 2, 1).bit_length() if isinstance(points, int) else 4 * points
        self._in_shared = self._rows_that_fit(self._padded if self._radices is None else points)
        self._group = max(self._in_shared, 1)

    def _rows_that_fit(self, points: Size) -> int:
        """How many rows of that size a block takes at once in shared memory: a power of two, or none."""
        if not isinstance(points, int):
            return 0
        # A block reaches memory in longer runs with more rows, if neighbours there are in different rows.
        least = 1 if all(map(self._lies_along_rows, (self._input, self._output))) else 4
        wanted = min(max(_POINTS // points, least), _THREADS)
        most = min(wanted, _SHARED_BYTES // (2 * self._dtype.bytes * (points + 1)))
        return most and 1 << most.bit_length() - 1

    def _lies_along_rows(self, view: View) -> bool:
        return [axis for axis in view.order if axis < self._rank][-1] == self._transform.axis

    def kernel(self, name: str) -> CudaKernel:
        writer, transform = self._writer, self._transform
        blocks = groups = ceil_div(self._rows, self._group)
        if self._radices is None:
            blocks = minimum(
                groups,
                _MOST_BLOCKS if self._in_shared else _MOST_BLOCKS // 4,
                maximum(_MOST_POINTS // (transform.points + 1), 1),
            )
        with writer.loop(blocks, "blockIdx.x", "gridDim.x") as block:
            writer.line(f"const auto transform = {self._algorithm(blocks, block)};")
            with writer.loop(groups, block, writer.size(blocks)) as group:
                self._load(group)
                if transform.is_halved and transform.inverse:
                    writer.line(f"join_bins(transform, {self._group}, {transform.points});")
                writer.line("transform.run();")
                self._store(group)
        return replace(writer.finish(name, blocks * _THREADS), headers=("fourier",))

    def _algorithm(self, blocks: Size, block: str) -> str:
        """The C++ object that transforms a group."""
        points = self._transform.points
        if self._radices is not None:
            return f"CooleyTukey<{', '.join(map(str, [self._type, self._group, *self._radices]))}>()"
        room = points + self._padded * (1 if self._in_shared else 2)
        memory = self._writer.destination(allocate(self._dtype, (blocks, 2 * room)), [block, "0"])
        shared = self._padded if self._in_shared else 0
        return f"Bluestein<{self._type}, {self._group}, {shared}>({memory}, {self._writer.size(points)})"

    def _load(self, group: str) -> None:
        writer, transform = self._writer, self._transform
        with self._each_point(self._input, group, is_signal=not transform.inverse) as (row, k, index):
            writer.line(f"Complex<{self._type}> point = {{}};")
            writer.assign("point[l]", writer.load(self._input, index))
            if transform.real and transform.inverse:
                self._make_ends_real(k)
                if not transform.is_halved:
                    writer.line(f"if ({k}) transform.at({row}, {writer.size(transform.n)} - {k}) = conjugate(point);")
            writer.line(f"transform.at({row}, {k}) = point;")

    def _store(self, group: str) -> None:
        writer, transform = self._writer, self._transform
        points, scale = writer.size(transform.points), "1"
        if transform.power:
            n = f"double({writer.size(transform.n)})"
            scale = f"1 / {n if transform.power == 1 else f'sqrt({n})'}"
        with self._each_point(self._output, group, is_signal=transform.inverse) as (row, k, index):
            point = f"transform.result({row}, {f'{k} ? {points} - {k} : 0' if transform.inverse else k})"
            if transform.is_halved and not transform.inverse:
                point, scale = f"real_bin(transform, {row}, {k}, {points})", f"0.5 * {scale}"
            writer.line(f"Complex<{self._type}> point = {point};")
            if transform.real and not transform.inverse:
                self._make_ends_real(k)
            result = writer.variable(self._dtype, f"point[l] * {self._type}({scale})")
            writer.store(self._output, index, self._epilogue.write(writer, index, result))

    def _make_ends_real(self, k: str) -> None:
        """Clears the imaginary part of the bins that have none. The sign of its rounding error would turn a phase."""
        self._writer.line(f"if ({k} == 0 || 2 * {k} == {self._writer.size(self._transform.n)}) point[1] = 0;")

    @contextmanager
    def _each_point(self, view: View, group: str, is_signal: bool) -> Iterator[tuple[str, str, Index]]:
        """Opens a loop over the points of a group, with a team of threads for each row, and waits after it.

        Gives a point's row within the group, its number in that row, and its index. Its parts are the lanes.
        """
        writer, transform, axis = self._writer, self._transform, self._transform.axis
        count = transform.points if is_signal else transform.bins
        team = _THREADS // self._group
        with writer.loop(_THREADS, "threadIdx.x", "blockDim.x") as thread:
            place = writer.unravel(thread, (self._group, team), (0, 1) if self._lies_along_rows(view) else (1, 0))
            row = writer.index(f"{group} * {self._group} + {place[0]}")
            with writer.block(f"if ({row} < {writer.size(self._rows)})"):
                positions = writer.unravel(row, view.shape, self._across) | {self._rank: "0"}
                is_real = is_signal and transform.real
                writer.set_lanes(1 if is_real and not transform.is_halved else 2, axis if is_real else self._rank)
                writer.line('_Pragma("unroll 9")  // so that its loads overlap')
                with writer.loop(ceil_div(count, team)) as turn:
                    k = writer.index(f"{turn} * {team} + {place[1]}")
                    with writer.block(f"if ({k} < {writer.size(count)})"):
                        positions[axis] = writer.index(f"{k} * LANES") if is_real else k
                        yield place[0], k, [positions[each] for each in range(view.rank)]
        writer.line("__syncthreads();")
