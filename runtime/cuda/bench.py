"""Runs one kernel's candidates on made-up inputs, to check them against a reference and to time them."""

import contextlib
import functools
import math
from collections.abc import Sequence
from importlib import resources
from typing import Any

import cupy
import numpy as np

from cgraph.compiler.ir.sizes import Dims, evaluate
from cgraph.compiler.ir.types import DType
from cgraph.compiler.lowering.program import CudaKernel, Kernel
from cgraph.compiler.lowering.views import Buffer, View, allocate
from cgraph.compiler.lowering.writer import C_TYPES
from cgraph.runtime.cuda.context import Context
from cgraph.runtime.cuda.generated import KernelPlan
from cgraph.runtime.cuda.memory import ConstantStore, Memory, copy_async
from cgraph.runtime.cuda.ordering import whole_card
from cgraph.runtime.cuda.plan import Launch, Plan, Workshop
from cgraph.runtime.cuda.schedule import Schedule

_THREADS = 1 << 18
_LEAST_TIMED, _MAX_COPIES, _REPEATS = 200e-6, 20, 4


def check_kernel(function: str, buffers: Sequence[Buffer], sizes: Sequence[int]) -> CudaKernel:
    """A function of `checks.cuh`, for the type of the first buffer."""
    element = C_TYPES[buffers[0].dtype]
    entry = {
        "fill": f"({element}* data, Index count, Index seed) {{ fill(data, count, seed); }}",
        "compare": f"({element}* a, {element}* b, unsigned long long* worst, Index n) {{ compare(a, b, worst, n); }}",
    }[function]
    header = (resources.files(__package__) / "checks.cuh").read_text("utf-8")
    source = f'{header}\nextern "C" __global__ void {function}_kernel{entry}\n'
    return CudaKernel(f"{function}_kernel", source, tuple(buffers), tuple(sizes), min(sizes[0], _THREADS))


class Bench:
    """The first plans that it runs are the reference."""

    def __init__(
        self, kernel: Kernel, dims: Dims, context: Context, workshop: Workshop, constants: ConstantStore
    ) -> None:
        self._dims, self._context, self._workshop, self._constants = dims, context, workshop, constants
        self._stream = context.stream.ptr
        self._inputs = self._whole([view for view in kernel.inputs if not view.is_constant])
        self._outputs = self._whole(kernel.outputs)
        self._expected: list[Memory] = []
        self._worst = Memory(16)

    def error(self, plans: Sequence[Plan]) -> float:
        """Run once, and give the largest error in any output, as a share of that output's largest value."""
        schedule = self._prepare(plans)
        self._context.run(schedule, (), self._stream)
        found = [schedule.address(view, self._context.arena.address) for view in self._outputs]
        if not self._expected:
            self._expected = [Memory(evaluate(view.bytes, self._dims)) for view in self._outputs]
            for address, memory in zip(found, self._expected):
                copy_async(memory.address, address, memory.size, self._stream)
        return max(map(self._compare, self._outputs, found, self._expected))

    def seconds(self, plans: Sequence[Plan], hopeless: float) -> float:
        """The best of a few replays, each long enough to measure. Beyond `hopeless`, one is enough."""
        schedule, context = self._prepare(plans), self._context
        if not schedule.capturable:
            return self._timed(lambda: context.run(schedule, (), self._stream), contextlib.nullcontext())

        def replay(copies: int, repeats: int) -> float:
            graph = context.capture(*[schedule] * copies)
            graph.upload(context.stream)
            launch, card = functools.partial(graph.launch, context.stream), whole_card(self._workshop.gpu)
            return min(self._timed(launch, card.turn(self._stream)) for _ in range(repeats)) / copies

        once = replay(1, 1)
        return once if once > hopeless else replay(min(math.ceil(_LEAST_TIMED / once), _MAX_COPIES), _REPEATS)

    def _whole(self, views: Sequence[View]) -> list[View]:
        sizes = {view.buffer: evaluate(view.buffer.elements, self._dims) for view in views}
        return [View(buffer, (size,), (1,)) for buffer, size in sizes.items()]

    def _prepare(self, plans: Sequence[Plan]) -> Schedule:
        """With the inputs filled in and kept for repeated runs, and the outputs spoilt so that any gap shows."""
        views = [*self._inputs, *self._outputs]
        schedule = Schedule(plans, views, views, self._dims, self._constants)
        self._context.reserve(schedule.arena_bytes)
        for seed, view in enumerate(views):
            self._check("fill", {view.buffer: schedule.address(view, self._context.arena.address)}, view, seed)
        return schedule

    def _compare(self, view: View, found: int, expected: Memory) -> float:
        twin, worst = allocate(view.dtype, view.shape).buffer, np.zeros(2)
        copy_async(self._worst.address, worst.ctypes.data, worst.nbytes, self._stream)
        addresses = {view.buffer: found, twin: expected.address, Buffer(DType.F64, 2): self._worst.address}
        self._check("compare", addresses, view)
        copy_async(worst.ctypes.data, self._worst.address, worst.nbytes, self._stream)
        self._context.stream.synchronize()
        return float(worst[0] and (worst[0] / worst[1] if worst[1] else math.inf))

    def _check(self, function: str, addresses: dict[Buffer, int], view: View, *more: int) -> None:
        kernel = check_kernel(function, list(addresses), [evaluate(view.shape[0], self._dims), *more])
        KernelPlan.of(kernel, self._dims, self._workshop).launch(Launch(addresses.__getitem__, 0, None, self._stream))

    def _timed(self, launch: Any, turn: contextlib.AbstractContextManager[None]) -> float:
        start, stop = cupy.cuda.Event(), cupy.cuda.Event()
        with turn:
            start.record(self._context.stream)
            launch()
            stop.record(self._context.stream)
        stop.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, stop)) / 1e3
