"""Programs whose cells are more than vectors in and out, each with the same loop written in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from support.random_networks import lively


@dataclass(frozen=True)
class Program:
    """`loop` takes the weights and then the inputs. Unless it is a decoder, all have time and then the batch first."""

    source: str
    loop: Callable
    path: str
    sizes: tuple = ()

    def compile(self, **options):
        return lively(self.source, **options)

    def inputs(self, steps, batch, seed=0):
        rng, dims, arrays = np.random.default_rng(seed), {"T": steps, "N": batch, **dict(self.sizes)}, []
        for type in self.compile().inputs.values():
            shape = [dims.get(str(size), size) for size in type.shape]
            floats = np.round(rng.standard_normal(shape) * 32) / 32
            arrays.append(floats if type.dtype.is_float else rng.integers(7, size=shape))
        return arrays

    def expected(self, inputs):
        weights = {
            n.split(".", 1)[1].removesuffix("_l0"): torch.tensor(w)
            for n, w in self.compile(precision="f64").weights.items()
        }
        return [each.numpy() for each in self.loop(weights, *map(torch.from_numpy, inputs))]


def _layer(w, name, x, function=F.linear, **options):
    return function(x, w[f"{name}.weight"], w.get(f"{name}.bias"), **options)


def _conv_gru(w, x):
    h, outputs = x.new_zeros(x.shape[1], 8, *x.shape[3:]), []
    for frame in x:
        r, z = _layer(w, "gates", torch.cat([frame, h], 1), F.conv2d, padding=1).sigmoid().chunk(2, 1)
        new = _layer(w, "new", torch.cat([frame, r * h], 1), F.conv2d, padding=1)
        new = F.batch_norm(new, w["norm.running_mean"], w["norm.running_var"], w["norm.weight"], w["norm.bias"])
        outputs.append(h := torch.lerp(h, new.tanh(), z))
    return torch.stack(outputs), F.avg_pool2d(torch.cat(outputs), 2).unflatten(0, x.shape[:2]), h[None]


def _gru(w, x, h):
    (r, z, n), (hr, hz, hn) = _layer(w, "wx", x).chunk(3, 1), _layer(w, "wh", h).chunk(3, 1)
    return torch.lerp((n + (r + hr).sigmoid() * hn).tanh(), h, (z + hz).sigmoid())


def _decoder(w, h, token):
    h, token, outputs = h[0], token[0], []
    for _ in range(6):
        h = _gru(w, w["embed.weight"][token].relu(), h)
        token = (scores := _layer(w, "head", h)).argmax(1)
        outputs.append((token, scores))
    return *map(torch.stack, zip(*outputs)), h[None], token[None]


def _reader(w, tokens):
    h, count, outputs = torch.zeros(tokens.shape[1], 16, dtype=torch.double), torch.zeros_like(tokens[0]), []
    for token in tokens:
        h, count = _gru(w, w["embed.weight"][token], h), count + (token > 2)
        outputs.append((h * w["gain"][count % 3][:, None], count))
    return *map(torch.stack, zip(*outputs)), h[None], count[None]


def _memory(w, x):
    memory, outputs = x.new_zeros(x.shape[1], 3, 3), []
    for frame in x:
        q, k, v = _layer(w, "w", frame).chunk(3, 1)
        memory = 0.75 * memory + k[:, :, None] * v[:, None]
        outputs.append(torch.einsum("nk,nkv->nv", q, memory))
    return torch.stack(outputs), memory[None]


def _nested(w, x):
    h, outputs = torch.zeros_like(x[0]), []
    for frame in x:
        total, rows = torch.zeros_like(frame[:, 0]), []
        for row in (frame + h).unbind(1):
            rows.append(total := (row + F.linear(total, w["inner.wh.weight_l0"], w["inner.wh.bias_l0"])).tanh())
        outputs.append(h := torch.stack(rows, 1) / 2)
    return torch.stack(outputs), h[None]


def _running(w, x):
    mean, h, outputs = torch.zeros_like(x[0]), torch.zeros_like(x[0]), []
    for count, frame in enumerate(x, 1):
        z, u = _layer(w, "w", frame).chunk(2, 1)
        mean, h = mean + (frame - mean) / count, torch.lerp(h, u, z.sigmoid())
        outputs.append((h, frame - mean))
    return *map(torch.stack, zip(*outputs)), torch.full_like(x[:1, :, :1], len(x)), mean[None], h[None]


TANH = 'cell c(x) -> (h) { state h: [16]  h = cat([x, h], -1) |> linear(16, name="wh") |> tanh }\n'
ODD = """cell c(x) -> (h) {{ weight w: f32[4, 4]  weight b: f32[3, 1, 4]  {} }}
graph g(x: f32[T, N, 4]) -> (y) {{ y = c(x) }}"""
GRU = """block gated(x, h) -> (h) {
  r, z, n = chunk(linear(x, 3 * size(h, 1), name="wx"), 3, dim=-1)
  hr, hz, hn = chunk(linear(h, 3 * size(h, 1), name="wh"), 3, dim=-1)
  n = tanh(n + sigmoid(r + hr) * hn)
  h = n + sigmoid(z + hz) * (h - n)
}
"""
PROGRAMS = {
    "conv_gru": Program(
        """cell c(x) -> (h, small) {
          state h: [8, size(x, 2), size(x, 3)]
          r, z = chunk(cat([x, h], 1) |> conv2d(16, 3, padding=1, name="gates") |> sigmoid, 2, dim=1)
          new = cat([x, r * h], 1) |> conv2d(8, 3, padding=1, name="new") |> batch_norm(name="norm") |> tanh
          h = (1 - z) * h + z * new
          small = avg_pool2d(h, 2)
        }
        graph g(x: f32[T, N, 3, H, 6]) -> (y, small, h) { y, small, h = c(x) }""",
        _conv_gru,
        "kernels for each step",
        (("H", 5),),
    ),
    "decoder": Program(
        GRU
        + """cell c() -> (token, scores) {
          state h: [32]  state token: i64[]
          h = gated(embedding(token, 70, 12, name="embed") |> relu, h)
          scores = linear(h, 70, name="head")
          token = argmax(scores, -1)
        }
        graph g(h: f32[1, N, 32], first: i64[1, N]) -> (tokens, scores, hn, last) {
          tokens, scores, hn, last = c(steps=6, h=h, token=first)
        }""",
        _decoder,
        "resident kernel",
    ),
    "reader": Program(
        GRU
        + """cell c(token) -> (y, count) {
          state h: [16]  state count: i64[]
          weight gain: f32[3]
          h = gated(embedding(token, 7, 4, name="embed"), h)
          count = count + cast(token > 2, i64)
          y = h * unsqueeze(index_select(gain, 0, count % 3), 1)
        }
        graph g(tokens: i64[T, N]) -> (y, counts, h, count) { y, counts, h, count = c(tokens) }""",
        _reader,
        "kernels for each step",
    ),
    "memory": Program(
        """cell c(x) -> (y) {
          state memory: [3, 3]
          q, k, v = chunk(linear(x, 9, name="w"), 3, dim=-1)
          memory = 0.75 * memory + unsqueeze(k, 2) * unsqueeze(v, 1)
          y = einsum("nk,nkv->nv", [q, memory])
        }
        graph g(x: f32[T, N, 4]) -> (y, memory) { y, memory = c(x) }""",
        _memory,
        "parallel scan",
    ),
    "nested": Program(
        """cell inner(x) -> (h) { state h: [4]  h = tanh(x + linear(h, 4, name="wh")) }
        cell c(x) -> (h) { state h: [3, 4]  h = inner(x + h, batch_first=true, name="inner") / 2 }
        graph g(x: f32[T, N, 3, 4]) -> (y, h) { y, h = c(x) }""",
        _nested,
        "kernels for each step",
    ),
    "running": Program(
        """cell c(x) -> (h, centred) {
          state count: [1]  state mean: [8]  state h: [8]
          z, u = chunk(linear(x, 16, name="w"), 2, dim=-1)
          count = count + 1
          mean = mean + (x - mean) / count
          h = h + sigmoid(z) * (u - h)
          centred = x - mean
        }
        graph g(x: f32[T, N, 8]) -> (y, centred, count, mean, h) { y, centred, count, mean, h = c(x) }""",
        _running,
        "resident kernel",
    ),
}
