"""What a graph is lowered for."""

from collections.abc import Callable
from dataclasses import dataclass

from cgraph.compiler.ir.types import DType


@dataclass(frozen=True)
class Device:
    """`shared_bytes` is the most that a block may have. `clusters[k]` is how many of `k + 1` blocks can run at once."""

    architecture: int
    multiprocessors: int
    shared_bytes: int
    clusters: tuple[int, ...] = ()


H100 = Device(90, 132, 232448, (132, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7))


@dataclass(frozen=True)
class Target:
    """`strict` keeps f32 products off the tensor cores, and `rnn` is the option of that name.

    Asking a card about itself takes a kernel, so `device` is called only where the answer matters.
    """

    strict: bool = False
    rnn: str = "auto"
    device: Callable[[], Device] = lambda: H100

    def tensor_cores(self, dtype: DType) -> bool:
        return dtype != DType.F64 and not (dtype == DType.F32 and self.strict)
