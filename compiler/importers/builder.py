"""A program that an importer is writing. The language's own operations check each call and give its type."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cgraph.compiler.importers.budget import HELD, ImportBudget
from cgraph.compiler.importers.folding import Item, Ratio, folded, tidied
from cgraph.compiler.importers.names import Names
from cgraph.compiler.ir.graph import Builder, Graph, Input, Value
from cgraph.compiler.ir.sizes import Shape, Size, Symbolic, nonnegative
from cgraph.compiler.ir.trees import leaves, replace_leaves
from cgraph.compiler.ir.types import Array, DType, Number, TensorType
from cgraph.compiler.ir.work import READS_PER_COPY, time_steps
from cgraph.compiler.library import OPERATIONS
from cgraph.compiler.ops.call import Call, Prefix
from cgraph.compiler.ops.cast import common_type
from cgraph.compiler.ops.filling import dtype_for
from cgraph.compiler.ops.pointwise import FORMULAS
from cgraph.grammar.diagnostics import Mistake
from cgraph.grammar.text import START

_OPERANDS_PER_OPERATION = 8


@dataclass(eq=False, repr=False)
class Tensor:
    """It is an input, the result of a `step`, a `parameter` that keeps its `label` as its name, or else `known`.

    What is known is folded into the calls that use it. Its `label` says where in the model it came from.
    One that is `pinned` comes from a cast to f32, and so stays f32 whatever the option `precision` says.
    One that `varies` depends on the call. Any other is worked out before the first one.
    """

    builder: ProgramBuilder
    value: Value
    step: Statement | None = None
    known: Array | None = None
    parameter: Array | None = None
    label: str = ""
    pinned: bool = False
    varies: bool = False

    def __post_init__(self) -> None:
        self.varies = self.varies if self.known is None else self.numbers is None

    def __repr__(self) -> str:
        return str(self.value.type)

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def rank(self) -> int:
        return self.value.rank

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def numbers(self) -> Array | None:
        """Its elements, if they are known and none is symbolic."""
        return self.known if self.known is not None and self.known.dtype != object else None

    @property
    def fill(self) -> Item | None:
        """The value of all of its elements, if they are known to have one."""
        tensor = self
        while tensor.known is None and tensor.step and OPERATIONS[tensor.step.operation].only_moves:
            tensor = tensor.step.arguments[0]
        if (known := tensor.known) is None:
            return tensor.step.arguments[1] if tensor.step and tensor.step.operation == "full" else None
        self.builder.budget.spend(work=known.size // READS_PER_COPY)
        first = known.flat[0] if known.size else None
        same = first is not None and bool((known == first).all())
        same = same and (known.dtype.kind != "f" or bool((np.signbit(known) == np.signbit(known.flat[0])).all()))
        return (_shortest(first, self.dtype) if isinstance(first, np.generic) else first) if same else None

    def pipe(self, operation: str, *arguments: Any, **keywords: Any) -> Tensor:
        return self.builder.call(operation, self, *arguments, **keywords)

    def __add__(self, other: Tensor | Number | Size) -> Tensor:
        return self.pipe("add", other)

    def __sub__(self, other: Tensor | Number | Size) -> Tensor:
        return self.pipe("sub", other)

    def __mul__(self, other: Tensor | Number | Size) -> Tensor:
        return self.pipe("mul", other)

    def __truediv__(self, other: Tensor | Number) -> Tensor:
        return self.pipe("div", other)

    def __neg__(self) -> Tensor:
        return self.pipe("neg")


Weights = Mapping[str, "Tensor | Mapping[str, Tensor] | None"]
"""A layer's tensors by the keywords that take them. A keyword that takes a list has them by the ends of their names."""


@dataclass(eq=False)
class Statement:
    """One call. A layer's `weights` may become its own, under a name like `title`."""

    operation: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    weights: Weights = field(default_factory=dict)
    title: str = ""
    results: list[Tensor] = field(default_factory=list)

    @property
    def owned(self) -> dict[str, Tensor]:
        parts = (each if isinstance(each, Mapping) else {key: each} for key, each in self.weights.items() if each)
        return {suffix: tensor for part in parts for suffix, tensor in part.items()}

    @property
    def spelt_out(self) -> dict[str, Any]:
        """Its keywords, with the weights among them."""
        given = {key: (*each.values(),) if isinstance(each, Mapping) else each for key, each in self.weights.items()}
        return self.keywords | {key: each for key, each in given.items() if each}

    @property
    def operands(self) -> list[Tensor]:
        return list(leaves((self.arguments, *self.spelt_out.values()), Tensor))

    @property
    def varies(self) -> bool:
        parts = leaves((self.arguments, *self.keywords.values()), Symbolic)
        return any(tensor.varies for tensor in self.operands) or any(parts)


class ProgramBuilder:
    def __init__(self, budget: ImportBudget | None = None) -> None:
        self.budget = budget or ImportBudget()
        self.names, self.inputs, self.steps = Names(), dict[str, Tensor](), list[Statement]()
        self.cells: dict[str, str] = {}
        """Their names, by the text that follows the name."""
        self.branches: list[tuple[Tensor, bool]] = []
        """The conditions that the steps being added lie under, each with the value that leads here."""
        self._graph, self._done = Graph(""), dict[object, list[Tensor]]()
        self.conditions = self._graph.conditions
        self._extents: set[Size] = set()

    def input(self, name: str, type: TensorType) -> Tensor:
        return self.inputs.setdefault(name, replace(self._placeholder(type), varies=True))

    def parameter(self, name: str, array: Array, dtype: DType) -> Tensor:
        return replace(self._placeholder(TensorType(dtype, array.shape)), parameter=array, label=name)

    def constant(self, array: Array, dtype: DType, label: str = "") -> Tensor:
        known = tidied(array, dtype) if array.dtype == object else array.astype(dtype.compute_type.numpy, copy=False)
        return replace(self._placeholder(TensorType(dtype, array.shape)), known=known, label=label)

    def sizes(self, sizes: Size | Shape) -> Tensor:
        return self.constant(np.array(sizes, object), DType.I64)

    def full(self, shape: Shape, value: Number | Symbolic, dtype: DType) -> Tensor:
        """An f32 is left unsaid, so that it follows the option `precision`."""
        if isinstance(value, Number):
            value = float(value) if dtype.is_float else bool(value) if dtype == DType.BOOL else int(value)
        return self.call("full", shape, value, dtype=None if dtype == dtype_for(value) else dtype)

    def require(self, size: Size, least: Size | None = None, most: Size | None = None, reason: str = "") -> None:
        """Has the program check a size at each call, unless that is certain."""
        builder = Builder(self._graph, START)
        if least is not None and least == most:
            builder.require_equal(size, least, reason or f"`{size}` must be {least}")
            return
        for larger, smaller in ((size, least), (most, size)):
            if larger is not None and smaller is not None:
                builder.require_at_least(larger, smaller, reason or f"`{larger}` must be at least {smaller}")

    def is_one(self, size: Size) -> bool:
        """In every call that the program accepts."""
        return size == 1 or any((slack, True) in self._graph.conditions for slack in (size - 1, 1 - size))

    def call(self, operation: str, *arguments: Any, **keywords: Any) -> Tensor:
        return self.results(Statement(operation, arguments, keywords))[0]

    def layer(
        self, operation: str, title: str, weights: Weights, input: Tensor, *arguments: Any, **keywords: Any
    ) -> list[Tensor]:
        """A layer rounds its weights to its input's type, so the input is widened until it can hold them."""
        no_bias = {"bias": False} if "bias" in weights and not weights["bias"] else {}
        step = Statement(operation, (), keywords | no_bias, weights, title)
        if input.dtype.is_float:
            input = input.pipe("cast", common_type(input.dtype, *(each.dtype for each in step.owned.values())))
        return self.results(replace(step, arguments=(self.unpinned(input), *arguments)))

    def scan(self, step: Statement, definition: str, types: Sequence[TensorType]) -> list[Tensor]:
        """A call of a cell that the program is to define. Only the finished text is checked."""
        if definition not in self.cells:
            self.cells[definition] = self.names.fresh(step.operation)
        arguments = replace_leaves(step.arguments, Tensor, self.unpinned)
        step = self._at_run_time(replace(step, operation=self.cells[definition], arguments=arguments))
        if not step.varies:
            self.budget.spend(work=time_steps(types[0].shape, step.keywords.get("batch_first", False)))
        return self._record(step, [self._placeholder(type).value for type in types])

    def results(self, step: Statement) -> list[Tensor]:
        self.budget.spend(1 + len(step.operands) // _OPERANDS_PER_OPERATION)
        # The text tells 1 from 1.0.
        parts = step.operation, step.arguments, *step.spelt_out.items()
        if (key := (parts, repr(parts))) not in self._done:
            self._done[key] = self._new_results(_without_defaults(step))
        return self._done[key]

    def unpinned(self, tensor: Tensor) -> Tensor:
        """Layers and outputs follow the option `precision`, whatever was worked out in f32 on the way to them."""
        if not tensor.pinned:
            return tensor
        return self._record(Statement("cast", (tensor, "float"), {}), [self._placeholder(tensor.value.type).value])[0]

    def computed(self, tensor: Tensor) -> Tensor:
        """Symbolic sizes that the model uses as numbers have to be made at each call."""
        if tensor.known is None or tensor.numbers is not None:
            return tensor

        def scalar(item: Item) -> Tensor:
            if not isinstance(item, Ratio):
                return self.full((), item, tensor.dtype)
            if item.denominator == 1:
                return self.full((), item.numerator, tensor.dtype)
            return (self.full((), item.numerator, tensor.dtype.compute_type) / item.denominator).pipe(
                "cast", tensor.dtype
            )

        if (fill := tensor.fill) is not None:
            return self.call("expand", scalar(fill), tensor.shape)
        return self.call("stack", (*map(scalar, tensor.known.flat),)).pipe("reshape", tensor.shape)

    def _new_results(self, step: Statement) -> list[Tensor]:
        if step.operation in FORMULAS:
            step = replace(step, arguments=replace_leaves(step.arguments, Symbolic, self.sizes))
        builder, values = self._build(step)
        extents = {size for value in values for size in value.shape if not isinstance(size, int)}
        self.budget.spend_on_sizes(extents - self._extents)
        self._extents |= extents
        operands = {tensor.value: tensor for tensor in step.operands}
        if all(value in operands for value in values):
            return [operands[value] for value in values]
        self.budget.spend(
            max(len(builder.nodes) - 1, 0), 0 if step.varies else sum(node.numpy_work for node in builder.nodes)
        )
        known = {value: tensor.known for value, tensor in operands.items() if tensor.known is not None}
        arrays = folded(self._nonnegative, builder.nodes, known, values) if len(known) == len(operands) else None
        if arrays is None:
            step = self._at_run_time(self._with_scalars(step, values))
            return self._record(step, values)
        self.budget.spend(work=HELD * sum(array.size for array in arrays))
        self.budget.spend_on_sizes(item for array in arrays if array.dtype == object for item in array.flat)
        if all(tensor.step for tensor in operands.values()):  # made from nothing, so it needs no weight
            return self._record(step, values, arrays)
        largest = max(operands.values(), key=lambda tensor: (bool(tensor.label), known[tensor.value].size))
        return [Tensor(self, value, known=array, label=largest.label) for value, array in zip(values, arrays)]

    def _build(self, step: Statement) -> tuple[Call, list[Value]]:
        operation = OPERATIONS[step.operation]
        builder = Call(step.operation, self._graph, START, DType.F32, Prefix(), lambda name: None)
        positional, keywords = replace_leaves((step.arguments, (*step.spelt_out.items(),)), Tensor, lambda t: t.value)
        results = operation.build(builder, **operation.bind(positional, keywords))
        return builder, results if isinstance(results, list) else [results]

    def _at_run_time(self, step: Statement) -> Statement:
        arguments, keywords = replace_leaves((step.arguments, (*step.keywords.items(),)), Tensor, self.computed)
        weights: Weights = {key: replace_leaves(each, Tensor, self.computed) for key, each in step.weights.items()}
        return replace(step, arguments=arguments, keywords=dict(keywords), weights=weights)

    def _nonnegative(self, size: Size) -> bool:
        facts = (0, *self._extents, *(slack for slack, _ in self.conditions))
        return size >= 0 if isinstance(size, int) else any(nonnegative(size - fact) for fact in facts)

    def _with_scalars(self, step: Statement, results: list[Value]) -> Statement:
        """A single number is written in place, and a single size as a scalar, if the result's type stays the same."""

        def literal(tensor: Tensor) -> object:
            if tensor.known is None or tensor.known.size != 1 or tensor.fill is None:
                return tensor
            return tensor.pipe("reshape", ()) if tensor.numbers is None else tensor.fill

        if step.operation not in FORMULAS:
            return step
        plain = replace(step, arguments=replace_leaves(step.arguments, Tensor, literal))
        try:
            (result,) = self._build(plain)[1] if plain.arguments != step.arguments else results
        except Mistake:
            return step
        return plain if result.type == results[0].type else step

    def _record(self, step: Statement, values: Sequence[Value], known: Sequence[Array | None] = ()) -> list[Tensor]:
        pinned, varies, arrays = _pins(step, values[0]), step.varies, known or [None] * len(values)
        step.results = [Tensor(self, v, step, array, pinned=pinned, varies=varies) for v, array in zip(values, arrays)]
        self.steps.append(step)
        return step.results

    def _placeholder(self, type: TensorType) -> Tensor:
        return Tensor(self, Builder(self._graph, START).emit(Input("", type)))


def _pins(step: Statement, result: Value) -> bool:
    """A scalar does not decide the type of what it meets."""
    if result.dtype != DType.F32 or step.owned or (step.operation, step.arguments[1:]) == ("cast", ("float",)):
        return False
    deciding = (each for each in step.operands if each.rank or step.operation not in FORMULAS or not result.rank)
    return DType.F32 in (*step.arguments, *step.keywords.values()) or any(each.pinned for each in deciding)


def _without_defaults(step: Statement) -> Statement:
    defaults = [(name, each.default) for name, each in OPERATIONS[step.operation].signature.parameters.items()]
    return replace(step, keywords=dict(pair for pair in step.keywords.items() if pair not in defaults))


def _shortest(number: np.generic, dtype: DType) -> Number:
    """An f32 tenth is written 0.1."""
    item: Number = float(str(number)) if dtype == DType.F32 else number.item()
    return item
