"""A call of cuDNN's RNN API. The frontend has no recurrent operation, so this is no operation graph."""

from cgraph.compiler.ir.sizes import fixed
from cgraph.compiler.kernels.step import CudnnStep, tensor_of
from cgraph.compiler.kernels.views import View
from cgraph.grammar.frozen import frozen


@frozen
class CudnnRnn(CudnnStep):
    """One recurrent layer over dense `[time, batch, features]` data, as a call of `cudnnRNNForward`.

    cell: "lstm", "gru", "tanh" or "relu".
    clip: the bound on an LSTM's cell state, if any.
    weights, biases: those of each direction.
    initial, final: `h`, and for an LSTM `c`. Each is `None` if it is not given, or not wanted.
    """

    kind, title = "cudnn_rnn", "cuDNN RNN"

    cell: str
    hidden: int
    clip: float | None
    tensor_cores: bool
    input: View
    output: View
    weights: tuple[tuple[View, ...], ...]
    biases: tuple[tuple[View, ...], ...]
    initial: tuple[View | None, ...]
    final: tuple[View | None, ...]

    @property
    def gates(self) -> int:
        return fixed(self.weights[0][0].shape[0]) // self.hidden

    @property
    def summary(self) -> str:
        return f"cudnnRNNForward {self.cell}"

    def call(self) -> dict[str, object]:
        clip = self.clip and repr(self.clip)
        return {
            "tensor_cores": self.tensor_cores,
            "rnn": {"cell": self.cell, "hidden": self.hidden, "directions": len(self.weights), "clip": clip},
            "inputs": [tensor_of(self.input)],
            "output": tensor_of(self.output),
        }
