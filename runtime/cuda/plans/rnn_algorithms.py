"""Which of cuDNN's RNN algorithms suits a layer, and how fast it is. The thresholds were measured on an H100."""

from enum import IntEnum

from cgraph.compiler.ir.sizes import all_fixed, ceil_div, fixed
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.cudnn_rnn import CudnnRnn

_PROJECTED_BYTES, _LEAST_PART = 16 << 20, 128


class RnnAlgorithm(IntEnum):
    """The values of `cudnnRNNAlgo_t`."""

    STANDARD = 0
    PERSIST_STATIC = 1
    PERSIST_DYNAMIC = 2
    SMALL_H = 3


def rnn_algorithms(rnn: CudnnRnn) -> list[RnnAlgorithm]:
    """The algorithms to try, best first. The persistent ones keep the weights on chip, which pays at a small batch."""
    batch, projects = fixed(rnn.input.shape[1]), len(rnn.weights[0]) == 3
    if rnn.input.dtype in (DType.BF16, DType.F64) or projects or rnn.clip is not None:
        return [RnnAlgorithm.STANDARD]
    most_hidden, most_batch = 128 if rnn.cell in ("lstm", "gru") else 384, 48 if rnn.input.dtype == DType.F16 else 4
    small = [RnnAlgorithm.SMALL_H] if rnn.hidden <= most_hidden else []
    static = [RnnAlgorithm.PERSIST_STATIC] if batch <= most_batch else []
    return [*(static + small if rnn.hidden >= 128 and batch <= 2 else small + static), RnnAlgorithm.STANDARD]


def rnn_part(rnn: CudnnRnn, algorithm: RnnAlgorithm) -> int:
    """How many steps to run in one call. A call first projects all its inputs, and is faster while they fit in L2."""
    steps, batch, _ = all_fixed(rnn.input.shape)
    if algorithm != RnnAlgorithm.PERSIST_STATIC or len(rnn.weights) > 1:
        return steps
    return max(_PROJECTED_BYTES // (batch * rnn.gates * rnn.hidden * rnn.input.dtype.bytes), _LEAST_PART)


def rnn_microseconds(rnn: CudnnRnn) -> float:
    """How long a time step of every direction takes, without the input's product. It is rough."""
    batch, directions = fixed(rnn.input.shape[1]), len(rnn.weights)
    weight_bytes = sum(fixed(view.bytes) for view in rnn.weights[0][1:])
    gate_bytes = rnn.gates * rnn.hidden * rnn.input.dtype.bytes  # they pass through memory at every step
    standard = 5 + batch * (weight_bytes / 1000e6 + gate_bytes / 700e3)
    algorithm = rnn_algorithms(rnn)[0]
    if algorithm == RnnAlgorithm.PERSIST_STATIC and weight_bytes <= 16 << 20:
        return directions * (1 + weight_bytes / 9e6) * ceil_div(batch, 16)
    return 1 + weight_bytes * batch / 100e6 if algorithm == RnnAlgorithm.SMALL_H else directions * standard
