"""Runs one kernel's candidates on made-up inputs, to check them against its plain form and to time them."""

import functools
import math
from collections.abc import Callable, Sequence
from importlib import resources
from typing import NamedTuple

import cupy
import numpy as np

from cgraph.compiler.ir.sizes import Dims, evaluate
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.program import CudaKernel, Kernel
from cgraph.compiler.kernels.views import Buffer, View, allocate
from cgraph.runtime.cuda.context import Context
from cgraph.runtime.cuda.device.memory import ConstantStore, Memory, copy_async
from cgraph.runtime.cuda.device.ordering import whole_card
from cgraph.runtime.cuda.executable import Executable
from cgraph.runtime.cuda.plans.generated import KernelPlan
from cgraph.runtime.cuda.plans.guards import guarded
from cgraph.runtime.cuda.plans.kinds import plan_steps
from cgraph.runtime.cuda.plans.plan import Launch, Plan, PlanContext

_THREADS = 1 << 18
_LEAST_TIMED, _MAX_COPIES, _REPEATS = 200e-6, 20, 4
_LEAST_FINITE = 0.25


@functools.cache
def _checks_header() -> str:
    return (resources.files(__package__) / "checks.cuh").read_text("utf-8")


def check_kernel(function: str, buffers: Sequence[Buffer], sizes: Sequence[int]) -> CudaKernel:
    """A function of `checks.cuh`, for the type of the first buffer. All three share one source."""
    element, tally = buffers[0].dtype.c_type, "unsigned long long* tally"
    entries = [
        f"fill_kernel({element}* data, Index n, Index a, Index b, Index c, Index d) {{ fill(data, n, a, b, c, d); }}",
        f"measure_kernel({element}* expected, {tally}, Index n) {{ measure(expected, tally, n); }}",
        f"compare_kernel({element}* a, {element}* b, {tally}, Index n, Index k) {{ compare(a, b, tally, n, k); }}",
    ]
    source = _checks_header() + "".join(f'extern "C" __global__ void {entry}\n' for entry in entries)
    return CudaKernel(f"{function}_kernel", source, tuple(buffers), tuple(sizes), min(sizes[0], _THREADS))


class _Tally(NamedTuple):
    """How many elements differ from the plain result, and how many of that result's are finite."""

    strays: int
    finite: int


class Bench:
    """A test bench for one kernel at one shape: it checks and times candidates on made-up inputs.

    Their plans must be built on the same `constants` as the bench, which runs the kernel's plain form as the reference.
    """

    def __init__(self, kernel: Kernel, dims: Dims, plan_context: PlanContext, constants: ConstantStore) -> None:
        def plan_plain(each: Kernel) -> list[Plan]:
            plans = plan_steps(each.plain.steps, None, dims, plan_context, constants, plan_plain)
            return guarded(each, plans, dims, constants)

        plain = plan_plain(kernel)
        self._plain, self._dims, self._plan_context, self._constants = plain, dims, plan_context, constants
        self._context = Context(plan_context.gpu)
        self._stream = self._context.stream.ptr
        self._inputs = self._whole([view for view in kernel.inputs if not view.is_constant])
        self._outputs = self._whole(kernel.outputs)
        dtypes = [view.dtype for view in (*kernel.inputs, *kernel.outputs) if view.dtype.is_float]
        if kernel.rounds_factors:
            dtypes.append(DType.F16)  # TF32 has as many digits
        self._bits = min(dtype.facts.agreeing_bits for dtype in dtypes)
        self._longest = {kernel.lengths.buffer: evaluate(kernel.outputs[0].shape[0], dims)} if kernel.lengths else {}
        self._tally = Memory(24)
        self._expected = {large: self._kept(self._run(plain, large)) for large in (False, True)}
        self._strays_from_noise: dict[bool, int] = {}

    @property
    def can_tell(self) -> bool:
        """Whether enough of a plain result is finite for a fault to show, since NaN agrees with NaN."""
        total = sum(evaluate(view.shape[0], self._dims) for view in self._outputs)
        tallies = (self._compare([each.address for each in kept], large) for large, kept in self._expected.items())
        return any(tally.finite >= _LEAST_FINITE * total for tally in tallies)

    def agrees(self, plans: Sequence[Plan]) -> bool:
        """Whether they give what the plain form does, on small inputs and on large ones.

        A step or a pole, as in a comparison or a division, magnifies rounding. So as many elements may differ as do
        when the plain form's own inputs are changed in the bits that need not agree.
        """
        for large in self._expected:
            strays, allowed = self._compare(self._run(plans, large), large).strays, self._strays_from_noise
            if strays and large not in allowed:
                allowed[large] = self._compare(self._run(self._plain, large, self._bits), large).strays
            if strays > allowed.get(large, 0):
                return False
        return True

    def seconds(self, plans: Sequence[Plan], hopeless: float) -> float:
        """How long the plans take: the best of a few replays, each long enough to measure.

        If the first takes longer than `hopeless`, it is the only one.
        """
        executable, context = self._prepare(plans), self._context
        if not executable.capturable:
            return self._timed(lambda: context.run(executable, (), self._stream))

        def replay(copies: int, repeats: int) -> float:
            graph = context.capture(*[executable] * copies)
            graph.upload(context.stream)
            launch, card = functools.partial(graph.launch, context.stream), whole_card(self._plan_context.gpu)
            return min(card.run(self._stream, self._timed, launch) for _ in range(repeats)) / copies

        once = replay(1, 1)
        return once if once > hopeless else replay(min(math.ceil(_LEAST_TIMED / once), _MAX_COPIES), _REPEATS)

    def _whole(self, views: Sequence[View]) -> list[View]:
        """A flat view of the whole of each buffer that the views lie in."""
        sizes = {view.buffer: evaluate(view.buffer.elements, self._dims) for view in views}
        return [View(buffer, (size,), (1,)) for buffer, size in sizes.items()]

    def _run(self, plans: Sequence[Plan], large: bool, exact_bits: int = 0) -> list[int]:
        """Run the plans once on made-up inputs, and give the addresses of the outputs."""
        executable = self._prepare(plans, large, exact_bits)
        self._context.run(executable, (), self._stream)
        return [executable.address(view, self._context.arena.address) for view in self._outputs]

    def _kept(self, addresses: Sequence[int]) -> list[Memory]:
        """Copies of the outputs at these addresses, which the next run will overwrite."""
        copies = [Memory(evaluate(view.bytes, self._dims)) for view in self._outputs]
        for address, memory in zip(addresses, copies):
            copy_async(memory.address, address, memory.size, self._stream)
        return copies

    def _prepare(self, plans: Sequence[Plan], large: bool = False, exact_bits: int = 0) -> Executable:
        """An executable of the plans, with its inputs filled in, and its outputs spoilt so that any gap shows."""
        views = [*self._inputs, *self._outputs]
        executable = Executable(plans, views, views, self._dims, self._constants)
        self._context.stream.synchronize()  # the arena may be about to move
        self._context.reserve(executable.arena_bytes)
        for seed, view in enumerate(views):
            place = {view.buffer: executable.address(view, self._context.arena.address)}
            kind = (large, exact_bits) if view in self._inputs else (False, 0)
            self._launch("fill", place, view, seed, *kind, self._longest.get(view.buffer, 0))
        return executable

    def _compare(self, found: Sequence[int], large: bool) -> _Tally:
        """Compare the outputs at the addresses `found` with those of the plain form."""
        total, counts = np.zeros(3, np.uint64), np.zeros(3, np.uint64)
        tally = {Buffer(DType.I64, 3): self._tally.address}
        for view, address, memory in zip(self._outputs, found, self._expected[large]):
            expected = {allocate(view.dtype, view.shape).buffer: memory.address}
            cupy.cuda.runtime.memsetAsync(self._tally.address, 0, counts.nbytes, self._stream)
            self._launch("measure", expected | tally, view)
            self._launch("compare", {view.buffer: address} | expected | tally, view, self._bits)
            copy_async(counts.ctypes.data, self._tally.address, counts.nbytes, self._stream)
            self._context.stream.synchronize()
            total += counts
        return _Tally(int(total[1]), int(total[2]))

    def _launch(self, function: str, addresses: dict[Buffer, int], view: View, *more: int) -> None:
        """Launch a function of `checks.cuh` over as many elements as `view` has."""
        kernel = check_kernel(function, list(addresses), [evaluate(view.shape[0], self._dims), *more])
        plan = KernelPlan.of(kernel, self._dims, self._plan_context)
        plan.launch(Launch(addresses.__getitem__, 0, None, self._stream))

    def _timed(self, launch: Callable[[], None]) -> float:
        start, stop = cupy.cuda.Event(), cupy.cuda.Event()
        start.record(self._context.stream)
        launch()
        stop.record(self._context.stream)
        stop.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, stop)) / 1e3
