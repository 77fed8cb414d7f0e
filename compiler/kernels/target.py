"""What a graph is lowered for."""

from collections.abc import Callable
from enum import Enum

from cgraph.compiler.ir.types import DType
from cgraph.grammar.frozen import frozen


@frozen
class Device:
    """The limits of a card that generated kernels are planned for.

    architecture: its compute capability, such as 90 for sm_90.
    shared_bytes: the most shared memory that a block may have.
    clusters: item `k` is how many thread block clusters of `k + 1` blocks can run at once. It is empty before sm_90.
    """

    architecture: int
    multiprocessors: int
    shared_bytes: int
    clusters: tuple[int, ...] = ()


H100 = Device(90, 132, 232448, (132, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7))


class MmaType(Enum):
    """How the tensor cores take a product's factors. The value names the type in CUDA source."""

    F16 = "Half"
    BF16 = "BFloat"
    TF32 = "Tf32"
    TF32X3 = "Tf32x3"  # as accurate as f32, in three passes; cuDNN has no such thing

    @property
    def dtype(self) -> DType:
        """The type in which factors are stored."""
        return {MmaType.F16: DType.F16, MmaType.BF16: DType.BF16}.get(self, DType.F32)


@frozen
class Target:
    """The options and the card that lowering has to know of.

    strict: keeps f32 products off the tensor cores.
    rnn: the option of that name.
    device: describes the card. That takes a kernel, so it is called only where the answer matters.
    tf32_linears: whether linear layers may round to TF32, as those within a built-in recurrent layer do.
    prefers_cudnn: `kernels="cudnn"`, under which our own kernels are a last resort for what cuDNN can run.
    takes_pushes: whether the program is that of a stream, whose sequences are likely to be short.
    trains: whether the program is a pass of training, which may compute a value anew for each kernel that reads it.
    """

    strict: bool = False
    rnn: str = "auto"
    device: Callable[[], Device] = lambda: H100
    tf32_linears: bool = False
    prefers_cudnn: bool = False
    takes_pushes: bool = False
    trains: bool = False

    @property
    def rnn_goes_to_cudnn(self) -> bool:
        """Whether an option gives built-in recurrent layers to cuDNN."""
        return self.rnn == "cudnn" or (self.rnn == "auto" and self.prefers_cudnn)

    def convolution_type(self, dtype: DType) -> MmaType | None:
        """How the tensor cores run a convolution of `dtype`, if they may."""
        types = {DType.F16: MmaType.F16, DType.BF16: MmaType.BF16, DType.F32: None if self.strict else MmaType.TF32}
        return types.get(dtype)

    def linear_type(self, dtype: DType) -> MmaType | None:
        """How the tensor cores run a matrix product, if they may. As in PyTorch, one in f32 keeps f32's accuracy."""
        mma = self.convolution_type(dtype)
        return MmaType.TF32X3 if mma == MmaType.TF32 and not self.tf32_linears else mma


def cudnn_has(mma: MmaType | None) -> bool:
    """Whether cuDNN may use the tensor cores for a product of this type."""
    return mma not in (None, MmaType.TF32X3)
