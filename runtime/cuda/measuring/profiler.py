"""Times each launch where it stands in a real run, and sets it against the card's limits."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence

import cupy
from cuda.bindings import driver

from cgraph.compiler.ir.sizes import fixed
from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.program import Kernel, Program
from cgraph.compiler.kernels.target import MmaType
from cgraph.runtime.cuda.device.capture import is_capturing
from cgraph.runtime.cuda.device.driver import check
from cgraph.runtime.cuda.executable import Executable
from cgraph.runtime.cuda.plans.plan import Launch, Plan
from cgraph.runtime.records import KernelTime

_WARM_RUNS, _TIMED_RUNS = 2, 7
# Multiply-adds in a multiprocessor's cycle, by architecture: dense f16 on the tensor cores, and plain f32 and f64.
_RATES = {70: (512, 64, 32), 75: (512, 64, 2), 80: (1024, 64, 64), 86: (512, 128, 2), 90: (2048, 128, 128)}
_RATES |= {100: (4096, 128, 64), 120: (512, 128, 2)}


class _Stamp(Plan):
    """A plan that only records an event, to time the plans on either side of it."""

    def __init__(self) -> None:
        self.event, self.buffers = cupy.cuda.Event(), []

    def launch(self, at: Launch) -> None:
        # Unless it is called external, a captured event only orders the graph's nodes.
        check(*driver.cuEventRecordWithFlags(self.event.ptr, at.stream, int(is_capturing(at.stream))))


def profile(program: Program, executable: Executable, run: Callable[[Executable], object]) -> list[KernelTime]:
    """Time each kernel of a `program` whose sizes are filled in.

    `run` runs an executable on the caller's inputs, and waits.
    """
    seconds, card, times = iter(_launch_seconds(executable, run)), cupy.cuda.Device(), []
    bandwidth = 2e3 * card.attributes["MemoryClockRate"] * card.attributes["GlobalMemoryBusWidth"] / 8
    for kernel, choice in zip(program.kernels, executable.choices):
        flops, moved = (fixed(kernel.reach * each) for each in (2 * kernel.multiply_adds, kernel.bytes))
        dtype = (*kernel.inputs, *kernel.outputs)[0].dtype
        floors = {"memory": moved / bandwidth, "arithmetic": flops / _peak_flops(card, dtype, kernel)}
        limit = max(floors, key=floors.__getitem__)
        launches = tuple(zip(choice.engines, seconds))
        times.append(
            KernelTime(kernel.operations, kernel.lines, launches, flops, moved, choice.workspace, floors[limit], limit)
        )
    return times


def _launch_seconds(executable: Executable, run: Callable[[Executable], object]) -> list[float]:
    """The time of each plan. A stamp takes time too, so what they add to the whole run is shared out and taken off."""
    if not executable.plans:
        return []
    parts = list(_stamped(executable, [[plan] for plan in executable.plans], run))
    overhead = (sum(parts) - next(_stamped(executable, [executable.plans], run))) / len(parts)
    return [max(part - max(overhead, 0), 0) for part in parts]


def _stamped(
    executable: Executable, parts: Sequence[Sequence[Plan]], run: Callable[[Executable], object]
) -> Iterator[float]:
    """The median time of each part, when they run in a row with stamps between them."""
    stamps, runs = [_Stamp() for _ in range(len(parts) + 1)], []
    stamped = executable.with_plans([plan for stamp, part in zip(stamps, [*parts, []]) for plan in (stamp, *part)])
    for _ in range(_WARM_RUNS + _TIMED_RUNS):
        run(stamped)
        runs.append([cupy.cuda.get_elapsed_time(a.event, b.event) / 1e3 for a, b in itertools.pairwise(stamps)])
    return map(statistics.median, zip(*runs[_WARM_RUNS:]))


def _peak_flops(card: cupy.cuda.Device, dtype: DType, kernel: Kernel) -> float:
    """The card's peak rate for a kernel's products. An unknown card counts as the one before it."""
    half, single, double = _RATES[max((a for a in _RATES if a <= int(card.compute_capability)), default=min(_RATES))]
    if kernel.rounds_factors:
        single = half // 2
    elif MmaType.TF32X3 in leaves(kernel, MmaType):
        single = max(single, half // 6)
    rate = {DType.F64: double, DType.F32: single}.get(dtype, half)
    return float(2e3 * rate * card.attributes["ClockRate"] * card.attributes["MultiProcessorCount"])
