"""Times networks and sizes that the compiler's rules were not made on, in f16, untuned.

The peer is the better of eager and CUDA-graph PyTorch, channels-last with `cudnn.benchmark`.
"""

import torch
import torch.nn.functional as F
from measuring import EXAMPLES, captured, exit_if_wrong, milliseconds, prepared, print_card, print_ratios, print_table
from torch import nn
from twins import SUITE, error

import cgraph


class Events(nn.Module):
    source = """graph events(x: f32[N, 1, T, 64]) -> (y) {
      y = x |> for i in 0..3 { conv2d(96, 3, padding=1, name="cnn.{i}") |> relu |> max_pool2d([1, 4]) }
        |> rearrange("n c t f -> t n (c f)") |> gru(64, 2, bidirectional=true, name="rnn")
        |> linear(10, name="head") |> sigmoid
    }"""

    def __init__(self):
        super().__init__()
        self.cnn = nn.ModuleList(nn.Conv2d(96 if k else 1, 96, 3, padding=1) for k in range(3))
        self.rnn, self.head = nn.GRU(96, 64, 2, bidirectional=True), nn.Linear(128, 10)

    def forward(self, x):
        for conv in self.cnn:
            x = F.max_pool2d(conv(x).relu(), (1, 4))
        return self.head(self.rnn(x.permute(2, 0, 1, 3).flatten(2))[0]).sigmoid()


class Heartbeat(nn.Module):
    source = """graph heartbeat(x: f32[N, 12, T]) -> (y) {
      y = x |> for i in 0..3 { conv1d(32 * 2 ** i, 9, stride=2, padding=4, name="cnn.{i}") |> leaky_relu }
        |> rearrange("n c t -> t n c") |> lstm(200, bidirectional=true, name="rnn") |> linear(5, name="head")
    }"""

    def __init__(self):
        super().__init__()
        self.cnn = nn.ModuleList(nn.Conv1d(a, b, 9, 2, 4) for a, b in ((12, 32), (32, 64), (64, 128)))
        self.rnn, self.head = nn.LSTM(128, 200, bidirectional=True), nn.Linear(400, 5)

    def forward(self, x):
        for conv in self.cnn:
            x = F.leaky_relu(conv(x))
        return self.head(self.rnn(x.permute(2, 0, 1))[0])


class Separable(nn.Module):
    source = """graph separable(x: f32[N, 256, T]) -> (y) {
      y = x |> for i in 0..2 { conv1d(256, 11, padding=5, groups=256, name="deep.{i}")
          |> conv1d(256, 1, name="wide.{i}") |> gelu }
        |> rearrange("n c t -> t n c") |> gru(320, 3, name="rnn") |> linear(129, name="head") |> log_softmax(dim=-1)
    }"""

    def __init__(self):
        super().__init__()
        self.deep = nn.ModuleList(nn.Conv1d(256, 256, 11, padding=5, groups=256) for _ in range(2))
        self.wide = nn.ModuleList(nn.Conv1d(256, 256, 1) for _ in range(2))
        self.rnn, self.head = nn.GRU(256, 320, 3), nn.Linear(320, 129)

    def forward(self, x):
        for deep, wide in zip(self.deep, self.wide):
            x = F.gelu(wide(deep(x)))
        return self.head(self.rnn(x.permute(2, 0, 1))[0]).log_softmax(-1)


NETWORKS = {"events": Events, "heartbeat": Heartbeat, "separable": Separable} | {k: v[0] for k, v in SUITE.items()}
CASES = [
    *(("events", (batch, 1, 500, 64)) for batch in (1, 24)),
    *(("heartbeat", (batch, 12, 5000)) for batch in (1, 100)),
    *(("separable", (batch, 256, 300)) for batch in (2, 48)),
    ("keyword", (7, 80, 1001)),
    ("ocr", (12, 1, 32, 600)),
    ("basecall", (100, 1, 2500)),
    ("speech", (6, 1, 161, 431)),
    ("enhance", (5, 1, 250, 161)),
]


@torch.no_grad()
def measure(name, shape):
    twin, peer, laid_out = prepared(name, shape, "cuda", half=True, network=NETWORKS[name])
    source = getattr(twin, "source", None) or (EXAMPLES / f"{name}.cgraph").read_text()
    model = cgraph.compile_source(source, weights=twin.state_dict(), precision="f16", device="cuda")
    exact, x = twin.cuda().double(), laid_out.contiguous()
    runs = {"cgraph, ms": lambda: model(x), "PyTorch eager, ms": lambda: peer(laid_out)}
    row = {title: milliseconds(run, "cuda") for title, run in runs.items()}
    row["CUDA graph, ms"] = milliseconds(captured(peer, laid_out), "cuda")
    references = exact(x.double()), exact(torch.randn_like(x.double()))
    ours, *peers = row.values()
    errors = {"Error": error(model(x), *references), "Bound": 2 * error(peer(laid_out), *references)}
    return row | {"Ratio": min(peers) / ours} | errors


def main():
    print_card()
    rows = [measure(*case) for case in CASES]
    print_table(CASES, rows)
    print_ratios(rows)
    exit_if_wrong(CASES, rows)


if __name__ == "__main__":
    main()
