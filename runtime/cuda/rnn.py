"""Runs recurrent layers on cuDNN's RNN API. The frontend has no RNN, so it is reached through ctypes."""

import ctypes
import math
import weakref
from collections.abc import Iterator, Sequence
from ctypes import byref, c_double, c_int, c_size_t, c_void_p
from typing import Any

import cupy

from cgraph.compiler.ir.sizes import all_fixed
from cgraph.compiler.ir.types import DType
from cgraph.compiler.lowering.program import CudnnRnn
from cgraph.compiler.lowering.views import Buffer, View, allocate
from cgraph.runtime.cuda import libraries
from cgraph.runtime.cuda.heuristics import RnnAlgorithm, rnn_algorithms
from cgraph.runtime.cuda.memory import ConstantStore, Memory, copy_async
from cgraph.runtime.cuda.plan import MAX_ELEMENTS, Launch, Refused

_CELLS = {"relu": (0, 1), "tanh": (1, 1), "lstm": (2, 4), "gru": (3, 3)}  # cuDNN's code, and the number of gates
_TYPES = {DType.F32: 0, DType.F64: 1, DType.F16: 2, DType.BF16: 9}
_DEFAULT_MATH, _TENSOR_OP_MATH, _FMA_MATH = 0, 1, 3
_DOUBLE_BIAS, _LINEAR_INPUT, _PACKED, _INFERENCE, _CLIP = 2, 0, 1, 0, 1
_MAX_STEPS = 65535
_MAX_CAPTURED_STEPS = 1 << 13  # the standard algorithm launches kernels at every step
_NULL = c_void_p()


def _call(name: str, *arguments: Any) -> None:
    library = libraries.load()
    if status := getattr(library, f"cudnn{name}")(*arguments):
        library.cudnnGetErrorString.restype = ctypes.c_char_p
        raise Refused(f"cudnn{name} gives {library.cudnnGetErrorString(status).decode()}")


def _descriptor(kind: str) -> c_void_p:
    descriptor = c_void_p()
    _call(f"Create{kind}Descriptor", byref(descriptor))
    weakref.finalize(descriptor, _call, f"Destroy{kind}Descriptor", c_void_p(descriptor.value)).atexit = False
    return descriptor


def _ints(values: Sequence[int]) -> ctypes.Array[c_int]:
    return (c_int * len(values))(*values)


def _rounded(size: int) -> int:
    return -(-size // 256) * 256


class _Layer:
    """One algorithm's description of a layer. A layer with no biases gets zeros, since only STANDARD can omit them."""

    def __init__(self, step: CudnnRnn, algorithm: RnnAlgorithm, handle: Any) -> None:
        self._step, self._handle, dtype = step, c_void_p(handle.backend_handle), step.input.dtype
        _, self._batch, self._features = all_fixed(step.input.shape)
        self._directions, self._width = len(step.weights), all_fixed(step.weights[0][1].shape)[1]
        self._rnn = _descriptor("RNN")
        math_type = _FMA_MATH if not step.tensor_cores else _DEFAULT_MATH if dtype == DType.F32 else _TENSOR_OP_MATH
        modes = (algorithm, _CELLS[step.cell][0], _DOUBLE_BIAS, self._directions - 1, _LINEAR_INPUT)
        types = (_TYPES[dtype], _TYPES[dtype.wide], math_type)
        _call("SetRNNDescriptor_v8", self._rnn, *modes, *types, self._features, step.hidden, self._width, 1, _NULL, 0)
        if step.clip is not None:
            _call("RNNSetClip_v9", self._rnn, _CLIP, c_double(-step.clip), c_double(step.clip))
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
            dtype = _TYPES[self._step.input.dtype]
            _call("SetRNNDataDescriptor", data, dtype, _PACKED, steps, self._batch, width, lengths, _NULL)
        workspace, reserve = c_size_t(), c_size_t()
        _call("GetRNNTempSpaceSizes", self._handle, self._rnn, _INFERENCE, x, byref(workspace), byref(reserve))
        self._data[steps] = x, y, workspace.value
        return workspace.value

    def pieces(self) -> Iterator[tuple[View, int]]:
        """Each gate's part of each weight, and its offset in cuDNN's weight space. The gates are in PyTorch's order."""
        gates, hidden = _CELLS[self._step.cell][1], self._step.hidden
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
                        yield (
                            views[side].slice(0, gate * hidden, self._width if side == 2 else hidden),
                            address.value - base,
                        )

    def forward(
        self, handle: Any, steps: int, data: list[int], states: list[int], weights: int, workspace: int
    ) -> None:
        """`data` has the addresses of x and y, and `states` of the initial and final h, then c. Zero is absent."""
        x, y, workspace_bytes = self._data[steps]
        _call(
            "RNNForward",
            *(c_void_p(handle.backend_handle), self._rnn, _INFERENCE, _NULL),
            *(x, c_void_p(data[0]), y, c_void_p(data[1])),
            *(self._states[0], *map(c_void_p, states[:2]), self._states[1], *map(c_void_p, states[2:])),
            *(c_size_t(self.weight_bytes), c_void_p(weights), c_size_t(workspace_bytes), c_void_p(workspace)),
            *(c_size_t(0), _NULL),
        )

    def try_out(self, handle: Any) -> None:
        """Run two steps on zeros. The descriptors accept much that the persistent kernels then refuse."""
        row = 2 * self._batch * self._step.input.dtype.bytes
        sizes = [row * self._features, row * self._directions * self._width, self.weight_bytes, self.prepare(2)]
        x, y, weights, workspace = scratch = [Memory(size, zeroed=True) for size in sizes]
        try:
            self.forward(handle, 2, [x.address, y.address], [0] * 4, weights.address, workspace.address)
        finally:
            cupy.cuda.runtime.streamSynchronize(handle.stream)
            del scratch

    def _state_descriptor(self, width: int) -> c_void_p:
        descriptor, shape = _descriptor("Tensor"), (self._directions, self._batch, width)
        strides = (self._batch * width, width, 1)
        _call("SetTensorNdDescriptor", descriptor, _TYPES[self._step.input.dtype], 3, _ints(shape), _ints(strides))
        return descriptor


class RnnPlan:
    """A sequence that is too long for cuDNN runs in parts, with the states carried between two spare buffers."""

    def __init__(self, step: CudnnRnn, handle: Any, constants: ConstantStore) -> None:
        self._step, (steps, batch, features) = step, all_fixed(step.input.shape)
        widest = batch * max(features, len(step.weights) * _CELLS[step.cell][1] * step.hidden)
        longest = min(_MAX_STEPS, MAX_ELEMENTS // widest)
        part = steps if steps <= longest else longest // 8 * 8  # whole eights keep each part aligned
        if part < steps and (len(step.weights) > 1 or not part):
            raise Refused(f"cuDNN runs at most {longest} steps of this layer at a time")
        self._parts = [(start, min(part, steps - start)) for start in range(0, steps, part)]
        algorithm, self._layer, needed = self._choose(handle)
        self.engine = f"cuDNN RNN {algorithm.name.lower()}" + (f" in {len(self._parts)} parts" if part < steps else "")
        self.capturable = steps <= _MAX_CAPTURED_STEPS or algorithm != RnnAlgorithm.STANDARD

        pieces = list(self._layer.pieces())
        self._fresh_pieces = [(view, offset) for view, offset in pieces if not view.is_constant]
        if self._fresh_pieces:
            self._fresh_pieces = pieces
            self._weights = allocate(DType.BOOL, (self._layer.weight_bytes,)).buffer
        else:
            self._weights = constants.packed(tuple(pieces), self._layer.weight_bytes)
        self._carried = [_rounded(needed), _rounded(max(self._layer.state_bytes)) * (part < steps)]
        self.workspace = self._carried[0] + 4 * self._carried[1]
        views = (step.input, step.output, *step.initial, *step.final, *(view for view, _ in self._fresh_pieces))
        self.buffers: list[Buffer] = [self._weights, *(view.buffer for view in views if view)]

    def _choose(self, handle: Any) -> tuple[RnnAlgorithm, _Layer, int]:
        for algorithm in rnn_algorithms(self._step):
            try:
                layer = _Layer(self._step, algorithm, handle)
                if algorithm != RnnAlgorithm.STANDARD:
                    layer.try_out(handle)
                return algorithm, layer, max(map(layer.prepare, {steps for _, steps in self._parts}))
            except Refused as refusal:
                last = refusal
        raise last

    def launch(self, at: Launch) -> None:
        step, weights = self._step, at.base(self._weights)
        if self._fresh_pieces:
            cupy.cuda.runtime.memsetAsync(weights, 0, self._layer.weight_bytes, at.stream)
        for view, offset in self._fresh_pieces:
            copy_async(
                weights + offset, at.address(view), math.prod(all_fixed(view.shape)) * view.dtype.bytes, at.stream
            )
        before, final = (
            [at.address(view) if view else 0 for view in (*side, None)[:2]] for side in (step.initial, step.final)
        )
        for number, (start, steps) in enumerate(self._parts):
            spare = [at.workspace + self._carried[0] + (2 * (number % 2) + k) * self._carried[1] for k in range(2)]
            after = final if number == len(self._parts) - 1 else spare
            data = [at.address(view.slice(0, start, steps)) for view in (step.input, step.output)]
            self._layer.forward(
                at.handle, steps, data, [before[0], after[0], before[1], after[1]], weights, at.workspace
            )
            before = after
