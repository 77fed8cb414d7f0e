"""Operations that matter only in training. Elsewhere each gives its input, and is dropped before the passes."""

from collections.abc import Mapping

from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.graph import Arrays, Builder, Op, Value
from cgraph.compiler.ir.types import Array, DType, TensorType
from cgraph.compiler.kernels.cudnn_graph import Operand
from cgraph.compiler.ops.call import Call, Ints
from cgraph.compiler.ops.cast import Map
from cgraph.compiler.ops.pointwise import broadcast
from cgraph.compiler.ops.registry import operation
from cgraph.grammar.diagnostics import Code
from cgraph.grammar.frozen import frozen


@frozen
class TrainingOnly(Map):
    """The base of the operations that are the identity outside training."""

    input: Value

    effect, is_cheap = Effect.PICKS, True

    def infer(self, builder: Builder) -> TensorType:
        return self.input.type

    def compute(self, arrays: Arrays) -> Array:
        return arrays[self.input]

    def cuda(self, operands: Mapping[Value, str]) -> str:
        return operands[self.input]

    def cudnn(self, operands: Mapping[Value, Operand]) -> Operand:
        return operands[self.input]


@frozen
class Dropout(TrainingOnly):
    """Zeroes each element with the probability `p`, and scales the others by `1 / (1 - p)`.

    locked: whether a cell keeps one mask for all its steps.
    broadcast_dims: the axes along which the mask is the same. They count from the end, so that batching keeps them.
    """

    p: float = 0.5
    locked: bool = False
    broadcast_dims: tuple[int, ...] = ()

    @property
    def identity(self) -> tuple[Op, str]:
        """No two are the same, since each draws a mask of its own."""
        return self, str(id(self))


@operation("Training", is_random=True)
def dropout(call: Call, input: Value, p: float = 0.5, *, locked: bool = False, broadcast_dims: Ints = ()) -> Value:
    """In training, zeroes a share `p` of the elements and scales up the rest. `locked` keeps a cell's mask."""
    call.expect_float(input)
    expect_probability(call, p=p)
    axes = tuple(axis - input.rank for axis in call.axes(broadcast_dims, input.rank))
    return call.emit(Dropout(input, float(p), locked, axes)) if p else input


def expect_probability(call: Call, **arguments: float) -> None:
    """Checks arguments that are shares of a whole, each given under the name of its parameter."""
    for name, value in arguments.items():
        call.expect(0 <= value <= 1, f"needs `{name}` from 0 to 1, found {value}", argument=name)


@frozen
class Detach(TrainingOnly):
    """Stops the gradient: everywhere, or where the boolean `mask` holds."""

    mask: Value | None = None


@operation("Training")
def detach(call: Call, input: Value, mask: Value | None = None) -> Value:
    """The input, through which no gradient flows. With a `mask`, it stops only where that holds."""
    if mask:
        complaint = f"needs a boolean `mask`, found {mask.type}"
        call.expect(mask.dtype == DType.BOOL, complaint, code=Code.DTYPE, argument="mask")
        complaint = f"cannot broadcast {mask.type} to {input.type}"
        shape = broadcast(call, [input.shape, mask.shape], f"`detach` {complaint}")
        call.require_shape(input, shape, "the input of `detach`")
    return call.emit(Detach(input, mask)) if input.dtype.is_float else input


@frozen
class InferenceOnly(TrainingOnly):
    """Bars the program from training, for a `reason`. Unless it is `differentiable`, it has no gradient at all."""

    reason: str
    differentiable: bool = True

    @property
    def name(self) -> str:
        return "inference_only"


@operation("Training")
def inference_only(call: Call, input: Value, reason: str, differentiable: bool = True) -> Value:
    """The input. Training is refused with this `reason`, and unless it is `differentiable`, any gradient."""
    return call.emit(InferenceOnly(input, reason, differentiable))
