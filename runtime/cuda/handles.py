"""cuDNN handles. One serves one thread at a time, and is slow to make, so they are lent out and kept."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cudnn

_idle: defaultdict[int, list[Any]] = defaultdict(list)


@contextmanager
def lease_handle(gpu: int, stream: int) -> Iterator[Any]:
    """`gpu` must be the current device."""
    try:
        handle = _idle[gpu].pop()
    except IndexError:
        handle = cudnn.create_handle()
    try:
        cudnn.set_stream(handle, stream)
        yield handle
    finally:
        _idle[gpu].append(handle)
