"""ONNX's recurrent layers: as the built-in ones where they can be, and otherwise as cells."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cgraph.compiler.importers.builder import Statement, Tensor
from cgraph.compiler.importers.from_onnx import cells
from cgraph.compiler.importers.from_onnx.node import Node, converts
from cgraph.compiler.importers.layers import initial_state
from cgraph.compiler.importers.moves import along, cat, cut, fitted, permute, reshape, split, transpose
from cgraph.compiler.importers.refusals import expect
from cgraph.compiler.ir.sizes import Size, fixed
from cgraph.compiler.ir.types import TensorType

# For each of PyTorch's gates, where ONNX keeps it: i, f, g, o from i, o, f, c; and r, z, n from z, r, h.
_GATE_ORDER = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class _Pass:
    """One direction of a layer. Its `weights` are `ih` and `hh`, as are its `biases` if it has any."""

    backward: bool
    functions: tuple[str, ...]
    weights: Sequence[Tensor]
    biases: Sequence[Tensor]
    peepholes: Sequence[Tensor]


@converts("LSTM", "GRU", "RNN")
def recurrent(
    node: Node,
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
    expect(direction in _DIRECTIONS, f'it has no direction "{direction}"')
    backwards, usual, order = _DIRECTIONS[direction], cells.USUAL[node.kind], _GATE_ORDER[node.kind]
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

    passes = [
        _Pass(
            backward,
            functions[k * len(usual) :][: len(usual)],
            [reordered(matrix.pipe("select", 0, k)) for matrix in (w, r)],
            [*map(reordered, parts(b, k, [len(order) * hidden] * 2))],
            parts(initial_state(p), k, [hidden] * 3),
        )
        for k, backward in enumerate(backwards)
    ]
    states = [transpose(each, 0, 1) if each and layout else each for each in map(initial_state, (h, c))]
    lengths = None if lengths is None or lengths.fill == x.shape[layout] else lengths
    options = {"batch_first": bool(layout), "lengths": lengths}
    layer = _Layer(node, fitted(x, 2, w.shape[2]), hidden, options, clip, bool(input_forget), bool(linear_before_reset))
    sequence, *finals = layer.run(passes, states)
    if lengths and any(states):  # ONNX Runtime gives zeros for an empty row, and not its initial state
        finals = [along(lengths, 1, 3).pipe("gt", 0).pipe("where", final, 0) for final in finals]
    apart = reshape(sequence, (*sequence.shape[:2], count, hidden))
    return [apart, *(transpose(final, 0, 1) for final in finals)] if layout else [permute(apart, [0, 2, 1, 3]), *finals]


@dataclass(frozen=True)
class _Layer:
    node: Node
    x: Tensor
    hidden: int
    options: dict[str, Any]
    clip: float | None
    coupled: bool
    reset_last: bool

    def run(self, passes: Sequence[_Pass], states: Sequence[Tensor | None]) -> list[Tensor]:
        """The output sequence and the final states, as `lstm` gives them."""
        kind, first = self.node.kind, passes[0]
        if first.functions != passes[-1].functions:
            own = [self.run([each], [s and cut(s, 0, k, k + 1) for s in states]) for k, each in enumerate(passes)]
            return [cat(pair, 0 if k else 2) for k, pair in enumerate(zip(*own))]
        keywords = {"bidirectional": len(passes) == 2, "reverse": first.backward} | self.options
        keywords = {key: each for key, each in (keywords | dict(zip("hc", states))).items() if each}
        named = dict(zip(("_l0", "_l0_reverse"), passes))
        is_relu = kind == "RNN" and first.functions == ("relu({})",)
        plain = self.clip is None and not (first.peepholes or self.coupled) and (kind != "GRU" or self.reset_last)
        if not (plain and (is_relu or first.functions == cells.USUAL[kind])):
            return self._as_cell(named, keywords)
        weights: dict[str, dict[str, Tensor]] = {"weight": {}, "bias": {}}
        for end, each in named.items():
            for role, tensors in zip(weights, (each.weights, each.biases)):
                weights[role] |= {f"{role}_{part}{end}": tensor for part, tensor in zip(("ih", "hh"), tensors)}
        keywords |= {"nonlinearity": "relu"} if is_relu else {}
        return self.node.builder.layer(kind.lower(), self.node.title, weights, self.x, self.hidden, **keywords)

    def _as_cell(self, passes: dict[str, _Pass], keywords: dict[str, Any]) -> list[Tensor]:
        kind, x, first = self.node.kind, self.x, passes["_l0"]
        weights = {name + end: tensor for end, each in passes.items() for name, tensor in self._own(each).items()}
        variety = bool(first.peepholes), self.coupled, self.reset_last
        text = cells.definition(kind, first.functions, self.clip, x.dtype, *variety)
        step = Statement(f"{kind.lower()}_cell", (x, self.hidden), keywords, {"weight": weights}, self.node.title)
        state = TensorType(x.dtype, (len(passes), x.shape[0 if self.options["batch_first"] else 1], self.hidden))
        sequence = TensorType(x.dtype, (*x.shape[:2], len(passes) * self.hidden))
        return self.node.builder.scan(step, text, [sequence, *[state] * (1 + (kind == "LSTM"))])

    def _own(self, each: _Pass) -> dict[str, Tensor]:
        """In the order in which the cell uses them."""
        zeros = self.node.builder.full(each.weights[0].shape[:1], 0, self.x.dtype)
        products = dict(zip(("ih", "hh"), zip(each.weights, each.biases or [zeros] * 2)))
        if self.node.kind == "GRU" and not self.reset_last:
            pieces = (split(tensor, 0, [2 * self.hidden, self.hidden]) for tensor in products["hh"])
            products["hh"], products["hn"] = zip(*pieces)
        tensors = {f"{name}.{role}": t for name, pair in products.items() for role, t in zip(("weight", "bias"), pair)}
        return tensors | dict(zip(cells.PEEPHOLES, each.peepholes))
