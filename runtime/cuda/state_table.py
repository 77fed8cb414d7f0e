"""The table of a pool's states on a GPU."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import cupy
import numpy as np

from cgraph.compiler.ir.graph import Value
from cgraph.compiler.ir.rows import ROWS
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.compiler.kernels.state_table import control_block, state_offsets
from cgraph.runtime.cuda.arena import end_to_end
from cgraph.runtime.cuda.backend import on_device
from cgraph.runtime.cuda.call import Operands
from cgraph.runtime.cuda.device.capture import refuse_in_capture
from cgraph.runtime.cuda.device.memory import Memory, copy_async
from cgraph.runtime.cuda.device.ordering import Turnstile, queue_behind
from cgraph.runtime.state_table import Part, ResultType

_NO_CAPTURE = "a pool cannot be used"


class CudaTable:
    """Like `NumpyTable`, as one block of the card's memory. Its kernels read and write the caller's arrays in place.

    Arrays on the host go through a staging block.
    """

    least_rows = 16

    def __init__(self, states: Sequence[TensorType], places: int, gpu: int) -> None:
        self._gpu, (*self._offsets, self._place_bytes) = gpu, state_offsets(states)
        refuse_in_capture(gpu, _NO_CAPTURE)
        on_device(gpu, lambda _: self._allocate(places), {})

    def write(self, place: int, state: Sequence[Array]) -> None:
        block = np.zeros(self._place_bytes, np.uint8)
        for array, offset in zip(state, self._offsets):
            block[offset : offset + array.nbytes] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        copy = self._table.address + place * block.size, block.ctypes.data, block.size, self._stream.ptr
        refuse_in_capture(self._gpu, _NO_CAPTURE)
        on_device(self._gpu, lambda _: self._turns.run(self._stream.ptr, copy_async, *copy), {})

    def run(
        self, parts: Sequence[Part], inputs: Mapping[str, Value], chunks: Sequence[Any], types: Mapping[int, ResultType]
    ) -> list[Any]:
        refuse_in_capture(self._gpu, _NO_CAPTURE)
        return on_device(self._gpu, lambda _: self._run(parts, inputs, chunks, types), {})

    def _allocate(self, places: int) -> None:
        self._table, self._staging = Memory(places * self._place_bytes), Memory(0)
        self._turns, self._stream = Turnstile(), cupy.cuda.Stream(non_blocking=True)
        self._turns.run(self._stream.ptr, _clear, self._table.address, self._place_bytes, self._stream.ptr)

    def _run(
        self, parts: Sequence[Part], inputs: Mapping[str, Value], chunks: Sequence[Any], types: Mapping[int, ResultType]
    ) -> list[Any]:
        dtypes = [value.dtype for value in inputs.values()]
        operands = Operands([*inputs], chunks, dtypes, [*types.values()], self._gpu)
        arrays = [*zip((chunk.shape for chunk in chunks), dtypes), *types.values()]
        sizes = [math.prod(shape) * dtype.bytes for shape, dtype in arrays]
        addresses, on_host = [*operands.addresses], operands.on_host
        if on_host:
            *offsets, total = end_to_end(sizes[k] for k in on_host)
            if total > self._staging.size:
                self._turns.drain()
                self._staging = Memory(max(total, 2 * self._staging.size))
            for k, offset in zip(on_host, offsets):
                addresses[k] = self._staging.address + offset
        located = [(address, shape) for address, (shape, _) in zip(addresses, arrays)]
        results = dict(zip(types, located[len(chunks) :]))
        stream, *others = operands.streams or [self._stream.ptr]

        def queue() -> None:
            for k in (k for k in on_host if k < len(chunks)):
                copy_async(addresses[k], operands.addresses[k], sizes[k], stream)
            if not _fills(parts, types):
                for k in range(len(chunks), len(arrays)):
                    _clear(addresses[k], sizes[k], stream)
            for (pool_graph, backend), rows, size in parts:
                used = [*located[: len(pool_graph.chunks)], *map(results.__getitem__, pool_graph.results)]
                backend.queue(control_block(rows, size, self._table.address, used), {str(ROWS): size}, stream)
            for k in (k for k in on_host if k >= len(chunks)):
                copy_async(operands.addresses[k], addresses[k], sizes[k], stream)

        for other in others:
            queue_behind(stream, other)
        self._turns.run(stream, queue)
        for other in others:
            queue_behind(other, stream)
        if operands.must_wait:
            self._turns.drain()
        return operands.results()


def _fills(parts: Sequence[Part], types: Mapping[int, ResultType]) -> bool:
    """Whether one launch writes every element of the results."""
    if len(parts) != 1 or len(axes := parts[0].runner.pool_graph.results) != len(types):
        return False
    return all(types[number][0][axis] == len(parts[0].rows.order) for number, axis in axes.items())


def _clear(address: int, size: int, stream: int) -> None:
    if size:
        cupy.cuda.runtime.memsetAsync(address, 0, size, stream)
