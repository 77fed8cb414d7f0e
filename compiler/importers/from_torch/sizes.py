"""Translates PyTorch's symbolic sizes, and what a trace assumed about them, into the program's own symbols."""

import functools
import random
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from cgraph.compiler.importers.builder import ProgramBuilder, Tensor
from cgraph.compiler.importers.folding import Ratio
from cgraph.compiler.importers.from_torch.regions import Region
from cgraph.compiler.importers.maths import size_of
from cgraph.compiler.importers.moves import ENDLESS, cast, pad, unsqueeze
from cgraph.compiler.importers.refusals import expect, refusal
from cgraph.compiler.ir.sizes import Size, Symbolic, maximum, minimum, substitute, symbols
from cgraph.compiler.ir.types import DType
from cgraph.compiler.ops.interpolation import as_fraction, is_exact

_FOLDS = {"Add": "add", "Mul": "mul", "Max": "maximum", "Min": "minimum", "Mod": "remainder", "PythonMod": "remainder"}
_FOLDS |= {"FloorDiv": "floor_divide", "CleanDiv": "floor_divide", "FloatPow": "pow"}
_ROUNDINGS = {"FloorToInt": "floor", "floor": "floor", "CeilToInt": "ceil", "ceiling": "ceil", "RoundToInt": "round"}
_SAMPLES = [*range(1, 65), *(int(1.1**k) for k in range(44, 220))]
TRACED = "the module was traced on this assumption"
_VALUES_HELP = "keep the shape fixed, and blank out elements with a mask or `torch.where`"


class Cause(Enum):
    """Why a trace assumes something about sizes."""

    BRANCH = "the code tests it"
    CHOICE = "the code tests the length of an unpacked batch, and the trace chose an outcome"
    READING = "a size is read as a plain number"
    SHAPE = "PyTorch gives an operator's result a size that is right only then"
    ROUNDING = "PyTorch's f32 may otherwise round a size to another than the exact one"


@dataclass(frozen=True)
class Assumed:
    """An `Assumption` in the program's terms: its `slack` is negative just where it fails."""

    slack: Size
    place: str
    cause: Cause


class Sizes:
    """Turns the SymPy expressions of a trace into sizes, scalars and checks of the program.

    symbols: the program's size for each of PyTorch's symbols.
    assumed: what the trace assumed, in order.
    fixed: the program's dimensions that on this path are just a number, or equal another.
    place: where in the module's code the node that is being converted comes from.
    """

    def __init__(self, builder: ProgramBuilder) -> None:
        self._builder = builder
        self.symbols: dict[Any, Size] = {}
        self.assumed: list[Assumed] = []
        self.fixed: dict[str, Size] = {}
        self.place = ""
        self._tensors: dict[Any, Tensor] = {}
        self._longest: dict[Tensor, Size] = {}  # by the lengths

    def number(self, value: Any) -> Any:
        """What a converter is given for a number of the trace: a size, a scalar tensor, or the plain number."""
        if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return value
        tensor = self.tensor(value.node.expr)
        is_read = tensor.known is None and free_unbacked_symbols(value)
        return self.size(value) if isinstance(value, torch.SymInt) and not is_read else tensor

    def read(self, value: Any, tensor: Tensor, may_be_size: bool) -> None:
        """Notes that a number of the trace is the one element of a tensor. Only a longest length can be a size."""
        source = _uncast(tensor).statement
        lengths = source.arguments[0] if source and source.operation == "amax" else None
        if isinstance(number := tensor.fill, Symbolic) and not symbols(number).isdisjoint(self._builder.steps):
            self.symbols[value.node.expr] = number
        elif may_be_size and lengths and lengths.rank == 1 and lengths.dtype.is_integer:
            self.reconciled(self.longest(lengths), value)
        elif value.node.expr.is_Symbol and value.node.expr not in self.symbols:
            scalar = tensor.pipe("reshape", ())
            self._tensors[value.node.expr] = cast(scalar, DType.F64 if tensor.dtype.is_float else DType.I64)
        else:
            raise refusal("PyTorch takes a size from its value", _VALUES_HELP)

    def longest(self, lengths: Tensor) -> Size:
        """The greatest of these lengths, as a dimension that each call measures."""
        if _uncast(lengths) not in self._longest:
            self.trimmed(self._builder.full((ENDLESS, 0), 0, DType.I32), lengths)
        return self._longest[_uncast(lengths)]

    def trimmed(self, x: Tensor, lengths: Tensor) -> Tensor:
        """`x` with its first axis cut to the greatest of these lengths."""
        if (longest := self._longest.get(_uncast(lengths))) is not None:
            return pad(x, [(0, longest - x.shape[0]), *[(0, 0)] * (x.rank - 1)])
        # Packed as a batch of one row, it measures that dimension and no other.
        row = unsqueeze(x, 1), _uncast(lengths).pipe("amax", dim=0, keepdim=True)
        result = self._builder.call("pack", *row, size_name=self._builder.names.fresh("Longest"))
        self._longest[_uncast(lengths)] = result.shape[0]
        return result

    def size(self, size: Any) -> Size:
        """The program's size for an `int` or a `SymInt`."""
        if isinstance(size, int):
            return size
        if (tensor := self.tensor(size.node.expr)).known is None:
            expect(not free_unbacked_symbols(size), "a size depends on a tensor's values", _VALUES_HELP)
            raise refusal("a size comes from inexact arithmetic in floats", "work it out in integers, with `//`")
        return size_of(tensor, "a size")

    def tensor(self, expression: Any) -> Tensor:
        """The value of a SymPy expression as a scalar: an i64, or an f64 for a float."""
        if expression not in self._tensors:
            self._tensors[expression] = self._tensor(expression)
        return self._tensors[expression]

    def reconciled(self, own: Size, traced: Any) -> Size:
        """The size of an axis, given the one that our shape rule found and the one in the trace.

        If they differ, the program checks at each call that they are equal. PyTorch may have assumed, say, that
        `x[:50]` has 50 elements, and the module may have used that number.
        """
        if not isinstance(traced, int) and traced.node.expr.is_Symbol:  # older releases give a slice a new one
            self.symbols.setdefault(traced.node.expr, own)
        size = self.size(traced)
        if size in (own, substitute(own, self.fixed)):
            return own
        if not isinstance(traced, int) and _agree(own, size):
            if not (Region().implies(own - size) and Region().implies(size - own)):
                self._builder.require(own, size, size, TRACED)
            self._tensors[traced.node.expr] = self._builder.sizes(own)
            return own
        self._builder.require(own, size, size, TRACED)
        self.assumed.append(Assumed(minimum(own - size, size - own), self.place, Cause.SHAPE))
        return size

    def require(self, test: Any, place: str, cause: Cause) -> None:
        """Has the program check a SymPy condition at each call. The other arguments are those of `Assumed`."""
        if isinstance(test, sympy.And):
            for part in test.args:
                self.require(part, place, cause)
            return
        if test == sympy.true:
            return
        if cause == Cause.ROUNDING:
            reason = "the module's f32 may round this size wrongly; pad the input a little"
            self._builder.require(self._slack(test), 0, reason=reason)
            return
        self.assumed.append(Assumed(self._slack(test), place, cause))
        if cause == Cause.CHOICE:  # an earlier choice may rule it out, so the check waits until they are merged
            return
        if test.is_Relational and test.rel_op != "!=" and test.lhs.is_integer and test.rhs.is_integer:
            left, right = (size_of(self.tensor(side), f"the condition `{test}`") for side in test.args)
            least = {"==": right, ">=": right, ">": right + 1}.get(test.rel_op)
            most = {"==": right, "<=": right, "<": right - 1}.get(test.rel_op)
            self._builder.require(left, least, most, TRACED)
        else:
            self._builder.require(self._slack(test), 0, reason=TRACED)

    def _slack(self, test: Any) -> Size:
        """A size that is negative just where the test fails."""
        if isinstance(test, sympy.And | sympy.Or):
            return (minimum if isinstance(test, sympy.And) else maximum)(*map(self._slack, test.args))
        if isinstance(test, sympy.Not):
            return -1 - self._slack(test.args[0])
        gap = (self.tensor(test.lhs) - self.tensor(test.rhs)).fill if test.is_Relational else None
        gap = gap.numerator if isinstance(gap, Ratio) else gap
        if not isinstance(gap, Size):
            raise refusal(
                "it tests a size in a way that a program cannot check", "write the test in integer arithmetic"
            )
        slacks = {">=": gap, ">": gap - 1, "<=": -gap, "<": -gap - 1}
        return (slacks | {"==": minimum(gap, -gap), "!=": maximum(gap, -gap) - 1})[test.rel_op]

    def _tensor(self, expression: Any) -> Tensor:
        """Translates an expression that has not been seen before, by the name of its SymPy class."""
        kind = type(expression).__name__
        if expression.is_Symbol and expression in self.symbols:
            return self._builder.sizes(self.symbols[expression])
        if expression.is_Integer:
            return self._builder.sizes(int(expression))
        if expression.is_Number:
            return self._builder.constant(np.array(float(expression)), DType.F64)
        if kind in ("TruncToInt", "FloorToInt") and (scaled := self._scaled(*expression.args[0].as_coeff_Mul())):
            return scaled
        parts = [self.tensor(part) for part in expression.args]
        if kind in _FOLDS:
            return functools.reduce(lambda a, b: a.pipe(_FOLDS[kind], b), parts)
        if kind in ("Pow", "PowByNatural") and expression.args[1].is_Integer and expression.args[1] > 0:
            return functools.reduce(Tensor.__mul__, parts[:1] * int(expression.args[1]))
        if kind == "Abs":
            return parts[0].pipe("abs")
        if kind in _ROUNDINGS or kind == "TruncToInt":
            return cast(parts[0].pipe(_ROUNDINGS[kind]) if kind in _ROUNDINGS else parts[0], DType.I64)
        floats = [cast(part, DType.F64) for part in parts]
        if kind in ("IntTrueDiv", "FloatTrueDiv"):
            return floats[0] / floats[1]
        if kind == "OpaqueUnaryFn_sqrt":
            return floats[0].pipe("sqrt")
        if kind == "ToFloat":
            return floats[0]
        if kind == "Identity":
            return parts[0]
        expect(not expression.is_Symbol, "a size depends on a tensor's values", _VALUES_HELP)
        raise refusal(f"a size is worked out with `{kind}`, which a program lacks", "use integer arithmetic")

    def _scaled(self, factor: Any, rest: Any) -> Tensor | None:
        """`int(factor * rest)` in integer arithmetic, if `rest` is a size and `factor` stands for a simple fraction.

        `interpolate` multiplies a size by a float such as a third.
        """
        if type(rest).__name__ != "ToFloat" or not (factor > 0 and is_exact(float(factor))):
            return None
        fraction = as_fraction(float(factor))
        return (self.tensor(rest.args[0]) * fraction.numerator).pipe("floor_divide", fraction.denominator)


def _uncast(tensor: Tensor) -> Tensor:
    """The integers that a tensor is a wider copy of, or else the tensor."""
    source = tensor.statement.arguments[0] if tensor.statement and tensor.statement.operation == "cast" else tensor
    return source if source.dtype.is_integer and tensor.dtype == DType.I64 else tensor


def _agree(a: Size, b: Size) -> bool:
    """Whether two spellings of a size are equal at all small sizes, and at others of every magnitude."""
    names, draws = sorted(symbols(a - b)), random.Random(0)
    samples = [dict.fromkeys(names, size) for size in _SAMPLES]
    if len(names) > 1:
        samples += [dict(zip(names, draws.choices(_SAMPLES, k=len(names)))) for _ in _SAMPLES]
    return all(substitute(a - b, dims) == 0 for dims in samples)
