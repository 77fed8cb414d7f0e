"""The program that an importer is writing: its statements, and the tensors that they take and give.

The language's own operations check each call and give its type. A call on constants is folded as it is made.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

import numpy as np

from cgraph.compiler.importers.budget import HELD, ImportBudget
from cgraph.compiler.importers.folding import Item, Ratio, folded, tidied
from cgraph.compiler.importers.names import Names
from cgraph.compiler.ir.graph import Builder, Condition, Graph, Input, Node, Value
from cgraph.compiler.ir.sizes import Shape, Size, Symbolic, nonnegative, product, symbol, typical
from cgraph.compiler.ir.trees import leaves, replace_leaves
from cgraph.compiler.ir.types import Array, DType, Number, TensorType, as_element
from cgraph.compiler.ir.work import ARITHMETIC, READS_PER_COPY, TIME_STEP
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
    """A converter's handle on a tensor: an input, a parameter, a constant, or the result of a statement.

    value: an IR value of its type, which is what operations are checked on.
    statement: the call that gives it, if the program has one.
    known: its elements, if it is a constant. They may be symbolic sizes, and are folded into the calls that use them.
    parameter: its elements, if it is a weight that keeps `label` as its name. It is never folded.
    label: where in the model it came from.
    pinned: whether it comes from a cast to f32, and so stays f32 whatever the option `precision` says.
    varies: whether it depends on the model's inputs or their sizes. Any other is worked out before the first call.
    """

    builder: ProgramBuilder
    value: Value
    statement: Statement | None = None
    known: Array | None = None
    parameter: Array | None = None
    label: str = ""
    pinned: bool = False
    varies: bool = False

    def __post_init__(self) -> None:
        if self.known is not None:
            self.varies = self.numbers is None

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
        """The elements, if they are known and none is symbolic."""
        return self.known if self.known is not None and self.known.dtype != object else None

    @property
    def fill(self) -> Item | None:
        """The one value that every element has, if that is known."""
        tensor = self
        while tensor.known is None and tensor.statement and tensor.statement.only_moves:
            tensor = tensor.statement.arguments[0]
        if (known := tensor.known) is None:
            return tensor.statement.arguments[1] if tensor.statement and tensor.statement.operation == "full" else None
        self.builder.budget.spend(work=known.size // READS_PER_COPY)
        first = known.flat[0] if known.size else None
        same = first is not None and bool((known == first).all())
        same = same and (known.dtype.kind != "f" or bool((np.signbit(known) == np.signbit(known.flat[0])).all()))
        if not same:
            return None
        return _shortest(first, self.dtype) if isinstance(first, np.generic) else first

    def pipe(self, operation: str, *arguments: Any, **keywords: Any) -> Tensor:
        """Calls an operation with this tensor as its first argument, as `|>` does."""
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
    """One call of an operation or a cell in the program.

    weights: a layer's tensors. Where it can, the text has the layer own them, and does not pass them as arguments.
    title: the name to give that layer, if its weights do not decide it.
    results: the tensors that it gives, once it has been added to the program.
    """

    operation: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    weights: Weights = field(default_factory=dict)
    title: str = ""
    results: list[Tensor] = field(default_factory=list)

    @property
    def owned(self) -> dict[str, Tensor]:
        """The weights, by the ends of their names, such as `bias` or `weight_ih_l0`."""
        parts = (each if isinstance(each, Mapping) else {key: each} for key, each in self.weights.items() if each)
        return {suffix: tensor for part in parts for suffix, tensor in part.items()}

    @property
    def spelt_out(self) -> dict[str, Any]:
        """The keywords with the weights among them, as in a call of a layer that does not own its weights."""
        given = {key: (*each.values(),) if isinstance(each, Mapping) else each for key, each in self.weights.items()}
        return self.keywords | {key: each for key, each in given.items() if each}

    @property
    def only_moves(self) -> bool:
        """Whether it only rearranges the elements of its first argument."""
        return self.operation in OPERATIONS and OPERATIONS[self.operation].only_moves

    @property
    def is_random(self) -> bool:
        return self.operation in OPERATIONS and OPERATIONS[self.operation].is_random

    @property
    def identity(self) -> object:
        """A key that is equal for calls that give the same results. Its `repr` tells 1 from 1.0."""
        parts = self.operation, self.arguments, *self.spelt_out.items()
        return parts, repr(parts)

    @property
    def operands(self) -> list[Tensor]:
        return list(leaves((self.arguments, *self.spelt_out.values()), Tensor))

    @property
    def varies(self) -> bool:
        """Whether its results depend on the model's inputs or their sizes."""
        parts = leaves((self.arguments, *self.keywords.values()), Symbolic)
        return any(tensor.varies for tensor in self.operands) or any(parts)


class Cells:
    """The cells that a program defines.

    texts: what follows the name of each, by that name.
    callees: the operations and the cells that each one calls.
    """

    def __init__(self, names: Names) -> None:
        self._names = names
        self.texts: dict[str, str] = {}
        self.callees: dict[str, Collection[str]] = {}

    def name(self, wanted: str, text: str, callees: Collection[str]) -> str:
        """The name of the cell with this text, which is defined if it is new."""
        name = next((name for name, each in self.texts.items() if each == text), None) or self._names.fresh(wanted)
        self.texts[name], self.callees[name] = text, callees
        return name


class ProgramBuilder:
    """Collects a program's statements, folding constants and reusing the results of a repeated call.

    names: the identifiers that the program has taken.
    cells: the cells that it defines.
    branches: the conditions that the statements being added lie under, each with the value that leads here. It has only
        those whose branches both run.
    steps: the symbols for the numbers of the steps, of the loops that the statements being added lie in.
    flags: the dimension that says whether a condition holds, for each that the host reads.
    conditions: what the calls so far demand of symbolic sizes.
    """

    def __init__(self, budget: ImportBudget | None = None) -> None:
        self.budget = budget or ImportBudget()
        self.names = Names()
        self.inputs: dict[str, Tensor] = {}
        self.statements: list[Statement] = []
        self.cells = Cells(self.names)
        self.branches: list[tuple[Tensor, bool]] = []
        self.steps: list[str] = []
        self.flags: dict[Tensor, str] = {}
        self._graph = Graph("")
        self.conditions = self._graph.conditions
        self._done: dict[object, list[Tensor]] = {}
        self._loop_prices: dict[Tensor, int] = {}  # of each call of a cell, by its first result
        self._extents: dict[Size, None] = {}  # the symbolic sizes of axes, which cannot be negative

    def input(self, name: str, type: TensorType) -> Tensor:
        return self.inputs.setdefault(name, self.variable(type))

    def variable(self, type: TensorType) -> Tensor:
        """A tensor that differs from call to call, and that no statement gives."""
        return replace(self._placeholder(type), varies=True)

    def parameter(self, name: str, array: Array, dtype: DType) -> Tensor:
        return replace(self._placeholder(TensorType(dtype, array.shape)), parameter=array, label=name)

    def constant(self, array: Array, dtype: DType, label: str = "") -> Tensor:
        known = tidied(array, dtype) if array.dtype == object else array.astype(dtype.compute_type.numpy, copy=False)
        return replace(self._placeholder(TensorType(dtype, array.shape)), known=known, label=label)

    def sizes(self, sizes: Size | Shape) -> Tensor:
        """An i64 constant that holds a size or a shape, which may be symbolic."""
        return self.constant(np.array(sizes, object), DType.I64)

    def full(self, shape: Shape, value: Number | Symbolic, dtype: DType) -> Tensor:
        """A tensor of one value. The type f32 is left unsaid, so that it follows the option `precision`."""
        if isinstance(value, Number):
            value = as_element(value, dtype)
        return self.call("full", shape, value, dtype=None if dtype == dtype_for(value) else dtype)

    def require(self, size: Size, least: Size | None = None, most: Size | None = None, reason: str = "") -> None:
        """Has the program check at each call that a size is within the bounds, unless that is certain."""
        ir_builder = Builder(self._graph, START)
        if least is not None and least == most:
            ir_builder.require_equal(size, least, reason or f"`{size}` must be {least}")
            return
        for larger, smaller in ((size, least), (most, size)):
            if larger is not None and smaller is not None:
                ir_builder.require_at_least(larger, smaller, reason or f"`{larger}` must be at least {smaller}")

    def require_all(self, conditions: Iterable[Condition]) -> None:
        for each in conditions:
            self.require(each.slack, 0, 0 if each.exact else None, each.message)

    def assume(self, size: Size) -> None:
        """Takes it as a fact that a size is not negative, until the end of the innermost `tentatively`."""
        self.require(size, 0)
        if isinstance(self._graph.trusted, set):
            self._graph.trusted.add((size, False))

    @contextmanager
    def tentatively(self, trusting: bool = True) -> Iterator[list[Condition]]:
        """Keeps what the statements within demand of the sizes from holding afterwards. The list then has it.

        Unless it is `trusting`, their types are not simplified by it either, as the checker's are not in a branch.
        """
        graph, found = self._graph, list[Condition]()
        trusted, conditions, done, extents = graph.trusted, len(graph.conditions), len(self._done), len(self._extents)
        if trusted is None and not trusting:
            graph.trusted = set(graph.conditions)
        try:
            yield found
        finally:
            found += graph.keep_conditions(conditions)
            graph.trusted = trusted
            made = [self._done.popitem() for _ in range(len(self._done) - done)]
            self._done |= {key: results for key, results in made if not any(each.varies for each in results)}
            for _ in range(len(self._extents) - extents):
                self._extents.popitem()

    @contextmanager
    def stepping(self, index: str, count: Size) -> Iterator[list[Condition]]:
        """Like `tentatively`, for one step of a loop of `count`. Its number is the symbol `index`."""
        with self.tentatively() as conditions:
            self.assume(count - 1 - symbol(index))
            self.steps.append(index)
            try:
                yield conditions
            finally:
                self.steps.pop()

    def is_one(self, size: Size) -> bool:
        """Whether the size is 1 in every call that the program accepts."""
        return size == 1 or any((slack, True) in self._graph.conditions for slack in (size - 1, 1 - size))

    def is_nonnegative(self, size: Size) -> bool:
        """Whether a size cannot be negative, given the conditions and the tensors' shapes so far."""
        facts = (0, *self._extents, *(slack for slack, _ in self.conditions))
        facts += tuple(-slack for slack, exact in self.conditions if exact)
        return size >= 0 if isinstance(size, int) else any(nonnegative(size - fact) for fact in facts)

    def call(self, operation: str, *arguments: Any, **keywords: Any) -> Tensor:
        """Calls an operation, and gives its first result."""
        return self.results(Statement(operation, arguments, keywords))[0]

    def layer(
        self, operation: str, title: str, weights: Weights, input: Tensor, *arguments: Any, **keywords: Any
    ) -> list[Tensor]:
        """Calls an operation that has weights, and gives all of its results.

        A layer rounds its weights to its input's type, so the input is widened until it can hold them.
        """
        no_bias = {"bias": False} if "bias" in weights and not weights["bias"] else {}
        statement = Statement(operation, (), keywords | no_bias, weights, title)
        if input.dtype.is_float:
            input = input.pipe("cast", common_type(input.dtype, *(each.dtype for each in statement.owned.values())))
        return self.results(replace(statement, arguments=(self.unpinned(input), *arguments)))

    def scan(
        self,
        statement: Statement,
        definition: str,
        types: Sequence[TensorType],
        callees: Collection[str] = (),
        step: Iterable[Statement] = (),
    ) -> list[Tensor]:
        """Calls a cell, which the program is to define. `definition` is the text that follows the cell's name.

        The results' `types` are taken on trust, since only the finished text is checked. The statements of a
        `step` set its price.
        """
        name = self.cells.name(statement.operation, definition, callees)
        arguments = replace_leaves(statement.arguments, Tensor, self.unpinned)
        statement = self._at_run_time(replace(statement, operation=name, arguments=arguments))
        batch_first = statement.keywords.get("batch_first", False)
        self.require(types[0].shape[batch_first], 1, reason="a cell needs at least one step")
        work = typical(types[0].shape[batch_first]) * (TIME_STEP + sum(map(self._price, step)))
        if not statement.varies:
            self.budget.spend(work=work)
        results = self._record(statement, [self._placeholder(type).value for type in types])
        self._loop_prices[results[0]] = work
        return results

    def _price(self, statement: Statement) -> int:
        """Roughly what NumPy spends on a statement that has been added, with all its steps if it calls a cell."""
        result = statement.results[0]
        arithmetic = ARITHMETIC * product(result.shape) + result.value.node.multiply_adds // READS_PER_COPY
        return self._loop_prices.get(result) or typical(arithmetic)

    def adopt(self, statement: Statement, types: Sequence[TensorType]) -> list[Tensor]:
        """Adds a statement that another builder has checked, and whose results have these `types`."""
        return self._record(statement, [self._placeholder(type).value for type in types])

    def nodes_for(self, tensors: Iterable[Tensor]) -> list[Node]:
        """The IR's nodes that the tensors were checked with, and those before them, in order."""
        return self._graph.needed_for(each.value for each in tensors)

    def results(self, statement: Statement) -> list[Tensor]:
        """The results of a statement, which is added to the program unless it folds or repeats an earlier one."""
        self.budget.spend(1 + len(statement.operands) // _OPERANDS_PER_OPERATION)
        if (key := statement.identity) not in self._done or statement.is_random:
            self._done[key] = self._new_results(_without_defaults(statement))
        return self._done[key]

    def equate(self, statement: Statement, result: Tensor) -> None:
        """Has a statement give a tensor that is there already, and that the caller knows to be the same."""
        self._done[statement.identity] = [result]

    def unpinned(self, tensor: Tensor) -> Tensor:
        """The tensor, cast so that it follows the option `precision` if it is pinned to f32.

        Layers and outputs follow that option, whatever was worked out in f32 on the way to them.
        """
        if not tensor.pinned:
            return tensor
        return self._record(Statement("cast", (tensor, "float"), {}), [self._placeholder(tensor.value.type).value])[0]

    def pinned(self, tensor: Tensor) -> Tensor:
        """The tensor in f32, whatever the option `precision` says."""
        if tensor.dtype != DType.F32 or tensor.pinned or not tensor.varies or tensor.known is not None:
            return tensor.pipe("cast", DType.F32)
        return self._record(Statement("cast", (tensor, DType.F32), {}), [self._placeholder(tensor.value.type).value])[0]

    def computed(self, tensor: Tensor) -> Tensor:
        """The tensor, made by statements if it holds symbolic sizes, which have values only at a call."""
        if tensor.known is None or tensor.numbers is not None:
            return tensor

        def scalar(item: Item) -> Tensor:
            if not isinstance(item, Ratio):
                return self.full((), item, tensor.dtype)
            if item.denominator == 1:
                return self.full((), item.numerator, tensor.dtype)
            quotient = self.full((), item.numerator, tensor.dtype.compute_type) / item.denominator
            return quotient.pipe("cast", tensor.dtype)

        if (fill := tensor.fill) is not None:
            return self.call("expand", scalar(fill), tensor.shape)
        return self.call("stack", (*map(scalar, tensor.known.flat),)).pipe("reshape", tensor.shape)

    def _new_results(self, statement: Statement) -> list[Tensor]:
        """Checks a statement that has not been seen before, and folds it if it can, or else records it."""
        if statement.operation in FORMULAS:
            statement = replace(statement, arguments=replace_leaves(statement.arguments, Symbolic, self.sizes))
        nodes, values = self._build(statement)
        extents = {size for value in values for size in value.shape if not isinstance(size, int)}
        self.budget.spend_on_sizes(extents - self._extents.keys())
        self._extents |= dict.fromkeys(extents)
        operands = {tensor.value: tensor for tensor in statement.operands}
        if all(value in operands for value in values):
            return [operands[value] for value in values]
        work = 0 if statement.varies else sum(node.numpy_work for node in nodes)
        self.budget.spend(max(len(nodes) - 1, 0), work)
        known = {value: tensor.known for value, tensor in operands.items() if tensor.known is not None}
        is_known = len(known) == len(operands) and not statement.is_random
        arrays = folded(self.is_nonnegative, nodes, known, values) if is_known else None
        if arrays is None:
            statement = self._at_run_time(self._with_scalars(statement, values))
            return self._record(statement, values)
        self.budget.spend(work=HELD * sum(array.size for array in arrays))
        self.budget.spend_on_sizes(item for array in arrays if array.dtype == object for item in array.flat)
        if all(tensor.statement for tensor in operands.values()):  # made from nothing, so it needs no weight
            return self._record(statement, values, arrays)
        largest = max(operands.values(), key=lambda tensor: (bool(tensor.label), known[tensor.value].size))
        return [Tensor(self, value, known=array, label=largest.label) for value, array in zip(values, arrays)]

    def _build(self, statement: Statement) -> tuple[list[Node], list[Value]]:
        """Runs the operation's own checks and shape rule, and gives the IR nodes that it emits and its results."""
        operation = OPERATIONS[statement.operation]
        ir_builder = Call(statement.operation, self._graph, START, DType.F32, Prefix(), lambda name: None)
        given = statement.arguments, (*statement.spelt_out.items(),)
        positional, keywords = replace_leaves(given, Tensor, lambda tensor: tensor.value)
        results = operation.build(ir_builder, **operation.bind(positional, keywords))
        return ir_builder.nodes, results if isinstance(results, list) else [results]

    def _at_run_time(self, statement: Statement) -> Statement:
        """The statement with `computed` applied to each of its tensors."""
        given = statement.arguments, (*statement.keywords.items(),)
        arguments, keywords = replace_leaves(given, Tensor, self.computed)
        weights: Weights = {key: replace_leaves(each, Tensor, self.computed) for key, each in statement.weights.items()}
        return replace(statement, arguments=arguments, keywords=dict(keywords), weights=weights)

    def _with_scalars(self, statement: Statement, results: list[Value]) -> Statement:
        """A pointwise statement with its one-element constants simplified, if the result's type stays the same.

        A number is written in place, and a symbolic size becomes a scalar.
        """

        def literal(tensor: Tensor) -> object:
            if tensor.known is None or tensor.known.size != 1 or tensor.fill is None:
                return tensor
            return tensor.pipe("reshape", ()) if tensor.numbers is None else tensor.fill

        if statement.operation not in FORMULAS:
            return statement
        plain = replace(statement, arguments=replace_leaves(statement.arguments, Tensor, literal))
        try:
            (result,) = self._build(plain)[1] if plain.arguments != statement.arguments else results
        except Mistake:
            return statement
        return plain if result.type == results[0].type else statement

    def _record(self, statement: Statement, values: Sequence[Value], known: Sequence[Array] = ()) -> list[Tensor]:
        """Appends a statement to the program, and gives a tensor for each of its `values`."""
        pinned, varies = _pins(statement, values[0]), statement.varies
        statement.results = [
            Tensor(self, value, statement, array, pinned=pinned, varies=varies)
            for value, array in zip_longest(values, known)
        ]
        self.statements.append(statement)
        return statement.results

    def _placeholder(self, type: TensorType) -> Tensor:
        """A tensor of that type, of which nothing else is known yet."""
        return Tensor(self, Builder(self._graph, START).emit(Input("", type)))


def _pins(statement: Statement, result: Value) -> bool:
    """Whether a statement's f32 result is pinned: it names f32 itself, or takes its type from a pinned operand.

    In a pointwise operation, a scalar does not decide the type of a tensor that it meets.
    """
    unpins = statement.operation == "cast" and statement.arguments[1:] == ("float",)
    if result.dtype != DType.F32 or statement.owned or unpins:
        return False
    scalars_decide = statement.operation not in FORMULAS or not result.rank
    deciding = (each for each in statement.operands if each.rank or scalars_decide)
    return DType.F32 in (*statement.arguments, *statement.keywords.values()) or any(each.pinned for each in deciding)


def _without_defaults(statement: Statement) -> Statement:
    defaults = [(name, each.default) for name, each in OPERATIONS[statement.operation].signature.parameters.items()]
    return replace(statement, keywords=dict(pair for pair in statement.keywords.items() if pair not in defaults))


def _shortest(number: np.generic, dtype: DType) -> Number:
    """The Python number with the fewest digits that stands for an element: an f32 tenth is written 0.1."""
    item: Number = float(str(number)) if dtype == DType.F32 else number.item()
    return item
