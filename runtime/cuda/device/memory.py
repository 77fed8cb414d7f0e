"""GPU memory: blocks of it, copies, and the store of a model's constants."""

import ctypes
import threading
import weakref
from collections.abc import MutableMapping

import cupy
import numpy as np

from cgraph.compiler.ir.graph import Arrays
from cgraph.compiler.ir.types import Array, DType
from cgraph.compiler.kernels.resident.narrowing import Narrowed, objection
from cgraph.compiler.kernels.views import Buffer, View, packed
from cgraph.compiler.threads import in_threads
from cgraph.runtime.constants import MadeUp, contents, read, values
from cgraph.runtime.errors import OutOfMemory

_runtime = cupy.cuda.runtime
_SAMPLED = 251
_PIECE_BYTES, _MOST_PINNED, _COPYING_THREADS = 1 << 22, 1 << 28, 8


class Memory:
    """A block of GPU memory.

    It comes from the driver, since CuPy's pool would tie it to one stream, and keep it once it is freed.
    """

    held = peak = 0
    """Bytes, over all of the process's models."""
    _lock = threading.RLock()

    def __init__(self, size: int) -> None:
        try:
            self._block = cupy.cuda.Memory(max(size, 1))
        except _runtime.CUDARuntimeError as error:
            free, total = _runtime.memGetInfo()
            raise OutOfMemory(
                f"cannot allocate {size:,} bytes with {free:,} of {total:,} free on the GPU: {error}"
            ) from None
        self.size, self.address = size, int(self._block.ptr)
        with Memory._lock:
            Memory.held += size
            Memory.peak = max(Memory.peak, Memory.held)
        weakref.finalize(self, Memory._release, size).atexit = False

    @staticmethod
    def _release(size: int) -> None:
        with Memory._lock:
            Memory.held -= size


def copy_async(to: int, source: int, size: int, stream: int) -> None:
    """Queue a copy of `size` bytes on `stream`. Either address may be on the host."""
    if size:
        _runtime.memcpyAsync(to, source, size, _runtime.memcpyDefault, stream)


class Pinner:
    """Queues large copies from the host through pinned memory, which several threads fill.

    The driver would stage them on one thread, at a fraction of the bus's rate.
    """

    def __init__(self) -> None:
        self._pool = cupy.cuda.PinnedMemoryPool()

    def copy_async(self, to: int, array: Array, stream: int) -> object:
        """Queue a copy of a dense array. The result must be held until the copy is done."""
        if not _PIECE_BYTES < array.nbytes <= _MOST_PINNED:
            copy_async(to, array.ctypes.data, array.nbytes, stream)
            return None
        block = self._pool.malloc(array.nbytes)

        def fill(start: int) -> None:
            """It holds both blocks, so one that outlives an interrupt harms nothing."""
            ctypes.memmove(block.ptr + start, array.ctypes.data + start, min(_PIECE_BYTES, array.nbytes - start))

        in_threads(fill, range(0, array.nbytes, _PIECE_BYTES), _COPYING_THREADS)
        copy_async(to, block.ptr, array.nbytes, stream)
        return block


Uploads = MutableMapping[tuple[int, bytes], Memory]
"""The blocks that a model's stores hold, by their size and a sample of their bytes."""


class ConstantStore:
    """A program's constants on the GPU. Each is uploaded when a plan first needs it, and then serves every shape.

    One that is among the `uploads` already is shared.
    """

    def __init__(self, arrays: Arrays, uploads: Uploads, made_up: bool = False) -> None:
        self.arrays, self._uploads, self._uploaded = arrays, uploads, MadeUp(arrays) if made_up else arrays
        self._blocks: dict[Buffer, Memory] = {}
        self._packed: dict[tuple[tuple[tuple[View, int], ...], int], Buffer] = {}
        self._objections: dict[Narrowed, str | None] = {}
        self._lock = threading.Lock()

    def for_trials(self) -> "ConstantStore":
        """A store that uploads made-up weights instead, so that what a trial finds holds for any weights."""
        return ConstantStore(self.arrays, {}, made_up=True)

    def address(self, buffer: Buffer) -> int:
        with self._lock:
            if buffer not in self._blocks:
                self._blocks[buffer] = self._shared(contents(buffer, self._uploaded))
            return self._blocks[buffer].address

    def objection(self, narrowed: Narrowed) -> str | None:
        """Why the values of these weights rule out f16, if they do."""
        if narrowed not in self._objections:
            matrix, *biases = (values(view, self.arrays) for view in (narrowed.matrix, *narrowed.biases))
            self._objections[narrowed] = objection(matrix, np.abs(biases).sum(0))
        return self._objections[narrowed]

    def packed(self, pieces: tuple[tuple[View, int], ...], size: int) -> Buffer:
        """A constant of `size` bytes that has each view at its offset, and zeros elsewhere."""
        with self._lock:
            if (pieces, size) not in self._packed:
                flats = {buffer: contents(buffer, self._uploaded) for buffer in {view.buffer for view, _ in pieces}}
                arrays = (read(view, flats[view.buffer]) for view, _ in pieces)
                blob = packed(arrays, (offset for _, offset in pieces), size)
                buffer = Buffer(DType.BOOL, size, constant=0.0)
                self._blocks[buffer], self._packed[pieces, size] = self._shared(blob), buffer
            return self._packed[pieces, size]

    def _shared(self, array: Array) -> Memory:
        """A block with the bytes of a flat array. Hashing all of them would slow a start, so a match is read back."""
        data = array.view(np.uint8)
        key = data.size, array[:: 1 + array.size // _SAMPLED].tobytes()
        if (known := self._uploads.get(key)) and np.array_equal(_download(known), data):
            return known
        self._uploads[key] = memory = upload(array)
        return memory


def _download(memory: Memory) -> Array:
    data, stream = np.empty(memory.size, np.uint8), cupy.cuda.Stream(non_blocking=True)
    copy_async(data.ctypes.data, memory.address, memory.size, stream.ptr)
    stream.synchronize()
    return data


def upload(array: Array) -> Memory:
    """A new block with the bytes of a dense array. It waits until they are there."""
    memory, stream = Memory(array.nbytes), cupy.cuda.Stream(non_blocking=True)
    copy_async(memory.address, array.ctypes.data, array.nbytes, stream.ptr)
    stream.synchronize()
    return memory
