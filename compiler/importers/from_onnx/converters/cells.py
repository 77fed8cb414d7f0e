"""The text of a cell, for the recurrent layers that ONNX has and PyTorch lacks."""

from collections.abc import Iterator, Sequence

from cgraph.compiler.importers.refusals import expect, refusal
from cgraph.compiler.ir.printing import literal
from cgraph.compiler.ir.types import DType

# The default activations of each kind of layer.
USUAL = {"LSTM": ("sigmoid({})", "tanh({})", "tanh({})"), "GRU": ("sigmoid({})", "tanh({})"), "RNN": ("tanh({})",)}
PEEPHOLES = ("peephole_i", "peephole_o", "peephole_f")

# Each with the defaults of the `alpha` and `beta` that it takes.
_ACTIVATIONS: dict[str, tuple[str, dict[str, float | None]]] = {
    **{name: (f"{name}(X)", {}) for name in ("relu", "tanh", "sigmoid", "softsign", "softplus")},
    "affine": ("({alpha} * (X) + {beta})", {"alpha": None, "beta": None}),
    "scaledtanh": ("({alpha} * tanh({beta} * (X)))", {"alpha": None, "beta": None}),
    "hardsigmoid": ("clamp({alpha} * (X) + {beta}, 0, 1)", {"alpha": 0.2, "beta": 0.5}),
    "leakyrelu": ("leaky_relu(X, {alpha})", {"alpha": 0.01}),
    "elu": ("elu(X, {alpha})", {"alpha": 1.0}),
    "thresholdedrelu": ("where(X > {alpha}, X, 0)", {"alpha": 1.0}),
}


def activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> Iterator[str]:
    """The text of each activation, with `{}` for its argument. Only one that takes an alpha or a beta uses one up."""
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise refusal(f"it has no activation `{name}`")
        template, defaults = _ACTIVATIONS[name.lower()]
        values = {key: next(given[key], default) for key, default in defaults.items()}
        expect(None not in values.values(), f"its activation `{name}` needs an alpha and a beta")
        text = template.format(**{key: literal(value) for key, value in values.items()})
        yield text.replace("X", "{}" if text.count("X") == 1 else "{0}")


def definition(
    kind: str,
    functions: Sequence[str],
    clip: float | None,
    dtype: DType,
    peepholes: bool,
    coupled: bool,
    reset_last: bool,
) -> str:
    """The text that follows a cell's name. The gates are in PyTorch's order.

    functions: the templates from `activations`.
    clip: bounds the input of each gate.
    coupled: whether an LSTM's forget gate is one minus its input gate, as with `input_forget`.
    reset_last: whether a GRU applies its reset gate after the product, as with `linear_before_reset`.
    """

    def gate(which: int, text: str) -> str:
        return functions[which].format(text if clip is None else f"clamp({text}, {literal(-clip)}, {literal(clip)})")

    def peeping(name: str) -> str:
        return gate(0, f"{name} + peephole_{name} * c" if peepholes else name)

    def product(source: str, gates: int, name: str) -> str:
        width = f"{gates} * hidden" if gates > 1 else "hidden"
        return f'linear({source}, {width}, name="{name}")'

    if kind == "RNN":
        lines = [f"h = {gate(0, product('x', 1, 'ih') + ' + ' + product('h', 1, 'hh'))}"]
    elif kind == "GRU":
        lines = [f"r, z, n = chunk({product('x', 3, 'ih')}, 3, dim=-1)"]
        if reset_last:
            lines += [f"hr, hz, hn = chunk({product('h', 3, 'hh')}, 3, dim=-1)", f"hn = {gate(0, 'r + hr')} * hn"]
        else:
            lines += [f"hr, hz = chunk({product('h', 2, 'hh')}, 2, dim=-1)"]
            lines += [f"hn = {product(gate(0, 'r + hr') + ' * h', 1, 'hn')}"]
        lines += [f"z = {gate(0, 'z + hz')}", f"h = (1 - z) * {gate(1, 'n + hn')} + z * h"]
    else:
        lines = ["state c: [hidden]", f"gates = {product('x', 4, 'ih')} + {product('h', 4, 'hh')}"]
        lines += ["i, f, g, o = chunk(gates, 4, dim=-1)"]
        lines += [f"weight {name}: {dtype}[hidden]" for name in PEEPHOLES if peepholes]
        lines += [f"i = {peeping('i')}", f"c = {'(1 - i)' if coupled else peeping('f')} * c + i * {gate(1, 'g')}"]
        lines += [f"h = {peeping('o')} * {functions[2].format('c')}"]
    return "\n  ".join(["(x, hidden: int) -> (h) {", "state h: [hidden]", *lines]) + "\n}"
