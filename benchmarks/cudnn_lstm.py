"""A forward and a backward pass of cuDNN's LSTM in f16, under each of its algorithms. PyTorch offers no choice."""

from ctypes import byref, c_int, c_size_t, c_void_p

import torch

from cgraph.runtime.cuda.device.libraries import cudnn_library, load

# The dynamic algorithm is left out: it compiles for seconds at each size, and is the slowest.
ALGORITHMS = {"standard": 0, "static": 1, "small hidden": 3}
FLOAT, HALF, LSTM, DOUBLE_BIAS, TENSOR_OP_MATH, PACKED, TRAINING, ADD = 0, 2, 2, 2, 1, 1, 1, 0
NOT_SUPPORTED = 3000  # the statuses before it are the caller's mistakes


class Unsupported(Exception):
    """An algorithm does not take the shape."""


def call(name, *arguments):
    addresses = (c_void_p(each.data_ptr()) if isinstance(each, torch.Tensor) else each for each in arguments)
    if status := getattr(cudnn_library(), f"cudnn{name}")(*addresses):
        raise (RuntimeError if status < NOT_SUPPORTED else Unsupported)(f"cudnn{name} gives the status {status}")


def created(kind):
    call(f"Create{kind}", byref(made := c_void_p()))
    return made


def ints(*values):
    return (c_int * len(values))(*values)


def lstm_step(algorithm, shape):
    """A function that takes an input of this shape to the gradients of it and of the weights."""
    load()
    (steps, batch, hidden), sizes = shape, [c_size_t() for _ in range(3)]
    handle, rnn, data, state = map(created, ("", "RNNDescriptor", "RNNDataDescriptor", "TensorDescriptor"))
    modes, types = (ALGORITHMS[algorithm], LSTM, DOUBLE_BIAS, 0, 0), (HALF, FLOAT, TENSOR_OP_MATH)
    call("SetRNNDescriptor_v8", rnn, *modes, *types, hidden, hidden, hidden, 1, None, 0)
    call("SetRNNDataDescriptor", data, HALF, PACKED, steps, batch, hidden, ints(*[steps] * batch), None)
    call("SetTensorNdDescriptor", state, HALF, 3, ints(1, batch, hidden), ints(batch * hidden, hidden, 1))
    call("GetRNNWeightSpaceSize", handle, rnn, byref(sizes[0]))
    call("GetRNNTempSpaceSizes", handle, rnn, TRAINING, data, byref(sizes[1]), byref(sizes[2]))
    w, dw, work, reserve = (torch.randn(sizes[k].value // 2 + 1, device="cuda").half() / hidden for k in (0, 0, 1, 2))
    y, dy, dx = (torch.randn(shape, device="cuda").half() / 16 for _ in range(3))
    spaces = (sizes[1], work, sizes[2], reserve)

    def step(x):
        call("SetStream", handle, c_void_p(torch.cuda.current_stream().cuda_stream))
        two, three = (state, None, None) * 2, (state, None, None, None) * 2  # no state is given or wanted
        call("RNNForward", handle, rnn, TRAINING, None, data, x, data, y, *two, sizes[0], w, *spaces)
        call("RNNBackwardData_v8", handle, rnn, None, data, y, dy, data, dx, *three, sizes[0], w, *spaces)
        dw.zero_()
        call("RNNBackwardWeights_v8", handle, rnn, ADD, None, data, x, state, None, data, y, sizes[0], dw, *spaces)
        return dx, dw

    return step
