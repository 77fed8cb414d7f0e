"""The IR: a graph of typed operations."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import (
    Callable,
    Container,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
    Sized,
    ValuesView,
)
from dataclasses import dataclass

from cgraph.compiler.ir import work
from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.initializers import Initializer
from cgraph.compiler.ir.sizes import (
    Dims,
    Shape,
    Size,
    Symbolic,
    fixed,
    is_ragged,
    never_equal,
    nonnegative,
    padded,
    product,
    substitute,
    symbols,
    terms,
)
from cgraph.compiler.ir.trees import leaves, replace_leaves
from cgraph.compiler.ir.types import Array, DType, Number, TensorType
from cgraph.grammar import limits
from cgraph.grammar.diagnostics import Code, Mistake
from cgraph.grammar.frozen import frozen
from cgraph.grammar.text import Span

Order = tuple[int, ...]
"""A memory layout: the axes from outermost to innermost."""


@dataclass(frozen=True, eq=False, init=False)
class Value:
    """One result of a node. There is just one object for each, since identity is much quicker to hash and compare."""

    node: Node
    index: int = 0
    type: TensorType = dataclasses.field(init=False, repr=False)
    dtype: DType = dataclasses.field(init=False, repr=False)
    shape: Shape = dataclasses.field(init=False, repr=False)

    def __new__(cls, node: Node, index: int = 0) -> Value:
        return node.results[index]

    @property
    def rank(self) -> int:
        return len(self.shape)


Arrays = Mapping[Value, Array]
"""The NumPy array that each value holds."""
Compute = Callable[[Arrays], Array | tuple[Array, ...]]
"""A function that computes an operation's results from its operands."""
ShapeOf = Callable[[Value], tuple[int, ...]]
"""A function that gives the shape that an operand has in some calls."""
Range = tuple[float, float]
"""The least and the greatest element that a tensor can hold."""
Change = Callable[[tuple["Op", tuple[TensorType, ...]]], tuple["Op", tuple[TensorType, ...]]]
"""A function from a node's operation and result types to those of its copy."""


@frozen
class Op:
    """An operation with its arguments. The fields are keywords of the call that builds it, so it prints as source."""

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @functools.cached_property
    def operands(self) -> Sequence[Value]:
        """The tensors among its arguments, in the order of its fields."""
        return tuple(leaves(self, Value))

    @property
    def identity(self) -> tuple[Op, str]:
        """A key that is equal for operations that give the same result.

        Its text tells 0.0 from -0.0, which compare equal.
        """
        return self, repr(self)

    @property
    def numbers(self) -> Sequence[Number]:
        """The numbers that it takes in place of a tensor's elements, such as the value that it pads with."""
        return ()

    @property
    def is_layer(self) -> bool:
        """Whether it has multiply-adds, as a convolution has. Only then must its half-precision operands be rounded."""
        return type(self).multiply_adds is not Op.multiply_adds

    def multiply_adds(self, result: Shape) -> Size:
        """How many multiply-adds its products take, given the shape of its first result.

        Other arithmetic is too little to count.
        """
        return 0

    @property
    def effect(self) -> Effect:
        """What it does to the magnitude of its operands. By default, its result may be of any size."""
        return Effect.GROWS

    def mapped_axis(self, position: int, axis: int) -> int | None:
        """The axis of the first result whose every index depends on only that index of an operand's `axis`, if any.

        `position` says which operand. Rows of a batch, and frames of a stream, can be told apart only along such axes.
        """
        return axis if position == 0 and self.leaves_alone(axis) else None

    def leaves_alone(self, axis: int) -> bool:
        """Whether this axis of its first operand maps to the same axis of its result: the usual `mapped_axis`."""
        return False

    def value_range(self, ranges: Mapping[Value, Range], dims: Dims) -> Range | None:
        """Bounds on an integer result, if it can prove any from the `ranges` of its integer operands."""
        return None

    def numpy_work(self, results: Sequence[Shape]) -> int:
        """Roughly what `compute` costs at fixed sizes, in elements copied, given the shapes of its results."""
        held = max([work.elements(*results), *(work.elements(operand.shape) for operand in self.operands)])
        return work.ARITHMETIC * held + fixed(self.multiply_adds(results[0])) // work.READS_PER_COPY

    def arguments(self) -> dict[str, object]:
        """The arguments of the call that builds it, by keyword, as a dump prints them: without the defaults."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if value != field.default}

    def all_arguments(self) -> dict[str, object]:
        """The arguments of the call that builds it, by keyword, with the defaults."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        return self.arguments() | {name: value for name, value in defaults.items() if getattr(self, name) == value}

    def infer(self, builder: Builder) -> TensorType | tuple[TensorType, ...]:
        """The shape rule: checks the operands, through `builder`, and returns the type of each result."""
        raise NotImplementedError

    def compute(self, arrays: Arrays) -> Array | tuple[Array, ...]:
        """Computes its results in NumPy. Every size is known, and half-precision operands arrive as f32."""
        assert type(self).prepare is not Op.prepare, f"`{self.name}` has no meaning in NumPy"
        return self.prepare(lambda value: arrays[value].shape)(arrays)

    def prepare(self, shape_of: ShapeOf) -> Compute:
        """`compute` for operands of certain shapes. An operation with work to do once for those defines it instead."""
        return self.compute


@frozen
class Input(Op):
    """A tensor that each call supplies. `label` is its name. In training, it may be one that `is_weight`."""

    label: str
    type: TensorType
    is_weight: bool = False

    def infer(self, builder: Builder) -> TensorType:
        return self.type


@frozen
class Weight(Op):
    """A tensor that is fixed at load. `label` is its name in a checkpoint, and `init` draws it if there is none.

    Training leaves one alone unless it `requires_grad`.
    """

    label: str
    type: TensorType
    init: Initializer
    requires_grad: bool = True

    def infer(self, builder: Builder) -> TensorType:
        return self.type


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An operation in a graph, with the types of its results and its place in the source. It compares by identity."""

    op: Op
    types: tuple[TensorType, ...]
    span: Span
    results: tuple[Value, ...] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "results", tuple(object.__new__(Value) for _ in self.types))
        for index, (value, type) in enumerate(zip(self.results, self.types)):
            vars(value).update(node=self, index=index, type=type, dtype=type.dtype, shape=type.shape)

    @property
    def multiply_adds(self) -> Size:
        return self.op.multiply_adds(self.types[0].shape)

    @property
    def numpy_work(self) -> int:
        return self.op.numpy_work([type.shape for type in self.types])


@frozen
class Condition:
    """A requirement on sizes that could not be proved at compile time, so each call checks it.

    slack: a size that must be zero if the condition is `exact`, and otherwise at least zero.
    message, span: what to report if it fails, and where.
    """

    slack: Size
    exact: bool
    message: str
    span: Span

    def fails(self, dims: Dims) -> bool:
        """Whether `dims` violate the condition. False while the outcome depends on an unbound symbol."""
        slack = substitute(self.slack, dims)
        return isinstance(slack, int) and (slack != 0 if self.exact else slack < 0)


@dataclass
class Called:
    """A call as its author wrote it, for reports.

    operation: the name that was called. An operator, such as `+`, has none.
    nodes: the nodes that the call added.
    layer: the name of its layer, if it has one.
    """

    operation: str
    nodes: Sequence[Node]
    layer: str | None = None


class Outputs(MutableMapping[str, Value]):
    """A graph's outputs by name. `counts` says in constant time how many of them a value is."""

    def __init__(self, values: Mapping[str, Value]) -> None:
        self._values, self.counts = dict(values), Counter(values.values())

    def __getitem__(self, name: str) -> Value:
        return self._values[name]

    def __setitem__(self, name: str, value: Value) -> None:
        if name in self._values:
            self.counts[self._values[name]] -= 1
        self._values[name] = value
        self.counts[value] += 1

    def __delitem__(self, name: str) -> None:
        self.counts[self._values.pop(name)] -= 1

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def values(self) -> ValuesView[Value]:
        return self._values.values()


class Graph:
    """A program in the IR: nodes in an order in which they can run. Graphs may share nodes.

    inputs, outputs, weights: values by name.
    conditions: what each call's sizes have to satisfy, keyed by `slack` and `exact`.
    measured: the dimensions that come from the values of some lengths or a predicate, and not from an input's shape.

    Only the checker's graph has these:

    demands: each condition as it was required, with the nodes that rest on it.
    trusted: the keys of the conditions that may serve as `facts`, if not all may. One that lies in a branch may not.
    layers: the names of its layers.
    calls: the calls that its source makes.
    named: each name in the source, with all the values that it has stood for.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.inputs: dict[str, Value] = {}
        self.outputs = {}
        self.weights: dict[str, Value] = {}
        self.weight_bytes = 0
        self.layers: set[str] = set()
        self.conditions: dict[tuple[Size, bool], Condition] = {}
        self.measured: list[str] = []
        self.demands: list[tuple[Condition, Sequence[Node]]] = []
        self.trusted: Container[tuple[Size, bool]] | None = None
        self.calls: list[Called] = []
        self.named: dict[str, list[Value]] = {}
        self._places: dict[Node, int] = {}
        self._uses: dict[Value, list[Node]] = {}
        self._facts: dict[Size, Size] = {}
        self._conditions_read = 0

    @property
    def outputs(self) -> Outputs:
        return self._outputs

    @outputs.setter
    def outputs(self, values: Mapping[str, Value]) -> None:
        self._outputs = Outputs(values)

    def __iter__(self) -> Iterator[Node]:
        return iter(self._places)

    def __contains__(self, node: Node) -> bool:
        return node in self._places

    def add(self, node: Node) -> None:
        """Appends a node, whose operands must be in the graph already."""
        self._places[node] = len(self._places)
        for operand in node.op.operands:
            self._uses.setdefault(operand, []).append(node)
        if isinstance(node.op, Input):
            self.inputs[node.op.label] = Value(node)
        elif isinstance(node.op, Weight):
            self.weights[node.op.label] = Value(node)
            self.weight_bytes += fixed(product(node.op.type.shape)) * node.op.type.dtype.bytes

    def made_of(self, nodes: Iterable[Node], replacements: Mapping[Value, Value]) -> Graph:
        """The same program built from other nodes, with `replacements` applied to its outputs.

        It keeps the conditions, since what a program requires of its inputs does not depend on its nodes.
        """
        graph = Graph(self.name)
        for node in nodes:
            graph.add(node)
        graph.outputs = {name: replacements.get(value, value) for name, value in self.outputs.items()}
        graph.conditions, graph.measured = self.conditions, self.measured
        return graph

    def part_for(self, values: Sequence[Value]) -> Graph:
        """The subgraph that computes just these values from the same inputs.

        They are its outputs "0", "1" and so on.
        """
        part = self.made_of(self.needed_for([*self.inputs.values(), *values]), {})
        part.outputs = {str(number): value for number, value in enumerate(values)}
        return part

    def transformed(self, change: Change) -> tuple[Graph, dict[Value, Value]]:
        """A copy with `change` applied to each node, and a map from each value to its copy."""
        graph, moved = Graph(self.name), dict[Value, Value]()
        for node in self:
            op, types = change((node.op, node.types))
            graph.add(copy := Node(replace_leaves(op, Value, moved.__getitem__), types, node.span))
            moved |= zip(node.results, copy.results)
        graph.outputs = {name: moved[value] for name, value in self.outputs.items()}
        graph.conditions, graph.measured = self.conditions, self.measured
        return graph, moved

    def remember(self, name: str, value: object) -> None:
        """Records in `named` that a name stands for `value`, if that is a tensor."""
        if isinstance(value, Value) and self.named.get(name, [])[-1:] != [value]:
            self.named.setdefault(name, []).append(value)

    def uses(self, *values: Value) -> list[Node]:
        """The nodes that read the values, each as often as it does."""
        return [node for value in values for node in self._uses.get(value, ())]

    def users(self, *values: Value) -> list[Node]:
        """The nodes that read any of the values, each once."""
        return list(dict.fromkeys(self.uses(*values)))

    def is_output(self, value: Value) -> bool:
        return self.outputs.counts[value] > 0

    def has_one_use(self, value: Value) -> bool:
        """Whether exactly one node reads the value, and it is not an output."""
        uses = self._uses.get(value)
        return bool(uses and uses[0] is uses[-1]) and not self.is_output(value)

    def facts(self) -> Iterable[Size]:
        """Sizes that the conditions keep from being negative. Of those that differ by a constant, only the least."""
        unread = itertools.islice(reversed(self.conditions), len(self.conditions) - self._conditions_read)
        for slack, _ in (key for key in unread if not key[1] and (self.trusted is None or key in self.trusted)):
            varying = slack - dict(terms(slack)).get((), 0)
            if nonnegative(self._facts.get(varying, slack) - slack):
                self._facts[varying] = slack
        self._conditions_read = len(self.conditions)
        return self._facts.values()

    def keep_conditions(self, count: int) -> list[Condition]:
        """Drops all but the first `count` conditions, and gives those that it dropped."""
        dropped = [self.conditions.popitem()[1] for _ in range(len(self.conditions) - count)]
        if self._conditions_read > count:
            self._facts, self._conditions_read = {}, 0
        return dropped[::-1]

    def symbols(self) -> list[str]:
        """The names of its symbolic dimensions: those of the inputs, in order, then the measured ones."""
        names = (name for value in self.inputs.values() for size in value.shape for name in sorted(symbols(size)))
        return list(dict.fromkeys([*names, *self.measured]))

    def needed_for(self, values: Iterable[Value], past: Callable[[Node], bool] = lambda node: True) -> list[Node]:
        """The nodes of `values` and all that they depend on, in order.

        A node for which `past` is false is included, but its operands are not followed.
        """
        waiting, found = [value.node for value in values], set[Node]()
        while waiting:
            if (node := waiting.pop()) not in found and node in self._places:
                found.add(node)
                if past(node):
                    waiting += (operand.node for operand in node.op.operands)
        return sorted(found, key=self._places.__getitem__)

    def constants(self, given: Iterable[Value] = ()) -> set[Node]:
        """The nodes that depend on weights and the `given` inputs alone, and so run once, at load."""
        found = {value.node for value in given}
        for node in self:
            if isinstance(node.op, Input) or not found.issuperset(each.node for each in node.op.operands):
                continue
            if not any(leaves(node.op, Symbolic)):
                found.add(node)
        return found


def expect_few_axes(axes: Sized) -> None:
    """Refuses more axes than a tensor may have. Call it on a program's shape before multiplying the sizes together."""
    if len(axes) > limits.RANK:
        raise Mistake(Code.LIMIT, f"a tensor has at most {limits.RANK} axes")


class Builder:
    """Adds operations to a graph on behalf of one place in the source, and checks their shapes.

    default_float: the type of a float result when no operand decides it.
    nodes: the nodes that it has added.
    """

    def __init__(self, graph: Graph, span: Span, default_float: DType = DType.F32) -> None:
        self.graph, self.span, self.default_float = graph, span, default_float
        self.nodes: list[Node] = []

    def emit(self, op: Op) -> Value:
        """Adds an operation, and returns its first result."""
        return self.emit_all(op)[0]

    def emit_all(self, op: Op) -> tuple[Value, ...]:
        """Adds an operation after running its shape rule, and returns all its results."""
        types = op.infer(self)
        node = Node(op, types if isinstance(types, tuple) else (types,), self.span)
        expect_few_axes(node.types[0].shape)
        self.graph.add(node)
        self.nodes.append(node)
        return node.results

    def knows_nonnegative(self, size: Size) -> bool:
        """Whether `size >= 0` can be proved, perhaps from one of the conditions that every call has to meet."""
        return nonnegative(size) or any(nonnegative(size - fact) for fact in self.graph.facts())

    def require_equal(self, a: Size, b: Size, message: str, about: Value | None = None) -> None:
        """Requires `a == b`. It is a mistake if that is provably false, and a condition if it is undecided."""
        if a == b:
            return
        if is_ragged(a) != is_ragged(b):  # a tensor with no lengths serves each row as far as it goes
            a, b = padded(a), padded(b)
        if never_equal(a, b):
            raise Mistake(Code.SHAPE, message, about=about)
        if a != b:
            self._defer(a - b, True, message)

    def require_at_least(self, size: Size, least: Size, message: str) -> None:
        """Requires `size >= least`. It is a mistake if that is provably false, and a condition if it is undecided."""
        if nonnegative(least - size - 1):
            raise Mistake(Code.SHAPE, message)
        if not nonnegative(size - least):
            self._defer(size - least, False, message)

    def require_shape(self, value: Value, shape: Shape, role: str) -> None:
        """Requires a value to have a shape. `role` is what the message calls the value."""
        message = f"{role} must have the shape {list(shape)}, found {value.type}"
        if value.rank != len(shape):
            raise Mistake(Code.RANK, message, about=value)
        for found, expected in zip(value.shape, shape):
            self.require_equal(found, expected, message, value)

    def _defer(self, slack: Size, exact: bool, message: str) -> None:
        condition = Condition(slack, exact, message, self.span)
        self.graph.conditions.setdefault((slack, exact), condition)
        self.graph.demands.append((condition, self.nodes))
