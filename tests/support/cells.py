"""Cells of many shapes, each with the same step written in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

import cgraph
from support.case_drawing import Case


@dataclass(frozen=True)
class Example:
    """`step` takes a function that applies a named linear layer, the other weights, the input and the states."""

    states: dict[str, str]
    body: str
    step: Callable
    resident: bool = True

    def source(self, name):
        declarations = "\n".join(f"state {state}: [{width}]" for state, width in self.states.items())
        return f"cell {name}(x, n: int) -> (y) {{\n{declarations}\n{self.body}\n}}\n"


def _ligru(linear, w, x, h):
    update, candidate = (linear("wx", x) + linear("wh", h)).chunk(2, -1)
    h = torch.lerp(F.softplus(candidate), h, update.sigmoid())
    return h, h


def _minimal(linear, w, x, h):
    f = linear("f", torch.cat([x, h], 1)).sigmoid()
    h = torch.lerp(h, linear("n", torch.cat([x, f * h], 1)).tanh(), f)
    return h, h


def _peephole(linear, w, x, h, c):
    i, f, g, o = (linear("wx", x) + linear("wh", h)).chunk(4, -1)
    c = (f + w("pf") * c).sigmoid() * c + (i + w("pi") * c).sigmoid() * g.tanh()
    h = (o + w("po") * c).sigmoid() * c.tanh()
    return h, h, c


def _independent(linear, w, x, c):
    f, u = linear("w", x).chunk(2, -1)
    c = torch.lerp(u, c, (f + w("v").tanh() * c).sigmoid())
    return c.tanh(), c


def _low_rank(linear, w, x, h):
    gate = (linear("gx", x) + linear("gh", h)).sigmoid()
    h = torch.lerp(h, (linear("wx", x) + linear("up", linear("down", h))).tanh(), gate)
    return h, h


def _oscillator(linear, w, x, y, z):
    z = z + 0.25 * ((linear("wy", y) + linear("wz", z) + linear("wx", x)).tanh() - y - 2 * z)
    return y + 0.25 * z, y + 0.25 * z, z


def _packed(linear, w, x, s):
    a, b = s.split([3, s.shape[1] - 3], 1)
    a, b = linear("a", torch.cat([b, x], 1)).tanh(), torch.where(b > 1e9, b, linear("b", a).tanh() / 2 + b / 2)
    return torch.cat([b, a * 2], 1), torch.cat([a, b], 1)


def _delay(linear, w, x, a, b):
    return b, linear("w", F.layer_norm(x, x.shape[1:], w("norm.weight"), w("norm.bias"))), a


def _normed(linear, w, x, h):
    total = linear("wx", x) + linear("wh", h)
    h = F.layer_norm(total, total.shape[1:], w("norm.weight"), w("norm.bias")).tanh()
    return h, h


def _norm_lstm(linear, w, x, h, c):
    def norm(name, value):
        return F.layer_norm(value, value.shape[1:], w(f"{name}.norm.weight"), w(f"{name}.norm.bias"))

    i, f, g, o = (norm("x", linear("wx", x)) + norm("h", linear("wh", h) + 3)).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    h = o.sigmoid() * norm("c", c).tanh()
    return h, h, c


def _folds(linear, w, x, h):
    u = linear("wx", x) + linear("wh", F.rms_norm(h + 1, h.shape[1:], w("norm.weight"), 1e-3))
    h = (u - torch.cat([u, h], 1).amax(1, keepdim=True) / 2).tanh() + u.softmax(1) - h.mean(1, keepdim=True) / 2
    return h, h


def _heads(linear, w, x, h, c):
    inputs = linear("wx", x).unflatten(1, (2, 2, -1))
    f, g = (inputs + torch.einsum("nhd,hkd->nhk", h.unflatten(1, (2, -1)), w("r")).unflatten(2, (2, -1))).unbind(2)
    c = torch.lerp(g.tanh(), c.unflatten(1, (2, -1)), (f + w("shift")).sigmoid()).flatten(1)
    return c.tanh(), c.tanh(), c


def _deep(linear, w, x, h):
    h = (linear("wx", x) + linear("down", linear("up", h).relu())).tanh()
    return linear("head", F.layer_norm(h + 2 * h * h, h.shape[1:], eps=0.1)) + x[:, :1], h


def _averages(linear, w, x, count, mean, h):
    z, u = linear("w", x).chunk(2, -1)
    mean, h = mean + (u - mean) / (count.abs() + 1), torch.lerp(h, u, z.sigmoid())
    return h - mean, count + 1, mean, h


def _attention(linear, w, x, h):
    keys = linear("keys", x).unflatten(1, (3, -1))
    scores = (keys @ linear("wh", h)[..., None] / 4).softmax(1)
    h = (F.conv1d(h[:, None], w("conv.weight"), w("conv.bias"), padding=1)[:, 0] / 2 + (scores * keys).sum(1)).tanh()
    return h, h


CELLS = {
    "ligru": Example(
        {"h": "n"},
        """update, candidate = chunk(linear(x, 2 * n, name="wx") + linear(h, 2 * n, bias=false, name="wh"), 2, dim=-1)
        h = sigmoid(update) * h + (1 - sigmoid(update)) * softplus(candidate)
        y = h""",
        _ligru,
    ),
    "minimal": Example(
        {"h": "n"},
        """f = cat([x, h], -1) |> linear(n, name="f") |> sigmoid
        h = (1 - f) * h + f * tanh(linear(cat([x, f * h], -1), n, name="n"))
        y = h""",
        _minimal,
    ),
    "peephole": Example(
        {"h": "n", "c": "n"},
        """weight pi: f32[n] weight pf: f32[n] weight po: f32[n]
        i, f, g, o = chunk(linear(x, 4 * n, name="wx") + linear(h, 4 * n, name="wh"), 4, dim=-1)
        c = sigmoid(f + pf * c) * c + sigmoid(i + pi * c) * tanh(g)
        h = sigmoid(o + po * c) * tanh(c)
        y = h""",
        _peephole,
    ),
    "independent": Example(
        {"c": "n"},
        """weight v: f32[n]
        f, u = chunk(linear(x, 2 * n, name="w"), 2, dim=-1)
        c = u + sigmoid(f + tanh(v) * c) * (c - u)
        y = tanh(c)""",
        _independent,
    ),
    "low_rank": Example(
        {"h": "n"},
        """gate = sigmoid(linear(x, 1, name="gx") + linear(h, 1, name="gh"))
        h = h + gate * (tanh(linear(x, n, name="wx") + (h |> linear(5, name="down") |> linear(n, name="up"))) - h)
        y = h""",
        _low_rank,
    ),
    "oscillator": Example(
        {"y": "n", "z": "n"},
        """z = z + (tanh(linear(y, n, name="wy") + linear(z, n, name="wz") + linear(x, n, name="wx")) - y - 2 * z) / 4
        y = y + z / 4""",
        _oscillator,
    ),
    "packed": Example(
        {"s": "n + 3"},
        """a, b = split(s, [3, n], dim=1)
        new = tanh(linear(cat([b, x], 1), 3, name="a"))
        b = where(b > 1e9, b, tanh(linear(a, n, name="b")) / 2 + b / 2)
        s = cat([new, b], 1)
        y = cat([b, new * 2], 1)""",
        _packed,
    ),
    "delay": Example(
        {"a": "n", "b": "n"}, 'y = b  b = a  a = x |> layer_norm(name="norm") |> linear(n, name="w")', _delay
    ),
    "normed": Example(
        {"h": "n"},
        'h = linear(x, n, name="wx") + linear(h, n, name="wh") |> layer_norm(name="norm") |> tanh  y = h',
        _normed,
    ),
    "norm_lstm": Example(
        {"h": "n", "c": "n"},
        """inputs = x |> linear(4 * n, name="wx") |> layer_norm(name="x.norm")
        i, f, g, o = chunk(inputs + layer_norm(linear(h, 4 * n, name="wh") + 3, name="h.norm"), 4, dim=-1)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(layer_norm(c, name="c.norm"))
        y = h""",
        _norm_lstm,
    ),
    "folds": Example(
        {"h": "n"},
        """u = linear(x, n, name="wx") + linear(rms_norm(h + 1, eps=1e-3, name="norm"), n, name="wh")
        h = tanh(u - amax(cat([u, h], 1), 1, keepdim=true) / 2) + softmax(u, 1) - mean(h, 1, keepdim=true) / 2
        y = h""",
        _folds,
    ),
    "heads": Example(
        {"h": "2 * n", "c": "2 * n"},
        """weight r: f32[2, 2 * n, n]  weight shift: f32[2, 1]
        mixed = einsum("nhd,hkd->nhk", [rearrange(h, "b (h d) -> b h d", h=2), r])
        f, g = chunk(rearrange(linear(x, 4 * n, name="wx"), "b (h k) -> b h k", h=2) + mixed, 2, dim=-1)
        c = tanh(g) + sigmoid(f + shift) * (rearrange(c, "b (h d) -> b h d", h=2) - tanh(g)) |> reshape([-1, 2 * n])
        h = tanh(c)
        y = h""",
        _heads,
    ),
    "deep": Example(
        {"h": "n"},
        """h = tanh(linear(x, n, name="wx") + (h |> linear(2 * n + 3, name="up") |> relu |> linear(n, name="down")))
        y = linear(layer_norm(h + 2 * h * h, eps=0.1, affine=false), n, name="head") + slice(x, dim=1, stop=1)""",
        _deep,
    ),
    "averages": Example(
        {"count": "1", "mean": "n", "h": "n"},
        """z, u = chunk(linear(x, 2 * n, name="w"), 2, dim=-1)
        mean = mean + (u - mean) / (abs(count) + 1)
        count = count + 1
        h = (1 - sigmoid(z)) * h + sigmoid(z) * u
        y = h - mean""",
        _averages,
    ),
    "attention": Example(
        {"h": "n"},
        """keys = rearrange(linear(x, 3 * n, name="keys"), "b (s n) -> b s n", s=3)
        scores = softmax(matmul(keys, unsqueeze(linear(h, n, name="wh"), 2)) / 4, 1)
        h = tanh(squeeze(conv1d(unsqueeze(h, 1), 1, 3, padding=1, name="conv"), 1) / 2 + sum(scores * keys, 1))
        y = h""",
        _attention,
        resident=False,
    ),
}
RESIDENT_CELLS = [name for name, example in CELLS.items() if example.resident]


@dataclass(frozen=True)
class Layer:
    """A call of one of `CELLS`, or of a built-in layer, that gives every result."""

    name: str
    hidden: int
    layers: int = 1
    bidirectional: bool = False
    reverse: bool = False
    batch_first: bool = False
    initial: bool = False
    features: int = 12
    more: str = ""
    lengths: bool = False

    @property
    def states(self):
        if self.name in CELLS:
            return {state: eval(width, {"n": self.hidden}) for state, width in CELLS[self.name].states.items()}
        projection = int(self.more.partition("proj_size=")[2].partition(",")[0] or self.hidden)
        return {"h": projection, "c": self.hidden} if self.name == "lstm" else {"h": self.hidden}

    @property
    def passes(self):
        return self.layers * (1 + self.bidirectional)

    @property
    def source(self):
        given = self.states if self.initial else {}
        inputs = [f"x: f32[{'N, T' if self.batch_first else 'T, N'}, {self.features}]"]
        inputs += [f"{state}0: f32[{self.passes}, N, {width}]" for state, width in given.items()]
        inputs += ["lengths: i32[N]"] * self.lengths
        results = ", ".join(["out", *(f"{state}1" for state in self.states)])
        x = f"with_lengths(x, lengths, {self.batch_first:d})" if self.lengths else "x"
        call = self.call(x, [f"{state}0" for state in given], "rnn")
        definition = CELLS[self.name].source(self.name) if self.name in CELLS else ""
        return f"{definition}graph g({', '.join(inputs)}) -> ({results}) {{ {results} = {call} }}"

    def call(self, x, initial, name):
        options = [f"{flag}=true" for flag in ("bidirectional", "reverse", "batch_first") if getattr(self, flag)]
        options += [*map("{}={}".format, self.states, initial), f'name="{name}"', self.more]
        return f"{self.name}({x}, {self.hidden}, {self.layers}, {', '.join(options)})"

    def case(self, shape):
        """For one of `CELLS`, on an input of this shape."""
        weights, batch = _in_pytorch(self.compile()), shape[not self.batch_first]
        shapes = [shape, *([self.passes, batch, width] for width in self.states.values() if self.initial)]
        call, reference = self.call("a", "bcd"[: len(shapes) - 1], "l"), partial(self._forward, weights)
        definition = CELLS[self.name].source(self.name)
        return Case(call, shapes, reference, 1 + len(self.states), weights=weights, definitions=definition)

    def compile(self, **options):
        """With weights that every precision holds exactly, and that make the output depend on the input."""
        rng, weights = np.random.default_rng(0), {}
        for name, array in cgraph.compile_source(self.source, seed=0, device="cpu").weights.items():
            scale = 0.7 * array.shape[-1] ** -0.5 if array.ndim >= 2 else 0.3
            weights[name] = _exact(rng.standard_normal(array.shape) * scale + ("norm.weight" in name))
        return cgraph.compile_source(self.source, weights=weights, **{"device": "cpu"} | options)

    def inputs(self, steps, batch):
        rng = np.random.default_rng(1)
        shapes = [(batch, steps, self.features) if self.batch_first else (steps, batch, self.features)]
        shapes += [(self.passes, batch, width) for width in self.states.values() if self.initial]
        return [_exact(rng.standard_normal(shape)) for shape in shapes]

    def expected(self, model, inputs):
        """In float64: by PyTorch, or for a built-in layer by the NumPy back end, which is tested against PyTorch."""
        if self.name not in CELLS:
            return cgraph.compile_source(self.source, weights=model.weights, device="cpu", precision="f64")(*inputs)
        results = self._forward(_in_pytorch(model), *(torch.from_numpy(array).double() for array in inputs))
        return [tensor.numpy() for tensor in results]

    def _forward(self, weights, x, *initial):
        x, finals = x.transpose(0, 1) if self.batch_first else x, []
        initial = initial or [x.new_zeros(self.passes, x.shape[1], width) for width in self.states.values()]
        for layer in range(self.layers):
            outputs = []
            for suffix in [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]:
                flips = [0] * (self.reverse or suffix.endswith("reverse"))
                own = {name.removesuffix(suffix): w for name, w in weights.items() if name.endswith(suffix)}
                output, states = self._pass(own, x.flip(flips), [state[len(finals)] for state in initial])
                outputs.append(output.flip(flips))
                finals.append(states)
            x = torch.cat(outputs, 2)
        return x.transpose(0, 1) if self.batch_first else x, *map(torch.stack, zip(*finals))

    def _pass(self, weights, sequence, states):
        def linear(name, x):
            return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

        outputs = []
        for x in sequence:
            output, *states = CELLS[self.name].step(linear, weights.__getitem__, x, *states)
            outputs.append(output)
        return torch.stack(outputs), states


def _in_pytorch(model):
    return {name.removeprefix("rnn."): torch.from_numpy(each.astype(float)) for name, each in model.weights.items()}


def _exact(array):
    return torch.from_numpy(array).bfloat16().half().float().numpy()
