"""Random networks along time, for the promises that lengths and streams make."""

import itertools
from dataclasses import dataclass

import numpy as np

import cgraph
from cgraph.compiler.checker.program import check
from cgraph.grammar.source import from_text
from support import TOLERANCE, several
from support.case_drawing import Draw, written
from support.cells import CELLS

STAGES = []
CELL_NAMES = ["ligru", "minimal", "delay", "normed"]


@dataclass(frozen=True)
class Network:
    """Its `body` takes `x`, which is `[N, channels, T]`, through tensors of that layout. `ending` gives a summary."""

    channels: int
    body: str
    ending: str | None

    def source(self, marked=False):
        cells = "".join(CELLS[name].source(name) for name in CELL_NAMES if f"{name}(" in self.body)
        inputs = f"x: f32[N, {self.channels}, T]" + ", lengths: i32[N]" * marked
        outputs = ", ".join(["y", *["summary"] * bool(self.ending), *["real"] * marked])
        lines = [*["x = with_lengths(x, lengths, 2)"] * marked, self.body, "y = x", self.ending or ""]
        lines += ["real = lengths_of(y)"] * marked
        return f"{cells}graph g({inputs}) -> ({outputs}) {{\n" + "\n".join(lines) + "\n}"

    def compile(self, marked=False, **options):
        if any(f"{name}(" in self.body for name in CELL_NAMES):
            options.pop("rnn", None)  # cuDNN has none of them
        return lively(self.source(marked), **options)


def lively(source, **options):
    """A model whose output depends strongly on its input, with the same weights at every precision."""
    rng, weights = np.random.default_rng(0), {}
    for name, value in check(from_text(source)).weights.items():
        noise = rng.standard_normal(value.shape)
        scale = (0.5 if "hh" in name or "wh" in name else 1.2) * noise[0].size ** -0.5 if noise.ndim > 1 else 0.2
        weights[name] = np.exp(scale * noise) if "running_var" in name else scale * noise
        weights[name] = np.round((weights[name] + (noise.ndim == 1 and name.endswith("weight"))) * 64) / 64
    return cgraph.compile_source(source, weights=weights, **{"device": "cpu"} | options)


def gpu_options(seed):
    """Every precision and path in turn."""
    precision, rnn = [*itertools.product(["f16", None], ["auto", "cudnn"]), ("f32", "auto")][seed % 5]
    return {"device": "cuda", "precision": precision, "rnn": rnn}


def assert_agree(results, expected, precision, context=""):
    """Rounding builds up over layers. Values are of the order of 1, though a summary may cancel to nothing."""
    for result, wanted in zip(several(results), several(expected), strict=True):
        assert result.shape == wanted.shape, context
        bound = 5 * TOLERANCE[precision] * np.abs(wanted).max(initial=1) * (wanted.dtype.kind == "f")
        np.testing.assert_allclose(result.astype(float), wanted, 0, bound, equal_nan=False, err_msg=context)


def network(seed, streams=False):
    """With `streams`, each output frame depends on a bounded look-ahead."""
    d = Draw(seed)
    d.streams, lines = streams, []
    first = channels = d.width()
    for stage in d.choices([stage for stage, can in STAGES if can or not streams], k=d.randint(1, 5)):
        line, channels = stage(d, channels)
        lines.append(line)
    endings = [None, '_, h = x |> rearrange("n c t -> t n c") |> gru(3)  summary = squeeze(h, 0)']
    endings += ["summary = x |> slice(dim=2, start=-1) |> sum(2)", "summary = x |> slice(dim=2, stop=2) |> amax(2)"]
    endings += [f"summary = {kind}(x, 2)" for kind in ("sum", "mean", "amax") if not streams]
    return Network(first, "\n".join(lines), d.choice(endings))


def resizing(seed):
    """Stages whose amounts depend on the length. Not all of these can stream, or even compile."""
    d, t = Draw(seed), "size(x, 2)"

    def amount():
        k, j = d.randint(1, 6), d.randint(2, 3)
        bounded = [f"maximum({k} - {t}, 0)", f"minimum({t}, {k})", f"minimum({t} // {j}, {k})", f"-{t} % {j}"]
        return d.choice([0, k, k, -k, *bounded, *bounded, f"{t} // {j}", f"{k} - {t}", f"{t} - {k}"])

    def line():
        lines = [
            f"pad(x, [{amount()}, {amount()}], {d.choice(['value=0', 'value=0.5', 'mode=MODE'])})",
            f"slice(x, dim=2, start={amount()}, step={d.randint(1, 2)})",
            f"slice(x, dim=2, stop={amount()})",
            f"cat([slice(x, dim=2, stop={amount()}), x], 2)",
            f"cat([x, slice(x, dim=2, start={amount()})], 2)",
            f"x - sum(slice(x, dim=2, start={amount()}, stop={amount()}), 2, keepdim=true)",
            f"conv1d(x, 2, 3, {d.randint(1, 2)}, {d.randint(0, 2)})",
        ]
        return "x = " + d.choice(lines).replace("MODE", d.choice(['"reflect"', '"replicate"']))

    return Network(2, "\n".join(line() for _ in range(d.randint(1, 3))), None)


def stage(streams=True, times=1):
    """A stage takes the channels of `x`. It gives statements that rebind `x`, and the channels after them."""

    return lambda function: STAGES.extend([(function, streams)] * times)


def _window(d):
    return {"kernel_size": d.randint(1, 4), "stride": d.choice([1, 1, 2, 3]), "dilation": d.choice([1, 1, 2])}


def _mode(d):
    return d.choice(["zeros", "zeros", "reflect", "replicate", *["circular"] * (not d.streams)])


def _keeping_length(d, c):
    kernel, dilation = d.randint(1, 4), d.randint(1, 2)
    before = d.randint(0, dilation * (kernel - 1))
    padding = d.choice(["same", "causal", [[before, dilation * (kernel - 1) - before]]])
    return written("conv1d", str(c), str(kernel), dilation=dilation, padding=padding, padding_mode=_mode(d))


def _recurrent(d, hidden, **options):
    name = d.choice(["lstm", "gru", "rnn", d.choice(CELL_NAMES)])
    return written(name, str(hidden), str(d.randint(1, 2)), **options)


def _direction(d):
    return {} if d.streams else d.choice([{}, {"reverse": True}, {"bidirectional": True}])


@stage(times=4)
def convolution(d, c):
    window, (out, groups) = _window(d), d.choice([(d.width(), 1), (d.width(), 1), (c, c)])
    same = ["same"] * (window["stride"] == 1 or not d.streams)
    padding = d.choice([d.randint(0, 3), "valid", "causal", [d.ints(2, 0, 3)], *same, *same])
    call = written("conv1d", "x", str(out), **window, padding=padding, padding_mode=_mode(d), groups=groups)
    return f"x = {call}{d.choice(['', ' |> tanh', ' |> batch_norm |> softplus'])}", out


@stage(times=2)
def transposed(d, c):
    window, out = _window(d), d.width()
    extra = d.randrange(max(window["stride"], window["dilation"]))
    padding = d.choice([d.randint(0, 2), [d.ints(2, 0, 3)]])
    return "x = " + written("conv_transpose1d", "x", str(out), **window, padding=padding, output_padding=extra), out


@stage(times=2)
def pooling(d, c):
    name, window = d.choice(["max_pool1d", "avg_pool1d"]), _window(d)
    window |= {"padding": d.randint(0, window["kernel_size"] // 2), "ceil_mode": d.flag(), "dilation": 1}
    if name == "avg_pool1d":
        window["count_include_pad"] = bool(window.pop("dilation")) and d.flag()
    return "x = " + written(name, "x", **window), c


@stage()
def padding(d, c):
    mode = _mode(d).replace("zeros", "constant")
    amounts, value = d.ints(2, 0 if mode == "circular" else -1, 3), 0.5 if mode == "constant" else None
    return "x = " + written("pad", "x", pad=amounts, mode=mode, value=value), c


@stage()
def sliced(d, c):
    ends = [(d.choice([None, 1, 3]), d.choice([None, None, -1, -2]))] * 2 + [(-9, None), (1, 12)] * (not d.streams)
    start, stop = d.choice(ends)
    return "x = " + written("slice", "x", dim=2, start=start, stop=stop, step=d.randint(1, 2)), c


@stage(times=2)
def skip(d, c):
    a, b = f"(x |> {_keeping_length(d, c)} |> tanh |> {_keeping_length(d, c)})", f"(x |> {_keeping_length(d, c)})"
    return d.choice([(f"x = {a} + x", c), (f"x = sigmoid({a}) * {b}", c), (f"x = cat([x, {a}, {b}], 1)", 3 * c)])


@stage()
def down_and_up(d, c):
    s = d.randint(2, 3)
    branch = f"x |> pad([0, {s - 1}]) |> conv1d({d.width()}, {s}, {s}) |> elu |> conv_transpose1d({c}, {s + 1}, {s})"
    return f"x = x + ({branch} |> slice(dim=2, stop=size(x, 2)))", c


@stage(times=3)
def recurrent(d, c):
    hidden, options = d.choice([3, 8]), _direction(d)
    order = d.choice(["t n c", "n t c"])
    layer = _recurrent(d, hidden, batch_first=order[0] == "n", **options)
    out = hidden * (2 if "bidirectional" in options else 1)
    return f'x = x |> rearrange("n c t -> {order}") |> {layer} |> rearrange("{order} -> n c t")', out


@stage()
def dual_path(d, c):
    f, direction = d.randint(2, 3), _direction(d)
    across = f'rearrange("n (c f) t -> {d.choice(["f (n t) c", "f (t n) c"])}", f={f})'
    rows = across.split("-> ")[1].split('"')[0]
    return (
        f"x = x |> conv1d({4 * f}, 1) |> {across} |> {_recurrent(d, 3, bidirectional=True)}"
        f' |> rearrange("{rows} -> t (n f) c", n=size(x, 0)) |> {_recurrent(d, 4, **direction)}'
        f' |> rearrange("t (n f) c -> n (c f) t", f={f})'
    ), f * (8 if "bidirectional" in direction else 4)


@stage()
def across_channels(d, c):
    layer = d.choice(["layer_norm(eps=0.1)", "softmax(2)", f"linear({c})", "flip([2])"])
    return f'x = x |> rearrange("n c t -> n t c") |> {layer} |> rearrange("n t c -> n c t")', c


@stage()
def image(d, c):
    window = [d.ints(2, 1, 3), [d.randint(1, 2), 1], [d.ints(2, 0, 2), "same"]]
    layer = written("conv2d", "4", **dict(zip(["kernel_size", "stride", "padding"], window)))
    return f'x = x |> rearrange("n c t -> n 1 t c") |> {layer} |> relu |> rearrange("n k t c -> n (k c) t")', 4 * c


@stage()
def regrouping(d, c):
    k = d.randint(2, 3)
    more = f'x |> conv1d({2 * k}, 1) |> rearrange("n (c k) t -> n c (t k)", k={k})', 2
    whole = f"slice(x, dim=2, stop=size(x, 2) // {k} * {k})"
    fewer = f'{whole} |> rearrange("n c (t k) -> n (c k) t", k={k})', c * k
    text, out = d.choice([more, fewer])
    return f"x = {text}", out


@stage()
def framing(d, c):
    size, step = d.randint(1, 5), d.randint(1, 3)
    frames = f"x |> unfold(2, {size}, {step})"
    summed = written("overlap_add", "2", step=d.randint(1, 4), start=d.randint(0, 2))
    folded = 'rearrange("n c t k -> n (c k) t")'
    return d.choice([(f"x = {frames} |> tanh |> {summed}", c), (f"x = {frames} |> {folded}", c * size)])


@stage()
def spectral(d, c):
    n = d.choice([4, 6, 9])
    shared = f"{n}, {d.randint(1, n - 2)}, window=hamming_window({n}), center={d.choice(['true', 'false'])}"
    length = d.choice(["none", "size(x, 2)"])
    spectrum = f'spectrum = stft(x, {shared}, pad_mode="{d.choice(["reflect", "constant"])}")'
    mask = "sigmoid(sum(spectrum * spectrum, -1, keepdim=true) / 8)"
    return f"{spectrum}  x = istft(spectrum * {mask}, {shared}, length={length})", c


@stage()
def running(d, c):
    mean = "cumsum(x, 2) / (arange(size(x, 2)) + 1)"
    return "x = " + d.choice([f"x - {mean}", "logcumsumexp(x, 2)", "cumprod(tanh(x), 2)"]), c


@stage(streams=False, times=3)
def whole_sequence(d, c):
    return d.choice(
        [
            ("x = instance_norm(x, eps=0.1, affine=true)", c),
            ("x = group_norm(x, 1, eps=0.1)", c),
            ("x = softmax(x, 2)", c),
            ("x = x - mean(x, 2, keepdim=true)", c),
            ("x = x * sigmoid(amax(x, [1, 2], keepdim=true))", c),
            ("x = flip(x, [2])", c),
            ("x = cat([x, slice(x, dim=2, step=2)], 2)", c),
            ("x = x + cast(arange(size(x, 2)), f32) / 16", c),
            ("x = matmul(x, softmax(matmul(permute(x, [0, 2, 1]), x) / 8, 1))", c),
        ]
    )
