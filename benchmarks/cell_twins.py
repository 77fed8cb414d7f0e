"""The cells of `cells/` as people write them in PyTorch: a `step`, and a Python loop that calls it.

Each takes its sequence with time first. The input's product is taken before the loop, where that is easily written.
"""

import torch
import torch.nn.functional as F
from torch import nn


class NormLstm(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.wx, self.wh = (nn.Linear(hidden, 4 * hidden, bias=False) for _ in range(2))
        self.norm_x, self.norm_h, self.norm_c = (nn.LayerNorm(k * hidden) for k in (4, 4, 1))

    def step(self, inputs, h, c):
        i, f, g, o = (inputs + self.norm_h(self.wh(h))).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * self.norm_c(c).tanh(), c

    def forward(self, x):
        h, c, outputs = torch.zeros_like(x[0]), torch.zeros_like(x[0]), []
        for inputs in self.norm_x(self.wx(x)):
            h, c = self.step(inputs, h, c)
            outputs.append(h)
        return torch.stack(outputs)


class Slstm(nn.Module):
    def __init__(self, hidden, heads=4):
        super().__init__()
        self.wx = nn.Linear(hidden, 4 * hidden)
        self.r_hh = nn.Parameter(torch.zeros(heads, 4 * hidden // heads, hidden // heads))

    def step(self, inputs, h, c, n, m):
        i, f, z, o = (inputs + torch.einsum("nhd,hkd->nhk", h, self.r_hh)).chunk(4, -1)
        kept = m + F.logsigmoid(f)
        m = torch.maximum(i, kept)
        i, f = (i - m).exp(), (kept - m).exp()
        c, n = f * c + i * z.tanh(), f * n + i
        return o.sigmoid() * c / n, c, n, m

    def forward(self, x):
        heads, _, width = self.r_hh.shape
        inputs, outputs = self.wx(x).unflatten(2, (heads, -1)), []
        states = [x.new_zeros(x.size(1), heads, width) for _ in range(4)]
        for t in range(x.size(0)):
            states = self.step(inputs[t], *states)
            outputs.append(states[0])
        return torch.stack(outputs).flatten(2)


class MinGru(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.wx = nn.Linear(hidden, 2 * hidden)

    def step(self, inputs, h):
        z, new = inputs.chunk(2, -1)
        return (1 - z.sigmoid()) * h + z.sigmoid() * new

    def forward(self, x):
        h, outputs = torch.zeros_like(x[0]), []
        for inputs in self.wx(x).unbind(0):
            h = self.step(inputs, h)
            outputs.append(h)
        return torch.stack(outputs)


class ConvGru(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gates = nn.Conv2d(2 * channels, 2 * channels, 3, padding=1)
        self.new = nn.Conv2d(2 * channels, channels, 3, padding=1)

    def step(self, x, h):
        r, z = self.gates(torch.cat([x, h], 1)).sigmoid().chunk(2, 1)
        return (1 - z) * h + z * self.new(torch.cat([x, r * h], 1)).tanh()

    def forward(self, x):
        h, outputs = torch.zeros_like(x[0]), []
        for t in range(len(x)):
            h = self.step(x[t], h)
            outputs.append(h)
        return torch.stack(outputs)


class Decoder(nn.Module):
    def __init__(self, hidden, tokens=1000, steps=200):
        super().__init__()
        self.embed, self.head = nn.Embedding(tokens, hidden), nn.Linear(hidden, tokens)
        self.gru, self.steps = nn.GRUCell(hidden, hidden), steps

    def step(self, token, h):
        h = self.gru(self.embed(token), h)
        return self.head(h).argmax(-1), h

    def forward(self, h):
        token, tokens = h.new_zeros(h.size(0), dtype=torch.long), []
        for _ in range(self.steps):
            token, h = self.step(token, h)
            tokens.append(token)
        return torch.stack(tokens)

    def scores(self, h, tokens):
        """The scores at each step, had it chosen these `tokens`."""
        states = []
        for token in (torch.zeros_like(tokens[0]), *tokens[:-1]):
            states.append(h := self.gru(self.embed(token), h))
        return self.head(torch.stack(states))


TWINS = {"norm_lstm": NormLstm, "slstm": Slstm, "min_gru": MinGru, "conv_gru": ConvGru, "decoder": Decoder}
