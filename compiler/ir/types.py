"""Element and tensor types."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from cgraph.compiler.ir.sizes import Shape
from cgraph.grammar.frozen import frozen

Array = NDArray[Any]
Number = bool | int | float


class Kind(Enum):
    """What the elements of a type are."""

    BOOL = "bool"
    INTEGER = "integer"
    FLOAT = "float"


@frozen
class TypeFacts:
    """All that cgraph knows of one element type.

    bits: its size in memory.
    numpy_name, c_type, onnx_name: its names in NumPy and PyTorch, in our CUDA headers, and in ONNX.
    computes_as: the type that arithmetic on it is done in, if that is another.
    cudnn_name, cudnn_code: its names in the cuDNN frontend and in cuDNN's C API, if cuDNN is ever given it.
    error_bound: how far a kernel may stray from float64, as a share of its largest result.
    agreeing_bits: how many leading bits two kernels must share. It is well short of honest rounding, and enough to
        show a misread operand.
    """

    kind: Kind
    bits: int
    numpy_name: str
    c_type: str
    onnx_name: str
    computes_as: str | None = None
    cudnn_name: str | None = None
    cudnn_code: int | None = None
    error_bound: float = 0
    agreeing_bits: int = 0


class DType(StrEnum):
    """An element type. They are listed in the order of promotion: where two meet, the later one wins."""

    facts: TypeFacts

    def __new__(cls, name: str, facts: TypeFacts | None = None) -> DType:
        member = str.__new__(cls, name)
        assert facts, f"the element type {name} needs its facts"
        member._value_, member.facts = name, facts
        return member

    BOOL = "bool", TypeFacts(Kind.BOOL, 8, "bool", "bool", "BOOL")
    I32 = "i32", TypeFacts(Kind.INTEGER, 32, "int32", "int", "INT32")
    I64 = "i64", TypeFacts(Kind.INTEGER, 64, "int64", "int64", "INT64")
    F16 = "f16", TypeFacts(Kind.FLOAT, 16, "float16", "Half", "FLOAT16", "f32", "HALF", 2, 1e-2, 6)
    BF16 = "bf16", TypeFacts(Kind.FLOAT, 16, "bfloat16", "BFloat", "BFLOAT16", "f32", "BFLOAT16", 9, 8e-2, 4)
    F32 = "f32", TypeFacts(Kind.FLOAT, 32, "float32", "float", "FLOAT", None, "FLOAT", 0, 1e-4, 13)
    F64 = "f64", TypeFacts(Kind.FLOAT, 64, "float64", "double", "DOUBLE", None, "DOUBLE", 1, 1e-10, 33)

    def __repr__(self) -> str:
        return self.value

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self == DType.BF16:
            importlib.import_module("ml_dtypes")  # it takes longer to load than all the rest, so only bf16 waits for it
        numpy_type: np.dtype[Any] = np.dtype(self.numpy_name)
        return numpy_type

    @property
    def numpy_name(self) -> str:
        """Its name in NumPy, which is also PyTorch's."""
        return self.facts.numpy_name

    @property
    def c_type(self) -> str:
        return self.facts.c_type

    @property
    def bytes(self) -> int:
        return self.facts.bits // 8

    @property
    def is_float(self) -> bool:
        return self.facts.kind is Kind.FLOAT

    @property
    def is_integer(self) -> bool:
        return self.facts.kind is Kind.INTEGER

    @property
    def is_half(self) -> bool:
        return self.is_float and self.facts.bits == 16

    @functools.cached_property
    def compute_type(self) -> DType:
        """The type that arithmetic on this type is done in."""
        return DType(self.facts.computes_as) if self.facts.computes_as else self

    def holds(self, integer: int) -> bool:
        """Whether this integer type has such a value."""
        limits = np.iinfo(self.numpy)
        return limits.min <= integer <= limits.max


if TYPE_CHECKING:
    TypeName = str
else:  # operations check their arguments against their annotations
    TypeName = Literal[tuple(dtype.value for dtype in DType)]


def expect_allocatable(shape: Sequence[int]) -> None:
    """Raises `MemoryError` for a shape too large for any array.

    NumPy would raise a `ValueError`, even with a 0 in it.
    """
    if math.prod(filter(None, shape)) >> 58:
        raise MemoryError(f"no array can have the shape {list(shape)}")


def is_bf16(array: Array) -> bool:
    """Whether an array holds bf16. It goes by name, so that `ml_dtypes` need not be loaded."""
    return array.dtype.type.__name__ == DType.BF16.numpy_name


@dataclass(frozen=True, repr=False)
class TensorType:
    """An element type and a shape, such as `f32[N, 80]`."""

    dtype: DType
    shape: Shape

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def as_element(number: Number, dtype: DType) -> Number:
    """The number as a Python float, bool or int, whichever holds the elements of `dtype`."""
    if dtype.is_float:
        return float(number)
    return bool(number) if dtype == DType.BOOL else int(number)
