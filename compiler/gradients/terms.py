"""Tensors with Python's operators, and the language's operations as methods, so that a rule reads as mathematics."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from cgraph.compiler.ir.graph import Builder, Op, Value
from cgraph.compiler.ir.sizes import Shape, Size, maximum
from cgraph.compiler.ir.trees import replace_leaves, with_item
from cgraph.compiler.ir.types import DType, Number, TensorType, as_element
from cgraph.compiler.library import OPERATIONS
from cgraph.compiler.ops.call import Call, Prefix
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.filling import Expand, Full
from cgraph.compiler.ops.indexing import Arange, as_tensor
from cgraph.compiler.ops.padding import pad_axis
from cgraph.compiler.ops.shape import Slice, along_axis, permuted, reshaped


def _operator(name: str, is_reflected: bool = False) -> Callable[[Term, Term | Number], Term]:
    def apply(self: Term, other: Term | Number) -> Term:
        return self.call(name, other, self) if is_reflected else self.call(name, self, other)

    return apply


class Term:
    """A tensor or a number, with the builder that emits what is made of it.

    `x.softmax(1)` is the language's `x |> softmax(1)`, and so for every operation that is not defined here.
    """

    def __init__(self, builder: Builder, held: Value | Number) -> None:
        self.builder, self.held = builder, held

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __mod__, __pow__ = _operator("floor_divide"), _operator("remainder"), _operator("pow")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __and__, __or__ = _operator("logical_and"), _operator("logical_or")

    def __neg__(self) -> Term:
        return self.call("neg", self)

    def __getattr__(self, name: str) -> Callable[..., Term]:
        if name not in OPERATIONS:
            raise AttributeError(name)
        return lambda *arguments, **keywords: self.call(name, self, *arguments, **keywords)

    def call(self, name: str, *arguments: Any, **keywords: Any) -> Term:
        """Emits an operation of the language, and gives its first result."""
        operation = OPERATIONS[name]
        arguments, named = replace_leaves((arguments, (*keywords.items(),)), Term, lambda term: term.held)
        call = Call(name, self.builder.graph, self.builder.span, DType.F32, Prefix(), lambda name: None)
        result = operation.build(call, **operation.bind(arguments, named))
        return self.of(result[0] if isinstance(result, list) else result)

    def of(self, held: Value | Number) -> Term:
        """Another term of the same builder."""
        return Term(self.builder, held)

    def emit(self, op: Op) -> Term:
        return self.of(self.builder.emit(op))

    @property
    def value(self) -> Value:
        assert isinstance(self.held, Value)
        return self.held

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def rank(self) -> int:
        return self.value.rank

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    def to(self, dtype: DType) -> Term:
        """It in another element type. A half need not be rounded yet."""
        return self.of(converted(self.builder, self.value, dtype, lazy=True))

    def widened(self) -> Term:
        return self.to(self.dtype.compute_type)

    def reshape(self, shape: Iterable[Size]) -> Term:
        return self.of(reshaped(self.builder, self.value, (*shape,)))

    def permute(self, dims: Iterable[int]) -> Term:
        return self.of(permuted(self.builder, self.value, (*dims,)))

    def unpermute(self, dims: Iterable[int]) -> Term:
        """Undoes `permute`."""
        return self.permute(map([*dims].index, range(self.rank)))

    def along(self, axis: int, rank: int) -> Term:
        """A vector, shaped to broadcast along one axis of a tensor of that `rank`."""
        return self.of(along_axis(self.builder, self.value, axis, rank))

    def narrow(self, axis: int, start: Size, length: Size) -> Term:
        """A part of an axis, which is known to lie within it."""
        if (start, length) == (0, self.shape[axis]):
            return self
        part = self.emit(Slice(self.value, axis, start or None, start + length))
        return part.reshape(with_item(self.shape, axis, length))

    def padded(self, axis: int, before: Size, after: Size, value: Number = 0) -> Term:
        return self.of(pad_axis(self.builder, self.value, axis, before, after, as_element(value, self.dtype)))

    def shifted(self, axis: int, before: Size, length: Size, value: Number = 0) -> Term:
        """An axis with so much padding `before` it, and then padded or cut at its end to `length`."""
        return self.padded(axis, before, maximum(length - before - self.shape[axis], 0), value).narrow(axis, 0, length)

    def broadcast(self, shape: Shape) -> Term:
        """It repeated to a shape."""
        aligned = (1,) * (len(shape) - self.rank) + self.shape
        size = tuple(wanted if own == 1 and wanted != 1 else -1 for own, wanted in zip(aligned, shape))
        ranked = self.reshape(aligned)
        return (ranked.emit(Expand(ranked.value, size)) if {*size} - {-1} else ranked).reshape(shape)

    def summed(self, axes: Iterable[int]) -> Term:
        """Its sum over some axes, perhaps none, which stay with the size 1."""
        longer = tuple(axis for axis in axes if self.shape[axis] != 1)
        return self.sum(longer, True) if longer else self

    def summed_to(self, shape: Shape) -> Term:
        """Its sum over the axes along which a tensor of that shape broadcasts to its own."""
        aligned = (1,) * (self.rank - len(shape)) + shape
        return self.summed(axis for axis, size in enumerate(aligned) if size == 1).reshape(shape)

    def filled(self, type: TensorType, number: Number = 0) -> Term:
        """A new tensor of one value."""
        return self.emit(Full((), as_element(number, type.dtype), type.dtype)).broadcast(type.shape)

    def counting(self, size: Size) -> Term:
        """A new vector of the integers below `size`."""
        return self.emit(Arange(size))

    def number(self, size: Size) -> Term:
        """A size as a new scalar, or as a plain number if it is fixed."""
        counted = self.of(as_tensor(self.builder, size, DType.I64, {}))
        return counted if isinstance(size, int) else counted.reshape(())
