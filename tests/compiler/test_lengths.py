"""Each row of a marked batch equals that sample run alone."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import EXAMPLES, TOLERANCE, assert_close, kernels, normal, one_line, several
from support.cells import Layer
from support.host_kernels import needs_compiler, run_generated
from support.random_networks import Network, assert_agree, gpu_options, lively, network
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import cgraph

gpu = pytest.mark.gpu
MARKED = "x: f32[N, 4, T], n: i32[N]"
DUAL_PATH = Network(
    8,
    """x = x |> rearrange("n (c f) t -> f (n t) c", f=4) |> gru(3, bidirectional=true)
      |> rearrange("f (n t) c -> t (n f) c", n=size(x, 0)) |> lstm(5, bidirectional=true)
      |> rearrange("t (n f) c -> n (c f) t", f=4)""",
    "summary = mean(x, 2)",
)


def mixed_batch(net, seed):
    """Inputs with unsorted rows and foul padding, and what each row gives alone, padded with zeros."""
    rng, whole, body = (
        np.random.default_rng(seed),
        *(n.compile(precision="f64") for n in (net, replace(net, ending=None))),
    )
    for steps in rng.integers(20, 36) * 3 ** np.arange(4):
        x = rng.standard_normal((7, net.channels, steps)).astype(np.float16).astype(np.float32)
        with contextlib.suppress(cgraph.InputError):
            expected = [np.zeros_like(each) for each in several(whole(x))]
            break
    lengths, real = rng.permutation([steps, 0, 1, *rng.integers(2, 8, 2), *rng.integers(0, steps, 2)]), np.zeros(7, int)
    for row, length in enumerate(lengths):
        with contextlib.suppress(cgraph.InputError):  # a row that is too short stays empty
            y = body(x[row, None, :, :length])[0]
            real[row] = y.shape[1]
            expected[0][row, :, : real[row]] = y
            if net.ending and real[row]:
                expected[1][row] = whole(x[row, None, :, :length]).summary[0]
    padding = rng.choice([np.nan, np.inf, -6e4], x.shape)
    return [np.where(np.arange(steps) < lengths[:, None, None], x, padding), lengths], [*expected, real]


def check(net, seed, run=lambda model, inputs: model(*inputs), **options):
    inputs, expected = mixed_batch(net, seed)
    results = run(net.compile(marked=True, **options), inputs)
    assert_agree(results, expected, options["precision"], f"{inputs[1]}\n{net.source(marked=True)}")
    assert not np.where(np.arange(results[0].shape[2]) < expected[-1][:, None, None], 0, results[0]).any()


@pytest.mark.parametrize("seed", range(50))
def test_each_row_is_as_it_is_alone(seed):
    check(network(seed), seed, precision="f64")


@needs_compiler
@pytest.mark.parametrize("seed", range(100, 104))
def test_generated_kernels_keep_rows_apart_on_the_host(seed, tmp_path):
    check(network(seed), seed, lambda *given: run_generated(*given, tmp_path, best=seed % 2), precision="f16")


@gpu
@pytest.mark.parametrize("seed", range(200, 260))
def test_each_row_is_as_it_is_alone_on_a_gpu(seed):
    check(network(seed), seed, lambda model, inputs: [model(*inputs) for _ in range(3)][-1], **gpu_options(seed))


@pytest.mark.parametrize("stage", ["parsed", "optimized"])
@pytest.mark.parametrize("seed", range(300, 310))
def test_dumps_compile_back(seed, stage):
    def again(model, inputs):
        return cgraph.compile_source(model.dump(stage), weights=model.weights, device="cpu")(*inputs)

    check(network(seed), seed, again, precision="f64")


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=gpu) for name in ("resident", "cudnn", "strict"))])
def options(request):
    """The options of `compile` for each way that a recurrent layer can run."""
    if request.param == "cpu":
        return {"device": "cpu", "precision": "f64"}
    path = {"precision": "f32"} if request.param == "strict" else {"precision": "f16", "rnn": request.param}
    return {"device": "cuda", **path}


def test_a_dual_path_network(options):
    check(DUAL_PATH, 0, **options)


@pytest.mark.parametrize(
    "body",
    [
        'x = interpolate(x, scale_factor=3) |> interpolate(scale_factor=0.75, mode="nearest-exact")',
        'x = interpolate(x, scale_factor=2.5, mode="linear")',
        'x = unsqueeze(x, 2) |> interpolate(scale_factor=[2, 0.5], mode="bicubic") |> select(2, 1)',
        "x = cat([x, mean(x, 2, true) |> expand([-1, -1, size(x, 2)]), full([N, 1, size(x, 2)], 2.0)], 1)",
        "x = x - logsumexp(x, 2, true) + norm(x, dim=2, keepdim=true) + argmax(x, 2, true)",
        "x = stack([x, -x], 1) |> index_select(2, arange(2) * 3) |> select(1, 1)",
        "x = argmax(x, 1) |> embedding(4, 3) |> rms_norm |> permute([0, 2, 1])",
    ],
)
def test_resizing_filling_and_picking(body, device):
    check(Network(4, body, "summary = select(x, 2, -1)"), 0, device=device, precision="f64")


@pytest.mark.parametrize(
    "expression",
    [
        "interpolate(x, 9)",
        "interpolate(x, scale_factor=1.25)",
        'interpolate(x, scale_factor=2, mode="linear", align_corners=true)',
        "x * full([], size(x, 2))",
        "index_select(x, 2, arange(2))",
    ],
)
def test_what_would_see_the_padded_size_is_refused(expression):
    with pytest.raises(cgraph.CompileError, match="E0208"):
        cgraph.compile_source(
            f"graph g({MARKED}) -> (y) {{ x = with_lengths(x, n, 2) y = {expression} }}", device="cpu"
        )


@pytest.mark.parametrize("lengths", [[6, 5, 3], [3, 6, 5], [0, 0], [3, 0]], ids=str)
@pytest.mark.parametrize(
    "layer",
    [
        Layer("lstm", 16, 2, bidirectional=True),
        Layer("lstm", 24, bidirectional=True, batch_first=True, more="proj_size=8, clip=0.5"),
        Layer("lstm", 9, 3),
        Layer("gru", 16, 2, reverse=True, batch_first=True),
        Layer("rnn", 5, bidirectional=True, more='nonlinearity="relu"'),
        Layer("minimal", 16, 2, bidirectional=True),
    ],
    ids=lambda layer: f"{layer.name}{layer.hidden}",
)
def test_recurrent_rows_and_their_states(layer, lengths, options):
    if layer.name == "minimal":
        options.pop("rnn", None)
    layer, time = replace(layer, initial=True), (1, 0, 2) if layer.batch_first else (0, 1, 2)
    model, (x, *initial) = replace(layer, lengths=True).compile(**options), layer.inputs(6, len(lengths))
    x.transpose(time)[np.arange(6)[:, None] >= lengths] = np.nan
    y, *finals = model(x, *initial, lengths)
    for row, length in enumerate(lengths):
        own, states = x.transpose(time)[:length, row, None].transpose(time), [each[:, row, None] for each in initial]
        found = [y.transpose(time)[:length, row, None].transpose(time), *(each[:, row, None] for each in finals)]
        if length:
            assert_agree(found, layer.expected(model, [own, *states]), options["precision"])
        else:
            assert all(map(np.array_equal, found[1:], states))
        assert not y.transpose(time)[length:, row].any()


def test_packed_data_is_in_pytorchs_order(options):
    model = lively(
        """graph g(data: f32[S, 4], n: i64[N]) -> (y: f32[S, 16], h) {
          sequence, h, _ = unpack(data, n) |> lstm(8, 2, bidirectional=true, name="rnn")
          y = pack(sequence)
        }""",
        **options,
    )
    twin = torch.nn.LSTM(4, 8, 2, bidirectional=True).double()
    twin.load_state_dict({name[4:]: torch.tensor(array.astype(float)) for name, array in model.weights.items()})
    for lengths in ([7, 4, 4, 1], [2, 9, 5], [3]):
        x = torch.from_numpy(normal(max(lengths), len(lengths), 4)).double()
        packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
        with torch.no_grad():
            expected, (h, _) = twin(PackedSequence(*packed))
        assert_agree(model(packed.data.numpy(), lengths), [expected.data.numpy(), h.numpy()], options["precision"])


def test_packing_skips_empty_rows_and_takes_batch_major_data(device):
    source = """graph g(x: f32[N, T], n: i32[N]) -> (data, again) {
      data = x |> with_lengths(n, 1) |> pack
      again = unpack(data, n)
    }"""
    model, x = cgraph.compile_source(source, device=device), np.arange(16).reshape(4, 4)
    data, again = model(x, [1, 0, 3, 1])
    assert data.tolist() == [8, 0, 12, 9, 10]
    assert again.T.tolist() == [[0, 0, 0], [0, 0, 0], [8, 9, 10], [12, 0, 0]]
    assert [each.shape for each in model(x, [0] * 4)] == [(0,), (1, 4)]


def test_a_strided_same_pads_each_row_by_its_own_length(device):
    call = 'x |> with_lengths(n, 2) |> conv1d(1, 3, stride=2, padding="same", bias=false, init=ones)'
    model = one_line("x: f32[N, 1, T], n: i32[N]", call, device=device)
    assert model([[[1, 2, 4, 8]]] * 2, [4, 3])[:, 0].tolist() == [[7, 12], [3, 6]]


def test_size_is_each_rows_own(device):
    source = """graph g(x: f32[N, T], n: i32[N]) -> (last, half) {
      x = with_lengths(x, n, 1)
      last = x |> slice(dim=1, start=size(x, 1) - 1) |> sum(1)
      half = x |> slice(dim=1, stop=T // 2) |> lengths_of
    }"""
    last, half = cgraph.compile_source(source, device=device)([[1, 2, 3, 4, 5]] * 3, [5, 2, 0])
    assert (last.tolist(), half.tolist()) == ([5, 2, 0], [2, 1, 0])


def test_two_axes_can_have_lengths(device):
    call = 'conv2d(4, 3, stride=2, padding="same", name="c") |> relu |> avg_pool2d(2, ceil_mode=true) |> mean([2, 3])'
    inputs, x = "x: f32[N, 2, H, W], h: i32[N], w: i32[N]", normal(3, 2, 9, 12)
    model = one_line(inputs, f"x |> with_lengths(h, 2) |> with_lengths(w, 3) |> {call}", device=device, precision="f32")
    alone, sizes = one_line("x: f32[N, 2, H, W]", f"x |> {call}", weights=model.weights), [(9, 5), (4, 12), (7, 7)]
    expected = np.concatenate([alone(x[k, None, :, :h, :w]) for k, (h, w) in enumerate(sizes)])
    assert_close(model(x, *zip(*sizes)), expected, TOLERANCE["f32"])


@pytest.mark.parametrize(("name", "axis", "shape"), [("ocr", 3, (1, 32, 41)), ("keyword", 2, (80, 30))])
def test_the_examples_take_lengths(name, axis, shape, device):
    source = (EXAMPLES / f"{name}.cgraph").read_text()
    marked = source.replace("]) -> (scores", "], n: i32[N]) -> (scores").replace(
        "\n    |>", f" |> with_lengths(n, {axis}) |>", 1
    )
    precision, lengths = "f16" if device == "cuda" else "f32", [shape[-1], 9, 22]
    x = np.where(np.arange(shape[-1]) < np.reshape(lengths, (3, *[1] * axis)), normal(3, *shape), np.nan)
    model = lively(marked, device=device, precision=precision)
    alone, y = cgraph.compile_source(source, weights=model.weights, device="cpu"), model(x, lengths)
    for row, length in enumerate(lengths):
        expected = alone(x[row, None, ..., :length])
        assert_agree(y[: len(expected), row, None], expected, precision)
        assert not y[len(expected) :, row].any()


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        ("m |> ^softmax(0)", "mixes the rows"),
        ("m |> ^flip([0])", "mixes the rows"),
        ("m |> ^slice(dim=0, stop=1)", "mixes the rows"),
        ('m |> rearrange("n c t -> n 1 (c t)") |> ^conv1d(2, 3)', "folded into it"),
        ('m |> ^rearrange("n c t -> n (c t)")', "the output `y`"),
        ("m |> ^reshape([-1, 2, N])", "keep its rows apart"),
        ("m |> ^slice(dim=2, start=-4, stop=9)", "can fall"),
        ("^m |> gru(3)", "fixed number of features"),
        ('m |> rearrange("n c t -> n t c") |> ^gru(3)', "mixes the rows"),
        ("^lengths_of(x)", "use `with_lengths`"),
        ("^pack(x)", "needs `lengths`"),
        ("with_lengths(x, ^cast(n, f32), 2)", "`i32` or `i64`"),
    ],
)
def test_what_cannot_keep_the_promise_is_refused(expression, text):
    source = f"graph g({MARKED}) -> (y) {{ m = with_lengths(x, n, 2)\ny = {expression.replace('^', '')} }}"
    with pytest.raises(cgraph.CompileError, match=text) as caught:
        cgraph.compile_source(source, device="cpu")
    assert [(each.line, each.column) for each in caught.value.diagnostics] == [(2, expression.index("^") + 5)]


@pytest.mark.parametrize(
    ("expression", "lengths", "text"),
    [
        ("with_lengths(x, n, 2)", [3, -1], "row 1 has the negative length -1"),
        ("with_lengths(x, n, 2)", [7, 1], "row 0 has the length 7, but the padded size is 6"),
        ("with_lengths(x, n * 2, 2)", [1, 4], "row 1 has the length 8"),
        ("with_lengths(x, n, 2)", [1.5, 2], "wrong type"),
        ("with_lengths(x, n, 2)", [1, 2**40], "wrong type"),
        ("with_lengths(x, n, 2)", [1], "must be i32"),
        ("unpack(x, n)", [2, 1], "add up to 3, but the packed data has 2"),
        ("gru(permute(x, [2, 0, 1]), 3, lengths=n)", [2, 9], "row 1 has the length 9"),
        ('with_lengths(x, n, 2) |> rearrange("n c (t k) -> n (c k) t", k=2)', [4, 3], "in row 1"),
        ("with_lengths(x, n, 2) + with_lengths(x, n - 1, 2)", [4, 3], "in row 0"),
    ],
)
def test_bad_lengths(expression, lengths, text, device):
    with pytest.raises(cgraph.InputError, match=text):
        one_line(MARKED, expression, device=device)(normal(2, 4, 6), lengths)


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_every_row_of_every_batch_is_checked(rows):
    source = f"""graph g({MARKED}, z: f32[M, 4, T], m: i32[M]) -> (y, pairs) {{
      y = with_lengths(z, m, 2)
      pairs = with_lengths(x, n, 2) |> rearrange("n c (t k) -> n c t k", k=2)
    }}"""
    with pytest.raises(cgraph.InputError, match="in row 2"):
        cgraph.compile_source(source, device="cpu")(normal(3, 4, 6), [4, 2, 3], normal(rows, 4, 6), [5] * rows)


def test_an_empty_batch(device):
    assert one_line(MARKED, "with_lengths(x, n, 2) |> conv1d(2, 3)", device=device)(normal(0, 4, 6), []).shape == (
        0,
        2,
        4,
    )


def test_any_sequence_of_a_cell_may_have_the_mark():
    source = """cell mix(a, b) -> (h) { state h: [4]  h = tanh(a + 2 * b + h) }
    graph g(a: f32[T, N, 4], b: f32[T, N, 4], n: i32[N]) -> (y) { y = mix(a, with_lengths(b, n, 0), reverse=true) }"""
    model, a, b = cgraph.compile_source(source, device="cpu"), normal(6, 2, 4), normal(6, 2, 4, seed=1)
    y = model(a, b, [6, 2])
    assert_agree(y[:2, 1:], model(a[:2, 1:], b[:2, 1:], [2]), "f32")
    assert not y[2:, 1].any()


def with_padding(expression, size):
    source = f"""graph g(x: f32[N, 4, {size}], z: f32[N, 4, {size}], n: i32[N]) -> (y) {{ m = with_lengths(x, n, 2)
y = {expression} }}"""
    return cgraph.compile_source(source, device="cpu", seed=0)


IN_TIME = 'rearrange("n c t -> t n c")'


@pytest.mark.parametrize("size", ["T", 12])
@pytest.mark.parametrize(
    "expression",
    [
        "(x - ^mean(x, 2, true)) |> with_lengths(n, 2)",
        "(z - ^mean(z, 2, true)) |> with_lengths(n, 2)",
        "mean(m, 2) + ^mean(x, 2)",
        "^amax(relu(x), 2)",
        "^conv1d(x, 4, 3, 2, 1)",
        "m * (^conv1d(z, 4, 3, padding=1) |> relu)",
        "m + ^flip(z, 2)",
        "m + ^flip(x, 0)",
        "(z - ^mean(z, 0, true)) |> with_lengths(n, 2)",
        "^conv1d(z, 4, 3, padding=1) |> with_lengths(n, 2)",
        "^conv1d(z, 4, 3) |> relu |> with_lengths(n, 2)",
        "^conv1d(z, 4, 3) |> with_lengths(n - 1, 2)",
        '^conv1d(z, 4, 3, padding="causal", padding_mode="reflect") |> with_lengths(n, 2)',
        "^max_pool1d(z, 2) |> with_lengths((n + 1) // 2, 2)",
        "^max_pool1d(z, 2) |> with_lengths(cast(ceil(n / 2), i32), 2)",
        "^conv1d(z, 4, 3, 2) |> with_lengths(cast((n - 3) / 2, i32) + 1, 2)",
        "^conv_transpose1d(z, 4, 4, 2, 1) |> with_lengths(2 * n, 2)",
        "^pad(z, [0, 2]) |> with_lengths(n + 2, 2)",
        "^cat([x, z], 2) |> with_lengths(2 * n, 2)",
        "^softmax(z, 2) |> with_lengths(n, 2)",
        "^instance_norm(z) |> with_lengths(n, 2)",
        f"z |> {IN_TIME} |> ^gru(3, bidirectional=true) |> with_lengths(n, 0)",
        f"x |> {IN_TIME} |> gru(3) |> ^select(0, -1)",
        "m + unsqueeze(^select(x, 2, 3), 2)",
        "mean(m, 2) + ^select(x, 2, 0)",
        "^cat([m, x], 2)",
    ],
)
def test_padding_that_could_reach_a_row_is_refused(expression, size):
    with pytest.raises(cgraph.CompileError, match=r"(?s)E0208.*padding could change a row of `y`.*help") as caught:
        with_padding(expression.replace("^", ""), size)
    assert [(each.line, each.column) for each in caught.value.diagnostics] == [(2, expression.index("^") + 5)]


@pytest.mark.parametrize(
    "expression",
    [
        "mean(m, 2) + mean(z, 2)",
        "sum(m, 2) / full([], T)",
        "m + flip(arange(T), 0)",
        "m + slice(arange(50), 0, start=50 - T)",
        "reshape(z, [N, T, 4]) |> with_lengths(n, 1)",
        'z |> rearrange("n c t -> n (c t)") |> with_lengths(4 * n, 1)',
        "matmul(permute(z, [0, 2, 1]), z) |> with_lengths(n, 1) |> softmax(2)",
        f"0 _, y = z |> {IN_TIME} |> gru(3)",
    ],
)
def test_so_is_any_other_use_of_the_padded_dimension(expression):
    with pytest.raises(cgraph.CompileError, match="padding could change a row"):
        with_padding(expression, "T")


@pytest.mark.parametrize("size", ["T", 12])
@pytest.mark.parametrize(
    "expression",
    [
        "m * conv1d(z, 4, 1) + arange(size(z, 2))",
        "m + slice(arange(50), 0, stop=size(z, 2))",
        "m + slice(flip(arange(50), 0), 0, stop=size(z, 2))",
        "m - unsqueeze(select(z, 2, 0), 2)",
        "slice(m, 2, stop=-1) - slice(z, 2, start=1)",
        "(z - mean(z, 1, true)) |> softmax(1) |> with_lengths(n, 2)",
        'z |> rearrange("n c t -> (n t) c") |> linear(3) |> rearrange("(n t) c -> n c t", n=N) |> with_lengths(n, 2)',
        'z |> rearrange("n c t -> n (t c)") |> with_lengths(4 * n, 1)',
        'conv1d(z, 4, 3, padding="causal") |> with_lengths(n, 2) |> mean(2)',
        "m + (conv1d(z, 4, 3, padding=2) |> slice(2, stop=-2))",
        "conv1d(z, 4, 3, 2) |> max_pool1d(2) |> with_lengths(clamp((n - 3) // 2 + 1, 0) // 2, 2)",
        "conv1d(z, 4, 3, 2) |> with_lengths(cast(floor((n - 3) / 2 + 1), i32), 2)",
        "max_pool1d(z, 2) |> with_lengths(cast(n * 0.5, i64), 2)",
        "interpolate(z, scale_factor=2) |> with_lengths(cast(tanh(cast(n, f32)) * 4, i32), 2)",
        "slice(z, 2, step=3) |> with_lengths(cast(ceil(cast(n, f32) / 3), i32), 2)",
        "slice(z, 2, step=2) |> with_lengths(lengths_of(conv1d(m, 4, 3, 2, 1)), 2)",
        "interpolate(z, scale_factor=2) |> with_lengths(2 * n, 2)",
        "pad(z, [0, 4]) |> with_lengths(n, 2)",
        "cat([full([N, 4, 2], 1.0), z], 2) |> with_lengths(n + 2, 2)",
        f"z |> {IN_TIME} |> gru(3) |> with_lengths(n, 0)",
        f"z |> {IN_TIME} |> gru(3, bidirectional=true, lengths=n) |> with_lengths(n, 0)",
        "flip(z, 0) |> with_lengths(flip(n, 0), 2)",
        "with_lengths(x, sum(select(z, 1, 0) < 100, 1), 2) |> mean(2) |> mean(0)",
    ],
)
def test_padding_that_cannot_is_accepted(expression, size):
    model, lengths = with_padding(expression, size), np.array([12, 7, 3, 8])
    real, x, z = np.arange(12) < lengths[:, None, None], normal(4, 4, 12), normal(4, 4, 12, seed=1)
    one, other = (model(np.where(real, x, fill), np.where(real, z, fill), lengths) for fill in (1000, np.nan))
    assert one.any() and np.array_equal(one, other)


@pytest.mark.rounds(1)
@pytest.mark.parametrize("ending", ["with_lengths(x, n, 2)", "with_lengths(x, maximum(n - 9, 0) // 4, 2)"])
def test_a_mark_after_random_layers_is_refused_or_right(ending, round):
    accepted = 0
    for seed in range(40 * round, 40 * round + 40):
        net = network(seed)
        head = f"graph g(x: f64[N, {net.channels}, {'T' if seed % 2 else 48}], n: i32[N])"
        source = net.source().partition("graph")[0] + f"{head} -> (y) {{ {net.body}\n y = {ending} }}"
        x, lengths = normal(3, net.channels, 48), np.array([14, 17, 11])
        with contextlib.suppress(cgraph.CompileError, cgraph.InputError):
            model = cgraph.compile_source(source, device="cpu", seed=0)
            one, other = (model(np.where(np.arange(48) < lengths[:, None, None], x, k), lengths) for k in (0, np.nan))
            assert np.array_equal(one, other), source
            accepted += 1
    assert accepted


def test_masks_cost_no_kernel_between_layers():
    layers = 'conv1d(8, 3, padding=1) |> relu |> conv1d(8, 3, padding=1) |> relu |> rearrange("n c t -> t n c")'
    model = one_line(MARKED, f"x |> with_lengths(n, 2) |> {layers} |> gru(8, bidirectional=true)", precision="f16")
    assert kernels(model)[1:] == ["where", "conv1d+relu+where", "conv1d+relu", "gru"]


@gpu
@pytest.mark.parametrize("rnn", ["resident", "cudnn"])
def test_new_lengths_build_no_plan(rnn, monkeypatch):
    import cupy

    net = Network(8, 'x = x |> conv1d(8, 3, 2, "same") |> relu' + "\n" + DUAL_PATH.body, DUAL_PATH.ending)
    model, reference = net.compile(True, device="cuda", precision="f16", rnn=rnn), net.compile(True, precision="f64")
    x, rng = normal(5, 8, 30), np.random.default_rng(0)
    model(x, [30] * 5)
    monkeypatch.setattr(model._backend._planner, "executable", lambda dims: pytest.fail(f"it planned {dims}"))
    for lengths in rng.integers(0, 31, (12, 5), np.int32):
        results = model(cupy.asarray(x, np.float16), cupy.asarray(lengths) if lengths[0] % 2 else lengths)
        assert_agree([each.get() for each in results], reference(x, lengths), "f16")


@gpu
@pytest.mark.usefixtures("without_tiled")
@pytest.mark.parametrize("precision", ["f16", None])
def test_a_mask_leaves_cudnns_fusion_alone(precision):
    net = Network(16, "x = x |> conv1d(16, 3) |> relu |> max_pool1d(3, 1, 1) |> conv1d(16, 3, 2, 1) |> relu", None)
    check(net, 0, device="cuda", precision=precision)
    report = net.compile(True, device="cuda", precision=precision).explain(N=7, T=30)
    assert report.count("runs as    cuDNN conv_fprop, fused") == 2, report


@gpu
def test_tuning_and_profiling_take_lengths(tmp_path):
    def run(model, inputs):
        report = model.tune(N=7, T=inputs[0].shape[2])
        assert "wrong" not in report and "could not" not in report, report
        assert model.profile(*inputs).seconds > 0
        return model(*inputs)

    body = 'x = x |> conv1d(16, 3, 2, "same") |> relu |> rearrange("n c t -> t n c") |> lstm(16, reverse=true)'
    net = Network(8, f'{body} |> rearrange("t n c -> n c t")', None)
    check(net, 0, run, device="cuda", precision="f16", cache_dir=tmp_path)


@pytest.mark.parametrize("precision", ["f16", None])
@pytest.mark.parametrize(("channels", "options"), [(1, "5"), (3, "3, dilation=2"), (8, "3, groups=8"), (64, "7")])
def test_nan_in_the_padding_stays_there_in_a_causal_convolution_before_the_mark(
    channels, options, precision, product_device
):
    call = f'x |> conv1d(16, {options}, padding="causal") |> with_lengths(n, 2)'
    model = one_line(f"x: f32[N, {channels}, T], n: i32[N]", call, device=product_device, precision=precision)
    x, lengths = normal(40, channels, 64), np.arange(40) + 20
    assert np.isfinite(model(np.where(np.arange(64) < lengths[:, None, None], x, np.nan), lengths)).all()


def test_lengths_that_change_in_place_are_read_again():
    model = cgraph.compile_source("graph g(x: f32[T, N], n: i32[N]) -> (y) { y = pack(x, n) }", device="cpu")
    x, lengths = np.arange(8, dtype=np.float32).reshape(2, 4).T, np.array([4, 1], np.int32)
    for lengths[0] in (4, 4, 2, 4):
        assert sorted(model(x, lengths)) == [*range(lengths[0]), 4]
    for _ in range(2):
        with pytest.raises(cgraph.InputError, match="row 0 has the length 4, but the padded size is 3"):
            model(x[:3], lengths)
