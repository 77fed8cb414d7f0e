"""Runs a lowered program on one GPU, for any number of threads."""

import queue
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np

from cgraph.compiler.ir.graph import Arrays
from cgraph.compiler.ir.sizes import Dims, all_fixed
from cgraph.compiler.ir.types import DType
from cgraph.compiler.lowering.program import Program
from cgraph.compiler.lowering.views import View
from cgraph.runtime.arrays import NUMPY, Library, library_of
from cgraph.runtime.binding import on_host
from cgraph.runtime.caches.memory import Lru
from cgraph.runtime.cuda.context import FAILURES, Context
from cgraph.runtime.cuda.memory import ConstantStore
from cgraph.runtime.cuda.ordering import queue_behind
from cgraph.runtime.cuda.planner import Planner
from cgraph.runtime.cuda.schedule import Schedule
from cgraph.runtime.cuda.tuner import tune
from cgraph.runtime.errors import DeviceError, InputError
from cgraph.runtime.explain import Choice
from cgraph.runtime.settings import Settings

_MAX_SHAPES = 256
_MAX_CONTEXTS = 4


class CudaBackend:
    def __init__(self, program: Program, names: Sequence[str], constants: Arrays, settings: Settings, gpu: int) -> None:
        self._names, self._gpu = names, gpu
        self._planner = Planner(program, settings, gpu, ConstantStore(constants))
        self._schedules: Lru[Schedule] = Lru(_MAX_SHAPES)
        # Last in, first out: a second context is made only when two calls overlap.
        self._contexts: queue.LifoQueue[Context | None] = queue.LifoQueue()
        for _ in range(_MAX_CONTEXTS):
            self._contexts.put(None)

    def choices(self, dims: Dims) -> Sequence[Choice]:
        with self._on_device(dims):
            return self._schedule(dims).choices

    def tune(self, dims: Dims) -> str:
        with self._on_device(dims):
            try:
                return tune(self._planner, dims)
            finally:
                self._schedules.clear()

    def run(self, inputs: Sequence[Any], dims: Dims) -> list[Any]:
        on_gpu = [library for name, array in zip(self._names, inputs) if (library := self._library_here(name, array))]
        with self._on_device(dims):
            schedule = self._schedule(dims)
            borrowed = [
                self._borrow(name, array, v.dtype) for name, array, v in zip(self._names, inputs, schedule.inputs)
            ]
            results = [self._result(view, on_gpu, inputs) for view in schedule.outputs]
            streams = [library.stream(self._gpu) for library in dict.fromkeys(on_gpu)]
            context = self._contexts.get()
            try:
                context = context or Context(self._gpu)
                stream, *others = streams or [context.stream.ptr]
                for other in others:
                    queue_behind(stream, other)
                context.run(schedule, [address for _, address in borrowed], [address for _, address in results], stream)
                for other in others:
                    queue_behind(other, stream)
                if not on_gpu or any(isinstance(holder, np.ndarray) for holder, _ in borrowed):
                    context.wait()
            finally:
                self._contexts.put(context)
            return [finish() for finish, _ in results]

    @contextmanager
    def _on_device(self, dims: Dims) -> Iterator[None]:
        try:
            with cupy.cuda.Device(self._gpu):
                yield
        except (DeviceError, *FAILURES) as error:
            where = "".join(f", {name} = {size}" for name, size in dims.items())
            raise DeviceError(f"on cuda:{self._gpu}{where}: {error}") from error

    def _schedule(self, dims: Dims) -> Schedule:
        return self._schedules.get(frozenset(dims.items()), lambda: self._planner.schedule(dims))

    def _library_here(self, name: str, array: Any) -> Library | None:
        """The array's library, if it is on the GPU."""
        library = library_of(array)
        gpu = library.gpu(array)
        if gpu not in (None, self._gpu):
            raise InputError(f"the input `{name}` is on cuda:{gpu}, but the model is on cuda:{self._gpu}")
        return None if gpu is None else library

    def _borrow(self, name: str, array: Any, dtype: DType) -> tuple[object, int]:
        library = library_of(array)
        if library.gpu(array) is not None and (borrowed := library.borrow(array, dtype)):
            return borrowed
        host = np.ascontiguousarray(on_host(name, array, dtype))
        return host, host.ctypes.data

    def _result(self, view: View, on_gpu: Sequence[Library], inputs: Sequence[Any]) -> tuple[Callable[[], Any], int]:
        if on_gpu:
            return on_gpu[0].empty(all_fixed(view.shape), view.dtype, self._gpu)
        try:
            host = np.empty(all_fixed(view.shape), view.dtype.numpy)
        except MemoryError:
            raise DeviceError(f"cannot allocate {view.bytes:,} bytes on the host for a result") from None
        like = next((array for array in inputs if library_of(array) is not NUMPY), None)
        return lambda: library_of(like).from_host(host, like), host.ctypes.data
