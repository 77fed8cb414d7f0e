"""ONNX's element types, tensors and attributes."""

import re
from typing import Any

import numpy as np
import onnx

from cgraph.compiler.importers.builder import ProgramBuilder, Tensor
from cgraph.compiler.importers.refusals import expect, refusal
from cgraph.compiler.ir.types import DType

_TYPES = {dtype.facts.onnx_name: dtype for dtype in DType}
_WIDENED = {f"{sign}INT{bits}": DType.I32 for sign in ("", "U") for bits in (2, 4, 8, 16)}
_WIDENED |= {"UINT32": DType.I64, "UINT64": DType.I64}
_NAMES = {number: name for name, number in onnx.TensorProto.DataType.items()}


def type_name(code: int) -> str:
    return str(_NAMES.get(code, code))


def is_widened(code: int) -> bool:
    """Whether the language holds an element type in a wider integer, whose arithmetic would not wrap around alike."""
    return type_name(code) in _WIDENED and type_name(code) not in _TYPES


def dtype_of(code: int) -> DType:
    if dtype := (_WIDENED | _TYPES).get(type_name(code)):
        return dtype
    raise refusal(f"the element type {type_name(code)} is not supported", "export it with floats or integers instead")


def integer_range(code: int) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    if not (match := re.fullmatch(r"(U?)INT(\d+)", type_name(code))):
        raise refusal(f"the element type {type_name(code)} is not supported", "quantise it to integers instead")
    count = 1 << int(match[2])
    return (0, count - 1) if match[1] else (-count // 2, count // 2 - 1)


def constant(builder: ProgramBuilder, proto: Any, name: str) -> Tensor:
    dtype = dtype_of(proto.data_type)
    try:
        array = onnx.numpy_helper.to_array(proto)
    except (ValueError, TypeError, onnx.checker.ValidationError) as error:
        raise refusal(f"the tensor `{name}` is damaged: {error}") from None
    expect(array.dtype != np.uint64 or not (array >> 63).any(), f"`{name}` holds integers that do not fit in i64")
    return builder.constant(array, dtype, label(name))


def label(name: str) -> str:
    """An ONNX name as the name of a weight: `/encoder/conv:0` is `encoder.conv.0`."""
    return re.sub(r"\W+", ".", name).strip(".")


def attribute_value(attribute: Any) -> Any:
    """An attribute in plain Python: a list as a tuple, bytes as a string, and a float in its fewest digits."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(plain, value))
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return float(str(np.float32(value))) if isinstance(value, float) else value

    return plain(onnx.helper.get_attribute_value(attribute))
