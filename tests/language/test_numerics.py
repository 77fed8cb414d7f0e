"""NaN, infinity, accumulation and the corners that PyTorch cannot be asked about directly."""

import numpy as np
import pytest
import torch
from support import EXAMPLES, TOLERANCE, assert_close, kernels, normal, one_line
from support.case_drawing import Draw, cases
from support.host_kernels import needs_compiler, run_generated, stream_generated
from support.random_cases import PRODUCTS, UNARY

import cgraph

EPILOGUES = [case.call.replace("(a", "(c") for name in UNARY for case in cases(name, 3)]
EPILOGUES = [*dict.fromkeys(EPILOGUES), "clamp(c, 0, 20)", "c + r", "relu(c + r)", "r - c", "c * r", "c / 3"]
EPILOGUES += ["2 / (1 + c * c)", "1 - c", "c ** 2", "where(c > r, c, c * 2)", "maximum(c, c * 0.5)", "minimum(1, c)"]
EPILOGUES += ["batch_norm(relu(c))", "prelu(c, 16)", "clamp(c, -0.5, 0.5)", "c * mean(r)"]
NOT_IN_CUDNN = ("log1p", "expm1", "sin", "cos", "atan", "asinh", "erfc", "floor", "ceil", "round")
IDENTITY = np.eye(16).reshape(16, 16, 1, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["f16", None])
@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize(("algorithm", "form"), [("gemm", "cuDNN conv_fprop, fused"), ("auto", "tiled kernel")])
def test_epilogue_is_fused_and_keeps_nan(epilogue, precision, algorithm, form):
    source = f"""graph g(x: f32[2, 16, 5, 9], r: f32[2, 16, 5, 9]) -> (y) {{
        c = conv2d(x, 16, 1, init=xavier_normal, algorithm="{algorithm}")
        y = {epilogue}
    }}"""
    model = cgraph.compile_source(source, seed=0, device="cuda", precision=precision)
    weights = {**model.weights, "conv2d_0.weight": IDENTITY, "conv2d_0.bias": np.arange(16) / 8 - 1.0625}
    model = cgraph.compile_source(source, weights=weights, device="cuda", precision=precision)
    reference = cgraph.compile_source(source, weights=model.weights, device="cpu", precision="f64")
    x, r = (np.round(16 * normal(2, 16, 5, 9, seed=seed)) / 8 for seed in (0, 1))
    x[0, 3, 2, 2] = np.nan
    assert_close(model(x, r), reference(x, r), TOLERANCE[precision])
    form = form.removesuffix(", fused") if epilogue.startswith(NOT_IN_CUDNN) else form
    assert f"runs as    {form}" in model.explain(), model.explain()


@pytest.mark.parametrize("precision", ["f16", "bf16", None])
@pytest.mark.parametrize("operation", PRODUCTS)
def test_epilogues_with_operands_of_every_shape(operation, precision, product_device):
    """cuDNN has accepted such graphs and then computed them wrongly."""
    draw = Draw(f"{operation} {precision}")
    for case in cases(operation, 6, f"epilogues {precision}"):
        plain, inputs, (product,) = case.prepare(precision, "cpu")
        whole = list(plain.outputs["y0"].shape)
        channel = 1 if "conv" in operation else len(whole) - 1
        kept = draw.choice([range(9), range(9), [channel], [], draw.sample(range(len(whole)), len(whole) // 2)])
        shape = [size if axis in kept else 1 for axis, size in enumerate(whole)]
        other = np.round(4 * normal(*(size if axis in kept else 1 for axis, size in enumerate(product.shape)))) / 4
        epilogue, expected = draw.choice(
            [
                ("relu(p + r)", np.maximum(product + other, 0)),
                ("silu(p) * r", product / (1 + np.exp(-product)) * other),
                ("r - clamp(p, -3, 4)", other - np.clip(product, -3, 4)),
            ]
        )
        source = case.source.replace(") -> (y0) { y0 =", f", r: f32{shape}) -> (y) {{ p =").replace(
            " }", f" y = {epilogue} }}"
        )
        model = cgraph.compile_source(source, weights=plain.weights, precision=precision, device=product_device)
        assert_close(model(*inputs, other), expected, 3 * TOLERANCE[precision], source)


@pytest.mark.parametrize("precision", ["f16", None])
@pytest.mark.parametrize(
    "epilogue", ["relu", "softplus", "elu", "leaky_relu", "tanh", "sigmoid", "clamp(-1, 2)", "clamp(1)"]
)
def test_infinity_passes_through_an_epilogue(epilogue, precision, product_device):
    call, x = f"x |> conv1d(8, 1, init=ones) |> {epilogue}", np.tile([np.inf, -np.inf], (1, 8, 4))
    result = one_line("x: f32[1, 8, 8]", call, precision=precision, device=product_device)(x)
    assert_close(result, one_line("x: f64[1, 8, 8]", call)(x), 1e-3)


@pytest.mark.parametrize("precision", ["f16", "bf16", "f32", None])
@pytest.mark.parametrize(
    "call",
    [
        *(f"{name}(x)" for name in UNARY),
        *("clamp(x, 0, 1)", "maximum(x, 0)", "minimum(0, x)", "max_pool1d(x, 2)", "amax(x, dim=1)", "softmax(x, 2)"),
        *("lstm(x, 8)", "lstm(x, 8, clip=0.5)", "gru(x, 8)", "rnn(x, 8)", 'rnn(x, 8, nonlinearity="relu")'),
        *(
            'rnn(x, 512, nonlinearity="relu")',
            "lstm(x, 256)",
            "gru(x, 256)",
            "relu(linear(x, 8))",
            "relu(conv1d(x, 8, 3))",
            "layer_norm(x)",
        ),
    ],
)
def test_nan_goes_where_it_goes_in_float64(call, precision, device):
    x = np.abs(normal(6, 4, 8)) + 0.5
    x[2, 1, 3] = np.nan
    model = one_line("x: f32[6, 4, 8]", call, device=device, precision=precision)
    expected = np.isnan(one_line("x: f64[6, 4, 8]", call)(x))
    assert 0 < expected.sum() < expected.size
    assert np.array_equal(np.isnan(model(x)), expected)


@pytest.mark.parametrize("precision", ["f16", "bf16"])
@pytest.mark.parametrize(
    "call",
    [
        "conv1d(x, 8, 1, bias=false, init=ones)",
        "conv_transpose1d(x, 8, 1, bias=false, init=ones)",
        "x |> permute([0, 2, 1]) |> linear(8, bias=false, init=ones)",
        "sum(x, dim=1)",
    ],
)
def test_half_sums_accumulate_in_f32(call, precision, product_device):
    # Adding ones in f16 sticks at 2048.
    assert (
        one_line("x: f32[1, 8192, 8]", call, precision=precision, device=product_device)(np.ones((1, 8192, 8))) == 8192
    ).all()


@pytest.mark.parametrize("precision", ["f64", "f32", "f16", "bf16"])
@pytest.mark.parametrize("projection", [0, 5])
def test_clip_bounds_the_cell_state_before_the_output(projection, precision, device):
    call = f'lstm(x, 8, clip=0.25, proj_size={projection}, bias=false, c=c0, name="l", init=normal(0, 0.5))'
    source = f"graph g(x: f32[9, 3, 4], c0: f32[1, 3, 8]) -> (y, c) {{ y, _, c = {call} }}"
    model, x = cgraph.compile_source(source, precision=precision, device=device), normal(9, 3, 4).astype(np.float16)
    c0 = np.round(normal(1, 3, 8))
    w = {name.split("_")[1]: torch.from_numpy(array.astype(np.float64)) for name, array in model.weights.items()}
    h, c, outputs = torch.zeros(3, projection or 8).double(), torch.from_numpy(c0[0]).double().clamp(-0.25, 0.25), []
    for step in torch.from_numpy(x).double():
        i, f, g, o = (step @ w["ih"].T + h @ w["hh"].T).chunk(4, 1)
        c = (f.sigmoid() * c + i.sigmoid() * g.tanh()).clamp(-0.25, 0.25)
        h = o.sigmoid() * c.tanh()
        outputs.append(h := h @ w["hr"].T if projection else h)
    assert c.abs().max() == 0.25
    for result, expected in zip(model(x, c0), (torch.stack(outputs), c[None])):
        assert_close(result, expected, 2 * TOLERANCE[precision])


def test_gelu_is_accurate_far_out(device):
    x = np.linspace(-30, 10, 401)
    expected = x * torch.special.erfc(torch.from_numpy(-x / 2**0.5)).numpy() / 2
    np.testing.assert_allclose(one_line("x: f64[N]", "gelu(x)", device=device)(x), expected, rtol=1e-11)


def test_an_explicit_cast_rounds_even_when_fused(device):
    model = one_line("x: f32[1]", "cast(cast(x * 2, f16), f32) * 2", device=device)
    assert model([1 + 2**-12]) == [4]


def test_integer_division_follows_python(device):
    model = one_line("a: i32[N], b: i32[N]", "cat([a // b, a % b, a ** b])", device=device)
    assert model([7, -7, -1, 5], [-2, 2, -3, 0]).reshape(3, 4).tolist() == [
        [-4, -4, 0, 0],
        [-1, 1, -1, 0],
        [0, 49, -1, 1],
    ]


@pytest.mark.parametrize(
    "call",
    [
        "relu(conv1d(x, 4, 3))",
        "conv_transpose1d(x, 4, 3)",
        "gru(x, 4, batch_first=true)",
        "linear(x, 4)",
        "softmax(x, 0)",
    ],
)
def test_an_empty_batch_gives_an_empty_result(call, device):
    model = one_line("x: f32[N, 3, 5]", call, device=device)
    assert model(normal(0, 3, 5)).shape == (0, *model(normal(2, 3, 5)).shape[1:])


@pytest.mark.parametrize("call", ["sum(x, dim=1)", "matmul(x, permute(x, [1, 0]))", "pad(x, [1, 1])"])
def test_nothing_sums_to_zero(call, device):
    y = one_line("x: f32[3, K]", call, device=device)(normal(3, 0))
    assert y.size and not y.any()


@pytest.mark.gpu
@pytest.mark.parametrize("product", ["linear(256)", "linear(256, bias=false)", "conv1d(256, 1, bias=false)"])
@pytest.mark.parametrize(
    "epilogue", ["relu", "clamp(-1, 1)", "clamp(0, 1)", "gelu", "hardswish", "softplus", "elu(0.5)"]
)
@pytest.mark.usefixtures("without_tiled")
def test_epilogues_at_a_size_that_takes_the_fastest_engines(product, epilogue):
    call, x = f"x |> {product} |> {epilogue}", 3 * normal(64, 256, 256).astype(np.float16)
    model = one_line("x: f16[N, 256, 256]", call, device="cuda")
    assert_close(model(x), one_line("x: f32[64, 256, 256]", call, weights=model.weights)(x), TOLERANCE["f16"])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["f16", "bf16", None])
@pytest.mark.parametrize("product", ["linear(64)", "linear(64, bias=false)", "conv1d(64, 1)", "conv1d(64, 3)"])
@pytest.mark.usefixtures("without_tiled")
def test_relu_keeps_nan_whichever_engine_runs_it(product, precision):
    call = f"x |> {product} |> relu"
    model = one_line("x: f32[N, 64, 64]", call, precision=precision, device="cuda")
    for batch in (1, 7, 300):
        x = normal(batch, 64, 64)
        x[0, 5, 9] = np.nan
        assert np.array_equal(np.isnan(model(x)), np.isnan(one_line("x: f32[N, 64, 64]", call)(x)))


@pytest.mark.parametrize("call", ["softmax(x * 0.3, 1)", "exp(log_softmax(x * 0.3, 1))"])
def test_a_scaled_row_that_is_all_masked_is_uniform(call, device):
    x = np.repeat(np.float32([[-1e10], [-1e30], [np.finfo(np.float32).min]]), 8, axis=1)
    assert_close(one_line("x: f32[3, 8]", call, device=device)(x), np.full((3, 8), 1 / 8), 1e-6)


@pytest.mark.parametrize(("scale", "x"), [(1e-4, 1e4), (300, 1e-3)])
def test_two_linear_layers_keep_the_range_of_f16(scale, x, device):
    weights = dict.fromkeys(["linear_0.weight", "linear_1.weight"], scale * np.eye(8))
    model = one_line("x: f16[2, 8]", "x |> linear(8, false) |> linear(8, false)", weights=weights, device=device)
    assert_close(model(np.full((2, 8), x)), np.full((2, 8), x * scale**2), TOLERANCE["f16"])


@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_a_half_equals_the_number_that_it_was_given(precision, device):
    call = "stack([x == 0.1, x >= 0.1, x <= 0.1, x != -10001, x < 1e-10])"
    model = one_line("x: f32[3]", call, precision=precision, device=device)
    assert model([0.1, -10001, 0]).tolist() == [[1, 0, 0], [1, 0, 0], [1, 1, 1], [1, 0, 1], [0, 1, 1]]


@needs_compiler
@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_so_does_one_that_is_never_stored(precision, product_device, tmp_path):
    call = "linear(x, 8, bias=false, init=ones) |> clamp(max=0.1) |> eq(0.1) |> where(1, x)"
    model = one_line("x: f32[2, 8]", call, precision=precision, device=product_device)
    x = np.array([[2] * 8, [-2] * 8], model.inputs["x"].dtype.numpy)
    for result in [model(x), *(run_generated(model, [x], tmp_path) if product_device == "cpu" else ())]:
        assert result[:, 0].tolist() == [1, -2]


@pytest.mark.parametrize(("weight", "gain", "variance", "x"), [(256, 1, 0, 2**-7), (2**-10, 2**-10, 4096, 2**15)])
def test_a_batch_norm_is_not_folded_out_of_the_range_of_f16(weight, gain, variance, x, device):
    weights = {
        "a.weight": [[weight]],
        "b.weight": [gain],
        "b.running_var": [variance],
        "b.running_mean": [0],
        "b.bias": [0],
    }
    call = 'linear(x, 1, bias=false, name="a") |> batch_norm(name="b")'
    model = one_line("x: f16[1, 1]", call, weights=weights, device=device)
    assert_close(model([[x]]), [[x * weight * gain / (variance + 1e-5) ** 0.5]], TOLERANCE["f16"])


@pytest.mark.parametrize(
    ("weight", "gain", "x"),
    [([[1, 0], [2**-10, 0]], [1, 2**-10], [2**15, 0]), ([[1, 0], [1, 2**-13]], [1, 2**-7], [0, 2**15])],
)
@pytest.mark.parametrize("layer", ["conv1d", "conv_transpose1d"])
def test_nor_is_one_small_channel_of_it(layer, weight, gain, x, device):
    filters = np.array(weight) if layer == "conv1d" else np.transpose(weight)
    norm = {"b.weight": gain, "b.running_var": [1, 4096], "b.running_mean": [0, 0], "b.bias": [0, 0]}
    call = f'{layer}(x, 2, 1, bias=false, name="a") |> batch_norm(name="b")'
    model = one_line("x: f16[1, 2, 1]", call, weights={"a.weight": filters[..., None], **norm}, device=device)
    np.testing.assert_allclose(model(np.reshape(x, (1, 2, 1))).ravel(), np.dot(weight, x) * gain / [1, 64], 2e-3)


def test_the_other_norms_are_still_folded():
    norms = 'batch_norm(name="a", init=constant(2 ** -14)) |> linear(2) |> batch_norm(name="b")'
    model = one_line("x: f16[3, 2]", f"x |> linear(2, init=constant(2 ** -14)) |> {norms}")
    assert kernels(model) == ["linear+cast+mul+add+cast", "linear"]


def test_a_channel_that_is_zero_either_way_does_not_stop_the_folding():
    norm = {"b.weight": [1, 0], "b.running_var": [1, 1], "b.running_mean": [0, 0], "b.bias": [0, 1]}
    call = 'linear(x, 2, bias=false, name="a") |> batch_norm(name="b")'
    assert kernels(one_line("x: f16[3, 2]", call, weights={"a.weight": [[1, 1e-6], [1, 1]], **norm})) == ["linear"]


SAMPLES, SIGNAL = np.array([48170, 160001, 70001, 2049]), np.array([[0, 2**-13, 320, -20], [2**-14, 0, 2**-13, 0]])
COUNTS = [
    "ceil(n / 160)",
    "ceil(n / stored(1.603))",
    "ceil(cast(n, f32) / expand(stored(1.603), [4]))",
    "floor(flip(n / 160, 0) * 160 + 0.5)",
    'cast(n, "float") - 1',
    "round(sum(n * 0.5) + amax(n / 2))",
    "where(n / 160 > 301.05, n, 0)",
    "ceil(cat([n / 160, n]))",
    "(n + select(x, 0, 0) * 0) // 3",
    'ceil(cast(full([], 12001 * N), "float") / 160)',
    "lengths_of(with_lengths(full([N, 2000], true), cast(where(n / 160 > 301.05, ceil(n / 160), 0), i64), 1))",
]
CHAINS = [
    "log(maximum(1e-12, x * x))",
    "log(p + 1e-12) + flip(log(p + 1e-10), 1)",
    "log(p + full([], 1e-12))",
    "log(maximum(p, stored(1e-12)))",
    "log(pad(p, [1, 0], value=1e-12) + 1e-13)",
    "x / sqrt(mean(p, 1, true) + 1e-12)",
    "log(avg_pool1d(p, 2) + 1e-12)",
    "log(norm(x * 1000, dim=1))",
    "log(flip(sigmoid(x), 1))",
    "log(softmax(x / 8, 1))",
    "flip(x * 1000, 1) / 1000",
    "flip(x + 512, 1) - 512",
    "layer_norm(p, affine=false)",
    "softmax(where(x > 1, x, -1e9), 1)",
    "where(p == amax(p, 1, true), 1.0, 0.0)",
    "log(same(x) ** 2 + same(flip(x, 1)) ** 2 + 1e-12)",
    "flip(same(log(p + 1e-12)), 1) + log(p + 1e-12)",
    "energy(unsqueeze(x, 0), x)",
    "log(same(p) + 1e-12)",
    "log(clamp(matmul(p, full([4, 2], 0.5)), 1e-10))",
    "log1p(conv1d(unsqueeze(p, 1), 2, 2, bias=false, init=ones)) + 1",
]
DEFINITIONS = """
block same(x) -> (y) { y = linear(x, weight=cast(unsqueeze(arange(4), 1) == arange(4), "float"), bias=false) }
block stored(v) -> (w) { weight w: f32[], init=constant(v), name="{v}" }
cell energy(x, shared) -> (h) {
  state h: [4]
  p = x * x + 1e-12
  a, b = chunk(p, 2, dim=-1)
  h = same(log(cat([b, a], -1))) + log(h + shared * shared + 1e-12)
}
"""


def with_outputs(expressions, **options):
    names = [f"y{k}" for k in range(len(expressions))]
    body = "\n".join(f"p = x * x  {name} = {expression}" for name, expression in zip(names, expressions))
    source = f"{DEFINITIONS} graph g(x: f32[2, 4], n: i64[N]) -> ({', '.join(names)}) {{ {body} }}"
    return cgraph.compile_source(source, **options)


@pytest.mark.parametrize("precision", ["f16", "bf16"])
@pytest.mark.parametrize("count", COUNTS)
def test_arithmetic_on_integers_is_as_exact_as_in_f32(count, precision, device):
    expected = with_outputs([f"cast({count}, i64)"], device="cpu")(SIGNAL, SAMPLES)
    model = with_outputs([f"cast({count}, i64)"], precision=precision, device=device)
    assert np.array_equal(model(SIGNAL, SAMPLES), expected)
    for stage in ("parsed", "optimized"):
        assert np.array_equal(cgraph.compile_source(model.dump(stage), device=device)(SIGNAL, SAMPLES), expected)


@pytest.mark.parametrize("chain", CHAINS)
def test_a_chain_is_not_rounded_on_the_way(chain, product_device):
    expected = with_outputs([chain], precision="f64", device="cpu")(SIGNAL, SAMPLES)
    model = with_outputs([chain], precision="f16", device=product_device)
    assert np.isfinite(expected).all()
    for each in (model, cgraph.compile_source(model.dump(), device=product_device)):
        np.testing.assert_allclose(each(SIGNAL, SAMPLES), expected, rtol=2e-3, atol=1e-6)


@needs_compiler
def test_nor_is_it_between_generated_kernels(tmp_path):
    expressions = [*CHAINS, *(f"cast({count}, i64)" for count in COUNTS)]
    expected = with_outputs(expressions, precision="f64", device="cpu")(SIGNAL, SAMPLES)
    model = with_outputs(expressions, precision="f16", device="cpu")
    results = run_generated(model, [SIGNAL.astype(np.float16), SAMPLES], tmp_path)
    for expression, result, wanted in zip(expressions, results, expected, strict=True):
        relative = 2e-3 if expression in CHAINS else 0
        np.testing.assert_allclose(result, wanted, relative, 1e-6, err_msg=expression)


@needs_compiler
def test_nor_where_a_stream_delays_it(tmp_path):
    call = "log(x * x + conv1d(x, 1, 3, padding=1, bias=false, init=zeros) + 1e-12)"
    model, x = one_line("x: f16[1, 1, T]", call, seed=0), SIGNAL.astype(np.float16).reshape(1, 1, 8)
    for stream in (model.stream("T"), stream_generated(model, "T", tmp_path)):
        pieces = [*map(stream.push, np.split(x, 8, axis=2)), stream.flush()]
        np.testing.assert_allclose(np.concatenate(pieces, 2), np.log(x.astype(float) ** 2 + 1e-12), rtol=2e-3)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.cgraph")), ids=lambda path: path.stem)
def test_the_examples_need_no_widening(path):
    model = cgraph.compile(path, precision="f16", device="cpu", seed=0)
    assert model.dump("widen_halves") == model.dump(model.stages[model.stages.index("widen_halves") - 1])


@pytest.mark.parametrize(
    "block",
    [
        "relu(x + conv1d(x, 8, 1))",
        "x + 0.5 * conv1d(relu(batch_norm(x)), 8, 1)",
        "x * sigmoid(conv1d(mean(x, 2, true), 8, 1)) + x",
        "conv1d(x, 8, 1) * silu(conv1d(x, 8, 1)) |> conv1d(8, 1)",
        "x + conv1d(x, 8, 1) |> prelu(8) |> avg_pool1d(3, 1, 1)",
        "x + (glu(conv1d(rms_norm(x), 16, 1), 1) |> layer_norm)",
        "x + matmul(softmax(matmul(x, permute(x, [0, 2, 1])) / 8, 2), x)",
    ],
)
def test_nor_do_the_usual_blocks(block):
    source = f"block b(x) -> (y) {{ y = {block} }} graph g(x: f32[N, 8, 9]) -> (y) {{ y = x |> b |> b |> b }}"
    model = cgraph.compile_source(source, precision="f16", device="cpu", seed=0)
    assert model.dump("widen_halves") == model.dump(model.stages[model.stages.index("widen_halves") - 1])


class Frames(torch.nn.Module):
    """A module that counts frames and has a tiny floor, both of which f16 would spoil."""

    def __init__(self):
        super().__init__()
        self.register_buffer("floor", torch.tensor(1e-12))

    def forward(self, x, samples):
        return torch.ceil(samples / 160).long(), torch.log(torch.maximum(self.floor, x * x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_imported_counts_and_floors_are_kept_too(device, tmp_path):
    inputs, path = (torch.tensor([0, 1e-4, 320]), torch.tensor([48170, 160001])), tmp_path / "frames.onnx"
    torch.onnx.export(Frames(), inputs, path, dynamo=False)
    options = {"precision": "f16", "device": device}
    for model in (cgraph.from_torch(Frames(), inputs, **options), cgraph.compile(path, **options)):
        frames, energy = model(*(each.numpy() for each in inputs))
        assert frames.tolist() == [302, 1001]
        np.testing.assert_allclose(energy, [-27.63, -18.42, 11.54], rtol=1e-3)


@pytest.mark.parametrize("deviation", [300, 1e-4])
def test_a_variance_needs_no_place_in_the_range_of_f16(deviation, device):
    weights = {"bn.running_mean": [0.0], "bn.running_var": [deviation**2]}
    call = 'batch_norm(x, eps=1e-12, affine=false, name="bn")'
    model = one_line("x: f32[N, 1]", call, weights=weights, precision="f16", device=device)
    for each in (model, cgraph.compile_source(model.dump(), weights=weights, device=device)):
        np.testing.assert_allclose(each([[deviation], [-2 * deviation]]), [[1], [-2]], rtol=2e-3)
