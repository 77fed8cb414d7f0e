"""The report behind `Model.profile`, which gives each kernel's time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from cgraph.compiler.ir.sizes import Dims
from cgraph.runtime.records import KernelTime
from cgraph.runtime.reports.tables import Report, aligned


class Profile(Report):
    """A table of each kernel's time, as text.

    kernels: the table's numbers, in the order of `explain`.
    dims: the dimensions at which it was taken.
    """

    kernels: tuple[KernelTime, ...]
    dims: Dims

    @staticmethod
    def of(title: str, kernels: Sequence[KernelTime], dims: Dims) -> Profile:
        profile = Profile.from_lines(_lines(title, kernels))
        profile.kernels, profile.dims = tuple(kernels), dict(dims)
        return profile

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)


def _lines(title: str, kernels: Sequence[KernelTime]) -> Iterator[str]:
    """The table's lines. A profile from the CPU has no floors, and no rows for engines."""
    total = sum(kernel.seconds for kernel in kernels)
    floor = sum(kernel.floor or 0 for kernel in kernels)
    rows = [["kernel", "lines", "µs", "share", "GFLOP", "MB", "floor µs", "of limit", "", ""]]
    for number, kernel in enumerate(kernels):
        work = [f"{kernel.flops / 1e9:,.3f}", f"{kernel.bytes / 1e6:,.2f}"]
        bound = ["", "", ""]
        if kernel.floor is not None and kernel.limit:
            bound = [_microseconds(kernel.floor), _share(kernel.floor, kernel.seconds), kernel.limit]
        place = [str(number), ",".join(map(str, kernel.lines))]
        time = [_microseconds(kernel.seconds), _share(kernel.seconds, total)]
        rows.append([*place, *time, *work, *bound, " + ".join(kernel.operations)])
        for engine, seconds in kernel.launches if kernel.limit else ():
            own_time = f"({_microseconds(seconds)})" if len(kernel.launches) > 1 else ""
            rows.append(["", "", own_time, *[""] * 6, f"  {engine}"])
    if not any(kernel.limit for kernel in kernels):
        rows = [[*row[:6], row[-1]] for row in rows]
    headline = f"{title}: {_microseconds(total)} µs"
    yield f"{headline}, over a floor of {_microseconds(floor)}" if floor else headline
    yield ""
    yield from aligned(rows, left=[len(rows[0]) - 1])


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f}"


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else ""
