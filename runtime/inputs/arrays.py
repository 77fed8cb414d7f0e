"""Adapts to the array libraries that callers use: NumPy, PyTorch, CuPy and JAX.

Only NumPy is imported here. Whoever passes another library's arrays has imported it already.
"""

from __future__ import annotations

import functools
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from cgraph.compiler.ir.types import Array, DType, Kind, is_bf16

UNREADABLE = (ValueError, TypeError, NotImplementedError)
"""What `to_host` and `convert` raise for an array of the wrong type, or a meta tensor."""

_ACCEPTED_KINDS = {Kind.FLOAT: "fiu", Kind.INTEGER: "iu", Kind.BOOL: "b"}  # as NumPy's `dtype.kind` spells them


def as_array(given: Any, dtype: DType) -> Any:
    """An array of a known library, from what a caller gives for a tensor of `dtype`. No data leaves a GPU.

    It raises `ValueError` for what is more than a dense block of numbers, since converting would drop the rest.
    """
    if type(given) is np.ndarray:
        return given
    if (library := library_of(given)) is NUMPY:
        given = _numpy_array(given, dtype)
    if flaw := library.flaw(given):
        raise ValueError(flaw)
    return np.asarray(given) if library is NUMPY else given


def _numpy_array(given: Any, dtype: DType) -> Array:
    if hasattr(given, "todense"):
        raise ValueError("it is sparse; make it dense first")
    try:
        array: Array = np.asanyarray(given)
    except Exception as error:  # converting runs the object's own code
        raise ValueError(f"it is not an array: {str(error) or 'it is too long'}") from None
    if array.dtype.kind in "OUS":
        raise ValueError(f"it must be an array, found {type(given).__name__}")
    _check_parts(given, dtype)
    return array


def _check_parts(given: object, dtype: DType) -> None:
    """Checks each array in a nested list, since joining them drops their masks and hides their types."""
    if isinstance(given, list | tuple | deque) and not {*map(type, given)} <= {bool, int, float}:
        for part in given:
            if isinstance(part, list | tuple | deque):
                _check_parts(part, dtype)
            elif not isinstance(part, int | float) and (host := np.asarray(as_array(part, dtype))).size:
                _check_type(host, dtype)


def _check_type(array: Array, dtype: DType) -> None:
    """Raises `ValueError` if the array's kind of element may not be converted to `dtype`."""
    kind = "f" if is_bf16(array) else array.dtype.kind
    if kind not in _ACCEPTED_KINDS[dtype.facts.kind]:
        raise ValueError(f"expected {dtype}, found {array.dtype}")
    if dtype.is_float and (kind == "u" or (kind == "i" and array.itemsize < 4)):
        raise ValueError(
            f"expected {dtype}, found {array.dtype.name}; such integers are samples, pixels or quantised values, "
            "so convert them to floats at the scale that the model expects"
        )


def convert(array: Array, dtype: DType) -> Array:
    """A host array as `dtype`, or a `ValueError`.

    Floats convert to any float type. Integers convert if they fit exactly, but only i32 and i64 to floats.
    """
    if array.dtype == dtype.numpy:
        return array
    kind = array.dtype.kind
    if kind == "i" and dtype.is_integer and not np.count_nonzero((same := array.astype(dtype.numpy)) != array):
        return same  # lengths come this way at every call
    _check_type(array, dtype)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype.numpy)
        if kind in "iu" and not np.array_equal(converted.astype(array.dtype), array):
            raise ValueError(f"it holds {array.dtype} values that do not fit in {dtype}")
    if kind == "u" and (converted < 0).any():
        raise ValueError(f"it holds {array.dtype} values that do not fit in {dtype}")
    return converted


def _converts_unchecked(name: str, dtype: DType) -> bool:
    """Whether an array of the type of that `name` converts to `dtype` whatever it holds, and so can on a GPU."""
    return name.startswith(("float", "bfloat")) if dtype.is_float else dtype.is_integer and name in _NARROW_NAMES


class Library:
    """The adapter for one array library. This base class serves NumPy, and anything that NumPy can read.

    The methods for GPU arrays are used only if `gpu` gives a number.
    """

    frees_in_order = True
    """Whether a dropped array's memory is safe until the work on `stream` is done. If not, a call waits for it."""
    keeps_for_graphs = False
    """Whether memory that was allocated during a CUDA graph's capture stays that graph's, once it is dropped."""

    def flaw(self, array: Any) -> str | None:
        """Why an array is not just a dense block of numbers, if it is not."""
        return _MASKED if hasattr(array, "mask") else None

    def gpu(self, array: Any) -> int | None:
        """The number of the GPU that the array lies on, or `None` if it has to be read through the host."""
        return None

    def is_captured(self, array: Any) -> bool:
        """Whether work on the array now goes into a CUDA graph, so that its values cannot be read."""
        return False

    def to_host(self, array: Any) -> Array:
        return np.asarray(array)

    def from_host(self, array: Array, like: Any) -> Any:
        """A NumPy array as one of this library, on the same device as `like`."""
        return array

    def stream(self, gpu: int) -> int:
        """The caller's current CUDA stream."""
        return int(sys.modules["cupy"].cuda.get_current_stream(gpu).ptr)

    def borrow(self, array: Any, dtype: DType) -> tuple[object, int] | None:
        """A GPU array as dense `dtype` elements: an object that keeps them alive, and their address.

        It is `None` if the conversion needs the host to check the values.
        """
        raise NotImplementedError

    def addresses(self, arrays: Sequence[Any], dtypes: Sequence[DType], gpu: int) -> list[int] | None:
        """The arrays' addresses, if it can tell at a glance that all are its own, on this GPU, and need no conversion.

        Only a library that `frees_in_order`, and whose outputs need no handing over, may give any.
        """
        return None

    def empty(self, shape: tuple[int, ...], dtype: DType, gpu: int) -> tuple[Any, int]:
        """Allocates an output. Gives an array, and the address to fill."""
        raise NotImplementedError

    def handed_over(self, outputs: list[Any]) -> list[Any]:
        """What the caller gets for arrays from `empty`, once their work is queued."""
        return outputs


class _CuPy(Library):
    """The adapter for CuPy."""

    def gpu(self, array: Any) -> int | None:
        return int(array.device.id)

    def is_captured(self, array: Any) -> bool:
        stream = sys.modules["cupy"].cuda.get_current_stream()
        return bool(stream.ptr and stream.is_capturing())

    def to_host(self, array: Any) -> Array:
        if self.is_captured(array):
            raise ValueError(_CAPTURED)
        return np.asarray(array.get())

    def from_host(self, array: Array, like: Any) -> Any:
        with like.device:
            return sys.modules["cupy"].asarray(array)

    def borrow(self, array: Any, dtype: DType) -> tuple[object, int] | None:
        if array.dtype != dtype.numpy and not _converts_unchecked(array.dtype.name, dtype):
            return None
        dense = array.astype(dtype.numpy, order="C", copy=False)
        return dense, dense.data.ptr

    def empty(self, shape: tuple[int, ...], dtype: DType, gpu: int) -> tuple[Any, int]:
        array = sys.modules["cupy"].empty(shape, dtype.numpy)
        return array, array.data.ptr


class _Jax(_CuPy):
    """The adapter for JAX. It goes through CuPy by DLPack, which also orders the two libraries' streams."""

    frees_in_order = False

    def gpu(self, array: Any) -> int | None:
        device, *others = array.devices()
        return int(device.local_hardware_id) if device.platform == "gpu" and not others else None

    def is_captured(self, array: Any) -> bool:
        return False

    def to_host(self, array: Any) -> Array:
        return np.asarray(array)

    def from_host(self, array: Array, like: Any) -> Any:
        return sys.modules["jax"].device_put(array, next(iter(like.devices())))

    def borrow(self, array: Any, dtype: DType) -> tuple[object, int] | None:
        return super().borrow(sys.modules["cupy"].from_dlpack(array), dtype)

    def handed_over(self, outputs: list[Any]) -> list[Any]:
        """Gives JAX copies: XLA may let go of a block once its last use is queued, too early for CuPy to reuse."""
        return [sys.modules["jax"].dlpack.from_dlpack(output).copy().block_until_ready() for output in outputs]


class _Torch(Library):
    """The adapter for PyTorch."""

    keeps_for_graphs = True

    def flaw(self, array: Any) -> str | None:
        torch = sys.modules["torch"]
        if array.is_nested:
            return "it is a nested tensor; pad it with `torch.nested.to_padded_tensor`"
        if array.layout is not torch.strided:
            return f"it is not dense, but {array.layout}; make it dense with `to_dense()`"
        if array.is_quantized:
            return f"it is quantised, as {array.dtype}; turn it into floats with `dequantize()`"
        return _MASKED if type(array) is not torch.Tensor and isinstance(array, torch.masked.MaskedTensor) else None

    def gpu(self, array: Any) -> int | None:
        return int(array.get_device()) if array.is_cuda else None

    def is_captured(self, array: Any) -> bool:
        return bool(array.is_cuda and sys.modules["torch"].cuda.is_current_stream_capturing())

    def to_host(self, array: Any) -> Array:
        if self.is_captured(array):
            raise ValueError(_CAPTURED)
        torch = sys.modules["torch"]
        if array.dtype is torch.bfloat16:
            return np.asarray(array.detach().cpu().view(torch.int16).numpy().view(DType.BF16.numpy))
        return np.asarray(array.numpy(force=True))

    def from_host(self, array: Array, like: Any) -> Any:
        torch = sys.modules["torch"]
        if is_bf16(array):
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(like.device)
        return torch.from_numpy(array).to(like.device)

    def stream(self, gpu: int) -> int:
        # The public `current_stream` is many times slower.
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(gpu))

    def borrow(self, array: Any, dtype: DType) -> tuple[object, int] | None:
        wanted = _torch_type(dtype)
        if array.dtype is wanted and array.is_contiguous() and not array.is_neg():
            return array, array.data_ptr()
        if array.dtype is not wanted and not _converts_unchecked(str(array.dtype).removeprefix("torch."), dtype):
            return None
        dense = array.to(wanted).resolve_neg().contiguous()
        return dense, dense.data_ptr()

    def addresses(self, arrays: Sequence[Any], dtypes: Sequence[DType], gpu: int) -> list[int] | None:
        torch, found = sys.modules["torch"], []
        for array, dtype in zip(arrays, dtypes):
            if type(array) is not torch.Tensor or array.is_nested or array.layout is not torch.strided:
                return None
            if not array.is_cuda or array.get_device() != gpu:
                return None
            if array.dtype is not _torch_type(dtype) or not array.is_contiguous() or array.is_neg():
                return None
            found.append(array.data_ptr())
        return found

    def empty(self, shape: tuple[int, ...], dtype: DType, gpu: int) -> tuple[Any, int]:
        array = _torch_maker(dtype, gpu)(size=shape)  # by name, or PyTorch first tries it as one integer
        return array, array.data_ptr()


@functools.cache
def _torch_type(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.numpy_name)


@functools.cache
def _torch_maker(dtype: DType, gpu: int) -> Any:
    """A function that allocates tensors. `new_empty` has no type or device to parse, which shows in a call's time."""
    return sys.modules["torch"].empty(0, dtype=_torch_type(dtype), device=gpu).new_empty


_CAPTURED = "its values cannot be checked or converted while a CUDA graph is being captured"
_MASKED = "it has a mask, which would be dropped; fill the masked elements first"
_NARROW_NAMES = ("uint8", "int8", "int16")
NUMPY, _TORCH = Library(), _Torch()
_OTHERS = (("torch", "Tensor", _TORCH), ("cupy", "ndarray", _CuPy()), ("jax", "Array", _Jax()))


_BY_CLASS: dict[type, Library] = {}


def library_of(array: object) -> Library:
    """The adapter for an array's library. Anything unknown goes to NumPy's."""
    if library := _BY_CLASS.get(type(array)):
        return library
    matches = (each for module, name, each in _OTHERS if isinstance(array, getattr(sys.modules.get(module), name, ())))
    return _BY_CLASS.setdefault(type(array), next(matches, NUMPY))


def is_captured(array: object) -> bool:
    return library_of(array).is_captured(array)


def current_streams(gpu: int) -> list[int]:
    """The current CUDA stream of each library that can capture a CUDA graph. CuPy has to be loaded."""
    has_started = getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)  # it may be absent, or half imported
    return [NUMPY.stream(gpu), _TORCH.stream(gpu)] if has_started() else [NUMPY.stream(gpu)]


def like_inputs(result: Array, inputs: Sequence[Any]) -> Any:
    """A result from the host, in the library and on the device of the first input that is not NumPy's."""
    for array in inputs:
        if (library := library_of(array)) is not NUMPY:
            return library.from_host(result, array)
    return result
