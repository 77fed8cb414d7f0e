"""cuDNN's RNN API. The frontend has no RNN, so it is reached through ctypes."""

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from ctypes import byref, c_double, c_int, c_size_t, c_void_p
from typing import Any

import cupy

from cgraph.compiler.ir.sizes import all_fixed
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.cudnn_rnn import CudnnRnn
from cgraph.compiler.kernels.views import View
from cgraph.runtime.cuda.device import libraries
from cgraph.runtime.cuda.device.memory import Memory
from cgraph.runtime.cuda.device.refusals import refusal
from cgraph.runtime.cuda.plans.plan import PlanContext
from cgraph.runtime.cuda.plans.rnn_algorithms import RnnAlgorithm

_CELLS = {"relu": 0, "tanh": 1, "lstm": 2, "gru": 3}
_DEFAULT_MATH, _TENSOR_OP_MATH, _FMA_MATH = 0, 1, 3
_DOUBLE_BIAS, _LINEAR_INPUT, _PACKED, _INFERENCE, _CLIP = 2, 0, 1, 0, 1
_NULL = c_void_p()


def _call(name: str, *arguments: Any) -> None:
    """Call the function `cudnn{name}`, and raise a refusal if it fails."""
    library = libraries.cudnn_library()
    if status := getattr(library, f"cudnn{name}")(*arguments):
        raise refusal(f"cudnn{name} gives {library.cudnnGetErrorString(status).decode()}")


def _descriptor(kind: str) -> c_void_p:
    """A new descriptor of cuDNN's, which is destroyed when it is collected."""
    descriptor = c_void_p()
    _call(f"Create{kind}Descriptor", byref(descriptor))
    weakref.finalize(descriptor, _call, f"Destroy{kind}Descriptor", c_void_p(descriptor.value)).atexit = False
    return descriptor


def _ints(values: Sequence[int]) -> ctypes.Array[c_int]:
    return (c_int * len(values))(*values)


def _math_type(step: CudnnRnn) -> int:
    """The `cudnnMathType_t` of a layer. In f32, cuDNN's default is TF32."""
    if not step.tensor_cores:
        return _FMA_MATH
    return _DEFAULT_MATH if step.input.dtype == DType.F32 else _TENSOR_OP_MATH


class RnnDescriptor:
    """cuDNN's descriptors for one layer under one algorithm.

    A layer with no biases gets zeros, since only the standard algorithm can omit them.
    """

    def __init__(self, step: CudnnRnn, algorithm: RnnAlgorithm, context: PlanContext) -> None:
        self._step, self._handle, dtype = step, c_void_p(context.handle.cudnn.backend_handle), step.input.dtype
        _, self._batch, self._features = all_fixed(step.input.shape)
        self._directions, self._width = len(step.weights), all_fixed(step.weights[0][1].shape)[1]
        self._data_type = dtype.facts.cudnn_code
        modes = (algorithm, _CELLS[step.cell], _DOUBLE_BIAS, self._directions - 1, _LINEAR_INPUT)
        types = (self._data_type, dtype.compute_type.facts.cudnn_code, _math_type(step))
        layer = (*modes, *types, self._features, step.hidden, self._width)

        def describe() -> c_void_p:
            rnn = _descriptor("RNN")
            _call("SetRNNDescriptor_v8", rnn, *layer, 1, _NULL, 0)
            if step.clip is not None:
                _call("RNNSetClip_v9", rnn, _CLIP, c_double(-step.clip), c_double(step.clip))
            return rnn

        def with_kernel() -> tuple[c_void_p, None]:
            _call("BuildRNNDynamic", self._handle, rnn := describe(), self._batch)
            return rnn, None  # cuDNN cannot save what it has compiled

        if algorithm == RnnAlgorithm.PERSIST_DYNAMIC:
            self._rnn = context.cache.get("kernels", repr((layer, step.clip, self._batch)), with_kernel)
        else:
            self._rnn = describe()
        size = c_size_t()
        _call("GetRNNWeightSpaceSize", self._handle, self._rnn, byref(size))
        self.weight_bytes = size.value
        widths = (self._width, step.hidden)
        self._states = [self._state_descriptor(width) for width in widths]
        self.state_bytes = [self._directions * self._batch * width * dtype.bytes for width in widths]
        self._data: dict[int, tuple[c_void_p, c_void_p, int]] = {}

    def prepare(self, steps: int) -> int:
        """Describe a run of `steps`, and give the workspace that it needs."""
        x, y, lengths = _descriptor("RNNData"), _descriptor("RNNData"), _ints([steps] * self._batch)
        for data, width in ((x, self._features), (y, self._directions * self._width)):
            _call("SetRNNDataDescriptor", data, self._data_type, _PACKED, steps, self._batch, width, lengths, _NULL)
        workspace, reserve = c_size_t(), c_size_t()
        _call("GetRNNTempSpaceSizes", self._handle, self._rnn, _INFERENCE, x, byref(workspace), byref(reserve))
        self._data[steps] = x, y, workspace.value
        return workspace.value

    def pieces(self) -> Iterator[tuple[View, int]]:
        """Each gate's part of each weight, and its offset in cuDNN's weight space. The gates are in PyTorch's order."""
        gates, hidden = self._step.gates, self._step.hidden
        base, unused = 1 << 40, (_descriptor("Tensor"), _descriptor("Tensor"))  # cuDNN only adds to this address
        for direction, (matrices, biases) in enumerate(zip(self._step.weights, self._step.biases)):
            for part in range(2 * gates + len(matrices) - 2):
                (side, gate), found = divmod(part, gates), (c_void_p(), c_void_p())
                space = (c_size_t(self.weight_bytes), c_void_p(base))
                results = (unused[0], byref(found[0]), unused[1], byref(found[1]))
                _call("GetRNNWeightParams", self._handle, self._rnn, direction, *space, part, *results)
                for views, address in zip((matrices, biases), found):
                    if side < len(views):
                        assert address.value is not None
                        rows = views[side].slice(0, gate * hidden, self._width if side == 2 else hidden)
                        yield rows, address.value - base

    def forward(
        self, handle: Any, steps: int, data: list[int], states: list[int], weights: int, workspace: int
    ) -> None:
        """Queue `cudnnRNNForward` for a number of `steps` that has been prepared.

        `data` has the addresses of x and y, and `states` those of the initial and final h, then c. Zero means absent.
        """
        x, y, workspace_bytes = self._data[steps]
        _call(
            "RNNForward",
            *(c_void_p(handle.cudnn.backend_handle), self._rnn, _INFERENCE, _NULL),
            *(x, c_void_p(data[0]), y, c_void_p(data[1])),
            *(self._states[0], *map(c_void_p, states[:2]), self._states[1], *map(c_void_p, states[2:])),
            *(c_size_t(self.weight_bytes), c_void_p(weights), c_size_t(workspace_bytes), c_void_p(workspace)),
            *(c_size_t(0), _NULL),
        )

    def try_out(self, handle: Any) -> None:
        """Run two steps on zeros. The descriptors accept much that the persistent kernels then refuse."""
        row = 2 * self._batch * self._step.input.dtype.bytes
        sizes = [row * self._features, row * self._directions * self._width, self.weight_bytes, self.prepare(2)]
        x, y, weights, workspace = scratch = [Memory(size) for size in sizes]
        try:
            for memory in scratch:
                cupy.cuda.runtime.memsetAsync(memory.address, 0, memory.size, handle.stream)
            self.forward(handle, 2, [x.address, y.address], [0] * 4, weights.address, workspace.address)
        finally:
            cupy.cuda.runtime.streamSynchronize(handle.stream)

    def _state_descriptor(self, width: int) -> c_void_p:
        descriptor, shape = _descriptor("Tensor"), (self._directions, self._batch, width)
        strides = (self._batch * width, width, 1)
        _call("SetTensorNdDescriptor", descriptor, self._data_type, 3, _ints(shape), _ints(strides))
        return descriptor
