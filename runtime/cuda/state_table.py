"""The table of a pool's states on a GPU."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import cupy
import numpy as np

from cgraph.compiler.ir.graph import Value
from cgraph.compiler.ir.sizes import Dims
from cgraph.compiler.ir.types import Array, DType
from cgraph.compiler.kernels.state_table import MAX_IN_F32, StateLayout
from cgraph.runtime.cuda.arena import end_to_end
from cgraph.runtime.cuda.backend import failure, on_device
from cgraph.runtime.cuda.call import Operands
from cgraph.runtime.cuda.context import FAILURES
from cgraph.runtime.cuda.device.capture import capturing_stream, refuse_in_capture
from cgraph.runtime.cuda.device.memory import Memory, Pinner, copy_async
from cgraph.runtime.cuda.device.ordering import Turnstile
from cgraph.runtime.errors import DeviceError
from cgraph.runtime.inputs.arrays import library_of
from cgraph.runtime.state_table import Part, ResultType

Result = TypeVar("Result")
_NO_CAPTURE = "a pool cannot be used"


class CudaTable:
    """Like `NumpyTable`, in the card's memory. Its kernels read and write the caller's arrays in place.

    Arrays on the host go through a staging block.
    """

    least_rows = 16

    def __init__(self, places: int, gpu: int) -> None:
        self._places, self._gpu, self._tables = places, gpu, dict[StateLayout, Memory]()
        self._turns, self._stream, self._staging, self._pinner = self._on_device(
            lambda _: (Turnstile(), cupy.cuda.Stream(non_blocking=True), Memory(0), Pinner())
        )

    def reserve(self, layout: StateLayout) -> None:
        self._tables[layout] = self._on_device(lambda _: Memory(self._places * layout.bytes))

    def write(self, layout: StateLayout, place: int, state: Sequence[Array]) -> None:
        block, stream = layout.packed(state), self._stream.ptr
        copy = self._tables[layout].address + place * block.size, block.ctypes.data, block.size, stream
        self._on_device(lambda _: self._turns.run(stream, copy_async, *copy))

    def run(
        self, parts: Sequence[Part], inputs: Mapping[str, Value], chunks: Sequence[Any], types: Mapping[int, ResultType]
    ) -> dict[int, Any]:
        return self._on_device(self._run, parts, inputs, chunks, types)

    def addresses(self, chunks: Sequence[Any], dtypes: Sequence[DType]) -> list[int] | None:
        return library_of(chunks[0]).addresses(chunks, dtypes, self._gpu) if len(chunks) == len(dtypes) else None

    def run_directly(
        self, part: Part, chunks: Sequence[Any], addresses: Sequence[int], types: Mapping[int, ResultType]
    ) -> dict[int, Any] | None:
        (runner, rows, size), library, gpu, results, words = part, library_of(chunks[0]), self._gpu, {}, list[int]()
        if len(runner.pool_graph.results) != len(types) or not runner.pool_graph.chunks:
            return None
        try:
            if cupy.cuda.runtime.getDevice() != gpu or capturing_stream(gpu):
                return None
            for chunk, address in zip(chunks, addresses):
                words += address, *chunk.shape
            for number, (shape, dtype) in types.items():
                results[number], address = library.empty(shape, dtype, gpu)
                words += address, *shape
            (dims, block), stream = runner.launch(size), library.stream(gpu)
            used = block.fill(rows, self._tables[runner.layout].address, 0, words)
            self._turns.run(stream, runner.backend.queue, block.address, used, dims, stream)
        except (DeviceError, *FAILURES) as error:
            raise failure(gpu, error, {}) from error
        return results

    def _on_device(self, work: Callable[..., Result], *arguments: object) -> Result:
        refuse_in_capture(self._gpu, _NO_CAPTURE)
        return on_device(self._gpu, work, {}, *arguments)

    def _run(
        self,
        _: Dims,
        parts: Sequence[Part],
        inputs: Mapping[str, Value],
        chunks: Sequence[Any],
        types: Mapping[int, ResultType],
    ) -> dict[int, Any]:
        arrays, in_f32 = list[ResultType](), 0
        for k, (chunk, value) in enumerate(zip(chunks, inputs.values())):
            # NumPy takes many times as long to round to halves as the bus does to carry twice the bytes.
            is_f32 = type(chunk) is np.ndarray and chunk.dtype == np.float32 and value.dtype.is_half and k < MAX_IN_F32
            arrays.append((chunk.shape, DType.F32 if is_f32 else value.dtype))
            in_f32 |= is_f32 << k
        operands = Operands(inputs, chunks, [dtype for _, dtype in arrays], types.values(), self._gpu)
        arrays += types.values()
        addresses = self._staged(operands, arrays) if operands.on_host else operands.addresses
        located = [(address, *shape) for address, (shape, _) in zip(addresses, arrays)]
        given, results = located[: len(chunks)], dict(zip(types, located[len(chunks) :]))

        def queue(stream: int) -> None:
            for k in operands.on_host:
                if k < len(chunks):
                    operands.held.append(self._pinner.copy_async(addresses[k], operands.held[k], stream))
            if not _fills(parts, types):
                for address, array in zip(addresses[len(chunks) :], types.values()):
                    _clear(address, _bytes(*array), stream)
            for runner, rows, size in parts:
                (dims, block), graph = runner.launch(size), runner.pool_graph
                words = sum((*given[: len(graph.chunks)], *map(results.__getitem__, graph.results)), ())
                used = block.fill(rows, self._tables[runner.layout].address, in_f32, words)
                runner.backend.queue(block.address, used, dims, stream)
            for k in operands.on_host:
                if k >= len(chunks):
                    copy_async(operands.addresses[k], addresses[k], _bytes(*arrays[k]), stream)

        stream = operands.joined(self._stream.ptr)
        self._turns.run(stream, queue, stream)
        operands.release(self._turns)
        return dict(zip(types, operands.results()))

    def _staged(self, operands: Operands, arrays: Sequence[ResultType]) -> list[int]:
        """The addresses of the operands on the card, with room in the staging block for those that are on the host."""
        *offsets, total = end_to_end(_bytes(*arrays[k]) for k in operands.on_host)
        if total > self._staging.size:
            self._turns.drain()
            self._staging = Memory(max(total, 2 * self._staging.size))
        staged = {k: self._staging.address + offset for k, offset in zip(operands.on_host, offsets)}
        return [staged.get(k, address) for k, address in enumerate(operands.addresses)]


def _bytes(shape: tuple[int, ...], dtype: DType) -> int:
    return math.prod(shape) * dtype.bytes


def _fills(parts: Sequence[Part], types: Mapping[int, ResultType]) -> bool:
    """Whether one launch writes every element of the results."""
    return len(parts) == 1 and parts[0][1].order is None and len(parts[0][0].pool_graph.results) == len(types)


def _clear(address: int, size: int, stream: int) -> None:
    if size:
        cupy.cuda.runtime.memsetAsync(address, 0, size, stream)
