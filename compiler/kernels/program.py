"""The program that lowering produces: a list of kernels, each with alternatives, each of which is a list of steps.

Sizes stay symbolic, so one program serves every call.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import field

from cgraph.compiler.ir.graph import Graph, Node, Value
from cgraph.compiler.ir.ranges import IndexBounds
from cgraph.compiler.ir.sizes import Dims, Size, evaluate, substitute, symbol
from cgraph.compiler.ir.trees import leaves, with_dims
from cgraph.compiler.kernels.step import CudnnStep, Function, GeneratedStep, Step
from cgraph.compiler.kernels.target import MmaType, Target
from cgraph.compiler.kernels.teams import Rows
from cgraph.compiler.kernels.views import Buffer, View
from cgraph.grammar.frozen import frozen

PLAIN = "plain"
"""The id under which any kernel gives its plain alternative."""

FIRST_ROW, SLICE_ROWS = symbol("first row"), symbol("slice rows")
"""The part of the batch that a `Sliced` alternative runs. No program can have these names."""

_NARROW_INDEX_LIMIT = 1 << 30  # leaves room for a loop's last step


@frozen
class CudaKernel(GeneratedStep):
    """A generated `__global__` function, and what it takes to launch it.

    buffers, sizes: its arguments, in that order. With `rows`, its `Teams` follow.
    work: how many items it has to do, each of them for one thread or, with `rows`, for one team.
    largest_fixed: the largest of the sizes that are written into its source.
    headers: those that its source needs, beyond the prelude.
    """

    kind, is_plain = "generated", True

    name: str
    source: str
    buffers: tuple[Buffer, ...]
    sizes: tuple[Size, ...]
    work: Size
    rows: Rows | None = None
    largest_fixed: int = 0
    headers: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        return self.name

    def function(self, target: Target) -> Function:
        return Function(self.name, self.source)

    def needs_wide_index(self, dims: Dims) -> bool:
        """Whether its indices need 64 bits at these sizes.

        A tensor that is expanded, or computed as it is read, may be far larger than any buffer.
        """
        sizes = (self.work, self.largest_fixed, *self.sizes, *(buffer.elements for buffer in self.buffers))
        return any(abs(evaluate(size, dims)) > _NARROW_INDEX_LIMIT for size in sizes)


@frozen
class LoopSlice:
    """A buffer that stands for a different slice of a tensor at each step of a `Loop`.

    At step `t`, `buffer` is `slabs[first + t]`, wrapping round at the end of that axis. At step 0 it is
    `initial` instead, if that is given.
    """

    buffer: Buffer
    slabs: View
    first: int
    initial: View | None = None


@frozen
class Loop(Step):
    """Launches its `body` once for each of `steps` time steps, with the `slices` moved on each time."""

    kind, is_plain = "loop", True

    steps: Size
    slices: tuple[LoopSlice, ...]
    body: tuple[Step, ...]

    @property
    def summary(self) -> str:
        return f"{self.steps} times ({'; '.join(step.summary for step in self.body)})"

    @property
    def inner(self) -> tuple[Step, ...]:
        return self.body


@frozen
class ParallelScan(Step):
    """The `kernels` that run all the `steps` of a linear recurrence side by side, in chunks.

    serial: how many steps a thread takes one after another, in all.
    bytes: how many they read and write.
    """

    kind, is_plain = "parallel_scan", False

    kernels: tuple[CudaKernel, ...]
    steps: Size
    serial: Size
    bytes: Size

    @property
    def summary(self) -> str:
        return "; ".join(kernel.summary for kernel in self.kernels)

    @property
    def inner(self) -> tuple[Step, ...]:
        return self.kernels


@frozen(eq=False)
class Sliced:
    """An alternative for `SLICE_ROWS` of the `batch` rows from `FIRST_ROW` on, which `lower` gives on demand."""

    batch: Size
    lower: Callable[[], Alternative]


@frozen
class Alternative:
    """One way to run a kernel: steps in order.

    title: what dumps and reports call it.
    detour: whether it spends copies to reach engines that the direct way lacks. It seldom wins otherwise.
    last_resort: whether an option bars it unless no other has a plan, however fast it would be.
    sliced: the same for a part of the batch, if it keeps so much for each row that a large batch has to go in slices.
    """

    title: str
    steps: tuple[Step, ...]
    detour: bool = False
    last_resort: bool = False
    sliced: Sliced | None = field(default=None, repr=False, compare=False)

    @property
    def lead(self) -> Step:
        """The step that does the work. The others only prepare for it, or finish after it."""
        return max(self.steps, key=lambda step: (not step.is_plain, isinstance(step, Loop)))

    @property
    def summary(self) -> str:
        return f"{self.title}: {'; '.join(step.summary for step in self.steps)}"

    @property
    def calls_cudnn(self) -> bool:
        """Whether one of its own steps is cuDNN's. Those of a nested kernel do not count."""
        return isinstance(self.lead, CudnnStep)

    @property
    def is_plain(self) -> bool:
        """Whether it does without cuDNN and the tensor cores, apart from nested kernels."""
        return self.lead.is_plain

    @property
    def only_kernels(self) -> bool:
        """Whether every choice is left to its steps, as for layers that run one by one."""
        return all(isinstance(step, Kernel) for step in self.steps)

    @property
    def hoisted(self) -> list[Kernel]:
        """The kernels that a recurrent layer runs before its loop."""
        return [] if self.only_kernels else [step for step in self.steps if isinstance(step, Kernel)]


@frozen(eq=False)
class Reserve:
    """A plain alternative that is lowered only on demand.

    lower: gives the alternative.
    may_serve: whether it may run calls, rather than only check other alternatives. An option can rule that out.
    """

    lower: Callable[[], Alternative]
    may_serve: bool


@frozen(eq=False)
class Guard:
    """The bounds check of a kernel that reads by index.

    report: where the kernel writes a flag and a bad index.
    graph, indices: the indices as a value of that graph, from which the runtime may prove that none can be bad.
    size: that of the axis that they index.
    negative: whether they may count from its end.
    line: the line of the program that an error names.
    """

    report: View
    graph: Graph
    indices: Value
    size: Size
    negative: bool
    line: int

    def bounds(self, dims: Dims) -> IndexBounds:
        return IndexBounds(evaluate(self.size, dims), self.negative)


@frozen
class Kernel(Step):
    """Fused operations that run together, and the ways to run them.

    A kernel may be a step of another's alternative, and then chooses among its own.

    operations, lines: the operations' names, and their lines in the program.
    alternatives: ways to compute the same outputs, best first. The last is plain, except in a recurrent layer.
    notes: remarks for `explain`, such as why something is not fused.
    preferred_algorithm: a convolution's `algorithm` argument.
    nodes: the nodes of the IR that it computes.
    reserve: a recurrent layer's plain form, which is seldom needed.
    lengths: those of a recurrent layer's rows, if it is given any.
    guard: its bounds check, if it reads by index.
    reach: a size that is 0 in the calls that do not run it, because it lies in a branch that they do not take.
    section: if its layer may run beside others, the first of them.
    """

    kind, is_plain = "kernel", True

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
    lengths: View | None = field(default=None, repr=False, compare=False)
    guard: Guard | None = field(default=None, repr=False, compare=False)
    reach: Size = field(default=1, repr=False, compare=False)
    section: Node | None = field(default=None, repr=False, compare=False)

    @property
    def summary(self) -> str:
        return " + ".join(self.operations)

    @property
    def inner(self) -> tuple[Step, ...]:
        return self.alternatives[0].steps

    def cudnn_steps(self) -> Iterator[CudnnStep]:
        """The calls of its first alternative, and if that is not cuDNN's, those of the first that is."""
        first, *others = self.alternatives
        reaching = [] if first.calls_cudnn else [each for each in others if each.calls_cudnn or each.only_kernels]
        for alternative in (first, *reaching[:1]):
            for step in alternative.steps:
                yield from step.cudnn_steps()

    @functools.cached_property
    def by_id(self) -> dict[str, Alternative]:
        """The alternatives, each under the kind of its leading step. A second of one kind is `kind:2`, and so on."""
        found, counts = dict[str, Alternative](), Counter[str]()
        for alternative in self.alternatives:
            kind = alternative.lead.kind
            counts[kind] += 1
            found[kind if counts[kind] == 1 else f"{kind}:{counts[kind]}"] = alternative
        return found

    @functools.cached_property
    def has_choices(self) -> bool:
        """Whether there is more to it than one plain alternative."""
        return len(self.alternatives) > 1 or not self.alternatives[0].is_plain or any(leaves(self.alternatives, Kernel))

    def alternative(self, id: str) -> Alternative:
        """One of `by_id`, or for `PLAIN` the plain one, which may be in reserve."""
        return self.plain if id == PLAIN else self.by_id[id]

    @property
    def plain(self) -> Alternative:
        """The alternative that others are checked against."""
        return self.reserve.lower() if self.reserve else self.alternatives[-1]

    @property
    def bytes(self) -> Size:
        """The size of all its inputs and outputs. What is broadcast counts once."""
        return sum(view.distinct_elements * view.dtype.bytes for view in (*self.inputs, *self.outputs))

    @property
    def rounds_factors(self) -> bool:
        """Whether some alternative multiplies with less than f32's digits."""
        by_cudnn = any(step.tensor_cores for step in leaves(self, CudnnStep))
        return by_cudnn or any(mma != MmaType.TF32X3 for mma in leaves(self, MmaType))

    def is_empty(self, dims: Dims) -> bool:
        """Whether it has nothing to do at these dimensions. If it is not reached, its sizes may make no sense."""
        if substitute(self.reach, dims) == 0:
            return True
        return all(any(substitute(size, dims) == 0 for size in view.shape) for view in self.outputs)


@frozen
class Program:
    """A lowered graph: kernels in running order.

    inputs, outputs: dense, row-major views.
    states: in a stream, how many of the last outputs are the next call's inputs.
    borrows: whether a call takes its memory from the caller's allocator and gives it back, as a pass of training does.
    places: where each value of the graph lies, if it has a view.
    """

    inputs: tuple[View, ...]
    kernels: tuple[Kernel, ...]
    outputs: tuple[View, ...]
    states: int = 0
    borrows: bool = False
    places: Mapping[Value, View] = field(default_factory=dict, repr=False, compare=False)

    def with_dims(self, dims: Dims) -> Program:
        return with_dims(self, dims)

    def groups(self) -> list[range]:
        """The numbers of the kernels that do the same nodes: one, or one for each layer of a recurrent call."""
        runs = itertools.groupby(range(len(self.kernels)), lambda number: self.kernels[number].nodes)
        return [range(numbers[0], numbers[-1] + 1) for numbers in (list(run) for _, run in runs)]

    def sections(self) -> list[list[range]]:
        """The runs of `groups` in which none needs another."""
        runs = itertools.groupby(self.groups(), lambda group: self.kernels[group.start].section)
        return [list(run) for section, run in runs if section]

    def written(self, group: range) -> dict[Value, View]:
        """The values that a group of kernels leaves in memory."""
        buffers = {view.buffer for number in group for view in self.kernels[number].outputs}
        values = (value for node in self.kernels[group[0]].nodes for value in node.results if value in self.places)
        return {value: self.places[value] for value in values if self.places[value].buffer in buffers}
