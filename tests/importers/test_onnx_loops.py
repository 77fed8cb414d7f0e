"""ONNX's `Loop` and `Scan`, and the packed sequences of PyTorch's exporter, against ONNX Runtime."""

import numpy as np
import pytest
import torch
from support import normal, several
from support.onnx_models import assert_same, by_runtime, exported, imported, parsed
from support.random_scans import random_scan
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import cgraph

SIZES = [(7, 3), (1, 1), (12, 2)]


def check(original, device, make, cells=1, sizes=SIZES):
    model = imported(original, device=device)
    by_default = imported(original, precision=None)  # in strict f32, nothing is resident
    assert by_default.dump("kernels").count("  1. resident kernel") == cells, model.source
    for inputs in (make(*each) for each in sizes):
        assert_same(model(*inputs), by_runtime(original, *inputs), 5e-5, model.source)
    return model


# As tf2onnx writes Keras's layers: the weights are carried, and the condition compares counters as floats.
KERAS = """g (float[N, T, 4] x, bool[N, T] mask) => (float[A, B, C] y, float[D, E] last, int32 steps) {
    by_time = Transpose<perm = [1, 0, 2]>(x)
    turned = Transpose(mask)
    masks = Unsqueeze(turned, two)
    shape = Shape(x)
    length = Gather(shape, one)
    real = Cast<to = 1>(length)
    go = Less(zero, real)
    batch = Shape<end = 1>(x)
    size = Concat<axis = 0>(batch, five)
    h0 = Expand(zero, size)
    steps, last, c1, w1, y = Loop(length, go, start, h0, h0, w) <body = b
        (int64 i, bool on, int32 t, float[N, 5] h, float[N, 5] c, float[9, 20] k)
        => (bool more, int32 t2, float[N, 5] h2, float[N, 5] c2, float[9, 20] k, float[N, 5] out) {
        frame = Gather(by_time, t)
        both = Concat<axis = 1>(frame, h)
        product = MatMul(both, k)
        z = Add(product, bias)
        zi, zf, zg, zo = Split<axis = -1>(z)
        gi = HardSigmoid(zi) gf = Sigmoid(zf) gg = Tanh(zg) go2 = Sigmoid(zo)
        kept = Mul(gf, c) new = Mul(gi, gg) cell = Add(kept, new)
        squashed = Tanh(cell) hidden = Mul(go2, squashed)
        column = Gather(masks, t)
        wide = Tile(column, repeats)
        h2 = Where(wide, hidden, h)
        c2 = Where(wide, cell, c)
        out = Identity(h2)
        t2 = Add(t, step)
        f = Cast<to = 1>(i) f2 = Cast<to = 1>(t2)
        l = Less(f, real) l2 = Less(f2, real)
        more = And(l, l2)
    }>
}"""


def keras():
    constants = {"two": [2], "one": 1, "zero": np.float32(0), "five": [5], "repeats": [1, 5], "bias": normal(20)}
    return parsed(KERAS, **constants, w=normal(9, 20) / 2, start=np.int32(0), step=np.int32(1))


def test_a_masked_lstm_from_keras_is_a_resident_cell(device, tmp_path):
    def make(steps, batch):
        return normal(batch, steps, 4), normal(batch, steps, seed=1) < 0.5

    model = check(keras(), device, make)
    assert str(model.outputs["y"]) == "f32[T, N, 5]" and "sym_constrain" not in model.source
    assert_same(imported(keras(), device=device, precision="f16")(*make(9, 2)), model(*make(9, 2)), 1e-2)
    model.save(tmp_path / "saved.safetensors")
    assert_same(cgraph.load(tmp_path / "saved.safetensors", device=device)(*make(9, 2)), model(*make(9, 2)))


def test_an_imported_loop_streams_and_takes_lengths(device):
    original = exported(torch.jit.script(Cells()), [torch.ones(5, 2, 4)], [{0: "T", 1: "N"}])
    model, x = imported(original, device=device), normal(9, 2, 4)
    stream = model.stream("T")
    assert_same(np.concatenate([*map(stream.push, np.split(x, 3)), stream.flush()]), by_runtime(original, x))
    assert_same(model.with_lengths("T")(x, [9, 4])[0][:4, 1:], by_runtime(original, x[:4, 1:]))


SCAN = """g (float[N, T, 4] x, float[T, B, 5] z, float[C, 5] h0, float[5, 5] r) => (float[D, 5] h, float[E, F, G] y,
        float[H, I, J] before, int64[K, L] best) {{
    h, y, before, best = Scan(h0, x, z) <num_scan_inputs = 2, scan_input_axes = [1, 0], {}, body = b
        (float[N, 5] s, float[N, 4] a, float[N, 5] b) => (float[N, 5] t, float[N, 5] p, float[N, 5] q, int64[N] m) {{
        u = MatMul(a, w) v = MatMul(s, r) e = Softmax(b) f = Sum(u, v, e)
        t = Tanh(f)
        p = LogSoftmax(f)
        q = Identity(s)
        m = ArgMax<axis = 1, keepdims = 0>(t)
    }}>
}}"""


@pytest.mark.parametrize(
    "options",
    [
        "scan_input_directions = [0, 0]",
        "scan_input_directions = [1, 1], scan_output_directions = [1, 1, 0]",
        "scan_input_directions = [0, 1], scan_output_axes = [1, -1, 0]",
    ],
)
def test_scan_in_any_direction_and_along_any_axis(options, device):
    def make(steps, batch):
        return normal(batch, steps, 4), normal(steps, batch, 5, seed=1), normal(batch, 5, seed=2), normal(5, 5) / 2

    check(parsed(SCAN.format(options), w=normal(4, 5)), device, make)


class Scripted(nn.Module):
    """The ways in which people write a loop over time. `x` is `[T, N, 4]`."""

    def __init__(self):
        super().__init__()
        self.gru, self.lstm, self.back = nn.GRU(4, 5, 2), nn.LSTMCell(4, 5), nn.Linear(9, 5)
        self.head, self.conv, self.table = nn.Linear(5, 2), nn.Conv1d(2, 2, 1), nn.Embedding(4, 4)

    def step(self, frame, h):
        return torch.tanh(self.back(torch.cat([frame, h], 1)))


class Appends(Scripted):
    def forward(self, x):
        h, c, outputs = torch.zeros(x.size(1), 5), torch.ones(x.size(1), 5), []
        for t in range(x.size(0)):
            i, f, g = self.back(torch.cat([x[t], h], 1)).split([1, 2, 2], 1)
            c = torch.sigmoid(i) * c + torch.cat([f, g, i], 1)
            h = torch.tanh(c)
            outputs.append(self.head(h).softmax(1))
        return torch.stack(outputs, 1), c


class BothWays(Scripted):
    def forward(self, x):
        h, g = torch.zeros(x.size(1), 5), torch.zeros(x.size(1), 5)
        forwards, backwards = [], []
        for frame in x.unbind(0):
            h = self.step(frame.reshape(frame.size(0), 4), h)
            forwards.append(h)
        for t in range(x.size(0) - 1, -1, -1):
            g = self.step(x[t], g)
            backwards.append(g)
        return torch.stack(forwards), torch.stack(backwards)


class Normalises(Scripted):
    def forward(self, x):
        h, outputs = torch.zeros(x.size(1), 5), []
        for t in range(x.size(0)):
            h = self.step(x[-1 - t], h)
            h = h - h.mean(1, keepdim=True)
            h = h / torch.sqrt((h * h).sum(-1, keepdim=True) + 1)
            outputs.append(h)
        return torch.stack(outputs)


class Assigns(Scripted):
    def forward(self, x):
        x = x.transpose(0, 1)
        h, out = torch.zeros(x.size(0), 5), torch.zeros(x.size(0), x.size(1), 5)
        for t in range(x.size(1)):
            h = self.step(x[:, t], h)
            out[:, t] = h
        return out


class Concatenates(Scripted):
    def forward(self, x):
        h, t = torch.zeros(1, x.size(1), 5), 0
        out = h
        while t < x.size(0):
            h = self.step(x[t : t + 1].squeeze(0), h[0]).unsqueeze(0) * (1 + 1 / (t + 1.0))
            out = torch.cat([out, h])
            t += 2
        return out


class Masks(Scripted):
    def forward(self, x):
        lengths, h = (x[:, :, 0] > 0).sum(0), torch.zeros(x.size(1), 5)
        for t in range(x.size(0)):
            frame = self.conv(x[t].reshape(-1, 2, 2)).flatten(1) + self.table(x[t].argmax(1))
            h = torch.where((lengths > t).unsqueeze(1), self.step(frame, h), h)
        return h


class Smooths(Scripted):
    def forward(self, x):
        mean, outputs = x[0, :, 0], [x[0]]
        for t in range(1, x.size(0)):
            mean = 0.9 * mean + 0.1 * x[t].abs().sum(1)
            outputs.append(x[t - 1] / mean.unsqueeze(1))
        return torch.cat(outputs, 1), mean


class Maps(Scripted):
    def forward(self, x):
        return torch.stack([self.conv(x[t].reshape(-1, 2, 2)) + x[t // 2, :, :2, None] for t in range(x.size(0))])


class Cells(Scripted):
    def forward(self, x):
        h, c, outputs = torch.zeros(x.size(1), 5), torch.zeros(x.size(1), 5), []
        for t in range(x.size(0)):
            h, c = self.lstm(x[t], (h, c))
            outputs.append(h)
        return torch.stack(outputs)


class Layers(Scripted):
    def forward(self, x):
        h, outputs = torch.zeros(2, x.size(1), 5), []
        for t in range(x.size(0)):
            y, h = self.gru(x[t : t + 1], h)
            outputs.append(y)
        return torch.cat(outputs), h


class Chooses(Scripted):
    def forward(self, x):
        h = torch.zeros(x.size(1), 5)
        for t in range(x.size(0)):
            h = self.step(x[t], h) if t % 3 != 1 else h / 2
        return h


class Frames(Scripted):
    def forward(self, x):
        h, samples = torch.zeros(x.size(1), 5), x.transpose(0, 1).flatten(1)
        for t in range(x.size(0)):
            h = self.step(samples[:, 4 * t : 4 * t + 4] + samples[:, 3 * t : 3 * t + 4], h)
        return h


@pytest.mark.parametrize("kind", Scripted.__subclasses__())
def test_loops_from_torchscript(kind, device):
    torch.manual_seed(0)
    original = exported(torch.jit.script(kind()), [torch.ones(5, 2, 4)], [{0: "T", 1: "N"}])
    check(original, device, lambda steps, batch: [normal(steps, batch, 4)], {BothWays: 2, Maps: 0}.get(kind, 1))


class Convolves(nn.Module):
    """A convolutional cell, and then a decoder that feeds on its own tokens."""

    def __init__(self):
        super().__init__()
        self.conv, self.table, self.head = nn.Conv1d(4, 2, 3, padding=1), nn.Embedding(6, 4), nn.Linear(4, 6)

    def forward(self, x):
        h, tokens = torch.zeros(x.size(1), 2, 2), []
        for t in range(x.size(0)):
            h = self.conv(torch.cat([x[t].reshape(-1, 2, 2), h], 1)).tanh()
        g = h.flatten(1)
        token = g.argmax(1)
        for _ in range(x.size(0)):
            g = torch.tanh(g + self.table(token))
            token = self.head(g).argmax(1)
            tokens.append(token)
        return h, torch.stack(tokens)


def test_a_convolutional_cell_and_a_decoder(device):
    torch.manual_seed(0)
    original = exported(torch.jit.script(Convolves()), [torch.ones(5, 2, 4)], [{0: "T", 1: "N"}])
    assert check(original, device, lambda steps, batch: [normal(steps, batch, 4)]).source.count("\ncell ") == 2


MIXING = """g (float[{}, N, 4] x) => (float[N, 4] y, float[A, B, C] all) {{
    s = Shape(x) n = Gather(s, first) h0 = Gather(x, first)
    y, all = Loop(n, , h0) <body = b (int64 i, bool on, float[N, 4] h) => (bool on, float[N, 4] g, float[N, 4] o) {{
        frame = Gather(x, i) u = MatMul(h, w) v = Add(u, frame)
        g = {}
        o = Neg(g)
    }}>
}}"""


def test_a_body_that_mixes_the_rows_is_a_cell_that_is_not_resident(device):
    original = parsed(MIXING.format("T", "Softmax<axis = 0>(v)"), first=0, w=normal(4, 4))
    model = check(original, device, lambda steps, batch: [normal(steps, batch, 4)], 0)
    assert "cell " in model.source and len(model.weights) == 1


def test_a_body_that_cannot_be_a_cell_is_unrolled_if_its_steps_are_few(device):
    def original(steps):
        growing = "Identity(v) end = Add(i, one) part = Slice(v, none, end, one) more = ReduceSum(part, one)"
        text = MIXING.format(steps, growing).replace("Neg(g)", "Sub(g, more)")
        return parsed(text, first=0, none=[0], one=[1], w=normal(4, 4))

    model = check(original(3), device, lambda steps, batch: [normal(3, batch, 4)], 0)
    assert "cell " not in model.source and len(model.weights) == 1
    with pytest.raises(cgraph.CompileError, match=r"(?s)cannot be unrolled, nor be a cell.*fixed number of steps"):
        imported(original("T"))


HALVING = """g (float[3] x) => (float[3] y, int64 count) {{
    y, count = Loop({}, , x, none) <body = b (int64 i, bool on, float[3] a, int64 k)
        => (bool more, float[3] h, int64 j) {{
        h = Mul(a, half) j = Add(k, one) top = ReduceMax<keepdims = 0>(h) more = Greater(top, half)
    }}>
}}"""


def test_a_loop_that_the_data_stops_needs_a_small_limit(device):
    constants = {"none": 0, "one": 1, "five": 5, "half": np.float32(0.5)}
    sizes = [(0.1,), (3,), (1000,)]
    check(parsed(HALVING.format("five"), **constants), device, lambda top: [np.float32([0, top, -1])], 0, sizes)
    with pytest.raises(cgraph.CompileError, match="when it stops depends on the values"):
        imported(parsed(HALVING.format('""'), **constants))


COUNTING = """g (float[T, 1, 1] x, float[B] z) => (float[A, C] y, int64 last) {{
    s = Shape(x) n = Gather(s, none) u = Shape(z) m = Gather(u, none) go = {}(start, m)
    y, last = Loop(n, go, h0, start) <body = b (int64 i, bool on, float[1, 1] h, int64 k)
        => (bool more, float[1, 1] g, int64 j) {{
        frame = Gather(x, i) g = Add(h, frame) j = Add(k, stride) more = {}(j, m)
    }}>
}}"""


@pytest.mark.parametrize(
    ("start", "stride", "first", "later"),
    [
        (0, 1, "Less", "Less"),
        (1, 3, "Less", "LessOrEqual"),
        (2, 2, "GreaterOrEqual", "Less"),
        (4, -1, "Greater", "Greater"),
        (3, 1, "Equal", "Greater"),
        (2, 0, "LessOrEqual", "Less"),
    ],
)
def test_the_number_of_steps_follows_from_the_condition(start, stride, first, later):
    original = parsed(COUNTING.format(first, later), none=0, start=start, stride=stride, h0=normal(1, 1))
    sizes = [(steps, bound) for steps in (1, 2, 6) for bound in range(1, 6)]
    check(original, "cpu", lambda steps, bound: [normal(steps, 1, 1), normal(bound)], sizes=sizes)


def test_reading_past_the_end_of_a_sequence_rejects_the_call():
    text = COUNTING.format("LessOrEqual", "Less").replace("Gather(x, i)", "Gather(x, k)")
    original = parsed(text, none=0, start=1, stride=1, h0=normal(1, 1))
    model = check(original, "cpu", lambda steps, bound: [normal(steps, 1, 1), normal(bound)], sizes=[(4, 4), (9, 3)])
    with pytest.raises(cgraph.InputError):
        model(normal(4, 1, 1), normal(5))


@pytest.mark.rounds(1)
def test_a_random_body_is_right_as_a_cell_or_unrolled(round):
    cells = 0
    for seed in range(40):
        original, inputs = random_scan(f"{round} {seed}")
        try:
            model = imported(original)
        except cgraph.CompileError as error:
            assert "cannot be unrolled, nor be a cell" in str(error)
            continue
        cells += "cell " in model.source
        for result, expected in zip(several(model(*inputs)), by_runtime(original, *inputs), strict=True):
            np.testing.assert_allclose(result, expected, 1e-4, 1e-4, err_msg=model.source, strict=True)
        assert model.dump("kernels")
    assert cells >= 10


class Packs(nn.Module):
    def __init__(self, layer, is_sorted, **options):
        super().__init__()
        self.rnn, self.is_sorted = layer(4, 3, batch_first=True, **options), is_sorted

    def forward(self, x, lengths):
        packed, state = self.rnn(pack_padded_sequence(x, lengths, True, self.is_sorted))
        y, lengths = pad_packed_sequence(packed, True)
        return y, lengths, state[0] if isinstance(state, tuple) else state


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(("layer", "options"), [(nn.LSTM, {"bidirectional": True}), (nn.GRU, {"num_layers": 2})])
def test_packed_sequences(layer, options, is_sorted, device):
    module = Packs(layer, is_sorted, **options)
    original = exported(module, [torch.ones(3, 8, 4), torch.tensor([8, 4, 2])], [{0: "N", 1: "T"}, {0: "N"}])
    model = imported(original, device=device)
    for lengths in ([4, 8, 2], [3, 3, 11, 1, 3], [1]):
        lengths = np.array(sorted(lengths, reverse=True) if is_sorted else lengths)
        x = normal(len(lengths), max(lengths), 4)
        assert_same(model(x, lengths), [each.detach() for each in module(*map(torch.from_numpy, (x, lengths)))], 5e-5)
    longer = normal(2, 9, 4), np.array([5, 3])
    assert_same(model(*longer), by_runtime(original, *longer), 5e-5)
