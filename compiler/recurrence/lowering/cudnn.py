"""Lowers a built-in layer to calls of cuDNN's RNN.

cuDNN reads lengths from the host, and then runs only its slowest algorithm, outside any CUDA graph. So it is not told
them: each row is put in running order and run to the padded end, and its results are picked out afterwards.
"""

import math
from functools import partial

from cgraph.compiler.ir.sizes import Size
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.cudnn_rnn import CudnnRnn
from cgraph.compiler.kernels.loops import map_kernel
from cgraph.compiler.kernels.program import Alternative
from cgraph.compiler.kernels.views import View, allocate
from cgraph.compiler.kernels.writer import Index, Writer, c_literal
from cgraph.compiler.lowering.alternatives import AlternativeBuilder
from cgraph.compiler.recurrence.hoisting import OCTET
from cgraph.compiler.recurrence.lowering.operands import LayerOperands
from cgraph.grammar.frozen import frozen

_States = list[View | None]


@frozen
class CudnnLayer:
    """One built-in layer, to be lowered to cuDNN's RNN.

    cell: "lstm", "gru", "tanh" or "relu".
    layer: its views. The operands are its input, and each direction's matrices and biases.
    """

    cell: str
    hidden: int
    clip: float | None
    has_bias: bool
    tensor_cores: bool
    layer: LayerOperands

    def alternatives(self) -> list[Alternative]:
        directions = range(len(self.layer.backwards))
        calls = {}
        if len(directions) == 1 or not self.layer.lengths:
            calls["cuDNN RNN"] = [directions]
        if len(directions) == 2:  # only one direction can be cut into runs of as many steps as cuDNN accepts
            calls["cuDNN RNN, one direction at a time"] = [range(k, k + 1) for k in directions]
        return [self._alternative(title, each) for title, each in calls.items()]

    def _alternative(self, title: str, calls: list[range]) -> Alternative:
        """The alternative that makes one call for each of the `calls`, which are ranges of directions."""
        alternative, layer = AlternativeBuilder(), self.layer
        source, *tensors = layer.operands
        width = layer.outputs[0].shape[2] // len(layer.backwards)
        each = len(tensors) // len(layer.backwards)
        for directions in calls:
            first, count = directions[0], len(directions)
            output = layer.outputs[0].slice(2, first * width, count * width)
            parameters = [tensors[k * each : (k + 1) * each] for k in directions]
            initial, final = (
                [side[name].slice(0, first, count) if name in side else None for name in self._state_names]
                for side in (layer.initial, layer.final)
            )
            if layer.lengths:
                rows = _RowLengths(layer.lengths, layer.steps, layer.backwards[first])
                self._call_by_rows(alternative, rows, source, output, parameters[0], initial, final)
            else:
                ends = (layer.in_running_order(view, first) for view in (source, output))
                self._call(alternative, next(ends), next(ends), parameters, initial, final)
        return alternative.finish(title)

    @property
    def _state_names(self) -> list[str]:
        return ["h", "c"] if self.cell == "lstm" else ["h"]

    def _call(
        self,
        alternative: AlternativeBuilder,
        input: View,
        output: View,
        parameters: list[list[View]],
        initial: _States,
        final: _States,
    ) -> None:
        """Adds one call of cuDNN, with the copies that make its tensors dense. `parameters` has each direction's."""
        tensors, dtype = [tuple(map(alternative.dense, each)) for each in parameters], input.dtype
        matrices = len(tensors[0]) - (2 if self.has_bias else 0)
        # cuDNN bounds the cell state wherever it reads it, but hands the last one back unbounded.
        bounded = final[1] if self.clip is not None else None
        unbounded = bounded and allocate(dtype, bounded.shape)
        step = CudnnRnn(
            cell=self.cell,
            hidden=self.hidden,
            clip=self.clip,
            tensor_cores=self.tensor_cores,
            input=alternative.dense(input),
            weights=tuple(each[:matrices] for each in tensors),
            biases=tuple(each[matrices:] for each in tensors),
            initial=tuple(view and alternative.dense(view, dtype=dtype) for view in initial),
            output=alternative.destination(output),
            final=tuple(
                v and alternative.destination(v, dtype=dtype) for v in ([final[0], unbounded] if bounded else final)
            ),
        )
        alternative.add(step)
        if bounded and unbounded:
            alternative.add(map_kernel("clip", bounded, partial(self._bounded, unbounded)))

    def _call_by_rows(
        self,
        alternative: AlternativeBuilder,
        rows: "_RowLengths",
        input: View,
        output: View,
        parameters: list[View],
        initial: _States,
        final: _States,
    ) -> None:
        """Adds the steps for one direction whose rows have their own lengths.

        A row's last `h` is among the outputs, but its `c` is not. So that `c` lasts to the padded end, extra features
        mark the padding, and hold the gates still there.
        """
        h, c = (*final, None)[:2]
        features = input.shape[2]
        extra = OCTET if c else 0
        ordered = allocate(input.dtype, with_item(input.shape, 2, features + extra))
        alternative.add(map_kernel("order", ordered.slice(2, 0, features), partial(rows.reordered, input), [2]))
        if c:
            alternative.add(map_kernel("padding", ordered.slice(2, features, extra), rows.is_padding, [2]))
            matrix = allocate(input.dtype, with_item(parameters[0].shape, 1, features + extra))
            alternative.add(map_kernel("hold", matrix, partial(self._holding, parameters[0]), []))
            parameters = [matrix, *parameters[1:]]
        results, held = allocate(output.dtype, output.shape), c and allocate(c.dtype, c.shape)
        self._call(alternative, ordered, results, [parameters], initial, [None, held][: len(final)])
        alternative.add(map_kernel("order", output, partial(rows.reordered, results), [2]))
        if h:
            alternative.add(map_kernel("last", h, partial(rows.last, results, initial[0]), [2]))
        if c and held:
            every_step = held.broadcast(with_item(held.shape, 0, rows.steps))
            alternative.add(map_kernel("last", c, partial(rows.last, every_step, initial[1]), [2]))

    def _holding(self, matrix: View, writer: Writer, index: Index) -> str:
        """The input's matrix, with weights for the extra features that shut the input gate and open the forget gate."""
        large = c_literal(2.0**12 if matrix.dtype == DType.F16 else 2.0**60, matrix.dtype)  # eight of them add up
        gate = writer.index(f"{index[0]} / {self.hidden}")
        weight = writer.variable(matrix.dtype, f"{gate} == 0 ? -{large} : {gate} == 1 ? {large} : 0")
        with writer.block(f"if ({index[1]} < {writer.size(matrix.shape[1])})"):
            writer.assign(weight, writer.load(matrix, index))
        return weight

    def _bounded(self, cell: View, writer: Writer, index: Index) -> str:
        bound = c_literal(self.clip or math.inf, cell.dtype)
        return writer.variable(cell.dtype, f"minimum(maximum({writer.load(cell, index)}, -{bound}), {bound})")


@frozen
class _RowLengths:
    """Writes elements of `[time, batch, features]` that depend on a row's length."""

    lengths: View
    steps: Size
    backward: bool

    def reordered(self, sequence: View, writer: Writer, index: Index) -> str:
        """An element of `sequence`, moved into running order or out of it, or zero past the row's end."""
        length, value = self._length(writer, index), writer.variable(sequence.dtype, "0")
        with writer.block(f"if ({index[0]} < {length})"):
            step = writer.index(f"{length} - 1 - {index[0]}") if self.backward else index[0]
            writer.assign(value, writer.load(sequence, [step, *index[1:]]))
        return value

    def is_padding(self, writer: Writer, index: Index) -> str:
        return writer.variable(DType.F32, f"{index[0]} >= {self._length(writer, index)}")

    def last(self, sequence: View, initial: View | None, writer: Writer, index: Index) -> str:
        """An element of a row's last real step, or of its initial state if the row is empty."""
        length = self._length(writer, index)
        value = writer.variable(sequence.dtype, writer.load(initial, index) if initial else "0")
        with writer.block(f"if ({length} > 0)"):
            writer.assign(value, writer.load(sequence, [writer.index(f"{length} - 1"), *index[1:]]))
        return value

    def _length(self, writer: Writer, index: Index) -> str:
        return writer.index(f"minimum<Index>({writer.integer(self.lengths, [index[1]])}, {writer.size(self.steps)})")
