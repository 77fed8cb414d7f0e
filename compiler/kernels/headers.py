"""The hand-written CUDA that generated source is compiled after."""

import functools
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.target import MmaType

QUICK_MATH = ("special_functions", "quick")
TENSOR_CORES = ("basics", "hardware", "tf32x3", *QUICK_MATH)
_FOLDER = Path(__file__).parent


@functools.cache
def header(name: str) -> str:
    """The text of a header: `name` alone is in `include/`, and `folder/name` beside the kernel that it serves."""
    return (_FOLDER / (f"{name}.cuh" if "/" in name else f"include/{name}.cuh")).read_text("utf-8")


@functools.cache
def all_headers_digest() -> str:
    """A hash of every header, for cache keys that stand for a kernel but hold only its generated part."""
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(_FOLDER.rglob("*.cuh"))))).hexdigest()


def prelude(wide_index: bool = False, more: Iterable[str] = ()) -> str:
    """The text that precedes a kernel: the headers that all need, and then `more`. A `wide_index` has 64 bits."""
    types = f"using int64 = long long;\nusing Index = {'int64' if wide_index else 'int'};\n"
    return "\n".join([types, *map(header, ("half", "memory", "math", "rows", "sort", *more))])


def quick_math(dtype: DType, mma: MmaType | None = None) -> str:
    """The line that lets a kernel use those approximations that its own rounding hides."""
    if mma == MmaType.TF32X3:
        return "// Every function is exact."
    tanh = "quick::tanh" if dtype == DType.F32 else "quicker::tanh"
    return f"using quick::divide, quick::sigmoid, quick::logsigmoid, quick::softplus, quick::elu, {tanh};"


def table(type: str, name: str, items: Sequence[object]) -> str:
    """The source of a member function that looks up a constant, since device code cannot index a static array."""
    entries = ", ".join(map(str, items)) or "{}"
    return f"static __device__ constexpr {type} {name}(int k) {{ const {type} all[] = {{{entries}}}; return all[k]; }}"
