"""Runs a lowered program on one GPU, for any number of threads."""

import functools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import cupy
import numpy as np

from cgraph.compiler.ir.graph import Arrays
from cgraph.compiler.ir.sizes import Dims
from cgraph.compiler.ir.types import Array, DType
from cgraph.compiler.lowering.program import Program
from cgraph.compiler.lowering.target import Device
from cgraph.runtime.arrays import Library, library_of, like_inputs
from cgraph.runtime.binding import on_host
from cgraph.runtime.caches.cache import Cache
from cgraph.runtime.caches.memory import Lru
from cgraph.runtime.cuda import libraries
from cgraph.runtime.cuda.carry import Carry
from cgraph.runtime.cuda.context import FAILURES, Context
from cgraph.runtime.cuda.driver import describe_device
from cgraph.runtime.cuda.memory import ConstantStore
from cgraph.runtime.cuda.ordering import queue_behind
from cgraph.runtime.cuda.planner import Planner
from cgraph.runtime.cuda.profiler import profile
from cgraph.runtime.cuda.schedule import Schedule
from cgraph.runtime.cuda.tracer import trace
from cgraph.runtime.cuda.tuner import tune
from cgraph.runtime.errors import DeviceError, InputError, OutOfMemory
from cgraph.runtime.explain import Choice
from cgraph.runtime.numpy_backend import Traced
from cgraph.runtime.profile import KernelTime
from cgraph.runtime.settings import Settings

Result = TypeVar("Result")
_MAX_SHAPES = 256
_MAX_CONTEXTS = 4
_SMALL_BYTES = 1 << 16


class CudaBackend:
    def __init__(self, program: Program, names: Sequence[str], constants: Arrays, settings: Settings, gpu: int) -> None:
        self._names, self._gpu, self._strict = names, gpu, settings.true_f32
        self._planner = Planner(program, settings.limits, gpu, _cache(settings, gpu), ConstantStore(constants))
        self._schedules: Lru[Schedule] = Lru(_MAX_SHAPES)
        self._recent: tuple[Dims, Schedule] | None = None
        # The last context to be returned is the next to be lent, so a second is made only when two calls overlap.
        self._idle: list[Context] = []
        self._gathering = threading.Lock()
        self._leases: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(_MAX_CONTEXTS):
            self._leases.put(None)

    def choices(self, dims: Dims) -> Sequence[Choice]:
        return self._on_device(self._schedule, dims).choices

    def tune(self, dims: Dims) -> str:
        try:
            return self._on_device(tune, dims, self._planner)
        finally:
            self._schedules.clear()
            self._recent = None

    def carry(self, initial: Sequence[Array]) -> Carry:
        return self._on_device(lambda dims: Carry(initial), {})

    def run(self, inputs: Sequence[Any], dims: Dims, carry: Carry | None = None) -> list[Any]:
        return self._on_device(self._run, dims, inputs, carry)

    def profile(self, inputs: Sequence[Any], dims: Dims) -> list[KernelTime]:
        return self._on_device(self._profile, dims, inputs)

    def trace(self, inputs: Sequence[Array], dims: Dims) -> tuple[list[Traced], list[Array]]:
        return self._on_device(self._trace, dims, inputs)

    def _on_device(self, work: Callable[..., Result], dims: Dims, *arguments: object) -> Result:
        try:
            if cupy.cuda.runtime.getDevice() == self._gpu:
                return work(dims, *arguments)
            with cupy.cuda.Device(self._gpu):
                return work(dims, *arguments)
        except (DeviceError, *FAILURES) as error:
            where = "".join(f", {name} = {size}" for name, size in dims.items() if name.isidentifier())
            raise DeviceError(f"on cuda:{self._gpu}{where}: {error}") from error

    def _profile(self, dims: Dims, inputs: Sequence[Any]) -> list[KernelTime]:
        def run(schedule: Schedule) -> None:
            self._run(dims, inputs, None, schedule, wait=True)

        return profile(self._planner.program.with_dims(dims), self._schedule(dims), self._strict, run)

    def _trace(self, dims: Dims, inputs: Sequence[Array]) -> tuple[list[Traced], list[Array]]:
        def run(schedule: Schedule) -> list[Array]:
            return self._run(dims, inputs, None, schedule, wait=True)

        return trace(self._planner.program, dims, self._schedule(dims), self._strict, run)

    def _run(
        self,
        dims: Dims,
        inputs: Sequence[Any],
        carry: Carry | None,
        schedule: Schedule | None = None,
        wait: bool = False,
    ) -> list[Any]:
        schedule = schedule or self._schedule(dims)
        holders, sources, on_card = [], [], []
        on_gpu: list[Library] = []
        for name, array, dtype in zip(self._names, inputs, schedule.input_types):
            library, borrowed = library_of(array), None
            if (gpu := library.gpu(array)) is not None:
                if gpu != self._gpu:
                    raise InputError(f"the input `{name}` is on cuda:{gpu}, but the model is on cuda:{self._gpu}")
                if library not in on_gpu:
                    on_gpu.append(library)
                borrowed = library.borrow(array, dtype)
                wait |= not library.frees_in_order
            on_card.append(borrowed[1] if borrowed else 0)
            if borrowed is None:
                # The driver takes pageable memory before it returns, so a copy of our own needs no waiting for.
                host = on_host(name, array, dtype)
                small = host.nbytes <= _SMALL_BYTES
                host, wait = np.array(host, order="C", copy=small or None), wait or not small
                borrowed = host, host.ctypes.data
            holders.append(borrowed[0])
            sources.append(borrowed[1])
        results = [
            on_gpu[0].empty(shape, dtype, self._gpu) if on_gpu else _on_host(shape, dtype, inputs)
            for shape, dtype in schedule.output_types
        ]
        targets = [address for _, address in results]
        now, next = carry.blocks(schedule) if carry else ((), ())
        addresses = (*sources, *now, *targets, *next)
        in_place = (*on_card, *now, *(targets if on_gpu else [0] * len(targets)), *next)
        streams = [library.stream(self._gpu) for library in on_gpu]
        call = (schedule, addresses, in_place, streams, wait or not on_gpu, carry)
        try:
            self._leases.get()
            try:
                self._launch(*call)
            finally:
                self._leases.put(None)
        except OutOfMemory:
            with self._every_lease():
                self._idle.clear()  # the other contexts' arenas may be what is in the way
                self._launch(*call)
        if carry:
            carry.advance()
        return [finish() for finish, _ in results]

    @contextmanager
    def _every_lease(self) -> Iterator[None]:
        with self._gathering, ExitStack() as leases:
            for _ in range(_MAX_CONTEXTS):
                leases.callback(self._leases.put, self._leases.get())
            yield

    def _launch(
        self,
        schedule: Schedule,
        addresses: tuple[int, ...],
        on_card: tuple[int, ...],
        streams: list[int],
        wait: bool,
        carry: Carry | None,
    ) -> None:
        """On the first of the callers' `streams`, in order with the others."""
        try:
            context = self._idle.pop()
        except IndexError:
            context = Context(self._gpu)
        try:
            stream, *others = streams or [context.stream.ptr]
            for other in others:
                queue_behind(stream, other)
            if carry:
                carry.pass_to(context.calls, stream)
            context.run(schedule, addresses, stream, on_card)
            for other in others:
                queue_behind(other, stream)
            if wait:
                context.wait()
        finally:
            self._idle.append(context)

    def _schedule(self, dims: Dims) -> Schedule:
        recent = self._recent
        if recent is None or (recent[0] is not dims and recent[0] != dims):
            schedule = self._schedules.get(frozenset(dims.items()), lambda: self._planner.schedule(dims))
            recent = self._recent = dims, schedule
        return recent[1]


def device_of(settings: Settings, gpu: int) -> Device:
    try:
        return describe_device(gpu, _cache(settings, gpu))
    except FAILURES as error:
        raise DeviceError(f"on cuda:{gpu}: {error}") from error


def _cache(settings: Settings, gpu: int) -> Cache:
    return Cache(settings.cache_folder, libraries.environment(gpu), gpu)


def _on_host(shape: tuple[int, ...], dtype: DType, inputs: Sequence[Any]) -> tuple[Callable[[], Any], int]:
    """Like `Library.empty`, for a result that goes back to the host."""
    try:
        host = np.empty(shape, dtype.numpy)
    except MemoryError as error:
        raise DeviceError(f"the host is out of memory: {error}") from None
    return functools.partial(like_inputs, host, inputs), host.ctypes.data
