"""ONNX's recurrent layers: as the built-in ones where they can be, and otherwise as cells."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cgraph.compiler.importers.builder import Statement, Tensor
from cgraph.compiler.importers.from_onnx.converters import cells
from cgraph.compiler.importers.from_onnx.node import OnnxNode, converts
from cgraph.compiler.importers.layers import initial_state, recurrent_step
from cgraph.compiler.importers.moves import along, cat, cut, fitted, if_reached, permute, reshape, split, transpose
from cgraph.compiler.importers.refusals import expect
from cgraph.compiler.ir.sizes import Size, fixed
from cgraph.compiler.ir.types import TensorType

# For each of PyTorch's gates, where ONNX keeps it: i, f, g, o from i, o, f, c; and r, z, n from z, r, h.
_GATE_ORDER = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class _Direction:
    """One direction of a layer, with its gates in PyTorch's order.

    functions: its activations, as templates.
    weights, biases: those of the input's product and of the state's, `ih` and `hh`. It may have no biases.
    peepholes: an LSTM's three, or none.
    """

    backward: bool
    functions: tuple[str, ...]
    weights: Sequence[Tensor]
    biases: Sequence[Tensor]
    peepholes: Sequence[Tensor]


@converts("LSTM", "GRU", "RNN")
def recurrent(
    node: OnnxNode,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    p: Tensor | None = None,
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    output_sequence: int = 0,
) -> list[Tensor]:
    """A recurrent layer. It splits the weights by direction, reorders the gates, and lays the results out for ONNX."""
    expect(direction in _DIRECTIONS, f'it has no direction "{direction}"')
    backwards = _DIRECTIONS[direction]
    usual, order = cells.USUAL[node.kind], _GATE_ORDER[node.kind]
    expect(x.rank == w.rank == r.rank == 3, f"its input and matrices need rank 3, found {x}, {w} and {r}")
    expect(all(isinstance(size, int) for size in (*w.shape, *r.shape)), "its matrices have no fixed size")
    hidden, count = fixed(r.shape[2]), len(backwards)
    fits = w.shape[:2] == r.shape[:2] == (count, len(order) * hidden) and hidden_size in (None, hidden)
    expect(fits, f"its matrices, {w} and {r}, do not fit its direction and hidden size")
    functions = (*cells.activations(activations, activation_alpha, activation_beta),) or usual * count
    expect(len(functions) >= len(usual) * count, f"it needs {len(usual) * count} activations")

    def reordered(tensor: Tensor) -> Tensor:
        gates = split(tensor, 0, [hidden] * len(order))
        return cat([gates[k] for k in order], 0)

    def parts(tensor: Tensor | None, k: int, sections: Sequence[Size]) -> list[Tensor]:
        return split(tensor.pipe("select", 0, k), 0, sections) if tensor else []

    directions = [
        _Direction(
            backward,
            functions[k * len(usual) :][: len(usual)],
            [reordered(matrix.pipe("select", 0, k)) for matrix in (w, r)],
            [*map(reordered, parts(b, k, [len(order) * hidden] * 2))],
            parts(initial_state(p), k, [hidden] * 3),
        )
        for k, backward in enumerate(backwards)
    ]
    states = [transpose(each, 0, 1) if each and layout else each for each in map(initial_state, (h, c))]
    lengths = None if lengths is None or lengths.fill == x.shape[layout] else if_reached(lengths)
    options = {"batch_first": bool(layout), "lengths": lengths}
    layer = _Layer(node, fitted(x, 2, w.shape[2]), hidden, options, clip, bool(input_forget), bool(linear_before_reset))
    sequence, *finals = layer.run(directions, states)
    if lengths and any(states):  # ONNX Runtime gives zeros for an empty row, and not its initial state
        finals = [along(lengths, 1, 3).pipe("gt", 0).pipe("where", final, 0) for final in finals]
    apart = reshape(sequence, (*sequence.shape[:2], count, hidden))
    return [apart, *(transpose(final, 0, 1) for final in finals)] if layout else [permute(apart, [0, 2, 1, 3]), *finals]


@dataclass(frozen=True)
class _Layer:
    """What the directions of a recurrent layer share.

    options: the keywords `batch_first` and `lengths`.
    clip, coupled, reset_last: as in `cells.definition`.
    """

    node: OnnxNode
    x: Tensor
    hidden: int
    options: dict[str, Any]
    clip: float | None
    coupled: bool
    reset_last: bool

    def run(self, directions: Sequence[_Direction], states: Sequence[Tensor | None]) -> list[Tensor]:
        """Adds the layer, and gives the output sequence and the final states, as `lstm` does.

        Two directions whose activations differ become two layers.
        """
        kind, first = self.node.kind, directions[0]
        if first.functions != directions[-1].functions:
            own = [self.run([each], [s and cut(s, 0, k, k + 1) for s in states]) for k, each in enumerate(directions)]
            sequences, *finals = zip(*own)
            return [cat(sequences, 2), *(cat(pair, 0) for pair in finals)]
        keywords = {"bidirectional": len(directions) == 2, "reverse": first.backward} | self.options
        keywords = {key: each for key, each in (keywords | dict(zip("hc", states))).items() if each}
        named = dict(zip(("_l0", "_l0_reverse"), directions))
        is_relu = kind == "RNN" and first.functions == ("relu({})",)
        plain = self.clip is None and not (first.peepholes or self.coupled) and (kind != "GRU" or self.reset_last)
        if not (plain and (is_relu or first.functions == cells.USUAL[kind])):
            return self._as_cell(named, keywords)
        if self.node.builder.steps and len(directions) == 1 and self._is_one_step():
            return self._one_step(first, states, "relu" if is_relu else "tanh")
        weights: dict[str, dict[str, Tensor]] = {"weight": {}, "bias": {}}
        for end, each in named.items():
            for role, tensors in zip(weights, (each.weights, each.biases)):
                weights[role] |= {f"{role}_{part}{end}": tensor for part, tensor in zip(("ih", "hh"), tensors)}
        if is_relu:
            keywords["nonlinearity"] = "relu"
        return self.node.builder.layer(kind.lower(), self.node.title, weights, self.x, self.hidden, **keywords)

    def _is_one_step(self) -> bool:
        return self.x.shape[self.options["batch_first"]] == 1 and not self.options["lengths"]

    def _one_step(self, direction: _Direction, states: Sequence[Tensor | None], nonlinearity: str) -> list[Tensor]:
        """Adds a usual layer that takes one step as plain operations, so that the loop around it can be a cell."""
        kind, shape = self.node.kind.lower(), (1, self.x.shape[not self.options["batch_first"]], self.hidden)
        given = [each or self.node.builder.full(shape, 0, self.x.dtype) for each in states]
        x, kind = reshape(self.x, (*shape[:2], self.x.shape[2])), nonlinearity if kind == "rnn" else kind
        finals = recurrent_step(kind, x, given, direction.weights, direction.biases, self.node.title)
        return [reshape(finals[0], (*self.x.shape[:2], self.hidden)), *finals]

    def _as_cell(self, directions: dict[str, _Direction], keywords: dict[str, Any]) -> list[Tensor]:
        """Adds the layer as a call of a cell. The `directions` are by the ends of their weights' names."""
        kind, x, first = self.node.kind, self.x, directions["_l0"]
        weights = {name + end: tensor for end, each in directions.items() for name, tensor in self._own(each).items()}
        variety = bool(first.peepholes), self.coupled, self.reset_last
        text = cells.definition(kind, first.functions, self.clip, x.dtype, *variety)
        statement = Statement(f"{kind.lower()}_cell", (x, self.hidden), keywords, {"weight": weights}, self.node.title)
        state = TensorType(x.dtype, (len(directions), x.shape[0 if self.options["batch_first"] else 1], self.hidden))
        sequence = TensorType(x.dtype, (*x.shape[:2], len(directions) * self.hidden))
        return self.node.builder.scan(
            statement, text, [sequence, state, state] if kind == "LSTM" else [sequence, state]
        )

    def _own(self, each: _Direction) -> dict[str, Tensor]:
        """The weights of one direction by their names in the cell, in the order in which the cell uses them."""
        zeros = self.node.builder.full(each.weights[0].shape[:1], 0, self.x.dtype)
        products = dict(zip(("ih", "hh"), zip(each.weights, each.biases or [zeros] * 2)))
        if self.node.kind == "GRU" and not self.reset_last:
            parts = (split(tensor, 0, [2 * self.hidden, self.hidden]) for tensor in products["hh"])
            products["hh"], products["hn"] = zip(*parts)
        tensors = {f"{name}.{role}": t for name, pair in products.items() for role, t in zip(("weight", "bias"), pair)}
        return tensors | dict(zip(cells.PEEPHOLES, each.peepholes))
