"""The hand-written CUDA that generated source is compiled after."""

import functools
from collections.abc import Iterable, Sequence
from importlib import resources

TENSOR_CORES = ("basics", "hardware", "quick")


@functools.cache
def header(name: str) -> str:
    return (resources.files(__package__) / f"{name}.cuh").read_text("utf-8")


def prelude(wide_index: bool = False, more: Iterable[str] = ()) -> str:
    """What every kernel needs, and then `more` headers."""
    types = f"using int64 = long long;\nusing Index = {'int64' if wide_index else 'int'};\n"
    return "\n".join([types, *map(header, ("half", "memory", "math", *more))])


def table(type: str, name: str, items: Sequence[object]) -> str:
    """A member function that looks up a constant. Device code cannot index a static array."""
    entries = ", ".join(map(str, items)) or "{}"
    return f"static __device__ constexpr {type} {name}(int k) {{ const {type} all[] = {{{entries}}}; return all[k]; }}"
