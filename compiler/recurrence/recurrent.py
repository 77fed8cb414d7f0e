"""The built-in recurrent layers: LSTM, GRU and plain RNN."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, Self

import numpy as np

from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.graph import Arrays, Builder, Value
from cgraph.compiler.ir.initializers import Initializer, default_for
from cgraph.compiler.ir.sizes import Shape, Size, fixed, product
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.compiler.kernels.resident.narrowing import Narrowed
from cgraph.compiler.kernels.target import cudnn_has
from cgraph.compiler.kernels.views import View, allocate
from cgraph.compiler.lowering.context import LoweringContext
from cgraph.compiler.ops.activations import sigmoid
from cgraph.compiler.ops.call import Call, LayerWeights
from cgraph.compiler.ops.cast import converted
from cgraph.compiler.ops.registry import operation
from cgraph.compiler.ops.suggestions import as_sequence
from cgraph.compiler.ops.training import expect_probability
from cgraph.compiler.recurrence.along_time import SMALL_LAYER, AlongTime, in_stacks
from cgraph.compiler.recurrence.builtin import builtin_cell
from cgraph.compiler.recurrence.lowering.cudnn import CudnnLayer
from cgraph.compiler.recurrence.lowering.operands import LayerOperands
from cgraph.compiler.recurrence.lowering.paths import lower_layer, lower_stack
from cgraph.compiler.recurrence.stacking import stacked
from cgraph.grammar import limits
from cgraph.grammar.diagnostics import Code
from cgraph.grammar.frozen import frozen

Tensors = tuple[Value, ...]
_GATES = {"lstm": 4, "gru": 3, "rnn": 1}
_CACHED_MATRIX = 1 << 16  # elements, beyond which NumPy runs one direction at a time, to keep its matrix in the cache


def _stacked(arrays: Sequence[Array]) -> Array:
    """Like `np.stack`, but one array is not copied."""
    return arrays[0][None] if len(arrays) == 1 else np.array(arrays)


@frozen
class Recurrent(AlongTime):
    """One or more built-in recurrent layers. Its results are the output sequence, the final `h` and an LSTM's `c`.

    kind: "lstm", "gru" or "rnn".
    proj_size: the width that an LSTM projects `h` to, or 0 for no projection.
    clip: the bound on the size of an LSTM's `c`, if there is one.
    weight, bias: in the order of PyTorch's `state_dict`. Each pass, which is one direction of one layer, has the
        matrices `ih`, `hh` and perhaps `hr`, and the biases `ih` and `hh`.
    h, c: the initial states, `[layers * directions, batch, width]`. They are zeros if not given.
    dropout: in training, the share that is dropped of each layer's output but the last.
    """

    input: Value
    kind: str
    hidden_size: int
    num_layers: int = 1
    batch_first: bool = False
    bidirectional: bool = False
    reverse: bool = False
    proj_size: int = 0
    clip: float | None = None
    nonlinearity: str = "tanh"
    weight: Tensors = ()
    bias: Tensors = ()
    h: Value | None = None
    c: Value | None = None
    lengths: Value | None = None
    dropout: float = 0

    @property
    def name(self) -> str:
        return self.kind

    @property
    def cell(self) -> str:
        """Which step it takes: "lstm", "gru", or for a plain RNN "tanh" or "relu"."""
        return self.nonlinearity if self.kind == "rnn" else self.kind

    @property
    def widths(self) -> tuple[int, ...]:
        """The width of each state: `h`, and an LSTM's `c`."""
        return (self.proj_size or self.hidden_size, self.hidden_size) if self.kind == "lstm" else (self.hidden_size,)

    @property
    def initial(self) -> tuple[Value | None, ...]:
        """The initial value of each state, or `None` for zeros."""
        return (self.h, self.c)[: len(self.widths)]

    @property
    def gains_by_lengths(self) -> bool:
        return not self._is_small

    @property
    def _is_small(self) -> bool:
        return fixed(product(self.weight[1].shape)) <= SMALL_LAYER

    def arguments(self) -> dict[str, object]:
        arguments = {name: value for name, value in super().arguments().items() if name != "kind"}
        return arguments | {"bias": self.bias or False}

    def parameters(self, which: int) -> tuple[Tensors, Tensors]:
        """The matrices and the biases of the pass `which`, which is `layer * directions + direction`."""
        matrices = 3 if self.proj_size else 2
        return self.weight[which * matrices :][:matrices], self.bias[which * 2 :][:2]

    @property
    def stepped(self) -> tuple[Value, ...]:
        return (self.input,)

    @property
    def batch_axes(self) -> Sequence[int | None]:
        weights = [None] * (len(self.weight) + len(self.bias))
        return [self.time_major[1], *weights, *(1 for state in self.initial if state), 0]

    def with_initial(self, initial: Sequence[Value]) -> Self:
        return replace(self, h=initial[0], c=initial[1] if len(initial) > 1 else None)

    def infer(self, builder: Builder) -> tuple[TensorType, ...]:
        batch = self.batch_of(builder, self.input)
        states = [(self.num_layers * self.directions, batch, width) for width in self.widths]
        for name, state, shape in zip("hc", self.initial, states):
            if state:
                builder.require_shape(state, shape, f"the initial `{name}` of `{self.kind}`")
        output = (*self.input.shape[:2], self.widths[0] * self.directions)
        return tuple(TensorType(self.input.dtype, shape) for shape in (output, *states))

    def multiply_adds(self, result: Shape) -> Size:
        return product(result[:2]) * sum(product(matrix.shape) for matrix in self.weight)

    def compute(self, arrays: Arrays) -> tuple[Array, ...]:
        sequence, finals = arrays[self.input].transpose(self.time_major), []
        together = self.directions if arrays[self.weight[1]].size <= _CACHED_MATRIX else 1
        for layer in range(self.num_layers):
            firsts = range(layer * self.directions, (layer + 1) * self.directions, together)
            runs = [self._run(slice(first, first + together), sequence, arrays) for first in firsts]
            sequence = np.concatenate([output for outputs, _ in runs for output in outputs], 2)
            finals += [states for _, states in runs]
        return sequence.transpose(self.time_major), *map(np.concatenate, zip(*finals))

    def _run(self, passes: slice, sequence: Array, arrays: Arrays) -> tuple[list[Array], list[Array]]:
        """The output of each of some passes of one layer, and their final states, in NumPy.

        They step together, each in its own order of time. A step's arrays are `[passes, width, batch]`.
        """
        (steps, batch, features), dtype = sequence.shape, sequence.dtype
        backwards = [*self.backwards] * self.num_layers
        orders = [slice(None, None, -1 if backward else 1) for backward in backwards[passes]]
        inputs, recurrent = [], []
        for which, order in enumerate(orders, passes.start):
            (ih, *matrices), biases = ([arrays[value] for value in part] for part in self.parameters(which))
            gates = sequence.reshape(steps * batch, features) @ ih.T
            if biases:
                gates += biases[0]
            inputs.append(gates.reshape(steps, batch, len(ih))[order])
            recurrent.append([*matrices, *(bias[:, None] for bias in biases[1:])])
        weights = [*map(_stacked, zip(*recurrent))]
        state = [
            arrays[given][passes].swapaxes(1, 2) if given else np.zeros((len(orders), width, batch), dtype)
            for given, width in zip(self.initial, self.widths)
        ]
        if self.lengths:
            is_real = _stacked([np.arange(steps)[order, None, None] < arrays[self.lengths] for order in orders])
        output = np.empty((steps, len(orders), self.widths[0], batch), dtype)
        for t, gates in enumerate(_stacked(inputs).transpose(1, 0, 3, 2)):
            following = self._step(gates, state, weights)
            output[t] = following[0]
            if self.lengths:
                following = [np.where(is_real[:, t], new, old) for new, old in zip(following, state)]
            state = following
        if self.lengths:
            output = np.where(is_real.swapaxes(0, 1), output, 0)
        outputs = [output[order, place].swapaxes(1, 2) for place, order in enumerate(orders)]
        return outputs, [each.swapaxes(1, 2) for each in state]

    def _step(self, inputs: Array, state: list[Array], weights: list[Array]) -> list[Array]:
        """The states after one time step.

        inputs: the input's part of the gates, with its bias.
        weights: the recurrent matrix, then any projection, then any recurrent bias.
        """
        size, gates = self.hidden_size, weights[0] @ state[0]
        if self.bias:
            gates += weights[-1]
        if self.kind == "gru":
            switches = sigmoid(inputs[:, : 2 * size] + gates[:, : 2 * size])
            new = np.tanh(inputs[:, 2 * size :] + switches[:, :size] * gates[:, 2 * size :])
            return [new + switches[:, size:] * (state[0] - new)]
        gates += inputs
        if self.kind == "rnn":
            return [np.tanh(gates) if self.nonlinearity == "tanh" else np.maximum(gates, 0)]
        switches = sigmoid(gates)
        kept = switches[:, size : 2 * size] * self._clipped(state[1])
        cell = self._clipped(kept + switches[:, :size] * np.tanh(gates[:, 2 * size : 3 * size]))
        hidden = switches[:, 3 * size :] * np.tanh(cell)
        return [weights[1] @ hidden if self.proj_size else hidden, cell]

    def _clipped(self, cell: Array) -> Array:
        return cell if self.clip is None else np.clip(cell, -self.clip, self.clip)

    def lower(self, context: LoweringContext) -> None:
        """Adds a kernel for each layer, or for each stack of layers that can overlap."""
        context = replace(context, target=replace(context.target, tf32_linears=True))
        output, *states = context.nodes[0].results
        finals = [allocate(state.dtype, state.shape) if context.is_used(state) else None for state in states]
        context.views |= {state: view for state, view in zip(states, finals) if view}
        sequences = [context.views[self.input].permute(self.time_major)]
        # cuDNN runs only forwards, so it would need a reversed layer's output copied.
        tensor_cores = cudnn_has(context.target.linear_type(output.dtype))
        flipped = self.reverse and (context.target.rnn_goes_to_cudnn or not tensor_cores)
        for _ in range(self.num_layers):
            sequence = allocate(output.dtype, (*sequences[0].shape[:2], output.shape[2]))
            sequences.append(sequence.flip(0) if flipped else sequence)
        for layers in self._stacks():
            apart = replace(context, kernels=[]) if len(layers) > 1 else context
            cells, operands = zip(*(self._cell_and_operands(context, layer, sequences, finals) for layer in layers))
            for cell, own in zip(cells, operands):
                cudnn = CudnnLayer(self.cell, self.hidden_size, self.clip, bool(self.bias), tensor_cores, own)
                lower_layer(apart, cell, own, cudnn.alternatives(), is_large=not self._is_small)
            if len(layers) > 1:
                narrowable = self._narrowable(context, layers)
                lower_stack(context, stacked(cells), LayerOperands.stacked(cells, operands, narrowable), apart.kernels)
        context.define(sequences[-1].permute(self.time_major))

    def _passes(self, layers: range) -> range:
        return range(layers.start * self.directions, layers.stop * self.directions)

    def _stacks(self) -> list[range]:
        if self.bidirectional:
            return [range(layer, layer + 1) for layer in range(self.num_layers)]
        return in_stacks(self.num_layers, fixed(product(self.weight[1].shape)))

    def _cell_and_operands(
        self, context: LoweringContext, layer: int, sequences: Sequence[View], finals: Sequence[View | None]
    ) -> tuple[Cell, LayerOperands]:
        """One time step of a layer as a `Cell`, and the views that it reads and writes.

        `sequences` has the input and then each layer's output. `finals` has each final state that is used.
        """
        source, count, alone = sequences[layer], self.directions, range(layer, layer + 1)
        weights = [context.views[v] for which in self._passes(alone) for part in self.parameters(which) for v in part]

        def by_name(states: Sequence[View | None]) -> dict[str, View]:
            return {name: view.slice(0, layer * count, count) for name, view in zip("hc", states) if view}

        given = by_name([context.views[state] if state else None for state in self.initial])
        step, span = TensorType(source.dtype, source.shape[1:]), context.nodes[0].span
        cell = builtin_cell(self.cell, self.clip, step, self.parameters(layer * count), span)
        lengths, narrowable = context.views[self.lengths] if self.lengths else None, self._narrowable(context, alone)
        outputs, wanted = [sequences[layer + 1]], by_name(finals)
        return cell, LayerOperands([source, *weights], self.backwards, given, outputs, wanted, lengths, narrowable)

    def _narrowable(self, context: LoweringContext, layers: range) -> tuple[Narrowed, ...]:
        """The matrices that a resident kernel may hold as f16.

        They are those that multiply a layer's output, provided that this stays within ±1 and that they have biases.
        """
        if self.h or self.proj_size or self.cell == "relu" or not self.bias:
            return ()
        found = []
        for which in self._passes(layers):
            (ih, hh), biases = (tuple(context.views[value] for value in part) for part in self.parameters(which))
            if not all(view.is_fixed_constant for view in (ih, hh, *biases)):
                return ()
            is_stacked = which // self.directions > layers.start
            found += [Narrowed(matrix, biases) for matrix in ((ih, hh) if is_stacked else (hh,))]
        return tuple(found)


@operation("Recurrent", first_result_suffices=True)
def lstm(
    call: Call,
    input: Value,
    hidden_size: int,
    num_layers: int = 1,
    bias: bool | Tensors = True,
    batch_first: bool = False,
    bidirectional: bool = False,
    reverse: bool = False,
    *,
    proj_size: int = 0,
    clip: float | None = None,
    dropout: float = 0,
    h: Value | None = None,
    c: Value | None = None,
    lengths: Value | None = None,
    weight: Tensors | None = None,
    name: str | None = None,
    init: Initializer | None = None,
) -> list[Value]:
    """Long short-term memory. Returns the sequence, and final `h` and `c`. `clip` bounds even an initial `c`."""
    complaint = f"needs `proj_size` from 0 to below `hidden_size`, found {proj_size}"
    call.expect(0 <= proj_size < max(hidden_size, 1), complaint, argument="proj_size")
    call.expect(clip is None or clip > 0, f"needs a positive `clip`, found {clip}", argument="clip")
    op = Recurrent(input, "lstm", hidden_size, num_layers, batch_first, bidirectional, reverse, proj_size, clip)
    return _emit(replace(op, h=h, c=c, lengths=lengths), call.layer(name, init, input.dtype), weight, bias, dropout)


@operation("Recurrent", first_result_suffices=True)
def gru(
    call: Call,
    input: Value,
    hidden_size: int,
    num_layers: int = 1,
    bias: bool | Tensors = True,
    batch_first: bool = False,
    bidirectional: bool = False,
    reverse: bool = False,
    *,
    dropout: float = 0,
    h: Value | None = None,
    lengths: Value | None = None,
    weight: Tensors | None = None,
    name: str | None = None,
    init: Initializer | None = None,
) -> list[Value]:
    """Gated recurrent unit. Returns the output sequence and the final `h`."""
    op = Recurrent(input, "gru", hidden_size, num_layers, batch_first, bidirectional, reverse, h=h, lengths=lengths)
    return _emit(op, call.layer(name, init, input.dtype), weight, bias, dropout)


@operation("Recurrent", first_result_suffices=True)
def rnn(
    call: Call,
    input: Value,
    hidden_size: int,
    num_layers: int = 1,
    bias: bool | Tensors = True,
    batch_first: bool = False,
    bidirectional: bool = False,
    reverse: bool = False,
    *,
    nonlinearity: Literal["tanh", "relu"] = "tanh",
    dropout: float = 0,
    h: Value | None = None,
    lengths: Value | None = None,
    weight: Tensors | None = None,
    name: str | None = None,
    init: Initializer | None = None,
) -> list[Value]:
    """A plain (Elman) recurrent layer. Returns the output sequence and the final `h`."""
    op = Recurrent(input, "rnn", hidden_size, num_layers, batch_first, bidirectional, reverse, h=h, lengths=lengths)
    return _emit(replace(op, nonlinearity=nonlinearity), call.layer(name, init, input.dtype), weight, bias, dropout)


def check_layers(call: Call, num_layers: int, bidirectional: bool, reverse: bool, dropout: float) -> None:
    """Checks the options that every recurrent call has, whether built in or a cell's."""
    call.expect_at_least(1, num_layers=num_layers)
    expect_probability(call, dropout=dropout)
    call.expect(num_layers <= limits.LAYERS, f"has at most {limits.LAYERS} layers", code=Code.LIMIT)
    call.expect(not (reverse and bidirectional), "cannot be both `reverse` and `bidirectional`", argument="reverse")


def _emit(
    op: Recurrent, layer: LayerWeights, weight: Tensors | None, bias: bool | Tensors, dropout: float
) -> list[Value]:
    """Checks a built-in recurrent call, gives it its weights and biases, and emits it."""
    call, input = layer.call, op.input
    layout = "[batch, time, features]" if op.batch_first else "[time, batch, features]"
    stage = as_sequence(input, op.batch_first)
    call.expect_rank(input, 3, 3, layout, stage)
    call.expect_float(input)
    features = call.fixed_size(input, 2, "features", layout, stage)
    call.expect(features >= 1, f"needs `features` to be at least 1, found {features}")
    check_layers(call, op.num_layers, op.bidirectional, op.reverse, dropout)
    call.expect_at_least(1, hidden_size=op.hidden_size)
    shapes, default = dict(_parameter_shapes(op, features)), default_for(op.hidden_size)

    def slots(role: str, given: Tensors | None) -> Iterator[tuple[str, Value | None]]:
        names = [name for name in shapes if name.startswith(role)]
        complaint = f"needs {len(names)} tensors in `{role}`: {', '.join(names)}"
        call.expect(given is None or len(given) == len(names), complaint, code=Code.ARGUMENTS, argument=role)
        return zip(names, given or itertools.repeat(None))

    weight = tuple(layer.weight(shapes[name], given, default, name) for name, given in slots("weight", weight))
    wanted = () if bias is False else slots("bias", None if bias is True else bias)
    biases = tuple(filter(None, (layer.bias(shapes[name], given or True, default, name) for name, given in wanted)))
    for state in filter(None, op.initial):
        call.expect_float(state)
    h, c = (state and converted(call, state, input.dtype) for state in (op.h, op.c))
    between = dropout if op.num_layers > 1 else 0
    return list(call.emit_all(replace(op, weight=weight, bias=biases, h=h, c=c, dropout=between)))


def _parameter_shapes(op: Recurrent, features: int) -> Iterator[tuple[str, Shape]]:
    """The name and shape of each weight and bias, in the order of PyTorch's `state_dict`."""
    gates, width = _GATES[op.kind] * op.hidden_size, op.widths[0]
    for layer, direction in itertools.product(range(op.num_layers), ["", "_reverse"][: op.directions]):
        suffix = f"l{layer}{direction}"
        yield f"weight_ih_{suffix}", (gates, width * op.directions if layer else features)
        yield f"weight_hh_{suffix}", (gates, width)
        if op.proj_size:
            yield f"weight_hr_{suffix}", (width, op.hidden_size)
        yield f"bias_ih_{suffix}", (gates,)
        yield f"bias_hh_{suffix}", (gates,)
