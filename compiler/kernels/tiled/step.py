"""The step that runs a convolution or matrix product as a tiled kernel: an implicit GEMM on the tensor cores."""

from enum import IntEnum

from cgraph.compiler.ir.sizes import Shape, known_or
from cgraph.compiler.kernels.program import CudaKernel
from cgraph.compiler.kernels.step import Function, GeneratedStep
from cgraph.compiler.kernels.target import Target
from cgraph.compiler.kernels.tiled.source import HEADERS, kernel_source
from cgraph.compiler.kernels.tiled.stencil import Stencil
from cgraph.compiler.kernels.tiled.tilings import fits, ranked_tilings
from cgraph.grammar.frozen import frozen

_MIDDLING = 256  # what a dump takes an unknown size to be


class CudnnFit(IntEnum):
    """How well cuDNN runs a convolution or matrix product."""

    BLAS = -1  # it is a matrix product with aligned rows and a plain epilogue, which is hard to beat
    READY = 0  # a precompiled engine takes it, epilogue and all
    COMPILED = 1  # the epilogue needs an engine that is compiled at run time
    AWKWARD = 2  # it needs copies first, or has too few channels or filters for cuDNN's tiles
    THIN = 3  # it has fewer channels than one load takes
    WITHOUT_TENSOR_CORES = 4  # it has to keep f32's accuracy


@frozen
class Tiled(GeneratedStep):
    """A convolution or linear layer as one tiled kernel.

    kernel: its function, which lacks a tiling, since that depends on the shape.
    grid: the positions on each axis, the batch first.
    cudnn_fit: how well cuDNN would run the same, for the runtime's choice between the two.
    packs: whether its filters are packed at each call, by a step before it.
    """

    kind, is_plain, headers = "tiled", False, HEADERS

    kernel: CudaKernel
    stencil: Stencil
    grid: Shape
    cudnn_fit: CudnnFit
    packs: bool

    @property
    def summary(self) -> str:
        return self.kernel.name

    def function(self, target: Target) -> Function | None:
        device = target.device()
        if not fits(self.stencil, device):
            return None
        grid = (known_or(self.grid[0], 1), *(known_or(size, _MIDDLING) for size in self.grid[1:]))
        tiling = ranked_tilings(self.stencil, grid, device)[0]
        return Function(self.kernel.name, kernel_source(self.kernel, tiling, device))
