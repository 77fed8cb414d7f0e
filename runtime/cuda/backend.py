"""Runs a lowered program on one GPU, for any number of threads."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import cupy

from cgraph.compiler.imports import LazyModule
from cgraph.compiler.ir.graph import Arrays
from cgraph.compiler.ir.sizes import Dims
from cgraph.compiler.ir.types import Array
from cgraph.compiler.kernels.program import Program
from cgraph.compiler.kernels.target import Device
from cgraph.runtime.caches.cache import Cache
from cgraph.runtime.cuda.call import Call
from cgraph.runtime.cuda.context import FAILURES, Context
from cgraph.runtime.cuda.context_pool import ContextPool
from cgraph.runtime.cuda.device import libraries
from cgraph.runtime.cuda.device.capture import (
    capturing_stream,
    keep_for_graph,
    refuse_in_capture,
    relaxed,
)
from cgraph.runtime.cuda.device.driver import describe_device
from cgraph.runtime.cuda.device.memory import ConstantStore, Uploads
from cgraph.runtime.cuda.device.refusals import LaunchRefused
from cgraph.runtime.cuda.executable import Executable
from cgraph.runtime.cuda.planner import Planner
from cgraph.runtime.cuda.plans.plan import Barred
from cgraph.runtime.cuda.shapes import Shapes
from cgraph.runtime.cuda.stream_state import StreamState
from cgraph.runtime.errors import DeviceError
from cgraph.runtime.inputs import binding
from cgraph.runtime.inputs.arrays import library_of
from cgraph.runtime.records import Choice, KernelTime, Traced
from cgraph.runtime.settings import Settings

if TYPE_CHECKING:
    from cgraph.runtime.cuda.measuring import profiler, tracer, tuner
else:  # a model that is only called needs none of these
    profiler = LazyModule("cgraph.runtime.cuda.measuring.profiler")
    tracer = LazyModule("cgraph.runtime.cuda.measuring.tracer")
    tuner = LazyModule("cgraph.runtime.cuda.measuring.tuner")

Result = TypeVar("Result")
_NO_PUSH = "a stream cannot be pushed to"


class CudaBackend:
    """One lowered program on one GPU. It plans each shape when it first meets it, and keeps the executables.

    `names` are those of the program's inputs, and `constants` the values that were folded at load.
    """

    def __init__(
        self, program: Program, names: Sequence[str], constants: Arrays, uploads: Uploads, settings: Settings, gpu: int
    ) -> None:
        self._names, self._gpu = names, gpu
        self._types = [view.dtype for view in program.inputs[: len(program.inputs) - program.states]]
        store = ConstantStore(constants, uploads)
        self._planner = Planner(program, settings.limits, gpu, _cache(settings, gpu), store)
        self._shapes = Shapes(self._planner)
        self._barred: dict[int, Barred] = {}  # by stream
        self._contexts = ContextPool(gpu)

    def choices(self, dims: Dims) -> Sequence[Choice]:
        """How each kernel runs at a shape. It plans the shape if need be."""
        return self._on_device(self._shapes.executable, dims).choices

    def tune(self, dims: Dims) -> str:
        refuse_in_capture(self._gpu, "a model cannot be tuned")
        try:
            return self._on_device(tuner.tune, dims, self._planner)
        finally:
            self._shapes.clear()

    def stream_state(self, initial: Sequence[Array]) -> StreamState:
        """Put a new stream's initial state on the card."""
        refuse_in_capture(self._gpu, _NO_PUSH)
        return self._on_device(lambda dims: StreamState(initial), {})

    def run(self, inputs: Sequence[Any], dims: Dims, stream_state: StreamState | None = None) -> list[Any]:
        return self._on_device(self._call, dims, inputs, stream_state)

    def run_directly(
        self, inputs: Sequence[Any], bind: Callable[[binding.Shapes], Dims], stream_state: StreamState | None = None
    ) -> list[Any] | None:
        """A shortcut for the usual call, whose arguments are arrays that the card can read as they are.

        The `inputs` are unchecked, and `bind` gives the dimensions for their shapes. For any other call this gives
        `None`, and leaves it to `run`.
        """
        if not inputs or len(inputs) != len(self._types) or self._barred:
            return None
        library, gpu = library_of(inputs[0]), self._gpu
        if not (addresses := library.addresses(inputs, self._types, gpu)):
            return None
        dims, outputs = bind(binding.shapes_of(inputs)), []
        try:
            if cupy.cuda.runtime.getDevice() != gpu or capturing_stream(gpu):
                return None
            executable, stream = self._shapes.executable(dims, (), not stream_state), library.stream(gpu)
            read, written = stream_state.blocks(executable) if stream_state else ((), ())
            addresses += read
            for shape, dtype in executable.output_types:
                output, address = library.empty(shape, dtype, gpu)
                outputs.append(output)
                addresses.append(address)
            addresses += written

            def launch(context: Context) -> None:
                if stream_state:
                    stream_state.pass_to(context.calls, stream)
                context.run(executable, addresses, stream, tuple(addresses))
                executable.inspect(context.arena.address, stream)

            self._contexts.lend(launch)
        except LaunchRefused as refusal:
            self._bar(stream, refusal)
            return None
        except (DeviceError, *FAILURES) as error:
            raise failure(gpu, error, dims) from error
        if stream_state:
            stream_state.advance()
        return outputs

    def queue(self, block: int, size: int, dims: Dims, stream: int) -> None:
        """Queue a pool's program on `size` bytes of a control `block`. The caller has made the GPU current."""

        def launch(context: Context) -> None:
            context.run_on(executable, block, size, stream)
            executable.inspect(context.arena.address, stream)

        while True:
            executable = self._shapes.executable(dims, self._barred.get(stream, ()))
            try:
                return self._contexts.lend(launch)
            except LaunchRefused as refusal:
                self._bar(stream, refusal)

    def profile(self, inputs: Sequence[Any], dims: Dims) -> list[KernelTime]:
        refuse_in_capture(self._gpu, "a model cannot be profiled")
        return self._on_device(self._profile, dims, inputs)

    def trace(self, inputs: Sequence[Array], dims: Dims) -> tuple[list[Traced], list[Array]]:
        refuse_in_capture(self._gpu, "a model cannot be compared")
        return self._on_device(self._trace, dims, inputs)

    def _on_device(self, work: Callable[..., Result], dims: Dims, *arguments: object) -> Result:
        return on_device(self._gpu, work, dims, *arguments)

    def _profile(self, dims: Dims, inputs: Sequence[Any]) -> list[KernelTime]:
        run = functools.partial(self._run_and_wait, inputs)
        return profiler.profile(self._planner.program.with_dims(dims), self._shapes.executable(dims), run)

    def _trace(self, dims: Dims, inputs: Sequence[Array]) -> tuple[list[Traced], list[Array]]:
        return tracer.trace(
            self._planner.program, dims, self._shapes.executable(dims), functools.partial(self._run_and_wait, inputs)
        )

    def _run_and_wait(self, inputs: Sequence[Any], executable: Executable) -> list[Any]:
        call = Call(self._names, inputs, executable, self._gpu, None)
        call.must_wait = True
        self._contexts.lend(call.launch)
        return call.results()

    def _call(self, dims: Dims, inputs: Sequence[Any], stream_state: StreamState | None) -> list[Any]:
        """Run one call. If the driver refuses a launch, plan again without that engine, and retry."""
        if stream := capturing_stream(self._gpu):
            if stream_state:
                refuse_in_capture(self._gpu, _NO_PUSH)
            return relaxed(self._record, dims, inputs, stream)
        while True:
            barred = self._barred.get(self._stream_of(inputs), ()) if self._barred else ()
            executable = self._shapes.executable(dims, barred, not stream_state)  # a stream's shapes all come again
            call = Call(self._names, inputs, executable, self._gpu, stream_state)
            try:
                self._contexts.lend(call.launch)
                break
            except LaunchRefused as refusal:
                self._bar(self._stream_of(inputs), refusal)
        if stream_state:
            stream_state.advance()
        return call.results()

    def _bar(self, stream: int, refusal: LaunchRefused) -> None:
        self._barred[stream] = (*self._barred.get(stream, ()), (refusal.engine, str(refusal)))

    def _record(self, dims: Dims, inputs: Sequence[Any], stream: int) -> list[Any]:
        """Add the call to the graph that the caller is capturing. Its arena comes from the caller's allocator."""
        owners = [library_of(array) for array in inputs]
        for name, array, library in zip(self._names, inputs, owners):
            if not library.is_captured(array):
                raise DeviceError(f"`{name}` must be a GPU array of the library that is capturing a CUDA graph")
        if not inputs:
            raise DeviceError("a model without inputs cannot be called while a CUDA graph is being captured")
        executable = self._shapes.executable(dims, self._barred.get(stream, ()))
        call = Call(self._names, inputs, executable, self._gpu, None)
        borrowed = call.borrow_arena()
        context = self._contexts.lend_for_graph(lambda lent: lent.record(executable, call.addresses, stream, *borrowed))
        keep_for_graph(stream, (executable, context), () if all(each.keeps_for_graphs for each in owners) else call)
        return call.results()

    def _stream_of(self, inputs: Sequence[Any]) -> int:
        """The CUDA stream that a call on these inputs runs on, or 0 if they are all on the host."""
        on_gpu = (library for array in inputs if (library := library_of(array)).gpu(array) is not None)
        return next((library.stream(self._gpu) for library in on_gpu), 0)


def on_device(gpu: int, work: Callable[..., Result], dims: Dims, *arguments: object) -> Result:
    """Do `work` with a GPU as the current one, and turn any failure into a `DeviceError`."""
    try:
        if cupy.cuda.runtime.getDevice() == gpu:
            return work(dims, *arguments)
        with cupy.cuda.Device(gpu):
            return work(dims, *arguments)
    except (DeviceError, *FAILURES) as error:
        raise failure(gpu, error, dims) from error


def failure(gpu: int, error: BaseException, dims: Dims) -> DeviceError:
    where = "".join(f", {name} = {size}" for name, size in dims.items() if name.isidentifier())
    return DeviceError(f"on cuda:{gpu}{where}: {error}")


def device_of(settings: Settings, gpu: int) -> Device:
    """Describe the card for lowering, which takes a probe kernel the first time."""
    refuse_in_capture(gpu, "a model cannot be compiled")
    try:
        return describe_device(gpu, _cache(settings, gpu))
    except FAILURES as error:
        raise DeviceError(f"on cuda:{gpu}: {error}") from error


def _cache(settings: Settings, gpu: int) -> Cache:
    return Cache(settings.cache_folder, libraries.environment(gpu), gpu)
