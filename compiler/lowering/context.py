"""What an operation sees of the program while it is lowered."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from cgraph.compiler.ir.graph import Graph, Node, Op, Order, Value
from cgraph.compiler.ir.sizes import Size
from cgraph.compiler.kernels.computed import with_rank
from cgraph.compiler.kernels.epilogue import Epilogue, Fusable
from cgraph.compiler.kernels.loops import Element, Job, map_kernel
from cgraph.compiler.kernels.program import Alternative, CudaKernel, Guard, Kernel, Reserve
from cgraph.compiler.kernels.target import Target
from cgraph.compiler.kernels.tiled.kernel import ConvProblem
from cgraph.compiler.kernels.views import View, allocate
from cgraph.compiler.kernels.writer import Computed
from cgraph.grammar.frozen import frozen


@frozen
class Lowerable(Op):
    """An operation that can describe its own kernels. Every operation but an input or a weight is one."""

    def lower(self, context: LoweringContext) -> None:
        """Define where the result lies, and add the kernels that compute it, if it takes any."""
        raise NotImplementedError

    @property
    def takes_prologue(self) -> bool:
        """Whether its kernel can compute its first operand as it reads it, from pointwise operations and moves.

        One that reads a row twice cannot: the CUDA compiler may round the two results differently.
        """
        return False

    @property
    def is_recurrent(self) -> bool:
        """Whether its kernel takes one time step after another."""
        return False

    @property
    def inlines_in_epilogue(self) -> bool:
        """Whether its kernel can do the same for the operands of its epilogue."""
        return False

    def inlines(self, operand: Value, user: Node | None) -> bool:
        """Whether its kernel can compute this operand as it reads it. `user` is its own only user, if it has one."""
        return self.takes_prologue and operand not in self.operands[1:]

    def reads_in_parts(self, operand: Value, axis: int) -> bool:
        """Whether its kernel may be able to read an operand that is in several places, cut along that axis."""
        return False

    def operand_order(self, wanted: Order | None) -> Order | None:
        """The layout in which it would like its operands, given the one wanted of its result."""
        return None


def lowerable(node: Node) -> Lowerable:
    """The operation of a node that computes something."""
    assert isinstance(node.op, Lowerable)
    return node.op


@frozen
class Seam:
    """How a convolution reads an input that is in parts.

    They lie end to end along `axis`, and are read from `start` on, with padding of the given `mode` around them.
    """

    axis: int = 1
    start: Size = 0
    mode: str = "constant"


@frozen
class Prologue:
    """Nodes that have no kernel of their own, and are fused in front of their only user.

    That user reads their `operands` itself, joined as `seam` says, or else runs the `copies` first.
    """

    nodes: Sequence[Node]
    operands: Sequence[View]
    copies: tuple[CudaKernel, ...] = ()
    seam: Seam = field(default_factory=Seam)


@dataclass
class LoweringContext:
    """What an operation is given as it is lowered: its group of fused nodes, and the program so far.

    nodes: the group. The first leads it, and the last gives its result.
    groups: the group of each node of the graph.
    copies_output: whether a last kernel will copy an output of the graph that lies in a given view.
    has_branches: whether the graph has any.
    uncompared: in training, the values that each of their readers may compute for itself.
    views: where each value lies. This and `kernels` are shared by all the contexts of a graph.
    wanted_order: the layout that the result's user would like, if any.
    prologues: each `Prologue` of the graph, by its user.
    conv_problems: the convolutions that may run as tiled kernels, by their results, for a pooling or gate to join.
    stored: for each view that a pointwise kernel fills, its job and what it stores, for a cast to join.
    """

    graph: Graph
    nodes: Sequence[Node]
    views: dict[Value, View]
    kernels: list[Kernel]
    wanted_order: Order | None
    target: Target
    groups: Mapping[Node, Sequence[Node]]
    copies_output: Callable[[View], bool]
    has_branches: bool
    uncompared: Container[Value] = ()
    prologues: dict[Node, Prologue] = field(default_factory=dict)
    conv_problems: dict[Value, ConvProblem] = field(default_factory=dict)
    stored: dict[View, tuple[Job, Element]] = field(default_factory=dict)

    @property
    def prologue(self) -> Prologue | None:
        return self.prologues.get(self.nodes[0])

    @property
    def only_user(self) -> Node | None:
        """The node that uses the result, if that is its one use."""
        return self.only_user_of(self.result)

    def only_user_of(self, value: Value) -> Node | None:
        uses = self.graph.uses(*value.node.results)
        return uses[0] if len(uses) == 1 and not self.graph.is_output(value) else None

    @staticmethod
    def operands_of(nodes: Sequence[Node]) -> list[Value]:
        """The values that a group reads from outside itself."""
        return list(dict.fromkeys(value for node in nodes for value in node.op.operands if value.node not in nodes))

    @property
    def operands(self) -> list[View]:
        """The views that the group reads."""
        return [self.views[value] for value in self.operands_of(self.nodes)]

    @property
    def kernel_nodes(self) -> tuple[Node, ...]:
        """The nodes that the group's kernel computes: those of its prologue and inlined operands, and its own."""
        return (*(self.prologue.nodes if self.prologue else ()), *inlined_nodes(self.operands), *self.nodes)

    def kernel_reads(self, views: Iterable[View]) -> tuple[View, ...]:
        """The memory that the group's kernel loads in order to read these views."""
        if prologue := self.prologue:
            made = self.views[Value(prologue.nodes[-1])]
            views = [*prologue.operands, *(view for view in views if view is not made)]
        return loaded_views(views)

    @property
    def result(self) -> Value:
        return Value(self.nodes[-1])

    @property
    def epilogue(self) -> Epilogue:
        """The group's elementwise operations."""
        operations = tuple((Value(node), node.op) for node in self.nodes if isinstance(node.op, Fusable))
        operands = [operand for _, op in operations for operand in op.operands if operand.node not in self.nodes]
        head = None if isinstance(self.nodes[0].op, Fusable) else Value(self.nodes[0])
        views = {value: with_rank(self.views[value], self.result.rank) for value in operands}
        return Epilogue(head, operations, views, stores=self.stores)

    @property
    def stores(self) -> dict[Value, View]:
        """Where the outputs of the graph lie that the group computes on the way to its result."""
        values = (Value(node) for node in self.nodes[:-1] if isinstance(node.op, Fusable))
        return {value: self.views[value] for value in values if self.graph.is_output(value)}

    def is_used(self, value: Value) -> bool:
        return bool(self.graph.users(value)) or self.graph.is_output(value)

    def define(self, view: View) -> View:
        """Say where the result lives."""
        self.views[self.result] = view
        return view

    def allocate(self, order: Order) -> View:
        """Gives the result a new buffer, dense in `order`."""
        return self.define(allocate(self.result.dtype, self.result.shape, order))

    def like(self, *operands: View) -> View:
        """A new buffer for the result, in the layout of the operand that has the most axes to go along."""
        fitting = [view for view in operands if view.rank == self.result.rank]
        widest = max(fitting, key=lambda view: sum(size != 1 for size in view.shape), default=None)
        return allocate(self.result.dtype, self.result.shape, widest.order if widest else None)

    def allocate_like(self, *operands: View) -> View:
        """Gives the result a new buffer, in the layout that its user wants, or else in an operand's.

        It is for kernels that can write any layout.
        """
        return self.allocate(self.wanted_order) if self.wanted_order else self.define(self.like(*operands))

    def generated(self, output: View, element: Element, lane_axes: Container[int] | None = None) -> Alternative:
        """The plain alternative that stores the value of `element` at each index of `output`."""
        return alone(map_kernel(self.nodes[0].op.name, output, element, lane_axes))

    def add_kernel(
        self,
        *alternatives: Alternative,
        notes: Sequence[str] = (),
        preferred_algorithm: str = "auto",
        reads: Sequence[View] | None = None,
        writes: Sequence[View] | None = None,
        multiply_adds: Size | None = None,
        reserve: Reserve | None = None,
        lengths: View | None = None,
        guard: Guard | None = None,
    ) -> None:
        """Add a kernel. Unless told otherwise, it reads the group's operands and writes its result."""
        nodes = self.kernel_nodes
        kernel = Kernel(
            tuple(node.op.name for node in nodes),
            tuple(sorted({node.span.line for node in nodes})),
            self.kernel_reads(reads or self.operands),
            tuple(writes or [self.views[self.result], *self.stores.values()]),
            alternatives,
            tuple(dict.fromkeys(notes)),
            preferred_algorithm,
            self.nodes[0].multiply_adds if multiply_adds is None else multiply_adds,
            nodes,
            reserve,
            lengths,
            guard,
        )
        self.kernels.append(kernel)


def inlined_nodes(views: Iterable[View]) -> tuple[Node, ...]:
    """The nodes that a kernel computes in order to read these views."""
    buffers = (view.buffer for view in views if isinstance(view.buffer, Computed))
    return tuple(dict.fromkeys(node for buffer in buffers for node in buffer.nodes))


def loaded_views(views: Iterable[View]) -> tuple[View, ...]:
    """The memory that a kernel loads in order to read these views."""
    each = (view.buffer.reads if isinstance(view.buffer, Computed) else (view,) for view in views)
    return tuple(dict.fromkeys(view for reads in each for view in reads))


def reads_in_parts(user: Node, op: Op, axis: int) -> bool:
    """Whether the only `user` of an operation may be able to read its result in several places, cut along an axis."""
    return any(value.node.op is op and lowerable(user).reads_in_parts(value, axis) for value in user.op.operands)


def alone(*kernels: CudaKernel) -> Alternative:
    """The plain alternative that runs just these generated kernels."""
    return Alternative("generated", kernels)
