"""Runs a lowered program on one GPU."""

import gc
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cudnn
import cupy
import numpy as np

from cgraph.compiler.ir.graph import Arrays
from cgraph.compiler.ir.sizes import Dims, all_fixed, fixed
from cgraph.compiler.ir.types import DType
from cgraph.compiler.lowering.program import Program
from cgraph.compiler.lowering.views import View
from cgraph.runtime.arrays import NUMPY, library_of
from cgraph.runtime.binding import on_host
from cgraph.runtime.cuda.handles import lease_handle
from cgraph.runtime.cuda.memory import ConstantStore, Memory, copy_async
from cgraph.runtime.cuda.plan import Refused
from cgraph.runtime.cuda.schedule import Schedule
from cgraph.runtime.errors import DeviceError, InputError
from cgraph.runtime.explain import Choice

_MAX_SHAPES = 64
_runtime = cupy.cuda.runtime
_FAILURES = (Refused, RuntimeError, cupy.cuda.memory.OutOfMemoryError, cudnn.cudnnGraphNotSupportedError)


@dataclass
class _Shape:
    schedule: Schedule
    has_run: bool = False
    graph: Any = None


class CudaBackend:
    """Calls take turns in one arena. Each is queued on its caller's stream, behind the call before it."""

    def __init__(self, program: Program, input_names: Sequence[str], constants: Arrays, gpu: int) -> None:
        self._program, self._names, self._constants, self._gpu = program, input_names, ConstantStore(constants), gpu
        self._shapes: OrderedDict[frozenset[tuple[str, int]], _Shape] = OrderedDict()
        self._lock = threading.Lock()
        with self._turn():
            self._arena = Memory(0)
            self._own_stream = cupy.cuda.Stream(non_blocking=True)
            self._last_call = cupy.cuda.Event(disable_timing=True)

    def choices(self, dims: Dims) -> list[Choice]:
        with self._turn():
            return self._shape(dims).schedule.choices

    def run(self, inputs: Sequence[Any], dims: Dims) -> list[Any]:
        on_gpu = [array for name, array in zip(self._names, inputs) if self._is_here(name, array)]
        with self._turn():
            shape = self._shape(dims)
            self._reserve(shape.schedule.arena_bytes)
            sources = [
                self._borrow(*each) for each in zip(self._names, inputs, (v.dtype for v in shape.schedule.inputs))
            ]
            stream, *others = dict.fromkeys(library_of(a).stream(self._gpu) for a in on_gpu) or [self._own_stream.ptr]
            results = [self._result(view, on_gpu, inputs) for view in shape.schedule.outputs]
            self._follow(stream, others)
            try:
                for view, (_, address) in zip(shape.schedule.inputs, sources):
                    copy_async(self._address(shape, view), address, _bytes(view), stream)
                self._launch(shape, stream)
                for view, (_, address) in zip(shape.schedule.outputs, results):
                    copy_async(address, self._address(shape, view), _bytes(view), stream)
            finally:
                _runtime.eventRecord(self._last_call.ptr, stream)
            for other in others:
                _runtime.streamWaitEvent(other, self._last_call.ptr)
            if not on_gpu or any(isinstance(holder, np.ndarray) for holder, _ in sources):
                self._last_call.synchronize()
            return [finish() for finish, _ in results]

    @contextmanager
    def _turn(self) -> Iterator[None]:
        try:
            with self._lock, cupy.cuda.Device(self._gpu):
                yield
        except _FAILURES as error:
            raise DeviceError(f"cuda:{self._gpu} failed: {error}") from error

    def _is_here(self, name: str, array: Any) -> bool:
        gpu = library_of(array).gpu(array)
        if gpu not in (None, self._gpu):
            raise InputError(f"the input `{name}` is on cuda:{gpu}, but the model is on cuda:{self._gpu}")
        return gpu is not None

    def _shape(self, dims: Dims) -> _Shape:
        key = frozenset(dims.items())
        if key not in self._shapes:
            self._shapes[key] = _Shape(Schedule(self._program, dims, self._constants, self._gpu, self._own_stream.ptr))
            if len(self._shapes) > _MAX_SHAPES:
                self._last_call.synchronize()
                self._shapes.popitem(last=False)
        self._shapes.move_to_end(key)
        return self._shapes[key]

    def _reserve(self, size: int) -> None:
        if size > self._arena.size:
            self._last_call.synchronize()
            for shape in self._shapes.values():
                shape.graph = None  # it holds addresses in the old arena
            self._arena = Memory(0)
            self._arena = Memory(size)

    def _address(self, shape: _Shape, view: View) -> int:
        return shape.schedule.address(view.buffer, self._arena.address) + fixed(view.offset) * view.dtype.bytes

    def _borrow(self, name: str, array: Any, dtype: DType) -> tuple[object, int]:
        library = library_of(array)
        if library.gpu(array) is not None and (borrowed := library.borrow(array, dtype)):
            return borrowed
        host = np.ascontiguousarray(on_host(name, array, dtype))
        return host, host.ctypes.data

    def _result(self, view: View, on_gpu: Sequence[Any], inputs: Sequence[Any]) -> tuple[Callable[[], Any], int]:
        if on_gpu:
            return library_of(on_gpu[0]).empty(all_fixed(view.shape), view.dtype, self._gpu)
        host = np.empty(all_fixed(view.shape), view.dtype.numpy)
        like = next((array for array in inputs if library_of(array) is not NUMPY), None)
        return lambda: library_of(like).from_host(host, like), host.ctypes.data

    def _follow(self, stream: int, others: Sequence[int]) -> None:
        """Queue `stream` behind the last call, and behind the streams of inputs from other libraries."""
        _runtime.streamWaitEvent(stream, self._last_call.ptr)
        for other in others:
            ready = cupy.cuda.Event(disable_timing=True)
            _runtime.eventRecord(ready.ptr, other)
            _runtime.streamWaitEvent(stream, ready.ptr)

    def _launch(self, shape: _Shape, stream: int) -> None:
        if shape.graph is None and shape.has_run and shape.schedule.capturable:
            shape.graph = self._capture(shape.schedule)
        if shape.graph is None:
            with lease_handle(self._gpu, stream) as handle:
                shape.schedule.launch(self._arena.address, handle)
            shape.has_run = True
        else:
            _runtime.graphLaunch(shape.graph.graphExec, stream)

    def _capture(self, schedule: Schedule) -> Any:
        # Collecting another model would free its memory, which this thread may not do while it captures.
        collecting = gc.isenabled()
        gc.disable()
        try:
            with lease_handle(self._gpu, self._own_stream.ptr) as handle:
                self._own_stream.begin_capture(_runtime.streamCaptureModeThreadLocal)
                try:
                    schedule.launch(self._arena.address, handle)
                finally:
                    graph = self._own_stream.end_capture()
        finally:
            if collecting:
                gc.enable()
        return graph


def _bytes(view: View) -> int:
    return math.prod(all_fixed(view.shape)) * view.dtype.bytes
