"""Runs a lowered program on one GPU, for any number of threads."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import cupy
import numpy as np

from cgraph.compiler.ir.graph import Arrays
from cgraph.compiler.ir.sizes import Dims
from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.ir.types import Array, DType
from cgraph.compiler.lowering.program import Alternative, Kernel, Program
from cgraph.compiler.lowering.target import Device
from cgraph.grammar.diagnostics import quoted
from cgraph.runtime.arrays import Library, library_of, like_inputs
from cgraph.runtime.binding import on_host
from cgraph.runtime.caches.cache import Cache
from cgraph.runtime.caches.memory import Lru
from cgraph.runtime.cuda import libraries
from cgraph.runtime.cuda.capture import capturing_stream, keep_for_graph, refuse_in_capture, relaxed, release_unused
from cgraph.runtime.cuda.carry import Carry
from cgraph.runtime.cuda.context import FAILURES, Context
from cgraph.runtime.cuda.contexts import Contexts
from cgraph.runtime.cuda.driver import describe_device
from cgraph.runtime.cuda.memory import ConstantStore
from cgraph.runtime.cuda.ordering import queue_behind
from cgraph.runtime.cuda.plan import Barred, LaunchRefused
from cgraph.runtime.cuda.planner import Planner
from cgraph.runtime.cuda.profiler import profile
from cgraph.runtime.cuda.schedule import Schedule
from cgraph.runtime.cuda.tracer import trace
from cgraph.runtime.cuda.tuner import tune
from cgraph.runtime.errors import DeviceError, InputError
from cgraph.runtime.explain import Choice
from cgraph.runtime.numpy_backend import Traced
from cgraph.runtime.profile import KernelTime
from cgraph.runtime.settings import Settings

Result = TypeVar("Result")
_MAX_SHAPES = 256
_SMALL_BYTES = 1 << 16
_NO_PUSH = "a stream cannot be pushed to while a CUDA graph is being captured"
_OTHER_STREAM = "while a CUDA graph is being captured, the inputs must be GPU arrays of the library that captures it"


@dataclass
class _Call:
    """The memory of one call. `on_card` repeats its `addresses`, with 0 for any on the host."""

    addresses: tuple[int, ...]
    on_card: tuple[int, ...]
    holders: list[object]
    results: list[Callable[[], Any]]
    must_wait: bool


class CudaBackend:
    def __init__(self, program: Program, names: Sequence[str], constants: Arrays, settings: Settings, gpu: int) -> None:
        self._names, self._gpu = names, gpu
        self._planner = Planner(program, settings.limits, gpu, _cache(settings, gpu), ConstantStore(constants))
        self._schedules: Lru[Schedule] = Lru(_MAX_SHAPES)
        self._recent: tuple[Dims, Barred, Schedule] | None = None
        self._barred: dict[int, Barred] = {}  # by stream
        self._contexts = Contexts(gpu)

    def choices(self, dims: Dims) -> Sequence[Choice]:
        return self._on_device(self._schedule, dims).choices

    def tune(self, dims: Dims) -> str:
        refuse_in_capture(self._gpu, "a model cannot be tuned")
        try:
            return self._on_device(tune, dims, self._planner)
        finally:
            self._schedules.clear()
            self._recent = None

    def carry(self, initial: Sequence[Array]) -> Carry:
        refuse_in_capture(self._gpu, "a stream cannot be pushed to")
        return self._on_device(lambda dims: Carry(initial), {})

    def run(self, inputs: Sequence[Any], dims: Dims, carry: Carry | None = None) -> list[Any]:
        return self._on_device(self._call, dims, inputs, carry)

    def profile(self, inputs: Sequence[Any], dims: Dims) -> list[KernelTime]:
        refuse_in_capture(self._gpu, "a model cannot be profiled")
        return self._on_device(self._profile, dims, inputs)

    def trace(self, inputs: Sequence[Array], dims: Dims) -> tuple[list[Traced], list[Array]]:
        refuse_in_capture(self._gpu, "a model cannot be compared")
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
        run = functools.partial(self._run_and_wait, inputs)
        return profile(self._planner.program.with_dims(dims), self._schedule(dims), run)

    def _trace(self, dims: Dims, inputs: Sequence[Array]) -> tuple[list[Traced], list[Array]]:
        return trace(self._planner.program, dims, self._schedule(dims), functools.partial(self._run_and_wait, inputs))

    def _run_and_wait(self, inputs: Sequence[Any], schedule: Schedule) -> list[Any]:
        on_gpu = self._libraries(inputs)
        return self._run(schedule, inputs, on_gpu, [library.stream(self._gpu) for library in on_gpu], wait=True)

    def _call(self, dims: Dims, inputs: Sequence[Any], carry: Carry | None) -> list[Any]:
        """After a launch that the driver refuses, it plans again without that engine."""
        on_gpu = self._libraries(inputs)
        streams = [library.stream(self._gpu) for library in on_gpu]
        stream, captured = streams[0] if streams else 0, capturing_stream(self._gpu)
        if captured:
            if carry or {*streams} != {captured} or not all(library.frees_in_order for library in on_gpu):
                raise DeviceError(_NO_PUSH if carry else _OTHER_STREAM)
            return relaxed(self._record, dims, inputs, on_gpu, captured)
        while True:
            barred = self._barred.get(stream, ())
            schedule = self._schedule(dims, barred)
            try:
                return self._run(schedule, inputs, on_gpu, streams, carry)
            except LaunchRefused as refusal:
                self._barred[stream] = (*barred, (refusal.engine, str(refusal)))

    def _run(
        self,
        schedule: Schedule,
        inputs: Sequence[Any],
        on_gpu: Sequence[Library],
        streams: Sequence[int],
        carry: Carry | None = None,
        wait: bool = False,
    ) -> list[Any]:
        """On the first of the callers' `streams`, in order with the others."""
        call = self._gather(schedule, inputs, on_gpu, carry)

        def launch(context: Context) -> None:
            stream, *others = streams or [context.stream.ptr]
            for other in others:
                queue_behind(stream, other)
            if carry:
                carry.pass_to(context.calls, stream)
            context.run(schedule, call.addresses, stream, call.on_card)
            for other in others:
                queue_behind(other, stream)
            if wait or call.must_wait:
                context.wait()

        self._contexts.lend(launch)
        if carry:
            carry.advance()
        return [finish() for finish in call.results]

    def _record(self, dims: Dims, inputs: Sequence[Any], on_gpu: Sequence[Library], stream: int) -> list[Any]:
        """Add the call to the graph that the caller is capturing. Its arena comes from the caller's allocator."""
        schedule = self._schedule(dims, self._barred.get(stream, ()))
        call = self._gather(schedule, inputs, on_gpu, None)
        if apart := [name for name, *places in zip(self._names, call.addresses, call.on_card) if len({*places}) > 1]:
            raise DeviceError(f"while a CUDA graph is being captured, {quoted(apart)} must be on the GPU")
        arena, address = on_gpu[0].empty((schedule.arena_bytes,), DType.BOOL, self._gpu)
        keep_for_graph(stream, schedule if all(each.keeps_for_graphs for each in on_gpu) else (schedule, arena, call))
        self._contexts.lend_first(lambda context: context.record(schedule, call.addresses, stream, address))
        return [finish() for finish in call.results]

    def _libraries(self, inputs: Sequence[Any]) -> list[Library]:
        """Those of the inputs that lie on a GPU."""
        found: list[Library] = []
        for name, array in zip(self._names, inputs):
            library = library_of(array)
            if (gpu := library.gpu(array)) is not None and gpu != self._gpu:
                raise InputError(f"the input `{name}` is on cuda:{gpu}, but the model is on cuda:{self._gpu}")
            if gpu is not None and library not in found:
                found.append(library)
        return found

    def _gather(
        self, schedule: Schedule, inputs: Sequence[Any], on_gpu: Sequence[Library], carry: Carry | None
    ) -> _Call:
        holders, sources, on_card, wait = [], [], [], not on_gpu
        for name, array, dtype in zip(self._names, inputs, schedule.input_types):
            library, borrowed = library_of(array), None
            if library.gpu(array) is not None:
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
        in_place = (*on_card, *now, *(targets if on_gpu else [0] * len(targets)), *next)
        return _Call((*sources, *now, *targets, *next), in_place, holders, [finish for finish, _ in results], wait)

    def _schedule(self, dims: Dims, barred: Barred = ()) -> Schedule:
        recent = self._recent
        if recent is None or (recent[0] is not dims and recent[0] != dims) or recent[1] != barred:
            schedule = self._schedules.get((frozenset(dims.items()), barred), lambda: self._plan(dims, barred))
            recent = self._recent = dims, barred, schedule
        return recent[2]

    def _plan(self, dims: Dims, barred: Barred) -> Schedule:
        if not capturing_stream(self._gpu):
            release_unused()
            return self._planner.schedule(dims, barred)
        if not all(
            each.is_plain and not any(leaves(each, Kernel)) for each in leaves(self._planner.program, Alternative)
        ):
            raise DeviceError("call the model once at this shape first: it cannot be planned in a CUDA graph's capture")
        return relaxed(self._planner.schedule, dims, barred, False)


def device_of(settings: Settings, gpu: int) -> Device:
    refuse_in_capture(gpu, "a model cannot be compiled")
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
