"""What lowering produces. Sizes stay symbolic, so one program serves every call."""

from __future__ import annotations

from dataclasses import dataclass

from cgraph.compiler.ir.sizes import Dims, Size, fixed
from cgraph.compiler.ir.trees import with_dims
from cgraph.compiler.lowering.views import Buffer, View


@dataclass(frozen=True)
class CudnnOperation:
    """A method of the frontend's graph. Operands count through the graph's inputs, then its operations' results."""

    kind: str
    operands: tuple[int, ...]
    attributes: tuple[tuple[str, object], ...] = ()


@dataclass(frozen=True)
class CudnnGraph:
    inputs: tuple[View, ...]
    operations: tuple[CudnnOperation, ...]
    output: View
    tensor_cores: bool
    algorithm: str = "gemm"


@dataclass(frozen=True)
class CudnnRnn:
    """One recurrent layer over dense [time, batch, features] data. Each direction has its own weights and biases."""

    cell: str
    hidden: int
    clip: float | None
    tensor_cores: bool
    input: View
    output: View
    weights: tuple[tuple[View, ...], ...]
    biases: tuple[tuple[View, ...], ...]
    initial: tuple[View | None, ...]
    final: tuple[View | None, ...]

    @property
    def gates(self) -> int:
        return fixed(self.weights[0][0].shape[0]) // self.hidden


@dataclass(frozen=True)
class Rows:
    """Threads work in teams, each on a row of `length` elements."""

    length: Size
    contiguous: bool


@dataclass(frozen=True)
class CudaKernel:
    """A generated function of `buffers` and then `sizes`. It has `work` items: one for each thread, or row."""

    name: str
    source: str
    buffers: tuple[Buffer, ...]
    sizes: tuple[Size, ...]
    work: Size
    rows: Rows | None = None


Step = CudnnGraph | CudnnRnn | CudaKernel


@dataclass(frozen=True)
class Alternative:
    """A `detour` spends copies to reach engines that the direct way lacks, and seldom wins otherwise."""

    title: str
    steps: tuple[Step, ...]
    detour: bool = False


@dataclass(frozen=True)
class Kernel:
    """Operations that run together. Every alternative computes the same outputs; the best comes first."""

    operations: tuple[str, ...]
    lines: tuple[int, ...]
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    alternatives: tuple[Alternative, ...]
    notes: tuple[str, ...] = ()
    preferred_algorithm: str = "auto"


@dataclass(frozen=True)
class Program:
    """Inputs and outputs are dense and row-major."""

    inputs: tuple[View, ...]
    kernels: tuple[Kernel, ...]
    outputs: tuple[View, ...]

    def with_dims(self, dims: Dims) -> Program:
        return with_dims(self, dims)
