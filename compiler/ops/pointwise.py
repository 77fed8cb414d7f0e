"""How one scalar formula becomes a pointwise operation, with broadcasting and PyTorch's type promotion."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np

from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.graph import Arrays, Builder, Range, Value
from cgraph.compiler.ir.interpreter import rounded
from cgraph.compiler.ir.printing import INFIX
from cgraph.compiler.ir.ranges import unless_wrapped
from cgraph.compiler.ir.sizes import Dims, Shape, Size, simplest
from cgraph.compiler.ir.types import Array, DType, Number, TensorType
from cgraph.compiler.kernels.cudnn_graph import CudnnExpr, Operand, Unfusable
from cgraph.compiler.kernels.writer import c_literal
from cgraph.compiler.ops.cast import Map, common_type, converted
from cgraph.compiler.ops.registry import OPERATIONS, Function, Operation
from cgraph.compiler.ops.shape import is_single, reshaped
from cgraph.grammar.diagnostics import Code, Mistake
from cgraph.grammar.frozen import frozen

Argument = Value | Number | str | None


class Domain(Enum):
    """The element types that a formula works in."""

    FLOATS = auto()
    NUMBERS = auto()
    BOOLEANS = auto()
    INTEGERS = auto()
    ANY = auto()


class Bounds(Enum):
    """How the range of an integer result follows from the ranges of the operands."""

    UNKNOWN = auto()
    MONOTONIC = auto()
    """It is least and greatest where the operands are, unless it wraps around."""
    SELECTED = auto()
    """The same, and it cannot wrap around, since it is one of the operands or 0."""
    QUOTIENT = auto()
    """It is monotonic if the divisor is positive."""
    REMAINDER = auto()
    """It lies from 0 to below a positive divisor."""


@frozen(eq=False)
class Formula:
    """All that is known of one pointwise operation.

    signature: its parameters, in Python and in the language.
    numpy: its meaning.
    cuda: a C expression with the parameters in braces, or a function of the arguments that makes one.
    cudnn: builds it from cuDNN operations, if cuDNN can fuse it.
    domain: the element types that it works in.
    predicate: whether its result is boolean.
    effect: what it does to the size of its operands. If that is not given, the worst is assumed.
    cheap: whether it takes about one instruction, for the estimates that choose among kernels.
    bounds: how the range of an integer result can be proved, so that indices need no check.
    logarithm: whether it tells apart operands far too small for f16, which must then be computed in f32.
    """

    name: str
    signature: inspect.Signature
    numpy: Callable[..., Array]
    cuda: str | Callable[..., str]
    cudnn: Callable[..., Operand] | None
    domain: Domain
    predicate: bool
    effect: Effect | None
    cheap: bool
    bounds: Bounds
    logarithm: bool

    def __repr__(self) -> str:
        return self.name


FORMULAS: dict[str, Formula] = {}


def pointwise(
    cuda: str | Callable[..., str],
    cudnn: Callable[..., Operand] | None = None,
    domain: Domain = Domain.FLOATS,
    predicate: bool = False,
    effect: Effect | None = None,
    cheap: bool = False,
    bounds: Bounds = Bounds.UNKNOWN,
    logarithm: bool = False,
) -> Callable[[Function], Function]:
    """A decorator that defines a pointwise operation by its NumPy function. The arguments are fields of `Formula`.

    A parameter typed `Array` takes a tensor or a number.
    """

    def register(function: Function) -> Function:
        name, signature = function.__name__.rstrip("_"), inspect.signature(function, eval_str=True)
        FORMULAS[name] = Formula(
            name, signature, function, cuda, cudnn, domain, predicate, effect, cheap, bounds, logarithm
        )
        in_language: dict[object, object] = {Array: Value | float | bool, Array | None: Value | float | None}
        parameters = [
            p.replace(annotation=in_language.get(p.annotation, p.annotation)) for p in signature.parameters.values()
        ]

        def build(builder: Builder, **arguments: Argument) -> Value | Number:
            return _build(builder, FORMULAS[name], arguments)

        summary = inspect.getdoc(function) or ""
        OPERATIONS[name] = Operation(name, "Pointwise", summary, signature.replace(parameters=parameters), build)
        return function

    return register


@frozen
class Pointwise(Map):
    """A `Formula` applied to tensors and numbers.

    given: every argument, by the name of its parameter.
    dtype: the type that it works in. All its tensors but a `condition` have it, and its numbers take it too.
    """

    formula: Formula
    given: tuple[tuple[str, Argument], ...]
    dtype: DType

    @property
    def name(self) -> str:
        return self.formula.name

    @property
    def numbers(self) -> Sequence[Number]:
        parameters = self.formula.signature.parameters
        given = (value for name, value in self.given if parameters[name].annotation in (Array, Array | None))
        return [value for value in given if isinstance(value, Number)]

    def arguments(self) -> dict[str, object]:
        return {name: value for name, value in self.given if value != self.formula.signature.parameters[name].default}

    def all_arguments(self) -> dict[str, object]:
        return dict(self.given)

    def infer(self, builder: Builder) -> TensorType:
        types = " and ".join(str(operand.type) for operand in self.operands)
        message = f"`{INFIX.get(self.name, self.name)}` cannot broadcast {types}"
        shape = broadcast(builder, [operand.shape for operand in self.operands], message)
        return TensorType(DType.BOOL if self.formula.predicate else self.dtype, shape)

    @property
    def effect(self) -> Effect:
        return self.formula.effect or Effect.MAGNIFIES

    @property
    def is_cheap(self) -> bool:
        return self.formula.cheap

    def value_range(self, ranges: Mapping[Value, Range], dims: Dims) -> Range | None:
        bounds = self.formula.bounds
        if bounds is Bounds.UNKNOWN or any(operand not in ranges for operand in self.operands):
            return None
        if bounds in (Bounds.QUOTIENT, Bounds.REMAINDER):
            divisor = self.given[1][1]
            least, most = ranges[divisor] if isinstance(divisor, Value) else (float(divisor or 0),) * 2
            if least <= 0:
                return None
            if bounds is Bounds.REMAINDER:
                return unless_wrapped((0, most - 1), self.dtype)
        elif len({*self.operands}) < len(self.operands):
            return None  # one tensor in two places would be taken at its ends only, whereas `x * x` is least in between
        corners = np.array(list(itertools.product(*(ranges[each] for each in self.operands))), float)
        results = self.compute(dict(zip(self.operands, corners.T)))
        found = float(results.min()), float(results.max())
        return found if bounds is Bounds.SELECTED else unless_wrapped(found, self.dtype)

    def compute(self, arrays: Arrays) -> Array:
        if self.rounds:
            arrays = {operand: rounded(arrays[operand], self.dtype) for operand in self.operands}
        return self.formula.numpy(*[arrays[each] if type(each) is Value else each for each in self._numpy_arguments])

    @functools.cached_property
    def _numpy_arguments(self) -> list[Any]:
        """The arguments in the formula's order, with the numbers in the type that it computes in."""
        arguments = self._substituted({each: each for each in self.operands}, self.dtype.compute_type.numpy.type)
        return [arguments[name] for name in self.formula.signature.parameters]

    def cuda(self, operands: Mapping[Value, str]) -> str:
        if self.rounds:
            operands = {value: f"float({self.dtype.c_type}({text}))" for value, text in operands.items()}
        arguments = self._substituted(operands, lambda number: c_literal(number, self.dtype))
        template = self.formula.cuda if isinstance(self.formula.cuda, str) else self.formula.cuda(**arguments)
        return template.format(**arguments)

    def cudnn(self, operands: Mapping[Value, Operand]) -> Operand:
        if self.formula.cudnn is None or not self.dtype.is_float:
            raise Unfusable(f"cuDNN has no `{self.name}` of {self.dtype}")
        if self.rounds:
            raise Unfusable(f"cuDNN would not round to {self.dtype} before `{self.name}`")
        if not any(isinstance(operands[operand], CudnnExpr) for operand in self.operands):
            raise Unfusable(f"`{self.name}` does not read the convolution's or product's result")
        return self.formula.cudnn(*self._substituted(operands, float).values())

    @functools.cached_property
    def rounds(self) -> bool:
        """Whether it compares halves with a number that has to be rounded to their type.

        A fused operand, which is still in f32, then has to be rounded too, since it may hold that very number.
        """
        return any(self._as_stored(value) is not value for _, value in self.given if isinstance(value, Number))

    def _as_stored(self, number: Number) -> Number:
        """A number as a comparison of halves sees it: rounded to their type. Other operations take it as it is.

        A half that was given a number must compare equal to it. One beyond the type's range is not rounded.
        """
        if not (self.formula.predicate and self.dtype.is_half):
            return number
        with np.errstate(over="ignore"):
            stored = float(np.float64(number).astype(self.dtype.numpy))
        return stored if stored and np.isfinite(stored) and stored != number else number

    def _substituted(self, tensors: Mapping[Value, Any], number: Callable[[Number], Any]) -> dict[str, Any]:
        """The arguments by name, with each tensor looked up in `tensors` and each number converted by `number`."""
        numbers = {name: number(self._as_stored(value)) for name, value in self.given if isinstance(value, Number)}
        return {name: tensors[value] if isinstance(value, Value) else value for name, value in self.given} | numbers


def apply(builder: Builder, name: str, *arguments: Argument) -> Value:
    """Emits the pointwise operation `name`, for operations and passes that are written in terms of others."""
    result = OPERATIONS[name].build(builder, **OPERATIONS[name].bind(arguments, ()))
    assert isinstance(result, Value)
    return result


def broadcast(builder: Builder, shapes: Sequence[Shape], message: str) -> Shape:
    """The shape that `shapes` broadcast to. `message` is the error if they do not.

    Only a size that is fixed at 1 stretches. A symbolic one must equal its partner.
    """
    result: list[Size] = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
        size = simplest(sizes or [1])
        for other in sizes:
            builder.require_equal(size, other, message)
        result.append(size)
    return tuple(result)


def _build(builder: Builder, formula: Formula, arguments: dict[str, Argument]) -> Value | Number:
    """Emits a formula after type promotion. If no argument is a tensor, it folds the call to a number instead."""
    condition = arguments.get("condition", True)
    if not isinstance(condition, bool) and not (isinstance(condition, Value) and condition.dtype == DType.BOOL):
        message = f"`{formula.name}` needs a boolean `condition`"
        raise Mistake(Code.DTYPE, message, "make one with a comparison", argument="condition")
    promoted = {name: value for name, value in arguments.items() if name != "condition"}
    tensors = [value for value in arguments.values() if isinstance(value, Value)]
    on_numbers = not tensors
    dtype = _promote(formula, list(promoted.values()), DType.F64 if on_numbers else builder.default_float)
    # Large integers would overflow a half, and so may a scalar such as a size. Then compute in f32, and narrow.
    operands = [value for value in promoted.values() if isinstance(value, Value)]
    fits = any(each.dtype.is_float for each in operands) and all(each.rank or each.dtype == dtype for each in operands)
    working = dtype if fits else dtype.compute_type
    for name, value in arguments.items():
        if isinstance(value, Value):
            value = _stretchable(builder, value, tensors)
            arguments[name] = converted(builder, value, working, lazy=True) if name in promoted else value
        elif dtype.is_integer and isinstance(value, int) and not dtype.holds(value):
            raise Mistake(Code.DTYPE, f"{value} does not fit in {dtype}", "convert the tensor with `cast(i64)`")
    if working == DType.F64 and tensors == [condition]:
        # A choice between two numbers would read back from a dump as f32, so one becomes a tensor.
        zeros = apply(builder, "mul", converted(builder, tensors[0], working), 0)
        arguments["input"] = apply(builder, "sub", arguments["input"], zeros)
    op = Pointwise(formula, tuple(arguments.items()), working)
    if not on_numbers:
        return builder.emit(op) if formula.predicate else converted(builder, builder.emit(op), dtype, lazy=True)
    with np.errstate(all="ignore"):
        number: Number = op.compute({}).item()
    return number


def _stretchable(builder: Builder, value: Value, partners: Sequence[Value]) -> Value:
    """Fixes at 1 the sizes of `value` that can only be meant to broadcast."""
    shape = list(value.shape)
    for axis in range(-value.rank, 0):
        others = {partner.shape[axis] for partner in partners if partner.rank >= -axis} - {1, shape[axis]}
        if others and is_single(shape[axis]):
            builder.require_equal(shape[axis], 1, f"{value.type} is empty, and cannot broadcast")
            shape[axis] = 1
    return reshaped(builder, value, tuple(shape))


def _promote(formula: Formula, values: list[Argument], default_float: DType) -> DType:
    """The type that PyTorch's promotion gives these operands, within the formula's domain.

    Tensors decide it, then scalar tensors, then numbers. A later group counts only if it is of a higher kind: boolean,
    integer or float.
    """
    tensors = [value for value in values if isinstance(value, Value)]
    literals = {bool: DType.BOOL, int: DType.I64, float: default_float}
    groups = (
        [tensor.dtype for tensor in tensors if tensor.rank],
        [tensor.dtype for tensor in tensors if not tensor.rank],
        [literals[type(value)] for value in values if isinstance(value, Number)],
    )
    dtype = max((common_type(*group) for group in groups if group), key=lambda t: (t.is_float, t != DType.BOOL))
    if formula.domain == Domain.FLOATS and not dtype.is_float:
        return default_float
    barred = Domain.NUMBERS if dtype == DType.BOOL else Domain.BOOLEANS
    if formula.domain == barred or (formula.domain == Domain.INTEGERS and dtype.is_float):
        spelling = INFIX.get(formula.name, formula.name)
        raise Mistake(Code.DTYPE, f"`{spelling}` needs {formula.domain.name.lower()}, found {dtype}")
    return dtype
