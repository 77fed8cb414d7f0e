"""Places buffers in one block of memory, so that those which are never alive together share it."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from cgraph.compiler.ir.sizes import ceil_div

Key = TypeVar("Key")
_ALIGNMENT = 256


def aligned_size(size: int) -> int:
    """A size in bytes, rounded up so that whatever follows is aligned."""
    return ceil_div(size, _ALIGNMENT) * _ALIGNMENT


def end_to_end(sizes: Iterable[int]) -> list[int]:
    """The offsets of blocks of these sizes when they lie one after another, and then their total size."""
    return [0, *itertools.accumulate(map(aligned_size, sizes))]


def place(steps: Sequence[Iterable[Key]], sizes: Mapping[Key, int]) -> tuple[dict[Key, int], int]:
    """An offset for each buffer, and the total. A buffer lives from the first step that names it to the last."""
    lives: dict[Key, tuple[int, int]] = {}
    for time, step in enumerate(steps):
        for key in step:
            lives[key] = (lives.get(key, (time,))[0], time)
    offsets: dict[Key, int] = {}
    taken: list[list[tuple[int, int]]] = [[] for _ in steps]
    total = 0
    for key in sorted(lives, key=lambda key: -sizes[key]):
        during = taken[lives[key][0] : lives[key][1] + 1]
        offset, size = 0, aligned_size(sizes[key])
        for start, stop in sorted({extent for extents in during for extent in extents}):
            if offset + size <= start:
                break
            offset = max(offset, stop)
        for extents in during:
            extents.append((offset, offset + size))
        offsets[key], total = offset, max(total, offset + size)
    return offsets, total
