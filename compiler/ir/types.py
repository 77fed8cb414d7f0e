"""Element and tensor types."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from cgraph.compiler.ir.sizes import Shape

Array = NDArray[Any]
Number = bool | int | float
TypeName = Literal["f16", "bf16", "f32", "f64", "i32", "i64", "bool"]


class DType(StrEnum):
    BOOL = "bool"
    I32 = "i32"
    I64 = "i64"
    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"
    F64 = "f64"

    def __repr__(self) -> str:
        return self.value

    @property
    def numpy(self) -> np.dtype[Any]:
        return _numpy_type(self)

    @property
    def numpy_name(self) -> str:
        """PyTorch's too."""
        return _NUMPY_NAMES.get(self, "bfloat16")

    @property
    def bytes(self) -> int:
        return self.numpy.itemsize

    @property
    def is_float(self) -> bool:
        return self not in (DType.BOOL, DType.I32, DType.I64)

    @property
    def is_half(self) -> bool:
        return self in (DType.F16, DType.BF16)

    @property
    def wide(self) -> DType:
        """The type that arithmetic on this type is done in."""
        return DType.F32 if self.is_half else self


_NUMPY_NAMES = {"bool": "bool", "i32": "int32", "i64": "int64", "f16": "float16", "f32": "float32", "f64": "float64"}


@functools.cache
def _numpy_type(dtype: DType) -> np.dtype[Any]:
    if dtype == DType.BF16:
        importlib.import_module("ml_dtypes")  # it takes longer to load than all the rest, so only bf16 waits for it
    numpy_type: np.dtype[Any] = np.dtype(dtype.numpy_name)
    return numpy_type


def expect_allocatable(shape: Sequence[int]) -> None:
    """NumPy would raise a `ValueError` for such a shape, even with a 0 in it."""
    if math.prod(filter(None, shape)) >> 58:
        raise MemoryError(f"no array can have the shape {list(shape)}")


def is_bf16(array: Array) -> bool:
    return array.dtype.type.__name__ == DType.BF16.numpy_name


@dataclass(frozen=True, repr=False)
class TensorType:
    dtype: DType
    shape: Shape

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"
