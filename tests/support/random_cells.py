"""Random cells, each with a reference that has no loop to optimise: its step as a graph, called once for each step."""

import random
from dataclasses import dataclass

import numpy as np

import cgraph
from support.random_networks import lively

_BY_HEADS = """block by_heads(x, times: int) -> (y) {
  weight r_hh: f32[2, times * size(x, 1) // 2, size(x, 1) // 2]
  y = einsum("nhd,hkd->nhk", [rearrange(x, "n (h d) -> n h d", h=2), r_hh]) |> rearrange("n h k -> n (h k)")
}
"""


@dataclass(frozen=True)
class RandomCell:
    """`block` takes the input and the states, and gives `results` tensors and then the next states."""

    block: str
    features: int
    states: tuple
    results: int
    reverse: bool
    has_lengths: bool

    @property
    def _names(self):
        return [f"s{k}" for k in range(len(self.states))], [f"y{k}" for k in range(self.results)]

    @property
    def source(self):
        states, results = self._names
        declared = " ".join(f"state {name}: [{width}]" for name, width in zip(states, self.states))
        inputs = ", ".join(f"{name}: f32[1, N, {width}]" for name, width in zip(states, self.states))
        options = ", ".join([*(f"{name}={name}" for name in states), f"reverse={self.reverse}"])
        every, lengths = ", ".join([*results, *states]), ", lengths=n" * self.has_lengths
        return f"""{self.block}
        cell c(x) -> ({", ".join(results)}) {{ {declared}  {every} = step(x, {", ".join(states)}, name="s") }}
        graph g(x: f32[T, N, {self.features}], n: i32[N], {inputs}) -> ({every}) {{
          {every} = c(x, {options}{lengths}, name="c")
        }}"""

    def inputs(self, steps, batch):
        rng = np.random.default_rng(0)
        shapes = [(steps, batch, self.features), *((1, batch, width) for width in self.states)]
        x, *states = (np.round(rng.standard_normal(shape) * 32).astype(np.float32) / 32 for shape in shapes)
        lengths = rng.integers(steps + 1, size=batch) if self.has_lengths else np.full(batch, steps)
        return [x, lengths.astype(np.int32), *states]

    def expected(self, inputs):
        (names, results), (x, lengths, *states) = self._names, inputs
        typed = ", ".join(f"{name}: f32[N, {width}]" for name, width in zip(names, self.states))
        every = ", ".join([*results, *names])
        source = f"""{self.block} graph g(x: f32[N, {self.features}], {typed}) -> ({every}) {{
          {every} = step(x, {", ".join(names)}, name="s")
        }}"""
        weights = {name[2:].removesuffix("_l0"): each for name, each in lively(self.source).weights.items()}
        step = cgraph.compile_source(source, weights=weights, precision="f64", device="cpu")
        states, outputs = [each[0] for each in states], [None] * len(x)
        for t in range(len(x))[:: -1 if self.reverse else 1]:
            found, is_real = step(x[t], *states), (t < lengths)[:, None]
            outputs[t] = [np.where(is_real, each, 0) for each in found[: self.results]]
            states = [np.where(is_real, new, old) for new, old in zip(found[self.results :], states)]
        return [*map(np.stack, zip(*outputs)), *(each[None] for each in states)]


class _Body(random.Random):
    """Draws statements. Every value is `[N, width]`, and of the order of 1."""

    def begin(self, widths):
        self.widths, self.lines = dict(widths), []

    def value(self):
        return self.choice([*self.widths, *[*self.widths][-2:] * 3])

    def fitted(self, width):
        """An expression of this width."""
        if alike := [name for name, own in self.widths.items() if own == width and self.random() < 0.7]:
            return self.choice(alike[-3:])
        return f"linear({self.value()}, {width})"

    def add(self, expression, width):
        self.lines.append(f"{(name := f'v{len(self.lines)}')} = {expression}")
        self.widths[name] = width

    def statement(self, usual):
        n = self.widths[a := self.value()]
        b, other, cut = self.fitted(n), self.value(), self.randrange(n)
        wide, fold, times = self.choice([*usual, *usual, 1, 5]), self.choice(["mean", "amax"]), self.choice([1, 2])
        choices = [
            *[(f"linear({a}, {wide})", wide)] * 3,
            (f"tanh({a} + {b})", n),
            (f"sigmoid({a}) * {b}", n),
            (f"{b} + sigmoid({a}) * ({a} - {b})", n),
            (f"{a} * sigmoid({self.fitted(1)})", n),
            (f"layer_norm({a} + 2, eps=0.5)", n),
            (f"rms_norm({a}, eps=0.5)", n),
            (f"softmax({a}, 1) + {b} / 2", n),
            (f"{a} - {fold}({other}, 1, keepdim=true)", n),
            (f"{fold}({a} * {b}, 1, keepdim=true) / 2", 1),
            (f"cat([{a}, {other}], 1) |> linear({wide})", wide),
            (f"cat([{a}, {other}], 1)", n + self.widths[other]),
            (f"slice({a}, 1, {cut})", n - cut),
        ]
        choices += [(f'by_heads({a}, {times}, name="heads{len(self.lines)}")', times * n)] * 2 * (n % 2 == 0)
        if self.random() < 0.2:  # these rule out a resident kernel
            choices += [(f"flip({a}, 1)", n), (f"cumsum({a}, 1) / {n}", n)]
        self.add(*self.choice(choices))


def random_cell(seed):
    d = _Body(seed)
    usual = [d.choice([3, 8, 20, 64, 64, 128]), d.choice([6, 16, 64])]
    states, features = [d.choice(usual) for _ in range(d.randint(1, 3))], d.choice([*usual, 7])
    d.begin({"x": features} | {f"s{k}": width for k, width in enumerate(states)})
    is_linear = d.random() < 0.2
    if is_linear:
        states = states[:1] * len(states)
        d.begin({"x": features})
    for _ in range(d.randint(1, 5)):
        d.statement(usual)
    for k, width in enumerate(states):
        gate, new = d.fitted(width), d.fitted(width)
        d.add(f"sigmoid({gate}) * s{k} + tanh({new})" if is_linear or d.random() < 0.6 else f"tanh({new})", width)
        d.lines.append(f"n{k} = {[*d.widths][-1]}")
    for _ in range(d.randint(0, 2)):
        d.statement(usual)
    results = [d.value() for _ in range(d.choice([1, 1, 2]))]
    gives = ", ".join([*(f"y{k}" for k in range(len(results))), *(f"n{k}" for k in range(len(states)))])
    lines = "\n  ".join([*d.lines, *(f"y{k} = {name}" for k, name in enumerate(results))])
    block = f"block step(x, {', '.join(f's{k}' for k in range(len(states)))}) -> ({gives}) {{\n  {lines}\n}}"
    return RandomCell(_BY_HEADS + block, features, tuple(states), len(results), d.random() < 0.3, d.random() < 0.4)
