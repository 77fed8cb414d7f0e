"""What lowering produces. Sizes stay symbolic, so one program serves every call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from cgraph.compiler.ir.graph import Graph, Node, Value
from cgraph.compiler.ir.sizes import Dims, Shape, Size, evaluate, fixed
from cgraph.compiler.ir.trees import leaves, with_dims
from cgraph.compiler.lowering.resident.narrowing import Narrowed
from cgraph.compiler.lowering.target import MmaType
from cgraph.compiler.lowering.tiled.stencil import Stencil
from cgraph.compiler.lowering.views import Buffer, View

_NARROW_INDEX_LIMIT = 1 << 30  # leaves room for a loop's last step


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
    """A generated function of `buffers` and then `sizes`. It has `work` items: one for each thread, or row.

    `largest_fixed` is the largest of the sizes that are written into its source.
    """

    name: str
    source: str
    buffers: tuple[Buffer, ...]
    sizes: tuple[Size, ...]
    work: Size
    rows: Rows | None = None
    largest_fixed: int = 0

    def needs_wide_index(self, dims: Dims) -> bool:
        """A tensor that is expanded, or computed as it is read, may be far larger than any buffer."""
        sizes = (self.work, self.largest_fixed, *self.sizes, *(buffer.elements for buffer in self.buffers))
        return any(abs(evaluate(size, dims)) > _NARROW_INDEX_LIMIT for size in sizes)


class Rival(IntEnum):
    """How well cuDNN runs a convolution or matrix product."""

    READY = 0  # a precompiled engine takes it, tail and all
    COMPILED = 1  # the tail needs an engine that is compiled at run time
    AWKWARD = 2  # it needs copies first, or has too few channels or filters for cuDNN's tiles
    THIN = 3  # it has fewer channels than one load takes
    WITHOUT_TENSOR_CORES = 4  # it has to keep f32's accuracy


@dataclass(frozen=True)
class Tiled:
    """A convolution over a `grid` of positions. Its `kernel` lacks a tiling, which depends on the shape."""

    kernel: CudaKernel
    stencil: Stencil
    grid: Shape
    rival: Rival


class NotResident(Exception):
    """A cell has no resident kernel. The message says why."""


@dataclass(frozen=True)
class Product:
    """Matrices, or gates, that multiply one operand of `width`. A stage's operands depend on earlier stages."""

    stage: int
    gates: int
    width: int


@dataclass(frozen=True)
class CellShape:
    """What a schedule has to know of a cell. `kept` counts a unit's values that outlive a stage."""

    units: int
    directions: int
    stored_bytes: int
    mma: MmaType
    products: tuple[Product, ...]
    streams: int
    constants: int
    kept: int
    plain_operations: int
    functions: int

    @property
    def operand_bytes(self) -> int:
        return self.mma.dtype.bytes

    @property
    def widest(self) -> int:
        return max(range(len(self.products)), key=lambda k: self.products[k].width, default=0)

    @property
    def stages(self) -> int:
        return len({product.stage for product in self.products})

    @property
    def most_gates(self) -> int:
        """Of a stage."""
        return max((sum(p.gates for p in self.products if p.stage == each.stage) for each in self.products), default=1)

    @property
    def weight_bytes(self) -> int:
        return sum(product.gates * product.width for product in self.products) * self.units * self.operand_bytes


@dataclass(frozen=True)
class Resident:
    """A whole layer in one launch. `source` is its cell, and each direction has `tensors` of [step, row, unit].

    `narrowed` are f32 weights that it holds as f16, which only a look at their values can justify.
    """

    source: str
    shape: CellShape
    steps: Size
    batch: Size
    tensors: tuple[tuple[View, ...], ...]
    narrowed: tuple[Narrowed, ...]


@dataclass(frozen=True)
class Window:
    """At step `t` of a loop, `buffer` stands for slab `first + t` of `slabs`, counting round their first axis."""

    buffer: Buffer
    slabs: View
    first: int


@dataclass(frozen=True)
class Loop:
    steps: Size
    windows: tuple[Window, ...]
    body: tuple[Step, ...]


@dataclass(frozen=True)
class Alternative:
    """A `detour` spends copies to reach engines that the direct way lacks, and seldom wins otherwise."""

    title: str
    steps: tuple[Step, ...]
    detour: bool = False

    @property
    def calls_cudnn(self) -> bool:
        """Itself, and not through a nested kernel."""
        return any(isinstance(step, CudnnGraph | CudnnRnn) for step in self.steps)

    @property
    def is_plain(self) -> bool:
        """Whether it does without cuDNN and the tensor cores, apart from nested kernels."""
        return all(isinstance(step, CudaKernel | Loop | Kernel) for step in self.steps)

    @property
    def only_kernels(self) -> bool:
        """Whether every choice is left to its steps, as for layers that run one by one."""
        return all(isinstance(step, Kernel) for step in self.steps)


@dataclass(frozen=True, eq=False)
class Reserve:
    """A plain alternative that is lowered on demand. It `may_serve` calls if no option has ruled it out."""

    lower: Callable[[], Alternative]
    may_serve: bool


@dataclass(frozen=True, eq=False)
class Guard:
    """The check of the indices that a `node` of `graph` reads. Its kernel writes a flag and a bad one to `report`."""

    report: View
    node: Node
    graph: Graph


@dataclass(frozen=True)
class Kernel:
    """Operations that run together. Every alternative computes the same outputs; the best comes first.

    The last is plain, except in a recurrent layer. That has a `reserve`, since its plain form is seldom needed.
    """

    operations: tuple[str, ...]
    lines: tuple[int, ...]
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    alternatives: tuple[Alternative, ...]
    notes: tuple[str, ...] = ()
    preferred_algorithm: str = "auto"
    multiply_adds: Size = 0
    nodes: tuple[Node, ...] = field(default=(), repr=False, compare=False)  # no part of a cache key
    reserve: Reserve | None = field(default=None, repr=False, compare=False)
    lengths: View | None = field(default=None, repr=False, compare=False)  # of a recurrent layer's rows
    guard: Guard | None = field(default=None, repr=False, compare=False)

    @property
    def plain(self) -> Alternative:
        """The alternative that others are checked against."""
        return self.reserve.lower() if self.reserve else self.alternatives[-1]

    @property
    def bytes(self) -> Size:
        return sum(view.bytes for view in (*self.inputs, *self.outputs))

    @property
    def rounds_factors(self) -> bool:
        """Whether some alternative multiplies with less than f32's digits."""
        steps: tuple[CudnnGraph | CudnnRnn, ...] = (*leaves(self, CudnnGraph), *leaves(self, CudnnRnn))
        by_cudnn = any(step.tensor_cores for step in steps)
        return by_cudnn or any(mma != MmaType.TF32X3 for mma in leaves(self, MmaType))

    def is_empty(self, dims: Dims) -> bool:
        return all(0 in with_dims(view.shape, dims) for view in self.outputs)


Step = CudnnGraph | CudnnRnn | CudaKernel | Tiled | Resident | Loop | Kernel
"""A kernel within an alternative chooses among its own."""


@dataclass(frozen=True)
class Program:
    """Inputs and outputs are dense and row-major. In a stream, the last `states` outputs are the next call's inputs."""

    inputs: tuple[View, ...]
    kernels: tuple[Kernel, ...]
    outputs: tuple[View, ...]
    states: int = 0
    places: Mapping[Value, View] = field(default_factory=dict, repr=False, compare=False)

    def with_dims(self, dims: Dims) -> Program:
        return with_dims(self, dims)

    def groups(self) -> list[range]:
        """The numbers of the kernels that do the same nodes: one, or one for each layer of a recurrent call."""
        runs = itertools.groupby(range(len(self.kernels)), lambda number: self.kernels[number].nodes)
        return [range(numbers[0], numbers[-1] + 1) for numbers in (list(run) for _, run in runs)]

    def written(self, group: range) -> dict[Value, View]:
        """The values that a group of kernels leaves in memory."""
        buffers = {view.buffer for number in group for view in self.kernels[number].outputs}
        values = (value for node in self.kernels[group[0]].nodes for value in node.results if value in self.places)
        return {value: self.places[value] for value in values if self.places[value].buffer in buffers}
