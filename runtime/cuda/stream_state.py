"""A stream's state on the GPU."""

from collections.abc import Sequence

from cgraph.compiler.ir.types import Array
from cgraph.compiler.kernels.views import packed
from cgraph.runtime.cuda.arena import end_to_end
from cgraph.runtime.cuda.device.memory import Memory, upload
from cgraph.runtime.cuda.device.ordering import Turnstile
from cgraph.runtime.cuda.executable import Executable


class StreamState:
    """What a stream carries from push to push, as two blocks of GPU memory.

    A push reads one block and writes the other. It advances a shallow copy, so one that fails loses nothing.
    """

    def __init__(self, initial: Sequence[Array]) -> None:
        *offsets, size = end_to_end(array.nbytes for array in initial)
        self._now, self._next, self._has_states = upload(packed(initial, offsets, size)), Memory(size), bool(initial)
        self._writers: list[Turnstile] = []  # the last one, which copies share

    def copy(self) -> "StreamState":
        twin = object.__new__(StreamState)
        twin._now, twin._next, twin._has_states, twin._writers = self._now, self._next, self._has_states, self._writers
        return twin

    def blocks(self, executable: Executable) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The addresses to add to the executable's inputs, and to its outputs."""
        if not self._has_states:
            return (), ()
        if executable.output_block_bytes > self._next.size:
            self._next = Memory(max(executable.output_block_bytes, 2 * self._next.size))  # freeing waits for the card
        return (self._now.address,), (self._next.address,)

    def pass_to(self, calls: Turnstile, stream: int) -> None:
        """Hand the state to the context of these `calls`. If another ran the last push, `stream` waits for it."""
        for writer in self._writers:
            if writer is not calls:
                writer.run(stream, lambda: None)
        self._writers[:] = [calls]

    def advance(self) -> None:
        """Make what the last push wrote the current state."""
        self._now, self._next = self._next, self._now
