"""Choices that depend on the shape of a call. The thresholds were measured on an H100."""

from collections.abc import Sequence
from enum import IntEnum

from cgraph.compiler.ir.sizes import Dims, all_fixed, fixed
from cgraph.compiler.ir.trees import leaves, with_dims
from cgraph.compiler.ir.types import DType
from cgraph.compiler.lowering.program import Alternative, CudaKernel, CudnnRnn, Kernel

_BLOCK, _WARP, _MAX_BLOCKS = 256, 32, 1 << 20
_PROJECTED_BYTES, _LEAST_PART = 16 << 20, 128


class RnnAlgorithm(IntEnum):
    STANDARD = 0
    PERSIST_STATIC = 1
    PERSIST_DYNAMIC = 2
    SMALL_H = 3


def rnn_algorithms(rnn: CudnnRnn) -> list[RnnAlgorithm]:
    """Best first. The persistent ones keep the weights on chip, which pays until the batch outgrows them."""
    batch, projects = fixed(rnn.input.shape[1]), len(rnn.weights[0]) == 3
    if rnn.input.dtype in (DType.BF16, DType.F64) or projects or rnn.clip is not None:
        return [RnnAlgorithm.STANDARD]
    small = [RnnAlgorithm.SMALL_H] * (rnn.hidden <= (128 if rnn.cell in ("lstm", "gru") else 384))
    static = [RnnAlgorithm.PERSIST_STATIC] * (batch <= (48 if rnn.input.dtype == DType.F16 else 4))
    return [*(static + small if rnn.hidden >= 128 and batch <= 2 else small + static), RnnAlgorithm.STANDARD]


def rnn_part(rnn: CudnnRnn, algorithm: RnnAlgorithm) -> int:
    """How many steps to run in one call. A call first projects all its inputs, and is faster while they fit in L2."""
    steps, batch, _ = all_fixed(rnn.input.shape)
    if algorithm != RnnAlgorithm.PERSIST_STATIC or len(rnn.weights) > 1:
        return steps
    return max(_PROJECTED_BYTES // (batch * rnn.gates * rnn.hidden * rnn.input.dtype.bytes), _LEAST_PART)


def ranked(kernel: Kernel, dims: Dims) -> Sequence[Alternative]:
    """Two wide directions do not fit on chip together, so the persistent kernel does better with one at a time."""
    for rnn in leaves(kernel.alternatives[0], CudnnRnn):
        if rnn.hidden > 512 and rnn_algorithms(with_dims(rnn, dims))[0] == RnnAlgorithm.PERSIST_STATIC:
            return kernel.alternatives[::-1]
    return kernel.alternatives


def launch_shape(kernel: CudaKernel) -> tuple[int, int, int]:
    """The number of blocks, and a block's width and height. A kernel loops over any work beyond them."""
    work = fixed(kernel.work)
    if kernel.rows is None:
        return min(-(-work // _BLOCK), _MAX_BLOCKS), _BLOCK, 1
    length = fixed(kernel.rows.length)
    if length < 8 or (not kernel.rows.contiguous and length <= 1024 and work >= 1 << 14):
        team = 1  # neighbouring threads then read neighbouring rows
    else:
        team = _WARP if length <= 1024 else _BLOCK
    return min(-(-work // (_BLOCK // team)), _MAX_BLOCKS), team, _BLOCK // team
