"""Element and tensor types."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

import ml_dtypes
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
        return _NUMPY[self]

    @property
    def bytes(self) -> int:
        return self.numpy.itemsize

    @property
    def is_float(self) -> bool:
        return self not in (DType.BOOL, DType.I32, DType.I64)

    @property
    def wide(self) -> DType:
        """The type that arithmetic on this type is done in."""
        return DType.F32 if self in (DType.F16, DType.BF16) else self


_NUMPY: dict[DType, np.dtype[Any]] = {
    DType.BOOL: np.dtype(np.bool_),
    DType.I32: np.dtype(np.int32),
    DType.I64: np.dtype(np.int64),
    DType.F16: np.dtype(np.float16),
    DType.BF16: np.dtype(ml_dtypes.bfloat16),
    DType.F32: np.dtype(np.float32),
    DType.F64: np.dtype(np.float64),
}


@dataclass(frozen=True, repr=False)
class TensorType:
    dtype: DType
    shape: Shape

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"
