"""How a call's results are handed back."""

import functools
from collections import namedtuple
from collections.abc import Callable
from typing import Any


@functools.lru_cache(maxsize=256)
def packing(names: tuple[str, ...]) -> Callable[..., Any]:
    """A function that packs a call's results: one array stands alone, and several make a named tuple.

    The tuple can be pickled, although its class is made here, so that a worker process can send it back.
    """
    if len(names) == 1:
        return lambda only: only

    def reduced(results: tuple[Any, ...]) -> tuple[object, ...]:
        return _packed, (names, *results)

    return type("Outputs", (namedtuple("Outputs", names, rename=True),), {"__slots__": (), "__reduce__": reduced})


def _packed(names: tuple[str, ...], *results: Any) -> Any:
    return packing(names)(*results)
