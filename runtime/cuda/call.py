"""Finds the memory of one call: the caller's arrays, copies of them, and new arrays for the results."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cgraph.compiler.ir.types import DType
from cgraph.runtime.cuda.context import Context
from cgraph.runtime.cuda.device.ordering import Turnstile, queue_behind
from cgraph.runtime.cuda.executable import Executable
from cgraph.runtime.cuda.stream_state import StreamState
from cgraph.runtime.errors import DeviceError, InputError
from cgraph.runtime.inputs.arrays import Library, library_of, like_inputs
from cgraph.runtime.inputs.binding import on_host

_SMALL_BYTES = 1 << 16


class Operands:
    """Where a call's inputs and results lie, and which CUDA streams it is ordered with.

    addresses: those of its inputs, and then of its outputs, on the card or on the host. `states` follow each side.
    held: each input as it lies at its address.
    on_host: the places among them of those on the host.
    streams: the current stream of each array library that gave an input on the card.
    must_wait: whether the call blocks until the card is done, because the host or another allocator needs its memory.
    """

    def __init__(
        self,
        names: Iterable[str],
        inputs: Sequence[Any],
        input_types: Sequence[DType],
        output_types: Iterable[tuple[tuple[int, ...], DType]],
        gpu: int,
        states: tuple[Sequence[int], Sequence[int]] = ((), ()),
    ):
        self.held: list[Any] = []
        self._outputs: list[Any] = []
        addresses: list[int] = []
        places_on_host, wait = [], False
        libraries: list[Library] = []
        self.streams: list[int] = []
        for name, array, dtype in zip(names, inputs, input_types):
            library, borrowed = library_of(array), None
            if (place := library.gpu(array)) is not None:
                if place != gpu:
                    raise InputError(f"the input `{name}` is on cuda:{place}, but the model is on cuda:{gpu}")
                if library not in libraries:
                    libraries.append(library)
                    self.streams.append(library.stream(gpu))
                    wait |= not library.frees_in_order
                borrowed = library.borrow(array, dtype)
            if borrowed is None:
                # The driver takes pageable memory before it returns, so a copy of our own needs no waiting for.
                host = on_host(name, array, dtype)
                small = host.nbytes <= _SMALL_BYTES
                host, wait = np.array(host, order="C", copy=small or None), wait or not small
                borrowed = host, host.ctypes.data
                places_on_host.append(len(addresses))
            self.held.append(borrowed[0])
            addresses.append(borrowed[1])
        addresses += states[0]
        self._inputs, self._library = inputs, libraries[0] if libraries else None
        for shape, dtype in output_types:
            if self._library:
                output, address = self._library.empty(shape, dtype, gpu)
            else:
                output, address = _empty_on_host(shape, dtype)
                places_on_host.append(len(addresses))
            self._outputs.append(output)
            addresses.append(address)
        self.addresses, self.on_host, self.must_wait = (*addresses, *states[1]), places_on_host, wait or not libraries

    def joined(self, default: int) -> int:
        """The CUDA stream for the call: the caller's first, which now waits for the others, or else the `default`."""
        for other in self.streams[1:]:
            queue_behind(self.streams[0], other)
        return self.streams[0] if self.streams else default

    def release(self, calls: Turnstile) -> None:
        """Make the caller's other streams wait for the call, which is the last of `calls`, and the host if it must."""
        for other in self.streams[1:]:
            queue_behind(other, self.streams[0])
        if self.must_wait:
            calls.drain()

    def results(self) -> list[Any]:
        if self._library:
            return self._library.handed_over(self._outputs)
        return [like_inputs(output, self._inputs) for output in self._outputs]


class Call(Operands):
    """One call of an executable."""

    def __init__(
        self, names: Sequence[str], inputs: Sequence[Any], executable: Executable, gpu: int, state: StreamState | None
    ):
        states = state.blocks(executable) if state else ((), ())
        super().__init__(names, inputs, executable.input_types, executable.output_types, gpu, states)
        self._executable, self._stream_state, self._on_card = executable, state, self.addresses
        self._gpu = gpu
        if self.on_host:
            self._on_card = tuple([0 if k in self.on_host else each for k, each in enumerate(self.addresses)])

    def launch(self, context: Context) -> None:
        """Queue the call on the first of the caller's streams, in order with the others.

        `CudaBackend.run_directly` is a shortcut through this for the plainest calls, and must agree with it.
        """
        stream = self.joined(context.stream.ptr)
        if self._stream_state:
            self._stream_state.pass_to(context.calls, stream)
        if self._executable.borrows and self._library:
            context.run_in(self._executable, self.addresses, stream, *(borrowed := self.borrow_arena()))
            arena = borrowed[0]
        else:
            context.run(self._executable, self.addresses, stream, self._on_card)
            arena = context.arena.address
        self.release(context.calls)
        self._executable.inspect(arena, stream)

    def borrow_arena(self) -> tuple[int, tuple[int, ...]]:
        """Take an arena from the allocator of the inputs. Gives its address, and those that are used in place."""
        assert self._library
        in_place = self._executable.usable(self._on_card)
        self._arena, address = self._library.empty((self._executable.bytes_needed(in_place),), DType.BOOL, self._gpu)
        return address, in_place


def _empty_on_host(shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
    """Like `Library.empty`, for a result that goes back to the host."""
    try:
        host = np.empty(shape, dtype.numpy)
    except MemoryError as error:
        raise DeviceError(f"the host is out of memory: {error}") from None
    return host, host.ctypes.data
