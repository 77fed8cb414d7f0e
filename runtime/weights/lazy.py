"""A mapping of a file's tensors that reads each only when it is wanted."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

from cgraph.compiler.ir.types import Array


class LazyTensors(Mapping[str, Array]):
    """Reads each tensor on first use, so that a damaged or unsupported one that is never used does no harm."""

    def __init__(self, names: Iterable[str], read: Callable[[str], Array]) -> None:
        self._names, self._read = dict.fromkeys(names), functools.cache(read)

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
